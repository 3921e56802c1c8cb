"""Attention over buckets: torch's flash kernel on the CPU, else a block of queries at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.kernels import dropout
from nestvmap.kernels.on_torch.buckets import Bucket, Placement, buckets, calls_pay, lengths_in
from nestvmap.kernels.reference import at_least_float
from nestvmap.kernels.thresholds import ACCELERATOR, CPU

__all__ = ["attention", "attention_backward"]

_QUERIES = 128

Dropout = Callable[[slice, Tensor], Tensor | None]  # the factors on a block of queries' weights


def _has_flash(q: Tensor, v: Tensor, noise: Tensor | None) -> bool:
    return q.is_cpu and q.shape[2] == v.shape[2] and noise is None


def _buckets(q: Tensor, quadratic: bool, *offsets: Tensor) -> Iterator[Bucket]:
    _, heads, d = q.shape
    return buckets(lambda n, m: heads * ((n + m) * d + n * m * quadratic), *offsets)


def _readable(dense: Tensor) -> Tensor:
    """(b, n, H, D), with rows that the flash kernel can read."""
    if dense.stride(3) != 1 or dense.stride(1) < dense.shape[3]:
        return dense.clone(memory_format=torch.contiguous_format)
    return dense


def _by_head(window: Placement, values: Tensor) -> Tensor:
    """(T, H, D) -> (b, H, n, D)."""
    return _readable(window.take(values)).transpose(1, 2)


def _mask(keys: Placement, pairs: Placement | None, bias: Any, dtype: torch.dtype) -> Tensor | None:
    """What is added to the scores: (b, H or 1, n or 1, m)."""
    if pairs is not None:
        bias = bias[:, :1] if bias.stride(1) == 0 else bias
        bias = pairs.take(bias).permute(0, 3, 1, 2).to(dtype).contiguous()
    if keys.padding is None:
        return bias
    if bias is None:
        bias = torch.zeros((), dtype=dtype, device=keys.padding.device)
    return torch.where(keys.padding[:, None, None], -torch.inf, bias)


def _weights(
    q: Tensor, k: Tensor, mask: Tensor | None, scale: float, causal: bool
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Blocks of queries, with their attention weights and the two terms of their logsumexp."""
    per_query = q.shape[0] * q.shape[1] * k.shape[2]
    step = _QUERIES if q.is_cpu else max(ACCELERATOR.bucket_elements // per_query, _QUERIES)
    for start in range(0, q.shape[2], step):
        block = slice(start, start + step)
        scores = (q[:, :, block] @ k.mT).mul_(scale)
        if mask is not None:
            scores += mask if mask.shape[2] == 1 else mask[:, :, block]
        if causal:
            future = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device)
            scores.masked_fill_(future.triu_(start + 1), -torch.inf)
        top = scores.amax(3, keepdim=True)
        blind = top == -torch.inf
        mass = scores.sub_(top.masked_fill_(blind, 0)).exp_().sum(3, keepdim=True)
        yield block, scores.div_(mass.masked_fill_(blind, 1)), torch.cat([top, mass.log()], 3)


def _dropout(queries: Placement, noise: Tensor | None, p: float) -> Dropout:
    if noise is None:
        return lambda block, weights: None
    dense = queries.take(noise).transpose(1, 2)[..., None]

    def factors(block: slice, weights: Tensor) -> Tensor:
        positions = torch.arange(weights.shape[3], device=weights.device)
        return dropout.factors(dense[:, :, block].contiguous(), positions, p, weights.dtype)

    return factors


def _times(x: Tensor, factors: Tensor | None) -> Tensor:
    return x if factors is None else x.mul_(factors)


