"""`cond`, `while_loop` and `scan` against the plain Python that they stand for."""

import collections
import dataclasses
import functools
import random

import numpy as np
import pytest
import torch
from layouts import each
from support import LENGTHS, NON_EMPTY, OTHER, Probe, batch, check
from torch.func import grad
from torch.testing import assert_close

import nestvmap
from nestvmap import cond, explain, scan, vmap, while_loop

W = torch.randn(2, 2, requires_grad=True)


def long(x):
    return x.shape[0] > 3


def written_in_a_branch(x):
    y, total = x * 1, torch.zeros(2)
    cond(long(x), lambda: y[1:].mul_(2).sum(), lambda: total.add_(y.sum(0)).sum())
    return y, total


def appended_in_a_branch(x):
    state = {"rows": x, "count": 0}

    def grow(state):
        state.update(rows=torch.cat([state["rows"], x]), count=state["count"] + 1)

    cond(long(x), grow, lambda state: None, (state,))
    return state["rows"] * state["count"]


CONDS = {
    "size": lambda x: cond(long(x), lambda t: (t @ W).sin(), lambda t: t[:1] * 2, (x,)),
    "value": lambda x: cond(x.sum() > 0, lambda: x.sum(0), lambda: x.flatten()),
    "shared": lambda x: cond(long(x), lambda: W, lambda: torch.ones(3, 1)) * x.sum(),
    "numbers": lambda x: x * cond(long(x), lambda: (2, 0.5), lambda: (x.shape[0], 1.5))[0],
    "tree": lambda x: cond(long(x), lambda: {"a": x, "b": None}, lambda: {"a": -x, "b": None}),
    "nested": lambda x: cond(
        long(x), lambda: cond(x.shape[0] > 4, lambda: x * 2, lambda: x * x.shape[0]), lambda: x + 1
    ),
    "agreed": lambda x: cond(x.shape[0] < 99, lambda: x, lambda: 1 / 0),
    "no NaN": lambda x: cond(long(x), lambda: (x @ W) / (x.shape[0] * (x.shape[0] - 1)), lambda: x),
    "writes": written_in_a_branch,
    "operand changed": appended_in_a_branch,
    "in grad": grad(lambda x: cond(long(x), lambda: x.sin(), lambda: x @ W).square().sum()),
    "grad in it": lambda x: cond(long(x), grad(lambda t: (t * x).sin().sum()), abs, (x,)),
    "torch": lambda x: torch.cond(x.sum() > 0, lambda t: t @ W, lambda t: t - 1, (x,)),
    "torch pooled": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x.sum(0),)),
}


@dataclasses.dataclass
class Cache:
    keys: list
    steps: int = 0


def decode(x):
    def step(token, cache):
        cache = cache or Cache([x])
        cache.keys[0] = torch.cat([cache.keys[0], token[None]])
        cache.steps += 1
        return (cache.keys[0] @ W).mean(0), cache

    going = lambda token, cache: cache is None or cache.steps < x.shape[0] % 5
    token, cache = while_loop(going, step, (x.sum(0), None))
    return token, cache.keys, cache.steps


def fill(x):
    def step(i, out):
        out[i] = x[i].sum() + out[i - 1]
        return i + 1, out

    return while_loop(lambda i, out: i < x.shape[0], step, (0, torch.zeros(24)))


def halve(x):
    return while_loop(lambda x, k: x.shape[0] > 1, lambda x, k: (x[::2] @ W, k + 1), (x, 0))


def step(carry, row):
    carry = (carry @ W + row).tanh()
    return carry, carry.sum()


def pair_step(carry, xs):
    return carry + xs["a"] * xs["b"], {"y": carry, "none": None}


LOOPS = {
    "halve": halve,
    "decode": decode,
    "fill": fill,
    "value": lambda x: while_loop(
        lambda t: t.norm() < 50, lambda t: (t * 2 + 1,), (x.abs().sum(),)
    ),
    "in grad": grad(lambda x: halve(x)[0].square().sum()),
    "nested": lambda x: while_loop(
        lambda i, t: i < x.shape[0] % 3, lambda i, t: (i + 1, t + halve(x[i:])[0].sum(0)), (0, W[0])
    ),
    "scan carry": lambda x: scan(step, torch.zeros(2), x)[0],
    "scan of cond": lambda x: scan(
        lambda c, r: (cond(r[0] > 0, lambda: c + r, lambda: c @ W), None), W[0], x
    )[0],
    "growing": lambda x: scan(lambda c, r: (torch.cat([c, r * c.sum()]), None), W[0], x[:4])[0],
}
SCANS = {
    "forward": lambda x: scan(step, torch.zeros(2), x),
    "reverse": lambda x: scan(step, x[0], x, reverse=True),
    "trees": lambda x: scan(pair_step, W[0], {"a": x, "b": x[:, 0]}),
    "ragged rows": lambda x: scan(lambda c, r: (c + r, c * r), x[:, 0], x @ x.T),
    "closure": lambda x: scan(lambda c, r: (c + 1, (x @ r).softmax(0) * c), 0, x),
    "fixed": lambda x: scan(lambda c, r: (c + r, c), x[:, 0], x.T),
    "in grad": grad(lambda x: scan(step, W[0], x)[1].square().sum()),
    "torch": lambda x: torch.while_loop(
        lambda i, t: i < (x > 0).sum() % 4,
        lambda i, t: (i + 1, t * 2),
        (torch.tensor(0), x.detach()),
    ),
}


