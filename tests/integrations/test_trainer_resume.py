"""What holds when `ConfiguredTrainer` resumes. The control is the plain Trainer."""

import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Trainer, TrainingArguments

from optim_factory import ConfigError
from optim_factory.integrations.transformers import ConfiguredTrainer

RELEASED = Path(__file__).with_name("trainer_0.1.0.pt")
"""To write it, run this file with that release on the path, and give it a scratch folder."""
DATA = [{"x": x} for x in torch.linspace(-9, 9, 24).reshape(8, 3)]
LEFT_OUT = {
    "all": {},
    "some": {"optimizer": {"learning_rate": 0.01, "weight_decay": 0.5}},
    "muon": {"optimizer": {"optimizer_type": "muon", "ns_dtype": "float32"}},
}


class Model(torch.nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(torch.nn.Linear(3, 4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))

    def forward(self, x):
        return {"loss": (super().forward(x) - x[:, :1]).square().mean()}


def run(cfg=None, checkpoint=None, out="out", **changes):
    """The learning rate of each update, and the last weights. Without `cfg`, a plain Trainer's."""
    keys = {"max_steps": 20, "save_steps": 5, "learning_rate": 0.01, "weight_decay": 0.1} | changes
    args = TrainingArguments(out, **keys, use_cpu=True, disable_tqdm=True, report_to=[])
    cls, more = (Trainer, {}) if cfg is None else (ConfiguredTrainer, {"optim_config": cfg})
    trainer, rates = cls(Model(), args, train_dataset=DATA, **more), []
    trainer.create_optimizer().register_step_pre_hook(
        lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"])
    )
    trainer.train(resume_from_checkpoint=checkpoint)
    return torch.tensor(rates, dtype=torch.float64), dict(trainer.model.state_dict())


@pytest.mark.filterwarnings("error::optim_factory.errors.OptimFactoryWarning")
@pytest.mark.parametrize("cfg", LEFT_OUT.values(), ids=LEFT_OUT)
def test_an_unchanged_resume_has_the_same_bits(cfg):
    keys = {"warmup_steps": 3, "max_grad_norm": 0.5}
    rates, weights = run(cfg, out="whole", **keys)
    resumed = run(cfg, "whole/checkpoint-10", **keys)
    torch.testing.assert_close(resumed, (rates[10:], weights), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("cfg", "changes"),
    [({}, {"learning_rate": 0.003}), ({"optimizer": {"learning_rate": 0.003}}, {})],
    ids=["arguments", "config"],
)
def test_a_new_learning_rate_takes_effect(cfg, changes):
    run({}, out="first")
    rates, _ = run(cfg, "first/checkpoint-10", **changes)
    torch.testing.assert_close(rates, run(learning_rate=0.003)[0][10:])


@pytest.mark.parametrize(
    "keys", [{}, {"lr_scheduler_type": "cosine", "warmup_steps": 4}], ids=["linear", "cosine"]
)
def test_a_longer_run_goes_on_as_under_the_plain_trainer(keys):
    run(out="plain", **keys)
    control, _ = run(None, "plain/checkpoint-20", max_steps=40, **keys)
    run({}, out="ours", **keys)
    rates, _ = run({}, "ours/checkpoint-20", max_steps=40, **keys)
    # The plain Trainer's update 21 still has the 0 at which its first schedule ended.
    torch.testing.assert_close(rates[1:], control[1:])
    torch.testing.assert_close(rates, run(max_steps=40, **keys)[0][20:])


def test_a_stated_horizon_that_would_leave_the_run_at_zero_is_refused():
    with pytest.raises(ConfigError, match=r"num_training_steps = 20: .* 40 updates"):
        run({"scheduler": {"num_training_steps": 20}}, max_steps=40)


@pytest.mark.parametrize("name", LEFT_OUT)
def test_a_run_of_the_first_release_goes_on_with_that_releases_defaults(name):
    old, folder = torch.load(RELEASED)[name], Path("old/checkpoint-10")
    run(LEFT_OUT[name], out="old")  # The Trainer's own files differ between its versions.
    save_file(old["halfway"], folder / "model.safetensors")
    for file in ("optimizer.pt", "scheduler.pt"):
        torch.save(old[file], folder / file)
    expected = old["rates"][10:], old["weights"]
    torch.testing.assert_close(run(LEFT_OUT[name], folder, "new"), expected)
    expected = old["rates"][15:], old["weights"]
    torch.testing.assert_close(run(LEFT_OUT[name], "new/checkpoint-15"), expected)


def record(name, folder):
    rates, weights = run(LEFT_OUT[name], out=str(folder))
    halfway = folder / "checkpoint-10"
    files = {file: torch.load(halfway / file) for file in ("optimizer.pt", "scheduler.pt")}
    model = load_file(halfway / "model.safetensors")
    return files | {"halfway": model, "rates": rates, "weights": weights}


if __name__ == "__main__":
    torch.save({name: record(name, Path(sys.argv[1], name)) for name in LEFT_OUT}, RELEASED)
