"""What the rules that make new tensors share: their size argument and their keywords."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.layout import Frame, as_size
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested


def refuse_leaf(options: dict[str, Any]) -> None:
    if options.get("requires_grad"):
        raise Decline("a leaf that requires grad belongs to one example")


def frame_of(sizes: Sequence[Any]) -> Frame:
    """The `Frame` for a factory's size argument. Declines a negative size."""
    dims = [as_size(d) for d in sizes]
    for d in dims:
        if type(d) is Size:
            d.require_at_least(0, "a size is negative")
    return Frame(current(), dims)


def reserve(frame: Frame, itemsize: int, shared: int = 0) -> None:
    """Call before filling a frame that may be far larger than the operands. See `Grid.reserve`."""
    if frame.run.budget:
        width = math.prod([d for d in frame.dims if type(d) is not Size])
        frame.grid.reserve(width * itemsize, shared)


def reserve_copy(x: BatchedNested) -> None:
    """Call before copying `x`, which may be expanded or stand for one shared tensor."""
    if x.run.budget and 0 in x.packed.stride():
        reserve(Frame(x.run, x.dims, x.axes), x.dtype.itemsize)


def packed_shape(frame: Frame, dtype: torch.dtype | None = None) -> tuple[int, ...]:
    """The shape of a buffer that is about to be made for this frame. Reserves its memory."""
    reserve(frame, (dtype if isinstance(dtype, torch.dtype) else torch.float32).itemsize)
    rows = frame.grid.total if frame.axes else frame.run.count
    return (rows, *(d for d in frame.dims if type(d) is not Size))


def check_options(options: dict[str, Any]) -> None:
    """Decline the keywords that mean something else for a packed buffer."""
    refuse_leaf(options)
    layout = options.get("memory_format") or torch.preserve_format
    if layout not in (torch.preserve_format, torch.contiguous_format):
        raise Decline("the memory format is not row-major")


def options_like(input: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """A factory's keywords, with the dtype and device of `input` as defaults."""
    dtype, device = options.get("dtype"), options.get("device")
    device = input.device if device is None else device
    return options | {"dtype": dtype or input.dtype, "device": device}
