import numpy as np
import pytest
import torch
from nested.batches import assert_holds, assert_same_gradients, examples, sequences

from nestvmap import Jagged, RaggedShapeError, jagged


@pytest.mark.parametrize(
    "kind", [list, np.array, torch.tensor, lambda x: torch.tensor(x, dtype=torch.int32)]
)
def test_offsets_and_lengths_of_any_integer_kind(kind):
    values = torch.randn(10, 3, requires_grad=True)
    batch, expected = Jagged.from_offsets(values, kind([2, 5, 5, 9])), values[2:9].split([3, 0, 4])
    assert_holds(batch, expected)
    assert batch.offsets().dtype == batch.lengths().dtype == torch.int64
    assert_same_gradients(batch.unbind(), expected, [values])
    assert_holds(Jagged.from_lengths(values, kind([4, 0, 6])), values.split([4, 0, 6]))


def test_a_batch_is_a_view_of_its_values():
    values = torch.zeros(6, 4)[:, ::2]
    for batch in (Jagged.from_offsets(values, [0, 2, 6]), Jagged.from_lengths(values, [2, 4])):
        values.zero_()
        batch[1].add_(1)
        values[0] = 5
        assert values[:, 0].tolist() == batch.values()[:, 0].tolist() == [5, 0, 1, 1, 1, 1]
    array = np.zeros(3)
    Jagged.from_lengths(array, [1, 2])[1].fill_(1)
    assert array.tolist() == [0, 1, 1]


def test_the_structure_cannot_be_changed_from_outside():
    values, lengths, offsets = torch.arange(5), torch.tensor([2, 3]), torch.tensor([0, 2, 5])
    batches = Jagged.from_lengths(values, lengths), Jagged.from_offsets(values, offsets)
    assert not (vars(values) or vars(lengths) or vars(offsets))
    lengths += 100
    offsets += 100
    for batch in batches:
        batch.lengths().add_(100)
        batch.offsets().add_(100)
        assert_holds(batch, values.split([2, 3]))


def test_a_batch_may_have_no_examples():
    for batch in (
        Jagged.from_offsets(torch.ones(4, 2), [3]),
        Jagged.from_lengths(torch.ones(0, 2), []),
    ):
        assert_holds(batch, [])
        assert (batch.min_length, batch.max_length) == (0, 0)
        assert batch.to_padded().shape == (0, 0, 2)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 4, 3, 6], r"offsets\[2\] is 3 and offsets\[1\] is 4"),
        ([-1, 2], r"offsets\[0\] is -1, which is negative"),
        ([0, 2, 7], r"offsets\[2\] is 7, but `values` has only 6 rows"),
        ([0.0, 2.0], r"integers, not torch.float32: offsets\[0\] is 0.0"),
        ([False, True], "integers, not torch.bool"),
        ([[0, 2]], r"one dim, but has shape \(1, 2\)"),
        ([], "`offsets` is empty"),
    ],
)
def test_bad_offsets(offsets, message):
    with pytest.raises(RaggedShapeError, match=message):
        Jagged.from_offsets(torch.ones(6), offsets)


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([2, 3], "add up to 5, but `values` has 6 rows"),
        ([2, 5, 1], r"add up to 8.*lengths\[1\], which is 5"),
        ([4, -1, 3], r"lengths\[1\] is -1, which is negative"),
        ([2**62] * 4 + [6], r"lengths\[0\] is 4611686018427387904"),
    ],
)
def test_bad_lengths(lengths, message):
    with pytest.raises(RaggedShapeError, match=message):
        Jagged.from_lengths(torch.ones(6), lengths)


def test_bad_values():
    with pytest.raises(RaggedShapeError, match="`values` must have shape"):
        Jagged.from_lengths(torch.tensor(1.0), [1])
    with pytest.raises(TypeError, match="convert it with"):
        Jagged.from_lengths(jagged([[1], [2, 3]]).to_nested(), [1, 1])


def test_extremes_are_lazy_cached_and_survive_views():
    batch = jagged(sequences([3, 1, 5], 4))
    assert not {"min", "max"} & batch._rows._cache.keys()
    assert (batch.min_length, batch.max_length) == (1, 5)
    for view in (batch.view(-1, -1, 2, 2), batch.transpose(1, 2), batch.narrow(2, 1, 2)):
        assert (view._rows._cache["min"], view._rows._cache["max"]) == (1, 5)
    assert (batch[:1].min_length, batch[:1].max_length) == (3, 3)


def test_supplied_extremes_are_checked():
    batch = Jagged.from_offsets(torch.ones(6), [0, 2, 6], min_length=2, max_length=4)
    assert (batch.min_length, batch.max_length) == (2, 4)
    with pytest.raises(RaggedShapeError, match="`max_length` is 3, but example 1 makes it 4"):
        Jagged.from_lengths(torch.ones(6), [2, 4], max_length=3)
    with pytest.raises(RaggedShapeError, match="`min_length` is 3, but example 0 makes it 2"):
        Jagged.from_offsets(torch.ones(6), [0, 2, 6], min_length=3)


def test_offsets_past_32_bits():
    values = torch.ones(1, dtype=torch.uint8).expand(3 * 2**30 + 5)
    batch = Jagged.from_lengths(values, torch.tensor([2**30] * 3 + [5], dtype=torch.int32))
    assert batch.offsets()[-2:].tolist() == [3 * 2**30, 3 * 2**30 + 5]
    for last in (batch[3], batch[2:][1], batch[[3]][0]):
        assert last.tolist() == [1] * 5


def test_reading():
    batch = jagged(sequences(range(10), 4))
    assert repr(batch) == (
        "Jagged(shape=(10, j1, 4), lengths=[0, 1, 2, 3, 4, 5, 6, 7, ...], dtype=torch.float64)"
    )
    assert batch.shape == jagged(sequences(range(10), 4)).shape
    assert batch.shape != jagged(sequences(range(1, 11), 4)).shape
    with pytest.raises(TypeError):
        int(batch.shape[1])
    images = jagged(examples([(3, 2, 4), (3, 5, 1)], requires_grad=True))
    assert repr(images) == (
        "Jagged(shape=(2, 3, j2, j3), j2=[2, 5], j3=[4, 1], "
        "dtype=torch.float64, requires_grad=True)"
    )
    assert images.lengths(-1).tolist() == [4, 1]
    with pytest.raises(RaggedShapeError, match=r"ragged in dims \(2, 3\)"):
        images.lengths()
    with pytest.raises(RaggedShapeError, match="Dim 1 is not ragged"):
        images.lengths(1)


def test_to():
    xs = sequences([2, 3], 4)
    batch = jagged(xs)
    assert batch.to("cpu") is batch
    assert_holds(batch.to(torch.float16), [x.half() for x in xs])
    moved = batch.to("meta")
    assert moved.device == moved.offsets().device == moved.lengths().device == torch.device("meta")
    assert moved.max_length == 3


def test_a_batch_built_in_inference_mode_has_usable_lengths():
    with torch.inference_mode():
        batch = Jagged.from_lengths(torch.ones(3), torch.tensor([1, 2]))
        owners = batch._rows.owners(batch.device)
    weights = torch.ones(2, requires_grad=True)
    weights.index_select(0, owners).sum().backward()
    assert weights.grad.tolist() == [1, 2]
