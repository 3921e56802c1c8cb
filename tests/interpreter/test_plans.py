"""A plan serves any lengths and values, and no call that differs in anything else."""

import dataclasses
import gc
import threading
import weakref

import pytest
import support
import torch
import torch.nn.functional as F
from support import batch

import nestvmap
from nestvmap.batching.plan import like
from nestvmap.batching.registry import RULES, Rule
from nestvmap.interpreter import plans
from nestvmap.testing import assert_matches_loop

A, B = (2, 3, 1), (5, 1, 4, 4)


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    """These tests start with no plans, and each call is made until its shortcuts are in use."""
    for table in ("KNOWN", "RECENT", "MISSES"):
        monkeypatch.setattr(plans, table, {})


def check(f, *args, **options):
    for _ in range(5):
        support.check(f, *args, **options)


def test_a_model_asks_its_rules_only_once(monkeypatch):
    weight = torch.randn(8, 4, requires_grad=True)

    def f(x):
        a, b = F.linear(x[None], weight).view(1, len(x), -1, 4).transpose(1, 2).unbind(1)
        h = F.layer_norm(torch.cat([-a[..., 2:], b[..., :2]], -1).float(), (4,))[0]
        return (F.dropout(h - h.mean(0), 0.1, False).softmax(0) * h).contiguous().amax(0)

    check(f, batch(A, 4))
    monkeypatch.setattr(plans, "rehearse", None)
    monkeypatch.setattr(nestvmap.interpreter.ladder, "climb", None)
    check(f, batch(B, 4))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_equal_constants_of_other_types_or_signs(dtype):
    xs = batch(A, dtype=dtype)
    for k in (1, 1.0, True, 0, 0.0, -0.0, False, float("nan")):
        check(lambda x, k=k: (x + k, torch.copysign(x.float(), k)), xs, gradients=False)
    for eps in (1e-5, 1.0, 0.0):
        check(lambda x, eps=eps: F.layer_norm(x, (3,), eps=eps), batch(A, 3))
    for index in (1, True, [1], (1,)):
        assert_matches_loop(lambda x, i=index: x[None].expand(2, -1)[i], xs, fallback="allow")


def test_one_plan_serves_any_number_that_it_only_hands_on(monkeypatch):
    f = lambda x, k: ((x * k).clamp(-k, max=2.0), x.masked_fill(x > k, k), x - x.mean(0) * k)
    check(f, batch(A, 2), 0.5, in_dims=(0, None))
    monkeypatch.setattr(plans, "rehearse", None)
    monkeypatch.setattr(nestvmap.interpreter.ladder, "climb", None)
    for k in (0.25, -0.0, 3.0):
        check(f, batch(B, 2), k, in_dims=(0, None))


def test_sizes_that_are_equal_by_chance():
    f = lambda x, y: (x[:, None] + y, x.expand(len(y), -1), x.reshape(len(x), -1))
    check(f, batch(A), batch(A))
    check(f, batch(A), batch((4, 1, 2)))
    check(torch.add, batch(A), batch(A))
    check(torch.add, batch(A), batch((1, 3, 6)))


def test_an_operand_that_is_given_twice():
    weight, xs = torch.randn(3), batch(A, 3)
    norm = lambda x, a, b: torch.layer_norm(x, (3,), bias=a, weight=b)
    check(lambda x: (x - x, norm(x, weight, weight)), xs)
    check(lambda x: (x - x.cos(), norm(x, weight, -weight)), xs)


def test_a_tensor_that_is_read_as_a_number():
    for k in (0, 1):
        at = torch.tensor(k)
        check(lambda x, at=at: (x[:, at], x.sum(at), x.unsqueeze(at)), batch(A, 3))


def test_what_a_plan_needs_of_the_lengths_is_checked_each_time():
    for f in (lambda x: x[0], lambda x: x.view(len(x), -1), lambda x: x.amax(0)):
        check(f, batch(A, 2))
        with pytest.raises((IndexError, RuntimeError)):
            nestvmap.vmap(f, fallback="allow")(batch((2, 0, 3), 2))


def test_a_shape_that_changes_in_place():
    check(lambda x: (y := x * 1).sum(-1).sum() + y.t_().sum(-1), batch(A, 3))


def test_the_context_is_not_decided_beforehand():
    weight, xs = torch.randn(3, 3, requires_grad=True), batch(A, 3, dtype=torch.int64)
    f = lambda x: (x / 2).float() @ weight
    check(f, xs)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            assert nestvmap.vmap(f)(xs).dtype == dtype
    with torch.no_grad():
        assert not nestvmap.vmap(f)(xs).requires_grad
    torch.set_default_dtype(torch.float64)
    try:
        check(lambda x: (x / 2 + 1).sum(0), xs)
    finally:
        torch.set_default_dtype(torch.float32)
    check(f, xs)


