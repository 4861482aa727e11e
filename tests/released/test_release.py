"""What commit 4223888 stored opens whole, and its runs go on with the same results."""

import dataclasses
import json
import platform
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)

import optim_factory
from optim_factory import load_config
from optim_factory.registry import OPTIMIZERS
from optim_kernels.ops.operands import Noise
from tests.config.helpers import isolate
from tests.released import record
from tests.released.runs import (
    PRECISIONS,
    RULES,
    STEPS,
    Run,
    config_of,
    defaults_of_types,
)

NOW_AUTO = ("precision", "resume_settings")

pytestmark = pytest.mark.filterwarnings("error:Settings differ", "error:The schedule differs")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(Path(__file__).with_name("4223888.zip"), folder)
    return folder


@pytest.fixture(scope="module")
def api(folder):
    return json.loads((folder / "api.json").read_text())


@pytest.fixture(scope="module")
def results(folder):
    return torch.load(folder / "results.pt", weights_only=True)


@pytest.fixture(scope="module")
def checkpoints(folder):
    return torch.load(folder / "checkpoints.pt", weights_only=True)


@pytest.fixture
def assert_ends_as_released(results, monkeypatch):
    """For runs that go on from the stored ones, which the plain C kernels took."""
    monkeypatch.setenv("OPTIM_KERNEL_ISA", "plain")

    def check(run, rule, precision):
        assert_as_released(run.until(STEPS), results, "cpu/plain", rule, precision)

    return check


def assert_as_released(run, results, kernel, rule, precision):
    """The same bits wherever native kernels did all the work; torch's vary with the processor."""
    recorded = "cpu/avx2" if kernel.startswith("cpu/avx") else kernel  # Wider ones have its bits.
    everything, weights = results[recorded, rule, precision]
    ran = {name for counts in run.optimizer.kernels.values() for name in counts}
    assert run.optimizer.skipped_steps == 1
    if kernel != "portable" and "lamb" not in rule and "float64" not in precision:
        assert ran == {kernel}
        if platform.machine() == "x86_64":
            assert torch.equal(run.result(), everything)
    # Newton-Schulz in float32 is good to about 1e-3 of an update.
    atol = 1e-4 if "muon" in rule else 1e-7
    rtol = 2 * torch.finfo(weights.dtype).eps if weights.itemsize == 2 else 1e-6
    torch.testing.assert_close(run.weights(), weights, rtol=rtol, atol=atol)


def test_every_type_has_the_keys_and_defaults_that_it_had(api):
    now = json.loads(json.dumps(defaults_of_types()))
    for name, released in api["defaults"].items():
        if name.startswith("optimizer"):
            released |= dict.fromkeys(NOW_AUTO, "auto")
        if name == "optimizer muon":
            released["ns_backend"] = "auto"
        assert {key: now[name][key] for key in released} == released, name


@pytest.mark.parametrize("rule", RULES)
def test_the_optimizers_have_the_classes_and_names_that_they_had(rule):
    """Lightning names the logged rates after the class."""
    names = {"dmuon": "Muon", "ema_adamw": "EmaAdamW", "adamw": "AdamW", "jitlamb": "Lamb"}
    optimizer = Run(rule, "float32 native").optimizer
    assert type(optimizer).__name__ == names.get(rule, rule.title())
    assert isinstance(optimizer, optim_factory.AdamW) == ("adam" in rule)
    assert isinstance(optimizer, optim_factory.Muon) == ("muon" in rule)


@pytest.mark.parametrize("rule", RULES)
def test_the_steps_are_the_same(results, kernel, rule, monkeypatch):
    # The portable kernels have noise of their own, unless asked for that of the fused ones.
    monkeypatch.setattr(Noise.__new__, "__defaults__", (0, True))
    for precision in PRECISIONS:
        assert_as_released(Run(rule, precision).until(STEPS), results, kernel, rule, precision)


@pytest.mark.parametrize("rule", RULES)
def test_config_files_load(folder, rule):
    overrides = ["optimizer.resume_settings=checkpoint"]
    overrides += ["optimizer.ns_backend=gram"] * (rule == "muon")
    expected = load_config(config_of(rule), overrides=overrides)
    assert load_config(folder / f"{rule}.yaml") == expected


@pytest.mark.parametrize("rule", RULES)
def test_plain_checkpoints_resume(checkpoints, assert_ends_as_released, rule):
    for precision in PRECISIONS:
        run = Run(rule, precision)
        for name, part in run.parts().items():
            part.load_state_dict(checkpoints[rule, precision][name])
        assert_ends_as_released(run, rule, precision)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("rule", "precision", "form"), [*record.DCP_CASES, ("muon", "bfloat16 master", "sharded")]
)
def test_dcp_checkpoints_resume(folder, assert_ends_as_released, rule, precision, form):
    run = Run(rule, precision)
    state = record.dcp_state(run, form)
    name = form if form == "sharded" else f"{rule} {form}"
    dcp.load(state, checkpoint_id=folder / "dcp" / name)
    if form == "bare":
        run.optimizer.load_state_dict(state["optimizer"])
    else:
        set_state_dict(
            run.model,
            run.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
            options=StateDictOptions(flatten_optimizer_state_dict=form == "flat"),
        )
    run.scheduler.load_state_dict(state["scheduler"])
    assert_ends_as_released(run, rule, precision)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_registered_optimizers_dcp_checkpoint_loads(folder, monkeypatch):
    isolate(monkeypatch, OPTIMIZERS)
    record.register_users()
    model, optimizer = record.users_run()
    expected = [state["momentum_buffer"].clone() for state in optimizer.state.values()]
    optimizer.step()
    dcp.load(get_state_dict(model, optimizer)[1], checkpoint_id=folder / "dcp" / "users")
    loaded = [state["momentum_buffer"] for state in optimizer.state.values()]
    torch.testing.assert_close(loaded, expected)


def test_pickled_objects_open_and_go_on(folder, assert_ends_as_released):
    pickles = torch.load(folder / "pickles.pt", weights_only=False)
    *configs, section = pickles["configs"]
    for config in configs:
        types = {kind: {f"{kind}_type": each[f"{kind}_type"]} for kind, each in sections(config)}
        assert load_config(config) == load_config(types)
    assert load_config(section).optimizer.splits[0].parts == 3
    for rule, parts in pickles["runs"].items():
        run = Run(rule, "bfloat16 stochastic")
        vars(run).update(parts)
        assert_ends_as_released(run, rule, "bfloat16 stochastic")

    model, optimizer = pickles["users"]
    for param in model.parameters():
        param.grad = torch.full_like(param, torch.inf)
    optimizer.step()
    assert optimizer.skipped_steps == 1


def sections(config):
    return [
        (kind, dataclasses.asdict(getattr(config, kind))) for kind in ("optimizer", "scheduler")
    ]
