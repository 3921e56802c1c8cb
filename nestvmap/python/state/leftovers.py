"""What a pass has left in the user's objects: which changes matter, and whose values stay."""

from __future__ import annotations

import contextlib
import types
import weakref
from collections.abc import Callable, Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _autograd, _torch
from nestvmap.batching.lists import BatchedList, first_row
from nestvmap.batching.memory import alias
from nestvmap.batching.memory.storages import Storages
from nestvmap.batching.number import Exact, Number
from nestvmap.batching.signals import Signal
from nestvmap.batching.state import THREAD, Pass
from nestvmap.batching.tensor import BatchedNested, is_batched, to_batch
from nestvmap.python.state import readers
from nestvmap.python.state.snapshot import Change


def equal(old: Any, new: Any, history: bool = True) -> bool:
    """Whether an example could not tell the two apart; without `history`, but for gradients."""
    kind = type(old)
    if old is new or is_batched(new) or is_batched(old):
        return old is new
    if kind is not type(new) and not {kind, type(new)} <= _torch.ORDINARY:
        return False
    if kind is dict:
        return equal([*old, *old.values()], [*new, *new.values()], history)
    if kind in (tuple, list, torch.Size):
        return len(old) == len(new) and all(equal(a, b, history) for a, b in zip(old, new))
    if kind is weakref.ref:  # what it refers to is compared where that is kept
        return True
    if kind is types.MethodType:
        return old.__self__ is new.__self__ and old.__func__ is new.__func__
    if kind in _torch.ORDINARY:
        with _torch.no_torch_function():
            run = THREAD.run
            if run is not None and run.ledger.has_twins and alias.has_twin(run, new):
                return False
            old, new = _torch.unwrapped(old), _torch.unwrapped(new)
            alike = (old.dtype, old.device, old.layout) == (new.dtype, new.device, torch.strided)
            tracked = history and (old.requires_grad or new.requires_grad)
            return alike and not (tracked or old.is_meta) and old.equal(new)
    return (kind in readers.ATOMS or kind in (torch.dtype, torch.device)) and old == new


def visible(changes: Sequence[Change], history: bool = True) -> list[Change]:
    """Those that do more than put an equal value in a place."""
    return [c for c in changes if c.stamp or not equal(c.old, c.new, history)]


def _leaves(x: Any) -> list[Any]:
    if type(x) is dict:
        return [len(x), *x, *_leaves(list(x.values()))]
    if issubclass(type(x), (tuple, list)):
        return [len(x), *(leaf for part in x for leaf in _leaves(part))]
    return [x]


def are_records(changes: Sequence[Change], every: Sequence[Change], read: Storages) -> bool:
    """Whether these only replace tensors that no example has used, as `self.last = y` does.

    `every` has the changes to equal values too.
    """
    if not all(c.put and not c.stamp for c in changes):
        return False
    pairs = [(_leaves(c.old), _leaves(c.new)) for c in changes]
    kept = {id(x) for change in every for x in _leaves(change.new)}
    with _torch.no_torch_function():
        return all(
            len(old) == len(new)
            and all(
                equal(a, b)
                or (
                    (type(a) in _torch.ORDINARY and issubclass(type(b), Tensor))
                    and not (a in read or id(a) in kept)
                )
                for a, b in zip(old, new)
            )
            for old, new in pairs
        )


def of_last_example(run: Pass, x: Any) -> Any:
    if issubclass(type(x), Tensor):
        with contextlib.suppress(Signal):  # it has spoiled the pass, so the loop will set it again
            x = alias.latest(run, x)
    if type(x) is not BatchedNested:
        return x
    with _autograd.where_made(x.packed):
        return to_batch(x)[-1].clone()


def real_number(x: Any) -> Any:
    if type(x) is BatchedList:
        return first_row(x)
    return x.value if type(x) is Exact else x.values[0].item() if issubclass(type(x), Number) else x


def replace(changes: Sequence[Change], real: Callable[[Any], Any], old: Sequence[Any]) -> None:
    """Put `real(x)` for each `x` that these changes have stored. The `old` objects hold none."""
    done = {id(x): x for x in old}

    def visit(x: Any) -> Any:
        if type(x) in readers.ATOMS or (y := real(x)) is not x:
            return x if type(x) in readers.ATOMS else y
        if id(x) in done:
            return done[id(x)]
        ours = readers.package(readers.module_of(type(x))) == "nestvmap"
        if ours or issubclass(type(x), (type, types.ModuleType)):
            return x
        done[id(x)] = x
        if issubclass(type(x), tuple):
            parts = list(map(visit, before := list(tuple.__iter__(x))))
            if any(a is not b for a, b in zip(parts, before)):
                make = torch.Size if type(x) is torch.Size else lambda p: tuple.__new__(type(x), p)
                done[id(x)] = make(parts)
                old_tuples.append(x)
            return done[id(x)]
        if type(x) is types.FunctionType:
            visit(x.__closure__)
        layout = readers.layout_of(type(x))
        if layout.has_table and type(x) is not types.FunctionType:
            visit(object.__getattribute__(x, "__dict__"))
        for reader in layout.readers:
            parts = list(map(visit, before := list(reader.read(x))))
            if reader.write and any(a is not b for a, b in zip(parts, before)):
                reader.write(x, parts)
        return x

    old_tuples: list[Any] = []  # so that no id is used again
    with _torch.no_torch_function():
        for change in changes:
            if change.put is not None and change.stamp is None:
                before = list(change.new) if change.key is None else None  # of a whole container
                key, new = visit(change.key), visit(change.new)
                if key is not change.key:
                    readers.refill(
                        change.holder, list(map(visit, readers.ITEMS.read(change.holder)))
                    )
                elif new is not change.new or (before and not all(map(is_, before, new))):
                    change.put(new)
    done.clear()  # `visit` holds itself
