import itertools

import pytest
import torch
import torch.nn.functional as F
from support import LENGTHS, NON_EMPTY, OTHER, batch, check, check_compiled

import nestvmap

attend = F.scaled_dot_product_attention
OBJECTS = (1, 2, 1, 3, 2, 1, 2)


def shared(*shape):
    return torch.randn(shape, requires_grad=True)


@pytest.mark.parametrize("leading", [(), (1, 2), (OBJECTS, 2), (2, OBJECTS)])
@pytest.mark.parametrize(("n", "m"), itertools.product((3, LENGTHS), (5, OTHER)))
def test_each_dim_fixed_or_ragged(leading, n, m):
    def f(q, k, v, bias):
        return (
            attend(q, k, v),
            attend(q, k, v, is_causal=True, scale=0.3),
            attend(q, k, v, bias),
            attend(q, k, v, attn_mask=bias > 0),
        )

    check(f, *(batch(*leading, *last) for last in ((n, 4), (m, 4), (m, 3), (n, m))))


@pytest.mark.parametrize(
    "dims", [(1, OTHER), (LENGTHS, 1), (LENGTHS, OTHER), (2, 1, OTHER), (1, 1)]
)
def test_masks_broadcast(dims):
    check(attend, batch(2, LENGTHS, 4), batch(2, OTHER, 4), batch(2, OTHER, 4), batch(*dims))


def test_no_keys():
    check(lambda q, k: attend(q, k, k), batch(2, OTHER, 4), batch(2, LENGTHS, 4))
    check(lambda q, k: attend(q, k, k), batch(1, 3, 4), batch(2, LENGTHS, 4), fallback="allow")


@pytest.mark.parametrize("dims", [(2, LENGTHS, 4), (OBJECTS, 2, NON_EMPTY, 4), (2, 3, 4)])
def test_shared_operands(dims):
    memory, bias = shared(2, 5, 4), shared(2, 1, 5)

    def f(x):
        return (
            attend(x, memory, memory),
            attend(x, memory[0], memory[:1], bias),
            attend(x, memory, memory[0], is_causal=True),
            attend(memory, x, x),
            attend(x, memory, memory, x[..., :1] * bias > 0),
            attend(x, memory, memory * x.sum()),
        )

    check(f, batch(*dims))


@pytest.mark.parametrize(("n", "m"), [(LENGTHS, OTHER), (3, 5)])
def test_grouped_queries(n, m):
    memory = shared(2, 5, 4)

    def f(q, k, bias):
        return (
            attend(q, k, k, bias, enable_gqa=True),
            attend(q, k[:, :1], k, enable_gqa=True, is_causal=True),
            attend(q, k[:, :1], k[:, :1]),
            attend(q, memory, memory, enable_gqa=True),
        )

    check(f, batch(2, 4, n, 4), batch(2, 2, m, 4), batch(4, n, m))


def test_ragged_widths():
    def f(q, k, v):
        return attend(q, k, v, is_causal=True), attend(q, k, v, (q @ k.mT).detach() > 0)

    check(f, batch(2, 3, OTHER), batch(2, NON_EMPTY, OTHER), batch(2, NON_EMPTY, OBJECTS))


def test_options_that_differ_between_examples():
    def f(x):
        n = x.shape[1]
        return attend(x, x, x, scale=1 / n), attend(x, x, x, is_causal=n > 3)

    check(f, batch(2, NON_EMPTY, 4))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_dtypes(dtype):
    def f(x):
        return attend(x, x, x), attend(x, x, x, x @ x.mT > 0)

    check(f, batch(2, NON_EMPTY, 4, dtype=dtype))


def test_a_nan_stays_in_its_example():
    xs = batch(2, NON_EMPTY, 4)
    xs[3][0, 0, 0] = torch.nan
    out = nestvmap.vmap(lambda x: attend(x, x, x))(xs)
    assert [bool(y.isnan().any()) for y in out] == [i == 3 for i in range(len(xs))]


@pytest.mark.parametrize("lengths", [(30, 40, 40), (40, 40, 40)])
def test_dropout_acts_on_each_weight(lengths):
    def f(x):
        return attend(x * 0, x, F.pad(torch.eye(x.shape[0]), (0, 40 - x.shape[0])), dropout_p=0.25)

    out = nestvmap.vmap(f, randomness="different", fallback="error")(batch(lengths, 4))
    for y, n in zip(out, lengths):
        kept = y[y != 0]
        torch.testing.assert_close(kept, torch.full_like(kept, 1 / n / 0.75))
        assert abs(len(kept) / n**2 - 0.75) < 0.06
    assert not torch.equal(out[1], out[2])


