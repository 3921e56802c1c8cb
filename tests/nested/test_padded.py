import pytest
import torch
from nested.batches import assert_holds, assert_same_gradients, every_layout, examples, sequences

from nestvmap import Jagged, RaggedShapeError, jagged


def pad_by_loop(xs, fill, shape=None):
    shape = shape or [max(n) for n in zip(*[x.shape for x in xs])]
    out = xs[0].new_full((len(xs), *shape), fill)
    for i, x in enumerate(xs):
        out[(i, *map(slice, x.shape))] = x
    return out


@every_layout
@pytest.mark.parametrize("swap", [False, True])
def test_to_padded_and_mask(shapes, swap):
    inputs = xs = examples(shapes, requires_grad=True)
    batch = jagged(xs)
    if swap:
        batch, xs = batch.transpose(1, -1), [x.transpose(0, -1) for x in xs]
    padded, expected = batch.to_padded(-7), pad_by_loop(xs, -7)
    assert torch.equal(padded, expected)
    assert padded.is_contiguous()
    assert_same_gradients([padded], [expected], inputs)
    ones = [torch.ones([x.shape[d - 1] for d in batch.ragged_dims], dtype=torch.bool) for x in xs]
    assert torch.equal(batch.mask(), pad_by_loop(ones, False))
    assert torch.equal(batch.mask(10), pad_by_loop(ones, False, [10] * ones[0].ndim))
    shape = [10 + d for d in range(xs[0].ndim)]
    assert torch.equal(batch.to_padded(2, (len(xs), *shape)), pad_by_loop(xs, 2, shape))
    assert torch.equal(batch.to_padded(-7, [-1] * padded.ndim), expected)


def test_size_never_cuts():
    batch = jagged(sequences([2, 5], 3))
    assert batch.to_padded(size=5).shape == (2, 5, 3)
    for size in (4, (2, 4, 3)):
        for method in (batch.to_padded, batch.mask):
            with pytest.raises(RaggedShapeError, match=r"lengths\[1\] is 5, but .* only 4"):
                method(size=size)
    for size in [(2, 5), (3, 5, 3), (2, 5, 2)]:
        with pytest.raises(RaggedShapeError, match=r"must hold a batch of shape \(2, j1, 3\)"):
            batch.to_padded(size=size)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.uint8, torch.float32])
def test_from_padded_with_left_right_and_scattered_padding(dtype):
    mask = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 1], [1, 0, 1, 0], [0, 0, 0, 0], [1, 1, 1, 1]]) > 0
    padded = torch.randn(5, 4, 3).masked_fill(~mask[..., None], torch.nan).requires_grad_()
    batch = Jagged.from_padded(padded, mask=mask.to(dtype))
    expected = [x[keep] for x, keep in zip(padded, mask)]
    assert_holds(batch, expected)
    assert_same_gradients(batch.unbind(), expected, [padded])


def test_from_padded_with_lengths():
    padded = torch.randn(4, 3, 2, requires_grad=True)
    batch = Jagged.from_padded(padded.transpose(0, 1), [4, 0, 1])
    expected = [padded[:n, i] for i, n in enumerate([4, 0, 1])]
    assert_holds(batch, expected)
    assert_same_gradients(batch.unbind(), expected, [padded])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": [1, 4]}, r"lengths\[1\] is 4, but the padded length is only 3"),
        ({"lengths": [-1, 2]}, r"lengths\[0\] is -1"),
        ({"lengths": [1]}, r"1 lengths, but `padded` has shape \(2, 3, 5\)"),
        ({"mask": torch.ones(3, 2)}, r"`mask` has shape \(3, 2\).*needs a mask of \(2, 3\)"),
        ({"mask": [[1, 1, 0], [1, 2, 2]]}, r"mask\[1, 1\] is 2"),
        ({"mask": [[0, 0, -torch.inf], [0, 0, 0]]}, r"mask\[0, 2\] is -inf"),
    ],
)
def test_bad_padded_batches(options, message):
    with pytest.raises(RaggedShapeError, match=message):
        Jagged.from_padded(torch.ones(2, 3, 5), **options)


@pytest.mark.parametrize("options", [{}, {"lengths": [1], "mask": [[1]]}])
def test_from_padded_needs_one_description(options):
    with pytest.raises(TypeError, match="either `lengths` or `mask`"):
        Jagged.from_padded(torch.ones(1, 1), **options)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64, torch.float8_e5m2])
@pytest.mark.parametrize("width", [1, 2])
def test_dtypes_that_torch_cannot_write_by_index(dtype, width):
    batch = jagged([torch.full((1, width), 3), torch.full((2, 2), 4)])
    padded = batch.to(dtype).to_padded(7)
    assert padded.dtype == dtype and padded.long().equal(batch.to_padded(7))


def test_padding_is_a_number():
    with pytest.raises(TypeError, match="`padding` must be a number, not a Tensor"):
        jagged([torch.ones(1), torch.ones(2)]).to_padded(torch.zeros(1))
