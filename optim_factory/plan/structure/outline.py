"""Guesses the layers from a list of parameters, for a `Muon` that is not given the model."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from optim_factory._compat import own_modules, own_parameters
from optim_factory.plan.records import MatrixView
from optim_factory.plan.structure.layers import TABLE
from optim_factory.plan.structure.roles import Structure
from optim_factory.plan.structure.tree import Tree, canonical_name, words

_LARGEST_HIDDEN_SIDE = 10_000
_LORA_INPUT = re.compile(r"(.*\.|)lora_(embedding_)?A\..*")
_TRAINABLE_COPY = re.compile(r"\.modules_to_save\.[^.]+")
_NORMALIZED_WEIGHT = re.compile(r"(parametrizations\.weight\.original1?|weight_v|weight_orig)$")
_NO_TABLE = frozenset({"patch", "proj", "projection", "linear", "fc", "mixer"})


class _Norm(nn.Module):
    """A class whose name `is_norm` knows."""


def matrix_views(
    params: Collection[Tensor], names: Mapping[int, str]
) -> dict[int, MatrixView | None]:
    """How Muon reads each parameter, or None where AdamW takes it. Both mappings are by `id`."""
    vocabularies = _vocabularies([param.shape for param in params])
    views = {
        id(param): MatrixView() if param.ndim > 1 and vocabularies.isdisjoint(param.shape) else None
        for param in params
    }
    # A side that some layer reads as its inputs is a hidden width, however large it is.
    vocabularies -= {param.shape[1] for param in params if param.ndim > 1}
    named = {canonical_name(names[id(param)]): param for param in params if id(param) in names}
    tree = Tree(_module(_as_layers(named), "", vocabularies, _first_matrix(named)))
    structure = Structure(tree)
    return views | {id(param.tensor): structure.role(param).matrix for param in tree.params}


def _vocabularies(shapes: Collection[torch.Size]) -> set[int]:
    """The sides that are vocabularies. A list without vectors holds hidden matrices only."""
    if all(len(shape) > 1 for shape in shapes):
        return set()
    counts = Counter(side for shape in shapes if len(shape) > 1 for side in set(shape))
    return {side for side, count in counts.items() if side > _LARGEST_HIDDEN_SIDE and count <= 2}


def _first_matrix(named: Mapping[str, Tensor]) -> Tensor | None:
    return next((param for param in named.values() if param.ndim > 1), None)


def _as_layers(named: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights under their plain names, with a stand-in for each adapter's frozen layer."""
    complete: dict[str, Tensor] = {}
    for name, param in named.items():
        found, other = _LORA_INPUT.fullmatch(name), named.get(re.sub(r"_A\.", "_B.", name))
        if found and other is not None and min(param.ndim, other.ndim) > 1:
            shape = (len(other), *param.shape[1:])
            weight = torch.empty(shape[::-1] if found[2] else shape, device="meta")
            complete.setdefault(f"{found[1]}base_layer.weight", weight)
        if ".original_module." not in name:  # Its trainable copy takes its place.
            complete[_NORMALIZED_WEIGHT.sub("weight", _TRAINABLE_COPY.sub("", name))] = param
    return complete


def _module(
    named: Mapping[str, Tensor], path: str, vocabularies: set[int], first: Tensor | None
) -> nn.Module:
    """A module with parameters of these names, and of the class that they suggest."""
    own = {name: param for name, param in named.items() if "." not in name}
    below: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, param in named.items():
        key, dot, rest = name.partition(".")
        if dot:
            below[key][rest] = param
    if "weight" in own and own["weight"].ndim > 1:
        module = _layer(own, path, vocabularies, is_first=own["weight"] is first)
    elif below and all(map(str.isdecimal, below)):
        has_layers = any("weight" in each for each in below.values())
        is_list = path.endswith("s") or (path and not has_layers)
        module = nn.ModuleList() if is_list else nn.Sequential()
    else:
        module = nn.Module()
    # torch's own methods would refuse names such as `type`, and tensors that are no Parameters.
    params, children = cast(Any, (own_parameters(module), own_modules(module)))
    params.clear()
    params.update(own)
    for key, each in below.items():
        children[key] = _module(each, f"{path}.{key}", vocabularies, first)
    return module


def _layer(
    own: Mapping[str, Tensor], path: str, vocabularies: set[int], is_first: bool
) -> nn.Module:
    rows, columns, *kernel = own["weight"].shape
    name = words(path.removesuffix(".base_layer").rstrip(".0123456789").rpartition(".")[2])
    bias = own.get("bias")
    is_transposed = bias is not None and rows != columns and bias.shape == (columns,)
    inputs, outputs = (rows, columns) if is_transposed else (columns, rows)
    if any(word.endswith("norm") for word in name):
        return _Norm()
    module = nn.Module()
    if kernel:
        if not rows * columns or (len(kernel) == 1 and re.search("expert|moe", path)):
            return module
        groups = outputs if inputs == 1 and not is_first else 1  # The first reads one channel.
        cls = nn.ConvTranspose1d if is_transposed else nn.Conv1d
        return cls(inputs * groups, outputs, 1, groups=groups, device="meta")
    is_table = any(map(TABLE.fullmatch, name)) and _NO_TABLE.isdisjoint(name)
    is_table |= name == ("shared",) or name[-1:] == ("bias",)  # T5's two embeddings.
    if bias is None and (is_table or rows in vocabularies):
        vars(module).update(num_embeddings=rows)
    else:
        vars(module).update(in_features=inputs, out_features=outputs)
    return module