def test_a_view_from_a_plan_writes_through():
    def f(x):
        y, shape = x * 1, [len(x), 2, 2]
        view = y.view(shape)
        shape[1:] = 4, 1
        view[..., 0].zero_()
        return y.add_(1), view

    for lengths in (A, B):
        check(f, batch(lengths, 4))


def test_a_shared_tensor_that_has_since_been_written_to():
    def f(x):
        y = torch.ones(2)
        before = [x * y for _ in range(4)]
        y += x.sum(0)
        scaled = lambda x: (x + 0) * y
        return before[-1], x * y, nestvmap.cond(x[0, 0] > 0, scaled, torch.neg, (x,))

    xs = [torch.full((n, 2), k) for n, k in zip(B, (1.0, -2.0, 3.0, 4.0))]
    check(f, xs, gradients=False)


def test_a_shared_vector_of_one_element_promotes_as_a_vector():
    wide = torch.ones(1, dtype=torch.float64)
    check(lambda x, y: torch.addcmul(x[:, None], y, wide), batch(A), batch((4, 1, 2)))
    check(
        lambda x, y: (x + wide, x[:, None] * y + wide[None], torch.outer(x, y) + wide),
        batch(A),
        batch(A),
    )


@pytest.mark.filterwarnings("ignore::nestvmap.PerformanceWarning")
def test_a_sparse_tensor_is_not_taken_for_a_dense_one():
    f, xs, mask = lambda x, y: (x[0] * y).to_dense(), batch(A, 3), torch.tensor([2.0, 0.0, 1.0])
    for y in (*[mask] * 5, mask.to_sparse()):
        got = nestvmap.vmap(f, (0, None), fallback="allow", split="allow")(xs, y)
        assert torch.equal(got, torch.stack([f(x, y) for x in xs]))
    got = nestvmap.vmap(lambda x: x[0] * y, fallback="allow", split="allow")(xs)
    assert torch.equal(got[1].to_dense(), xs[1][0] * mask)


def test_another_rule_takes_over(monkeypatch):
    check(torch.sin, batch(A))
    monkeypatch.setitem(RULES, torch.sin, dataclasses.replace(RULES[torch.cos]))
    xs = batch(A)
    assert torch.equal(nestvmap.vmap(torch.sin)(xs)[1], xs[1].cos())


LOOKS = {
    "lengths": lambda x, y: x.dims[0].high,
    "rows": lambda x, y: len(x.packed),
    "examples": lambda x, y: x.run.count,
    "values": lambda x, y: y.item(),
}


@pytest.mark.parametrize("look", LOOKS.values(), ids=LOOKS)
def test_a_rule_that_looks_beyond_the_form_is_asked_each_time(monkeypatch, look):
    rule = Rule(lambda x, y: like(x, torch.mul, look(x, y)), plans=True)
    monkeypatch.setitem(RULES, torch.mul, rule)
    factors = set()
    for lengths in (A, A, A, A, B):
        y = torch.tensor(len(lengths))
        out = nestvmap.vmap(torch.mul, (0, None))([torch.ones(n) for n in lengths], y)
        factors.add(out[0][0].item())
    assert len(factors) == 2


def test_checking_finds_a_plan_that_depends_on_the_context(monkeypatch, rule_failures):
    rule = Rule(lambda x: like(x, torch.sin if torch.is_grad_enabled() else torch.cos), plans=True)
    monkeypatch.setitem(RULES, torch.sin, rule)
    monkeypatch.setattr(plans, "CHECKING", True)
    check(torch.sin, batch(A))
    with torch.no_grad(), pytest.warns(match="its plan gives another result: values"):
        nestvmap.vmap(torch.sin)(batch(B))
    rule_failures.clear()


def test_the_cache_is_bounded_and_keeps_no_tensor(monkeypatch):
    monkeypatch.setattr(plans, "MOST_KEYS", 8)
    weight, xs = torch.randn(3, 3), nestvmap.jagged(batch(A, 3))
    nestvmap.vmap(lambda x, w: [x @ w + k // 5 for k in range(100)], (0, None))(xs, weight)
    assert all(0 < len(table) <= 8 for table in (plans.KNOWN, plans.RECENT, plans.MISSES))
    held = weakref.ref(weight), weakref.ref(xs.values)
    del weight, xs
    gc.collect()
    assert [ref() for ref in held] == [None, None]


def test_threads_share_the_plans(monkeypatch):
    monkeypatch.setattr(plans, "MOST_KEYS", 4)
    f, right = lambda x, k: (x * k + 1).t()[0].sum(0), []

    def work(n):
        xs = batch((n, 1, 3), 2)
        for k in range(12):
            got = nestvmap.vmap(f, (0, None))(xs, k // 4)
            right.append(torch.allclose(got, torch.stack([f(x, k // 4) for x in xs]), atol=1e-4))

    threads = [threading.Thread(target=work, args=(n,)) for n in range(2, 6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert right == [True] * 48
