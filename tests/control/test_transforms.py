"""torch.func and autograd inside and around the call. No gradient may be summed or dropped."""

import pytest
import torch
import torch.nn.functional as F
from support import LENGTHS, NON_EMPTY, batch, check
from torch import nn
from torch.func import functional_call, grad, grad_and_value, hessian, jacfwd, jacrev, jvp, vjp
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nestvmap
from nestvmap.testing import assert_matches_loop


def loss(w, x):
    return (F.linear(x, w).tanh().softmax(0) * x[:, :2]).sum()


def with_aux(w, x):
    return loss(w, x), {"rows": x * 2, "shared": torch.ones(2), "w": w.sum()}


BATCHED = {
    "grad of the weight": lambda w, x: grad(loss)(w, x),
    "grad of the input": lambda w, x: grad(loss, -1)(w, x),
    "grad of both": lambda w, x: grad_and_value(loss, (0, 1))(w, x),
    "closure": lambda w, x: grad(lambda w: loss(w, x))(w),
    "keyword": lambda w, x: grad(loss)(w, x=x),
    "aux": lambda w, x: grad(with_aux, has_aux=True)(w, x),
    "pytree": lambda w, x: grad(lambda p: loss(p["w"][0], p["x"]))({"w": [w], "x": x}),
    "unused": lambda w, x: grad(lambda w, x: x.sum(), (0, 1))(w, x),
    "only shared": lambda w, x: grad(lambda w: w.sin().sum())(w) * x.sum(),
    "only through a size": lambda w, x: grad(lambda w: w.sin().sum() * x.shape[0])(w),
    "second order": lambda w, x: grad(lambda w: grad(loss)(w, x).square().sum())(w),
    "mixed second order": lambda w, x: grad(lambda w: grad(loss, 1)(w, x).square().sum())(w),
    "inner step": lambda w, x: loss(w - 0.1 * grad(loss)(w, x), x),
    "vjp": lambda w, x: vjp(lambda w, x: F.linear(x, w).T, w, x)[1](x[:, :2].T),
    "vjp with a shared cotangent": lambda w, x: vjp(loss, w, x)[1](torch.tensor(2.0)),
    "vjp with aux": lambda w, x: vjp(with_aux, w, x, has_aux=True)[::2],
    "jvp": lambda w, x: jvp(loss, (w, x), (w.cos(), x.sin())),
    "jvp with aux": lambda w, x: jvp(lambda w: with_aux(w, x), (w,), (w,), has_aux=True),
    "hessian-vector product": lambda w, x: jvp(lambda w: grad(loss)(w, x), (w,), (w,)),
    "write inside": lambda w, x: grad(lambda w: torch.zeros(2).add_(F.linear(x, w).sum(0)).sum())(
        w
    ),
}


def autograd_grad(w, x):
    w = w.detach().requires_grad_()
    return torch.autograd.grad(loss(w, x), w)


def backward(w, x):
    w = w.detach().clone().requires_grad_()
    loss(w, x).backward()
    return w.grad


def hooked(w, x):
    shared, own = w * 1, x * 1
    for t in (shared, own):
        t.register_hook(lambda g: g / (g.norm() + 1))
    return loss(shared, own)


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, g):
        return g / (g.norm() + 1)


class ClipNewStyle(Clip):
    @staticmethod
    def forward(x):
        return x

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


BEYOND_GRAD = {
    "jacrev": lambda w, x: jacrev(lambda w: F.linear(x, w))(w),
    "jacfwd": lambda w, x: jacfwd(loss, 1)(w, x),
    "hessian": lambda w, x: hessian(loss)(w, x),
    "dense vmap": lambda w, x: torch.vmap(lambda row: w @ row)(x),
    "dense vmap over a shared tensor": lambda w, x: torch.vmap(lambda row: x @ row)(w),
    "dense nestvmap": lambda w, x: nestvmap.vmap(lambda row: w @ row)(x),
    "autograd.grad": autograd_grad,
    "backward": backward,
    "hooks": hooked,
    "Function": lambda w, x: loss(w, Clip.apply(x)),
    "Function of a shared tensor": lambda w, x: loss(Clip.apply(w), x),
    "Function with setup_context": lambda w, x: loss(w, ClipNewStyle.apply(x)),
    "checkpoint": lambda w, x: checkpoint(loss, w, x, use_reentrant=False),
}


@pytest.mark.parametrize("name", BATCHED)
def test_transforms_inside_run_batched(name):
    w = torch.randn(2, 3, requires_grad=True)
    check(BATCHED[name], w, batch(LENGTHS, 3), in_dims=(None, 0))


@pytest.mark.parametrize("name", BEYOND_GRAD)
def test_the_rest_gives_the_loops_result(name):
    w, xs = torch.randn(2, 3, requires_grad=True), batch(NON_EMPTY, 3)
    assert_matches_loop(
        BEYOND_GRAD[name], w, xs, in_dims=(None, 0), fallback="allow", split="allow"
    )
    report = nestvmap.explain(BEYOND_GRAD[name], (None, 0))(w, [x.requires_grad_() for x in xs])
    assert bool(report.fallbacks) == name.startswith(("autograd", "backward", "hooks", "Function"))


