"""A step that cannot be batched runs example by example, and the batch goes on."""

import copy
import dataclasses
import functools
import inspect
import random
import threading

import numpy as np
import pytest
import torch
from support import batch, check
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nestvmap
from nestvmap import each, explain, vmap
from nestvmap.call import habit
from nestvmap.control.regions import learning
from nestvmap.python.state import swaps

STRICT = {"fallback": "error", "split": "error"}
QUIET = {"fallback": "allow", "split": "allow"}


@pytest.fixture(autouse=True)
def _no_habits():
    habit._habit.cache_clear()
    torch.manual_seed(0)


def rows(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(n, 3, generator=generator) for n in lengths or (2, 5, 0, 1, 4)]


def same_as_loop(program, xs=None):
    """`program(xs)` gives a function and what it may change. It is mapped twice."""
    seen = []
    for batched in False, True:
        random.seed(0)
        own = copy.deepcopy(xs or rows(2, 5, 3, 1, 4))
        f, state = program()
        runs = [list(vmap(f, **QUIET)(own) if batched else map(f, own)) for _ in range(2)]
        seen.append(([[torch.as_tensor(y) for y in run] for run in runs], own, state))
    assert_close(seen[1], seen[0])


def need(condition):
    """Through an `assert`, a mapped function would reach all of pytest."""
    if not condition:
        raise AssertionError


def ordered(x):
    return torch.from_numpy(np.argsort(x.detach().numpy().sum(1)))


@dataclasses.dataclass
class Box:
    x: torch.Tensor
    n: int


