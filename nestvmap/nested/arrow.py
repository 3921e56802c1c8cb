"""To and from Arrow's columns of lists. pyarrow is imported only when one is met."""

from __future__ import annotations

import importlib.util
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.errors import RaggedShapeError
from nestvmap.nested import checks, layout
from nestvmap.nested.layout import Parts
from nestvmap.nested.partition import Partition


def from_arrow(data: Any) -> Parts | None:
    """A copy of a column of lists, or None if `data` is not backed by Arrow."""
    source = getattr(data, "source", None)
    if hasattr(data, "column_name") and getattr(source, "format", {}).get("type", 0) is None:
        # A column of a Hugging Face dataset, which stands for lists of Python numbers.
        parts = from_arrow(source.with_format("arrow")[:][data.column_name])  # type: ignore[union-attr]
        if parts is None or parts[0].dtype == torch.bool:
            return parts
        dtype = torch.get_default_dtype() if parts[0].is_floating_point() else torch.int64
        return parts[0].to(dtype), *parts[1:]
    whole = hasattr(data, "__arrow_c_array__")
    if not (whole or hasattr(data, "__arrow_c_stream__")):
        return None
    if str(getattr(data, "dtype", "")) == "object" or not importlib.util.find_spec("pyarrow"):
        return None
    import pyarrow

    if hasattr(data, "column_names"):
        raise TypeError(f"`data` is a table. Pass one of its columns: {data.column_names}.")
    return _from_column(pyarrow.chunked_array([pyarrow.array(data)] if whole else data))


def _from_column(column: Any) -> Parts:
    import pyarrow
    from pyarrow import compute, types

    count, given = len(column), column.type
    levels: list[Tensor] = []  # for each depth, the length of every list there
    fixed: list[int | None] = []
    while True:
        if column.null_count:
            place = compute.index(column.is_null(), True).as_py()
            raise RaggedShapeError(
                f"`data{_path(place, levels)}` is null. Fill or drop the nulls first."
            )
        if isinstance(column.type, pyarrow.BaseExtensionType):
            column = _storage(column)
        if not hasattr(column.type, "value_field"):
            break
        fixed.append(getattr(column.type, "list_size", None))
        levels.append(_tensor(compute.list_value_length(column)).cpu().long())
        column = compute.list_flatten(column)
    kind = column.type
    if types.is_null(kind):  # every list is empty
        column = column.cast(pyarrow.float32())
    elif not (types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)):
        levels = []
    if not levels:
        raise TypeError(f"`data` must be a column of lists of numbers, but has type {given}.")
    with _torch.lasting():
        sizes = _sizes(levels, count)
    depth = 1 + max(d for d, n in enumerate(sizes) if d == 0 or len(n[n >= 0].unique()) > 1)
    inner = [f or (max(int(n.max()), 0) if count else 0) for f, n in zip(fixed, sizes)][depth:]
    with _torch.lasting():
        partitions = [Partition(n.clamp(min=0)) for n in sizes[:depth]]
    packed = _tensor(column).view(int(levels[depth - 1].sum()), *inner)
    return layout.assemble(packed, partitions, tuple(range(depth)))


def _storage(column: Any) -> Any:
    """An extension column as lists. Arrow stores its tensors flat, so they get their dims."""
    import pyarrow

    kind = column.type
    column = pyarrow.chunked_array([chunk.storage for chunk in column.chunks], kind.storage_type)
    if kind.extension_name != "arrow.fixed_shape_tensor" or not all(kind.shape):
        return column
    if kind.permutation and kind.permutation != sorted(kind.permutation):
        raise TypeError("`data` holds permuted Arrow tensors. Convert with to_numpy_ndarray().")
    lists = column.combine_chunks().flatten()
    for size in reversed(kind.shape):
        lists = pyarrow.FixedSizeListArray.from_arrays(lists, size)
    return pyarrow.chunked_array([lists])


def _sizes(levels: list[Tensor], count: int) -> list[Tensor]:
    """For each depth, every example's size there, or -1 if it has no list that deep."""
    sizes, owners = [levels[0]], torch.arange(count, device="cpu")
    for depth, lengths in enumerate(levels[1:], 1):
        owners = owners.repeat_interleave(levels[depth - 1])
        size = lengths.new_full((count,), -1).scatter_reduce(0, owners, lengths, "amax")
        if (short := lengths != size[owners]).any():
            i = checks.first_true(short)
            raise RaggedShapeError(
                f"`data{_path(i, levels[:depth])}` has length {int(lengths[i])}, but another list "
                f"of that example has {int(size[owners[i]])}. Each example must be a tensor."
            )
        sizes.append(size)
    return sizes


def _path(place: int, levels: list[Tensor]) -> str:
    """The indices that lead to the item at `place` beneath these levels."""
    path = ""
    for lengths in reversed(levels):
        owner = int((lengths.cumsum(0) <= place).sum())
        path, place = f"[{place - int(lengths[:owner].sum())}]{path}", owner
    return f"[{place}]{path}"


def _tensor(column: Any) -> Tensor:
    return checks.as_tensor(column.to_numpy())  # it copies Arrow's own memory, which is read-only


def to_arrow(parts: Parts, kind: Any) -> Any:
    """A copy as lists within lists, of fixed size for the fixed dims after the last ragged one."""
    import pyarrow

    depth = max(parts[2]) + 1
    packed, dims, _, rows = layout.rearrange((parts[0].detach(), *parts[1:]), tuple(range(depth)))
    dtype = torch.float32 if packed.dtype == torch.bfloat16 else packed.dtype  # Arrow has none
    packed = packed.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
    column = pyarrow.array(packed.view(-1).numpy())
    levels, lists = [], torch.ones(rows.count, dtype=torch.int64, device="cpu")
    for size in dims:
        each = size.host if isinstance(size, Partition) else torch.full_like(lists, size)
        levels.append((each, lists))
        lists = lists * each
    for d, (each, lists) in reversed(list(enumerate(levels))):
        if d >= depth and dims[d]:
            column = pyarrow.FixedSizeListArray.from_arrays(column, dims[d])
            continue
        offsets = torch.constant_pad_nd(each.repeat_interleave(lists).cumsum(0), (1, 0))
        if len(column) < 2**31:
            column = pyarrow.ListArray.from_arrays(offsets.int().numpy(), column)
        else:
            column = pyarrow.LargeListArray.from_arrays(offsets.numpy(), column)
    return column if kind is None else column.cast(kind)
