"""Trains under the Hugging Face Trainer. Start it with python or torchrun."""

import torch
from toy import Regressor, parse_args, samples
from transformers import TrainingArguments

from optim_factory.integrations.transformers import ConfiguredTrainer


def train(cfg, out, resume=None):
    torch.manual_seed(cfg.seed)
    args = TrainingArguments(
        output_dir=str(out),
        num_train_epochs=cfg.num_epoch,
        per_device_train_batch_size=cfg.batch_size_per_gpu,
        gradient_accumulation_steps=cfg.gradient_accumulation_steps,
        seed=cfg.seed,
        logging_strategy="epoch",
        save_strategy="epoch",
        use_cpu=not torch.accelerator.is_available(),
    )
    trainer = ConfiguredTrainer(Regressor(), args, train_dataset=samples(), optim_config=cfg)
    trainer.train(resume_from_checkpoint=resume)
    return trainer.model


if __name__ == "__main__":
    train(*parse_args(__doc__))
