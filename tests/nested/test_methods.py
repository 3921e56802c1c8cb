"""Arithmetic, pointwise methods and reductions on a whole batch."""

import operator

import numpy as np
import pytest
import torch
from nested.batches import assert_holds, assert_same_gradients, every_layout, examples, sequences
from torch.testing import assert_close

from nestvmap import Jagged, RaggedShapeError, jagged
from nestvmap.call import methods


@every_layout
@pytest.mark.parametrize("op", [operator.sub, operator.truediv, operator.lt, operator.eq])
def test_operators(shapes, op):
    xs, ys = examples(shapes), examples(shapes)
    batch, each = jagged(xs), torch.randn(len(xs), *[1] * xs[0].ndim)
    assert_holds(op(batch, jagged(ys)), list(map(op, xs, ys)))
    assert_holds(op(batch, batch.exp()), [op(x, x.exp()) for x in xs])
    assert_holds(op(np.float64(2), batch), [op(2, x) for x in xs])
    assert_close(list(op(each, batch)), list(map(op, each, xs)))
    for shared in (each[0], each[:1]):
        assert_holds(op(batch, shared), [op(x, each[0]) for x in xs])


def test_every_pointwise_method_is_torchs():
    xs = [x.abs() for x in sequences([2, 0, 3], 4)]
    ran = 0
    for name in set(methods.POINTWISE) - {"cuda"}:
        forms = [lambda x: (), lambda x: (x,), lambda x: (x, 0.5), lambda x: (x > 1, 0.5)]
        for items, form in [(items, f) for items in (xs, [x.long() for x in xs]) for f in forms]:
            try:
                want = [getattr(x, name)(*form(x)) for x in items]
            except (TypeError, RuntimeError):
                continue
            got = getattr(jagged(items), name)(*form(jagged(items)))
            assert_close(list(got), want, equal_nan=True)
            ran += 1
            break
    assert ran == len(methods.POINTWISE) - 1


@pytest.mark.parametrize("name", methods.REDUCTIONS)
def test_reductions(name):
    xs = sequences([2, 5, 3], 4)
    for dim in (1, -1):
        got = getattr(jagged(xs), name)(dim)
        want = [getattr(x, name)(dim - (dim > 0)) for x in xs]
        if isinstance(got, tuple):
            got, want = got.values, [pair.values for pair in want]
        assert_close(list(got), want)
    if name not in ("argmax", "argmin", "logsumexp"):
        assert_close(getattr(jagged(xs), name)(), getattr(torch.cat(xs), name)())


@every_layout
def test_indexing_within_examples(shapes):
    xs = examples(shapes)
    assert_holds(jagged(xs)[:, 1:], [x[1:] for x in xs])
    assert_holds(jagged(xs)[..., :2, None], [x[..., :2, None] for x in xs])


def test_gradients_and_compile():
    f = lambda b, dim: torch.tanh(b - b.mean(dim, keepdim=True)).sum(dim)
    xs = sequences([2, 5, 3], 4, requires_grad=True)
    torch.compiler.reset()
    for g in (f, torch.compile(f, fullgraph=True, backend="eager")):
        assert_same_gradients(list(g(jagged(xs), 1)), [f(x, 0) for x in xs], xs)


@pytest.mark.parametrize(
    "use",
    [
        lambda b: b.sum(axis=1), lambda b: torch.mean(b, axis=-1, keepdims=True),
        lambda b: b.amax(np.int64(1)), lambda b: torch.where(b > 0, 0.0, b),
        lambda b: torch.where(b > 0, 1, 0), lambda b: torch.pow(2, b), lambda b: torch.max(b, -b),
        lambda b: b[...], lambda b: b.sign() == np.ones(4),
    ],
)  # fmt: skip
def test_other_spellings(use):
    xs = [x.detach() for x in sequences([2, 3], 4)]
    assert_close(list(use(jagged(xs))), [torch.as_tensor(use(x[None]))[0] for x in xs])


def test_what_a_tensor_has():
    ids = jagged([[1, 2], [1]])
    assert (ids == 1).tolist() == [[True, False], [True]]
    assert (ids.numel(), ids.size(0), ids.ndim, ids.size()) == (3, 2, 2, ids.shape)
    assert {ids: 1}[ids] and ids != "text" and ids and not ids[:0]
    same = ids
    ids += torch.tensor([[10], [20]])
    ids *= 2
    assert same is ids and ids.tolist() == [[22, 24], [42]]
    leaf = ids.float().requires_grad_()
    (leaf * 2).sum().backward()
    assert leaf.grad.tolist() == [[2, 2], [2]] and not leaf.detach().requires_grad


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda b: b.softmax(1), AttributeError, "vmap"),
        (lambda b: torch.nn.Linear(4, 4)(b), TypeError, "vmap"),
        (lambda b: b[1:, 0], IndexError, "vmap"),
        (lambda b: b[:, [0, 1]], IndexError, "vmap"),
        (lambda b: b[b > 0], IndexError, "vmap"),
        (lambda b: b @ torch.ones(4), TypeError, "vmap"),
        (lambda b: operator.setitem(b, 0, 1), TypeError, "vmap"),
        (lambda b: b.sum(0), RaggedShapeError, "batch dim"),
        (lambda b: b.argmax(), RaggedShapeError, "batch dim"),
        (lambda b: b + b.sum(-1), RaggedShapeError, "dim 0"),
        (lambda b: b + Jagged.from_lengths(b.values(), [3, 2]), RaggedShapeError, "example 0"),
        (lambda b: bool(b == b), RuntimeError, "ambiguous"),
    ],
)
def test_what_it_refuses(use, error, message):
    with pytest.raises(error, match=message):
        use(jagged(sequences([2, 3], 4)))
