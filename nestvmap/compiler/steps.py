"""The graph nodes. They share one pass, which a token threads through them in order.

A per-example value never enters the graph: it stays in a numbered slot, and a node's arguments name
it by a string. What a node made is described in the session's `outcome`, which `nodes` reads.
"""

from __future__ import annotations

import contextlib
import threading
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _dynamo, _torch
from nestvmap._compat._dynamo_effects import Watch
from nestvmap.batching.arithmetic import REAL, in_graph
from nestvmap.batching.batch import Batch
from nestvmap.batching.layout import agree
from nestvmap.batching.memory import alias, policy
from nestvmap.batching.number import Number
from nestvmap.batching.randomness import Rewind
from nestvmap.batching.reasons import NotCompiled
from nestvmap.batching.registry import RULES, Op, name_of, resolve
from nestvmap.batching.signals import Rerun, Signal, Stop
from nestvmap.batching.size import Size, make_number, make_size
from nestvmap.batching.state import THREAD, Pass
from nestvmap.batching.tensor import BatchedNested, dense, is_batched, operands, wrap
from nestvmap.call import outputs
from nestvmap.control import hooks
from nestvmap.errors import NestvmapError
from nestvmap.interpreter.dispatch import Dispatcher
from nestvmap.nested import Partition
from nestvmap.report import Recorder

SLOT = "nestvmap slot "
_FUNCTIONS: list[Op] = []
_NUMBERS: dict[Op, int] = {}
# Their backward asks for the number of elements, outside `sizes_from_values`. So `step` asks first.
_COUNT_IN_BACKWARD = frozenset(resolve("prod cumprod"))


class Session:
    watch: Watch  # only while Dynamo traces

    def __init__(self, run: Dispatcher) -> None:
        self.run = run
        self.slots: list[Any] = []
        self.numbers: dict[int, int] = {}  # from the id of a value to its slot
        self.inputs: list[tuple[BatchedNested, Tensor, bool]] = []  # with buffer, and if writable
        self.stand_ins: list[Tensor] = []
        self.token: Any = None
        self.outcome: Any = None  # why the last node failed or None, and its results

    def load(self, item: Any) -> Any:
        if type(item) is str and item.startswith(SLOT):
            return self.slots[int(item.removeprefix(SLOT))]
        if isinstance(item, (tuple, list)):
            return (list if isinstance(item, list) else tuple)(map(self.load, item))
        if isinstance(item, dict):
            return {key: self.load(value) for key, value in item.items()}
        if type(item) is slice:
            return slice(*self.load((item.start, item.stop, item.step)))
        return item

    def describe(self, item: Any, tensors: list[Tensor]) -> Any:
        """`item` in constants. The tensors that the graph has to carry go into `tensors`."""
        if is_batched(item):
            if id(item) not in self.numbers:
                self.numbers[id(item)] = len(self.slots)
                self.slots.append(item)
            name = f"{SLOT}{self.numbers[id(item)]}"
            if isinstance(item, Number):
                return item.kind.__name__, name
            self.describe(item.dims, tensors)  # so that every run numbers the slots alike
            tensors.append(self.stand_in(item))
            return "example", name, len(tensors) - 1
        if isinstance(item, Tensor):
            tensors.append(item)
            return "tensor", len(tensors) - 1
        if isinstance(item, (tuple, list)):
            named = type(item) is torch.Size or type(item).__module__ == "torch.return_types"
            kind = type(item) if named else list if isinstance(item, list) else tuple
            return "sequence", kind, [self.describe(part, tensors) for part in item]
        return "constant", int(item) if type(item) is torch.SymInt else item

    def stand_in(self, x: BatchedNested) -> Tensor:
        """What Dynamo takes a per-example tensor for. No op reads it, so later runs need none."""
        if _dynamo.current_node() is None:
            return self.token
        self.stand_ins.append(torch.empty((), dtype=x.dtype, device=x.device))
        return self.stand_ins[-1]


class _Thread(threading.local):
    session: Session | None = None


_THIS = _Thread()


def session() -> Session:
    assert _THIS.session is not None
    return _THIS.session


