"""Whatever a function changes, it gives the loop's results and leaves the loop's state."""

import array
import collections
import contextlib
import contextvars
import csv
import functools
import gc
import hashlib
import io
import itertools
import queue
import random
import sqlite3
import sys
import threading
import types
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from layouts import each
from support import Probe, batch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nestvmap
from nestvmap import cond, explain, scan, vmap, while_loop
from nestvmap.python.state import reach

pytestmark = pytest.mark.filterwarnings("ignore::nestvmap.PerformanceWarning")
SIZES = 2, 5, 3, 4, 1, 6
COUNT = 0


def loop(f, *columns, **options):
    return [f(*example) for example in zip(*columns)]


def batched(f, *columns, **options):
    out = vmap(f, **options)(*columns)
    return [None] * len(columns[0]) if out is None else list(out)


def same_as_loop(program):
    """`program(run)` makes its own state, and returns what it can see of it."""
    seen = []
    for run in loop, batched:
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        seen.append(program(run))
    assert_close(seen[1], seen[0], rtol=1e-4, atol=1e-4)


# Each makes a function that changes something, and gives a number that depends on the changes.


def in_a_cell():
    n = 0

    def step():
        nonlocal n
        n += 1
        return n

    return step


def in_a_global():
    def step():
        global COUNT
        COUNT += 1
        return COUNT

    globals()["COUNT"] = 0
    return step


def in_a_class():
    class Tally:
        n = 0

        def __call__(self):
            type(self).n += 1
            return self.n

    return Tally()


def in_slots():
    class Tally:
        __slots__ = ("n",)

        def step(self):
            self.n = getattr(self, "n", 0) + 1
            return self.n

    return Tally().step


def by_a_computed_name():
    state = types.SimpleNamespace(seen_a=[])
    return lambda kind="a": getattr(state, f"seen_{kind}").append(0) or len(*vars(state).values())


def in_a_function():
    def step():
        step.n = getattr(step, "n", 0) + 1
        return step.n

    return step


def in_a_cached_list():
    get = functools.lru_cache(4)(lambda name: [])
    return lambda: get("a").append(0) or len(get("a"))


def in_a_generator():
    def squares():
        for i in range(1000):
            yield i * i

    return squares().__next__


def holder(make, change, read):
    def build():
        x = make()
        return lambda: (change(x), read(x))[1]

    return build


def deep(n):
    return [] if n == 0 else {"next": deep(n - 1)}


def bottom(x):
    return x if type(x) is list else bottom(x["next"])


def database():
    connection = sqlite3.connect(":memory:")
    connection.execute("create table t (n)")
    return connection


class Target:
    def __init__(self):
        self.seen = []


class Holder:
    n = 0

    def __init__(self):
        self.target = Target()
        self.proxy = weakref.proxy(self.target)

    def other(self):
        return type("Next", (Holder,), {"n": self.n + 1})


def bump(x):
    x[0] += 1


