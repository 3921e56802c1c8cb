"""One pass from the outside: a group's columns go in, and its results and writes come out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.memory import alias
from nestvmap.batching.narrowing import as_index
from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.signals import Rerun, Signal
from nestvmap.batching.size import make_number
from nestvmap.batching.state import THREAD
from nestvmap.batching.tensor import BatchedNested, from_batch, to_batch
from nestvmap.call import outputs, writeback
from nestvmap.call.groups import Column, Group
from nestvmap.call.inputs import Mapped
from nestvmap.errors import MultiLevelError
from nestvmap.interpreter.ladder import describe
from nestvmap.interpreter.run import Run
from nestvmap.nested import Jagged
from nestvmap.python.numbers.lender import Lender
from nestvmap.python.state import fields
from nestvmap.report import user_line


@dataclass
class Finished:
    """What a pass gave for the examples that stayed to its end."""

    results: outputs.Results
    written: list[tuple[Column, Tensor | Jagged]]  # the new values of mapped inputs

    def first(self, count: int) -> Finished:
        """The same for only the first `count` examples."""
        index = as_index(range(count))
        with torch.enable_grad():
            leaves = [
                leaf if leaf.dim is None else replace(leaf, value=leaf.value[index])
                for leaf in self.results.leaves
            ]
            written = [(column, batch[index]) for column, batch in self.written]
        whole = self.results
        return Finished(
            outputs.Results(whole.indices[index], leaves, whole.forms, whole.build), written
        )

    def writes(self) -> list[writeback.Write]:
        return [writeback.plan(column, self.results.indices, new) for column, new in self.written]


def run_pass(
    run: Run, call: Callable[[list[Any]], Any], group: Group, out_dims: Any
) -> Finished | None:
    """Call the function on `group`. Returns None if it did not reach its end."""
    lender = Lender(run, THREAD.call)
    try:
        finished = _run(run, lender, call, group, out_dims)
    finally:
        fields.take_back(run)
    if finished is not None and not run.spoiled and lender.recall() and not run.plain:
        return finished.first(1)
    return finished


def _run(
    run: Run, lender: Lender, call: Callable[[list[Any]], Any], group: Group, out_dims: Any
) -> Finished | None:
    values = [_enter(run, column, group.indices) for column in group.columns]
    try:
        with run.mode, lender:
            out = call(group.build(values))
    except (Exception, Signal) as error:
        _torch.end_checkpoints(error)
        if _torch.is_control_flow(error) or isinstance(error, MultiLevelError):
            raise
        if isinstance(error, Exception):
            signal = Rerun(LoopOnly.EXCEPTION, describe(error), may_fail=True)
            signal.line = user_line(error.__traceback__)
            signal.__cause__ = error if run.recorder.fallback == "error" else None
            run.spoil(signal)
        elif run.spoiled is None:
            raise
        error.__traceback__ = error.__traceback__ if run.recorder.fallback == "error" else None
        torch.set_grad_enabled(run.context.grad_mode)  # the function never got to restore it
        return None
    if run.spoiled:
        return Finished(outputs.flatten(None, None, ()), [])
    if run.context.grad_mode or not run.context.may_record:
        return run.apply(_leave, group, values, out, out_dims)
    with torch.enable_grad():  # the function has turned gradients on, so results keep their history
        finished = run.apply(_leave, group, values, out, out_dims)
    if any(batch.requires_grad for _, batch in finished.written):
        run.spoil(Rerun(LoopOnly.GRADIENTS_ON))
    return finished


def _enter(run: Run, column: Column, indices: Sequence[int]) -> Any:
    if column.numbers:
        assert isinstance(column.batch, Tensor)
        return make_number(run, column.batch)
    x, source = from_batch(run, column.batch), column.items
    alias.memory_of(run, x).is_input = True
    if not isinstance(source, Mapped):
        x.source = source.__getitem__
        x.row_major = all(map(Tensor.is_contiguous, map(source.__getitem__, indices)))
        return x
    x.source = lambda i: source.examples[i]
    if x.packed is source.value and x.packed.requires_grad:
        x.packed = x.packed[:]  # as in the loop, `autograd.grad` tells it from other uses
    if isinstance(source.value, Jagged):
        x.row_major = x.axes == tuple(range(len(x.axes))) and source.value.values().is_contiguous()
    elif not source.nested:
        x.row_major = source.value[0].is_contiguous()
    return x


def _leave(run: Run, group: Group, values: list[Any], out: Any, out_dims: Any) -> Finished:
    fields.check_unchanged(run)
    results = outputs.flatten(out, out_dims, run.indices)
    for leaf in results.leaves:
        if run.plain:
            leaf.value = run.real(leaf.value)
        else:
            leaf.value = outputs.leave_pass(run, leaf.value, leaf.dim, leaf.name)
    written = [
        (column, to_batch(alias.latest(run, x)))
        for column, x in zip(group.columns, values)
        if type(x) is BatchedNested and x.memory.version
    ]
    finished = Finished(results, written)
    if any(write.may_be_refused() for write in finished.writes()):
        run.spoil(Rerun(LoopOnly.BAD_CALL, "a write to an input that autograd protects"))
    return finished
