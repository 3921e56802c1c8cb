"""Between the host and a device, without waiting for the device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch

_MPS = "mps"


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == _MPS else torch.float64


def take(values: Tensor, index: Tensor) -> Tensor:
    """`values.take(index)`, an op that MPS lacks."""
    return values.take(index) if values.is_cpu else values.reshape(-1)[index]


def true_places(flags: Tensor, count: int) -> Tensor:
    """Where a vector's `count` true values are. MPS waits: torch 2.11 has no other op there."""
    found = flags.nonzero() if flags.device.type == _MPS else flags.nonzero_static(size=count)
    return found[:, 0]


def can_assert(device: torch.device) -> bool:
    """Whether a failed check can stop the device with no wait. Not MPS, in torch 2.11."""
    return device.type not in ("cpu", _MPS)


def upload(values: Tensor, device: torch.device) -> Tensor:
    """A tensor that nothing will write to, on `device`. From the host, this does not wait.

    MPS would read the memory after a temporary has freed it, so there it does wait. MPS also has
    no float64.
    """
    if device.type != _MPS:
        return values.to(device, non_blocking=values.is_cpu)
    return (values.float() if values.dtype == torch.float64 else values).to(device)


def await_downloads(values: Iterable[Any], device: torch.device) -> None:
    """Call before copying results, since `to("cpu", non_blocking=True)` may still be filling some.

    If the call's `device` is the CPU, the function may have used the accelerator all the same.
    """
    if own := device.type == "cpu":
        if (accelerator := _accelerator()) is None or not _is_in_use(accelerator):
            return
        device = accelerator
    on_host = (x for x in values if type(x) is Tensor and x.is_cpu)
    if any(not own or device.type == _MPS or x.is_pinned() for x in on_host):
        torch.empty(1, device=device).to("cpu")  # this copy blocks, and comes after the others


_accelerator = functools.cache(torch.accelerator.current_accelerator)


def _is_in_use(device: torch.device) -> bool:
    module = torch.get_device_module(device)
    return module.current_allocated_memory() > 0 if device.type == _MPS else module.is_initialized()


def remember_lengths(offsets: Tensor, lengths: Callable[[], Tensor]) -> None:
    """Note how the host can tell the lengths behind new offsets on a device.

    The note is on the storage, which outlasts the wrappers of autograd and `torch.func`. `lengths`
    must not refer to `offsets`, as no garbage collector would find that cycle.
    """
    _torch.storage_of(offsets).nestvmap_lengths = offsets.shape[0], lengths


def known_lengths(offsets: Tensor) -> Tensor | None:
    """The segments' lengths on the CPU, if they can be had without waiting."""
    if offsets.is_cpu:
        return offsets.diff()
    count, lengths = getattr(_torch.storage_of(offsets), "nestvmap_lengths", (None, None))
    return lengths() if lengths and count == offsets.shape[0] else None


def host_lengths(offsets: Tensor) -> Tensor:
    """The segments' lengths on the CPU. For offsets that no batch made, this waits."""
    lengths = known_lengths(offsets)
    return offsets.cpu().diff() if lengths is None else lengths
