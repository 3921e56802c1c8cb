"""Flash attention over packed rows. The backward pass is one kernel for q and one for k and v."""

# mypy: allow-untyped-defs
from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nestvmap.kernels import dropout
from nestvmap.kernels.on_triton import grid
from nestvmap.kernels.on_triton.grid import (
    block_at,
    extent,
    load_rows,
    program,
    store_rows,
    strided,
    takes,
    tile,
)

__all__ = ["attention", "attention_backward", "takes_attention"]

_MAX_HEAD_DIM = 256
_INF = tl.constexpr(float("inf"))
_STRIDE = tl.constexpr(dropout.STRIDE)
(_SHIFT_1, _FACTOR_1), (_SHIFT_2, _FACTOR_2) = (map(tl.constexpr, each) for each in dropout.ROUNDS)


@triton.jit
def _pairs(offsets, example, i, j, m):
    return tl.load(offsets[2] + example) + i.to(tl.int64) * m + j


@triton.jit
def _scores(products, bias, offsets, example, head, i, j, n, m, scale, CAUSAL: tl.constexpr):
    """-inf where query `i` does not see key `j`. The two broadcast against each other."""
    scores, visible = products * scale, (i < n) & (j < m)
    if CAUSAL:
        visible &= j <= i
    if bias is not None:
        at = bias[0] + _pairs(offsets, example, i, j, m) * bias[1] + head * bias[2]
        scores += tl.load(at, visible, 0.0).to(tl.float32)
    return tl.where(visible, scores, -_INF)


@triton.jit
def _factors(drop, rows, inside, j):
    """`dropout.factors` for these places in the noise and keys `j`, which broadcast."""
    x = tl.load(drop[0] + rows, inside, 0) + j.to(tl.int32) * _STRIDE
    x = (x ^ (x >> _SHIFT_1)) * _FACTOR_1
    x = (x ^ (x >> _SHIFT_2)) * _FACTOR_2
    return tl.where(x >= drop[1], drop[2], 0.0)


@triton.jit
def _locate(offsets, count, slot, BLOCK: tl.constexpr, ALONG: tl.constexpr):
    """The example and first position of a block of queries (0) or keys (1), and both extents."""
    example, first = block_at(offsets[ALONG], count, slot, BLOCK)
    q_start, n = extent(offsets[0], example)
    k_start, m = extent(offsets[1], example)
    return example, first.to(tl.int32), q_start, n.to(tl.int32), k_start, m.to(tl.int32)


