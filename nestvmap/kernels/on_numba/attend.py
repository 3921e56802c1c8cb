"""Attention with one head's keys and values in cache, and the scores of ROWS queries at a time."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from torch import Tensor

from nestvmap.kernels import backend, dropout
from nestvmap.kernels.on_numba import simd
from nestvmap.kernels.on_numba.gemm import (
    Matrix,
    below,
    clear,
    copy,
    dense,
    fetch,
    flipped,
    gemm,
    pitch,
    rows_of,
)
from nestvmap.kernels.on_numba.pair import MAX_PANEL, ROWS, matrix_of
from nestvmap.kernels.on_numba.simd import LANES, first_lane, load, splat, store
from nestvmap.kernels.on_numba.team import (
    claim_rows,
    claim_scratch,
    claim_segments,
    helper,
    kernel,
    launch,
    longest,
    pending,
    strided,
    takes,
    unit_stride,
)
from nestvmap.kernels.thresholds import CPU

__all__ = ["attention", "attention_backward"]

_ABSENT = (0, 0, 0)  # a pair buffer, or noise, at address 0


@helper
def _softmax(row: int, visible: int, width: int) -> tuple[float, float]:
    """In place, with zeros from `visible` up to `width`. Gives the maximum and the divisor."""
    hidden = top = splat(-math.inf)
    for j in range(0, visible, LANES):
        top = simd.maximum(top, load(row + j, visible - j, hidden))
    top = simd.max_across(top)
    blind = first_lane(top) == -math.inf  # a query that sees no key gives zeros
    top, mass = splat(0) if blind else top, splat(0)
    for j in range(0, width, LANES):
        weights = simd.exp(load(row + j, visible - j, hidden) - top)
        store(row + j, LANES, weights)
        mass = mass + weights
    mass = splat(1) if blind else simd.sum_across(mass)
    factor = splat(1) / mass
    for j in range(0, width, LANES):
        store(row + j, LANES, simd.load_whole(row + j, hidden) * factor)
    return first_lane(top), first_lane(mass)


@helper
def _weights(
    p: Matrix, q: Matrix, keys: Matrix, bias: Matrix, size: Any, diagonal: int, stats: Matrix
) -> None:
    """Fill `p` for some queries. Query i sees the keys up to `diagonal + i`."""
    n, m, _ = size
    if bias[0]:
        copy(p, bias, n, m, 1.0)
    gemm(p, q, keys, size, bias[0] != 0)
    for i in range(n):
        top, mass = _softmax(p[0] + i * p[1], min(diagonal + i + 1, m), m)
        if stats[0]:
            simd.put(stats[0] + i * stats[1], top)
            simd.put(stats[0] + i * stats[1] + 1, math.log(mass))


@helper
def _drop(p: Matrix, n: int, m: int, drop: Any, row: int, head: int) -> None:
    """Dropout in place, on the weights of `n` queries from `row` on or on their gradients."""
    (noise, row_step, head_step), least, gain = drop
    for i in range(n if noise else 0):
        line, at = p[0] + i * p[1], noise + (row + i) * row_step + head * head_step
        for j in range(0, m, LANES):
            factors = simd.dropout_factors(at, j, least, gain)
            store(line + j, LANES, load(line + j, m - j, splat(0)) * factors)


@kernel
def _forward(queue: Any, qo: Any, ko: Any, po: Any, tensors: Any, bias: Any, options: Any) -> None:
    (q, k, v, out, stats), (group, d, dv, scale, causal, drop) = tensors, options
    scratch = claim_scratch(queue)
    while pending(queue):
        kv_head, segments, low, high = claim_rows(queue, qo)
        for s in segments:
            start, stop, m = max(qo[s], low), min(qo[s + 1], high), ko[s + 1] - ko[s]
            if start >= stop:
                continue
            keys = dense(scratch, pitch(m))
            p = below(keys, d)
            values = dense(below(p, ROWS)[0], dv)
            fetch(rows_of(k, ko[s], kv_head), m, d)
            fetch(rows_of(v, ko[s], kv_head), m, dv)
            fetch(rows_of(q, start, kv_head * group), stop - start, d)
            fetch(rows_of(out, start, kv_head * group), stop - start, dv)
            copy(keys, flipped(rows_of(k, ko[s], kv_head)), d, m, scale)
            copy(values, rows_of(v, ko[s], kv_head), m, dv, 1.0)
            for h in range(kv_head * group, (kv_head + 1) * group):
                for row in range(start, stop, ROWS):
                    n, diagonal = min(ROWS, stop - row), row - qo[s] if causal else m
                    seen, added = min(diagonal + n, m), matrix_of(bias, po[s], m, h)
                    added, terms = below(added, row - qo[s]), rows_of(stats, row, h)
                    _weights(p, rows_of(q, row, h), keys, added, (n, seen, d), diagonal, terms)
                    _drop(p, n, seen, drop, row, h)
                    gemm(rows_of(out, row, h), p, values, (n, dv, seen), False)


@helper
def _softmax_backward(ds: Matrix, p: Matrix, n: int, m: int) -> None:
    """In place, from the gradient of the weights to that of the scores."""
    zero = splat(0)
    for i in range(n):
        grads, weights, mean = ds[0] + i * ds[1], p[0] + i * p[1], zero
        for j in range(0, m, LANES):
            mean = simd.fma(load(weights + j, m - j, zero), load(grads + j, m - j, zero), mean)
        mean = simd.sum_across(mean)
        for j in range(0, m, LANES):
            centred = load(grads + j, m - j, zero) - mean
            store(grads + j, LANES, load(weights + j, m - j, zero) * centred)


@kernel
def _backward(
    queue: Any, qo: Any, ko: Any, po: Any, tensors: Any, pairs: Any, options: Any
) -> None:
    (grad, q, k, v, grad_q, grad_k, grad_v), (bias, grad_bias) = tensors, pairs
    group, d, dv, scale, causal, drop = options
    scratch = claim_scratch(queue)
    while pending(queue):
        kv_head, segments = claim_segments(queue, qo)
        for s in segments:
            m = ko[s + 1] - ko[s]
            keys = dense(scratch, pitch(m))
            values, p, ds = below(keys, d), below(keys, d + dv), below(keys, d + dv + ROWS)
            key_rows = dense(below(ds, ROWS)[0], d)
            key_sum = below(key_rows, m)
            value_sum = dense(below(key_sum, m)[0], dv)
            for x in (k, v, grad_k, grad_v):
                fetch(rows_of(x, ko[s], kv_head), m, min(d, dv))
            for x in (q, grad, grad_q):
                fetch(rows_of(x, qo[s], kv_head * group), qo[s + 1] - qo[s], min(d, dv))
            copy(key_rows, rows_of(k, ko[s], kv_head), m, d, scale)
            copy(keys, flipped(key_rows), d, m, 1.0)
            copy(values, flipped(rows_of(v, ko[s], kv_head)), dv, m, 1.0)
            clear(key_sum, 1, m * (d + dv))
            for h in range(kv_head * group, (kv_head + 1) * group):
                for row in range(qo[s], qo[s + 1], ROWS):
                    n, diagonal = min(ROWS, qo[s + 1] - row), row - qo[s] if causal else m
                    seen, added = min(diagonal + n, m), matrix_of(bias, po[s], m, h)
                    queries, grads = rows_of(q, row, h), rows_of(grad, row, h)
                    added = below(added, row - qo[s])
                    _weights(p, queries, keys, added, (n, seen, d), diagonal, dense(0, 0))
                    gemm(ds, grads, values, (n, seen, dv), False)
                    _drop(ds, n, seen, drop, row, h)
                    _softmax_backward(ds, p, n, seen)
                    _drop(p, n, seen, drop, row, h)
                    gemm(rows_of(grad_q, row, h), ds, key_rows, (n, d, seen), False)
                    gemm(key_sum, flipped(ds), queries, (seen, d, n), True)
                    gemm(value_sum, flipped(p), grads, (seen, dv, n), True)
                    if grad_bias[0]:
                        target = below(matrix_of(grad_bias, po[s], m, h), row - qo[s])
                        copy(target, ds, n, seen, 1.0)
            copy(rows_of(grad_k, ko[s], kv_head), key_sum, m, d, scale)
            copy(rows_of(grad_v, ko[s], kv_head), value_sum, m, dv, 1.0)


def _launch(
    compiled: Any, tensors: tuple[Tensor, ...], pairs: Any, scratch: int, *rest: Any
) -> None:
    q, v, noise, q_offsets, k_offsets, pair_offsets, scale, causal, dropout_p = rest
    # Without a bias the pair offsets only ever multiply zero strides.
    offsets = k_offsets.numpy(), (k_offsets if pair_offsets is None else pair_offsets).numpy()
    drop = _ABSENT if noise is None else strided(noise), *dropout.terms(dropout_p)
    options = q.shape[1] // v.shape[1], q.shape[2], v.shape[2], float(scale), causal, drop
    args = tuple(map(strided, tensors)), pairs, options
    launch(compiled, q_offsets, *offsets, *args, heads=v.shape[1], scratch=scratch)


def _flash_is_faster(q: Tensor, v: Tensor, bias: Any, noise: Any, *rest: Any) -> bool:
    """Whether most of the work is in examples so long that torch's kernel for each one wins."""
    q_offsets, k_offsets, _, _, causal = rest[:5]
    if bias is not None or noise is not None or q.shape[2] != v.shape[2] or backend.forced.get():
        return False
    n, m = (np.diff(offsets.numpy()).astype(float) for offsets in (q_offsets, k_offsets))
    long = np.minimum(n, m) > CPU.flash_rows * (2 if causal else 1)
    return (n * m)[long].sum() > (n * m).sum() * 0.75


