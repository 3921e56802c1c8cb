"""The layer that Dynamo traces: it turns each op of the user's function into a graph node."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nestvmap._compat import _dynamo, _dynamo_patches, _torch
from nestvmap._compat._registry import Feature, why_lost
from nestvmap.batching.state import OP, PAUSED, Phase
from nestvmap.call import inputs, outputs
from nestvmap.call.groups import Column, make_group
from nestvmap.call.inputs import Mapped, batch_size, find_mapped
from nestvmap.compiler import steps
from nestvmap.compiler.values import NUMBERS, TracedNumber, TracedTensor
from nestvmap.control import hooks
from nestvmap.nested import Jagged, Partition

CONSTANTS = (str, complex, torch.dtype, torch.device, torch.layout, torch.memory_format)


class Tracer(TorchFunctionMode):
    idle = OP

    def __init__(self, token: Tensor) -> None:
        self.token = token
        self.phase = OP
        self.has_twins = False
        self.values: dict[str, Any] = {}
        self.inputs: list[tuple[Partition, Any]] = []

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.phase is PAUSED:
            return op(*args, **(kwargs or {}))
        return self.dispatch(op, args, kwargs or {})

    def shift(self, phase: Phase) -> Phase:
        before, self.phase = self.phase, phase
        return before

    def varies(self, x: Any) -> bool:
        return isinstance(x, (TracedTensor, TracedNumber))

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is Tensor.__iter__:
            return iter(self.dispatch(Tensor.unbind, args, kwargs))
        if op is Tensor.__len__:  # from torch 2.12 a patch does this, as the mode is not asked
            return self.dispatch(Tensor.size, (*args, 0), kwargs)
        if op is math.prod:
            return functools.reduce(operator.mul, args[0], kwargs.get("start", 1))
        number, simple = steps.number_of(op)
        found: list[Any] = []
        self._name((args, kwargs), found, specialise=False)
        varies = any(self.varies(x) for x in found)
        effects = not simple or "out" in kwargs or "inplace" in kwargs
        if varies and steps.is_math(number):
            return self.apply(steps.call_math, number, *args)
        if varies or effects or (found and self.has_twins):
            return self._step(number, True, *self._name((args, kwargs), []))
        out = op(*args, **kwargs)  # Dynamo's own business, like any op outside vmap
        made: list[Any] = []
        self._name(out, made, specialise=False)
        if made:
            self._step(steps.number_of(steps.note_new)[0], False, (made, found), {})
        return out

    def apply(self, function: Any, *args: Any, specialise: bool = True) -> Any:
        """`function(run, *args)`, for the pass in which the nodes run."""
        number = steps.number_of(function)[0]
        return self._step(number, False, self._name(args, [], specialise), {})

    def call(self, function: Any, *args: Any) -> Any:
        return self.apply(steps.call, steps.number_of(function)[0], *args)

    def _step(self, number: int, is_op: bool, args: Any, kwargs: Any) -> Any:
        with _torch.no_torch_function():
            self.token, *tensors = steps.step(self.token, number, is_op, args, kwargs)
            failure, described, self.has_twins = steps.outcome()
            if failure is not None:
                _dynamo.graph_break(failure)
            return self._build(described, tensors)

    def _name(self, item: Any, found: list[Any], specialise: bool = True) -> Any:
        """`item` with the names of slots for per-example values, and constants for symbols."""
        if isinstance(item, (Tensor, TracedNumber)):
            found.append(item)
            if not self.varies(item):
                return item
            slot = item.slot  # type: ignore[union-attr]
            if self.values.get(slot) is not item:
                _dynamo.graph_break("a per-example value from an earlier call is used")
            return slot
        if isinstance(item, (tuple, list)):
            parts = [self._name(part, found, specialise) for part in item]
            return parts if isinstance(item, list) else tuple(parts)
        if isinstance(item, dict):
            return {key: self._name(value, found, specialise) for key, value in item.items()}
        if isinstance(item, slice):
            return slice(*self._name((item.start, item.stop, item.step), found, specialise))
        if specialise and isinstance(item, (int, float)):
            return _dynamo.guard_scalar(item)
        if specialise and not (item is None or item is ... or isinstance(item, CONSTANTS)):
            _dynamo.graph_break(f"an op takes a {type(item).__name__}, which a graph cannot hold")
        return item

    def _build(self, described: Any, tensors: list[Tensor]) -> Any:
        kind = described[0]
        if kind == "constant":  # Dynamo cannot guard on what `outcome` returns, but on a copy
            _, value, type_name = described
            if type_name in ("bool", "NoneType"):
                return None if type_name == "NoneType" else not not value  # noqa: SIM208
            return value * 1 if type_name in ("int", "float", "str") else value
        if kind == "tensor":
            return tensors[described[1]]
        if kind == "sequence":
            parts = [self._build(part, tensors) for part in described[2]]
            if described[1] in ("list", "tuple"):
                return parts if described[1] == "list" else tuple(parts)
            if described[1] == "Size":
                return torch.Size(parts)
            return getattr(torch.return_types, described[1])(parts)
        slot = described[1]
        if kind == "example":
            if slot not in self.values:
                self.values[slot] = tensors[described[2]].as_subclass(TracedTensor)
                self.values[slot].slot = slot
            self.values[slot].dims = self._build(described[3], tensors)
        elif slot not in self.values:
            self.values[slot] = NUMBERS[kind](slot)
        return self.values[slot]

    def follow(self, f: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        hooks.SHARED.tracer = self
        try:
            with self:
                self.apply(steps.start_watch)
                return f(*args, **kwargs)
        finally:
            hooks.SHARED.tracer = None

    def enter(self, column: Column) -> Any:
        batch, source = column.batch, column.items
        writable = isinstance(source, Mapped) and not source.nested
        if column.numbers:
            return self.apply(steps.enter_numbers, batch)
        if isinstance(batch, Tensor):
            return self.apply(steps.enter_tensor, batch, (), (), writable)
        packed, dims, axes, _ = batch._parts
        total = packed.shape[0] if len(axes) == 1 else None
        sizes = [self._size(d, total) if isinstance(d, Partition) else d for d in dims]
        return self.apply(steps.enter_tensor, packed, sizes, axes, writable)

    def _size(self, partition: Partition, total: Any) -> Any:
        for known, size in self.inputs:
            if known is partition:
                return size
        bounds = self.bounds(partition)
        size = self.apply(steps.enter_size, partition.lengths, total, bounds, specialise=False)
        self.inputs.append((partition, size))
        return size

    def bounds(self, partition: Partition) -> Any:
        return partition.guarded_bounds()

    def leave(self, leaf: outputs.Leaf, count: int) -> Any:
        if isinstance(leaf.value, outputs.Objects):
            items, static = leaf.value.items, leaf.value.static
            return outputs.Objects(items if static else items * _dynamo.guard_scalar(count), static)
        out = self.apply(steps.leave, leaf.value, leaf.dim, leaf.name)
        if leaf.dim is None or isinstance(out, Tensor):
            return out
        packed, sizes, axes = out
        dims = [self._partition(*d) if isinstance(d, tuple) else d for d in sizes]
        return Jagged(packed, tuple(dims[:-1]), axes, dims[-1])

    def _partition(self, size: Any, lengths: Tensor) -> Partition:
        for partition, known in self.inputs:
            if known is size:
                return partition
        self.inputs.append((Partition(lengths), size))
        return self.inputs[-1][0]


_dynamo_patches.close_gaps(Tracer, TracedTensor, TracedNumber, steps.is_op)


@torch.compiler.assume_constant_result
def _why_not() -> str | None:
    return why_lost(Feature.BATCHING, Feature.COMPILE)


@torch.compiler.assume_constant_result
def is_method_of(f: Any, kind: type) -> bool:
    return inputs.is_method_of(f, kind)


def trace(batched: Any, in_dims: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    steps.prepare()
    if (reason := _why_not()) is not None:
        _dynamo.graph_break(reason)
    mapped, build = find_mapped((), in_dims, args, batched.lists)
    count = batch_size(mapped)
    if hooks.SHARED.tracer is not None or steps.inside_dense_vmap():
        _dynamo.graph_break("it is inside another vmap")
    if batched.chunk_size is not None and batched.chunk_size < count:
        _dynamo.graph_break("chunk_size divides the batch")
    if batched.batch_norm == "batch":
        _dynamo.graph_break('batch_norm is "batch"')
    group = make_group(mapped)
    batches = [column.batch for column in group.columns if not column.numbers]
    first = batches[0].values() if isinstance(batches[0], Jagged) else batches[0]
    tracer = Tracer(steps.begin(first, count, batched.randomness))
    args = build(group.build([tracer.enter(column) for column in group.columns]))
    results = outputs.flatten(tracer.follow(batched.f, args, kwargs), batched.out_dims, ())
    for leaf in results.leaves:
        leaf.value = tracer.leave(leaf, count)
    tracer.apply(steps.end)
    return outputs.finish(results, mapped)
