"""One pass from the outside: a group's columns go in, and its results and changes come out."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.lists import BatchedList, rows_in
from nestvmap.batching.memory import alias
from nestvmap.batching.narrowing import as_index
from nestvmap.batching.number import exact
from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.signals import Exhausted, Rerun, Signal
from nestvmap.batching.size import make_number
from nestvmap.batching.state import THREAD, Fact
from nestvmap.batching.tensor import BatchedNested, from_batch, to_batch
from nestvmap.call import outputs, writeback
from nestvmap.call.groups import Column, Group
from nestvmap.call.inputs import Mapped
from nestvmap.call.watch import Watch
from nestvmap.errors import MultiLevelError
from nestvmap.interpreter.ladder import describe
from nestvmap.interpreter.run import Run
from nestvmap.kernels.transfer import await_downloads
from nestvmap.nested import Jagged
from nestvmap.python.numbers import items
from nestvmap.python.numbers.lender import Lender
from nestvmap.python.numbers.survey import survey_of
from nestvmap.python.state import edits
from nestvmap.python.state.snapshot import Snapshot
from nestvmap.report import user_line, user_stack

_requires_grad = operator.attrgetter("requires_grad")


class _Train(NamedTuple):
    """The edit that `requires_grad_` makes to an input."""

    target: Tensor

    def make(self) -> None:
        self.target.requires_grad_()


@dataclass
class Finished:
    """What a pass gave for the examples that stayed to its end."""

    results: outputs.Results
    written: list[tuple[Column, Tensor | Jagged]]  # the new values of mapped inputs
    edited: list[tuple[int, edits.Edit]] = field(default_factory=list)  # with each one's example

    def first(self, count: int) -> Finished:
        """The same for only the first `count` examples."""
        index, whole = as_index(range(count)), self.results
        with torch.enable_grad():
            leaves = [
                leaf if leaf.dim is None else replace(leaf, value=leaf.value[index])
                for leaf in whole.leaves
            ]
            written = [(column, batch[index]) for column, batch in self.written]
        results = outputs.Results(whole.indices[index], leaves, whole.forms, whole.build)
        return Finished(results, written, [x for x in self.edited if x[0] <= results.indices[-1]])

    def writes(self) -> list[writeback.Write]:
        return [writeback.plan(column, self.results.indices, new) for column, new in self.written]


def run_pass(
    run: Run, call: Callable[[list[Any]], Any], group: Group, out_dims: Any, watch: Watch
) -> tuple[Finished | None, str | None]:
    """Call the function on `group`. Returns its results, unless the pass is spoiled, and the name
    of something that it has changed for later examples.
    """
    given = edits.Given([_enter(run, c, group.indices) for c in group.columns], run)
    note_originals(given, group)
    out, finished = None, None
    try:
        with run.mode, watch.outside:
            out = call_on(given, group, call, watch.snapshot)
    except (Exception, Signal) as error:
        _torch.end_checkpoints(error)
        shown = run.recorder.fallback == "error" or not watch.reversible
        if run.guard.retries and _torch.is_out_of_memory(error):
            run.spoil(Exhausted())
        elif _torch.is_control_flow(error) or isinstance(error, MultiLevelError):
            raise
        elif isinstance(error, Exception):
            signal = Rerun(LoopOnly.EXCEPTION, describe(error), may_fail=True)
            signal.line = user_line(error.__traceback__)
            signal.stack = user_stack(error.__traceback__)
            signal.__cause__ = error if shown else None
            run.spoil(signal)
        elif run.spoiled is None:
            raise
        error.__traceback__ = error.__traceback__ if shown else None
    if THREAD.streams is not None:
        THREAD.streams.end()
        if THREAD.streams.meddled:
            run.spoil(Rerun(LoopOnly.GENERATOR))
    if run.spoiled is None:
        # If the function has turned gradients on, its results keep their history.
        try:
            with torch.set_grad_enabled(run.context.may_record):
                finished = run.apply(_leave, group, given, out, out_dims, watch)
        except Rerun:  # it has run out of memory, or a result cannot leave a batch
            if run.spoiled is None:
                raise
    plain, change = run.plain, watch.after_pass(run, given)
    if finished is not None and run.plain and not plain:  # which has made the first one's writes
        finished = Finished(finished.results, [], finished.edited).first(1)
    return finished, change


def note_originals(given: edits.Given, group: Group) -> None:
    for column, x in zip(group.columns, given):
        if not (column.numbers or isinstance(column.items, Mapped)):
            given.originals[id(x)] = x, column.items


def call_on(
    given: edits.Given, group: Group, call: Callable[[list[Any]], Any], snapshot: Snapshot
) -> Any:
    """The function's result, for arguments that are built around these leaves."""
    run, survey = given.run, survey_of(snapshot.route)
    if survey.exact:
        given[:] = map(exact, given)
    arguments = group.build(given)
    survey.expect({type(x) for x, _ in given.originals.values()})
    if items.may_be_told(given, snapshot, survey.compares_objects):
        run.give_up(Rerun(LoopOnly.OWN_OBJECT, "identity"))
    return Lender(run, survey, given.originals).call(lambda: call(arguments))


