"""With one seed, a call draws the same numbers however it is cut into passes."""

import threading

import pytest
import torch
import torch.nn.functional as F
from layouts import each
from support import NON_EMPTY, batch
from torch import nn
from torch.func import grad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nestvmap
from nestvmap import cond, explain, scan, vmap, while_loop
from nestvmap.batching import budget
from nestvmap.kernels import use_backend

W = torch.randn(4, 4, requires_grad=True)
ENCODER, LSTM = nn.TransformerEncoderLayer(4, 2, 8), nn.LSTM(4, 4, 2, dropout=0.5)
LOOSELY = {"randomness": "different", "fallback": "allow", "split": "allow"}


class Noisy(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x + torch.rand_like(x))
    backward = staticmethod(lambda ctx, g: g)


def attend(q, k, mask=None, **options):
    return F.scaled_dot_product_attention(q, k, k, mask, 0.5, **options)


def counting_down(x):
    return while_loop(lambda n, t: n > 0, lambda n, t: (n - 1, t + torch.rand(())), (len(x), 0 * W))


PROGRAMS = {
    "encoder": ENCODER,
    "lstm": lambda x: LSTM(x)[0],
    "attention": lambda x: attend(x[None], x[None], is_causal=True),
    "masked attention": lambda x: attend(x, x, x @ x.T > 0),
    "attention to shared keys": lambda x: attend(x, W),
    "dense attention": lambda x: attend(x.T @ x, x.T @ x),
    "two ragged dims": lambda x: F.dropout((x @ x.T).T),
    "cond": lambda x: cond(len(x) > 3, F.dropout, torch.sin, (x,)) + torch.rand(4),
    "while_loop": lambda x: counting_down(x)[1] + torch.rand(4),
    "scan": lambda x: scan(lambda c, row: (F.dropout(c + row), c), W[0], x)[1] + torch.rand(4),
    "dense vmap": lambda x: torch.func.vmap(F.dropout, randomness="different")(x),
    "grad": grad(lambda x: F.dropout(x).square().sum()),
    "checkpoint": lambda x: checkpoint(F.dropout, x @ W, use_reentrant=False) + torch.rand(4),
    "function": lambda x: Noisy.apply(x @ W) + torch.rand(4),
    "fallback": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "split": lambda x: F.dropout(F.dropout(x) if torch.rand(()) < 0.5 else x),
}


def seeded_call(f, xs, **options):
    """The results, and what the generator gives next."""
    torch.manual_seed(1)
    return list(vmap(f, **LOOSELY, **options)(xs)), torch.rand(())


@each(PROGRAMS)
def test_passes_and_the_grad_mode_change_no_draw(f, monkeypatch):
    xs = batch(NON_EMPTY, 4)
    want = seeded_call(f, xs)
    assert_close(seeded_call(f, xs, chunk_size=1), want, atol=1e-4, rtol=1e-4)
    monkeypatch.setattr(budget, "bytes_for", lambda device: 100)
    with torch.no_grad():
        assert_close(seeded_call(f, xs), want, atol=1e-4, rtol=1e-4)


def test_long_attention_drops_what_short_attention_does():
    f = lambda x: attend(x[None].expand(2, -1, -1), x[None], x @ x.T > 1, enable_gqa=True)
    xs = batch((3, 2, 400), 4)
    with use_backend("torch"):
        assert_close(seeded_call(f, xs)[0][:2], seeded_call(f, xs, chunk_size=2)[0][:2])


@pytest.mark.parametrize("causal", [False, True])
def test_padded_attention_drops_what_the_kernels_do(causal):
    f = lambda x: attend(x.expand(1, 2, -1, -1), x[None, None], is_causal=causal, enable_gqa=True)
    xs = batch((3, 2, 5), 4)
    with use_backend("reference"):
        want = seeded_call(f, xs)
    assert_close(seeded_call(f, xs), want)


def test_the_first_call_draws_as_later_ones_do():
    table = {}

    def f(x):
        if not table:
            table["scale"] = torch.ones(4)
        return F.dropout(F.dropout(x / len(x)) * table["scale"])

    xs = batch(NON_EMPTY, 4)
    assert_close(seeded_call(f, xs), seeded_call(f, xs))


def test_the_grad_mode_changes_no_draw_of_a_function_that_needs_the_loop():
    f, xs = lambda x: F.dropout(F.dropout(x @ W) * x.stride(0)), batch(NON_EMPTY, 4)
    want = seeded_call(f, xs)
    with torch.no_grad():
        assert_close(seeded_call(f, xs), want)


def hooked(x):
    y = F.dropout(x @ W)
    if y.requires_grad:
        y.register_hook(lambda g: g * x.sum())
    return F.dropout(y)


