"""Packed tensor parallelism, where a rank holds a part of each projection in a fused weight."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from optim_factory import ConfigError, build_optimizer
from optim_factory._compat import local
from optim_factory.distributed.layouts import Layouts, like
from tests.distributed import world, zoo
from tests.distributed.test_layouts import assert_equal_to_one_process, each, outcome
from tests.optimizer.support import RULES, assert_same_bits, config, gradient
from tests.versions import needs

uneven_packs = needs("torch", "2.13", "packed shards of any size")


@pytest.mark.parametrize(
    ("mesh", "cuts", "rows"),
    [
        ((1,), [(0, 2)], [[(0, 8)]]),
        ((2,), [(0, 2)], [[(0, 2), (4, 6)], [(2, 4), (6, 8)]]),
        ((3,), [(0, 2)], [[(0, 2), (4, 6)], [(2, 4), (6, 8)], [(8, 8)]]),
        # FSDP2 chunks what tensor parallel leaves, packed or not.
        ((2, 2), [(0, 2), (0, 1)], [[(0, 2)], [(4, 6)], [(2, 4)], [(6, 8)]]),
        ((2, 2), [(0, 2), (0, 2)], [[(0, 2)], [(2, 4)], [(4, 6)], [(6, 8)]]),
    ],
)
def test_the_rows_of_each_rank(mesh, cuts, rows):
    layout = Layouts(len(rows)).on_mesh((8,), tuple(range(len(rows))), mesh, tuple(cuts))
    assert [list(layout.region(rank)[0]) for rank in range(len(rows))] == rows


def packed_zoo(model):
    """Uneven and empty packs, along rows, columns and experts, beside other shards and replicas."""

    def packed(dim, packs=2):
        return _StridedShard(dim, split_factor=packs)

    line, square = zoo.line(), zoo.square()
    for module, mesh, placements in [
        (model.embed, line, [packed(0)]),
        (model.up, line, [packed(0)]),
        (model.down, line, [packed(1)]),
        (model.qkv, square, [Replicate(), packed(0, 3)]),
        (model.wide, square, [Shard(0), packed(1)]),
        (model.conv, line, [packed(0)]),
        (model.deconv, line, [packed(1)]),
        (model.thin[1], line, [packed(0)]),
        (model.experts, square, [packed(0), packed(2)]),
    ]:
        whole = module.weight.detach()
        module.weight = nn.Parameter(distribute_tensor(whole, mesh, placements, src_data_rank=None))
    return model


def packed_outcome(**keys):
    with mock.patch.dict(zoo.LAYOUTS, packed=packed_zoo):
        return outcome("packed", **keys)


@uneven_packs
def test_uneven_packs_equal_one_process():
    rules = ["muon", "normuon", "adafactor", "lamb"]
    calls = [functools.partial(packed_outcome, rule=rule) for rule in rules]
    for rule, ranks in zip(rules, zip(*world.run(4, each, calls), strict=True), strict=True):
        assert_equal_to_one_process(ranks, outcome(None, rule))


class Pretrained:
    """A small model of transformers, saved once and then loaded whole or in packed shards."""

    def __init__(self, family, folder):
        import transformers

        sizes = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 128, "pad_token_id": 0}
        sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
        if family == "phi3":
            self.kind, self.style = transformers.Phi3ForCausalLM, _StridedShard(0, split_factor=2)
            settings = transformers.Phi3Config(**sizes, eos_token_id=2)
            mlp = {"gate_up_proj": "packed_colwise", "down_proj": "rowwise"}
            self.plan = {f"model.layers.*.mlp.{name}": style for name, style in mlp.items()}
        else:  # Its own plan has packed_rowwise.
            self.kind, self.style = transformers.Llama4ForCausalLM, _StridedShard(2, split_factor=2)
            settings = transformers.Llama4TextConfig(**sizes, head_dim=16, num_local_experts=2)
            self.plan = "auto"
        self.folder = folder / family
        torch.manual_seed(0)
        self.kind(settings).save_pretrained(self.folder)
        dist.barrier()

    def start(self, is_packed, rule, dtype=torch.float32, **keys):
        from transformers.distributed import DistributedConfig

        parallel = DistributedConfig(tp_size=2, tp_plan=self.plan)
        given = {"distributed_config": parallel} if is_packed else {}
        model = self.kind.from_pretrained(self.folder, dtype=dtype, **given)
        placements = [getattr(param, "placements", ()) for param in model.parameters()]
        assert ((self.style,) in placements) == is_packed
        return model, build_optimizer(model, config(rule, **keys))

    def trained(self, is_packed, steps, **keys):
        model, optimizer = self.start(is_packed, **keys)
        zoo.train(model, optimizer, range(steps))
        return model, optimizer


def assert_same_weights(model, expected, case, **tolerance):
    torch.testing.assert_close(
        zoo.weights(model),
        zoo.weights(expected),
        **{"rtol": 0, "atol": 2e-6, **tolerance},
        msg=lambda text: f"{case}: {text}",
    )


def check_every_rule(pretrained):
    for rule in RULES:
        packed, whole = (pretrained.trained(each, 2, rule=rule)[0] for each in (True, False))
        assert_same_weights(packed, whole, rule)


def check_real_gradients(pretrained):
    tokens = torch.arange(1, 31).view(2, 15)
    runs = [pretrained.start(each, "muon", eps=1e-3) for each in (True, False)]
    for model, optimizer in runs:
        for _ in range(2):
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(runs[0][0], runs[1][0], "backward", atol=2e-5)


def check_checkpoints(pretrained):
    from transformers.distributed import load_optimizer_distributed, save_optimizer_distributed

    cases = [{"rule": "adafactor"}, {"rule": "normuon", "weight_average": {"decay": 0.9}}]
    # The norm's last bit depends on the order of its sum, and a clip would pass that on.
    cases += [{"rule": "muon", "state_dtype": "int8", "max_grad_norm": 0}]
    cases += [{"rule": "adamw", "dtype": torch.bfloat16, "precision": "master", "max_grad_norm": 0}]
    for index, keys in enumerate(cases):
        path = pretrained.folder.with_suffix(f".{index}")
        model, optimizer = pretrained.trained(True, 2, **keys)
        save_optimizer_distributed(model, optimizer, path)
        whole, whole_optimizer = pretrained.trained(False, 2, **keys)
        assert_same_weights(model, whole, keys)
        saved = zoo.weights(model)
        zoo.train(model, optimizer, [2])
        for is_packed, is_from_whole in [(True, False), (False, False), (True, True)]:
            twin, resumed = pretrained.start(is_packed, **keys)
            for name, param in twin.named_parameters():
                param.detach().copy_(zoo.placed_like(saved[name], param))
            if is_from_whole:
                resumed.load_state_dict(whole_optimizer.state_dict())
            else:
                load_optimizer_distributed(twin, resumed, path)
            zoo.train(twin, resumed, [2])
            assert_same_weights(twin, model, (keys, is_packed, is_from_whole))
            if is_packed and not is_from_whole:
                assert_same_bits(zoo.weights(twin), zoo.weights(model))


def check_transformers(folder):
    phi3, llama4 = (Pretrained(family, folder) for family in ("phi3", "llama4"))
    check_real_gradients(
        phi3
    )  # In shards, Llama 4's own forward pass raises if it needs gradients.
    for pretrained in (phi3, llama4):
        check_every_rule(pretrained)
        check_checkpoints(pretrained)


@needs("transformers", "5.27", "packed shards as DTensors")
def test_phi3_and_llama4_equal_one_process_and_resume(tmp_path):
    world.run(2, check_transformers, tmp_path)


def step_in_int8():
    """Each rank has 32 columns, but as 16 of each pack."""
    model, placement = nn.Linear(64, 64, bias=False), _StridedShard(1, split_factor=2)
    model.weight = nn.Parameter(distribute_tensor(model.weight.detach(), zoo.line(), [placement]))
    with pytest.raises(ConfigError, match="cut through its blocks"):
        zoo.train(model, build_optimizer(model, config("adamw", state_dtype="int8")), [0])


@uneven_packs
def test_packs_that_cut_through_blocks_of_8bit_state_are_refused():
    world.run(2, step_in_int8)


def fsdp2_over_packs(is_cut):
    """Read through FSDP2's own gather: `full_tensor` would put these rows in another order."""
    torch.manual_seed(0)
    layer, placement = nn.Linear(6, 24, bias=False), _StridedShard(0, split_factor=3)
    if is_cut:
        mesh, whole = zoo.square(), layer.weight.detach()
        layer.weight = nn.Parameter(distribute_tensor(whole, mesh["inner"], [placement]))
        grad = local(zoo.placed_like(gradient("", (24, 6), 0), layer.weight))
        fully_shard(layer, mesh=mesh["outer"])
        layer.weight.grad = like(grad.chunk(2)[mesh["outer"].get_local_rank()], layer.weight)
    else:
        layer.weight.grad = gradient("", (24, 6), 0)
    optimizer = build_optimizer(layer, config("normuon", muon_include=["weight"]))
    optimizer.step()
    if is_cut:
        layer.unshard()
    return zoo.weights(layer), optimizer.grad_norm, None


@uneven_packs
def test_fsdp2_over_packs_equals_one_process():
    ranks = world.run(4, fsdp2_over_packs, True)
    assert_equal_to_one_process(ranks, fsdp2_over_packs(False))
