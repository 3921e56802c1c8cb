"""The shortcuts for large examples give what the general rules and the loop give."""

import pytest
import torch
import torch.nn.functional as F
from support import LENGTHS, NON_EMPTY, OTHER, batch, check

import nestvmap
from nestvmap.kernels import thresholds

SHAPES = [(3, NON_EMPTY, OTHER), (OTHER, OTHER, NON_EMPTY), (OTHER, 4, 5), (3, 4, 5)]


def pasted(x, y):
    canvas, copy = torch.zeros(2, 23, 6), x * 1
    canvas[:, : y.shape[0], : y.shape[1]] = y
    copy[..., 1 : y.shape[0], : y.shape[1]] = 7
    copy[:, : y.shape[0], -y.shape[1] :] *= y.sum()
    return canvas, copy


def written_through_a_crop(x, y):
    x = x.clone()
    x[:, : y.shape[0], 1 : y.shape[1]].mul_(2)
    return x


PROGRAMS = {
    "crop": lambda x, y: (x[..., : y.shape[0], 1 : y.shape[1]], x[0, None, ::2, -2:], x[:, -1]),
    "select": lambda x, y: (
        x[x.sum((1, 2)) > 0],
        x[x[:, 0, 0] > 0, :2],
        x[:, x[0, :, 0].argsort()],
        x[torch.tensor([0, -1])],
        x[y.shape[0] % 1, 1:],
    ),
    "paste": pasted,
    "view": written_through_a_crop,
    "pad": lambda x, y: (F.pad(x, (1, 0, 0, y.shape[0]), value=2), F.pad(x, (1, 1), "replicate")),
    "turn": lambda x, y: (x.flip(1, 2), x.rot90(1, (1, 2)), x.rot90(2), x.unfold(2, 1, 2)),
    "roll": lambda x, y: (x.roll((1, y.shape[0]), (0, 2)), x.roll(2)),
    "repeat": lambda x, y: (x.repeat(2, 1, 1, y.shape[1]), x.repeat_interleave(2, 2)),
    "join": lambda x, y: (torch.cat([x, x[:, 1:]], 1), torch.cat([x[..., :1].double(), x], 2)),
    "reshape": lambda x, y: (x.flatten(), x.mT.flatten(1), x.mT.contiguous(), y.T.reshape(y.shape)),
    "shared": lambda x, y: torch.arange(552.0).view(2, 46, 6)[:, 1 : y.shape[0] + 1, : y.shape[1]],
    "mask": lambda x, y: (x[x > 0], (y > 0).nonzero(), y.masked_fill(y[0] > 0, 2), y.tril(1)),
    "gather": lambda x, y: (x.gather(2, (x > 0).long() % x.shape[2]), y[:, y[0].argsort()]),
    "broadcast": lambda x, y: (
        y * y[0],
        y[:, :1] - y.sum(),
        torch.where(y > 0, y[:, :1], 1),
    ),
    "reduce": lambda x, y: (x.sum(), x.sum(1), x.mean((0, 2), True), x.amax(-1), torch.amin(x, 1)),
    "flags": lambda x, y: ((x > 0).sum((1, 2)), (x > 1).any(1), (x < 1).all(dim=0), x.any()),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("shape", SHAPES)
def test_same_values_and_same_ragged_dims(name, shape, monkeypatch):
    f, args = PROGRAMS[name], (batch(*shape), batch(NON_EMPTY, OTHER))

    def ragged_dims():
        results = nestvmap.vmap(f)(*args)
        results = results if isinstance(results, tuple) else [results]
        return [getattr(result, "ragged_dims", ()) for result in results]

    general = ragged_dims()
    monkeypatch.setattr(thresholds.CPU, "call_cost", 0)
    assert ragged_dims() == general
    check(f, *args)
    with torch.no_grad():
        check(f, *args, gradients=False)


@pytest.mark.parametrize("count", [3, 60])
def test_cat_of_few_examples_and_of_many(count):
    prefix = torch.randn(2, 3)

    def f(x):
        return torch.cat([prefix, x, x[-1:]]), torch.cat([x.T, x[0][:, None].double()], -1)

    check(f, batch(tuple(1 + i % 5 for i in range(count)), 3))


def test_empty_examples(monkeypatch):
    monkeypatch.setattr(thresholds.CPU, "call_cost", 0)
    check(lambda x: (x[1:, :2], (x > 0).any(0), (x > 0).all(0), x.sum(1)), batch(LENGTHS, OTHER))
    with torch.no_grad():
        f = lambda x: (x.flip(0), torch.cat([x, x], 1), x.T.flatten(), F.pad(x, (1, 0, 0, 1)))
        check(f, batch(LENGTHS, OTHER), gradients=False)


def test_transforms_inside_and_outside(monkeypatch):
    monkeypatch.setattr(thresholds.CPU, "call_cost", 0)
    xs, ys = batch(3, NON_EMPTY, OTHER), batch(NON_EMPTY, OTHER)

    def loss(w, x, y):
        canvas, copy = pasted(x * w, y * w)
        return canvas.sin().sum() + copy[:, 1:, 1:].sin().sum()

    w = torch.tensor(0.5)
    check(lambda x, y: torch.func.grad(loss)(w, x, y), xs, ys)
    batched = nestvmap.vmap(loss, (None, 0, 0), fallback="error")
    got = torch.func.jvp(lambda w: batched(w, xs, ys), (w,), (w,))
    want = torch.func.jvp(lambda w: torch.stack([loss(w, *row) for row in zip(xs, ys)]), (w,), (w,))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
