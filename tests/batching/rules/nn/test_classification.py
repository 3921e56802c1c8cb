import math

import pytest
import torch
import torch.nn.functional as F
from support import LENGTHS, NON_EMPTY, OTHER, batch, check, check_compiled

import nestvmap

REDUCTIONS = ("none", "mean", "sum")
SCORES = [
    (LENGTHS, 4),
    (4,),
    (OTHER,),
    (3, OTHER),
    (LENGTHS, OTHER),
    (2, 4, NON_EMPTY, OTHER),
    (2, OTHER, 3),
]


def classes(x):
    return x.shape[min(1, x.ndim - 1)]


def labels_for(xs):
    return [torch.randint(classes(x), x.shape[:1] + x.shape[2:] if x.ndim > 1 else ()) for x in xs]


def weights_for(x):
    return torch.arange(classes(x)) + 0.5  # shared if the classes are fixed


@pytest.mark.parametrize("shape", SCORES)
@pytest.mark.parametrize("weighted", [False, True])
def test_labels(shape, weighted):
    def f(x, y):
        w = weights_for(x) if weighted else None
        return [
            (
                F.nll_loss(x, y, w, reduction=r),
                F.cross_entropy(x, y, w, ignore_index=1, reduction=r),
                F.cross_entropy(x, y, w, label_smoothing=0.2, reduction=r),
            )
            for r in REDUCTIONS
        ]

    xs = batch(*shape)
    check(f, xs, labels_for(xs))


@pytest.mark.parametrize("shape", SCORES)
def test_probabilities(shape):
    def f(x, y):
        smoothed = F.cross_entropy(x, y.exp(), weights_for(x), label_smoothing=0.2)
        return smoothed, [F.cross_entropy(x, y.exp(), reduction=r) for r in REDUCTIONS]

    check(f, batch(*shape), batch(*shape))


def test_per_example_weights_and_shared_operands():
    scores, labels = torch.randn(3, 5, requires_grad=True), torch.tensor([0, -100, 4])

    def f(x, y, w):
        return (
            F.cross_entropy(x, labels),
            F.cross_entropy(scores, y),
            F.nll_loss(x, y, w.detach().exp()),
        )

    check(f, batch(3, 5), batch(3, dtype=torch.int64), batch(5))


@pytest.mark.parametrize("width", [4, (4, 5, 4, 6, 7, 4, 4)])
def test_ignored_rows_and_impossible_classes_do_not_leak(width):
    xs = batch(NON_EMPTY, width)
    ys = [torch.ones(len(x), dtype=torch.int64) for x in xs]
    ys[1][:] = ys[3][0] = -100
    xs[3][0], xs[4][:, 0] = math.nan, -math.inf
    check(lambda x, y: (F.cross_entropy(x, y), F.nll_loss(x, y)), xs, ys)


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this torch lacks the op")
def test_linear_cross_entropy():
    weight = torch.randn(5, 3, requires_grad=True)
    f = lambda x, y: F.linear_cross_entropy(x, weight, y, ignore_index=2, reduction="sum")
    check(f, batch(LENGTHS, 3), batch(LENGTHS, dtype=torch.int64))


@pytest.mark.parametrize("label", [2, -1])
def test_a_label_beyond_its_own_classes_raises(label):
    with pytest.raises(IndexError, match="out of bounds"):
        nestvmap.vmap(F.cross_entropy, fallback="allow")(batch((2, 5)), torch.tensor([label, 0]))


@pytest.mark.parametrize("shape", [(NON_EMPTY, 4), (OTHER,), (NON_EMPTY, OTHER), (4,)])
def test_margins(shape):
    def f(x, y, several):
        return [
            (
                F.multi_margin_loss(x, y, reduction=r),
                F.multi_margin_loss(x, y, 2, 0.5, weights_for(x), reduction=r),
                F.multilabel_margin_loss(x, several, reduction=r),
            )
            for r in REDUCTIONS
        ]

    xs = batch(*shape)
    check(f, xs, labels_for(xs), [torch.randint(-1, classes(x), x.shape) for x in xs])


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("steps", [(9, 12, 1, 30), (9, 12, 1, 900) + (5,) * 9])
def test_ctc(steps, reduction):
    def f(x, y):
        scores, labels, (t, s) = x.log_softmax(-1), y % 4 + 1, (x.shape[0], y.shape[1])
        options = {"reduction": reduction, "zero_infinity": True}
        alone = F.ctc_loss(scores[:, 0], labels[0], (t,), (s,), **options)
        return alone, F.ctc_loss(
            scores, labels, torch.tensor([t, t]), torch.tensor([s, s // 2]), **options
        )

    counts = (3, 0, 2, 7) + (2,) * (len(steps) - 4)
    check(f, batch(steps, 2, 5, dtype=torch.float64), batch(2, counts, dtype=torch.int64))


def test_compiled():
    def f(x, y):
        return F.cross_entropy(x, y, label_smoothing=0.1), F.cross_entropy(x[:, 0], y[0] * 0)

    check_compiled(f, batch(NON_EMPTY, 5), batch(NON_EMPTY, dtype=torch.int64))


def test_a_tensor_may_be_the_label_smoothing():
    f = lambda x: F.cross_entropy(x, x.softmax(1), label_smoothing=torch.tensor(0.1))
    check(f, batch(3, (2, 5, 1)))


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_the_tangent_of_a_class_weight(reduction, smoothing):
    def f(x):
        options = {"reduction": reduction, "label_smoothing": smoothing}
        loss = lambda weight: F.cross_entropy(x, x.argmin(1), weight, **options)
        return torch.func.jvp(loss, (x[0].exp(),), (x[-1],))

    check(f, batch(NON_EMPTY, 3), gradients=False)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_multilabel_margin_loss_over_many_classes(reduction):
    def f(x):
        labels = torch.arange(x.shape[1]).expand(x.shape)
        return F.multilabel_margin_loss(x, labels.where(labels < 3, -1), reduction=reduction)

    check(f, batch((2, 3), (90, 120)))
