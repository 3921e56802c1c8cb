"""Fields of mapped items that no tensor can stand for, such as text.

Such a field splits the batch only if the function reads it. Its container holds a `Field` in its
place, and is of a subclass that swaps in the real value on the way out.
"""

from __future__ import annotations

import abc
import collections
import functools
import typing
from collections.abc import Callable, Hashable, ItemsView, Iterator, ValuesView
from typing import Any

import torch

from nestvmap._compat import _torch
from nestvmap.batching.reasons import Divergence, LoopOnly
from nestvmap.batching.signals import Rerun
from nestvmap.batching.size import make_size
from nestvmap.batching.state import THREAD, outlived
from nestvmap.python.state import objects, trees

_UNREAD: Any = object()


class Field:
    """One pass's view of a field. `values[i]` is its value for example `i`."""

    def __init__(self, name: str, values: Any, run: Any, is_link: bool) -> None:
        """With `is_link`, it leads to other examples."""
        self.name, self.values, self.is_link = name, values, is_link
        self.run, self.value = run, _UNREAD

    def read(self) -> Any:
        if self.value is not _UNREAD:
            return self.value
        run = self.run
        if not run.alive:
            raise outlived("field")
        values, place = [self.values[i] for i in run.indices], 0
        if self.is_link:
            run.spoil(Rerun(LoopOnly.LINK, self.name))
        else:
            firsts: dict[Hashable, int] = {}
            places = [firsts.setdefault(trees.likeness(x), i) for i, x in enumerate(values)]
            if len(firsts) > 1:
                with _torch.no_torch_function():
                    number = make_size(run, torch.tensor(places, device="cpu")).here()
                    place = number.run.decide(number.values, Divergence.VALUE, self.name)
        run.innermost().watch(self.name, value := values[place])
        if run.inner is None:  # otherwise only the examples in one branch have agreed
            self.value = value
        return value


def _read(x: Any) -> Any:
    return x.read() if type(x) is Field else x


_DICT_GETTERS = "__getitem__", "get", "pop", "setdefault"
_DICT_WHOLE = "__eq__", "__ne__", "__repr__", "__or__", "__ror__", "popitem", "__reversed__"
_DICT_READERS = *_DICT_GETTERS, *_DICT_WHOLE, "__iter__", "items", "values", "copy", "__missing__"
_TUPLE_WHOLE = """__eq__ __ne__ __lt__ __le__ __gt__ __ge__ __hash__ __repr__ __contains__ __add__
__mul__ __rmul__ __reduce_ex__ count index""".split()  # noqa: SIM905


@functools.lru_cache(256)
def watching(kind: Any) -> Any:
    """The subclass that reads fields, or None where the class's own code could get past it."""
    set_up = [base for base in kind.__mro__ if "__init_subclass__" in vars(base)]
    if type(kind) not in (type, abc.ABCMeta) or not set(set_up) <= {object, typing.Generic}:
        return None
    if issubclass(kind, tuple):
        if kind is not tuple and not (hasattr(kind, "_make") and kind.__bases__ == (tuple,)):
            return None
        methods = _for_tuples(kind)
    elif issubclass(kind, dict):
        base = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
        if kind is not dict and not objects.can_open(kind):
            return None
        if any(
            getattr(kind, name, None) is not getattr(base, name, None) for name in _DICT_READERS
        ):
            return None
        methods = _for_objects(kind) | _for_dicts(kind, base)
    elif objects.is_record(kind):
        methods = _for_objects(kind)
    else:
        return None
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__slots__": ()}
    subclass = type(kind)(kind.__name__, (kind,), methods | names)
    if kind in _torch.pytree.SUPPORTED_NODES and not hasattr(kind, "_make"):
        node = _torch.pytree.SUPPORTED_NODES[kind]
        _torch.pytree.SUPPORTED_NODES[subclass] = node._replace(type=subclass)
    return subclass


