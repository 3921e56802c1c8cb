import itertools
import operator

import pytest
import torch
import torch.nn.functional as F
from support import LENGTHS, NON_EMPTY, OTHER, batch, check

DTYPES = [torch.bool, torch.uint8, torch.int32, torch.float16, torch.float32, torch.float64]


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((LENGTHS, 3), (LENGTHS, 3)),
        ((LENGTHS, 3), (3,)),
        ((LENGTHS, 1), (OTHER,)),
        ((2, LENGTHS, 1), (1, 4)),
        ((LENGTHS, OTHER), (OTHER,)),
        ((LENGTHS, OTHER), (LENGTHS, 1)),
        ((LENGTHS, 1, OTHER), (NON_EMPTY, 1)),
        ((LENGTHS,), ()),
        (((1, 5, 1, 3, 1, 2, 0), 2), ((4, 1, 1, 3, 0, 1, 1), 2)),
        (((1, 3, 1, 3, 1, 3, 3), 2), (3, 1)),
    ],
)
def test_broadcasting(left, right):
    check(lambda a, b: (a * b, b - a, torch.where(a > 0, a, b)), batch(*left), batch(*right))


def test_operands_stored_in_different_orders():
    check(lambda a, b: a + b.T, batch(LENGTHS, OTHER), batch(OTHER, LENGTHS))
    check(lambda a: a + a.T, batch(LENGTHS, LENGTHS))


@pytest.mark.parametrize(("a", "b"), list(itertools.product(DTYPES, DTYPES)))
def test_scalars_promote_as_scalars(a, b):
    shared = torch.tensor(3).to(b)

    def f(x, s, t):
        pairs = [(x, s), (s, x), (t, s), (t, shared), (x, shared)]
        ops = [operator.mul, operator.lt, torch.maximum, lambda p, q: torch.where(x > 0, p, q)]
        return [op(p, q) for p, q in pairs for op in ops]

    check(f, batch(LENGTHS, dtype=a), batch(dtype=b), batch(dtype=a), gradients=False)


@pytest.mark.parametrize("dtype", DTYPES)
def test_sizes_promote_as_python_numbers(dtype):
    def f(x):
        n = x.shape[0]
        return x * n, n * x, x / (n * 5000), x * (1 / n), x > n, x.masked_fill(x > 0, n)

    check(f, batch(NON_EMPTY, dtype=dtype))


def test_activations_and_keywords():
    def f(x):
        y = F.leaky_relu(x * 1, 0.2, inplace=True)
        return y, F.gelu(x, approximate="tanh"), torch.add(input=x, other=y, alpha=2), 2**x, 1 - x

    check(f, batch(2, LENGTHS))


def test_clamp_between_a_number_and_a_size():
    def f(x):
        n = x.shape[0]
        return x.clamp(0, n - 1), x.clamp(min=-n, max=2), torch.clip(x, -n, n), x.clamp(max=n / 2)

    for dtype in (torch.int32, torch.float32):
        check(f, [x * 3 for x in batch(LENGTHS, dtype=dtype)])


def test_distributions():
    check(lambda x: torch.distributions.Normal(x, 1.0).log_prob(x * 2), batch((2, 5, 3)))


def test_conversions():
    check(lambda x: (x.double(), x.to(torch.int32), torch.ones(2).to(x.double())), batch(LENGTHS))
