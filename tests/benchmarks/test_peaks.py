"""No operation takes more than a tenth above the steady memory, plus one tensor."""

import pytest
import torch

from benchmarks import memory
from benchmarks.memory import AVERAGED, INT8, TORCH, Setting
from tests.conftest import cpu_kernels

DEPTH = 32
STATS = "track_stats=true"


@pytest.fixture(autouse=True)
def narrow(monkeypatch):
    monkeypatch.setattr(memory, "WIDTH", 256)


@pytest.mark.parametrize(
    "setting",
    [
        Setting("adamw", keys=INT8, operation=memory.resume_mapped),
        Setting("adamw", keys=AVERAGED, operation=memory.resume_mapped),
        Setting("adamw", keys=AVERAGED, operation=memory.ema_weights),
        Setting("adamw", torch.float32, AVERAGED, memory.ema_weights),
        Setting("adamw", keys=(*INT8, STATS)),
        Setting("adamw", keys=("precision=master", STATS)),
        Setting("muon", keys=(STATS,)),
    ],
    ids=str,
)
def test_the_peak_stays_near_the_steady_memory(setting):
    if len(cpu_kernels()) == 1:
        pytest.skip("The portable kernels' fixed scratch outweighs so small a model.")
    steady, peak = memory.steady_and_peak(setting, DEPTH)
    assert peak <= 1.1 * steady + 4 / DEPTH


def test_the_benchmark_sees_a_second_copy_of_the_state(capsys):
    memory.main(["peaks", f"--depth={DEPTH}", f"--only={TORCH}, bfloat16, resume$"])
    steady, peak = capsys.readouterr().out.split("steady")[1].split(", peak")
    assert (float(steady), float(peak)) == pytest.approx((8, 12), abs=0.02)
