"""Lightning's sharded strategies, on two ranks."""

import lightning
import pytest
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from optim_factory import build_optimizer, build_scheduler
from tests.distributed import world, zoo
from tests.stacks import task, test_fsdp1, trainers

pytestmark = pytest.mark.stacks


class FSDPOnCPUs(FSDPStrategy):
    """Lightning refuses the class itself without a GPU."""


class Module(lightning.LightningModule):
    def __init__(self, rule):
        super().__init__()
        self.cfg, self.net = task.config(rule), task.model()

    def configure_model(self):
        if self.device_mesh:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def train_dataloader(self):
        """An epoch is half of the run."""
        first = self.current_epoch * task.HALFWAY
        return DataLoader([task.own_batch(first + step) for step in range(task.HALFWAY)], None)

    def configure_optimizers(self):
        optimizer = build_optimizer(self.trainer.model, self.cfg)
        return [optimizer], [
            {"scheduler": build_scheduler(optimizer, self.cfg), "interval": "step"}
        ]


STRATEGIES = {
    "fsdp1 full": lambda: FSDPOnCPUs(state_dict_type="full"),
    "fsdp1 sharded": lambda: FSDPOnCPUs(state_dict_type="sharded"),
    "fsdp2 full": lambda: ModelParallelStrategy(2, 1, save_distributed_checkpoint=False),
    "fsdp2 sharded": lambda: ModelParallelStrategy(2, 1),
}


def fit(strategy, rule, folder, checkpoint=None):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=STRATEGIES[strategy](),
        max_epochs=2,
        callbacks=ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
        reload_dataloaders_every_n_epochs=1,
        use_distributed_sampler=False,
        enable_progress_bar=False,
        logger=False,
    )
    trainer.fit(module := Module(rule), ckpt_path=checkpoint)
    dist.barrier()
    found = test_fsdp1.weights(trainer.model) if "fsdp1" in strategy else zoo.weights(module)
    return {name.partition("net.")[2]: weight for name, weight in found.items()}


def whole_and_resumed(strategy, folder):
    with trainers.as_on_an_accelerator():
        for rule in ("sgd", "adamw", "muon"):
            whole = fit(strategy, rule, folder / rule)
            task.assert_close(whole, task.one_process(rule))
            halfway = folder / rule / "epoch=0.ckpt"
            task.assert_same_bits(fit(strategy, rule, folder / "resumed" / rule, halfway), whole)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_it_equals_one_process_and_resumes(strategy, tmp_path):
    world.run(2, whole_and_resumed, strategy, tmp_path)
