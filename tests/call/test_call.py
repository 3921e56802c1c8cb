"""Python that goes different ways for different examples, and ops without a rule."""

import functools
import math
import operator

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import LENGTHS, NON_EMPTY, OTHER, Probe, batch, check, unruled
from torch.testing import assert_close

import nestvmap
from nestvmap import explain, vmap
from nestvmap.testing import assert_matches_loop

loosely = functools.partial(assert_matches_loop, fallback="allow", split="allow")


def swallows_everything(x):
    try:
        return x * len(range(x.shape[0]))
    except:  # noqa: E722
        return x


def halves(x):
    while x.shape[0] > 1:
        x = x[::2] * 2
    return x.sum()


DIVERGENT = {
    "if on a size": lambda x: x.sum() if x.shape[0] > 3 else x.mean(),
    "if on a value": lambda x: x if (x > 0).all() else -x,
    "range": lambda x: sum(x[i] * i for i in range(x.shape[0])),
    "iteration": lambda x: torch.stack([row * 2 for row in x]),
    "len as a value": lambda x: max([x], key=len),
    "item as an index": lambda x: x * list(range(30))[x.argmax().item()],
    "tolist": lambda x: x * sum((x > 0).tolist()),
    "min of two types": lambda x: x * min(2.5, x.shape[0]),
    "text": lambda x: x * len(f"{x.shape[0]}"),
    "index": lambda x: x * list(range(30))[x.shape[0]],
    "Size.numel": lambda x: x * x.shape.numel(),
    "while": halves,
    "bare except": swallows_everything,
}


@pytest.mark.parametrize("name", DIVERGENT)
def test_divergence_splits(name):
    xs = batch(NON_EMPTY)
    xs[0].abs_()
    check(DIVERGENT[name], xs, split="allow")
    with pytest.raises(nestvmap.SplitError, match=r"test_call\.py"):
        vmap(DIVERGENT[name], split="error")(xs)


def test_agreement_does_not_split():
    f = lambda x: x * len(x.T) if x.shape[0] < 100 and x.isfinite().all() else None
    check(f, batch(LENGTHS, 2))
    xs = batch((3, 3))
    out = vmap(lambda x: x + torch.arange(len(x)), split="error")(nestvmap.jagged(xs))
    assert_close(list(out), [x + torch.arange(3) for x in xs])


def test_reruns_are_bounded():
    def countdown(x):
        n = x.shape[0]
        while n > 0:
            x, n = x + 1, n - 1
        return x.sum()

    xs = batch(tuple(range(120)))
    report = explain(countdown)(xs)
    assert_close(report.result, torch.stack([countdown(x) for x in xs]))
    assert report.passes < 20
    assert explain(DIVERGENT["range"])(xs[1:]).passes == 1


def test_a_countdown_repeats_no_trip_after_the_second():
    trips = Probe()

    def countdown(x):
        n = x.shape[0]
        while n > 0:
            x, n = x * 2, n - 1
            trips()
        return x

    xs = batch(tuple(range(30)) * 2)
    expected = [x * 2 ** len(x) for x in xs]
    assert_close(list(vmap(countdown, fallback="error", split="allow")(xs)), expected)
    assert len(trips.seen) == sum(range(30))


def test_a_loop_that_halves_keeps_its_large_groups():
    def halve(x):
        n = x.shape[0]
        while n > 1:
            x, n = x + 1, n // 2
        return x

    xs = batch(tuple(range(1, 64)))
    report = explain(halve)(xs)
    assert_close(list(report.result), [halve(x) for x in xs])
    assert report.passes == 6


