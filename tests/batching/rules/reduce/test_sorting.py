import math

import pytest
import torch
from support import LENGTHS, NON_EMPTY, OTHER, batch, check, check_compiled

import nestvmap

LONG = (40, 17, 3, 300, 40, 64, 5)  # torch's choice among ties changes with the length


def awkward(*dims):
    """Many ties, and the values that padding could be mistaken for."""
    pool = torch.tensor([0.0, 1.0, 2.0, 3.0, 1.0, 2.0, math.nan, math.inf, -math.inf])
    return [pool[torch.randint(len(pool), x.shape)] for x in batch(*dims)]


DATA = {
    "distinct": lambda: batch(LONG, 3),
    "ties": lambda: [x.float() for x in batch(LONG, 3, dtype=torch.int64)],
    "awkward": lambda: awkward(LONG, 3),
    "integers": lambda: batch(3, LONG, dtype=torch.int32),
    "two ragged": lambda: awkward(LONG, (3, 4, 20, 3, 5, 6, 7)),
    "outlier": lambda: awkward((3,) * 40 + (2000,), 3),
    "half": lambda: batch(LONG, 3, dtype=torch.bfloat16),
}


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("stable", [False, True])
def test_sort(data, stable):
    def f(x):
        options = [{"dim": d, "descending": down} for d in (0, 1) for down in (False, True)]
        return [
            (x.sort(stable=stable, **o), x.argsort(stable=stable, **o)) for o in options
        ], x.msort()

    check(f, DATA[data]())


@pytest.mark.parametrize("shape", [(LENGTHS,), (LENGTHS, OTHER), ()])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bool])
def test_sort_of_empty_examples_and_scalars(shape, dtype):
    check(lambda x: (x.sort(0, True), torch.argsort(x)), batch(*shape, dtype=dtype))


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("largest", [False, True])
def test_topk(data, largest):
    def f(x):
        ks = lambda n: (0, 1, 3, n // 2, n)
        return [x.topk(k, d, largest) for d in (0, 1) for k in ks(x.shape[d])]

    check(f, DATA[data]())


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("largest", [False, True])
def test_unsorted_topk(data, largest):
    check(lambda x: x.topk(3, 0, largest, sorted=False), DATA[data]())


def test_a_per_example_k_on_a_shared_tensor():
    table = torch.randn(2, 30)
    check(lambda x: (table.topk(x.shape[0]), table.kthvalue(x.shape[0] + 1)), batch(LENGTHS))


@pytest.mark.parametrize("op", [torch.topk, torch.kthvalue])
def test_k_beyond_an_example_raises(op):
    with pytest.raises((RuntimeError, IndexError), match="out of range"):
        nestvmap.vmap(lambda x: op(x, 2), fallback="allow")(batch(NON_EMPTY))


@pytest.mark.parametrize("data", DATA)
def test_kthvalue(data):
    def f(x):
        return [x.kthvalue(k, d, d == 0) for d in (0, 1) for k in (1, 3, (x.shape[d] + 1) // 2)]

    check(f, DATA[data]())


@pytest.mark.parametrize("data", DATA)
def test_mode(data):
    check(lambda x: (x.mode(0), torch.mode(x, keepdim=True)), DATA[data]())


def test_compiled():
    def f(x):
        n = x.shape[0]
        return x.sort(0), x.argsort(0, True), x.topk(1, 0), x.topk(n // 2, 0), x.kthvalue(n, 0)

    check_compiled(f, batch(NON_EMPTY, 2))


@pytest.mark.parametrize("lengths", [(2**15, 0, 1, 20), (2**15, 2**15)])
def test_ties_in_a_long_vector_of_integers(lengths):
    check(lambda x: (*x.sort(), x.argsort()), batch(lengths, dtype=torch.int64))
