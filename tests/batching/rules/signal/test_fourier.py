import math

import pytest
import torch
from support import NON_EMPTY, OTHER, batch, check, check_compiled
from torch import fft

KINDS = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]
SEVERAL = (2, 3, 9, 4, 4, 23, 5)


def signals(kind, *dims):
    return batch(*dims, dtype=torch.float32 if kind in ("rfft", "ihfft") else torch.complex64)


@pytest.mark.parametrize("shape", [(SEVERAL, 3), (SEVERAL, SEVERAL[::-1]), ((700, 900, 700), 4)])
@pytest.mark.parametrize("kind", KINDS)
def test_one_dim(kind, shape):
    op = getattr(fft, kind)

    def f(x):
        n = x.shape[0]
        sized = [op(x, k, 0, "ortho") for k in (5, 2 * n, n - 1)]
        return (
            *sized,
            op(x),
            op(x, dim=0, norm="forward"),
            op(x, n, norm="ortho") if len(shape[0]) > 3 else None,
        )

    check(f, signals(kind, *shape))


@pytest.mark.parametrize("shape", [(OTHER, 3, 4), (2, SEVERAL, 3), (2, OTHER, SEVERAL)])
@pytest.mark.parametrize("kind", KINDS)
def test_several_dims(kind, shape):
    two, every = getattr(fft, f"{kind}2"), getattr(fft, f"{kind}n")

    def f(x):
        return two(x), two(x, (3, -1), norm="ortho"), every(x), every(x, (x.shape[1], 4), (2, 0))

    check(f, signals(kind, *shape))


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64])
def test_real_signals(dtype):
    check(lambda x: (fft.fft(x), fft.ifft(x), fft.rfft(x)), batch(NON_EMPTY, dtype=dtype))


def test_real_bins_have_the_loops_phase():
    check(lambda x: fft.rfft(x).angle(), batch(tuple(range(1, 20)), dtype=torch.float64))


def test_a_nan_stays_in_its_example():
    xs = batch(SEVERAL)
    xs[2][0] = math.nan
    check(lambda x: fft.rfft(x).real, xs)


def test_shifts():
    check(lambda x: (fft.fftshift(x), fft.ifftshift(x, 0), fft.ifftshift(x, (1,))), batch(OTHER, 3))


def test_compiled():
    check_compiled(lambda x: (fft.rfft(x).abs(), fft.rfft(x, 8, 0).abs()), batch(OTHER, 4))


def test_no_dims():
    check(lambda x: torch.fft.fftn(x, dim=()), batch(2, 3), fallback="allow")


@pytest.mark.parametrize("kind", KINDS)
def test_large_images_get_a_call_for_each_shape(kind):
    two = getattr(fft, f"{kind}2")

    def f(x):
        wanted = [None, x.shape[1:], (8, -1), (x.shape[2], 6)]
        return [two(x, s, norm="ortho") for s in wanted] + [two(x, dim=(2, 0), norm="ortho")]

    check(f, signals(kind, 2, (30, 24, 30, 30), (28, 40, 28, 17)))