STATE = {
    **{f.__name__: f for f in (in_a_cell, in_a_global, in_a_class, in_slots, by_a_computed_name)},
    **{f.__name__: f for f in (in_a_function, in_a_cached_list, in_a_generator)},
    "default": lambda: lambda seen=[]: seen.append(0) or len(seen),
    "list": holder(list, lambda x: x.append(0), len),
    "set": holder(set, lambda x: x.add(len(x)), len),
    "counter": holder(collections.Counter, lambda x: x.update("a"), lambda x: x["a"]),
    "deep": holder(lambda: deep(20), lambda x: bottom(x).append(0), lambda x: len(bottom(x))),
    "large list": holder(lambda: [0] * 5000, bump, lambda x: x[0]),
    "large rows": holder(
        lambda: [[0] for _ in range(300)], lambda x: bump(x[7]), lambda x: x[7][0]
    ),
    "large array": holder(
        lambda: np.zeros((300, 300)), lambda x: bump(x[7]), lambda x: x[7, 0].item()
    ),
    "renamed key": holder(
        lambda: {"": 0}, lambda x: x.update({min(x) + "a": x.pop(min(x))}), lambda x: len(min(x))
    ),
    "moved item": holder(
        lambda: ([0] * 99, []), lambda x: x[1].insert(0, x[0].pop()), lambda x: len(x[1])
    ),
    "order": holder(
        lambda: collections.OrderedDict.fromkeys(range(9)),
        lambda x: x.move_to_end(next(iter(x))),
        lambda x: next(iter(x)),
    ),
    "array": holder(lambda: np.zeros(2, int), bump, lambda x: int(x[0])),
    "objects": holder(lambda: np.array([0, None]), bump, lambda x: x[0]),
    "bytes": holder(lambda: bytearray(2), bump, lambda x: x[0]),
    "array.array": holder(lambda: array.array("i", [0]), bump, lambda x: x[0]),
    "tensor": holder(lambda: torch.zeros(2), bump, lambda x: int(x[0])),
    "data": holder(lambda: torch.zeros(()), lambda x: setattr(x, "data", x + 1), int),
    "requires_grad": holder(
        lambda: torch.ones(1),
        lambda x: x.requires_grad_(not x.requires_grad),
        lambda x: int(x.requires_grad),
    ),
    "context": holder(
        lambda: contextvars.ContextVar("n", default=0),
        lambda x: x.set(x.get() + 1),
        lambda x: x.get(),
    ),
    "local": holder(
        threading.local, lambda x: setattr(x, "n", getattr(x, "n", 0) + 1), lambda x: x.n
    ),
    "queue": holder(queue.Queue, lambda x: x.put(0), lambda x: x.qsize()),
    "simple queue": holder(queue.SimpleQueue, lambda x: x.put(0), lambda x: x.qsize()),
    "proxy": holder(Holder, lambda x: x.proxy.seen.append(0), lambda x: len(x.proxy.seen)),
    "class": holder(Holder, lambda x: setattr(x, "__class__", x.other()), lambda x: x.n),
    "tensor's array": holder(
        lambda: torch.zeros(2), lambda x: bump(x.numpy()), lambda x: int(x[0])
    ),
    "mock": holder(mock.Mock, lambda x: x(), lambda x: x.call_count),
    "count": lambda: itertools.count().__next__,
    "cycle": lambda: functools.partial(next, itertools.cycle([1, 2, 3, 4])),
    "file": holder(io.StringIO, lambda x: csv.writer(x).writerow("ab"), lambda x: x.tell()),
    "hash": holder(hashlib.sha256, lambda x: x.update(b"a"), lambda x: x.digest()[0]),
    "database": holder(
        database, lambda x: x.execute("insert into t values (0)"), lambda x: x.total_changes
    ),
    "random": lambda: lambda: random.randrange(99),
    "numpy.random": lambda: lambda: np.random.randint(99),
    "Random": lambda: functools.partial(random.Random(0).randrange, 99),
    "spawned": holder(
        lambda: np.random.SeedSequence(0), lambda x: x.spawn(1), lambda x: x.n_children_spawned
    ),
    "Generator": holder(lambda: np.random.default_rng(0), id, lambda x: int(x.integers(99))),
}


PLACES = {
    "always": lambda step, x: x.sum() + step(),
    "after a split": lambda step, x: x.sum() + (step() if x.shape[0] > 2 else 0),
    "before the loop": lambda step, x: x.sum() * step() * x.stride(0),
    "in the loop": lambda step, x: x.sum() + (x.stride(0) * step() if x.shape[0] % 2 else 0),
    "branch": lambda step, x: cond(x.shape[0] > 2, lambda: x.sum() + step(), x.sum),
    "scan": lambda step, x: scan(lambda c, row: (c + row * step(), None), x[0], x)[0],
    "while": lambda step, x: while_loop(
        lambda n, s: n > 3, lambda n, s: (n - 1, s + step()), (x.shape[0], x.sum())
    )[1],
    "checkpoint": lambda step, x: checkpoint(torch.sin, x, use_reentrant=False).sum() + step(),
}


