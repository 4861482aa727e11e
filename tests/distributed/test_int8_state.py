"""int8 state has the bits of one process under every layout that keeps its blocks whole."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from optim_factory import ConfigError, build_optimizer
from optim_factory.plan import named_parameters
from tests.distributed import world, zoo
from tests.optimizer.support import assert_same_bits, config, wide_net

LAYOUTS = {name: zoo.LAYOUTS[name] for name in ("ddp", "fsdp2", "hsdp", "tp")}


def start(layout, rule="muon", dtype=torch.float32, **keys):
    model = wide_net(dtype)
    model.thin = nn.Linear(2100, 2, bias=False).to(dtype)  # Some ranks hold none of it.
    model = LAYOUTS[layout](model) if layout else model
    keys |= {"splits": [{"match": "up.weight", "sizes": [50, 78]}]} if rule == "muon" else {}
    # The norm's last bit depends on the order of its sum, and a clip would pass that on.
    keys = {"state_dtype": "int8", "max_grad_norm": 0, **keys}
    return model, build_optimizer(model, config(rule, **keys))


def wide(tensor):
    return tensor.int() if tensor.dtype == torch.int16 else tensor  # gloo gathers no int16.


def everything(model, optimizer):
    params = named_parameters(model).items()
    state = {n: {k: zoo.whole(wide(t)) for k, t in optimizer.state[p].items()} for n, p in params}
    return zoo.weights(model), state


RUNS = [("adamw", torch.float32, "native"), ("lion", torch.float32, "native")]
RUNS += [("muon", torch.bfloat16, "master"), ("muon", torch.bfloat16, "stochastic")]


def runs(layout):
    results = []
    for rule, dtype, precision in RUNS[:3] if layout == "tp" else RUNS:
        zoo.train(*(run := start(layout, rule, dtype, precision=precision)), range(3))
        results.append(everything(*run))
    return results


@pytest.mark.parametrize(("layout", "size"), [("ddp", 2), ("fsdp2", 3), ("hsdp", 4), ("tp", 2)])
def test_weights_codes_and_scales_have_the_bits_of_one_process(layout, size):
    expected = runs(None)
    assert expected[0][1]["thin.weight"]["exp_avg"].dtype == torch.int8
    for results in world.run(size, runs, layout):
        assert_same_bits(results, expected[: len(results)])


def refusal():
    with pytest.raises(ConfigError, match=r"down\.weight.*blocks of 32.*state_dtype: auto"):
        start("tp")
    group = {"name": "cut", "match": "down", "state_dtype": "auto"}
    zoo.train(*start("tp", lr_groups=[group]), [0])


def test_columns_that_cut_through_blocks_are_refused_at_the_build():
    world.run(3, refusal)


def save(folder, state_dtype):
    zoo.train(*(run := start("fsdp2", state_dtype=state_dtype)), range(2))
    dcp.save(dict(zip("mo", get_state_dict(*run), strict=True)), checkpoint_id=folder)


def resume(folder, state_dtype):
    run = start("fsdp2", state_dtype=state_dtype, resume_settings="config")
    state = dict(zip("mo", get_state_dict(*run), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(*run, model_state_dict=state["m"], optim_state_dict=state["o"])
    zoo.train(*run, range(2, 4))
    return everything(*run)


@pytest.mark.parametrize(
    ("saved", "wanted"), [("int8", "int8"), ("auto", "int8"), ("int8", "auto")]
)
@pytest.mark.filterwarnings("ignore:Settings differ")
def test_dcp_reshards_from_three_ranks_to_two(tmp_path, saved, wanted):
    first = start(None, state_dtype=saved)
    second = start(None, state_dtype=wanted, resume_settings="config")
    zoo.train(*first, range(2))
    for old, new in zip(first, second, strict=True):
        new.load_state_dict(old.state_dict())
    zoo.train(*second, range(2, 4))
    world.run(3, save, tmp_path, saved)
    for result in world.run(2, resume, tmp_path, wanted):
        assert_same_bits(result, everything(*second))
