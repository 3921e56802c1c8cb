import math
import random
import types

import pytest
import torch
import torch.nn.functional as F
from support import LENGTHS, NON_EMPTY, OTHER, batch, check_compiled, unruled
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import nestvmap
from nestvmap import Jagged

pytestmark = pytest.mark.filterwarnings("ignore::nestvmap.PerformanceWarning")


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


def loop(f, xs):
    return torch.stack([f(x) for x in xs])


def compiled(f, backend="aot_eager", fullgraph=True, **options):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(f, backend=counter, fullgraph=fullgraph, **options), counter


def assert_same_with_gradients(actual, expected, leaves):
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    weights = torch.randn_like(expected)
    got, want = (torch.autograd.grad(y, leaves, weights) for y in (actual, expected))
    assert_close(got, want, rtol=1e-3, atol=1e-3)


def random_batch(low=1, high=12, width=8):
    lengths = torch.randint(low, high, (int(torch.randint(2, 9, ())),))
    return [torch.randn(n, width) for n in lengths.tolist()]


def attend(x):
    heads = x.unflatten(-1, (2, -1)).transpose(0, 1)
    return F.scaled_dot_product_attention(heads, heads, heads).transpose(0, 1).flatten(1)


@pytest.mark.parametrize(
    ("backend", "dynamic", "graphs"), [("inductor", True, 1), ("aot_eager", None, 2)]
)
def test_lengths_do_not_recompile(backend, dynamic, graphs):
    mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))
    f = lambda x: mlp(x).mean(0) * x.shape[0]
    g, counter = compiled(nestvmap.vmap(f), backend, dynamic=dynamic)
    for _ in range(20):
        xs = random_batch()
        assert_same_with_gradients(g(nestvmap.jagged(xs)), loop(f, xs), list(mlp.parameters()))
    assert counter.frame_count <= graphs


def test_python_syntax_on_tensors_and_sizes():
    table = torch.randn(40, 4, requires_grad=True)

    def f(x):
        n, mask = x.shape[0], x > 0
        a, b = x.view(n, 2, 2).permute(1, 0, 2)
        assert isinstance(n, (int, float)) and torch.is_tensor(x) and x.dtype == torch.float32
        return (
            [a + b, -x, ~mask, 2 / x, x**2, 1 - x, abs(x), mask & mask, x[mask], x.mT, x @ x.T],
            [table[:n] + x, n * x, torch.ones(4) * n, x / n**0.5, x[1:], x[: min(n, 100)]],
            [row.sum() for row in x.T],
            {"n": n + 1, "rank": x.dim(), "width": len(x.T), "top": x.max(0).values},
            (x.numel(), torch.numel(x), x.size(-1), n > 3, x.is_floating_point()),
            (x.shape.numel(), x.size().numel(), math.prod(x.shape), x.nelement(), x.ndimension()),
            (x / math.sqrt(n), float(n), int(n / 2), math.ceil(n / 2), max(n, 3), min(3, n)),
            (isinstance(x.shape, torch.Size), x.requires_grad, max(x.shape), min(n, 5, 2 * n - 2)),
        )

    check_compiled(f, batch(NON_EMPTY, 4))


def test_rows_counted_in_the_graph():
    norm = nn.BatchNorm1d(4).eval()

    def f(x):
        y = x[x[:, 0] > 0]
        return norm(y), y.roll(1, 1), y.prod(1), x.view(2 * x.shape[0], -1) @ torch.ones(2)

    check_compiled(f, batch(NON_EMPTY, 4))


def test_writes_and_views():
    def f(x):
        total, buffer = torch.zeros(4), torch.zeros(30, 4)
        half = total[:2]
        total += x.sum(0)
        buffer[: x.shape[0]] = x
        y = x.clone()
        y[0] = 1
        y[1:] += 2
        return total, half * 1, buffer, y

    check_compiled(f, batch(NON_EMPTY, 4))


def test_python_syntax_on_a_buffer_with_writes():
    def f(x):
        total = torch.zeros(4)
        total += x.sum(0)
        return abs(total), +total, -total, sum(total), [*total], total.requires_grad

    check_compiled(f, batch(NON_EMPTY, 4))


def test_a_buffer_is_never_read_without_its_writes():
    @torch.compiler.allow_in_graph
    def opaque(t):
        return t * 2

    def f(x):
        total = torch.zeros(4)
        total += x.sum(0)
        return opaque(total)

    xs = batch(NON_EMPTY, 4)
    assert_close(compiled(nestvmap.vmap(f), fullgraph=False)[0](nestvmap.jagged(xs)), loop(f, xs))


