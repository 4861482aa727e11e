"""Opens what earlier releases pickled, whose classes have since moved or gone.

Lightning's `save_hyperparameters` puts config objects into checkpoints, and some programs save a
whole optimizer. pickle finds a class by its module and name, so each module here lists the old
names with what stands for them now, and importing this package makes those names importable.
"""

import sys
import types

from optim_factory.old_pickles import configs, optimizers, schedulers

for _moved in (configs.MOVED, optimizers.MOVED, schedulers.MOVED):
    for _path, _current in _moved.items():
        _module, _, _name = f"optim_factory.{_path}".rpartition(".")
        setattr(sys.modules.setdefault(_module, types.ModuleType(_module)), _name, _current)
