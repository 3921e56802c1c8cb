"""One call: it runs what the schedule gives, and acts on the outcome."""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import time
import types
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from nestvmap._compat import _thread, _torch
from nestvmap.batching import budget
from nestvmap.batching.batch import Batch
from nestvmap.batching.memory import policy
from nestvmap.batching.reasons import FOR_GRADIENTS, LoopOnly
from nestvmap.batching.signals import Exhausted, Rerun, Shrink, Split
from nestvmap.batching.state import THREAD, Fact
from nestvmap.batching.streams import Streams
from nestvmap.call import loop, outputs, writeback
from nestvmap.call.groups import Group, Unlike, make_group
from nestvmap.call.inputs import Mapped, find_mapped
from nestvmap.call.passes import Finished, run_pass
from nestvmap.call.recompute import repeatably
from nestvmap.call.sizing import Sizer
from nestvmap.call.watch import Watch
from nestvmap.control.regions.learning import Known
from nestvmap.errors import NestvmapError
from nestvmap.interpreter.guard import Earlier, Guard
from nestvmap.interpreter.outcome import Again, Done, Loop, Seen, after_change, outcome
from nestvmap.interpreter.run import Run, classes
from nestvmap.interpreter.schedule import Schedule, Task
from nestvmap.kernels.thresholds import TALLY
from nestvmap.nested import heap
from nestvmap.python.numbers.survey import survey_of
from nestvmap.python.state import swaps, trees
from nestvmap.report import Recorder

SAMPLE = 8  # examples, for the first pass of a function whose last call has needed the loop


@dataclass
class Habit:
    """What a function's last call has shown. It decides only about speed."""

    needs_loop: bool = False
    regions: Known = field(default_factory=Known)


def habit_of(f: Any) -> Habit:
    f = getattr(f, "__func__", f) if type(f) is types.MethodType else f
    return _habit(swaps.code_of(f) if type(f) is types.FunctionType else id(f))


