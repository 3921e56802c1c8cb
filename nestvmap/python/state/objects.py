"""Objects as containers: dataclasses, mappings and caches, opened by the state that they store.

No constructor runs when one is rebuilt, as it may check or convert values that stand for a batch.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from nestvmap.nested import Jagged

_ALLOCATORS = [kind.__new__ for kind in (object, dict, types.SimpleNamespace)]


class Attribute(str):
    """The key of an attribute, as opposed to that of an item."""


@functools.lru_cache(1024)
def _slots(kind: Any) -> tuple[str, ...] | None:
    """The slots of a class whose instances are nothing but their state; None for any other."""
    own_life = issubclass(kind, (torch.nn.Module, Jagged)) or hasattr(kind, "__del__")
    hidden = issubclass(kind, collections.defaultdict) or not (kind.__dictoffset__ or (
        hasattr(kind, "__slots__")
    ))  # fmt: skip
    if own_life or hidden or not any(kind.__new__ is new for new in _ALLOCATORS):
        return None
    members = [(name, x) for base in kind.__mro__ for name, x in vars(base).items()]
    return tuple(n for n, x in members if type(x) is types.MemberDescriptorType and n != "__dict__")


def class_of(x: Any) -> Any:
    """The class that a stand-in shows. A trace has none, and torch 2.11 cannot trace the query."""
    return type(x) if torch.compiler.is_dynamo_compiling() else x.__class__


def can_open(kind: Any) -> bool:
    if torch.compiler.is_dynamo_compiling():
        return kind is not Jagged and dataclasses.is_dataclass(kind)
    return _slots(kind) is not None


def has_fields(kind: type) -> bool:
    """Whether the attributes of this class are its data, and not its bookkeeping."""
    declared = hasattr(kind, "__dataclass_fields__") or hasattr(kind, "__attrs_attrs__")
    return declared or issubclass(kind, types.SimpleNamespace)


def is_record(kind: type) -> bool:
    """Whether instances are plain data, so that one with other values can stand in for them."""
    mapping = issubclass(kind, Mapping) or (hasattr(kind, "keys") and hasattr(kind, "__getitem__"))
    return (mapping or has_fields(kind)) and can_open(kind)


def state(x: Any) -> tuple[tuple[Any, ...], list[Any]]:
    """The keys and values that an object stores. None of its own methods runs."""
    kind: Any = type(x)
    if torch.compiler.is_dynamo_compiling():
        names = tuple([field.name for field in dataclasses.fields(x)])
        return names, [getattr(x, name) for name in names]
    own = object.__getattribute__(x, "__dict__") if kind.__dictoffset__ else {}
    own = {} if own is x else own
    keys, values = tuple(map(_attribute, own)), list(own.values())
    for name in _slots(kind) or ():
        try:
            values.append(object.__getattribute__(x, name))
        except AttributeError:
            continue
        keys += (_attribute(name),)
    if isinstance(x, dict):
        items = dict(_dict_base(kind).items(x))
        return (*items, *keys), [*items.values(), *values]
    return keys, values


def dicts_of(items: Sequence[Any]) -> list[dict[str, Any]] | None:
    """The attributes of objects of one class, if they store nothing else."""
    kind: Any = type(items[0])
    if issubclass(kind, dict) or _slots(kind) or not kind.__dictoffset__:
        return None
    return [object.__getattribute__(x, "__dict__") for x in items]


_attribute = functools.lru_cache(4096)(Attribute)


def _dict_base(kind: type) -> Any:
    return collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict


def is_own_dict(x: Any) -> bool:
    """Whether it is a dict whose items are its attributes too."""
    return isinstance(x, dict) and type(x).__dictoffset__ != 0 and vars(x) is x


def blank(kind: Any, own_dict: bool) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return object.__new__(kind)
    x = kind.__new__(kind)
    if own_dict:
        object.__setattr__(x, "__dict__", x)
    return x


def clear(x: Any) -> Any:
    """Remove all that `state` finds."""
    if isinstance(x, dict):
        _dict_base(type(x)).clear(x)
    for key in state(x)[0]:
        object.__delattr__(x, key)
    return x


def fill(x: Any, keys: Sequence[Any], values: Sequence[Any]) -> Any:
    kind: Any = type(x)
    for key, value in zip(keys, values):
        if torch.compiler.is_dynamo_compiling():
            object.__setattr__(x, key, value)
        elif type(key) is not Attribute:
            _dict_base(kind).__setitem__(x, key, value)
        elif key in (_slots(kind) or ()):
            object.__setattr__(x, key, value)
        else:
            object.__getattribute__(x, "__dict__")[str(key)] = value
    return x
