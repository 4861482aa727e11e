from benchmarks import memory, small_state


def test_the_command_measures_every_rule_and_plots_the_losses(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(small_state, "SCALES", (1e-9,))
    monkeypatch.setattr(small_state, "RULES", ("adamw", "sgd"))
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    small_state.main(["error", "loss", "--steps", "2", "--seeds", "0", "--out", str(tmp_path)])
    printed = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines())
    assert 0 < float(printed["adamw"].split("%")[0]) < 3
    assert abs(float(printed["muon, int8"]) - float(printed["muon, float32"])) < 0.01
    assert (tmp_path / "small_state.png").exists()


def test_the_bytes_that_are_counted_are_those_of_the_tensors(monkeypatch):
    monkeypatch.setattr(memory, "RULES", ("adamw",))
    monkeypatch.setattr(memory, "FORMS", memory.FORMS[::5])
    assert [line.split()[-1] for line in memory.alone()] == ["16.00", "6.13"]
