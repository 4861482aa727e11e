"""Trains under Lightning. Start it with python or torchrun."""

import os

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from toy import Regressor, parse_args, samples

from optim_factory import build_optimizer, build_scheduler


class Task(lightning.LightningModule):
    def __init__(self, cfg):
        super().__init__()
        self.cfg = cfg
        self.regressor = Regressor()

    def training_step(self, batch):
        loss = self.regressor(**batch)["loss"]
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        # `trainer.model` is this module, inside DDP where there is one.
        optimizer = build_optimizer(self.trainer.model, self.cfg)
        updates = self.trainer.estimated_stepping_batches
        scheduler = build_scheduler(optimizer, self.cfg, num_training_steps=updates)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def train(cfg, out, resume=None):
    torch.manual_seed(cfg.seed)
    trainer = lightning.Trainer(  # The optimizer clips: set no gradient_clip_val.
        max_epochs=cfg.num_epoch,
        accumulate_grad_batches=cfg.gradient_accumulation_steps,
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        callbacks=ModelCheckpoint(out, "{epoch}", save_top_k=-1),
        logger=False,
    )
    task = Task(cfg)
    trainer.fit(task, DataLoader(samples(), cfg.batch_size_per_gpu), ckpt_path=resume)
    return task.regressor


if __name__ == "__main__":
    train(*parse_args(__doc__))
