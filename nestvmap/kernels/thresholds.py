"""When a call for each example or group beats one batched call, and the count of such calls.

One batched call often needs an index for every element, or padding. Once examples are large, that
costs more than calling torch's own op on each. Every such switch takes its number from here.
"""

from __future__ import annotations

import functools
import threading
from dataclasses import dataclass

import torch


@dataclass(slots=True)
class Thresholds:
    """The switches for one kind of device. A size is a mean over the examples."""

    # Convolution, pooling, resampling, stft, and cropping, padding or reducing images get a call
    # for each example when gathering one example would cost more than `call_cost`.
    call_cost: int = 2**16  # one more call of a torch op, in gathered numbers
    index_cost: int = 32  # building and following one index, in gathered numbers
    convolution_calls: int = 2  # a convolution takes as long to start as this many other ops
    stft_calls: int = 4  # torch.stft pads, frames, multiplies and transforms
    varying_window_cost: int = 4  # an element of a window of varying width, in fixed-width ones

    # An FFT along a ragged dim gets a call for each distinct length.
    fft_elements_per_length: int = 1024
    # Lines with ties get a call for each length, at any size, to match torch's choice among them.
    redo_ties: bool = True
    # Sorts, scans, solvers and ctc_loss pad into several blocks, with a call each, rather than one.
    padding_elements: int = 2**15

    # MKL on AMD processors copies the right-hand matrix of a product before it starts. So a few
    # rows times a large weight are computed transposed, once a pass's weights exceed the cache.
    thin_rows: int = 8
    thin_weight_elements: int = 2**18
    thin_after_bytes: int = 2**25

    # The `torch` kernels, attention among them, make a call for each bucket of similar examples.
    one_bucket_elements: int = 2**17  # a padded batch up to this size is a single bucket
    bucket_elements: int = 2**19  # the largest bucket; on the CPU it stays in cache
    own_bucket_elements: int = 2**15  # an example this large has a bucket to itself
    narrow_pairs: int = 2**13  # pair_product and pair_distance of a few columns use buckets
    pair_matmul_multiplications: int = 2**18  # pair_matmul uses buckets (off the CPU, always)

    # These kernels make a call for each example. Only the CPU has such a path.
    few_calls: int = 8  # this many calls cost less than building an index does
    segment_elements: int = 2**11  # reductions, scans and sorts within a segment
    product_pairs: int = 256  # pair_product
    one_call_multiplications: int = 2**17  # attention up to this size is one masked call instead
    matmul_multiplications: int = 2048  # pair_compose
    flash_rows: int = 256  # Numba hands attention over to torch's flash kernel


CUDA_GRID = 2**16 - 1  # the largest batch, and the most heads, of torch's fused attention

CPU = Thresholds()
_HOST = torch.device("cpu")  # comparing with it is faster than reading a device's type
ACCELERATOR = Thresholds(
    call_cost=2**22,
    redo_ties=False,
    padding_elements=2**20,
    one_bucket_elements=2**23,
    bucket_elements=2**26,
    own_bucket_elements=2**26,
)


@functools.cache
def copies_weights() -> bool:
    """Whether this machine's matrix product is the one that `thin_rows` is about."""
    return torch.backends.mkl.is_available() and "AMD" in torch.cpu.get_capabilities()["cpu_name"]


def thresholds_for(device: torch.device) -> Thresholds:
    return CPU if device == _HOST or device.type == "cpu" else ACCELERATOR


class _Tally(threading.local):
    calls = 0


TALLY = _Tally()  # `explain` reads it before and after each op


def note_calls(count: int) -> None:
    """Record that a rule or a kernel makes this many calls, each for one example or group.

    A single call is no loop, and is not counted.
    """
    if count > 1:
        TALLY.calls += count
