import pytest
import torch

from nestvmap import kernels
from nestvmap.kernels.noise import noise, scramble


def places(count, salt):
    return torch.arange(count) * (scramble(salt) | 1)


@pytest.mark.parametrize("shape", [(1, 1), (0, 3), (3, 0), (130, 7), (3, 300)])
@pytest.mark.parametrize("seed", [1, scramble(5), -(2**63)])
def test_every_back_end_gives_the_same_numbers(shape, seed, backend):
    args = places(shape[0], 0), places(shape[1], 1), seed
    with kernels.use_backend("reference"):
        want = noise(*args, torch.float32)
    assert torch.equal(noise(*args, torch.float32), want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_noise_is_uniform_and_independent_of_its_neighbours(dtype):
    def draw(seed):
        values = noise(places(512, 0), places(512, 1), seed, dtype)
        return (values % 1000 + 0.5).double() / 1000 if dtype == torch.int64 else values.double()

    a, b = draw(scramble(0)), draw(scramble(1))
    assert a.min() >= 0 and a.max() < 1
    for x, y in (a, b), (a[1:], a[:-1]), (a[:, 1:], a[:, :-1]), (a[1:, 1:], a[:-1, :-1]):
        counts = ((x * 20).long() * 20 + (y * 20).long()).flatten().bincount(minlength=400)
        chi_squared = (counts - x.numel() / 400).square().sum() / (x.numel() / 400)
        assert abs(chi_squared - 399) < 5 * 28
