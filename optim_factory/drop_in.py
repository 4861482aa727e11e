"""`AdamW` and `Muon` with constructors like torch's, for use without a config."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from optim_factory.call_stack import calling_zero
from optim_factory.checkpoint.average import let_wrappers_load_average
from optim_factory.config import OptimizerConfig
from optim_factory.config.ignoring import refuse
from optim_factory.config.provenance import stated_keys
from optim_factory.config.selecting import CLASS_TARGETS
from optim_factory.config.sources import plain
from optim_factory.config.values import unknown_key
from optim_factory.distributed.wrapping import Wrapping, check_group, reshard
from optim_factory.errors import ConfigError
from optim_factory.optimizer.classes import serves_its_rule
from optim_factory.optimizer.optimizer import RuleOptimizer
from optim_factory.optimizer.options import OptionKeys, Options
from optim_factory.optimizer.params.groups import GroupRules, listed_group, with_views
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.params.torch_keys import translate_muon
from optim_factory.optimizer.run import RuleRun, Run
from optim_factory.plan import make_plan, named_parameters
from optim_factory.registry import OPTIMIZERS
from optim_factory.rules import adamw, muon
from optim_factory.rules.base import Rule
from optim_kernels.newton_schulz.coefficients import Coefficients

if TYPE_CHECKING:
    from typing_extensions import Unpack


@serves_its_rule
class AdamW(RuleOptimizer):
    """`torch.optim.AdamW`, with its defaults, on the fused step.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate: a number, or a scalar tensor.
        betas: Decay rates of the moments.
        eps: Added to the root of the second moment.
        weight_decay: Decoupled weight decay, scaled by the learning rate.
        amsgrad: Divide by the largest second moment so far. It takes the portable kernels.
        maximize: Follow the gradient upwards.
        capturable: Only False: the step cannot be captured in a CUDA graph.
        differentiable: Only False: autograd does not run through the step.
        fused: Update in one pass over memory where a kernel exists.
        foreach: Use torch's foreach operators, even if `fused` is set.
        norm_group: Ranks that hold different parameters, and share one norm and one skip. Under
            `ZeroRedundancyOptimizer` it is that optimizer's group by default.
        options: `max_grad_norm` (here 0: off), `skip_nonfinite`, `max_consecutive_skips`,
            `skip_spikes`, `clip_scope`, `precision`, `state_dtype`, `cautious_weight_decay`,
            `weight_average`, `track_stats`, `seed`, `unique_group_names`, `resume_settings`,
            `resume_partial`, `step_in_backward`, `offload_state` and `compile`, which mean what
            the config keys mean.
    """

    rule_class = adamw.AdamW

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool = True,
        foreach: bool | None = None,
        norm_group: dist.ProcessGroup | None = None,
        **options: Unpack[OptionKeys],
    ) -> None:
        for name, is_on in (("capturable", capturable), ("differentiable", differentiable)):
            if is_on:
                raise ValueError(f"This AdamW cannot be {name}. Use torch.optim.AdamW for that.")
        config = OPTIMIZERS.classes[self.rule_class.name](  # `adam`'s class derives from this one.
            learning_rate=_rate(lr),
            betas=_floats(betas),
            eps=eps,
            weight_decay=weight_decay,
            fused=bool(fused),
            foreach=None if foreach is None else bool(foreach),
        )
        switches = {key: True for key, on in (("amsgrad", amsgrad), ("maximize", maximize)) if on}
        super().__init__(params, _run(self.rule_class, config, options, norm_group), lr, switches)


@serves_its_rule
class Muon(RuleOptimizer):
    """Muon for matrices and AdamW for the rest, as groups of one optimizer.

    Embeddings, output heads, routers and vectors go to AdamW. Given a module, it finds them as
    `build_optimizer` does, and given named parameters, as far as names and shapes tell. In an
    unnamed list that also has vectors, a side above 10,000 that at most two matrices have is a
    vocabulary. A group's own "algorithm", "muon" or "adamw", overrules all of this.

    Args:
        params: The model, its named parameters, its parameters, or groups of either.
        lr: The learning rate of Muon and AdamW: a number, or a scalar tensor.
        weight_decay: Decoupled weight decay, scaled by the learning rate.
        momentum: The decay rate of the momentum buffer.
        nesterov: Orthogonalize the look-ahead rather than the buffer.
        betas: AdamW's moment decay rates.
        eps: Added to the root of AdamW's second moment.
        ns_steps: Newton-Schulz iterations.
        ns_backend: "auto", "gram", "direct" or "fast".
        ns_coefficients: "default", "jordan", one (a, b, c), or a list of them.
        ns_dtype: The name of the iteration's dtype, or "auto".
        ns_kernel: The name of a back end, or "auto".
        update_scale: "match_adamw", "original" or "spectral_unclamped".
        matched_adamw_rms: The update's RMS under "match_adamw".
        adjust_lr_fn: `torch.optim.Muon`'s spelling of `update_scale`, which it overrules: None,
            "original", "spectral_unclamped" or "match_rms_adamw".
        norm_group: As for `AdamW`.
        options: Those of `AdamW`.
    """

    rule_class = muon.Muon

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        nesterov: bool = True,
        *,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        ns_steps: int = 5,
        ns_backend: str = "auto",
        ns_coefficients: Coefficients | tuple[float, float, float] = "default",
        ns_dtype: str = "auto",
        ns_kernel: str = "auto",
        update_scale: str = "match_adamw",
        matched_adamw_rms: float = 0.2,
        adjust_lr_fn: str | None = "update_scale",
        norm_group: dist.ProcessGroup | None = None,
        **options: Unpack[OptionKeys],
    ) -> None:
        keys: Group = {"update_scale": update_scale, "matched_adamw_rms": matched_adamw_rms}
        keys["ns_coefficients"] = plain(ns_coefficients)  # Hydra passes a ListConfig.
        if adjust_lr_fn != "update_scale":
            keys["adjust_lr_fn"] = adjust_lr_fn
        config = muon.MuonConfig(
            learning_rate=_rate(lr),
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            betas=_floats(betas),
            eps=eps,
            ns_steps=ns_steps,
            ns_backend=ns_backend,
            ns_dtype=ns_dtype,
            ns_kernel=ns_kernel,
            **translate_muon(keys),
        )
        run = _run(self.rule_class, config, options, norm_group)
        super().__init__(_routed(params, config), run, lr)
        if isinstance(params, nn.Module):
            let_wrappers_load_average(params, run)

    def add_param_group(self, param_group: Group) -> None:
        """Adds parameters. Those of the model are planned like the rest.

        Args:
            param_group: `params`, and any settings, in our spelling or in `torch.optim.Muon`'s.
        """
        group = translate_muon(listed_group(param_group))
        is_planned = self.optim_factory_run.planner.config is not None
        if not is_planned and not group.keys() & {"algorithm", "matrices"}:
            (group,) = with_views([group], beside=self.param_groups)
        super().add_param_group(group)


def _as_config(cls: type[AdamW | Muon], arguments: dict[str, Any]) -> dict[str, Any]:
    """The config's keys for the same optimizer. The constructor itself checks the arguments."""
    named = inspect.signature(cls).parameters.keys() - {"options"}
    if unknown := sorted(arguments.keys() - named - OptionKeys.__optional_keys__):
        known = sorted(named | OptionKeys.__optional_keys__)
        raise unknown_key(unknown[0], arguments[unknown[0]], known)
    try:
        run = cls([nn.Parameter(torch.zeros(2, 2, device="cpu"))], **arguments).optim_factory_run
    except ConfigError as error:
        error.key = "lr" if error.key == "learning_rate" else error.key
        raise
    except (TypeError, ValueError) as error:
        problem = f"{cls.__name__} refuses these arguments: {str(error).rstrip('.')}"
        raise ConfigError(problem) from None
    for key in filter(arguments.get, ("amsgrad", "maximize", "seed")):
        problem = f"is a valid argument of {cls.__name__}, but a config has no such optimizer key"
        refuse(key, ConfigError(problem, key=key, value=arguments[key]))
    config, options = run.rules.main.config, vars(run.options).keys() - {"seed"}
    keys = {key: value for key, value in vars(config).items() if key in stated_keys(config)}
    keys |= {"max_grad_norm": Options.max_grad_norm, "resume_settings": Options.resume_settings}
    keys |= {key: value for key, value in arguments.items() if key in options}
    return {"optimizer_type": config.optimizer_type, **keys}


