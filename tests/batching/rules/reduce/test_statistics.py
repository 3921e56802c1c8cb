import math

import pytest
import torch
from support import LENGTHS, NON_EMPTY, OTHER, batch, check, check_compiled

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")
SEVERAL = (2, 3, 9, 4, 4, 23, 5)


@pytest.mark.parametrize("shape", [(SEVERAL, 3), (3, SEVERAL), (SEVERAL, SEVERAL[::-1]), (2, 3)])
@pytest.mark.parametrize("op", [torch.var, torch.std, torch.var_mean, torch.std_mean])
def test_variance(op, shape):
    def f(x):
        legacy = op(x), op(x, False), op(x, unbiased=False), op(x, 0, False, True)
        return *legacy, op(x, -1), op(x, (0, 1), keepdim=True), op(x, dim=0, correction=1.5)

    check(f, batch(*shape))


@pytest.mark.parametrize("correction", [0, 1])
def test_too_few_elements(correction):
    check(lambda x: torch.std_mean(x, 0, correction=correction), batch(LENGTHS, 2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64])
def test_dtypes(dtype):
    check(lambda x: (x.std(), torch.var_mean(x, 0)), batch(SEVERAL, 2, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_constant_has_no_spread_and_no_gradient(dtype):
    xs = [torch.full((n, 2), 0.1, dtype=dtype) for n in range(2, 30)]
    check(lambda x: x.std(0), xs, rtol=0, atol=0)


def test_magnitudes_and_nans_stay_in_their_example():
    xs = batch(SEVERAL)
    xs[0] *= 1e25
    xs[2] += 1e4
    xs[3][0] = math.nan
    check(torch.std, xs, gradients=False)


@pytest.mark.parametrize("shape", [(3, SEVERAL), (SEVERAL,), (1, SEVERAL), (SEVERAL, 5), (3, 4)])
def test_cov_and_corrcoef(shape):
    check(lambda x: (x.cov(), torch.cov(x, correction=0), x.corrcoef()), batch(*shape))


def test_cov_of_one_observation():
    check(lambda x: (x.cov(), x.cov(correction=0)), batch(2, NON_EMPTY), gradients=False)


def test_weighted_cov():
    def f(x, counts, weights):
        both = {"fweights": counts + 1, "aweights": weights.exp()}
        return x.cov(**both), [x.cov(correction=0, **{k: w}) for k, w in both.items()]

    check(f, batch(3, SEVERAL), batch(SEVERAL, dtype=torch.int64), batch(SEVERAL))


def test_trace():
    wide = tuple(n + 2 for n in LENGTHS)
    for shape in ((LENGTHS, wide), (3, SEVERAL[1:]), (3, 3)):
        check(torch.trace, batch(*shape))
    # Torch 2.11's own gradient is wrong for tall matrices.
    check(torch.trace, batch(LENGTHS, OTHER), gradients=False)


def test_compiled():
    check_compiled(lambda x: (x.std(), torch.var_mean(x, 0), x.T.cov()), batch(SEVERAL, 3))


@pytest.mark.parametrize("op", [torch.var_mean, torch.std_mean])
def test_the_mean_beside_a_variance_treats_infinity_as_torch_does(op):
    xs = [torch.tensor(x) for x in ([math.inf, 1.0], [1.0, 2.0, math.inf], [1.0, 2.0])]
    check(op, xs, fallback="allow")
