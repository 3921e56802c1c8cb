import pytest
import torch
import torch.nn.functional as F
from support import LENGTHS, NON_EMPTY, OTHER, batch, check, check_compiled

import nestvmap

SEVERAL = (3, 5, 4, 4, 23, 3, 6)
IMAGES = [(2, 4, SEVERAL), (1, 4, SEVERAL, OTHER), (OTHER, 4, 3), (OTHER, 4, 2, SEVERAL), (2, 4, 3)]


def shared(*shape):
    return torch.randn(shape, requires_grad=True)


@pytest.mark.parametrize("dims", [(LENGTHS, 4), (2, LENGTHS, OTHER, 4), (4,)])
def test_over_a_fixed_dim(dims):
    w, b = shared(4), shared(4)

    def f(x, own):
        return (
            F.layer_norm(x, (4,), w, b),
            F.layer_norm(x, [4], own, b, eps=0.1),
            torch.layer_norm(x, (4,), None, own),
            F.layer_norm(w, (4,), own),
            F.rms_norm(x, (4,), w),
            F.rms_norm(x, (4,), own),
        )

    check(f, batch(*dims), batch(4))


@pytest.mark.parametrize(
    "dims", [(2, SEVERAL), (LENGTHS, 4), (OTHER, SEVERAL), (OTHER, 3, SEVERAL)]
)
@pytest.mark.parametrize("count", [1, 2])
def test_over_ragged_dims(dims, count):
    def f(x, w):
        return F.layer_norm(x, x.shape[-count:], w, w), F.rms_norm(x, x.shape[-count:], w)

    check(f, batch(*dims), batch(*dims[-count:]))


@pytest.mark.parametrize("dims", IMAGES)
def test_by_channel(dims):
    w, b, mean, var = shared(4), shared(4), torch.randn(4), torch.rand(4) + 0.5

    def f(x, own):
        return [
            out
            for weight, bias in ((w, b), (own, b), (w, own), (None, None))
            for out in (
                F.group_norm(x, 2, weight, bias),
                F.instance_norm(x, weight=weight, bias=bias),
                F.instance_norm(x, mean, var, weight, bias, use_input_stats=False),
                F.batch_norm(x, None, None, weight, bias, training=True),
                F.batch_norm(x, mean, var, weight, bias),
            )
        ]

    check(f, batch(*dims), batch(4))


def test_ragged_channels():
    def f(x, w):
        stats = w.detach(), w.detach().exp()
        return F.group_norm(x, 1, w), F.instance_norm(x, bias=w), F.batch_norm(x, *stats)

    check(f, batch(2, OTHER, 5), batch(OTHER))


@pytest.mark.parametrize("dims", [*IMAGES, (2, OTHER, 3)])
def test_local_response_norm(dims):
    check(lambda x: [F.local_response_norm(x, n, alpha=0.5) for n in (2, 3)], batch(*dims))


def test_statistics_far_from_zero_and_beside_a_nan():
    xs = [256 + torch.randint(-8, 9, x.shape) / 8 for x in batch(1, 2, SEVERAL)]
    xs[2][0, 0, 0] = torch.nan
    check(F.instance_norm, xs, gradients=False)


def test_half_precision_statistics_do_not_overflow():
    xs = [(x * 300).half() for x in batch(1, 2, SEVERAL)]
    check(lambda x: (F.group_norm(x, 1), F.rms_norm(x, x.shape[-1:])), xs)


@pytest.mark.parametrize(
    "f",
    [
        F.instance_norm,
        lambda x: F.group_norm(x, 2),
        lambda x: F.batch_norm(x, None, None, training=True),
    ],
)
def test_statistics_of_one_value_raise(f):
    with pytest.raises(ValueError, match="more than 1"):
        nestvmap.vmap(f)(batch(1, 2, NON_EMPTY))


def test_compiled():
    w, mean, var, table = shared(4), torch.randn(4), torch.rand(4) + 0.5, shared(5, 4)

    def f(ids, own):
        x = F.layer_norm(F.linear(F.embedding(ids, table), own), (4,), own[0]).T[None]
        return F.group_norm(x, 2, w), F.batch_norm(x, mean, var, w), F.embedding(ids % 4, own)

    check_compiled(f, batch(SEVERAL, dtype=torch.int64), batch(4, 4))


def test_batch_norm_gradients_for_a_batch_of_one():
    mean, var, weight = torch.randn(4), torch.rand(4) + 1, shared(4)
    scale = torch.randn(1, 4, 2, 3)

    def f(x):
        image = x[None].permute(0, 3, 1, 2).contiguous()
        return (F.batch_norm(image, mean, var, weight) * scale).sum()

    check(f, [torch.randn(2, 3, 4)])


NORMS = [F.instance_norm, lambda x: F.batch_norm(x, None, None, training=True)]


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("sides", [((160, 190), (170, 150)), ((600, 650), (700, 600))])
def test_gradients_for_images_that_get_a_call_or_a_run_each(norm, sides):
    """A gradient that comes through `unbind` has its channels last."""
    f = lambda x: norm(x[None])
    xs = [x.requires_grad_() for x in batch(3, *sides)]
    results = nestvmap.vmap(f)(xs).unbind(), [f(x) for x in xs]
    weights = [torch.randn(y.shape) for y in results[1]]
    grads = [torch.autograd.grad(ys, xs, weights) for ys in results]
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)
