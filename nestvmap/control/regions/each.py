"""`each`: a function that runs on every example's real values, in the middle of a pass.

That is not the loop's order, so it stands only if no example has changed anything that another
could see. Otherwise it is undone, and the function is called as if it were no region.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from nestvmap._compat import _torch
from nestvmap.batching.memory import alias
from nestvmap.batching.number import PYTHON, Number
from nestvmap.batching.reasons import Divergence, LoopOnly
from nestvmap.batching.signals import Rerun, Signal, Split
from nestvmap.batching.state import THREAD
from nestvmap.batching.streams import one_step
from nestvmap.control.regions import dice
from nestvmap.control.regions.join import Joiner
from nestvmap.control.regions.lookout import Lookout
from nestvmap.control.regions.places import Copies, Places, Unfit, Unlike
from nestvmap.interpreter.guard import Guard
from nestvmap.interpreter.ladder import describe
from nestvmap.interpreter.run import running
from nestvmap.python.numbers import shadows
from nestvmap.python.state.snapshot import Snapshot
from nestvmap.report import user_line

Function = TypeVar("Function", bound=Callable[..., Any])


def each(fn: Function) -> Function:
    """Make `fn` run on each example's real tensors and numbers, while the rest stays batched.

    Use it for a step that cannot be batched, such as a call of SciPy. Outside vmap it is `fn`.
    """
    if not callable(fn):
        raise TypeError(f"each: expected a function, but got a {type(fn).__name__}.")

    @functools.wraps(fn, updated=())
    def on_each(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or THREAD.call is None:
            return fn(*args, **kwargs)
        return _asked(fn, args, kwargs)

    return on_each  # type: ignore[return-value]


@one_step
def _asked(fn: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if (run := running()) is not None:
        region, start = Region(run, fn, args, kwargs, asked=True), time.perf_counter()
        try:
            out = region.result()
        except Unfit as unfit:
            whole = unfit.reason in (LoopOnly.REGION, LoopOnly.BAD_CALL)
            subject = f"{region.name} {unfit.subject}" if whole else unfit.subject
            run.leave_batch(Rerun(unfit.reason, subject))
        else:
            if out is not NotImplemented:
                if run.recorder.timed:
                    event = run.recorder.record("separate", region.name, user_line())
                    event.seconds += time.perf_counter() - start
                return out
    return alone(fn, args, kwargs)


def alone(fn: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A region's function for the one example that is running, with the draws of a pass."""
    run: Any = THREAD.run
    if run is not None and run.plain:
        args, kwargs = _real(run, args), {key: _real(run, x) for key, x in kwargs.items()}
    if THREAD.watch is None or not (own := THREAD.watch.regions.dice).used or own.are_lent:
        return fn(*args, **kwargs)
    guards = [mode for mode in _torch.function_modes() if type(mode) is Guard]
    if THREAD.streams.meddled or not (guards if run is None else run.plain):
        return fn(*args, **kwargs)
    with contextlib.suppress(Unfit), own.lent(list(own.used.values())) as example:  # noqa: SIM117
        with example((run.guard if run else guards[-1]).index):
            out = fn(*args, **kwargs)
    return out


def _real(run: Any, x: Any) -> Any:
    if type(x) in (tuple, torch.Size):
        return type(x)([_real(run, part) for part in x])
    return run.real(x) if isinstance(x, Number) else x


