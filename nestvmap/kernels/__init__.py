"""Differentiable kernels on packed tensors and their offsets."""

import contextlib

from nestvmap.kernels import reference as _r
from nestvmap.kernels.reference import (
    from_padded,
    pair_distance,
    pair_product,
    pair_transpose,
    segment_broadcast,
    segment_logsumexp,
    segment_matmul,
    segment_mean,
    segment_outer,
    segment_sum,
)


def segment_max(values, offsets):
    return _r.segment_arg_extreme(values, offsets, True)


def segment_min(values, offsets):
    return _r.segment_arg_extreme(values, offsets, False)


def segment_amax(values, offsets):
    return _r.segment_extreme(values, offsets, True)


def segment_amin(values, offsets):
    return _r.segment_extreme(values, offsets, False)


def segment_softmax(values, offsets):
    return _r.segment_softmax(values, offsets, False)


def segment_log_softmax(values, offsets):
    return _r.segment_softmax(values, offsets, True)


def segment_cumsum(values, offsets, reverse=False):
    return _r.segment_cumsum(values, offsets, reverse)


def to_padded(values, offsets, length, fill=0):
    return _r.to_padded(values, offsets, length, fill)


def pair_matmul(p, y, x_offsets, y_offsets, pair_offsets, total, transposed=False):
    return _r.pair_matmul(p, y, x_offsets, y_offsets, pair_offsets, total, transposed)


def attention(q, k, v, q_offsets, k_offsets, *, scale, causal=False, bias=None, pair_offsets=None, max_q=None, max_k=None):
    return _r.attention(q, k, v, bias, q_offsets, k_offsets, scale, causal)


def use_backend(name):
    return contextlib.nullcontext()
