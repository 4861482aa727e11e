import functools

from benchmarks import fewer_products, muon_speed, shapes
from tests.oracles import matrix_with_spectrum


def test_the_command_times_and_trains_every_contender(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(muon_speed.MODELS, "two_blocks", functools.partial(shapes.blocks, 1, 8))
    monkeypatch.setattr("optim_factory.cli.bench.race._TURN_SECONDS", 1e-4)
    keys = f"time loss --width 32 --steps 3 --batch 2 --seeds 0 --out {tmp_path}"
    fewer_products.main(keys.split())
    printed = capsys.readouterr().out
    assert "plain" in printed
    assert all(name in printed for name in fewer_products.CONTENDERS)
    assert "a change of +0.000" in printed  # So narrow a model gets five steps under `fast` too.


def test_muon_and_normuon_are_timed_beside_a_peer(capsys, monkeypatch):
    monkeypatch.setitem(
        muon_speed.MODELS, "square_768", functools.partial(muon_speed.squares, 8, 1)
    )
    monkeypatch.setattr("optim_factory.cli.bench.race._TURN_SECONDS", 1e-4)
    muon_speed.main(["--sets", "square_768", "--peers", "plain", "--rounds", "1"])
    printed = capsys.readouterr().out
    assert all(name in printed for name in ("normuon", "plain"))


def test_the_distances_rank_the_contenders_on_a_steep_spectrum():
    found = fewer_products.distances(matrix_with_spectrum("1/k^2", 256, 256))
    assert sorted(found, key=found.get) == ["fast", "5 steps", "4 steps", "3 steps"]
