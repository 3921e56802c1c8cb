"""Ops that draw. Their rules run only under randomness="different", or when nothing is drawn.

Each makes its numbers from `uniform`. The op itself, on no elements, checks the options.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.layout import Frame, as_size, batched
from nestvmap.batching.number import Number
from nestvmap.batching.registry import Op, decomposition, family, rule
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested, is_batched, packed_of
from nestvmap.batching.toolkit.checks import require_all
from nestvmap.batching.toolkit.creation import check_options, frame_of, reserve_copy
from nestvmap.batching.toolkit.dims import as_sequence, shape_of
from nestvmap.batching.toolkit.literals import as_scalar
from nestvmap.batching.toolkit.noise import own_seeds, uniform
from nestvmap.batching.toolkit.per_example import separately
from nestvmap.kernels.transfer import widest_float

WIDEST_RANGE = 2**62


def _digits(dtype: torch.dtype) -> int:
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def _wide(dtype: torch.dtype) -> torch.dtype:
    require_all(dtype.is_floating_point or dtype.is_complex, "the dtype is not a float")
    return torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32


def _unit(frame: Frame, like: Tensor, generator: Any) -> Tensor:
    """A buffer of numbers in [0, 1), with the dtype and device of `like`."""
    values = uniform(frame, _wide(like.dtype), like.device, generator)
    if like.dtype.is_complex:
        values = torch.complex(values, uniform(frame, values.dtype, like.device, generator))
    elif values.dtype != like.dtype:  # rounding could give 1
        scale = 2.0 ** _digits(like.dtype)
        values = values.mul_(scale).floor_().div_(scale)
    return values.to(like.dtype)


def _centred(frame: Frame, dtype: torch.dtype, device: torch.device, generator: Any) -> Tensor:
    """The same, evenly about 0 in (-1, 1)."""
    return uniform(frame, dtype, device, generator).mul_(2).sub_(1 - 2.0 ** -_digits(dtype))


def _gaussian(frame: Frame, like: Tensor, generator: Any) -> Tensor:
    part = lambda: _centred(frame, _wide(like.dtype), like.device, generator).erfinv_()
    values = torch.complex(part(), part()) if like.dtype.is_complex else part().mul_(math.sqrt(2))
    return values.to(like.dtype)


def _waits(frame: Frame, device: torch.device, generator: Any) -> Tensor:
    """Exponential with rate 1, and never 0."""
    values = uniform(frame, dtype := widest_float(device), device, generator)
    return values.neg_().clamp_(max=-(2.0 ** -_digits(dtype)) / 2).log1p_().neg_()


def _frame_like(input: Tensor) -> Frame:
    return Frame(current(), shape_of(input), getattr(input, "axes", ()))


def _blank(input: Tensor) -> Tensor:
    return packed_of(input).new_empty(0)


def _with_zero_gradient(out: BatchedNested, *operands: Any) -> Any:
    """A draw depends on its parameters, as torch's does, with a derivative of zero."""
    for x in operands:
        if isinstance(x, Tensor) and torch.is_grad_enabled() and packed_of(x).requires_grad:
            always = torch.ones((), dtype=torch.bool, device=out.device)
            out = out.like(out.packed.where(always, _frame_like(out).fill(x).to(out.dtype)))
    return out


def shaped(draw: Callable[..., Tensor]) -> Callable[[Op], Op]:
    def make(op: Op) -> Op:
        def apply(*sizes: Any, size: Any = None, **options: Any) -> BatchedNested:
            check_options(options)
            frame = frame_of(as_sequence(sizes, size))
            return frame.wrap(draw(frame, op((0,), **options), options.get("generator")))

        return apply

    return make


def like(draw: Callable[..., Tensor]) -> Callable[[Op], Op]:
    def make(op: Op) -> Op:
        def apply(input: Tensor, **options: Any) -> BatchedNested:
            check_options(options)
            frame = _frame_like(input)
            return frame.wrap(draw(frame, op(_blank(input), **options), options.get("generator")))

        return apply

    return make


family(shaped(_unit), "torch.rand", keeps_order=True)
family(shaped(_gaussian), "torch.randn", keeps_order=True)
family(like(_unit), "torch.rand_like", keeps_order=True)
family(like(_gaussian), "torch.randn_like", keeps_order=True)


