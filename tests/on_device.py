"""What a program costs on the simulated device. `test_devices.py` runs this file in a process.

pytest --device=sim tests/on_device.py
"""

import contextlib
import threading
from functools import partial

import device
import pytest
import torch
import torch.nn.functional as F
from support import LENGTHS, NON_EMPTY, OTHER, batch, check
from torch import nn
from torch.utils.checkpoint import checkpoint

import nestvmap
from nestvmap import kernels
from nestvmap.batching import budget
from nestvmap.kernels import backend
from nestvmap.kernels.thresholds import ACCELERATOR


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
    [(True, {8: 53, 32: 53, 512: 53}, 1), (False, {8: 91, 32: 91, 512: 161}, 5)],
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


@pytest.mark.parametrize("lengths", [LENGTHS, (3, 40_000, 0, 600)])
def test_sums_without_triton_are_accurate_in_float32(lengths):
    def f(x):
        return x.softmax(0).sum(0) + x.sum(0) + x.logsumexp(0).exp() + x.cumsum(0).sum(0) * 0

    xs = [torch.full((n, 2), 0.1) for n in lengths]
    assert not step(f, xs).doubles
    assert not step(lambda x: x.mean(0) + x.std(0) + x.cumprod(0)[-1], batch((2, 5), 2)).doubles
    torch.testing.assert_close(
        nestvmap.vmap(f)(xs), torch.stack([f(x) for x in xs]), rtol=5e-6, atol=0
    )


@pytest.mark.parametrize("triton", [True, False])
def test_attention_is_fused_with_dropout_too(triton):
    def f(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)

    xs = nestvmap.jagged(batch(1, 4, (200, 350, 120), 8)).requires_grad_()
    with routed(triton), device.card() as card:
        nestvmap.vmap(f, randomness="different")(xs).values().sum().backward()
    assert card.peak < 4 * 350 * 350 * 4  # the weights of one example


@pytest.mark.parametrize("hidden", [0, 1, 2])
@pytest.mark.parametrize("lengths", [(LENGTHS, OTHER), ((3, 300, 9, 2), (5, 280, 1, 2))])
def test_padded_attention_without_triton(lengths, hidden, monkeypatch):
    def f(q, k):
        i, j = torch.arange(q.shape[2]), torch.arange(k.shape[2])
        masks = None, i[:, None] != j, q[..., :1] * k[:, :1, None, :, 0]
        attend = partial(F.scaled_dot_product_attention, enable_gqa=True)
        return attend(q, k, k, masks[hidden], is_causal=not hidden), attend(k, k, k, is_causal=True)

    monkeypatch.setattr(ACCELERATOR, "one_bucket_elements", 2**14)
    check(f, batch(1, 4, lengths[0], 8), batch(1, 2, lengths[1], 8))


def test_dense_attention_stays_within_cudas_grid():
    xs = batch((30_000, 36_000), 1, 2, 2)
    check(lambda x: F.scaled_dot_product_attention(x, x, x), xs, gradients=False)


def wide(x):
    """Keeps many buffers that are each within the budget."""
    try:
        return sum([(x * k).sin() for k in range(40)]).sum(0)
    except torch.OutOfMemoryError:
        return x.new_zeros(64)


def test_the_budget_follows_the_free_memory():
    with device.card(64 << 20):
        empty = budget.bytes_for(device.DEVICE)
        held = torch.empty(57 << 20, dtype=torch.uint8)
        assert (empty, budget.bytes_for(held.device)) == (2 << 20, 1 << 18)
        # A recomputation has to take the same passes.
        inside = lambda x: x * budget.bytes_for(x.device)
        for reentrant in (False, True):
            x = torch.ones((), requires_grad=True)
            (y := checkpoint(inside, x, use_reentrant=reentrant)).backward()
            assert y == x.grad == 1 << 20


