from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from support import LENGTHS, NON_EMPTY, OTHER, batch, check
from torch.utils.checkpoint import checkpoint

import nestvmap
from nestvmap.batching.rules.nn import layers
from nestvmap.kernels import thresholds


def shared(*shape):
    return torch.randn(shape, requires_grad=True)


@pytest.mark.parametrize("dims", [(LENGTHS, 3), (1, LENGTHS, 3), (LENGTHS, OTHER, 3), (3,)])
def test_linear(dims):
    w, b = shared(2, 3), shared(2)

    def f(x, own_w, own_b):
        return (
            F.linear(x, w, b),
            F.linear(x, w[0]),
            F.linear(x, own_w, b),
            F.linear(x, weight=w, bias=own_b),
            F.linear(w, own_w, own_b),
        )

    check(f, batch(*dims), batch(2, 3), batch(2))


@pytest.mark.parametrize("dims", [((2, 0, 1), 3), (1, (2, 0, 1), 3), (3,)])
@pytest.mark.parametrize("bias", [None, (), (1,), (2,)])
def test_linear_of_a_few_rows_is_computed_transposed(dims, bias, monkeypatch):
    monkeypatch.setattr(thresholds, "copies_weights", lambda: True)
    monkeypatch.setattr(thresholds.CPU, "thin_after_bytes", 0)
    monkeypatch.setattr(thresholds.CPU, "thin_weight_elements", 0)
    w, b = shared(2, 3), None if bias is None else shared(*bias)
    monkeypatch.setattr(layers, "_transposed_linear", spy := Mock(wraps=layers._transposed_linear))
    with torch.no_grad():
        check(lambda x: F.linear(x, w, b).relu_(), batch(*dims), gradients=False)
    assert spy.called == w.is_cpu


def test_a_checkpoint_recomputes_each_linear_as_it_first_ran(monkeypatch):
    monkeypatch.setattr(thresholds, "copies_weights", lambda: True)
    monkeypatch.setattr(thresholds.CPU, "thin_after_bytes", 50)  # from the second layer on
    monkeypatch.setattr(thresholds.CPU, "thin_weight_elements", 0)
    first, second = torch.randn(2, 3, 3)
    both = lambda x: F.linear(F.linear(x, first), second)
    check(lambda x: checkpoint(both, x, use_reentrant=False), batch((2, 0, 1), 3))


def test_linear_with_ragged_weights():
    check(F.linear, batch(LENGTHS, 3), batch(OTHER, 3), batch(OTHER))
    check(F.linear, batch(2, LENGTHS), batch(3, LENGTHS), batch(3))


@pytest.mark.parametrize("dims", [(LENGTHS,), (2, LENGTHS), (LENGTHS, OTHER), (4,), ()])
@pytest.mark.parametrize(
    "options", [{}, {"padding_idx": 1}, {"padding_idx": -3, "scale_grad_by_freq": True}]
)
def test_embedding(dims, options):
    table = shared(5, 3)

    def f(ids, own):
        return F.embedding(ids, table, **options), F.embedding(ids, own, **options)

    check(f, batch(*dims, dtype=torch.int64), batch(5, 3))


def test_embedding_with_a_ragged_table():
    def f(ids, table):
        return F.embedding(ids, table, padding_idx=-1), F.embedding(torch.tensor([0, 4]), table)

    check(f, batch(LENGTHS, dtype=torch.int32), batch((5, 6, 5, 9, 5, 7, 5), 3))


@pytest.mark.parametrize("bad", [-1, 3])
@pytest.mark.parametrize("tables", [torch.randn(2, 3, 2), [torch.randn(3, 2), torch.randn(4, 2)]])
def test_an_id_out_of_range_raises(bad, tables):
    with pytest.raises(IndexError):
        nestvmap.vmap(F.embedding)([torch.tensor([0, bad]), torch.tensor([1])], tables)


def test_sparse_gradient_of_a_shared_table():
    layer, ids = torch.nn.Embedding(5, 3, sparse=True), batch(OTHER, dtype=torch.int64)
    out = nestvmap.vmap(layer, fallback="error")(ids).values()
    (got,) = torch.autograd.grad(out.sum(), layer.weight)
    (want,) = torch.autograd.grad(sum(layer(x).sum() for x in ids), layer.weight)
    assert got.is_sparse
    torch.testing.assert_close(got.to_dense(), want.to_dense())


@pytest.mark.parametrize("dims", [(LENGTHS, 3), (2, 3, LENGTHS), (OTHER, 3, NON_EMPTY, 2), (2, 3)])
def test_prelu(dims):
    w = shared(3)

    def f(x, own):
        return [F.prelu(x, slope) for slope in (w, w[:1], w[0], own, own[:1])]

    check(f, batch(*dims), batch(3))


def test_per_example_gradients():
    model = torch.nn.Sequential(
        torch.nn.Embedding(5, 4, padding_idx=0),
        torch.nn.LayerNorm(4),
        torch.nn.Linear(4, 3),
        torch.nn.RMSNorm(3),
        torch.nn.PReLU(3),
    )
    parameters = {name: p.detach() for name, p in model.named_parameters()}

    def loss(parameters, ids):
        return torch.func.functional_call(model, parameters, (ids,)).sin().sum()

    check(lambda ids: torch.func.grad(loss)(parameters, ids), batch(NON_EMPTY, dtype=torch.int64))


@pytest.mark.parametrize("options", [{"padding_idx": 1}, {"scale_grad_by_freq": True}])
def test_embedding_options_leave_tangents_alone(options):
    def f(ids, table, tangent):
        return torch.func.jvp(lambda w: F.embedding(ids, w, **options), (table,), (tangent,))

    check(f, batch(NON_EMPTY, dtype=torch.int64), batch(5, 2), batch(5, 2), gradients=False)


def test_gradients_of_a_large_table():
    table = torch.randn(700, 64)
    grad = torch.func.grad(lambda t, ids: F.embedding(ids, t, padding_idx=1).pow(3).sum())

    def f(ids):
        second = torch.func.grad(lambda t: grad(t, ids).square().sum())(table)
        return grad(table, ids)[:6], second[:6]

    check(f, batch(NON_EMPTY, 2, dtype=torch.int64))
    check(F.embedding, batch(LENGTHS, dtype=torch.int32), batch(700, 64))


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, w: F.linear(x, w),
        lambda x, w: x @ w.T,
        lambda x, w: w @ x.T,
        lambda x, w: F.embedding((x > 0).long(), w.T),
        lambda x, w: F.conv1d(x.T, w[..., None]),
    ],
)
def test_a_pass_narrows_before_a_wide_result(layer):
    weight, xs = torch.randn(4000, 2), batch((30, 34) * 32, 2)
    with torch.profiler.profile(profile_memory=True) as profile:
        out = nestvmap.vmap(lambda x: layer(x, weight).amax())(xs)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 16 << 20
    torch.testing.assert_close(out, torch.stack([layer(x, weight).amax() for x in xs]))