def _pop_arguments(names: str, args: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    """Take the arguments with these names from a call. The first, `low`, may be left out."""
    given = {name: options.pop(name) for name in names.split() if name in options}
    missing = [name for name in names.split() if name not in given]
    if len(args) > len(missing):
        raise Decline("there are too many arguments")
    return {"low": 0} | given | dict(zip(reversed(missing), reversed(args)))


def _integers(frame: Frame, low: Any, high: Any, like: Tensor, options: Any) -> Any:
    check_options(options)
    low, high, (least, most) = as_size(low), as_size(high), _whole_range(like.dtype)
    span = high - low
    require_all(span > 0, "the range is empty")
    if type(span) is not Size and span > WIDEST_RANGE and span not in (2**63 - 1, 2**63):
        raise Decline("the range is too wide to draw from evenly")
    for end in (low, high - 1):
        if like.dtype != torch.int64 or type(end) is not Size:
            require_all((end >= least) & (end <= most), "the range does not fit the dtype")
    bits = uniform(frame, torch.int64, like.device, options.get("generator"))
    if is_batched(low) or is_batched(high):
        return (frame.wrap(bits) % span + low).to(like.dtype)
    return frame.wrap(bits.remainder_(min(span, 2**63 - 1)).add_(low).to(like.dtype))


def _whole_range(dtype: torch.dtype) -> tuple[int, int]:
    """The least and the greatest of the consecutive integers that a dtype holds."""
    if dtype.is_floating_point:
        return -(2 ** _digits(dtype)), 2 ** _digits(dtype)
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


@rule("torch.randint", keeps_order=True)
def randint(*args: Any, **options: Any) -> Tensor:
    given = _pop_arguments("low high size", args, options)
    blank = torch.randint(1, (0,), **options)
    return _integers(frame_of(given["size"]), given["low"], given["high"], blank, options)


@rule("torch.randint_like", keeps_order=True)
def randint_like(input: Tensor, *args: Any, **options: Any) -> Tensor:
    given = _pop_arguments("low high", args, options)
    blank = torch.randint_like(_blank(input), 1, **options)
    return _integers(frame_of(shape_of(input)), given["low"], given["high"], blank, options)


@rule("Tensor.random_")
def random_(input: BatchedNested, *args: Any, **options: Any) -> Tensor:
    given = _pop_arguments("from to", args, options)
    high = _whole_range(input.dtype)[1] + 1 if given.get("to") is None else given["to"]
    drawn = _integers(_frame_like(input), given.get("from", 0), high, input, options)
    return _with_zero_gradient(drawn, input)


@rule("torch.randperm", keeps_order=True)
def randperm(n: Any, **options: Any) -> Tensor:
    check_options(options)
    frame, blank = frame_of([n]), torch.randperm(0, **options)
    if blank.dtype not in (torch.int64, torch.int32):
        raise Decline("the dtype is not one for indices")
    order = uniform(frame, torch.int64, blank.device, options.get("generator")).argsort(-1)
    if frame.axes:  # shuffle all rows, then gather each example's in the order that they fell
        grid, device = frame.grid, order.device
        order = order[grid.owners(device)[order].argsort(stable=True)]
        order = grid.coordinate(0, device)[order]
    return frame.wrap(order.to(blank.dtype))


def _coins(frame: Frame, p: Any, like: Tensor, generator: Any) -> BatchedNested:
    chance = batched(p, like.device) if isinstance(p, Number) else p
    if isinstance(chance, Tensor):
        if not (chance.dtype.is_floating_point or isinstance(p, Number)):
            raise Decline("the probabilities are not floats")
        chance = frame.place(chance).detach().to(like.device)
        frame.run.require_or_assert((chance >= 0) & (chance <= 1), "a probability is not valid")
    else:
        require_all(0 <= p <= 1, "the probability is not between 0 and 1")
    values = uniform(frame, widest_float(like.device), like.device, generator)
    return _with_zero_gradient(frame.wrap(values.lt_(chance).to(like.dtype)), like, p)


@rule("bernoulli", keeps_order=True)
def bernoulli(input: Tensor, p: Any = None, *, generator: Any = None) -> Tensor:
    if isinstance(p, Tensor):
        raise Decline("a parameter that must be a number is given as a tensor")
    return _coins(_frame_like(input), input if p is None else p, input, generator)


@rule("Tensor.bernoulli_")
def bernoulli_(input: BatchedNested, p: Any = 0.5, *, generator: Any = None) -> Tensor:
    return _coins(_frame_like(input), p, input, generator)


def leaky(op: Op) -> Op:
    def apply(
        input: Tensor,
        lower: Any = 1 / 8,
        upper: Any = 1 / 3,
        training: bool = False,
        inplace: Any = None,  # or the generator, by position
        generator: Any = None,
    ) -> Tensor:
        if any(is_batched(k) or isinstance(k, Tensor) for k in (lower, upper)):
            raise Decline("a parameter is not a number that all examples share")
        x = batched(input)
        op(_blank(x), lower, upper, training)
        if not training:
            return x.like(op(x.packed, lower, upper))
        slopes = _unit(_frame_like(x), x, generator or inplace or None)
        return x.like(x.packed * slopes.mul_(upper - lower).add_(lower).where(x.packed <= 0, 1))

    return apply


family(leaky, "torch.rrelu F.rrelu", keeps_order=True)


def by_rejection(op: Op) -> Op:
    """Rule for an op that takes as many of the generator's numbers as it happens to need."""

    def apply(*args: Any, generator: Any = None) -> BatchedNested:
        if isinstance(args[-1], torch.Generator):
            args, generator = args[:-1], args[-1]
        if not all(isinstance(x, Tensor) for x in args):
            raise Decline("a parameter is not a tensor")
        frame = Frame.of(args)
        if frame.run.traced:
            return frame.wrap(op(*map(frame.fill, args), generator=generator))
        places = iter(range(frame.run.count))
        with own_seeds(frame.run, args[0].device, generator) as seed_for:

            def draw(*own: Tensor) -> Tensor:
                seed_for(next(places))
                return op(*[x.contiguous() for x in own], generator=generator)

            return separately(draw, args, sorted(frame.axes))

    return apply


family(by_rejection, "torch.poisson torch.binomial", keeps_order=True)


def _parameter(frame: Frame, like: Tensor, k: Any) -> Any:
    """A number or a tensor, as it broadcasts against the frame's buffer."""
    k = as_scalar(k, like.dtype, like.device) if isinstance(k, Number) else k
    return frame.place(k).detach() if isinstance(k, Tensor) else k


def _require(frame: Frame, condition: Any, reason: str) -> None:
    if isinstance(condition, Tensor):
        frame.run.require_or_assert(condition, reason)
    else:
        require_all(condition, reason)


def _normal(frame: Frame, like: Tensor, mean: Any, std: Any, generator: Any) -> BatchedNested:
    centre, width = (_parameter(frame, like, k) for k in (mean, std))
    _require(frame, width >= 0, "the deviation is negative")
    values = _gaussian(frame, like, generator).mul_(width).add_(centre)
    return _with_zero_gradient(frame.wrap(values), like, mean, std)


@rule("torch.normal", keeps_order=True)
def normal(mean: Any, std: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
    check_options(options)
    if size is not None:
        _require_numbers(mean, std)
        frame, x = frame_of(size), torch.normal(0.0, 1.0, (0,), **options)
    else:
        frame = Frame.of([k for k in (mean, std) if isinstance(k, Tensor)])
        x = mean if isinstance(mean, Tensor) else std
    return _normal(frame, x, mean, std, options.get("generator"))


def _require_numbers(*parameters: Any) -> None:
    if any(isinstance(k, Tensor) and (k.ndim or packed_of(k).requires_grad) for k in parameters):
        raise Decline("a parameter that must be a number is given as a tensor")


@rule("Tensor.normal_")
def normal_(
    input: BatchedNested, mean: Any = 0.0, std: Any = 1.0, *, generator: Any = None
) -> Tensor:
    _require_numbers(mean, std)
    return _normal(_frame_like(input), input, mean, std, generator)


@rule("Tensor.uniform_")
def uniform_(input: BatchedNested, *ends: Any, generator: Any = None, **named: Any) -> Tensor:
    given = {"from": 0, "to": 1} | dict(zip(("from", "to"), ends)) | named
    if len(given) > 2 or len(ends) > 2 or not input.dtype.is_floating_point:
        raise Decline("it is not a range of floats")
    _require_numbers(*given.values())
    frame, wide = _frame_like(input), _blank(input).to(_wide(input.dtype))
    low, high = (_parameter(frame, wide, k) for k in given.values())
    _require(frame, (low <= high) & (high - low <= torch.finfo(input.dtype).max), "a bad range")
    values = _unit(frame, wide, generator).mul_(high - low).add_(low).to(input.dtype)
    low = low.to(input.dtype) if isinstance(low, Tensor) else low
    return _with_zero_gradient(frame.wrap(values.where(values < high, low)), input)  # by rounding


def fill(draw: Callable[..., Tensor]) -> Callable[[Op], Op]:
    """`draw(frame, device, generator, *parameters)` gives the values."""

    def make(op: Op) -> Op:
        def apply(input: BatchedNested, *args: Any, generator: Any = None, **named: Any) -> Tensor:
            if any(map(is_batched, (*args, *named.values()))):
                raise Decline("a parameter differs between examples")
            op(_blank(input), *args, **named)
            fits = input.dtype.is_floating_point or op is Tensor.geometric_
            require_all(fits, "the dtype is not a float")
            frame = _frame_like(input)
            values = draw(frame, input.device, generator, *args, **named)
            return _with_zero_gradient(frame.wrap(values.to(input.dtype)), input)

        return apply

    return make


def _exponential(frame: Frame, device: torch.device, generator: Any, lambd: float = 1) -> Tensor:
    return _waits(frame, device, generator).div_(lambd)


def _geometric(frame: Frame, device: torch.device, generator: Any, p: float) -> Tensor:
    return _waits(frame, device, generator).div_(-math.log1p(-p)).ceil_()


def _cauchy(
    frame: Frame, device: torch.device, generator: Any, median: float = 0, sigma: float = 1
) -> Tensor:
    angles = _centred(frame, widest_float(device), device, generator).mul_(math.pi / 2)
    return angles.tan_().mul_(sigma).add_(median)


def _log_normal(
    frame: Frame, device: torch.device, generator: Any, mean: float = 1, std: float = 2
) -> Tensor:
    values = _centred(frame, widest_float(device), device, generator).erfinv_()
    return values.mul_(std * math.sqrt(2)).add_(mean).exp_()


family(fill(_exponential), "Tensor.exponential_")
family(fill(_geometric), "Tensor.geometric_")
family(fill(_cauchy), "Tensor.cauchy_")
family(fill(_log_normal), "Tensor.log_normal_")


@rule("multinomial", keeps_order=True)
def multinomial(
    input: Tensor, num_samples: Any, replacement: bool = False, *, generator: Any = None
) -> Tensor:
    x, count = batched(input), as_size(num_samples)
    *lead, n = x.dims
    reserve_copy(x)
    if x.ndim > 2 or not x.dtype.is_floating_point:
        raise Decline("the weights are not a vector or a matrix of floats")
    require_all((count > 0) & (n > 0), "there is nothing to draw")
    wide, ragged = widest_float(x.device), Size in (type(n), type(count))
    lines = x.like if ragged else lambda packed: packed  # a fixed last dim needs no rule
    weights = x.packed.detach().to(wide)
    x.run.require_or_assert(weights >= 0, "a weight is not valid")
    ends: Any = lines(weights).cumsum(-1)
    total = ends[..., -1].unsqueeze(-1)
    valid = (packed_of(total) > 0) & (packed_of(total) < math.inf)
    x.run.require_or_assert(valid, "the sum of the weights is not valid")
    if not (replacement or (type(count) is int and count == 1)):
        require_all(count <= n, "there are too few categories")
        return x.like(weights / _waits(_frame_like(x), x.device, generator)).topk(count, -1).indices
    frame = frame_of([*lead, count])
    points = 1 - uniform(frame, wide, x.device, generator)
    if ragged:
        return torch.searchsorted(ends, frame.wrap(points) * total)
    return frame.wrap(torch.searchsorted(ends, points.mul_(total)))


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
