"""The short-time Fourier transform: the frames of all examples go through one FFT."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap.batching.registry import rule
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size
from nestvmap.batching.tensor import BatchedNested, is_batched, wrap
from nestvmap.batching.toolkit.checks import require_nonempty
from nestvmap.batching.toolkit.dims import ragged_dims_in
from nestvmap.batching.toolkit.per_example import separately
from nestvmap.batching.toolkit.windows import Slide, Windows, prefers_separate_calls
from nestvmap.kernels.thresholds import thresholds_for


def _frames(windows: Windows, slide: Slide, pad_mode: str) -> Tensor:
    """(frames, n_fft, *the fixed leading dims)."""
    axis = windows.axis(0)
    if pad_mode == "constant":
        return windows.gather([slide.padded_taps(axis)], padded=True)
    taps, last = slide.taps(axis), axis.n_in - 1
    if pad_mode == "reflect":
        return windows.gather([last - (last - taps.abs()).abs()])
    if pad_mode == "replicate":
        return windows.gather([taps.clamp(min=0).minimum(last)])
    if pad_mode == "circular":
        return windows.gather([taps % axis.n_in])
    raise Decline("the padding mode is unknown")


@rule("stft")
def stft(
    input: BatchedNested,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    if any(map(is_batched, (n_fft, hop_length, win_length, window))):
        raise Decline("the window differs between examples")
    if input.ndim not in (1, 2) or align_to_window is not None:
        raise Decline("the input is not a signal, or the frames are aligned to the window")
    require_nonempty(input.dims)

    def call(x: Tensor, center: bool = center) -> Any:
        return torch.stft(
            x, n_fft, hop_length, win_length, window, center, pad_mode,
            normalized, onesided, return_complex,
        )  # fmt: skip

    length, pad = input.dims[-1], n_fft // 2 if center else 0
    if type(length) is not Size:
        out = call(input.packed.flatten(0, -2))
        dims = (*input.dims[:-1], *out.shape[1:])
        return wrap(input.run, out.unflatten(0, input.packed.shape[:-1]), dims, input.axes)
    (slide,) = Slide.all(1, n_fft, n_fft // 4 if hop_length is None else hop_length, 1, pad)
    count = slide.count(length)
    require_nonempty([count])
    shortest = {"reflect": pad + 1, "circular": pad}.get(pad_mode, 1)
    length.require_at_least(shortest, "the signal is shorter than its padding")
    if prefers_separate_calls(input, [count], n_fft / thresholds_for(input.device).stft_calls):
        return separately(call, [input], ragged_dims_in((*input.dims[:-1], 1, count)))
    windows = Windows(input, [count])
    frames = _frames(windows, slide, pad_mode if center else "replicate").movedim(1, -1)
    # Each frame is a signal with one frame: (frames, frequencies, 1[, real and imaginary]).
    signals = frames.flatten(0, -2)
    if input.run.traced:  # two spare ones, as the FFT asks whether there are none or one
        spectra = call(F.pad(signals, (0, 0, 2, 0)), center=False)[2:].squeeze(2)
    else:
        spectra = call(signals, center=False).squeeze(2)
    out = windows.wrap(spectra.unflatten(0, frames.shape[:-1]), (*windows.lead, *spectra.shape[1:]))
    return out if spectra.ndim == 2 else out.transpose(-1, -2)
