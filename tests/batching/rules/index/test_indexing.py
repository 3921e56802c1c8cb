import random

import pytest
import torch
from layouts import ANY, FILLED, check_layout, check_raises, each, numbered, places
from support import LENGTHS, NON_EMPTY, OTHER, batch, check, check_compiled

TABLE = torch.randn(5, 6, 2, requires_grad=True)
# Each gives one part of an index for a dim of size n. m is another, ragged, size.
PARTS = [
    lambda n, m: slice(None),
    lambda n, m: slice(None),
    lambda n, m: slice(1, None),
    lambda n, m: slice(None, m, 2),
    lambda n, m: -1,
    lambda n, m: n // 2,
    lambda n, m: torch.tensor(0),
    lambda n, m: places(n, 1)[0] - n,
    lambda n, m: [0, -1],
    lambda n, m: [n - 1, 0],
    lambda n, m: torch.tensor([[0], [-1]], dtype=torch.int32),
    lambda n, m: places(n, 2),
    lambda n, m: places(n, m, 1, 1) - n,
    lambda n, m: places(n, 1, m, 1, 2),
    lambda n, m: torch.arange(n) == n // 2,
]


def random_index(seed, x, m):
    choose = random.Random(seed)
    index = [choose.choice(PARTS)(n, m) for n in x.shape]
    if choose.random() < 0.5:
        start = choose.randrange(4)
        index[start : start + choose.randrange(2)] = [...]
    if choose.random() < 0.4:
        index.insert(choose.randrange(len(index) + 1), choose.choice([None, None, True]))
    return tuple(index[: choose.randrange(1, 4)] if ... not in map(_kind, index) else index)


def _kind(part):
    return part if part is ... else None


def read_and_write(seed, x, y):
    index = random_index(seed, x, y.shape[0])
    read = x[index]
    written, filled = x.clone(), x.clone()
    written[index] = read * 2 + y.sum()
    filled[index] = y.shape[0]
    return read, written, filled


@each(FILLED, "dims")
@pytest.mark.parametrize("seed", range(12))
def test_random_indices(seed, dims):
    check(lambda x, y: read_and_write(f"{seed} {dims}", x, y), batch(*dims), batch(OTHER))


@pytest.mark.parametrize("seed", range(12))
def test_random_indices_into_a_shared_tensor(seed):
    check(lambda y: read_and_write(seed, TABLE, y), batch(OTHER))


@each(ANY, "dims")
def test_masks(dims):
    def f(x):
        rows, planes = x.sum(-1) > 0, x.sum(0) > 0
        return x[x > 0], x[rows], x[:, planes], x[rows, 1:], x[x.sum() > 0], x[False], x[..., True]

    check_layout(f, dims)


@each(ANY, "dims")
def test_writes_through_masks(dims):
    def f(x):
        a, b, c, d = (x.clone() for _ in range(4))
        a[x > 0] = 1
        b[:, x.sum((0, 2)) > 0] = x.nansum()
        c[x.sum(-1) > 0] *= 2
        d[x < 0] = numbered(x[x < 0])
        return a, b, c, d

    check_layout(f, dims)


def test_shared_masks():
    mask = torch.tensor([True, False, True])
    check(
        lambda x, m: (x[:, mask], TABLE[m], TABLE[m, 1:3]),
        batch(LENGTHS, 3),
        batch(5, dtype=torch.bool),
    )


def test_writes_to_fixed_dims_broadcast_and_cast():
    def f(x, v):
        y = x.clone()
        y[:, 0] = v
        y[:, 1:3] = torch.tensor([[[1, 2]]])
        y[..., 3] = x[:, 0].double()
        y[:, 2] += 1
        return y

    check(f, batch(LENGTHS, 4), torch.randn(7))


def test_writes_into_a_tensor_made_in_the_function():
    def f(x):
        out = torch.zeros(30, 2)
        out[: x.shape[0]] = x
        out[-1, 0] = x.shape[0] / 2
        return out

    check(f, batch(LENGTHS, 2))


def test_an_index_tensor_copies_and_an_int_tensor_views():
    def f(x):
        y = x.clone()
        copy, view = y[torch.tensor([0])], y[torch.tensor(0)]
        y.mul_(2)
        return copy, view

    check(f, batch(NON_EMPTY, 2))


@each(FILLED, "dims")
@pytest.mark.parametrize("accumulate", [False, True])
def test_index_put(dims, accumulate):
    def f(x):
        n, m, _ = x.shape
        index = places(n, n + 2), places(m, n + 2) - m
        return x.index_put(index, numbered(x[index]), accumulate), x.clone().index_put_(
            (x > 0,), x.nansum(), accumulate=accumulate
        )

    check_layout(f, dims)


def assign(index, value):
    return lambda x: x.clone().__setitem__(index(x), value(x))


@each(
    {
        "past the end": lambda x: x[torch.tensor([0, 1])],
        "before the start": lambda x: x[[-2]],
        "own length": lambda x: x[torch.arange(x.shape[0]) + 1],
        "fixed dim": lambda x: x[:, torch.arange(x.shape[0])],
        "shared": lambda x: TABLE[torch.arange(x.shape[0])],
        "float": lambda x: x[x[:, 0] * 0],
        "short mask": lambda x: x[x[1:, 0] > 0],
        "too many": lambda x: x[0, 0, 0],
        "write": assign(lambda x: torch.tensor([1]), lambda x: 0),
        "write a dtype": assign(lambda x: [0], lambda x: x[:1].double()),
        "write a shape": assign(lambda x: slice(0, 1), lambda x: x),
        "write a short mask": assign(lambda x: x[:1, 0] > 0, lambda x: 0),
    }
)
def test_bad_indices_raise(f):
    check_raises(f, batch(NON_EMPTY, 2))


def test_compiled():
    table = torch.randn(32, 2)

    def f(x):
        y = x + table[: x.shape[0]]
        y[-1] = 0.0
        return torch.cat([x[1:], y[x[:, 0] > 0]])

    check_compiled(f, batch(NON_EMPTY, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_complex_value_does_not_fit_under_a_mask(dtype):
    def f(x, value):
        y = x.clone()
        y[x == x] = value
        return y

    xs = batch(NON_EMPTY, dtype=dtype)
    check_raises(lambda x: f(x, torch.tensor(1j)), xs)
    for fill in (f, lambda x, value: x.masked_fill(x == x, value)):
        check_raises(fill, xs, torch.full((len(xs),), 1j))