def test_functional_call():
    model = nn.Sequential(nn.Embedding(5, 4), nn.LayerNorm(4), nn.Linear(4, 5))
    params = dict(model.named_parameters())
    f = grad(lambda p, ids: F.cross_entropy(functional_call(model, p, (ids,)), ids))
    check(f, params, batch(NON_EMPTY, dtype=torch.int64), in_dims=(None, 0))
    assert all(type(p) is nn.Parameter for p in model.parameters())


def both_ways(xs):
    def batched(w, xs=xs):
        return nestvmap.vmap(loss, (None, 0), fallback="error")(w, xs).square().sum()

    return batched, lambda w, xs=xs: sum(loss(w, x).square() for x in xs)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, w: grad(f)(w),
        lambda f, w: vjp(f, w)[1](torch.tensor(2.0)),
        lambda f, w: jvp(f, (w,), (w.cos(),)),
        lambda f, w: jacrev(f)(w),
        lambda f, w: grad(lambda w: grad(f)(w).square().sum())(w),
        lambda f, w: torch.autograd.functional.hvp(f, w, w.cos()),
        lambda f, w: torch.autograd.grad(checkpoint(f, w, use_reentrant=False), w),
        lambda f, w: checkpoint(f, w, use_reentrant=True).backward() or w.grad,
    ],
)
def test_transforms_outside(transform):
    w = torch.randn(2, 3)
    got, want = (transform(f, w.clone().requires_grad_()) for f in both_ways(batch(LENGTHS, 3)))
    assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_transforms_outside_with_respect_to_a_jagged():
    w, xs = torch.randn(2, 3), batch(LENGTHS, 3)
    j, (batched, loop) = nestvmap.jagged(xs), both_ways(xs)
    assert_close(list(grad(batched, 1)(w, j).unbind()), grad(loop, 1)(w, xs))
    assert_close(jvp(batched, (w, j), (w, j)), jvp(loop, (w, xs), (w, xs)))


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_transforms_outside_with_nested_inputs(layout):
    w, xs = torch.randn(2, 3), batch(NON_EMPTY, 3)
    nested, (batched, loop) = torch.nested.nested_tensor(xs, layout=layout), both_ways(xs)
    assert_close(grad(lambda w: batched(w, nested))(w), grad(loop)(w))
    with pytest.raises(nestvmap.NestvmapError, match=r"nestvmap\.jagged\(nested\)"):
        grad(lambda w: nestvmap.vmap(lambda x: x @ w.T)(nested).values().sum())(w)


def test_gradients_turned_on_inside():
    w, xs = torch.randn(2, 3), [x.requires_grad_() for x in batch(NON_EMPTY, 3)]
    f = torch.enable_grad()(lambda x: loss(w, x))
    with torch.no_grad():
        out = nestvmap.vmap(f, fallback="allow", chunk_size=3)(xs)
    assert_close(torch.autograd.grad(out.sum(), xs), torch.autograd.grad(sum(map(f, xs)), xs))


def test_grad_around_grad_inside_with_a_split():
    w, xs = torch.randn(2, 3), batch(NON_EMPTY, 3)
    f = lambda w, x: grad(lambda w: loss(w, x) * (2 if x.shape[0] > 3 else 1))(w).square().sum()
    mapped = nestvmap.vmap(f, (None, 0), split="allow", fallback="error")
    got = grad(lambda w: mapped(w, xs).sum())(w)
    assert_close(got, grad(lambda w: sum(f(w, x) for x in xs))(w), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_grad_modes(context):
    w, xs = torch.randn(2, 3, requires_grad=True), batch(NON_EMPTY, 3)

    def inside(x):
        with context():
            scale = F.linear(x, w).sum()
        return loss(w, x) + scale

    check(inside, xs)
    j = nestvmap.jagged(xs)
    with context():
        assert not nestvmap.vmap(lambda x: loss(w, x))(j).requires_grad
        check(lambda x: grad(loss)(w, x), xs, gradients=False)
    nestvmap.vmap(lambda x: loss(w, x))(j).sum().backward()  # the cached indices are still usable
    assert_close(w.grad, sum(grad(loss)(w, x) for x in xs))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: grad(lambda x: x * 2)(x),
        lambda x: grad(torch.sum, 3)(x),
        lambda x: grad(torch.sum, has_aux=True)(x),
        lambda x: vjp(torch.sin, x)[1](x[0]),
        lambda x: jvp(torch.sin, x, x),
    ],
)
def test_misuse_raises_torchs_own_error(f):
    xs = batch(NON_EMPTY, 3)
    with pytest.raises(RuntimeError) as expected:
        f(xs[0])
    with pytest.raises(RuntimeError) as actual:
        nestvmap.vmap(f, fallback="error")(xs)
    assert str(expected.value) in str(actual.value)


def test_a_custom_op_on_a_shared_tensor_clips_each_examples_gradient():
    @torch.library.custom_op("nestvmap_gradients::clipped", mutates_args=())
    def clipped(w: torch.Tensor) -> torch.Tensor:
        return w.clone()

    clipped.register_autograd(lambda ctx, grad: grad.clamp(-0.1, 0.1))
    w = torch.randn(3, requires_grad=True)
    check(lambda x: x @ clipped(w), batch((4, 1, 6), 3), fallback="allow")
