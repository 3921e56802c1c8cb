import pytest
import torch
import torch.nn.functional as F
from layouts import check_raises, each
from support import LENGTHS, batch, check

import nestvmap

SIZES = (3, 6) * 1000
DRAWS = {
    "rand": lambda x: torch.rand(x.shape),
    "randn": lambda x: torch.randn(2, 3, dtype=torch.float64),
    "rand_like": torch.rand_like,
    "randn_like of a shared tensor": lambda x: torch.randn_like(torch.ones(4)),
    "randint": lambda x: torch.randint(2, 9, x.shape),
    "randint below a size": lambda x: torch.randint(x.shape[0], size=(4,)),
    "randint_like": lambda x: torch.randint_like(x, -2, high=x.shape[0]),
    "randperm": lambda x: torch.randperm(x.shape[0]),
    "randperm of an int": lambda x: torch.randperm(5),
    "bernoulli": lambda x: torch.bernoulli(x / 7),
    "bernoulli_": lambda x: x.clone().bernoulli_(x[0] / 3),
    "bernoulli_ of a number": lambda x: x.clone().bernoulli_(1 / x.shape[0]),
    "bernoulli of a number": lambda x: x.bernoulli(0.3),
    "rand in half precision": lambda x: torch.rand(x.shape, dtype=torch.bfloat16),
    "complex randn": lambda x: torch.view_as_real(torch.randn(x.shape, dtype=torch.complex64)),
    "random_ of booleans": lambda x: x.bool().random_(),
    "geometric_": lambda x: x.clone().geometric_(0.3),
    "cauchy_": lambda x: x.clone().cauchy_(1, 2).atan(),
    "log_normal_": lambda x: x.clone().log_normal_(0.5, 0.3),
    "gamma": lambda x: torch.distributions.Gamma(x.sum(0), 2.0).sample(),
    "binomial": lambda x: torch.binomial(x, x / 7),
    "poisson": torch.poisson,
    "normal": lambda x: torch.normal(x, std=torch.tensor([1.0, 3.0])),
    "normal of a size": lambda x: torch.normal(x.shape[0], 2.0, (3,)),
    "normal_": lambda x: torch.empty(3).normal_(1, 2),
    "uniform_": lambda x: torch.empty_like(x).uniform_(-1, x.shape[0]),
    "exponential_": lambda x: torch.empty_like(x).exponential_(2),
    "random_": lambda x: x.long().random_(3, 7),
    "multinomial": lambda x: torch.multinomial(x.T, 2),
    "multinomial with replacement": lambda x: (x[:, 0] - 1).multinomial(x.shape[0], True),
    "multinomial over a fixed dim": lambda x: x.multinomial(1),
    "gumbel_softmax": lambda x: F.gumbel_softmax(x / 4, 0.5, hard=True, dim=0),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "dropout": lambda x: F.dropout(x, 0.3),
    "dropout in place": lambda x: F.dropout(x.clone(), 0.3, inplace=True),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, True),
    "dropout1d": lambda x: F.dropout1d(x, 0.3),
    "dropout2d": lambda x: F.dropout2d(x.T[None, :, :, None], 0.3),
    "dropout3d": lambda x: F.dropout3d(x.T[:, :, None, None], 0.3),
    "feature_alpha_dropout": lambda x: F.feature_alpha_dropout(x.T[None], 0.3, True),
}


def example(n):
    return torch.arange(1.0, n + 1)[:, None].repeat(1, 2)


def different(f):
    return nestvmap.vmap(f, randomness="different", fallback="error", split="error")


@pytest.fixture(scope="module")
def examples():
    return nestvmap.jagged([example(n) for n in SIZES])


@each(DRAWS)
def test_different_has_the_loops_distribution(f, examples):
    drawn = different(f)(examples).unbind()
    for k in (0, 1):
        x = example(SIZES[k])
        ours, loops = torch.stack(drawn[k::2]), torch.stack([f(x) for _ in drawn[k::2]])
        assert (ours.shape, ours.dtype) == (loops.shape, loops.dtype)
        # The means of the elements, and of their products in pairs, within six standard errors.
        a, b = (F.pad(t.flatten(1).double(), (0, 1), value=1) for t in (ours, loops))
        a, b = (t[:, :, None] * t[:, None] for t in (a, b))
        error = ((a.var(0) + b.var(0)) / len(a)).sqrt()
        assert ((a.mean(0) - b.mean(0)).abs() <= 6 * error + 1e-5).all()


