import functools
import re

from benchmarks import peers, shapes
from optim_factory.cli.bench import Case, Result, load_settings
from optim_factory.registry import OPTIMIZERS
from tests.benchmarks.test_machinery import QUICK, calls, fake  # noqa: F401
from tests.optimizer.support import RULES


def test_the_table_has_every_built_in_rule():
    def classes(names):
        return {OPTIMIZERS.rule(name) for name in names}

    assert classes(keys["optimizer_type"] for keys in peers.RULES.values()) == classes(RULES)


def test_only_the_fastest_peer_takes_more_than_one_turn(calls):  # noqa: F811
    rivals = [
        fake("ours", 0.05, calls, "ours"),
        fake("slow", 0.2, calls),
        fake("fastest", 0.1, calls),
        fake("hopeless", 0.9, calls, estimate=0.9),
        fake("floor", 0.06, calls, "bound"),
    ]
    _, peer = peers.race(Case("suite", "case", rivals), load_settings(QUICK))
    assert (peer.contender, peer.ratio) == ("fastest", 2)
    assert [calls.count(each.name) for each in rivals] == [3, 2, 5, 0, 0]


def test_the_table_marks_a_loss_and_names_each_winner():
    won = {"a": ("x", 12.34), "b": ("y", 0.9), "c": ("x", 1.5)}
    row = {name: Result("", "", peer, "peer", ratio=ratio) for name, (peer, ratio) in won.items()}
    assert list(peers.table({("sgd_momentum", "float32"): row})) == [
        "| Rule | Weights | `a` | `b` | `c` | Fastest peer |",
        "|---|---|--:|--:|--:|---|",
        "| `sgd` with momentum | float32 | 12.3× | **0.90×** | 1.50× | x; y on `b` |",
    ]


def test_the_command_prints_a_row_for_each_rule_and_dtype(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(shapes.SETS, "tiny", functools.partial(shapes.blocks, 1, 8, vectors=True))
    keys = ["device=cpu", "sets=[tiny]", "rounds=1", "seconds=0.01", f"out={tmp_path}"]
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name == "torch" or None)
    monkeypatch.setattr("optim_factory.cli.bench.steps.plain_seconds", lambda *_: 0.0)
    assert peers.main(keys) == 0
    text = (tmp_path / "peers.md").read_text(encoding="utf-8")
    assert len(re.findall(r"\d×", text)) == 2 * len(peers.RULES)
    assert text in capsys.readouterr().out
    assert peers.main([*keys, "peers=[nobody]"]) == 2
    assert "no peer" in capsys.readouterr().err