@each(STATE, "make")
@each(PLACES, "place")
def test_every_kind_of_state(make, place):
    def program(run):
        step, xs = make(), [x.requires_grad_() for x in batch(SIZES)]
        return [run(functools.partial(place, step), xs) for _ in range(2)], step()

    same_as_loop(program)


def test_the_warning_names_what_changed():
    history = []
    with pytest.warns(nestvmap.PerformanceWarning, match="changes `history`"):
        vmap(lambda x: history.append(x))(xs := batch(SIZES))
    assert all(a is b for a, b in zip(history, xs, strict=True))


@pytest.mark.parametrize("opened", ["inside", "outside", "unbuffered"])
def test_a_file_on_disk(opened, tmp_path):
    path = tmp_path / "log"

    def append(x):
        with open(path, "ab") as file:
            file.write(b"%d," % x.shape[0] if x.shape[0] > 3 else b"short,")

    with open(path, "ab", buffering=0 if opened == "unbuffered" else -1) as file:
        write = lambda x: file.write(b"%d," % x.shape[0] if x.shape[0] > 3 else b"short,")
        vmap(append if opened == "inside" else write)(batch(SIZES))
    assert path.read_text() == "short,5,short,4,short,6,"


def test_a_file_that_only_later_examples_open(tmp_path):
    def f(x):
        if x.shape[0] > 2:
            with open(tmp_path / "log", "a") as file:
                file.write(".")

    vmap(f)(batch(SIZES))
    assert (tmp_path / "log").read_text() == "...."


def test_stored_values_are_the_examples_own():
    def program(run):
        log, w = [], torch.ones((), requires_grad=True)

        def f(x):
            y, total = x * w, torch.zeros(())
            total += x.sum()
            log.append({"y": y, "n": (len(x), x.shape), "total": total, "item": x.sum().item()})
            log[-1]["object"] = types.SimpleNamespace(n=x.shape[0])

        run(f, batch(SIZES))
        assert {type(n) for x in log for n in (x["n"][0], *x["n"][1], x["object"].n)} == {int}
        grad = torch.autograd.grad(sum(x["y"].sum() for x in log), w)
        return [{**x, "object": x["object"].n} for x in log], grad

    same_as_loop(program)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)),
        lambda: nn.InstanceNorm1d(1, track_running_stats=True),
        lambda: torch.ao.quantization.MovingAverageMinMaxObserver(),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_layers_that_write_to_their_buffers(make):
    def program(run):
        layer = make()
        return run(lambda x: layer(x[:1]), batch(SIZES, 2)), dict(layer.state_dict())

    same_as_loop(program)


def test_a_change_to_a_later_input():
    def program(run):
        xs = batch(SIZES)
        return run(lambda x: (xs[-1].add_(1) if x.shape[0] == 2 else x, x.sum())[1], xs)

    same_as_loop(program)


def test_an_example_in_the_loop_writes_to_one_that_is_batched():
    def program(run):
        a, b = torch.ones(3), torch.ones(2)
        f = lambda x, n: (x.mul_(x.stride(0) + 1) if n > 0 else x).sum()
        return run(f, [b, a, a, a], [0, 1, 0, 0])

    same_as_loop(program)


@pytest.mark.parametrize("use", [lambda old: old.sum(), lambda old: old])
def test_an_entry_that_is_read_before_it_is_overwritten(use):
    def program(run):
        last = {"y": torch.zeros(())}

        def f(x):
            old, last["y"] = last["y"], x.sum()
            return use(old)

        return run(f, batch(SIZES)), last

    same_as_loop(program)


@pytest.mark.parametrize("split", [False, True])
def test_an_entry_that_is_only_overwritten_ends_as_the_last_examples(split):
    last, xs = {"y": torch.zeros(())}, batch(SIZES[:-1])

    def f(x):
        last["y"] = x.sum() * (1 if split and x.shape[0] > 2 else 2)

    assert explain(f)(xs).passes == 1 or split
    assert_close(last["y"], xs[-1].sum() * 2)


