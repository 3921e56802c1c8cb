"""Per-example values on their way between an eager pass and the traced pass of a compiled part.

They travel as plain tensors and a form: the text of a literal, on which a graph guards at once.
Both passes number the values alike, in a table that has each one once.
"""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _dynamo_parts, _torch
from nestvmap.batching.grid import grid_of
from nestvmap.batching.memory import alias
from nestvmap.batching.number import Number
from nestvmap.batching.reasons import NotCompiled
from nestvmap.batching.signals import Rerun
from nestvmap.batching.size import Size, make_number
from nestvmap.batching.state import Fact, Pass
from nestvmap.batching.tensor import BatchedNested, wrap
from nestvmap.compiler import steps
from nestvmap.kernels.transfer import upload

Needs = dict[tuple[int, ...], int]  # the widest row, in bytes, by the places of the ragged sizes
read = functools.lru_cache(1024)(ast.literal_eval)


class Table:
    """Values, and what the other pass needs to make those that it does not have yet."""

    def __init__(self, known: Sequence[Any] = ()) -> None:
        self.values = list(known)
        self.places = {id(x): place for place, x in enumerate(known)}
        self.entries: list[tuple[Any, ...]] = []
        self.tensors: list[Tensor] = []

    def place(self, x: Any) -> int:
        if id(x) not in self.places:
            self.entries.append(("shape", self.dims(x)) if isinstance(x, tuple) else self.add(x))
            self.places[id(x)] = len(self.values)
            self.values.append(x)
        return self.places[id(x)]

    def dims(self, dims: Sequence[Any]) -> tuple[Any, ...]:
        """A fixed dim as it is, and a ragged one as its place in a tuple."""
        return tuple([(self.place(d),) if type(d) is Size else d for d in dims])

    def add(self, x: Any) -> tuple[Any, ...]:
        raise NotImplementedError


def _fill(values: list[Any], entries: Any, make: Callable[..., Any]) -> list[Any]:
    """Append the values that a `Table` has described."""
    for kind, dims, *rest in entries:
        dims = [values[d[0]] if type(d) is tuple else d for d in dims]
        values.append(torch.Size(dims) if kind == "shape" else make(kind, dims, *rest))
    return values


class Arguments(Table):
    """From the eager pass."""

    def add(self, x: Any) -> tuple[Any, ...]:
        if type(x) is BatchedNested:
            entry = "tensor", self.dims(x.dims), x.axes
            self.tensors.append(_uniform(x.packed))
            return entry
        if type(x) is not Size or x.low < 0:
            self.tensors.append(_uniform(upload(x.values, x.run.device)))
            return "number", ()
        partition, device = x.partition, x.run.device
        self.tensors += partition.on(device), partition.offsets(device), *partition.bounds_as_sizes
        return "size", ()

    def reserve(self, run: Pass, needs: Needs, inputs: list[Tensor]) -> None:
        """Narrow the pass if the results of the graph's ops would not fit the budget."""
        for places, row_bytes in needs.items() if run.budget else ():
            grid = grid_of(run, [self.values[place] for place in places])
            if grid.total * row_bytes > run.budget:
                ours = set(map(id, self.tensors))
                weights = [x.numel() * x.itemsize for x in inputs if id(x) not in ours]
                grid.reserve(row_bytes, max(weights, default=0))


def _uniform(packed: Tensor) -> Tensor:
    """With the usual strides and no base or offset, each of which could cost another graph."""
    if packed.stride() == _strides(packed.shape[1:]) and not packed.storage_offset():
        if not _torch.is_view(packed):
            return packed
        if not packed.requires_grad:
            return packed.detach()
    return packed.clone(memory_format=torch.contiguous_format)


@functools.lru_cache(256)
def _strides(fixed: torch.Size) -> tuple[int, ...]:
    return torch.empty(2, *fixed, device="meta").stride()