def is_op(function: Op) -> bool:
    """Whether a call of a torch function would reach the mode in eager mode, and matter to it."""
    builtin = isinstance(function, types.BuiltinFunctionType)
    return function in RULES or (builtin and bool(_torch.overloads(function)))


@torch.compiler.assume_constant_result
def prepare() -> None:
    hooks.add()


@torch.compiler.assume_constant_result
def inside_dense_vmap() -> bool:
    return any(kind == "Vmap" for kind, _ in _torch.open_transforms())


def number_of(function: Op) -> int:
    """A graph cannot hold a function, so it holds this number."""
    if function not in _NUMBERS:
        _NUMBERS[function] = len(_FUNCTIONS)
        _FUNCTIONS.append(function)
    return _NUMBERS[function]


def begin(first: Tensor, count: int, randomness: str) -> Tensor:
    recorder = Recorder("error", "error")
    run = Dispatcher(Batch(count, first.device), randomness, recorder, Rewind(randomness))
    run.expect(run.context._replace(watches_functions=False))  # `close_gaps` does
    _THIS.session = Session(run)
    _THIS.session.token = first.new_empty(0, dtype=torch.bool)
    return _THIS.session.token


def step(token: Tensor, number: int, of_torch: bool, args: Any, kwargs: Any) -> tuple[Tensor, ...]:
    """Run a torch op, or else a function that takes the pass first."""
    session, function = _THIS.session, _FUNCTIONS[number]
    if session is None or session.token is not token:
        raise NestvmapError(
            "The compiled graph of a vmap call was cut apart. Under DistributedDataParallel, set "
            "torch._dynamo.config.optimize_ddp = False."
        )
    run, failure, described = session.run, None, None
    tensors: list[Tensor] = []
    with _active(run), _dynamo.sizes_from_values():
        try:
            if run.ledger.has_twins and (node := _dynamo.current_node()) is not None:
                _check_twins(run, node)
            args, kwargs = session.load(args), session.load(kwargs)
            out = run.dispatch(function, args, kwargs) if of_torch else function(run, *args)
            if function in _COUNT_IN_BACKWARD and type(out) is BatchedNested:
                bool(out.packed.requires_grad and out.packed.numel() > 1)
            described = session.describe(out, tensors)
        except Signal as signal:
            failure = str(signal.error if isinstance(signal, Stop) else signal)
        except Exception as error:
            if _torch.is_control_flow(error):
                raise
            failure = f"{name_of(function)} raised {type(error).__name__}: {error}"
    if failure is not None and _dynamo.current_node() is None:
        raise NestvmapError(f"vmap could not be compiled: {failure}")
    session.outcome = failure, described
    if _dynamo.current_node() is not None:
        session.token = token.clone()
    if function is end:
        _THIS.session = None
        run.close()
    return session.token, *tensors


@contextlib.contextmanager
def _active(run: Dispatcher) -> Iterator[None]:
    outer, THREAD.run = THREAD.run, run
    try:
        with _dynamo.dual_level(any(kind == "Jvp" for kind, _ in _torch.open_transforms())):
            yield
    finally:
        THREAD.run = outer


class _OwnPass(Dispatcher):
    def apply(self, function: Op, *args: Any) -> Any:
        if _torch.functorch_active():  # torch would keep the transform's tensors as constants
            raise NestvmapError(
                "vmap could not be exported: torch.export cannot follow a torch.func transform."
            )
        with _torch.no_torch_function():
            return function(self, *args)


@contextlib.contextmanager
def own_pass(first: Tensor, count: int, randomness: str) -> Iterator[Dispatcher]:
    """A traced pass for a caller that runs the function itself."""
    recorder = Recorder("error", "error")
    run = _OwnPass(Batch(count, first.device), randomness, recorder, Rewind(randomness))
    _THIS.session = Session(run)
    try:
        with _active(run):
            yield run
    finally:
        _THIS.session = None
        run.close()


# The functions that `step` runs for the tracer.


def call(run: Dispatcher, number: int, *args: Any) -> Any:
    return _FUNCTIONS[number](*args)


def call_math(run: Dispatcher, number: int, *args: Any) -> Any:
    function = _FUNCTIONS[number]
    result = in_graph(run, function, args) if function in REAL else None
    return function(*args) if result is None else result


