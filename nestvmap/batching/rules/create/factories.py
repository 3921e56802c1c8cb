"""Factories that fill a shape with one value, where the shape or the value is per-example."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.layout import Frame, as_size, batched
from nestvmap.batching.registry import Op, family, rule
from nestvmap.batching.rules.create.literals import (
    as_scalar,
    from_lists,
    inferred_dtype,
    refuse_leaf,
)
from nestvmap.batching.rules.shape.views import listed
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested, is_batched, packed_of
from nestvmap.batching.toolkit.gathers import dims_of


def frame_of(sizes: Sequence[Any]) -> Frame:
    """The frame of a factory's size argument."""
    dims = [as_size(d) for d in sizes]
    for d in dims:
        if type(d) is Size:
            d.require_at_least(0, "a size is negative")
    return Frame(current(), dims)


def packed_shape(frame: Frame) -> tuple[int, ...]:
    rows = frame.grid.total if frame.axes else frame.run.count
    return (rows, *(d for d in frame.dims if type(d) is not Size))


def check_options(options: dict[str, Any]) -> None:
    """Decline the keywords that mean something else for a packed buffer."""
    refuse_leaf(options)
    layout = options.get("memory_format") or torch.preserve_format
    if layout not in (torch.preserve_format, torch.contiguous_format):
        raise Decline("the memory format is not row-major")


def shaped(op: Op) -> Op:
    def apply(*sizes: Any, size: Any = None, **options: Any) -> BatchedNested:
        check_options(options)
        frame = frame_of(listed(sizes, size))
        return frame.wrap(op(packed_shape(frame), **options))

    return apply


def like(op: Op) -> Op:
    def apply(input: Tensor, **options: Any) -> BatchedNested:
        check_options(options)
        x = batched(input)
        return x.like(op(x.packed, **options))

    return apply


def new(op: Op) -> Op:
    """The result is shared unless its shape varies; a write widens it."""

    def apply(input: Tensor, *sizes: Any, size: Any = None, **options: Any) -> Tensor:
        prototype = packed_of(input)
        frame = frame_of(listed(sizes, size))
        if not frame.axes:
            return op(prototype, frame.dims, **options)
        check_options(options)
        return frame.wrap(op(prototype, packed_shape(frame), **options))

    return apply


family(shaped, "torch.zeros torch.ones torch.empty", keeps_order=True)
family(like, "torch.zeros_like torch.ones_like torch.empty_like", keeps_order=True)
family(new, "Tensor.new_zeros Tensor.new_ones Tensor.new_empty", keeps_order=True)


@rule("Tensor.new", keeps_order=True)
def legacy_new(input: Tensor, *args: Any) -> Tensor:
    """A list or a tuple is data; ints and a `torch.Size` are a shape."""
    if len(args) == 1 and type(args[0]) in (list, tuple):
        return from_lists(args[0], input.dtype, input.device)
    sizes = listed(args) if args else (0,)
    if not all(type(n) in (int, Size) for n in sizes):
        raise Decline("the arguments are neither data nor sizes")
    return new(Tensor.new_empty)(input, sizes)


def _filled(frame: Frame, value: Any, options: dict[str, Any]) -> BatchedNested:
    check_options(options)
    options.pop("memory_format", None)
    if not is_batched(value):
        return frame.wrap(torch.full(packed_shape(frame), value, **options))
    if isinstance(value, Tensor) and (value.ndim or value.requires_grad):
        raise Decline("the value is not a number")
    options["dtype"] = options.get("dtype") or inferred_dtype(value)
    sample = torch.empty((), **options)
    return frame.wrap(frame.fill(as_scalar(value, sample.dtype, sample.device)).contiguous())


def inherited(input: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """A factory's keywords, with the dtype and device of `input` as defaults."""
    dtype, device = options.get("dtype"), options.get("device")
    device = input.device if device is None else device
    return options | {"dtype": dtype or input.dtype, "device": device}


@rule("torch.full", keeps_order=True)
def full(size: Sequence[Any], fill_value: Any, **options: Any) -> BatchedNested:
    return _filled(frame_of(size), fill_value, options)


@rule("torch.full_like", keeps_order=True)
def full_like(input: Tensor, fill_value: Any, **options: Any) -> BatchedNested:
    frame = Frame(current(), dims_of(input), getattr(input, "axes", ()))
    return _filled(frame, fill_value, inherited(input, options))


@rule("Tensor.new_full", keeps_order=True)
def new_full(input: Tensor, size: Sequence[Any], fill_value: Any, **options: Any) -> Tensor:
    frame, options = frame_of(size), inherited(input, options)
    if frame.axes or is_batched(fill_value):
        return _filled(frame, fill_value, options)
    return torch.full(frame.dims, fill_value, **options)
