"""The layer that Dynamo traces: it brings a batch in and out, and sends each op to `nodes`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nestvmap._compat import _dynamo, _dynamo_patches
from nestvmap._compat._registry import Feature, why_lost
from nestvmap.batching.state import OP, PAUSED, Phase
from nestvmap.call import inputs, outputs
from nestvmap.call.groups import Column, make_group
from nestvmap.call.inputs import Mapped, batch_size, find_mapped
from nestvmap.compiler import nodes, steps
from nestvmap.compiler.values import NUMBERS, TracedNumber, TracedTensor, dispatch
from nestvmap.control import hooks
from nestvmap.nested import Jagged, Partition


class Tracer(TorchFunctionMode):
    idle = OP

    def __init__(self, first: Tensor, count: int, randomness: str) -> None:
        nodes.begin(first, count, randomness, TracedTensor, *NUMBERS)
        self.phase = OP
        self.inputs: list[tuple[Partition, Any]] = []

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.phase is PAUSED:
            return op(*args, **(kwargs or {}))
        return dispatch(op, args, kwargs or {})

    def shift(self, phase: Phase) -> Phase:
        before, self.phase = self.phase, phase
        return before

    def varies(self, x: Any) -> bool:
        return isinstance(x, (TracedTensor, TracedNumber))

    def apply(self, function: Any, *args: Any, specialise: bool = True) -> Any:
        """`function(run, *args)`, for the pass in which the nodes run."""
        return nodes.apply(function, args, specialise)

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
    tracer = Tracer(first, count, batched.randomness)
    args = build(group.build([tracer.enter(column) for column in group.columns]))
    results = outputs.flatten(tracer.follow(batched.f, args, kwargs), batched.out_dims, ())
    for leaf in results.leaves:
        leaf.value = tracer.leave(leaf, count)
    tracer.apply(steps.end)
    return outputs.finish(results, mapped)
