"""One call: which examples run when, in passes or in the loop.

Work is always taken from the earliest example that has no result, and a pass always keeps its first
example. So whatever a pass does to modules or generators, it does at that example's turn in the
loop, and only results for later examples can be out of date.
"""

from __future__ import annotations

import bisect
import heapq
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from nestvmap._compat import _torch
from nestvmap.batching import budget
from nestvmap.batching.batch import Batch
from nestvmap.batching.memory import policy
from nestvmap.batching.memory.storages import Storages
from nestvmap.batching.randomness import HiddenDraws
from nestvmap.batching.reasons import Divergence, LoopOnly
from nestvmap.batching.signals import Rerun, Shrink, Split
from nestvmap.batching.state import THREAD, Fact
from nestvmap.call import outputs, writeback
from nestvmap.call.groups import Group, Unlike, make_group
from nestvmap.call.inputs import Mapped, find_mapped
from nestvmap.call.loop import run_example
from nestvmap.call.modules import Modules
from nestvmap.call.passes import Finished, run_pass
from nestvmap.call.progress import open_bar
from nestvmap.call.sizing import Sizer
from nestvmap.interpreter.guard import Guard
from nestvmap.interpreter.run import Dropped, Run, classes
from nestvmap.interpreter.tape import Draw, Tape
from nestvmap.kernels.thresholds import TALLY
from nestvmap.nested import heap
from nestvmap.python.state import trees
from nestvmap.report import Recorder

# The budget for splitting, in ops so that a call always goes the same way.
OP_COST = 8  # a batched op costs about as much as this many small plain ones
FREE_GROUPS = 8  # up to this many groups always run batched
WASTE = 0.25  # after that, repeated ops may cost this share of what the loop has to do


@dataclass
class Task:
    """Examples that have no result yet."""

    indices: Sequence[int]  # rising
    group: Group  # which has them, and perhaps others
    plain: bool = False  # they run in the loop
    cause: Rerun | None = None  # and this is why
    draws: Sequence[Draw] = ()
    reached: int = 0  # how many ops they have been through in an earlier pass

    def __lt__(self, other: Task) -> bool:
        return self.indices[0] < other.indices[0]


