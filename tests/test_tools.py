"""`explain`, `register_rule` and `nestvmap.testing`."""

import pytest
import torch
from hypothesis import find, settings
from support import LENGTHS, NON_EMPTY, batch, check, check_compiled, unruled
from torch.testing import assert_close

import nestvmap
from nestvmap.batching.tensor import is_batched
from nestvmap.testing import assert_matches_loop, strategies


def test_explain():
    def f(x):
        y = x.sin() + 1
        y = unruled(y)
        return y.sum() / len(range(x.shape[0]))

    xs, line = batch((2, 3, 2, 5)), f.__code__.co_firstlineno
    report = nestvmap.explain(f)(xs)
    assert_close(report.result, torch.stack([f(x) for x in xs]))
    assert report.passes == 3
    assert [(e.what, e.line - line) for e in report.rules[:2]] == [
        ("Tensor.sin", 1),
        ("Tensor.add", 1),
    ]
    (fallback,), (split,) = report.fallbacks, report.splits
    assert "unruled" in fallback.what and fallback.line == line + 2 and fallback.seconds > 0
    assert (split.groups, split.line, split.file) == (3, line + 3, __file__)
    for text in ("y = unruled(y)", "no batching rule", "3 groups", "Pass the size itself"):
        assert text in str(report)


def test_print_shows_the_shapes(capsys):
    nestvmap.vmap(lambda x: print(x, x.shape, f"{x}"), split="error")(batch((2, 3), 4))
    shown = capsys.readouterr().out
    assert shown.count("[(2, 4), (3, 4)]") == 2 and "<2, 3>, 4" in shown


