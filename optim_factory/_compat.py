"""The private names of torch, OmegaConf and the trainers that this package relies on.

tests/test_compat.py fails when one of them moves, or when one is used anywhere else. The kernels
import nothing from here, so their operators are listed in `optim_kernels._compat`.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice, repeat
from operator import attrgetter
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils import parametrize
from torch.optim import Optimizer
from torch.utils import _pytree

if TYPE_CHECKING:
    import torch.distributed as dist
    from omegaconf import DictConfig, ListConfig

disable_dynamo = _disable_dynamo
"""Unlike `torch.compiler.disable`, it does not import the compiler, which takes seconds."""

ConvNd = _ConvNd

WRAPPED_MODULE_KEYS = frozenset(
    {
        "_orig_mod",
        "_checkpoint_wrapped_module",
        "_fsdp_wrapped_module",
        "_forward_module",
        "_original_module",
    }
)
"""Where torch.compile, activation checkpointing, FSDP1 and Lightning Fabric keep what they wrap."""

SHARD_PLACEMENTS = ("Shard", "_StridedShard")
"""The second, which FSDP2 uses over tensor parallel, is no subclass of the first."""


@contextmanager
def profiled(name: str) -> Iterator[None]:
    """`record_function` while a profiler runs. Otherwise it would only slow a small step down."""
    is_on = torch._C._autograd._profiler_enabled()
    with torch.profiler.record_function(name) if is_on else nullcontext():
        yield


def own_parameters(module: nn.Module) -> Mapping[str, nn.Parameter | None]:
    """Unlike `named_parameters`, with each name of a tied weight, and with no wrapper's say."""
    return module._parameters


def own_modules(module: nn.Module) -> Mapping[str, nn.Module | None]:
    return module._modules


def version(tensor: Tensor) -> int:
    """The counter that each in-place operator raises."""
    return tensor._version


def local(tensor: Tensor) -> Tensor:
    """The part of a tensor that this rank stores."""
    return getattr(tensor, "_local_tensor", tensor)


def all_local(tensors: Sequence[Any]) -> list[Any]:
    """`local` of each, with no Python for each. None stays None."""
    return _attributes(tensors, "_local_tensor", tensors)


def all_specs(tensors: Sequence[Any]) -> list[Any]:
    """Each DTensor's record of its mesh, placements and shape; None for anything else."""
    return _attributes(tensors, "_spec", repeat(None))


def _attributes(items: Sequence[Any], name: str, defaults: Iterable[Any]) -> list[Any]:
    """Nearly always all have it or all are plain tensors, and either is quick."""
    try:
        return list(map(attrgetter(name), items))
    except AttributeError:
        if set(map(type, items)) == {Tensor}:
            return list(islice(defaults, len(items)))
        return list(map(getattr, items, repeat(name), defaults))


def dtensor_grads(params: Sequence[Tensor]) -> list[Tensor | None]:
    """Each one's `grad`. Asking a subclass for its `__torch_function__` would double the time."""
    with torch._C.DisableTorchFunctionSubclass():
        return list(map(attrgetter("grad"), params))


foreach_copy_ = torch._foreach_copy_


def is_fsdp1_parameter(param: Tensor) -> bool:
    """Whether it is a flat parameter of FSDP1, or under `use_orig_params` a slice of one."""
    return hasattr(param, "_fsdp_flattened") or hasattr(param, "_is_flat_param")


class Fsdp1Slice(NamedTuple):
    """Where a parameter lies in a flat one, of which each rank holds `shard_size` elements."""

    param: Tensor
    shape: tuple[int, ...]
    offset: int
    shard_size: int