def enter(run: Pass, form: str, tensors: list[Tensor]) -> list[Any]:
    """In the traced pass: the table of `Arguments`."""
    remaining = iter(tensors)

    def make(kind: str, dims: list[Any], axes: Any = ()) -> Any:
        first = next(remaining)
        if kind == "tensor":
            return steps.enter_tensor(run, first, dims, axes, writable=False)
        if kind == "number":
            _torch.check(first.shape[0] == run.count)
            return steps.enter_numbers(run, first)
        offsets, low, high = next(remaining), next(remaining), next(remaining)
        return steps.enter_size(run, first, None, (low.shape[0] - 2, high.shape[0] - 2), offsets)

    return _fill([], read(form), make)


class _Results(Table):
    """From the traced pass."""

    def add(self, x: Any) -> tuple[Any, ...]:
        if isinstance(x, Number):
            self.tensors.append(x.values.clone())
            return "number", ()
        dims, memory = self.dims(alias.latest(x.run, x).dims), x.memory
        if memory is not None and memory.may_be_plain():
            x.run.abort(Rerun(NotCompiled.PART, "returns a view of a shared tensor"))
        tensors = [(i, y) for i, y in enumerate(self.values) if type(y) is BatchedNested]
        parent = next((i for i, y in tensors if memory and y.memory is memory), None)
        self.tensors.append(x.packed)
        return "tensor", dims, x.axes, parent, _overlaps(x), x.row_major, x.may_be_operand


def _overlaps(x: Any) -> bool:
    while type(x) is BatchedNested and x.link is not None and not x.link.opaque:
        x = x.link.parent
    return type(x) is BatchedNested and x.link is not None


def _needs(arguments: list[Any]) -> Needs:
    """A size that the part has computed counts as the first of those that it was given."""
    places = {id(x): place for place, x in enumerate(arguments) if type(x) is Size}
    first, needs = next(iter(places.values()), 0), Needs()
    for x in steps.session().slots:
        if type(x) is BatchedNested and x.link is None and not (x.memory and x.memory.is_input):
            key = tuple([places.get(id(x.dims[a]), first) for a in x.axes if places])
            row_bytes = math.prod(d for d in x.dims if type(d) is not Size) * x.dtype.itemsize
            needs[key] = max(needs.get(key, 0), row_bytes)
    return needs


def leave(run: Pass, arguments: list[Any], results: list[Any]) -> tuple[str, list[Tensor]]:
    """In the traced pass: the results, and what it has seen."""
    if any(type(x) is BatchedNested and x.memory.version for x in arguments):
        run.abort(Rerun(NotCompiled.PART, "writes to an argument"))
    if run.randomness == "same" and Fact.DREW in run.seen:  # other passes could not repeat it
        run.abort(Rerun(NotCompiled.PART, 'draws with randomness="same"'))
    _dynamo_parts.attach(_needs(arguments))
    table = _Results(arguments)
    places = [table.place(x) for x in results]
    seen = [fact.name for fact in run.seen], run.ops, int(run.weights)
    return repr((table.entries, places, seen)), table.tensors


def arrive(run: Any, arguments: Arguments, form: str, tensors: list[Tensor]) -> list[Any]:
    """In the eager pass: the results of `leave`."""
    entries, places, (facts, ops, weights) = read(form)
    remaining: Iterator[Tensor] = iter(tensors)
    values = arguments.values[:]

    def make(kind: str, dims: list[Any], axes: Any = (), parent: Any = None, *flags: bool) -> Any:
        if kind == "number":
            return make_number(run, next(remaining).to(run.host))
        y = wrap(run, next(remaining), dims, axes)
        overlaps, y.row_major, y.may_be_operand = flags
        if parent is not None:  # how it was taken is not known
            alias.attach(y, values[parent], None)
        if overlaps or (
            parent is not None and _overlaps(values[parent])
        ):  # so no pass writes to it
            alias.memory_of(run, y).entangle(alias.Memory(_torch.storage_of(y.packed)))
        return y

    _fill(values, entries, make)
    run.learn({Fact[name] for name in facts}, ops, weights)
    return [values[place] for place in places]
