import ctypes
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

from optim_kernels import BackendUnavailable, orthogonalize, selection
from optim_kernels.backends.cpu import library
from optim_kernels.backends.cpu.library import instruction_sets
from tests import oracles
from tests.kernels.shards import random

CPU = torch.device("cpu")
ROOT = Path(__file__).parents[4]


@pytest.fixture(autouse=True)
def automatic(monkeypatch):
    monkeypatch.delenv("OPTIM_KERNEL", raising=False)
    monkeypatch.delenv("OPTIM_KERNEL_ISA", raising=False)


@pytest.fixture
def library_folder(monkeypatch, tmp_path):
    """An empty folder in the place of the built libraries."""
    monkeypatch.setattr(library, "_path", lambda name: tmp_path / f"_{name}.so")
    monkeypatch.setattr(selection, "_reported", set())
    library.open_library.cache_clear()
    yield tmp_path
    library.open_library.cache_clear()


@pytest.mark.skipif(not shutil.which("cc"), reason="nothing can have been built")
def test_the_widest_instruction_set_is_built_and_chosen():
    widest = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability())
    if widest == "avx512" and torch.cpu._is_avx512_bf16_supported():
        widest = "avx512_bf16"
    assert selection.select(CPU).name == f"cpu/{widest or 'plain'}"


def test_the_environment_caps_the_instruction_set(native, monkeypatch):
    monkeypatch.setenv("OPTIM_KERNEL_ISA", native.name.removeprefix("cpu/"))
    assert selection.select(CPU).name == native.name
    monkeypatch.setenv("OPTIM_KERNEL_ISA", "sse9")
    with pytest.raises(ValueError, match="avx512, avx2, plain"):
        selection.select(CPU)


@pytest.mark.parametrize(("content", "cause"), [(None, "were not built"), (b"?", "do not load")])
def test_without_a_library_the_portable_kernels_run_and_say_why(library_folder, content, cause):
    if content:
        (library_folder / "_plain.so").write_bytes(content)
    x = random(8, 12)
    with pytest.warns(UserWarning, match=f"{cause}.*portable"):
        assert oracles.relative_error(orthogonalize(x), oracles.newton_schulz(x)) < 1e-3
    assert instruction_sets() == ()
    with pytest.raises(BackendUnavailable, match=cause):
        orthogonalize(x, kernel="cpu")


def test_on_windows_no_compiler_is_recommended(library_folder, monkeypatch):
    monkeypatch.setattr(library, "sys", mock.Mock(platform="win32"))
    with pytest.warns(UserWarning, match="do not build on Windows.*WSL.*portable") as caught:
        selection.select(CPU)
    assert "GCC" not in str(caught[0].message)


def test_the_build_succeeds_without_a_compiler(tmp_path):
    folders = f"--build-lib={tmp_path}", f"--build-temp={tmp_path}"
    command = [sys.executable, "setup.py", "build_ext", *folders]
    environment = {**os.environ, "CC": "no-such-compiler"}
    subprocess.run(command, cwd=ROOT, env=environment, check=True, capture_output=True, timeout=60)
    assert not list(tmp_path.rglob("*.so"))


def test_the_library_needs_neither_torch_nor_python_nor_an_openmp_of_its_own(native):
    binary = Path(native._native._name).read_bytes()
    assert not [
        name for name in (b"libtorch", b"libc10", b"libpython", b"omp.so") if name in binary
    ]
    assert not isinstance(native._native, ctypes.PyDLL)  # Which would hold the GIL.


def test_python_threads_can_call_at_once():
    inputs = [random(2, 96, 160, seed=seed) for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(orthogonalize, inputs))
    assert all(map(torch.equal, results, map(orthogonalize, inputs)))
