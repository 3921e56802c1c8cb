"""The kernels trace as opaque ops, with sizes that the compiler cannot see."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from nestvmap import kernels
from nestvmap.kernels import on_torch
from tests.kernels.cases import SMALL, Batch, assert_near, with_gradients

FIRST, SECOND = Batch([2, 4, 3], [3, 1, 2]), Batch([1, 6, 2, 5], [4, 4, 1, 7])
every_case = pytest.mark.parametrize("case", SMALL.values(), ids=SMALL)


class Unseen:
    """A batch whose totals are read from its offsets, so that tracing leaves them unbacked."""

    def __init__(self, x, y, p):
        self.x, self.y, self.p = x, y, p
        self.tx, self.ty, self.tp, self.max_x, self.max_y = (
            self.count(n) for n in (x[-1], y[-1], p[-1], x.diff().max(), y.diff().max())
        )

    @staticmethod
    def count(scalar):
        value = scalar.item()
        torch._check(value >= 0)
        return value

    def squares(self):
        squares = self.x.diff().square()
        return self.count(squares.sum()), self.count((squares * self.y.diff()).sum())

    def resized(self, case, operands):
        totals = {"x": self.tx, "y": self.ty, "p": self.tp, "b": self.x.shape[0] - 1}
        rows = (torch.arange(totals[kind]) for kind, *_ in case.shapes)
        return [x.index_select(0, index) for x, index in zip(operands, rows)]


def loss_and_gradients(function, operands):
    loss = lambda *xs: function(*xs).sin().sum()
    return torch.func.grad_and_value(loss, tuple(range(len(operands))))(*operands)


@every_case
def test_one_trace_of_func_grad_serves_other_lengths(case):
    def traced(x, y, p, *operands):
        batch = Unseen(x, y, p)
        return loss_and_gradients(partial(case.kernel, batch), batch.resized(case, operands))

    arguments = lambda b: (b.x, b.y, b.p, *case.operands(b, torch.float64))
    graph = make_fx(traced, tracing_mode="symbolic")(*arguments(FIRST))
    assert "torch.ops.nestvmap." in graph.code
    for batch in (SECOND, case.fit(Batch([1, 0], [1, 0]))):
        expected = loss_and_gradients(partial(case.loop, batch), arguments(batch)[3:])
        torch.testing.assert_close(graph(*arguments(batch)), expected, equal_nan=True)


class CompareWithFakes(TorchDispatchMode):
    seen = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        real = op(*args, **(kwargs or {}))
        if op.namespace == "nestvmap":
            self.seen += 1
            fake = op(*(x.to("meta") if isinstance(x, torch.Tensor) else x for x in args))
            for a, b in zip(*(x if isinstance(x, tuple) else (x,) for x in (real, fake))):
                assert (a.shape, a.dtype, a.storage_offset()) == (b.shape, b.dtype, 0)
                assert a.is_contiguous() and b.is_contiguous()
        return real


@every_case
def test_fake_results_describe_the_real_ones(case, backend):
    operands = case.operands(FIRST, torch.float32)
    with CompareWithFakes() as mode:
        with_gradients(partial(case.kernel, FIRST), operands)
    assert mode.seen


def test_inductor_calls_the_kernels_forward_and_backward():
    """Those whose backward is kernels alone: generating C++ for the rest takes most of a minute."""
    names = ["sum", "cumsum", "to_padded", "transpose", "matmul", "pair_matmul", "attention"]
    chosen = [SMALL[name] for name in names]

    @torch.compiler.allow_in_graph
    def run_cases(fields, operands):
        batch = SimpleNamespace(**fields)
        return [case.kernel(batch, *each) for case, each in zip(chosen, operands)]

    def run_all(x, y, p, operands):
        b = Unseen(x, y, p)
        sizes = {"tx": b.tx, "ty": b.ty, "tp": b.tp, "max_x": b.max_x, "max_y": b.max_y}
        return run_cases({"x": x, "y": y, "p": p, **sizes}, operands)

    operands = [
        [x.requires_grad_() for x in case.operands(FIRST, torch.float32)] for case in chosen
    ]
    leaves = [x for each in operands for x in each]
    compiled = torch.compile(run_all, fullgraph=True)
    results = []
    for function in (compiled, run_all):
        outs = function(FIRST.x, FIRST.y, FIRST.p, operands)
        cotangents = [out.detach().cos() for out in outs]
        results.append(
            [*outs, *torch.autograd.grad(outs, leaves, cotangents, materialize_grads=True)]
        )
    for actual, expected in zip(*results):
        assert_near(actual, expected)


def test_dynamo_traces_padding_directly():
    def round_trip(x, offsets):
        length = Unseen.count(offsets.diff().max())
        padded = kernels.to_padded(x, offsets, length, -1.0)
        return kernels.from_padded(
            padded + padded.sum(1, keepdim=True), offsets, Unseen.count(offsets[-1])
        )

    def loop(batch, x):
        parts = x.split(batch.lengths["x"])
        return torch.cat([part + part.sum(0) - (batch.max_x - len(part)) for part in parts])

    compiled = torch.compile(round_trip, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch in (FIRST, SECOND):
        operands = SMALL["cumsum"].operands(batch, torch.float64)
        actual = with_gradients(lambda x, batch=batch: compiled(x, batch.x), operands)
        expected = with_gradients(partial(loop, batch), operands)
        torch.testing.assert_close(actual, expected)


def test_inductor_leaves_a_shared_matrix_unexpanded(monkeypatch):
    @torch.compiler.allow_in_graph
    def shared(x, w, offsets):
        return kernels.segment_matmul(x, w.expand(offsets.shape[0] - 1, -1, -1, -1), offsets)

    strides, original = [], on_torch.segment_matmul
    spy = lambda x, w, offsets: strides.append(w.stride(0)) or original(x, w, offsets)
    monkeypatch.setattr(on_torch, "segment_matmul", spy)
    x, w = torch.randn(FIRST.tx, 1, 4), torch.randn(1, 4, 5)
    # Compiling `shared` itself would let Dynamo trace into it.
    compiled = torch.compile(lambda *args: shared(*args), fullgraph=True)
    assert_near(compiled(x, w, FIRST.x), x @ w[0])
    assert strides == [0]
