"""Run nestvmap on a torch that lacks some names, and print how each feature fared, as JSON.

Each argument is a comma-separated set of names. Torch is imported once, and a fork serves each set.
The names are gone only while nestvmap looks for them, as after a rename: torch itself still works.
"""

import contextlib
import importlib.util
import json
import os
import pkgutil
import sys
import warnings

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

XS = [torch.randn(n, 2) for n in (3, 1, 4)]


@contextlib.contextmanager
def hidden(path):
    parent, _, name = path.rpartition(".")
    if name == "__dict__":
        parent, _, name = parent.rpartition(".")
    owner = pkgutil.resolve_name(parent) if ".ops." not in path else torch.ops.aten
    getattr(owner, name)  # which makes it, if it is made on demand
    stock, own = vars(owner).get(name), name in vars(owner)
    if own and ".ops." not in path:
        delattr(owner, name)
    else:  # inherited, or made on demand
        setattr(owner, name, None)
    yield
    setattr(owner, name, stock) if own else delattr(owner, name)


def attend(x):
    return F.scaled_dot_product_attention(*[x[None]] * 3)[0]


def under_autocast(x):
    with torch.autocast("cpu"):
        return (x @ torch.eye(2)).sum(0) > 100


FUNCTIONS = {
    "plain": lambda x: (x - x.mean(0)).softmax(0),
    "attention": attend,
    "autocast": under_autocast,
    "torch rule": lambda x: torch.ops.aten.tril(x.T @ x),
    "grad": torch.func.grad(lambda x: x.softmax(0).square().sum()),
    "shared grad": lambda x: torch.func.grad(lambda w: (x @ w).sin().sum())(torch.ones(2)),
    "vjp": lambda x: torch.func.vjp(lambda w: x @ w, torch.ones(2))[1](x[:, 0])[0],
    "jvp": lambda x: torch.func.jvp(lambda y: y.softmax(0), (x,), (x.cos(),))[1],
    "shared jvp": lambda x: torch.func.jvp(lambda w: x * w, (torch.ones(2),), (x[0],))[1],
    "dense vmap": lambda x: torch.vmap(lambda row: row / row.sum())(x.exp()),
}


def assert_same(got, want):
    torch.testing.assert_close(list(got.unbind()), want)


def inside(nestvmap, f):
    report = nestvmap.explain(f)(XS)
    assert_same(report.result, [f(x) for x in XS])
    return "slow: " + report.fallbacks[0].reason if report.fallbacks else "right"


def checkpointed(nestvmap):
    f, xs = FUNCTIONS["plain"], [x.clone().requires_grad_() for x in XS]
    mapped = nestvmap.vmap(lambda x: f(x).square().sum())
    got = checkpoint(mapped, xs, use_reentrant=False).sum()
    want = sum(f(x).square().sum() for x in xs)
    torch.testing.assert_close(torch.autograd.grad(got, xs), torch.autograd.grad(want, xs))


def installed(nestvmap):
    with nestvmap.install(lists=True):
        assert_same(torch.vmap(torch.sin)(XS), [x.sin() for x in XS])


def container(nestvmap):
    grids = [torch.randn(n, n + 1) for n in (2, 3)]
    assert_same(nestvmap.jagged(grids), grids)


def nested(nestvmap):
    for layout in (torch.jagged, torch.strided):
        out = nestvmap.vmap(torch.sin)(torch.nested.nested_tensor(XS, layout=layout))
        assert_same(out, [x.sin() for x in XS])


def compiled(nestvmap):
    f, xs = FUNCTIONS["plain"], nestvmap.jagged(XS)
    assert_same(torch.compile(nestvmap.vmap(f), backend="eager")(xs), [f(x) for x in XS])
    assert_same(torch.compile(f, backend="eager", fullgraph=True)(XS[0]), list(f(XS[0])))
    torch.compiler.reset()
    try:
        torch.compile(nestvmap.vmap(f), backend="eager", fullgraph=True)(xs)
    except torch._dynamo.exc.Unsupported as error:
        return f"slow: {error}"


def outcome(feature, *args):
    try:
        return feature(*args) or "right"
    except Exception as error:
        return f"{type(error).__name__}: {error}"


@contextlib.contextmanager
def all_hidden(paths):
    with contextlib.ExitStack() as stack:
        for path in paths:
            stack.enter_context(hidden(path))
        yield


def without(paths):
    spec = importlib.util.find_spec("nestvmap")
    nestvmap = sys.modules["nestvmap"] = importlib.util.module_from_spec(spec)
    with all_hidden(paths):
        importlib.import_module("nestvmap._compat._torch")
    spec.loader.exec_module(nestvmap)
    with all_hidden(paths):
        nestvmap.control.hooks.add()
    if of_dynamo := any(path.startswith(("torch._dynamo.", "torch._guards")) for path in paths):
        with all_hidden(paths):
            importlib.import_module("nestvmap.compiler.tracer")
    features = [checkpointed, installed, container, nested, *[compiled] * of_dynamo]
    return {
        **{name: outcome(inside, nestvmap, f) for name, f in FUNCTIONS.items()},
        **{feature.__name__: outcome(feature, nestvmap) for feature in features},
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for f in FUNCTIONS.values():  # what torch loads on first use is then loaded for every fork
        f(XS[0])
    torch._dynamo.reset()
    checkpoint(torch.sin, XS[0], use_reentrant=False)
    torch.nested.nested_tensor(XS, layout=torch.jagged)
    for paths in sys.argv[1:]:
        if not os.fork():
            print(json.dumps([paths, outcome(without, paths.split(","))]), flush=True)
            os._exit(0)
        os.wait()
