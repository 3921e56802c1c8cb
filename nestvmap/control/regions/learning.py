"""Regions that nobody has asked for.

Where a pass needs the loop, or splits into many small groups, the innermost function around that
place becomes a region. If it turns out unfit, the trouble comes back, and its caller is next.

Around a random branch with few groups, the region stays batched, in an inner pass for each group.
"""

from __future__ import annotations

import collections
import time
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch

from nestvmap.batching.reasons import Divergence, LoopOnly
from nestvmap.batching.signals import Rerun, Split
from nestvmap.batching.state import THREAD, Fact
from nestvmap.batching.streams import one_step, rejoining
from nestvmap.control.flow import in_groups
from nestvmap.control.regions.dice import Dice
from nestvmap.control.regions.each import Region, alone
from nestvmap.control.regions.places import Unfit
from nestvmap.interpreter.run import Run, running
from nestvmap.interpreter.schedule import FREE_GROUPS, OP_COST
from nestvmap.python.numbers.sites import takes_numbers
from nestvmap.python.state import swaps
from nestvmap.python.state.snapshot import Snapshot
from nestvmap.report import Line

MOST_TRIES = 4  # how many passes a call may spend on finding regions
MANY_BRANCHES = 3  # a line that splits a pass so often will split its groups again
FREE_CALLS = 8  # of one region in a pass. More must be paid for by the batched ops between them.
CALL_COST = 16  # ops: about what it takes to run a region for one example
MUCH_WORK = 16  # ops, which cost more to repeat than an inner pass does
# What a function on plain tensors can do, and a batch cannot.
_CONFINED = frozenset(
    LoopOnly[name]
    for name in """REAL_TENSOR SIZE_AS_KEY BYPASS SPARSE OPTION EXPOSED TENSOR_AS_TEXT EXCEPTION
    RANDOM_BRANCH""".split()  # noqa: SIM905
)


@dataclass
class Known:
    """What the calls of one function have found out."""

    chosen: dict[CodeType, tuple[str, str, Line]] = field(default_factory=dict)  # for the warning
    grouped: set[CodeType] = field(default_factory=set)  # those of them that stay batched
    unfit: set[CodeType] = field(default_factory=set)


