"""`len`, `int`, `float`, `min`, `max`, `math` and `item` stay batched, and leave no trace."""

import builtins
import functools
import math
import sys
import threading
import types
from math import log2

import pytest
import torch
from support import NON_EMPTY, Probe, batch, check
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nestvmap
from nestvmap import explain, vmap
from nestvmap.batching.tensor import is_batched
from nestvmap.python.numbers import survey

STRICT = {"fallback": "error", "split": "error"}


@pytest.fixture(autouse=True)
def _nothing_learnt():
    survey._SURVEYS.clear()
    survey._BY_ROUTE.clear()


def scale(n):
    return math.sqrt(n) + max(n, 3)


def many_lines(x):
    n = len(x)
    k = min(3, n)
    y = x[:k].sum(0) / scale(n)
    if isinstance(n, int) and torch.ones(1, dtype=float).dtype == torch.float64:
        y = y * int(n / 2) + float(x.sum().detach())
    return y + sum(len(part) for part in (x, x[::2]))


class Scaled(torch.nn.Module):
    def forward(self, x):
        return x / math.log(len(x) + 1)


BATCHED = {
    "len": lambda x: x + torch.arange(len(x))[:, None],
    "min": lambda x: x.topk(min(3, x.shape[0]), 0).values,
    "max of a shape": lambda x: x * max(x.shape),
    "max of a generator": lambda x: x * max((n * 2 for n in x.shape), default=0),
    "int": lambda x: x[: int(x.shape[0] * 0.7)],
    "float": lambda x: x / float(x.shape[0]),
    "math": lambda x: x * math.sqrt(x.shape[0]) * math.gcd(x.shape[0], 6),
    "imported": lambda x: x * 2 ** math.ceil(log2(x.shape[0])),
    "int of a tensor": lambda x: x[int(x[:, 0].argmax())] * int((x > 0).any()),
    "float of a tensor": lambda x: x * float(x.detach().max()),
    "math of a tensor": lambda x: x * math.tanh(x.detach().sum()),
    "math of an item": lambda x: x * math.tanh(x.sum().item()),
    "many lines": many_lines,
    "module": Scaled(),
}


@pytest.mark.parametrize("name", BATCHED)
def test_pythons_functions_stay_in_one_pass(name):
    f, xs = BATCHED[name], batch(NON_EMPTY, 2)
    first = explain(f, **STRICT)(xs)
    assert first.passes == 1
    assert_close(list(first.result), [f(x) for x in xs])
    check(f, xs)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x[x[:, 0].argmax().item()],
        lambda x: x * round(x.sum().item(), 2),
        lambda x: x.clamp(max=x.mean().item()),
        lambda x: torch.zeros((x > 0).sum().item()),
        lambda x: x * x.shape[0].bit_length() * pow(x.shape[0], 3, 5),
    ],
)
def test_methods_stay_in_one_pass(f):
    assert explain(f, **STRICT)(batch(NON_EMPTY, 2)).passes == 1
    check(f, batch(NON_EMPTY, 2))


VALUES = [0.1, -0.0, 0.0, 2.5, -7.25, 1e300, math.inf, math.nan, 3.0]


