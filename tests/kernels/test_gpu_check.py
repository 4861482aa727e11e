"""`make gpu-check`, rehearsed without its hardware."""

from unittest import mock

import pytest
import torch

from scripts import gpu_cases, gpu_check
from tests.kernels.devices.targets import on

QUICK = ["device=cpu", "tiny=true", "rounds=1", "warmup=1", "seconds=0.05", "memory=false"]


def test_a_rehearsal_writes_every_part_of_the_report(tmp_path):
    assert gpu_check.main([*QUICK, f"out={tmp_path}"]) == 0
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert all(f"## {title} (" in report for title in gpu_check.PARTS)
    assert report.count("| passed |") == 16
    for baseline in ("torch AdamW fused", "GEMM alone", "plain bf16 loop"):
        assert f"| {baseline} |" in report
    assert ("| torch.optim.Muon |" in report) == hasattr(torch.optim, "Muon")


def test_a_failing_part_is_reported_and_the_others_still_run(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check.checks, "orthogonalize", lambda x, dtype: x)
    monkeypatch.setattr(gpu_check, "select", mock.Mock(side_effect=RuntimeError("no compiler")))
    assert gpu_check.main([*QUICK, f"out={tmp_path}", "minutes=1e-9"]) == 1
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    for text in ("Self-check: FAILED", "no compiler", "contract: FAILED", "Time ran out"):
        assert text in report


def test_the_full_size_is_refused_without_an_accelerator(capsys):
    assert gpu_check.main(["device=cpu"]) == 2
    assert "tiny=true" in capsys.readouterr().err


@pytest.mark.parametrize(("ratio", "verdict"), [(1.6, "met"), (1.4, "MISSED")])
def test_a_target_is_judged(ratio, verdict):
    names = "muon", "llama_8b, float32", "torch.optim.Muon", "peer"
    row = gpu_check._speed_row(gpu_check.Result(*names, seconds=[0.03], ratio=ratio))
    assert row[-1] == f"target 1.5×: {verdict}"


def test_adamw_is_judged_against_the_byte_ratio_too():
    names = "adamw", "llama_8b, float32", "torch AdamW fused", "peer"
    row = gpu_check._speed_row(gpu_check.Result(*names, seconds=[0.03], ratio=1.27))
    assert row[-1] == "target 1.3×: MISSED; byte ratio 1.25×: met"


@on("stand_in")
def test_the_sync_check_finds_a_sync(device):
    settings, rules = mock.Mock(torch_device=device), ["adamw"]
    with mock.patch.object(gpu_check.support, "RULES", rules):
        assert gpu_check.host_syncs(settings, 0.0).passed
        optimizer = gpu_cases.ready_optimizer("adamw", device)
        optimizer.register_step_post_hook(lambda *_: bool(torch.ones((), device=device)))
        with mock.patch.object(gpu_cases, "ready_optimizer", return_value=optimizer):
            assert not gpu_check.host_syncs(settings, 0.0).passed
