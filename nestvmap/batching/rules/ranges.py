"""Factories whose values follow from their position: ranges, identities and windows."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.layout import as_size, positions
from nestvmap.batching.registry import rule
from nestvmap.batching.rules.literals import refuse_leaf, scalar_values
from nestvmap.batching.rules.selection import holds, per_row, ramp
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size, constant_size, make_number
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested


def as_number(x: Any) -> Any:
    """An argument that torch reads as a number, as a Python or per-example one."""
    if not isinstance(x, Tensor):
        return x
    if x.ndim or x.requires_grad or x.is_complex():
        raise Decline("a tensor is not a real number")
    if type(x) is not BatchedNested:
        return x.item()
    values = scalar_values(x).to(x.run.host)
    return make_number(x.run, values.double() if x.is_floating_point() else values.long())


def _widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def _sample(options: dict[str, Any], default: torch.dtype | None = None) -> Tensor:
    """An empty tensor with the dtype and device that these keywords ask for."""
    refuse_leaf(options)
    return torch.empty(0, **options | {"dtype": options.get("dtype") or default})


@rule("torch.arange", keeps_order=True)
def arange(*args: Any, **options: Any) -> BatchedNested:
    names = ("end",) if len(args) == 1 and "end" not in options else ("start", "end", "step")
    given = dict(zip(names, args)) | {
        name: options.pop(name) for name in ("start", "end", "step") if name in options
    }
    start, end, step = map(as_number, (given.get("start", 0), given["end"], given.get("step", 1)))
    whole = all(isinstance(k, int) for k in (start, end, step))
    sample = _sample(options, torch.int64 if whole else None)
    if sample.dtype == torch.bool or sample.is_complex():
        raise Decline("there is no range of this dtype")
    if whole:
        start, end, step = map(as_size, (start, end, step))
    elif not sample.is_floating_point():
        raise Decline("a fractional range has an integer dtype")
    length = end if type(start) is int and start == 0 else end - start
    if not (whole and type(step) is int and step == 1):
        ahead = ((step > 0) & (length >= 0)) | ((step < 0) & (length <= 0))
        holds(ahead, "the step does not lead from start to end")
        if whole and type(step) is int and step > 0:
            length = (length + (step - 1)) // step
        else:
            length = -(-length // step) if whole else math.ceil(length / step)
    length = length if type(length) is Size else constant_size(current(), length)
    index = positions(length, sample.device)
    if whole:
        values = ramp(start, length, step, sample.device).packed  # type: ignore[attr-defined]
    else:
        first, stride = (per_row(k, index.grid, sample.device) for k in (start, step))
        values = index.packed.to(_widest(sample.device)) * stride + first
    return index.like(values.to(sample.dtype, copy=values is index.packed))
