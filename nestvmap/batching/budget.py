"""How large a pass's buffers may grow before it drops examples.

On the CPU a buffer beyond the caches is slower than several small ones, mostly because its pages
are fresh. On an accelerator only memory matters. All of this is decided by counts, never by clocks.
"""

from __future__ import annotations

import functools

import torch

CPU_BYTES = 4 << 20
DEVICE_SHARE = 64  # one buffer may take this fraction of a device's memory
DEVICE_BYTES = 256 << 20  # where torch cannot say how much there is
SLACK = 2  # a buffer may exceed the budget by this factor, as dropping examples has a cost too
RECORDED = 4  # the factor with gradients on: autograd keeps the buffers of all passes anyway
OPS_PER_STEP, MOST_STEPS = 16, 16  # the more ops the dropped examples would repeat, the more room


@functools.cache
def bytes_for(device: torch.device) -> int:
    """The size that a buffer should stay within."""
    if device.type == "cpu":
        return CPU_BYTES
    properties = getattr(getattr(torch, device.type, None), "get_device_properties", None)
    return DEVICE_BYTES if properties is None else properties(device).total_memory // DEVICE_SHARE


def allowance(base: int, ops: int, recorded: bool) -> float:
    """The budget for a buffer that a pass makes after this many ops."""
    return base * min(1 + ops / OPS_PER_STEP, MOST_STEPS) * (RECORDED if recorded else 1)
