"""`BatchedList`: a list or a `Jagged` for each example, of which they have different numbers."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any, NoReturn

from nestvmap._compat import _torch
from nestvmap.batching.reasons import Divergence, LoopOnly
from nestvmap.batching.signals import Rerun
from nestvmap.batching.size import Size, make_size
from nestvmap.batching.state import Pass, outlived
from nestvmap.nested.partition import from_array


class Batches(list[Any]):
    """A result of an inner vmap that has a batch for each of its examples. It is no container."""


class BatchedList:
    """It can be measured and mapped over. Any other use ends the pass, whose examples run again.

    It is no subclass of `list`, as C code would read that one's own items without asking.
    """

    __slots__ = "_is_input", "_kind", "_length", "_place", "_rows", "_run"

    def __init__(self, run: Pass, rows: Sequence[Any], is_input: bool) -> None:
        """`rows` has what the loop has, for each of the examples that the pass has now."""
        with _torch.no_torch_function(), _torch.lasting():
            self._place = make_size(run, from_array(array("q", range(len(rows)))))
            self._length = make_size(run, from_array(array("q", map(len, rows))))
        self._run, self._rows, self._is_input = run, rows, is_input
        self._kind = list if type(rows[0]) is Batches else type(rows[0])

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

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


def length_of(x: BatchedList) -> Size:
    """In the pass that is running."""
    if not x._run.alive:
        raise outlived("list")
    return x._length.here()


def rows_in(run: Pass, x: BatchedList) -> list[Any]:
    """What the loop has for each example of this pass, which may be inside the list's own."""
    with _torch.no_torch_function():
        return [x._rows[place] for place in run.own(x._place).values.tolist()]


def first_row(x: BatchedList) -> Any:
    return x._rows[0]  # a pass always keeps its first example


def is_made_outside(x: BatchedList, inner: Pass) -> bool:
    return x._run is not inner


def is_result(x: BatchedList) -> bool:
    """Whether the loop has a batch here, which the function may return."""
    return type(x._rows[0]) is not list


def refuse(x: BatchedList, *_: Any, **__: Any) -> NoReturn:
    if not x._run.alive:
        raise outlived("list")
    x._run.give_up(Rerun(LoopOnly.OWN_LIST if x._is_input else LoopOnly.INNER_RESULTS))


_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_OTHERS = """iter reversed contains getitem setitem delitem eq ne lt le gt ge hash neg pos abs
invert repr str format dir sizeof reduce_ex copy deepcopy array"""
for _name in _OTHERS.split() + [side + op for op in _OPERATORS.split() for side in ("", "r", "i")]:
    setattr(BatchedList, f"__{_name}__", refuse)
_torch.pytree.register_pytree_node(BatchedList, refuse, refuse, flatten_with_keys_fn=refuse)  # type: ignore[arg-type]
