"""Checks on a rule's arguments.

`require_*` is for a call that the loop would refuse for some example, so a graph may assert it.
`decline_*` is for a call that may be valid, and asserts nothing.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from nestvmap.batching.layout import to_ragged
from nestvmap.batching.number import Number
from nestvmap.batching.signals import Decline, Unmet
from nestvmap.batching.size import Size, require_same, same
from nestvmap.batching.tensor import BatchedNested
from nestvmap.batching.toolkit.dims import shape_of


def require_all(condition: Any, reason: str) -> None:
    """Decline unless a comparison is true of every example."""
    if isinstance(condition, Number):
        condition.run.require(condition.values, reason)
    elif type(condition) is BatchedNested:
        condition.run.require(condition.packed, reason)
    elif not condition:
        raise Decline(reason)


def require_nonempty(sizes: Iterable[Any], reason: str = "an input or output is empty") -> None:
    """Decline if one of these sizes is below 1 in any example."""
    for size in sizes:
        if type(size) is Size:
            size.require_at_least(1, reason)
        elif size < 1:
            raise Decline(reason)


def decline_below(k: int, sizes: Iterable[Any], reason: str) -> None:
    """Decline unless these sizes are known to be at least `k`. A graph guards on the lengths."""
    for size in sizes:
        if not (size.guard_at_least(k) if type(size) is Size else size >= k):
            raise (Unmet if type(size) is Size else Decline)(reason)


def require_shared(*options: Any) -> None:
    """Decline if one of these arguments, which go to a plain op as they are, is per-example."""
    if any(isinstance(o, (Number, BatchedNested)) for o in options):
        raise Decline("an option differs between examples")


def require_shape(x: Tensor, shape: Sequence[Any]) -> None:
    """Decline unless `x` has exactly this shape in every example."""
    if x.ndim != len(shape):
        raise Decline("the ranks differ")
    for have, want in zip(shape_of(x), shape):
        require_same(have, want)


def common_size(a: Any, b: Any) -> Any:
    """The size of two dims that must be equal: ragged if either is."""
    if type(a) is not Size:
        a, b = b, a
    if type(a) is Size and type(b) is not Size and a.run.traced and not same(a, b):
        a.run.require(a.values == b, "sizes do not match")
    else:
        require_same(a, b)
    return a


def with_matching_dim(a: Tensor, i: int, b: Any, j: int) -> Tensor:
    """`b`, after checking that its dim `j` equals dim `i` of `a` without broadcasting."""
    m, n = shape_of(a)[i], shape_of(b)[j]
    if m is not n:
        require_same(m, n)
        if type(m) is Size and type(n) is Size:
            return to_ragged(b, j % b.ndim, m)
    return b


def decline_if_read_as_number(error: Exception, arguments: Iterable[Any]) -> None:
    """Decline if an op on packed buffers may have raised `error` because it wanted a number.

    Torch takes one example's 0-dim tensor for a number, but a batch of them is a vector.
    """
    if any(isinstance(a, Number) or (type(a) is BatchedNested and not a.ndim) for a in arguments):
        raise not_one_number(error) from None


def not_one_number(error: Exception) -> Decline:
    kind = Decline if isinstance(error, TypeError) else Unmet
    return kind("an argument that must be one number differs between examples")
