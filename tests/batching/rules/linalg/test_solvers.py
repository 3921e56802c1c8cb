import pytest
import torch
from support import LENGTHS, NON_EMPTY, OTHER, batch, check, check_compiled
from torch import linalg

import nestvmap

TALL = (3, 9, 4, 30, 4, 5, 6)
SPREAD = (0, 1, 2, 3, 5, 70, 64, 9, 2, 2)  # several blocks


def doubles(*dims):
    return batch(*dims, dtype=torch.float64)


def positive(x):
    return x @ x.mT + torch.eye(x.shape[-2], dtype=x.dtype)


SQUARE = [
    linalg.inv, linalg.inv_ex, torch.inverse, linalg.cholesky, linalg.det, torch.logdet,
    linalg.slogdet, linalg.eigvalsh, torch.cholesky_inverse,
    lambda a: linalg.cholesky_ex(a, upper=True), lambda a: linalg.matrix_exp(a / 50),
    lambda a: linalg.matrix_power(a, 3), lambda a: a.matrix_power(n=-2), lambda a: linalg.det(A=a),
]  # fmt: skip


@pytest.mark.parametrize("shape", [(3, 3), (LENGTHS, 2, 3, 3), (2, OTHER, 3), (SPREAD, 3)])
@pytest.mark.parametrize("op", SQUARE)
def test_square_matrices(op, shape):
    check(lambda x: op(positive(x)), doubles(*shape))


@pytest.mark.parametrize("shape", [(4, 4), (2, LENGTHS, 4, 4), (OTHER, NON_EMPTY, 4, 4)])
def test_factorizations_of_a_fixed_size(shape):
    def f(x):
        pairs = linalg.svd(x), torch.svd(x), linalg.eigh(x + x.mT), linalg.qr(x, "complete")
        return *pairs, linalg.lu(x), linalg.lu_factor(x), linalg.cond(x), linalg.eigvals(x)

    check(f, doubles(*shape))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((3, 3), (3, LENGTHS)),
        ((3, 3), (LENGTHS, 3, 2)),
        ((LENGTHS, 3, 3), (1, 3, 2)),
        ((2, 3, 3), (1, 3, OTHER)),
        ((OTHER, 3), (OTHER, LENGTHS)),
        ((SPREAD, 3), (2, SPREAD, 2)),
    ],
)
def test_solves(a, b):
    def f(x, b):
        a = positive(x)
        return (
            linalg.solve(a, b),
            linalg.solve_ex(a, b.mT, left=False),
            linalg.solve_triangular(a, b, upper=False),
            torch.triangular_solve(b, a).solution,
            torch.cholesky_solve(b, linalg.cholesky(a)),
        )

    check(f, doubles(*a), doubles(*b))


@pytest.mark.parametrize(
    ("a", "b"), [((OTHER, 3), (OTHER,)), ((OTHER, 3, 3), (OTHER, 3)), ((3, 3), (3,))]
)
def test_vectors_on_the_right(a, b):
    check(lambda x, b: linalg.solve(positive(x), b), doubles(*a), doubles(*b))


def test_shared_operands():
    a, b = (torch.randn(3, k, dtype=torch.float64, requires_grad=True) for k in (3, 2))

    def f(x, square):
        return (
            linalg.solve(a, x),
            linalg.solve(a, square),
            linalg.solve(square, b),
            linalg.solve(a, square[0]),
        )

    check(f, doubles(3, LENGTHS), doubles(3, 3))


def test_a_singular_matrix_raises():
    with pytest.raises(linalg.LinAlgError):
        nestvmap.vmap(linalg.inv, fallback="allow")([torch.eye(3), torch.zeros(2, 2)])


@pytest.mark.parametrize(
    "shape", [(NON_EMPTY, 3), (2, 3, NON_EMPTY), (NON_EMPTY, OTHER), (OTHER, 3, 2)]
)
def test_rectangular_matrices(shape):
    def f(x):
        ranks = linalg.matrix_rank(x), linalg.matrix_rank(x, 0.5), linalg.matrix_rank(x, rtol=0.5)
        return *ranks, linalg.svdvals(x), linalg.pinv(x), x.pinverse(), linalg.pinv(x, atol=1e-9)

    check(f, doubles(*shape))


def test_the_rank_threshold_follows_each_examples_own_size():
    xs = [torch.eye(n, 2) * torch.tensor([1, 1e-6]) for n in (2, 4, 100)]
    check(lambda x: (linalg.matrix_rank(x), linalg.pinv(x)), xs, gradients=False)
    solve = lambda x: linalg.lstsq(x, x.sum(1)).solution
    check(solve, xs, gradients=False, fallback="allow")


