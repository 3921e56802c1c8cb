"""What can be known about a size without reading its values: its polynomial and its bounds.

Under torch.compile this is all there is, and it is why `n * 8 // 8` is still `n`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

# Each product of unknowns, as their sorted ids, with its coefficient.
Terms = dict[tuple[int, ...], int]
# None is unbounded. The ends may be torch.SymInts.
Bounds = tuple[Any, Any]


def polynomial(op: Callable[..., Any], a: Terms, b: Terms) -> Terms | None:
    """`op(a, b)`, if that is a polynomial of modest size."""
    out: Terms = {}
    if op is operator.add or op is operator.sub:
        out = dict(a)
        for unknowns, k in b.items():
            out[unknowns] = op(out.get(unknowns, 0), k)
    elif op is operator.mul:
        for left, j in a.items():
            for right, k in b.items():
                unknowns = tuple(sorted(left + right))
                out[unknowns] = out.get(unknowns, 0) + j * k
    elif op in (operator.floordiv, operator.mod) and b.keys() == {()} and b[()] > 0:
        if any(k % b[()] for unknowns, k in a.items() if unknowns):
            return None
        out = {unknowns: op(k, b[()]) for unknowns, k in a.items()}
    else:
        return None
    return {unknowns: k for unknowns, k in out.items() if k} if len(out) <= 16 else None


def bounds(op: Callable[..., Any], a: Bounds, b: Bounds) -> Bounds:
    """Bounds of `op(x, y)` for x and y within theirs."""

    def both(f: Callable[..., Any], x: Any, y: Any) -> Any:
        return None if x is None or y is None else f(x, y)

    def either(f: Callable[..., Any], x: Any, y: Any) -> Any:
        return y if x is None else x if y is None else f(x, y)

    def fixed(x: Bounds) -> bool:
        return type(x[0]) is int and type(x[1]) is int and x[0] == x[1]

    if op is operator.add:
        return both(op, a[0], b[0]), both(op, a[1], b[1])
    if op is operator.sub:
        return both(op, a[0], b[1]), both(op, a[1], b[0])
    if op is torch.maximum:
        return either(torch.sym_max, a[0], b[0]), both(torch.sym_max, a[1], b[1])
    if op is torch.minimum:
        return both(torch.sym_min, a[0], b[0]), either(torch.sym_min, a[1], b[1])
    if op is operator.mul and fixed(a) and not fixed(b):
        return bounds(op, b, a)
    if op in (operator.mul, operator.floordiv) and fixed(b) and b[0] != 0:
        low, high = both(op, a[0], b[0]), both(op, a[1], b[0])
        return (low, high) if b[0] > 0 else (high, low)
    if op is operator.mul and a[0] is not None and b[0] is not None and a[0] >= 0 and b[0] >= 0:
        return a[0] * b[0], both(op, a[1], b[1])
    if op is operator.mod and fixed(b) and b[0] > 0:
        return 0, b[0] - 1
    return None, None


def compare(op: Callable[..., Any], a: Bounds, b: Bounds) -> bool | None:
    """The answer to a comparison if the bounds settle it. On symbolic bounds this adds guards."""

    def below(x: Bounds, y: Bounds, test: Callable[..., Any]) -> bool:
        return x[1] is not None and y[0] is not None and bool(test(x[1], y[0]))

    if op is operator.gt or op is operator.ge:
        return compare(operator.lt if op is operator.gt else operator.le, b, a)
    if op is operator.lt or op is operator.le:
        opposite = operator.le if op is operator.lt else operator.lt
        return True if below(a, b, op) else False if below(b, a, opposite) else None
    if below(b, a, operator.lt) or below(a, b, operator.lt):
        return op is operator.ne
    if below(a, b, operator.le) and below(b, a, operator.le):
        return op is operator.eq
    return None