def check_attributes(run: Run, given: edits.Given) -> None:
    for x, own in given.originals.values():
        if isinstance(x, Tensor) and items.has_new_attribute(x, own[run.indices[0]]):
            run.spoil(Rerun(LoopOnly.OWN_OBJECT, "attributes"))


def _enter(run: Run, column: Column, indices: Sequence[int]) -> Any:
    if column.numbers:
        assert isinstance(column.batch, Tensor)
        return make_number(run, column.batch)
    x, source = from_batch(run, column.batch), column.items
    alias.memory_of(run, x).is_input = True
    if not isinstance(source, Mapped):
        x.source = source.__getitem__
        own = list(map(source.__getitem__, indices))
        x.row_major = all(map(Tensor.is_contiguous, own))
        x.memory.items = source
        if x.packed.requires_grad and not all(map(_requires_grad, own)):
            run.note(Fact.UNEVEN)
        items.introduce(x, own, THREAD.watch.snapshot.route.names)
        return x
    x.source = lambda i: source.examples[i]
    if x.packed is source.value and x.packed.requires_grad:
        x.packed = x.packed[:]  # as in the loop, `autograd.grad` tells it from other uses
    if isinstance(source.value, Jagged):
        x.row_major = x.axes == tuple(range(len(x.axes))) and source.value.values().is_contiguous()
    elif not source.nested:
        x.row_major = source.value[0].is_contiguous()
    return x


def _leave(
    run: Run, group: Group, given: edits.Given, out: Any, out_dims: Any, watch: Watch
) -> Finished:
    results = outputs.flatten(out, out_dims, run.indices)
    await_downloads((leaf.value for leaf in results.leaves), run.device)
    for leaf in results.leaves:
        if run.plain and type(leaf.value) is BatchedList:
            leaf.value = outputs.Objects(rows_in(run, leaf.value), False)
        elif run.plain:
            leaf.value = run.real(leaf.value)
        else:
            leaf.value = outputs.leave_pass(run, leaf.value, leaf.dim, leaf.name)
    written = [
        (column, to_batch(alias.latest(run, x)))
        for column, x in zip(group.columns, given)
        if type(x) is BatchedNested and x.memory.version
    ]
    finished = Finished(results, written)
    try:
        finished.edited = edits.collect(given, watch.objects)
    except edits.Unbatchable as item:
        run.spoil(Rerun(LoopOnly.CHANGED_ITEM, str(item)))
    for x in given:
        if type(x) is BatchedNested and x.memory.made_leaf and x.memory.items is not None:
            finished.edited += [(i, _Train(x.source(i))) for i in run.indices]  # type: ignore[misc]
            if written or watch.others_see(run, list(map(x.source, run.indices)), ()):
                run.spoil(Rerun(LoopOnly.REAL_TENSOR, "requires_grad_"))
    check_attributes(run, given)
    if run.plain and items.may_be_told(given, watch.snapshot, compares=False):
        run.spoil(Rerun(LoopOnly.OWN_OBJECT, "identity"))
    writes = finished.writes()
    if not run.context.grad_mode and any(batch.requires_grad for _, batch in written):
        run.spoil(Rerun(LoopOnly.GRADIENTS_ON))
    if any(write.may_be_refused() for write in writes):
        run.spoil(Rerun(LoopOnly.BAD_CALL, "a write to an input that autograd protects"))
    targets = [t for write in writes for t in write.targets]
    if watch.others_see(run, targets, [edit.target for _, edit in finished.edited]):
        run.spoil(Rerun(LoopOnly.SHARED_MEMORY))
        watch.note_shared_write()
    return finished
