"""To and from the two layouts of torch.nested."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.errors import RaggedShapeError
from nestvmap.kernels.transfer import upload
from nestvmap.nested import batchwise, building, checks, layout
from nestvmap.nested.layout import Parts
from nestvmap.nested.partition import Partition, as_count, to_host


def from_jagged_layout(nested: Any) -> Parts:
    axis = _torch.nested_ragged_dim(nested) - 1
    values, offsets, lengths = nested.values().movedim(axis, 0), nested.offsets(), nested.lengths()
    if lengths is None:
        packed, rows = _between_offsets(values, offsets)
    else:
        packed, rows = _with_holes(values, offsets, lengths)
    return layout.assemble(packed, [rows], (axis,))


def _between_offsets(values: Tensor, offsets: Tensor) -> tuple[Tensor, Partition]:
    count = values.shape[0]
    with _torch.lasting():
        edges = checks.offsets(to_host(checks.integers(offsets, "offsets")), count)
        if torch.compiler.is_dynamo_compiling():  # only then can a result reuse `offsets`
            edges, first, total = checks.covering(edges, count), 0, count
        else:
            first, total = as_count(edges[0]), as_count(edges[-1] - edges[0])
        host = edges[1:] - edges[:-1]
        own = offsets if total == count else None
        rows = Partition(upload(host, offsets.device), total, host=host, nested_offsets=own)
    return values.narrow(0, first, total), rows


def _with_holes(values: Tensor, offsets: Tensor, lengths: Tensor) -> tuple[Tensor, Partition]:
    with _torch.lasting():
        starts = to_host(checks.integers(offsets, "offsets"))[:-1]
        host = checks.spans(to_host(checks.integers(lengths, "lengths")), starts, values.shape[0])
        rows = building.partition(host, offsets.device, as_count(host.sum()))
    if not _torch.is_traced(host) and rows.total:
        gaps = (starts - rows.offsets(host.device)[:-1])[host > 0]
        if (gaps == gaps[0]).all():
            return values.narrow(0, int(gaps[0]), rows.total), rows
    return batchwise.gather(values, starts, rows), rows


def to_jagged_layout(parts: Parts) -> Tensor:
    packed, _, axes, rows = parts
    if len(axes) > 1:
        raise RaggedShapeError(
            f"The jagged layout has one ragged dim, but this batch is ragged in dims "
            f"{tuple([d + 1 for d in sorted(axes)])}. Use to_nested(torch.strided)."
        )
    eager = not _torch.is_traced(rows.lengths)
    return _torch.nested_view_from_offsets(
        packed.movedim(0, axes[0]),
        rows.nested_offsets(packed.device),
        ragged_idx=axes[0] + 1,
        min_seqlen=rows.min if eager else None,
        max_seqlen=rows.max if eager else None,
    )


def from_strided_layout(nested: Tensor) -> Parts:
    """Ragged in the dims that differ, or in the first if none does."""
    if nested.ndim < 2:
        raise RaggedShapeError("This nested tensor has no examples, or they have no dims.")
    with _torch.lasting():
        sizes = _torch.nested_sizes(nested)
        differs = (sizes != sizes[0]).any(0).tolist()
        strides = _torch.nested_strides(nested)[sizes.prod(1).argmax()].tolist()
        by_stride = sorted(range(len(differs)), key=lambda d: -strides[d])
        axes = tuple([d for d in by_stride if differs[d]]) or (0,)
        partitions = [Partition(sizes[:, d].clone()) for d in axes]
        total = int(sizes[:, list(axes)].prod(1).sum())
    fixed = [d for d in by_stride if d not in axes]
    shape = torch.Size([total, *sizes[0, fixed].tolist()])
    buffer = _permute(nested, [*axes, *fixed]).contiguous().values()
    packed = _torch.alias_without_base(buffer[: shape.numel()], shape)  # or Dynamo refuses it
    packed = packed.permute(0, *[1 + fixed.index(d) for d in sorted(fixed)])
    return layout.assemble(packed, partitions, axes)


def to_strided_layout(parts: Parts) -> Tensor:
    packed, dims, axes, rows = parts
    if not rows.count:
        return torch.nested.nested_tensor([], dtype=packed.dtype, device=packed.device)
    fixed = torch.tensor(packed.shape[1:], dtype=torch.int64, device="cpu").expand(rows.count, -1)
    sizes = torch.cat([*[layout.ragged(dims, d).host[:, None] for d in axes], fixed], 1)
    strides = torch.constant_pad_nd(sizes[:, 1:].flip(1).cumprod(1).flip(1), (0, 1), 1)
    starts = rows.offsets(sizes.device)[:-1] * packed.shape[1:].numel()
    if not packed.is_contiguous() or packed.untyped_storage().nbytes() != packed.nbytes:
        packed = packed.clone(memory_format=torch.contiguous_format)  # it addresses a whole storage
    # After a write to the values autograd would rebuild the view without the hook. For a view that
    # comes from unbind it raises instead.
    (buffer,) = packed.view(-1)[None].unbind()
    nested = _torch.nested_view_from_buffer(buffer, sizes, strides, starts)
    if nested.grad_fn is not None:
        nested.grad_fn.register_hook(_buffer_gradient)
    return _permute(nested, layout.logical_order(len(dims), axes))


def _buffer_gradient(_: Any, nested_grads: tuple[Tensor | None, ...]) -> tuple[Tensor] | None:
    """Replaces torch's result, which ignores the strides of a transposed gradient."""
    (grad,) = nested_grads
    return None if grad is None else (grad.contiguous().values(),)


def _permute(nested: Tensor, order: list[int]) -> Tensor:
    """Permutes each example. The strided layout has only `transpose`."""
    now = list(range(len(order)))
    for d, wanted in enumerate(order):
        at = now.index(wanted)
        if at != d:
            nested = nested.transpose(d + 1, at + 1)
            now[d], now[at] = now[at], now[d]
    return nested
