"""Prints docs/reference/api.md, which is made from the docstrings of the public names."""

import ast
import inspect
import re
from pathlib import Path

import optim_factory
import optim_kernels
from optim_factory.config.settings import Settings
from optim_factory.integrations import deepspeed
from optim_factory.integrations.transformers import ConfiguredTrainer
from optim_factory.optimizer.optimizer import RuleOptimizer
from optim_factory.schedules import Scheduler

PREFACE = """\
# API reference

`make docs` writes this page from the docstrings, so edit those instead. The config classes are
dataclasses whose fields are the keys in [the key reference](keys.md):
"""
# The classes of what the builders return, and the members that they add to torch's.
RETURNED = {
    "The optimizer": (
        RuleOptimizer,
        "step zero_grad add_param_group state_dict load_state_dict grad_norm skipped_steps "
        "kernels stats ema_weights algorithm",
    ),
    "The scheduler": (Scheduler, "step multiplier should_stop state_dict load_state_dict"),
}
OTHER_METHODS = {
    ConfiguredTrainer: ["export_checkpoint"],
    optim_factory.SchedulerConfig: ["horizon", "warmup_length"],
}
WITH_MEMBERS = (optim_factory.Rule, optim_factory.MatrixRule, optim_factory.ParamView)
FOR_BUILT_IN_RULES = ("fused_update", "select_backend")
NEVER_CONSTRUCTED_BY_USERS = (*WITH_MEMBERS, RuleOptimizer, Scheduler)


def is_config(value):
    return isinstance(value, type) and issubclass(value, Settings)


def trainer_of(framework):
    """The docstring and constructor of a trainer whose module cannot be imported here."""
    source = Path(optim_factory.__file__).parent / "integrations" / f"{framework}.py"
    nodes = ast.parse(source.read_text(encoding="utf-8")).body
    trainer = next(node for node in nodes if getattr(node, "name", "") == "ConfiguredTrainer")
    trainer.bases, trainer.body, scope = [], trainer.body[:2], {}
    exec(f"from __future__ import annotations\n{ast.unparse(trainer)}", scope)
    return scope["ConfiguredTrainer"]


def entries():
    """The level of each heading, its title and what it describes."""
    public = {name: getattr(optim_factory, name) for name in optim_factory.__all__}
    public |= {"integrations.transformers.ConfiguredTrainer": ConfiguredTrainer}
    for framework in ("mindspeed_mm", "wall_x"):
        public[f"integrations.{framework}.ConfiguredTrainer"] = trainer_of(framework)
    public |= {"integrations.deepspeed.initialize": deepspeed.initialize}
    public |= {f"optim_kernels.{n}": getattr(optim_kernels, n) for n in optim_kernels.__all__}
    for name, value in sorted(public.items(), key=lambda item: ("." in item[0], item[0].lower())):
        if is_config(value) and value not in OTHER_METHODS:
            continue
        yield 2, f"`{name}`", value
        for key in OTHER_METHODS.get(value, ()):
            yield 3, f"`{name}.{key}`", getattr(value, key)
        for key, member in vars(value).items() if value in WITH_MEMBERS else ():
            is_public = key[0] != "_" and key not in FOR_BUILT_IN_RULES
            if is_public and (inspect.isfunction(member) or isinstance(member, property)):
                yield 3, f"`{name}.{key}`", member
    for title, (cls, members) in RETURNED.items():
        yield 2, title, cls
        for key in members.split():
            yield 3, f"`{title.split()[1]}.{key}`", getattr(cls, key)


def arguments(value):
    if isinstance(value, property) or is_config(value) or value in NEVER_CONSTRUCTED_BY_USERS:
        return []
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:  # An exception with no `__init__` of its own.
        return []
    return [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]


def undescribed():
    for _, title, value in entries():
        doc = inspect.getdoc(value) or ""
        names = [each.name for each in arguments(value)]
        yield from (f"{title}: {name}" for name in names if f"\n    {name}: " not in doc)


def as_markdown(doc):
    """Each entry of a section such as `Args:` becomes an item of a list."""
    doc = re.sub(r"\n {8}", " ", doc)
    doc = re.sub(r"^(Args|Attributes|Raises):$", r"\1:\n", doc, flags=re.MULTILINE)
    return re.sub(r"^ {4}(\w+): ", r"- `\1`: ", doc, flags=re.MULTILINE)


def page():
    configs = [name for name in optim_factory.__all__ if is_config(getattr(optim_factory, name))]
    parts = [PREFACE + ", ".join(f"`{name}`" for name in configs) + "."]
    for level, title, value in entries():
        parts.append(f"{'#' * level} {title}")
        if taken := arguments(value):
            name = title.strip("`").rpartition(".")[2]
            call = f"{name}{inspect.Signature(taken)}"
            parts.append(f"```text\n{call}\n```")
        parts.append(as_markdown(inspect.getdoc(value)))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(page(), end="")
