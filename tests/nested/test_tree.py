import pytest
import torch
from nested.batches import assert_holds, every_layout, examples, sequences
from torch.utils import _pytree as pytree

from nestvmap import Jagged, RaggedShapeError, jagged


@every_layout
def test_the_values_are_the_only_leaf(shapes):
    xs, ys = examples(shapes), examples(shapes)
    batch = jagged(xs)
    ((path, leaf),), _ = pytree.tree_flatten_with_path(batch)
    assert leaf is batch.values() is pytree.key_get(batch, path)
    assert_holds(pytree.tree_map(torch.add, batch, jagged(ys)), [x + y for x, y in zip(xs, ys)])


def test_structures_are_equal_when_the_lengths_are():
    a, b, c = (pytree.tree_structure(jagged(sequences(n, 2))) for n in ([1, 2], [1, 2], [2, 1]))
    assert a == b != c
    assert hash(a) == hash(b)
    with pytest.raises(ValueError, match="mismatch"):
        pytree.tree_map(torch.add, jagged(sequences([1, 2])), jagged(sequences([2, 1])))


def test_a_leaf_may_change_dtype_device_and_fixed_sizes():
    xs = examples([(4, 2), (4, 3)])
    batch = jagged(xs)
    assert_holds(pytree.tree_map(lambda x: x[:, :3].float(), batch), [x[:3].float() for x in xs])
    assert pytree.tree_map(lambda x: x.to("meta"), batch).offsets().is_meta
    own = torch.ones(5, 4)
    assert pytree.tree_map(lambda x: own, batch).values() is own
    assert not vars(own)


def test_a_leaf_may_be_any_object():
    batch = jagged(sequences([1, 2], 4))
    shapes = pytree.tree_map(lambda x: str(x.shape), batch)
    assert repr(shapes) == "Jagged(values='torch.Size([3, 4])')"
    assert pytree.tree_structure(shapes) == pytree.tree_structure(batch)
    assert_holds(pytree.tree_map(lambda _, x: x, shapes, batch), list(batch))
    with pytest.raises(RaggedShapeError, match="3 rows"):
        pytree.tree_map(lambda _: torch.ones(4, 4), shapes)


@pytest.mark.parametrize("change", [lambda x: x[:2], lambda x: x.sum(), lambda x: x[0]])
def test_a_leaf_that_does_not_fit_is_refused(change):
    with pytest.raises(RaggedShapeError, match="have 3 rows and 2 dims"):
        pytree.tree_map(change, jagged(sequences([1, 2], 3)))


@every_layout
def test_torch_func_differentiates_by_a_batch(shapes):
    xs, ts = examples(shapes), examples(shapes)
    batch, tangent = jagged(xs), jagged(ts)

    def loss(examples):
        return sum(i * x.sin().sum() for i, x in enumerate(examples))

    def sine(batch):
        return jagged([x.sin() for x in batch])

    torch.testing.assert_close(list(torch.func.grad(loss)(batch)), torch.func.grad(loss)(xs))
    expected = [x.cos() * t for x, t in zip(xs, ts)]
    torch.testing.assert_close(list(torch.func.jvp(sine, (batch,), (tangent,))[1]), expected)
    torch.testing.assert_close(list(torch.func.vjp(sine, batch)[1](tangent)[0]), expected)


def test_conversions_work_inside_a_transform_and_their_lengths_outlive_it():
    def loss(values, lengths, mask):
        batch = Jagged.from_lengths(values, lengths)[1:][[1, 0]]
        batch = Jagged.from_padded(batch.to_padded(), mask=mask)
        return batch[0].sum() + 2 * batch[1].sum(), batch

    mask = torch.tensor([[1, 1, 0], [1, 0, 0]])
    grad, batch = torch.func.grad(loss, has_aux=True)(torch.ones(6), torch.tensor([1, 2, 3]), mask)
    assert grad.tolist() == [0, 2, 0, 1, 1, 0]
    assert_holds(batch, [torch.ones(2), torch.ones(1)])
