"""Factories that fill a shape with one value, where the shape or the value is per-example."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.layout import Frame, batched
from nestvmap.batching.registry import Op, family, rule
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested, is_batched, packed_of
from nestvmap.batching.toolkit.creation import (
    check_options,
    frame_of,
    options_like,
    packed_shape,
    reserve,
    reserve_copy,
)
from nestvmap.batching.toolkit.dims import as_sequence, shape_of
from nestvmap.batching.toolkit.literals import as_scalar, from_lists, inferred_dtype


def shaped(op: Op) -> Op:
    def apply(*sizes: Any, size: Any = None, **options: Any) -> BatchedNested:
        check_options(options)
        frame = frame_of(as_sequence(sizes, size))
        return frame.wrap(op(packed_shape(frame, options.get("dtype")), **options))

    return apply


def like(op: Op) -> Op:
    def apply(input: Tensor, **options: Any) -> BatchedNested:
        check_options(options)
        x = batched(input)
        reserve_copy(x)
        return x.like(op(x.packed, **options))

    return apply


def new(op: Op) -> Op:
    """Rule for `new_zeros` and its like. The result is shared unless its shape is ragged."""

    def apply(input: Tensor, *sizes: Any, size: Any = None, **options: Any) -> Tensor:
        prototype = packed_of(input)
        frame = frame_of(as_sequence(sizes, size))
        if not frame.axes:
            return op(prototype, frame.dims, **options)
        check_options(options)
        return frame.wrap(op(prototype, packed_shape(frame, input.dtype), **options))

    return apply


family(shaped, "torch.zeros torch.ones torch.empty", keeps_order=True)
family(like, "torch.zeros_like torch.ones_like torch.empty_like", keeps_order=True)
family(new, "Tensor.new_zeros Tensor.new_ones Tensor.new_empty", keeps_order=True)


@rule("Tensor.new", keeps_order=True)
def legacy_new(input: Tensor, *args: Any, **options: Any) -> Tensor:
    """A list or a tuple is data; ints and a `torch.Size` are a shape."""
    if options:
        raise Decline("it is given keywords")
    if len(args) == 1 and type(args[0]) in (list, tuple):
        return from_lists(args[0], input.dtype, input.device)
    sizes = as_sequence(args) if args else (0,)
    if not all(type(n) in (int, Size) for n in sizes):
        raise Decline("the arguments are neither data nor sizes")
    return new(Tensor.new_empty)(input, sizes)


def _filled(frame: Frame, value: Any, options: dict[str, Any]) -> BatchedNested:
    check_options(options)
    options.pop("memory_format", None)
    if not is_batched(value):
        return frame.wrap(torch.full(packed_shape(frame, options.get("dtype")), value, **options))
    if isinstance(value, Tensor) and (value.ndim or value.requires_grad):
        raise Decline("the value is not a number")
    options["dtype"] = options.get("dtype") or inferred_dtype(value)
    sample = torch.empty((), **options)
    reserve(frame, sample.dtype.itemsize)
    return frame.wrap(frame.fill(as_scalar(value, sample.dtype, sample.device)).contiguous())


@rule("torch.full", keeps_order=True)
def full(size: Sequence[Any], fill_value: Any, **options: Any) -> BatchedNested:
    return _filled(frame_of(size), fill_value, options)


@rule("torch.full_like", keeps_order=True)
def full_like(input: Tensor, fill_value: Any, **options: Any) -> BatchedNested:
    frame = Frame(current(), shape_of(input), getattr(input, "axes", ()))
    return _filled(frame, fill_value, options_like(input, options))


@rule("Tensor.new_full", keeps_order=True)
def new_full(input: Tensor, size: Sequence[Any], fill_value: Any, **options: Any) -> Tensor:
    frame, options = frame_of(size), options_like(input, options)
    if frame.axes or is_batched(fill_value):
        return _filled(frame, fill_value, options)
    return torch.full(frame.dims, fill_value, **options)
