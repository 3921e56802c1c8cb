"""Ops that draw. Their rules run only under randomness="different", or when nothing is drawn."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.arithmetic import LIMIT
from nestvmap.batching.layout import Frame, as_size, batched
from nestvmap.batching.number import Number
from nestvmap.batching.registry import Op, decomposition, family, rule
from nestvmap.batching.rules.create.factories import like, shaped
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size
from nestvmap.batching.tensor import BatchedNested, is_batched
from nestvmap.batching.toolkit.checks import require_all
from nestvmap.batching.toolkit.creation import (
    check_options,
    frame_of,
    options_like,
    packed_shape,
    reserve_copy,
)
from nestvmap.batching.toolkit.dims import shape_of
from nestvmap.batching.toolkit.literals import as_scalar
from nestvmap.kernels.transfer import widest_float

family(shaped, "torch.rand torch.randn", keeps_order=True)
family(like, "torch.rand_like torch.randn_like", keeps_order=True)


def _pop_arguments(names: str, args: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    """Take the arguments with these names from a call. The first, `low`, may be left out."""
    given = {name: options.pop(name) for name in names.split() if name in options}
    missing = [name for name in names.split() if name not in given]
    if len(args) > len(missing):
        raise Decline("there are too many arguments")
    return {"low": 0} | given | dict(zip(reversed(missing), reversed(args)))


def _integers(frame: Frame, low: Any, high: Any, options: dict[str, Any]) -> Tensor:
    check_options(options)
    options.pop("memory_format", None)
    low, high = as_size(low), as_size(high)
    if type(low) is not Size and type(high) is not Size:
        return frame.wrap(torch.randint(low, high, packed_shape(frame), **options))
    span, dtype = high - low, options.pop("dtype", None) or torch.int64
    require_all(span > 0, "the range is empty")
    if type(span) is Size and not (span.run.traced or span.at_most(2**32 - 1)):
        raise Decline("the range is too wide to draw from evenly")
    bits = frame.wrap(torch.randint(LIMIT, packed_shape(frame), **options))
    for end in (low, high - 1):
        as_scalar(end, dtype, bits.device)  # declines unless it fits
    return (bits % span + low).to(dtype)


@rule("torch.randint", keeps_order=True)
def randint(*args: Any, **options: Any) -> Tensor:
    given = _pop_arguments("low high size", args, options)
    return _integers(frame_of(given["size"]), given["low"], given["high"], options)


@rule("torch.randint_like", keeps_order=True)
def randint_like(input: Tensor, *args: Any, **options: Any) -> Tensor:
    given = _pop_arguments("low high", args, options)
    frame = frame_of(shape_of(input))
    return _integers(frame, given["low"], given["high"], options_like(input, options))


@rule("torch.randperm", keeps_order=True)
def randperm(n: Any, *, dtype: Any = None, **options: Any) -> BatchedNested:
    check_options(options)
    if dtype not in (None, torch.int64, torch.int32):
        raise Decline("the dtype is not one for indices")
    frame = frame_of([n])
    order = torch.randint(LIMIT, packed_shape(frame), **options).argsort(-1)
    if frame.axes:  # shuffle all rows, then gather each example's in the order that they fell
        grid, device = frame.grid, order.device
        order = order[grid.owners(device)[order].argsort(stable=True)]
        order = grid.coordinate(0, device)[order]
    return frame.wrap(order.to(dtype or torch.int64))


def draw_per_element(op: Op) -> Op:
    """Rule for an op that draws once for each element of its broadcast tensor arguments."""

    def apply(*args: Any, **options: Any) -> BatchedNested:
        given = (*args, *options.values())
        if any(isinstance(a, Number) for a in given):
            raise Decline("a parameter is a per-example number")
        frame = Frame.of([a for a in given if isinstance(a, Tensor)])

        def spread(a: Any) -> Any:
            return frame.fill(a) if isinstance(a, Tensor) else a

        filled, named = list(map(spread, args)), {k: spread(a) for k, a in options.items()}
        try:
            return frame.wrap(op(*filled, **named))
        except TypeError:
            if any(isinstance(a, Tensor) and not a.ndim for a in given[1:]):
                raise Decline("a parameter that must be a number is given as a tensor") from None
            raise

    return apply


family(
    draw_per_element, "bernoulli torch.poisson torch.binomial torch.rrelu F.rrelu", keeps_order=True
)


@rule("torch.normal", keeps_order=True)
def normal(mean: Any, std: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
    if size is not None:
        frame = frame_of(size)
        # Unlike torch.empty, this op ignores a default device.
        blank = torch.normal(0.0, 1.0, (0,), **options).new_empty(())
        check_options(options)
        target = frame.wrap(blank.expand(packed_shape(frame)))
        return normal_(target, mean, std, generator=options.get("generator"))
    x = mean if isinstance(mean, Tensor) else std
    mean, std = (
        as_scalar(k, x.dtype, x.device) if isinstance(k, Number) else k for k in (mean, std)
    )
    return draw_per_element(torch.normal)(mean, std, **options)


def fill(op: Op) -> Op:
    """Rule for an op that fills its argument with draws."""

    def apply(input: BatchedNested, *args: Any, **options: Any) -> BatchedNested:
        if any(map(is_batched, (*args, *options.values()))):
            raise Decline("a parameter differs between examples")
        reserve_copy(input)
        packed = input.packed.clone(memory_format=torch.contiguous_format)
        return input.like(op(packed, *args, **options))

    return apply


family(fill, "Tensor.exponential_ Tensor.cauchy_ Tensor.log_normal_ Tensor.geometric_")
family(fill, "Tensor.random_")


def _parameter(x: BatchedNested, k: Any) -> Any:
    return as_scalar(k, x.dtype, x.device) if is_batched(k) else k


@rule("Tensor.normal_")
def normal_(input: BatchedNested, mean: Any = 0.0, std: Any = 1.0, **options: Any) -> Tensor:
    if not (is_batched(mean) or is_batched(std)):
        return fill(Tensor.normal_)(input, mean, std, **options)
    require_all(std >= 0, "the deviation is negative")
    return normal_(input, **options) * _parameter(input, std) + _parameter(input, mean)


@rule("Tensor.uniform_")
def uniform_(input: BatchedNested, *ends: Any, **options: Any) -> Tensor:
    if not any(map(is_batched, ends)):
        return fill(Tensor.uniform_)(input, *ends, **options)
    low, high = (_parameter(input, k) for k in ends)
    require_all(ends[0] <= ends[1], "the range is empty")
    values = uniform_(input, **options) * (high - low) + low
    return values.masked_fill(values >= high, low)  # by rounding


@rule("Tensor.bernoulli_")
def bernoulli_(input: BatchedNested, p: Any = 0.5, **options: Any) -> Tensor:
    if isinstance(p, Number):
        p = batched(p, input.device).float()
    if isinstance(p, Tensor):
        p = Frame(input.run, input.dims, input.axes).fill(p)
    return fill(Tensor.bernoulli_)(input, p, **options)


@rule("multinomial", keeps_order=True)
def multinomial(
    input: Tensor, num_samples: Any, replacement: bool = False, **options: Any
) -> Tensor:
    x, count = batched(input), as_size(num_samples)
    *lead, n = x.dims
    reserve_copy(x)
    if x.ndim > 2 or not x.dtype.is_floating_point:
        raise Decline("the weights are not a vector or a matrix of floats")
    require_all((count > 0) & (n > 0), "there is nothing to draw")
    if type(n) is not Size and type(count) is not Size:
        drawn = x.packed.flatten(0, -2).multinomial(count, replacement, **options)
        return x.like(drawn.view(*x.packed.shape[:-1], count))
    wide = widest_float(x.device)
    weights = x.like(x.packed.detach().to(wide))
    total: Any = weights.sum(-1, keepdim=True)
    valid = weights.packed.isfinite() & (weights.packed >= 0)
    x.run.require_or_assert(valid, "a weight is not valid")
    x.run.require_or_assert(total.packed > 0, "the weights add up to zero")
    if not replacement:
        require_all(count <= n, "there are too few categories")
        waits = torch.empty_like(weights.packed).exponential_(**options)
        return weights.like(weights.packed / waits).topk(count, -1).indices
    frame, ends = frame_of([*lead, count]), weights.cumsum(-1)
    points = torch.rand(packed_shape(frame), dtype=wide, device=x.device, **options)
    return torch.searchsorted(ends, (1 - frame.wrap(points)) * ends[..., -1].unsqueeze(-1))


@decomposition("F.gumbel_softmax")
def gumbel_softmax(
    logits: Tensor, tau: Any = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1
) -> Tensor:
    noise = torch.empty_like(logits).exponential_().log()
    soft = ((logits - noise) / tau).softmax(dim)
    if not hard:
        return soft
    peak = torch.zeros_like(soft).scatter(dim, soft.argmax(dim, keepdim=True), 1.0)
    return peak - soft.detach() + soft
