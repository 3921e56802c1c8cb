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
from nestvmap.nested import pack


@every_layout
def test_pack_keeps_examples_and_gradients(shapes):
    xs = examples(shapes, requires_grad=True)
    batch = pack(xs)
    assert_holds(batch, xs)
    assert batch.ragged_dims == tuple(d + 1 for d, n in enumerate(zip(*shapes)) if len(set(n)) > 1)
    assert_same_gradients(batch.unbind(), xs, xs)


@every_layout
def test_items_need_not_be_contiguous(shapes):
    xs = [
        x[..., 0].permute(*range(x.ndim - 2, -1, -1))
        for x in examples([(*s[::-1], 2) for s in shapes])
    ]
    assert_holds(pack(xs), xs)


@pytest.mark.parametrize("odd", [(3, 5), (7, 5), (0, 5), (6, 2), (4, 3)])
@pytest.mark.parametrize("position", [0, 1, 13, 39])
def test_one_odd_example_anywhere_is_noticed(odd, position):
    xs = sequences([3 + i % 3 for i in range(40)], 4)
    equal = sequences([3] * 40, 4)
    xs[position] = equal[position] = torch.randn(odd, dtype=torch.float64)
    assert_holds(pack(xs), xs)
    assert jagged(equal).shape == pack(equal).shape
    torch.testing.assert_close(list(pack(equal)), equal)


def test_equal_shapes_stack_unless_declared():
    xs = sequences([3, 3], 4)
    assert torch.equal(pack(xs), torch.stack(xs))
    assert torch.equal(pack([torch.tensor(1), torch.tensor(2)]), torch.tensor([1, 2]))
    assert jagged(xs).ragged_dims == (1,)
    for declared, dims in [(2, (2,)), (-1, (2,)), ((2, 1), (1, 2)), ([1], (1,))]:
        batch = pack(xs, ragged_dims=declared)
        assert batch.ragged_dims == dims
        assert_holds(batch, xs)


@pytest.mark.parametrize("ragged_dims", [1, 2, (1, 2)])
def test_a_single_example_is_copied_too(ragged_dims):
    x = torch.randn(2, 3)
    assert not shares_memory(pack([x], ragged_dims=ragged_dims).values(), x)


@pytest.mark.parametrize("ragged_dims", [None, 1])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (torch.ones(5), r"`xs` mixes ranks: example 7 has shape \(5,\)"),
        (torch.ones(0), r"`xs` mixes ranks: example 7 has shape \(0,\)"),
        (torch.ones(5, 4).half(), r"`xs` mixes dtypes: example 7, of shape \(5, 4\).*float16"),
        (torch.ones(5, 4, device="meta"), r"`xs` mixes devices: example 7, of shape \(5, 4\)"),
    ],
)
def test_a_bad_example_is_named(bad, message, ragged_dims):
    xs = [torch.ones(n, 4) for n in range(1, 20)]
    xs[7] = bad
    with pytest.raises(RaggedShapeError, match=message):
        pack(xs, "xs", ragged_dims)


@pytest.mark.parametrize("shape", [(), (2,)])
@pytest.mark.parametrize("change", ["meta", torch.float64])
def test_equal_shapes_are_checked_too(shape, change):
    with pytest.raises(RaggedShapeError, match="example 1, of shape"):
        pack([torch.ones(shape), torch.ones(shape).to(change)])


def test_other_bad_lists():
    xs = examples([(2, 3), (2, 3), (4, 5)])
    with pytest.raises(RaggedShapeError, match="`xs` is empty"):
        pack([], "xs")
    with pytest.raises(TypeError, match="example 1 is a str"):
        pack([xs[0], "word", xs[2]])
    with pytest.raises(RaggedShapeError, match=r"differs in dim 2 .* example 2 has shape \(4, 5\)"):
        jagged(xs, 1)
    for dims in (0, 3, -3, (1, 1)):
        with pytest.raises(RaggedShapeError, match="counting the batch as dim 0"):
            jagged(xs, dims)
    with pytest.raises(RaggedShapeError, match="at least one ragged dim"):
        jagged(xs[:2], ())
    with pytest.raises(RaggedShapeError, match="no dim to be ragged in"):
        jagged([1, 2, 3])
    for rows in ([[1], [2, 3]], [[], [1]]):
        with pytest.raises(RaggedShapeError, match="Example 1 of `data` is not a tensor"):
            jagged([[[1]], rows])
    with pytest.raises(TypeError, match="not a dict"):
        jagged({"x": xs})


def test_lists_of_numbers_share_a_dtype():
    assert_holds(jagged([[], [1, 2], [3]]), [torch.tensor(x).long() for x in ([], [1, 2], [3])])
    assert_holds(jagged([[1, 2], [0.5]]), [torch.tensor([1.0, 2.0]), torch.tensor([0.5])])
    assert_holds(jagged([[[1, 2]], []]), [torch.tensor([[1, 2]]), torch.empty(0, 2).long()])
    assert_holds(jagged([[], []]), [torch.empty(0)] * 2)


def test_numpy_arrays():
    frozen = np.arange(4.0)
    frozen.flags.writeable = False
    arrays = [np.arange(3.0)[::-1], frozen, np.empty(0)]
    expected = [torch.tensor(x.tolist(), dtype=torch.float64) for x in arrays]
    assert_holds(jagged(arrays), expected)
    assert_holds(jagged(np.array(arrays, dtype=object)), expected)
    assert_holds(jagged(np.ones((2, 3))), torch.ones(2, 3).double())
    with pytest.raises(RaggedShapeError, match="mixes dtypes"):
        jagged([np.ones(2), np.ones(3, dtype=np.float32)])


def test_dense_batches_and_redeclared_dims():
    dense = torch.randn(2, 3, 4)
    assert shares_memory(jagged(dense).values(), dense)
    for dims in [(1,), (2,), (1, 2)]:
        for data in (dense, jagged(dense), jagged(dense, (1, 2))):
            batch = jagged(data, dims)
            assert batch.ragged_dims == dims
            assert_holds(batch, dense)
    assert isinstance(jagged(x for x in dense), Jagged)


@every_layout
def test_lengths_stay_on_the_host(shapes):
    with torch.device("meta"):
        batch = pack([torch.empty(s) for s in shapes])
        assert batch._rows.lengths.is_cpu
        assert batch.offsets().is_meta
        assert [x.shape for x in batch[[3, 0]]] == [shapes[3], shapes[0]]
        assert [x.shape for x in Jagged.cat([batch[1:], batch])] == shapes[1:] + shapes


@every_layout
def test_unbind_has_one_backward_node_for_the_buffer(shapes):
    batch = pack(examples(shapes))
    batch.values().requires_grad_()
    splits = set()
    for x in batch.unbind():
        node = x.grad_fn
        while "Split" not in node.name():
            node = node.next_functions[0][0]
        splits.add(node)
    assert len(splits) == 1