def attention(q: Tensor, k: Tensor, v: Tensor, bias: Any, noise: Any, *rest: Any) -> Any:
    width = q.shape[2] + v.shape[2]
    if not takes(q, k, v, bias) or (m := longest(rest[1])) * width > MAX_PANEL:
        return NotImplemented
    if m > CPU.flash_rows and _flash_is_faster(q, v, bias, noise, *rest):
        return NotImplemented
    out, stats = q.new_empty(*q.shape[:2], v.shape[2]), q.new_empty(*q.shape[:2], 2)
    pairs, scratch = _ABSENT if bias is None else strided(bias), (m + 2 * LANES) * (width + ROWS)
    _launch(_forward, (q, k, v, out, stats), pairs, scratch, q, v, noise, *rest[:6])
    return out, stats


def attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Any, noise: Any, *saved: Any
) -> Any:
    width, rest, bias_grad = q.shape[2] + v.shape[2], saved[2:], saved[-1]
    if not takes(grad, q, k, v, bias) or (m := longest(rest[1])) * width > MAX_PANEL:
        return NotImplemented
    if m > CPU.flash_rows and _flash_is_faster(q, v, bias, noise, *rest):
        return NotImplemented
    grads = tuple(x.new_empty(x.shape) for x in (q, k, v))
    grad_bias = q.new_zeros(bias.shape[0] if bias_grad else 0, q.shape[1])
    pairs = _ABSENT if bias is None else strided(bias), strided(grad_bias) if bias_grad else _ABSENT
    tensors = unit_stride(grad), unit_stride(q), k, v, *grads
    _launch(
        _backward, tensors, pairs, (m + 2 * LANES) * (3 * width + 2 * ROWS), q, v, noise, *rest[:6]
    )
    return (*grads, grad_bias)
