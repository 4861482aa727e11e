"""What holds under every trainer, shown on the examples."""

import re

import pytest

from tests.integrations.support import (
    HALFWAY,
    SGD,
    assert_equals_torch_sgd,
    assert_resumed_exactly,
    config,
    example,
    loss_of,
    run_script,
    watch,
)

pytestmark = pytest.mark.parametrize("trainer", HALFWAY)


def test_it_follows_the_curve_and_clips_once(trainer, tmp_path):
    assert_equals_torch_sgd(watch(example(trainer).train, config(*SGD), tmp_path))


@pytest.mark.parametrize("rule", ["muon", "adamw"])
def test_the_script_learns_and_resumes_exactly(trainer, rule, recwarn):
    choice = f"optimizer.optimizer_type={rule}"
    whole = run_script(trainer, choice, "--out", "whole")
    assert loss_of(whole.weights) < loss_of(whole.start) / 3
    resumed = run_script(trainer, choice, "--resume", f"whole/{HALFWAY[trainer]}")
    assert_resumed_exactly(resumed, whole)
    ours = "optim_factory|optim_config|schedule|clip"
    assert not [w.message for w in recwarn if re.search(ours, f"{w.filename} {w.message}")]