CLASS_TARGETS.update({cls.__name__: functools.partial(_as_config, cls) for cls in (AdamW, Muon)})


def _routed(params: nn.Module | ParamsT, config: muon.MuonConfig) -> ParamsT:
    """The groups, with how Muon reads each parameter. One group alone may not tell."""
    if isinstance(params, nn.Module):
        reshard(params)
        plans = make_plan(params, config, strict=False, include_frozen=True).params
        named = named_parameters(params)
        return [{"params": list(named.items()), "matrices": [plans[n].matrix for n in named]}]
    if isinstance(params, Tensor | set) or not (items := list[Any](params)):
        return params  # torch refuses these, or warns of them.
    groups = items if isinstance(items[0], dict) else [{"params": items}]
    if zero := calling_zero():
        pairs = zip(groups, with_views(zero.param_groups), strict=True)
        return [{**group, "algorithm": _only_algorithm(whole)} for group, whole in pairs]
    return with_views(list(map(listed_group, groups)))


def _only_algorithm(group: Group) -> str:
    """ZeRO passes on learning rates by the groups' positions, so none of them may be split."""
    if "algorithm" in group:
        return str(group["algorithm"])
    if any(group["matrices"]) and not all(group["matrices"]):
        raise ValueError(
            "Under ZeroRedundancyOptimizer a group cannot hold both Muon's and AdamW's parameters. "
            'Pass the hidden matrices in a group with "algorithm": "muon", and the others in one '
            'with "algorithm": "adamw".'
        )
    return "muon" if all(group["matrices"]) else "adamw"


def _rate(lr: float | Tensor) -> float:
    if isinstance(lr, Tensor) and lr.numel() != 1:
        raise ValueError(f"Tensor lr must be 1-element, and this one has {lr.numel()}.")
    return float(lr)


def _floats(betas: Any) -> Any:
    if not isinstance(betas, Iterable):
        return betas  # The config refuses it by name.
    return tuple(beta.item() if isinstance(beta, Tensor) else beta for beta in betas)


def _run(
    rule: type[Rule], config: OptimizerConfig, keys: OptionKeys, group: dist.ProcessGroup | None
) -> RuleRun:
    check_group("norm_group", group)
    if group is None and (zero := calling_zero()):
        group = zero.process_group
    options = Options(**keys)
    wrapping = Wrapping(norm_group=group, clips=options.clips)
    return Run(GroupRules(rule, config), options, wrapping)