def test_tensors_as_slice_bounds():
    def f(x, k):
        y = x.clone()
        y[k:] = 0
        return x[k:], x[: x[:, 0].argmax()], x[-k :: k + 1], y

    check_compiled(f, batch(NON_EMPTY, 4), torch.tensor([1, 0, 5, 2, 4, 9, 1]))


def test_a_results_lengths_are_its_own():
    def f(n):
        whole = torch.zeros(n)
        rest = torch.zeros(fewer := n - 1)
        return whole, rest, whole.shape[0], rest.shape[0], fewer

    lengths = torch.tensor([2, 3, 4])
    whole, rest, *sizes = compiled(nestvmap.vmap(f), "inductor")[0](lengths)
    for written in (lengths, *sizes):
        written.zero_()
    assert [[len(x) for x in j.unbind()] for j in (whole, rest)] == [[2, 3, 4], [1, 2, 3]]


@pytest.mark.parametrize("mapped", [False, True])
def test_a_written_input_that_shares_memory_only_later(mapped):
    def f(x, y):
        x.mul_(2)
        return y * 1

    g = compiled(nestvmap.vmap(f, (0, 0 if mapped else None)), fullgraph=False)[0]
    g(torch.ones(3, 2), torch.ones(3, 2))
    x, copy = torch.ones(3, 2), torch.ones(3, 2)
    want = torch.stack([f(row, row if mapped else copy) for row in copy])
    assert_close(g(x, x[:]), want)


def test_an_exception_that_compiled_code_catches():
    def refuse(x):
        raise ValueError

    def model(j):
        try:
            return nestvmap.vmap(refuse)(j)
        except ValueError:
            return j.values().sum()

    xs = batch(NON_EMPTY, 4)
    j = nestvmap.jagged(xs)
    assert_close(compiled(model, fullgraph=False)[0](j), torch.cat(xs).sum())
    assert_close(compiled(nestvmap.vmap(lambda x: x.sum()))[0](j), loop(torch.sum, xs))


def test_write_to_an_input_reaches_the_caller():
    f, xs = (lambda x: x[1:].mul_(2).sum()), batch(LENGTHS, 4)
    j = nestvmap.jagged(xs)
    scaled = lambda j, scale: torch.ones(()) * scale * random.uniform(1, 2) * nestvmap.vmap(f)(j)
    compiled(scaled, dynamic=True)[0](j, 1.5)
    assert_close(list(j.unbind()), [torch.cat([x[:1], x[1:] * 2]) for x in xs])


def test_separate_batches_combine_and_broadcast():
    check_compiled(lambda a, b: a * b + a, batch((3, 1, 4), 2), batch((3, 5, 1), 2))
    check_compiled(torch.cdist, batch(LENGTHS, 2), batch(OTHER, 2))


def test_grad_inside():
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.LayerNorm(5))
    params = {name: p.detach() for name, p in model.named_parameters()}
    loss = lambda p, x: torch.func.functional_call(model, p, (x,)).sin().mean()
    f = lambda p, x: torch.func.grad_and_value(loss, (0, 1))(p, x)
    check_compiled(f, params, batch(NON_EMPTY, 4), in_dims=(None, 0))


def test_vjp_and_jvp_inside():
    def f(x):
        y, pull = torch.func.vjp(lambda a: a.softmax(0), x)
        return *pull(y), *torch.func.jvp(lambda a: a.sum(0).sin(), (x,), (y,))

    xs = batch(NON_EMPTY, 4)
    got = compiled(nestvmap.vmap(f))[0](nestvmap.jagged(xs))
    assert_close([column.unbind() for column in got], list(zip(*map(f, xs))))


@pytest.mark.parametrize("train", [False, True])
def test_padded_in_and_out_around_an_encoder_layer(train):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True).train(train)

    class Model(nn.Module):
        def forward(self, x, mask):
            out = nestvmap.vmap(layer)(Jagged.from_padded(x, mask=mask))
            return out.to_padded(size=x.shape[1])

    g, counter = compiled(Model())
    for lengths in ((3, 6, 1), (2, 2, 5)):
        x = torch.randn(3, 6, 8, requires_grad=True)
        mask = torch.arange(6) < torch.tensor(lengths)[:, None]
        want = torch.stack([F.pad(layer(r[:n]), (0, 0, 0, 6 - n)) for r, n in zip(x, lengths)])
        assert_same_with_gradients(g(x, mask), want, [x, *layer.parameters()])
    assert counter.frame_count == 1