def _ungroup(x: Tensor, heads: int) -> Tensor:
    x = at_least_float(x)
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def _each_example(
    q: Tensor, k: Tensor, v: Tensor, bias: Any, ns: list[int], ms: list[int], **options: Any
) -> tuple[Tensor, Tensor]:
    """A call of the flash kernel on each example's rows, none of which may be empty."""
    parts = [
        _readable(x[None]).transpose(1, 2).split_with_sizes(sizes, 2)
        for x, sizes in ((q, ns), (k, ms), (v, ms))
    ]
    masks: list[Any] = [None] * len(ns)
    if bias is not None:
        bias = (bias[:, :1] if bias.stride(1) == 0 else bias).to(
            torch.promote_types(q.dtype, torch.float32)
        )
        lines = bias.T.contiguous().split_with_sizes([n * m for n, m in zip(ns, ms)], 1)
        masks = [line.view(1, -1, n, m) for line, n, m in zip(lines, ns, ms)]
    flash = _torch.cpu_flash_attention
    results = [flash(*x, attn_mask=mask, **options) for *x, mask in zip(*parts, masks)]
    out, lse = (torch.cat([x.transpose(1, 2) for x in column], 1)[0] for column in zip(*results))
    return out, torch.constant_pad_nd(lse[..., None], (0, 1))


@functools.lru_cache(8)
def _blocks(ns: tuple[int, ...], ms: tuple[int, ...], causal: bool, dtype: torch.dtype) -> Any:
    """Which queries and keys are of one example, and the mask that leaves only those."""
    full = [torch.ones(n, m, dtype=torch.bool, device="cpu") for n, m in zip(ns, ms)]
    pairs = torch.block_diag(*full)
    seen = torch.block_diag(*map(Tensor.tril, full)) if causal else pairs
    return pairs, torch.full_like(seen, -torch.inf, dtype=dtype).masked_fill_(seen, 0)


