"""What training code does inside the function. No gradient may be summed over examples, or lost."""

import copy

import pytest
import torch
import torch.nn.functional as F
from layouts import each
from support import LENGTHS, NON_EMPTY, Probe, batch, check
from torch import nn
from torch.autograd import functional
from torch.func import functional_call, grad, jacrev
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nestvmap
from nestvmap import explain, vmap
from nestvmap.batching import budget
from nestvmap.batching.tensor import is_batched

W = torch.randn(2, 2, requires_grad=True)
LAYER = nn.TransformerEncoderLayer(2, 1, 4, dropout=0.0)


def energy(x):
    return ((x[:, None] - x @ W).square().sum(-1) + 1).rsqrt().sum()


def force(x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(energy(x), x, create_graph=True)[0]


def through_a_transpose(x):
    y = x * 1
    t = y.T
    return torch.autograd.grad((y.sin().sum() + t.square().sum()), (t, y), create_graph=True)


def with_cotangents(x):
    y, unused = (x @ W).softmax(0), x * 2
    given = torch.ones_like(x, requires_grad=True)
    return torch.autograd.grad(y, (x, unused), given * x, create_graph=True, allow_unused=True)


class Scaled(torch.autograd.Function):
    """Its backward is not linear, and needs a size, an input, a result and a shared weight."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, w, power=2):
        return (x @ w).tanh(), x.argmax(1), x.shape[0]

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2], output[0])
        ctx.mark_non_differentiable(output[1])
        ctx.shape, ctx.power = inputs[0].shape, inputs[2]

    @staticmethod
    def backward(ctx, g, *_):
        x, w, y = ctx.saved_tensors
        g = g.clamp(-0.5, 0.5) * (1 - y**ctx.power) / (len(x) + ctx.shape[1])
        return g @ w.T, (x.T @ g).clamp(-0.1, 0.1), None


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        assert not is_batched(x) and x.ndim == 2
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return g / (1 + g.norm())


SCALED, CLIPPED = Scaled.apply, Clipped.apply


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, g):
        return g.sign()


def hooked(x):
    y = x @ W
    y.register_hook(lambda g: g / (1 + g.norm()))
    return y.sin()


HOOKED = nn.Linear(2, 2)
HOOKED.register_full_backward_pre_hook(lambda m, out: (out[0].clamp(-0.3, 0.3),))
HOOKED.register_full_backward_hook(lambda m, into, out: (into[0] / (1 + out[0].norm()),))


def with_own_buffers(x, norm=nn.BatchNorm1d(2)):  # noqa: B008
    buffers = {name: b.clone() for name, b in norm.named_buffers()}
    return functional_call(norm, buffers, torch.cat([x, x * 2, W])), buffers


def written_without_gradients(x):
    h = x @ W
    before = (h * 3).sum()
    with torch.no_grad():
        h.mul_(2)
    return torch.autograd.grad(before + h.sin().sum(), h, create_graph=True)


def checkpoint_of_a_stale_view(x):
    h, table = x @ W, torch.ones(2, 2)
    rest, row = h[1:], table[0]
    h.mul_(2)
    table[0] = x.sum(0)
    return checkpoint(lambda a, b: (a * b).sin(), rest, row, use_reentrant=False)


def shared_and_written_without_gradients(x):
    table = W * 1
    flat = table.view(-1)
    with torch.no_grad():
        flat[:1] = x.sum()
    return table, flat


def used_in_inference_mode(x):
    h = x @ W
    rest = h[1:]
    h.mul_(2)
    with torch.inference_mode():
        rest.sum()
    return rest


def written_in_inference_mode(x):
    h = x @ W
    with torch.inference_mode():
        h.mul_(2)
    return h


BATCHED = {
    "shared and written without gradients": shared_and_written_without_gradients,
    "used in inference mode": used_in_inference_mode,
    "written in inference mode": written_in_inference_mode,
    "written without gradients": written_without_gradients,
    "checkpoint of a stale view": checkpoint_of_a_stale_view,
    "checkpoint": lambda x: checkpoint(LAYER, x, use_reentrant=False),
    "checkpoint with a closure": lambda x: checkpoint(
        lambda t, n: (t @ x.T).softmax(0) @ x / n, x @ W, x.shape[0], use_reentrant=False
    ).sum(0),
    "force": force,
    "force through a checkpoint": lambda x: torch.autograd.grad(
        checkpoint(energy, x, use_reentrant=False), x, create_graph=True
    ),
    "transpose": through_a_transpose,
    "cotangents": with_cotangents,
    "vjp": lambda x: functional.vjp(lambda t: t.softmax(0), x, x, create_graph=True),
    "jvp": lambda x: functional.jvp(lambda t: t.softmax(0), x, x.cos(), create_graph=True),
    "hvp": lambda x: functional.hvp(energy, x, x, create_graph=True),
    "jacobian": lambda x: functional.jacobian(lambda t: (t @ W).sin().sum(0), x, create_graph=True),
    "vectorized": lambda x: functional.jacobian(lambda t: (t @ W).sin().sum(0), x, vectorize=True),
    "function": lambda x: Scaled.apply(x, W),
    "function by another name": lambda x: SCALED(x, W),
    "function by another name in grad": grad(lambda x: SCALED(x, W)[0].square().sum()),
    "function by another name in a checkpoint": lambda x: checkpoint(
        lambda t: SCALED(t, W)[0].sin(), x, use_reentrant=False
    ),
    "function in grad": grad(lambda x: Scaled.apply(x, W)[0].square().sum()),
    "function of weights": lambda x: grad(lambda w: Scaled.apply(x, w)[0].sum())(W),
    "function in jacrev": jacrev(lambda x: Scaled.apply(x, W)[0].sum(0)),
    "own buffers": with_own_buffers,
}
ONE_CALL = {
    "function by another name": lambda x: CLIPPED(x @ W).sin(),
    "function of a shared tensor by another name": lambda x: x @ CLIPPED(W),
    "function": lambda x: Clipped.apply(x @ W).sin(),
    "function of a shared tensor": lambda x: x @ Clipped.apply(W),
    "tensor hook": hooked,
    "module hooks": lambda x: HOOKED(x).sin(),
}


def late_force(x):
    e = energy(x)
    return torch.autograd.grad(e * 2 if x.shape[0] > 3 else e, x, create_graph=True)[0]


def hook_with_a_closure(x):
    y = x @ W
    y.register_hook(lambda g: g * x.detach().sum())
    return y


def late_hook(x):
    h = x @ W
    y = h.sin() if x.shape[0] > 3 else h.cos()
    early = y.sum() * (2 if x.shape[0] > 4 else 1)
    y.register_hook(lambda g: g / (1 + g.norm()))
    return early


def grad_cam(x):
    h, stored = x @ W, []
    h.register_hook(stored.append)
    torch.autograd.grad(h.sin().sum(), h)
    return stored[0].sum(0)


STORED, WATCHED = {}, nn.Tanh()
WATCHED.register_full_backward_hook(lambda m, into, out: STORED.update(gradient=into[0]))


def module_grad_cam(x):
    torch.autograd.grad(WATCHED(x).sum(), x, create_graph=True)
    return STORED["gradient"].sum(0)


class Gated(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x * 2)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, g: g * 3 if len(g) > 2 else None)


def through_an_idle_branch(x):
    h = x @ W
    y = nestvmap.cond(x.shape[0] > 3, lambda t: t, torch.sin, (h,))
    return torch.autograd.grad(y.sum() + h.cos().sum(), y, create_graph=True)


def view_from_a_vmap(x):
    h, table = x @ W, torch.ones(2, 2)
    columns = torch.func.vmap(lambda row: row[:1])(h), torch.func.vmap(lambda row: row)(table)
    columns[0].mul_(2)
    table.mul_(3)
    return h @ columns[1]


def descent(x):
    def step(z, i):
        return z - torch.autograd.grad(z.sin().sum(), z, create_graph=True)[0] / 9, i + 1

    return nestvmap.while_loop(lambda z, i: i < x.shape[0], step, (x @ W, 0))[0]


def between_results(inner):
    def f(x):
        u, v = inner(lambda t: (h := t @ W, h.sin()), x)
        return torch.autograd.grad(u.sum() + v.sum(), u, create_graph=True)

    return f


def unused_by_some(hook):
    def f(x):
        y = hook(x * 2)
        return nestvmap.cond(x.shape[0] > 3, y.sum, x.sum)

    return f


def normalising(y):
    y.register_hook(lambda g: g / g.norm())
    return y


class Shifted(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, g: g + 1)


def idle_without_gradients(op):
    def f(x):
        head = (x * 1)[:2]
        with torch.no_grad():
            head = op(head)
        return (head * x[0]).sum()

    return f


IN_PLACE = InPlace.apply
LOOP = {
    "between a vmap's results": between_results(lambda g, x: torch.func.vmap(g)(x)),
    "between a branch's results": between_results(
        lambda g, x: nestvmap.cond(x.shape[0] > 3, g, lambda t: g(-t), (x,))
    ),
    "in a while_loop": descent,
    "an idle op": lambda x: torch.autograd.grad(
        (y := x.flatten(1)).sin().sum() + x.sum(), y, create_graph=True
    ),
    "an idle branch": through_an_idle_branch,
    "a view from a vmap": view_from_a_vmap,
    "a hook after a split": late_hook,
    "a hook that stores": grad_cam,
    "a module hook that stores": module_grad_cam,
    "no gradient for some": lambda x: Gated.apply(x @ W),
    "function of what a vmap shares": torch.func.vmap(lambda row: row @ Scaled.apply(W, W)[0]),
    "function in grad, on plain tensors": lambda x: x.stride(0) * BATCHED["function in grad"](x),
    "shared weights": lambda x: torch.autograd.grad(energy(x), W, create_graph=True)[0],
    "shared and own": lambda x: torch.autograd.grad(energy(x), (x, W), create_graph=True),
    "a split between": late_force,
    "in place": lambda x: InPlace.apply(x * 1),
    "in place, by another name": lambda x: IN_PLACE(x * 1),
    "a hook on what some leave unused": unused_by_some(normalising),
    "a function whose result some leave unused": unused_by_some(Shifted.apply),
    "contiguous without gradients": idle_without_gradients(torch.Tensor.contiguous),
    "a copy without gradients": idle_without_gradients(lambda t: t.T.contiguous().T),
    "flatten without gradients": idle_without_gradients(lambda t: t.flatten(1)),
    "closure": hook_with_a_closure,
    "nested checkpoints": lambda x: checkpoint(BATCHED["checkpoint"], x, use_reentrant=False),
    "checkpoint in a scan": lambda x: nestvmap.scan(
        lambda c, r: (checkpoint(lambda t: (t @ W + r).tanh(), c, use_reentrant=False), None),
        W[0],
        x,
    )[0],
}


@each(BATCHED)
def test_runs_batched(f):
    check(f, batch(NON_EMPTY, 2))


@each(ONE_CALL)
def test_costs_only_itself(f):
    xs = [x.requires_grad_() for x in batch(LENGTHS, 2)]
    check(f, xs, fallback="allow")
    report = explain(f)(xs)
    assert report.passes == 1 and [event.kind for event in report.fallbacks] == ["fallback"]


@each(BATCHED | {f"{k}, one call": f for k, f in ONE_CALL.items()} | LOOP)
def test_under_splits_and_chunks(f):
    def split_after(x):
        out = f(x)
        return out, (x.sum() if x.shape[0] > 3 else x.mean())

    check(split_after, batch((2, 4, 1, 5, 3), 2), fallback="allow", split="allow", chunk_size=3)


@each(LOOP)
def test_what_needs_the_loop(f):
    check(f, batch(NON_EMPTY, 2), fallback="allow", split="allow")


def test_a_call_leaves_torchs_classes_and_the_users_as_they_were():
    class Child(Scaled):
        pass

    child, before = Child.apply, [dict(vars(cls)) for cls in (Child, Scaled)]
    check(lambda x: (child(x, W), SCALED(x, W)), batch(NON_EMPTY, 2))
    assert [dict(vars(cls)) for cls in (Child, Scaled)] == before
    hook = nn.modules.module.BackwardHook
    assert isinstance(hook(HOOKED, [], []), hook)


@pytest.mark.parametrize(
    "other", [lambda xs, x: x, lambda xs, x: x[1:] - x[:-1], lambda xs, x: torch.cat(xs).sum(0)]
)
@pytest.mark.parametrize("leaves", [False, True])
def test_grad_follows_history_from_before_the_call(other, leaves):
    xs = [x.requires_grad_() if leaves else x @ W for x in batch(NON_EMPTY, 2)]
    others, shared = [other(xs, x) for x in xs], xs[1].sum()

    def in_a_branch(x, y):
        return nestvmap.cond(x.shape[0] > 3, lambda: shared_too(x, y), lambda: x)

    def mapped(x, y):
        return torch.autograd.grad(x.sin().sum() + y.square().sum(), x, retain_graph=True)[0]

    def shared_too(x, y):
        return torch.autograd.grad(x.sin().sum() * shared, x, retain_graph=True)[0]

    for f in mapped, shared_too, in_a_branch:
        got = vmap(f, fallback="allow", split="allow")(xs, others)
        assert_close(list(got), list(map(f, xs, others)))


@pytest.mark.parametrize("pack", [list, nestvmap.jagged, torch.stack])
def test_grad_stays_batched_for_inputs_with_separate_histories(pack):
    xs, ys = ([x @ W for x in batch(3, 2)] for _ in range(2))
    f = lambda x, y: torch.autograd.grad((x * y @ W).sin().sum(), x)[0]
    got = vmap(f, fallback="error", split="error")(pack(xs), pack(ys))
    assert_close(list(got), list(map(f, xs, ys)))


def test_grad_tells_two_mappings_of_one_dense_tensor_apart():
    xs = torch.randn(3, 2, requires_grad=True)
    f = lambda x, y: torch.autograd.grad((x * y).sum(), x)[0]
    assert_close(list(vmap(f, fallback="allow")(xs, xs)), list(map(f, xs, xs)))


@pytest.mark.parametrize("added", [lambda out: 1, lambda out: out.sum()])
def test_a_write_that_was_taken_back_leaves_no_checkpoint_to_recompute(added):
    def f(x, y):
        out = checkpoint(lambda t: t.sin() if len(t) > 2 else t.cos(), x, use_reentrant=False)
        y.add_(added(out))
        return out * x.stride(0)

    grads, leaves = [], [x.requires_grad_() for x in batch((6, 2, 6, 2), 3)]
    for run in vmap(f, fallback="allow", split="allow"), lambda *columns: map(f, *columns):
        xs, ys = ([x * 1 for x in leaves] for _ in range(2))
        grads.append(torch.autograd.grad(sum(t.sum() for t in (*run(xs, ys), *ys)), leaves))
    assert_close(*grads)


def saliency(x):
    was = x.requires_grad
    y = x.requires_grad_().sin().sum() * (2 if x.shape[0] > 3 else 1)
    return y + torch.autograd.grad(y, x, create_graph=True)[0].sum() + was + 2 * x.requires_grad


@each(
    {
        "batched": saliency,
        "then the loop": lambda x: x.requires_grad_().sin().sum() * x.stride(0),
        "in the loop": lambda x: x.stride(0) * x.requires_grad_().sin().sum(),
        "for some": lambda x: x.requires_grad_(x.shape[0] > 3).sum() + W.sum(),
        "and back": lambda x: x.requires_grad_().sum().detach() + x.requires_grad_(False).sum() * W,
    }
)
@pytest.mark.parametrize("trainable", [(), (1, 3)])
def test_requires_grad_on_an_input_reaches_the_caller(f, trainable):
    given, seen = batch(NON_EMPTY, 2), []
    for run in vmap(f, fallback="allow", split="allow"), lambda xs: list(map(f, xs)):
        xs = [x.clone().requires_grad_(i in trainable) for i, x in enumerate(given)]
        out = list(run(xs))
        sum(out).sum().backward()
        seen.append((out, [x.requires_grad for x in xs], [x.grad for x in xs]))
    assert_close(*seen)


def test_requires_grad_on_an_input_stays_batched_and_waits_for_the_end():
    xs = batch(NON_EMPTY, 2)
    with pytest.raises(nestvmap.SplitError):
        vmap(saliency, split="error")(xs)
    assert not any(x.requires_grad for x in xs)
    vmap(saliency, split="allow", fallback="error")(xs)
    assert all(x.requires_grad for x in xs)


@each(
    {
        "input": lambda x: x.requires_grad,
        "view": lambda x: x[1:].requires_grad,
        "detached": lambda x: x.detach().requires_grad,
        "result": lambda x: x.sin().requires_grad,
        "in a branch": lambda x: nestvmap.cond(len(x) > 2, lambda: +x.requires_grad, lambda: 2),
        "of a branch": lambda x: nestvmap.cond(len(x) > 3, W.sum, x.detach().sum).requires_grad,
    }
)
@pytest.mark.parametrize("grad_mode", [False, True])
def test_frozen_examples_among_trainable_ones(f, grad_mode):
    xs = [x.requires_grad_(i in (1, 3)) for i, x in enumerate(batch(NON_EMPTY, 2))]
    with torch.set_grad_enabled(grad_mode):
        assert vmap(f, fallback="allow", split="allow")(xs).tolist() == list(map(f, xs))


def rooted(w, x):
    return nestvmap.scan(lambda c, v: ((w * v).sqrt(), c * v), w * 1, x)[1].sum()


def rooted_in_a_while_loop(w, x):
    body = lambda i, c, total: (i + 1, (w * x[i]).sqrt(), total + c)
    return nestvmap.while_loop(lambda i, c, total: i < x.shape[0], body, (0, w * 1, w * 0))[2]


def rooted_before(w, x):
    step = lambda c, v: ((c[1], c[1] * v), c[0] * v)
    return nestvmap.scan(step, (w * 1, (w * x[1]).sqrt()), x[1:])[1].sum()


@pytest.mark.parametrize("f", [rooted, rooted_in_a_while_loop, rooted_before])
def test_an_infinite_derivative_in_a_carry_that_one_example_leaves_unused(f):
    w, xs = torch.tensor(1.0, requires_grad=True), [torch.tensor([1.0, 0]), torch.arange(1.0, 4)]
    got = vmap(f, (None, 0), fallback="allow", split="allow")(w, xs).sum()
    assert_close(*[torch.autograd.grad(y, w) for y in (got, sum(f(w, x) for x in xs))])


def test_a_batched_function_to_second_order():
    def penalty(run):
        xs = [x.requires_grad_() for x in copy.deepcopy(given)]
        grads = torch.autograd.grad(sum(y.sin().sum() for y in run(xs)), xs, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in grads), (W, *xs))

    given, f = batch(NON_EMPTY, 2), lambda x: Scaled.apply(x, W)[0]
    assert_close(penalty(vmap(f, fallback="error")), penalty(lambda xs: map(f, xs)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_keeps_little_and_replays_dropout(reentrant):
    kept = Probe()

    def block(x):
        hidden = (x @ W).repeat(1, 50).sin()
        kept(torch.multiprocessing.reductions.StorageWeakRef(hidden.packed.untyped_storage()))
        return F.dropout(hidden.cos()[:, :2] * 0 + x)

    xs = [x.requires_grad_() for x in batch(NON_EMPTY, 2)]
    f = lambda x: checkpoint(block, x, use_reentrant=reentrant)
    out = vmap(f, randomness="different", fallback="error")(xs).values()
    assert kept.seen[0].expired()
    out.sum().backward()
    assert_close(torch.cat([x.grad for x in xs]), (out != 0) * 2.0)


@pytest.mark.parametrize("argument", [lambda h: h, lambda h: h[1:]])
def test_a_write_to_the_argument_of_a_checkpoint_raises_as_in_torch(argument):
    def f(x):
        h = x @ W
        y = checkpoint(torch.sin, argument(h), use_reentrant=False)
        return h.add_(y.sum()).sum()

    out = vmap(f, fallback="error")(batch(NON_EMPTY, 2))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("fallback", ["allow", "error"])
def test_an_error_in_a_checkpoint_leaves_autograd_as_it_was(fallback):
    def block(x):
        raise KeyError((x @ W).sin().ndim)

    with pytest.raises((KeyError, nestvmap.NestvmapError)) as kept:
        vmap(lambda x: checkpoint(block, x, use_reentrant=False), fallback=fallback)(
            batch(NON_EMPTY, 2)
        )
    assert_close(torch.autograd.grad(W.sin().sum(), W)[0], W.cos())
    assert "KeyError" in repr(kept.value)


def test_a_dense_vmap_in_a_checkpoint_beyond_the_budget(monkeypatch):
    monkeypatch.setattr(budget, "bytes_for", lambda device: 200)
    wide = torch.func.vmap(lambda row: (row @ W).repeat(20).sin().sum())
    f = lambda x: checkpoint(wide, x, use_reentrant=False)
    check(f, batch((2, 1, 3) * 3, 2), split="allow")


def test_a_reentrant_checkpoint_needs_an_argument_with_gradients():
    out = vmap(lambda x: checkpoint(LAYER, x, use_reentrant=True))(batch(NON_EMPTY, 2))
    assert not out.values().requires_grad


@pytest.mark.parametrize("options", [{}, {"chunk_size": 2}, {"out_dims": (0, 1)}])
def test_gradients_turned_on_in_a_call_without(options):
    @torch.enable_grad()
    def f(x):
        return force(x), (x @ W).sum(0) * (2 if x.shape[0] > 3 else 1)

    xs = batch(LENGTHS, 2)
    with torch.no_grad():
        forces, sums = vmap(f, fallback="error", split="allow", **options)(xs)
    want = [f(x) for x in xs]
    assert_close(forces.unbind(), tuple(one for one, _ in want))
    got = torch.autograd.grad(forces.values().square().sum() + sums.square().sum(), W)
    total = sum(y.square().sum() for ys in want for y in ys)
    assert_close(got, torch.autograd.grad(total, W), rtol=1e-4, atol=1e-4)


def test_a_write_with_gradients_turned_on_keeps_its_history():
    xs = batch(NON_EMPTY, 2)
    with torch.no_grad():
        vmap(torch.enable_grad()(lambda x: x.add_(W[0]).sum()), fallback="allow")(xs)
    assert torch.autograd.grad(xs[1].sum(), W)[0][0, 0] == len(xs[1])


@pytest.mark.parametrize("recorded", [False, True])
def test_the_loop_writes_to_a_dense_input_with_a_history(recorded):
    def f(x):
        turned = x.T * 2
        x.stride()
        with torch.set_grad_enabled(recorded):
            x.mul_(3)
        return x * turned.stride(0)  # only the loop knows this, so the write is undone and redone

    leaf = torch.randn(3, 2, 2, requires_grad=True)
    got = vmap(f, fallback="allow")(leaf * 1)
    want = torch.stack([f(x * 1) for x in leaf])
    assert_close(got, want)
    assert_close(*[torch.autograd.grad(y.square().sum(), leaf) for y in (got, want)])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = nn.BatchNorm1d(2), nn.BatchNorm1d(2, momentum=None)

    def forward(self, x):
        return self.after(self.before(x).relu().sum(0, keepdim=True) / len(x))[0]


def test_batch_norm_over_the_batch():
    net, xs = Net(), batch(NON_EMPTY, 2)
    twin = copy.deepcopy(net)
    for _ in range(2):
        out = vmap(net, batch_norm="batch", split="error")(xs)
        parts = twin.before(torch.cat(xs)).relu().split(NON_EMPTY)
        want = twin.after(torch.stack([part.mean(0) for part in parts]))
    assert_close(out, want)
    assert_close(net.state_dict(), twin.state_dict())
    grads = [
        torch.autograd.grad(y.sin().sum(), list(m.parameters()))
        for y, m in ((out, net), (want, twin))
    ]
    assert_close(*grads, atol=1e-4, rtol=1e-4)


def test_batch_norm_over_ragged_images():
    norm, xs = nn.BatchNorm2d(3), batch(1, 3, NON_EMPTY, (2,) * 6 + (5,))
    out = vmap(norm, batch_norm="batch")(xs)
    pixels = lambda images: torch.cat([x[0].flatten(1).T for x in images])
    assert_close(pixels(out), nn.BatchNorm1d(3)(pixels(xs)))


@pytest.mark.parametrize(
    ("after", "options"),
    [
        (lambda y: y, {"chunk_size": 2}),
        (lambda y: y if y.shape[0] > 3 else -y, {}),
        (lambda y: y * y.stride(0), {}),
    ],
)
@pytest.mark.parametrize("norm_first", [False, True])
def test_batch_norm_over_a_divided_batch_changes_nothing(after, options, norm_first):
    norm = nn.BatchNorm1d(2)
    f = (lambda x: after(norm(x))) if norm_first else (lambda x: norm(after(x)))
    with pytest.raises(nestvmap.NestvmapError, match="all examples in one pass"):
        vmap(f, batch_norm="batch", split="allow", fallback="allow", **options)(batch((2, 4, 5), 2))
    assert_close(norm.state_dict(), nn.BatchNorm1d(2).state_dict())


def test_the_default_offers_it():
    with pytest.raises(nestvmap.MutationError, match=r'test_training.py:\d+.*batch_norm="batch"'):
        vmap(Net())(batch(NON_EMPTY, 2))


class Tally(torch.autograd.Function):
    """Adds the sum of `x` to `total`, and works in place on a tensor of its own."""

    @staticmethod
    def forward(ctx, x, total):
        total.add_(x.sum())
        return x.clone().mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return grad * 2, None


def test_a_forward_that_writes_to_a_shared_tensor():
    total = torch.zeros(())
    vmap(lambda x: Tally.apply(x, total), fallback="allow")([torch.ones(2), torch.ones(3)])
    assert total == 5


def test_a_forward_writes_to_each_examples_own_workspace():
    def f(x):
        total = torch.zeros(())
        return Tally.apply(x, total) + total

    xs = [torch.randn(n, requires_grad=True) for n in (2, 0, 1, 3)]
    nestvmap.testing.assert_matches_loop(f, xs, fallback="allow")
