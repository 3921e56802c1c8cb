"""Matrix and vector products. Each checks what torch checks, then labels its dims."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap.batching.layout import Frame, batched, expand, to_fixed, to_ragged
from nestvmap.batching.plan import Plan, planned
from nestvmap.batching.registry import Alias, rule
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size, require_same
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested, is_batched, wrap
from nestvmap.batching.toolkit.checks import with_matching_dim
from nestvmap.batching.toolkit.contraction import (
    Term,
    bytes_of,
    contract,
    matrix_product,
    require_multipliable,
    typical,
)
from nestvmap.batching.toolkit.dims import shape_of
from nestvmap.batching.toolkit.dtypes import is_inexact
from nestvmap.batching.toolkit.per_example import is_large


def _require_ranks(a: Tensor, m: int, b: Tensor, n: int) -> None:
    if a.ndim != m or b.ndim != n:
        raise Decline("an operand has the wrong number of dims")


@rule("matmul Tensor.__matmul__ linalg.matmul", alias=Alias.NEW, keeps_order=True)
@planned
def matmul(input: Any, other: Any) -> Any:
    last = input.ndim - 1
    if last < 0 or not other.ndim:
        raise Decline("an operand has no dims")
    if type(other) is not BatchedNested and other.ndim <= 2:
        if type(input) is not BatchedNested:
            return input @ other
        x, columns = to_fixed(input, [last]) if last in input.axes else input, other.shape[1:]
        dims = (*x.dims[:-1], *columns)
        return Plan(operator.matmul, (x, other), dims, x.axes, weights=bytes_of(other))
    if type(input) is type(other) and (out := matrix_product(input, other)) is not None:
        return out
    require_multipliable(input, other)
    other = with_matching_dim(input, -1, other, -min(other.ndim, 2))
    rows, columns = ["m"][:last], ["n"][: other.ndim - 1]
    a = Term(input, [*range(-input.ndim, -2), *rows, "k"])
    b = Term(other, [*range(-other.ndim, -2), "k", *columns])
    return contract(a, b, [*range(-max(input.ndim, other.ndim), -2), *rows, *columns])


@rule("Tensor.__rmatmul__", keeps_order=True)
def reflected_matmul(input: Tensor, other: Tensor) -> Tensor:
    return matmul(other, input)


@rule("mm", alias=Alias.NEW, keeps_order=True)
@planned
def mm(input: Tensor, mat2: Tensor) -> Any:
    _require_ranks(input, 2, mat2, 2)
    return matmul.decide(input, mat2)


@rule("bmm", alias=Alias.NEW, keeps_order=True)
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    _require_ranks(input, 3, mat2, 3)
    return matmul(input, with_matching_dim(input, 0, mat2, 0))


@rule("mv", keeps_order=True)
def mv(input: Tensor, vec: Tensor) -> Tensor:
    _require_ranks(input, 2, vec, 1)
    return matmul(input, vec)


@rule("dot")
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    _require_ranks(input, 1, tensor, 1)
    return matmul(input, tensor)


@rule("vdot")
def vdot(input: Tensor, other: Tensor) -> Tensor:
    return dot(input.conj(), other)


@rule("outer ger", keeps_order=True)
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    _require_ranks(input, 1, vec2, 1)
    return input.unsqueeze(1) * vec2


@rule("inner")
def inner(input: Tensor, other: Tensor) -> Tensor:
    if not input.ndim or not other.ndim:
        return input * other
    return _tensordot(input, [-1], with_matching_dim(input, -1, other, -1), [-1])


@rule("tensordot")
def tensordot(a: Tensor, b: Tensor, dims: Any = 2, out: None = None) -> Tensor:
    if isinstance(dims, Tensor):
        dims = dims.tolist() if dims.numel() > 1 else int(dims)
    if not isinstance(dims, int):
        return _tensordot(a, dims[0], b, dims[1])
    if dims < 0:
        raise Decline("the number of dims is negative")
    return _tensordot(a, range(-dims, 0), b, range(dims))


def _tensordot(a: Tensor, of_a: Sequence[int], b: Tensor, of_b: Sequence[int]) -> Tensor:
    require_multipliable(a, b)
    left, right = list(range(a.ndim)), list(range(a.ndim, a.ndim + b.ndim))
    for i, j in zip(of_a, of_b, strict=True):
        if left[i] in right or right[j] in left:
            raise Decline("a dim is repeated")
        right[j] = left[i]
    free = [k for k in left + right if (k in left) != (k in right)]
    return contract(Term(a, left), Term(b, right), free).to(a.dtype)


@rule("linalg.vecdot")
def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    if x.dtype != y.dtype or not is_inexact(x.dtype):
        raise Decline("the operands are not of one floating-point dtype")
    if not x.ndim and not y.ndim:
        raise Decline("the operands are scalars")
    if x.ndim == y.ndim == 1:
        y = with_matching_dim(x, dim, y, dim)
    out = list(range(-max(x.ndim, y.ndim), 0))
    del out[dim]
    return contract(Term(x.conj(), range(-x.ndim, 0)), Term(y, range(-y.ndim, 0)), out)


@rule("linalg.multi_dot")
def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    first, *middle, last = tensors
    if first.ndim > 2 or last.ndim > 2 or any(x.ndim != 2 for x in middle):
        raise Decline("an operand has the wrong number of dims")
    sizes = [
        typical(shape_of(first)[0]) if first.ndim == 2 else 1,
        *(typical(shape_of(x)[0]) for x in (*middle, last)),
        typical(shape_of(last)[1]) if last.ndim == 2 else 1,
    ]

    @functools.cache
    def cheapest(i: int, j: int) -> tuple[float, int]:
        """The multiplications for `tensors[i:j]`, and where its last product divides it."""
        costs = [
            (cheapest(i, k)[0] + cheapest(k, j)[0] + sizes[i] * sizes[k] * sizes[j], k)
            for k in range(i + 1, j)
        ]
        return min(costs, default=(0, j))

    def product(i: int, j: int) -> Tensor:
        k = cheapest(i, j)[1]
        return tensors[i] if k == j else matmul(product(i, k), product(k, j))

    return product(0, len(tensors))


@rule("kron")
def kron(input: Tensor, other: Tensor) -> Tensor:
    rank = max(input.ndim, other.ndim)
    a, b = (
        Term(x, [(d, side) for d in range(-x.ndim, 0)]) for side, x in enumerate((input, other))
    )
    out = contract(a, b, sorted([*a.labels, *b.labels]))  # type: ignore[type-var]
    left, right = ((1,) * (rank - x.ndim) + tuple(shape_of(x)) for x in (input, other))
    return out.reshape([m * n for m, n in zip(left, right)])


@rule("bilinear")
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    _require_ranks(input2, input1.ndim, weight, 3)
    require_multipliable(input1, weight)
    require_multipliable(input2, weight)
    batch = list(range(input1.ndim - 1))
    for d in batch:
        input2 = with_matching_dim(input1, d, input2, d)
    weight = with_matching_dim(input2, -1, with_matching_dim(input1, -1, weight, 1), 2)
    shared = not is_batched(weight) and not is_batched(bias)
    if shared and is_large([*shape_of(input1)[:-1], *weight.shape[::2]], weight.device, 1 / 16):
        # Torch's op is slow, but it holds no matrix for each row.
        run, lead = current(), shape_of(input1)[:-1]
        a, b = (Frame(run, (*lead, n)).fill(x) for x, n in zip((input1, input2), weight.shape[1:]))
        return wrap(run, torch.bilinear(a, b, weight, bias), (*lead, len(weight)))
    half = contract(Term(input1, [*batch, "i"]), Term(weight, ["o", "i", "j"]), [*batch, "o", "j"])
    out = contract(Term(half, [*batch, "o", "j"]), Term(input2, [*batch, "j"]), [*batch, "o"])
    if bias is None:
        return out
    _require_ranks(bias, 1, weight, 3)
    return scaled_sum(with_matching_dim(weight, 0, bias, 0), out)


def scaled_sum(input: Tensor, product: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """`beta * input + alpha * product`, with the product's shape and dtype."""
    if input.dtype != product.dtype:
        raise Decline("the dtypes differ")
    if not is_inexact(product.dtype):
        beta, alpha = (math.trunc(k) if isinstance(k, float) else k for k in (beta, alpha))
    out: Any = batched(product)
    if is_batched(alpha) or alpha != 1:
        out = out * alpha
    if beta == 0:  # torch then ignores the input, NaN included
        expand(input, out.dims, out.axes)
    else:
        out = out + (input if not is_batched(beta) and beta == 1 else batched(input) * beta)
    if out.dtype != product.dtype or out.ndim != product.ndim:
        raise Decline("the sum does not fit the product")
    for have, want in zip(out.dims, shape_of(product)):
        require_same(have, want)
    return out


