"""What a function can reach: its closure, the globals that it names, and what those hold.

Containers are followed whole. Of an object, a class or a module, only the attributes that some
reachable code mentions are, which keeps out a trainer and its threads.

By names alone, a library such as transformers reaches most of what is installed. So the code of
each package is followed nearest first, up to a number of functions. Past that, its objects are
followed whole, and its remaining globals are left out.
"""

from __future__ import annotations

import contextlib
import gc
import heapq
import itertools
import os
import random
import sys
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from nestvmap._compat import _stance, _torch
from nestvmap.python.state import mentions, readers, swaps
from nestvmap.python.state.readers import INERT, LIBRARIES, Reader, layout_of, module_of, package

LARGE = 256  # items. A container with more is passed over if the code only reads it.
MOST_FUNCTIONS = 200  # of one package
FEW_FUNCTIONS = 12
MOST_OBJECTS = 100_000  # to watch more than this many, or these bytes of an array, costs too much
MOST_BYTES = 1 << 28
ANY_GENERATOR = "a global generator"

_DECORATED = contextlib.ContextDecorator()(lambda: None).__code__
_CONSTRUCTORS = frozenset(("__init__", "__new__", "__post_init__"))
_NEVER = frozenset(
    """__init_subclass__ __class_getitem__ __set_name__ __dict__ __weakref__ __annotations__ __doc__
    __module__ __dataclass_fields__ __dataclass_params__ __orig_bases__ __parameters__ __builtins__
    __spec__ __loader__ __annotate_func__ __class__ __slots__ __abstractmethods__ __match_args__
    gauss_next __repr__ __dir__ __reduce__ __reduce_ex__ __getstate__ __setstate__""".split()  # noqa: SIM905
)
# Of a module's own entries, a forward can be affected only by its tables, hooks and mode.
USED = (
    *_torch.MODULE_TABLES,
    "training",
    *(f"_{a}ward{b}_hooks" for a in ("for", "back") for b in ("", "_pre")),
)
_NEVER |= frozenset(vars(nn.Module())).difference(USED)
_EFFECTS = frozenset(
    """open save savez savez_compressed savetxt imwrite imsave to_csv write_text write_bytes touch
    mkdir makedirs unlink urandom uuid4 secrets subprocess tempfile shutil""".split()  # noqa: SIM905
)


class Way(NamedTuple):
    """How the walk came to something."""

    calls: int = 0  # how many functions lie between it and the roots
    packages: frozenset[str] = frozenset()  # theirs


class Read(NamedTuple):
    """One look at one object. Objects are known by their place in `Walk.found`."""

    reader: Reader
    holder: int
    held: range
    name: str = ""  # of the entry in a table


@dataclass
class Table:
    """A dict of attributes or of globals."""

    place: int
    keys: list[str]
    owner: str  # for messages
    way: Way
    kind: type | None = None  # the class whose own it is
    family: str | None = None  # a module or package, if the table is followed by mentions
    followed: set[str] = field(default_factory=set)


