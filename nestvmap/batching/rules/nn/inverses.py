"""The ops that undo pooling and the short-time Fourier transform."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap.batching.arithmetic import product
from nestvmap.batching.layout import as_size
from nestvmap.batching.registry import Op, as_user_code, decomposition, family
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import require_same
from nestvmap.batching.toolkit.checks import (
    require_all,
    require_nonempty,
    require_shape,
    require_shared,
)
from nestvmap.batching.toolkit.dims import any_ragged, ragged_dims_in, shape_of
from nestvmap.batching.toolkit.per_example import separately
from nestvmap.batching.toolkit.windows import per_dim, prefers_separate_calls


def max_unpool(op: Op) -> Op:
    rank = int(op.__name__[-2])

    def apply(
        input: Tensor,
        indices: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        output_size: Any = None,
    ) -> Tensor:
        dims = shape_of(input)
        if input.ndim - rank not in (1, 2) or not input.dtype.is_floating_point:
            raise Decline("the input has the wrong rank or dtype")
        if indices.dtype != torch.int64:
            raise Decline("the indices are not int64")
        require_shape(indices, dims)
        widths, pads = per_dim(kernel_size, rank), per_dim(padding, rank, least=0)
        steps = widths if stride is None else per_dim(stride, rank)
        sizes = [(n - 1) * s + k - 2 * p for n, s, k, p in zip(dims[-rank:], steps, widths, pads)]
        if output_size is not None:
            given = output_size[2:] if len(output_size) == rank + 2 else output_size
            wanted = [as_size(n) for n in given]
            for n, default, step in zip(wanted, sizes, steps, strict=True):
                require_all(
                    (default - step < n) & (n < default + step), "the output size is invalid"
                )
            sizes = wanted
        require_nonempty([*dims, *sizes])
        if any_ragged(sizes) and prefers_separate_calls(input, sizes, 4):
            call = lambda x, at, *size: op(x, at, widths, steps, pads, size)
            ragged = ragged_dims_in((*dims[:-rank], *sizes))
            return separately(call, [input, indices, *sizes], ragged)
        return _scattered(input, indices, sizes)

    return apply


@as_user_code
def _scattered(input: Tensor, indices: Tensor, sizes: list[Any]) -> Tensor:
    rank = len(sizes)
    blank = input.new_zeros((*shape_of(input)[:-rank], product(sizes)))
    return blank.scatter(-1, indices.flatten(-rank), input.flatten(-rank)).unflatten(-1, sizes)


family(max_unpool, "F.max_unpool1d F.max_unpool2d F.max_unpool3d")


@decomposition("istft")
def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Tensor:
    require_shared(n_fft, hop_length, win_length)
    hop = n_fft // 4 if hop_length is None else hop_length
    width = n_fft if win_length is None else win_length
    if input.ndim not in (2, 3) or not input.is_complex() or not 0 < hop <= width <= n_fft:
        raise Decline("the input is not a spectrogram, or the window is invalid")
    if return_complex or onesided is False or n_fft <= 2:
        raise Decline("the spectrum may be two-sided")
    *_, bins, frames = shape_of(input)
    require_same(bins, n_fft // 2 + 1)
    require_nonempty(shape_of(input))
    real = input.dtype.to_real()
    if window is None:
        window = torch.ones(width, dtype=real, device=input.device)
    if window.dtype != real:
        raise Decline("the window has another dtype")
    require_shape(window, (width,))
    left = (n_fft - width) // 2
    window = F.pad(window, (left, n_fft - width - left)).unsqueeze(1)
    pieces = torch.fft.irfft(input, n_fft, -2, "ortho" if normalized else None) * window

    total, start = n_fft + hop * (frames - 1), n_fft // 2 if center else 0
    size = total - 2 * start if length is None else as_size(length)
    require_nonempty([size])
    signal, envelope = (
        F.fold(t, (1, total), (1, n_fft), stride=(1, hop))[..., 0, 0, start : start + size]
        for t in (pieces, window.square().expand(n_fft, frames))
    )
    require_all((envelope >= 1e-11).all(), "the windows leave a gap")
    return F.pad(signal / envelope, (0, size - signal.shape[-1]))
