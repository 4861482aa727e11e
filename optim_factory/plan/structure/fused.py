"""Weights that hold several projections, read from the module around them and from its config."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from typing import NamedTuple

from torch import nn

from optim_factory.plan.structure.layers import adapted, describe
from optim_factory.plan.structure.roles import Structure, owner
from optim_factory.plan.structure.tree import Node, Param, words

_QKV = re.compile(r"(^|_)w?(qkv|query_key_value|c_attn)(_proj|_linear)?$", re.IGNORECASE)
_GATE_UP = re.compile(r"gate_(and_)?up(_proj)?$")
_ONE_OF_QKV = re.compile(r"w?(q|k|v|kv)|query|key|value")
_INTO_LATENT = frozenset({"a", "down"})  # As in `q_a_proj`: all heads read all of its outputs.
_ADAPTER_INPUT = re.compile(r"(^|[._])lora_(embedding_)?(a|down)([._]|$)", re.IGNORECASE)

_HEADS = (
    "num_heads",
    "num_attention_heads",
    "num_attn_heads",
    "n_heads",
    "n_head",
    "nhead",
    "heads",
)
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "kv_heads", "n_kv_heads", "n_kv_head")
_HEAD_SIZE = ("head_dim", "head_size", "attention_head_size", "dim_head", "d_head", "d_kv")
# Weights of these names (Megatron's) or classes keep each head's q, k and v together.
_BY_HEAD = ("query_key_value", "linear_qkv")
_BY_HEAD_CLASSES = ("CodeGen", "GPTBigCode", "InternLM2", "MiniMaxLightning")


class Fused(NamedTuple):
    """The matrices in a fused weight."""

    sizes: tuple[int, ...]
    """Empty where it looks fused, but cannot be cut."""
    what: str
    head_size: int = 0
    guess: str = ""


class _Place(NamedTuple):
    """A projection, seen past the adapters on it."""

    module: Node
    """The attention or the MLP that it is part of."""
    key: str
    inputs: int
    outputs: int
    shardings: tuple[int, ...]
    """1, and its mesh's sizes: under tensor parallelism a module may count one rank's heads."""


def has_outputs(param: Param, outputs: int) -> bool:
    """Whether a weight has its layer's outputs. Those of `lora_A` are the adapter's rank."""
    if _ADAPTER_INPUT.search(param.name):
        return False
    wrapper = next(filter(adapted, param.sites[0][0].lineage()), None)
    layer = describe(wrapper) if wrapper else None
    return layer is None or layer.outputs == outputs


def find_fused(param: Param, structure: Structure) -> Fused | None:
    if not (place := _place(param, structure)):
        return None
    return _attention(place) if _is_qkv(place) else _gated(place)


def head_size(param: Param, structure: Structure, *, by_name: bool) -> int | None:
    """The size of the attention heads in a weight's outputs.

    0 where the module's number of heads confirms none, and None for a weight that has no heads.
    """
    if not (place := _place(param, structure)):
        return None
    if _is_qkv(place):
        return _attention(place).head_size
    kind = _kind(place.key)
    if _gated(place) or _INTO_LATENT.intersection(words(place.key)) or (by_name and not kind):
        return None
    return _confirmed(place, kind)


def _kind(key: str) -> str:
    """Which of "q", "k", "v" and "kv" a projection's name says that it makes, or ""."""
    found = (match for word in words(key) if (match := _ONE_OF_QKV.fullmatch(word)))
    return "".join(dict.fromkeys(match[1] or match[0][0] for match in found))


