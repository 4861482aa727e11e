"""Decides, without running a rule, whether one call of it can stand for a call on every tensor.

A tape sees only what a rule does with torch. It would miss a number from NumPy's generator, or a
counter in a global. So this follows the names in the rule's code to all that they can reach, and
accepts only plain data, Python code that assigns to nothing but its locals, and known libraries.
"""

from __future__ import annotations

import dis
import gc
import sys
from collections.abc import Iterable, Mapping
from enum import Enum
from functools import lru_cache, partial, partialmethod
from numbers import Number
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from optim_factory.optimizer.step.tape import NotElementwise
from optim_factory.rules.base import Rule

_LIBRARIES = {"torch", "numpy", "math", "_operator", "_functools", "typing"}
_LIBRARIES |= {"optim_factory", "optim_kernels"}
"""Their functions keep no state that a tape would miss, except those in `numpy.random`."""

_DATA = Number, str, bytes, range, Enum, type(None)
_HOLDERS = list, dict, set, tuple, frozenset, CellType, MethodType, property
_READERS = {*dir(tuple), *dir(frozenset), "fromkeys", "get", "items", "keys", "values"}
_CHANGES = {kind: {*dir(kind)} - _READERS for kind in (list, dict, set)}
_IN_PLACE = {"+=": "__iadd__", "INPLACE_ADD": "__iadd__", "|=": "__ior__", "INPLACE_OR": "__ior__"}
"""The methods behind these operators. Python 3.10 has an opcode for each."""

_SETTERS = {
    "setattr",
    "__setattr__",
    "__dict__",
    "vars",
    "globals",
    "exec",
    "eval",
    "open",
    "print",
}
_IMPLICIT = {"__call__", "__wrapped__", "func", "forward", "__getitem__", "__getattr__"}
_IMPLICIT |= {"__iter__", "__next__", "__enter__", "__exit__"}
"""Attributes that code uses without naming them."""


class _Code(NamedTuple):
    names: frozenset[str]
    """Its globals, attributes and strings, any of which may name an attribute."""
    globals: frozenset[str]
    imports: frozenset[str]
    assigned: frozenset[str]
    """The globals, attributes and variables of enclosing functions that it may set."""


def check(rule: Rule) -> None:
    """Raises `NotElementwise` if the rule's formulas might have a side effect."""
    names, reached, size = {"passes", "direction", *_IMPLICIT}, {id(rule): rule}, 0
    while size < (size := len(names) + len(reached)):  # A new name may apply to an earlier object.
        for value in list(reached.values()):
            parts = _parts(value, names)
            reached |= {id(each): each for each in parts if not isinstance(each, _DATA)}
    for kind, changes in _CHANGES.items():
        if names & changes and any(isinstance(each, kind) for each in reached.values()):
            raise NotElementwise(f"it may change a {kind.__name__} that outlives the call")


def _parts(value: Any, names: set[str]) -> Iterable[Any]:
    """What code that uses these names can reach from the value. A function adds its own names."""
    if isinstance(value, ModuleType):
        module = value.__name__
    else:
        module = getattr(value, "__module__", type(value).__module__)
    package, *inner = str(module).split(".")
    if package == "random" or (package == "numpy" and "random" in {*inner, *names}):
        raise NotElementwise(f"it may draw random numbers, with `{module}`")
    if isinstance(value, FunctionType):
        return _parts_of_function(value, names)
    if isinstance(value, _HOLDERS):
        return gc.get_referents(value)
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, partial | partialmethod):
        return [value.func, *value.args, *value.keywords.values()]
    if value is partial or package == "torch" or (package in _LIBRARIES and callable(value)):
        return ()
    if isinstance(value, ModuleType):
        return () if package in _LIBRARIES else _members(vars(value), names)
    kind = value if isinstance(value, type) else type(value)
    if kind.__module__ == "builtins" and kind is not value:  # Its code is not Python.
        name = getattr(value, "__qualname__", kind.__name__)
        raise NotElementwise(f"it uses `{name}`, which may have side effects")
    if kind is value and not issubclass(kind, Rule):
        names = names | {"__init__"}
    bases = [each for each in kind.__mro__ if each.__module__ not in ("builtins", "functools")]
    scopes: list[Mapping[str, Any]] = [getattr(value, "__dict__", {}), *map(vars, bases)]
    return [each for scope in scopes for each in _members(scope, names)]


def _members(scope: Mapping[str, Any], names: set[str]) -> list[Any]:
    if "getattr" in names:  # A computed name may be that of any function.
        functions = FunctionType, MethodType, staticmethod, classmethod
        names = names | {k for k, v in scope.items() if isinstance(v, functions) and k[:2] != "__"}
    return [scope[name] for name in names & scope.keys()]


def _parts_of_function(function: FunctionType, names: set[str]) -> Iterable[Any]:
    code, scope = _read(function.__code__), function.__globals__
    module = scope.get("__name__", "")
    if module.startswith("optim_factory.rules."):
        # A built-in rule may call a method that the user overrides.
        names |= code.names.difference(*_CHANGES.values())
    if module.partition(".")[0] in _LIBRARIES:
        return [getattr(function, "__wrapped__", None)]
    if code.assigned:
        where, name = function.__qualname__, min(code.assigned)
        raise NotElementwise(f"`{where}` changes more than its local variables, with `{name}`")
    if missing := [name for name in code.imports if name not in sys.modules]:
        raise NotElementwise(f"it imports `{min(missing)}`, which may have side effects")
    names |= code.names
    return [
        *(scope[name] for name in code.globals & scope.keys()),
        *_members(vars(function), names),
        *map(sys.modules.get, code.imports),
        *(function.__closure__ or ()),
        *(function.__defaults__ or ()),
        *(function.__kwdefaults__ or {}).values(),
    ]


@lru_cache(1024)
def _read(code: CodeType) -> _Code:
    """The facts of this code, and of the functions and comprehensions within it."""
    names = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
    loaded, imports, assigned = set(), set(), _SETTERS.intersection(code.co_names)
    for each in dis.get_instructions(code):
        verb, _, target = each.opname.partition("_")
        if each.opname == "IMPORT_NAME":
            imports.add(each.argval)
        elif each.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            loaded.add(each.argval)
        elif method := _IN_PLACE.get(each.argrepr or each.opname):
            names.add(method)
        elif verb in ("STORE", "DELETE") and target in ("SUBSCR", "SLICE"):
            names.add("__setitem__")
        elif verb in ("STORE", "DELETE") and (
            target in ("GLOBAL", "ATTR") or each.argval in code.co_freevars
        ):
            assigned.add(each.argval)
    for inner in (_read(each) for each in code.co_consts if isinstance(each, CodeType)):
        names |= inner.names
        loaded |= inner.globals
        imports |= inner.imports
        assigned |= inner.assigned
    return _Code(*map(frozenset, (names, loaded, imports, assigned)))
