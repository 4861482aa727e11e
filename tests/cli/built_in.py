"""The types that ship with the package. Other test modules register their own on import."""

from optim_factory.registry import OPTIMIZERS, SCHEDULERS


def built_in(registry):
    classes = registry.classes.items()
    return {name: cls for name, cls in classes if cls.__module__.startswith("optim_factory.")}


TYPES = [(each.kind, name) for each in (OPTIMIZERS, SCHEDULERS) for name in built_in(each)]
