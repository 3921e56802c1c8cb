"""Norms, and the distances and rescalings made from them, with torch's subgradients."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap.batching.layout import Frame, batched
from nestvmap.batching.plan import planned
from nestvmap.batching.registry import rule
from nestvmap.batching.rules.reduce.reductions import extreme_value, over_fixed, sum_
from nestvmap.batching.signals import Decline
from nestvmap.batching.tensor import BatchedNested
from nestvmap.batching.toolkit.checks import decline_below, require_nonempty, require_shared
from nestvmap.batching.toolkit.dims import all_fixed, reduced_dims
from nestvmap.batching.toolkit.dtypes import accumulation_dtype, cast, is_inexact
from nestvmap.batching.toolkit.gradients import without_gradient
from nestvmap.batching.toolkit.lines import along_each, lines_of, on_padded
from nestvmap.kernels.reference import safe_sqrt, squared_magnitude


def _for_norm(x: BatchedNested, dtype: torch.dtype | None) -> BatchedNested:
    dtype = dtype or x.dtype
    fits = dtype.is_complex == x.dtype.is_complex and torch.promote_types(x.dtype, dtype) == dtype
    if not (fits and is_inexact(x.dtype)):
        raise Decline("a norm needs floats, and cannot narrow them")
    return cast(x, dtype)


@rule("linalg.vector_norm")
@planned
def vector_norm(
    x: BatchedNested, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    require_shared(ord)
    dims = reduced_dims(x, dim)
    if all_fixed(x, dims):
        return over_fixed.decide(torch.linalg.vector_norm, x, dims, keepdim, ord=ord, dtype=dtype)
    each = lambda t: torch.linalg.vector_norm(t, ord, dims, keepdim, dtype=dtype)
    if (found := along_each(each, x, dims, keepdim)) is not None:
        return found
    x = _for_norm(x, dtype)
    if ord < 0 or ord == math.inf:
        require_nonempty(x.dims[d] for d in dims)
    values = x.packed.to(accumulation_dtype(x.dtype))
    if ord == 2:
        squares = sum_(x.like(squared_magnitude(values)), dims, keepdim)
        out = squares.like(safe_sqrt(squares.packed))
    elif ord == 1:
        out = sum_(x.like(values.abs()), dims, keepdim)
    elif abs(ord) == math.inf:
        out = extreme_value(ord > 0, x.like(values.abs()), dims, keepdim)
    else:
        lines = lines_of(x, dims)
        op = lambda block: [torch.linalg.vector_norm(block, ord, 1)]
        (norms,) = on_padded(lines, math.inf if ord < 0 else 0, op, reduces=True)
        out = lines.reduced(norms, keepdim)
    return cast(out, x.dtype.to_real())


@rule("linalg.matrix_norm")
def matrix_norm(
    input: BatchedNested,
    ord: Any = "fro",
    dim: Any = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Tensor:
    require_shared(ord)
    rows, columns = (input.wrap_dim(d) for d in dim)
    dims = reduced_dims(input, dim)
    if all_fixed(input, dims):
        where = [input.physical(rows), input.physical(columns)]
        op = lambda t, dim, keepdim: torch.linalg.matrix_norm(t, ord, where, keepdim, dtype=dtype)
        return over_fixed(op, input, dims, keepdim)
    if ord == "fro":
        return vector_norm(input, 2, dims, keepdim, dtype=dtype)
    decline_below(1, (input.dims[d] for d in dims), "a matrix is empty")
    x: Tensor = _for_norm(input, dtype).movedim((rows, columns), (-2, -1))
    if ord in ("nuc", 2, -2):
        parts = torch.linalg.svdvals(x)
    else:
        parts = torch.linalg.vector_norm(x, 1, {1: -2, math.inf: -1}[abs(ord)])
    out = parts.sum(-1) if ord == "nuc" else parts.amax(-1) if ord > 0 else parts.amin(-1)
    return out.unsqueeze(dims[0]).unsqueeze(dims[1]) if keepdim else out


@rule("linalg.norm")
@planned
def linalg_norm(
    input: BatchedNested,
    ord: Any = None,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Any:
    if dim is not None:
        dim = dim if isinstance(dim, (tuple, list)) else (dim,)
    elif ord is not None:
        dim = tuple(range(input.ndim))
    if dim is not None and len(dim) not in (1, 2):
        raise Decline("the norm is neither of vectors nor of matrices")
    if ord is not None and (len(dim) == 2 or isinstance(ord, str)):
        return matrix_norm(input, ord, dim, keepdim, dtype=dtype)
    return vector_norm.decide(input, 2 if ord is None else ord, dim, keepdim, dtype=dtype)


@rule("norm")
@planned
def norm(
    input: BatchedNested,
    p: float | str | None = "fro",
    dim: Any = None,
    keepdim: bool = False,
    out: None = None,
    dtype: Any = None,
) -> Any:
    if not isinstance(p, str):
        return vector_norm.decide(input, 2 if p is None else p, dim, keepdim, dtype=dtype)
    if p == "fro" and (not isinstance(dim, (tuple, list)) or len(dim) <= 2):
        return vector_norm.decide(input, 2, dim, keepdim, dtype=dtype)
    dim = tuple(range(input.ndim)) if dim is None else dim
    return matrix_norm(input, p, dim, keepdim, dtype=dtype)


@rule("F.normalize")
def normalize(
    input: BatchedNested, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: None = None
) -> Tensor:
    require_shared(eps)
    length: Any = norm(input, p, dim, keepdim=True)
    return input.like(
        input.packed
        / Frame(input.run, input.dims, input.axes).place(length.like(length.packed.clamp_min(eps)))
    )


@rule("dist")
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    return vector_norm(batched(input - other), p)


@rule("torch.pairwise_distance")
def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    return vector_norm(batched(batched(x1 - x2) + eps), p, -1, keepdim)


def clamp_min_unseen(x: Tensor, least: float) -> Tensor:
    """`clamp_min`, but the backward pass treats it as the identity, as in torch's own op."""
    return torch.where(x < least, x - without_gradient(x) + least, x)


@rule("torch.cosine_similarity")
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    require_shared(eps)
    if x1.dtype != x2.dtype and not (x1.ndim and x2.ndim):
        raise Decline("a scalar has another dtype")
    frame = Frame.of([x1, x2])
    a, b = (frame.wrap(frame.fill(x)) for x in (x1, x2))
    dims = reduced_dims(a, dim)
    if dims and all_fixed(a, dims):
        op = lambda t, dim, keepdim: F.cosine_similarity(t, b.packed, dim[0], eps)
        return over_fixed(op, a, dims, False)
    dtype = torch.promote_types(a.dtype, b.dtype)
    if eps < 0 or not dtype.is_floating_point:
        raise Decline("eps is negative, or the operands are not floats")
    u, v = (x / clamp_min_unseen(vector_norm(cast(x, dtype), 2, dim, True), eps) for x in (a, b))
    return (u * v).sum(dim)


@rule("renorm")
def renorm(input: BatchedNested, p: float, dim: int, maxnorm: float) -> Tensor:
    require_shared(p, maxnorm)
    if input.ndim < 2 or not p > 0 or not maxnorm >= 0:
        raise Decline("the arguments are invalid")
    others = [d for d in range(input.ndim) if d != input.wrap_dim(dim)]
    length = vector_norm(cast(input, accumulation_dtype(input.dtype)), p, others, True)
    over = length.packed > maxnorm
    factor = (maxnorm / (length.packed.where(over, 1) + 1e-7)).where(over, 1)
    return input * length.like(factor.to(input.dtype.to_real()))
