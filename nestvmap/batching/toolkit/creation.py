"""What the rules that make new tensors share: their size argument and their keywords."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.layout import Frame, as_size
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size
from nestvmap.batching.state import current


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


def packed_shape(frame: Frame) -> tuple[int, ...]:
    """The shape of the buffer that holds a tensor of this frame."""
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