def test_a_pass_that_raises_leaves_the_loops_state():
    log = []
    with pytest.raises(IndexError):
        vmap(lambda x: (log.append(len(x)), x[1])[1])(batch(SIZES))
    assert log == [2, 5, 3, 4, 1]


def test_grad_mode_is_restored_before_a_rerun():
    w = torch.ones((), requires_grad=True)

    def f(x):
        y = (x * w).sum()
        torch.set_grad_enabled(False)
        torch.jit.CompilationUnit("def g(t):\n    return t + 1\n").g(x)
        torch.set_grad_enabled(True)
        return y

    assert torch.autograd.grad(vmap(f)([torch.ones(n) for n in (1, 2, 3)]).sum(), w)[0] == 6


def test_a_route_is_checked_against_other_objects():
    def through(state):
        return vmap(lambda x: state.log.append(0) if hasattr(state, "log") else None)(batch(SIZES))

    through(types.SimpleNamespace(other=[]))
    through(state := types.SimpleNamespace(log=[]))
    assert len(state.log) == len(SIZES)
    one, other = [], []
    f = lambda x, a, b: b.append(0) if a is not b else None
    for a, b in (one, one), (one, other):
        vmap(f, (0, None, None))(batch(SIZES), a, b)
    assert len(other) == len(SIZES)


def test_a_call_keeps_no_model_alive():
    layer = nn.Linear(2, 2)
    alive = weakref.ref(layer.weight)
    gc.disable()
    try:
        vmap(lambda x, model: model(x))(batch(SIZES, 2), model=layer)
        del layer
        assert alive() is None
    finally:
        gc.enable()


def test_looking_runs_none_of_the_users_code():
    def refuse(*args):
        raise AssertionError

    names = "__len__", "__iter__", "__eq__", "__getattr__", "__bool__", "items", "__repr__"
    odd = [
        type("Odd", (base,), dict.fromkeys(names, refuse))() for base in (tuple, dict, list, object)
    ]
    assert explain(lambda x: x.sum() * len(odd))(batch(SIZES)).passes <= 2


def test_too_much_to_watch_takes_the_loop(monkeypatch):
    monkeypatch.setattr(reach, "MOST_OBJECTS", 50)
    rows = [[0] for _ in range(100)]
    report = explain(lambda x: bump(rows[99]))(batch(SIZES))
    assert rows[99] == [len(SIZES)] and "too large" in report.fallbacks[0].reason


def test_same_gives_one_draw_from_an_own_generator():
    generator = np.random.default_rng(0)
    report = explain(lambda x: generator.random(), randomness="same", chunk_size=2)(batch(SIZES))
    assert len(report.result.unique()) == 1 and not report.fallbacks


def test_another_threads_update_is_not_taken_back():
    model, new = nn.Sequential(nn.Identity()), nn.Identity()
    started, swapped = threading.Event(), threading.Event()
    swap = lambda: (started.wait(10), model.__setitem__(0, new), swapped.set(), done.wait(10))
    done, thread = threading.Event(), threading.Thread(target=swap)

    def f(x):
        started.set()
        swapped.wait(10)
        return model(x) * torch.FloatTensor(x.shape[0]).fill_(1)

    thread.start()
    vmap(f)(batch(SIZES))
    done.set()
    assert model[0] is new


