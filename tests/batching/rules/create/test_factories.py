import pytest
import torch
from layouts import ANY, check_layout, check_raises, each
from support import LENGTHS, NON_EMPTY, batch, check, check_compiled

import nestvmap


@each(ANY, "dims")
def test_shapes(dims):
    def f(x):
        n = x.shape[0]
        return (
            torch.zeros(x.shape),
            torch.ones(2, n, dtype=torch.int8),
            torch.empty(size=x.shape).fill_(n),
            torch.full((n, 2), 3),
            torch.ones_like(x, dtype=torch.bool),
            torch.full_like(x, x.numel() / 2),
            x.new_zeros(n, 2).add_(1),
            x.new_ones(()).add_(x.nansum()),
            x.new_full((2,), 1),
            x.long().new_full((2, n), n / 2),
            torch.zeros((x > 0).sum(), 2),
        )

    check_layout(f, dims)


def test_dtypes_follow_the_values():
    def f(x):
        n, total = x.shape[0], x.detach().double().sum()
        values = n, n / 3, n > 2, total, total.int(), total > 0
        return (
            [torch.full((2,), v) for v in values],
            [torch.scalar_tensor(v) for v in values],
            [torch.as_tensor(v) for v in values],
            [torch.tensor([[v, True], [n, v]]) for v in values],
            torch.tensor([n, 0.5], dtype=torch.float16),
            x.new_tensor([n, 1]),
            x.new_tensor([1, 2]),
            torch.as_tensor(x, dtype=torch.float64),
        )

    check(f, batch(LENGTHS))


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_tensor_copies_and_as_tensor_does_not():
    def f(x):
        y = x.clone()
        copy, alias = torch.tensor(y), torch.as_tensor(y)
        y.add_(1)
        return copy, alias

    check(f, batch(LENGTHS))


def test_arange():
    def f(x, t):
        n = x.shape[0]
        return (
            torch.arange(n),
            torch.arange(end=n, dtype=torch.float64),
            torch.arange(2, n + 2, dtype=torch.int32),
            torch.arange(n, n + 3),
            torch.arange(1, end=n + 1, step=3),
            torch.arange(n - 1, -1, -1),
            torch.arange(n, -n, -2.0, dtype=torch.int64),
            torch.arange(0, 30, n + 1),
            torch.arange(0.5, n + 1),
            torch.arange(0, 1, 1 / (n + 1)),
            torch.arange(t),
            torch.arange(t.long()),
        )

    check(f, batch(LENGTHS), torch.rand(7) * 5, gradients=False)


def test_writing_to_a_range_leaves_the_next_one_alone():
    xs = nestvmap.jagged(batch(LENGTHS))
    f = nestvmap.vmap(lambda x: torch.arange(x.shape[0]))
    f(xs).values().zero_()
    assert f(xs)[1].tolist() == [0, 1, 2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64])
def test_linspace_rounds_as_torch_does(dtype):
    def f(x):
        n = x.shape[0]
        return torch.linspace(0, n - 1, 13, dtype=dtype), torch.linspace(-1.5, 7, n, dtype=dtype)

    check(f, batch(tuple(range(40))), rtol=0, atol=0)


def test_windows_and_frequencies():
    def f(x):
        n = x.shape[0]
        kinds = "hann", "hamming", "blackman", "bartlett", "kaiser"
        return (
            [getattr(torch, f"{k}_window")(n, periodic=p) for k in kinds for p in (True, False)],
            torch.hamming_window(n, True, 0.6, 0.4),
            torch.kaiser_window(n, False, beta=3.0),
            torch.logspace(0, n / 10, n, base=2),
            torch.fft.fftfreq(n + 1),
            torch.fft.rfftfreq(n + 1, d=1 / (n + 2)),
            torch.fft.fftfreq(5, n + 0.5),
        )

    check(f, batch(LENGTHS))


def test_a_leaf_that_requires_grad_is_each_examples_own():
    def f(x):
        leaf = torch.ones(x.shape, requires_grad=True)
        return torch.autograd.grad((x * leaf).square().sum(), leaf, create_graph=True)

    check(f, batch(LENGTHS))


@each(
    {
        "size": lambda x: torch.zeros(x.shape[0] - 2),
        "end": lambda x: torch.arange(x.shape[0] - 2),
        "direction": lambda x: torch.arange(2, x.shape[0], 2),
        "overflow": lambda x: torch.full((2,), x.shape[0] * 100, dtype=torch.uint8),
        "uneven lists": lambda x: torch.tensor([[x.shape[0]], [1, 2]]),
    }
)
def test_bad_calls_raise(f):
    check_raises(f, batch((2, 1, 3)))


def test_compiled():
    def f(x):
        n = x.shape[0]
        ramps = torch.arange(1, n + 1) + torch.linspace(0, 1, n) + torch.full((n,), 1 / n)
        return x + ramps + x.new_ones(n), torch.eye(n) * x, torch.tensor([n, 2])

    check_compiled(f, batch(NON_EMPTY))


def test_numpy_integers_make_an_integer_range():
    np = pytest.importorskip("numpy")
    check(lambda x: torch.arange(np.int64(1), x.shape[0] + 1, np.int32(2)), batch(LENGTHS))


def test_a_tensor_may_be_the_sample_spacing():
    check(lambda x: torch.fft.fftfreq(x.shape[0], torch.tensor(2.5)), batch((2, 5, 1)))


@each(ANY, "dims")
def test_legacy_new(dims):
    def f(x):
        n = x.shape[0]
        return (
            x.new(),
            x.new(n).zero_(),
            x.new(2, n).fill_(n),
            x.new(2, 3).fill_(x.shape[-1]),
            x.new(x.shape).copy_(x),
            x.new([n]),
            x.new((1, 2)).add_(n),
            x.long().new([[n / 2, 1]]),
            torch.ones(1).double().new(n, 2).fill_(1),
        )

    check_layout(f, dims)


@each(ANY, "dims")
def test_asarray(dims):
    def f(x):
        n, y = x.shape[0], x.detach() * 1
        same, copy = torch.asarray(y), torch.asarray(y, copy=True)
        wide = torch.asarray(y, dtype=torch.float64)
        y.add_(1)
        return same, copy, wide, torch.asarray(x * 2), torch.asarray([n, 0.5]), torch.asarray(n)

    check_layout(f, dims)


@each(
    {
        "convert": lambda x: torch.asarray(x, dtype=torch.float64, copy=False),
        "share": lambda x: torch.asarray([x.shape[0]], copy=False),
        "real size": lambda x: x.new(x.shape[0] / 2),
        "negative size": lambda x: x.new(x.shape[0] - 1),
    }
)
def test_bad_conversions_raise(f):
    check_raises(f, batch(LENGTHS))