@pytest.mark.parametrize(
    "use",
    [
        lambda v: (math.atan(v), math.copysign(1, v), math.isnan(v), math.frexp(v)),
        lambda v: (min(v, 1), max(v, 0.0), max(0.0, v), min([v, True, 2])),
        lambda v: int(v),
        lambda v: math.log(v),
        lambda v: (round(v, 1), abs(v), -v, v % 2, v // 0.3),
        lambda v: math.floor(v),
        lambda v: v**0.3,
        lambda v: 1 / v,
    ],
)
def test_the_answers_types_and_errors_are_pythons(use):
    def f(x):
        try:
            return torch.tensor(list(repr(use(x.item())).encode()))
        except (ValueError, ArithmeticError) as error:
            return torch.tensor(list(repr(error).encode()))

    xs = torch.tensor(VALUES, dtype=torch.float64)
    for _ in range(2):
        got = vmap(f, split="allow", fallback="error")(xs)
        assert [bytes(t.tolist()) for t in got] == [bytes(f(x).tolist()) for x in xs]


def test_items_that_a_number_cannot_stand_for_are_real():
    check(lambda x: x * (x.sum().gt(0).item() is True), batch(NON_EMPTY), split="allow")
    check(lambda x: x.item() % 7, torch.tensor([2**63 - 1, 2**62 + 1]), split="allow")
    check(lambda x: x.item().imag, torch.tensor([1j, 2j]), split="allow")


def test_inside_a_branch_a_loop_and_a_transform():
    def f(x):
        y = nestvmap.cond(x.shape[0] > 2, lambda: x * len(x), lambda: x / math.sqrt(x.shape[0]))
        step = lambda carry, row: (carry + row * row.sum().item() * min(len(x), 3), None)
        total = nestvmap.scan(step, torch.zeros(2), x)[0]
        return y + total + torch.func.grad(lambda t: t.sin().sum() / len(t))(x)

    check(f, batch(NON_EMPTY, 2))


def test_a_checkpoint_is_recomputed_as_it_ran():
    def f(x):
        n = len(x)
        inner = lambda t: (t * n / len(t) * t.sum().item()).sin()
        return checkpoint(inner, x * 2, use_reentrant=False)

    for _ in range(2):
        check(f, batch(NON_EMPTY, 2), split="allow")


def test_a_lookup_splits_by_key():
    names = {0: 1.0, 1: 2.0}
    report = explain(lambda x: x * names[x.sum(0).argmax().item()])(batch(NON_EMPTY * 3, 2))
    assert report.passes == 2 and not report.fallbacks


def test_range_splits_by_length():
    report = explain(lambda x: sum(x[i] for i in range(len(x))))(batch((2, 3, 2, 3)))
    assert report.passes == 2


def test_a_number_that_is_kept_is_the_examples_own():
    log, total, state = [], 0.0, types.SimpleNamespace(rows=0)

    def f(x):
        nonlocal total
        log.append(x.sum().item())
        total += x.max().item()
        state.rows += len(x)
        return x * 2

    xs = batch((2, 3, 5, 4))
    for calls in (1, 2):
        assert_close(list(vmap(f, split="allow")(xs)), [x * 2 for x in xs])
        assert {type(v) for v in (*log, total)} == {float} and state.rows == 14 * calls
        assert log == pytest.approx([x.sum().item() for x in xs] * calls)
        assert total == pytest.approx(sum(x.max().item() for x in xs) * calls)


def test_long_arithmetic_gets_real_numbers():
    kinds = []

    def f(x):
        v = x.sum().item()
        for _ in range(1000):
            v = v * 0.999 + 1
        kinds.append(is_batched(v))
        return x * v

    xs = batch((2, 3, 5))
    assert_close(list(vmap(f, split="allow")(xs)), [f(x) for x in xs])
    assert not any(kinds)


def test_other_threads_see_no_difference_and_nothing_stays():
    def look():
        return len, int, min, math.sqrt, log2(8), len(torch.ones(3)), "len" in globals()

    def f(x):
        thread = threading.Thread(target=lambda: seen(look()))
        thread.start()
        thread.join()
        if fail:
            raise KeyboardInterrupt
        return x * len(x) * int(math.sqrt(min(x.shape[0], 9))) * log2(len(x))

    seen, fail, expected, xs = Probe(), False, look(), batch(NON_EMPTY)
    before = dict(globals()), dict(vars(builtins)), dict(vars(math)), sys.getprofile()
    check(f, xs)
    fail = True
    with pytest.raises(KeyboardInterrupt):
        vmap(f)(xs)
    assert set(seen.seen) == {expected} and type(math) is types.ModuleType
    assert (globals(), vars(builtins), vars(math), sys.getprofile()) == before


def test_threads_share_a_shadow():
    xs, barrier, results = batch(NON_EMPTY), threading.Barrier(2), []

    def f(x, wait):
        wait()
        return x * len(x)

    vmap(f, (0, None))(xs, lambda: None)
    call = lambda: results.append(explain(f, (0, None))(xs, Probe(barrier.wait)).passes)
    threads = [threading.Thread(target=call) for _ in range(2)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert results == [1, 1] and "len" not in list(globals())


def test_a_function_that_has_been_learnt_still_compiles():
    f, xs = lambda x: x[: min(len(x), 3)] / math.sqrt(x.shape[0]), batch(NON_EMPTY)
    check(f, xs)
    got = torch.compile(vmap(f), fullgraph=True, backend="eager")(nestvmap.jagged(xs))
    assert_close(list(got), [f(x) for x in xs])


def test_the_users_own_function_of_that_name_is_left_alone():
    scope = {"__name__": "own", "min": lambda a, b: b}
    check(eval("lambda x: x * min(1, len(x))", scope), batch(NON_EMPTY))


@pytest.mark.parametrize("maxsize", [None, 4])
def test_a_cache_that_returns_a_number(maxsize):
    scale = functools.lru_cache(maxsize)(lambda n: n**-0.5)
    check(lambda x: x * scale(len(x)), batch(NON_EMPTY, 2))
    assert scale(4) == 0.5


def test_a_message_that_a_handler_reads_through_sys():
    def f(x):
        try:
            raise ValueError(f"{x.shape[0]}")
        except ValueError:
            return str(sys.exc_info()[1])

    assert vmap(f, split="allow")(batch((3, 5), 2)) == ["3", "5"]


def test_a_table_that_is_cached_outside_a_module():
    cache = {"table": torch.zeros(0)}

    def f(x):
        if len(cache["table"]) < len(x):
            cache["n"], cache["table"] = len(x), torch.arange(len(x)).cos()
        return x * cache["table"][: len(x)] * cache["n"]

    for lengths in ((3, 5, 2, 7, 1), (6, 9, 8, 4)):
        xs, before = batch(lengths), dict(cache)
        got, after = vmap(f, fallback="allow", split="allow")(xs), dict(cache)
        cache.update(before)
        assert_close((list(got), after), ([f(x) for x in xs], cache))


@pytest.mark.parametrize("keep", [lambda log, v: log.add((0, (v,))), lambda log, v: log.add(v)])
def test_numbers_that_are_kept_in_tuples_and_sets_become_real(keep):
    log, xs = set(), batch(NON_EMPTY)
    vmap(lambda x: keep(log, x[0].item()), fallback="allow", split="allow")(xs)
    leaves = torch.utils._pytree.tree_leaves(list(log))
    assert {x for x in leaves if type(x) is float} == {x[0].item() for x in xs}
