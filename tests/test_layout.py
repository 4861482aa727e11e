"""Each layer imports only from those before it, and optional packages stay at the edges."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
KERNELS = "_compat errors ops newton_schulz backends self_check selection api"
CORE = """
    _compat call_stack errors registry config frameworks loading plan distributed rules optimizer
    checkpoint optimizer.optimizer optimizer.foreign optimizer.classes
    optimizer.building schedules factory drop_in old_pickles
"""
EDGES = ["optim_factory.integrations", "optim_factory.cli"]
ORDER = [f"optim_kernels.{name}" for name in KERNELS.split()] + ["optim_kernels"]
ORDER += [f"optim_factory.{name}" for name in CORE.split()] + ["optim_factory", *EDGES]
REQUIRED = {*sys.stdlib_module_names, "torch", "typing_extensions"}
CONFIG = {"dacite", "omegaconf", "yaml"}
DEVICES = {"optim_kernels.backends.triton": "triton", "optim_kernels.backends.npu": "torch_npu"}
SOURCES = sorted([*ROOT.glob("optim_factory/**/*.py"), *ROOT.glob("kernels/**/*.py")])
MODULES = {
    ".".join(p for p in path.relative_to(ROOT).with_suffix("").parts if p != "__init__"): path
    for path in SOURCES
}
MODULES = {name.removeprefix("kernels."): path for name, path in MODULES.items()}


def is_in(module, package):
    return f"{module}.".startswith(f"{package}.")


def layer_of(module):
    return ORDER.index(max((layer for layer in ORDER if is_in(module, layer)), key=len))


def imports(module):
    """Also those inside functions, and those for type checkers."""
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


@pytest.mark.parametrize("module", MODULES)
def test_imports_follow_the_layout(module):
    used = set(imports(module))
    assert [name for name in used & MODULES.keys() if layer_of(name) > layer_of(module)] == []
    others = {name.partition(".")[0] for name in used - MODULES.keys()} - REQUIRED
    if is_in(module, "optim_kernels"):
        assert others <= {package for home, package in DEVICES.items() if is_in(module, home)}
        assert not any(is_in(name, "torch.distributed") for name in used)
    elif not any(is_in(module, edge) for edge in EDGES):
        assert others <= CONFIG


def test_there_is_no_import_circle():
    graph = {module: set(imports(module)) & MODULES.keys() for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_importing_loads_only_the_core_and_changes_no_setting():
    script = """
import sys, dacite, omegaconf, torch
def settings():
    return torch.get_float32_matmul_precision(), torch.get_num_threads(), torch.initial_seed()
before, loaded = settings(), set(sys.modules)
import optim_factory
assert settings() == before
print(*set(sys.modules) - loaded)
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120).split()
    packages = {name.partition(".")[0] for name in loaded}
    assert packages - REQUIRED - CONFIG == {"optim_factory", "optim_kernels"}
    assert {"optim_factory.frameworks", *EDGES}.isdisjoint(loaded)


def test_kernels_is_not_a_package():
    assert not (ROOT / "kernels/__init__.py").exists()  # transformers imports one of that name.
