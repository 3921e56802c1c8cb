import pytest
import torch
import torch.nn.functional as F
from support import LENGTHS, NON_EMPTY, OTHER, batch, check

from nestvmap.kernels import thresholds

LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}
SHAPES = [
    (1, 2, NON_EMPTY), (LENGTHS, 2, 5), (1, 2, NON_EMPTY, OTHER), (LENGTHS, 1, 4, 5),
    (2, OTHER, NON_EMPTY, 3), (1, 2, 4, 5), (1, 2, OTHER, 2, NON_EMPTY),
]  # fmt: skip


@pytest.fixture(params=["gathered", "separate calls"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(thresholds.CPU, "call_cost", 2**60 if request.param == "gathered" else 0)


@pytest.fixture
def gathered(monkeypatch):
    monkeypatch.setattr(thresholds.CPU, "call_cost", 2**60)


def every_mode(x, **amount):
    rank = x.ndim - 2
    smooth = [LINEAR[rank], *["bicubic"] * (rank == 2)]
    options = [{"mode": mode} for mode in ("nearest", "nearest-exact", "area")]
    options += [{"mode": mode, "align_corners": c} for mode in smooth for c in (False, True)]
    options += [{"mode": mode, "antialias": True} for mode in smooth if rank == 2]
    return [F.interpolate(x, **amount, **option) for option in options]


@pytest.mark.parametrize("shape", SHAPES)
def test_modes(shape, either_way):
    def f(x, y):
        own = (y.shape[0], 3, y.shape[1])[: x.ndim - 2]
        return every_mode(x, size=4), every_mode(x, size=own), every_mode(x, scale_factor=2.7)

    check(f, batch(*shape), batch(OTHER, NON_EMPTY))
    check(f, batch(*shape), batch(OTHER, NON_EMPTY), gradients=False)


def test_shrinking_by_a_factor(either_way):
    def f(x):
        again = {"recompute_scale_factor": True}
        return every_mode(x, scale_factor=(0.6, 0.3)), every_mode(x, scale_factor=0.7, **again)

    check(f, batch(1, 2, (4, 9, 31), (17, 7, 10)))


def test_a_shared_table_resized_for_each_example(either_way):
    table = torch.randn(1, 3, 4, 4, requires_grad=True)
    check(lambda y: every_mode(table, size=y.shape), batch(NON_EMPTY, (2, 5, 2, 9, 4, 3, 6)))


@pytest.mark.parametrize(("mode", "longest"), [("nearest", 90), ("nearest-exact", 40)])
def test_nearest_picks_torchs_pixel_for_every_pair_of_sizes(mode, longest, gathered):
    pairs = [(n, m) for n in range(1, 30) for m in range(1, longest)]
    xs, ys = [torch.arange(n * 1.0) for n, _ in pairs], [torch.empty(m) for _, m in pairs]

    def f(x, y):
        line = F.interpolate(x[None, None], y.shape[0], mode=mode)
        return line, F.interpolate(x[None, None, None], (1, y.shape[0]), mode=mode)

    check(f, xs, ys, gradients=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("factor", [1.1, 2.1])
def test_sizes_where_torchs_kernels_disagree(factor, dtype, gathered):
    xs = batch(1, 1, (3, 7, 26), (4, 9, 14), dtype=dtype)
    check(lambda x: every_mode(x, scale_factor=factor), xs, fallback="allow")


def test_outputs_that_torch_treats_apart(gathered):
    def f(x):
        tall = F.interpolate(x, (6, 1), mode="bilinear", antialias=True)
        return tall, F.interpolate(x[0], 41, mode="nearest-exact")

    check(f, batch(1, 1, (3, 4), (2, 5)), fallback="allow")


def test_a_factor_of_each_example():
    def f(x):
        scale = 12 / torch.sym_max(*x.shape[-2:])
        return F.interpolate(x, scale_factor=scale, mode="bilinear", recompute_scale_factor=True)

    check(f, batch(1, 2, (4, 9, 31), (17, 4, 10)))


def test_dtypes_and_a_nan_neighbour(gathered):
    check(lambda x: F.interpolate(x, 5), batch(1, 2, NON_EMPTY, OTHER, dtype=torch.uint8))
    halves = batch(1, 2, NON_EMPTY, OTHER, dtype=torch.bfloat16)
    check(lambda x: F.interpolate(x, 3, mode="bilinear"), halves)
    xs = batch(1, 2, NON_EMPTY, OTHER)
    xs[2].fill_(torch.nan)
    for gradients in (False, True):
        check(lambda x: every_mode(x, size=5), xs, gradients=gradients)
