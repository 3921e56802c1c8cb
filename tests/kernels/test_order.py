"""The kernels that give positions, and the scans that have no derivative."""

import pytest
import torch

from nestvmap.kernels import order, segment
from tests.kernels.cases import Batch, assert_near

# More than a handful, some of one length, and on both sides of the sizes where methods change.
BATCH = Batch([0, 3, 1, 32, 33, 3, 200, 2, 33, 17, 0])
NAN, INF = torch.nan, torch.inf


def with_specials(x):
    specials = torch.tensor([NAN, -NAN, INF, -INF, 0.0, -0.0])
    return x.where(torch.rand(x.shape) > 0.05, specials[torch.randint(6, x.shape)])


VALUES = {
    "distinct": lambda x: x,
    "tied": lambda x: (x * 2).round(),
    "special": with_specials,
    "half": lambda x: x.half(),
    "int": lambda x: (x * 500).long(),
    "wide int": lambda x: (x * 500).long() << 40,
}


@pytest.fixture(params=VALUES)
def values(request):
    x = VALUES[request.param](torch.randn(BATCH.tx, 2))
    return x if request.param in ("distinct", "special") else x[:, 0]


def looped(op, values, *options):
    rows = zip(values.split(BATCH.lengths["x"]), *options)
    return torch.cat([op(*row) for row in rows if len(row[0])])


def assert_picks(backend, values, actual, expected, lengths):
    """The same positions from the CPU's back ends, and from the others those of equal values."""
    if backend not in ("reference", "triton"):
        assert torch.equal(actual, expected)
    starts = BATCH.x[:-1].repeat_interleave(lengths).view(-1, *[1] * (values.ndim - 1))
    picked = (values.gather(0, starts + index) for index in (actual, expected))
    torch.testing.assert_close(*picked, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("descending", [False, True])
def test_argsort(backend, values, descending):
    for stable in (False, True):
        actual = order.segment_argsort(values, BATCH.x, descending, stable)
        expected = looped(
            lambda x, s=stable: x.argsort(dim=0, descending=descending, stable=s), values
        )
        assert_picks(backend, values, actual, expected, BATCH.x.diff())
    assert torch.equal(actual, expected)


@pytest.mark.parametrize(("most", "largest"), [(4, True), (40, False)])
def test_topk(backend, values, most, largest):
    k = BATCH.x.diff().clamp(max=most).index_fill(0, torch.tensor(1), 0)
    kept = Batch(k.tolist())
    actual = order.segment_topk(values, BATCH.x, kept.x, kept.tx, largest, True)
    expected = looped(lambda x, k: x.topk(k, 0, largest).indices, values, k.tolist())
    assert_picks(backend, values, actual, expected, k)


@pytest.mark.parametrize("op", ["median", "nanmedian", "kthvalue", "mode"])
def test_select(backend, values, op):
    filled = BATCH.x.diff() > 0
    k = BATCH.x.diff() * 2 // 3 + 1 if op == "kthvalue" else None
    if op == "mode":  # torch sorts with `<`, which gives NaN no place
        values = values.nan_to_num(7)
    actual = order.segment_select(values, BATCH.x, op, k)
    options = [] if k is None else [k.tolist()]
    expected = looped(lambda x, *k: getattr(x, op)(*k, 0, True).indices, values, *options)
    assert_picks(backend, values, actual[filled], expected, filled.long())
    assert not actual[~filled].any()


@pytest.mark.parametrize("pattern", ["rising", "falling", "equal", "organ pipe"])
def test_long_regular_segments(backend, pattern):
    up = torch.arange(5000.0)
    x = {"rising": up, "falling": -up, "equal": up * 0, "organ pipe": up.minimum(up.flip(0))}[
        pattern
    ]
    actual = order.segment_argsort(x, torch.tensor([0, 5000]), False, True)
    assert torch.equal(actual, x.argsort(stable=True))


@pytest.mark.parametrize("largest", [False, True])
def test_running_extremes(backend, values, largest):
    expected = looped(lambda x: (x.cummax if largest else x.cummin)(0).indices, values)
    best, index = segment.segment_arg_scan(values, BATCH.x, largest)
    assert torch.equal(index, expected)
    wanted = looped(lambda x: (x.cummax if largest else x.cummin)(0).values, values)
    torch.testing.assert_close(best, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("op", ["cumprod", "logcumsumexp"])
@pytest.mark.parametrize("dims", [(), (19,)])
def test_scans(backend, op, dims):
    x = 1 + torch.randn(BATCH.tx, *dims) / 20
    for values in (x, with_specials(x)):
        expected = looped(lambda x: getattr(x.double(), op)(0), values)
        assert_near(segment.segment_scan(values, BATCH.x, op), expected)


def test_under_a_dense_vmap():
    x = torch.randn(3, BATCH.tx)
    rank = lambda x: order.segment_argsort(x, BATCH.x, False, True)
    assert torch.equal(torch.vmap(rank)(x), torch.stack([rank(row) for row in x]))
