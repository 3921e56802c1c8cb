"""Numbers and lists as tensors, converted and checked as torch does it."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.layout import batched, to_fixed
from nestvmap.batching.number import Number
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import same
from nestvmap.batching.state import current
from nestvmap.batching.tensor import dense, is_batched, operands
from nestvmap.batching.toolkit.dtypes import is_inexact
from nestvmap.kernels.transfer import upload


def scalar_values(value: Any) -> Tensor:
    """(batch,): a per-example number, or a tensor that torch reads as a number."""
    if isinstance(value, Number):
        return value.values
    if not same(value.numel(), 1):
        raise Decline("a tensor is not a number")
    return to_fixed(value, value.axes).packed.detach().flatten()


def inferred_dtype(value: Any) -> torch.dtype:
    """The dtype that torch gives this number, when it ignores the width of a tensor's."""
    if not isinstance(value, Tensor):
        return torch.tensor(value.kind(1) if isinstance(value, Number) else value).dtype
    if value.dtype.is_complex:
        return torch.get_default_dtype().to_complex()
    if value.dtype.is_floating_point:
        return torch.get_default_dtype()
    return torch.bool if value.dtype == torch.bool else torch.int64


def as_scalar(value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A number as a 0-dim tensor. Declines where torch might find that it does not fit."""
    if not is_batched(value):
        value = value.detach() if isinstance(value, Tensor) else value
        return torch.full((), value, dtype=dtype, device=device)
    values = scalar_values(value)
    require_fits(values, dtype)
    return dense(current(), upload(values.to(dtype, copy=True), torch.device(device)))


def require_fits(values: Tensor, dtype: torch.dtype) -> None:
    """Decline where torch might refuse to convert one of these numbers."""
    if values.is_complex() and not dtype.is_complex:
        raise Decline("the value is complex")
    if dtype in (values.dtype, torch.bool) or values.dtype == torch.bool:
        return
    if is_inexact(dtype):
        if dtype in (torch.float32, torch.float64) and not is_inexact(values.dtype):
            return
        fits = values.to(dtype).isfinite() | ~values.isfinite()
    else:
        wide = values if values.is_floating_point() else values.long()
        fits = (wide >= torch.iinfo(dtype).min) & (wide <= torch.iinfo(dtype).max)
    current().require(fits, "a value does not fit the dtype")


def from_lists(data: Any, dtype: torch.dtype | None, device: Any) -> Tensor:
    """`torch.tensor` of a number or of nested lists."""
    if not any(map(is_batched, operands((data,), []))):
        return torch.tensor(data, dtype=dtype, device=device)
    device = torch.get_default_device() if device is None else device

    def infer(item: Any) -> torch.dtype:
        if isinstance(item, (tuple, list)):
            return functools.reduce(torch.promote_types, map(infer, item))
        return item.dtype if isinstance(item, Tensor) else inferred_dtype(item)

    def build(item: Any, dtype: torch.dtype) -> Tensor:
        if isinstance(item, (tuple, list)):
            return torch.stack([build(part, dtype) for part in item], 1)
        if is_batched(item):
            if isinstance(item, Tensor) and is_inexact(item.dtype) and not is_inexact(dtype):
                raise Decline("torch reads a tensor in a list of integers as an index")
            return batched(as_scalar(item, dtype, device)).packed
        return batched(torch.tensor([item], dtype=dtype, device=device).view(())).packed

    return dense(current(), build(data, dtype or infer(data)))