class TestEach:
    def test_outside_vmap_and_bad_input(self):
        assert each(ordered)(rows()[1]).tolist() == ordered(rows()[1]).tolist()
        with pytest.raises(TypeError, match="each: expected a function"):
            each(3)

    def test_numpy_and_gradients(self):
        layer = nn.Linear(3, 3)
        check(lambda x: layer(x)[each(ordered)(layer(x))].cumsum(0), rows())
        check(lambda x: each(lambda y: layer(y[::2]))(x.sin()) * 2, rows())

    def test_trees_in_and_out(self):
        def step(d, box, *, pair):
            need(type(box.n) is type(pair[1][0]) is int)
            need(type(d["x"]) is type(box.x) is torch.Tensor)
            return {"a": [Box(d["x"] + box.x, box.n + 1), None], "b": (box.n / 2, "text", pair)}

        def f(x):
            out = each(step)({"x": x}, Box(x * 2, x.shape[0]), pair=(x, x.shape))
            need(out["b"][1] == "text")
            return out["a"][0].x * out["a"][0].n + out["b"][0] + out["b"][2][0]

        check(f, rows())

    def test_closures_defaults_and_partials(self):
        def f(x):
            h, n = x.cos(), x.shape[0]
            a = each(lambda: h[: len(range(n)) // 2].sum())()
            b = each(lambda y=h, k=n: y.sum() * int(np.int64(k)))()
            return a + b + each(functools.partial(torch.mul, h))(n).sum()

        check(f, rows())

    def test_a_method_and_a_module(self):
        class Model(nn.Module):
            @each
            def order(self, x):
                return ordered(x)

        model, layer = Model(), nn.Linear(3, 2)
        check(lambda x: each(layer)(x[model.order(x)]), rows())

    def test_writes_to_arguments(self):
        def f(x):
            y, total, notes = x * 2, torch.zeros(3), {"x": x}
            first = y[:1]

            @each
            def step(y, total, notes):
                y[::2] *= 3
                total += y.sum(0)
                notes["n"] = len(y)
                return y

            need(step(y, total, notes) is y)
            return first.sum(0) + total * notes["n"]

        check(f, rows())

    def test_numpy_writes_reach_the_input(self):
        xs, want = rows(), [x * 2 for x in rows()]
        double = each(lambda x: np.multiply(x.numpy(), 2, out=x.numpy()).size)
        vmap(double, **STRICT)(xs)
        assert_close(xs, want)

    def test_nonlocal(self):
        def f(x):
            def step():
                nonlocal x
                x = x[ordered(x)]

            each(step)()
            return x.cumsum(0)

        check(f, rows())

    def test_text_fields_do_not_split(self):
        items = [{"x": x, "text": "a" * len(x)} for x in rows()]
        count = each(lambda item: item["text"].count("a"))
        assert vmap(count, **STRICT)(items).tolist() == [2, 5, 0, 1, 4]

    @pytest.mark.parametrize(
        "view", [lambda y: y[1:], lambda y: torch.from_numpy(y.numpy()[1:]), lambda y: y.t()]
    )
    def test_a_write_to_a_returned_view(self, view):
        def f(x):
            y = x + 1
            each(view)(y).zero_()
            return y

        same_as_loop(lambda: (f, ()))

    def test_a_write_to_a_view_of_a_shared_tensor(self):
        def program():
            table = torch.arange(9.0)
            return lambda x: each(lambda n: table[:n])(len(x)).add_(1).sum(), table

        same_as_loop(program)

    def test_a_write_to_a_cached_result(self):
        def program():
            table = functools.cache(lambda n: torch.arange(float(n)))
            return lambda x: each(table)(len(x)).add_(1).sum(), ()

        same_as_loop(program)

    def test_autograd_of_its_own(self):
        def slope(y):
            z = y.detach().requires_grad_()
            return torch.autograd.grad(z.sin().sum(), z)[0]

        check(lambda x: each(slope)(x) * x, rows())

    def test_the_same_memory_twice(self):
        def step(a, b):
            a += 1
            return b.sum()

        same_as_loop(lambda: (lambda x: each(step)(y := x * 1, y[:1]), ()))

    def test_unlike_results_split(self):
        def f(x):
            y = each(lambda x: None if len(x) < 3 else x[2])(x)
            return x.sum(0) if y is None else y

        check(f, rows(), split="allow")

    def test_within_control_flow(self):
        f = lambda x: nestvmap.cond(x.shape[0] > 1, lambda: x[each(ordered)(x)], lambda: -x)
        check(f, rows())
        check(torch.func.grad(lambda x: each(lambda y: y[len(y) // 2 :].sin())(x).sum()), rows())

    def test_within_a_checkpoint(self):
        body = lambda x: x[each(ordered)(x)].sin()
        check(lambda x: checkpoint(body, x, use_reentrant=False), rows(), **QUIET)

    def test_an_unused_argument_keeps_gradients_finite(self):
        def f(x):
            return each(lambda x, root: root.sum() if x.min() > 0 else x.sum())(x, x.sqrt())

        check(f, [torch.ones(2), torch.zeros(3)], **QUIET)

    def test_an_error_is_the_loops(self):
        def step(x):
            if len(x) == 1:
                raise KeyError("one")
            return x

        with pytest.raises(KeyError, match="one") as raised:
            vmap(each(step), **STRICT)(rows())
        assert "example 3 of 5" in raised.value.__notes__[0]

    @pytest.mark.parametrize("region", [each, lambda f: f], ids=["asked", "found"])
    @pytest.mark.parametrize("change", ["list", "tensor", "array", "iterator", "random", "flag"])
    @pytest.mark.parametrize("when", [lambda n: True, lambda n: n == 3], ids=["all", "one"])
    def test_changes_are_the_loops(self, region, change, when):
        def program():
            seen, total, array, flag = [], torch.zeros(()), np.zeros(1), [0]
            act = {
                "list": lambda: seen.append(len(seen)) or len(seen),
                "tensor": lambda: total.add_(1).item(),
                "array": lambda: float(np.add(array, 1, out=array)[0]),
                "iterator": lambda: next(local[0]),
                "random": random.random,
                "flag": lambda: flag.__setitem__(0, 1 - flag[0]) or 0,
            }[change]
            local = [iter(range(99))] if change == "iterator" else []

            def step(x):
                return x * (act() if when(len(x.numpy())) else 1)

            f = lambda x: region(step)(x) + region(step)(-x * flag[0]) + total + len(seen)
            return f, (seen, total, array, flag)

        if (region, change) == (each, "iterator") and not when(0):
            with pytest.raises(nestvmap.NestvmapError, match="cannot be taken back"):
                same_as_loop(program)
        else:
            same_as_loop(program)

    def test_randomness(self):
        noise = each(lambda x: torch.rand(()) + x.sum() * 0)
        with pytest.raises(nestvmap.NestvmapError, match="draws random numbers"):
            vmap(noise)(rows())
        assert len(vmap(noise, randomness="same", **QUIET)(rows()).unique()) == 1

    @pytest.mark.parametrize(
        "draw", [lambda: torch.rand(()).item(), lambda: np.random.rand(), lambda: random.random()]
    )
    def test_a_branch_on_a_draw_is_fair(self, draw):
        def f(x):
            u = each(draw)()
            return (u, 1) if u < 0.5 else (u, 0)

        mapped, xs = (
            vmap(f, randomness="different", fallback="error", split="allow"),
            rows(*[1] * 200),
        )
        (u, low), (again, _) = mapped(xs), mapped(xs)
        assert low.tolist() == (u < 0.5).tolist()
        assert 60 < low.sum() < 140
        assert len(torch.cat([u, again]).unique()) > 395

    @pytest.mark.parametrize(
        ("seed", "draw"),
        [
            (lambda k: torch.manual_seed(k), lambda: torch.rand(())),
            (lambda k: np.random.seed(k), lambda: np.random.rand()),
        ],
    )
    @pytest.mark.parametrize("inside", [False, True])
    def test_a_seeded_draw_is_the_loops(self, seed, draw, inside):
        def f(x):
            inside or seed(1)
            return x.sum() + each(lambda: [inside and seed(1), draw()][1])() + draw()

        want = torch.stack(list(map(f, rows())))
        seed(1)
        report = explain(f, randomness="different")(rows())
        assert_close(report.result, want)


def discounted(reward, rate=0.9):
    out, last = torch.zeros_like(reward), 0.0
    for t in reversed(range(len(reward))):
        out[t] = last = reward[t] + rate * last
    return out


class Sorter(nn.Module):
    def forward(self, x):
        return x[torch.from_numpy(self.order(x))]

    def order(self, x):
        return np.argsort(x.detach().numpy().sum(1))


def regions_of(f, xs, **options):
    """The functions that a first and a second call confine, which must leave the rest batched."""
    reports = [explain(f, **options)(xs) for _ in range(2)]
    assert "loop" not in {event.kind for report in reports for event in report.events}
    assert reports[1].passes == 1, reports[1]
    if not options:
        check(f, xs, **QUIET)
    return [event.what for event in reports[1].fallbacks]


class TestFound:
    def test_a_numpy_helper(self):
        layer = nn.Linear(3, 3)
        f = lambda x: layer(layer(x)[ordered(x)])
        assert regions_of(f, rows()) == ["ordered"]
        with pytest.warns(nestvmap.PerformanceWarning, match="`ordered` runs example by example"):
            vmap(f)(rows())
        with pytest.raises(nestvmap.FallbackError):
            vmap(f, fallback="error")(rows())

    def test_a_loop_over_rows(self):
        layer = nn.Linear(3, 3)
        assert regions_of(lambda x: layer(discounted(layer(x))), rows(*range(12))) == ["discounted"]

    def test_a_helper_that_returns_an_array_makes_its_caller_the_region(self):
        model = nn.Sequential(nn.Linear(3, 3), Sorter(), nn.Linear(3, 3))
        assert regions_of(model, rows()) == ["Sorter.forward"]

    def test_a_function_that_the_pass_makes(self):
        def f(x):
            h = x.sin()

            def helper(a, /, *more, scale=2, **named):
                return h[ordered(a).numpy()] * scale + more[0] + named["k"]

            return helper(x, 1, k=x.shape[0]).cos()

        assert regions_of(f, rows()) == ["helper"]

    def test_independent_branches_do_not_repeat_the_work_before_them(self):
        stem, layers = nn.Linear(3, 3), [nn.Linear(3, 3) for _ in range(8)]

        def encoder(x):
            for layer in layers:
                if torch.rand(()) > 0.3:
                    x = layer(x)
            return x

        xs = rows(*range(1, 33))
        assert regions_of(lambda x: encoder(stem(x)), xs, randomness="different") == ["encoder"]

    def test_a_random_branch_stays_batched_and_repeats_nothing(self):
        stem, layer = nn.Sequential(*[nn.Linear(3, 3) for _ in range(16)]), nn.Linear(3, 3)

        def block(x):
            skip = torch.rand(()) < 0.5
            return (x, skip) if skip else (layer(x), skip)

        xs, f = rows(*range(20)), lambda x: block(stem(x))
        explain(f, randomness="different")(xs)
        report = explain(f, randomness="different")(xs)
        assert (report.passes, report.fallbacks) == (1, [])
        ys, skips = report.result
        want = [stem(x) if skip else layer(stem(x)) for x, skip in zip(xs, skips)]
        assert_close(list(ys), want)
        weights = [stem[0].weight, layer.weight]
        got, want = (torch.autograd.grad(torch.cat(list(y)).sum(), weights) for y in (ys, want))
        assert_close(got, want)

    def test_a_helper_that_is_called_often_makes_its_caller_the_region(self):
        value = lambda y: float(y.detach().numpy().sum())

        def total(x):
            return sum([value(x + i) for i in range(12)])

        assert regions_of(lambda x: x * total(x), rows()) == ["total"]

    def test_a_few_large_groups_stay_batched(self):
        report = explain(lambda x: discounted(x))(batch((2, 3) * 20, 3))
        assert not report.fallbacks

    def test_other_threads_and_later_callers_see_no_change(self):
        code, signature, seen = discounted.__code__, inspect.signature(discounted), []

        def look():
            seen.append((inspect.signature(discounted), discounted(torch.ones(2), rate=1.0)))
            seen.append(vmap(lambda x: discounted(x), **STRICT)(rows(2, 2)))

        swaps.divert(self, [discounted], frozenset([code]), learning._diverted)
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
        swaps.restore(self, learning._diverted)
        assert seen[0][0] == signature
        assert seen[0][1].tolist() == [2, 1]
        assert_close(list(seen[1]), list(map(discounted, rows(2, 2))))
        vmap(lambda x: discounted(x), **QUIET)(rows(*range(12)))
        assert discounted.__code__ is code

    def test_an_error_leaves_the_function_as_it_was(self):
        def helper(x):
            return x[x.numpy().argmax() // 3]

        code, f = helper.__code__, vmap(lambda x: helper(x) + 1, **QUIET)
        for _ in range(2):
            with pytest.raises(ValueError, match="empty") as raised:
                f(rows())
            assert "example 2 of 5" in raised.value.__notes__[0]
            assert helper.__code__ is code
            f(rows(2, 3))


def tagged(t):
    t = t * 2
    t.tag = len(t)
    return t


def replace_data(t):
    t.data = t.data * 2


def add_to_flat(t):
    t.numpy().reshape(-1)[:] += 1


def step_and_sine(t):
    t = t * 2
    return t, t.sin()


def grow(t):
    return t.mul_(2).sin()


def some_detached(t):
    return t.detach() if len(t) > 2 else t * 2


def gradient(y, x):
    return torch.autograd.grad(y.sum(), x, materialize_grads=True)[0]


def trained(x):
    return x.clone().requires_grad_() * 1


def square(x):
    return x.T @ x + x[0]


LIKE_THE_LOOP = {
    "sign of zero": lambda x: (each(torch.abs_)(y := x * 0), y.signbit())[1],
    "other data": lambda x: ((y := x * 1)[:1], each(replace_data)(y))[0],
    "other strides": lambda x: ((y := square(x))[0], each(torch.Tensor.t_)(y))[0],
    "numpy's reshape": lambda x: (y := x * 1, each(add_to_flat)(y.T))[0],
    "attribute": lambda x: x * getattr(each(tagged)(x), "tag", 0),
    "parameter": lambda x: isinstance(each(nn.Parameter)(x * 2), nn.Parameter),
    "identity": lambda x: each(lambda t: t if len(t) > 2 else t * 2)(y := x * 1) is y,
    "overlap": lambda x: (y := each(lambda t: t.sum(0).expand(4, 3))(x), y[0].add_(1))[0],
    "requires_grad": lambda x: each(some_detached)(trained(x)).requires_grad,
    "requires_grad within": lambda x: each(lambda t: t.requires_grad)(
        each(some_detached)(trained(x))
    ),
    "one result by another": lambda x: gradient(*each(step_and_sine)(trained(x))[::-1]),
    "a result by a write": lambda x: gradient(each(grow)(y := trained(x)), y),
}


@pytest.mark.parametrize("name", LIKE_THE_LOOP)
def test_what_a_copy_or_a_packed_result_would_lose(name):
    same_as_loop(lambda: (LIKE_THE_LOOP[name], []))
