import inspect

import pytest

from tests.kernels.devices import targets


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run a test that takes a `device` on the target that this parameter names."""
    names = inspect.signature(pyfuncitem.obj).parameters
    if "device" not in names:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    targets.run(arguments.pop("device"), pyfuncitem.obj, arguments)
    return True


@pytest.fixture(scope="session", autouse=True)
def _workers():
    yield
    targets.stop_workers()
