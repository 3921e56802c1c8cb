"""`F.pad` and `pad_sequence`, where the dims or the amounts may differ between examples."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap.batching.arithmetic import larger
from nestvmap.batching.layout import Frame, as_size, batched, to_ragged
from nestvmap.batching.registry import decomposition, rule
from nestvmap.batching.rules.shape.slicing import section
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size
from nestvmap.batching.tensor import BatchedNested, is_batched
from nestvmap.batching.toolkit.checks import decline_below, require_all
from nestvmap.batching.toolkit.creation import reserve
from nestvmap.batching.toolkit.gathers import map_index, number_per_row, take_along
from nestvmap.batching.toolkit.literals import as_scalar
from nestvmap.batching.toolkit.per_example import (
    has_many_rows,
    moved,
)

Amounts = dict[int, tuple[Any, Any]]  # by dim: before and after


def _amounts(x: BatchedNested, pad: Sequence[Any]) -> Amounts:
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise Decline("the amounts do not match the dims")
    sizes = [as_size(k) for k in pad]
    return dict(zip(reversed(range(x.ndim)), zip(sizes[::2], sizes[1::2])))


def _is_zero(k: Any) -> bool:
    return type(k) is not Size and k == 0


def _not_negative(k: Any) -> bool:
    return k.at_least(0) if type(k) is Size else k >= 0


def _padded(n: Any, before: Any, after: Any) -> Any:
    return sum((k for k in (before, after) if not _is_zero(k)), n)


def _padded_dims(x: BatchedNested, amounts: Amounts) -> list[Any]:
    return [_padded(n, *amounts.get(d, (0, 0))) for d, n in enumerate(x.dims)]


@rule("torch.constant_pad_nd", keeps_order=True)
def constant_pad(input: Tensor, pad: Sequence[Any], value: Any = 0) -> Tensor:
    x = batched(input)
    amounts = {d: pair for d, pair in _amounts(x, pad).items() if not all(map(_is_zero, pair))}
    if is_batched(value):
        inside = constant_pad(x.like(torch.ones_like(x.packed, dtype=torch.bool)), pad)
        return torch.where(inside, constant_pad(x, pad), as_scalar(value, x.dtype, x.device))
    varying = {
        d: pair for d, pair in amounts.items() if any(type(k) is Size for k in (x.dims[d], *pair))
    }
    dims = _padded_dims(x, amounts)
    if all(_not_negative(n) for n in dims):
        reserve(Frame(x.run, dims, x.axes), x.dtype.itemsize)
    if varying and has_many_rows(dims, x.device):
        numbers = [as_size(k) for k in pad]
        return moved(lambda t, *k: torch.constant_pad_nd(t, k, value), [x, *numbers], dims, x.axes)
    if len(varying) < len(amounts):
        fixed = (d for d in reversed(range(x.ndim)) if d not in x.axes)
        plain = [k for d in fixed for k in (amounts.get(d, (0, 0)), (0, 0))[d in varying]]
        x = x.like(torch.constant_pad_nd(x.packed, plain, value))
    return _surround(x, varying, value) if varying else x


def _surround(x: BatchedNested, amounts: Amounts, value: Any) -> BatchedNested:
    """Crop by the negative amounts, then put the rows in their places among rows of `value`."""
    dims, starts, device = list(x.dims), {}, x.device
    for d, (before, after) in amounts.items():
        n, size = dims[d], _padded(dims[d], before, after)
        cuts = [0 if _not_negative(k) else larger(-k, 0) for k in (before, after)]
        if not all(map(_is_zero, cuts)):
            kept = n - cuts[0] - cuts[1]
            require_all(kept >= 0, "more is cropped than there is")
            x = batched(section(x, d, cuts[0], kept))
        x = to_ragged(x, d)
        dims[d], starts[d] = size, before if _is_zero(cuts[0]) else larger(before, 0)
    frame, own = Frame(x.run, dims, x.axes), x.grid
    at = [own.coordinate(k, device) for k in range(len(x.axes))]
    for k, a in enumerate(x.axes):
        if not _is_zero(starts.get(a, 0)):
            at[k] = at[k] + number_per_row(starts[a], own, device)
    blank = x.packed.new_full((), value).expand(frame.grid.total, *x.packed.shape[1:])
    return frame.wrap(blank.index_copy(0, frame.grid.locate(own.owners(device), at), x.packed))


# For each mode: where the element at `i`, counted from the unpadded start, comes from.
SOURCES: dict[str, Any] = {
    "reflect": lambda i, before, n: n - 1 - (n - 1 - (i - before).abs()).abs(),
    "replicate": lambda i, before, n: (i - before).clamp(min=0).clamp(max=n - 1),
    "circular": lambda i, before, n: (i - before) % n,
}


@rule("F.pad", keeps_order=True)
def pad(input: Tensor, pad: Sequence[Any], mode: str = "constant", value: Any = None) -> Tensor:
    if mode == "constant":
        if isinstance(value, int) and not is_batched(value):
            value = float(value)
        return constant_pad(input, pad, 0.0 if value is None else value)
    x = batched(input)
    if is_batched(value):
        raise Decline("only constant padding has a value")
    F.pad(x.packed.new_empty((1,) * x.ndim), (0,) * len(pad), mode, value)  # torch's own checks
    for n in x.dims[x.ndim - len(pad) // 2 - 1 :]:
        require_all(n > 0, "a dim is empty")
    amounts = _amounts(x, pad)
    if has_many_rows(dims := _padded_dims(x, amounts), x.device):
        numbers = [as_size(k) for k in pad]
        return moved(lambda t, *k: F.pad(t, k, mode, value), [x, *numbers], dims, x.axes)
    for d, (before, after) in amounts.items():
        n, size = x.dims[d], _padded(x.dims[d], before, after)
        require_all(size > 0, "nothing is left")
        for k in (before, after):
            if mode == "circular":
                decline_below(0, [k], "circular padding crops")
            if mode != "replicate":
                require_all(k < n if mode == "reflect" else k <= n, "an amount is too large")
        if not (_is_zero(before) and _is_zero(after)):
            x = take_along(x, d, map_index(SOURCES[mode], size, x.device, before, n))
    return x


@decomposition("_C._nn.pad_sequence")
def pad_sequence(
    sequences: Sequence[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    if len({x.dtype for x in sequences}) > 1 or padding_side not in ("left", "right"):
        raise Decline("the dtypes differ, or the side is unknown")
    longest = functools.reduce(larger, (x.shape[0] for x in sequences))
    padded = []
    for x in sequences:
        gap = longest - x.shape[0]
        ends = (gap, 0) if padding_side == "left" else (0, gap)
        padded.append(F.pad(x, (0, 0) * (x.ndim - 1) + ends, value=padding_value))
    return torch.stack(padded, 0 if batch_first else 1)