def _for_objects(kind: Any) -> dict[str, Any]:
    def __getattribute__(self: Any, name: str) -> Any:
        if name == "__class__":
            return kind
        if name == "__dict__" or name == "__getstate__":
            read_all(self, attributes_only=True)
        return _read(kind.__getattribute__(self, name))

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        read_all(self)
        own_dict = objects.is_own_dict(self)
        same = objects.fill(objects.blank(kind, own_dict), *objects.state(self))
        return (dict, (same,)) if kind is dict else same.__reduce_ex__(protocol)

    methods: dict[str, Any] = {"__getattribute__": __getattribute__, "__reduce_ex__": __reduce_ex__}
    if hasattr(kind, "__getattr__"):
        methods["__getattr__"] = _getter(kind.__getattr__)
    return methods | _for_identity(kind) if kind.__eq__ is object.__eq__ else methods


def is_known_by_identity(kind: Any) -> bool:
    """Whether a class with fields has chosen to be equal only to itself, as keys often do."""
    return kind.__eq__ is object.__eq__ and objects.has_fields(kind) and bool(watching(kind))


def _for_identity(kind: Any) -> dict[str, Any]:
    def needs_loop() -> None:
        run: Any = THREAD.run
        if run is not None and not run.busy:
            run.spoil(Rerun(LoopOnly.OBJECT_AS_KEY, kind.__name__))

    def __eq__(self: Any, other: Any) -> Any:
        if other is not self and isinstance(other, kind):
            needs_loop()
        return NotImplemented

    def __hash__(self: Any) -> int:
        needs_loop()
        return kind.__hash__(self)

    return {"__eq__": __eq__, "__hash__": __hash__}


def read_all(x: Any, attributes_only: bool = False) -> None:
    if type(x) is x.__class__:
        return
    for key, value in zip(*objects.state(x)):
        if type(value) is Field and (type(key) is objects.Attribute or not attributes_only):
            objects.fill(x, [key], [value.read()])


def _getter(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: _read(method(*args, **kwargs))


def _for_dicts(kind: Any, base: Any) -> dict[str, Any]:
    def whole(method: Callable[..., Any]) -> Callable[..., Any]:
        def after_reading(*args: Any, **kwargs: Any) -> Any:
            for x in args:
                if isinstance(x, dict):
                    read_all(x)
            return method(*args, **kwargs)

        return after_reading

    def copy(self: Any) -> Any:
        return objects.fill(objects.blank(type(self), False), *objects.state(self))

    methods = {name: _getter(getattr(base, name)) for name in _DICT_GETTERS}
    methods |= {name: whole(getattr(base, name)) for name in _DICT_WHOLE}
    if kind is base:
        methods |= {"copy": copy, "__copy__": copy}
    return methods | {
        "__iter__": lambda self: base.__iter__(
            self
        ),  # so that `dict(x)` and `**x` take no shortcut
        "items": lambda self: _Items(self),
        "values": lambda self: _Values(self),
    }


class _Items(ItemsView[Any, Any]):
    def __reversed__(self) -> Iterator[Any]:
        return reversed(list(self))


class _Values(ValuesView[Any]):
    def __reversed__(self) -> Iterator[Any]:
        return reversed(list(self))


def _for_tuples(kind: Any) -> dict[str, Any]:
    def whole(name: str) -> Callable[..., Any]:
        def on_plain(*args: Any) -> Any:
            watched = [isinstance(x, tuple) and type(x) is not x.__class__ for x in args]
            plain = [tuple.__new__(x.__class__, x) if w else x for x, w in zip(args, watched)]
            return getattr(kind, name)(*plain)

        return on_plain

    def __getitem__(self: Any, index: Any) -> Any:
        found = tuple.__getitem__(self, index)
        return tuple(map(_read, found)) if type(index) is slice else _read(found)

    return {name: whole(name) for name in _TUPLE_WHOLE} | {
        "__getattribute__": _for_objects(kind)["__getattribute__"],
        "__getitem__": __getitem__,
        "__iter__": lambda self: map(_read, tuple.__iter__(self)),
        "__radd__": lambda self, other: other + tuple(self),
    }


def lazily(name: str, values: Any, is_link: bool) -> trees.Build:
    return lambda given: Field(name, values, given.run, is_link)  # type: ignore[attr-defined]


def watch(node: trees.Node, kind: type) -> trees.Node:
    """The node for a container that may hold `Field`s."""
    subclass, keys, own_dict = watching(kind), node.keys, node.own_dict
    if issubclass(kind, tuple):
        return node._replace(make=lambda parts: tuple.__new__(subclass, parts))
    return trees.object_node(subclass, keys, (), own_dict)