@pytest.mark.parametrize(
    "f", [wide, lambda x: nestvmap.cond(x[0, 0] > -2, wide, lambda x: x.sum(0), (x,))]
)
def test_a_pass_that_runs_out_of_memory_goes_on_with_fewer_examples(f):
    xs = batch((30, 31, 32, 33) * 4, 64)
    with torch.no_grad(), device.card(4 << 20):
        report = nestvmap.explain(f, fallback="error")(xs)
        check(f, xs, split="warn", gradients=False)
    assert "ran out of memory" in str(report)


def test_an_example_that_does_not_fit_alone_fails_as_in_the_loop():
    xs = batch((3, 4000, 5), 64)
    with torch.no_grad(), device.card(24 << 20):
        check(wide, xs, split="warn", gradients=False)
        with pytest.raises(torch.OutOfMemoryError):
            nestvmap.vmap(lambda x: x.repeat(1, 100).sum())(xs)


def test_the_graph_of_a_pass_does_not_keep_the_examples_that_it_dropped():
    def f(x):
        return x.sin().sin().sin().sin().repeat(1, 16).sum()

    xs = [x.requires_grad_() for x in batch((400, 401) * 10, 64)]
    used = []
    for call in (lambda: [f(x) for x in xs], lambda: nestvmap.vmap(f)(xs)):
        with device.card(128 << 20) as card:
            out = call()
            used.append(card.used)
        del out
    assert used[1] < 1.5 * used[0]


@pytest.mark.parametrize("options", [{"chunk_size": 2}, {}])
@pytest.mark.parametrize(
    "f",
    [
        lambda x, s: x.sum().to("cpu", non_blocking=True),
        lambda x, s: (x.to("cpu", None, True), x * 2 if x.shape[0] > 2 else x)[0],
        lambda x, s: s.to("cpu", non_blocking=True),
        lambda x, s: torch.as_tensor(x.cpu().numpy()).sum().to(s.device).to("cpu", None, True),
        lambda x, s: torch.empty((), device="cpu").copy_(x.sum(), non_blocking=True),
    ],
)
def test_a_download_that_does_not_block(f, options):
    xs, shared = batch(NON_EMPTY, 2), torch.randn(2)
    with device.pinning():
        got = nestvmap.vmap(f, (0, None), fallback="allow", split="allow", **options)(xs, shared)
        want = [f(x, shared) for x in xs]
    torch.sim.synchronize()
    torch.testing.assert_close(list(got), want)


def test_the_device_notices_an_op_that_mps_lacks():
    scope = {"__name__": "nestvmap.kernels.new"}
    with pytest.raises(AssertionError, match=r"no kernel for .*mode"), device.as_mps():
        eval(compile("x.mode()", "new.py", "eval"), scope | {"x": torch.ones(2)})


def test_autocast_of_an_unknown_device_leaves_other_ops_batched():
    with torch.library._scoped_library("_", "IMPL") as library, torch.autocast("sim"):
        library.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
        report = nestvmap.explain(lambda x: (x + 1).relu()[1:].softmax(0))(batch(LENGTHS, 2))
    assert [event.what for event in report.fallbacks] == ["Tensor.softmax"]


def test_a_batch_records_a_stream_for_its_lengths_too(monkeypatch):
    xs, seen = nestvmap.jagged(batch(NON_EMPTY, OTHER)), []
    offsets = xs._rows.offsets(xs.device)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda x, stream: seen.append(id(x)))
    xs.record_stream(None)
    assert {id(xs.values()), id(offsets)} <= set(seen)
    assert not xs.to("cpu").is_pinned()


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
        lambda x, y: (
            x.index_add(0, at := x.argmax(0), x[at]).detach().unique().sum() + y[y.argmin(0)].sum()
        ),
        lambda x, y: x * int(y.argmax()) + float(y.sum().detach()),
    ],
)
def test_mps_gets_no_float64_and_no_upload_from_a_temporary(f):
    args = [nestvmap.jagged(xs) for xs in (batch(NON_EMPTY, 4), batch(OTHER, 4))]
    with device.as_mps(), device.counting() as costs:
        nestvmap.vmap(f, fallback="error")(*args)
    assert not costs.doubles
    assert costs.uploads.total() == sum(n for at, n in costs.syncs.items() if "upload" in at)
    with device.as_mps():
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
