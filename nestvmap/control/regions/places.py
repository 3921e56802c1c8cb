"""Where a region finds per-example values, and how each example gets its own there.

The containers, objects and closures that hold such values are refilled for each example. What one
holds afterwards is a result like any other.
"""

from __future__ import annotations

import functools
import gc
import types
from collections.abc import Callable, Hashable, Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _autograd, _torch
from nestvmap.batching import lists
from nestvmap.batching.memory import policy
from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.size import NUMBERS
from nestvmap.batching.tensor import BatchedNested, is_batched, operands, to_batch
from nestvmap.python.numbers import items
from nestvmap.python.state import fields, readers
from nestvmap.python.state.readers import Reader
from nestvmap.python.state.snapshot import Snapshot


class Unfit(BaseException):
    """The function cannot run as a region. No handler of the user's stops this."""

    def __init__(self, subject: str, reason: LoopOnly = LoopOnly.REGION) -> None:
        self.subject, self.reason = subject, reason


class Unlike(Exception):
    """No one value can stand for these results. Those with equal `answers` agree so far."""

    def __init__(self, answers: Sequence[Hashable]) -> None:
        self.answers = answers


def _set_defaults(f: Any, held: Sequence[Any]) -> None:
    f.__defaults__ = held[0]


def _set_partial(f: Any, held: Sequence[Any]) -> None:
    f.__setstate__((f.func, held[0], f.keywords, vars(f)))


_DEFAULTS = Reader(lambda f: (f.__defaults__,), _set_defaults)
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CACHE = type(functools.cache(id))
_BOUND = Reader(lambda f: (f.args,), _set_partial)


def _reader_for(reader: Reader, holder: Any) -> Reader:
    """One that reads and writes all that this holder has."""
    if type(holder) is functools.partial:
        return _BOUND
    if type(holder) is types.FunctionType:
        return _DEFAULTS
    if reader is readers.LOOK_UP and not {"__builtins__", "__module__"} & holder.keys():
        return readers.ITEMS
    if type(holder) is not holder.__class__ and fields.is_known_by_identity(holder.__class__):
        raise Unfit(holder.__class__.__name__, LoopOnly.OBJECT_AS_KEY)
    if reader.write and (type(reader) is readers.Items or reader in (readers.CELL, readers.SLOTS)):
        return reader
    raise Unfit("finds a per-example value in a global, a class or a cache")


class Copies:
    """Each example's own tensor for one of the pass."""

    def __init__(self, run: Any, held: Tensor) -> None:
        self.held, self.value = held, run.own(held)
        x = self.value
        is_plain = type(x) is not BatchedNested
        with _autograd.where_made(x if is_plain else x.packed):
            self.before = [x] * run.count if is_plain else to_batch(x).unbind()
            form = torch.preserve_format if is_plain else torch.contiguous_format
            self.own = [t.clone(memory_format=form) for t in self.before]
        self._forms = list(map(_form, self.own))
        self._nodes = [t.grad_fn for t in self.own]
        # Whether they have the strides that they would have in the loop.
        self.has_strides = is_plain or x.row_major or x.ndim <= (x.memory is None)

    def written(self) -> bool:
        """NumPy's writes leave no other trace than the values."""
        if list(map(_form, self.own)) != self._forms:
            raise Unfit("changes the shape, memory or attributes of a tensor that it is given")
        return self.recorded() or not all(map(_equal, self.own, self.before))

    def recorded(self) -> bool:
        """Whether autograd has recorded a write."""
        with _torch.no_torch_function():
            return any(t.grad_fn is not node for t, node in zip(self.own, self._nodes))


def _form(t: Tensor) -> Any:
    return t.shape, t.stride(), t.dtype, len(t.__dict__), _torch.storage_of(t)


def _equal(a: Tensor, b: Tensor) -> bool:
    """Floats are compared by their bits, as NaN is not itself and -0.0 equals 0.0."""
    if a.is_complex():
        return _equal(a.real, b.real) and _equal(a.imag, b.imag)
    if a.is_floating_point():
        a, b = (t.resolve_neg().view(_BITS[t.itemsize]) for t in (a, b))
    return a.equal(b)


