import pytest
import torch
import torch.nn.functional as F
from support import batch, check

import nestvmap

HEIGHTS, WIDTHS = (4, 7, 5, 12), (9, 4, 5, 6)


@pytest.mark.parametrize("window", [(2, None, 0), (3, 2, 1)])
@pytest.mark.parametrize(
    ("rank", "shape"),
    [(1, (2, HEIGHTS)), (1, (WIDTHS, 2, 6)), (2, (1, 2, HEIGHTS, WIDTHS)), (3, (1, HEIGHTS, 4, 5))],
)
def test_max_unpool(rank, shape, window):
    pool, unpool = getattr(F, f"max_pool{rank}d"), getattr(F, f"max_unpool{rank}d")

    def f(x):
        pooled = pool(x, *window, return_indices=True)
        return unpool(*pooled, *window, output_size=x.shape[-rank:])

    check(f, batch(*shape))


def test_max_unpool_stays_in_its_example():
    unpool = lambda x, at: F.max_unpool1d(x, at, 2)
    xs = batch(1, (1, 2))
    check(unpool, xs, [torch.tensor([[1]]), torch.tensor([[0, 3]])])
    with pytest.raises(RuntimeError):
        nestvmap.vmap(unpool)(xs, [torch.tensor([[2]]), torch.tensor([[0, 3]])])


@pytest.mark.filterwarnings("ignore:.*window", "ignore:The length of signal")
@pytest.mark.parametrize("lead", [(), (2,)])
@pytest.mark.parametrize("n_fft", [8, 9])
def test_istft(lead, n_fft):
    window = (torch.rand(6, dtype=torch.float64) + 0.5).requires_grad_()

    def f(x):
        return (
            torch.istft(x, n_fft),
            torch.istft(x, n_fft, 3, center=False, length=20),
            x.istft(n_fft, 2, 6, window, normalized=True, length=2 * x.shape[-1] - 1),
        )

    check(f, batch(*lead, 5, HEIGHTS, dtype=torch.complex128))


def test_istft_refuses_windows_that_leave_a_gap():
    f = lambda x: torch.istft(x, 8, window=torch.hann_window(8), center=False)
    with pytest.raises(RuntimeError, match="overlap"):
        nestvmap.vmap(f)(batch(5, HEIGHTS, dtype=torch.complex64))


def test_unpooling_large_images():
    def f(x):
        return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape[1:])

    check(f, batch(2, (40, 51), (61, 30)))
