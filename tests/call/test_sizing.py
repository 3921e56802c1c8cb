"""Passes size themselves, with no option, no warning and the same results."""

import pytest
import torch
from layouts import each
from support import Probe, batch, check
from torch.testing import assert_close

import nestvmap
from nestvmap import explain, vmap
from nestvmap.batching import budget
from nestvmap.batching.tensor import is_batched
from nestvmap.call import outputs
from nestvmap.nested import heap

pytestmark = pytest.mark.filterwarnings("error::nestvmap.PerformanceWarning")
MANY = (3, 9, 1, 0, 7, 5) * 10
WIDE = torch.randn(2, 100, requires_grad=True)
GROWING = {
    "wider": lambda x: (x @ WIDE).sin().sum(0),
    "pairs": lambda x: (x[:, None] - x).repeat(1, 1, 8).square().sum(0),
    "fixed": lambda x: (x.sum() * WIDE[:, :12]).cos().sum(1),
    "gradients": lambda x: torch.func.grad(lambda w: (x @ w).sin().sum())(WIDE).norm(),
    "written": lambda x: (x.mul_(2) @ WIDE).sum(1),
}


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr(budget, "bytes_for", lambda device: 2000)


@each(GROWING)
def test_a_large_result_drops_examples(f):
    check(f, batch(MANY, 2), split="warn")
    with torch.no_grad():
        reports = [explain(f)(batch(MANY, 2)) for _ in range(2)]
    assert reports[0].passes == reports[1].passes > 1 and not reports[0].splits
    assert "memory budget" in str(reports[0])


def test_the_largest_buffer_does_not_grow_with_the_batch():
    def largest(copies):
        sizes = Probe()
        vmap(lambda x: (sizes((y := x.sin()).packed.numel()), y.sum())[1])(batch(MANY * copies, 4))
        return max(sizes.seen)

    assert largest(8) <= 1.25 * 2000 / 4


@pytest.mark.parametrize("container", [list, nestvmap.jagged])
def test_large_examples_run_alone_and_keep_their_ragged_dims(container):
    xs, kinds = batch((2**18, 2**18 + 1, 2**18 + 2), 2), Probe()
    out = vmap(lambda x: (kinds(is_batched(x)), x[:5])[1], fallback="error")(container(xs))
    assert kinds.seen[1:] == [False] * 2 and isinstance(out, nestvmap.Jagged)
    assert_close(list(out), [x[:5] for x in xs])


def large(*first):
    """Examples that run singly after a pass of the first, where the last is the longest."""
    return [torch.ones(n, 8) for n in (*first, 300, 301, 900)]


def test_an_example_that_is_not_watched_raises_once_and_is_named():
    def f(x):
        try:
            return x.view(-1, 16).sum()
        except RuntimeError:
            errors.append(len(x))
            raise

    errors = []
    with pytest.raises(nestvmap.RaggedShapeError, match=r"example 2 of 4, .* \(301, 8\)"):
        vmap(f)(large(298))
    assert errors == [301]


def test_the_same_draw_in_a_handler_that_only_later_large_examples_reach():
    def f(x):
        try:
            return x.view(-1, 4).sum()
        except RuntimeError:
            return torch.rand(())

    out = vmap(f, randomness="same")([torch.ones(n, 2) for n in (3000, 3001, 3003)])
    assert out[1] == out[2]


def test_a_large_list_that_is_no_batch():
    with pytest.raises(nestvmap.RaggedShapeError, match="example 1"):
        vmap(torch.sin)([torch.ones(2**19), torch.ones(2, 2)])


def test_split_error_means_one_pass():
    assert explain(GROWING["wider"], split="error")(batch(MANY, 2)).passes == 1


def test_progress(capsys):
    vmap(GROWING["wider"], progress=True)(batch(MANY, 2))
    assert "60/60" in capsys.readouterr().err


def kinds_seen(f, xs):
    kinds = Probe()
    with torch.no_grad():
        out = vmap(lambda x: (kinds(not is_batched(x)), f(x))[1])(xs)
        assert_close(list(out), [f(x) for x in xs])
    return kinds.seen


def test_shared_weights_keep_larger_examples_batched():
    xs, weight = batch((7, 8, 9) * 8, 8), torch.randn(8, 8)
    assert any(kinds_seen(torch.sin, xs))
    assert not any(kinds_seen(lambda x: x @ weight @ weight @ weight, xs)[1:])


def test_examples_run_alone_once_rules_call_their_ops_on_each(monkeypatch):
    monkeypatch.setattr(budget, "bytes_for", lambda device: 2**20)
    xs = [torch.randn(3, 20 + i % 7, 30 + i % 5) for i in range(400)]
    first, *rest = kinds_seen(lambda x: x.flip(1), xs)
    assert not first and all(rest)
    assert not any(kinds_seen(torch.sin, xs))


@pytest.mark.parametrize("f", [torch.sin, lambda x: x[:2, :3] * 2, lambda x: x.mT.sum(1)])
def test_large_results_of_passes_and_of_single_examples_are_joined(f, monkeypatch):
    monkeypatch.setattr(outputs, "LARGE_RESULTS", 0)
    monkeypatch.setattr(heap, "ALWAYS_FRESH", 2**21)
    shapes = [(2, 3)] * 40 + [(600, 500), (500, 600)] + [(3, 4)] * 40
    xs = [torch.randn(shape) for shape in shapes]
    assert any(kinds_seen(f, xs))
    check(f, xs[38:44], split="warn")


def test_a_large_shared_part_counts_for_every_example():
    prefix = torch.randn(40, 1)
    first, *rest = kinds_seen(lambda x: torch.cat([prefix, x]).sum(), batch((1, 2, 1, 4) * 20, 1))
    assert not first and all(rest)
