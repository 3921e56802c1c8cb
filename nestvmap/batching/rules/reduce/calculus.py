"""Numerical integration and differentiation along a dim."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.layout import batched
from nestvmap.batching.registry import decomposition
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size, require_same
from nestvmap.batching.toolkit.checks import decline_below
from nestvmap.batching.toolkit.dtypes import is_inexact


def _strips(y: Tensor, x: Tensor | None, dx: Any, dim: int) -> Tensor:
    """Twice the area between each two neighbours along `dim`, which is moved last."""
    if y.dtype == torch.bool or (x is not None and x.dtype == torch.bool):
        raise Decline("the input is boolean")
    y = y.movedim(dim, -1)
    if x is not None:
        if x.ndim == 1:
            require_same(x.shape[0], y.shape[-1])
        else:
            x = x[(None,) * (y.ndim - x.ndim)].movedim(dim, -1)
        dx = x[..., 1:] - x[..., :-1]
    return (y[..., :-1] + y[..., 1:]) * dx


def _from_right(y: Tensor, x: Tensor | None, dim: int) -> int:
    if not y.ndim or (x is not None and not 0 < x.ndim <= y.ndim):
        raise Decline("the ranks do not fit")
    return batched(y).wrap_dim(dim) - y.ndim


@decomposition("trapezoid trapz")
def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: Any = 1, dim: int = -1) -> Tensor:
    dim = _from_right(y, x, dim)
    if not is_inexact(y.dtype) or (x is not None and x.dtype != y.dtype):
        decline_below(1, [batched(y).dims[dim + y.ndim]], "an empty example keeps its dtype")
    if x is None and y.dtype != torch.bool:  # torch's formula: neighbours may overflow if added
        y = y.movedim(dim, -1)
        return (y.sum(-1) - (y[..., :1] + y[..., -1:]).sum(-1, dtype=y.dtype) * 0.5) * dx
    return _strips(y, x, dx, dim).sum(-1) / 2.0


@decomposition("cumulative_trapezoid")
def cumulative_trapezoid(
    y: Tensor, x: Tensor | None = None, *, dx: Any = 1, dim: int = -1
) -> Tensor:
    dim = _from_right(y, x, dim)
    return (_strips(y, x, dx, dim).cumsum(-1) / 2.0).movedim(-1, dim)


def _slope(y: Tensor, spacing: Any, edge_order: int) -> Tensor:
    """The derivative along the last dim, given a step or the coordinates."""
    n = y.shape[-1]
    if type(n) is Size:
        n.require_at_least(edge_order + 1, "an example is too short")
    elif n <= edge_order:
        raise Decline("the dim is too short")
    rise = y[..., 1:] - y[..., :-1]
    if isinstance(spacing, Tensor) and spacing.ndim:
        (length,) = spacing.shape
        require_same(length, n)
        step = spacing[1:] - spacing[:-1]
        before, after = step[:-1], step[1:]
        share = before / (before + after)
        shares = share[:1], 1 - share[-1:]
        slope = rise / step
    else:
        share, shares, slope = 0.5, (0.5, 0.5), rise / spacing  # type: ignore[assignment]
    bend = slope[..., 1:] - slope[..., :-1]
    inner, first, last = slope[..., :-1] + share * bend, slope[..., :1], slope[..., -1:]
    if not isinstance(share, Tensor):  # without the middle value, which may not be finite
        inner = (y[..., 2:] - y[..., :-2]) / spacing / 2
    if edge_order == 2:
        first, last = first - shares[0] * bend[..., :1], last + shares[1] * bend[..., -1:]
    return torch.cat([first, inner, last], -1)


@decomposition("torch.gradient")
def gradient(
    input: Tensor, *, spacing: Any = None, dim: Any = None, edge_order: int = 1
) -> tuple[Tensor, ...]:
    dims = range(input.ndim) if dim is None else (dim,) if isinstance(dim, int) else dim
    dims = [batched(input).wrap_dim(d) for d in dims]
    if edge_order not in (1, 2) or not is_inexact(input.dtype) or len(set(dims)) < len(dims):
        raise Decline("the arguments are not supported")
    if not isinstance(spacing, (tuple, list)):
        spacing = [1 if spacing is None else spacing] * len(dims)
    if len({isinstance(step, Tensor) for step in spacing}) > 1:
        raise Decline("the spacings mix numbers and tensors")
    return tuple(
        _slope(input.movedim(d, -1), step, edge_order).movedim(-1, d)
        for d, step in zip(dims, spacing, strict=True)
    )