class Call:
    def __init__(
        self,
        f: Callable[..., Any],
        mapped: list[Mapped],
        build: trees.Build,
        kwargs: dict[str, Any],
        out_dims: Any,
        randomness: str,
        recorder: Recorder,
    ) -> None:
        self.f, self.mapped, self.build, self.kwargs = f, mapped, build, kwargs
        self.out_dims, self.recorder = out_dims, recorder
        self.count = mapped[0].count
        self.modules = Modules((f, build, kwargs))
        self.guard = Guard(randomness, recorder, self.modules.outside)
        self.guard.vmap = call_within
        self.batch_norm = "example"
        self.pending: list[Task] = []  # a heap
        self.finished: list[tuple[Group, Finished]] = []
        self.examples: list[outputs.Results] = []  # of those that ended on plain tensors
        self.furthest = -1  # no pass has given a result for an example after this one
        self.shared = Storages()
        self.loop_only: Rerun | None = None  # why no more passes can run
        self.in_step = True  # all examples so far have taken one way through the function
        self.changed = False  # a module has changed once already
        self.sizer: Sizer | None = None  # None: passes may be of any size
        self.bar: Any = None
        self.groups = 1
        self.wasted = 0  # ops that have to be repeated
        self.loop_ops = 0  # ops that the loop is known to run
        self.peels: Counter[Hashable] = Counter()

    def run(self, chunk_size: int | None, progress: bool) -> Any:
        writes: list[Any] = []
        try:
            THREAD.call, THREAD.modules = self.f, self.modules
            self.bar = open_bar(self.count) if progress else None
            self._start()
            self._work(chunk_size)
            planned = self._checked_writes()
            out = self._results()
            # From here on the writes count as made, even if an interrupt comes first.
            writes, self.guard.overwritten = writeback.pieces(planned), []
            self.guard.statistics = None
            writeback.commit(writes)
        except BaseException as error:
            self.guard.undo()
            if not isinstance(error, Exception):
                writeback.commit(writes)
            raise
        finally:
            THREAD.call = THREAD.modules = None
            if self.bar is not None:
                self.bar.close()
        return out

    def _call(self, mapped: list[Any]) -> Any:
        return self.f(*self.build(mapped), **self.kwargs)

    def _inputs(self, i: int) -> list[Any]:
        return [argument.examples[i] for argument in self.mapped]

    def _add(self, task: Task) -> None:
        if task.indices:
            heapq.heappush(self.pending, task)

    def _start(self) -> None:
        self._by_structure(None)
        self.recorder.raise_failure()
        buffers = [c.sample for task in self.pending for c in task.group.columns if not c.numbers]
        if buffers:
            self.guard.device = buffers[0].device
        heap.keep_freed_memory()
        self.guard.together = self.batch_norm == "batch"
        if self.recorder.split != "error" and not self.guard.together:
            self.sizer = Sizer(budget.bytes_for(self.guard.device))
        if not _torch.ORDINARY.issuperset(map(type, buffers)):
            self.loop_only = Rerun(LoopOnly.SUBCLASS, "vmap")

    def _by_structure(self, indices: list[int] | None, mutable: bool = False) -> None:
        try:
            group = make_group(self.mapped, indices)
        except Unlike as unlike:
            name, forms, reason = unlike.name, unlike.forms, unlike.reason
        else:  # what the function does to a mutable object cannot be taken back or repeated
            return self._add(Task(group.indices, group, mutable and len(group.indices) == 1))
        parts, self.in_step = classes(forms), False
        self.recorder.divided(Split(reason, forms, name), len(parts))
        for part in parts:
            chosen = part if indices is None else [indices[i] for i in part]
            self._by_structure(chosen, mutable or type(forms[part[0]]) is int)

    def _work(self, chunk_size: int | None) -> None:
        holes = heap.Holes()
        while self.pending:
            if self.sizer is not None and self.sizer.room:
                holes.release()
            task = heapq.heappop(self.pending)
            if self.loop_only is not None and not task.plain:
                task = replace(task, plain=True, cause=self.loop_only)
            if not task.plain:
                task = self._sized(task, chunk_size)
            if task.plain:
                self._loop(task)
            else:
                self._pass(task)
                self._show_progress()
            self.recorder.raise_failure()
        self.recorder.raise_failure(last=True)

    def _sized(self, task: Task, chunk_size: int | None) -> Task:
        """The part of a task that runs next. The rest waits."""
        indices = task.indices[:chunk_size]
        count, plain = len(indices), False
        if self.sizer is not None:
            count, plain = self.sizer.fit(task.group, indices)
        # One pass always runs, as only rules can tell which dims of the results are ragged.
        if plain and not self.recorder.passes:
            count, plain = 1, False
        if plain:
            self.recorder.alone(count)
        elif count < len(indices):
            self.recorder.postponed(Shrink.CAUSE)
        if count == len(task.indices) and not plain:
            return task
        self._add(replace(task, indices=task.indices[count:]))
        return replace(task, indices=task.indices[:count], plain=plain)

    def _show_progress(self) -> None:
        if self.bar is not None:
            done = sum(len(finished.results.indices) for _, finished in self.finished)
            self.bar.update(done + len(self.examples) - self.bar.n)

    def _loop(self, task: Task) -> None:
        """Run examples on plain tensors, until it is the turn of another task."""
        event = task.cause and self.recorder.looped(task.cause)
        self.recorder.raise_failure()
        start, pending = time.perf_counter(), self.pending
        guarded = task.cause is not None or not task.group.harmless
        guarded |= self.guard.randomness == "same"  # a draw that it missed would be wrong
        for place, i in enumerate(task.indices):
            if pending and pending[0].indices[0] < i:
                self._add(replace(task, indices=task.indices[place:]))
                break
            self.modules.watch(ahead := i < self.furthest)
            out = run_example(self._call, self.mapped, i, self.guard, task.draws, guarded)
            self.recorder.raise_failure()
            self.examples.append(outputs.flatten(out, self.out_dims, (i,)))
            if ahead or self.modules.touched:
                if ahead and self.modules.changed():
                    self._discard_after(i)
                self.modules.accept()
            self._show_progress()
        if event:
            event.seconds += time.perf_counter() - start

    def _pass(self, task: Task) -> None:
        self.recorder.passes += 1
        self.guard.rewind()
        self.modules.watch()
        group, writes = task.group.take(task.indices), len(self.guard.overwritten)
        hidden, tape, finished = HiddenDraws(), Tape(task.draws), None
        most, calls = 0 if self.sizer is None else self.sizer.base, TALLY.calls
        count, inference = len(task.indices), torch.is_inference_mode_enabled()
        fewest = 0 if self.sizer is None else self.sizer.fewest(count)
        lacks = lambda: inference or any(c.requires_grad(group.indices) for c in group.columns)
        batch = Batch(count, self.guard.device, task.indices)
        THREAD.run = run = Run(batch, self.guard, tape, self._inputs, most, fewest, lacks)
        try:
            try:
                finished = run_pass(run, self._call, group, self.out_dims)
            finally:
                self.in_step &= all(type(dropped.signal) is Shrink for dropped in run.dropped)
                self.shared.update(run.ledger.shared)
                run.ledger.shared = self.shared
                changed = self.modules.make_plain(run, self.in_step)
        finally:
            THREAD.run = None
            run.close()
            if (
                Fact.PINNED in run.seen and changed and run.count > 1
            ):  # its graph cannot be cut to one example
                run.spoil(Rerun(LoopOnly.MODULE_STATE))
            # The change may come from a branch that the first example does not take.
            first_alone = Fact.BRANCHED in run.seen and changed and run.count > 1
            # Set-up that has finished stands, as it may have reached further than the modules.
            repeats = run.spoiled is not None or Fact.TAINTED in run.seen or first_alone
            if finished is None or (repeats and not self.modules.was_set_up()):
                self.modules.restore()
                changed = False
        self.modules.accept()
        self.loop_ops += max(run.ops - task.reached, 0) * run.count
        if self.sizer is not None:
            self.sizer.review(task.group, run, TALLY.calls - calls)
        if drawer := hidden.drawer(Fact.DREW in run.seen or run.plain):
            self._hidden_draw(drawer)
        if self.guard.statistics is not None and not self._whole(run, task, changed):
            return self.guard.undo(writes)
        if Fact.PINNED in run.seen and self.loop_only is not None:
            run.spoil(self.loop_only)
        if repeats or run.spoiled is not None:
            self.guard.undo(writes)
            plain = run.spoiled is not None
            for part in (run.indices[:1], run.indices[1:]) if first_alone else (run.indices,):
                self._add(Task(part, task.group, plain, run.spoiled, tape.draws, run.ops))
        elif run.plain:
            assert finished is not None and run.cause is not None
            self.recorder.looped(run.cause)
            self.examples.append(finished.results)
        else:
            assert finished is not None
            self.finished.append((task.group, finished))
            self.furthest = max(self.furthest, run.indices[-1])
        if changed or self.loop_only is not None:
            self._discard_after(run.indices[0])
        for dropped in run.dropped:
            self._queue(dropped, task, retry=changed)
        if changed and (self.pending or self.changed):
            cause = Rerun(LoopOnly.MODULE_STATE)
            if self.changed:  # it was not set-up, so each example will change the module again
                self.loop_only = self.loop_only or cause
            else:
                self.recorder.postponed("the first one has changed a module")
            self.changed = True

    def _whole(self, run: Run, task: Task, changed: bool) -> bool:
        """Whether a pass with a BatchNorm over the batch stands. If not, it fails or repeats."""
        causes = [
            signal
            for signal in (run.spoiled, run.cause, self.loop_only, *[d.signal for d in run.dropped])
            if signal is not None and not getattr(signal, "once", False)
        ]
        if causes or len(task.indices) < self.count or (changed and self.changed):
            cause = "chunk_size, their structure or a module's state divides them"
            self.recorder.fail(
                policy.needs_one_pass(f"the batch is divided: {causes[0]}" if causes else cause)
            )
        elif changed or run.dropped:  # only a first call meets those
            self.changed |= changed
            self._add(task)
        else:
            return True
        return False

    def _hidden_draw(self, drawer: str) -> None:
        """A pass drew once for all its examples, from a generator that vmap does not manage."""
        if drawer == "torch" or self.guard.randomness == "different":
            self.loop_only = self.loop_only or Rerun(LoopOnly.HIDDEN_DRAW, drawer)
        elif self.guard.randomness == "error":
            self.recorder.drew_unseen(drawer)

    def _discard_after(self, index: int) -> None:
        """Later examples ran too early: they must see what example `index` has left behind."""
        kept = []
        for group, finished in self.finished:
            indices = finished.results.indices
            count = bisect.bisect_right(indices, index)
            self._add(Task(indices[count:], group))
            kept.append((group, finished if count == len(indices) else finished.first(count)))
        self.finished, self.furthest = kept, min(self.furthest, index)

    def _queue(self, dropped: Dropped, task: Task, retry: bool) -> None:
        """Decide how the examples that a pass has dropped will run."""
        signal = dropped.signal
        later = Task((), task.group, draws=dropped.draws, reached=dropped.ops)
        if isinstance(signal, Shrink):
            assert self.sizer is not None
            self.sizer.learn(task.group, [*dropped.kept, *dropped.parts[0]], signal)
            return self._add(replace(later, indices=dropped.parts[0]))
        if isinstance(signal, Rerun):  # if that was set-up on first use, it will not come up again
            return self._add(
                replace(later, indices=dropped.parts[0], plain=not retry, cause=signal)
            )
        if isinstance(signal, Split) and signal.once:
            return self._add(replace(later, indices=dropped.parts[0]))
        parts, rest = self._peeled(dropped, task.group), []
        self.groups, self.wasted = self.groups + len(parts), self.wasted + dropped.ops
        self.loop_ops += max(dropped.ops - task.reached, 0) * sum(map(len, parts))
        for part in parts:
            if self._worth(len(part)):
                self._add(replace(later, indices=part))
            else:
                rest += part
        cause = Rerun(LoopOnly.TOO_MANY_GROUPS)
        cause.line = signal.line
        self._add(replace(later, indices=sorted(rest), plain=True, cause=cause))

    def _worth(self, size: int) -> bool:
        """Whether a new group of this size should get a batched pass."""
        if self.groups <= FREE_GROUPS or self.recorder.fallback == "error":
            return True
        return size >= OP_COST and self.wasted * OP_COST <= WASTE * self.loop_ops + 100

    def _peeled(self, dropped: Dropped, group: Group) -> list[list[int]]:
        """The dropped examples that go on together.

        A loop that counts a size down sheds one size at each split. Once a line has done that
        twice, each size becomes a group at once, so that no trip is repeated.
        """
        signal = dropped.signal
        assert isinstance(signal, Split)
        if signal.reason is not Divergence.SIZE_CONDITION or not (sizes := group.sizes):
            return dropped.parts
        self.peels[signal.line[:2]] += any(
            all(sizes[i] == sizes[part[0]] for i in part) for part in (dropped.kept, *dropped.parts)
        )
        if self.peels[signal.line[:2]] < 2:
            return dropped.parts
        return [
            [part[i] for i in places]
            for part in dropped.parts
            for places in classes([sizes[i] for i in part])
        ]

    def _checked_writes(self) -> list[writeback.Write]:
        """If examples can see each other's writes, only the loop itself has the loop's result."""
        writes = [write for _, finished in self.finished for write in finished.writes()]
        written = [t for write in writes for t in write.targets]
        if self.recorder.passes:
            written += [target for target, _ in self.guard.overwritten]
        if not (written and writeback.order_matters(written, self.mapped, self.shared)):
            return writes
        self.guard.undo()
        self.finished, self.examples = [], []
        self._add(Task(range(self.count), None, True, Rerun(LoopOnly.SHARED_MEMORY)))  # type: ignore[arg-type]
        self._work(None)
        return []

    def _results(self) -> Any:
        parts = [finished.results for _, finished in self.finished]
        if self.examples:
            parts.append(outputs.stack(self.examples, self.guard.device, packed=not parts))
        merged = outputs.merge(parts)
        if self.examples:
            outputs.infer_ragged_results(merged, self.mapped)
        return outputs.finish(merged, self.mapped)


def call_within(f: Callable[..., Any], *batches: Any) -> Any:
    """A vmap call of our own, which may happen while this thread is in another."""
    outer = THREAD.call, THREAD.run, THREAD.modules
    try:
        mapped, build = find_mapped((), 0, batches)
        return Call(f, mapped, build, {}, 0, "different", Recorder("allow", "allow")).run(
            None, False
        )
    finally:
        THREAD.call, THREAD.run, THREAD.modules = outer