@each(CONDS | {f"loop {name}": f for name, f in LOOPS.items()})
def test_matches_the_loop_in_one_pass(f):
    check(f, batch(LENGTHS, 2))


@each(SCANS)
def test_scans_match_the_loop_in_one_pass(f):
    check(f, batch(NON_EMPTY, 2))


def test_a_scan_over_one_length_is_still_ragged():
    out = vmap(SCANS["forward"])(nestvmap.jagged(batch((3, 3), 2)))
    assert isinstance(out[1], nestvmap.Jagged)


def test_work_follows_the_trip_counts():
    widths = Probe()

    def count(carry, row):
        widths(row.run.count)
        return carry, None

    vmap(lambda x: scan(count, 0, x)[0])(batch((1, 3, 0, 2), 2))
    assert widths.seen == [3, 2, 1]


def late_write(x):
    y = x * 1
    z = cond(long(x), lambda: y, lambda: y * 2)
    z += 1
    return y


def handled(x):
    try:
        return cond(long(x), lambda: x[99], lambda: x.sum(0))
    except IndexError:
        return W[0]


def changes_a_module(x, module=torch.nn.Identity()):  # noqa: B008
    cond(
        long(x), lambda: setattr(module, "last", x.sum()), lambda: setattr(module, "last", W[0, 0])
    )
    return module.last * 2


OFF_THE_BATCH = {
    "split in a branch": lambda x: cond(long(x), lambda: sum(row for row in x), lambda: W[0]),
    "split in a loop": lambda x: while_loop(
        lambda t: t.shape[0] > 2, lambda t: (t[1:] if t.sum() > 0 else -t[:-1],), (x,)
    ),
    "split in a scan": lambda x: scan(lambda c, r: (c + r if r[0] > 0 else c @ W, c), W[0], x),
    "real memory": lambda x: cond(long(x), lambda: x * x.stride(0), lambda: x),
    "real memory in a loop": lambda x: while_loop(long, lambda t: (t[t.stride(0) :],), (x,)),
    "real memory in a scan": lambda x: scan(lambda c, r: (c + r.stride(0), r), 0, x),
    "None after no trip": lambda x: while_loop(
        lambda t, y: long(t), lambda t, y: (t[1:], t[0]), (x, None)
    )[0],
    "write to xs": lambda x: (scan(lambda c, r: (r.detach().mul_(2), None), W[0], x)[0], x),
    "write to an alias": late_write,
    "handler": handled,
    "module": changes_a_module,
    "NaN guard": lambda x: cond(
        long(x),
        lambda: d if (d := ((x @ W).sum() * (x.shape[0] - 4)).abs().sqrt()) else x[0, 0],
        x.sum,
    ),
}


@each(OFF_THE_BATCH)
def test_what_leaves_the_batch_inside_is_still_right(f):
    check(f, batch(NON_EMPTY, 2), fallback="allow", split="allow")


def test_a_split_inside_costs_only_the_branch():
    assert explain(OFF_THE_BATCH["split in a branch"])(batch(NON_EMPTY, 2)).passes == 1


@pytest.mark.parametrize("other", [lambda x: x.sum(), lambda x: x.double(), lambda x: (x, None)])
def test_branches_that_do_not_fit(other):
    def keep(x):
        return x

    with pytest.raises(nestvmap.RaggedShapeError, match=r"\(keep\) returns a 1-dim.*false_fn"):
        vmap(lambda x: cond(long(x), keep, other, (x,)))(batch(OTHER))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: cond(True, abs, abs, x),
        lambda x: while_loop(long, lambda t: t[1:], (x,)),
        lambda x: scan(lambda c, r: c, 0, x),
        lambda x: scan(step, 0, 3),
    ],
)
def test_bad_calls(f):
    with pytest.raises(TypeError, match=r"must (be|return)"):
        vmap(f)(batch(NON_EMPTY, 2))


@each({"cond": CONDS["size"], "while_loop": halve, "scan": SCANS["forward"]})
def test_compiled(f):
    torch._dynamo.reset()
    xs = batch(NON_EMPTY, 2)
    got, want = (torch.compile(vmap(f), backend="eager")(xs), vmap(f)(xs))
    assert_close(*map(torch.utils._pytree.tree_leaves, (got, want)))


def test_a_python_loop_is_pointed_to_these():
    for f, name in (
        (lambda x: sum(row for row in x), "scan"),
        (lambda x: x if long(x) else -x, "while_loop"),
    ):
        with pytest.warns(nestvmap.PerformanceWarning, match=f"nestvmap.{name}"):
            vmap(f)(batch(NON_EMPTY))