def test_dropout_is_independent_between_weights_and_backward_repeats_it():
    def f(v):
        return attend(v * 0, v, v, dropout_p=0.3)

    vs = [F.pad(torch.eye(n), (0, 64 - n)).repeat(1, 4, 1, 1).requires_grad_() for n in (64, 60)]
    out = nestvmap.vmap(f, randomness="different", fallback="error")(vs)[0]
    torch.testing.assert_close(torch.autograd.grad(out.sum(), vs[0])[0][..., 0], out.sum(2))
    kept = (out != 0).float() - 0.7
    for dim, step in itertools.product((1, 2, 3), (1, 2)):
        assert (kept * kept.roll(step, dim)).mean().abs() < 0.01
    f = lambda v: attend(v, v, v, dropout_p=1.0)
    assert not nestvmap.vmap(f, randomness="different")(vs).values().any()


@pytest.mark.parametrize(
    "f",
    [
        lambda q, k: attend(q, k[:2], k[:2]),
        lambda q, k: attend(q, k[:3], k[:3], enable_gqa=True),
        lambda q, k: attend(q, k, k, k @ q.mT),
        lambda q, k: attend(q, k, k, (q @ k.mT).long()),
        lambda q, k: attend(q[:1], k[:1], k, q @ k.mT),
        lambda q, k: attend(q, k.double(), k),
    ],
)
def test_what_the_loop_rejects(f):
    qs, ks = batch(4, NON_EMPTY, 2), batch(4, OTHER, 2)
    with pytest.raises(RuntimeError):
        list(map(f, qs, ks))
    with pytest.raises(RuntimeError):
        nestvmap.vmap(f, fallback="allow")(qs, ks)


def test_compiled():
    memory = shared(2, 5, 4)

    def f(q, k, fixed):
        return (
            attend(q, q, q, is_causal=True),
            attend(q, k, k, k[:, None, :, 0]),
            attend(q, memory, memory),
            attend(q, fixed, fixed),
            attend(fixed, k, k),
        )

    check_compiled(f, batch(2, NON_EMPTY, 4), batch(2, OTHER, 4), batch(2, 3, 4))


LONG = (150, 3, 210)


@pytest.mark.parametrize("lengths", [NON_EMPTY, LONG])
@pytest.mark.parametrize("hidden", [-9, 0])
def test_masks_of_keys_and_bands(lengths, hidden):
    def f(x):
        place = torch.arange(x.shape[-2])
        masks = (x[0, :1, :, 0] > hidden), x[:, :, None, :, 1], (place[:, None] - place).abs() < 3
        return [F.scaled_dot_product_attention(x, x, x, mask) for mask in masks]

    check(f, batch(1, 2, lengths, 4))


def test_a_long_key_mask_is_not_made_square():
    def f(x):
        return F.scaled_dot_product_attention(x, x, x, x[0, :1, :, 0] > 0)

    xs = batch(1, 1, (2000, 1500), 4)
    with torch.profiler.profile(profile_memory=True) as profile:
        nestvmap.vmap(f, split="error")(xs)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 1500 * 1500


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("n", [2, LONG])
def test_many_shared_keys(n, causal):
    keys = torch.randn(1, 2, 700, 4)
    check(
        lambda q: F.scaled_dot_product_attention(q, keys, keys, is_causal=causal, enable_gqa=True),
        batch(1, 4, n, 4),
    )


@pytest.mark.parametrize("causal", [False, True])
def test_one_query_for_ragged_grouped_keys(causal):
    def f(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    check(f, batch(2, 6, 1, 4), batch(2, 2, NON_EMPTY, 4), batch(2, 2, NON_EMPTY, 3))


@pytest.mark.parametrize("scale", [-0.3, 0.0])
@pytest.mark.parametrize("backend", ["torch", "reference"])
def test_causal_attention_with_a_scale_that_is_not_positive(scale, backend):
    def by_definition(x):
        hidden = torch.ones(len(x), len(x), dtype=torch.bool).triu(1)
        return (x @ x.T * scale).masked_fill(hidden, -torch.inf).softmax(-1) @ x

    xs = [x.requires_grad_() for x in batch(LENGTHS, 4)]
    with nestvmap.kernels.use_backend(backend):
        got = nestvmap.vmap(lambda x: attend(x, x, x, is_causal=True, scale=scale))(xs).unbind()
        results = [torch.cat(got), torch.cat([by_definition(x) for x in xs])]
        grads = [torch.autograd.grad(y.square().sum(), xs) for y in results]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("lengths", [(3, 1, 4), (3, 1, 4, 300)], ids=["one block", "kernel"])
def test_one_query_for_grouped_heads(lengths):
    qs, ks = batch(1, 6, (1,) * len(lengths), 16), batch(1, 2, lengths, 16)
    check(lambda q, k: attend(q, k, k.cos(), enable_gqa=True), qs, ks)


@pytest.mark.parametrize("causal", [False, True])
def test_padding_turns_no_infinity_into_nan(causal):
    qs, vs = batch(1, 2, (3, 1, 4), 4), batch(1, 2, (3, 1, 4), 4)
    vs[1][0, 0, 0, 0], vs[2][0, 1, 0, 1] = torch.inf, torch.nan
    check(lambda q, v: attend(q, q, v, is_causal=causal), qs, vs, gradients=False)