def fsdp1_slices(model: nn.Module) -> Iterator[Fsdp1Slice]:
    """The original parameters that FSDP1 keeps under `use_orig_params`."""
    for module in model.modules():
        flat = getattr(vars(module).get("_handle"), "flat_param", None)
        if flat is None or flat._params is None:
            continue
        sizes, is_padding = flat._numels_with_padding, flat._is_padding_mask
        starts = itertools.accumulate(sizes, initial=0)
        offsets = (start for start, pads in zip(starts, is_padding, strict=False) if not pads)
        for param, shape, offset in zip(flat._params, flat._shapes, offsets, strict=True):
            yield Fsdp1Slice(param, tuple(shape), offset, flat._sharded_size.numel())


def _sharded_fsdp1_handles(model: nn.Module) -> list[Any]:
    """Those of every unit under the same root as the model's. There are none before a first use."""
    orders = {vars(module).get("_exec_order_data") for module in model.modules()}
    handles = (handle for order in orders if order for handle in order.all_handles)
    return [handle for handle in handles if handle.uses_sharded_strategy]


def in_summon_full_params(model: nn.Module) -> bool:
    states = (handle._training_state.name for handle in _sharded_fsdp1_handles(model))
    return "SUMMON_FULL_PARAMS" in states


@torch.inference_mode(False)
def free_fsdp1_gathers(model: nn.Module) -> None:
    """FSDP1 keeps some gathered weights until a backward pass, and does not gather those again."""
    for handle in _sharded_fsdp1_handles(model):
        from torch.distributed.fsdp._common_utils import _no_dispatch_record_stream
        from torch.distributed.utils import _free_storage

        # The second serves evaluation in full precision.
        for name in ("_full_param_padded", "_full_prec_full_param_padded"):
            gathered = getattr(handle.flat_param, name, None)
            if gathered is not None and gathered.untyped_storage().size():
                handle.reshard(free_unsharded_flat_param=False)
                handle._prefetched = False
                _no_dispatch_record_stream(gathered, handle._device_handle.current_stream())
                _free_storage(gathered)


def fsdp2_modules(params: Iterable[Tensor]) -> Iterator[Any]:
    """The modules that shard any of these parameters. A parameter does not know its module."""
    from torch.distributed._composable_state import _module_state_mapping

    wanted = set(map(id, params))
    for module in list(_module_state_mapping):
        if get_state := getattr(module, "_get_fsdp_state", None):
            state = get_state()
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            shards = (p.sharded_param for group in groups if group for p in group.fsdp_params)
            if not wanted.isdisjoint(map(id, shards)):
                yield module


def clear_parametrization_cache() -> None:
    """Inside `parametrize.cached()`, a weight such as `weight_norm`'s is computed only once."""
    parametrize._cache.clear()


def wrap_shard(part: Tensor, mesh: Any, placements: Sequence[Any], whole: Tensor) -> Tensor:
    """`DTensor.from_local`, but the part stays on its device, as under FSDP2's CPU offload."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    meta = TensorMeta(whole.shape, whole.stride(), part.dtype)
    return DTensor(part, DTensorSpec(mesh, tuple(placements), meta), requires_grad=False)


class StoragelessTensor(Tensor):
    """The base of a tensor that has a shape, a dtype and a device, and answers every operator."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor, device: torch.device, *_: Any) -> Any:
        return Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=device
        )


TO_COPY = torch.ops.aten._to_copy.default
map_tensors = _pytree.tree_map_only


def reduced_by_ddp(ddp: nn.parallel.DistributedDataParallel) -> int:
    """How many parameters DDP averages: those that required gradients when it wrapped them."""
    return int(ddp._get_ddp_logging_data()["num_parameter_tensors"])


def is_hidden_dtensor(param: Tensor) -> bool:
    """Whether DDP has replaced a DTensor by its local part."""
    return hasattr(param, "_st_info")


def joins_silently(ddp: nn.parallel.DistributedDataParallel) -> bool:
    """Whether the model runs under `join()` without `throw_on_early_termination`."""
    return bool(ddp._join_config.enable and not ddp._join_config.throw_on_early_termination)


def device_types(group: dist.ProcessGroup) -> list[str]:
    """Those that a process group has a backend for."""
    return [device.type for device in group._device_types]


