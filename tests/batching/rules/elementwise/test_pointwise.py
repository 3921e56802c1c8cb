import itertools
import operator

import pytest
import torch
import torch.nn.functional as F
from layouts import check_raises, each
from support import LENGTHS, NON_EMPTY, OTHER, batch, check
from torch.testing import assert_close

from nestvmap import vmap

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


@each(
    {
        "clamp": lambda x, k: x.clamp(min=k),
        "bounds": lambda x, k: x.clamp(k, k + 1),
        "masked_fill": lambda x, k: x.masked_fill(x > 1, k),
        "tensor": lambda x, k: x.masked_fill(x > 1, torch.tensor(k)),
        "assigned": lambda x, k: x.clone().__setitem__(x > 1, torch.tensor(k)),
        "index_fill": lambda x, k: x.index_fill(0, torch.tensor([0]), k),
        "fill": lambda x, k: x.clone().fill_(k),
        "pow": lambda x, k: x**k,
    }
)
@pytest.mark.parametrize(("dtype", "large"), [(torch.uint8, 300), (torch.float16, 70_000)])
def test_numbers_that_overflow_raise(f, dtype, large):
    check_raises(f, batch((2, 3), dtype=dtype), [2, large])


@each({"clamp": lambda x, k: x.clamp(max=k), "bounds": lambda x, k: x.clamp(1, k)})
@pytest.mark.parametrize(("dtype", "large"), [(torch.uint8, 300), (torch.float16, 70_000)])
def test_an_upper_bound_beyond_the_dtype(f, dtype, large):
    """torch 2.16 accepts it for integers, and torch 2.14 raises."""
    xs, bounds = batch((2, 3), dtype=dtype), [2, large]
    try:
        want = list(map(f, xs, bounds))
    except RuntimeError:
        check_raises(f, xs, bounds)
    else:
        assert_close(list(vmap(f, fallback="allow", split="allow")(xs, bounds)), want)


@each(
    {
        "where": lambda x, k: torch.where(x > 1, x.byte(), k * 100),
        "negative power": lambda x, k: x ** (k - 3),
        "isin": lambda x, k: torch.isin(x, k > 2),
        "real in a list": lambda x, k: x.new_tensor([x.sum() / 2]),
    }
)
def test_numbers_that_do_not_suit_integers_raise(f):
    check_raises(f, batch((2, 3), dtype=torch.int32), [2, 3])


@pytest.mark.parametrize("name", ["add", "sub", "mul", "floordiv", "mod", "pow"])
@pytest.mark.parametrize("convert", [lambda k: k, torch.tensor], ids=["number", "tensor"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_a_scalar_where_torch_does(name, convert, dtype):
    def f(x, k):
        op = getattr(operator, name)
        return op(x, k), op(k, x), op(k * 999, x), x / k, torch.div(k, x)

    xs = [(x.abs() * 4 + 1).to(dtype) for x in batch((64, 32, 128))]
    check(f, xs, [convert(k) for k in (0.1, 2.3, 1.01)], rtol=0, atol=0, gradients=False)
