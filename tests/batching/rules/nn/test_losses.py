import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import LENGTHS, NON_EMPTY, OTHER, batch, check, check_compiled

import nestvmap

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
REDUCTIONS = ("none", "mean", "sum")
LOSSES = {
    "mse": F.mse_loss,
    "weighted mse": lambda x, y, **o: F.mse_loss(x, y, weight=y.exp(), **o),
    "l1": F.l1_loss,
    "smooth_l1": partial(F.smooth_l1_loss, beta=0.5),
    "huber": partial(F.huber_loss, delta=0.5),
    "weighted huber": lambda x, y, **o: F.huber_loss(x, y, weight=y.exp(), **o),
    "kl": lambda x, y, **o: F.kl_div(x, y.exp(), **o),
    "log kl": partial(F.kl_div, log_target=True),
    "poisson": lambda x, y, **o: F.poisson_nll_loss(x, y.exp(), full=True, **o),
    "bce": lambda x, y, **o: F.binary_cross_entropy(
        x.sigmoid(), y.sigmoid(), y.detach().exp(), **o
    ),
    "logits": lambda x, y, **o: F.binary_cross_entropy_with_logits(
        x, y.sigmoid(), torch.tensor(2.0), pos_weight=y.detach().exp().sum(0), **o
    ),
    "soft margin": lambda x, y, **o: F.soft_margin_loss(x, y.detach().sign(), **o),
    "hinge": lambda x, y, **o: F.hinge_embedding_loss(x, y.sign(), 0.5, **o),
    "ranking": lambda x, y, **o: F.margin_ranking_loss(x, y, (x * y).sign(), 0.5, **o),
    "gaussian": lambda x, y, **o: F.gaussian_nll_loss(x, y, y.square(), True, 0.1, **o),
    "gaussian rows": lambda x, y, **o: F.gaussian_nll_loss(x, y, y.exp().sum(-1), **o),
    "gaussian number": lambda x, y, **o: F.gaussian_nll_loss(x, y, 0.5, **o),
    "multilabel": lambda x, y, **o: F.multilabel_soft_margin_loss(x, y.sigmoid(), y.exp(), **o),
    "cosine": lambda x, y, **o: F.cosine_embedding_loss(x, y, y.sum(1).sign(), 0.1, **o),
    "triplet": lambda x, y, **o: F.triplet_margin_loss(x, y, x * y, 2.0, 1, swap=True, **o),
    "triplet distance": lambda x, y, **o: F.triplet_margin_with_distance_loss(
        x, y, x * y, distance_function=lambda a, b: (a - b).square().sum(0), **o
    ),
}


@pytest.mark.parametrize("shape", [(LENGTHS, 3), (3, NON_EMPTY), (LENGTHS, OTHER), (2, 3)])
@pytest.mark.parametrize("name", LOSSES)
def test_each_reduction(name, shape):
    f = lambda x, y: [LOSSES[name](x, y, reduction=r) for r in REDUCTIONS]
    check(f, batch(*shape), batch(*shape))


def test_batchmean_and_the_deprecated_flags():
    def f(x, y):
        flags = F.l1_loss(x, y, size_average=False), F.mse_loss(x, y, reduce=False)
        return *flags, F.kl_div(x, y.exp(), reduction="batchmean")

    check(f, batch(NON_EMPTY, 2), batch(NON_EMPTY, 2))


def test_shared_and_broadcast_operands():
    shared = torch.randn(3, requires_grad=True)
    f = lambda x, y: (F.mse_loss(shared, x), F.l1_loss(x, y), F.huber_loss(y[0], x))
    check(f, batch(LENGTHS, 3), batch(3))


def test_a_nan_stays_in_its_example():
    xs = batch(LENGTHS, 2)
    xs[3][0, 0] = math.nan
    check(F.smooth_l1_loss, xs, batch(LENGTHS, 2))


def test_binary_cross_entropy_does_not_broadcast():
    with pytest.raises(ValueError, match="size"):
        f = nestvmap.vmap(F.binary_cross_entropy_with_logits, fallback="allow")
        f(batch(OTHER, 2), batch(OTHER, 1))


def test_compiled():
    names = ["mse", "smooth_l1", "logits", "gaussian", "triplet"]
    check_compiled(lambda x, y: [LOSSES[n](x, y) for n in names], batch(OTHER, 2), batch(OTHER, 2))


def test_a_clamped_variance_has_a_gradient_but_no_tangent():
    def f(x, var):
        loss = partial(F.gaussian_nll_loss, x, x * 2, eps=0.5)
        return [torch.func.jvp(g, (var.abs(),), (x,)) for g in (loss, torch.func.grad(loss))]

    check(f, batch(OTHER, 2), batch(OTHER, 2), gradients=False)