def scaler_overflows(scaler: Any, optimizer: Optimizer) -> tuple[bool, list[Tensor]]:
    """Whether a GradScaler has unscaled this optimizer's gradients, and what it found by device."""
    record = scaler._per_optimizer_states[id(optimizer)]
    return record["stage"].name != "READY", list(record["found_inf_per_device"].values())


def check_overflows(scaler: Any, optimizer: Optimizer) -> Tensor:
    """Has a GradScaler look for overflows, as torch's does for a fused step. Returns the scale.

    Unlike `unscale_`, it leaves the gradients scaled, and so accepts float16.
    """
    scaler._check_inf_per_device(optimizer)
    scale: Tensor = scaler._get_scale_async()
    return scale


def report_overflow(scaler: Any, optimizer: Optimizer, overflow: Tensor) -> None:
    """Replaces what a GradScaler found for this optimizer. If true, its `update()` backs off."""
    records = scaler._per_optimizer_states
    found = records[id(optimizer)]["found_inf_per_device"]
    found.clear()
    found[overflow.device] = flag = overflow.float().reshape(())
    # `update()` adds all optimizers' flags in place to the first. Theirs have the shape () or (1,).
    if next(f for r in records.values() for f in r["found_inf_per_device"].values()) is flag:
        found[overflow.device] = flag.reshape(1)
    if hasattr(scaler, "_has_overflow"):  # torch-npu's `update()` reads only this.
        scaler._has_overflow = scaler._has_overflow or bool(overflow)


def scaler_iteration(scaler: Any) -> object:
    """An object that a GradScaler replaces in each `update()`."""
    return scaler._per_optimizer_states


UNSCALES_IN_STEP = "_step_supports_amp_scaling"
"""Where this attribute is true, a GradScaler calls `step()` as `UnscalesInStep` describes."""


class _AskedEachTime:
    """Unlike a property, it lets a program overrule it by assignment."""

    def __get__(self, optimizer: UnscalesInStep | None, owner: type) -> bool:
        return optimizer is None or optimizer.unscales_in_step()


class UnscalesInStep:
    """Can tell a GradScaler to call `step()` with scaled gradients, and after an overflow too."""

    _step_supports_amp_scaling = _AskedEachTime()

    def unscales_in_step(self) -> bool:
        return True


is_zero_tensor = Tensor._is_zerotensor
"""Whether it is the tensor without storage that autograd may give for a gradient of zeros."""


