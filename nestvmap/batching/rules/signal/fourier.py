"""`torch.fft`.

Along a ragged dim, examples of one shape share a call. Where that would be many small calls, and in
a graph, the transform is a convolution with a chirp (Bluestein), which padding does not change.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap import kernels
from nestvmap.batching.arithmetic import larger
from nestvmap.batching.layout import Lines, as_size, batched, positions, to_ragged
from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.registry import Op, family
from nestvmap.batching.signals import Decline, Rerun
from nestvmap.batching.size import Size
from nestvmap.batching.tensor import BatchedNested, is_batched, wrap
from nestvmap.batching.toolkit.blocks import Alike
from nestvmap.batching.toolkit.dims import ragged_dims_in
from nestvmap.batching.toolkit.dtypes import cast, is_inexact
from nestvmap.batching.toolkit.lines import on_padded
from nestvmap.batching.toolkit.per_example import separately
from nestvmap.kernels.transfer import widest_float

SWAPPED = {None: "forward", "backward": "forward", "forward": "backward", "ortho": "ortho"}


def _convolve(block: Tensor) -> list[Tensor]:
    """(lines, length, signals + 1): convolve the signals with the last one, taken as symmetric."""
    signals, half, length = block[..., :-1], block[..., -1:], block.shape[1]
    kernel = torch.cat([half, torch.zeros_like(half[:, :1]), half[:, 1:].flip(1)], 1)
    product = torch.fft.fft(signals, 2 * length, 1) * torch.fft.fft(kernel, dim=1)
    return [torch.fft.ifft(product, dim=1)[:, :length]]


def _transform(x: Any, norm: str | None) -> Any:
    """The complex transform along the last dim, which is ragged."""
    lines = Lines(x, [x.ndim - 1])
    packed, partition, device = lines.packed, lines.partition, x.device
    n, at = partition.on(device)[partition.owners(device)], partition.positions(device)
    wide = widest_float(device)
    angle = (at * at % (2 * n)).to(wide) * math.pi / n
    chirp = torch.polar(torch.ones_like(angle), -angle)[:, None]
    signals = packed.reshape(packed.shape[0], packed.shape[1:].numel()) * chirp
    both = Lines(
        wrap(
            x.run,
            torch.cat([signals, chirp.conj()], 1),
            (*lines.x.grid.sizes, signals.shape[1] + 1),
        ),
        [len(lines.outer)],
    )
    power = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}[norm]
    out = on_padded(both, 0, _convolve)[0] * chirp / n[:, None].to(wide) ** power
    return lines.along(out.reshape(packed.shape).to(x.dtype))


def _resized(x: Tensor, n: Any) -> Tensor:
    have = x.shape[-1]
    return x if have is n else F.pad(x[..., :n], (0, larger(n - have, 0)))


def _conjugate(x: Any) -> Any:
    return x.like(x.packed.conj().resolve_conj())


def _of_own_length(name: str, x: Any, n: Size, norm: str | None) -> Tensor:
    """Any 1-D transform along the last dim, through the complex forward one."""
    n.require_at_least(1, "an example is empty")
    x = x if is_inexact(x.dtype) else cast(x, torch.get_default_dtype())
    real, half = not x.dtype.is_complex, n // 2 + 1
    if x.dtype.to_real() not in (torch.float32, torch.float64) or (
        name in ("rfft", "ihfft") and not real
    ):
        raise Decline("the dtype is not supported")
    x, inverse = cast(x, x.dtype.to_complex()), name.startswith("i")
    if name in ("irfft", "hfft"):
        x = _resized(x, half)
        x, real = torch.cat([x, _conjugate(x[..., 1 : n - half + 1].flip(-1))], -1), False
    else:
        x = _resized(x, n)
    x = to_ragged(x, x.ndim - 1, n)
    out = _conjugate(_transform(_conjugate(x), SWAPPED[norm])) if inverse else _transform(x, norm)
    if name in ("irfft", "hfft"):
        return out.like(out.packed.real.contiguous())
    if real:  # rounding must not give these a phase: its sign would show in `angle`
        at = positions(n, x.device)
        out = torch.complex(out.real, out.imag.masked_fill((at == 0) | (2 * at == n), 0))
    return out[..., :half] if name in ("rfft", "ihfft") else out


def _by_shape(call: Op, x: BatchedNested, sizes: Sequence[Any], dims: Sequence[int]) -> Any:
    """`call(block, *sizes)` for each shape of example, or None if the examples are too small.

    `call` counts dims from the right, as a block may also be a single example.
    """
    alike = Alike.if_large(x, [n for n in (*x.dims, *sizes) if type(n) is Size])
    if alike is None:
        return None
    out = list(x.dims)
    for n, d in zip(sizes, dims):
        out[d] = out[d] if n is None else n
    if 2 * len(alike.groups) > x.run.count:  # too few share a shape to pay for stacking them
        return separately(call, [x, *sizes], ragged_dims_in(out))
    parts = list(map(call, alike.stack(x), *map(alike.values, sizes)))
    return alike.join(parts, ragged_dims_in(out))


def one_dim(op: Op) -> Op:
    name = op.__name__.removeprefix("fft_")

    def apply(input: Tensor, n: Any = None, dim: int = -1, norm: str | None = None) -> Tensor:
        x = batched(input)
        dim = x.wrap_dim(dim)
        have, halved = x.dims[dim], name in ("irfft", "hfft")
        n = (2 * (have - 1) if halved else have) if n is None else as_size(n)
        if type(n) is Size:
            out = _by_shape(lambda block, k: op(block, k, dim - x.ndim, norm), x, [n], [dim])
            if out is not None:
                return out
            return _of_own_length(name, x.movedim(dim, -1), n, norm).movedim(-1, dim)
        if dim in x.axes:
            lines = Lines(x, [dim])
            line_bytes = n * x.packed.shape[1:].numel() * x.dtype.itemsize
            lines.x.grid.outer(len(lines.outer)).reserve(line_bytes)
            padded = kernels.to_padded(lines.packed, lines.offsets, n)
            dims = (*x.dims[:dim], n, *x.dims[dim + 1 :])
            x = wrap(x.run, padded.movedim(1, x.physical(dim)), dims, lines.outer)
        return x.like(op(x.packed, n, x.physical(dim), norm))

    return apply


def several_dims(op: Op) -> Op:
    name = op.__name__.removeprefix("fft_")[:-1]
    default = (-2, -1) if op.__name__.endswith("2") else None
    last = one_dim(getattr(torch.fft, name))
    other = one_dim(torch.fft.ifft if name.startswith("i") else torch.fft.fft)

    def apply(input: Tensor, s: Any = None, dim: Any = default, norm: str | None = None) -> Tensor:
        x: Any = batched(input)
        s = s if s is None or isinstance(s, (tuple, list)) else (s,)
        if dim is None:
            dim = range(-(x.ndim if s is None else len(s)), 0)
        dims = [x.wrap_dim(d) for d in ((dim,) if isinstance(dim, int) else dim)]
        if not dims:  # not a Decline: torch's own batching rule would transform every dim
            x.run.abort(Rerun(LoopOnly.BAD_CALL, "a Fourier transform over no dim"))
        if len(set(dims)) < len(dims):
            raise Decline("a dim is repeated")
        if not any(d in x.axes for d in dims) and not any(map(is_batched, s or ())):
            return x.like(op(x.packed, s, [x.physical(d) for d in dims], norm))
        sizes = [None] * len(dims) if s is None else map(as_size, s)
        sizes = [
            None if type(n) is int and n == -1 else n for n, d in zip(sizes, dims, strict=True)
        ]

        def call(block: Tensor, *lengths: int | None) -> Tensor:
            wanted = s and [-1 if n is None else n for n in lengths]
            return op(block, wanted, [d - x.ndim for d in dims], norm)

        if (out := _by_shape(call, x, sizes, dims)) is not None:
            return out
        steps = [(other, n, d) for n, d in zip(sizes[:-1], dims)]
        # The real side of a one-sided transform is its first step or its last.
        steps.insert(0 if name in ("rfft", "ihfft") else len(steps), (last, sizes[-1], dims[-1]))
        for step, n, d in steps:
            x = step(x, n, d, norm)
        return x

    return apply


KINDS = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
family(one_dim, " ".join(f"fft.{kind}" for kind in KINDS))
family(several_dims, " ".join(f"fft.{kind}{suffix}" for kind in KINDS for suffix in "2n"))


def shift(op: Op) -> Op:
    extra = int(op.__name__.endswith("ifftshift"))

    def apply(input: BatchedNested, dim: Any = None) -> Tensor:
        dims = range(input.ndim) if dim is None else (dim,) if isinstance(dim, int) else dim
        return input.roll([(input.dims[d] + extra) // 2 for d in dims], list(dims))

    return apply


family(shift, "fft.fftshift fft.ifftshift")
