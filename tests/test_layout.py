"""Each layer imports only from those before it, and optional packages stay at the edges."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["_compat", "errors", "registry", "config", "frameworks", "plan"]
LAYERS += ["distributed", "rules", "optimizer", "checkpoint", "schedules", "factory", "drop_in"]
LAYERS += ["old_pickles", "__init__"]
EDGES = ["integrations", "cli"]
ORDER = ["optim_kernels", *(f"optim_factory.{name}" for name in (*LAYERS, *EDGES))]
REQUIRED = {*sys.stdlib_module_names, "torch", "typing_extensions"}
CONFIG = {"dacite", "omegaconf", "yaml"}
SOURCES = sorted([*ROOT.glob("optim_factory/**/*.py"), *ROOT.glob("kernels/**/*.py")])


def layer_of(parts):
    return parts[0] if parts[0] != "optim_factory" else ".".join([*parts, "__init__"][:2])


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            for alias in node.names:
                is_layer = f"{node.module}.{alias.name}" in ORDER
                yield [node.module, alias.name] if is_layer else node.module.split(".")


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(ROOT)))
def test_imports_follow_the_layout(path):
    parts = [part for part in path.relative_to(ROOT).with_suffix("").parts if part != "kernels"]
    own, used = layer_of(parts), {layer_of(name) for name in imports(path)}
    if own == "optim_factory.rules":  # They import the public names, as a plug-in does.
        used -= {"optim_factory.__init__"}
    assert not used & set(ORDER[ORDER.index(own) + 1 :])
    if parts[0] == "optim_kernels":
        assert used - REQUIRED - {own} <= {"triton": {"triton"}, "npu": {"torch_npu"}}.get(
            parts[1], set()
        )
        assert not any(name[:2] == ["torch", "distributed"] for name in imports(path))
    elif parts[1] not in EDGES:
        assert used <= {*REQUIRED, *CONFIG, *ORDER}


def test_importing_loads_no_optional_package_and_changes_no_setting():
    script = """
import sys, dacite, omegaconf, torch
def settings():
    return torch.get_float32_matmul_precision(), torch.get_num_threads(), torch.initial_seed()
before, loaded = settings(), set(sys.modules)
import optim_factory
assert settings() == before
print(*{name.partition(".")[0] for name in set(sys.modules) - loaded})
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    assert set(printed.split()) - REQUIRED - CONFIG == {"optim_factory", "optim_kernels"}


@pytest.mark.parametrize("rule", ["adafactor", "normuon"])
def test_these_rules_need_only_the_public_names(rule):
    names = imports(ROOT / "optim_factory" / "rules" / f"{rule}.py")
    assert {".".join(name) for name in names if name[0] not in REQUIRED} == {"optim_factory"}


def test_kernels_is_not_a_package():
    assert not (ROOT / "kernels/__init__.py").exists()  # transformers imports one of that name.