def enter_size(
    run: Pass, lengths: Tensor, total: Any, bounds: Any, offsets: Tensor | None = None
) -> Size:
    _torch.check(lengths.shape[0] == run.count)
    _torch.check(offsets is None or offsets.shape[0] == run.count + 1)
    size = make_size(run, Partition(lengths.to(run.device), total, offsets=offsets), (0, None))
    size.total, size.guarded = total, size.guarded if bounds is None else tuple(bounds)
    return size


def enter_numbers(run: Pass, values: Tensor) -> Number:
    return make_number(run, values.to(run.device))


def enter_tensor(run: Pass, packed: Tensor, dims: Any, axes: Any, writable: bool) -> BatchedNested:
    x = wrap(run, packed, dims, tuple(axes)) if axes else dense(run, packed)
    if x.axes and (rows := x.grid.rows).total is None:
        rows.total = rows.partition.learn_total(packed.shape[0])
    agree(packed, x.grid)
    alias.memory_of(run, x).is_input = True
    session().inputs.append((x, packed, writable))
    return x


def start_watch(run: Dispatcher) -> None:
    """The function is about to be called, so all that exists by now outlives it."""
    if _dynamo.current_node() is not None:
        session().watch = Watch(__package__)


def note_new(run: Dispatcher, result: Any, arguments: Any) -> None:
    found = operands(arguments, [])
    for x in found:
        run.ledger.shared.add(x)
    policy.mark_new(run.ledger.token, result, found)


def leave(run: Dispatcher, value: Any, dim: int | None, name: str) -> Any:
    """A result: a tensor, or the parts of a `Jagged` with each partition as (size, lengths)."""
    value = alias.latest(run, value)
    if dim is None or type(value) is not BatchedNested or not value.axes:
        return outputs.leave_pass(run, value, dim, name)
    dims = *value.dims, value.grid.rows
    # The caller may hold and write to the same numbers. `abs` is a copy that Inductor cannot drop.
    return value.packed, [(d, d.values.abs()) if type(d) is Size else d for d in dims], value.axes


def end(run: Dispatcher) -> None:
    """Hand the writes to mapped inputs to the caller."""
    if (node := _dynamo.current_node()) is not None:
        _check_stand_ins(run, node.graph, session().stand_ins)
        _check_python(run, session().watch)
    inputs = session().inputs
    storages = [id(_torch.storage_of(buffer)) for _, buffer, _ in inputs]
    for (x, buffer, writable), storage in zip(inputs, storages):
        if x.memory.version:
            if not writable or buffer in run.ledger.shared or storages.count(storage) > 1:
                run.abort(Rerun(NotCompiled.INPUT_WRITE))
            if node is not None:
                _dynamo.guard_own_memory(buffer)
            buffer.copy_(alias.latest(run, x).packed)


def _check_python(run: Dispatcher, watch: Watch) -> None:
    """Refuse what the loop would do once for each example, and a graph once for all."""
    if (line := watch.stop()) is not None:
        run.abort(Rerun(NotCompiled.PYTHON_STATE, line))
    if watch.drew() and run.randomness != "same":
        run.abort(Rerun(NotCompiled.PYTHON_DRAW))


def _check_stand_ins(run: Dispatcher, graph: torch.fx.Graph, stand_ins: list[Tensor]) -> None:
    """Refuse a graph in which Dynamo has gone round the mode and computed with a stand-in."""
    ids = set(map(id, stand_ins))
    for node in graph.nodes:
        if id(node.meta.get("example_value")) in ids and node.users:
            run.abort(_bypassed(next(iter(node.users))))


def _check_twins(run: Dispatcher, node: torch.fx.Node) -> None:
    """The same since the last step, for a plain tensor that lacks its per-example writes."""
    while (node := node.prev).target is not step:
        for given in node.all_input_nodes:
            x = given.meta.get("example_value")
            if isinstance(x, Tensor) and alias.latest(run, x) is not x:
                run.abort(_bypassed(node))


def _bypassed(node: torch.fx.Node) -> Rerun:
    name = getattr(node.target, "__name__", node.target)
    return Rerun(NotCompiled.DYNAMO_BYPASS, str(name))
