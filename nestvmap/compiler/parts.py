"""A compiled function inside an eager pass: a part. It runs as a compiled call on the same batch.

A part changes nothing but the state of the generators. So whatever goes wrong, in the compiler or
in the graph, the function can still run eagerly, and then does what the loop does.
"""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _dynamo, _dynamo_parts, _torch
from nestvmap._compat._dynamo_parts import Graphs
from nestvmap._compat._dynamo_variables import attributes_set
from nestvmap._compat._registry import Feature, why_lost
from nestvmap.batching.lists import BatchedList
from nestvmap.batching.memory import alias, policy
from nestvmap.batching.number import PYTHON
from nestvmap.batching.size import Size
from nestvmap.batching.state import THREAD, Fact, current
from nestvmap.batching.tensor import BATCHED
from nestvmap.batching.toolkit.noise import own_seeds
from nestvmap.compiler import crossing, steps
from nestvmap.compiler.nodes import CONSTANTS
from nestvmap.compiler.tracer import Tracer
from nestvmap.interpreter.run import REWRITES, Run
from nestvmap.python.state import objects, trees
from nestvmap.report import user_line

PLACE = "nestvmap place "
# How often one kind of call may fail to compile, and all kinds of one function together. A first
# call may fill a cache or set up a lazy module, so one failure does not settle it.
TRIES, ALL_TRIES = 2, 8
_GRAPHS: weakref.WeakKeyDictionary[Any, list[Graphs]] = weakref.WeakKeyDictionary()


class _Eager(Exception):
    """Why a part does not run compiled."""


