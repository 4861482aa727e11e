"""The parameters that take no weight decay, each with the key that says so."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable

from torch import nn

from optim_factory.config import OptimizerConfig
from optim_factory.errors import ConfigError, did_you_mean, listed
from optim_factory.plan.matching import Candidates, by_regex, by_substring, report
from optim_factory.plan.structure.layers import is_norm
from optim_factory.plan.structure.tree import Node, Param, Tree

# The names that the transformers Trainer leaves undecayed.
_NORM_OR_BIAS = r"(?i).*(bias|layernorm|rmsnorm|(^|[._])norm(\.|$))"


def find_no_decay(config: OptimizerConfig, tree: Tree, pool: Candidates) -> dict[Param, str]:
    found: dict[Param, str] = {}
    if config.no_decay_norms_and_biases:
        params = by_regex(pool.trainable, _NORM_OR_BIAS)
        params += _inside(tree, lambda node: isinstance(node.module, nn.LayerNorm))
        found.update(dict.fromkeys(params, "no_decay_norms_and_biases"))
    if config.no_decay_1d:
        found.update({param: "no_decay_1d" for param in pool.trainable if len(param.shape) < 2})
    for index, part in enumerate(config.no_decay_params):
        params = by_substring(pool.trainable, part, any_case=True)
        found.update(dict.fromkeys(params, "no_decay_params"))
        if pool.strict and not params:
            frozen = by_substring(pool.frozen, part, any_case=True)
            error = pool.dead_rule(f"optimizer.no_decay_params[{index}]", part, frozen, part)
            report(error, fatal=config.no_decay_fail_on_empty)
    for index, name in enumerate(config.no_decay_modules):
        params = _of_class(tree, name)
        found.update(dict.fromkeys(params, "no_decay_modules"))
        if pool.strict and set(params).isdisjoint(pool.trainable):
            key = f"optimizer.no_decay_modules[{index}]"
            error = (
                pool.dead_rule(key, name, params, name) if params else _no_class(key, name, tree)
            )
            report(error, fatal=config.no_decay_fail_on_empty)
    return found


def decayed_norms(config: OptimizerConfig, tree: Tree, exempt: Container[Param]) -> set[Param]:
    """The norm layers' weights that `no_decay_norms_and_biases` misses, as the Trainer does."""
    if not config.no_decay_norms_and_biases:
        return set()
    norms = filter(is_norm, tree.root.subtree())
    return {param for node in norms for param in node.params.values() if param not in exempt}


def _of_class(tree: Tree, name: str) -> list[Param]:
    return _inside(tree, lambda node: name in (node.class_name, type(node.module).__name__))


def _inside(tree: Tree, is_chosen: Callable[[Node], bool]) -> list[Param]:
    """The parameters of the chosen modules and of everything beneath them."""
    chosen: dict[Node | None, Iterable[Param]] = {}
    for node in tree.root.subtree():
        if node.parent in chosen or is_chosen(node):
            chosen[node] = node.params.values()
    return [param for params in chosen.values() for param in params]


def _no_class(key: str, name: str, tree: Tree) -> ConfigError:
    classes = sorted({node.class_name for node in tree.root.subtree()})
    fix = f"{did_you_mean(name, classes)} Classes with parameters: {listed(classes, 12)}.".lstrip()
    return ConfigError("is the class of no module with parameters", fix=fix, key=key, value=name)
