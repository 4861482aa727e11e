"""`ns_backend: auto` and `ns_dtype: auto`: what they choose, and that a run keeps its choice."""

import contextlib
import json
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from optim_factory import Muon, build_optimizer
from optim_factory.optimizer.params.groups import RECORD
from optim_kernels.backends.cpu.backend import CpuBackend
from optim_kernels.selection import select
from tests.distributed import world
from tests.optimizer.support import assert_same_bits, through_dcp, through_disk, train, weights

pytestmark = [
    pytest.mark.skipif(
        select(torch.device("cpu")).name == "portable", reason="needs the C kernels"
    ),
    pytest.mark.filterwarnings("error:Settings differ", "ignore:torch.distributed is"),
]
FAST_IN_BFLOAT16 = {"ns_backend": "fast", "ns_dtype": "bfloat16"}
GRAM_IN_FLOAT32 = {"ns_backend": "gram", "ns_dtype": "float32"}


@contextlib.contextmanager
def hardware(is_preferred):
    """Back ends that are made in here prefer both `fast` and bfloat16, or neither."""
    init = CpuBackend.__init__

    def create(backend, *arguments):
        init(backend, *arguments)
        backend.prefers_fast = backend.has_fast_bfloat16 = is_preferred

    with (
        mock.patch.object(CpuBackend, "__init__", create),
        mock.patch("optim_kernels._compat.has_amx", return_value=False),
    ):
        yield


def start(rule="muon", process_group=None, **keys):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(256, rows, bias=False) for rows in (256, 260)))
    if rule is Muon:
        return model, Muon(model.parameters(), **keys)
    keys = {"optimizer_type": rule, "muon_include": [".*"], **keys}
    return model, build_optimizer(model, keys, process_group=process_group)


def trained(run, steps=range(2)):
    train(*run, steps)
    return weights(run[0])


@pytest.mark.parametrize(
    ("rule", "keys", "method"),
    [
        ("muon", {}, "fast"),
        ("normuon", {}, "fast"),
        (Muon, {}, "fast"),
        ("dmuon", {}, "gram"),
        ("dmuon", {"ns_backend": "auto"}, "fast"),
        ("muon", {"ns_steps": 4}, "gram"),
        ("muon", {"ns_coefficients": "polar_express"}, "gram"),
    ],
)
def test_the_choice_goes_by_the_rule_the_polynomial_and_the_hardware(rule, keys, method):
    with hardware(True):
        chosen = {"ns_backend": method, "ns_dtype": "bfloat16"}
        assert_same_bits(trained(start(rule, **keys)), trained(start(rule, **keys | chosen)))
    with hardware(False):
        assert_same_bits(
            trained(start(rule, **keys)), trained(start(rule, **keys | GRAM_IN_FLOAT32))
        )


def resumed(first, second, by, folder):
    second[0].load_state_dict(first[0].state_dict())
    if by == "pickle":
        return pickle.loads(pickle.dumps(first))
    if by == "dcp":
        through_dcp(folder, first, second)
    else:
        second[1].load_state_dict(through_disk(first[1].state_dict()))
    return second


@pytest.mark.parametrize("by", ["torch", "dcp", "pickle"])
def test_a_run_that_moves_to_faster_hardware_goes_on_as_it_began(by, tmp_path):
    with hardware(False):
        expected = trained(start())
        trained(first := start(), [0])
    with hardware(True):
        assert_same_bits(trained(resumed(first, start(), by, tmp_path), [1]), expected)


def test_a_run_that_moves_to_slower_hardware_keeps_the_fast_method():
    with hardware(True):
        trained(first := start(), [0])
    with hardware(False):
        auto = resumed(first, start(), "torch", None)
        named = resumed(first, start(ns_backend="fast", ns_dtype="float32"), "torch", None)
        assert_same_bits(trained(auto, [1]), trained(named, [1]))


def test_a_checkpoint_from_before_the_first_step_has_chosen_nothing():
    with hardware(False):
        first = start()
    with hardware(True):
        second = resumed(first, start(), "torch", None)
        assert_same_bits(trained(second), trained(start(**FAST_IN_BFLOAT16)))


@pytest.mark.parametrize("rule", ["muon", "dmuon", Muon])
def test_a_checkpoint_of_format_3_keeps_gram_and_float32_through_two_resumes(rule):
    with hardware(True):
        expected = trained(start(rule, **GRAM_IN_FLOAT32), range(3))
        trained(first := start(rule, **GRAM_IN_FLOAT32), [0])
        saved = through_disk(first[1].state_dict())
        for group in saved["param_groups"]:
            record = json.loads(group[RECORD]).items()
            old = {k: v for k, v in record if k not in ("ns_auto", "config", "configured")}
            group[RECORD] = json.dumps(old | {"format": 3})
        second = start(rule)
        second[0].load_state_dict(first[0].state_dict())
        second[1].load_state_dict(saved)
        trained(second, [1])
        assert_same_bits(trained(resumed(second, start(rule), "torch", None), [2]), expected)


def with_an_edit(run):
    """From `fast` in bfloat16 to four steps, which for the oblong matrix are in float32."""
    run[1].add_param_group({"params": [("tall", tall := nn.Parameter(torch.zeros(900, 256)))]})
    run[0].tall = tall
    trained(run, [0])
    for group in run[1].param_groups:
        group["ns_steps"] = 4
    return trained(run, [1])


def on_two_ranks():
    group = dist.group.WORLD
    with hardware(dist.get_rank() == 0):
        mixed = trained(start(process_group=group))
    with hardware(True):
        return mixed, trained(start("normuon", group)), with_an_edit(start(process_group=group))


def test_ranks_choose_what_all_of_them_prefer_and_give_the_bits_of_one_process():
    with hardware(True):
        runs = trained(start(**GRAM_IN_FLOAT32)), trained(start("normuon")), with_an_edit(start())
    for results in world.run(2, on_two_ranks):
        for result, expected in zip(results, runs, strict=True):
            assert_same_bits(result, expected)
