"""A pass in eager mode, which always runs the function to its end.

When examples go different ways, the pass keeps those that go the first one's way and leaves the
rest for later passes. When it meets something that only the loop can do, it keeps the first example
alone, on plain tensors. Either way the op that asked is then tried again.
"""

from __future__ import annotations

import contextlib
import copy
import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from nestvmap._compat import _autograd, _torch
from nestvmap.batching import narrowing
from nestvmap.batching.batch import Batch
from nestvmap.batching.memory.unwrap import Doubts, unwrap_all
from nestvmap.batching.number import Number
from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.registry import Op, name_of, resolve
from nestvmap.batching.signals import Exhausted, Rerun, Shrink, Signal, Split
from nestvmap.batching.size import Size
from nestvmap.batching.state import CLOSED, OP, PAUSED, THREAD, USER, Fact, outlived
from nestvmap.batching.tensor import BatchedNested, is_batched, map_operands, operands
from nestvmap.batching.traits import TRAITS, traits_of
from nestvmap.errors import NestvmapError
from nestvmap.interpreter.dispatch import Dispatcher, Mode
from nestvmap.interpreter.guard import Guard
from nestvmap.kernels.thresholds import TALLY
from nestvmap.report import Recorder, user_line, user_stack

ACCUMULATES = frozenset(resolve("Tensor.backward autograd.backward"))
# Ops that are first offered to `function(run, *args, **kwargs)`, which runs as user code does. It
# may return NotImplemented.
REWRITES: dict[Op, Callable[..., Any]] = {}


@dataclass
class Dropped:
    """Examples that a pass has left for later."""

    signal: Signal
    kept: Sequence[int]  # the numbers of those that stayed
    parts: list[list[int]]  # and of those that go on together
    ops: int  # how far the pass had come


