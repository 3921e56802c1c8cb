"""A graph runs the function's Python once, so it must not change what outlives the function."""

import random

import pytest
import torch
from support import NON_EMPTY, batch
from torch.testing import assert_close

import nestvmap

pytestmark = pytest.mark.filterwarnings("ignore::nestvmap.PerformanceWarning")
COUNT = 0


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


def whole(f):
    return torch.compile(f, backend="eager", fullgraph=True)


class Options:
    def __init__(self):
        self.n, self.scale, self.weight = 0, 1, torch.ones(2)


def bump_global():
    global COUNT
    COUNT += 1


def counter():
    count = 0

    def bump():
        nonlocal count
        count += 1

    return bump


def started():
    generator = (i for i in range(9))
    next(generator)
    return generator


CHANGES = {
    "list": (list, lambda s: s.append(1)),
    "dict": (lambda: {"n": 0}, lambda s: s.update(n=s["n"] + 1)),
    "popitem": (lambda: {"a": 0, "b": 1}, lambda s: s.popitem()),
    "attribute": (Options, lambda s: setattr(s, "n", s.n + 1)),
    "iterator": (lambda: iter([1, 2, 3]), lambda s: next(s)),
    "generator": (started, lambda s: next(s)),
    "cell": (counter, lambda bump: bump()),
    "global": (tuple, lambda s: bump_global()),
    "random": (tuple, lambda s: random.random()),
}
IN_GRAPH = ["list", "cell", "iterator"] + ["generator"] * (torch.__version__ >= "2.14")


@pytest.mark.parametrize(
    ("name", "made_in_graph"),
    [(name, False) for name in CHANGES if name not in ("iterator", "generator")]
    + [(n, True) for n in IN_GRAPH],
)
def test_a_change_is_refused(name, made_in_graph):
    make, change = CHANGES[name]
    outside = make()

    def model(j):
        state = make() if made_in_graph else outside
        return nestvmap.vmap(lambda x: (change(state), x * 2)[1])(j)

    with pytest.raises(torch._dynamo.exc.Unsupported, match="Python"):
        whole(model)(nestvmap.jagged(batch(NON_EMPTY, 2)))


def test_a_modules_counter_gives_the_loops_result():
    module, xs = torch.nn.Module(), batch(NON_EMPTY, 2)
    module.calls = 0

    def f(x):
        module.calls += 1
        return x.sum() * module.calls

    got = torch.compile(nestvmap.vmap(f), backend="eager")(nestvmap.jagged(xs))
    assert module.calls == len(xs)
    assert_close(got, torch.stack([x.sum() * i for i, x in enumerate(xs, 1)]))


def test_a_change_to_an_examples_own_dict_is_refused():
    def f(item):
        item["y"] = item["x"] * 2
        return item["y"].sum()

    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"test_state.py:\d+ changes Python"):
        whole(nestvmap.vmap(f))([{"x": x} for x in batch(NON_EMPTY, 2)])


def test_own_objects_and_changes_that_are_undone_compile():
    options, table = Options(), {"k": 1}

    def f(x):
        scale, weight = options.scale, options.weight
        options.scale, options.weight, options.extra, table["new"] = 3, x[0], 2, x
        parts, own = [], {}
        parts.append(table.pop("new") * options.scale * options.weight * options.extra)
        own["sum"] = sum(parts).sum(0)
        options.scale, options.weight = scale, weight
        del options.extra
        return own["sum"]

    def model(j):
        table["k"] += 1
        return nestvmap.vmap(f)(j) + nestvmap.vmap(f)(j)

    xs = batch(NON_EMPTY, 2)
    assert_close(whole(model)(nestvmap.jagged(xs)), 2 * torch.stack([f(x) for x in xs]))