@torch.library.custom_op("nestvmap_tests::scaled", mutates_args=())
def scaled(x: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    return x * factor


scaled.register_fake(lambda x, factor: torch.empty_like(x))
scaled.register_autograd(
    lambda ctx, grad: (grad * ctx.factor, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "factor", inputs[1]),
)


@nestvmap.register_rule(scaled)
def scaled_rule(in_dims, x, factor):
    if in_dims != (0, None) or x.ragged_dims != (1,):
        return NotImplemented
    return nestvmap.Jagged.from_offsets(scaled(x.values(), factor), x.offsets())


def test_register_rule():
    factor, xs = torch.randn(3), batch(LENGTHS, 3)
    check(lambda x: scaled(x, factor) + torch.ops.nestvmap_tests.scaled(x, factor) + x, xs)
    check_compiled(lambda x: scaled(x, factor).sum(0), xs)
    per_example = lambda x: scaled(x, x.detach().sum(0))
    check(per_example, xs, fallback="allow")
    with pytest.raises(nestvmap.FallbackError, match="NotImplemented"):
        check(per_example, xs)


def overridable(function):
    return torch.overrides.wrap_torch_function(lambda *args: args[:1])(function)


def test_a_write_through_a_registered_view_reaches_its_base():
    front = overridable(lambda x: x[:, :2])
    nestvmap.register_rule(front)(lambda in_dims, x: x.narrow(2, 0, 2))
    check(lambda x: front(x) * 2, batch(LENGTHS, 3))
    check(lambda x: (front(x).mul_(2), x + 0), batch(LENGTHS, 3), fallback="allow")


def test_a_rule_takes_a_shape_and_returns_a_nested_tensor():
    op = overridable(lambda x, shape: x * shape[1])
    nestvmap.register_rule(op)(lambda in_dims, x, shape: x.to_nested() * shape[1])
    check(lambda x: op(x, x.shape) + x, batch(LENGTHS, 3))


@pytest.mark.parametrize(
    ("rule", "reason"),
    [(lambda in_dims, x: None, "returned None"), (lambda in_dims, x: (x, 0), "of type int")],
)
def test_a_rule_that_returns_no_batch_leaves_the_call_to_the_fallback(rule, reason):
    op = overridable(lambda x: x.clone())
    nestvmap.register_rule(op)(rule)
    check(lambda x: op(x), batch(LENGTHS), fallback="allow")
    with pytest.raises(nestvmap.FallbackError, match=reason):
        check(lambda x: op(x), batch(LENGTHS))


def test_a_rule_that_could_never_run_is_refused():
    class Double(torch.autograd.Function):
        pass

    for op in (lambda x: x * 2, Double, Double.apply, torch.nn.ReLU()):
        with pytest.raises(TypeError, match="custom_op"):
            nestvmap.register_rule(op)
    for op in (torch.sin, torch.Tensor.sin, torch.nn.functional.max_pool1d, torch.ops.aten.sin):
        nestvmap.register_rule(op)


@pytest.mark.parametrize(
    "f",
    [
        lambda d: d["x"] * torch.ones(3, requires_grad=True),
        lambda d: d["x"].detach().requires_grad_().sin() + d["x"],
        lambda d: d.update(x=d["x"] * 2) or d["x"],
    ],
)
def test_the_oracle_ignores_what_stays_inside_the_function(f):
    assert_matches_loop(f, [{"x": x} for x in batch(LENGTHS, 3)], fallback="allow")


def test_the_oracle_takes_sparse_gradients_and_any_nested_tensor():
    embedding = torch.nn.Embedding(5, 3, sparse=True)
    assert_matches_loop(embedding, batch(LENGTHS, dtype=torch.int64), fallback="allow")
    late = torch.nested.nested_tensor_from_jagged(torch.randn(9, 3), torch.tensor([2, 3, 3, 7]))
    check(lambda x: x.cumsum(0), late)
    with pytest.raises(AssertionError, match="example 0: the gradient for `x`"):
        check(lambda x: x if not is_batched(x) else 2 * x - x.detach(), late)


@pytest.mark.parametrize("f", [lambda x: x.numpy().sum(), lambda x: torch.special.zeta(x, 2)])
def test_the_oracle_says_when_the_loop_cannot_differentiate(f):
    with pytest.raises(RuntimeError, match=r"plain loop raised.*gradients=False"):
        assert_matches_loop(f, batch(NON_EMPTY))


def test_the_oracle_names_the_first_example_that_differs():
    def wrong_when_batched(change):
        return lambda x: x if not is_batched(x) else change(x, (x.shape[0] == 4) * 1.0)

    xs = batch(NON_EMPTY)
    with pytest.raises(AssertionError, match="example 3: `result`"):
        assert_matches_loop(wrong_when_batched(lambda x, on: x + on), xs)
    with pytest.raises(AssertionError, match="example 3: the gradient for `x`"):
        assert_matches_loop(wrong_when_batched(lambda x, on: x + on * (x - x.detach())), xs)
    large = [torch.tensor([1e3, 0.0, 0.0, 0.0][:n]) for n in (1, 2, 3, 4)]
    off = wrong_when_batched(lambda x, on: x + on / 100)
    with pytest.raises(AssertionError, match="example 3"):  # a name does not widen the tolerance
        assert_matches_loop(lambda x: {"gradient": off(x)}, large)
    w = torch.zeros((), requires_grad=True)
    with pytest.raises(AssertionError, match="gradient for a shared tensor"):
        assert_matches_loop(wrong_when_batched(lambda x, on: x + w), xs)


def test_strategies_shrink():
    quick = settings(database=None, derandomize=True)
    found = find(strategies.batches((None, 2)), lambda xs: len(xs[-1]) > len(xs[0]), settings=quick)
    assert [x.tolist() for x in found] == [[], [[1, 2]]]


@pytest.mark.parametrize(
    ("shape", "count"),
    [(([1, 2], [1, 2, 3]), None), (([1, 2],), 3), ((-1, 4), None), ((strategies.lengths(),), 2)],
)
def test_strategies_refuse_a_shape_that_does_not_fit(shape, count):
    with pytest.raises(ValueError, match=r"^each"):
        find(strategies.batches(shape, count=count), bool, settings=settings(database=None))


def test_the_oracle_lets_a_function_write_to_a_jagged_input_and_save_it():
    xs = nestvmap.jagged([torch.randn(n, 2) for n in (2, 1, 3)])
    nestvmap.testing.assert_matches_loop(lambda x: x.mul_(2).sin(), xs)
