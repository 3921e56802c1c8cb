"""The layouts of a three-dim example that the indexing and rearranging rules are tested on."""

import pytest
import torch
from support import LENGTHS, NON_EMPTY, OTHER, batch, check

import nestvmap

FILLED = {
    "first": (NON_EMPTY, 2, 3),
    "last": (3, 2, NON_EMPTY),
    "two": (OTHER, 3, NON_EMPTY),
    "dense": (2, 3, 4),
}
ANY = FILLED | {"first": (LENGTHS, 2, 3), "middle": (2, LENGTHS, 3), "two": (OTHER, 3, LENGTHS)}


def each(cases, name="f"):
    """Parametrize a test by the values of a dict, named by its keys."""
    return pytest.mark.parametrize(name, cases.values(), ids=cases)


def check_layout(f, dims, dtype=torch.float32):
    """`check`, with a NaN in one example. Two ragged dims lie in memory in the other order."""
    swap = sum(isinstance(d, tuple) for d in dims) > 1
    xs = batch(*(dims[::-1] if swap else dims), dtype=dtype)
    if dtype.is_floating_point:
        xs[3].view(-1)[0] = torch.nan
    check(lambda x: f(x.transpose(0, -1) if swap else x), xs)


def check_raises(f, *args, **options):
    """The loop raises for some example, and vmap raises the same kind of error."""
    with pytest.raises(Exception) as expected:
        for example in zip(*args):
            f(*example)
    with pytest.raises(expected.type):
        nestvmap.vmap(f, fallback="allow", split="allow", **options)(*args)


def places(n, *shape):
    """Indices of this shape into a dim of size `n`, with repeats. Any size may be per-example."""
    count = 1
    for k in shape:
        count = count * k
    return ((torch.arange(count) * 5 // 3 + 1) % n).reshape(shape)


def numbered(like):
    """Distinct values in the shape of `like`."""
    return torch.arange(like.numel()).reshape(like.shape).to(like.dtype)
