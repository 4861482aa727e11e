"""Installing left torch alone, and the oldest environment has the versions that we declare."""

import json
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.version import Version

CONDA_RECORDS = sorted(Path(sys.prefix, "conda-meta").glob("pytorch-[0-9]*.json"))


def declared(name):
    (found,) = (r for r in map(Requirement, metadata.requires("optim-factory")) if r.name == name)
    return found.specifier


def lower_bound(name):
    (bound,) = declared(name)
    assert bound.operator == ">="
    return Version(bound.version)


@pytest.mark.parametrize("version", ["2.6.0", "2.6.0+cu124", "2.7.1", "2.7.1+cpu", "2.10.0"])
def test_the_torch_that_other_frameworks_pin_satisfies_us(version):
    assert version in declared("torch")


@pytest.mark.skipif(not CONDA_RECORDS, reason="needs a torch that pip did not install")
def test_pip_left_the_users_torch_alone():
    """The Makefile installs conda's torch first, then this package without a constraint on it."""
    record = json.loads(CONDA_RECORDS[0].read_text())
    assert Version(torch.__version__).release == Version(record["version"]).release
    assert metadata.distribution("torch").read_text("INSTALLER").strip() == "conda"


@pytest.mark.skipif(Path(sys.prefix).name != ".venv-oldest", reason="for `make test-oldest`")
@pytest.mark.parametrize("name", ["torch", "accelerate", "transformers"])
def test_the_oldest_environment_has_our_lower_bounds(name):
    assert Version(Version(metadata.version(name)).base_version) == lower_bound(name)
