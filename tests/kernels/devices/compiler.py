"""Each launch of the triton back end is compiled for a GPU, as it would be there, and not run."""

import os
import types
from unittest import mock

from tests.kernels.devices.interpreter import serve_the_cpu


def set_up():
    os.environ.pop("TRITON_INTERPRET", None)
    return serve_the_cpu()


def builds(capability, work):
    """The distinct binaries that the launches in `work()` need, by their hashes."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    driver.set_active(
        types.SimpleNamespace(
            get_current_device=lambda: capability,  # Triton keeps one cache for each device.
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    built, run = {}, JITFunction.run

    def build(kernel, *arguments, warmup, **options):
        binary = run(kernel, *arguments, warmup=True, **options)
        built[binary.hash] = binary

    with mock.patch.object(JITFunction, "run", build):
        work()
    return built