def _confirmed(place: _Place, kind: str) -> int:
    """The head size that, times the module's number of heads, gives the outputs. Else 0."""
    module, outputs = place.module, place.outputs
    if not (heads := _number(module, _HEADS)):
        return 0
    shared = heads // (_number(module, ("num_key_value_groups",)) or 1)
    keys = (_number(module, _KV_HEADS) or shared, shared, heads)
    counts = {
        "q": (heads, 2 * heads),  # Each head may have a gate beside it.
        "k": keys,
        "v": keys,
        "kv": tuple(2 * count for count in keys),
    }.get(kind, (heads, *keys, *(2 * count for count in keys), *(heads + 2 * n for n in keys)))
    stated = _number(module, _HEAD_SIZE)
    own = _number(module, ("v_head_dim", "head_v_dim") if kind == "v" else ("head_k_dim",))
    queries = (describe(child) for key, child in module.children.items() if _kind(key) == "q")
    width = next((layer.outputs for layer in queries if layer), place.inputs)
    sizes = own, stated or (0 if width % heads else width // heads)
    pairs = [(count, size) for count in counts for size in sizes if size]
    if plain := _number(module, ("qk_nope_head_dim",)):
        # Latent attention. Its `head_dim` is the rotary part alone, which the keys get elsewhere.
        rest = _number(module, ("v_head_dim" if kind == "kv" else "qk_rope_head_dim",))
        pairs.insert(0, (heads, plain + rest))
    for ranks in place.shardings:
        for count, size in pairs:
            if ranks * count * size == outputs:
                return size
    return stated if stated == outputs else 0  # One head, which needs no cut.


def _is_qkv(place: _Place) -> bool:
    is_torchs = isinstance(place.module.module, nn.MultiheadAttention)
    return bool(_QKV.search(place.key)) or (is_torchs and place.key == "in_proj_weight")


def _place(param: Param, structure: Structure) -> _Place | None:
    view, _ = structure.view(param)
    if len(param.shape) < 2 or not (outputs := param.shape[view.out_dim]):
        return None
    node, attribute = owner(*param.sites[0])
    wrapper = next((n for n in node.lineage() if adapted(n) and describe(n)), None)
    if not has_outputs(param, outputs):
        return None
    layer, node = describe(wrapper or node), wrapper or node
    inputs = layer.inputs if layer else math.prod(param.shape[view.stacked :]) // outputs
    mesh = getattr(param.tensor, "device_mesh", None)
    shardings = (1, *mesh.shape) if mesh else (1,)
    if layer or attribute == "weight":
        return _Place(node.parent, node.key, inputs, outputs, shardings) if node.parent else None
    return _Place(node, attribute, inputs, outputs, shardings)


def _attention(place: _Place) -> Fused:
    module, key, inputs, outputs, shardings = place
    heads, guess = _number(module, _HEADS), ""
    if not _is_known(module):
        guess = "q, k and v lie one after the other"
    if key == "c_attn" and vars(module.module).get("is_cross_attention") and not outputs % 2:
        return Fused((outputs // 2,) * 2, "k, v", _confirmed(place, "kv"))
    keys, values = _number(module, ("key_dim",)), _number(module, ("value_dim",))
    if keys and 2 * keys + values == outputs:  # Linear attention, whose values are wider.
        return Fused((keys, keys, values), "q, k, v", guess=guess)
    is_by_head = (
        key in _BY_HEAD
        or module.class_name.startswith(_BY_HEAD_CLASSES)
        or vars(module.module).get("head_first") is True
    )
    # The output projection reads as many values as there are queries.
    widths = {inputs, *(layer.inputs for layer in map(describe, module.children.values()) if layer)}
    for kv_heads in (_number(module, _KV_HEADS) or heads, heads) if heads else ():
        size, rest = divmod(outputs, heads + 2 * kv_heads)
        if rest or heads * size not in widths:
            continue
        sizes = heads * size, kv_heads * size, kv_heads * size
        if (stated := _number(module, _HEAD_SIZE)) and size / stated in shardings:
            size = stated
        if is_by_head and sizes[1] > size:
            return Fused((size,) * (outputs // size), "q, k, v of each head, interleaved", size)
        return Fused(sizes, "q, k, v", size, guess)
    if not is_by_head and not outputs % 3 and outputs // 3 in widths:
        return Fused((outputs // 3,) * 3, "q, k, v", guess=guess)
    return Fused((), "its module does not give heads that fit it")


def _gated(place: _Place) -> Fused | None:
    """A GLU's input projection: by its name, or by being twice as wide as the output one reads."""
    module, key, _, outputs, _ = place
    is_named = bool(_GATE_UP.search(key))
    if outputs % 2 or not (is_named or _halves_to_output(place)):
        return None
    if vars(module.module).get("is_concatenated") is False or "GptOss" in module.class_name:
        return Fused((), "its gate and up alternate row by row")
    guess = "" if is_named else "it is a gate and an up projection"
    return Fused((outputs // 2,) * 2, "gate, up", guess=guess)


def _halves_to_output(place: _Place) -> bool:
    children = place.module.children
    if len(children) > 4:
        return False
    layers = {key: layer for key, child in children.items() if (layer := describe(child))}
    if len(layers) != 2 or next(iter(layers)) != place.key:
        return False
    _, down = layers.values()
    is_linear = all(layer.kind == "linear" for layer in layers.values())
    return is_linear and (2 * down.inputs, down.outputs) == (place.outputs, place.inputs)


def _number(node: Node, names: tuple[str, ...]) -> int:
    """The first of these attributes that the module has, or else its config. 0 without any."""
    for holder in (node.module, vars(node.module).get("config")):
        for name in names:
            with suppress(Exception):  # A config refuses a value that differs between layers.
                if type(value := getattr(holder, name, None)) is int and value > 0:
                    return value
    return 0


def _is_known(node: Node) -> bool:
    """Whether a module is from a library whose layouts this file follows."""
    is_from_transformers = any(
        cls.__module__.startswith("transformers.models.") for cls in type(node.module).__mro__
    )
    return is_from_transformers or isinstance(node.module, nn.MultiheadAttention)