@each(
    {
        "a hook": hooked,
        "a distribution": lambda x: torch.distributions.Categorical(logits=x @ W).sample(),
        "dense vmap": PROGRAMS["dense vmap"],
    }
)
def test_nor_of_one_that_needs_it_in_one_grad_mode(f):
    xs = batch(NON_EMPTY, 4)
    want = seeded_call(f, xs)
    with torch.inference_mode():
        assert_close(seeded_call(f, xs), want)


def test_a_step_that_draws_nothing_shifts_no_draw():
    xs, step = batch(NON_EMPTY, 4), nestvmap.each(torch.clone)
    assert_close(seeded_call(lambda x: F.dropout(step(x)), xs), seeded_call(F.dropout, xs))


def test_no_two_calls_examples_slices_or_draws_share_numbers():
    def f(x):
        slices = torch.func.vmap(torch.rand_like, randomness="different")(x)
        sides = [cond(len(x) > 3, torch.rand_like, torch.rand_like, (x,)) for _ in range(2)]
        return torch.cat([slices, *sides, torch.rand_like(x), torch.rand_like(x)])

    g, xs = vmap(f, randomness="different"), batch(NON_EMPTY, 4, dtype=torch.float64)
    values = torch.cat([g(xs).values(), g(xs).values()])
    assert values.unique().numel() == values.numel()


def test_a_call_that_draws_nothing_leaves_the_generator_alone():
    xs, state = batch(NON_EMPTY), torch.get_rng_state()
    vmap(torch.sum, randomness="different")(xs)
    assert state.equal(torch.get_rng_state())


COINS = {
    "rand": lambda x: torch.rand(()) < 0.5,
    "in place": lambda x: torch.empty(()).uniform_().item() < 0.5,
    "dropout": lambda x: F.dropout(x.sum() * 0 + 1) > 0,
    "a size": lambda x: (torch.rand(1) < 0.5).nonzero().shape[0],
    "in a branch": lambda x: cond(len(x) > 2, torch.rand, torch.rand, (1,)) < 0.5,
}


@each(COINS, "coin")
def test_an_example_that_a_draw_sends_to_the_loop_keeps_it(coin):
    def f(x, needs_loop):
        heads = bool(coin(x))
        return heads and (not needs_loop or x.stride(0) > 0)

    xs = batch((2, 3) * 10)
    assert_close(*[seeded_call(lambda x: f(x, flag), xs)[0] for flag in (False, True)])  # noqa: B023


def rewinding(x):
    state = torch.get_rng_state()
    first = torch.rand_like(x)
    torch.set_rng_state(state)
    return first + torch.rand_like(x)


def forking(x, fork=torch.random.fork_rng):
    with fork():
        first = torch.rand_like(x)
    return first + torch.rand_like(x)


OWN, SCRIPT = torch.Generator(), torch.jit.CompilationUnit("def f():\n    return torch.rand([4])\n")
AS_IN_THE_LOOP = {
    "makes": lambda x: x + torch.rand(4, generator=torch.Generator().manual_seed(0)),
    "makes one from a size": lambda x: torch.rand(
        4, generator=torch.Generator().manual_seed(len(x))
    ),
    "seeds its own": lambda x: x + torch.rand(4, generator=OWN.manual_seed(1)),
    "seeds": lambda x: (torch.manual_seed(1), F.dropout(x))[1],
    "seeds last": lambda x: (F.dropout(x), torch.manual_seed(1))[0],
    "rewinds": rewinding,
    "forks": forking,
    "reads": lambda x: torch.get_rng_state().sum() + F.dropout(x),
    "TorchScript": lambda x: F.dropout(x) + SCRIPT.f(),
}


@pytest.fixture(params=["alone", "beside a thread"])
def company(request):
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    if request.param != "alone":
        thread.start()
    yield
    done.set()
    if thread.ident:
        thread.join()


@each(AS_IN_THE_LOOP)
def test_meddling_with_a_generator_gives_the_loops_numbers(f, company):
    xs = batch(NON_EMPTY, 4)
    torch.manual_seed(1), OWN.manual_seed(1)
    want = [f(x) for x in xs], torch.rand(())
    OWN.manual_seed(1)
    assert_close(seeded_call(f, xs), want)


def test_another_threads_draws_cost_no_pass_and_are_not_repeated():
    asked, done, theirs = threading.Event(), threading.Event(), []

    def other():
        asked.wait(10)
        theirs.append(torch.rand(8))
        done.set()

    def f(x):
        y = F.dropout(x)
        asked.set(), done.wait(10)
        return y

    xs, thread = batch(NON_EMPTY), threading.Thread(target=other)
    thread.start()
    report = explain(f, randomness="different")(xs)
    thread.join()
    assert not report.fallbacks and not torch.isin(torch.rand(64), theirs[0]).any()
