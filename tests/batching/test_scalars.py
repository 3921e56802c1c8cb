"""Number arguments given as tensors or NumPy scalars."""

import math
import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from layouts import check_raises, each
from support import batch, check

import nestvmap
from nestvmap.batching.registry import RULES, Rule

LENGTHS = (5, 8, 6)
LABELS = torch.tensor([0, 1, 2, 3])
REAL = {
    "norm": lambda x, k: x.norm(k),
    "cdist": lambda x, k: torch.cdist(x, x + 1, k),
    "layer_norm": lambda x, k: F.layer_norm(x, x.shape, eps=k),
    "rms_norm": lambda x, k: F.rms_norm(x, x.shape, eps=k),
    "group_norm": lambda x, k: F.group_norm(x.T[None], 2, eps=k),
    "instance_norm": lambda x, k: F.instance_norm(x.T[None], eps=k),
    "cross_entropy": lambda x, k: F.cross_entropy(x.T, LABELS, label_smoothing=k / 4),
    "multi_margin": lambda x, k: F.multi_margin_loss(x.T, LABELS, margin=k),
    "triplet": lambda x, k: F.triplet_margin_loss(x, x + 1, x * 2, k),
    "dropout": lambda x, k: F.dropout(x, k / 4, False),
}
WHOLE = {
    "groups": lambda x, k: F.group_norm(x.T[None], k),
    "dim": lambda x, k: F.log_softmax(x[None, None], k),
    "start": lambda x, k: x.narrow(0, k, 2),
}


@each(REAL | WHOLE)
@pytest.mark.parametrize("k", [torch.tensor(2), np.int32(2)], ids=["tensor", "numpy"])
def test_shared_scalars_are_numbers(f, k):
    check(lambda x: f(x, k), batch(LENGTHS, 4))


@each(REAL | WHOLE)
def test_vectors_are_not_numbers(f):
    check_raises(lambda x: f(x, torch.tensor([2])), batch(LENGTHS, 4))


@each(REAL)
def test_tensors_that_require_grad_are_not_numbers(f):
    k = torch.tensor(2.0, requires_grad=True)
    check_raises(lambda x: f(x, k), batch(LENGTHS, 4))
    check_raises(f, batch(LENGTHS, 4), [k, k + 1, k])


@each(REAL | {"pairwise": lambda x, k: F.pairwise_distance(x, x * 2, eps=k)})
def test_a_mapped_number_with_shared_tensors(f):
    x = torch.randn(5, 4)
    check(lambda k: f(x, k), [1.0, 2.0, 3.0], fallback="allow", split="allow")


def test_a_floor_gets_no_gradient():
    eps = torch.tensor(0.5, requires_grad=True)

    def f(x):
        return F.gaussian_nll_loss(x, x * 2, x.abs(), eps=eps)

    check(f, batch(LENGTHS, 4), fallback="allow")


@each(
    {
        "flag": lambda x: F.max_pool1d(x.T, 2, ceil_mode=torch.tensor(True)),
        "ignore_index": lambda x: F.cross_entropy(x[:, 0], LABELS[0], ignore_index=1.0),
        "padding_idx": lambda x: F.embedding(LABELS, x, padding_idx=1.0),
        "shape": lambda x: F.layer_norm(x, (x.sum().detach() * 0 + 4,)),
        "assigned": lambda x: x.clone().__setitem__(1, np.float32(2)),
        "unravel": lambda x: torch.unravel_index(LABELS, (torch.tensor(2), x.shape[0])),
        "sym_max": lambda x: torch.sym_max(x.shape[0], torch.tensor(6)),
        "beta": lambda x: torch.addr(x.long(), x[:, 0].long(), LABELS, beta=0.5),
        "variance": lambda x: F.gaussian_nll_loss(x, x, x.abs().long()),
        "spacing": lambda x: torch.gradient(x, spacing=[x[0, 0], 2.0]),
    }
)
def test_the_wrong_kind_of_number_raises(f):
    check_raises(f, batch(LENGTHS, 4))


@pytest.mark.parametrize("op", [operator.truediv, operator.pow, operator.add, np.maximum])
@pytest.mark.parametrize("k", [np.float32(1.5), np.int32(2), np.arange(2, dtype=np.int16)])
def test_numpy_promotes_a_size_as_an_int(op, k):
    def f(x):
        n = x.shape[0]
        return torch.as_tensor(op(k, n)), torch.as_tensor(op(n, k))

    check(f, batch(LENGTHS), split="allow")


@pytest.mark.parametrize("op", [operator.mul, operator.truediv, operator.lt])
def test_a_size_meets_a_plain_tensor_in_a_rule(op, monkeypatch):
    k = torch.tensor(6.0)
    monkeypatch.setitem(RULES, torch.sin, Rule(lambda x: x * op(x.shape[0], k)))
    xs = batch(LENGTHS)
    for x, y in zip(xs, nestvmap.vmap(torch.sin, split="allow")(xs)):
        torch.testing.assert_close(y, x * op(len(x), k))


@each(
    {
        "zero": lambda n: math.copysign(1, abs((n - 5.0) * -1)),
        "wide": lambda n: n * 2**53 + 1 > n * 2.0**53,
        "complex": lambda n: n == 5 + 0j,
        "object": lambda n: n == pytest.approx(5),
        "text": lambda n: n != "5",
        "nan": lambda n: torch.sym_max(n / 2, math.nan),
        "flags": lambda n: torch.sym_max(n > 5, n > 6),
    }
)
def test_sizes_have_the_corners_of_python_numbers(f):
    check(lambda x: torch.tensor(f(x.shape[0])), batch(LENGTHS), split="allow")
