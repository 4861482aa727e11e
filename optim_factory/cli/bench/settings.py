"""How to measure. Each key can be set as `key=value`."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, overload

import torch
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from optim_factory.config.settings import Settings, setting
from optim_factory.config.values import build
from optim_factory.errors import ConfigError
from optim_kernels.backends.devices import default_device


@dataclass
class ProfileSettings(Settings):
    """The choices of `torch.profiler`."""

    enabled: bool = setting(False, "Write a Chrome trace of each of our contenders.")
    wait: int = setting(1, "Steps before the profiler starts.", ge=0)
    warmup: int = setting(1, "Steps that are profiled and thrown away.", ge=0)
    active: int = setting(2, "Steps in the trace.", ge=1)
    shapes: bool = setting(False, "Record the operators' input shapes.")
    memory: bool = setting(False, "Record allocations.")
    stacks: bool = setting(False, "Record Python stacks.")
    ranks: list[int] = setting([0], "The ranks that write a trace.", ge=0)


@dataclass
class BenchSettings(Settings):
    device: str = setting("auto", "Where to run. `auto` is the accelerator, or else the CPU.")
    threads: int | None = setting(None, "CPU threads. None leaves torch's choice.", ge=1)
    rounds: int = setting(7, "How many turns each contender takes.", ge=1)
    warmup: int = setting(2, "Untimed calls before the first turn.", ge=1)
    seconds: float = setting(20.0, "A contender takes no more turns after this long.", gt=0)
    peers: list[str] = setting([".*"], "Regexes of the baselines to run.", regex=True)
    memory: bool = setting(True, "Measure peak memory too.")
    out: str = setting("out/bench", "The folder for the JSON, the plot and the traces.")
    profile: ProfileSettings = dataclasses.field(default_factory=ProfileSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        kinds = list(dict.fromkeys([default_device().type, "cpu"]))
        if self.device == "auto":
            self.device = kinds[0]
        if not re.fullmatch(rf"({'|'.join(kinds)})(:\d+)?", self.device):
            fix = f"Use {' or '.join(kinds)}."
            raise ConfigError("not on this machine", fix=fix, key="device", value=self.device)

    @property
    def torch_device(self) -> torch.device:
        return torch.device(self.device)


S = TypeVar("S", bound=BenchSettings)


@overload
def load_settings(overrides: Sequence[str] = ...) -> BenchSettings: ...
@overload
def load_settings(overrides: Sequence[str], cls: type[S]) -> S: ...
def load_settings(
    overrides: Sequence[str] = (), cls: type[BenchSettings] = BenchSettings
) -> BenchSettings:
    """The defaults, under overrides such as `rounds=3` or `profile.enabled=true`."""
    for override in overrides:
        if "=" not in override:
            raise ConfigError("not a setting", fix="Write key=value.", value=override)
    try:
        data: Any = OmegaConf.to_container(OmegaConf.from_dotlist(list(overrides)), resolve=True)
    except (OmegaConfBaseException, YAMLError) as error:
        problem = f"cannot be read ({str(error).splitlines()[0]})"
        raise ConfigError(problem, fix="Write a list as [a,b].", value=list(overrides)) from None
    return build(cls, data)
