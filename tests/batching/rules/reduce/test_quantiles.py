import math

import pytest
import torch
from support import LENGTHS, NON_EMPTY, OTHER, batch, check, check_compiled

import nestvmap

SHAPES = [(NON_EMPTY, 3), (3, NON_EMPTY), (NON_EMPTY, OTHER), (4, 3), ()]


def with_ties_and_nans(*dims):
    xs = [x.float() for x in batch(*dims, dtype=torch.int64)]
    xs[1].fill_(math.nan)
    xs[3].view(-1)[::3] = math.nan
    return xs


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("op", [torch.median, torch.nanmedian])
def test_median(op, shape):
    f = lambda x: (op(x), op(x, 0), op(x, -1, keepdim=True))
    check(f, batch(*shape, dtype=torch.int32))
    check(f, with_ties_and_nans(*shape))


def test_median_of_nothing_and_of_infinities():
    check(lambda x: (x.median(), (x / 0).median()), batch(LENGTHS), gradients=False)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("how", ["linear", "lower", "higher", "nearest", "midpoint"])
@pytest.mark.parametrize("op", [torch.quantile, torch.nanquantile])
def test_quantile(op, how, shape):
    levels = torch.tensor([0.0, 0.1, 0.5, 1.0])

    def f(x):
        places = ((None, False), (None, True), (0, True), (-1, False))
        return [op(x, q, d, k, interpolation=how) for q in (0.3, levels) for d, k in places]

    check(f, with_ties_and_nans(*shape))


@pytest.mark.parametrize("how", ["lower", "higher", "nearest"])
def test_ranks_round_as_in_torch(how):
    levels = torch.arange(101) / 100

    def f(x):
        return [x.quantile(q, interpolation=how) for q in (levels, 0.1, 0.3, 0.7, 0.35)]

    check(f, batch(tuple(range(1, 102, 5))), gradients=False)


def test_per_example_levels():
    table = torch.randn(9)

    def f(x, q):
        return x.quantile(q, 0), x.quantile(q[0]), x.quantile(1 / x.shape[0], 1), table.quantile(q)

    check(f, batch(NON_EMPTY, OTHER), torch.rand(7, 2))


def test_a_level_beyond_one_raises():
    with pytest.raises(RuntimeError, match="range"):
        nestvmap.vmap(torch.quantile, fallback="allow")(batch(NON_EMPTY), torch.arange(7.0))


def test_compiled():
    check_compiled(lambda x: (x.median(), x.nanmedian(0), x.quantile(0.3, 0)), batch(NON_EMPTY, 2))


def test_ties_take_the_tangent_that_the_loop_takes():
    def f(x):
        return torch.func.jvp(lambda v: v.quantile(0.3, 0), (x.round(),), (x,))

    check(f, batch((3, 27, 2, 40), 4), gradients=False)
