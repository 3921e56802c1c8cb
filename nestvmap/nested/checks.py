"""Validation of the lengths, offsets and masks that users pass in.

A check of values is an op that returns a copy of what it checked. In a compiled graph it therefore
runs before any kernel that indexes with the result, and it raises the same error as in eager mode.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.errors import RaggedShapeError
from nestvmap.kernels.portable import exportable, is_exported, provided

_library = torch.library.Library("nestvmap", "FRAGMENT")


def _op(
    arguments: str, holds: Callable[..., Tensor], dtype: torch.dtype = torch.int64
) -> Callable[[Any], Any]:
    """`holds` is the check as a condition, for a program that is decomposed to torch's own ops."""

    def register(check: Callable[..., None]) -> Any:
        def asserted(tensor: Tensor, *args: Any) -> Tensor:
            valid = holds(tensor, *args).all()
            _torch.assert_async(valid, f"nestvmap: the batch fails {name}")
            return provided(valid, tensor).to(dtype).contiguous()

        def run(tensor: Tensor, *args: Any) -> Tensor:
            check(tensor, *args)
            return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)

        name = f"check_{check.__name__}"
        _library.define(f"{name}({arguments}) -> Tensor", tags=torch.Tag.cudagraph_unsafe)
        _library.impl(name, run, "CompositeExplicitAutograd")
        _library.impl(
            name, lambda tensor, *args: tensor.new_empty(tensor.shape, dtype=dtype), "Meta"
        )
        op = getattr(torch.ops.nestvmap, name).default
        exported = exportable(_library, op, op, asserted)
        return lambda *args: (exported if is_exported(args[0]) else op)(*args)

    return register


def first_true(flags: Tensor) -> int:
    return int(flags.nonzero()[0, 0])


def as_tensor(data: Any, device: str | None = None) -> Tensor:
    """`torch.as_tensor`, which also takes reversed and read-only arrays."""
    if isinstance(data, Tensor):
        return data
    is_array = hasattr(data, "__array_interface__") and hasattr(data, "flags")
    if is_array and (not data.flags.writeable or min(data.strides, default=0) < 0):
        data = data.copy()
    return torch.as_tensor(data, device=device)


def integers(data: Any, name: str) -> Tensor:
    """`data` as a 1-D int64 tensor, which may be the caller's own."""
    tensor = as_tensor(data, "cpu")
    if tensor.ndim != 1:
        raise RaggedShapeError(f"`{name}` must have one dim, but has shape {tuple(tensor.shape)}.")
    wrong = tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool
    if wrong and tensor.numel():  # torch reads an empty list as floats
        first = "" if torch.compiler.is_compiling() else f": {name}[0] is {tensor[0].item()}"
        raise RaggedShapeError(f"`{name}` must hold integers, not {tensor.dtype}{first}.")
    return tensor.long()


def rank_at_least(tensor: Tensor, rank: int, name: str, form: str) -> None:
    if tensor.is_nested:
        raise TypeError(f"`{name}` is a torch.nested tensor; convert it with nestvmap.jagged.")
    if tensor.ndim < rank:
        raise RaggedShapeError(f"`{name}` must have shape {form}, but has {tuple(tensor.shape)}.")


def total(lengths: Tensor, longest: int) -> int:
    """The exact sum of lengths of at most `longest`, where torch's would wrap around."""
    return int(lengths.sum()) if longest * len(lengths) < 2**63 else sum(lengths.tolist())


def countable(rows: int) -> None:
    if rows >= 2**63:
        raise RaggedShapeError(f"The lengths add up to {rows}, more rows than a tensor can have.")


def why_damaged(values: Any, shape: Any) -> str | None:
    """What an in-place change has done to a buffer of this shape, if kernels may not read it."""
    if not isinstance(values, Tensor):  # tree_map can put anything here
        return None
    if values.shape != shape:
        return f"had shape {tuple(shape)} and now have shape {tuple(values.shape)}"
    values = _torch.unwrapped(values)
    if type(values) not in (Tensor, torch.nn.Parameter) or values.layout != torch.strided:
        return None
    reach = values.numel()
    if reach and not values.is_contiguous():
        reach = 1 + sum([(n - 1) * step for n, step in zip(values.shape, values.stride())])
    needs = reach and (values.storage_offset() + reach) * values.element_size()
    has = values.untyped_storage().nbytes()
    return f"need {needs} bytes and their storage now has {has}" if needs > has else None


