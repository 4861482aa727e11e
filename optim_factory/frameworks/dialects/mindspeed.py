"""MindSpeed's and Megatron's command-line flags, under their argparse names."""

from __future__ import annotations

import functools
import math
import re
from typing import Any

from optim_factory.config.values import is_none
from optim_factory.frameworks.base import Dialect, Keys, adamw, key, refused
from optim_factory.frameworks.dialects.batch_growth import Growth, ramped, stepped
from optim_factory.frameworks.source import Source

_ADAM_KERNELS = "fused_adamw", "fused_torch_adamw", "fused_ema_adamw"
_SCHEDULE_TYPES = {
    "constant": "constant",
    "linear": "linear",
    "cosine": "cosine",
    "inverse-square-root": "inverse_sqrt",
    "WSD": "warmup_stable_decay",
}
_COEFFICIENTS = {"simple": "jordan", "polar_express": "polar_express"}
# From modded-nanogpt's medium track. Megatron repeats them for more than five steps.
_QUINTIC = (
    [4.0848, -6.8946, 2.9270],
    [3.9505, -6.3029, 2.6377],
    [3.7418, -5.5913, 2.3037],
    [2.8769, -3.1427, 1.2046],
    [2.8366, -3.0525, 1.2012],
)
_NEEDS_FIXED_BATCH = (
    "is read only with a fixed batch size",
    "Choose another, or fix the batch size.",
)
_RAMP_PIECES = 256  # This many line segments follow a cosine to 1e-5 of its height.
# Options of a feature that has its own switch, and choices of a kernel or a layout.
_IDLE = (
    r"(qk_clip|mup|lu_lora|lion|soap|adaptive_muon)_.+|use_precision_aware_optimizer"
    r"|muon_(tp_mode|fp32_matmul_prec|use_syrk|ns_batch_size|(no_)?concurrent_groups)"
)


