"""Writes to mapped inputs. They reach the caller once, after every example has succeeded."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.memory import policy
from nestvmap.batching.memory.overlap import overlap
from nestvmap.batching.memory.storages import Storages
from nestvmap.call.groups import Column
from nestvmap.call.inputs import Mapped
from nestvmap.nested import Jagged
from nestvmap.python.state import objects, trees


@dataclass
class Write:
    targets: Sequence[Tensor]  # the caller's tensors
    values: Sequence[Tensor]
    rows: Any = ...  # the part of each target that is written

    def may_be_refused(self) -> bool:
        return any(policy.autograd_may_refuse(t, len(self.targets) > 1) for t in self.targets)


def steps(writes: Sequence[Write]) -> list[Callable[[], None]]:
    """Each may be made twice."""
    pairs = [(t, write.rows, x) for write in writes for t, x in zip(write.targets, write.values)]
    return [partial(operator.setitem, *pair) for pair in pairs]


def commit(pending: list[Callable[[], None]]) -> None:
    """Make these steps and empty the list. After an interrupt, a second call makes the rest."""
    while pending:
        pending[-1]()
        pending.pop()


def buffer_of(batch: Tensor | Jagged) -> Tensor:
    return batch.values() if isinstance(batch, Jagged) else batch


def plan(column: Column, indices: Sequence[int], new: Tensor | Jagged) -> Write:
    """How to give the examples at `indices` their new values."""
    source = column.items
    if not isinstance(source, Mapped) or source.nested:
        items = source.examples if isinstance(source, Mapped) else source
        return Write([items[i] for i in indices], new.unbind())
    buffer = buffer_of(source.value)
    rows: Any = ...
    if len(indices) < source.count:
        rows = torch.tensor(indices, device="cpu")
        if isinstance(source.value, Jagged):
            rows = source.value._with(torch.arange(len(buffer), device="cpu"))[rows].values()
    return Write([buffer], [buffer_of(new)], rows)


class Overlaps:
    """The parts of the mapped arguments that are there more than once."""

    def __init__(self, mapped: Sequence[Mapped]) -> None:
        self.twice: set[int] = set()  # the ids of containers and objects
        self.memory = Storages()
        self.shared: list[Any] = []  # those objects, and the tensors in that memory
        self._objects: dict[int, Any] = {}
        self._by_storage: dict[Any, list[Tensor]] = defaultdict(list)
        with _torch.no_torch_function():
            for argument in mapped:
                whole = not (isinstance(argument.value, list) or argument.nested)
                self._objects[id(argument.value)] = argument.value
                self._visit([buffer_of(argument.value)] if whole else list(argument.examples))
            for tensors in self._by_storage.values():
                if (len(tensors) > 1 or not tensors[0].is_contiguous()) and overlap(tensors):
                    self.memory.add(tensors[0])
                    self.shared += tensors

    def _visit(self, pending: list[Any]) -> None:
        while pending:
            x = pending.pop()
            if isinstance(x, Tensor):
                if (storage := _torch.storage_of(x)) is not None:
                    self._by_storage[storage].append(x)
            elif type(x) in trees.ATOMS or id(x) in self.twice:
                continue
            elif id(x) in self._objects and not isinstance(x, tuple):
                self.twice.add(id(x))
                self.shared.append(x)
            else:
                self._objects[id(x)] = x
                pending += trees.children(x)

    def is_input(self, x: Any) -> bool:
        if issubclass(type(x), Tensor):
            return _torch.storage_of(x) in self._by_storage
        return id(x) in self._objects or id(x) in self._tables

    @cached_property
    def _tables(self) -> set[int]:
        records = (x for x in self._objects.values() if type(x).__dictoffset__)
        return {
            id(object.__getattribute__(x, "__dict__")) for x in records if objects.can_open(type(x))
        }
