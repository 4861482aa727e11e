"""Schedulers and their config objects that earlier releases pickled."""

from typing import Any

from optim_factory.registry import SCHEDULERS

# Commit 4223888.
MOVED: dict[str, Any] = {
    f"config.scheduler.{cls.__name__}": cls for cls in SCHEDULERS.classes.values()
}
