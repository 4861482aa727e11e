"""`AdamW` and `Muon` with constructors like torch's, for use without a config."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from optim_factory._compat import calling_zero_group
from optim_factory.distributed.wrapping import Wrapping, check_group
from optim_factory.engine.building import OPTIMIZER_CLASSES
from optim_factory.engine.optimizer import RuleOptimizer
from optim_factory.engine.options import OptionKeys, Options
from optim_factory.registry import OPTIMIZERS
from optim_factory.rules import adamw, muon
from optim_kernels.coefficients import Coefficients

if TYPE_CHECKING:
    from typing_extensions import Unpack


class AdamW(RuleOptimizer):
    """`torch.optim.AdamW`, with its defaults, on the fused step.

    Args:
        params: Parameters, named parameters or groups.
        lr: The rate: a number, or a scalar tensor.
        betas: Decay rates of the moments.
        eps: Added to the root of the second moment.
        weight_decay: Each update shrinks a weight by lr times this.
        fused: Update in one pass over memory where a kernel exists.
        foreach: Batch tensors per operation. True overrules `fused`.
        norm_group: Ranks that hold different parameters, and share one norm and one skip. Under
            `ZeroRedundancyOptimizer` it is that optimizer's group by default.
        options: `max_grad_norm` (here 0: off), `skip_nonfinite`, `precision`, `resume_settings`,
            `cautious_weight_decay` and `seed`, which mean what the config keys mean.
    """

    _rule = adamw.AdamW

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        fused: bool = True,
        foreach: bool | None = None,
        norm_group: dist.ProcessGroup | None = None,
        **options: Unpack[OptionKeys],
    ) -> None:
        config = OPTIMIZERS.classes[self._rule.name](  # `adam`'s class derives from this one.
            learning_rate=float(lr),
            betas=tuple(betas),
            eps=eps,
            weight_decay=weight_decay,
            fused=bool(fused),
            foreach=None if foreach is None else bool(foreach),
        )
        super().__init__(params, self._rule, config, Options(**options), lr)
        self._wrapping = _sharing_the_norm(norm_group)


class Muon(RuleOptimizer):
    """Muon for matrices and AdamW for the rest, as groups of one optimizer.

    A group's "algorithm" is "muon" or "adamw". Without that key, tensors of two or more dimensions
    go to Muon as (out, rest) matrices, embeddings too: only `build_optimizer` sees module roles.

    Args:
        params: Parameters, named parameters or groups.
        lr: The rate of both halves: a number, or a scalar tensor.
        weight_decay: Each update shrinks a weight by lr times this.
        momentum: The decay rate of the momentum buffer.
        nesterov: Orthogonalize the look-ahead rather than the buffer.
        betas: AdamW's moment decay rates.
        eps: Added to the root of AdamW's second moment.
        ns_steps: Newton-Schulz iterations.
        ns_backend: "gram" or "direct".
        ns_coefficients: "default", "jordan", or a list of (a, b, c).
        ns_dtype: The name of the iteration's dtype, or "auto".
        ns_kernel: The name of a back end, or "auto".
        update_scale: "match_adamw" or "original".
        matched_adamw_rms: The update's RMS under "match_adamw".
        norm_group: As for `AdamW`.
        options: Those of `AdamW`.
    """

    _rule = muon.Muon

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        nesterov: bool = True,
        *,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        ns_steps: int = 5,
        ns_backend: str = "gram",
        ns_coefficients: Coefficients = "default",
        ns_dtype: str = "auto",
        ns_kernel: str = "auto",
        update_scale: str = "match_adamw",
        matched_adamw_rms: float = 0.2,
        norm_group: dist.ProcessGroup | None = None,
        **options: Unpack[OptionKeys],
    ) -> None:
        config = muon.MuonConfig(
            learning_rate=float(lr),
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            betas=tuple(betas),  # type: ignore[arg-type]
            eps=eps,
            ns_steps=ns_steps,
            ns_backend=ns_backend,
            ns_coefficients=ns_coefficients,  # type: ignore[arg-type]
            ns_dtype=ns_dtype,
            ns_kernel=ns_kernel,
            update_scale=update_scale,
            matched_adamw_rms=matched_adamw_rms,
        )
        super().__init__(params, muon.Muon, config, Options(**options), lr)
        self._wrapping = _sharing_the_norm(norm_group)


def _sharing_the_norm(group: dist.ProcessGroup | None) -> Wrapping:
    check_group("norm_group", group)
    return Wrapping(norm_group=group or calling_zero_group())


OPTIMIZER_CLASSES.update({adamw.AdamW: AdamW, muon.Muon: Muon})
