"""Views alias as in the loop, writes to inputs arrive once, and shared tensors are safe."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support import NON_EMPTY, batch, check
from torch import nn
from torch.testing import assert_close

import nestvmap
from nestvmap import MutationError, vmap
from nestvmap.testing import assert_matches_loop


def program(source):
    scope = {"torch": torch, "F": F}
    *steps, result = source.split("; ")
    body = "".join(f"    {step}\n" for step in steps)
    exec(f"def f(x):\n    n = x.shape[0]\n{body}    return {result}", scope)
    return scope["f"]


BATCHED = [
    "y = x[0]; x.mul_(2); y",
    "x[1:] += 1; x",
    "x[0] += 1; x.sum()",
    "x.T[1, ::2].zero_(); x",
    "x.mul_(x.sum(0)); x.sin_(); x",
    "y = x * 1; a, b = y[:2], y[1:]; a *= 3; b += 1; (y, a, b)",
    "y = x * 1; a, b = y.chunk(2, 1)[0].detach(), y.view(-1); b[-1] = 5; (y, a)",
    "y = x.clone(); z = y.clone(); y.add_(1); z",
    "y = x.clone(); y.reshape(-1)[0] = 7; y.flatten()[1:] *= 2; y",
    "y = x * 1; z = y.float().contiguous(); z += 1; y",
    "y = x * 1; z = y.double(); z += 1; y",
    "y = (x * 1).T.contiguous(); y += 1; y",
    "y = x * 1; i = x[:, 0].argmax(); row = y[i]; i.zero_(); row += 1; y",
    "total = torch.zeros(3); total += x.sum(0); total",
    "total = torch.zeros(3); old = total[1:]; total += x.sum(0); old",
    "total = torch.zeros(2, 3); total[1].add_(x[0]); total.T",
    "buffer = torch.zeros(30, 3); buffer[:n] = x; buffer",
    "buffer = torch.zeros(30, 3); view = buffer[:n]; buffer += 1; view",
    "buffer = torch.ones(30, 3); view = buffer[:n]; view *= x; buffer",
    "shared = torch.ones(3); y = torch.zeros_like(x).copy_(shared); shared += 1; y",
    "shared = torch.ones(3); y = torch.cat([shared, x[0][:0]]); shared += 1; y",
    "y = torch.empty_like(x); torch.add(x.detach(), 1, out=y); y",
    "y = x * 1; F.relu(y[1:], inplace=True); y",
    "y = x * 1; y.unsqueeze_(0); y.transpose_(1, 2); y",
    "y = x > 0; y &= x < 1; y ^= y[0].clone(); y",
    "y = x * 1; y.detach().mul_(2); y",
    "y = x * 1; order = [1, 0]; v = y.permute(order); order.reverse(); y.mul_(2); v",
    "a = b = torch.zeros(3); b += x[0]; (a, a is b, x.contiguous() is x)",
    "y = x * 1; torch.no_grad()(lambda: y.add_(x))(); y",
    "y = x * 1; y[0] = 1; z = y * y; w = y[:, 1]; y = y.clone(); y[0] = 2; y[:, 1] = 3; (y, z, w)",
    "y = x * 1; rows = y[:, 0], y[:, 1]; y[0] = 1; rows[1].add_(2); y[-1] = y[0]; (y, *rows)",
    "y = x[:, None] * x[:1].expand(n + 1, 3); y[-1, 1] = x[0]; y[0, -2, 1] = n; (y, y[-1, -1])",
    "y = (x[:, :1] * x[1:2].new_ones(n + 1)).T; y[1, -1] = 2; y[-2, 0] += 3; (y, y[1, 0])",
    "i = torch.arange(n); i[0] = 5; i[-1] += 1; (i, torch.arange(n))",
    "t = torch.zeros(4, 3); t.index_add_(0, torch.arange(n) % 4, x); t[1] += x[0]; t",
    "y = x @ x.T; y.fill_diagonal_(1); y[0, -1] = 2; y.index_fill_(1, torch.tensor([0]), 3); y",
    "y = x * 1; y.scatter_(1, (x > 0).long(), 2); y.scatter_add_(0, (x * 0).long(), x); y",
]
UNCERTAIN = [
    "y = x * 1; y.T.reshape(-1).mul_(2); y",
    "y = x * 1; z = y.T.contiguous(); y += 1; z",
    "y = x * 1; y.diagonal().zero_(); y.as_strided((1,), (1,), 1).fill_(3); y",
    "y = torch.complex(x, x); y.real.mul_(2); y",
    "total = torch.zeros(3); same = total.detach(); total += x.sum(0); same",
    "y = x * 1; y.data = y * 2; y",
    "y = x.detach() * 1; torch._foreach_add_([y], 1); y",
    "x.t_(); x.t_(); x",
    "y = x.exp(); y.data.clamp_(0, 1); y",
    "z = torch.zeros(3); seen = z.numpy(); z += x[0].detach(); torch.tensor(seen)",
    "z = torch.zeros(30); v = z[:n]; z.numpy()[:] = 1; v",
    "x.detach().numpy()[:] += 1; y = torch.FloatTensor(2).zero_(); x * 1",
    "y = x.detach() * 1; torch.func.jvp(lambda w: w.mul_(2), (y,), (y * 0,)); y",
    "y = x * 1; out, _ = torch.func.vjp(lambda w: w[1:], y); y.mul_(2); out",
]


@pytest.mark.parametrize("source", BATCHED)
def test_batched(source):
    check(program(source), batch(NON_EMPTY, 3))
    with torch.inference_mode():
        check(program(source), batch(NON_EMPTY, 3), gradients=False)


@pytest.mark.parametrize("source", UNCERTAIN)
def test_aliasing_that_needs_real_tensors(source):
    assert_matches_loop(program(source), batch(NON_EMPTY, 3), fallback="allow", split="allow")


def buffer_address(x):
    with torch._C.DisableTorchFunction():
        return x.packed.data_ptr()


@pytest.mark.parametrize(
    "write",
    [
        "y[0] = 1",
        "y[:, 1] = y[:, 0]",
        "y[1:] += 1",
        "y[:, 1] *= 2",
        "y.T[0].zero_()",
        "y.view(-1)[::2].neg_()",
        "y.index_add_(0, torch.arange(n) // 2, x)",
        "y.scatter_(1, (x > 0).long(), 2)",
    ],
)
def test_a_write_goes_into_a_buffer_that_is_owned(write):
    exec(f"def run(x, y, n): {write}", scope := {"torch": torch})
    run = scope["run"]

    def f(x):
        y = x * 1
        y[0] = 0
        before = buffer_address(y)
        run(x, y, x.shape[0])
        return buffer_address(y) == before

    assert vmap(f, fallback="error")(batch(NON_EMPTY, 3)).all()


def test_a_buffer_that_autograd_saved_is_not_written():
    w, xs = torch.randn(3, requires_grad=True), batch(NON_EMPTY, 3)

    def f(x):
        y = x * 1
        total = (y * w).sum()
        y[0] = 5
        return total

    assert_close(torch.autograd.grad(vmap(f)(xs).sum(), w)[0], torch.cat(xs).sum(0))


def test_dropped_examples_get_a_draw_as_it_was_before_a_write():
    def f(x):
        noise = torch.rand_like(x)
        noise[0] += 10
        return noise * 1 if x.shape[0] > 3 else noise + 0

    out = vmap(f, randomness="different", split="allow")(batch(NON_EMPTY))
    assert all(10 <= noise[0] <= 11 for noise in out.unbind())


def test_a_write_that_fails_can_be_caught():
    def f(x):
        y = x * 1
        with contextlib.suppress(IndexError, RuntimeError):
            y.index_add_(1, torch.tensor([0, 7]), x[:, :2])
        return y[:, 1:]

    assert_matches_loop(f, batch(NON_EMPTY, 3), fallback="allow", gradients=False)


def bump(x):
    x += 1
    if x.shape[0] > 3:
        x *= 2
    if x.shape[0] == 1:
        x.stride()
    return x.sum()


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize(
    "container",
    [
        list,
        nestvmap.jagged,
        lambda xs: torch.nested.nested_tensor(xs, layout=torch.jagged),
        lambda xs: torch.nested.nested_tensor(xs),
    ],
)
def test_a_write_reaches_the_caller_once(container, chunk_size):
    xs = batch(NON_EMPTY, 2)
    given = container([x.clone() for x in xs])
    out = vmap(bump, split="allow", fallback="allow", chunk_size=chunk_size)(given)
    assert_close(out, torch.stack([bump(x) for x in xs]))
    assert_close(given if container is list else list(given.unbind()), xs)


def test_a_write_to_a_dense_input_or_a_dict():
    check(lambda x, y: y.add_(x.sum()), batch(NON_EMPTY), torch.randn(2, 7), in_dims=(0, 1))
    check(lambda row: row["x"].neg_(), [{"x": x} for x in batch(NON_EMPTY)])


@pytest.mark.parametrize("f", [lambda x: x * len(x), lambda x: x * x.stride(0)])
def test_a_write_gives_an_input_history(f):
    w, xs = torch.randn((), requires_grad=True), batch(NON_EMPTY)
    j = nestvmap.jagged(xs)
    vmap(lambda x: f(x.mul_(w)), split="allow", fallback="allow")(j)
    assert_close(torch.autograd.grad(j.values().sum(), w)[0], torch.cat(xs).sum())


def test_examples_that_share_memory_see_each_others_writes():
    a, b = torch.ones(2), torch.ones(3)
    assert vmap(lambda x: x.add_(1).sum(), fallback="allow")([a, b, a]).tolist() == [4, 6, 6]
    xs = [torch.ones(2), torch.ones(3)]
    out = vmap(lambda x, y: x.add_(1).sum() + y.sum(), fallback="allow")(xs, xs)
    assert out.tolist() == [8, 12]
    rows = torch.ones(2, 1)
    assert vmap(lambda x: x.add_(rows[0]) * 1, fallback="allow")(rows).tolist() == [[2], [3]]


def test_nothing_is_written_when_the_call_fails():
    def f(x):
        bump(x)
        return x.sum() / (x.shape[0] - 23) if x.shape[0] < 23 else x[100]

    xs = batch(NON_EMPTY)
    before = [x.clone() for x in xs]
    with pytest.raises(IndexError):
        vmap(f, fallback="allow", split="allow")(xs)
    assert_close(xs, before)


def test_a_write_to_a_leaf_is_refused_as_in_the_loop():
    xs = [x.requires_grad_() for x in batch(NON_EMPTY)]
    with pytest.raises(RuntimeError, match="leaf"):
        vmap(lambda x: x.add_(1))(xs)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(
    "write",
    [
        lambda w, x: w.add_(1),
        lambda w, x: w.add_(x.sum()),
        lambda w, x: w[: x.shape[0]].zero_(),
        lambda w, x: w.view(2, -1)[0].detach().mul_(2),
        lambda w, x: w.__setitem__(0, x.sum()),
        lambda w, x: torch.neg(w, out=w),
        lambda w, x: F.relu(w, inplace=True),
        lambda w, x: torch.ops.aten.add_(w, 1),
        lambda w, x: nn.init.zeros_(w),
        lambda w, x: nn.init.constant_(w, 2),
        lambda w, x: setattr(w, "data", w * 2),
        lambda w, x: F.embedding(x.long().clamp(0, 1), w.view(2, -1), max_norm=0.1),
    ],
)
def test_a_write_to_a_shared_tensor_takes_the_loop(write, plain):
    before, xs = torch.randn(30), batch(NON_EMPTY)

    def f(x, w):
        if plain:
            x.stride()
        write(w, x)

    ours, theirs = before.clone(), before.clone()
    with pytest.raises(MutationError):
        vmap(f, (0, None), fallback="error")(xs, ours)
    assert_close(ours, before)
    vmap(f, (0, None), fallback="allow")(xs, ours)
    for x in xs:
        f(x, theirs)
    assert_close(ours, theirs)


def test_batch_norm_in_training_mode_is_refused_before_anything_changes():
    norm = nn.BatchNorm1d(3)
    with pytest.raises(MutationError, match="eval"):
        vmap(norm)(batch((2, 3), 3))
    assert norm.num_batches_tracked == 0 and not norm.running_mean.any()


@pytest.mark.parametrize("name", ["bump", "bump_"])
def test_a_custom_op_that_writes_and_returns_something_else(name):
    @torch.library.custom_op(f"nestvmap_mutation::{name}", mutates_args=("x",))
    def bump(x: torch.Tensor) -> torch.Tensor:
        before = x * 5
        x.add_(1)
        return before

    def f(x):
        y = x * 1
        return bump(y), y

    check(f, batch(NON_EMPTY, 2), fallback="allow", gradients=False)


@pytest.mark.parametrize("lengths", [None, [1, 0, 2]])
@pytest.mark.parametrize("f", [lambda x: x.mul_(2).sum(), lambda x: torch.tensor(x.stride(0))])
def test_a_nested_input_that_does_not_cover_its_buffer(f, lengths):
    values, offsets = torch.randn(9, 4), torch.tensor([2, 3, 3, 7])
    copy, sizes = values.clone(), lengths or offsets.diff().tolist()
    expected = torch.stack([f(copy[start : start + n]) for start, n in zip(offsets, sizes)])
    nested = torch.nested.nested_tensor_from_jagged(
        values, offsets, lengths and torch.tensor(lengths)
    )
    assert_close(vmap(f, fallback="allow")(nested), expected)
    assert_close(values, copy)


def test_a_freed_temporary_is_not_taken_for_an_input():
    """Python gives a freed storage's address to the next one, which may be an input's."""

    def f(x):
        spare = [torch.ones(1) for _ in range(50)]
        return x.mul_(2).sum() + torch.cat(spare).sum()

    for _ in range(20):
        xs = [torch.ones(n) for n in range(50)]
        assert vmap(f, fallback="error")(xs).tolist() == list(range(50, 150, 2))