class Regions:
    """Those of one call."""

    def __init__(self) -> None:
        self.dice, self._known, self._tries = Dice(), Known(), 0
        # Whether each is grouped. That holds for the call, as an example's draws depend on it.
        self.used: dict[CodeType, bool] = {}
        self._new: list[CodeType] = []
        self._on = False

    def begin(self, known: Known, snapshot: Snapshot) -> None:
        """Use what is known, and learn more. The function has not run since `snapshot`."""
        self._known, self._tries, self._on = known, MOST_TRIES, True
        self.used = {code: code in known.grouped for code in list(known.chosen)}
        if self.used:
            functions = snapshot.of_classes(lambda kind: kind is types.FunctionType)
            swaps.divert(self, functions, frozenset(self.used), _diverted)
            snapshot.note_swaps()

    def close(self) -> None:
        swaps.restore(self, _diverted)
        self.dice.close()

    def learn(self, run: Run, count: int, groups: int, objects: Callable[[], list[Any]]) -> bool:
        """Whether this pass of `count` examples has shown a region that the call can use.

        There were `groups` before it.
        """
        if not (self._on and self._tries):
            return False
        trouble = _trouble(run, count, groups)
        branch = None if type(trouble) is Rerun else _random_branch(run, bool(trouble))
        if (signal := branch or trouble) is None:
            return False
        functions = [x for x in objects() if type(x) is types.FunctionType]
        if (code := self._candidate(signal, functions)) is None:
            return False
        why = f"{signal} differs between examples" if type(signal) is Split else str(signal)
        self._known.chosen[code] = why, signal.reason.remedy, signal.line
        self._known.grouped |= {code} if branch else set()
        # Drawing anew would give examples a second chance at a branch. Later calls gain even so.
        has_decided = THREAD.streams is not None and id(code) in THREAD.streams.deciders
        if groups > 1 if branch else has_decided:
            self._tries = 0
            return False
        self.used[code], self._tries = bool(branch), self._tries - 1
        self._new.append(code)
        swaps.divert(self, functions, frozenset(self.used), _diverted)
        return True

    def _candidate(self, signal: Any, functions: list[Any]) -> CodeType | None:
        found = frozenset[CodeType]().union(*map(swaps.within, map(swaps.code_of, functions)))
        stack = [(swaps.original(c), scope) for c, scope in signal.stack if _counts(c, scope)]
        for code, scope in stack:  # the outermost is the function itself
            if code in self.used or code in self._known.unfit or code is stack[-1][0]:
                continue
            if code.co_name == "__exit__":  # it has only seen what went wrong in its block
                continue
            if takes_numbers(scope) and code in found and swaps.can_divert(code):
                return code
        return None

    def _give_up(self, code: CodeType) -> None:
        self._known.unfit.add(code)
        self._known.chosen.pop(code, None)

    @one_step
    def on_each(self, code: CodeType, fn: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        known = self._known
        if (run := running()) is None or not self._on or (cause := known.chosen.get(code)) is None:
            return alone(fn, args, kwargs)
        calls = run.cache["calls", code] = run.cache.get(("calls", code), 0) + 1
        if calls > FREE_CALLS and run.ops < calls * CALL_COST:  # its caller is the better region
            self._give_up(code)
            return alone(fn, args, kwargs)
        region, start = Region(run, fn, args, kwargs, asked=False), time.perf_counter()
        try:
            out = region.result()
        except Unfit as unfit:
            out = NotImplemented
            if unfit.reason is not LoopOnly.BAD_CALL:
                self._give_up(code)
            else:  # the loop will raise, which says nothing about other batches
                self._on = False
                for new in self._new:
                    known.chosen.pop(new, None)
        if out is NotImplemented:
            return alone(fn, args, kwargs)
        run.recorder.confined(region.name, *cause).seconds += time.perf_counter() - start
        return out

    @rejoining()
    def by_group(self, code: CodeType, fn: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (run := running()) is None or run.doomed or code not in self._known.chosen:
            return fn(*args, **kwargs)
        try:
            found = in_groups(run, fn, args, kwargs, run.guard.watch.libraries())
        finally:
            if run.doomed:
                self._known.grouped.discard(code)
        if found is None:
            self._give_up(code)
            return fn(*args, **kwargs)
        if found[1] > FREE_GROUPS:
            self._known.grouped.discard(code)
        return found[0]


def _diverted(fn: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Any thread may come here, and a function that was made in a pass may outlive it."""
    if torch.compiler.is_dynamo_compiling() or THREAD.watch is None:
        return fn(*args, **kwargs)
    regions, code = THREAD.watch.regions, swaps.original(fn.__code__)
    if code not in regions.used:
        return fn(*args, **kwargs)
    return (regions.by_group if regions.used[code] else regions.on_each)(code, fn, args, kwargs)


def _counts(code: CodeType, scope: dict[str, Any]) -> bool:
    """Whether a frame does more than pass a call on."""
    name = str(scope.get("__name__"))
    passes_on = name.startswith(("nestvmap.", "torch.nn.modules.module", "torch.utils._contextlib"))
    return not passes_on and code.co_filename != swaps.FILE


def _random_branch(run: Run, is_costly: bool) -> Any:
    """The first split, if it follows a draw as LayerDrop's does, and is worth inner passes."""
    if not (run.dropped and Fact.DREW in run.seen and run.randomness == "different"):
        return None
    signal = run.dropped[0].signal
    is_branch = type(signal) is Split and signal.reason is Divergence.TENSOR_CONDITION
    repeats = any(later.signal.line[:2] == signal.line[:2] for later in run.dropped[1:2])
    is_costly = is_costly or repeats or run.dropped[0].ops >= MUCH_WORK
    return signal if is_branch and is_costly else None


def _trouble(run: Run, count: int, groups: int) -> Any:
    """What has cost this pass its batch, if a region could confine it."""
    cause: Rerun | None = run.cause if run.cause and run.cause.stack else run.spoiled
    if cause is not None and cause.reason in _CONFINED:
        return cause
    splits = [x for x in run.dropped if type(x.signal) is Split and not x.signal.once]
    parts = [part for dropped in splits for part in dropped.parts]
    if 4 * sum(len(part) for part in parts if len(part) < OP_COST) < count:
        return None
    lines = collections.Counter(dropped.signal.line[:2] for dropped in splits)
    if groups + len(parts) <= FREE_GROUPS and max(lines.values()) < MANY_BRANCHES:
        return None
    return max(splits, key=lambda x: (len(x.parts), lines[x.signal.line[:2]])).signal