def _as_one_example(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Any,
    ns: list[int],
    ms: list[int],
    scale: float,
    causal: bool,
) -> tuple[Tensor, Tensor] | None:
    """One call on all rows. None if an infinity or a NaN may have got past the mask."""
    pairs, mask = _blocks(tuple(ns), tuple(ms), causal, torch.promote_types(q.dtype, torch.float32))
    if bias is not None:
        bias = (bias[:, :1] if bias.stride(1) == 0 else bias).to(mask.dtype)
        placed = mask.expand(1, bias.shape[1], -1, -1).masked_scatter(pairs, bias.T)
        mask = placed + mask if causal else placed
    a, b, c = (_readable(x[None]).transpose(1, 2) for x in (q, k, v))
    out, lse = _torch.cpu_flash_attention(a, b, c, attn_mask=mask, scale=scale)
    if not math.isfinite(out.sum()):
        return None
    return out[0].transpose(0, 1), torch.constant_pad_nd(lse.permute(2, 1, 0), (0, 1))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    noise: Tensor | None,
    q_offsets: Tensor,
    k_offsets: Tensor,
    pair_offsets: Tensor,
    scale: float,
    causal: bool,
    dropout_p: float,
    *bounds: int | None,
) -> tuple[Tensor, Tensor]:
    (total, heads, _), flash = q.shape, _has_flash(q, v, noise)
    if flash and calls_pay(q_offsets, q.numel(), CPU.own_bucket_elements // 2):
        ns, ms = lengths_in(q_offsets), lengths_in(k_offsets)
        if all(ns) and all(ms):
            tiny = len(ns) > 1 and q.numel() * k.shape[0] <= CPU.one_call_multiplications
            if tiny and (result := _as_one_example(q, k, v, bias, ns, ms, scale, causal)):
                return result
            return _each_example(q, k, v, bias, ns, ms, is_causal=causal, scale=scale)
    out = q.new_zeros(total + 1, heads, v.shape[2])
    stats = q.new_zeros(total + 1, heads, 2, dtype=torch.promote_types(q.dtype, torch.float32))
    for bucket in _buckets(q, bias is not None or not flash, q_offsets, k_offsets):
        queries = bucket.rows(0)
        keys = queries if k_offsets is q_offsets else bucket.rows(1)
        mask = _mask(keys, None if bias is None else bucket.pairs(pair_offsets), bias, stats.dtype)
        a, b, c = _by_head(queries, q), _by_head(keys, k), _by_head(keys, v)
        if flash:
            mixed, lse = _torch.cpu_flash_attention(
                a, b, c, is_causal=causal, attn_mask=mask, scale=scale
            )
            queries.put(stats[..., 0], lse.transpose(1, 2))
        else:
            a, b, c = (_ungroup(x, heads) for x in (a, b, c))
            drop, weights = _dropout(queries, noise, dropout_p), _weights(a, b, mask, scale, causal)
            blocks = [(_times(p, drop(block, p)) @ c, terms) for block, p, terms in weights]
            mixed, terms = (torch.cat(parts, 2) for parts in zip(*blocks))
            queries.put(stats, terms.transpose(1, 2))
        queries.put(out, mixed.transpose(1, 2))
    return out[:-1], stats[:-1]


def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    noise: Tensor | None,
    out: Tensor,
    stats: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    pair_offsets: Tensor,
    scale: float,
    causal: bool,
    dropout_p: float,
    max_q: int | None,
    max_k: int | None,
    bias_grad: bool,
) -> tuple[Tensor, ...]:
    flash, lse = _has_flash(q, v, noise) and bias is None, stats.sum(2)
    results = [x.new_zeros(x.shape[0] + 1, *x.shape[1:]) for x in (q, k, v)]
    like = bias if bias is not None and bias_grad else q[:0]
    grad_bias = like.new_empty(like.shape[0] + 1, q.shape[1])
    for bucket in _buckets(q, not flash, q_offsets, k_offsets):
        queries = bucket.rows(0)
        keys = queries if k_offsets is q_offsets else bucket.rows(1)
        pairs = None if bias is None else bucket.pairs(pair_offsets)
        mask = _mask(keys, pairs, bias, stats.dtype)
        dense = [_by_head(*pair) for pair in zip((queries, queries, keys, keys), (grad, q, k, v))]
        if flash:
            saved = _by_head(queries, out), queries.take(lse).transpose(1, 2)
            grads = _torch.cpu_flash_attention_backward(
                *dense, *saved, 0.0, causal, attn_mask=mask, scale=scale
            )
        else:
            drop = _dropout(queries, noise, dropout_p)
            *grads, scores = _blockwise_backward(dense, mask, scale, causal, drop, bias_grad)
            if pairs is not None and bias_grad:
                pairs.put(grad_bias, torch.cat(scores, 2).permute(0, 2, 3, 1))
        for window, result, part in zip((queries, keys, keys), results, grads):
            window.put(result, part.transpose(1, 2))
    return tuple(result[:-1] for result in (*results, grad_bias))


def _blockwise_backward(
    dense: list[Tensor],
    mask: Tensor | None,
    scale: float,
    causal: bool,
    drop: Dropout,
    keep_scores: bool,
) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
    """From grad, q, k and v: the gradients of q, k and v, and of each block of scores."""
    grad, q, k, v = (_ungroup(x, dense[0].shape[1]) for x in dense)
    dq, dk, dv, scores = q.new_empty(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape), []
    for block, p, _ in _weights(q, k, mask, scale, causal):
        kept = p if (factors := drop(block, p)) is None else factors.mul_(p)
        dv += kept.mT @ grad[:, :, block]
        ds = (grad[:, :, block] @ v.mT).mul_(kept)
        ds.addcmul_(p, ds.sum(3, keepdim=True), value=-1)
        dq[:, :, block] = ds @ k
        dk += ds.mT @ q[:, :, block]
        if keep_scores:
            scores.append(ds)
    dk, dv = (x.unflatten(1, (dense[2].shape[1], -1)).sum(2) for x in (dk, dv))
    return dq.mul_(scale), dk.mul_(scale), dv, scores