def test_per_example_tolerances():
    def f(x, tolerance):
        return linalg.pinv(x, rtol=tolerance), linalg.matrix_rank(x, tolerance)

    check(f, doubles(NON_EMPTY, 3), torch.rand(7, dtype=torch.float64), gradients=False)


def test_qr_of_tall_matrices():
    check(linalg.qr, doubles(2, TALL, 3))
    check(lambda x: linalg.qr(x, "r"), doubles(TALL, 3), gradients=False)


@pytest.mark.parametrize("driver", [None, "gels", "gelsd"])
@pytest.mark.parametrize("rows", [(4, 9, 5, 30, 4, 5, 6), 5])
def test_lstsq(rows, driver):
    def f(a, b):
        fits = linalg.lstsq(a, b, driver=driver), linalg.lstsq(a, b[:, 0], driver=driver)
        return [(fit.solution, [part.detach() for part in fit[1:]]) for fit in fits]

    check(f, doubles(rows, 3), doubles(rows, OTHER))


def test_lstsq_with_fewer_rows_than_unknowns():
    check(lambda a, b: linalg.lstsq(a, b).solution, doubles(NON_EMPTY, 3), doubles(NON_EMPTY))


def test_vander():
    check(lambda x: (linalg.vander(x), linalg.vander(x, N=3)), doubles(2, TALL))


@pytest.mark.parametrize("dtype", [torch.float64, torch.int32, torch.bool])
@pytest.mark.parametrize("increasing", [False, True])
def test_legacy_vander(dtype, increasing):
    def f(x):
        columns = (None, 0, 1, 3, x.shape[0] // 2)
        return [torch.vander(v, n, increasing) for v in (x, x.sum().expand(2)) for n in columns]

    check(f, batch(LENGTHS, dtype=dtype), gradients=False)


def test_cross():
    shared = torch.randn(1, 3)
    f = lambda x, y: (linalg.cross(x, y), torch.cross(x.T, y.T, 0), linalg.cross(shared, x))
    check(f, batch(LENGTHS, 3), batch(LENGTHS, 3))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_cross_without_a_dim_takes_a_length_of_three_as_the_loop_does():
    check(torch.cross, batch(NON_EMPTY, 3), batch(NON_EMPTY, 3), split="allow")


def test_compiled():
    def f(x):
        gram = positive(x.T)
        return (
            linalg.solve(gram, x.T),
            gram.logdet(),
            linalg.cholesky(gram),
            linalg.cross(x, x.sin()),
        )

    check_compiled(f, doubles(NON_EMPTY, 3))


@pytest.mark.parametrize("shape", [(NON_EMPTY, OTHER), (2, 3, OTHER), (LENGTHS, 3)])
def test_singular_values_have_second_derivatives(shape):
    f = lambda x: linalg.svdvals(x).sin().sum()
    check(torch.func.grad(f), doubles(*shape))


@pytest.mark.parametrize("scale", [0, 1e-25, 1e25])
def test_singular_values_of_any_magnitude(scale):
    xs = [x * scale for x in batch(NON_EMPTY, OTHER)]
    check(lambda x: linalg.svdvals(x) / (scale or 1), xs, gradients=bool(scale))


def test_large_matrices_get_a_call_for_each_size():
    def f(x):
        a = x @ x.mT / x.shape[-2] + torch.eye(x.shape[-2])
        b, linalg = x[0], torch.linalg
        solved = linalg.solve(a, b), linalg.solve(a[0], b.T, left=False), linalg.solve(a, b[:, 0])
        spectra = linalg.eigvalsh(a), linalg.svdvals(x), linalg.slogdet(a).logabsdet
        return solved, spectra, linalg.cholesky(a), linalg.pinv(x), linalg.qr(b)

    check(f, batch(2, (70, 50, 70, 64, 50), 48, dtype=torch.float64))


@pytest.mark.parametrize("shape", [(3, 2), (3, OTHER), (OTHER, 2, 3, 4)])
def test_a_shared_matrix_solves_all_examples_at_once(shape):
    a = torch.randn(3, 3).tril() + 4 * torch.eye(3)

    def f(b):
        right = torch.linalg.solve_triangular(a, b.mT, upper=False, left=False)
        return torch.linalg.solve(a, b), torch.cholesky_solve(b, a), right

    check(f, batch(*shape))
