import lightning
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

from optim_factory import build_optimizer, build_scheduler
from tests.integrations.support import (
    SGD,
    UPDATES,
    assert_equals_torch_sgd,
    config,
    cosine,
    example,
    toy,
    watch,
)

Task = example("lightning").Task


def fit(cls, cfg, **options):
    torch.manual_seed(0)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=4, **quiet, **options)
    return watch(trainer.fit, cls(cfg), DataLoader(toy.samples(), 16))


def test_a_loss_scale_is_taken_out_before_clipping():
    class Float32(Task):
        def training_step(self, batch):
            with torch.autocast("cpu", enabled=False):
                return super().training_step(batch)

    scaling = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    assert_equals_torch_sgd(fit(Float32, config(*SGD), plugins=scaling))


def test_manual_optimization_goes_through_lightnings_wrapper():
    class Manual(Task):
        automatic_optimization = False

        def training_step(self, batch):
            self.manual_backward(super().training_step(batch))
            self.optimizers().step()
            self.lr_schedulers().step()
            self.optimizers().zero_grad()

    assert_equals_torch_sgd(fit(Manual, config(*SGD)))


def test_another_packages_optimizer_is_clipped_after_the_closure(torch_sgd):
    assert_equals_torch_sgd(fit(Task, config(f"optimizer.optimizer_type={torch_sgd}")))


def test_a_plateau_schedule_follows_the_monitored_metric():
    class Plateau(Task):
        def configure_optimizers(self):
            optimizer = build_optimizer(self, self.cfg)
            scheduler = build_scheduler(optimizer, self.cfg)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "loss"}

    keys = ["scheduler_type=reduce_on_plateau", "patience=0", "threshold=1", "factor=0.5"]
    run = fit(Plateau, config(*(f"scheduler.{key}" for key in keys)))
    warmup = [cosine(t) for t in range(3)]
    assert run.rates == pytest.approx(warmup + [0.05] * 13 + [0.025] * 8 + [0.0125] * 8)


def test_lightnings_own_clipping_is_reported():
    with pytest.warns(UserWarning, match="clipped to 6.5"):
        fit(Task, config(), gradient_clip_val=6.5)


@pytest.mark.filterwarnings("error:The gradients seem")
@pytest.mark.parametrize("limit", [0, 1])
def test_it_may_clip_where_that_overrules_nothing(limit):
    run = fit(Task, config(f"optimizer.max_grad_norm={limit}"), gradient_clip_val=1)
    assert len(run.rates) == UPDATES


def test_lightnings_default_of_a_step_for_each_epoch_is_reported():
    class ByEpoch(Task):
        def configure_optimizers(self):
            optimizer = build_optimizer(self, self.cfg)
            return [optimizer], [build_scheduler(optimizer, self.cfg, num_training_steps=UPDATES)]

    with pytest.warns(UserWarning, match="interval"):
        fit(ByEpoch, config())
