"""One call: run the batch, split it where Python diverges, and loop where nothing else works."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.memory import alias
from nestvmap.batching.memory.storages import Storages
from nestvmap.batching.randomness import Rewind, generator_state
from nestvmap.batching.reasons import Divergence, LoopOnly
from nestvmap.batching.signals import Rerun, Signal, Split, Stop
from nestvmap.batching.size import make_number
from nestvmap.batching.state import THREAD
from nestvmap.batching.tensor import BatchedNested, from_batch, to_batch
from nestvmap.call import outputs, trees, writeback
from nestvmap.call.inputs import Column, Group, Mapped, Unlike, make_group
from nestvmap.call.loop import Loop
from nestvmap.errors import FallbackError, MultiLevelError
from nestvmap.interpreter.dispatch import Run
from nestvmap.interpreter.tape import Draw, Tape
from nestvmap.nested import Jagged
from nestvmap.report import Line, Recorder, user_line

# The budget for splitting, in ops so that a call always goes the same way.
OP_COST = 8  # a batched op costs about as much as this many small plain ones
FREE_GROUPS = 8  # up to this many groups always run batched
WASTE = 0.25  # after that, abandoned passes may cost this share of what the loop has to do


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
        self.out_dims, self.randomness, self.recorder = out_dims, randomness, recorder
        self.count = mapped[0].count
        self.device = torch.device("cpu")
        self.rewind = Rewind()
        self.loop = Loop(self.device, randomness, self.rewind)
        self.results: list[outputs.Results] = []
        self.writes: list[writeback.Write] = []
        self.shared = Storages()
        self.looped = False
        self.groups = 1
        self.wasted = 0  # ops in abandoned passes
        self.loop_ops = 0  # ops that the loop is known to run

    def run(self, chunk_size: int | None) -> Any:
        THREAD.call = self.f
        try:
            groups = self._by_structure(None)
            tensors = [c.batch for group in groups for c in group.columns if not c.numbers]
            self.device = self.loop.device = tensors[0].device if tensors else self.device
            for group in groups:
                size = len(group.indices)
                for start in range(0, size, step := chunk_size or size):
                    chunk = range(start, min(start + step, size))
                    self._solve(group if step >= size else group.take(chunk))
            self._check_order()
            merged = outputs.merge(self.results)
            if self.looped:
                outputs.infer_ragged_results(merged, self.mapped)
            out = outputs.finish(merged, self.mapped)
        except BaseException:
            self.loop.undo()
            raise
        finally:
            THREAD.call = None
        for write in self.writes:
            write.commit()
        return out

    def _call(self, mapped: list[Any]) -> Any:
        return self.f(*self.build(mapped), **self.kwargs)

    def _by_structure(self, indices: list[int] | None) -> list[Group]:
        try:
            return [make_group(self.mapped, indices)]
        except Unlike as unlike:
            name, parts = unlike.name, _classes(unlike.forms)
        what = Divergence.STRUCTURE.about(name)
        self.recorder.divided(Divergence.STRUCTURE, what, len(parts), user_line())
        parts = parts if indices is None else [[indices[i] for i in part] for part in parts]
        return [group for part in parts for group in self._by_structure(part)]

    def _solve(self, whole: Group) -> None:
        self.groups, self.wasted, self.loop_ops = 1, 0, 0
        pending: list[tuple[Group, int, list[Draw]]] = [(whole, 0, [])]
        peels: Counter[Hashable] = Counter()
        while pending:
            group, reached, draws = pending.pop()
            tape = Tape(group.indices, draws)
            start = time.perf_counter()
            signal, ops = self._batched(group, tape)
            self.loop_ops += max(ops - reached, 0) * len(group.indices)
            if isinstance(signal, Split):
                parts = _parts(group, signal, peels)
                event = self.recorder.divided(signal.reason, str(signal), len(parts), signal.line)
                event.seconds += time.perf_counter() - start
                self.groups, self.wasted = self.groups + len(parts) - 1, self.wasted + ops
                pending += [(group.take(p), ops, tape.draws) for p in parts if self._worth(len(p))]
                indices = group.indices
                rest = [indices[i] for p in parts if not self._worth(len(p)) for i in p]
                if rest:
                    self._plain(
                        sorted(rest), Rerun(LoopOnly.TOO_MANY_GROUPS), signal.line, tape.draws
                    )
            elif isinstance(signal, Rerun):
                self._plain(group.indices, signal, signal.line, tape.draws)
            elif isinstance(signal, Stop):
                raise signal.error

    def _worth(self, size: int) -> bool:
        """Whether a new group of this size should get a batched pass."""
        if self.groups <= FREE_GROUPS or self.recorder.fallback == "error":
            return True
        return size >= OP_COST and self.wasted * OP_COST <= WASTE * self.loop_ops + 100

    def _batched(self, group: Group, tape: Tape) -> tuple[Signal | None, int]:
        """One pass. Returns what ended it early, if anything, and how many ops it ran."""
        self.recorder.passes += 1
        self.rewind()
        run = Run(len(group.indices), self.device, self.randomness, self.recorder, self.rewind)
        THREAD.run, run.tape = run, tape
        try:
            values = [_enter(run, column, group.indices) for column in group.columns]
            state = generator_state()
            try:
                with run.mode:
                    out = self._call(group.build(values))
            except Exception as error:
                if _torch.is_control_flow(error) or isinstance(error, MultiLevelError):
                    raise
                if run.signal is None:
                    text = str(error).partition("\n")[0].rstrip(".")
                    run.signal = Rerun(LoopOnly.EXCEPTION, f"{type(error).__name__}: {text}", True)
                    run.signal.line, run.signal.__cause__ = user_line(error.__traceback__), error
            if run.signal is None:
                if state is not None and not (run.drew or state.equal(torch.get_rng_state())):
                    run.abort(Rerun(LoopOnly.HIDDEN_DRAW))
                self._leave(run, group, values, out)
        except Signal as signal:
            if signal is not run.signal and run.signal is None:
                raise
        finally:
            THREAD.run = None
            ended = run.signal
            if ended is not None:
                torch.set_grad_enabled(run.grad_mode)  # the function never got to restore it
                # Frames hold buffers, and only a FallbackError needs the cause.
                ended.__traceback__ = ended.__context__ = None
                ended.__cause__ = ended.__cause__ if self.recorder.fallback == "error" else None
            self.shared.update(run.shared)
            run.close()
        return ended, run.ops

    def _leave(self, run: Run, group: Group, values: list[Any], out: Any) -> None:
        results = outputs.flatten(out, self.out_dims, group.indices)
        for leaf in results.leaves:
            leaf.value = outputs.leave_pass(run, leaf.value, leaf.dim, leaf.name)
        writes = [
            writeback.plan(column, group.indices, to_batch(alias.latest(run, x)))
            for column, x in zip(group.columns, values)
            if type(x) is BatchedNested and x.memory.version
        ]
        if any(write.may_be_refused() for write in writes):
            run.abort(Rerun(LoopOnly.BAD_CALL, "a write to an input that autograd protects"))
        self.results.append(results)
        self.writes += writes

    def _plain(
        self,
        indices: Sequence[int],
        signal: Rerun,
        line: Line,
        draws: Sequence[Draw] = (),
    ) -> None:
        def report() -> Any:
            try:
                return self.recorder.looped(signal.reason, str(signal), line)
            except FallbackError as error:
                raise error from signal.__cause__

        event = None if signal.may_fail else report()
        self.looped = True
        start, examples = time.perf_counter(), []
        for i in indices:
            out = self.loop.example(self._call, self.mapped, i, draws)
            examples.append(outputs.flatten(out, self.out_dims, (i,)))
        self.results.append(outputs.stack(examples, self.device))
        (event or report()).seconds += time.perf_counter() - start

    def _check_order(self) -> None:
        """If examples can see each other's writes, only the loop itself has the loop's result."""
        written = [t for write in self.writes for t in write.targets]
        if len(self.results) > 1:
            written += [target for target, _ in self.loop.overwritten]
        if written and writeback.order_matters(written, self.mapped, self.shared):
            self.loop.undo()
            self.results, self.writes = [], []
            self._plain(range(self.count), Rerun(LoopOnly.SHARED_MEMORY), user_line())


def _parts(group: Group, signal: Split, peels: Counter[Hashable]) -> list[list[int]]:
    """The places of the examples that go on together.

    A loop that counts a size down drops one size in each pass. Once a line has done that twice,
    each size becomes a group at once, so that no trip is repeated.
    """
    parts = _classes(signal.answers)
    if signal.reason is not Divergence.SIZE_CONDITION or not (sizes := group.sizes()):
        return parts
    peels[signal.line[:2]] += any(
        all(column[i] == column[part[0]] for column in sizes for i in part) for part in parts
    )
    return parts if peels[signal.line[:2]] < 2 else _classes(list(zip(signal.answers, *sizes)))


def _classes(answers: Sequence[Hashable]) -> list[list[int]]:
    places = defaultdict(list)
    for place, answer in enumerate(answers):
        places[answer].append(place)
    return list(places.values())


def _enter(run: Run, column: Column, indices: Sequence[int]) -> Any:
    if column.numbers:
        assert isinstance(column.batch, Tensor)
        return make_number(run, column.batch)
    if type(writeback.buffer_of(column.batch)) not in _torch.ORDINARY:
        run.abort(Rerun(LoopOnly.SUBCLASS, "vmap"))
    x, source = from_batch(run, column.batch), column.items
    alias.memory_of(run, x).is_input = True
    if not isinstance(source, Mapped):
        x.row_major = all(map(Tensor.is_contiguous, map(source.__getitem__, indices)))
    elif isinstance(source.value, Jagged):
        x.row_major = x.axes == tuple(range(len(x.axes))) and source.value.values().is_contiguous()
    elif not source.nested:
        x.row_major = source.value[0].is_contiguous()
    return x
