import itertools

import pytest
import torch
import torch.nn.functional as F
from support import LENGTHS, NON_EMPTY, OTHER, batch, check, check_compiled

import nestvmap
from nestvmap.kernels import thresholds

THIRD = (3, 0, 2, 5, 1, 2, 4)
FOURTH = (1, 2, 0, 3, 2, 1, 2)
EVERY_RAGGEDNESS = list(itertools.product((2, FOURTH), (3, LENGTHS), (4, THIRD), (5, OTHER)))


def shared(*shape):
    return torch.randn(shape, requires_grad=True)


@pytest.mark.parametrize(("b", "m", "k", "n"), EVERY_RAGGEDNESS)
def test_each_group_of_dims_fixed_or_ragged(b, m, k, n):
    check(torch.matmul, batch(b, m, k), batch(b, k, n))
    check(lambda x, y: x.mT @ y.permute(2, 1, 0), batch(b, k, m), batch(n, k, b))


@pytest.mark.parametrize(("b", "m", "k", "n"), EVERY_RAGGEDNESS)
def test_fixed_dims_beside_ragged_ones(b, m, k, n):
    def f(x, y):
        return torch.einsum("hbimkcu,kbchjnv->njbmvhiu", x, y)

    check(f, batch(2, b, 2, m, k, 2, 1), batch(k, b, 2, 2, 3, n, 1))


@pytest.mark.parametrize("b", [2, FOURTH])
def test_large_examples_with_every_dim_ragged(monkeypatch, b):
    monkeypatch.setattr(thresholds.CPU, "matmul_multiplications", 0)
    check(torch.matmul, batch(b, LENGTHS, THIRD), batch(b, THIRD, OTHER))
    check(torch.matmul, batch(b, 2, LENGTHS, THIRD), batch(THIRD, OTHER))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((LENGTHS,), (LENGTHS,)),
        ((LENGTHS, 3), (3,)),
        ((3,), (3, LENGTHS)),
        ((LENGTHS,), (2, LENGTHS, 3)),
        ((LENGTHS, OTHER), (OTHER,)),
        ((2, 1, LENGTHS, 3), (4, 3, OTHER)),
        ((LENGTHS, 1, 2, 3), (OTHER, 3, 2)),
        (((1, 3, 1, 2), 2, 3), ((2, 1, 1, 2), 3, 2)),
        ((LENGTHS, 1), (1, OTHER)),
        ((LENGTHS, 0), (0, OTHER)),
        ((LENGTHS, 3), (3, 0)),
    ],
)
def test_vectors_and_broadcasting(left, right):
    check(torch.matmul, batch(*left), batch(*right))


def test_shared_operand_on_either_side():
    w, v, stack = shared(3, 3), shared(3), shared(2, 3, 3)

    def f(x):
        return x @ w, x @ v, x @ stack, w @ x.T, v @ x.T, stack @ x.T, x.T.__rmatmul__(w)

    check(f, batch(LENGTHS, 3))
    check(f, batch(4, 3))


def test_equal_lengths_meet_a_fixed_dim():
    w, stack = shared(3, 2), shared(3, 2, 2)
    xs = nestvmap.jagged(batch((3, 3), 2))
    check(lambda x, y: (x.T @ w, x.T @ y, x[:, None] @ stack), xs, torch.randn(2, 3, 4))


def test_named_products():
    def f(x, y, v):
        u = x[:, 0]
        return (
            x.mm(y.T),
            torch.bmm(x[None], mat2=y.T[None]),
            x.mv(v),
            u.dot(u),
            torch.outer(u, y[:, 0]),
            torch.inner(x, y),
            torch.inner(v[0], y),
            torch.tensordot(x, y, ([1], [-1])),
            torch.tensordot(x, x),
            torch.tensordot(x, y, 0),
            torch.linalg.vecdot(x, v),
            torch.linalg.vecdot(x, x, dim=0),
            torch.linalg.multi_dot([x, y.T, y, v]),
            torch.linalg.multi_dot([u, x, y.T]),
            torch.kron(x, y),
            torch.kron(v, y),
        )

    check(f, batch(LENGTHS, 3), batch(OTHER, 3), batch(3))