class TestStaysBatched:
    def one_pass(self, f):
        explain(f)(batch(SIZES, 2))
        report = explain(f)(batch(SIZES, 2))
        assert report.passes == 1 and not report.fallbacks

    def test_beside_a_busy_thread(self):
        task = types.SimpleNamespace(net=nn.Linear(2, 2), loaded=[], steps=0)

        def work():
            task.loaded.append(random.random())
            task.steps += 1

        def wait(*args):  # stands for a thread that happens to run meanwhile
            (thread := threading.Thread(target=work)).start()
            thread.join()

        meanwhile = Probe(wait)
        self.one_pass(lambda x: (meanwhile(), task.net(x))[1])

    def test_a_large_table_that_is_only_read_is_not_looked_into(self, monkeypatch):
        monkeypatch.setattr(reach, "MOST_OBJECTS", 500)
        monkeypatch.setattr(reach, "MOST_BYTES", 500)
        rows, vectors = {i: [i] for i in range(1000)}, np.ones((300, 300))
        self.one_pass(lambda x: x * rows[7][0] * float(vectors[3, 0]))

    def test_a_cache(self):
        table = functools.cache(lambda n: torch.arange(n))
        own = {}
        self.one_pass(lambda x: x * table(2) * own.setdefault("scale", torch.ones(2)))

    def test_a_file_that_is_not_written(self, tmp_path):
        self.one_pass(lambda x, debug=False: torch.save(x, tmp_path / "x") if debug else x)


def test_an_interrupt_at_any_call_leaves_nothing_behind():
    layer, seen = nn.Linear(2, 2), {"y": torch.zeros(2)}

    @vmap
    def f(x):
        with torch.no_grad():
            seen["y"] = layer(x).sum(0) / len(x)
        return cond(x.shape[0] > 2, x.sum, x.mean) if x.shape[0] > 1 else x.sum()

    def interrupted(at):
        calls = itertools.count()

        def tracer(frame, event, argument):
            if frame.f_code.co_name != "__del__" and next(calls) == at:
                raise KeyboardInterrupt

        sys.settrace(tracer)
        try:
            f(xs)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return next(calls) > at  # it has been swallowed, as in a finalizer

    xs, at, names = batch((2, 3, 1), 2), 0, ({*globals()} - {"__warningregistry__"})
    f(xs), f(xs)
    while interrupted(at):
        assert torch.is_grad_enabled() and not torch.overrides.has_torch_function((xs[0],)), at
        assert (
            type(seen["y"]) is torch.Tensor and ({*globals()} - {"__warningregistry__"}) == names
        ), at
        assert nestvmap.batching.state.THREAD.call is None and sys.getprofile() is None, at
        at += 23
    assert at > 500


@pytest.mark.parametrize("then", [lambda x: x.stride(), lambda x: x.numpy(), lambda x: x[9]])
def test_a_file_that_only_a_later_example_writes_before_the_pass_fails(then):
    def program(run):
        file = io.StringIO()
        f = lambda x: (file.write("."), then(x), None)[2] if len(x) > 3 else None
        with contextlib.suppress(IndexError):
            run(f, batch(SIZES))
        return file.tell()

    same_as_loop(program)


def test_the_gradient_of_a_shared_tensor():
    def program(run):
        w = torch.ones(2, requires_grad=True)
        w.grad = torch.ones(2)
        return run(lambda x: x.sum() * w.grad.mul_(2)[0], batch(SIZES))

    same_as_loop(program)


def test_a_tensor_that_is_reset_and_then_written():
    def program(run):
        state = types.SimpleNamespace(loss=torch.zeros(()), last=torch.zeros(()))

        def f(x):
            state.loss = torch.zeros(())
            state.loss += x.sum()

        return run(f, batch(SIZES)), state.loss

    same_as_loop(program)


def test_a_value_that_moves_on_to_an_equal_ones_place():
    def program(run):
        state = {"before": torch.zeros(()), "now": torch.zeros(())}
        run(lambda x: state.update(before=state["now"], now=x.sum()), batch(SIZES))
        return state

    same_as_loop(program)


def test_items_in_a_large_list_that_is_only_read():
    def program(run):
        items = [{"x": torch.ones(1 + i % 2), "n": 0} for i in range(300)]
        run(lambda d: d.update(n=items[0]["n"] + 1), items)
        return [d["n"] for d in items]

    same_as_loop(program)
