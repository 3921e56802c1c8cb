"""How large a pass's buffers may grow before it drops examples.

On the CPU a buffer beyond the caches is slower than several small ones, mostly because its pages
are fresh. On an accelerator only memory matters. None of this is decided by clocks.
"""

from __future__ import annotations

import torch

from nestvmap._compat import _torch

CPU_BYTES = 4 << 20
DEVICE_SHARE = 16  # one buffer may take this fraction of a device's free memory
DEVICE_BYTES = 256 << 20  # where torch cannot say how much there is
SLACK = 2  # a buffer may exceed the budget by this factor, as dropping examples has a cost too
RECORDED = 4  # the factor with gradients on: autograd keeps the buffers of all passes anyway
OPS_PER_STEP, MOST_STEPS = 16, 16  # the more ops the dropped examples would repeat, the more room


def bytes_for(device: torch.device) -> int:
    """The size that a buffer should stay within.

    What is free counts as a half of the device, a quarter and so on, so that a call goes the same
    way from step to step. A checkpoint must recompute in the same passes, whatever is free then.
    """
    if device.type == "cpu":
        return CPU_BYTES
    if (memory := _free_and_total(device)) is None:
        return DEVICE_BYTES
    room, free = memory[1] // 2, memory[1] // 4 if _torch.may_be_recomputed() else memory[0]
    while room > max(free, CPU_BYTES):
        room //= 2
    return room // DEVICE_SHARE


def _free_and_total(device: torch.device) -> tuple[int, int] | None:
    if device.type == "mps":
        total = torch.mps.recommended_max_memory()
        return total - torch.mps.current_allocated_memory(), total
    module = getattr(torch, device.type, None)
    if module is None or not hasattr(module, "mem_get_info"):
        return None
    free, total = module.mem_get_info(device)
    if free < total // 2:  # the allocator's figures are slow to read
        free += module.memory_reserved(device) - module.memory_allocated(device)
    return free, total


def allowance(base: int, device: torch.device, ops: int, recorded: bool) -> float:
    """The budget for a buffer that a pass makes after this many ops. A device's does not grow."""
    if device.type != "cpu":
        return base
    return base * min(1 + ops / OPS_PER_STEP, MOST_STEPS) * (RECORDED if recorded else 1)