def _within(numbers: Tensor, name: str, limit: int, limit_means: str) -> None:
    if not numbers.numel():
        return
    low, high = numbers.aminmax()
    if int(low) < 0 or int(high) > limit:
        i = first_true((numbers < 0) | (numbers > limit))
        why = "which is negative" if numbers[i] < 0 else f"but {limit_means.format(limit)}"
        raise RaggedShapeError(f"{name}[{i}] is {int(numbers[i])}, {why}.")


def _between(numbers: Tensor, limit: Any) -> Tensor:
    return (numbers >= 0) & (numbers <= limit)


@_op("Tensor offsets, SymInt rows", lambda x, rows: _between(x, rows).all() & (x.diff() >= 0).all())
def offsets(offsets: Tensor, rows: int) -> None:
    _within(offsets, "offsets", rows, "`values` has only {} rows")
    falls = offsets[1:] < offsets[:-1]
    if falls.any():
        i = first_true(falls)
        raise RaggedShapeError(
            f"Offsets must not decrease, but offsets[{i + 1}] is {int(offsets[i + 1])} "
            f"and offsets[{i}] is {int(offsets[i])}."
        )


@_op("Tensor offsets, SymInt rows", lambda x, rows: (x[0] == 0) & (x[-1] == rows))
def covering(offsets: Tensor, rows: int) -> None:
    if offsets[0] != 0 or offsets[-1] != rows:
        raise RaggedShapeError(
            f"This nested tensor uses only rows {int(offsets[0])} to {int(offsets[-1])} of its "
            f"{rows} values. Convert it with nestvmap.jagged outside the compiled function."
        )


@_op("Tensor lengths, SymInt rows", lambda x, rows: _between(x, rows) & (x.sum() == rows))
def lengths(lengths: Tensor, rows: int) -> None:
    _within(lengths, "lengths", rows, "`values` has only {} rows")
    if (found := total(lengths, rows)) != rows:
        where = ""
        if found > rows:
            i = first_true(lengths > rows - (lengths.cumsum(0) - lengths))
            where = f" They run past the end at lengths[{i}], which is {int(lengths[i])}."
        raise RaggedShapeError(
            f"The lengths add up to {found}, but `values` has {rows} rows.{where}"
        )


@_op("Tensor lengths, SymInt width", _between)
def fits(lengths: Tensor, width: int) -> None:
    _within(lengths, "lengths", width, "the padded length is only {}")
    countable(total(lengths, width))


@_op(
    "Tensor lengths, Tensor starts, SymInt rows",
    lambda x, starts, rows: (x == 0) | (_between(x, rows) & _between(starts, rows - x)),
)
def spans(lengths: Tensor, starts: Tensor, rows: int) -> None:
    _within(lengths, "lengths", rows, "the values have only {} rows")
    countable(total(lengths, rows))
    outside = ((starts < 0) | (starts > rows - lengths)) & (lengths > 0)
    if outside.any():
        i = first_true(outside)
        raise RaggedShapeError(
            f"offsets[{i}] is {int(starts[i])} and lengths[{i}] is {int(lengths[i])}, "
            f"but the values have only {rows} rows."
        )


def _are_extremes(lengths: Tensor, low: int | None, high: int | None) -> Tensor:
    least, most = lengths.min(), lengths.max()
    return (least == (least if low is None else low)) & (most == (most if high is None else high))


@_op("Tensor lengths, SymInt? min_length, SymInt? max_length", _are_extremes)
def extremes(lengths: Tensor, min_length: int | None, max_length: int | None) -> None:
    claims = ("min_length", min_length, lengths.argmin), ("max_length", max_length, lengths.argmax)
    for name, claimed, find in claims:
        if claimed is None:
            continue
        if not lengths.numel():
            if claimed:
                raise RaggedShapeError(f"`{name}` is {claimed}, but the batch is empty.")
        elif lengths[i := int(find())] != claimed:
            raise RaggedShapeError(
                f"`{name}` is {claimed}, but example {i} makes it {int(lengths[i])}."
            )


@_op("Tensor mask", lambda x: (x == 0) | (x == 1), torch.bool)
def binary(mask: Tensor) -> None:
    other = (mask != 0) & (mask != 1)
    if other.any():
        i, j = other.nonzero()[0].tolist()
        raise RaggedShapeError(
            f"mask[{i}, {j}] is {mask[i, j].item()}, but a mask holds 1 for real elements "
            "and 0 for padding."
        )
