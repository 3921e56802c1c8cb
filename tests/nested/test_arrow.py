import pyarrow as pa
import pytest
import torch
from nested.batches import assert_holds, every_layout, examples

from nestvmap import RaggedShapeError, jagged

ROWS = [[9], [1, 2], [], [3, 4, 5]]


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list, pa.list_view])
def test_sliced_and_chunked_columns(kind):
    column = pa.array(ROWS, kind(pa.int32()))
    for given in (column[1:], pa.chunked_array([column[1:2], column[:0], column[2:]])):
        batch = jagged(given)
        assert batch.tolist() == ROWS[1:] and batch.dtype == torch.int32
        batch.values().zero_()
    assert column.to_pylist() == ROWS and len(jagged(column[:0])) == 0


def test_vectors_and_bools():
    rows = [[[1, 2]], [], [[3, 4], [5, 6]]]
    for inner in (pa.list_(pa.float32(), 2), pa.list_(pa.float32())):
        batch = jagged(pa.array(rows, pa.list_(inner))[1:])
        assert batch.tolist() == rows[1:] and batch.values().shape == (2, 2)
    assert jagged(pa.array([[True], [False, True]])).tolist() == [[True], [False, True]]


@every_layout
def test_there_and_back(shapes):
    xs = examples(shapes, requires_grad=True)
    column = pa.array(jagged(xs))
    assert column.to_pylist() == [x.tolist() for x in xs] == jagged(column).tolist()
    filled = [x for x in xs if x.numel()] or xs
    assert_holds(jagged(pa.array(jagged(filled))), filled)


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        ([[1], None], RaggedShapeError, r"`data\[1\]` is null"),
        ([[[1]], [], [[2], [None]]], RaggedShapeError, r"`data\[2\]\[1\]\[0\]` is null"),
        ([[[1]], [[2, 3], [4]]], RaggedShapeError, r"`data\[1\]\[1\]` has length 1"),
        ([["a"]], TypeError, "lists of numbers"),
        ([1, 2], TypeError, "lists of numbers"),
    ],
)
def test_bad_columns(rows, error, message):
    with pytest.raises(error, match=message):
        jagged(pa.array(rows))


def test_fixed_shape_tensors_keep_their_dims():
    dense = torch.arange(18).view(3, 2, 3)
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(dense.numpy())
    assert jagged(column.slice(1)).tolist() == dense[1:].tolist()
    lists = pa.ListArray.from_arrays([0, 1, 3], column)
    assert jagged(lists).tolist() == [dense[:1].tolist(), dense[1:].tolist()]
    with pytest.raises(TypeError, match="permuted"):
        jagged(pa.FixedShapeTensorArray.from_numpy_ndarray(dense.mT.numpy()))
