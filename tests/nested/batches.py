"""Lists of examples for the container's tests, and comparisons with them."""

import pytest
import torch

SHAPES = {
    "vectors": [(3,), (0,), (1,), (7,)],
    "sequences": [(3, 4), (0, 4), (1, 4), (9, 4), (3, 4)],
    "ragged last": [(2, 3), (2, 0), (2, 1), (2, 5)],
    "ragged in the middle": [(2, 3, 4), (2, 1, 4), (2, 0, 4), (2, 6, 4)],
    "channels last": [(2, 3, 4), (1, 5, 4), (0, 2, 4), (3, 1, 4)],
    "channels first": [(3, 2, 4), (3, 5, 1), (3, 2, 0), (3, 1, 3)],
    "ragged apart": [(2, 3, 4), (1, 3, 2), (4, 3, 0), (3, 3, 5)],
    "all ragged": [(2, 3, 4), (1, 1, 2), (4, 0, 1), (3, 2, 5)],
    "no columns": [(2, 0), (3, 0), (1, 0), (5, 0)],
}

every_layout = pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)


def examples(shapes, requires_grad=False):
    return [torch.randn(s, dtype=torch.float64, requires_grad=requires_grad) for s in shapes]


def sequences(lengths, *fixed, requires_grad=False):
    return examples([(n, *fixed) for n in lengths], requires_grad)


def assert_holds(batch, expected):
    """`batch` has exactly these examples, however it is read, and its parts agree."""
    assert len(batch) == len(expected)
    torch.testing.assert_close(list(batch), list(expected), rtol=0, atol=0)
    torch.testing.assert_close(
        [batch[i] for i in range(len(batch))], list(expected), rtol=0, atol=0
    )
    rows = torch.ones(len(batch), dtype=torch.int64)
    for d in batch.ragged_dims:
        assert batch.lengths(d).tolist() == [x.shape[d - 1] for x in expected]
        rows = rows * batch.lengths(d)
    assert batch.offsets().tolist() == [0, *rows.cumsum(0).tolist()]
    assert batch.values().shape == (rows.sum(), *[n for n in batch._dims if isinstance(n, int)])


def assert_same_gradients(found, expected, inputs):
    """Both lists of tensors depend on `inputs` in the same way."""
    weights = [torch.randn_like(x) for x in expected]
    grads = [
        torch.autograd.grad(
            sum((x * w).sum() for x, w in zip(outputs, weights, strict=True)),
            inputs,
            retain_graph=True,
            materialize_grads=True,
        )
        for outputs in (found, expected)
    ]
    torch.testing.assert_close(*grads)


def shares_memory(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
