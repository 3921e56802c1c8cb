"""`explain` shows calls for each example or group, and `fallback="error"` allows them."""

import pytest
import torch
import torch.nn.functional as F
from support import batch, check

import nestvmap
from nestvmap import kernels

SMALL, LARGE = (2, 3, 4), (300, 410, 520)
WEIGHT = torch.ones(2, 1, 3, 3) / 9


def kinds(f, *args):
    return {event.kind for event in nestvmap.explain(f, fallback="error")(*args).events}


def square(n):
    return batch(n, n)


def written(x):
    x = x.clone()
    x[1:, 1:] = 0
    return x


CASES = {
    "convolution": (lambda x: F.conv2d(x, WEIGHT, padding=1), lambda n: batch(1, n, n)),
    "matmul": (lambda x: x @ x, lambda n: [x / len(x) for x in square(n)]),
    "fft": (lambda x: torch.fft.fft(x, dim=0, norm="ortho"), lambda n: batch(n, 4)),
    "crop": (lambda x: x[1:, 1:], square),
    "paste": (written, square),
    "pad": (lambda x: F.pad(x, (1, 1)), square),
    "mean": (lambda x: x.mean(0), square),
    "amax": (lambda x: x.amax(0), lambda n: batch(n, 32)),
    "pair product": (lambda x: x @ x.T, lambda n: batch(n, 16)),
    "attention": (lambda x: F.scaled_dot_product_attention(x, x, x), lambda n: batch(2, n, 64)),
    "solver": (torch.linalg.svdvals, lambda n: [torch.eye(k, k + 1) * 2 for k in n]),
}


@pytest.mark.parametrize("name", CASES)
def test_only_large_examples_get_separate_calls(name):
    f, make = CASES[name]
    with kernels.use_backend("torch"):
        assert kinds(f, make(SMALL)) == {"rule"}
        assert kinds(f, make(LARGE)) - {"rule"} == {"separate"}
        check(f, make(LARGE), gradients=False)


def test_ties_get_a_call_for_each_length():
    pytest.importorskip("numba")
    with kernels.use_backend("numba"):
        assert kinds(torch.argsort, batch(SMALL)) == {"rule"}
        assert kinds(torch.argsort, [torch.ones(n) for n in SMALL]) == {"separate"}


def test_padding_into_several_blocks_is_a_call_for_each():
    assert kinds(lambda x: x.prod(0), batch((0, 1, 2, 3, 40_000))) == {"separate"}


def test_torchs_own_rule_is_its_own_kind():
    f, xs = lambda x: torch.ops.aten._safe_softmax(x, 0), batch(4)
    assert kinds(f, xs) == {"torch"}
    check(f, xs)
