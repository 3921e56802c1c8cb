import pytest
import torch
from nested.batches import (
    SHAPES,
    assert_holds,
    assert_same_gradients,
    every_layout,
    examples,
    sequences,
    shares_memory,
)

from nestvmap import Jagged, RaggedShapeError, jagged

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
from_jagged = torch.nested.nested_tensor_from_jagged


@pytest.mark.parametrize("name", ["vectors", "sequences", "ragged last", "ragged in the middle"])
def test_jagged_layout_round_trip_shares_memory(name):
    xs = examples(SHAPES[name], requires_grad=True)
    batch = jagged(xs)
    nested = batch.to_nested()
    back = jagged(nested)
    torch.testing.assert_close(list(nested.unbind()), xs)
    assert_holds(back, xs)
    assert shares_memory(back.values(), batch.values())
    assert_same_gradients(jagged(nested.sin()).unbind(), [x.sin() for x in xs], xs)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_results_combine_with_the_nested_tensor_they_came_from(dtype):
    nested = from_jagged(torch.randn(5, 2), torch.tensor([0, 2, 5], dtype=dtype))
    assert torch.equal((jagged(nested).to_nested() + nested).values(), 2 * nested.values())
    batch = jagged(sequences([1, 2], 3))
    assert torch.equal((batch.to_nested() + batch.to_nested()).values(), 2 * batch.values())
    assert batch.to_nested().to_padded_tensor(0).shape == (2, 2, 3)


def test_a_write_to_a_nested_tensors_offsets_does_not_reach_the_batch():
    offsets = torch.tensor([0, 2, 5])
    batch = jagged(from_jagged(torch.randn(5, 2), offsets))
    for _ in range(2):  # the caller's offsets, then the copy that `to_nested` hands out
        offsets[1] = 4
        offsets = batch.to_nested().offsets()
        assert offsets.tolist() == [0, 2, 5]
        assert batch.to_nested().offsets() is offsets


def test_jagged_layout_with_a_late_start_or_transposed():
    values = torch.randn(9, 2, 3, requires_grad=True)
    nested = from_jagged(values, torch.tensor([2, 3, 7])).transpose(1, 2)
    batch, expected = jagged(nested), [x.transpose(0, 1) for x in (values[2:3], values[3:7])]
    assert_holds(batch, expected)
    assert_holds(jagged(batch.to_nested()), expected)
    assert shares_memory(batch.values(), values)
    assert_same_gradients(batch.unbind(), expected, [values])


def test_jagged_layout_with_holes():
    dense = torch.randn(3, 5, 2, requires_grad=True)
    starts, lengths = torch.tensor([1, 0, 3]), torch.tensor([3, 0, 2])
    nested = torch.nested.narrow(dense, 1, starts, lengths, layout=torch.jagged)
    expected = [x[a : a + n] for x, a, n in zip(dense, starts, lengths)]
    assert_holds(jagged(nested), expected)
    assert_holds(jagged(nested.transpose(1, 2)), [x.T for x in expected])
    assert_same_gradients(jagged(nested).unbind(), expected, [dense])


def test_lengths_that_leave_no_holes_need_no_copy():
    values = torch.randn(9, 2)
    batch = jagged(from_jagged(values, torch.tensor([1, 0, 3, 9]), torch.tensor([2, 0, 4])))
    assert_holds(batch, values[1:7].split([2, 0, 4]))
    assert shares_memory(batch.values(), values)


def test_nested_tensors_are_not_trusted():
    with pytest.raises(RaggedShapeError, match=r"offsets\[2\] is 9"):
        jagged(from_jagged(torch.ones(5), torch.tensor([0, 2, 9])))
    with pytest.raises(RaggedShapeError, match=r"offsets\[1\] is 2 and lengths\[1\] is 4"):
        jagged(from_jagged(torch.ones(5), torch.tensor([0, 2, 5]), torch.tensor([1, 4])))
    assert (
        jagged(from_jagged(torch.ones(5), torch.tensor([0, 2, 5]), max_seqlen=64)).max_length == 3
    )


@every_layout
def test_from_the_strided_layout(shapes):
    xs = examples(shapes, requires_grad=True)
    nested = torch.nested.as_nested_tensor(xs)
    cases = [(nested, xs)]
    if nested.ndim > 2:
        cases.append((nested.transpose(1, -1), [x.transpose(0, -1) for x in xs]))
    for tensor, expected in cases:
        batch = jagged(tensor)
        assert_holds(batch, expected)
        assert_same_gradients(batch.unbind(), expected, xs)
        if jagged(xs).ragged_dims == tuple(range(1, len(batch.ragged_dims) + 1)):
            assert shares_memory(batch.values(), nested.values())


@every_layout
@pytest.mark.parametrize("swap", [False, True])
def test_to_the_strided_layout(shapes, swap):
    inputs = xs = examples(shapes, requires_grad=True)
    batch = jagged(xs)
    if swap:
        batch, xs = batch.transpose(1, -1), [x.transpose(0, -1) for x in xs]
    nested = batch.to_nested(torch.strided)
    torch.testing.assert_close(list(nested.unbind()), xs)
    assert_same_gradients(nested.unbind(), xs, inputs)
    if nested.ndim > 2:
        swapped = nested.transpose(1, -1).contiguous()
        assert_same_gradients(swapped.unbind(), [x.transpose(0, -1) for x in xs], inputs)
    if batch.values().is_contiguous():
        assert shares_memory(nested.values(), batch.values())


def test_a_write_after_converting_to_the_strided_layout_cannot_scramble_gradients():
    batch = jagged(sequences([2, 3], 4, requires_grad=True))
    nested = batch.to_nested(torch.strided)
    batch.values().mul_(2)
    with pytest.raises(RuntimeError, match="modified inplace"):
        nested.transpose(1, 2)


def test_parts_of_a_batch_in_the_strided_layout():
    xs = sequences([2, 3, 1], 4)
    nested = torch.nested.nested_tensor(xs)
    assert_holds(jagged(nested.narrow(0, 0, 2)), xs[:2])
    assert_holds(jagged(nested.narrow(0, 1, 2)), xs[1:])
    assert_holds(jagged(nested.chunk(2, -1)[1]), [x[:, 2:] for x in xs])
    for part in (slice(1, None), slice(2)):
        out = jagged(xs)[part].to_nested(torch.strided)
        torch.testing.assert_close(list(out.unbind()), xs[part])
        torch.testing.assert_close(list((out * 2).unbind()), [2 * x for x in xs[part]])
        assert torch.equal(out.to_padded_tensor(0), jagged(xs[part]).to_padded())
        assert_holds(jagged(out), xs[part])
    assert jagged(torch.nested.nested_tensor(sequences([2, 2], 4))).ragged_dims == (1,)
    assert jagged(nested, (1, 2)).ragged_dims == (1, 2)


def test_what_a_layout_cannot_hold():
    with pytest.raises(RaggedShapeError, match=r"dims \(1, 2\). Use to_nested\(torch.strided\)"):
        jagged(examples(SHAPES["channels last"])).to_nested()
    with pytest.raises(ValueError, match="`layout` must be"):
        Jagged.from_lengths(torch.ones(1), [1]).to_nested(torch.sparse_coo)
    with pytest.raises(RaggedShapeError, match="no examples"):
        jagged(torch.nested.nested_tensor([]))
