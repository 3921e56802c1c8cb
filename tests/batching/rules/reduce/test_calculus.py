import pytest
import torch
from support import LENGTHS, NON_EMPTY, batch, check


@pytest.mark.parametrize("op", [torch.trapezoid, torch.cumulative_trapezoid])
def test_trapezoid(op):
    def f(y, x):
        return op(y), op(y, dx=0.5, dim=0), op(y, x, dim=0), op(y, y.sin()), op(y.T, x[None])

    check(f, batch(NON_EMPTY, 3), batch(NON_EMPTY))


def test_the_area_of_nothing_is_zero():
    check(torch.trapezoid, batch(2, LENGTHS))


@pytest.mark.parametrize("edge_order", [1, 2])
def test_gradient(edge_order):
    def f(y, x):
        ways = {}, {"spacing": 0.5, "dim": 0}, {"spacing": [2, 3]}
        uneven = {"spacing": (x.exp().cumsum(0),), "dim": 0}
        return [torch.gradient(y, edge_order=edge_order, **way) for way in (*ways, uneven)]

    lengths = (3, 9, 4, 3)
    check(f, batch(lengths, 4, dtype=torch.float64), batch(lengths, dtype=torch.float64))


def test_the_area_under_bytes_does_not_overflow():
    check(torch.trapezoid, [x + 200 for x in batch(NON_EMPTY, dtype=torch.uint8)])