def test_narrow_then_attention():
    f = lambda x: attend(x).sum(0)
    g, counter = compiled(lambda j: nestvmap.vmap(f)(j.narrow(0, 1, 2)), "inductor")
    for lengths in ((3, 6, 1, 2), (2, 2, 5, 9, 1)):
        xs = [x.requires_grad_() for x in batch(lengths, 8)]
        assert_same_with_gradients(g(nestvmap.jagged(xs)), loop(f, xs[1:3]), xs[1:3])
    assert counter.frame_count == 1


@pytest.mark.parametrize("inside", [False, True])
def test_views_of_a_batch(inside):
    def views(j):
        return j.view(-1, -1, 8), j.view(j.shape[0], j.shape[1], 2, 4), j[1:]

    f = lambda x: x.sin().sum(0)
    each = lambda batches: [nestvmap.vmap(f)(j) for j in batches]
    xs = batch(LENGTHS, 8)
    j = nestvmap.jagged(xs)
    got = compiled(lambda j: each(views(j)))[0](j) if inside else compiled(each)[0](views(j))
    want = loop(f, xs)
    assert_close(got, [want, want.view(-1, 2, 4), want[1:]])


def test_jagged_built_inside_and_returned():
    f = lambda x: (x.softmax(0), x[1:] - x[:-1], x @ x.T)
    g, counter = compiled(lambda v, o: nestvmap.vmap(f)(Jagged.from_offsets(v, o)), dynamic=True)
    for lengths in ((3, 6, 1, 2), (2, 2, 5)):
        xs = batch(lengths, 8)
        out = g(torch.cat(xs), torch.tensor((0, *lengths)).cumsum(0))
        assert_close([j.unbind() for j in out], list(zip(*map(f, xs))))
        assert_close(nestvmap.vmap(torch.sum)(out[1]), loop(lambda x: f(x)[1].sum(), xs))
    assert counter.frame_count == 1


def test_nested_tensors_and_lists():
    f, xs = (lambda x: x.cumsum(0)), batch(NON_EMPTY, 8)
    want = [f(x) for x in xs]
    strided = torch.nested.nested_tensor(xs)
    for given in (
        torch.nested.nested_tensor(xs, layout=torch.jagged),
        nestvmap.jagged(strided),
        xs,
    ):
        assert_close(list(compiled(nestvmap.vmap(f))[0](given).unbind()), want)
    assert_close(list(compiled(nestvmap.vmap(f), fullgraph=False)[0](strided).unbind()), want)


def test_lists_of_numbers_that_change():
    f, xs = (lambda x, scale, k: x[:k].sum(0) * scale), batch((2, 5, 3), 4)
    g = compiled(nestvmap.vmap(f))[0]
    for numbers in (
        ([0.1, 0.2, 0.3], [1, 2, 3]),
        ([0.4, 0.5, 0.7], [2, 0, -1]),
        ([1.5, 1.5, 1.5], [4, 4, 4]),
        ([2.5, 0.5, 0.0], [3, 4, 2]),
    ):
        assert_close(g(nestvmap.jagged(xs), *numbers), torch.stack([*map(f, xs, *numbers)]))


def test_stock_vmap():
    f, xs = (lambda x: x.sin().sum(0)), batch(LENGTHS, 8)
    dense = torch.randn(3, 2, 8)
    with nestvmap.install():
        assert_close(compiled(torch.func.vmap(f))[0](nestvmap.jagged(xs)), loop(f, xs))
        assert_close(compiled(torch.func.vmap(f))[0](dense), loop(f, dense))
        grad = torch.func.vmap(torch.func.grad(lambda x: f(x).sum()))
        assert_close(compiled(grad)[0](dense), dense.cos())


@pytest.mark.parametrize("test", [lambda n: n > 8, lambda n: n <= 8, lambda n: 2 * n - 1 >= 17])
def test_branches_on_lengths_are_guarded(test):
    f = lambda x: x.sum(0) if test(x.shape[0]) else x.mean(0)
    g, counter = compiled(nestvmap.vmap(f), fullgraph=False)
    for low, high in ((2, 9), (3, 7), (9, 20), (10, 15), (2, 9)):
        xs = random_batch(low, high)
        assert_close(g(nestvmap.jagged(xs)), loop(f, xs))
    assert counter.frame_count == 2
    mixed = batch((8, 9, 2), 8)
    assert_close(g(nestvmap.jagged(mixed)), loop(f, mixed))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


class ReverseWithoutOps(Reverse):
    @staticmethod
    def forward(ctx, x):
        return x


def reverse_a_buffer(x):
    total = torch.zeros(8)
    total += x.sum(0)
    return Reverse.apply(total)


