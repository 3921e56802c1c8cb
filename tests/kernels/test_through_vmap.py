"""Programs reach each back end through `nestvmap.vmap`, and still equal the loop."""

import pytest
import torch
import torch.nn.functional as F

import nestvmap
from nestvmap.kernels import backend as selection
from tests.kernels.cases import assert_near

WEIGHT = torch.linspace(-1, 1, 32).view(4, 8)


def history(x, y):
    return (x @ y.mean(0)).softmax(0) @ x


def chamfer(x, y):
    distances = torch.cdist(x, y)
    return distances.amin(1).mean() + distances.amin(0).mean()


def scans(x, y):
    return (x - x.max(0).values).cumsum(0).logsumexp(0)


def mixing(x, y):
    return ((x @ y.T).tanh() @ y).sum(0)


def attention(x, y):
    q, k = (t.unflatten(1, (2, 4)).transpose(0, 1) for t in (x, y))
    return F.scaled_dot_product_attention(q, k, k.cos(), is_causal=True).sum(1)


def weight_gradient(x, y):
    return torch.func.grad(lambda w: F.linear(x, w).tanh().sum())(WEIGHT.to(x.dtype))


PROGRAMS = {
    history: {"segment_matmul", "segment_softmax", "segment_outer"},
    chamfer: {"pair_distance", "segment_extreme", "pair_matmul"},
    scans: {"segment_arg_extreme", "segment_cumsum", "segment_logsumexp"},
    mixing: {"pair_product", "pair_matmul"},
    attention: {"attention", "attention_backward"},
    weight_gradient: {"segment_outer"},
}


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_program(program, backend, monkeypatch):
    module, served = selection._load(backend), set()

    def watch(op, function):
        def watched(*args):
            result = function(*args)
            served.update([op] * (result is not NotImplemented))
            return result

        monkeypatch.setattr(module, op, watched)

    for op in PROGRAMS[program]:
        watch(op, getattr(module, op))
    xs, ys = ([torch.randn(n, 8).requires_grad_() for n in ns] for ns in ((3, 1, 35), (2, 9, 4)))
    looped = torch.stack([program(x.double(), y.double()) for x, y in zip(xs, ys)])
    batched = nestvmap.vmap(program, fallback="error", split="error")(xs, ys)
    results = [
        (out, *torch.autograd.grad(out.sum(), xs + ys, materialize_grads=True))
        for out in (batched, looped)
    ]
    for actual, expected in zip(*results):
        assert_near(actual, expected)
    # Numba leaves a product with a vector to torch.
    assert served >= PROGRAMS[program] - ({"segment_outer"} if program is history else set())