class Walk:
    def __init__(self, roots: dict[str, Any], names: Iterable[str], shallow: Iterable[str]) -> None:
        """Of the `shallow` packages, only the nearest few functions are followed."""
        self._most = dict.fromkeys(shallow, FEW_FUNCTIONS)
        self.found: list[Any] = list(roots.values())
        self.reads: list[Read] = []
        self.fixed: list[int] = []  # classes, globals and the like, which a route may keep alive
        self.known: list[int] = []  # what the walk depends on by its identity, and not its type
        self.twice: list[tuple[int, int]] = []
        self.tables: dict[int, Table] = {}  # by id
        self.stamped: dict[readers.Stamp, list[int]] = defaultdict(list, {readers.SETTINGS: [0]})
        self.labels: dict[int, str] = {}  # for messages
        self.codes: dict[types.CodeType, Way | None] = {}  # None if its globals are left out
        self.functions: list[tuple[types.CodeType, dict[str, Any]]] = []  # with their globals
        self.names: dict[str, Way] = {}
        self.families: set[str] = set()  # those that are followed whole
        self.large: dict[int, set[tuple[str, bool]]] = {}  # passed over; its names, and if deeper
        self.opaque: list[int] = []
        self.within: set[int] = set()  # what has only the name of a container around it
        self.lasting = False  # it reaches something that cannot be put back
        self.too_large: str | None = None  # the name of what it has given up at
        self._idle: set[int] = set()  # the ids of generators that will never run
        self._places: dict[int, int] = {}  # by id
        self._queue: list[tuple[int, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()
        self._waiting: dict[str, list[Table]] = defaultdict(list)  # by name: those that have it
        self._classes: set[tuple[int, bool]] = set()
        self._functions: Counter[str] = Counter()  # by package
        self._any_name: dict[str, Way] = {}  # modules whose code works out names
        self._mention(names, Way())
        for place, name in enumerate(roots):
            self._meet(place, name, Way())
        while self._queue and not self.too_large:
            while self._queue and not self.too_large:
                *_, action, args = heapq.heappop(self._queue)
                action(*args)
            self._conclude()

    @property
    def effects(self) -> str | None:
        """A name or an object by which the function may have an effect outside the process."""
        near = (c for c, way in self.codes.items() if way and (way.calls < 2 or self._whole(way)))
        named = (name for code in near for name in mentions.mentions(code).variables & _EFFECTS)
        return next(itertools.chain(named, map(self.labels.get, self.opaque)), None)

    @property
    def large_packages(self) -> set[str]:
        """Those whose code has not all been followed."""
        return set(filter(self._is_cut, self._functions))

    def _is_cut(self, package: str) -> bool:
        return self._functions[package] > self._most.get(package, MOST_FUNCTIONS)

    @property
    def works_out_names(self) -> bool:
        return any(map(self._whole, self._any_name.values()))

    def _whole(self, way: Way) -> bool:
        return not any(map(self._is_cut, way.packages))

    def _later(self, way: Way, action: Callable[..., None], *args: Any) -> None:
        heapq.heappush(self._queue, (way.calls, next(self._order), action, (*args, way)))

    def _fix(self, x: Any) -> int:
        self.fixed.append(len(self.found))
        self.found.append(x)
        return self.fixed[-1]

    def _read(self, reader: Reader, place: int, name: str = "") -> range:
        start, holder = len(self.found), self.found[place]
        self.found += [dict.get(holder, name, readers.MISSING)] if name else reader.read(holder)
        self.reads.append(Read(reader, place, range(start, len(self.found)), name))
        return self.reads[-1].held

    def _meet(self, place: int, label: str, way: Way, within: bool = False) -> None:
        """`within`: it is only inside what the label names."""
        x = self.found[place]
        kind = type(x)
        if issubclass(kind, (type, types.ModuleType)):
            self.known.append(place)
            return self._class(x, way, True) if issubclass(kind, type) else self._module(x, way)
        if layout_of(kind) is INERT or x is sys.stdout or x is sys.stderr:
            return
        if kind is dict and "__builtins__" in x:  # the globals of a function that is written in C
            return
        if (first := self._places.setdefault(id(x), place)) != place:
            self.twice.append((first, place))
        elif readers.length(x) > LARGE:
            self.labels[place], self.large[place] = label, set()
        else:
            self.labels[place] = label
            self._later(way, self._function if kind is types.FunctionType else self._open, place)
        self.within.update([first] * within)
        self.large.get(first, set()).add((label, within))
        if len(self._places) > MOST_OBJECTS:
            self.too_large = label

    def _open(self, place: int, way: Way) -> None:
        kind, label = type(self.found[place]), self.labels[place]
        layout, home = layout_of(kind), package(module_of(kind))
        if home == "nestvmap":  # only a mapped function has anything of the user's
            if layout.has_table:
                self._look_up(self._table(self._read(readers.TABLE, place)[0], "", way), "f", way)
            return
        if layout.has_table:  # first, as asking for it may make it
            self._follow(self._table(self._read(readers.TABLE, place)[0], kind.__name__, way), home)
        for reader in layout.readers:
            if reader is readers.ORDER and not readers.length(self.found[place]):
                continue
            held = self._read(reader, place)
            if reader is not readers.ORDER:
                self._meet_all(held, label, way, within=reader is not readers.CELL)
        for stamp in layout.stamps:
            self.stamped[stamp].append(place)
        self.lasting |= layout.lasting and id(self.found[place]) not in self._idle
        self.opaque += [place] * layout.opaque
        self._class(kind, way, named=False)

    def _meet_all(self, places: range, label: str, way: Way, within: bool) -> None:
        kinds = list(map(type, self.found[places.start : places.stop]))
        live = {k for k in set(kinds) if layout_of(k) is not INERT or issubclass(k, type)}
        chosen = list(itertools.compress(places, map(live.__contains__, kinds)))
        if len(chosen) > MOST_OBJECTS:
            self.too_large = label
        for place in () if self.too_large else chosen:
            self._meet(place, label, way, within)

    def _function(self, place: int, way: Way) -> None:
        f = self.found[place]
        code, scope = swaps.code_of(f), f.__globals__
        module = str(scope.get("__name__"))
        home, name = package(module), code.co_qualname
        self.known.append(self._read(readers.CODE, place)[0])
        if module == _stance.DYNAMO and code.co_name == _stance.WRAPPER:
            # The rest of its closure is the compiler's state, which any thread's call changes.
            own = self._read(readers.TABLE, place)[0]
            return self._meet(self._read(readers.LOOK_UP, own, _stance.WRAPPED)[0], name, way)
        # What is defined at the top of a module lives as long as that, so a route may hold it.
        if code is _DECORATED:  # it makes a new generator for each call
            self._idle |= {id(vars(f.__closure__[-1].cell_contents).get("gen"))}
        is_fixed = "<" not in code.co_qualname and f.__qualname__[:1] != "<"  # as `swaps` has it
        held: Iterable[int]
        if is_fixed:
            self.known.append(place)
            held = [self._fix(x) if _holds_state(x) else 0 for x in readers.CLOSURE.read(f)]
        else:
            held = self._read(readers.CLOSURE, place)
        for at, label in zip(held, ("", "", *code.co_freevars)):
            if at:
                self._meet(at, label or name, way, within=not label)
        if home not in LIBRARIES:
            way = Way(way.calls + 1, way.packages | {home})
            self._functions[home] += code not in self.codes
            self.functions.append((code, scope))
        if home == "nestvmap":
            return
        found = mentions.mentions(code)
        self._mention(found.names, way)
        if home in LIBRARIES or not self._whole(way):
            self.codes.setdefault(code, None)
            return
        self.codes[code] = self.codes.get(code) or way
        own = self._fix(vars(f)) if is_fixed else self._read(readers.TABLE, place)[0]
        self._follow(self._table(own, name, way), "")
        if not is_fixed:
            self.known.append(self._read(readers.GLOBALS, place)[0])
        table = self._fixed_table(scope, "", way)
        # A name that no source can spell is a tool's, as for pytest's rewritten assertions.
        keys = {name for name in found.variables if name in scope and name.isidentifier()}
        if not found.variables.isdisjoint(("globals", "eval", "exec")):  # then any of its data
            code_kinds = type, types.ModuleType, types.FunctionType
            keys |= {k for k, x in list(scope.items()) if not issubclass(type(x), code_kinds)}
        for key in sorted(keys):
            self._look_up(table, key, way)
        for name in sorted(mentions.imported(code)):
            if issubclass(type(sys.modules.get(name)), types.ModuleType):
                self._module(sys.modules[name], way)
        if mentions.works_out_names(code):
            self._any_name.setdefault(module, way)

    def _class(self, kind: type, way: Way, named: bool) -> None:
        """The class of an object, or one that is `named`, and so may be called."""
        if (id(kind), named) in self._classes or (named and not self._whole(way)):
            return
        self._classes.add((id(kind), named))
        for base in readers.bases_of(kind):
            module = module_of(base)
            ours = package(module) == "nestvmap" or (
                issubclass(base, Tensor) and package(module) == "torch"
            )
            if ours or readers.is_native(base) or package(module) in readers.INERT_PACKAGES:
                continue
            own = readers.class_table(base)
            table = self._fixed_table(own, base.__name__, way)
            table.kind = base
            self._follow(table, f"{module}:")
            for name in table.keys:  # Python calls these unasked
                if type(name) is str and name[:2] == "__" == name[-2:]:  # noqa: SIM102
                    if named or name not in _CONSTRUCTORS:
                        self._look_up(table, name, way)

    def _module(self, module: Any, way: Way) -> None:
        scope = object.__getattribute__(module, "__dict__")
        if package(scope.get("__name__")) not in LIBRARIES and self._whole(way):
            self._follow(self._fixed_table(scope, "", way), "")

    def _table(self, place: int, owner: str, way: Way) -> Table:
        own = self.found[place]
        if id(own) not in self.tables:
            self.tables[id(own)] = Table(place, list(dict.keys(own)), owner, way)
        else:
            self.twice.append((self.tables[id(own)].place, place))
        return self.tables[id(own)]

    def _fixed_table(self, own: dict[str, Any], owner: str, way: Way) -> Table:
        return self.tables.get(id(own)) or self._table(self._fix(own), owner, way)

    def _follow(self, table: Table, family: str) -> None:
        """Follow the entries that any code mentions."""
        if table.family is None:
            table.family = family
            for key in table.keys:
                if key in self.names:
                    self._mentioned(table, key)
                else:
                    self._waiting[key].append(table)
            if family in self.families:
                self._follow_all(table)

    def _follow_all(self, table: Table) -> None:
        for key in table.keys:
            if type(key) is str and key[:2] != "__":
                self._look_up(table, key, table.way)

    def _mentioned(self, table: Table, name: str) -> None:
        if name not in _CONSTRUCTORS:
            calls = self.names[name].calls if table.kind or not table.owner else 0
            self._look_up(table, name, table.way._replace(calls=max(calls, table.way.calls)))

    def _look_up(self, table: Table, name: str, way: Way) -> None:
        if name not in table.followed and name not in _NEVER:
            table.followed.add(name)
            self._meet(self._read(readers.LOOK_UP, table.place, name)[0], name, way)

    def _mention(self, names: Iterable[str], way: Way) -> None:
        for name in sorted(set(names).difference(self.names)):
            self.names[name] = way
            for table in self._waiting.pop(name, ()):
                self._mentioned(table, name)
            for x in _KEPT_BY_LIBRARIES.get(name, tuple)():
                self._meet(self._fix(x), name, Way())

    def _conclude(self) -> None:
        """What can be decided only once all code is known. It may lead to more."""
        cut = self.large_packages
        families = set(cut)
        for module, way in self._any_name.items():
            if self._whole(way):
                families |= {f"{module}:", package(module), "types"}
        new, self.families = families - self.families, families | self.families
        for table in list(self.tables.values()):
            if table.family in new:
                self._follow_all(table)
        for x in _generators() if cut & new else ():
            self._meet(self._fix(x), ANY_GENERATOR, Way())
        for place in [place for place in self.large if not self._is_only_read(place)]:
            del self.large[place]
            if readers.nbytes(self.found[place]) > MOST_BYTES:
                self.too_large = self.labels[place]
            self._later(Way(), self._open, place)

    def _is_only_read(self, place: int) -> bool:
        x = self.found[place]
        is_array = readers.BYTES in layout_of(type(x)).stamps
        if not (is_array or readers.is_native(type(x))) or type(x) is defaultdict:
            return False  # its own methods may write
        for name, within in self.large[place]:
            uses = [] if self.works_out_names else mentions.uses(self.codes, name)
            if not uses or not all(mentions.only_reads(*use, deep=False) for use in uses):
                return False
            if not all(mentions.only_reads(*use, deep=True) for use in uses):  # noqa: SIM102
                if within or is_array or not _are_constants(gc.get_referents(x)):
                    return False
        return True


def _holds_state(x: Any) -> bool:
    parts = x.values() if type(x) is dict else x if type(x) is tuple else (x,)
    return not readers.ATOMS.issuperset(map(type, parts))


def _are_constants(held: list[Any]) -> bool:
    kinds = set(map(type, held))
    if tuple in kinds:
        return kinds <= {tuple, *readers.ATOMS} and _are_constants(gc.get_referents(*held))
    return all(layout_of(kind) is INERT for kind in kinds)


def _generators() -> Iterator[Any]:
    yield random.getstate.__self__  # type: ignore[attr-defined]
    if (numpy := sys.modules.get("numpy")) is not None:
        yield numpy.random.get_state.__self__


# By the name that leads to it.
_KEPT_BY_LIBRARIES: dict[str, Callable[[], Iterable[Any]]] = {
    "random": _generators,
    "environ": lambda: [os.environ],
    "_forward_hooks": lambda: _torch.GLOBAL_HOOKS,
}


def reachable(roots: Iterable[Any]) -> Iterator[Any]:
    """Each object that these hold or close over, once, whatever their code mentions."""
    pending, seen = list(roots), {}
    while pending:
        x = pending.pop()
        kind = type(x)
        if kind in readers.ATOMS or id(x) in seen:
            continue
        seen[id(x)] = x
        yield x
        if kind is types.FunctionType:
            pending += x.__closure__, x.__defaults__
            if package(x.__globals__.get("__name__")) not in LIBRARIES:
                pending += map(x.__globals__.get, mentions.mentions(x.__code__).variables)
        elif not issubclass(kind, (Tensor, type, types.ModuleType, types.FrameType)):
            ours = package(module_of(kind)) == "nestvmap" and "f" not in getattr(x, "__dict__", ())
            pending += () if ours else gc.get_referents(x)