_habit: Callable[[Any], Habit] = functools.lru_cache(maxsize=256)(lambda key: Habit())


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
        # A checkpoint's two runs must go the same way, whatever was called between them.
        self._habit = habit_of(self._f) if _torch.saved_tensor_hook() is None else Habit()
        self._learned = False  # a pass has met something that later calls will be ready for
        self._schedule = Schedule(bounded=recorder.fallback != "error")
        self._finished: list[Finished] = []
        self._examples = outputs.Singles(options.out_dims)  # those that ended on plain tensors
        self._turn = 0  # the earliest example that has no result
        self._furthest = -1  # no pass has given a result for an example after this one
        self._changed = False  # an example has changed something that later ones see
        self._writes_inputs = False  # as far as the passes have shown
        self._bar: Any = None
        self._guard: Any = None
        self._streams: Streams | None = None
        self._is_inner = THREAD.call is not None

    def run(self) -> Any:
        return repeatably(self._run, lambda: not (self._changed or self._learned))

    def _run(self) -> Any:
        restore, pending = _thread.settings(), list[Any]()
        outer = THREAD.call, THREAD.run, THREAD.watch, THREAD.streams, THREAD.guard
        try:
            try:
                THREAD.call, THREAD.run, THREAD.watch = self._f, None, self._watch
                self._bar = _open_bar(self._count) if self._options.progress else None
                self._work()
                out = self._results()
                writes = [write for finished in self._finished for write in finished.writes()]
                # From here on the writes count as made, even if an interrupt comes first.
                pending, self._guard = writeback.steps(writes, self._edits()), None
                writeback.commit(pending)
            except Exception:
                self._give_up()
                writeback.commit(writeback.steps((), self._edits()))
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
        if self._bar is not None:
            self._bar.close()

    def _give_up(self) -> None:
        if (guard := self._guard) is not None:
            if not self._recorder.has_failed:  # what the loop has written to shared tensors stands
                guard.shared.clear()
            guard.take_back()

    def _edits(self) -> list[Any]:
        return [edit for done in self._finished for i, edit in done.edited if i < self._turn]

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
            self._watch.regions.begin(self._habit.regions, self._watch.objects)
        if not _torch.ORDINARY.issuperset(map(type, samples)):
            self._restart(0, Rerun(LoopOnly.SUBCLASS, "vmap"))
        elif too_large := self._watch.snapshot.route.too_large:
            self._restart(0, Rerun(LoopOnly.TOO_LARGE, too_large))
        elif self._streams is not None and self._watch.reads_generators():
            self._restart(0, Rerun(LoopOnly.GENERATOR))
        elif self._watch.snapshot.route.lasting and not together:
            self._try_first()
        recorder.raise_failure()
        while schedule:
            if schedule.loop_is_next:
                self._loop()
            elif task := self._sized(schedule.next(options.chunk_size)):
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
        counts = [bisect.bisect_left(done.results.indices, index) for done in self._finished]
        self._finished = [
            done if count == len(done.results.indices) else done.first(count)
            for done, count in zip(self._finished, counts)
        ]
        self._furthest, later = min(self._furthest, index - 1), range(index, self._count)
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

    def _try_first(self) -> None:
        """A pass may have to be taken back, and a file or an iterator cannot be. So examples run
        alone until one has left everything as it was.
        """
        while self._schedule.has_passes:
            self._watch.begin_loop(self._guard)
            task = self._schedule.next(1)
            with self._watch.outside:
                self._run_first(task, guarded=True)
            if (change := self._watch.after_loop(any_change=True)) is None:
                return
            if self._streams is not None and self._watch.has_only_drawn():  # as a region may
                return
            self._after_change(task.indices[0], change)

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
        if self._sizer is not None and not self._recorder.passes and self._habit.needs_loop:
            count = min(count, max(len(task.indices) // 16, 2), SAMPLE)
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
        if self._furthest > tasks[0].indices[0] or self._schedule.has_passes:
            watch.begin_loop(self._guard)
        else:
            watch.forget()
        change = None
        with contextlib.closing(self._run_examples(tasks)) as examples:
            for i in examples:
                if i < self._furthest and (change := watch.after_loop(any_change=True)):
                    break
        if change is None and self._schedule.has_passes:
            change = watch.after_loop(any_change=False)
        if change is not None:
            self._after_change(self._turn, change)

    def _run_examples(self, tasks: list[Task], guarded: bool = False) -> Generator[int]:
        """Gives the number of each example that has run and that is not followed by the next.

        The guard costs a few microseconds an op, and the first example has been through a mode. So
        it serves only to repeat draws, and to name the op in an error that is expected.
        """
        guard, recorder, mapped = self._guard, self._recorder, self._mapped
        events = [recorder.looped(task.cause) for task in tasks if task.cause]
        recorder.raise_failure()
        watched: set[int] = set()  # the examples that need the guard
        for task in tasks:
            reason = task.cause and task.cause.reason
            always = guard.randomness == "same" or guard.together or reason is LoopOnly.BAD_CALL
            first = guarded or reason is LoopOnly.EXCEPTION or not recorder.passes
            watched.update(task.indices if always else task.indices[:first])
            if self._streams is not None and self._streams.have_drawn:
                if reason in FOR_GRADIENTS:
                    self._streams.keep_for(task.indices)
                watched.update(filter(self._streams.reach, task.indices))
        order = sorted(itertools.chain.from_iterable(task.indices for task in tasks))
        call, keep = self._call, self._examples.add
        columns, start = [argument.examples for argument in mapped], time.perf_counter()
        for i, following in itertools.zip_longest(order, order[1:]):
            self._turn, own = i, [column[i] for column in columns]
            if i in watched:
                out = loop.run_guarded(call, own, mapped, i, guard)
                recorder.raise_failure()
            else:
                if self._writes_inputs:
                    guard.inputs += map(Earlier.of, trees.tensors(own))
                try:
                    out = call(own)
                except Exception as error:
                    loop.explain(error, mapped, i)
                    raise
            keep(i, out)
            if self._bar is not None:
                self._show_progress()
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
        watch.begin(guard, in_turn=self._furthest < task.indices[0])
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
        meddled = streams is not None and streams.meddled
        if not meddled and watch.regions.learn(
            run, len(task.indices), self._schedule.groups, watch.objects
        ):
            self._habit.needs_loop = False
            if run.doomed or watch.can_take_back():
                watch.take_back(run)
                return self._schedule.add(task)
        match outcome(Seen(run.spoiled, Fact.TAINTED in run.seen, change, self._changed, meddled)):
            case Done(first_only):
                assert finished is not None
                self._keep(run, finished)
                if first_only:
                    assert change is not None
                    return self._after_change(task.indices[0], change)
            case Again(first_alone=False):
                watch.take_back(run)
                self._schedule.add(Task(run.indices, task.group, reached=run.ops))
            case Again(first_alone=True):
                assert change is not None
                watch.take_back(run)
                self._run_first(Task(task.indices), guarded=finished is None)
                return self._after_change(task.indices[0], change)
            case Loop(Exhausted(), to_the_end=False):
                watch.take_back(run)
                assert self._sizer is not None
                self._sizer.halve(task.group, run.indices)
                self._recorder.postponed("they ran out of memory together", run.spoiled.line)  # type: ignore[union-attr]
                return self._schedule.add(replace(task, plain=len(task.indices) == 1))
            case Loop(Rerun(reason=LoopOnly.OWN_LIST), False) if group.lists:
                watch.take_back(run)
                self._add_groups(list(run.indices), lists=False)
                return self._schedule.review(task, run)
            case Loop(reason, to_the_end=False):
                watch.take_back(run)
                self._schedule.add(Task(run.indices, task.group, True, reason))
            case Loop(reason, to_the_end=True):
                watch.take_back(run)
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

    def _keep(self, run: Run, finished: Finished) -> None:
        if run.cause is not None and run.cause.reason is not LoopOnly.CHANGE:
            self._recorder.looped(run.cause)
            self._examples.add(run.indices[0], finished.results)
            writeback.commit(writeback.steps((), [edit for _, edit in finished.edited]))
        else:
            self._finished.append(finished)
            self._furthest = max(self._furthest, finished.results.indices[-1])
        if self._bar is not None:
            self._show_progress()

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

    def _show_progress(self) -> None:
        done = sum(len(finished.results.indices) for finished in self._finished)
        self._bar.update(done + len(self._examples.indices) - self._bar.n)

    def _results(self) -> Any:
        parts = [finished.results for finished in self._finished]
        if self._examples.indices:
            parts.append(self._examples.stack(self._guard.device, packed=not parts))
        merged = outputs.merge(parts)
        if self._examples.indices:
            outputs.infer_ragged_results(merged, self._mapped)
        return outputs.finish(merged, self._mapped, self._is_inner)


def _open_bar(total: int) -> Any:
    try:
        from tqdm.auto import tqdm  # type: ignore[import-untyped]
    except ImportError as error:
        raise NestvmapError("vmap: progress=True needs tqdm: pip install tqdm") from error
    return tqdm(total=total, unit="example")


def call_within(f: Callable[..., Any], *batches: Any) -> Any:
    """A vmap call of our own, which may happen while this thread is in another."""
    mapped, build = find_mapped((), 0, batches)
    options, recorder = Options(randomness="different"), Recorder("allow", "allow")
    return Call(lambda own: f(*build(own)), {"f": f}, mapped, options, recorder).run()
