"""The kernels differentiate as the loop does under every transform."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap

from nestvmap import kernels
from nestvmap.errors import MultiLevelError
from tests.kernels.cases import SMALL, Batch

BATCH = Batch([2, 0, 3], [3, 1, 2])


def every(operands):
    return tuple(range(len(operands)))


def loss(f):
    return lambda *xs: f(*xs).nan_to_num(0.0, 0.0, 0.0).sin().sum()


def penalty(f):
    return lambda *xs: sum(g.square().sum() for g in grad(loss(f), every(xs))(*xs))


def autograd_to_third_order(f, xs):
    xs = [x.clone().requires_grad_() for x in xs]
    total, results = loss(f)(*xs), []
    for _ in range(3):
        results.append(torch.autograd.grad(total, xs, create_graph=True, materialize_grads=True))
        total = sum(g.sin().sum() for g in results[-1])
    return results


def dual_numbers(f, xs):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(loss(f)(*(forward_ad.make_dual(x, x.cos()) for x in xs)))[1]


def tangent(f):
    return lambda *xs: jvp(f, xs, tuple(x.cos() for x in xs))[1]


def jvp_of_a_finished_vjp(f, xs):
    out, pull = vjp(f, *xs)
    return jvp(pull, (torch.ones_like(out),), (torch.ones_like(out),))


def backward_through_a_finished_vjp(f, xs):
    """The last operand is captured, so only plain autograd tracks it."""
    last = xs[-1].clone().requires_grad_()
    out, pull = vjp(lambda scale, *rest: f(*rest, last) * scale, torch.tensor(1.0), *xs[:-1])
    total = sum(g.nan_to_num(0.0, 0.0, 0.0).sin().sum() for g in pull(torch.ones_like(out)))
    return torch.autograd.grad(total, last)


def vmap_of_one_operand(f, xs):
    return vmap(f, (*[None] * (len(xs) - 1), -1))(*xs[:-1], torch.stack([xs[-1], xs[-1].cos()], -1))


def batched_cotangents(f, xs):
    last = xs[-1].clone().requires_grad_()
    out = f(*xs[:-1], last)
    cotangents = torch.stack([torch.ones_like(out), out.detach().nan_to_num(0.0, 0.0, 0.0)])
    return torch.autograd.grad(out, last, cotangents, is_grads_batched=True)


TRANSFORMS = {
    "third_order": autograd_to_third_order,
    "grad": lambda f, xs: grad(loss(f), every(xs))(*xs),
    "grad_of_grad": lambda f, xs: grad(penalty(f), every(xs))(*xs),
    "dual_numbers": dual_numbers,
    "jvp_of_jvp": lambda f, xs: tangent(tangent(loss(f)))(*xs),
    "grad_of_jvp": lambda f, xs: grad(tangent(loss(f)), every(xs))(*xs),
    "hessian": lambda f, xs: hessian(loss(f), len(xs) - 1)(*xs),
    "jacrev": lambda f, xs: jacrev(f, every(xs))(*xs),
    "jacrev_of_grad": lambda f, xs: jacrev(grad(loss(f), len(xs) - 1), len(xs) - 1)(*xs),
    "jacfwd": lambda f, xs: jacfwd(loss(f), len(xs) - 1)(*xs),
    "vmap": vmap_of_one_operand,
    "vmap_of_grad": lambda f, xs: vmap_of_one_operand(grad(loss(f), every(xs)), xs),
    "jvp_of_vjp": jvp_of_a_finished_vjp,
    "backward_of_vjp": backward_through_a_finished_vjp,
    "batched_cotangents": batched_cotangents,
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("case", SMALL.values(), ids=SMALL)
def test_transform_matches_the_loop(case, transform):
    batch = case.fit(BATCH)
    operands = tuple(case.operands(batch, torch.float64))
    actual, expected = (transform(partial(f, batch), operands) for f in (case.kernel, case.loop))
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_offsets_cannot_be_mapped():
    with pytest.raises(MultiLevelError, match="offsets"):
        vmap(kernels.segment_sum, (None, 0))(torch.ones(3), torch.tensor([[0, 1, 3], [0, 2, 3]]))


def test_a_factor_is_kept_only_for_the_gradient_of_the_other():
    x, w = torch.randn(5, 1, 2, requires_grad=True), torch.randn(3, 1, 2, 4)
    h = x.clone()
    out = kernels.segment_matmul(h, w, BATCH.x)
    h.zero_()
    expected = torch.autograd.grad(SMALL["matmul"].loop(BATCH, x, w).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x), expected)
