import pytest
import torch
import torch.nn.functional as F
from support import LENGTHS, NON_EMPTY, OTHER, batch, check

from nestvmap.kernels import thresholds


def every_option(x, grid):
    return [
        F.grid_sample(x, grid, padding_mode=padding, align_corners=corners)
        for padding in ("zeros", "border")
        for corners in (False, True)
    ]


@pytest.mark.parametrize("call_cost", [0, 2**60])
@pytest.mark.parametrize(
    ("image", "grid"),
    [
        ((1, 3, 4, 5), (1, 1, LENGTHS, 2)),
        ((2, 3, NON_EMPTY, OTHER), (2, 3, 4, 2)),
        ((OTHER, 3, 4, NON_EMPTY), (OTHER, OTHER, 2, 2)),
    ],
)
def test_grid_sample(image, grid, call_cost, monkeypatch):
    monkeypatch.setattr(thresholds.CPU, "call_cost", call_cost)
    check(every_option, batch(*image), batch(*grid))


def test_a_shared_image():
    image = torch.randn(1, 2, 4, 5, requires_grad=True)
    check(lambda grid: every_option(image, grid), batch(1, LENGTHS, 1, 2))


@pytest.mark.parametrize("corners", [False, True])
def test_points_on_pixel_centres_get_torchs_gradient(corners):
    xs = batch(1, 2, (3, 7, 11, 13, 6), (5, 9, 3, 14, 10))
    grids = [F.affine_grid(torch.eye(2, 3)[None], list(x.shape), corners) for x in xs]
    check(every_option, xs, grids)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border"])
def test_nearest_rounds_halves_as_torch_does(padding, corners, dtype):
    line = torch.arange(-28, 29, dtype=dtype) / 24
    grid = torch.stack([line, line.flip(0)], -1)[None, None].requires_grad_()
    f = lambda x: F.grid_sample(x, grid, "nearest", padding, corners)
    images = batch(1, 2, NON_EMPTY, OTHER, dtype=dtype)
    check(f, images, fallback="allow")
    grid = grid.detach() + 1e-3
    check(f, images)


@pytest.mark.filterwarnings("ignore:Since version")
@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("places", [(NON_EMPTY, OTHER), (3, OTHER), (2, 1), (OTHER, 1, NON_EMPTY)])
def test_affine_grid(places, corners):
    thetas = batch(2, len(places), len(places) + 1)
    f = lambda x, theta: F.affine_grid(theta, x.shape, corners)
    check(f, batch(2, 1, *places), thetas)
    check(f, batch(2, 1, *places), thetas[0].requires_grad_(), in_dims=(0, None))


def test_affine_grid_under_autocast():
    f = lambda x, theta: F.affine_grid(theta, x.shape, False)
    with torch.autocast("cpu"):
        check(f, batch(1, 1, NON_EMPTY, OTHER), batch(1, 2, 3), fallback="allow", gradients=False)
