import itertools

import pytest
import torch
from layouts import ANY, FILLED, check_layout, check_raises, each
from support import LENGTHS, NON_EMPTY, OTHER, batch, check

import nestvmap

TABLE = torch.randn(24, 2, requires_grad=True)
BOUNDS = (None, 0, 2, -1, -3, 2**63 - 1)


@pytest.mark.parametrize("step", [None, 2])
def test_every_pair_of_bounds(step):
    pairs = list(itertools.product(BOUNDS, repeat=2))
    check(lambda x: [x[a:b:step] for a, b in pairs], batch(LENGTHS), gradients=False)


def test_per_example_bounds_of_either_sign():
    def f(x, y, a):
        m = y.shape[0]
        return x[m:], x[: m - 3], x[3 - m : m], x[::m], x[a:], x[:, : m - 2], x[-m::2, a:]

    check(f, batch(LENGTHS, 3), batch(OTHER), torch.tensor([1, -2, 0, 9, -9, 5, 2]))


def test_a_shared_table_cut_to_each_length():
    def f(x):
        n = x.shape[0]
        return x + TABLE[:n], TABLE[n], TABLE[None, n : n + 5, 1], TABLE.narrow(0, n, 1)

    check(f, batch(LENGTHS, 2))


def test_a_slice_of_everything_keeps_its_size_and_its_buffer():
    def f(x):
        for y in (x[:], x[0:], x[: x.shape[0]], x[:100]):
            assert y.shape[0] is x.shape[0]
            assert y.packed is x.packed
        return x

    nestvmap.vmap(f)(batch(LENGTHS, 2))


@each(FILLED, "dims")
def test_select_and_narrow(dims):
    def f(x):
        return [
            (x.select(d, -1), x.select(d, n // 2), x.narrow(d, -1, 1), x.narrow(d, n // 3, n // 2))
            for d, n in enumerate(x.shape)
        ]

    check_layout(f, dims)


SPLITS = {
    "sizes": lambda x, d, n: x.split([n // 3, n - n // 3], d),
    "sections": lambda x, d, n: torch.tensor_split(x, 3, dim=d),
    "indices": lambda x, d, n: x.tensor_split([1, n // 2, -1], d),
    "tensor": lambda x, d, n: x.tensor_split(torch.tensor([1, 2], device="cpu"), d),
}


@each(ANY, "dims")
@each(SPLITS)
def test_splits(f, dims):
    check_layout(lambda x: [f(x, d, x.shape[d]) for d in (0, 2)], dims)


def test_splits_whose_number_of_pieces_agrees():
    def f(x):
        fixed = x.unbind(1), x.chunk(2, -1), x.split(2, 1), x.hsplit(3)
        return fixed, x.chunk(2), torch.split(x, x.shape[0] - 1), x.vsplit([2])

    check(f, batch((3, 4, 9, 4), 3))


@pytest.mark.parametrize("pieces", [torch.unbind, lambda x: x.split(2), lambda x: x.chunk(3)])
def test_a_number_of_pieces_that_varies_splits_the_batch(pieces):
    check(lambda x: len(pieces(x)) + x, batch(LENGTHS, 2), split="allow")


def test_writes_through_pieces_reach_the_base():
    def f(x):
        y = x.detach().clone()
        head, _ = y.tensor_split(2)
        head.mul_(2)
        y.narrow(0, y.shape[0] - 1, 1).add_(1)
        y[y[:, 0].argmax()].zero_()
        return y, head

    check(f, batch(NON_EMPTY, 2))


@each(
    {
        "select": lambda x: x[1],
        "select from the end": lambda x: x[-2],
        "size": lambda x: x[x.shape[0]],
        "narrow": lambda x: x.narrow(0, 1, 1),
        "narrow from the end": lambda x: x.narrow(0, -2, 1),
        "step": lambda x: x[::-1],
        "sizes": lambda x: x.split([1, 1]),
        "sections": lambda x: x.vsplit(2),
    }
)
def test_leaving_an_example_raises(f):
    check_raises(f, batch(NON_EMPTY, 2))
