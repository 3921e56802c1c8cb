"""Scaled dot-product attention."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from nestvmap import kernels
from nestvmap.batching.registry import rule
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import require_same


@rule("F.scaled_dot_product_attention")
def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Tensor:
    q, k, v = query, key, value
    if attn_mask is not None or dropout_p or any(t.axes != (q.ndim - 2,) for t in (q, k, v)):
        raise Decline("not the plain case")
    if not q.dims[:-2] == k.dims[:-2] == v.dims[:-2]:
        raise Decline("not the plain case")
    require_same(k.dims[-2], v.dims[-2])
    heads = [t.packed.unsqueeze(1).flatten(1, -2) for t in (q, k, v)]
    out = kernels.attention(
        *heads,
        q.grid.offsets(q.device),
        k.grid.offsets(q.device),
        scale=q.dims[-1] ** -0.5 if scale is None else scale,
        causal=bool(is_causal),
    )
    return q.like(out.reshape(*q.packed.shape[:-1], v.dims[-1]))