def save_with_hooks(optimizer: Optimizer, save: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Runs the hooks of `state_dict` around `save`, for a method that does not call torch's."""
    for before in optimizer._optimizer_state_dict_pre_hooks.values():
        before(optimizer)
    packed = save()
    for hook in optimizer._optimizer_state_dict_post_hooks.values():
        packed = hook(optimizer, packed) or packed
    return packed


def load_with_hooks(
    optimizer: Optimizer, packed: dict[str, Any], load: Callable[[dict[str, Any]], Any]
) -> Any:
    """Likewise the hooks of `load_state_dict`. If `load` calls torch's method, that finds none."""
    names = hook_attribute("load_state_dict_pre"), hook_attribute("load_state_dict_post")
    before, after = hooks = [getattr(optimizer, name, {}) for name in names]
    for hook in before.values():
        packed = dict(packed)  # A hook may edit it in place.
        packed = hook(optimizer, packed) or packed
    try:
        vars(optimizer).update({name: OrderedDict() for name in names})
        result = load(packed)
    finally:
        vars(optimizer).update(zip(names, hooks, strict=True))
    for hook in after.values():
        hook(optimizer)
    return result


def hook_attribute(kind: str) -> str:
    """The attribute in which an optimizer keeps its hooks of a kind, such as `step_pre`."""
    return f"_optimizer_{kind}_hooks"


_HOOKED_STEP = Optimizer.profile_hook_step(print).__code__


def unhooked(step: Any) -> Any:
    """A `step` method without the wrapper in which torch runs the step hooks."""
    return step.__wrapped__ if getattr(step, "__code__", None) is _HOOKED_STEP else step


def without_hooks(step: Callable[..., Any]) -> Any:
    """Keeps torch from running an optimizer's step hooks around this `step` method."""
    step.hooked = True  # type: ignore[attr-defined]
    return step


run_step_hooks = Optimizer.profile_hook_step(lambda optimizer: None)


class SchedulerBase(torch.optim.lr_scheduler.LRScheduler):
    """The attributes by which torch's and Accelerate's wrappers drive a scheduler."""

    _step_count = 1

    @property
    def calls(self) -> int:
        """The number of steps, from 1. Accelerate compares it with `total_steps`."""
        return self._step_count

    def count_call(self) -> None:
        self._step_count += 1

    def set_last_lr(self, rates: list[float | Tensor]) -> None:
        self._last_lr = rates

    def _update_lr(self, epoch: int | None = None) -> None:
        """How `SequentialLR` starts a stage."""
        self.step(epoch)


def has_stepped(scheduler: torch.optim.lr_scheduler.LRScheduler) -> bool:
    """Whether `get_last_lr()` has an answer."""
    return hasattr(scheduler, "_last_lr")


def had_torchs_scheduler(optimizer: Optimizer) -> bool:
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def rates_in(state: Mapping[str, Any]) -> Sequence[float]:
    """Those of the next update, in the state of one of torch's schedulers."""
    return tuple(state["_last_lr"])


def lambda_lr_state(step: int, groups: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What a `LambdaLR` over these groups saves after `step` updates."""
    return {
        "base_lrs": [group["initial_lr"] for group in groups],
        "last_epoch": step,
        "lr_lambdas": [None] * len(groups),
        "_last_lr": [group["lr"] for group in groups],
        "_step_count": step + 1,
    }


class TrainerOverrides:
    """The private parts of transformers' Trainer that `ConfiguredTrainer` replaces."""

    lr_scheduler: Any

    def _get_grad_norm(self, *_: Any, **__: Any) -> None:
        """Spares two passes over the gradients: the optimizer has the norm."""

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Unlike `train`, it begins once a search has written its trial into the arguments."""
        with self._training(kwargs.get("trial")):
            return super()._inner_training_loop(*args, **kwargs)  # type: ignore[misc]

    def own_scheduler(self) -> None:
        """Has the next `train()` build a new scheduler."""
        self._created_lr_scheduler = True

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Loads the schedule apart: the Trainer would drop every warning of that load."""
        if self._load_mapped(checkpoint):
            return
        scheduler, states = self.lr_scheduler, list[dict[str, Any]]()
        if isinstance(scheduler, SchedulerBase):
            self.lr_scheduler = SimpleNamespace(load_state_dict=states.append)
        try:
            super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[misc]
        finally:
            self.lr_scheduler = scheduler
        for state in states:
            self._load_schedule(state)

    def rewind_to(self, checkpoint: str | None) -> None:
        """Loads the optimizer and the schedule of a checkpoint."""
        self._load_optimizer_and_scheduler(checkpoint)

    def _load_best_model(self) -> None:
        super()._load_best_model()  # type: ignore[misc]
        self._after_best_model()

    def _training(self, trial: Any) -> AbstractContextManager[None]:
        raise NotImplementedError

    def _load_mapped(self, checkpoint: str | None) -> bool:
        raise NotImplementedError

    def _load_schedule(self, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def _after_best_model(self) -> None:
        raise NotImplementedError


def wall_x_file(train_config: Any) -> dict[str, Any]:
    """The whole file that wall-x loaded a config from, with the keys that its loader dropped."""
    return dict(train_config._raw_yaml)


def model_from_config(cls: Any, config: Any) -> Any:
    """A model of one of transformers' own classes. Only the `Auto` classes have a public way."""
    return cls._from_config(config)


def root_of(node: DictConfig | ListConfig) -> object:
    return node._get_root()
