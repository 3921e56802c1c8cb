"""Factories whose values follow from their position: ranges, identities and windows."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.layout import Frame, as_size, batched, positions, to_fixed
from nestvmap.batching.registry import Op, family, rule
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size, constant_size, make_number
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested, is_batched
from nestvmap.batching.toolkit.checks import decline_below, require_all
from nestvmap.batching.toolkit.creation import frame_of, refuse_leaf, reserve
from nestvmap.batching.toolkit.gathers import number_per_row, ramp
from nestvmap.batching.toolkit.literals import as_scalar, scalar_values
from nestvmap.kernels.transfer import widest_float


def as_number(x: Any) -> Any:
    """An argument that torch reads as a number, as a Python or per-example one."""
    if not isinstance(x, Tensor):
        if type(x).__module__ != "numpy":
            return x
        return float(x) if x.dtype.kind == "b" else x.item()
    if x.ndim or x.requires_grad or x.is_complex():
        raise Decline("a tensor is not a real number")
    if type(x) is not BatchedNested:
        return x.item()
    x.run.note_read()
    values = scalar_values(x).to(x.run.host)
    return make_number(x.run, values.double() if x.is_floating_point() else values.long())


def _empty_with(options: dict[str, Any], default: torch.dtype | None = None) -> Tensor:
    """An empty tensor with the dtype and device that these keywords ask for."""
    refuse_leaf(options)
    options = options | {"dtype": options.get("dtype") or default}
    return torch.empty(0, **options)


def _as_whole(k: Any) -> Any:
    if isinstance(k, int):
        return k
    if type(k) is not float or not k.is_integer():
        raise Decline("a fractional range has an integer dtype")
    return int(k)


@rule("torch.arange", keeps_order=True)
def arange(*args: Any, **options: Any) -> BatchedNested:
    names = ("end",) if len(args) == 1 and "end" not in options else ("start", "end", "step")
    given = dict(zip(names, args)) | {
        name: options.pop(name) for name in ("start", "end", "step") if name in options
    }
    start, end, step = map(as_number, (given.get("start", 0), given["end"], given.get("step", 1)))
    whole = all(isinstance(k, int) for k in (start, end, step))
    sample = _empty_with(options, torch.int64 if whole else None)
    if sample.dtype == torch.bool or sample.is_complex():
        raise Decline("there is no range of this dtype")
    if not (whole or sample.is_floating_point()):
        start, end, step = map(_as_whole, (start, end, step))
        whole = True
    if whole:
        start, end, step = map(as_size, (start, end, step))
    length = end if type(start) is int and start == 0 else end - start
    if not (whole and type(step) is int and step == 1):
        ahead = ((step > 0) & (length >= 0)) | ((step < 0) & (length <= 0))
        require_all(ahead, "the step does not lead from start to end")
        if whole and type(step) is int and step > 0:
            length = (length + (step - 1)) // step
        else:
            length = -(-length // step) if whole else math.ceil(length / step)
    length = length if type(length) is Size else constant_size(current(), length)
    reserve(frame_of([length]), 8)
    index = positions(length, sample.device)
    if whole:
        values = ramp(start, length, step, sample.device).packed
    else:
        first, stride = (number_per_row(k, index.grid, sample.device) for k in (start, step))
        values = index.packed.to(widest_float(sample.device)) * stride + first
    return index.like(values.to(sample.dtype, copy=values is index.packed))


def _counting(n: Any, device: torch.device) -> tuple[BatchedNested, Any]:
    """`arange(n)` along a ragged dim, and `n` for each of its rows."""
    size = n if type(n) is Size else constant_size(current(), n)
    reserve(frame_of([size]), 8)
    index = positions(size, device)
    return index, number_per_row(size, index.grid, device)


def _half_steps_are_widened() -> bool:
    """Whether `linspace` takes half-precision steps in float32, as later versions of torch do."""
    half, single = (
        torch.linspace(0, 1, 13, dtype=dtype, device="cpu")
        for dtype in (torch.bfloat16, torch.float32)
    )
    return half.equal(single.bfloat16())


WIDENS_HALF = _half_steps_are_widened()


def _spaced(start: Any, end: Any, steps: Any, dtype: torch.dtype, device: Any) -> BatchedNested:
    """Even steps with torch's rounding, on which a later `.long()` depends."""
    if dtype.is_complex or dtype == torch.bool:
        raise Decline("there is no real range of this dtype")
    steps = as_size(steps)
    index, n = _counting(steps, device)
    exact = dtype if dtype.is_floating_point else widest_float(device)
    exact = torch.promote_types(exact, torch.float32) if WIDENS_HALF else exact
    frame = Frame(index.run, index.dims)
    if any(isinstance(k, Tensor) and k.ndim for k in (start, end)):
        raise Decline("an end is not a number")
    first, last = (frame.place(as_scalar(k, dtype, device)).to(exact) for k in (start, end))
    step = (last - first) / (n - 1).clamp(min=1).to(exact)
    early = (index.packed < n // 2) | (n == 1)  # each half counts from its own end
    base = torch.where(early, first, last)
    count = torch.where(early, index.packed, index.packed - (n - 1)).to(exact)
    out = index.like(
        torch.addcmul(base, step, count) if exact.itemsize > 2 else base + step * count
    )
    return out if type(steps) is Size else to_fixed(out, [0])


@rule("torch.linspace", keeps_order=True)
def linspace(start: Any, end: Any, steps: Any, **options: Any) -> Tensor:
    sample = _empty_with(options)
    return _spaced(start, end, steps, sample.dtype, sample.device).to(sample.dtype)


@rule("torch.logspace", keeps_order=True)
def logspace(start: Any, end: Any, steps: Any, base: Any = 10.0, **options: Any) -> Tensor:
    sample = _empty_with(options)
    if not sample.is_floating_point():
        raise Decline("the dtype is not a real floating-point one")
    start, end = (as_scalar(k, sample.dtype, sample.device) for k in (start, end))
    powers = _spaced(start, end, steps, widest_float(sample.device), sample.device)
    return (base**powers).to(sample.dtype)


def _cosines(t: Tensor, *weights: float) -> Tensor:
    waves = (w * (-1) ** k * torch.cos(2 * math.pi * k * t) for k, w in enumerate(weights))
    return sum(waves, torch.zeros_like(t))


def _kaiser(t: Tensor, beta: float = 12.0) -> Tensor:
    return torch.i0(beta * (4 * t * (1 - t)).sqrt()) / torch.i0(t.new_full((), beta))


# Each window as a function of the way through it, from 0 to 1.
WINDOWS: dict[str, Any] = {
    "hann_window": lambda t: _cosines(t, 0.5, 0.5),
    "hamming_window": lambda t, alpha=0.54, beta=0.46: _cosines(t, alpha, beta),
    "blackman_window": lambda t: _cosines(t, 0.42, 0.5, 0.08),
    "bartlett_window": lambda t: 1 - (2 * t - 1).abs(),
    "kaiser_window": _kaiser,
}


def window(op: Op) -> Op:
    def apply(window_length: Any, periodic: bool = True, *shape: Any, **options: Any) -> Tensor:
        named = {key: options.pop(key) for key in ("alpha", "beta") if key in options}
        sample = _empty_with(options)
        if not sample.is_floating_point() or any(map(is_batched, (*shape, *named.values()))):
            raise Decline("the dtype is not floating-point, or the window's shape varies")
        index, n = _counting(as_size(window_length), sample.device)
        t = index.packed.to(widest_float(sample.device)) / (n if periodic else n - 1)
        values = WINDOWS[op.__name__](t, *shape, **named)
        return index.like(values.masked_fill(n == 1, 1).to(sample.dtype))

    return apply


family(window, " ".join(f"torch.{name}" for name in WINDOWS), keeps_order=True)


def frequencies(op: Op) -> Op:
    def apply(n: Any, d: Any = 1.0, **options: Any) -> Tensor:
        sample, n = _empty_with(options), as_size(n)
        if not sample.is_floating_point():
            raise Decline("the dtype is not a real floating-point one")
        decline_below(1, [n], "there are no samples")
        one_sided = "rfft" in op.__name__
        bins: Tensor = batched(ramp(0, n // 2 + 1 if one_sided else n, 1, sample.device))
        if not one_sided:
            bins = torch.where(2 * bins >= n, bins - n, bins)
        return bins.to(sample.dtype) * (1.0 / (n * as_number(d)))

    return apply


family(frequencies, "fft.fftfreq fft.rfftfreq", keeps_order=True)
