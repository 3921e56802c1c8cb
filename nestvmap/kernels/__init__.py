"""Differentiable kernels on packed tensors and their offsets. `docs/kernels.md` describes them.

Offsets are trusted: int64, contiguous, on the values' device, from 0 up to the number of rows.
Operands share a dtype and may have any strides. Results are new contiguous tensors.
"""

from nestvmap.kernels.attend import attention
from nestvmap.kernels.backend import use_backend
from nestvmap.kernels.matmul import segment_matmul, segment_outer
from nestvmap.kernels.pair import pair_distance, pair_matmul, pair_product, pair_transpose
from nestvmap.kernels.segment import (
    from_padded,
    segment_amax,
    segment_amin,
    segment_broadcast,
    segment_cumsum,
    segment_log_softmax,
    segment_logsumexp,
    segment_max,
    segment_mean,
    segment_min,
    segment_softmax,
    segment_sum,
    to_padded,
)

__all__ = [
    "attention",
    "from_padded",
    "pair_distance",
    "pair_matmul",
    "pair_product",
    "pair_transpose",
    "segment_amax",
    "segment_amin",
    "segment_broadcast",
    "segment_cumsum",
    "segment_log_softmax",
    "segment_logsumexp",
    "segment_matmul",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_outer",
    "segment_softmax",
    "segment_sum",
    "to_padded",
    "use_backend",
]
