"""What a program costs on the simulated device. `test_devices.py` runs this file in a process.

pytest --device=sim tests/on_device.py
"""

import contextlib
import threading

import device
import pytest
import torch
import torch.nn.functional as F
from support import LENGTHS, NON_EMPTY, OTHER, batch, check
from torch import nn
from torch.utils.checkpoint import checkpoint

import nestvmap
from nestvmap import kernels
from nestvmap.kernels import backend, transfer


def routed(triton):
    if triton:
        pytest.importorskip("triton")
    return device.with_triton() if triton else contextlib.nullcontext()


def long_tailed(count, *dims):
    lengths = (16 * torch.randn(count).exp()).round().clamp(1, 128).long().tolist()
    return batch((128, *lengths[1:]), *dims)


def step(f, *args):
    """The costs of a call and of its backward pass."""
    args = [nestvmap.jagged(xs).requires_grad_() for xs in args]
    with device.counting() as costs:
        nestvmap.vmap(f, fallback="error", split="error")(*args).sum().backward()
    return costs


@pytest.mark.parametrize(
    ("triton", "launches", "uploads"),
    # Without Triton, attention takes more buckets once one would be large.
    [(True, {8: 53, 32: 53, 512: 53}, 1), (False, {8: 169, 32: 169, 512: 379}, 5)],
)
def test_a_transformer_step_never_waits_and_its_launches_are_pinned(triton, launches, uploads):
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
    for count, most in launches.items():
        layer.zero_grad()
        with routed(triton):
            costs = step(lambda x: layer(x[None])[0].mean(0), long_tailed(count, 32))
        assert not costs.syncs
        assert costs.uploads.total() <= uploads
        assert most * 0.8 < costs.ops.total() <= most


def causal(x, y):
    return F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True).sum()


PROGRAMS = {
    "pooling": lambda x, y: ((x @ y.mean(0)).softmax(0) @ x).sum(),
    "cross attention": lambda x, y: ((x @ y.T).softmax(1) @ y).sum(),
    "causal attention": causal,
    "chamfer": lambda x, y: torch.cdist(x, y).amin(0).mean() + torch.cdist(x, y).amin(1).mean(),
    "statistics": lambda x, y: x.var(0, correction=0).sum() + y.std() + (x.T @ x).sum(),
    "order": lambda x, y: x[:, 0].sort().values.cumsum(0)[-1] + y.median(0).values.sum(),
    "sizes": lambda x, y: (x[-1] / x.shape[0] ** 0.5).sum() + y[: y.shape[0] // 2].sum(),
}


@pytest.mark.parametrize("triton", [True, False])
@pytest.mark.parametrize("f", PROGRAMS.values(), ids=PROGRAMS)
def test_no_waits(f, triton):
    args = batch(NON_EMPTY, 4), batch(OTHER, 4)
    with routed(triton):
        check(f, *args)
        assert not step(f, *args).syncs


@pytest.mark.parametrize("op", [torch.var, torch.std])
def test_the_variance_is_a_triton_kernel_in_float32(op):
    with routed(True):
        costs = step(lambda x: op(x, 0), batch((2, 5, 3), 4))
    assert not costs.doubles
    assert [place for place in costs.ops if place.startswith("on_triton/segment.py")]


@pytest.mark.parametrize(
    "f",
    [
        *PROGRAMS.values(),
        lambda x, y: x.quantile(0.3, 0) + torch.linspace(0, 1, y.shape[0]).sum(),
        lambda x, y: torch.fft.fft(x, dim=0).abs().sum() * (y.shape[0] / 3),
        lambda x, y: x * int(y.argmax()) + float(y.sum().detach()),
    ],
)
def test_mps_gets_no_float64_and_no_upload_from_a_temporary(f, monkeypatch):
    monkeypatch.setattr(transfer, "_MPS", "sim")
    args = [nestvmap.jagged(xs) for xs in (batch(NON_EMPTY, 4), batch(OTHER, 4))]
    with device.counting() as costs:
        nestvmap.vmap(f, fallback="error")(*args)
    assert not costs.doubles
    assert costs.uploads.total() == sum(n for at, n in costs.syncs.items() if "upload" in at)
    check(f, *args, split="allow")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_a_checkpoint_recomputes_with_the_same_back_end(reentrant, inside, monkeypatch):
    seen, run = [], backend.run

    def noting(*args):
        seen.append((threading.get_ident(), backend.forced.get()))
        return run(*args)

    monkeypatch.setattr(backend, "run", noting)
    xs = nestvmap.jagged(batch(LENGTHS, 2))
    values, pool = xs.values().requires_grad_(), lambda x: x.softmax(0).sin().sum(0)
    saved = lambda f: lambda x: checkpoint(f, x, use_reentrant=reentrant)
    mapped = lambda f: lambda v: nestvmap.vmap(f)(nestvmap.Jagged.from_offsets(v, xs.offsets()))
    with kernels.use_backend("reference"):
        out = (mapped(saved(pool)) if inside else saved(mapped(pool)))(values)
    out.sum().backward()
    assert {name for _, name in seen} <= {"reference"}
    assert len({thread for thread, _ in seen}) == 2


@pytest.mark.parametrize(
    "f",
    [
        lambda x, s: x * s,
        lambda x, s: s - x,
        lambda x, s: x.sum() + s,
        lambda x, s: torch.where(x > s, x, s),
        lambda x, s: x.masked_fill(x > 0, s),
        lambda x, s: x.clone().mul_(s),
        lambda x, s: x / torch.tensor(x.shape[0] + 1.0, device="cpu"),
    ],
)
def test_a_cpu_scalar_beside_a_device_tensor(f):
    check(f, batch(LENGTHS, 2), torch.randn(len(LENGTHS), device="cpu"))


@pytest.mark.parametrize(
    ("f", "error"),
    [(lambda x: x[-1, -1], IndexError), (lambda x: x.new_zeros(int(x.mean())), ValueError)],
)
def test_an_error_that_the_loop_can_catch_is_no_assertion(f, error):
    with pytest.raises(error):
        nestvmap.vmap(f, fallback="allow")([torch.ones(2, 2), torch.ones(0, 2)])


def test_the_launches_of_nms_do_not_grow():
    nms = pytest.importorskip("torchvision.ops").nms
    counts = []
    for count in (8, 64):
        boxes = [torch.tensor([[0, 0, 2, 2.0], [0, 0, 2, 3], [5, 5, 6, 6]])[: 1 + i % 3]
                 for i in range(count)]  # fmt: skip
        with device.counting() as costs:
            nestvmap.vmap(lambda b: nms(b, b[:, 3], 0.5))(boxes)
        counts.append((costs.ops.total(), costs.syncs.total()))
    assert counts[0] == counts[1]
