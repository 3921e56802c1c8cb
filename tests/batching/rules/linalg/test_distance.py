import pytest
import torch
import torch.nn.functional as F
from support import LENGTHS, NON_EMPTY, OTHER, batch, check

SOME = (1, 2, 1, 3, 2, 1, 2)


@pytest.mark.parametrize("p", [2, 1, 0, 0.5, 3, torch.inf])
def test_every_norm(p):
    points = torch.randn(4, 3, requires_grad=True)

    def f(x, y):
        return [torch.cdist(a, b, p) for a, b in ((x, y), (x, x), (x, points), (points, x))]

    check(f, batch(LENGTHS, 3), batch(OTHER, 3))


@pytest.mark.parametrize("p", [2, 1])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((LENGTHS, 3), (4, 3)),
        ((4, 3), (LENGTHS, 3)),
        ((2, 1, LENGTHS, 3), (3, OTHER, 3)),
        ((SOME, LENGTHS, 3), (OTHER, 3)),
        ((SOME, 2, 3), (SOME, 4, 3)),
        ((2, NON_EMPTY), (OTHER, NON_EMPTY)),
    ],
)
def test_ragged_dims_anywhere(left, right, p):
    check(lambda x, y: torch.cdist(x, y, p=p), batch(*left), batch(*right))


def test_small_examples_stay_exact_when_their_rows_are_many():
    points = torch.randn(4, 3) + 100
    check(lambda x: torch.cdist(x, points), [points[:n].clone() for n in (4, 3, 2) * 5])


def test_a_nan_stays_in_its_example():
    xs = batch(NON_EMPTY, 3)
    xs[2][0, 0] = torch.nan
    check(torch.cdist, xs, batch(OTHER, 3))


def test_pdist():
    check(lambda x: (F.pdist(x), torch.pdist(x, p=1)), batch((2, 5, 3, 9), 3))


def test_the_largest_difference_in_pdist_can_be_nan():
    xs = batch((4, 0, 1, 3), 2)
    xs[0][1, 0] = torch.nan
    check(lambda x: torch.pdist(x.detach(), torch.inf), xs)
