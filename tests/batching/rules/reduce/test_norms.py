import math

import pytest
import torch
import torch.nn.functional as F
from support import LENGTHS, NON_EMPTY, OTHER, batch, check, check_compiled
from torch import linalg

SHAPES = [(NON_EMPTY, 3), (3, NON_EMPTY), (NON_EMPTY, OTHER), (2, 3)]
ORDERS = [2, 1, 0, 3, 0.5, 1.5, -1, math.inf, -math.inf]


@pytest.mark.parametrize("shape", [*SHAPES, ()])
@pytest.mark.parametrize("p", ORDERS)
def test_vector_norms(p, shape):
    def f(x):
        return (
            linalg.vector_norm(x, p),
            x.norm(p, 0, True),
            torch.norm(x, p=p, dim=-1),
            x.dist(x.sin(), p or 1),
        )

    check(f, batch(*shape, dtype=torch.float64))


@pytest.mark.parametrize("p", ORDERS)
def test_subgradients_at_zeros_and_ties(p):
    xs = [x.float() - 2 for x in batch(NON_EMPTY, 2, dtype=torch.int64)]
    xs[1].zero_()
    check(lambda x: x.norm(p, 0), xs)


@pytest.mark.parametrize("p", [2, 1, 3, 0])
def test_empty_examples_and_a_nan(p):
    xs = batch(LENGTHS, 2)
    xs[3][0, 0] = math.nan
    check(lambda x: (x.norm(p), x.norm(p, 0)), xs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.complex64])
def test_dtypes(dtype):
    wide = torch.promote_types(dtype, torch.float64)
    f = lambda x: [x.norm(), x.norm(1), x.norm(3, 0), x.norm(math.inf), x.norm(dtype=wide)]
    check(f, batch(OTHER, 2, dtype=dtype))


def test_half_squares_do_not_overflow():
    check(torch.norm, [torch.full((n,), 300.0).half() for n in (2, 90)])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("p", ["fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf])
def test_matrix_norms(p, shape):
    def f(x):
        return linalg.matrix_norm(x, p), linalg.norm(x, p), linalg.norm(x[None], p, (2, 1), True)

    check(f, batch(*shape))


@pytest.mark.parametrize("shape", SHAPES)
def test_default_orders(shape):
    check(lambda x: (x.norm(), x.norm("nuc"), linalg.norm(x), linalg.norm(x, dim=0)), batch(*shape))


@pytest.mark.parametrize("shape", SHAPES)
def test_rescalings_and_similarities(shape):
    def f(x, y):
        scaled = F.normalize(x), F.normalize(x, 1, 0), x.renorm(2, 0, 1.0), x.renorm(1, 1, 2.0)
        cosines = F.cosine_similarity(x, y), F.cosine_similarity(x, y[:1], 0)
        return (
            *scaled,
            *cosines,
            F.pairwise_distance(x, y),
            F.pairwise_distance(x, y, 1, keepdim=True),
        )

    xs = batch(*shape, dtype=torch.float64)
    xs[1].zero_()
    check(f, xs, batch(*shape, dtype=torch.float64))


def test_cosine_similarity_of_all_pairs():
    shared = torch.randn(3)

    def f(x, y):
        return F.cosine_similarity(x[:, None], y[None], dim=-1), F.cosine_similarity(shared, x)

    check(f, batch(LENGTHS, 3), batch(OTHER, 3))


def test_compiled():
    def f(x):
        return x.norm(), x.norm(math.inf, 0), F.normalize(x, dim=0), F.cosine_similarity(x, x.sin())

    check_compiled(f, batch(NON_EMPTY, 3))


def test_a_clamped_norm_has_a_gradient_but_no_tangent():
    def f(x, y):
        return torch.func.jvp(lambda x: F.cosine_similarity(x, y, 0, eps=2.0), (x,), (y,))

    check(f, batch(NON_EMPTY, 3), batch(NON_EMPTY, 3), gradients=False)
