"""One call: it runs what the schedule gives, and acts on the outcome."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from nestvmap._compat import _thread, _torch
from nestvmap.batching import budget
from nestvmap.batching.batch import Batch
from nestvmap.batching.memory import policy
from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.signals import Exhausted, Rerun, Shrink, Split
from nestvmap.batching.state import THREAD, Fact
from nestvmap.batching.streams import Streams
from nestvmap.call import loop, writeback
from nestvmap.call.answers import Answers
from nestvmap.call.groups import Group, Unlike, make_group
from nestvmap.call.habit import habit_of
from nestvmap.call.inputs import Mapped, find_mapped
from nestvmap.call.passes import Finished, run_pass
from nestvmap.call.recompute import repeatably
from nestvmap.call.sizing import Sizer
from nestvmap.call.watch import Watch
from nestvmap.interpreter.guard import Guard
from nestvmap.interpreter.outcome import Again, Done, Loop, Outcome, Seen, after_change, outcome
from nestvmap.interpreter.run import Run, classes
from nestvmap.interpreter.schedule import Schedule, Task
from nestvmap.kernels.thresholds import TALLY
from nestvmap.nested import heap
from nestvmap.python.numbers.survey import survey_of
from nestvmap.python.state import trees
from nestvmap.python.state.snapshot import Snapshot
from nestvmap.report import Recorder


@dataclass(frozen=True)
class Options:
    out_dims: Any = 0
    randomness: str = "error"
    chunk_size: int | None = None
    batch_norm: str = "example"
    progress: bool = False


class Call:
    def __init__(
        self,
        call: Callable[[list[Any]], Any],
        roots: dict[str, Any],
        mapped: list[Mapped],
        options: Options,
        recorder: Recorder,
    ) -> None:
        """`call` takes an example's mapped arguments. `roots` has the function and the others."""
        self._call, self._mapped, self._options, self._recorder = call, mapped, options, recorder
        self._f, self._count = next(iter(roots.values())), mapped[0].count
        self._watch = Watch(roots, mapped, same=options.randomness == "same")
        self._habit = habit_of(self._f)
        self._learned = False  # a pass has met something that later calls will be ready for
        self._schedule = Schedule(bounded=recorder.fallback != "error")
        self._answers = Answers(self._count, options.out_dims, options.progress)
        self._turn = 0  # the earliest example that has no result
        self._changed = False  # an example has changed something that later ones see
        self._writes_inputs = False  # as far as the passes have shown
        self._guard: Any = None
        self._streams: Streams | None = None
        self._is_inner = THREAD.call is not None

    def run(self) -> Any:
        return repeatably(self._run, lambda: not (self._changed or self._learned))

    def _run(self) -> Any:
        restore, answers, pending = _thread.settings(), self._answers, list[Any]()
        outer = THREAD.call, THREAD.run, THREAD.watch, THREAD.streams, THREAD.guard
        try:
            try:
                THREAD.call, THREAD.run, THREAD.watch = self._f, None, self._watch
                self._work()
                out = answers.result(self._mapped, self._guard.device, self._is_inner)
                # From here on the writes count as made, even if an interrupt comes first.
                pending, self._guard = answers.writes() + answers.edits(self._count), None
                writeback.commit(pending)
            except Exception:
                self._give_up()
                writeback.commit(answers.edits(self._turn))
                raise
            self._end(outer)
            return out
        except BaseException as error:
            self._end(outer)
            if not isinstance(error, Exception):
                restore(error)
                self._give_up()
                writeback.commit(pending)
            raise

    def _end(self, outer: tuple[Any, ...]) -> None:
        THREAD.call, THREAD.run, THREAD.watch, THREAD.streams, THREAD.guard = outer
        self._watch.close()
        self._answers.close()

    def _give_up(self) -> None:
        if (guard := self._guard) is not None:
            if not self._recorder.has_failed:  # what the loop has written to shared tensors stands
                guard.shared.clear()
            guard.take_back()

    def _work(self) -> None:
        recorder, schedule, options = self._recorder, self._schedule, self._options
        samples = self._add_groups(None)
        device = samples[0].device if samples else torch.device("cpu")
        together = options.batch_norm == "batch"
        self._guard = Guard(
            device, options.randomness, recorder, together, self._watch, call_within
        )
        THREAD.guard = self._guard
        if options.randomness == "same":
            self._guard.rewind.include(self._watch.snapshot.rewinds())
        THREAD.streams = self._streams = (
            Streams(device) if options.randomness == "different" else None
        )
        heap.keep_freed_memory()
        unlimited = recorder.split == "error" or together
        self._sizer = None if unlimited else Sizer(budget.bytes_for(device))
        # A checkpoint would recompute in other passes, with other draws.
        self._guard.retries = not unlimited and not _torch.may_be_recomputed()
        if self._guard.retries and recorder.fallback != "error":
            self._watch.regions.begin(self._habit.regions, self._watch.snapshot)
        if not _torch.ORDINARY.issuperset(map(type, samples)):
            self._restart(0, Rerun(LoopOnly.SUBCLASS, "vmap"))
        elif too_large := self._watch.snapshot.route.too_large:
            self._restart(0, Rerun(LoopOnly.TOO_LARGE, too_large))
        elif self._streams is not None and self._watch.reads_generators():
            self._restart(0, Rerun(LoopOnly.GENERATOR))
        recorder.raise_failure()
        while schedule:
            if schedule.loop_is_next:
                self._loop()
            elif (task := self._sized(schedule.next(options.chunk_size))) and (
                together or self._watch.reversible or self._is_safe(task)
            ):
                self._pass(task)
            recorder.raise_failure()
        recorder.raise_failure(last=True)
        self._turn = self._count

    def _add_groups(
        self, indices: list[int] | None, mutable: bool = False, lists: bool = True
    ) -> list[torch.Tensor]:
        """Schedule these examples, or all, by their structure. Returns a sample of each column.

        With `lists`, those of different lengths are one structure if the function may map them.
        """
        try:
            group = make_group(self._mapped, indices, self._watch.may_map if lists else None)
        except Unlike as unlike:
            name, forms, reason = unlike.name, unlike.forms, unlike.reason
        else:  # what the function does to a mutable object cannot be taken back or repeated
            plain = mutable and len(group.indices) == 1
            self._schedule.add(Task(group.indices, group, plain))
            self._watch.include({} if plain else group.reached)
            listed = [t for own in group.lists for t in trees.tensors(max(own, key=len)[0])]
            return [column.sample for column in group.columns if not column.numbers] + listed
        if reason is LoopOnly.LINK:
            self._schedule.add(Task(indices or range(self._count), None, True, Rerun(reason, name)))
            return []
        parts, samples = classes(forms), []
        self._recorder.divided(Split(reason, forms, name), len(parts))
        for part in parts:
            chosen = part if indices is None else [indices[i] for i in part]
            samples += self._add_groups(chosen, mutable or type(forms[part[0]]) is int, lists)
        return samples

    def _restart(self, index: int, loop_because: Rerun | None) -> None:
        """All examples from this one on start afresh. Their very inputs may have changed."""
        self._schedule.clear()
        self._answers.forget_from(index)
        later = range(index, self._count)
        if loop_because is not None:
            self._schedule.add(Task(later, None, True, loop_because))
        elif later:
            self._add_groups(list(later))

    def _after_change(self, index: int, name: str) -> None:
        """Example `index` has changed something that later ones see."""
        then = after_change(name, self._changed)
        if then is None and index + 1 < self._count:
            self._recorder.postponed(f"an earlier one has changed {name}")
        self._changed = True
        self._restart(index + 1, then)

    def _is_safe(self, task: Task) -> bool:
        """A pass may have to be taken back, and a file or an iterator cannot be. But it goes the
        way of its first example, so that one tries the way alone. If it has an effect, it stands.
        """
        watch, first = self._watch, task.indices[0]
        watch.begin_loop(self._guard)
        own = Snapshot({"its item": [argument.examples[first] for argument in self._mapped]})
        with watch.outside:
            self._run_first(task, guarded=True)
        change = watch.after_loop(any_change=True)
        if not (change or own.changes() or self._guard.differentiated):
            self._answers.forget_last_example()
            return True
        rest = replace(task, indices=task.indices[1:])
        if change and not (self._streams is not None and watch.has_only_drawn()):  # as a region may
            self._after_change(first, change)
        elif rest.indices:
            self._pass(rest)
        return False

    def _sized(self, task: Task) -> Task | None:
        """The part of a task that gets the next pass, if any does. The rest waits."""
        count, plain = len(task.indices), False
        if self._sizer is not None:
            count, plain = self._sizer.fit(task.group, task.indices)
        # One pass always runs, as only rules can tell which dims of the results are ragged. And
        # views of one buffer share a version, so a write to one would spoil another's backward.
        if plain and (not self._recorder.passes or (self._writes_inputs and self._are_views())):
            count, plain = 1, False
        # On plain tensors an example would draw other numbers than in a pass.
        if plain and self._sizer and self._streams and self._streams.have_drawn:
            count, plain = self._sizer.fit(task.group, task.indices, singly=False)
        if self._sizer is not None and not self._recorder.passes:
            count = min(count, self._habit.first_pass(len(task.indices)))
        if count == len(task.indices) and not plain:
            return task
        self._schedule.add(task, count)
        task = replace(task, indices=task.indices[:count], plain=plain)
        if not plain:
            self._recorder.postponed(Shrink.CAUSE)
            return task
        self._recorder.alone(count)
        self._schedule.add(task)
        return None

    def _are_views(self) -> bool:
        wholes = [x.value for x in self._mapped if not isinstance(x.value, list)]
        return torch.is_grad_enabled() and any(x.requires_grad for x in wholes)

    def _loop(self) -> None:
        """Run examples on plain tensors, up to the turn of the next pass."""
        tasks, watch = self._schedule.next_in_loop(), self._watch
        if self._answers.furthest > tasks[0].indices[0] or self._schedule.has_passes:
            watch.begin_loop(self._guard)
        else:
            watch.forget()
        change = None
        with contextlib.closing(self._run_examples(tasks)) as examples:
            for i in examples:
                if i < self._answers.furthest and (change := watch.after_loop(any_change=True)):
                    break
        if change is None and self._schedule.has_passes:
            change = watch.after_loop(any_change=False)
        if change is not None:
            self._after_change(self._turn, change)

    def _run_examples(self, tasks: list[Task], guarded: bool = False) -> Generator[int]:
        """Gives the number of each example that has run and that is not followed by the next."""
        guard, recorder, start = self._guard, self._recorder, time.perf_counter()
        events = [recorder.looped(task.cause) for task in tasks if task.cause]
        recorder.raise_failure()
        watched = {i for task in tasks for i in loop.needing_guard(task, guard, guarded)}
        order = sorted(itertools.chain.from_iterable(task.indices for task in tasks))
        run = loop.runner(self._call, self._mapped, guard, watched, self._writes_inputs)
        keep = self._answers.add_example
        for i, following in itertools.zip_longest(order, order[1:]):
            self._turn = i
            keep(i, run(i))
            if following != i + 1:
                yield i
        for event in events:
            event.seconds += (time.perf_counter() - start) / len(events)

    def _run_first(self, task: Task, guarded: bool) -> None:
        for _ in self._run_examples([replace(task, indices=task.indices[:1])], guarded):
            pass

    def _pass(self, task: Task) -> None:
        watch, guard, self._turn = self._watch, self._guard, task.indices[0]
        self._recorder.passes += 1
        guard.rewind()
        watch.begin(guard, in_turn=self._answers.furthest < task.indices[0])
        written, streams = len(guard.inputs), self._streams
        if streams is not None:
            streams.begin(task.indices[0], *watch.generators())
        survey = survey_of(watch.snapshot.route)
        refused = survey.refused
        with self._open_pass(task) as (run, group):
            finished, change = run_pass(run, self._call, group, self._options.out_dims, watch)
        first_met = any(getattr(dropped.signal, "once", False) for dropped in run.dropped)
        self._learned |= first_met or survey.refused != refused
        self._writes_inputs |= Fact.WROTE_INPUT in run.seen or bool(guard.written(written))
        if self._recorder.has_failed:
            return watch.take_back()
        if guard.normalised and not self._is_whole(run, task, change):
            return guard.take_back(written)
        meddled, regions = streams is not None and streams.meddled, watch.regions
        learnt = not meddled and regions.learn(
            run, len(task.indices), self._schedule.groups, watch.objects
        )
        self._habit.needs_loop &= not learnt
        if learnt and (run.doomed or watch.can_take_back()):
            watch.take_back(run)
            return self._schedule.add(task)
        seen = Seen(run.spoiled, Fact.TAINTED in run.seen, change, self._changed, meddled)
        self._act(outcome(seen), task, run, finished, change)

    def _act(
        self, result: Outcome, task: Task, run: Run, finished: Finished | None, change: str | None
    ) -> None:
        if type(result) is not Done:
            self._watch.take_back(run)
        match result:
            case Done(first_only):
                assert finished is not None
                if run.cause is not None and run.cause.reason is not LoopOnly.CHANGE:
                    self._recorder.looped(run.cause)
                self._answers.add_pass(run, finished)
                if first_only:
                    assert change is not None
                    return self._after_change(task.indices[0], change)
            case Again(first_alone=False):
                self._schedule.add(Task(run.indices, task.group, reached=run.ops))
            case Again(first_alone=True):
                assert change is not None
                self._run_first(Task(task.indices), guarded=finished is None)
                return self._after_change(task.indices[0], change)
            case Loop(Exhausted(), to_the_end=False):
                assert self._sizer is not None
                self._sizer.halve(task.group, run.indices)
                self._recorder.postponed("they ran out of memory together", run.spoiled.line)  # type: ignore[union-attr]
                return self._schedule.add(replace(task, plain=len(task.indices) == 1))
            case Loop(Rerun(reason=LoopOnly.OWN_LIST), False) if task.group.lists:
                self._add_groups(list(run.indices), lists=False)
                return self._schedule.review(task, run)
            case Loop(reason, to_the_end=False):
                self._schedule.add(Task(run.indices, task.group, True, reason))
            case Loop(reason, to_the_end=True):
                return self._restart(task.indices[0], reason)
        self._schedule.review(task, run)
        if self._recorder.passes == 1:
            cause = run.spoiled or run.cause
            divided = any(type(dropped.signal) is Split for dropped in run.dropped)
            sampled, self._habit.needs_loop = self._habit.needs_loop, bool(cause) and not divided
            if sampled and self._habit.needs_loop:
                self._schedule.leave_to_loop(task.group, cause)

    @contextlib.contextmanager
    def _open_pass(self, task: Task) -> Iterator[tuple[Run, Group]]:
        sizer, count, calls = self._sizer, len(task.indices), TALLY.calls
        group, inference = task.group.take(task.indices), torch.is_inference_mode_enabled()
        run = Run(
            Batch(count, self._guard.device, task.indices),
            self._guard,
            lambda i: trees.tensors([argument.examples[i] for argument in self._mapped]),
            *((0, 0) if sizer is None else (sizer.base, sizer.fewest(count))),
            lambda: inference or any(c.requires_grad(group.indices) for c in group.columns),
        )
        try:
            THREAD.run = run
            yield run, group
        except BaseException:
            self._watch.take_back()
            raise
        finally:
            THREAD.run = None
            run.close()
        if sizer is not None:
            sizer.review(task.group, run, TALLY.calls - calls)
            for dropped in run.dropped:
                if isinstance(dropped.signal, Shrink):
                    sizer.learn(task.group, [*dropped.kept, *dropped.parts[0]], dropped.signal)

    def _is_whole(self, run: Run, task: Task, change: str | None) -> bool:
        """Whether a pass with a BatchNorm over the batch stands. If not, it fails or repeats."""
        signals = run.spoiled, run.cause, *[dropped.signal for dropped in run.dropped]
        causes = [x for x in signals if x is not None and not getattr(x, "once", False)]
        if not self._changed:  # only a first call meets set-up
            causes = [x for x in causes if getattr(x, "reason", None) is not LoopOnly.CHANGE]
        if causes or len(task.indices) < self._count:
            cause = f"the batch is divided: {causes[0]}" if causes else None
            self._recorder.fail(
                policy.needs_one_pass(cause or "chunk_size or their structure divides them")
            )
        elif change or run.dropped:
            self._changed |= change is not None
            self._schedule.add(task)
        else:
            return True
        return False


def call_within(f: Callable[..., Any], *batches: Any) -> Any:
    """A vmap call of our own, which may happen while this thread is in another."""
    mapped, build = find_mapped((), 0, batches)
    options, recorder = Options(randomness="different"), Recorder("allow", "allow")
    return Call(lambda own: f(*build(own)), {"f": f}, mapped, options, recorder).run()
