"""Reductions. Over fixed dims each is one op on the buffer, over ragged dims a segment kernel."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nestvmap import kernels
from nestvmap.batching.layout import Lines, as_size, axes_without
from nestvmap.batching.plan import Plan, planned
from nestvmap.batching.registry import Alias, Op, family, rule
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size, require_same
from nestvmap.batching.tensor import BatchedNested, map_operands
from nestvmap.batching.toolkit.checks import require_nonempty
from nestvmap.batching.toolkit.dims import all_fixed, as_sequence, reduced_dims
from nestvmap.batching.toolkit.dtypes import accumulation_dtype, cast, is_inexact
from nestvmap.batching.toolkit.lines import (
    along_each,
    calls_beat,
    fixed_dims,
    lines_of,
    on_padded,
    shared_by_ties,
    wrap_reduced,
)
from nestvmap.batching.toolkit.per_example import separately

Kernel = Callable[[Tensor, Tensor], Tensor]


@planned
def over_fixed(op: Op, x: BatchedNested, dims: list[int], keepdim: bool, **options: Any) -> Any:
    """Reduce fixed dims, with one call of `op` on the packed buffer."""
    if not dims:
        packed, where = fixed_dims(x, dims)
        out = op(packed, dim=where, keepdim=keepdim, **options)
        return map_operands(partial(wrap_reduced, x, dims, keepdim), out)
    call = partial(op, dim=[x.physical(d) for d in dims], keepdim=keepdim, **options)
    axes = x.axes if keepdim else axes_without(x.axes, dims)
    return Plan(call, (x,), _left(x, dims, keepdim), axes)


def _left(x: BatchedNested, dims: list[int], keepdim: bool) -> list[Any]:
    return [1 if d in dims else n for d, n in enumerate(x.dims) if keepdim or d not in dims]


@planned
def over_lines(
    kernel: Kernel, x: BatchedNested, dims: list[int], keepdim: bool, picks: bool = False
) -> Any:
    """Reduce dims of which some are ragged, with a segment kernel. If it `picks`, none is empty."""
    sizes = [x.dims[d] for d in dims] if picks else []
    if len(dims) == 1 and x.axes == tuple(dims):
        args = x, x.dims[dims[0]], kernel, dims[0] + 1 if keepdim else None
        return Plan(_by_example, args, _left(x, dims, keepdim), (), nonempty=sizes)
    require_nonempty(sizes)
    lines = lines_of(x, dims)
    return lines.reduced(kernel(lines.packed, lines.offsets), keepdim)


def _by_example(packed: Tensor, n: Size, kernel: Kernel, kept: int | None) -> Tensor:
    out = kernel(packed, n.partition.offsets(packed.device))
    return out if kept is None else out.unsqueeze(kept)


@planned
def in_stages(op: Op, kernel: Kernel, x: BatchedNested, dims: list[int], keepdim: bool) -> Any:
    """Reduce the fixed dims among `dims` first, which is cheap and leaves the kernel less to do."""
    fixed, dtype = [d for d in dims if d not in x.axes], x.dtype
    if not fixed:
        return over_lines.decide(kernel, x, dims, keepdim)
    x = over_fixed(op, cast(x, accumulation_dtype(dtype)), fixed, keepdim)
    ragged = [d if keepdim else d - sum(f < d for f in fixed) for d in dims if d not in fixed]
    return cast(over_lines(kernel, x, ragged, keepdim), dtype)


def _reduce_flags(name: str, x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    """Reduce bools as bytes, for which torch's kernels are vectorised."""
    flags = x.view(torch.uint8)
    if name == "sum":
        return flags.sum(dims, keepdim, dtype=torch.int32).long()
    return (flags.amax if name == "any" else flags.amin)(dims, keepdim).bool()


def _reduce_separately(op: Op, x: BatchedNested, dim: Any, keepdim: bool) -> BatchedNested | None:
    """`along_each` for a reduction that takes `dim` and `keepdim`."""
    if len(x.axes) < 2 or (isinstance(dim, (tuple, list)) and not dim):
        return None
    dims, name = reduced_dims(x, dim), op.__name__
    if all_fixed(x, dims):
        return None

    def call(t: Tensor) -> Tensor:
        if t.dtype == torch.bool and name in ("sum", "any", "all") and 0 < t.numel() < 2**31:
            return _reduce_flags(name, t, dims, keepdim)
        return op(t, dims, keepdim)

    return along_each(call, x, dims, keepdim)


