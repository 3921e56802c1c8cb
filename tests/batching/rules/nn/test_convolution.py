import pytest
import torch
import torch.nn.functional as F
from support import LENGTHS, NON_EMPTY, OTHER, batch, check, check_compiled

import nestvmap
from nestvmap.kernels import thresholds

H, W = tuple(n + 4 for n in NON_EMPTY), tuple(n + 4 for n in OTHER)
SHAPES = [
    (4, H), (2, 4, H), (LENGTHS, 4, H), (LENGTHS, 4, 6), (2, 4, 6),
    (4, H, W), (1, 4, H, H), (2, 4, 6, W), (4, H, 6), (LENGTHS, 4, H, W), (4, 6, 6),
]  # fmt: skip
RANKS = [1] * 5 + [2] * 6
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.fixture(params=["gathered", "separate calls"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(thresholds.CPU, "call_cost", 2**60 if request.param == "gathered" else 0)


def leaf(*shape, dtype=torch.float32):
    return (torch.randn(shape, dtype=dtype) / 3).requires_grad_()


@pytest.mark.parametrize(
    ("shape", "rank"), [*zip(SHAPES, RANKS), ((4, W, 5, H), 3), ((1, 4, W, W, W), 3)]
)
def test_convolution(shape, rank, either_way):
    conv, back = getattr(F, f"conv{rank}d"), getattr(F, f"conv_transpose{rank}d")
    kernel = (3, 2, 2)[:rank]
    full, split, depthwise = leaf(6, 4, *kernel), leaf(6, 2, *kernel), leaf(4, 1, *kernel)
    up, bias = leaf(4, 3, *kernel), leaf(6)

    def f(x):
        return (
            conv(x, full),
            conv(x, full, bias, stride=2, padding=(2, 0, 1)[:rank]),
            conv(x, full, padding="same", dilation=(2, 1, 3)[:rank]),
            conv(input=x, weight=split, bias=bias, padding="valid", groups=2),
            conv(x, depthwise, None, 3, 4, 2, 4),
            back(x, up),
            back(x, up, bias, 2, 2, 1, 2, 2),
        )

    check(f, batch(*shape))


@pytest.mark.parametrize(("shape", "rank"), list(zip(SHAPES, RANKS)))
def test_weights_of_each_example(shape, rank, either_way):
    conv, back = getattr(F, f"conv{rank}d"), getattr(F, f"conv_transpose{rank}d")
    kernel = (3, 2)[:rank]
    shared = leaf(4, 4, *kernel)

    def f(x, w, b):
        return (
            conv(x, w, b, padding=1),
            conv(x, w[:, :2], groups=2),
            conv(x, shared, b),
            back(x, w, b, stride=2),
        )

    check(f, batch(*shape), batch(4, 4, *kernel), batch(4))


def test_ragged_channels_and_a_shared_input():
    shared = leaf(2, 9)
    check(lambda x, w: F.conv1d(x, w, padding=1), batch(OTHER, H), batch(3, OTHER, 2))
    check(lambda x, w: F.conv_transpose1d(x, w), batch(OTHER, 5), batch(OTHER, 3, 2))
    check(lambda w, b: F.conv1d(shared, w, b), batch(OTHER, 2, 3), batch(OTHER))


def test_inputs_shorter_than_the_kernel_and_a_nan_neighbour():
    xs, weight = batch(NON_EMPTY, OTHER, 2), torch.randn(3, 2, 3, 3)
    xs[2].fill_(torch.nan)
    check(lambda x: F.conv2d(x.permute(2, 0, 1), weight, padding=1), xs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64])
def test_dtypes(dtype):
    weight = leaf(2, 2, 3, dtype=dtype)

    def f(x):
        return (
            F.conv1d(x, weight),
            F.conv1d(x, weight[:, :1], groups=2),
            F.conv_transpose1d(x, weight),
        )

    check(f, batch(2, H, dtype=dtype))


def test_autocast(either_way):
    layer = torch.nn.Conv1d(2, 3, 3)
    with torch.autocast("cpu"):
        check(layer, batch(2, H), gradients=False)


def test_gradients_of_each_example():
    def loss(w, x):
        return F.conv1d(x, w, padding=1).sin().sum()

    weight = torch.randn(3, 2, 3)
    check(lambda x: torch.func.grad(loss)(weight, x), batch(2, NON_EMPTY))


@pytest.mark.parametrize("lengths", [NON_EMPTY, LENGTHS])
def test_too_short_an_example_raises(lengths):
    with pytest.raises(RuntimeError, match=r"[Kk]ernel size|zero"):
        nestvmap.vmap(lambda x: F.conv1d(x, torch.ones(1, 2, 2)))(batch(2, lengths))


@pytest.mark.parametrize("shape", [(2, H, W), (OTHER, 2, 5, W), (OTHER, 2, 5, 6), (1, OTHER, H, 5)])
def test_unfold_and_fold(shape, either_way):
    def f(x):
        columns = F.unfold(x, (2, 3), padding=1, stride=2)
        image = F.fold(columns, x.shape[-2:], (2, 3), padding=1, stride=2)
        return columns, image, F.unfold(x, 2, dilation=2)

    check(f, batch(*shape))


@pytest.mark.parametrize("shape", [(8, NON_EMPTY, OTHER), (OTHER, 4, 2, 3), (2, 4, 3, OTHER)])
def test_pixel_shuffle(shape, either_way):
    def f(x):
        large = F.pixel_shuffle(x, 2)
        return large, F.pixel_unshuffle(large.cos(), 2)

    check(f, batch(*shape))


def test_compiled():
    net = torch.nn.Sequential(
        torch.nn.Conv2d(2, 3, 3, padding=1),
        torch.nn.MaxPool2d(2),
        torch.nn.Upsample(size=(3, 4), mode="bilinear"),
    )
    check_compiled(net, batch(1, 2, H, W))


def test_the_same_window_again_and_again(monkeypatch):
    monkeypatch.setattr(thresholds.CPU, "call_cost", 2**60)
    weight, shared = torch.randn(2, 2, 3) / 2, torch.randn(2, 5)

    def f(x):
        y = F.conv1d(F.conv1d(x, weight, padding=1), weight, padding=1)
        wider = F.conv1d(y, weight, padding=2, dilation=2)
        return wider, F.conv1d(shared, weight * y.mean(), padding=1), F.conv1d(y, weight[..., :1])

    check(f, batch(2, OTHER))