@pytest.mark.parametrize("n", [0, 1, 2, 7])
@pytest.mark.parametrize("dim", [0, 1])
def test_slices_and_joins_of_a_length_that_all_share(n, dim):
    def f(x):
        x = x.movedim(dim, 0)
        parts = [x[::2], x[1::2], x[-1:], x[9:], x[: x.shape[0] // 2].double(), x[:0]]
        return parts, torch.cat(parts), torch.cat([x, torch.ones(2, 3)])

    xs = [torch.randn(n, 3).movedim(0, dim).requires_grad_() for _ in range(3)]
    out = vmap(f, fallback="error", split="error")(nestvmap.jagged(xs, ragged_dims=dim + 1))
    for i, x in enumerate(xs):
        got, expected = [part[i] for part in (*out[0], *out[1:])], f(x)
        expected = [*expected[0], *expected[1:]]
        assert_close(got, expected)
        grads = [
            torch.autograd.grad(sum(t.sin().sum() for t in ts), x, retain_graph=True)
            for ts in (got, expected)
        ]
        assert_close(*grads)


def test_half_examples_are_packed_and_merged_under_bfloat16_autocast():
    def f(x):
        return x if x.shape[0] > 2 else x * 2

    xs = [torch.randn(n, 4).half() for n in (3, 1, 5)]
    with torch.autocast("cpu"):
        assert_close(list(vmap(f, split="allow")(xs)), [f(x) for x in xs])


def test_an_error_that_only_some_examples_catch():
    def f(x):
        try:
            return x[2]
        except IndexError:
            return x.new_zeros(())

    loosely(f, batch(LENGTHS))


def test_a_split_leaves_the_grad_mode_alone():
    def f(x):
        torch.set_grad_enabled(False)
        n = len(range(x.shape[0]))
        torch.set_grad_enabled(True)
        return x * n

    check(f, batch(NON_EMPTY), split="allow")


def test_a_size_as_a_key_under_a_handler():
    def f(x):
        try:
            return {3: 1}[x.shape[0]]
        except (KeyError, TypeError):
            return -1

    loosely(f, batch(NON_EMPTY))


def test_the_same_draw_cannot_have_two_shapes_after_a_split():
    with pytest.raises(nestvmap.NestvmapError, match="ragged shape"):
        vmap(lambda x: torch.rand(len([*x])), randomness="same", split="allow")(batch(NON_EMPTY))


@pytest.mark.parametrize("then_plain", [False, True])
def test_examples_keep_their_draws_after_a_split(then_plain):
    def f(x):
        noisy = torch.nn.functional.dropout(x * 1, inplace=True)
        coin = torch.empty(()).uniform_()
        heads = bool(coin < 0.5)
        if heads and then_plain:
            x.stride()
        return noisy, coin, heads

    xs = [x.requires_grad_() for x in batch(NON_EMPTY * 3)]
    report = explain(f, randomness="different")(xs)
    noisy, coins, heads = report.result
    assert report.passes == 2 and heads.equal(coins < 0.5)
    grads = torch.autograd.grad(noisy.values().sum(), xs)
    assert_close(torch.cat(grads), (noisy.values() != 0) * 2.0)


def test_a_tensor_subclass_sees_one_example_at_a_time():
    class Centred(torch.Tensor):
        @classmethod
        def __torch_function__(cls, op, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                out = op(*args, **kwargs or {})
                return out - out.mean() if op is torch.mul else out

    w = torch.randn(2).as_subclass(Centred)
    loosely(lambda x: torch.mul(x, w), batch(NON_EMPTY, 2))


def test_a_declared_ragged_dim_survives_a_run_on_plain_tensors():
    f = lambda x: (x * x.stride(0), x.sum(0))
    rows, total = vmap(f, fallback="allow")(nestvmap.jagged(batch((3,), 2)))
    assert rows.ragged_dims == (1,) and total.shape == (1, 2)


def test_what_needs_a_real_number_or_tensor():
    table = {n: float(n) for n in LENGTHS}
    loosely(lambda x: x * table[x.shape[0]], batch(LENGTHS))
    loosely(lambda x: torch.FloatTensor(x.shape[0], 3).fill_(2), batch(LENGTHS))
    loosely(lambda x: torch.from_numpy(x.detach().numpy() * 2), batch(LENGTHS))
    loosely(lambda x: x.t().is_contiguous(), batch(NON_EMPTY, 2))
    loosely(lambda x: x.to_sparse().to_dense(), batch(NON_EMPTY, 2))


@pytest.mark.parametrize("lengths", [NON_EMPTY, (2, 3) * 10 + (5,)])
def test_fallback(lengths):
    f = lambda x: (unruled(x), *torch.linalg.eigh(x @ x.T + x[:, 0].diag())[:1])
    loosely(f, batch(lengths, 2))
    with pytest.raises(nestvmap.FallbackError, match="unruled"):
        vmap(f, fallback="error")(batch(lengths, 2))


def test_a_policy_error_gets_through_the_users_handlers():
    def f(x):
        try:
            return unruled(x)
        except Exception:
            return x

    with pytest.raises(nestvmap.FallbackError):
        vmap(f, fallback="error")(batch(NON_EMPTY))


def test_einops():
    import einops

    check(lambda x: einops.rearrange(x, "n (h d) -> h n d", h=2), batch(NON_EMPTY, 4))


BINARY = [
    operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.truediv,
    operator.lt, operator.eq, operator.and_, torch.sym_max, lambda a, b: a ** (b % 3),
]  # fmt: skip
UNARY = [operator.neg, abs, round, math.ceil, math.floor, lambda a: a * 2**40, lambda a: a >> 1]
EXPRESSIONS = st.recursive(
    st.sampled_from(["n", "m", 0, 1, -3, 4, 0.5, True]),
    lambda inner: (
        st.tuples(st.sampled_from(BINARY), inner, inner) | st.tuples(st.sampled_from(UNARY), inner)
    ),
    max_leaves=8,
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(EXPRESSIONS)
def test_sizes_compute_as_python_does(expression):
    def value(node, names):
        if isinstance(node, tuple):
            return node[0](*(value(part, names) for part in node[1:]))
        return names.get(node, node) if isinstance(node, str) else node

    def f(x, y):
        result = value(expression, {"n": x.shape[0], "m": y.shape[0]})
        return torch.tensor(float(result), dtype=torch.float64)

    xs, ys = batch(LENGTHS), batch(OTHER)
    try:
        want = torch.stack([f(x, y) for x, y in zip(xs, ys)])
    except (ArithmeticError, TypeError) as error:
        with pytest.raises(type(error)):
            vmap(f, split="allow")(xs, ys)
    else:
        assert_close(vmap(f, split="allow", fallback="error")(xs, ys), want, rtol=1e-12, atol=0)


def test_a_trial_that_changes_its_own_item_stands_and_the_rest_go_on(tmp_path):
    def f(item):
        item["steps"] += 1
        if item["x"].shape[0] > 100:
            log.write("long")
        return item["x"].sum(0)

    items = [{"x": x, "steps": 0} for x in batch(NON_EMPTY)]
    with (tmp_path / "log").open("w") as log:
        found = vmap(f, fallback="allow")(items)
    assert_close(list(found), [item["x"].sum(0) for item in items])
    assert [item["steps"] for item in items] == [1] * len(items)


def test_a_change_made_in_the_loop_is_seen_by_the_passes_after_it():
    def f(x):
        if x.shape[0] == 2:
            state["scale"] += float(x.numpy().sum())
        return x.sum(0) * state["scale"]

    xs, state = batch((3, 2, 4, 3, 2, 5, 4)), {"scale": 1.0}
    expected, left = [f(x) for x in xs], state["scale"]
    state["scale"] = 1.0
    assert_close(list(vmap(f, fallback="allow", split="allow")(xs)), expected)
    assert state["scale"] == left