class Places:
    def __init__(self, run: Any, snapshot: Snapshot) -> None:
        self.copies: list[Copies] = []
        self.shared: list[Tensor] = []  # the other tensors that the region can reach
        self.originals: dict[int, tuple[Any, Any]] = {}  # by id: a value, and what it stands in for
        self._columns: dict[int, Sequence[Any]] = {}  # by id: what each example has instead
        self._run, self._snapshot = run, snapshot
        kinds = Tensor, fields.Field, lists.BatchedList
        found = snapshot.of_classes(lambda k: k in NUMBERS or issubclass(k, kinds))
        for x in {id(x): x for x in found}.values():
            self._meet(x)
        holders: dict[int, tuple[Reader, Any]] = {}
        self._tuples: set[int] = set()
        level = set(self._columns)
        while level:
            pairs, level = snapshot.holders(level), set()
            for reader, holder in pairs:
                if issubclass(type(holder), tuple):
                    level.add(id(holder))
                elif reader is not readers.ORDER:
                    holders[id(holder)] = _reader_for(reader, holder), holder
            level -= self._tuples
            self._tuples |= level
        self._holders = list(holders.values())
        self._before = self.contents()

    def _meet(self, x: Any) -> None:
        run = self._run
        if type(x) in NUMBERS:
            self._columns[id(x)] = run.own(x).values.tolist()
        elif type(x) is lists.BatchedList:
            lists.refuse(x)
        elif type(x) is fields.Field:
            self._field(x)
        elif is_batched(x) or any(policy.is_new(token, x) for token in run.tokens()):
            if items.could_tell_a_copy(x, self._snapshot):
                raise Unfit("identity or attributes", LoopOnly.OWN_OBJECT)
            self.copies.append(copies := Copies(run, x))
            self._columns[id(x)] = copies.own
            self.originals |= {id(t): (t, x) for t in copies.own}
        else:
            self.shared.append(x)

    def _field(self, field: fields.Field) -> None:
        if field.is_link:  # reading one ends the pass
            return
        run, places = self._run, list(range(self._run.count))
        while run is not field.run:
            places, run = run.owners[places].tolist(), run.outer
        column = self._columns[id(field)] = [field.values[run.indices[i]] for i in places]
        if not readers.ATOMS.issuperset(map(type, column)):
            self._snapshot.watch(field.name, column)

    def cached(self) -> list[Tensor]:
        """The tensors in the `lru_cache`s that the region can reach, which no snapshot lists."""
        caches = self._snapshot.of_classes(lambda kind: kind is _CACHE)
        return [x for x in operands(gc.get_referents(*caches), []) if type(x) is Tensor]

    def contents(self) -> list[list[Any]]:
        return [list(reader.read(holder)) for reader, holder in self._holders]

    def put(self, contents: Sequence[Sequence[Any]] | None = None) -> None:
        """Give the holders these contents, or else those that they had."""
        for (reader, holder), held in zip(self._holders, contents or self._before):
            reader.write(holder, held)  # type: ignore[misc]

    def joined(self, rows: Sequence[Any], join: Callable[[Sequence[Any]], Any]) -> list[list[Any]]:
        """The holders' new contents. `rows` has what each example was given and has left there."""
        found, (givens, lefts) = [], zip(*rows)
        for (_, holder), old, given, left in zip(
            self._holders, self._before, zip(*givens), zip(*lefts)
        ):
            if len(set(lengths := list(map(len, left)))) > 1:
                raise Unlike(lengths)
            held = [
                old[k] if k < len(old) and all(map(is_, now, (g[k] for g in given))) else join(now)
                for k, now in enumerate(zip(*left))
            ]
            keys = held[::2] if isinstance(holder, dict) else held * isinstance(holder, set)
            if any(map(is_batched, keys)):
                raise Unfit("", LoopOnly.SIZE_AS_KEY)
            found.append(held)
        return found

    def enter(self, place: int) -> list[list[Any]]:
        """Give the holders this example's values, and return those."""
        real = functools.partial(self._real, place)
        given = [list(map(real, held)) for held in self._before]
        self.put(given)
        return given

    def _real(self, place: int, x: Any) -> Any:
        if (column := self._columns.get(id(x))) is not None:
            return column[place]
        if id(x) not in self._tuples:
            return x
        parts = [self._real(place, part) for part in tuple.__iter__(x)]
        return rebuilder(x.__class__)(parts)


def rebuilder(kind: type) -> Callable[[Sequence[Any]], Any]:
    """What makes a tuple of this class from its items, without a constructor of the user's."""
    return kind if readers.is_native(kind) else functools.partial(tuple.__new__, kind)  # type: ignore[arg-type]
