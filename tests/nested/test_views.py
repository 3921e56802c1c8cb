import itertools

import numpy as np
import pytest
import torch
from nested.batches import (
    assert_holds,
    assert_same_gradients,
    every_layout,
    examples,
    sequences,
    shares_memory,
)

from nestvmap import Jagged, RaggedShapeError, jagged


@every_layout
def test_slices_are_views_of_only_the_examples_kept(shapes):
    xs = examples(shapes, requires_grad=True)
    batch = jagged(xs)
    for start, stop in itertools.product([None, 1, -2, -9, 9], [None, 0, 3, -1]):
        part = batch[start:stop]
        assert_holds(part, xs[start:stop])
        assert part.ragged_dims == batch.ragged_dims
        assert shares_memory(part.values(), batch.values())
    assert_holds(batch.narrow(0, -3, 3)[1:], xs[-2:])
    assert_same_gradients(batch.narrow(0, 1, 3).unbind(), xs[1:4], xs)


@every_layout
def test_index_lists(shapes):
    xs = examples(shapes, requires_grad=True)
    batch = jagged(xs)
    for index in ([3, 0, 0, -2], [1], []):
        for kind in (list, torch.tensor, np.array):
            assert_holds(batch[kind(index)], [xs[i] for i in index])
        assert batch[index].ragged_dims == batch.ragged_dims
    assert_holds(batch[::-2], xs[::-2])
    assert_holds(batch[torch.arange(len(xs)) % 2 == 0], xs[::2])
    assert_same_gradients(batch[[3, 0, 3]].unbind(), [xs[3], xs[0], xs[3]], xs)


def test_one_example():
    xs = sequences([2, 3, 4], 2)
    for index in (1, -2, np.int64(1), torch.tensor(1)):
        assert torch.equal(jagged(xs)[index], xs[1])


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (3, "Example 3 is out of range for a batch of 3"),
        (-4, "Example -4 is out of range"),
        ([0, 5], r"index\[1\] is 5"),
        ([True, False], "2 entries for a batch of 3"),
        ([0.5], "integers or bools"),
        ([[0]], "one dim"),
        (torch.ones(3, dtype=torch.uint8), "uint8"),
        ((0, 1), "takes one index"),
        (True, "takes one index"),
        (torch.tensor(True), "takes one index"),
    ],
)
def test_bad_index(index, message):
    with pytest.raises(IndexError, match=message):
        jagged(sequences([2, 3, 4]))[index]


def test_narrow():
    xs = examples([(4, 2, 6), (4, 3, 6)])
    batch = jagged(xs)
    assert_holds(batch.narrow(1, 1, 2).narrow(-1, -3, 2), [x[1:3, :, 3:5] for x in xs])
    with pytest.raises(RaggedShapeError, match="Dim 2 is ragged"):
        batch.narrow(2, 0, 1)
    for start, length in [(1, 2), (-3, 1), (0, -1)]:
        with pytest.raises(IndexError, match="in a batch of 2"):
            batch.narrow(0, start, length)
    with pytest.raises(IndexError, match="Dim 4 is out of range"):
        batch.narrow(4, 0, 1)


@every_layout
def test_transpose(shapes):
    xs = examples(shapes)
    batch = jagged(xs)
    for a, b in itertools.product(range(len(shapes[0])), repeat=2):
        swapped = batch.transpose(a + 1, b + 1)
        assert_holds(swapped, [x.transpose(a, b) for x in xs])
        assert shares_memory(swapped.values(), batch.values())
    with pytest.raises(RaggedShapeError, match="Dim 0 is the batch"):
        batch.transpose(0, 1)


def test_view_splits_and_merges_fixed_dims():
    xs = sequences([3, 0, 2], 12)
    batch = jagged(xs)
    count, n, _ = batch.shape
    for shape, fixed in [
        ((-1, -1, 12), (12,)),
        ((count, n, 4, 3), (4, 3)),
        ((-1, n, -1, 3), (4, 3)),
        ((-1, -1, 2, -1), (2, 6)),
        ((-1, -1, -1), (12,)),
        ((3, jagged(xs).shape[1], 1, 12), (1, 12)),
    ]:
        for view in (batch.view(*shape), batch.view(shape)):
            assert_holds(view, [x.view(len(x), *fixed) for x in xs])
            assert shares_memory(view.values(), batch.values())
            assert_holds(view.view(-1, -1, 12), xs)
    assert_holds(batch.view(-1, 1, -1, 12), [x[None] for x in xs])


def test_view_with_several_ragged_dims():
    xs = examples([(2, 6, 4), (3, 6, 1)])
    batch, xs = jagged(xs).transpose(1, 3), [x.transpose(0, 2) for x in xs]
    assert_holds(batch.view(-1, -1, 2, -1, batch.shape[3]), [x.unflatten(1, (2, 3)) for x in xs])
    assert_holds(batch.view(-1, -1, 2, 3, -1), [x.unflatten(1, (2, 3)) for x in xs])
    with pytest.raises(RaggedShapeError, match=r"asks for lengths \[2, 3\].*has \[4, 1\]"):
        batch.view(2, batch.shape[3], 6, batch.shape[1])


@pytest.mark.parametrize(
    "shape",
    [(), (3, -1, 12), (-1, -1), (-1, -1, 6), (-1, 12, -1), (-1, 2, -1, 6), (2, 3, 12),
     (-1, -1, -1, -1), (-1, -1, -3, -4), (-1, -1, 5, -1)],
)  # fmt: skip
def test_views_that_would_change_an_example_are_refused(shape):
    with pytest.raises(RaggedShapeError, match=r"Cannot view a batch of shape \(2, j1, 12\)"):
        jagged(sequences([3, 3], 12)).view(*shape)


def test_cat_reconciles_layouts():
    lists = [
        examples(shapes, requires_grad=True)
        for shapes in (
            [(2, 3, 4), (1, 3, 4)],
            [(2, 5, 4), (0, 5, 4)],
            [(2, 3, 1), (2, 3, 6)],
            [(3, 2, 4), (1, 5, 4)],
            [(1, 2, 3), (2, 1, 2)],
        )
    ]
    cases = [(jagged(xs), xs) for xs in lists]
    cases += [(b.transpose(1, 2), [x.transpose(0, 1) for x in xs]) for b, xs in cases[3:]]
    cases.append((cases[0][0][:0], []))
    for (a, xs), (b, ys) in itertools.product(cases, cases[:-1]):
        joined = Jagged.cat([a, b])
        assert_holds(joined, xs + ys)
        assert {*a.ragged_dims, *b.ragged_dims} <= {*joined.ragged_dims}
        assert_same_gradients(joined.unbind(), xs + ys, list(itertools.chain(*lists)))
    assert Jagged.cat([cases[0][0]] * 2).ragged_dims == (1,)


def test_bad_cat():
    batch = jagged(sequences([1, 2], 3))
    for other, what in [
        (batch.to(torch.float32), "dtype"),
        (batch.to("meta"), "device"),
        (batch.view(-1, -1, 3, 1), "rank"),
    ]:
        with pytest.raises(RaggedShapeError, match=f"batch 1 have {what}"):
            Jagged.cat([batch, other])
    with pytest.raises(RaggedShapeError, match="at least one"):
        Jagged.cat([])
    with pytest.raises(TypeError, match="item 1 is a Tensor"):
        Jagged.cat([batch, torch.ones(2, 2, 3)])