class Region:
    """One call of a function within a pass."""

    def __init__(self, run: Any, fn: Any, args: Any, kwargs: dict[str, Any], asked: bool) -> None:
        """Unless the user has `asked` for it, it must not split the batch or risk an error."""
        self._run, self._fn, self._asked = run, fn, asked
        self._call = [args, dict(kwargs)]
        self.name = f"`{getattr(fn, '__qualname__', type(fn).__name__).rpartition('>.')[2]}`"

    def result(self) -> Any:
        """Raises `Unfit`, or gives NotImplemented if the pass has become plain meanwhile.

        Either way, nothing has changed.
        """
        run = self._run
        if run.repeating or _torch.saved_tensor_hook() is not run.context.hook:
            raise Unfit("is called within a checkpoint")
        with _torch.leaving_out(run.mode):
            found = run.attempt(self._attempt)
        if found is NotImplemented:
            return found
        out, writes, joiner = found
        for copies, value in writes:
            with torch.set_grad_enabled(copies.recorded()):
                copies.held.copy_(value)
            if copies.recorded() and not run.plain:
                run.apply(_note_merged, copies.held)
        if not run.plain:
            run.apply(lambda run: run.plain or joiner.entangle())
        if run.plain:  # a write has needed the loop, and the results have lost their aliases
            run.spoil(run.cause)
        run.learn(set(), 1, 0)
        return out

    def _attempt(self) -> Any:
        run = self._run
        if run.plain:
            return NotImplemented
        run.check_context(True)
        with _torch.no_torch_function():
            roots = {"the function": self._fn, "its arguments": self._call}
            snapshot = Snapshot(roots, shallow=run.guard.watch.libraries())
            places = Places(run, snapshot)
            if large := next((s.route.too_large for s in (snapshot, *snapshot.added)), None):
                raise Unfit(large, LoopOnly.TOO_LARGE)
            if snapshot.route.lasting and not self._asked:
                raise Unfit("may do what cannot be taken back")
            lookout = Lookout(run, snapshot, places)
        try:
            rows = self._examples(snapshot, places, lookout)
            with _torch.no_torch_function():
                written = [copies for copies in places.copies if copies.written()]
                lookout.check_tensors(written)
                return self._joined(rows, written, Joiner(run, snapshot, places), places)
        except (Unfit, Signal):
            with _torch.no_torch_function():
                if not lookout.take_back():
                    run.spoil(Rerun(LoopOnly.REGION, f"{self.name} moves an iterator or a file"))
            raise

    def _examples(self, snapshot: Snapshot, places: Places, lookout: Lookout) -> list[Any]:
        """For each example, its result and what it has left in the places."""
        run, watch, rows = self._run, self._run.guard.watch, []
        with contextlib.ExitStack() as stack:
            lent, seeded = list[Any](), None
            if run.randomness == "different":
                lent = [
                    *dice.in_torch(snapshot, run.device),
                    *dice.in_python(snapshot, watch.snapshot),
                ]
                identities = run.identities().tolist()
                seeded = stack.enter_context(watch.regions.dice.lent(lent))
            stack.enter_context(_as_in_the_loop())
            for place in range(run.count):
                try:
                    given = places.enter(place)
                    draws = seeded(identities[place]) if seeded else _NOTHING
                    watched = lookout.always or (lookout.first and not place)
                    with draws, lookout if watched else _NOTHING, lookout.autograd():
                        out = self._fn(*self._call[0], **self._call[1])
                    rows.append((out, (given, places.contents())))
                except Exception as error:
                    raise Unfit(f"raises {describe(error)}", LoopOnly.BAD_CALL) from None
                finally:
                    places.put()
                lookout.check(lent)
                if watch.outside.changes:
                    raise Unfit(f"changes {watch.outside.changes[0].label}")
        if run.signal is not None:  # a handler has swallowed it
            raise run.signal
        return rows

    def _joined(
        self, rows: list[Any], written: list[Copies], joiner: Joiner, places: Places
    ) -> Any:
        run = self._run
        for copies in written:
            if any(each is not copies and _may_alias(run, each, copies) for each in places.copies):
                raise Unfit("writes to memory that it is given twice")
        outs, left = zip(*rows)
        try:
            out, contents = joiner.join(outs), places.joined(left, joiner.join)
        except Unlike as unlike:
            if not self._asked:
                raise Unfit("returns unlike results") from None
            run.note_read()
            run.abort(Split(Divergence.REGION, unlike.answers, self.name))
        writes = [(copies, joiner.tensors(copies.own)) for copies in written]
        uses = torch.is_grad_enabled() and any(each.own[0].requires_grad for each in places.copies)
        if uses and (writes or joiner.has_history) and not run.may_branch():
            raise Unfit("may leave a value unused whose derivative is not finite")
        places.put(contents)
        return out, writes, joiner


def _note_merged(run: Any, x: Any) -> None:
    """The region's own uses of what it has written do not pass through `x`."""
    alias.memory_of(run, run.own(x)).is_merged = True


def _may_alias(run: Any, a: Copies, b: Copies) -> bool:
    ours, theirs = alias.memory_of(run, a.value), alias.memory_of(run, b.value)
    return ours is theirs or ours in theirs.peers


_NOTHING = contextlib.nullcontext()


@contextlib.contextmanager
def _as_in_the_loop() -> Iterator[None]:
    before = THREAD.run, PYTHON.lender, shadows.HERE.finds
    try:
        THREAD.run, PYTHON.lender, shadows.HERE.finds = None, None, shadows.NEVER
        yield
    finally:
        THREAD.run, PYTHON.lender, shadows.HERE.finds = before
