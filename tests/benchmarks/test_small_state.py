import re

import pytest

from benchmarks import memory, small_state


@pytest.fixture
def figures(capsys, monkeypatch):
    """Runs the command without other packages' optimizers, and reads its rows of numbers."""
    monkeypatch.setattr(small_state, "PEERS", {})

    def run(*arguments):
        small_state.main(list(arguments))
        rows = re.findall(r"^(.*): ([\d.% ]+)$", capsys.readouterr().out, re.MULTILINE)
        return {label: list(map(float, row.replace("%", "").split())) for label, row in rows}

    return run


def test_the_neighbours_of_large_elements_keep_pace_up_to_a_ratio_of_10000(figures):
    rows = figures("pace")
    assert len(rows) == 4
    assert all(80 <= pace <= 120 for row in rows.values() for pace in row[:-1]), rows


def test_least_squares_converges_beside_a_large_feature_as_it_does_in_float32(figures):
    rows = figures("least_squares")
    assert all(a < b + 3 for a, b in zip(rows["int8"], rows["auto"], strict=True)), rows


def test_the_command_measures_the_error_and_the_loss(figures):
    rows = figures("error", "loss", "--steps", "2")
    assert all(0 < rows[f"{rule}, int8"][0] < 5 for rule in ("lion", "normuon", "lamb"))
    assert rows["muon, int8"] == pytest.approx(rows["muon, auto"], abs=0.01)


def test_the_bytes_that_are_counted_are_those_of_the_tensors(monkeypatch):
    monkeypatch.setattr(memory, "RULES", ("adamw",))
    monkeypatch.setattr(memory, "FORMS", memory.FORMS[::5])
    assert [line.split()[-1] for line in memory.alone()] == ["16.00", "6.13"]
