"""Without the limits, each of these inputs would run for hours or overflow the stack."""

import pytest
from omegaconf import OmegaConf

from optim_factory import load_config
from tests.config.helpers import refusal, write


def tower(first, step, levels=30):
    """Keys a0, a1, ..., each made from the one below it, and a config that reads the top."""
    lines = [f"a{n + 1}: {step.replace('PREV', f'a{n}')}" for n in range(levels)]
    text = "\n".join([f"a0: {first}", *lines])
    return f"{text}\nhyperparams:\n  seed: ${{a{levels}}}\n"


ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(25)
)
PAST_A_LIMIT = {
    "size": ("seed: 1\n" + "#" * 2**20, "1,048,576 bytes"),
    "nesting": ("seed: " + "[" * 100_000, "32 levels"),
    "json nesting": ('{"a":' * 5000 + "1" + "}" * 5000, "32 levels"),
    "aliases": (ALIASES, "100,000 values"),
    "aliased text": (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 100}]", "100,000 values"),
    "doubling text": (tower("x", "${PREV}${PREV}${PREV}", 15), "1,000 references"),
    "doubling lists": (tower("x", "['${PREV}', '${PREV}', '${PREV}']", 15), "1,000 references"),
    "selects": (tower("x", "${oc.select:PREV}${oc.select:PREV}", 15), "1,000 references"),
    "long text": (tower("x" * 60_000, "${PREV}${PREV}", 1), "100,000 characters"),
    "chain": (tower(1, "${PREV}", 500), "16 in a chain"),
    "long interpolation": ("seed: ${oc.env:A," + "[" * 5000 + "}", "1,000 characters"),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_past_a_limit_the_loader_refuses(tmp_path, case):
    text, limit = PAST_A_LIMIT[case]
    error = refusal(path := write(tmp_path, text))
    assert limit in error.problem
    assert error.source.startswith(str(path))


def test_merging_evaluates_nothing(tmp_path):
    bomb = write(tmp_path, tower("x", "${PREV}${PREV}${PREV}"))
    assert load_config(bomb, {"a30": 1, "hyperparams": {"seed": 3}}).seed == 3


def test_objects_and_overrides_have_the_same_limits():
    loop = {}
    loop["optimizer"] = loop
    assert "32 levels" in refusal(loop).problem
    assert "32 levels" in refusal(overrides=["a." * 5000 + "a=1"]).problem


def test_a_large_real_config_is_far_inside_them():
    groups = [{"name": f"g{n}", "include": [f"h.{n}."], "lr": "${rate}"} for n in range(100)]
    config = load_config({"rate": 0.5, "hyperparams": {"optimizer": {"lr_groups": groups}}})
    assert [group.lr for group in config.optimizer.lr_groups] == [0.5] * 100


def test_a_tag_constructs_nothing(tmp_path):
    target = tmp_path / "made"
    error = refusal(write(tmp_path, f"seed: !!python/object/apply:os.mkdir ['{target}']\n"))
    assert "is not allowed" in error.problem
    assert not target.exists()


@pytest.fixture
def calls():
    """The calls to a resolver that the program registered."""
    seen = []
    OmegaConf.register_new_resolver("spy", lambda *args: seen.append(args) or 5)
    yield seen
    OmegaConf.clear_resolver("spy")


@pytest.mark.parametrize(
    "text",
    [
        "${spy:1}",
        "${other}",
        "${${name}:1}",
        "${oc.env:OF_UNSET,${spy:1}}",
        "${oc.select:absent,${other}}",
        "${oc.decode:'${dollar}{spy:1}'}",
        "${oc.create:{a: 1}}",
    ],
)
def test_a_file_cannot_call_the_programs_resolvers(calls, text):
    others = {"name": "spy", "dollar": "$", "other": "${spy:1}"}
    assert "pass the DictConfig" in refusal({**others, "hyperparams": {"seed": text}}).fix
    assert not calls


def test_a_node_from_the_program_may_and_only_where_it_is_read(calls):
    node = OmegaConf.create({"log": "${spy:0}", "hyperparams": {"seed": "${spy:1}"}})
    assert load_config(node).seed == 5
    assert set(calls) == {(1,)}
