"""The state of the user's modules, which in the loop passes from each example to the next.

A pass stands for many trips of the loop only if none of them would leave the next a different
module. If a pass did change one, it is still right for its first example. So the module gets that
example's values, and the scheduler runs the others again.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nestvmap._compat import _autograd, _torch
from nestvmap.batching.memory import alias
from nestvmap.batching.memory.storages import Storages
from nestvmap.batching.number import Number
from nestvmap.batching.signals import Signal
from nestvmap.batching.state import Pass
from nestvmap.batching.tensor import BatchedNested, is_batched, to_batch
from nestvmap.interpreter.reach import reachable

_MISSING: Any = object()
_TABLES = [name for name, value in vars(nn.Module()).items() if isinstance(value, dict)]
_HOOKS = frozenset(name for name in _TABLES if "hook" in name)
_NOT_STATE = (nn.Module, types.FunctionType, types.MethodType, functools.partial)


class Change(NamedTuple):
    holder: dict[str, Any]
    name: str
    old: Any
    new: Any


class Modules:
    """Follows the modules of one call, one pass or example at a time."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self._roots = roots
        # For each module that was assigned to: its dicts, each with a copy from before.
        self.touched: dict[int, tuple[weakref.ref[nn.Module], dict[str, tuple[Any, Any]]]] = {}
        self._attached: list[Any] = []  # what the call has given to modules so far
        self._outside: Storages | None = None

    def note(self, module: nn.Module) -> None:
        """Call before one of the module's attributes is set."""
        known = self.touched.get(id(module))
        if known is None or known[0]() is not module:
            own = vars(module)
            tables = {"": own} | {name: own[name] for name in _TABLES if name in own}
            self.touched[id(module)] = (
                weakref.ref(module),
                {name: (table, dict(table)) for name, table in tables.items()},
            )

    def _changes(self) -> list[Change]:
        return [
            Change(table, name, old, new)
            for module, tables in self.touched.values()
            if module() is not None
            for kind, (table, before) in tables.items()
            if kind not in _HOOKS
            for name in table.keys() | before.keys()
            if (old := before.get(name, _MISSING)) is not (new := table.get(name, _MISSING))
        ]

    def changed(self) -> bool:
        """Whether a module now differs from what it was before this pass or example."""
        return any(not _equal(change.old, change.new) for change in self._changes())

    def was_set_up(self) -> bool:
        """Whether a module changed as it does once, on first use, and not with every example."""
        return any(
            c.old is _MISSING or c.old is None or type(c.old) is bool for c in self._changes()
        )

    def accept(self) -> None:
        """Let the changes stand, and start afresh."""
        if self._outside is None:
            self._attached += [change.new for change in self._changes()]
        self.touched = {}

    def restore(self) -> None:
        """Take the changes back, and start afresh."""
        for _, tables in self.touched.values():
            for table, before in tables.values():
                table.clear()
                table.update(before)
        self.touched = {}

    def outside(self) -> Storages:
        """The tensors that the function could reach before the call."""
        if self._outside is None:
            attached = [*self._attached, *(change.new for change in self._changes())]
            new = {id(x): x for x in reachable(attached, (types.FunctionType, types.MethodType))}
            self._outside = Storages()
            for x in reachable(self._roots):
                if issubclass(type(x), Tensor) and not is_batched(x) and id(x) not in new:
                    self._outside.add(x)
        return self._outside

    def make_plain(self, run: Pass, in_step: bool) -> bool:
        """After a pass, put one example's values where modules hold per-example ones.

        Returns whether the pass changed something that later examples may depend on. `in_step`
        says that all examples so far have taken the same way through the function.
        """
        escaped = run.has_twins or run.live_tensors() or run.live_numbers()
        if not (escaped or self.touched):
            return False
        with _torch.no_torch_function():
            changes, stores = self._changes(), list(self._stores(run)) if escaped else []
            assigned = {(id(change.holder), change.name) for change in changes}
            only_records = (
                in_step
                and all((id(holder), key) in assigned for holder, key in stores)
                and all(_is_record(change, run.shared) for change in changes)
            )
            place = run.count - 1 if only_records else 0
            for holder, key in stores:
                holder[key] = _mapped(lambda x: _of_example(run, x, place), holder[key])
            return not only_records and (bool(stores) or self.changed())

    def _stores(self, run: Pass) -> Iterator[tuple[Any, Any]]:
        """Each container that belongs to a module, and key, at which there is a value of `run`."""
        touched = [module() for module, _ in self.touched.values()]
        modules = [x for x in reachable([*self._roots, *touched]) if issubclass(type(x), nn.Module)]
        state = [x for m in modules for name, x in vars(m).items() if name not in _HOOKS]
        holders: dict[int, Any] = {}
        for x in (*modules, *reachable(state, _NOT_STATE)):
            if not issubclass(type(x), (dict, list, collections.deque)):
                closed = issubclass(type(x), (Tensor, Number, Pass, type, types.ModuleType))
                x = vars(x) if type(x).__dictoffset__ and not closed else ()
            holders[id(x)] = x
        for holder in holders.values():
            for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
                if any(_belongs(run, x) for x in _leaves(value, tuple)):
                    yield holder, key


def _leaves(value: Any, containers: Any = (tuple, list)) -> list[Any]:
    if issubclass(type(value), containers):
        return [leaf for part in value for leaf in _leaves(part, containers)]
    return [value]


def _mapped(f: Callable[[Any], Any], value: Any) -> Any:
    if not issubclass(type(value), tuple):
        return f(value)
    return getattr(value, "_make", type(value))([_mapped(f, part) for part in value])


def _belongs(run: Pass, x: Any) -> bool:
    if is_batched(x):
        return x.run is run
    return run.has_twins and issubclass(type(x), Tensor) and alias.has_twin(run, x)


def _of_example(run: Pass, x: Any, place: int) -> Any:
    if not _belongs(run, x):
        return x
    if isinstance(x, Number):
        return x.values[place].item()
    with contextlib.suppress(Signal):  # it has spoiled the pass, so the loop will set it again
        x = alias.latest(run, x)
    with _autograd.where_made(x.packed):
        return to_batch(x)[place].clone()


def _is_record(change: Change, read: Storages) -> bool:
    """Whether this only replaces tensors that the pass has not read, like `self.last = y`."""
    old, new = _leaves(change.old), _leaves(change.new)
    tensors = (Tensor, weakref.ref, type(None))  # torch's RNNs keep weak references to weights
    return (
        all(issubclass(type(x), tensors) for x in (*old, *new))
        and [x is None for x in old] == [x is None for x in new]
        and not any(type(x) is BatchedNested or x in read for x in old if isinstance(x, Tensor))
    )


def _equal(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new) or is_batched(new):
        return old is new
    if isinstance(old, (tuple, list)):
        return len(old) == len(new) and all(map(_equal, old, new))
    if isinstance(old, weakref.ref):  # what it refers to is compared where that is kept
        return True
    if isinstance(old, Tensor):
        old, new = _torch.unwrapped(old), _torch.unwrapped(new)
        alike = (old.dtype, old.device, old.layout) == (new.dtype, new.device, torch.strided)
        return alike and not old.is_meta and old.equal(new)
    return isinstance(old, (int, float, str, torch.dtype, torch.device)) and old == new
