import functools

import pytest

from benchmarks import fewer_products, shapes
from tests.oracles import matrix_with_spectrum


def test_the_command_times_and_trains_every_contender(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(shapes.SETS, "two_blocks", functools.partial(shapes.blocks, 1, 8))
    monkeypatch.setattr("optim_factory.cli.bench.race._TURN_SECONDS", 1e-4)
    keys = f"time loss --width 32 --steps 3 --batch 2 --seeds 0 --out {tmp_path}"
    fewer_products.main(keys.split())
    printed = capsys.readouterr().out
    assert "plain" in printed
    assert all(f"\n{name}: loss " in printed for name in fewer_products.CONTENDERS)
    assert "a step's CPU time 1.000, time to that loss 1.000" in printed


def test_the_distances_rank_the_contenders_on_a_steep_spectrum():
    found = fewer_products.distances(matrix_with_spectrum("1/k^2", 256, 256))
    assert sorted(found, key=found.get) == ["fast", "5 steps", "4 steps", "3 steps"]


@pytest.mark.parametrize(("loss", "share"), [(2.0, 1), (2.1, 0.8), (2.2, 0.64), (1.9, 1.25)])
def test_a_loss_is_worth_a_share_of_the_steps(loss, share):
    assert fewer_products.share_of_steps(loss, 2.0, 2.1, 0.8) == pytest.approx(share)
