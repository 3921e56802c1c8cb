"""torch's own vmap inside the function, and the Jacobians that are made of it."""

import pytest
import torch
from layouts import each
from support import LENGTHS, NON_EMPTY, batch, check
from torch.func import grad, hessian, jacfwd, jacrev, vmap

import nestvmap

W = torch.randn(2, 2, requires_grad=True)
SMALL = (2, 3, 1, 4, 4)


def energy(x):
    return ((x[:, None] - x @ W).square().sum(-1) + 1).rsqrt().sum()


def stacked_cotangents(x):
    _, pull = torch.func.vjp(lambda a, w: ((a @ w).sin().T, a @ a.T), x, W)
    return vmap(pull)((W[:, :, None] * x.T, torch.stack([x @ x.T, (x.sin() @ x.T).T])))


VMAPS = {
    "stacked cotangents": stacked_cotangents,
    "rows": lambda x: vmap(lambda row: (row @ W).softmax(0))(x),
    "closure": lambda x: vmap(lambda row: (x @ row).softmax(0) @ x)(x),
    "ragged result": lambda x: vmap(lambda row: x @ row, out_dims=1)(x),
    "fixed dim": lambda x: vmap(lambda column: column.cumsum(0), in_dims=1)(x),
    "shared slices": lambda x: vmap(lambda w: x * w)(W),
    "nothing varies": lambda x: x @ vmap(torch.sin)(W),
    "twice": lambda x: vmap(lambda a: vmap(lambda b: a @ b)(x))(x),
    "trees": lambda x: vmap(lambda d, k: {"y": d["a"] * k, "k": k}, (0, None), {"y": 0, "k": None})(
        {"a": x}, x.sum()
    ),
    "two ragged dims": lambda x: vmap(lambda r: r.softmax(0), in_dims=1)(x @ x[:2].T),
    "grad in it": lambda x: vmap(grad(lambda w, row: (row @ w).sin().sum()), (None, 0))(W, x),
    "in grad": grad(lambda x: vmap(lambda row: x @ row)(x).sin().sum()),
    "ours": lambda x: nestvmap.vmap(lambda row: row.sum())(x),
    "jacrev": jacrev(lambda t: (t @ W).square().sum(0).sqrt()),
    "jacrev, ragged result": jacrev(lambda t: t.softmax(0)),
    "jacrev of weights": lambda x: jacrev(lambda t, w: (t @ w).tanh(), argnums=(0, 1))(x, W),
    "jacrev with aux": jacrev(lambda t: ({"a": t.sum(0), "b": t[0] ** 2}, t * 2), has_aux=True),
    "jacfwd": jacfwd(lambda t: t.softmax(0)),
    "jacfwd of weights": lambda x: jacfwd(lambda w: (x @ w).tanh())(W),
    "hessian": hessian(energy),
    "jacrev twice": jacrev(jacrev(energy)),
}


@each(VMAPS)
@pytest.mark.parametrize("dense", [False, True])
def test_runs_batched(f, dense):
    check(f, torch.randn(3, 4, 2) if dense else batch(SMALL, 2))


def test_an_example_with_no_slices():
    check(VMAPS["rows"], batch(LENGTHS, 2))


@each(
    {
        "write": lambda x: vmap(lambda row: row.mul_(2))(x * 1),
        "real memory": lambda x: vmap(lambda row: row * row.stride(0))(x),
        "split": lambda x: vmap(lambda row: row * sum(range(x.shape[0])))(x),
        "split before the pullback": jacrev(lambda t: t.sin() if t.shape[0] > 3 else t @ W),
    }
)
def test_what_leaves_the_batch_is_still_right(f):
    check(f, batch(NON_EMPTY, 2), fallback="allow", split="allow")


@pytest.mark.parametrize(
    "f",
    [lambda x: vmap(torch.add)(x, x[1:]), lambda x: vmap(torch.rand_like)(x), vmap(lambda r: 1)],
)
def test_torchs_errors_are_kept(f):
    with pytest.raises((ValueError, RuntimeError), match="vmap"):
        nestvmap.vmap(f, randomness="different")(batch(NON_EMPTY, 2))
