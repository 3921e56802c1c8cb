import pytest
import torch
import torch.nn.functional as F
from support import LENGTHS, NON_EMPTY, OTHER, batch, check

import nestvmap
from nestvmap.kernels import thresholds

H, W = tuple(n + 2 for n in NON_EMPTY), tuple(n + 2 for n in OTHER)
SHAPES = [
    ((2, H), 1), ((OTHER, H), 1), ((LENGTHS, 2, 5), 1), ((2, OTHER, 5), 1), ((2, H, W), 2),
    ((LENGTHS, 2, H, 4), 2), ((1, 2, 4, W), 2), ((2, 4, 5), 2), ((2, W, 3, H), 3),
]  # fmt: skip


@pytest.fixture(params=["gathered", "separate calls"], autouse=True)
def either_way(request, monkeypatch):
    monkeypatch.setattr(thresholds.CPU, "call_cost", 2**60 if request.param == "gathered" else 0)


@pytest.mark.parametrize(("shape", "rank"), SHAPES)
def test_sliding(shape, rank):
    largest, mean, norm = (getattr(F, f"{name}_pool{rank}d") for name in ("max", "avg", "lp"))

    def f(x):
        return (
            largest(x, 2),
            largest(x, 3, 2, 1, ceil_mode=True, return_indices=True),
            largest(x, 2, 2, 1, ceil_mode=True),
            largest(x, 3, 1, 1, 2, return_indices=True),
            mean(x, 2),
            mean(x, 3, 2, 1, ceil_mode=True),
            mean(x, 2, ceil_mode=True),
            mean(x, 3, stride=3, padding=1, ceil_mode=True, count_include_pad=False),
            mean(x, 2, 1, 1, **({"divisor_override": -5} if rank > 1 else {})),
            norm(x, 2, 2, ceil_mode=True),
        )

    check(f, batch(*shape))


@pytest.mark.parametrize(("shape", "rank"), SHAPES)
def test_adaptive(shape, rank):
    largest, mean = (getattr(F, f"adaptive_{name}_pool{rank}d") for name in ("max", "avg"))

    def f(x, y):
        sizes = [1, 4, (y.shape[0], None, 2)[:rank]]
        return [(mean(x, n), largest(x, n), largest(x, n, return_indices=True)) for n in sizes]

    check(f, batch(*shape), batch(OTHER))


def test_ties_nans_and_infinities_go_to_torchs_index():
    xs = [x.float() for x in batch(2, H, W, dtype=torch.int64)]
    xs[1][:, 1:3] = torch.nan
    xs[3].fill_(-torch.inf)

    def f(x):
        return F.max_pool2d(x, 3, 1, 1, return_indices=True), F.adaptive_max_pool2d(x, 2, True)

    check(f, xs)
    check(lambda x: (F.avg_pool2d(x, 3, 1, 1), F.adaptive_avg_pool2d(x, 2)), xs)


def test_dtypes():
    check(lambda x: F.max_pool2d(x, 2, padding=1), batch(2, H, W, dtype=torch.int64))
    halves = batch(2, H, W, dtype=torch.bfloat16)
    check(lambda x: (F.avg_pool2d(x, 3), F.adaptive_avg_pool2d(x, 2)), halves)


def test_too_short_an_example_raises():
    with pytest.raises(RuntimeError, match="too small"):
        nestvmap.vmap(lambda x: F.max_pool2d(x, 2))(batch(2, NON_EMPTY, W))
