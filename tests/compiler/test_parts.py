"""A compiled function or module inside an eager call."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from support import LENGTHS, NON_EMPTY, batch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nestvmap
from nestvmap.batching import budget

pytestmark = pytest.mark.filterwarnings("ignore::nestvmap.PerformanceWarning")


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


def part(f, backend="eager"):
    return torch.compile(f, backend=backend, fullgraph=True)


def agrees(f, xs, leaves=(), **options):
    """Returns what `explain` says of the parts: "compiled", or why not."""
    report = nestvmap.explain(f, **options)(xs)
    with torch.compiler.set_stance("force_eager"):
        want = [f(x) for x in xs]
    assert_close(list(report.result), want, rtol=1e-4, atol=1e-4)
    if leaves:
        losses = sum(y.sin().sum() for y in report.result), sum(y.sin().sum() for y in want)
        assert_close(*(torch.autograd.grad(y, leaves) for y in losses), rtol=1e-3, atol=1e-3)
    return [e.reason or e.kind for e in report.events if e.kind in ("compiled", "eager")]


class Layer(nn.Linear):
    def forward(self, x):
        return x + super().forward(x).softmax(0) / math.sqrt(len(x) + 1)


def test_identical_layers_share_one_graph_for_all_lengths():
    model, counter = nn.Sequential(Layer(3, 3), Layer(3, 3)), CompileCounterWithBackend("aot_eager")
    for layer in model:
        layer.compile(backend=counter)
    f = lambda x: nestvmap.cond(x.sum() > -99 * x.shape[0], torch.sin, torch.cos, (model(x),))
    for lengths in (LENGTHS, (3, 2), (9, 3, 5)):
        xs = [x.requires_grad_() for x in batch(lengths, 3)]
        said = agrees(f, xs, [*xs, *model.parameters()], split="error", fallback="error")
        assert said == ["compiled"]
    assert counter.frame_count == 1


@dataclasses.dataclass
class Record:
    rows: torch.Tensor
    count: int


def test_trees_and_numbers_go_in_and_out():
    @part
    def g(given, *, scale, shape):
        x = given["x"]
        y = x[x[:, 0] > 0]
        return Record(y * scale, len(y)), {"w": given["w"] * 2, "x": x, "k": shape.numel()}

    def f(x):
        record, rest = g({"x": x, "w": torch.ones(3)}, scale=x.shape[0] / 2, shape=x.shape)
        assert rest["x"] is x
        rest["w"] += x[0]
        return record.rows.sum(0) * record.count + rest["w"] * rest["k"]

    assert agrees(f, batch(NON_EMPTY, 3), split="error", fallback="error") == ["compiled"]


def test_results_alias_as_in_the_loop():
    g = part(lambda y: (y[1:], (z := y * 2), z[:1], y.sum(0).expand(2, 3)))
    for written in range(5):

        def f(x, written=written):
            tensors = (y := x * 1), *g(y)
            tensors[written][0] += 1
            return torch.cat(tensors)

        assert agrees(f, batch((2, 4, 3), 3)) == ["compiled"]


def test_dropout_and_autocast():
    layer, xs = nn.Linear(64, 64), [torch.ones(n, 64, requires_grad=True) for n in (2, 2, 5)]
    g = part(lambda x: (F.dropout(x), layer(x)), "aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        report = nestvmap.explain(g, randomness="different")(xs)
        dropped, projected = report.result
        assert_close(list(projected), [layer(x) for x in xs])
    assert [event.kind for event in report.events] == ["compiled"]
    assert not torch.equal(dropped[0], dropped[1])
    assert_close(torch.autograd.grad(dropped.values().sum(), xs), tuple(dropped))


def test_a_step_of_a_loop():
    step = part(lambda i, h: (i + 1, h.tanh()))
    f = lambda x: nestvmap.while_loop(lambda i, h: i < x.shape[0], step, (x[0, 0] * 0, x))[1]
    assert agrees(f, batch((1, 3, 3), 3), split="error", fallback="error") == ["compiled"]


def test_a_checkpoint_repeats_a_part():
    layer, xs = Layer(3, 3), batch(NON_EMPTY, 3)
    g = part(layer)
    report = nestvmap.explain(lambda x: checkpoint(g, x, use_reentrant=False))(xs)
    assert [event.kind for event in report.events if event.what == "Layer"] == ["compiled"]
    losses = report.result.values().sin().sum(), sum(layer(x).sin().sum() for x in xs)
    assert_close(*(torch.autograd.grad(loss, layer.weight) for loss in losses))


def test_a_layer_with_a_hook_does_not_share_the_graph_of_one_without():
    model = nn.Sequential(Layer(3, 3), Layer(3, 3))
    model[1].register_forward_hook(lambda module, given, out: out * 2)
    for layer in model:
        layer.compile(backend="eager")
    assert agrees(model, batch(NON_EMPTY, 3)) == ["compiled"]


def test_a_part_keeps_to_the_memory_budget(monkeypatch):
    monkeypatch.setattr(budget, "bytes_for", lambda device: 2**12)
    g, xs = part(lambda x: (x[:, None] - x).sum()), batch((9, 10, 11) * 8, 3)
    assert agrees(g, xs) == ["compiled"]
    assert "memory budget" in str(nestvmap.explain(g)(xs))


def with_a_buffer(x):
    total = torch.zeros(3)
    total += x.sum(0)
    return part(lambda y: y + total)(x)


def with_a_returned_list(x):
    part(lambda given: (given, given[0] + 1))(items := [x])[0].append(x * 2)
    return items[-1]


def with_a_dict_returned_twice(x):
    first, second = part(lambda y: ({"y": y + 1},) * 2)(x)
    first["y"] = x
    return second["y"]


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (lambda x: part(lambda y: y - x.mean(0))(x), "not an argument"),
        (with_a_buffer, "not an argument"),
        (with_a_returned_list, "returns a container"),
        (with_a_dict_returned_twice, "returns a container"),
        (lambda x: part(lambda a, b: a[0] + (a is b))(items := [x], items), "container twice"),
        (lambda x: part(lambda y: y.mul_(2))(y := x * 1) + y, "writes to an argument"),
        (lambda x: part(lambda y: y if y.sum() > -99 else -y)(x), "branching"),
        (torch.func.grad(lambda x: part(torch.sum)(x)), "torch.func"),
    ],
)
def test_what_cannot_be_compiled_runs_eagerly_and_is_explained(f, reason):
    (said,) = agrees(f, batch(NON_EMPTY, 3), split="error", fallback="error")
    assert reason in said


def test_examples_that_run_alone_use_the_part_as_the_loop_does():
    layer, counter = nn.Linear(3, 3), CompileCounterWithBackend("aot_eager")
    g, xs = torch.compile(lambda x: layer(x).sin().sin(), backend=counter), batch((2, 2, 2), 3)
    f = lambda x: checkpoint(g, torch.from_numpy(x.numpy()), use_reentrant=False)
    losses = nestvmap.vmap(f)(xs).sum(), sum(layer(x).sin().sin().sum() for x in xs)
    assert_close(*(torch.autograd.grad(loss, layer.weight) for loss in losses))
    assert counter.frame_count == 1


def test_a_part_that_keeps_count_counts_every_example():
    seen, xs = [], batch((2, 3, 4), 3)
    g = part(lambda x: (seen.append(1), x.sum() * len(seen))[1])
    assert_close(nestvmap.vmap(g)(xs), torch.stack([x.sum() * i for i, x in enumerate(xs, 1)]))
    assert len(seen) == 3


def test_an_example_that_fails_raises_as_in_the_loop():
    with pytest.raises(IndexError):
        nestvmap.vmap(part(lambda y: y[2]))(batch(NON_EMPTY, 3))
