import pytest

from optim_factory import AdamWConfig, MuonConfig, explain, load_config
from tests.config.helpers import close, rates_of, refusal, wave, write
from tests.optimizer.support import net

L, START, LOW, T, W, D = 1e-6, 1e-7, 3e-7, 50, 5, 40
FORMULAS = {
    "constant": lambda t: L,
    "linear": lambda t: max(1e-7, L * (T - t) / (T - W)),
    "cosine": lambda t: LOW + (L - LOW) * wave(min(1, (t - W) / (D - W))),
}


@pytest.mark.parametrize("style", FORMULAS)
def test_the_rate_at_every_update(style):
    keys = {"lr": L, "lr_start": START, "lr_min": LOW, "train_iters": T, "lr_decay_style": style}
    config = load_config({"training": {**keys, "lr_warmup_ratio": 0.119, "lr_decay_ratio": 0.81}})
    expected = (START + (L - START) * t / W if t < W else FORMULAS[style](t) for t in range(T + 5))
    assert rates_of(config, T + 5) == pytest.approx(list(expected), rel=1e-12, abs=0)


def test_the_funasr_trainers_own_schedule():
    keys = {"lr": 0.5, "scheduler": "warmuplr", "scheduler_conf": {"warmup_steps": 4}}
    config = load_config({"training": keys})
    assert rates_of(config, 12) == close(0.5 * 4**0.5 * min(k**-0.5, k / 8) for k in range(1, 13))


FILE = """\
parallel:
  wrap:
    - blocks.{*}
model: {name: &name small, seed: 7}  # 模型
training:
  lr: 2.0e-5
  adam_beta2: 0.95
  adam_fused: false
  clip_grad: 0.0
  micro_batch_size: 2
  gradient_accumulation_steps: null
  train_epochs: 3
  save: *name
"""


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_file_loads_with_its_values_and_the_frameworks_defaults(tmp_path):
    config = load_config(write(tmp_path, FILE))
    assert (config.num_epoch, config.batch_size_per_gpu, config.seed) == (3, 2, 42)
    assert config.optimizer == AdamWConfig(
        learning_rate=2e-5,
        betas=(0.9, 0.95),
        weight_decay=0,
        fused=False,
        max_grad_norm=0,
        no_decay_fail_on_empty=False,
    )
    schedule = config.scheduler
    assert (schedule.scheduler_type, schedule.num_training_steps) == ("constant", 10_000)


def test_muon():
    keys = {"optimizer": "muon", "muon_momentum": 0.9, "ns_steps": 3, "matched_adamw_rms": 0.3}
    assert load_config({"training": keys}).optimizer == MuonConfig(
        learning_rate=5e-5,
        momentum=0.9,
        ns_steps=3,
        matched_adamw_rms=0.3,
        ns_coefficients="jordan",
        betas=(0.9, 0.999),
        no_decay_fail_on_empty=False,
    )


@pytest.mark.filterwarnings("error")
def test_adamw_swap_offloads_the_state():
    keys = {"optimizer": "adamw_swap", "mem_fraction_static": 0.5, "adam_beta2": 0.95}
    ours = load_config({"training": keys}).optimizer
    assert (ours.optimizer_type, ours.offload_state, ours.betas) == ("adamw", True, (0.9, 0.95))


def test_patterns_apply_and_an_unused_one_is_only_logged(caplog):
    scales = [{"match": "head", "scale": 4}, {"match": "absent"}]
    keys = {"lr": 0.5, "weight_decay": 0.1, "no_decay_modules": ["LayerNorm", "Absent"]}
    params = explain(net(), {"training": {**keys, "lr_scaling_plan": scales}}).params
    assert "'absent'" in caplog.text
    assert "'Absent'" in caplog.text
    assert (params["head.weight"].lr, params["head.weight"].weight_decay) == (2, 0.1)
    assert (params["norm.weight"].lr, params["norm.weight"].weight_decay) == (0.5, 0)


@pytest.mark.parametrize(
    "line",
    ["lr_start: 1", "lr_min: 1", "optimizer: lion", "lr_decay_style: wsd", "clip_norm_type: 1"],
)
def test_what_we_cannot_follow_is_refused_with_its_line(tmp_path, line):
    error = refusal(path := write(tmp_path, f"training:\n  train_iters: 5\n  {line}\n"))
    assert (error.source, error.key) == (f"{path}, line 3", f"training.{line.split(':')[0]}")
