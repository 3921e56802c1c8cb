"""A checkpoint around a call gives the gradients of the results that the call returned."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from nestvmap import Jagged, vmap


def with_a_cache():
    table = {}

    def f(x):
        if not table:
            table["scale"] = torch.full((3,), 2.0)
        return F.dropout(x * table["scale"]).sin()

    return f


def with_numpy():
    return lambda x: F.dropout(x.sin()).cos() * len(x.detach().numpy())


def with_a_hidden_len():
    return lambda x: F.dropout(x.sin() / eval("lambda t: len(t)")(x)).cos()


@pytest.mark.parametrize("make", [with_a_cache, with_numpy, with_a_hidden_len])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_first_call(make, reentrant):
    options = {"randomness": "different", "fallback": "allow", "split": "allow"}
    f, settled = vmap(make(), **options), vmap(torch.sin)
    block = lambda v: settled(f(settled(Jagged.from_lengths(v, [2, 5, 3] * 20)))).values().exp()
    values, grads = torch.randn(200, 3, requires_grad=True), []
    for run in lambda v: checkpoint(block, v, use_reentrant=reentrant), block:
        torch.manual_seed(0)
        run(values).sum().backward()
        grads.append(values.grad)
        values.grad = None
    assert_close(*grads)


def test_a_typical_call_leaves_what_it_saves_to_the_checkpoint():
    runs = []

    def block(values):
        runs.append(None)
        return vmap(torch.sin)(Jagged.from_lengths(values, [2, 5, 3])).values()

    values = torch.randn(10, requires_grad=True)
    checkpoint(block, values, use_reentrant=False).sum().backward()
    assert len(runs) == 2
    assert_close(values.grad, values.cos())
