"""Lightning's callbacks and precision plug-ins. The control is torch's own optimizer."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    LearningRateFinder,
    LearningRateMonitor,
    ModelCheckpoint,
)
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from optim_factory import build_optimizer, build_scheduler
from tests.integrations.support import toy

RATE = 0.02
ADAMW = {"betas": (0.9, 0.98), "eps": 1e-4, "weight_decay": 0.1}
SPLITTING = {
    "no_decay_1d": {"optimizer_type": "adamw", "no_decay_1d": True, **ADAMW},
    "layer_decay": {"optimizer_type": "adamw", "layer_decay": 0.5},
    "muon": {"optimizer_type": "muon", "weight_decay": 0.1},
}


class Task(lightning.LightningModule):
    def __init__(self, make_optimizer):
        super().__init__()
        torch.manual_seed(0)
        self.make_optimizer, self.lr = make_optimizer, RATE
        blocks = (nn.Sequential(nn.Linear(16, 16), nn.GELU()) for _ in range(3))
        self.backbone = nn.Sequential(*blocks)
        self.top = nn.Sequential(nn.Linear(16, 8), nn.GELU(), nn.Linear(8, 1))

    def training_step(self, batch):
        return (self.top(self.backbone(batch["inputs"])) - batch["labels"]).square().mean()

    def configure_optimizers(self):
        return self.make_optimizer(self)


def ours(**keys):
    cfg = {"learning_rate": RATE, "max_grad_norm": 0, **keys}
    return lambda task: build_optimizer(task, {"optimizer": cfg})


def scheduled(make_optimizer, steps=10, **keys):
    def make(task):
        optimizer = make_optimizer(task)
        scheduler = build_scheduler(optimizer, {"scheduler": keys}, num_training_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    return make


def torch_adamw(task):
    trained = [param for param in task.parameters() if param.requires_grad]
    return torch.optim.AdamW(trained, RATE, ADAMW["betas"], ADAMW["eps"], weight_decay=0)


def fit(make_optimizer, *callbacks, checkpoint=None, **options):
    """The task, and for each update the rate of each parameter by name."""
    task, rates = Task(make_optimizer), []
    names = {param: name for name, param in task.named_parameters()}

    def record(optimizer, *_):
        rates.append({names[p]: g["lr"] for g in optimizer.param_groups for p in g["params"]})

    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}
    saving = ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    options = {"max_epochs": 5, "logger": CSVLogger("logs"), **quiet, **options}
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[*callbacks, saving], **options)
    with register_optimizer_step_post_hook(record):
        trainer.fit(task, DataLoader(toy.samples(), 64), ckpt_path=checkpoint)
    return task, rates


class Finetuning(BackboneFinetuning):
    def on_train_start(self, trainer, task):
        """On a resume Lightning restores the groups, but leaves their parameters frozen."""
        for group in trainer.optimizers[0].param_groups:
            for param in group["params"]:
                param.requires_grad_()


def thawing():
    return Finetuning(1, lambda epoch: 2.0, backbone_initial_lr=RATE / 16)


@pytest.mark.parametrize("thaws", [False, True])
@pytest.mark.parametrize("keys", SPLITTING)
def test_the_monitor_logs_one_rate_for_each_group(keys, thaws):
    monitor = LearningRateMonitor("step")
    task, _ = fit(ours(**SPLITTING[keys]), *[thawing()] * thaws, monitor, max_epochs=2)
    groups = task.trainer.optimizers[0].param_groups
    assert len(groups) > 1
    assert [rates[-1] for rates in monitor.lrs.values()] == [group["lr"] for group in groups]


def test_only_the_monitor_or_the_key_makes_the_names_distinct():
    def names(*callbacks, **keys):
        task, _ = fit(ours(**SPLITTING["no_decay_1d"], **keys), *callbacks, max_epochs=1)
        return [group["name"] for group in task.trainer.optimizers[0].param_groups]

    assert names() == ["base", "base"]
    assert names(LearningRateMonitor()) == names(unique_group_names=True)
    assert "base/no_decay" in names(unique_group_names=True)


@pytest.mark.parametrize("keys", ["no_decay_1d", "muon"])
def test_every_piece_of_a_thawed_backbone_follows_the_callbacks_rate(keys):
    _, control = fit(torch_adamw, thawing())
    assert len({rates.get("backbone.0.0.weight") for rates in control}) == 5
    _, rates = fit(ours(**SPLITTING[keys]), thawing())
    assert rates == [pytest.approx(each) for each in control]


def test_a_thawed_backbone_ends_on_torchs_weights():
    """Any decay splits the groups, and this one is too small to move a weight."""
    task, _ = fit(ours(**SPLITTING["no_decay_1d"] | {"weight_decay": 1e-12}), thawing())
    assert len(task.trainer.optimizers[0].param_groups) == 4
    control, _ = fit(torch_adamw, thawing())
    torch.testing.assert_close(task.state_dict(), control.state_dict())


def test_lightning_alone_leaves_a_thawed_backbone_frozen_on_a_resume():
    fit(torch_adamw, BackboneFinetuning(1), max_epochs=2)
    task, _ = fit(torch_adamw, BackboneFinetuning(1), checkpoint="saved/epoch=1.ckpt")
    assert not any(param.requires_grad for param in task.backbone.parameters())


@pytest.mark.parametrize("epoch", [0, 1, 2])
@pytest.mark.parametrize("keys", ["no_decay_1d", "muon"])
def test_the_pieces_still_follow_after_a_resume(keys, epoch):
    whole, rates = fit(ours(**SPLITTING[keys]), thawing())
    resumed, later = fit(ours(**SPLITTING[keys]), thawing(), checkpoint=f"saved/epoch={epoch}.ckpt")
    assert later == rates[2 * (epoch + 1) :]
    assert len({rate for name, rate in later[-1].items() if "backbone" in name}) == 1
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("keys", ["no_decay_1d", "muon"])
def test_a_thawed_backbone_follows_the_callback_under_a_schedule_too(keys):
    _, control = fit(torch_adamw, thawing())
    _, rates = fit(scheduled(ours(**SPLITTING[keys]), scheduler_type="constant"), thawing())
    assert rates == [pytest.approx(each) for each in control]


@pytest.mark.filterwarnings("error:The schedule counts updates")
@pytest.mark.parametrize("warmup", [0, 3])
@pytest.mark.parametrize("keys", ["torch", "no_decay_1d", "muon"])
def test_the_learning_rate_that_the_finder_sets_is_the_schedules_peak(keys, warmup):
    finder = LearningRateFinder(1e-4, 1e-2, num_training_steps=20, early_stop_threshold=None)
    optimizer = torch_adamw if keys == "torch" else ours(**SPLITTING[keys])
    schedule = {"scheduler_type": "linear", "num_warmup_steps": warmup}
    task, rates = fit(scheduled(optimizer, 20, **schedule), finder, max_epochs=10)
    assert task.lr == finder.optimal_lr.suggestion() < RATE / 2
    curve = [min((t + 1) / (warmup + 1), (20 - t) / (20 - warmup)) for t in range(20)]
    assert len(rates) == 40
    for used, share in zip(rates[20:], curve, strict=True):
        assert list(used.values()) == pytest.approx([task.lr * share] * len(used))


@pytest.mark.filterwarnings("error:The gradients seem")
def test_under_bf16_mixed_the_trainer_clips_where_the_config_does_not():
    """SGD shows the gradients' scale."""

    def weights(make_optimizer, limit):
        return fit(make_optimizer, precision="bf16-mixed", gradient_clip_val=limit)[0].state_dict()

    def torch_sgd(task):
        return torch.optim.SGD(task.parameters(), RATE)

    control = weights(torch_sgd, 0.5)
    assert not torch.allclose(
        control["top.2.bias"], weights(torch_sgd, None)["top.2.bias"], atol=0.1
    )
    sgd = ours(optimizer_type="sgd", momentum=0.0, weight_decay=0.0)
    torch.testing.assert_close(weights(sgd, 0.5), control, rtol=0, atol=1e-4)


def test_where_the_config_clips_too_lightning_refuses():
    with pytest.raises(RuntimeError, match="does not allow for gradient clipping"):
        fit(ours(max_grad_norm=1), precision="bf16-mixed", gradient_clip_val=0.5)
