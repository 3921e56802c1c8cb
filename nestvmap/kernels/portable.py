"""What the kernels decompose to in an exported program: torch's own ops, on symbolic sizes.

A kernel with no function here decomposes to its reference.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.kernels import reference


def is_exported(x: Tensor) -> bool:
    """Whether `torch.export` is recording the ops on `x`, without Dynamo."""
    exporting = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
    return exporting and _torch.is_traced(x)


def exportable(library: Any, op: Any, eager: Any, decomposed: Callable[..., Any]) -> Any:
    """An overload of `op` for `torch.export` to record. It is `eager` until it is decomposed.

    torch decomposes a composite op wherever it traces one, so `op` itself cannot be one:
    `torch.compile` would lose its kernel.
    """
    name, bracket, rest = str(_torch.schema_of(op)).partition("::")[2].partition("(")
    library.define(f"{name}.exported{bracket}{rest}")

    def choose(first: Tensor, *rest: Any) -> Any:
        if isinstance(first, _torch.FunctionalTensor):  # as whatever decomposes a graph wraps it
            return decomposed(first, *rest)
        return (op if _torch.is_traced(first) else eager)(first, *rest)

    library.impl(f"{name}.exported", choose, "CompositeImplicitAutograd")
    return getattr(torch.ops.nestvmap, name).exported


def provided(valid: Tensor, x: Tensor) -> Tensor:
    """`x`, by way of an index that is out of range unless `valid`. ONNX drops assertions."""
    return x * x.new_ones(1).index_select(0, (~valid).to(x.device, torch.int64).view(1)).view(())


def _padded(values: Tensor, offsets: Tensor, length: int) -> Tensor:
    return reference.to_padded(values, offsets, length, 0)


def _longest(offsets: Tensor) -> Any:
    """At least 2, so that no op has to ask whether the size broadcasts."""
    longest = offsets.diff().max().clamp(min=2).item()
    _torch.check(longest >= 2)
    return longest


def _unpadded(padded: Tensor, offsets: Tensor, total: int) -> Tensor:
    return padded[reference.locate(offsets, total)]


def segment_cumsum(values: Tensor, offsets: Tensor, reverse: bool) -> Tensor:
    padded = _padded(values, offsets, _longest(offsets))
    sums = padded.flip(1).cumsum(1).flip(1) if reverse else padded.cumsum(1)
    return _unpadded(sums, offsets, values.shape[0]).to(values.dtype)


def segment_scan(values: Tensor, offsets: Tensor, op: str) -> Tensor:
    scanned = getattr(torch, op)(_padded(values, offsets, _longest(offsets)), 1)
    return _unpadded(scanned, offsets, values.shape[0]).to(values.dtype)


def segment_matmul(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    if not x.is_floating_point():
        return reference.segment_matmul(x, w, offsets)
    product = _padded(x, offsets, _longest(offsets)).transpose(1, 2) @ w
    return _unpadded(product.transpose(1, 2), offsets, x.shape[0])


def segment_outer(x: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
    if not x.is_floating_point():
        return reference.segment_outer(x, y, offsets)
    n = _longest(offsets)
    left, right = _padded(x, offsets, n).permute(0, 2, 3, 1), _padded(y, offsets, n).transpose(1, 2)
    return left @ right


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    noise: Tensor | None,
    q_offsets: Tensor,
    k_offsets: Tensor,
    pair_offsets: Any,
    scale: float,
    causal: bool,
    *rest: Any,
) -> tuple[Tensor, Tensor]:
    """The second result is for the backward kernel, which a decomposed program does not have."""
    if noise is not None:
        layout = q_offsets, k_offsets, pair_offsets
        return reference.attention(q, k, v, bias, noise, *layout, scale, causal, *rest)
    n, m, group = _longest(q_offsets), _longest(k_offsets), q.shape[1] // max(k.shape[1], 1)
    rows, columns = torch.arange(n, device=q.device)[:, None], torch.arange(m, device=q.device)
    keys = k_offsets.diff()[:, None, None]
    seen = (columns < keys) & (columns <= rows) if causal else columns < keys
    mask = seen[:, None]  # (B, 1, n or 1, m)
    if bias is not None:
        real = seen & (rows < q_offsets.diff()[:, None, None])
        places = (pair_offsets[:-1, None, None] + rows * keys + columns).where(real, bias.shape[0])
        mask = F.pad(bias.to(q.dtype), (0, 0, 0, 1), value=-torch.inf)[places].permute(0, 3, 1, 2)
    if group > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    operands = _padded(q, q_offsets, n), _padded(k, k_offsets, m), _padded(v, k_offsets, m)
    query, key, value = (x.transpose(1, 2) for x in operands)
    out = F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    sees = (mask if bias is None else mask != -torch.inf).any(3, keepdim=True)
    out = _unpadded(out.where(sees, 0).transpose(1, 2), q_offsets, q.shape[0])
    return out, q.new_zeros(*q.shape[:2], 2, dtype=torch.promote_types(q.dtype, torch.float32))