def call(run: Run, function: Any, callback: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`function(*args, **kwargs)`, which `torch.compile` would give to Dynamo's `callback`."""
    start, target = time.perf_counter(), _target(function)
    try:
        with _torch.without_mode(run.mode) as innermost:
            if not innermost:
                raise _Eager("another TorchFunctionMode is on")
            hollow, values = run.attempt(_run, run, function, target, callback, (args, kwargs))
    except _Eager as eager:
        if run.recorder.timed:
            run.recorder.record("eager", _name(target), user_line(), str(eager))
    else:
        if run.recorder.timed:
            event = run.recorder.record("compiled", _name(target), user_line())
            event.seconds += time.perf_counter() - start
        return _swap(hollow, _filler(values), [], [])
    return function(*args, **kwargs)


def _target(function: Any) -> Any:
    """The user's own module or function."""
    function = getattr(function, "__wrapped__", function)
    owner = getattr(function, "__self__", None)
    of_torch = isinstance(owner, torch.nn.Module) and function.__name__.endswith("_call_impl")
    return owner if of_torch else function


def _name(target: Any) -> str:
    return getattr(target, "__name__", type(target).__name__)


def _swap(x: Any, replace: Callable[[Any, list[Any]], Any], log: list[Any], met: list[Any]) -> Any:
    """A tree with other leaves. `replace` logs those that it changes, and the rest is shared.

    `met` gets the mutable containers that are copied, and their copies.
    """
    kind, known = type(x), len(log)
    if kind is tuple:  # the usual containers, in few steps
        items = tuple([part if part is None else _swap(part, replace, log, met) for part in x])
        return items if len(log) > known else x
    if kind is dict:
        table = {k: y if y is None else _swap(y, replace, log, met) for k, y in x.items()}
        return _noted(x, table, met) if len(log) > known else x
    if kind is BatchedList or isinstance(x, (Tensor, str, torch.Size)):
        return replace(x, log)
    if (node := trees.open_node(x)) is None and dataclasses.is_dataclass(kind):
        node = trees.open_object(x) if _has_only_fields(x) else None
    if node is None:
        return replace(x, log)
    parts = [_swap(child, replace, log, met) for child in node.children]
    return _noted(x, node.make(parts), met) if len(log) > known else x


def _noted(x: Any, copy: Any, met: list[Any]) -> Any:
    if not isinstance(x, tuple):
        met.extend((x, copy))
    return copy


def _repeats(met: list[Any]) -> bool:
    """Whether one container would become two, so that a later change reaches only one."""
    if not torch.compiler.is_dynamo_compiling():
        return len(set(map(id, met))) < len(met)
    return any(type(x) is type(y) and x is y for i, x in enumerate(met) for y in met[:i])


def _has_only_fields(x: Any) -> bool:
    """Whether a copy of a dataclass that Dynamo makes has all its attributes."""
    traced = torch.compiler.is_dynamo_compiling()
    count = attributes_set(x) if traced else len(getattr(x, "__dict__", ()))
    return objects.can_open(type(x)) and count <= len(dataclasses.fields(x))


def _hollow(x: Any, log: list[Any]) -> Any:
    if (kind := type(x)) is BatchedList:
        raise _Eager("it takes a list that differs between examples")
    if kind in BATCHED or (kind is torch.Size and Size in map(type, x)) or _has_twin(x):
        log.append(x)
        return f"{PLACE}{len(log) - 1}"
    return x


def _has_twin(x: Any) -> bool:
    run: Any = THREAD.run
    return isinstance(x, Tensor) and run.ledger.has_twins and run.own(x) is not x


def _filler(values: list[Any]) -> Callable[[Any, list[Any]], Any]:
    def fill(x: Any, log: list[Any]) -> Any:
        if type(x) is str and x.startswith(PLACE):
            log.append(x)
            return values[int(x[len(PLACE) :])]
        return x

    return fill


def _run(run: Run, function: Any, target: Any, callback: Any, given: Any) -> Any:
    """The result with places for its per-example values, and those values."""
    if run.plain:
        raise _Eager("the function runs on plain tensors")
    run.check_context(True)
    table, found, met = crossing.Arguments(), list[Any](), list[Any]()
    given = _swap(given, _hollow, found, met)
    if _repeats(met):
        raise _Eager("it takes one container twice")
    places = [table.place(_own(run, x)) for x in found]
    form = repr(table.entries)
    # A checkpoint must save the same tensors when it repeats the call.
    key: Any = "eager part", id(target), form
    try:
        if reason := run.notes.get(key) or _obstacle(run):
            raise _Eager(reason)
        call = function, given, (form, str(places), run.randomness), _examples(run), table.tensors
        with own_seeds(run, run.device, pooled=True):
            (hollow, plain, form, tensors), inputs = _compiled(target, callback, table, call)
    except _Eager as eager:
        if Fact.CHECKPOINTS in run.seen and _torch.saved_tensor_hook() is not None:
            run.notes[key] = str(eager)
        raise
    ours, note_shared = set(map(id, table.tensors)), run.ledger.shared.add
    for x in inputs:
        if id(x) not in ours:
            note_shared(x)
    policy.mark_new(run.ledger.token, plain, inputs)
    theirs = {id(table.values[place]): x for place, x in zip(places, found)}
    return hollow, [theirs.get(id(y), y) for y in crossing.arrive(run, table, form, tensors)]


def _own(run: Run, x: Any) -> Any:
    return torch.Size(map(run.own, x)) if type(x) is torch.Size else run.own(x)


def _obstacle(run: Run) -> str | None:
    if _torch.functorch_active() or _torch.forward_mode_active() or run.rewrites is not REWRITES:
        return "it is inside a torch.func transform or the like"
    if _torch.dispatch_modes():
        return "a TorchDispatchMode is on"
    if run.guard.together:
        return 'batch_norm is "batch"'
    return why_lost(Feature.COMPILE)


def _examples(run: Run) -> Tensor:
    """An empty tensor that tells the graph the batch size and the device."""
    if "examples" not in run.cache:
        with _torch.lasting():
            run.cache["examples"] = torch.empty(run.count, 0, device=run.device)
    return run.cache["examples"]


def _compiled(target: Any, callback: Any, table: crossing.Arguments, call: Any) -> Any:
    """What the graph for this call gives, and the tensors that it has read."""
    graphs, run = _graphs_for(target, _dynamo_parts.backend_of(callback)), current()
    started: list[list[Tensor]] = []

    def before(needs: Any, inputs: list[Tensor]) -> None:
        if run.ledger.has_twins and any(map(_has_twin, inputs)):
            raise _Eager("it uses a per-example value that is not an argument")
        table.reserve(run, needs, inputs)
        started.append(inputs)

    try:
        if (out := graphs.run(before, *call)) is None:
            out = _compile(graphs, target, table, call, before)
    except Exception as error:
        if not started or _torch.is_control_flow(error):
            raise
        raise _Eager(f"its graph raised {_dynamo_parts.why(error)}") from None
    return out, started[0]


def _graphs_for(target: Any, backend: Any) -> Graphs:
    """Modules of one class share their graphs, as do the closures of one function."""
    known = _GRAPHS.setdefault(getattr(target, "__code__", type(target)), [])
    for graphs in known:
        if graphs.backend == backend:
            return graphs
    known.append(Graphs(_entry, f"vmap({_name(target)})", backend))
    return known[-1]


def _compile(graphs: Graphs, target: Any, table: crossing.Arguments, call: Any, before: Any) -> Any:
    short = [x.low < 2 for x in table.values if type(x) is Size]  # models often branch on that
    module = id(target) if isinstance(target, torch.nn.Module) else None
    failures = graphs.notes.setdefault((module, call[2], torch.is_grad_enabled(), *short), [])
    all_failures = graphs.notes.setdefault("all", [])
    if len(failures) >= TRIES or len(all_failures) >= ALL_TRIES:
        raise _Eager((failures or all_failures)[-1])
    try:
        with _outside_call(), _torch.marked_dynamic([call[3], *call[4]]):
            graphs.make(BATCHED | {BatchedList}, *call)
    except Exception as error:
        reason = _dynamo_parts.why(error)
    else:
        if (out := graphs.run(before, *call)) is not None:
            return out
        reason = "Dynamo has made no graph that fits the call"
    failures.append(reason)
    all_failures.append(reason)
    raise _Eager(reason)


@contextlib.contextmanager
def _outside_call() -> Iterator[None]:
    """The compiler's own code is no part of the function."""
    states = [(local, dict(vars(local))) for local in (THREAD, PYTHON)]
    trace, profile = sys.gettrace(), sys.getprofile()
    for local, _ in states:
        vars(local).clear()
    sys.settrace(None)
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.settrace(trace)
        sys.setprofile(profile)
        for local, state in states:
            vars(local).update(state)


def _entry(function: Any, given: Any, texts: Any, examples: Tensor, tensors: list[Tensor]) -> Any:
    """What Dynamo traces."""
    if not torch.compiler.is_dynamo_compiling():
        return None
    form, places, randomness = texts
    tracer = Tracer(examples, examples.shape[0], randomness)
    table = tracer.apply(crossing.enter, form, tensors)
    met: list[Any] = []
    args, kwargs = _swap(given, _filler([table[i] for i in _read(places)]), [], met)
    plain: list[Tensor] = []

    def hollow(x: Any, log: list[Any]) -> Any:
        if isinstance(x, Tensor) and not tracer.varies(x):
            twin = tracer.apply(alias.latest, x)
            x = twin if tracer.varies(twin) else x
        if tracer.varies(x) or (isinstance(x, torch.Size) and any(map(tracer.varies, x))):
            log.append(x)
            return f"{PLACE}{len(log) - 1}"
        if isinstance(x, Tensor):
            plain.append(x)
        elif not isinstance(x, (torch.Size, *CONSTANTS)):
            _dynamo.graph_break(f"it returns a {type(x).__name__}")
        return x

    results: list[Any] = []
    out = _swap(tracer.follow(function, args, kwargs), hollow, results, met)
    if _repeats(met):
        _dynamo.graph_break("it returns a container that it was given, or one container twice")
    form, tensors = tracer.apply(crossing.leave, table, results)
    tracer.apply(steps.end)
    return out, plain, form, tensors


@torch.compiler.assume_constant_result
def _read(text: str) -> tuple[int, ...]:
    return tuple(crossing.read(text))
