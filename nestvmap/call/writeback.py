"""Writes to mapped inputs. They reach the caller once, after every example has succeeded."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.memory import policy
from nestvmap.batching.memory.storages import Storages
from nestvmap.call.groups import Column
from nestvmap.call.inputs import Mapped
from nestvmap.nested import Jagged
from nestvmap.python.state import trees


@dataclass
class Write:
    targets: Sequence[Tensor]  # the caller's tensors
    values: Sequence[Tensor]
    rows: Any = ...  # the part of each target that is written

    def may_be_refused(self) -> bool:
        return any(policy.autograd_may_refuse(t, len(self.targets) > 1) for t in self.targets)


def pieces(writes: list[Write]) -> list[tuple[Tensor, Any, Tensor]]:
    return [(t, write.rows, x) for write in writes for t, x in zip(write.targets, write.values)]


def commit(pending: list[tuple[Tensor, Any, Tensor]]) -> None:
    """Make these writes and empty the list. After an interrupt, a second call makes the rest."""
    while pending:
        target, rows, value = pending[-1]
        target[rows] = value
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


def order_matters(written: Sequence[Tensor], mapped: Sequence[Mapped], shared: Storages) -> bool:
    """Whether one example could see another's write: its memory is mapped twice, or also shared."""
    if any(t in shared for t in written):
        return True
    storages = {id(_torch.storage_of(t)) for t in written}
    spans = []
    for argument in mapped:
        whole = not (isinstance(argument.value, list) or argument.nested)
        leaves = [buffer_of(argument.value)] if whole else argument.examples
        for t in [t for leaf in leaves for t in trees.tensors(leaf)]:
            if t.numel() and id(_torch.storage_of(t)) in storages:
                t = _torch.unwrapped(t)
                reach = 1
                for stride, size in sorted(zip(t.stride(), t.shape)):
                    if size > 1 and stride < reach:
                        return True
                    reach += (size - 1) * stride
                spans.append((t.data_ptr(), t.data_ptr() + reach * t.element_size()))
    spans.sort()
    return any(start < end for (_, end), (start, _) in itertools.pairwise(spans))
