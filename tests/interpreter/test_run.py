"""Every pass runs to its end, whatever it meets on the way."""

import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from layouts import each
from support import NON_EMPTY, Probe, batch, check, unruled
from torch import nn
from torch.func import grad, jvp, vjp

import nestvmap
from nestvmap import explain, vmap

W = torch.randn(2, 2, requires_grad=True)
SHARED = torch.zeros(2)
OBSTACLES = {
    "branch": lambda y: y * 2 if y.shape[0] > 3 else y,
    "iteration": lambda y: sum(row for row in y),
    "stride": lambda y: y * y.stride(0),
    "unknown stride": lambda y: y * (y.T * 2).stride(0),
    "numpy": lambda y: y * torch.from_numpy(y.detach().numpy() * 2),
    "key": lambda y: y * {3: 2}.get(y.shape[0], 1),
    "raises for some": lambda y: handled(lambda: y[3], y[0]),
    "shared gradient": lambda y: y @ torch.autograd.grad((y @ W).sum(), W)[0],
    "module": lambda y: y * nn.Parameter(torch.Tensor(2).fill_(3), requires_grad=False),
}
TRANSFORMS = {
    "none": lambda f, x: f(x),
    "grad": lambda f, x: grad(lambda t, w: f(t @ w).sin().sum(), (0, 1))(x, W),
    "vjp": lambda f, x: (lambda out, pull: pull(out.cos()))(*vjp(lambda t: f(t @ W), x)),
    "jvp": lambda f, x: jvp(lambda t: f(t @ W), (x,), (x.cos(),)),
}


def handled(f, otherwise):
    try:
        return f()
    except IndexError:
        return otherwise


@each(OBSTACLES)
def test_a_hook_is_removed_and_applied_once(f):
    layer = nn.Linear(2, 2)

    def hooked(x):
        handle = layer.register_forward_hook(lambda module, args, out: out * 2)
        out = f(layer(x))
        handle.remove()
        return out

    check(hooked, batch(NON_EMPTY, 2), fallback="allow", split="allow")
    assert not layer._forward_hooks


@pytest.mark.parametrize("name", ["branch", "iteration", "stride", "key", "raises for some"])
@each(TRANSFORMS, "transform")
def test_inside_transforms(name, transform):
    f = lambda x: transform(OBSTACLES[name], x)
    check(f, batch(NON_EMPTY, 2), fallback="allow", split="allow")
    if name == "branch":
        assert explain(f)(batch(NON_EMPTY, 2)).passes == 2


def test_a_pullback_after_a_split():
    def f(x):
        out, pull = vjp(lambda t, w: (t @ w).softmax(0), x, W)
        return pull(out if x.shape[0] > 3 else out * x.stride(0))

    check(f, batch(NON_EMPTY, 2), fallback="allow", split="allow")


@pytest.mark.parametrize("name", ["stride", "numpy", "key"])
def test_each_example_runs_once_if_only_the_loop_will_do(name):
    seen = []
    vmap(lambda x: (OBSTACLES[name](x * 2), seen.append(x.shape[0]))[0], fallback="allow")(
        batch(NON_EMPTY, 2)
    )
    assert seen == list(NON_EMPTY)


def test_a_dropped_example_adds_no_nan_to_a_gradient():
    def f(x):
        length = ((x @ W).square().sum() * (x.shape[0] - 1)).sqrt()
        return length if length > 0 else x.sum()

    check(f, batch(NON_EMPTY, 2), split="allow")


@pytest.mark.parametrize(
    ("step", "options", "error"),
    [
        (lambda x: SHARED.add_(1), {"fallback": "error"}, nestvmap.MutationError),
        (torch.rand_like, {}, nestvmap.NestvmapError),
        (unruled, {"fallback": "error"}, nestvmap.FallbackError),
        (lambda x: x.stride(), {"fallback": "error"}, nestvmap.FallbackError),
        (lambda x: x.shape[0] > 3 and x, {"split": "error"}, nestvmap.SplitError),
    ],
)
def test_our_own_errors_wait_for_the_end(step, options, error):
    blocks = Probe()

    def f(x):
        blocks("open")
        step(x)
        blocks("close")
        return x

    with pytest.raises(error):
        vmap(f, **options)(batch(NON_EMPTY, 2))
    assert blocks.seen == ["open", "close"] and not SHARED.any()


