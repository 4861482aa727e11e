"""Private names of torch, OmegaConf and the trainers: where they are used, and that they hold."""

import ast
import inspect

import torch
import torch.distributed as dist
from omegaconf import OmegaConf
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor.parallel.ddp import _pre_dp_module_transform
from torch.nn.parallel import DistributedDataParallel

from optim_factory import _compat
from optim_kernels import _compat as kernels_compat
from tests.distributed import world, zoo
from tests.test_layout import SOURCES
from tests.versions import is_before

OF_PYTHON = {"_asdict", "_fields", "_getframe", "_replace"}


def nodes(paths):
    for path in paths:
        yield from ((path, node) for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))))


def test_no_other_module_uses_a_private_name_of_another_object_or_module():
    used = set()
    for path, node in nodes(path for path in SOURCES if path.name != "_compat.py"):
        if isinstance(node, ast.Attribute):
            if ast.unparse(node.value) not in ("self", "cls", "super()"):
                used.add((node.attr, path.name))
        elif isinstance(node, ast.ImportFrom):
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
            used.update((name, path.name) for name in names)
    private = {(name, file) for name, file in used if name[0] == "_" and name[:2] != "__"}
    assert {(name, file) for name, file in private if name not in {"_compat", *OF_PYTHON}} == set()


def test_modules():
    layer = nn.Linear(2, 2, bias=False)
    assert _compat.own_parameters(layer) == {"weight": layer.weight, "bias": None}
    assert isinstance(nn.ConvTranspose3d(1, 1, 1), _compat.ConvNd)
    for wrapped in (torch.compile(layer), checkpoint_wrapper(layer)):
        ((key, inner),) = _compat.own_modules(wrapped).items()
        assert key in _compat.WRAPPED_MODULE_KEYS
        assert inner is layer


def wrappers():
    assert "cpu" in _compat.device_types(dist.group.WORLD)
    weight = zoo.rows_cut_twice(nn.Linear(4, 4)).weight
    assert {type(each).__name__ for each in weight.placements} == set(_compat.SHARD_PLACEMENTS)
    assert torch.equal(_compat.local(weight), weight.to_local())
    _pre_dp_module_transform(model := zoo.tensor_parallel(zoo.zoo()))
    assert [_compat.is_hidden_dtensor(m.weight) for m in (model.up, model.head)] == [True, False]
    for use_orig_params in (False, True):
        keys = {"device_id": torch.device("cpu"), "use_orig_params": use_orig_params}
        model = FullyShardedDataParallel(nn.Linear(4, 4), **keys)
        assert all(map(_compat.is_fsdp1_parameter, model.parameters()))
        assert _compat.own_modules(model).keys() <= _compat.WRAPPED_MODULE_KEYS
        places = [each[1:] for each in _compat.fsdp1_slices(model)]
        assert places == ([((4, 4), 0, 5), ((4,), 16, 5)] if use_orig_params else [])
    part = _compat.wrap_shard(weight.to_local(), weight.device_mesh, weight.placements, weight)
    assert torch.equal(part.full_tensor(), weight.full_tensor())
    ddp = DistributedDataParallel(
        nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False))
    )
    assert _compat.reduced_by_ddp(ddp.requires_grad_()) == 2
    assert not _compat.joins_silently(ddp)
    Join([ddp])
    assert _compat.joins_silently(ddp)


def test_wrappers():
    world.run(4, wrappers)


def test_optimizers():
    calls = []

    class Unscaling(_compat.UnscalesInStep, torch.optim.Adadelta):
        def step(self, closure=None):
            calls.append(hasattr(self, "found_inf"))
            return super().step(closure)

    weight = nn.Parameter(torch.ones(1))
    optimizer, scaler = Unscaling([weight]), torch.amp.GradScaler("cpu")
    scaler.scale(weight * torch.inf).backward()
    assert _compat.scaler_overflows(scaler, optimizer) == (False, [])
    scaler.unscale_(optimizer)
    assert _compat.scaler_overflows(scaler, optimizer) == (True, [1])
    scaler.step(optimizer)
    assert calls == [True]
    optimizer.register_step_pre_hook(lambda *_: calls.append("hook"))
    assert len(getattr(optimizer, _compat.hook_attribute("step_pre"))) == 1
    _compat.unhooked(_compat.unhooked(Unscaling.step))(optimizer)
    assert calls[:2] == [True, False]
    assert _compat.disable_dynamo(lambda x: -x)(-1) == 1


