"""`clipped_grad` against a loop that clips each example's gradient."""

import pytest
import torch
import torch.nn.functional as F
from control.test_norms import LOSSES, weights
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from nestvmap import NestvmapError, clipped_grad, jagged, vmap

ALLOW = {"fallback": "allow", "split": "allow"}


def by_loop(loss, weights, limit, *batches):
    own = {k: w.detach().requires_grad_() for k, w in weights.items()}
    totals, norms, losses = {k: torch.zeros_like(w) for k, w in own.items()}, [], []
    for example in zip(*batches):
        losses.append(loss(own, *example))
        anchored = losses[-1] + sum(w.flatten()[:0].sum() for w in own.values())
        grads = torch.autograd.grad(anchored, list(own.values()))
        norms.append(torch.cat([g.flatten() for g in grads]).norm())
        for total, g in zip(totals.values(), grads if norms[-1].isfinite() else ()):
            total += g * (limit / norms[-1]).clamp(max=1)
    return totals, torch.stack(norms), torch.stack(losses).detach()


def check(loss, weights, *batches, **options):
    norms = by_loop(loss, weights, 1.0, *batches)[1]
    limit = float(norms[norms.isfinite()].median()) or 1.0
    got = clipped_grad(loss, limit, **options)(weights, *batches)
    assert_close(tuple(got), by_loop(loss, weights, limit, *batches), equal_nan=True)


def texts():
    return [torch.randint(5, (n,)) for n in (3, 0, 7, 1, 4, 5)]


def rows(width=6):
    return [torch.randn(n, width, dtype=torch.float64) for n in (3, 6, 1, 4, 5)]


@pytest.mark.parametrize("size", [5, 300])  # the direct product, and the Gram matrices
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_every_use_of_a_weight(loss, size):
    check(loss, weights(size), texts(), fallback="error", split="error")


def simple(w, x):
    return F.linear(x * w["gain"], w["table"], w["bias"]).sin().sum()


def branching(w, x):
    hidden = F.linear(x, w["square"])
    return simple(w, hidden) if len(x) > 3 else hidden.square().sum()


WAYS = {
    "chunks": (simple, {"chunk_size": 2}),
    "split": (branching, ALLOW),
    "split in chunks": (branching, {"chunk_size": 3, **ALLOW}),
    "loop": (lambda w, x: simple(w, x) * x.stride(0), ALLOW),
    "checkpoint": (lambda w, x: checkpoint(simple, w, x, use_reentrant=False), ALLOW),
}


@pytest.mark.parametrize(("loss", "options"), WAYS.values(), ids=WAYS)
def test_however_the_call_runs(loss, options):
    check(loss, weights(40), rows(), **options)
    xs = rows()
    xs[0][1, 2], xs[3][0, 0] = torch.nan, torch.inf
    check(loss, weights(40), jagged(xs), **options)


def test_a_pass_that_stands_for_its_first_example_only():
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x * self.calls).sin().sum()

    model, xs = Counting(6, 6).double(), [x.repeat(200, 1) for x in rows()]
    loss, w = lambda w, x: functional_call(model, w, (x,)), dict(model.named_parameters())
    got, model.calls = clipped_grad(loss, 2.0, **ALLOW)(w, xs), 0
    assert_close(tuple(got), by_loop(loss, w, 2.0, xs))


def test_layers_with_and_without_factors():
    layers = nn.Conv1d(6, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.TransformerEncoderLayer(4, 2, 8)
    model = nn.ModuleList(layers).double().eval()
    model.forward = lambda x: model[2](model[1](model[0](x.T[None]))[0].T).sin().sum()
    check(lambda w, x: functional_call(model, w, (x,)), dict(model.named_parameters()), rows())


@pytest.mark.parametrize("options", [{}, {"chunk_size": 4}])
@pytest.mark.parametrize("on_value", [False, True])
def test_the_bound_holds_with_dropout_and_a_later_branch(options, on_value):
    def loss(w, ids):
        total = F.dropout(w[ids]).square().sum()
        return total if (total > 20 if on_value else len(ids) % 2) else 3 * total

    words = list(torch.arange(55).split(list(range(1, 11))))  # each example has rows of its own
    clipped = clipped_grad(loss, 30.0, randomness="different", **ALLOW, **options)
    grads, norms, _ = clipped(torch.randn(55, 4), words)
    assert norms.min() < 30 < norms.max() and norms[4:].all()
    assert_close(torch.stack([grads[ids].norm() for ids in words]), norms.clamp(max=30))


def test_the_bound_holds_where_large_terms_cancel():
    signs = torch.tensor([1.0, -1.0] * 2)
    loss = lambda w, x: (signs @ F.linear(x, w)).sum()
    xs = 1e4 + torch.randn(1, 4, 50)
    grads, norms, _ = clipped_grad(loss, 1.0)(torch.randn(50, 50), xs)
    assert_close(norms[0], (signs.double() @ xs[0].double()).norm().float() * 50**0.5)
    assert grads.norm() == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_autocast_does_not_round_the_sum(chunk_size):
    clipped = clipped_grad(lambda w, x: F.linear(x, w).float().sum(), 1.0, chunk_size=chunk_size)
    with torch.autocast("cpu", torch.bfloat16):
        grads = clipped(torch.randn(24, 24), [torch.ones(n, 24) for n in (1, 2, 3, 2, 1)]).grads
    assert_close(grads, torch.full((24, 24), 5 / 24))


def test_an_empty_batch_gives_zeros():
    grads, norms, losses = clipped_grad(simple, 1.0)(w := weights(3), [])
    assert_close(grads, {k: torch.zeros_like(x) for k, x in w.items()})
    assert norms.shape == losses.shape == (0,)


def test_shared_arguments_and_no_grad():
    w, xs = weights(5), torch.randn(3, 4, 6, dtype=torch.float64)
    loss = lambda w, x, k, shift=0.0: simple(w, x * k + shift)
    with torch.no_grad():
        got = clipped_grad(loss, 1.0, in_dims=(1, None), chunk_size=3)(w, xs, 2.0, shift=1.0)
    assert_close(tuple(got), by_loop(simple, w, 1.0, xs.transpose(0, 1) * 2 + 1))
    assert not any(x.requires_grad for x in (*got.grads.values(), got.norms, got.losses))


def test_no_example_gets_a_copy_of_a_large_weight():
    w = weights(50_000)
    loss = lambda w, ids: (w["table"][ids] @ w["table"].T)[:, :3].sin().sum()
    with torch.profiler.profile(profile_memory=True) as profile:
        clipped_grad(loss, 1.0)(w, [torch.randint(5, (n,)) for n in (1, 2, 1, 1)])
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 2 * w["table"].nbytes


def test_bad_calls():
    for options in (
        {"max_norm": 0},
        {"max_norm": torch.nan},
        {"max_norm": 1, "batch_norm": "batch"},
    ):
        with pytest.raises(ValueError, match="clipped_grad"):
            clipped_grad(simple, **options)
    with pytest.raises(TypeError, match="named_parameters"):
        clipped_grad(simple, 1.0)(nn.Linear(2, 2), rows())
    with pytest.raises(ValueError, match="no dims"):
        clipped_grad(lambda w, x: x * w, 1.0)(torch.ones(6), rows())
    with pytest.raises(NestvmapError, match="batch sizes differ"):
        clipped_grad(lambda w, x, y: x.sum(), 1.0)(torch.ones(6), [], rows())
    with pytest.raises(NestvmapError, match="inside vmap"):
        vmap(lambda x: clipped_grad(simple, 1.0)(x, x[None]).norms)(rows())