class Run(Dispatcher):
    idle = USER

    def __init__(
        self,
        batch: Batch,
        guard: Guard,
        inputs: Callable[[int], Any],
        budget: int,
        fewest: int = 0,
        lacks_history: Callable[[], bool] = lambda: True,
    ) -> None:
        """`inputs(i)` gives the caller's own mapped tensors for example `i`.

        If `fewest` examples do not fit the budget, it keeps just one. `lacks_history()` says
        whether its inputs were packed without theirs.
        """
        super().__init__(batch, guard.randomness, guard.recorder, guard.rewind, budget)
        self.guard, self.inputs = guard, inputs
        self.rewrites = REWRITES
        self.dropped: list[Dropped] = []
        self.cause: Rerun | None = None  # why it went on as one example
        self.spoiled: Rerun | None = None  # why its results will not do, and the loop must run
        self.repeating = False  # it has been woken
        self._fewest, self._lacks_history = fewest, lacks_history
        self._doubts: Doubts | None = None
        self._first_node: int = _autograd.next_node_number()
        self._tried: int = self._first_node  # earlier nodes are known not to taint gradients
        self._start = time.perf_counter()

    @property
    def doomed(self) -> bool:
        """Whether its examples will have to run again."""
        return self.spoiled is not None or Fact.TAINTED in self.seen

    def close(self) -> None:
        if Fact.CHECKPOINTS in self.seen and not (self.plain or self.doomed):
            # Its values must stay usable for `woken`, and go when the graph does.
            self.phase = CLOSED
            self.batch.sleep()
            del self.mode
        else:
            super().close()
        del self.inputs, self._lacks_history

    @contextlib.contextmanager
    def woken(self, streams: Any) -> Iterator[None]:
        """Take ops again, on any thread, so that a checkpoint can repeat some, with their draws."""
        state, thread = dict(vars(self)), (THREAD.call, THREAD.run, THREAD.streams)
        if not self.alive:
            self.batch = copy.copy(self.batch)
            self.batch.cache = {}
            self.batch.wake()
            for size in self.batch.numbers:
                if type(size) is Size and size.canonical is None:
                    self.cache.setdefault(("range", size.low, size.high), []).append(size)
        self.phase, self.repeating = USER, True
        self.mode, self.depth, self.budget = Mode(self), 0, 0
        self.recorder, hook = Recorder("allow", "allow"), _torch.saved_tensor_hook()
        self.context = self.context._replace(hook=hook, grad_mode=True, may_record=True)
        THREAD.call, THREAD.run, THREAD.streams = self.woken, self, streams
        try:
            with self.mode:
                yield
        finally:
            THREAD.call, THREAD.run, THREAD.streams = thread
            self.__dict__ = state

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        """Let ops on packed tensors through."""
        before = self.shift(PAUSED)
        try:
            yield
        finally:
            self.shift(before)

    @contextlib.contextmanager
    def using(self, rewrites: dict[Op, Callable[..., Any]], budget: int) -> Iterator[None]:
        before, self.rewrites, self.budget = (self.rewrites, self.budget), rewrites, budget
        try:
            yield
        finally:
            self.rewrites, self.budget = before

    @contextlib.contextmanager
    def yielding(self, inner: Run | None) -> Iterator[None]:
        """Let a pass inside this one take the ops, or else this one again."""
        before = THREAD.run, self.inner
        THREAD.run = self.mode.run = inner or self  # type: ignore[attr-defined]
        self.inner = inner
        try:
            yield
        finally:
            THREAD.run, self.inner = before
            self.mode.run = THREAD.run  # type: ignore[attr-defined]

    def watch(self, name: str, x: Any) -> None:
        if not self.repeating:
            self.guard.watch.add(name, x)

    def absorb(self, inner: Run) -> None:
        """Learn what a pass inside this one has seen."""
        self.ops += inner.ops
        self.seen |= inner.seen & {Fact.DREW, Fact.PINNED, Fact.UNEVEN}

    def learn(self, facts: set[Fact], ops: int, weights: int) -> None:
        """The same for a graph."""
        self.ops, self.weights, self.seen = (
            self.ops + ops,
            self.weights + weights,
            self.seen | facts,
        )

    def start_recording(self) -> None:
        with _torch.no_torch_function():
            self.context = self.context._replace(may_record=not self._lacks_history())
        if not self.context.may_record:
            super().start_recording()

    def records(self) -> bool:
        outermost = self.context.may_record and self.context.outermost
        return outermost and self._first_node < _autograd.next_node_number()

    def takes_shortcuts(self, op: Op) -> bool:
        """Whether `user_op` would do no more than run the op's rule, with `check_context` content.

        With gradients off nothing is recorded or saved, so most of that context cannot matter.
        """
        context = self.context
        if op in self.rewrites or self.recorder.timed or _torch.functorch_level() != context.level:
            return False
        if not (_torch.forward_grad_enabled() or torch.is_inference_mode_enabled()):
            return not (context.watches_functions or torch.is_grad_enabled())
        if not torch.is_grad_enabled():
            return True
        hook = _torch.saved_tensor_hook()
        records = context.may_record or not context.outermost
        return records and (hook is context.hook or self._follows(hook))

    def checked(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], reused: Any) -> Any:
        """A shortcut's result, after comparing it with what `user_op` gives."""
        counts, own = (self.ops, self.weights), self.user_op(op, args, kwargs)
        self.ops, self.weights = counts
        if self.plain:
            return own
        self.compare(op, reused, own, operands((args, kwargs), []))
        return reused

    def user_op(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op in self.rewrites and not self.plain:
            with self.mode:
                if (out := self.rewrites[op](self, *args, **kwargs)) is not NotImplemented:
                    return out
        elif kwargs and kwargs.get("requires_grad") is True and not self.plain:  # a factory
            with self.mode:
                return op(*args, **kwargs | {"requires_grad": False}).requires_grad_()
        out = self.attempt(self._step, op, args, kwargs)
        packed = out.__dict__.get("packed") if type(out) is BatchedNested else None  # or is pending
        if packed is not None and 0 < self.budget < packed.numel() * 8:
            self._fit(out, operands((args, kwargs), []))
        return out

    def _fit(self, out: BatchedNested, found: list[Any]) -> None:
        """Narrow if a result is beyond the budget. Rules ask beforehand where it may be far."""
        with _torch.no_torch_function():
            packed = out.packed
            held = math.prod(n for n, step in zip(packed.shape, packed.stride()) if step)
            shared = [x.numel() * x.element_size() for x in found if not is_batched(x)]
            out.grid.reserve(held * packed.element_size() // len(packed), max(shared, default=0))

    def _step(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.plain:
            return self._on_plain(op, args, kwargs)
        if not self.recorder.timed:
            return self.dispatch(op, args, kwargs)
        self.event, ops, calls, start = None, self.ops, TALLY.calls, time.perf_counter()
        out = self.dispatch(op, args, kwargs)
        seconds = time.perf_counter() - start
        if self.ops > ops:
            kind = "separate" if TALLY.calls > calls else self.way
            event = self.event or self.recorder.record(kind, name_of(op), user_line())
            event.seconds += seconds
        return out

    def apply(self, function: Op, *args: Any) -> Any:
        """`function(self, *args)`, unseen by the mode. A tracer has the same method."""
        if self.phase is CLOSED:
            raise outlived("function")
        with _torch.no_torch_function():
            if self.phase is OP:
                return function(self, *args)
            return self.attempt(function, self, *args)

    def attempt(self, function: Op, *args: Any) -> Any:
        """Call `function`, and again after narrowing for as long as it ends in a signal."""
        while True:
            before, self.phase = self.phase, OP
            try:
                out = function(*args)
                if self.signal is None:
                    return out
            except (Signal, Exception) as error:  # C++ may have turned the signal into anything
                if self.signal is None:
                    self.survive(error)
                    raise
            finally:
                self.phase = before
            signal, self.signal = self.signal, None
            signal.__traceback__ = signal.__context__ = None  # frames hold buffers
            self.answer(signal)

    def survive(self, error: BaseException) -> None:
        """End the pass if it has run out of memory, before the function's handlers can see that."""
        if self.guard.retries and _torch.is_out_of_memory(error):
            error.__traceback__ = None  # frames hold buffers
            self.give_up(Exhausted())

    def abort(self, signal: Signal) -> NoReturn:
        signal.line = user_line()
        if self.busy:
            super().abort(signal)
        self.give_up(signal)

    def give_up(self, signal: Signal) -> NoReturn:
        """End the pass where it stands, as there is no op to try again."""
        assert isinstance(signal, Rerun)
        self.spoil(signal)
        raise signal

    def leave_batch(self, signal: Signal) -> None:
        if self.plain:
            return
        if self.busy:
            self.abort(signal)
        signal.line = user_line()
        self.answer(signal)

    def spoil(self, signal: Rerun) -> None:
        """The pass goes on so that the function finishes, but the loop must run its examples."""
        signal.line, signal.stack = signal.line or user_line(), signal.stack or user_stack()
        self.spoiled = self.spoiled or signal

    def answer(self, signal: Signal) -> None:
        """Narrow the pass so that what raised `signal` can go on."""
        if self.repeating:
            raise NestvmapError(
                f"A checkpointed function went another way when it was recomputed: {signal}."
            )
        signal.stack = user_stack()
        try:
            with _torch.no_torch_function():
                if isinstance(signal, Split) and not signal.once and _is_unfair():
                    # Dropped examples would draw again, and so get a second chance at this branch.
                    self._become_plain(Rerun(LoopOnly.RANDOM_BRANCH))
                elif isinstance(signal, Split):
                    kept, *others = classes(signal.answers)
                    if signal.once:
                        others = [sorted(place for part in others for place in part)]
                        event = self.recorder.postponed(
                            f"{signal} is met for the first time", signal.line
                        )
                    else:
                        event = self.recorder.divided(signal, 1 + len(others))
                    start, self._start = self._start, time.perf_counter()
                    event.seconds += self._start - start
                    self._drop(signal, kept, others)
                elif isinstance(signal, Shrink):
                    self.recorder.postponed(str(signal), signal.line)
                    keep = 1 if signal.keep < self._fewest else signal.keep
                    if self._holds_the_dropped():
                        self.note(Fact.TAINTED)
                    self._drop(signal, range(keep), [range(keep, self.count)])
                else:
                    assert isinstance(signal, Rerun) and not self.plain
                    self._become_plain(signal)
        except Exception as error:  # only some values have been narrowed, so no handler may go on
            self.survive(error)
            failure = Rerun(LoopOnly.EXCEPTION, f"{error!r} while it dropped examples")
            self.give_up(failure)

    def _drop(self, signal: Signal, kept: Sequence[int], others: Sequence[Sequence[int]]) -> None:
        parts = [[self.indices[i] for i in part] for part in others]
        stay = [self.indices[i] for i in kept]
        self.dropped.append(Dropped(signal, stay, parts, self.ops))
        if Fact.PINNED in self.seen or (not self.doomed and self._may_taint()):
            self.note(Fact.TAINTED)
        self.narrow_to(kept)
        self._tried = _autograd.next_node_number()

    def _holds_the_dropped(self) -> bool:
        """Whether its graph would keep a device's memory for examples that run again."""
        wasted = self.device.type != "cpu" and self.records()
        return wasted and self.guard.watch.reversible

    def _may_taint(self) -> bool:
        if self._tried >= _autograd.next_node_number():
            return False
        # Saved tensors that a hook holds may be recomputed when they are read.
        if self.context.hook is not None:
            return True
        nodes = narrowing.recorded(self.batch.live_tensors(), self.context.first_level)
        before = self.shift(OP)  # it may compile a kernel, which is none of the user's code
        try:
            return narrowing.taints_gradients(nodes, self._tried)
        finally:
            self.shift(before)

    def may_branch(self) -> bool:
        """Whether some examples may leave a value unused. Backward then gives their rows zeros."""
        if Fact.HOOKED in self.seen:
            return self.doomed
        if nodes := self._untried():
            if narrowing.taints_gradients(nodes, self._tried):
                return False
            self._tried = _autograd.next_node_number()
        return True

    def _untried(self) -> list[Any]:
        """The nodes of the live values, if some behind them are yet to be tried and can be."""
        watched = self.doomed or Fact.CHECKPOINTS in self.seen or self.context.hook is not None
        if watched or self._tried >= _autograd.next_node_number():
            return []
        return narrowing.recorded(self.batch.live_tensors(), self.context.level)

    def narrow_to(self, places: Sequence[int]) -> None:
        narrowing.narrow(self, places, exact=not self.doomed)

    def tokens(self) -> list[object]:
        """What marks the memory that this pass may write to."""
        return [self.ledger.token]

    def _become_plain(self, signal: Rerun) -> None:
        self.cause, signal.stack = signal, signal.stack or user_stack()
        # A backward pass for the first example would go through the rows of all.
        costly = self.count > 1 and self.records() and signal.reason is not LoopOnly.CHANGE
        if signal.spoils or (costly and self.guard.watch.reversible):
            self.spoil(signal)
        if self.count > 1:
            self._drop(signal, range(1), [range(1, self.count)])
        with torch.set_grad_enabled(self.context.grad_mode):
            inputs = self.inputs(self.indices[0])
        self.guard.begin(self.indices[0], inputs, self.tokens())
        if self.seen & {Fact.TAINTED, Fact.PINNED}:
            self.spoil(signal)
        # A write that is taken back still leads gradients of zero into its value's history.
        overwrite = (lambda target, value: False) if self.spoiled else self.guard.overwrite
        self._doubts = unwrap_all(self, self._first_node, overwrite)
        self.plain = True
        if self._doubts.stale:
            self.spoil(signal)

    def _on_plain(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = call = map_operands(self.real, (args, kwargs))
        traits, found = TRAITS.get(op) or traits_of(op), operands(call, [])
        assert self._doubts is not None and self.cause is not None
        if self._doubts.matter(op, traits, call, found):
            self.spoil(self.cause)
        if self.spoiled and op in ACCUMULATES:  # the loop will, and twice would be wrong
            return None
        if self.spoiled and op is torch.autograd.grad:  # the history has gaps
            kwargs = kwargs | {"allow_unused": True, "materialize_grads": True}
        out = self.guard.__torch_function__(op, (), args, kwargs)
        self._doubts.spread(op, found, out)
        return out

    def real(self, x: Any) -> Any:
        """A value of a pass that has become plain, as the loop has it."""
        return x.item() if isinstance(x, Number) else x


def _is_unfair() -> bool:
    return THREAD.streams is not None and THREAD.streams.unfair


def running() -> Any:
    """The pass, if the user's function is running batched in eager mode."""
    run = None if torch.compiler.is_dynamo_compiling() else THREAD.run
    return None if run is None or run.phase is not USER or run.plain else run


def classes(answers: Sequence[Hashable]) -> list[list[int]]:
    """The places with equal answers, in order of first appearance."""
    places = defaultdict(list)
    for place, answer in enumerate(answers):
        places[answer].append(place)
    return list(places.values())
