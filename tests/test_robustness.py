import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import NON_EMPTY, batch
from torch.func import grad
from torch.testing import assert_close

import nestvmap
from nestvmap import vmap


def loss(w, x):
    return (x @ w).softmax(0).square().sum()


def test_eight_threads_beside_plain_torch_func():
    def ragged(seed):
        w = torch.randn(3)
        f = lambda x: grad(loss)(w, x) * (2 if x.shape[0] > 4 else 1)
        for i in range(25):
            xs = batch((1 + seed, 2 + i % 5, 7), 3)
            got = vmap(f, split="allow", fallback="error")(xs)
            assert_close(got, torch.stack([f(x) for x in xs]))

    def plain():
        w, xs = torch.randn(3), torch.randn(4, 5, 3)
        want = torch.stack([grad(loss)(w, x) for x in xs])
        for _ in range(100):
            assert_close(torch.func.vmap(grad(loss), (None, 0))(w, xs), want)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(9) as pool:
            for job in [pool.submit(plain), *(pool.submit(ragged, i) for i in range(8))]:
                job.result()
    finally:
        sys.setswitchinterval(interval)


def test_an_interrupt_anywhere_leaves_torch_and_the_inputs_as_they_were():
    def f(x):
        x += 1
        y = grad(loss)(torch.ones(3), x).cumprod(0)
        return y if x.shape[0] > 3 else y * x.stride(0)

    def interrupted(at):
        calls = 0

        def tracer(frame, event, argument):
            nonlocal calls
            name = frame.f_code.co_name
            if "rules" in frame.f_code.co_filename or name in ("f", "loss", "__torch_function__"):
                calls += 1
                if calls == at:
                    raise KeyboardInterrupt

        sys.settrace(tracer)
        try:
            vmap(f, split="allow", fallback="allow")(xs)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    vmap(f, split="allow", fallback="allow")(batch((2, 5), 3))  # finishes the lazy imports
    xs, at = batch((2, 5), 3), 1
    before = [x.clone() for x in xs]
    while interrupted(at):
        assert_close(xs, before)
        assert torch._C._len_torch_function_stack() == 0 and torch.is_grad_enabled()
        assert not torch._C._are_functorch_transforms_active()
        at += 3
    assert at > 20
    assert_close(xs, [x + 1 for x in before])


def test_ten_thousand_calls_do_not_grow():
    g = vmap(lambda x: (x[1:] * x.shape[0]).sum(0))

    def objects_after(calls):
        for _ in range(calls):
            g([torch.ones(n, 2) for n in torch.randint(500, (3,)).tolist()])
        gc.collect()
        return len(gc.get_objects())

    start = objects_after(200)
    assert objects_after(10_000) - start < 50


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.softmax(0)[1:].T,
        lambda x: x * 2 if x.shape[0] > 3 else x,
        lambda x: torch.zeros(2).add_(x.sum(0)),
        lambda x: grad(lambda x: x.sin().sum())(x),
        lambda x: x * x.stride(0),
        lambda x: x * {n: n for n in range(30)}[x.shape[0]],
        lambda x: torch.linalg.inv(x @ x.T + torch.eye(x.shape[0])),
    ],
)
def test_buffers_are_freed_without_the_garbage_collector(f):
    g = vmap(f, split="allow", fallback="allow")
    g(batch(NON_EMPTY, 2))  # finishes the lazy imports, which keep frames
    gc.collect()
    gc.disable()
    try:
        given = nestvmap.jagged(batch(NON_EMPTY, 2))
        out = g(given)
        buffers = [x.values() if isinstance(x, nestvmap.Jagged) else x for x in (given, out)]
        alive = [weakref.ref(x.untyped_storage()) for x in buffers]
        del given, out, buffers
        assert [ref() is None for ref in alive] == [True, True]
    finally:
        gc.enable()


def test_importing_is_light_and_patches_nothing():
    program = """
import sys, torch
from torch._functorch import apis, eager_transforms
before = dict(vars(apis)), dict(vars(eager_transforms))
loaded = set(sys.modules)
import nestvmap
assert before == (vars(apis), vars(eager_transforms))
nestvmap.vmap(lambda x: (x @ x.T).softmax(0).mean())([torch.ones(2, 3), torch.ones(1, 3)])
heavy = {"triton", "numba", "torch._dynamo", "hypothesis"} & (set(sys.modules) - loaded)
assert not heavy, heavy
"""
    subprocess.run([sys.executable, "-c", program], check=True)
