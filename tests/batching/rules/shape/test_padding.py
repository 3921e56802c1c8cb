import pytest
import torch
import torch.nn.functional as F
from layouts import ANY, FILLED, check_layout, check_raises, each
from support import LENGTHS, OTHER, batch, check, check_compiled
from torch.nn.utils.rnn import pad_sequence


@each(ANY, "dims")
def test_constant(dims):
    def f(x):
        n, m, k = x.shape
        return (
            F.pad(x, (1, 2, 0, 0, 3, 0), value=-1),
            F.pad(x, (0, -k % 4, 0, 3 - m, 2 - n // 2, 1)),
            F.pad(x, (n, 1), value=m),
            F.pad(F.pad(x, (2, 2, 2, 2)), (-1, 1, -2, -1)),
        )

    check_layout(f, dims)


@each(FILLED, "dims")
@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_modes(mode, dims):
    def f(x):
        _, m, k = x.shape
        return F.pad(x, (k - 1, k // 2, 1, 0), mode), F.pad(x[None], (0, 0, 0, m - 1, 0, 0), mode)

    check_layout(f, dims)


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_modes_with_negative_amounts(mode):
    check(lambda x: F.pad(x, (-1, 2), mode), batch(2, (3, 4, 9)))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float16, torch.complex64])
def test_dtypes(dtype):
    check(lambda x: F.pad(x, (1, 2), value=1), batch(LENGTHS, dtype=dtype))


@each(
    {
        "crop": lambda x: F.pad(x, (-2, 3)),
        "reflect": lambda x: F.pad(x, (1, 1), "reflect"),
        "circular": lambda x: F.pad(x, (2, 0), "circular"),
        "rank": lambda x: F.pad(x[0], (1, 1), "replicate"),
        "empty": lambda x: F.pad(x[:, 1:], (1, 1), "replicate"),
    }
)
def test_bad_calls_raise(f):
    check_raises(f, batch(2, (2, 1, 3)))


def test_compiled():
    def f(x):
        return F.pad(x, (1, -x.shape[1] % 4, 1, 0)), F.pad(x, (1, 1), "reflect").tril(1)

    check_compiled(f, batch(2, (2, 5, 3)))


@each(ANY, "dims")
@pytest.mark.parametrize("side", ["left", "right"])
def test_pad_sequence(dims, side):
    def f(x):
        parts = [x[1:], x, x[::2]]
        return pad_sequence(parts, padding_side=side), pad_sequence(parts, True, -1.5, side)

    check_layout(f, dims)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float16])
def test_pad_sequence_with_a_shared_part(dtype):
    def f(x, y):
        return pad_sequence([torch.ones(3, dtype=dtype), x, y], padding_value=2.5)

    arguments = batch(LENGTHS, dtype=dtype), batch(OTHER, dtype=dtype)
    check(f, *arguments)
    check_raises(lambda x, y: pad_sequence([x[:, None], y.expand(2, -1)]), *arguments)


def test_pad_sequence_compiled():
    check_compiled(lambda x, y: pad_sequence([x, y]), batch(LENGTHS, 2), batch(OTHER, 2))