def test_a_refused_write_that_is_waited_for():
    def f(x):
        while SHARED[0] < 1:
            SHARED.add_(1)

    with pytest.raises(nestvmap.MutationError):
        vmap(f, fallback="error")(batch(NON_EMPTY))


def test_a_shared_tensor_in_a_class():
    class Holder:
        total = torch.zeros(2)

    with pytest.raises(nestvmap.MutationError):
        vmap(lambda x: Holder.total.add_(1), fallback="error")(batch(NON_EMPTY))
    assert not Holder.total.any()


def test_a_write_to_a_mapped_array_happens_once():
    def f(a):
        a *= 2
        return torch.from_numpy(a).relu_().sum()

    arrays = [np.ones(2), np.ones(3)]
    assert vmap(f, split="allow")(arrays).tolist() == [4, 6] and arrays[0].tolist() == [2, 2]


def test_an_interrupt_between_the_writes_lets_the_rest_happen():
    class Interrupting(torch.overrides.TorchFunctionMode):
        writes = 0

        def __torch_function__(self, op, types, args=(), kwargs=None):
            self.writes += op is torch.Tensor.__setitem__ and any(args[0] is x for x in xs)
            if self.writes == 2:
                self.writes += 1
                raise KeyboardInterrupt
            return op(*args, **kwargs or {})

    xs = [torch.zeros(n) for n in (1, 2, 3)]
    with pytest.raises(KeyboardInterrupt), Interrupting():
        vmap(lambda x: x.add_(1))(xs)
    assert torch.cat(xs).tolist() == [1] * 6


@pytest.mark.parametrize("draw", [random.random, lambda: random.gauss(0, 1), np.random.randn])
def test_draws_from_python_and_numpy(draw):
    f, xs = lambda x: x.sum() * 0 + draw(), batch(NON_EMPTY)
    for _ in range(2):  # the second of a pair of normal numbers moves no generator
        assert len(vmap(f, randomness="different", fallback="allow")(xs).unique()) == len(xs)
        assert len(vmap(f, randomness="same", chunk_size=2)(xs).unique()) == 1
        with pytest.warns(nestvmap.PerformanceWarning, match="changes `random`|changes `draw`"):
            assert len(vmap(f)(xs).unique()) == len(xs)


def test_a_branch_on_a_draw_inside_grad_is_unbiased():
    def f(x):
        coin = grad(lambda t: (t * torch.rand(())).sum())(x.sum())
        return torch.tensor(bool(coin < 0.5))

    g = vmap(f, randomness="different", fallback="allow", split="allow")
    shares = [g(torch.ones(200, 1)).float().mean() for _ in range(3)]
    assert all(0.38 < share < 0.62 for share in shares)


def test_torchs_higher_order_ops_on_a_processs_first_call():
    program = """
import torch, nestvmap
xs = [torch.ones(4, 3, requires_grad=True), torch.full((2, 3), -1.0, requires_grad=True)]
w = torch.tensor(2.0, requires_grad=True)
f = lambda x: torch.cond(x.sum() > 0, lambda t: t * w, lambda t: t * 3, (x,))
nestvmap.vmap(f, fallback="error", split="error")(xs).values().sum().backward()
assert [x.grad.mean().item() for x in xs] == [2, 3] and w.grad == 12
from torch.nn.attention.flex_attention import flex_attention

def attend(x):
    bias = x.sum(1)
    return flex_attention(*[x[None, None]] * 3, score_mod=lambda s, b, h, q, k: s + bias[k])

xs = [torch.randn(n, 16) for n in (3, 5)]
torch.testing.assert_close(list(nestvmap.vmap(attend)(xs)), [attend(x) for x in xs])
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", program], check=True)