def test_a_scaler_asks_whether_the_optimizer_unscales():
    class Declining(_compat.UnscalesInStep, torch.optim.SGD):
        def unscales_in_step(self):
            return False

    weight = nn.Parameter(torch.ones(1))
    optimizer, scaler = Declining([weight], lr=0.5), torch.amp.GradScaler("cpu")
    scaler.scale(weight).backward()
    scaler.step(optimizer)
    assert (weight.item(), weight.grad.item()) == (0.5, 1)


def test_zero_tensors():
    weight = torch.ones(2, requires_grad=True)
    (grad,) = torch.autograd.grad(weight.sgn().sum(), weight)
    assert [_compat.is_zero_tensor(each) for each in (grad, torch.zeros(2))] == [True, False]


def test_overflows_and_hooks():
    calls = []

    class Unhooked(_compat.UnscalesInStep, torch.optim.SGD):
        @_compat.without_hooks
        def step(self, closure=None):
            calls.append(scaler)
            _compat.report_overflow(calls[0], self, torch.tensor(True))

    weight = nn.Parameter(torch.ones(1))
    optimizer, scaler = Unhooked([weight]), torch.amp.GradScaler("cpu", init_scale=8)
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
    scaler.scale(weight).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (calls, scaler.get_scale()) == ([scaler], 4)
    _compat.run_step_hooks(optimizer)
    assert calls == [scaler, "hook"]


def test_schedulers():
    from accelerate.scheduler import AcceleratedScheduler

    scheduler = object.__new__(_compat.SchedulerBase)
    scheduler.set_last_lr([0.5])
    assert scheduler.get_last_lr() == [0.5]
    optimizer = torch.optim.SGD([torch.ones(1)], lr=2)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: t / 8)
    optimizer.step()
    schedule.step()
    assert _compat.rates_in(schedule.state_dict()) == (0.25,)
    assert (
        _compat.lambda_lr_state(1, optimizer.param_groups).items() <= schedule.state_dict().items()
    )
    assert "_step_count <= self.scheduler.total_steps" in inspect.getsource(AcceleratedScheduler)


def test_transformers():
    from transformers import GPT2Config, GPT2Model, Trainer

    config = GPT2Config(n_embd=4, n_head=1, n_layer=1)
    assert type(_compat.model_from_config(GPT2Model, config)) is GPT2Model
    source = inspect.getsource(Trainer)
    # Without that method, a Trainer that does not clip takes no norm.
    assert "self._get_grad_norm(" in source or is_before("transformers", "5.6")
    assert "self._inner_training_loop," in source
    assert "if self._created_lr_scheduler" in source
    for name in ("_load_optimizer_and_scheduler", "_load_best_model"):
        assert f"self.{name}(" in source
    assert "self.save_model(output_dir, _internal_call=True)" in source


def test_omegaconf():
    node = OmegaConf.create({"inner": {}})
    assert _compat.root_of(node) is _compat.root_of(node.inner) is node


def test_the_kernels_names():
    """The operators are looked up on import, and the kernels' tests run them."""
    assert isinstance(kernels_compat.has_amx(), bool)
    assert "torch" in kernels_compat.TORCH_EXTENSION


def test_a_kernel_compiles_again_from_inductors_cache():
    """As it does in each run after a user's first."""
    for _ in range(2):
        hits = counters["inductor"]["fxgraph_cache_hit"]
        kernel = kernels_compat.compile_for_any_length(lambda x: [x + 1], [torch.zeros(2)], [True])
        assert kernel(torch.arange(3.0))[0].tolist() == [1, 2, 3]
    assert counters["inductor"]["fxgraph_cache_hit"] == hits + 1
