"""Regions that nobody has asked for.

Where a pass needs the loop, or splits into many small groups, the innermost function around that
place becomes a region. If it turns out unfit, the trouble comes back, and its caller is next.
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

from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.signals import Rerun, Split
from nestvmap.batching.state import THREAD
from nestvmap.batching.streams import one_step
from nestvmap.control.regions.dice import Dice
from nestvmap.control.regions.each import Region, alone
from nestvmap.control.regions.places import Unfit
from nestvmap.interpreter.run import Run, running
from nestvmap.interpreter.schedule import FREE_GROUPS, OP_COST
from nestvmap.python.numbers.sites import takes_numbers
from nestvmap.python.state import swaps
from nestvmap.report import Line

MOST_TRIES = 4  # how many passes a call may spend on finding regions
MANY_BRANCHES = 3  # a line that splits a pass so often will split its groups again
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
    unfit: set[CodeType] = field(default_factory=set)


class Regions:
    """Those of one call."""

    def __init__(self) -> None:
        self.dice, self._known, self._tries = Dice(), Known(), 0
        self._new: list[CodeType] = []
        self._on = False

    def begin(self, known: Known, objects: Callable[[], list[Any]]) -> None:
        """Use what is known, and learn more. `objects()` are those that the function can reach."""
        self._known, self._tries, self._on = known, MOST_TRIES, True
        if known.chosen:
            swaps.divert(self, objects(), frozenset(known.chosen), _diverted)

    def close(self) -> None:
        swaps.restore(self, _diverted)
        self.dice.close()

    def learn(self, run: Run, count: int, groups: int, objects: Callable[[], list[Any]]) -> bool:
        """Whether this pass of `count` examples has shown a new region. `groups` came before."""
        signal = _trouble(run, count, groups) if self._on and self._tries else None
        if signal is None:
            return False
        known = self._known
        functions = [x for x in objects() if type(x) is types.FunctionType]
        found = frozenset[CodeType]().union(*map(swaps.within, map(swaps.code_of, functions)))
        stack = [(swaps.original(c), scope) for c, scope in signal.stack if _counts(c, scope)]
        for code, scope in stack[:-1]:  # the outermost is the function itself
            if code in known.chosen or code in known.unfit or code is stack[-1][0]:
                continue
            if THREAD.streams is not None and id(code) in THREAD.streams.deciders:
                break  # a region would draw anew, and give the examples a second chance
            if code.co_name == "__exit__":  # it has only seen what went wrong in its block
                continue
            if takes_numbers(scope) and code in found and swaps.can_divert(code):
                why = f"{signal} differs between examples" if type(signal) is Split else str(signal)
                known.chosen[code] = why, signal.reason.remedy, signal.line
                self._tries -= 1
                self._new.append(code)
                swaps.divert(self, functions, frozenset(known.chosen), _diverted)
                return True
        return False

    @one_step
    def call(self, fn: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        code, known = swaps.original(fn.__code__), self._known
        if (run := running()) is None or not self._on or (cause := known.chosen.get(code)) is None:
            return alone(fn, args, kwargs)
        region, start = Region(run, fn, args, kwargs, asked=False), time.perf_counter()
        try:
            out = region.result()
        except Unfit as unfit:
            out = NotImplemented
            if unfit.reason is not LoopOnly.BAD_CALL:
                known.unfit.add(code)
                known.chosen.pop(code, None)
            else:  # the loop will raise, which says nothing about other batches
                self._on = False
                for new in self._new:
                    known.chosen.pop(new, None)
        if out is NotImplemented:
            return alone(fn, args, kwargs)
        run.recorder.confined(region.name, *cause).seconds += time.perf_counter() - start
        return out

    def wants(self, code: CodeType) -> bool:
        return code in self._known.chosen or code in self._known.unfit or code in self._new


def _diverted(fn: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Any thread may come here, and a function that was made in a pass may outlive it."""
    if torch.compiler.is_dynamo_compiling() or THREAD.watch is None:
        return fn(*args, **kwargs)
    regions = THREAD.watch.regions
    if not regions.wants(swaps.original(fn.__code__)):
        return fn(*args, **kwargs)
    return regions.call(fn, args, kwargs)


def _counts(code: CodeType, scope: dict[str, Any]) -> bool:
    """Whether a frame does more than pass a call on."""
    name = str(scope.get("__name__"))
    passes_on = name.startswith(("nestvmap.", "torch.nn.modules.module", "torch.utils._contextlib"))
    return not passes_on and code.co_filename != swaps.FILE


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
