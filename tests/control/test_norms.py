"""`grad_norm` against the norm of torch.func's gradient."""

import pytest
import torch
import torch.nn.functional as F
from layouts import each
from support import LENGTHS, NON_EMPTY, OTHER, batch, check
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from nestvmap import NestvmapError, cond, grad_norm, vmap


def weights(size):
    shapes = {"table": (size, 6), "bias": (size,), "gain": (6,), "square": (6, 6)}
    return {name: torch.randn(shape, dtype=torch.float64) / 3 for name, shape in shapes.items()}


def embed(w, ids):
    return F.embedding(ids, w["table"], padding_idx=1)


def patched(x):
    with torch.no_grad():
        x[..., 0] = 1
    return x


LOSSES = {
    "embedding": lambda w, ids: embed(w, ids).sin().sum(),
    "tied": lambda w, ids: F.linear(embed(w, ids).tanh(), w["table"], w["bias"]).relu_().sum(),
    "reused": lambda w, ids: (F.linear(embed(w, ids) @ w["square"], w["square"]).sin()).sum(),
    "pooled": lambda w, ids: F.linear(embed(w, ids).sum(0), w["table"]).square().sum(),
    "addmm": lambda w, ids: torch.addmm(w["gain"], embed(w, ids), w["square"]).sin().sum(),
    "also another way": lambda w, ids: (embed(w, ids) @ w["table"].T * w["bias"]).sin().sum(),
    "layer norm": lambda w, ids: F.layer_norm(embed(w, ids), (6,), w["gain"]).sin().sum(),
    "norms": lambda w, ids: (
        F.rms_norm(
            F.layer_norm(embed(w, ids)[None], (6,), w["gain"], w["gain"]).mul_(2), (6,), w["gain"]
        )
        .sin()
        .sum()
    ),
    "indexed": lambda w, ids: (w["table"][-ids] @ w["square"].t()).sin().sum(),
    "pairs": lambda w, ids: (
        F.linear(
            (embed(w, ids)[:, None] * embed(w, ids).cos()).transpose(0, 1), w["table"], w["bias"]
        )
        .sin()
        .sum()
    ),
    "patched": lambda w, ids: patched(F.linear(embed(w, ids)[None], w["square"])).sin().sum(),
    "shared input": lambda w, ids: (embed(w, torch.arange(3)).sum(0) * ids.sum()).sin().sum(),
    "unused": lambda w, ids: ids.sum().double(),
    "branch": lambda w, ids: (
        cond(ids.shape[0] > 3, lambda: embed(w, ids) @ w["square"], lambda: embed(w, ids))
        .sin()
        .sum()
    ),
    "inner grad": lambda w, ids: (
        torch.func.grad(lambda m: F.linear(embed(w, ids), m).sin().sum())(w["square"])
        .square()
        .sum()
    ),
}


@each(LOSSES)
@pytest.mark.parametrize("size", [5, 300])  # the direct product, and the Gram matrices
def test_matches_the_gradient(f, size):
    w = weights(size)
    check(lambda ids: grad_norm(f)(w, ids), batch(LENGTHS, dtype=torch.int64))


@pytest.mark.parametrize("channels", [2, 40])
@pytest.mark.parametrize("options", [{}, {"stride": 2, "padding": 1, "dilation": 2}, {"groups": 2}])
def test_convolutions(channels, options):
    def loss(w, image):
        hidden = F.conv2d(F.pad(image, (2, 2, 2, 2)), w[0], w[1], **options).tanh()
        return F.conv1d(hidden.sum(-1)[None], w[2], padding=1).sin().sum()

    w = [
        torch.randn(s) / 9
        for s in ((channels, 2 // options.get("groups", 1), 3, 2), (channels,), (9, channels, 3))
    ]
    check(lambda image: grad_norm(loss)(w, image), batch(2, NON_EMPTY, OTHER))


def test_of_mapped_arguments_and_under_splits():
    def loss(w, x):
        y = F.linear(x, w).sin()
        return y.sum() if x.shape[0] > 3 else y.square().mean()

    w = torch.randn(50, 3, requires_grad=True)
    check(lambda x: grad_norm(loss, (0, 1))(w, x), batch(NON_EMPTY, 3), split="allow", chunk_size=5)
    check(
        lambda x: grad_norm(lambda w: loss(w, x * x.stride(0)))(w),
        batch(NON_EMPTY, 3),
        fallback="allow",
        split="allow",
    )


def test_no_gradient_of_a_large_weight_is_made():
    w, ids = weights(50_000), batch(NON_EMPTY, dtype=torch.int64)
    f = grad_norm(lambda w, ids: embed(w, ids).sin().sum())
    with torch.no_grad(), torch.profiler.profile(profile_memory=True) as profile:
        out = vmap(f, (None, 0), fallback="error")(w, ids)
    assert max(event.cpu_memory_usage for event in profile.events()) < w["table"].nbytes / 10
    assert_close(out, torch.stack([f(w, x) for x in ids]))
    assert not out.requires_grad


def test_the_function_must_return_a_scalar():
    with pytest.raises(RuntimeError, match="scalar"):
        vmap(grad_norm(lambda x: x * 2))(batch(NON_EMPTY))


def test_a_checkpoint_raises_as_in_torch():
    loss = lambda w, x: checkpoint(F.linear, x, w, use_reentrant=False).sum()
    with pytest.raises(RuntimeError, match="saved tensor hooks"):
        vmap(grad_norm(loss), (None, 0))(torch.randn(50, 3), batch(NON_EMPTY, 3))


def with_a_penalty(w, x):
    h = x * w[0]
    return torch.autograd.grad(F.linear(h, w).sin().sum(), h, create_graph=True)[0].square().sum()


def with_a_gradient(w, x):
    y = F.linear(x, w).sin().sum()
    return y * torch.autograd.grad(y, w, retain_graph=True)[0].sum()


def with_a_hook(w, x):
    w.register_hook(lambda g: g * 3)
    return F.linear(x, w).sin().sum()


def with_a_write(w, x):
    with torch.no_grad():
        w.mul_(2)
    return F.linear(x, w).sin().sum()


@pytest.mark.parametrize("loss", [with_a_penalty, with_a_gradient, with_a_hook, with_a_write])
def test_uses_that_have_no_factors(loss):
    w = torch.randn(50, 3, dtype=torch.float64)
    xs = [x.double() for x in batch(NON_EMPTY, 3)]
    f = lambda x: grad_norm(loss)(w.clone(), x)
    assert_close(vmap(f, fallback="allow")(xs), torch.stack(list(map(f, xs))))


@pytest.mark.parametrize("chunk_size", [None, 1])
def test_a_function_that_draws_is_refused(chunk_size):
    f = lambda x, on: grad_norm(lambda w: F.dropout(x @ w, training=on).sum())(torch.ones(3))
    mapped = vmap(f, randomness="different", chunk_size=chunk_size)
    with pytest.raises(NestvmapError, match="clipped_grad"):
        mapped(batch(NON_EMPTY, 3), on=True)
    assert mapped(batch(NON_EMPTY, 3), on=False).isfinite().all()