@each(DRAWS)
def test_numbers_do_not_depend_on_the_passes(f):
    xs, results = [example(n) for n in (3, 6, 6, 4, 3)], []
    for chunk_size in None, 1, 2:
        torch.manual_seed(1)
        out = nestvmap.vmap(f, randomness="different", chunk_size=chunk_size, fallback="error")(xs)
        results.append((list(out), torch.rand(())))
    torch.testing.assert_close(results[1:], results[:1] * 2)


@each(
    {
        "normal": lambda x: torch.normal(x, x.exp()),
        "bernoulli": lambda x: x.sigmoid().bernoulli(),
        "uniform_": lambda x: (x * 1).uniform_(),
    }
)
def test_a_draw_has_a_derivative_of_zero(f):
    xs = [x.requires_grad_() for x in batch(LENGTHS, 2)]
    assert not torch.cat(torch.autograd.grad(different(f)(xs).values().sum(), xs)).any()


def test_randperm_permutes_each_example():
    orders = different(lambda x: torch.randperm(x.shape[0]))(batch(LENGTHS))
    assert [sorted(order.tolist()) for order in orders] == [list(range(n)) for n in LENGTHS]


def test_a_generator_repeats_its_draws():
    def draw():
        generator = torch.Generator().manual_seed(1)
        return different(lambda x: torch.rand(x.shape, generator=generator))(batch(LENGTHS))

    assert torch.equal(draw().values(), draw().values())


def test_dropouts_gradient_follows_its_mask():
    xs = [x.requires_grad_() for x in batch(LENGTHS, 4)]
    ys = different(F.dropout)(xs)
    ys.values().sum().backward()
    for x, y in zip(xs, ys):
        assert torch.equal(x.grad, (y != 0) * 2.0)


def test_dropouts_tangent_follows_its_mask():
    ones = torch.ones(4, 9)
    torch.testing.assert_close(*torch.func.jvp(different(F.dropout), (ones,), (ones,)))


def test_inactive_dropout_needs_no_policy_and_returns_its_argument():
    def f(x):
        y = x.clone()
        outs = F.dropout(y, 0.5, False), F.dropout(y, 0.0, inplace=True), F.alpha_dropout(y)
        assert all(out is y for out in outs)
        return outs, F.dropout1d(y, training=False), F.rrelu(y)

    check(f, batch(LENGTHS, 2))


@each(DRAWS)
def test_error_is_the_default(f):
    with pytest.raises(nestvmap.NestvmapError, match='randomness="error"'):
        nestvmap.vmap(f)([example(3), example(6)])


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_same_is_one_draw_across_splits_and_chunks(chunk_size):
    def f(x):
        noise = torch.randn(3) + F.dropout(x.new_ones(3) + x.sum() * 0) + torch.rand_like(x.sum(0))
        return noise if x.shape[0] > 2 else noise.clone()

    out = nestvmap.vmap(f, randomness="same", split="allow", chunk_size=chunk_size)(
        batch(LENGTHS, 3)
    )
    assert torch.equal(out, out[:1].expand_as(out))


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_different_differs_across_splits_and_chunks(chunk_size):
    def f(x):
        return torch.rand(()) if x.shape[0] > 2 else torch.rand(()).clone()

    g = nestvmap.vmap(f, randomness="different", split="allow", chunk_size=chunk_size)
    assert g(batch(LENGTHS)).unique().numel() == len(LENGTHS)


def test_same_refuses_a_ragged_shape():
    with pytest.raises(nestvmap.NestvmapError, match="ragged shape"):
        nestvmap.vmap(torch.rand_like, randomness="same")(batch(LENGTHS))


@each(
    {
        "empty range": lambda x: torch.randint(x.shape[0] - 1, (2,)),
        "too few categories": lambda x: x.abs().multinomial(2),
        "no weight": lambda x: (x * 0).multinomial(1),
        "integers": lambda x: torch.randn_like(x.long()),
        "filling integers": lambda x: x.long().exponential_(),
        "probability": lambda x: F.dropout(x, 1.5),
    }
)
def test_bad_calls_raise(f):
    check_raises(f, batch((2, 1, 3)), randomness="different")
