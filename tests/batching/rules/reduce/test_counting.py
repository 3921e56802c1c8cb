import math

import pytest
import torch
from support import LENGTHS, NON_EMPTY, OTHER, batch, check, check_compiled

import nestvmap


def integers(*dims):
    return batch(*dims, dtype=torch.int64)


def floats_with_nans(*dims):
    return [x.float().masked_fill(x == 4, math.nan) for x in integers(*dims)]


@pytest.mark.parametrize("shape", [(LENGTHS,), (3, LENGTHS), (LENGTHS, OTHER), (5,), ()])
@pytest.mark.parametrize(
    "make", [integers, floats_with_nans, lambda *d: batch(*d, dtype=torch.bool)]
)
def test_unique(make, shape):
    def f(x):
        both = {"return_inverse": True, "return_counts": True}
        return x.unique(), torch.unique(x, False, **both), x.unique_consecutive(**both)

    check(f, make(*shape), gradients=False)


@pytest.mark.parametrize("op", [torch.unique, torch.unique_consecutive])
@pytest.mark.parametrize(
    ("shape", "dim"), [((LENGTHS, 2), 0), ((2, LENGTHS, 2), 1), ((9, 2), 0), ((LENGTHS,), -1)]
)
def test_unique_slices(op, shape, dim):
    check(lambda x: op(x % 2, return_inverse=True, return_counts=True, dim=dim), integers(*shape))


@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize(
    ("table", "values"),
    [
        ((LENGTHS,), (OTHER, 2)),
        ((LENGTHS,), ()),
        ((4,), (LENGTHS, OTHER)),
        ((2, LENGTHS), (2, OTHER)),
        ((2, LENGTHS), (2, 3)),
        ((OTHER, 4), (OTHER, LENGTHS)),
    ],
)
def test_searchsorted(table, values, right):
    def f(t, v):
        ordered, order = t.sort(stable=True)
        return (
            torch.searchsorted(ordered, v, right=right),
            torch.searchsorted(t, v, sorter=order, side="right" if right else "left"),
            torch.searchsorted(t, v, right=right, out_int32=True),
        )

    check(f, floats_with_nans(*table), floats_with_nans(*values))


def test_searches_with_shared_operands_and_numbers():
    edges = torch.tensor([0.5, 2.0, 3.0])

    def f(x):
        own, n = x.sort().values, x.shape[0]
        numbers = [
            torch.searchsorted(own, 1.5),
            torch.bucketize(n, edges),
            torch.searchsorted(own, n / 2),
        ]
        return torch.bucketize(x, edges, right=True), torch.bucketize(edges, own), numbers

    check(f, integers(LENGTHS))


@pytest.mark.parametrize("invert", [False, True])
def test_isin(invert):
    shared = torch.tensor([[1], [3]])

    def f(a, b):
        pairs = (a, b), (b, a), (a, shared), (shared, a), (2, a), (a, 2), (a.shape[0], b)
        return [torch.isin(x, y, invert=invert) for x, y in pairs]

    check(f, floats_with_nans(LENGTHS), floats_with_nans(2, OTHER))


def test_bincount():
    def f(x):
        return x.bincount(), x.bincount(minlength=3), x.int().bincount(None, x.shape[0] + 1)

    check(f, integers(LENGTHS))
    weighted = lambda x, w: (x.bincount(w), x.bincount(w.long(), 6))
    check(weighted, integers(OTHER), batch(OTHER), gradients=False)


def test_bincount_is_dense_when_minlength_covers_every_example():
    assert nestvmap.vmap(lambda x: x.bincount(minlength=5))(integers(LENGTHS)).shape == (7, 5)


def test_bincount_of_a_negative_number_raises():
    with pytest.raises(RuntimeError, match="non-negative"):
        nestvmap.vmap(torch.bincount, fallback="allow")([torch.tensor([1]), torch.tensor([0, -1])])


@pytest.mark.parametrize("bins", [1, 7, 10, 30])
def test_histc(bins):
    def f(x):
        on_edges = (x * 10).round() / 10
        return x.histc(bins), on_edges.histc(bins), on_edges.histc(bins, -1, 2), x.histc(bins, 1, 1)

    check(f, batch((0, 1, 400, 50, 7), 1), gradients=False)


def test_compiled():
    def f(x, y):
        searches = torch.searchsorted(x.sort().values, y), torch.isin(y, x)
        return *searches, x.unique(return_inverse=True, return_counts=True), x.bincount()

    check_compiled(f, integers(NON_EMPTY), integers(OTHER))
