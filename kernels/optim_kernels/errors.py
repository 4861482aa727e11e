"""The exception and the warning category of the kernels."""


class BackendUnavailable(RuntimeError):
    """A back end is not installed, does not build, or failed its self-check."""


class OptimFactoryWarning(UserWarning):
    """The category of every warning of this library: the run may be wrong, or slow."""
