"""`averaged_weights`: the average by parameter name, from an optimizer or from its checkpoint."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from optim_factory._compat import fsdp2_modules, is_fsdp1_parameter, own_modules
from optim_factory.distributed.layouts import is_dtensor
from optim_factory.errors import listed
from optim_factory.optimizer.params.groups import allows_average
from optim_factory.optimizer.run import AnyRun, run_of
from optim_factory.optimizer.state.average import begun
from optim_factory.optimizer.state.specs import AVERAGE, average_decay
from optim_factory.optimizer.torch_schedulers import innermost
from optim_factory.plan.structure.tree import named_parameters, wrapped_key

_NO_AVERAGE = "keeps no average of the weights. Set `optimizer.weight_average` in the config."
_GUARDED = weakref.WeakSet[nn.Module]()


def averaged_weights(optimizer: Optimizer | Mapping[str, Any]) -> dict[str, Tensor]:
    """The average of the weights by parameter name, without a copy and without touching the model.

    It suits `model.load_state_dict(..., strict=False)` and `torch.func.functional_call`, also
    between a forward and a backward pass. The names are those of the model without its wrappers.
    `load_state_dict` also takes them on the DDP or `torch.compile` wrappers that the optimizer was
    built from. The tensors are the optimizer's own, in float32 at least and sharded like the
    parameters: do not write to them. A load replaces them, so call this function wherever you need
    them.

    It leaves out buffers, frozen parameters, the groups with `weight_average: false` and, of a
    checkpoint, the parameters that had not been updated yet.

    Args:
        optimizer: One that keeps an average, or what its `state_dict()` or DCP's
            `get_optimizer_state_dict` returned.

    Raises:
        ValueError: No average is kept, the parameters have no names, or FSDP1 or DeepSpeed has
            flattened them.
    """
    found = dict(_of_checkpoint(optimizer) if isinstance(optimizer, Mapping) else _of(optimizer))
    if found and all(name.startswith("#") for name in found):
        raise ValueError(
            "The optimizer's parameters have no names. Give it model.named_parameters(), or use "
            "build_optimizer."
        )
    return found


def let_wrappers_load_average(model: nn.Module, run: AnyRun) -> None:
    """Without this, loading the average into a wrapper would match no name, and say nothing."""
    for wrapper in filter(wrapped_key, model.modules()) if _keeps_average(run) else ():
        wrapper.register_load_state_dict_pre_hook(_add_wrapped_key)


def _add_wrapped_key(wrapper: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Renames `weight` to `module.weight`, as torch's own checkpointing wrapper does for itself."""
    key, unwrapped = wrapped_key(wrapper), named_parameters(wrapper)
    for name in [each.removeprefix(prefix) for each in state if each.startswith(prefix)]:
        if name in unwrapped or name.partition(".")[0] not in own_modules(wrapper):
            state[f"{prefix}{key}.{name}"] = state.pop(prefix + name)


def _keeps_average(run: AnyRun) -> bool:
    own_decay = average_decay(run.rules.main, run.options) if run.rules else None
    return bool(run.options.weight_average) or own_decay is not None


def _of(optimizer: Optimizer) -> Iterator[tuple[str, Tensor]]:
    if not isinstance(inner := innermost(optimizer), Optimizer):
        raise TypeError(f"Expected an optimizer or its state_dict, not {type(optimizer).__name__}.")
    if (run := run_of(inner)) is None:
        raise ValueError(
            f"This {type(inner).__name__} is not from build_optimizer, and {_NO_AVERAGE}"
        )
    if (average := getattr(inner, "optim_factory_average", None)) is None:
        raise ValueError(
            "DeepSpeed keeps the optimizer's state in its own partitions, which have no average "
            "by parameter name. Use DDP or FSDP2."
        )
    if not _keeps_average(run):
        raise ValueError(f"The optimizer {_NO_AVERAGE}")
    averages = average.by_param(inner)
    if any(map(is_fsdp1_parameter, averages)):
        raise ValueError(
            "FSDP1 flattens the parameters, so a rank has only a slice of each average. Use "
            "`with optimizer.ema_weights():`, pass FSDP.optim_state_dict(model, optimizer), or "
            "use FSDP2 (fully_shard)."
        )
    _guard_fsdp2(averages)
    for group in inner.param_groups:
        for name, param in _named(group):
            if param in averages:
                yield name, averages[param].detach()


def _named(group: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    names = group.get("param_names") or ["#"] * len(group["params"])
    if len(names) != len(group["params"]):
        raise ValueError(
            "The state is in flat partitions, as under DeepSpeed's ZeRO, which have no average by "
            "parameter name. Use DDP or FSDP2."
        )
    return zip(names, group["params"], strict=True)


def _of_checkpoint(checkpoint: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    is_nested = {"state", "param_groups"} <= checkpoint.keys()
    named = _nested_states(checkpoint) if is_nested else _flat_states(checkpoint)
    states = {name: state for name, state in named if AVERAGE in state}
    if not (updated := begun(states)):
        raise ValueError(
            "The checkpoint has no average of the weights: its run had no `weight_average`, or "
            "had taken no step."
        )
    return ((name, states[name][AVERAGE]) for name in updated)


def _nested_states(checkpoint: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """It skips the groups without an average, for which FSDP1's checkpoints hold zeros."""
    for group in filter(allows_average, checkpoint["param_groups"]):
        keys = group["params"]
        are_names = any(isinstance(key, str) for key in keys)  # As DCP and FSDP1 make them.
        for name, key in zip(keys, keys, strict=True) if are_names else _named(group):
            yield name, checkpoint["state"].get(key, {})


def _flat_states(checkpoint: Mapping[str, Any]) -> Iterable[tuple[str, Mapping[str, Any]]]:
    """DCP's flattened form has keys such as `state.head.weight.ema`."""
    states = defaultdict[str, dict[str, Any]](dict)
    for path, value in checkpoint.items():
        name, _, entry = str(path).rpartition(".")
        if name.startswith("state."):
            name = name.removeprefix("state.")
            if checkpoint.get(f"param_groups.{name}.weight_average") is not False:
                states[name][entry] = value
    if not states:
        raise ValueError(
            "Expected what optimizer.state_dict() returned, with the keys `state` and "
            f"`param_groups`, and this has {listed(map(str, checkpoint)) or 'no keys'}."
        )
    return states.items()


def _guard_fsdp2(params: Collection[Tensor]) -> None:
    """FSDP2 would put the live weights back in the place of those that `functional_call` gives."""
    for module in fsdp2_modules(params) if any(map(is_dtensor, params)) else ():
        if module not in _GUARDED:
            _GUARDED.add(module)
            module.register_forward_pre_hook(_refuse_functional_call, prepend=True)


def _refuse_functional_call(module: nn.Module, _: object) -> None:
    if not all(isinstance(param, nn.Parameter) for param in module.parameters()):
        raise RuntimeError(
            "FSDP2 ignores the tensors that functional_call is given, and would run the live "
            "weights. Shard a copy of the model in the same way, and fill it with "
            "teacher.load_state_dict(averaged_weights(optimizer), strict=False)."
        )