@rule("addmm", keeps_order=True)
@planned
def addmm(input: Tensor, mat1: Any, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    linear = input.ndim < 2 and not any(map(is_batched, (input, mat2, beta, alpha)))
    if linear and mat1.ndim == mat2.ndim == 2 and mat1.axes == (0,):
        call, dims = functools.partial(torch.addmm, beta=beta, alpha=alpha), mat2.shape[1:]
        return Plan(call, (input, mat1, mat2), (mat1.dims[0], *dims), (0,), weights=bytes_of(mat2))
    return scaled_sum(input, mm(mat1, mat2), beta, alpha)


@rule("addmv")
def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return scaled_sum(input, mv(mat, vec), beta, alpha)


@rule("addr")
def addr(input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if not is_inexact(input.dtype) and any(isinstance(k, float) for k in (beta, alpha)):
        raise Decline("integers are scaled by a float")
    return scaled_sum(input, outer(vec1, vec2), beta, alpha)


@rule("baddbmm", keeps_order=True)
def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    return scaled_sum(input, bmm(batch1, batch2), beta, alpha)


@rule("addbmm")
def addbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    _require_ranks(batch1, 3, batch2, 3)
    batch2 = with_matching_dim(batch1, 2, with_matching_dim(batch1, 0, batch2, 0), 1)
    return scaled_sum(input, _tensordot(batch1, [0, 2], batch2, [0, 1]), beta, alpha)


@rule("torch._grouped_mm")
def grouped_mm(
    input: Tensor, mat2: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    """A mixture of shared experts: each takes its rows from all examples at once."""
    if is_batched(mat2) or offs is None or bias is not None:
        raise Decline("the matrices differ between examples, or there are no offsets, or a bias")
    _require_ranks(input, 2, mat2, 3)
    if offs.dtype != torch.int32 or offs.ndim != 1:
        raise Decline("the offsets are not a vector of int32")
    x = to_ragged(to_fixed(batched(input), [1]), 0)
    run, device = x.run, x.device
    ends = to_fixed(batched(offs), [0]).packed
    counts = torch.constant_pad_nd(ends, (1, 0)).diff()
    lengths = x.dims[0].partition.on(device)[:, None]
    run.require_or_assert((counts >= 0) & (ends <= lengths), "the groups do not fit the rows")
    # Rows after an example's last group form one more, which torch's op leaves alone.
    edges = x.grid.offsets(device)[:-1, None] + torch.cat([ends, lengths], 1)
    rows = torch.arange(x.grid.total, device=device)
    groups = torch.searchsorted(edges.flatten(), rows, right=True) % edges.shape[1]
    order = groups.argsort(stable=True)
    merged = ends.sum(0, dtype=torch.int32)
    out = F.grouped_mm(x.packed.index_select(0, order), mat2, offs=merged, out_dtype=out_dtype)
    out = out.index_select(0, order.scatter(0, order, rows))
    result = wrap(run, out, (x.dims[0], out.shape[1]), (0,))
    return result if type(shape_of(input)[0]) is Size else to_fixed(result, [0])