def with_a_break(x):
    y = x.sin()
    torch._dynamo.graph_break()
    return y.sum(0) / x.shape[0]


UNTRACEABLE = {
    "a condition on a tensor": lambda x: x.sum(0) if x.sum() > 0 else x.mean(0),
    "range": lambda x: sum(x[i] for i in range(x.shape[0])),
    "unruled": lambda x: unruled(x)[0],
    "graph_break": with_a_break,
    "Reverse.apply": lambda x: Reverse.apply(x).sum(0),
    "ReverseWithoutOps.apply": lambda x: ReverseWithoutOps.apply(x).sum(0),
    "reverse_a_buffer": reverse_a_buffer,
    "checkpoint": lambda x: torch.utils.checkpoint.checkpoint(
        torch.sin, x, use_reentrant=False
    ).sum(0),
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_what_cannot_be_traced_runs_eagerly_or_is_named(name):
    f, xs = UNTRACEABLE[name], [x.requires_grad_() for x in batch(NON_EMPTY, 8)]
    g = compiled(lambda j: nestvmap.vmap(f)(j) * 2, fullgraph=False)[0]
    assert_same_with_gradients(g(nestvmap.jagged(xs)), loop(f, xs) * 2, xs)
    torch._dynamo.reset()
    with pytest.raises(torch._dynamo.exc.TorchDynamoException, match=name):
        compiled(nestvmap.vmap(f))[0](nestvmap.jagged(xs))


def test_giving_up_on_one_function_leaves_the_others_compiled():
    xs = batch(NON_EMPTY, 8)
    compiled(nestvmap.vmap(with_a_break), fullgraph=False)[0](nestvmap.jagged(xs))
    g, counter = compiled(nestvmap.vmap(lambda x: x.sum(0)), fullgraph=False)
    g(nestvmap.jagged(xs))
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    "make", [torch.sin, lambda x: x.shape[0], lambda x: torch.zeros(8).add_(x.sum(0))]
)
def test_a_stored_value_is_the_last_examples(make):
    module, j = types.SimpleNamespace(), nestvmap.jagged(batch(NON_EMPTY, 8))

    def f(x):
        module.kept = make(x)
        return x.sum(0)

    compiled(nestvmap.vmap(f), fullgraph=False)[0](j)
    last = make(j.unbind()[-1])
    assert type(module.kept) is type(last)
    torch.testing.assert_close(module.kept, last)


def test_write_to_a_shared_tensor_takes_the_loop():
    shared = torch.zeros(8)

    def f(x):
        shared[0] += 1
        return x

    compiled(nestvmap.vmap(f, fallback="allow"), fullgraph=False)[0](
        nestvmap.jagged(batch(NON_EMPTY, 8))
    )
    assert shared[0] == len(NON_EMPTY)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_module_inside(fullgraph):
    layer = nn.Linear(8, 3)
    inner = torch.compile(layer, backend="aot_eager", fullgraph=fullgraph)
    f, xs = (lambda x: inner(x).sum(0)), batch(LENGTHS, 8)
    want = loop(lambda x: layer(x).sum(0), xs)
    assert_close(nestvmap.vmap(f, fallback="error")(xs), want)
    assert_close(compiled(nestvmap.vmap(f))[0](nestvmap.jagged(xs)), want)


def test_shared_random_ops_draw_for_each_example():
    def f(x):
        ones = torch.ones(64)
        return (
            F.dropout(ones), torch.randn(2), torch.rand_like(ones), torch.randperm(64),
            torch.normal(0.0, 1.0, (2,)), torch.empty(2).uniform_(), torch.randint(99, (9,)),
        )  # fmt: skip

    g = compiled(nestvmap.vmap(f, randomness="different"))[0]
    for out in g(nestvmap.jagged(batch(NON_EMPTY, 8))):
        assert len(out.unique(dim=0)) == len(NON_EMPTY)


def test_bert_in_one_graph():
    from transformers import BertConfig, BertModel

    config = BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2,
        intermediate_size=32, max_position_embeddings=32,
    )  # fmt: skip
    model = BertModel(config, add_pooling_layer=False).eval()
    f = lambda ids: model(ids[None]).last_hidden_state[0].mean(0)
    g, counter = compiled(nestvmap.vmap(f))
    for lengths in ((3, 6, 2, 2), (9, 2, 32)):
        xs = batch(lengths, dtype=torch.int64)
        assert_same_with_gradients(g(nestvmap.jagged(xs)), loop(f, xs), list(model.parameters()))
    assert counter.frame_count == 1
