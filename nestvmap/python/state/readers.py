"""How to look at an object without running any of the user's code, and how to put it back.

A `Reader` gives the objects that a holder refers to. A `Stamp` gives a value that changes with the
state that no reference shows, such as an iterator's position or an array's bytes.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import ctypes
import dataclasses
import enum
import functools
import gc
import io
import operator
import os
import pickle
import random
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, compress, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.python.state import swaps


class Missing:
    """In place of a value that is not there."""


MISSING: Any = Missing()
ATOMS: frozenset[type] = frozenset((int, float, complex, bool, str, bytes, type(None), Missing))
# Their own globals hold nothing of the user's.
LIBRARIES = (sys.stdlib_module_names - {"unittest"}) | {"torch", "numpy", "nestvmap"}
# What their objects keep is shown to a person, or never changes. A test runner's import and thread
# hooks would lead to every test that it has collected.
INERT_PACKAGES = frozenset(
    (
        "enum",
        "logging",
        "typing",
        "re",
        "_abc",
        "inspect",
        "datetime",
        "decimal",
        "_pytest",
        "pluggy",
    )
)
# Their objects keep state behind a pointer, so only a call of a method tells of a change.
_OPAQUE = frozenset(
    """_sqlite3 sqlite3 _socket socket _ssl _hashlib _md5 _sha1 _sha2 _sha256 _sha512 _sha3 _blake2
    zlib _bz2 _lzma _dbm _gdbm _multiprocessing select xml""".split()  # noqa: SIM905
)
_CONTAINERS = dict, list, set, collections.deque, tuple, frozenset
_LINKS = (
    types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, functools.partial, property,
    staticmethod, classmethod, types.MappingProxyType,
)  # fmt: skip
_HEADER = object.__basicsize__  # holds the reference count
_HEAP, _IMMUTABLE = 1 << 9, 1 << 8  # among a type's flags


def package(name: Any) -> str:
    return name.partition(".")[0] if type(name) is str else ""


def class_table(kind: type) -> dict[str, Any]:
    """The very dict behind a class's `__dict__`."""
    return gc.get_referents(type.__dict__["__dict__"].__get__(kind))[0]


def bases_of(kind: type) -> tuple[type, ...]:
    return type.__dict__["__mro__"].__get__(kind)


def module_of(kind: type) -> str:
    name = type.__dict__["__module__"].__get__(kind) if _has_module(kind) else ""
    return name if type(name) is str else ""


def _has_module(kind: type) -> bool:
    return not kind.__flags__ & _HEAP or "__module__" in class_table(kind)


def is_native(kind: type) -> bool:
    """Whether a class is written in C."""
    made_in_c = type(class_table(kind).get("__new__")) is types.BuiltinFunctionType
    return made_in_c or not kind.__flags__ & _HEAP or bool(kind.__flags__ & _IMMUTABLE)


class Reader:
    """`read(x)` gives a sequence, and `write(x, that sequence)` puts it back, if anything can."""

    def __init__(
        self, read: Callable[[Any], Sequence[Any]], write: Callable[[Any, Any], Any] | None = None
    ) -> None:
        self.read, self.write = read, write

    def __call__(self, holders: Sequence[Any], names: Sequence[str]) -> tuple[list[int], list[Any]]:
        """The holders' lengths, and all the objects that they refer to."""
        parts = list(map(self.read, holders))
        return list(map(len, parts)), list(chain.from_iterable(parts))

    def lengths(self, counts: list[int]) -> list[int]:
        """Those of holders that refer to so many objects."""
        return counts


