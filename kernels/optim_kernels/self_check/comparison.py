"""Before a back end runs on an accelerator, it must agree with the portable one on the CPU.

A kernel that disagrees is retired: the back end uses the portable kernel in its place. If that does
not help, the whole portable back end takes over, unless it too is wrong on the device.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping

import torch
from torch import Tensor

from optim_kernels.backends.portable.backend import Backend
from optim_kernels.errors import BackendUnavailable
from optim_kernels.self_check.cases import Case, Results, cases

_DISAGREES = "disagrees with the portable kernel on the CPU about"


def checked(kind: type[Backend], device: torch.device) -> Backend:
    """A new back end without the kernels that fail on `device`. The check runs once a process."""
    device = torch.empty(0, device=device).device  # With the index that its tensors have.
    failed = _failures(kind, device)  # type: ignore[arg-type]
    if isinstance(failed, str):
        raise BackendUnavailable(failed)
    return _without(kind, device, failed)


@functools.cache
def _failures(kind: type[Backend], device: torch.device) -> dict[str, str] | str:
    """Kernel → its fault; or the first fault that retiring kernels does not cure."""
    reference = Backend(torch.device("cpu"), adam_style="loop")
    failed: dict[str, str] = {}
    with (
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast(device.type, enabled=False),
    ):
        for case in cases():
            attempt = functools.partial(_fault, case, case.run(reference), kind, device)
            if (fault := attempt(failed)) is None:
                continue
            fault = f"The {kind.name} back end failed its check on {device}: {case.name} {fault}."
            suspects = [kernel for kernel in case.kernels if kernel not in failed]
            fewest_first = (
                failed | dict.fromkeys(retired, fault)
                for count in range(1, len(suspects) + 1)
                for retired in itertools.combinations(suspects, count)
            )
            cure = next((each for each in fewest_first if attempt(each) is None), None)
            if cure is None:
                _refuse_if_portable_is_wrong(device, reference)
                return fault
            failed = cure
    return failed


def _refuse_if_portable_is_wrong(device: torch.device, reference: Backend) -> None:
    """Raises if a result is wrong. A missing operator is no error until a step needs it."""
    for case in cases():
        fault = _fault(case, case.run(reference), Backend, device, {})
        if fault and fault.startswith(_DISAGREES):
            raise RuntimeError(
                f"torch's own operators give wrong results on {device}: {case.name} {fault}. "
                "Use another device, or another release of its driver or of torch. If your run "
                "does not depend on that case, OPTIM_KERNEL=portable skips the check."
            )


def _without(kind: type[Backend], device: torch.device, failed: Mapping[str, str]) -> Backend:
    backend = kind(device)
    backend.retire(failed)
    return backend


def _fault(
    case: Case,
    expected: Results,
    kind: type[Backend],
    device: torch.device,
    failed: Mapping[str, str],
) -> str | None:
    try:
        for backend in _without(kind, device, failed).variants(case.kernels[0]):
            actual = case.run(backend)
            for key, value in expected.items():
                if not agree(actual[key].cpu(), value, case.tolerance):
                    return f"{_DISAGREES} {key}"
    except Exception as error:  # Compilers and drivers raise all sorts.
        return f"did not run ({type(error).__name__}: {str(error).strip()[-500:]})"
    return None


def agree(actual: Tensor, expected: Tensor, tolerance: float | None) -> bool:
    """Within `tolerance` of the largest element, or with None as near as the dtype allows."""
    if actual.shape != expected.shape:
        return False
    if tolerance is None and expected.itemsize <= 2:
        # Reordered arithmetic changes few elements. A wrong rounding changes a third or more.
        if (actual != expected).sum() > 0.05 * expected.numel():
            return False
        tolerance = 2 * torch.finfo(expected.dtype).eps if expected.itemsize == 2 else 3 / 127
    error = (actual.double() - expected.double()).abs().max()
    return bool(error <= (1e-5 if tolerance is None else tolerance) * expected.double().abs().max())
