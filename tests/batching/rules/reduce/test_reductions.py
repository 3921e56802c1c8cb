import math

import pytest
import torch
from support import LENGTHS, NON_EMPTY, OTHER, batch, check, check_compiled

import nestvmap

SHAPES = {
    "first": (NON_EMPTY, 2, 3),
    "middle": (2, NON_EMPTY, 3),
    "two": (NON_EMPTY, 3, OTHER),
    "dense": (2, 4, 3),
}
SEVERAL_DIMS = ["sum", "mean", "nansum", "nanmean", "amax", "amin", "logsumexp", "any", "all"]
ONE_DIM = ["prod", "max", "min", "argmax", "argmin"]
OF_ALL = [*ONE_DIM, "sum", "mean", "nansum", "nanmean", "amax", "any", "all", "count_nonzero"]


def tied(*dims):
    return [x.float() - 2 for x in batch(*dims, dtype=torch.int64)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", SEVERAL_DIMS + ONE_DIM)
def test_along_dims(name, shape):
    op = getattr(torch, name)
    dims = [0, 1, -1] + [(0, 1), (2, 0), (0, 1, 2)] * (name in SEVERAL_DIMS)

    def f(x):
        return [op(x, d, keepdim=keep) for d in dims for keep in (False, True)]

    check(f, tied(*SHAPES[shape]))


@pytest.mark.parametrize("shape", [*SHAPES.values(), ()])
def test_of_all_elements(shape):
    check(lambda x: [getattr(x, name)() for name in OF_ALL], tied(*shape))


def test_indices_count_in_the_examples_own_order():
    check(lambda x: (x.permute(2, 1, 0).argmax(), x.mT.argmin(keepdim=True)), tied(*SHAPES["two"]))


def test_scalars_have_dim_zero():
    names = SEVERAL_DIMS + ONE_DIM
    check(
        lambda x: [getattr(x, n)(d, k) for n in names for d, k in ((0, True), (-1, False))], batch()
    )


def test_an_empty_list_of_dims():
    check(lambda x: (x.sum(()), x.amax([]), x.any(()), x.all([], True)), tied(NON_EMPTY, 2))


def test_empty_examples_give_identities():
    names = ["sum", "mean", "prod", "logsumexp", "any", "all", "nansum", "nanmean"]
    check(lambda x: [getattr(x, n)(d) for n in names for d in (0, 1)], batch(LENGTHS, OTHER))


@pytest.mark.parametrize("name", ["max", "amin", "argmax", "aminmax"])
def test_an_empty_example_has_no_extreme(name):
    with pytest.raises((RuntimeError, IndexError)):
        nestvmap.vmap(getattr(torch, name), fallback="allow")(batch(LENGTHS))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.bfloat16])
def test_dtypes(dtype):
    def f(x):
        sums = x.sum(), x.sum(0, dtype=torch.int16), x.mean(0, dtype=torch.float64), x.prod(0)
        return *sums, x.any(0), x.all(), x.max(0), x.amin(0), x.logsumexp(0), x.count_nonzero(0)

    check(f, batch((2, 3, 1, 4), 2, dtype=dtype), gradients=False)


def test_complex():
    check(lambda x: (x.sum(), x.mean(0), x.prod(0), x.any(0)), batch(OTHER, 2, dtype=torch.cfloat))


def test_half_accumulates_in_single_precision():
    xs = [torch.full((n, 3000), 30.0).half() for n in (3, 700)]
    check(lambda x: (x.mean(), (x / 2**11).sum()), xs, gradients=False)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", ["sum", "mean", "nansum", "nanmean", "max", "min", "argmax"])
def test_a_value_that_is_not_finite_stays_in_its_example(name, bad):
    xs = batch(NON_EMPTY, 2)
    xs[3][1:3, 0] = bad
    check(lambda x: (getattr(x, name)(), getattr(x, name)(0)), xs)


def test_sum_to_size():
    def f(x):
        return x.sum_to_size(1, 3), x.sum_to_size((x.shape[1], 1)), x.sum_to_size(x.shape)

    check(f, batch(2, LENGTHS, 3))


def test_aminmax():
    xs = tied(NON_EMPTY, 2)
    check(
        lambda x: (x.aminmax(), x.aminmax(dim=0), torch.aminmax(x, keepdim=True)),
        xs,
        gradients=False,
    )


def test_the_binary_form_of_max():
    shared = torch.randn(3)
    check(
        lambda x, y: (torch.max(x, y), x.min(other=y), torch.min(shared, x)),
        *(batch(LENGTHS, 3) for _ in "xy"),
    )


def test_one_long_example_does_not_pad_the_others():
    xs = [1 + x / 100 for x in batch((0, 1, 2, 3, 5, 9, 3000) + (2,) * 30, 2)]
    check(lambda x: x.prod(0), xs)


def test_compiled():
    def f(x):
        sums = x.sum(), x.mean(0), x.logsumexp(0), x.nanmean(), x.prod(0), (x > 0).any(0)
        return *sums, x.max(), x.min(0), x.amax(0), x.argmax(), x.sum(1, keepdim=True)

    check_compiled(f, batch(NON_EMPTY, 3))


def test_a_tensor_may_be_the_dim_of_max():
    first = torch.tensor(0)
    f = lambda x: (x.max(first, True), x.min(dim=first), x.max(first), torch.min(x, other=first))
    check(f, batch(NON_EMPTY, 3))
