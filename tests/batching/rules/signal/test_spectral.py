import pytest
import torch
from support import NON_EMPTY, OTHER, batch, check, check_compiled

import nestvmap
from nestvmap.kernels import thresholds

SAMPLES = tuple(n + 7 for n in NON_EMPTY)


@pytest.mark.filterwarnings("ignore:stft with return_complex", "ignore:A window was not")
@pytest.mark.parametrize("call_cost", [0, 2**60])
@pytest.mark.parametrize("shape", [(SAMPLES,), (2, SAMPLES), (OTHER, SAMPLES), (OTHER, 12), (12,)])
def test_stft(shape, call_cost, monkeypatch):
    monkeypatch.setattr(thresholds.CPU, "call_cost", call_cost)
    window = torch.rand(6, requires_grad=True)

    def f(x):
        modes = ("reflect", "constant", "replicate", "circular")
        return (
            [torch.stft(x, 8, 3, 6, window, pad_mode=m, return_complex=True) for m in modes],
            x.stft(7, center=False, normalized=True, onesided=False, return_complex=True),
            torch.stft(x, 8, return_complex=False),
            torch.stft(torch.complex(x, x.cos()), 4),
        )

    check(f, batch(*shape))


def test_a_signal_too_short_to_reflect_raises():
    with pytest.raises(RuntimeError, match="Padding size"):
        nestvmap.vmap(lambda x: x.stft(8, return_complex=True))(batch((9, 4)))


def test_compiled():
    window = torch.hann_window(8)
    check_compiled(lambda x: x.stft(8, window=window, return_complex=True).abs(), batch(SAMPLES))
