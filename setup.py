"""Builds the native CPU kernels, once for each instruction set. The rest is in pyproject.toml.

They are plain C libraries that link neither to Python nor to torch, so one wheel serves every
release of both. They are optional: without a compiler the package runs on its portable kernels.
"""

import platform
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("kernels/optim_kernels/backends/cpu/csrc")
FLAGS = ["-std=gnu11", "-O2", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
INSTRUCTION_SETS = {"plain": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = ["-mfma", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
    INSTRUCTION_SETS["avx512_bf16"] = [*INSTRUCTION_SETS["avx512"], "-mavx512bf16"]


class BuildInTurn(build_ext):
    """Builds one library at a time, since all of them write object files of the same names."""

    def build_extensions(self):
        self.parallel = None
        super().build_extensions()


has_stable_abi = not sysconfig.get_config_var("Py_GIL_DISABLED")
setup(
    ext_modules=[
        Extension(
            f"optim_kernels.backends.cpu._{name}",
            sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
            depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
            extra_compile_args=FLAGS + flags,
            libraries=["m"],
            optional=True,
            py_limited_api=True,
        )
        for name, flags in INSTRUCTION_SETS.items()
    ],
    cmdclass={"build_ext": BuildInTurn},
    options={"bdist_wheel": {"py_limited_api": "cp310"}} if has_stable_abi else {},
)
