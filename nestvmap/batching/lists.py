"""`BatchedList`: a list or a `Jagged` for each example, of which they have different numbers."""

from __future__ import annotations

import functools
import itertools
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from torch import Tensor

from nestvmap._compat import _autograd, _torch
from nestvmap.batching.reasons import Divergence, LoopOnly
from nestvmap.batching.signals import Rerun
from nestvmap.batching.size import Size, make_size
from nestvmap.batching.state import Pass, outlived
from nestvmap.nested import Jagged, Partition
from nestvmap.nested.partition import from_array


class Batches(list[Any]):
    """A result of an inner vmap that has a batch for each of its examples. It is no container."""


class Parts:
    """The results of all inner examples, in a list or a `Jagged`, and how many each owner has."""

    def __init__(self, whole: Any, counts: Partition) -> None:
        self.whole, self.counts = whole, counts
        self._spans = list(itertools.pairwise(itertools.accumulate(counts.tolist(), initial=0)))

    def __getitem__(self, place: int) -> Any:
        return self._batches[place]

    @functools.cached_property
    def _batches(self) -> list[Any]:
        if type(whole := self.whole) is not Jagged:
            return [type(whole)(whole[start:stop]) for start, stop in self._spans]
        with _torch.no_torch_function(), _autograd.where_made(whole.values()):
            parts = [whole[start:stop] for start, stop in self._spans]
            # The backward of a slice would be as large as the whole buffer.
            buffers = whole.values().split([len(part.values()) for part in parts])
            return list(map(Jagged._with, parts, _autograd.writable(buffers)))

    def lists(self) -> list[Sequence[Any]]:
        """Each outer example's items, which is faster than its batch."""
        items = list(self.whole)
        return [items[start:stop] for start, stop in self._spans]


class BatchedList:
    """It can be measured and mapped over. Any other use ends the pass, whose examples run again.

    It is no subclass of `list`, as C code would read that one's own items without asking.
    """

    __slots__ = "_kind", "_length", "_place", "_rows", "_run"

    def __init__(self, run: Pass, rows: Sequence[Any] | Parts) -> None:
        """`rows` has what the loop has, for each of the examples that the pass has now."""
        with _torch.no_torch_function(), _torch.lasting():
            counts = rows.counts if isinstance(rows, Parts) else _numbers(map(len, rows))
            self._place, self._length = (
                make_size(run, _numbers(range(run.count))),
                make_size(run, counts),
            )
        self._run, self._rows = run, rows
        self._kind = type(rows.whole if isinstance(rows, Parts) else rows[0])

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list if self._kind is Batches else self._kind

    def __len__(self) -> int:
        return length_of(self).item(Divergence.LENGTH)

    def __bool__(self) -> bool:
        return bool(length_of(self))

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self._kind, name):
            raise AttributeError(f"{self._kind.__name__!r} object has no attribute {name!r}")
        refuse(self)

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _torch.pytree.tree_leaves((args, kwargs))  # which refuses
        return NotImplemented


def _numbers(values: Iterable[int]) -> Tensor:
    return from_array(array("q", values))


def length_of(x: BatchedList) -> Size:
    """In the pass that is running."""
    if not x._run.alive:
        raise outlived("list")
    return x._length.here()


def rows_in(run: Any, x: BatchedList, as_lists: bool = False) -> list[Any]:
    """What the loop has for each example of this pass, which may be inside the list's own."""
    with _torch.no_torch_function():
        rows = x._rows.lists() if as_lists and isinstance(x._rows, Parts) else x._rows
        return [rows[place] for place in run.own(x._place).values.tolist()]


def first_row(x: BatchedList) -> Any:
    return x._rows[0]  # a pass always keeps its first example


def is_made_outside(x: BatchedList, inner: Pass) -> bool:
    return x._run is not inner


def is_result(x: BatchedList) -> bool:
    """Whether the loop has a batch here, which the function may return."""
    return x._kind is not list


def refuse(x: BatchedList, *_: Any, **__: Any) -> NoReturn:
    if not x._run.alive:
        raise outlived("list")
    x._run.give_up(Rerun(LoopOnly.INNER_RESULTS if type(x._rows) is Parts else LoopOnly.OWN_LIST))


_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_OTHERS = """iter reversed contains getitem setitem delitem eq ne lt le gt ge hash neg pos abs
invert repr str format dir sizeof reduce_ex"""
for _name in _OTHERS.split() + [side + op for op in _OPERATORS.split() for side in ("", "r", "i")]:
    setattr(BatchedList, f"__{_name}__", refuse)
Sequence.register(BatchedList)  # type: ignore[attr-defined]  # which is what `match` asks
_torch.pytree.register_pytree_node(BatchedList, refuse, refuse, flatten_with_keys_fn=refuse)  # type: ignore[arg-type]