class Items(Reader):
    """For a built-in container. A dict gives each key and then its value."""

    def __init__(self, base: Any, exact: bool) -> None:
        super().__init__(lambda x: self([x], ())[1], None if base in (tuple, frozenset) else refill)
        self.base, self._length = base, len if exact else base.__len__

    def __call__(self, holders: Sequence[Any], names: Sequence[str]) -> tuple[list[int], list[Any]]:
        lengths = list(map(self._length, holders))
        filled = compress(holders, lengths)  # most of a module's tables are empty
        if self.base is dict:
            return lengths, list(chain.from_iterable(chain.from_iterable(map(dict.items, filled))))
        return lengths, list(chain.from_iterable(map(self.base.__iter__, filled)))

    def lengths(self, counts: list[int]) -> list[int]:
        return [n // 2 for n in counts] if self.base is dict else counts


class One(Reader):
    """For one object in each holder: `get(holder, name)`, where the name is fixed or given."""

    def __init__(self, get: Callable[..., Any], name: str = "") -> None:
        write = lambda x, held: object.__setattr__(x, name, held[0])
        super().__init__(lambda x: (get(x, name),), write)
        self._get, self._name = get, name

    def __call__(self, holders: Sequence[Any], names: Sequence[str]) -> tuple[list[int], list[Any]]:
        more = (repeat(self._name),) if self._name else (names, repeat(MISSING))
        return [], list(map(self._get, holders, *more))

    def lengths(self, counts: list[int]) -> list[int]:
        return []


class _Code(One):
    def __call__(self, holders: Sequence[Any], names: Sequence[str]) -> tuple[list[int], list[Any]]:
        return [], swaps.codes_of(holders)


def refill(x: Any, items: Iterable[Any]) -> None:
    """Give a built-in container these items, which for a dict are each key and then its value."""
    base: Any = next(base for base in _CONTAINERS if issubclass(type(x), base))
    if base is dict:
        (collections.OrderedDict if isinstance(x, collections.OrderedDict) else dict).clear(x)  # type: ignore[arg-type]
        for key, value in zip(*[iter(items)] * 2):
            put(x, key, value)
        return
    base.clear(x)
    (base.update if base is set else base.extend)(x, items)


def put(table: dict[Any, Any], key: Any, value: Any) -> None:
    base: Any = collections.OrderedDict if isinstance(table, collections.OrderedDict) else dict
    if value is not MISSING:
        base.__setitem__(table, key, value)
    elif base.__contains__(table, key):
        base.__delitem__(table, key)


def _closure(f: Any) -> Sequence[Any]:
    return f.__defaults__, f.__kwdefaults__, *(f.__closure__ or ())


def _set_cell(cell: types.CellType, held: Sequence[Any]) -> None:
    if held:
        cell.cell_contents = held[0]
    else:
        del cell.cell_contents


def _slots(x: Any) -> Sequence[Any]:
    found = []
    for slot in layout_of(type(x)).slots:
        try:
            found.append(slot.__get__(x))
        except AttributeError:
            found.append(MISSING)
    return found


def _set_slots(x: Any, values: Sequence[Any]) -> None:
    for slot, now, value in zip(layout_of(type(x)).slots, _slots(x), values):
        if value is not now:
            slot.__delete__(x) if value is MISSING else slot.__set__(x, value)


def _cached(cache: Any) -> Sequence[Any]:
    """An `lru_cache`'s function, and the results that a caller could change.

    Nobody can tell a cached number or tensor from a new one, and writes to tensors are seen anyway.
    """
    own, held = cache.__dict__, gc.get_referents(cache)
    if cache.cache_info().maxsize is None:
        held = [y for x in held if type(x) is dict and x is not own for y in x.values()]
    else:  # each entry comes as its key, its result and a type
        held = held[2 : 3 * cache.cache_info().currsize : 3]
    return [own.get("__wrapped__"), *filter(_may_change, held)]


def _may_change(x: Any) -> bool:
    kind = type(x)
    if issubclass(kind, tuple):
        return any(map(_may_change, tuple.__iter__(x)))
    fixed = Tensor, type, types.FunctionType, types.ModuleType, torch.SymInt, torch.SymFloat
    return not (issubclass(kind, fixed) or layout_of(kind) is INERT)


def _objects_in(array: Any) -> Sequence[Any]:
    array = sys.modules["numpy"].asarray(array)
    return list(array.flat) if array.dtype == object else ()


def _set_objects(array: Any, values: Sequence[Any]) -> None:
    for place, value in enumerate(values):
        array.flat[place] = value


def _target(reference: Any) -> Sequence[Any]:
    """A proxy tells what it refers to only by asking that, so this reads its first field."""
    return (ctypes.py_object.from_address(id(reference) + _HEADER).value,)


def _order(x: Any) -> Sequence[Any]:
    """An `OrderedDict`'s keys. Iterating over it would hash them."""
    if {str}.issuperset(map(type, dict.keys(x))):  # which runs no code of the user's
        return list(collections.OrderedDict.__iter__(x))
    keys = set(map(id, dict.keys(x)))
    return [key for key in gc.get_referents(x) if id(key) in keys][: len(keys)]


def _set_order(x: Any, keys: Sequence[Any]) -> None:
    for key in filter(functools.partial(dict.__contains__, x), keys):
        collections.OrderedDict.move_to_end(x, key)


def _value(variable: Any) -> Sequence[Any]:
    try:
        return (variable.get(),)
    except LookupError:
        return ()


LOOK_UP, TABLE = One(dict.get), One(object.__getattribute__, "__dict__")
CODE, GLOBALS = _Code(lambda f, _: swaps.code_of(f), "__code__"), One(getattr, "__globals__")
CLOSURE = Reader(_closure)
REFERENTS = Reader(gc.get_referents)
ORDER = Reader(_order, _set_order)
CELL = Reader(gc.get_referents, _set_cell)
SLOTS = Reader(_slots, _set_slots)
CACHE = Reader(_cached, lambda x, held: x.cache_clear())
_OBJECTS = Reader(_objects_in, _set_objects)
_TARGET = Reader(_target, lambda ref, held: None)
_VALUE = Reader(_value, lambda variable, held: held and variable.set(held[0]))
_ITEMS = {(base, exact): Items(base, exact) for base in _CONTAINERS for exact in (False, True)}
ITEMS = _ITEMS[dict, False]
# What these read, the garbage collector shows too, and far faster.
SHOWN = frozenset((LOOK_UP, TABLE, CODE, GLOBALS, CLOSURE, REFERENTS, CELL, SLOTS))


class Stamp(NamedTuple):
    take: Callable[[Any], Any]
    restore: Callable[[Any, Any], Any] | None = None


def _memory(x: Any) -> bytes:
    """The fields of the C structure."""
    return ctypes.string_at(id(x) + _HEADER, layout_of(type(x)).size - _HEADER)


def _position(file: Any) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        return os.lseek(io.FileIO.fileno(file), 0, os.SEEK_CUR)
    return None


def _bytes(x: Any) -> Any:
    if (numpy := sys.modules.get("numpy")) is not None and issubclass(type(x), numpy.ndarray):
        array = numpy.asarray(x)
        return array.shape, array.tobytes() if nbytes(x) else b""
    with contextlib.suppress(ValueError):  # it has been closed
        return None, bytes(memoryview(x))
    return None


def _set_bytes(x: Any, stamp: Any) -> None:
    shape, data = stamp
    if shape is not None:
        if x.dtype != object:
            x[...] = sys.modules["numpy"].frombuffer(data, x.dtype).reshape(shape)
    elif hasattr(x, "frombytes"):
        x[:] = type(x)(x.typecode, data)
    else:
        x[:] = data


def _state(generator: Any) -> Any:
    """Python's, NumPy's legacy form, or one of NumPy's sources of bits."""
    if isinstance(generator, random.Random):
        return random.Random.getstate(generator)
    get = getattr(generator, "get_state", None)
    return pickle.dumps(generator.state if get is None else get(legacy=False))  # so that == works


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        random.Random.setstate(generator, state)
    elif hasattr(generator, "set_state"):
        generator.set_state(pickle.loads(state))
    else:
        generator.state = pickle.loads(state)


def _set_spawned(seed: Any, count: int) -> None:
    seed.__init__(
        seed.entropy, spawn_key=seed.spawn_key, pool_size=seed.pool_size, n_children_spawned=count
    )


def _settings(_: Any) -> Any:
    return torch.is_grad_enabled(), torch.get_default_dtype()


def _set_settings(_: Any, settings: Any) -> None:
    torch.set_grad_enabled(settings[0])
    torch.set_default_dtype(settings[1])


MEMORY, POSITION = Stamp(_memory), Stamp(_position)
BYTES, DRAWS = Stamp(_bytes, _set_bytes), Stamp(_state, _set_state)
_SPAWNED = Stamp(operator.attrgetter("n_children_spawned"), _set_spawned)
VERSION = Stamp(_torch.version_of)
TRAINED = Stamp(Tensor.requires_grad.__get__, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
SETTINGS = Stamp(_settings, _set_settings)


class Layout(NamedTuple):
    """How to look at the instances of one class."""

    readers: tuple[Reader, ...] = ()
    stamps: tuple[Stamp, ...] = ()
    has_table: bool = False  # of attributes
    slots: tuple[Any, ...] = ()
    size: int = 0  # of the part that is written in C
    lasting: bool = False  # what is done to one cannot be taken back
    opaque: bool = False


INERT = Layout()


def _find_layout(kind: Any) -> Layout:
    module = module_of(kind)
    if (
        kind in (*ATOMS, dataclasses.Field, types.UnionType, types.GenericAlias)
        or package(module) in INERT_PACKAGES
    ):
        return INERT
    bases = bases_of(kind)
    native = next(filter(is_native, bases))
    if issubclass(kind, enum.Enum):
        return INERT
    if issubclass(kind, Tensor):
        ours = package(module) == "nestvmap"
        lazy = issubclass(kind, (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer))
        return INERT if ours else Layout((), (VERSION, TRAINED), True, lasting=lazy)
    if module.startswith(("torch._", "torch.distributed.")) and not issubclass(
        kind, torch.nn.Module
    ):
        return INERT
    own = [x for base in bases if not is_native(base) for x in class_table(base).values()]
    slots = tuple(x for x in own if type(x) is types.MemberDescriptorType)
    table = next((t["__dict__"] for t in map(class_table, bases) if "__dict__" in t), None)
    has_table = type(table) in (types.GetSetDescriptorType, types.MemberDescriptorType)
    found = _native_layout(kind, native)
    has_table &= kind is not collections.OrderedDict  # a module has a dozen
    hidden = (REFERENTS,) if table is not None and not (has_table or found.readers) else ()
    readers = found.readers + ((SLOTS,) if slots else ()) + hidden
    if not (readers or found.stamps or own or has_table or found.opaque):
        return INERT
    return found._replace(readers=readers, has_table=has_table, slots=slots)


layout_of: Callable[[Any], Layout] = functools.lru_cache(maxsize=2048)(_find_layout)


def length(x: Any) -> int:
    """Of a built-in container, or a like measure of an array; otherwise 0."""
    first = layout_of(type(x)).readers[:1]
    return first[0].base.__len__(x) if first and type(first[0]) is Items else nbytes(x) >> 8


def nbytes(x: Any) -> int:
    """What a stamp of this array has to copy."""
    if _OBJECTS not in layout_of(type(x)).readers:
        return 0
    array = sys.modules["numpy"].asarray(x)
    owner = array.base if isinstance(array.base, type(array)) else array
    return array.nbytes * (array.flags.writeable or owner.flags.writeable)


def _native_layout(kind: Any, native: Any) -> Layout:
    home, name = package(module_of(native)), native.__name__
    numpy = sys.modules.get("numpy")
    if base := next((base for base in _CONTAINERS if issubclass(native, base)), None):
        more = (ORDER,) if native is collections.OrderedDict else ()
        return Layout((_ITEMS[base, kind is native], *more))
    bases: Any
    for bases, reader in (
        (_LINKS, REFERENTS),
        (types.CellType, CELL),
        ((weakref.ref, *weakref.ProxyTypes), _TARGET),
        (contextvars.ContextVar, _VALUE),
        (type(functools.cache(id)), CACHE),
    ):
        if issubclass(native, bases):
            return Layout((reader,))
    if issubclass(kind, random.SystemRandom) or home in _OPAQUE:
        return Layout(lasting=True, opaque=True)
    if issubclass(kind, random.Random) or (
        module_of(native).startswith("numpy.random")
        and (hasattr(native, "get_state") or hasattr(native, "random_raw"))
    ):
        return Layout((REFERENTS,) * hasattr(native, "spawn"), (DRAWS,))
    if numpy is not None and issubclass(native, numpy.ndarray):
        return Layout((_OBJECTS,), (BYTES,))
    if native in (bytearray, memoryview) or name in ("array", "mmap") or home == "_ctypes":
        return Layout(
            (), (BYTES, MEMORY) if name == "mmap" else (BYTES,), size=native.__basicsize__
        )
    if module_of(native).startswith("numpy.random"):
        return Layout((REFERENTS,), (_SPAWNED,) * (name == "SeedSequence"))
    moves = hasattr(native, "__next__") or name == "SimpleQueue"
    plain = native in (object, types.SimpleNamespace) or issubclass(native, tuple(ATOMS))
    callable_in_c = home == "builtins" and name.endswith(
        ("descriptor", "code", "frame", "traceback")
    )
    if (
        plain
        or callable_in_c
        or (home in ("torch", "numpy") and not moves)
        or "lock" in name.lower()
    ):
        return INERT
    stamps = (MEMORY, POSITION) if native is io.FileIO else (MEMORY,)
    return Layout((REFERENTS,), stamps, size=native.__basicsize__, lasting=moves)
