"""archai's `NvidiaTrainingArguments`."""

from __future__ import annotations

from optim_factory.frameworks.base import Dialect, Keys, key, schedule


class Archai(Dialect):
    companions = ("iterator_roll", "mixed_qat", "per_device_global_batch_size", "fp16")

    optim: str = key("jitlamb")
    learning_rate: float = key(0.01, ge=0)
    weight_decay: float = key(0.0, ge=0)
    momentum: float = key(0.0, "optimizer.momentum", ge=0)
    max_grad_norm: float = key(0.25, ge=0)
    max_steps: int = key(40_000, "scheduler.num_training_steps", gt=0)
    lr_scheduler_type: str = key("cosine")
    lr_scheduler_warmup_steps: int = key(1000, "scheduler.num_warmup_steps", ge=0)
    lr_scheduler_min_lr: float = key(0.001, "scheduler.min_lr", ge=0)
    lr_scheduler_max_steps: int | None = key(None, "scheduler.decay_end_step", ge=0)
    lr_scheduler_patience: float = key(0.0, "scheduler.patience", ge=0)
    lr_scheduler_decay_rate: float = key(0.5, "scheduler.factor", ge=0, lt=1)
    qat: bool = key(False)
    lr_qat_scheduler_type: str = key("cosine")
    gradient_accumulation_steps: int = key(1, "gradient_accumulation_steps", gt=0)
    seed: int = key(42, "seed", ge=0)

    def optimizer_keys(self) -> Keys:
        decay: Keys = {"weight_decay": self.weight_decay}
        rules: dict[str, Keys] = {
            "sgd": {"momentum": self.momentum},
            "adam": decay,
            "adagrad": {},
            "lamb": decay | {"optimizer_type": "jitlamb"},
            "jitlamb": decay,
        }
        name = self.one_of("optim", rules)
        for unused in ("weight_decay", "momentum"):
            if getattr(self, unused) and unused not in rules[name]:
                self.decline(unused, f"has no effect under archai's {name}", "Remove it.")
        common = {"learning_rate": self.learning_rate, "max_grad_norm": self.max_grad_norm}
        return {"optimizer_type": name} | rules[name] | common

    def scheduler_keys(self) -> Keys:
        warmup, floor = self.lr_scheduler_warmup_steps, self.lr_scheduler_min_lr
        first_lr = 0.01 * self.learning_rate
        schedules: dict[str, Keys] = {
            "constant": {},
            "cosine": {"min_lr": floor, "decay_end_step": self.lr_scheduler_max_steps or None},
            "inv_sqrt": {"scheduler_type": "inverse_sqrt", "peak_scale": max(warmup, 1) ** -0.5},
            "cyclic_cosine": {"min_lr": floor, "warmup_shape": "cosine", "lr_start": first_lr},
            "dev_perf": {
                "scheduler_type": "reduce_on_plateau",
                "min_lr": floor,
                "patience": int(self.lr_scheduler_patience),  # It is compared with a count.
                "factor": self.lr_scheduler_decay_rate,
            },
        }
        chosen_by = "lr_qat_scheduler_type" if self.qat else "lr_scheduler_type"
        name = self.one_of(chosen_by, schedules, "scheduler")
        return schedule(name, self.max_steps, num_warmup_steps=warmup) | schedules[name]

    def shares_of_default_horizon(self) -> dict[str, float]:
        return {} if "max_steps" in self.paths else {"num_training_steps": 1.0}
