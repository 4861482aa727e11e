"""What older releases of torch and transformers lack, for the tests that must do without it."""

from importlib import metadata

import pytest
import torch
from packaging.version import Version


def is_before(package, version):
    return Version(metadata.version(package)).release < Version(version).release


GLOO_AVERAGES = not is_before("torch", "2.8")


def needs(package, version, feature):
    """Skips a test where `package` is older than `version`."""
    reason = f"needs {package} {version} for {feature}"
    return pytest.mark.skipif(is_before(package, version), reason=reason)


def let_fsdp2_run_on_a_cpu():
    """torch 2.6's CPU stream lacks two methods that FSDP2 calls, and that do nothing there."""
    for name in ("record_event", "wait_event"):
        if not hasattr(torch.cpu.Stream, name):
            setattr(torch.cpu.Stream, name, lambda *_: None)