@grid.kernel
def _forward(
    out, stats, q, k, v, bias, drop, offsets, count, heads, group, d, dv, scale,
    CAUSAL: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
    D: tl.constexpr, DV: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    slot, head = program(heads)
    example, first, q_start, n, k_start, m = _locate(offsets, count, slot, OWN, 0)
    if first >= n:
        return
    i, ds, dvs = first + tl.arange(0, OWN), tl.arange(0, D), tl.arange(0, DV)
    queries = load_rows(q, q_start, head, i, n, ds, d)
    top, mass = tl.full((OWN,), -_INF, tl.float32), tl.zeros((OWN,), tl.float32)
    result = tl.zeros((OWN, DV), tl.float32)
    for done in range(0, tl.minimum(first + OWN, m) if CAUSAL else m, STEP):
        j = done + tl.arange(0, STEP)
        keys = load_rows(k, k_start, head // group, j, m, ds, d)
        scores = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
        scores = _scores(
            scores, bias, offsets, example, head, i[:, None], j[None, :], n, m, scale, CAUSAL
        )
        new_top = tl.maximum(top, tl.max(scores, 1))
        shift = tl.where(new_top == -_INF, 0.0, new_top)
        weights, decay = tl.exp(scores - shift[:, None]), tl.exp(top - shift)
        top, mass = new_top, mass * decay + tl.sum(weights, 1)
        if drop is not None:
            rows = (q_start + i[:, None]) * heads + head
            weights *= _factors(drop, rows, i[:, None] < n, j[None, :])
        values = load_rows(v, k_start, head // group, j, m, dvs, dv)
        result *= decay[:, None]
        result = tl.dot(weights.to(values.dtype), values, result, input_precision=PRECISION)
    blind = mass == 0  # a query that sees no key gives zeros
    top, mass = tl.where(blind, 0.0, top), tl.where(blind, 1.0, mass)
    store_rows(out, result / mass[:, None], q_start, head, heads, i, n, dvs, dv)
    stats += ((q_start + i) * heads + head) * 2
    tl.store(stats, top, i < n)
    tl.store(stats + 1, tl.log(mass), i < n)


@grid.kernel
def _backward_queries(
    grad_q, grad_bias, means, out, grad, stats, q, k, v, bias, drop, offsets, count, heads, group,
    d, dv, scale, CAUSAL: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
    D: tl.constexpr, DV: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Also writes `means`: each query's mean gradient of its weights, which the keys need."""
    slot, head = program(heads)
    example, first, q_start, n, k_start, m = _locate(offsets, count, slot, OWN, 0)
    if first >= n:
        return
    i, ds, dvs = first + tl.arange(0, OWN), tl.arange(0, D), tl.arange(0, DV)
    queries = load_rows(q, q_start, head, i, n, ds, d)
    grads = load_rows(grad, q_start, head, i, n, dvs, dv)
    mean = tl.sum(load_rows(out, q_start, head, i, n, dvs, dv).to(tl.float32) * grads, 1)
    rows = (q_start + i) * heads + head
    tl.store(means + rows, mean, i < n)
    top, log_mass = tl.load(stats + 2 * rows, i < n, 0.0), tl.load(stats + 2 * rows + 1, i < n, 0.0)
    result = tl.zeros((OWN, D), tl.float32)
    for done in range(0, tl.minimum(first + OWN, m) if CAUSAL else m, STEP):
        j = done + tl.arange(0, STEP)
        keys = load_rows(k, k_start, head // group, j, m, ds, d)
        values = load_rows(v, k_start, head // group, j, m, dvs, dv)
        scores = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
        scores = _scores(
            scores, bias, offsets, example, head, i[:, None], j[None, :], n, m, scale, CAUSAL
        )
        grad_scores = tl.dot(grads, tl.trans(values), input_precision=PRECISION)
        if drop is not None:
            grad_scores *= _factors(drop, rows[:, None], i[:, None] < n, j[None, :])
        grad_scores -= mean[:, None]
        grad_scores *= tl.exp(scores - top[:, None] - log_mass[:, None])
        if grad_bias is not None:
            at = grad_bias + _pairs(offsets, example, i[:, None], j[None, :], m) * heads + head
            tl.store(at, grad_scores, (i[:, None] < n) & (j[None, :] < m))
        result = tl.dot(grad_scores.to(keys.dtype), keys, result, input_precision=PRECISION)
    store_rows(grad_q, result * scale, q_start, head, heads, i, n, ds, d)


@grid.kernel
def _backward_keys(
    grad_k, grad_v, means, grad, stats, q, k, v, bias, drop, offsets, count, heads, group, d, dv,
    scale, CAUSAL: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
    D: tl.constexpr, DV: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Tiles here are (keys, queries)."""
    slot, kv_head = program(heads // group)
    example, first, q_start, n, k_start, m = _locate(offsets, count, slot, OWN, 1)
    if first >= m:
        return
    j, ds, dvs = first + tl.arange(0, OWN), tl.arange(0, D), tl.arange(0, DV)
    keys = load_rows(k, k_start, kv_head, j, m, ds, d)
    values = load_rows(v, k_start, kv_head, j, m, dvs, dv)
    key_sum, value_sum = tl.zeros((OWN, D), tl.float32), tl.zeros((OWN, DV), tl.float32)
    for member in range(group):
        head = kv_head * group + member
        for done in range(first if CAUSAL else 0, n, STEP):
            i = done + tl.arange(0, STEP)
            rows = (q_start + i) * heads + head
            queries = load_rows(q, q_start, head, i, n, ds, d)
            grads = load_rows(grad, q_start, head, i, n, dvs, dv)
            scores = tl.dot(keys, tl.trans(queries), input_precision=PRECISION)
            scores = _scores(
                scores, bias, offsets, example, head, i[None, :], j[:, None], n, m, scale, CAUSAL
            )
            scores -= tl.load(stats + 2 * rows, i < n, 0.0)[None, :]
            weights = tl.exp(scores - tl.load(stats + 2 * rows + 1, i < n, 0.0)[None, :])
            kept = weights
            if drop is not None:
                kept *= _factors(drop, rows[None, :], i[None, :] < n, j[:, None])
            value_sum = tl.dot(kept.to(grads.dtype), grads, value_sum, input_precision=PRECISION)
            grad_scores = tl.dot(values, tl.trans(grads), input_precision=PRECISION) * kept
            grad_scores -= weights * tl.load(means + rows, i < n, 0.0)[None, :]
            key_sum = tl.dot(
                grad_scores.to(queries.dtype), queries, key_sum, input_precision=PRECISION
            )
    store_rows(grad_k, key_sum * scale, k_start, kv_head, heads // group, j, m, ds, d)
    store_rows(grad_v, value_sum, k_start, kv_head, heads // group, j, m, dvs, dv)


def _tiles(q: Tensor, v: Tensor, bias: Tensor | None, backward: bool) -> dict[str, Any]:
    """A program keeps OWN rows and streams STEP rows of the other side past them.

    The sizes are those that fit in registers. A bias takes two per score for its address.
    """
    d, dv = (tile(x.shape[2], _MAX_HEAD_DIM, 16) for x in (q, v))
    width = max(d, dv) * (2 if backward else 1)
    options = {"D": d, "DV": dv, "num_stages": 2}
    if q.dtype == torch.float32:
        own, step, warps = 32 if width <= 64 else 16, 16, 4 if width <= 64 else 8
    else:
        own, warps = 64 if width <= (256 if bias is None else 64) else 32, 4 if width <= 128 else 8
        step = 32 if bias is None and width <= (64 if backward else 256) else 16
        options["maxnreg"] = 255  # or the assembler spills a few registers to fit one more block
    return {"OWN": own, "STEP": step, "num_warps": warps, **options}


def _arguments(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, noise: Tensor | None, *rest: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What all three kernels end with."""
    q_offsets, k_offsets, pair_offsets, scale, causal, dropout_p = rest[:6]
    offsets = q_offsets, k_offsets, k_offsets if bias is None else pair_offsets
    sizes = q_offsets.shape[0] - 1, q.shape[1], q.shape[1] // k.shape[1], q.shape[2], v.shape[2]
    added = None if bias is None else (bias, *bias.stride())
    drop = None if noise is None else (noise.contiguous(), *dropout.terms(dropout_p))
    args = strided(q), strided(k), strided(v), added, drop, offsets, *sizes, scale
    return args, {"CAUSAL": causal, "PRECISION": grid.precision()}


def takes_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, *rest: Any) -> bool:
    return takes(q, k, v, bias) and max(q.shape[2], v.shape[2]) <= _MAX_HEAD_DIM


def attention(q: Tensor, k: Tensor, v: Tensor, bias: Any, noise: Any, *rest: Any) -> Any:
    if not takes_attention(q, k, v, bias):
        return NotImplemented
    (total, heads, _), tiles = q.shape, _tiles(q, v, bias, backward=False)
    out = q.new_empty(total, heads, v.shape[2])
    stats = q.new_empty(total, heads, 2, dtype=torch.float32)
    args, options = _arguments(q, k, v, bias, noise, *rest)
    programs = grid.slots(rest[0], total, tiles["OWN"]) * heads
    grid.launch(_forward, programs, out, stats, *args, **options, **tiles)
    return out, stats


def attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Any, noise: Any, *rest: Any
) -> Any:
    out, stats, q_offsets, k_offsets, *_, bias_grad = rest
    if not takes_attention(q, k, v, bias):
        return NotImplemented
    grad_bias = bias.new_zeros(bias.shape) if bias_grad else q.new_empty(0, q.shape[1])
    grad_q, grad_k, grad_v = (x.new_empty(x.shape) for x in (q, k, v))
    means, tiles = stats.new_empty(q.shape[:2]), _tiles(q, v, bias, backward=True)
    args, options = _arguments(q, k, v, bias, noise, *rest[2:])
    args, options = (strided(grad), stats.contiguous(), *args), options | tiles
    programs = grid.slots(q_offsets, q.shape[0], tiles["OWN"]) * q.shape[1]
    results = grad_q, grad_bias if bias_grad else None, means
    grid.launch(_backward_queries, programs, *results, strided(out), *args, **options)
    programs = grid.slots(k_offsets, k.shape[0], tiles["OWN"]) * k.shape[1]
    grid.launch(_backward_keys, programs, grad_k, grad_v, means, *args, **options)
    return grad_q, grad_k, grad_v, grad_bias
