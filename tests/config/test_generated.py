"""Whatever it is fed, the loader returns a valid config or raises ConfigError."""

import contextlib
import math
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from optim_factory import ConfigError, build_scheduler, load_config
from optim_factory.config import TrainHyperParams
from optim_factory.config.values import field_types
from optim_factory.frameworks import DIALECTS
from optim_factory.loading import save_config
from optim_factory.registry import OPTIMIZERS, SCHEDULERS
from tests.config.helpers import run, sgd, write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", 100)),
    suppress_health_check=list(HealthCheck),
)

WORDS = ["", "None", "1e4", "0,1", "(0.9, 0.95)", "???", "(", "a", "cosine", "muon", "sgd", "WSD"]
WORDS += ["${seed}", "${optimizer}", "${.eps}", "${", "${oc.env:OF_UNSET}", "{}", "dev_perf"]
plausible = st.sampled_from([0, 1, 2, 7, 0.0, 1e-5, 0.5, 1.0, None, True, False])
leaves = st.one_of(plausible, st.sampled_from(WORDS), st.floats(), st.integers(), st.text())
inner_keys = st.sampled_from(
    ["name", "include", "match", "lr", "parts", "min_lr", "power", 1, None]
)
anything = st.recursive(
    leaves,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(inner_keys, inner, max_size=3),
    max_leaves=5,
)
values = st.one_of(plausible, plausible, anything)


def keys_of(cls, *more):
    return st.dictionaries(st.sampled_from([*field_types(cls), *more]), values, max_size=3)


def sections(registry):
    def typed(name):
        return keys_of(registry.classes[name]).map({f"{registry.kind}_type": name}.__or__)

    return st.one_of([typed(name) for name in sorted(registry.classes)])


native = st.fixed_dictionaries(
    {}, optional={"optimizer": sections(OPTIMIZERS), "scheduler": sections(SCHEDULERS)}
)
foreign = st.one_of([keys_of(dialect, *dialect.lacking) for dialect in DIALECTS.values()])
sources = st.one_of(
    native,
    foreign,
    keys_of(TrainHyperParams, "hyperparams", "training"),
    st.fixed_dictionaries({"training": foreign}),
    st.lists(st.sampled_from(["--lr", "--min-lr=1", "--train-iters", "--bf16", "3", "-1", "--"])),
)
paths = ["seed", "optimizer", "optimizer.betas.0", "optimizer.lr_groups[0].lr", "scheduler.a.b", ""]
texts = st.sampled_from([*WORDS, "1", "[1, 2]", "{a: 1}", "null", "*a", "[", "\ud800"])
overrides = st.lists(st.builds("{}={}".format, st.sampled_from(paths), texts), max_size=2)


def assert_valid_or_refused(folder, *sources, **options):
    try:
        config = load_config(*sources, **options)
    except ConfigError as error:
        assert error.source  # noqa: PT017
        return
    save_config(config, folder / "saved.yaml")
    assert load_config(folder / "saved.yaml") == config
    with contextlib.suppress(ConfigError):
        scheduler = build_scheduler(sgd(1.0), config, num_training_steps=5)
        assert all(0 <= rate < math.inf for rate in run(scheduler, 8))


@seeded
@given(st.lists(sources, min_size=1, max_size=3), overrides, st.sampled_from([*DIALECTS, "auto"]))
def test_merged_sources(tmp_path, sources, overrides, dialect):
    assert_valid_or_refused(tmp_path, *sources, overrides=overrides, dialect=dialect)


@seeded
@given(native)
def test_our_own_format(tmp_path, source):
    assert_valid_or_refused(tmp_path, source)


FILE = (
    b"a: &a {eps: 1e-8}\nhyperparams:\n  seed: 1\n  optimizer:\n    <<: *a\n    betas: [0.9, 0.5]\n"
)
SPLICES = [b"\t", b"\n", b": ", b"- ", b"? ", b"*a", b"&a ", b"!!int ", b'"', b"${a}", b"[", b"|"]
edits = st.tuples(
    st.integers(0, len(FILE)), st.integers(0, 6), st.sampled_from(SPLICES) | st.binary(max_size=3)
)


@seeded
@given(st.lists(edits, max_size=3), st.sampled_from(["run.yaml", "run.json"]))
def test_damaged_files(tmp_path, edits, name):
    text = FILE
    for start, length, splice in edits:
        text = text[:start] + splice + text[start + length :]
    assert_valid_or_refused(tmp_path, write(tmp_path, text, name))