class MindSpeed(Dialect):
    section = "MODEL_ARGS"
    companions = ("tensor_model_parallel_size", "bf16", "fp16")
    dashes = True

    optimizer: str = key("adam")
    optimizer_selection: str = key("fused_adamw")
    lr: float | None = key(None, ge=0)
    weight_decay: float = key(0.01, ge=0)
    clip_grad: float = key(1.0, ge=0)
    adam_beta1: float = key(0.9, ge=0, lt=1)
    adam_beta2: float = key(0.999, ge=0, lt=1)
    adam_eps: float = key(1e-8, ge=0)
    sgd_momentum: float = key(0.9, "optimizer.momentum", ge=0)
    ema_decay: float = key(0.9999, ge=0, le=1)
    muon_momentum: float = key(0.9, ge=0, lt=1)
    muon_nesterov: bool = key(False)
    muon_use_nesterov: bool | None = key(None)
    muon_num_ns_steps: int = key(5, ge=1, le=100)
    muon_coefficient_type: str = key("quintic")
    muon_scale_mode: str = key("spectral")
    muon_extra_scale_factor: float = key(1.0, gt=0)
    muon_split_qkv: bool = key(True)
    muon_no_split_qkv: bool | None = key(None)
    muon_scalar_optimizer: str = key("adam")
    decoupled_lr: float | None = key(None, ge=0)
    decoupled_min_lr: float | None = key(None, ge=0)
    apply_wd_to_qk_layernorm: bool = key(False)
    no_weight_decay_cond_type: str | None = key(None, choices=("apply_wd_to_qk_layernorm",))
    start_weight_decay: float | None = key(None, ge=0)
    end_weight_decay: float | None = key(None, ge=0)
    weight_decay_incr_style: str = key("constant", choices=("constant", "linear", "cosine"))
    reuse_fp32_param: bool = key(False)
    bf16: bool | None = key(False)
    fp16: bool | None = key(False)
    yaml_bf16: bool | None = key(None, at="model_parallel.bf16")
    yaml_fp16: bool | None = key(None, at="model_parallel.fp16")
    lr_decay_style: str = key("linear")
    min_lr: float = key(0.0, "scheduler.min_lr", ge=0)
    train_iters: int | None = key(None, "scheduler.num_training_steps", ge=0)
    lr_decay_iters: int | None = key(None, "scheduler.decay_end_step", gt=0)
    lr_warmup_iters: int = key(0, "scheduler.num_warmup_steps", ge=0)
    lr_wsd_decay_iters: int | None = key(None, ge=0)
    train_samples: int | None = key(None, ge=0)
    lr_decay_samples: int | None = key(None, gt=0)
    lr_warmup_samples: int = key(0, ge=0)
    lr_wsd_decay_samples: int | None = key(None, ge=0)
    lr_warmup_fraction: float | None = key(None, "scheduler.warmup_ratio", ge=0, le=1)
    lr_warmup_init: float = key(0.0, "scheduler.lr_start", ge=0)
    lr_wsd_decay_style: str = key(
        "exponential", choices=("exponential", "linear", "cosine", "minus_sqrt")
    )
    micro_batch_size: int | None = key(None, "batch_size_per_gpu", gt=0)
    global_batch_size: int | None = key(None, minor=True, gt=0)
    rampup_batch_size: Any = key(None)
    step_batch_size_schedule: Any = key(None)
    seed: int = key(1234, "seed", ge=0)
    head_lr_mult: Any = refused(1.0)
    decoupled_weight_decay: Any = refused(True)
    qk_clip: Any = refused(False)
    use_mup: Any = refused(False)
    lr_mult_router: Any = refused(1.0)
    lu_lora_final_layer_index: Any = refused()

    @classmethod
    def claims(cls, source: Source) -> bool:
        return bool(source.keys("MODEL_ARGS"))

    def is_idle(self, name: str, value: Any) -> bool:
        is_full_precision = name.endswith("_dtype") and str(value).endswith("32")
        return is_full_precision or bool(re.fullmatch(_IDLE, name))

    def optimizer_keys(self) -> Keys:
        if self.reuse_fp32_param and self.fp16:
            raise self.refusal("reuse_fp32_param", "is for bf16 only", "Use --bf16, or remove it.")
        # Megatron updates 16-bit weights through fp32 masters; the flag only saves their memory.
        has_masters = self.reuse_fp32_param or self.bf16 or self.fp16
        keys = self._rule() | self.no_decay_keys()
        keys |= {"weight_decay": self.weight_decay, "max_grad_norm": self.clip_grad}
        if has_masters or self.yaml_bf16 or self.yaml_fp16:
            keys["precision"] = "master"
        if self.lr is not None:
            self.not_above("lr", "min_lr", "lr_warmup_init")
            keys["learning_rate"] = self.lr
        if self.decoupled_lr is not None:
            keys["lr_groups"] = [*keys.get("lr_groups", ()), self._decoupled(self.decoupled_lr)]
        return keys

    def _rule(self) -> Keys:
        name = self.one_of("optimizer", ("adam", "sgd", "muon", "dist_muon"))
        adam = adamw((self.adam_beta1, self.adam_beta2), self.adam_eps)
        if name == "sgd":
            return {"optimizer_type": "sgd", "momentum": self.sgd_momentum}
        if name != "adam":
            return adam | self.muon()
        if self.one_of("optimizer_selection", _ADAM_KERNELS) == "fused_ema_adamw":
            return adam | {"optimizer_type": "ema_adamw", "ema_decay": self.ema_decay}
        return adam

    def muon(self) -> Keys:
        self.one_of("muon_scalar_optimizer", ("adam",))
        table = self.one_of("muon_coefficient_type", ("quintic", *_COEFFICIENTS))
        quintic = [_QUINTIC[step % len(_QUINTIC)] for step in range(self.muon_num_ns_steps)]
        scale: Keys = {"matched_adamw_rms": self.muon_extra_scale_factor}
        if self.one_of("muon_scale_mode", ("spectral", "shape_scaling")) != "spectral":
            if self.muon_extra_scale_factor != 1:
                problem, fix = "is read only beside spectral", "Fold it into the learning rate."
                raise self.refusal("muon_extra_scale_factor", problem, fix)
            scale = {"update_scale": "original"}
        return scale | {
            "optimizer_type": "muon",
            "momentum": self.muon_momentum,
            "nesterov": bool(self.muon_nesterov or self.muon_use_nesterov),
            "ns_steps": self.muon_num_ns_steps,
            "ns_coefficients": _COEFFICIENTS.get(table, quintic),
            "splits": "auto" if self.muon_split_qkv and not self.muon_no_split_qkv else [],
        }

    def no_decay_keys(self) -> Keys:
        if not (self.apply_wd_to_qk_layernorm or self.no_weight_decay_cond_type):
            return {"no_decay_1d": True}
        others = {"roles": ["vector"], "match": [r"(?!.*\b[qk]_(layer)?norm\.)"]}
        return {"lr_groups": [{"name": "no_decay", "weight_decay": 0.0, **others}]}

    def _decoupled(self, rate: float) -> Keys:
        """The group of the word embedding and the output layer, with a schedule of its own."""
        floor = "min_lr" if self.decoupled_min_lr is None else "decoupled_min_lr"
        self.not_above("decoupled_lr", floor, "lr_warmup_init")
        return {
            "name": "decoupled",
            "roles": ["embedding", "head"],
            "match": [r"(?!.*(position|pos_emb|wpe|token_?type))"],
            "lr": rate,
            "scheduler": self.curve(rate, getattr(self, floor)),
        }

    def scheduler_keys(self) -> Keys:
        keys = self.curve(self.lr, self.min_lr) | self._weight_decay_ramp()
        return keys | {"num_training_steps": self._total_steps()}

    @functools.cached_property
    def _growth(self) -> Growth | None:
        steps, ramp = self.step_batch_size_schedule, self.rampup_batch_size
        has_steps = steps and not is_none(steps)
        if self.train_samples and has_steps:
            path = self.source.find((*self.heading, "seq_length"))
            return stepped(steps, path and self.source.take(path), self.train_samples)
        if not is_none(ramp):
            if self.train_samples:
                return ramped(ramp, self.needed("global_batch_size"), self.train_samples)
            problem = "needs a run that is counted in samples, as it does in Megatron"
            raise self.refusal("rampup_batch_size", problem, "Use --train-samples, or remove it.")
        if has_steps:
            problem = "changes the schedule, and is read only in a run that is counted in samples"
            self.decline("step_batch_size_schedule", problem, "Use --train-samples.")
        return None

    def _total_steps(self) -> int | None:
        length = self._updates("train_iters", "train_samples")
        return self._growth.updates if self._growth else None if length is None else int(length)

    def _updates(self, iters: str, samples: str) -> float | None:
        """A length that is given in updates or in samples. Samples need not fill whole updates."""
        if not (count := getattr(self, samples)):
            return getattr(self, iters)  # type: ignore[no-any-return]
        if getattr(self, iters):
            raise self.refusal(samples, f"cannot be combined with {iters}", "Remove one.")
        batch = self._growth.sizes[-1][1] if self._growth else self.needed("global_batch_size")
        if not batch:
            raise self.refusal(samples, "needs the batch size", "Add --global-batch-size.")
        return count / batch if count % batch else count // batch  # type: ignore[no-any-return]

    def curve(self, peak: float | None, floor: float) -> Keys:
        name = _SCHEDULE_TYPES[self.one_of("lr_decay_style", _SCHEDULE_TYPES, "scheduler")]
        length = self._updates("train_iters", "train_samples")
        end = self._updates("lr_decay_iters", "lr_decay_samples")
        if end is None and length != self._total_steps():
            end = length
        keys: Keys = {"scheduler_type": name, "lr_start": self.lr_warmup_init}
        if name != "constant":
            keys |= {"min_lr": floor, "decay_end_step": end}
        if self._growth:
            if name not in ("constant", "linear", "cosine"):
                raise self.refusal("lr_decay_style", *_NEEDS_FIXED_BATCH)
            sizes = self._growth.sizes
            keys |= {"scheduler_type": "growing_batch", "decay_shape": name, "batch_sizes": sizes}
        has_warmup = self.lr_warmup_iters or self.lr_warmup_samples or self.lr_warmup_fraction
        if name == "inverse_sqrt" and not has_warmup and self.needed("global_batch_size") != 1:
            problem = "without a warm-up Megatron decays by samples, which we do not count"
            raise self.refusal("lr_decay_style", problem, "Add --lr-warmup-iters.")
        if name == "warmup_stable_decay":
            if (tail := self._updates("lr_wsd_decay_iters", "lr_wsd_decay_samples")) is None:
                raise self.refusal("lr_wsd_decay_iters", "is required by WSD", "Add it.")
            shape = self.lr_wsd_decay_style.replace("minus_sqrt", "1-sqrt")
            keys |= {"num_decay_steps": tail, "decay_shape": shape}
        return keys | self._warmup(self._total_steps() or 0, end, peak)

    def _warmup(self, total: int, end: float | None, peak: float | None) -> Keys:
        """`lr_warmup_fraction` is a share of the decay's length, not rounded to whole updates."""
        name, steps = "lr_warmup_samples", self._updates("lr_warmup_iters", "lr_warmup_samples")
        if (ratio := self.lr_warmup_fraction) is not None:
            name = "lr_warmup_fraction"
            if steps:
                raise self.refusal(name, "cannot be combined with a warm-up length", "Remove one.")
            if end is None:
                return {"warmup_ratio": ratio, "warmup_rounding": "exact"}
            steps = ratio * end
        if not steps or not steps % 1:
            return {"num_warmup_steps": int(steps or 0)}
        if not total:
            raise self.refusal(name, "needs the total training steps", "Add --train-iters.")
        if steps <= total:
            return {"warmup_ratio": steps / total, "warmup_rounding": "exact"}
        # The run ends within the warm-up, so extend the same line to the next whole update.
        whole, start = math.ceil(steps), self.lr_warmup_init
        scale = (start + (peak - start) * whole / steps) / peak if peak else 1.0
        return {"num_warmup_steps": whole, "peak_scale": scale, "lr_start": start / scale}

    def _weight_decay_ramp(self) -> Keys:
        start, end = self.start_weight_decay, self.end_weight_decay
        if self.weight_decay_incr_style == "constant":
            for name in ("start_weight_decay", "end_weight_decay"):
                if getattr(self, name) not in (None, self.weight_decay):
                    problem = "has no effect while the weight decay's style is constant"
                    self.decline(name, problem, "Set --weight-decay-incr-style, or remove it.")
            return {}
        if self._growth:
            raise self.refusal("weight_decay_incr_style", *_NEEDS_FIXED_BATCH)
        if start is None or end is None:
            fix = "Add --start-weight-decay and --end-weight-decay."
            raise self.refusal("weight_decay_incr_style", "needs both ends", fix)
        length = self._updates("train_iters", "train_samples")
        reached = int(length) / length if length else 1.0  # A last, partial batch never runs.
        if self.weight_decay_incr_style == "linear":
            heights = {0.0: 0.0, 1.0: reached}
        else:
            pieces = min(int(length or 0) or _RAMP_PIECES, _RAMP_PIECES)
            shares = (piece / pieces for piece in range(pieces + 1))
            heights = {x: (1 - math.cos(math.pi * x * reached)) / 2 for x in shares}
        points = [[f"{100 * x:.15g}%", start + (end - start) * y] for x, y in heights.items()]
        return {"ramps": {"weight_decay": points}}
