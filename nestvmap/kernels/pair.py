"""Ops on all pairs of an example's n rows of x and m rows of y.

A pair buffer holds each example's (n, m) matrix row by row, P entries in all. `pair_offsets` is
the running sum of n * m.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap.kernels import reference
from nestvmap.kernels.kernel import Grads, Kernel, Needs
from nestvmap.kernels.reference import at_least_float

_OFFSETS = "Tensor x_offsets, Tensor y_offsets, Tensor pair_offsets"


def pair_product(
    x: Tensor, y: Tensor, x_offsets: Tensor, y_offsets: Tensor, pair_offsets: Tensor, total: int
) -> Tensor:
    """x (Tx, H, K) with y (Ty, H, K) -> (total = P, H): `x @ y.T` for each example."""
    return _product(x, y, x_offsets, y_offsets, pair_offsets, total)


def pair_distance(
    x: Tensor, y: Tensor, x_offsets: Tensor, y_offsets: Tensor, pair_offsets: Tensor, total: int
) -> Tensor:
    """As `pair_product`, with Euclidean distances. A distance of zero has no gradient."""
    return _distance(x, y, x_offsets, y_offsets, pair_offsets, total)


def pair_minkowski(
    x: Tensor, y: Tensor, xo: Tensor, yo: Tensor, po: Tensor, total: int, p: float
) -> Tensor:
    """As `pair_distance`, for `cdist(x, y, p)` with any p."""
    return _minkowski(x, y, xo, yo, po, total, float(p))


def pair_matmul(
    p: Tensor,
    y: Tensor,
    x_offsets: Tensor,
    y_offsets: Tensor,
    pair_offsets: Tensor,
    total: int,
    transposed: bool = False,
) -> Tensor:
    """p (P, H) with y (Ty, H, K) -> (total = Tx, H, K): `p @ y` for each example.

    If `transposed`, p holds (m, n) matrices and the product is `p.T @ y`.
    """
    return pair_mix(p, y, None, x_offsets, y_offsets, pair_offsets, total, transposed)


def pair_transpose(p: Tensor, x_offsets: Tensor, y_offsets: Tensor, pair_offsets: Tensor) -> Tensor:
    """(P, *F) -> (P, *F): each (n, m) matrix becomes (m, n)."""
    return _transpose(p, x_offsets, y_offsets, pair_offsets)


def pair_compose(
    a: Tensor,
    b: Tensor,
    rows: Sequence[Tensor],
    pairs: Sequence[Tensor],
    total: int,
    triples: int,
) -> Tensor:
    """Pair buffers (Pa, H) of (n, m) and (Pb, H) of (m, k) -> (total, H): `a @ b`.

    `rows` are the offsets of n, m and k, and `pairs` those of a, b and the result. `triples` is the
    sum of n * m * k.
    """
    return _compose(a, b, *rows, *pairs, total, triples)


def _per_pair(x: Tensor, y: Tensor, xo: Tensor, yo: Tensor, po: Tensor, total: int) -> Tensor:
    return x.new_empty(total, x.shape[1])


def _product_keep(needs: Needs, out: Tensor, x: Tensor, y: Tensor, *rest: Any) -> tuple[Any, ...]:
    return (x if needs[1] else None, y if needs[0] else None, x.shape[0], y.shape[0], *rest[:3])


def _product_backward(
    needs: Needs, grad: Tensor, x: Tensor, y: Tensor, tx: int, ty: int, *offsets: Tensor
) -> Grads:
    xo, yo, po = offsets
    return (
        pair_matmul(grad, y.conj(), xo, yo, po, tx) if needs[0] else None,
        pair_matmul(grad, x.conj(), yo, xo, po, ty, True) if needs[1] else None,
    )


_product = Kernel(
    f"pair_product(Tensor x, Tensor y, {_OFFSETS}, SymInt total) -> Tensor",
    operands=2,
    heads=True,
    fake=_per_pair,
    size=lambda x, *rest: rest[-1] * x.shape[1],
    keep=_product_keep,
    backward=_product_backward,
)


def _distance_backward(
    needs: Needs, grad: Tensor, out: Tensor, x: Tensor, y: Tensor, *offsets: Tensor
) -> Grads:
    xo, yo, po = offsets
    grad, out, x, y = map(at_least_float, (grad, out, x, y))
    apart = out != 0
    pull = (grad / -out.where(apart, 1)).where(apart, 0)
    return (
        pair_mix(pull, y, x, xo, yo, po, x.shape[0], False) if needs[0] else None,
        pair_mix(pull, x, y, yo, xo, po, y.shape[0], True) if needs[1] else None,
    )


_distance = Kernel(
    f"pair_distance(Tensor x, Tensor y, {_OFFSETS}, SymInt total) -> Tensor",
    operands=2,
    heads=True,
    fake=_per_pair,
    size=lambda x, *rest: rest[-1] * x.shape[1],
    keep=lambda needs, out, *args: (out, *args[:5]),
    backward=_distance_backward,
)


def _minkowski_backward(
    needs: Needs, grad: Tensor, out: Tensor, x: Tensor, y: Tensor, *rest: Any
) -> Grads:
    xo, yo, po, _, p = rest
    return (
        _pull(grad, out, x, y, xo, yo, po, p, False) if needs[0] else None,
        _pull(grad, out, y, x, yo, xo, po, p, True) if needs[1] else None,
    )


_minkowski = Kernel(
    f"pair_minkowski(Tensor x, Tensor y, {_OFFSETS}, SymInt total, float p) -> Tensor",
    operands=2,
    heads=True,
    fake=lambda *args: _per_pair(*args[:-1]),
    size=lambda x, *rest: rest[-2] * x.shape[1],
    keep=lambda needs, out, *args: (out, *args),
    backward=_minkowski_backward,
)


def _pull_backward(needs: Needs, grad: Tensor, *args: Any) -> Grads:
    pull = lambda *operands: reference.pair_minkowski_backward(*operands, *args[4:])
    return torch.func.vjp(pull, *args[:4])[1](grad)


_pull = Kernel(
    f"pair_minkowski_backward(Tensor grad, Tensor distances, Tensor x, Tensor y, {_OFFSETS},"
    " float p, bool transposed) -> Tensor",
    operands=4,
    heads=True,
    fake=lambda grad, distances, x, *rest: x.new_empty(x.shape),
    keep=lambda needs, out, *args: args,
    backward=_pull_backward,
)


def _mix_keep(
    needs: Needs, out: Tensor, p: Tensor, y: Tensor, origin: Tensor | None, *rest: Any
) -> tuple[Any, ...]:
    factors = (p if needs[1] or needs[2] else None, y if needs[0] else None)
    return (*factors, origin, p.shape[0], y.shape[0], *rest)


def _mix_backward(
    needs: Needs, grad: Tensor, p: Tensor, y: Tensor, origin: Tensor | None, *rest: Any
) -> Grads:
    pairs, ty, xo, yo, po, tx, transposed = rest

    def product(a: Tensor, b: Tensor) -> Tensor:
        return (
            _product(b, a, yo, xo, po, pairs) if transposed else _product(a, b, xo, yo, po, pairs)
        )

    dp = product(grad, y.conj()) if needs[0] else None
    dy = pair_matmul(p.conj(), grad, yo, xo, po, ty, not transposed) if needs[1] else None
    if origin is None:
        return dp, dy
    ones = grad.new_ones(ty, grad.shape[1], 1)
    if dp is not None:
        dp = dp - product((grad * origin).sum(2, keepdim=True), ones)
    return dp, dy, -grad * pair_matmul(p, ones, xo, yo, po, tx, transposed) if needs[2] else None


# `pair_matmul` with a real `origin (Tx, H, K)` taken from y first. Subtracting afterwards would
# lose the digits of points that are close to each other, which the distance's gradient needs.
pair_mix = Kernel(
    f"pair_matmul(Tensor p, Tensor y, Tensor? origin, {_OFFSETS}, SymInt total, bool transposed)"
    " -> Tensor",
    operands=3,
    heads=True,
    fake=lambda p, y, *rest: y.new_empty(rest[-2], *y.shape[1:]),
    keep=_mix_keep,
    backward=_mix_backward,
)

_transpose = Kernel(
    f"pair_transpose(Tensor p, {_OFFSETS}) -> Tensor",
    fake=lambda p, *offsets: p.new_empty(p.shape),
    keep=lambda needs, out, p, xo, yo, po: (yo, xo, po),
    backward=lambda needs, grad, *offsets: (pair_transpose(grad, *offsets),),
)


def _compose_backward(needs: Needs, grad: Tensor, a: Tensor, b: Tensor, *rest: Any) -> Grads:
    no, mo, ko, ao, bo, po, _, triples = rest
    da = db = None
    if needs[0]:
        flipped = pair_transpose(b.conj(), mo, ko, bo)
        da = _compose(grad, flipped, no, ko, mo, po, bo, ao, a.shape[0], triples)
    if needs[1]:
        flipped = pair_transpose(a.conj(), no, mo, ao)
        db = _compose(flipped, grad, mo, no, ko, ao, po, bo, b.shape[0], triples)
    return da, db


_compose = Kernel(
    "pair_compose(Tensor a, Tensor b, Tensor no, Tensor mo, Tensor ko, Tensor ao, Tensor bo,"
    " Tensor po, SymInt total, SymInt triples) -> Tensor",
    operands=2,
    heads=True,
    fake=lambda a, *rest: a.new_empty(rest[-2], a.shape[1]),
    size=lambda a, *rest: rest[-1] * a.shape[1],
    keep=lambda needs, out, *args: args,
    backward=_compose_backward,
)