def test_products_with_a_sum():
    w, b = shared(3, 3), shared(3)

    def f(x, y):
        pairs, u = x @ y.T, x[:, 0]
        return (
            torch.addmm(b, x, w, beta=0.5, alpha=2),
            torch.addmm(pairs, x, y.T, alpha=1 / y.shape[0]),
            torch.addmm(pairs.detach() * torch.nan, x, y.T, beta=0),
            x.clone().addmm_(x, w),
            torch.addmv(b, x.T, u),
            torch.addr(b, u, b, beta=2),
            torch.baddbmm(pairs, x[None], y.T[None]),
            torch.addbmm(w, x.T.expand(2, -1, -1), x.expand(2, -1, -1)),
        )

    check(f, batch(LENGTHS, 3), batch(OTHER, 3))


def test_bilinear():
    w, b = shared(2, 3, 4), shared(2)
    xs, ys = batch(NON_EMPTY, 3), batch(NON_EMPTY, 4)
    check(lambda x, y: F.bilinear(x, y, w, b), xs, ys)
    check(F.bilinear, xs, ys, batch(2, 3, 4), batch(2))


@pytest.mark.parametrize("dtype", [torch.int32, torch.bfloat16, torch.float64, torch.complex64])
def test_dtypes(dtype):
    def f(x, y):
        return x @ y.T, x.T @ x, x @ y[0], torch.vdot(x[:, 0], x[:, 1])

    check(f, batch(LENGTHS, 3, dtype=dtype), batch(OTHER, 3, dtype=dtype))


def test_a_nan_stays_in_its_example():
    xs = batch(NON_EMPTY, 3)
    xs[2][0, 0] = torch.nan
    check(lambda x, w: ((x @ x.T) @ (x @ w), x.T @ x), xs, batch(3, 3))


def test_second_derivatives():
    def f(x, y):
        return (x @ y.T) @ y @ (x.T @ x)

    def both(x, y):
        xs = nestvmap.Jagged.from_lengths(x, torch.tensor([2, 0, 1]))
        ys = nestvmap.Jagged.from_lengths(y, torch.tensor([1, 1, 2]))
        return nestvmap.vmap(f, fallback="error")(xs, ys).values()

    inputs = [torch.randn(n, 2, dtype=torch.float64, requires_grad=True) for n in (3, 4)]
    assert torch.autograd.gradgradcheck(both, inputs, fast_mode=True)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, y: x.T @ y,
        lambda x, y: x[:, :1] @ y.T,
        lambda x, y: x @ y.T.double(),
        lambda x, y: (x > 0) @ (y.T > 0),
        lambda x, y: x[None].bmm(y.T.expand(2, -1, -1)),
        lambda x, y: x.mm(y[0]),
        lambda x, y: torch.addmm(x, x, y[:1].T),
        lambda x, y: torch.inner(x[:, :1], y),
    ],
)
def test_what_the_loop_rejects(f):
    xs, ys = batch(NON_EMPTY, 3), batch(OTHER, 3)
    with pytest.raises(RuntimeError):
        list(map(f, xs, ys))
    with pytest.raises(RuntimeError):
        nestvmap.vmap(f, fallback="allow")(xs, ys)


def test_compiled():
    w = shared(3, 3)

    def f(x, y, v):
        pairs = (x @ w) @ y.T
        return pairs @ y, pairs.T @ x, x.T @ x, x @ v, pairs @ pairs.T, torch.cdist(x, y)

    check_compiled(f, batch(NON_EMPTY, 3), batch(OTHER, 3), batch(3))


@pytest.mark.parametrize("rows", [NON_EMPTY, 5])
def test_grouped_mm(rows):
    experts = torch.randn(3, 8, 4, requires_grad=True)

    def f(x):
        ends = (x[:, :3].argmax(1)[:, None] <= torch.arange(3)).sum(0, dtype=torch.int32)
        return F.grouped_mm(x, experts.mT, offs=ends)

    check(f, batch(rows, 4))
    check(f, nestvmap.jagged(batch(3, 4), ragged_dims=(1,)))


def test_a_chain_is_multiplied_in_its_cheapest_order():
    def f(x):
        chain = torch.linalg.multi_dot([x, x.T, x, x.T, x[:, 0]])
        return chain, torch.linalg.multi_dot([x[:, 0], x, x.T, x])

    xs = [x / 30 for x in batch((1000, 900), 2)]
    check(f, xs)
    with torch.profiler.profile(profile_memory=True) as profile:
        nestvmap.vmap(lambda x: torch.linalg.multi_dot([x, x.T, x]), split="error")(xs)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 900 * 900


def test_bilinear_on_many_rows():
    weight, bias = torch.randn(40, 2, 50) / 10, torch.randn(40)
    rows = (900, 700)
    check(lambda a, b: torch.bilinear(a, b, weight, bias), batch(rows, 2), batch(rows, 50))