@planned
def sum_(input: BatchedNested, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    dims = reduced_dims(input, dim)
    if all_fixed(input, dims):
        return over_fixed.decide(torch.sum, input, dims, keepdim, dtype=dtype)
    x = cast(input, dtype)
    if is_inexact(x.dtype):
        return in_stages.decide(torch.sum, kernels.segment_sum, x, dims, keepdim)
    if x.dtype == torch.bool and not x.run.traced and x.packed.numel() <= 2**24:
        # float32 has the fastest kernels, and counts this far exactly.
        count = in_stages(torch.sum, kernels.segment_sum, cast(x, torch.float32), dims, keepdim)
        return cast(count, dtype or torch.int64)
    return cast(
        in_stages(torch.sum, kernels.segment_sum, cast(x, torch.int64), dims, keepdim), dtype
    )


@planned
def mean(input: BatchedNested, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    dims = reduced_dims(input, dim)
    if all_fixed(input, dims):
        return over_fixed.decide(torch.mean, input, dims, keepdim, dtype=dtype)
    if not is_inexact(dtype or input.dtype):
        raise Decline("the mean of integers needs a dtype")
    if dtype is None:
        return in_stages.decide(torch.mean, kernels.segment_mean, input, dims, keepdim)
    x = cast(input, accumulation_dtype(dtype))
    return cast(in_stages(torch.mean, kernels.segment_mean, x, dims, keepdim), dtype)


def sum_or_mean(op: Op) -> Op:
    in_one_call = sum_ if op.__name__ == "sum" else mean

    @planned
    def apply(
        input: BatchedNested, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
    ) -> Any:
        if dtype is None and (out := _reduce_separately(op, input, dim, keepdim)) is not None:
            return out
        return in_one_call.decide(input, dim, keepdim, dtype=dtype)

    return apply


family(sum_or_mean, "sum mean")


@rule("Tensor.sum_to_size", alias=Alias.MAYBE)
def sum_to_size(input: BatchedNested, *sizes: Any, size: Any = None) -> BatchedNested:
    wanted = [as_size(n) for n in as_sequence(sizes, size)]
    extra = input.ndim - len(wanted)
    if extra < 0:
        raise Decline("the size has too many dims")
    ones = [d for d, n in enumerate(wanted, extra) if type(n) is int and n == 1]
    for d, n in enumerate(wanted, extra):
        if d not in ones:
            require_same(input.dims[d], n)
    if not is_inexact(input.dtype):
        raise Decline("the dtype depends on whether anything is summed")
    x = sum_(input, ones, keepdim=True) if ones else input
    return sum_(x, list(range(extra))) if extra else x


@rule("nansum")
def nansum(
    input: BatchedNested, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> BatchedNested:
    if input.dtype.is_complex:
        raise Decline("the input is complex")
    return sum_(
        input.like(input.packed.masked_fill(input.packed.isnan(), 0)), dim, keepdim, dtype=dtype
    )


@rule("nanmean")
def nanmean(
    input: BatchedNested, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> BatchedNested:
    if not input.dtype.is_floating_point or not is_inexact(dtype or input.dtype):
        raise Decline("the mean needs floats")
    count = sum_(input.like(~input.packed.isnan()), dim, keepdim).packed
    total = nansum(input, dim, keepdim, dtype=dtype)
    return total.like(total.packed / count)


@rule("count_nonzero")
def count_nonzero(input: BatchedNested, dim: Any = None) -> BatchedNested:
    return sum_(input.like(input.packed != 0), dim)


@rule("logsumexp special.logsumexp")
@planned
def logsumexp(input: BatchedNested, dim: Any, keepdim: bool = False) -> Any:
    dims = reduced_dims(input, dim)
    if isinstance(dim, (tuple, list)) and not dim:
        raise Decline("no dim is named")
    if all_fixed(input, dims):
        return over_fixed.decide(torch.logsumexp, input, dims, keepdim)
    if (out := _reduce_separately(torch.logsumexp, input, dims, keepdim)) is not None:
        return out
    x = input if is_inexact(input.dtype) else cast(input, torch.get_default_dtype())
    # Not in stages: a row of -inf would turn a gradient of zero into NaN.
    return over_lines.decide(kernels.segment_logsumexp, x, dims, keepdim)


@rule("prod")
def prod(
    input: BatchedNested, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> BatchedNested:
    dims = reduced_dims(input, dim)
    if len(dims) < 2 and all_fixed(input, dims):
        packed, (where,) = fixed_dims(input, dims)
        return wrap_reduced(input, dims, keepdim, packed.prod(where, keepdim, dtype=dtype))
    lines = lines_of(input, dims)
    (out,) = on_padded(lines, 1, lambda block: [block.prod(1, dtype=dtype)], reduces=True)
    return lines.reduced(out, keepdim)


def any_or_all(op: Op) -> Op:
    """`any` counts the true elements, and `all` the false ones."""
    every = op.__name__ == "all"

    @planned
    def apply(input: BatchedNested, dim: Any = None, keepdim: bool = False) -> Any:
        if (out := _reduce_separately(op, input, dim, keepdim)) is not None:
            return out
        dims = [] if isinstance(dim, (tuple, list)) and not dim else reduced_dims(input, dim)
        if all_fixed(input, dims):
            return over_fixed.decide(op, input, dims, keepdim)
        found = input.packed.logical_not() if every else input.packed.bool()
        count = sum_(input.like(found), dims, keepdim)
        answer = count.packed == 0 if every else count.packed != 0
        return count.like(answer.byte() if input.dtype == torch.uint8 else answer)

    return apply


family(any_or_all, "any all")


def _require_ordered(x: BatchedNested, dims: list[int]) -> None:
    if x.dtype.is_complex:
        raise Decline("complex numbers have no order")
    require_nonempty(x.dims[d] for d in dims)


@planned
def _amax_or_amin(largest: bool, x: BatchedNested, dims: list[int], keepdim: bool) -> Any:
    if all_fixed(x, dims):
        return over_fixed.decide(torch.amax if largest else torch.amin, x, dims, keepdim)
    _require_ordered(x, [])
    kernel = kernels.segment_amax if largest else kernels.segment_amin
    return over_lines.decide(kernel, x, dims, keepdim, True)  # at once: ties share the gradient


def amax_or_amin(op: Op) -> Op:
    largest = op.__name__ == "amax"

    @planned
    def apply(input: BatchedNested, dim: Any = None, keepdim: bool = False) -> Any:
        if (out := _reduce_separately(op, input, dim, keepdim)) is not None:
            return out
        return _amax_or_amin.decide(largest, input, reduced_dims(input, dim), keepdim)

    return apply


family(amax_or_amin, "amax amin")


@rule("aminmax")
def aminmax(input: BatchedNested, *, dim: Any = None, keepdim: bool = False) -> Any:
    dims = reduced_dims(input, dim)
    if dim is None:
        low, high = (extreme_value(largest, input, dims, keepdim) for largest in (False, True))
    else:
        low, high = (_amax_or_amin(largest, input, dims, keepdim) for largest in (False, True))
    return torch.return_types.aminmax((low, high))


def extreme_with_index(
    largest: bool, x: BatchedNested, dims: list[int], keepdim: bool
) -> list[BatchedNested]:
    """The first extreme of each line, and its row-major index along `dims`."""
    _require_ordered(x, dims)
    if all_fixed(x, dims):
        packed, where = fixed_dims(x, dims)
        if len(where) == 1:
            found = packed.max(where[0], keepdim) if largest else packed.min(where[0], keepdim)
            return [wrap_reduced(x, dims, keepdim, part) for part in found]
    elif len(dims) == 1:
        op = torch.max if largest else torch.min
        if (out := along_each(lambda t: op(t, dims[0], keepdim), x, dims, keepdim)) is not None:
            return out
    lines = Lines(x, dims)
    kernel = kernels.segment_max if largest else kernels.segment_min
    return [lines.reduced(part, keepdim) for part in kernel(lines.packed, lines.offsets)]


def extreme_value(largest: bool, x: BatchedNested, dims: list[int], keepdim: bool) -> BatchedNested:
    """`amax` or `amin`, except that NaNs share the gradient as other ties do."""
    if len(dims) == x.ndim and not keepdim and calls_beat(4 + 12 * x.packed.requires_grad, x):
        return separately(torch.max if largest else torch.min, [x], [])
    if not x.packed.requires_grad:
        return _amax_or_amin(largest, x, dims, keepdim)
    _require_ordered(x, dims)
    lines = lines_of(x, dims)
    kernel = kernels.segment_amax if largest else kernels.segment_amin
    value = kernel(lines.packed.detach(), lines.offsets)
    return lines.reduced(shared_by_ties(lines, value), keepdim)


def max_or_min(op: Op) -> Op:
    largest = op.__name__ == "max"
    result = getattr(torch.return_types, op.__name__)

    def reduce(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
        if dim is not None:
            return result(extreme_with_index(largest, input, reduced_dims(input, dim), keepdim))
        return extreme_value(largest, input, list(range(input.ndim)), False)

    def apply(input: Any, *args: Any, **named: Any) -> Any:
        # A tensor that is named `dim`, or comes with `keepdim`, is a dim.
        if "other" in named or (len(args) == 1 and not named and isinstance(args[0], Tensor)):
            return (torch.maximum if largest else torch.minimum)(input, *args, **named)
        return reduce(input, *args, **named)

    return apply


family(max_or_min, "max min")


def arg_extreme(op: Op) -> Op:
    largest = op.__name__ == "argmax"

    def apply(input: BatchedNested, dim: Any = None, keepdim: bool = False) -> BatchedNested:
        if input.dtype == torch.bool:
            raise Decline("the input is boolean")
        if dim is None and not keepdim and calls_beat(8, input):
            return separately(op, [input], [])
        return extreme_with_index(
            largest, input.like(input.packed.detach()), reduced_dims(input, dim), keepdim
        )[1]

    return apply


family(arg_extreme, "argmax argmin")
