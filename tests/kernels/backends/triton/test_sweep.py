"""Every tiling that `make gpu-check` may recommend is right and builds, and its table works."""

import math
import re
from unittest import mock

import pytest
import torch

from optim_kernels.self_check import comparison as self_check
from scripts import gpu_check
from tests.kernels.backends.triton.test_triton import GPUS
from tests.kernels.devices import compiler
from tests.kernels.devices.targets import on


@on("interpreter", "cuda")
def test_every_tile_and_ordering_is_exact_on_small_integers(device):
    """Warps and stages mean nothing to the interpreter. The sweep checks them as it times them."""
    from optim_kernels.backends.triton.symmetric import symmetric
    from scripts import gpu_sweep

    # Several ragged tiles each way. Under the smallest, the last group of four is short.
    wide, tall = gpu_sweep.products(1, 272, 144, device)
    cases = wide, tall, gpu_sweep.products(1, 272, 272, device)[2]
    distinct = {  # A group of more rows than there are runs them all.
        each._replace(warps=8, stages=1, group=min(each.group, -(-272 // each.rows)))
        for each in gpu_sweep.CANDIDATES
    }
    for tiling in distinct:
        for case in cases:
            assert torch.equal(symmetric(*case, tiling), gpu_sweep.exact(*case)), tiling


@on("interpreter", "cuda")
@pytest.mark.parametrize("tiling", [(128, 256, 64, 8, 2, 2), (256, 128, 64, 8, 2, 2)], ids=str)
def test_a_tuned_product_does_not_depend_on_the_batch(device, tiling):
    """Here some oblong tiles lie wholly below the diagonal, and there are several groups."""
    from optim_kernels.backends.triton import tilings
    from optim_kernels.backends.triton.backend import TritonBackend

    backend, x = TritonBackend(device), torch.randn(3, 528, 80).half().to(device)
    backend.tilings = {(512, 64): tilings.Tiling(*tiling), (4096, 4096): None}
    together = backend.symmetric(x, x.mT)
    assert torch.equal(together[1:2], backend.symmetric(x[1:2], x[1:2].mT))
    assert backend.ran == {("symmetric", "triton"): 4}
    torch.testing.assert_close(together.float(), x.float() @ x.float().mT, rtol=1e-3, atol=1e-3)


@on("compiler")
@pytest.mark.parametrize(("capability", "layout"), [(80, 0), (90, 2), (100, 1)])
def test_every_candidate_builds_with_tensor_cores_and_pipelined_loads(device, capability, layout):
    from optim_kernels.backends.triton.symmetric import symmetric
    from scripts import gpu_sweep

    case = gpu_sweep.products(1, 256, 256, device)[layout]
    builds = compiler.builds(
        capability, lambda: [symmetric(*case, t) for t in gpu_sweep.CANDIDATES]
    )
    assert len(builds) == len(gpu_sweep.BUILDS)
    for build in builds.values():
        assert build.asm["cubin"]
        assert re.search(GPUS[capability][0], build.asm["ptx"])
        assert "cp.async.cg" in build.asm["ptx"]
        assert build.metadata.shared <= 227 << 10  # An H100's. The sweep skips what a GPU refuses.


@on("interpreter")
def test_the_sweep_prints_a_table_that_the_back_end_follows_and_checks(device):
    from triton.runtime.errors import OutOfResources

    from optim_kernels.backends.triton import symmetric, tilings
    from optim_kernels.backends.triton.backend import TritonBackend
    from scripts import gpu_sweep

    quick, large, wrong = (tilings.Tiling(64, 128, depth, 4, 4, 1) for depth in (64, 32, 16))

    def product(a, b, alpha, beta, tiling):
        if tiling == large:
            raise OutOfResources(2, 1, "shared memory")
        return gpu_sweep.exact(a, b, alpha, beta) + (tiling == wrong)

    # The default, `quick` and the vendor, on each shape.
    times = [2.0, 1.0, 3.0, 2.0, 1.99, 3.0, 2.0, 3.0, 1.0]
    candidates, shapes = [tilings.DEFAULT, quick, large, wrong], [(256, 32), (256, 256), (64, 900)]
    with (
        mock.patch.multiple(gpu_sweep, CANDIDATES=candidates, SHAPES=shapes, _MAX_BATCH=1),
        mock.patch.object(gpu_sweep, "symmetric", product),
        mock.patch.object(gpu_sweep, "do_bench", side_effect=times),
    ):
        passed, lines = gpu_check.sweep(device, math.inf)
    report = "\n".join(lines)
    assert not passed
    assert f"FAILED: {wrong}" in report
    with mock.patch.dict(tilings.TUNED):
        exec(report.split("```")[1].removeprefix("python"), vars(tilings))
        assert tilings.TUNED[9, 0] == dict(zip(shapes, [quick, tilings.DEFAULT, None], strict=True))
        with mock.patch.object(symmetric, "symmetric", wraps=symmetric.symmetric) as launch:
            for k in (48, 320, 2048):
                x = torch.ones(1, 256, k).half()
                TritonBackend(device).symmetric(x, x.mT)
            assert [call.args[-1] for call in launch.call_args_list] == [quick, tilings.DEFAULT]

        # The self-check's own shape is nearest to the default, yet it finds a fault in `quick`.
        (case,) = (case for case in self_check.cases() if case.kernels == ("symmetric",))
        wrong = quick
        with (
            mock.patch.object(self_check, "cases", return_value=[case]),
            mock.patch.object(symmetric, "symmetric", product),
        ):
            assert list(self_check._failures.__wrapped__(TritonBackend, device)) == ["symmetric"]
