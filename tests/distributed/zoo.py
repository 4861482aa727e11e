"""A model whose shapes divide by nothing, and every way to lay it over ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from optim_factory import build_optimizer
from optim_factory.plan import named_parameters
from tests.optimizer.support import Net, config, gradient
from tests.versions import is_before, let_fsdp2_run_on_a_cpu

let_fsdp2_run_on_a_cpu()
_CUT_LOCALLY = {} if is_before("torch", "2.7") else {"src_data_rank": None}


class Zoo(Net):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(6, 14, bias=False)
        self.wide = nn.Linear(12, 7, bias=False)
        self.conv = nn.Conv1d(3, 5, 2)
        self.deconv = nn.ConvTranspose1d(3, 5, 2)
        self.thin = nn.ModuleList(nn.Linear(8, rows, bias=False) for rows in (1, 3, 5))
        self.experts = nn.ParameterDict({"weight": torch.randn(5, 7, 6)})


def zoo(dtype=torch.float32):
    torch.manual_seed(0)
    return Zoo().to(dtype)


def section(rule, **keys):
    routing = {"muon_include": ["thin"], "splits": [{"match": "qkv", "sizes": [6, 5, 3]}]}
    return config(rule, **{**routing, **keys} if "muon" in rule else keys)


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def square():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


def fsdp2(model, mesh=None, **keys):
    fully_shard(model.up, mesh=mesh or line(), **keys)
    return fully_shard(model, mesh=mesh or line(), **keys)


def fsdp2_by_columns(model):
    return fsdp2(model, shard_placement_fn=lambda p: Shard(1) if p.shape[1:] == (12,) else None)


def tensor_parallel(model, mesh=None):
    styles = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
    return parallelize_module(model, mesh or line(), styles)


def fsdp2_over_tp(model):
    mesh = square()
    if is_before("torch", "2.8"):  # It takes only sizes that divide evenly.
        styles = {"wide": RowwiseParallel()}
        return fsdp2(parallelize_module(model, mesh["inner"], styles), mesh["outer"])
    return fsdp2(tensor_parallel(model, mesh["inner"]), mesh["outer"])


def rows_cut_twice(layer):
    """FSDP2 over tensor parallel, on a layer whose rows divide by four."""
    mesh = square()
    return fully_shard(
        parallelize_module(layer, mesh["inner"], ColwiseParallel()), mesh=mesh["outer"]
    )


def experts(model, mesh=None, placements=None):
    stack = model.experts["weight"].detach()
    sharded = distribute_tensor(stack, mesh or line(), placements or [Shard(0)])
    model.experts["weight"] = nn.Parameter(sharded)
    return model


def mixed(model):
    """Experts on one mesh, FSDP2 on another, HSDP, and plain tensors."""
    fully_shard(model.qkv, mesh=square())
    experts(model, square(), (Replicate(), Shard(0)))
    if is_before("torch", "2.7"):  # It has no `ignored_params`, so hide them.
        hidden = model.experts.weight, model.wide.weight
        model.experts.weight = model.wide.weight = None
        fsdp2(model)
        model.experts.weight, model.wide.weight = hidden
        return model
    return fsdp2(model, ignored_params={model.experts["weight"], model.wide.weight})


LAYOUTS = {
    "ddp": DistributedDataParallel,
    "process_group": lambda model: model,
    "fsdp2": fsdp2,
    "fsdp2 by columns": fsdp2_by_columns,
    "hsdp": lambda model: fsdp2(model, square()),
    "tp": tensor_parallel,
    "tp beside replicas": lambda model: tensor_parallel(model, square()["inner"]),
    "fsdp2 over tp": fsdp2_over_tp,
    "experts": experts,
    "experts by rows too": lambda model: experts(model, square(), (Shard(1), Shard(0))),
    "mixed": mixed,
}


def start(layout, rule="muon", dtype=torch.float32, **keys):
    """A model and its optimizer. The layout None is one process."""
    model = LAYOUTS[layout](zoo(dtype)) if layout else zoo(dtype)
    group = dist.group.WORLD if layout in ("process_group", "tp beside replicas") else None
    return model, build_optimizer(model, section(rule, **keys), process_group=group)


def placed_like(tensor, param):
    if not isinstance(param, DTensor):
        return tensor
    return distribute_tensor(tensor, param.device_mesh, param.placements, **_CUT_LOCALLY)


def set_gradients(model, step, without=()):
    for name, param in named_parameters(model).items():
        grad = placed_like(gradient(name, param.shape, step).to(param.dtype), param)
        param.grad = None if name in without else grad


def train(model, optimizer, steps, **keys):
    for step in steps:
        set_gradients(model, step, **keys)
        optimizer.step()


def whole(tensor):
    """Put together by torch, from the replica that this rank belongs to."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def weights(model):
    return {name: whole(param) for name, param in named_parameters(model).items()}