@dataclasses.dataclass(slots=True)
class Slotted:
    n: int = 0


def counted(x, state, add):
    """`state` after one `add(state)` for each row."""

    def body(i, state):
        add(state)
        return i + 1, state

    return while_loop(lambda i, _: i < x.shape[0], body, (0, state))[1]


def running_total(x):
    def step(total, row):
        total += row
        return total, total

    return scan(step, torch.zeros(2), x)[1]


def assigns_outside(x):
    trips = 0

    def add(_):
        nonlocal trips
        trips += 1

    counted(x, None, add)
    return trips


def fills_an_outer_dict(x):
    scale = {"by": 1}
    cond(long(x), lambda: scale.update(by=2), lambda: None)
    return x * scale["by"]


def returned_twice(x):
    a, b = cond(long(x), lambda: (x * 2,) * 2, lambda: (x * 3, x * 4))
    return a.add_(1), b


def writes_to_xs(x):
    y = x * 1
    return scan(lambda i, row: (y[i + 1 :].add_(row).ndim + i - 1, row), 0, y)[1]


def carries_a_slice_of_xs(x):
    y = x * 1
    scan(lambda _, row: (row, None), y[0], y)[0].add_(1)
    return y


BATCHED = {
    "slots": lambda x: counted(x, Slotted(), lambda s: setattr(s, "n", s.n + 1)).n,
    "deque": lambda x: counted(x, collections.deque([0], 1), lambda q: q.append(q[0] + 2))[0],
    "y is written later": running_total,
}
NOT_BATCHED = {
    "set": lambda x: len(counted(x, set(), lambda s: s.add(len(s)))),
    "array": lambda x: counted(x, np.zeros(1), lambda a: np.add(a, 1, out=a)).item(),
    "iterator": lambda x: next(counted(x, iter(range(99)), next)),
    "generator": lambda x: counted(x, random.Random(0), random.Random.random).randrange(99),
    "order": lambda x: sum(
        [*cond(long(x), lambda: {"a": x, "b": -x}, lambda: {"b": x * 2, "a": x}).values()][:1]
    ),
    "nonlocal": assigns_outside,
    "outer dict": fills_an_outer_dict,
    "returned twice": returned_twice,
    "writes to xs": writes_to_xs,
    "slice of xs": carries_a_slice_of_xs,
}


@pytest.mark.parametrize("name", [*BATCHED, *NOT_BATCHED])
def test_state_that_changes_in_place(name):
    options = {} if name in BATCHED else {"fallback": "allow", "split": "allow", "gradients": False}
    check((BATCHED | NOT_BATCHED)[name], batch(NON_EMPTY, 2), **options)


def root_for_some(x):
    root = (x.sum() * 0 + x.shape[0] - 4).sqrt()
    return cond(x.shape[0] > 4, lambda: root * x.sum(), lambda: x.sum())


def root_left_over(x):
    def body(left, total, root):
        return left - 1, total + root, (x.sum() * 0 + left - 1).sqrt()

    return while_loop(lambda left, *_: left > 0, body, (x.shape[0], x.sum(), x.sum()))[1]


@pytest.mark.parametrize("f", [root_for_some, root_left_over, grad(root_for_some)])
def test_a_value_that_an_example_leaves_unused_adds_no_nan(f):
    check(f, batch((5, 2, 7, 4, 1), 2), split="allow")


def test_objects_with_hidden_state_are_not_merged():
    def f(x):
        double, shift = functools.partial(torch.mul, 2), functools.partial(torch.add, 3)
        return cond(long(x), lambda: double, lambda: shift)(x)

    with pytest.raises(nestvmap.RaggedShapeError, match="do not fit together"):
        vmap(f)(batch(NON_EMPTY, 2))


def test_both_branches_get_the_same_draw():
    def f(x):
        return cond(long(x), torch.rand, torch.rand, (2,)) + torch.rand(2)

    out = vmap(f, randomness="same", fallback="allow")(batch(NON_EMPTY, 2))
    assert (out == out[0]).all()


@pytest.mark.parametrize("heads", [lambda r: r.item() > 0.5, lambda r: r[r > 0.5].shape[0]])
def test_a_branch_on_a_draw_from_a_branch_is_fair(heads):
    drawn = []

    def f(x):
        r = cond(long(x), torch.rand, torch.rand, (1,))
        drawn.append(type(r))
        return 1 if heads(r) else 0

    torch.manual_seed(0)
    vmap(f, randomness="different", fallback="allow", split="allow")(batch((2, 5) * 20, 2))
    assert drawn.count(torch.Tensor) >= 38  # no example got a second draw after its answer


def test_an_example_is_not_promoted_by_later_steps_of_others():
    def f(x):
        ys = scan(lambda total, row: (total + row.sum(), total), torch.tensor(3), x)[1]
        return ys.element_size()

    assert vmap(f, fallback="allow", split="allow")(batch((1, 3), 2)).tolist() == [8, 4]
