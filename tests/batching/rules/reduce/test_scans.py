import math

import pytest
import torch
import torch.nn.functional as F
from support import LENGTHS, NON_EMPTY, OTHER, batch, check, check_compiled

OPS = [
    torch.softmax, torch.Tensor.log_softmax, torch.special.softmax, F.log_softmax, F.softmin,
    torch.cumsum, torch.cumprod, torch.cummax, torch.cummin, torch.logcumsumexp,
]  # fmt: skip


@pytest.mark.parametrize("shape", [(LENGTHS, 3), (3, LENGTHS), (LENGTHS, OTHER), (2, 3), ()])
@pytest.mark.parametrize("op", OPS)
def test_along_each_dim(op, shape):
    check(lambda x: (op(x, 0), op(x, dim=-1)), batch(*shape))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.float16])
def test_dtypes(dtype):
    def f(x):
        chosen = x.cumsum(0, dtype=torch.int8), x.softmax(0, dtype=torch.float64)
        return *chosen, x.cumsum(0), x.cumprod(0), x.cummax(0), x.cummin(0)

    check(f, batch(OTHER, 2, dtype=dtype), gradients=False)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, 0.0])
@pytest.mark.parametrize("op", OPS)
def test_an_extreme_value_stays_in_its_example(op, bad):
    xs = batch(NON_EMPTY)
    xs[3][1] = bad
    check(lambda x: op(x, 0), xs)


def test_lines_of_very_different_lengths():
    xs = [1 + x / 100 for x in batch((0, 1, 2, 3, 5, 9, 3000) + (2,) * 30, 2)]
    check(lambda x: (x.cumprod(0), x.cummax(0), x.logcumsumexp(0)), xs)


def test_in_place():
    check(
        lambda x: (x.clone().cumsum_(0), x.clone().cumprod_(0)), batch(LENGTHS, 2), gradients=False
    )


def test_glu():
    check(lambda x: (F.glu(x), F.glu(x, 0)), batch((2, 0, 6, 4), 4))


def test_compiled():
    check_compiled(lambda x: [op(x, 0) for op in (OPS[0], *OPS[5:])], batch(LENGTHS, 2))
