"""The demo and its model, on short runs."""

import re
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread


def test_held_out_loss_falls_under_both_optimizers(script, capsys):
    script("demo").main(["scheduler.num_training_steps=15", "batch_size_per_gpu=4"])
    output = capsys.readouterr().out
    losses = re.findall(r"^(\w+) +([\d.]+) -> ([\d.]+)", output, re.MULTILINE)
    assert [name for name, _, _ in losses] == ["adamw", "muon"]
    assert all(float(last) < 0.7 * float(first) for _, first, last in losses)
    assert re.search(r"blocks\.\{0\.\.2\}\.qkv\.weight .* muon .* split in 3", output)
    assert imread("out/demo.png").shape[:2] == (480, 1200)


def test_the_held_out_text_is_never_trained_on(script):
    Path("text").write_bytes(b"a" * 900 + b"b" * 100)
    text = script("byte_transformer").Text(Path("text"))
    assert torch.all(text.training == ord("a"))
    assert torch.all(text.held_out == ord("b"))


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--text", "absent.txt"], "No such file.*absent.txt"),
        (["--text", "short.txt"], "short.txt has 5 bytes"),
        (["optimizer.learning_rat=1"], "learning_rate"),
        (["optimizer.no_decay_params=[typo]"], "matches no parameter"),
    ],
)
def test_bad_input_ends_with_a_message(script, capsys, argv, message):
    Path("short.txt").write_text("short")
    with pytest.raises(SystemExit, match="2"):
        script("demo").main(argv)
    assert re.search(message, capsys.readouterr().err)


def test_the_output_layer_keeps_its_spread_at_any_width(script):
    module = script("byte_transformer")
    narrow, wide = (module.ByteTransformer(width, depth=1) for width in (32, 256))
    assert wide.head.weight.std().item() == pytest.approx(narrow.head.weight.std().item(), rel=0.05)
    assert narrow.output_scale == 8 * wide.output_scale
    with pytest.raises(ValueError, match="multiple of 32, not 48"):
        module.ByteTransformer(48)


def test_the_average_is_evaluated_where_there_is_one(script):
    module = script("byte_transformer")
    Path("text").write_bytes(b"to be or not to be, " * 35)
    frozen = "optimizer.weight_average={decay: 1, warmup: false}"
    run = module.Run(module.compose("muon", [frozen]), module.Text(Path("text")), width=32)
    before = run.held_out_loss()
    run.step()
    assert run.held_out_loss() == before != run.model(run.text.held_out).item()
