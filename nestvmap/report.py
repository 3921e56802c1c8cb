"""What happened in a call: the record that `explain` prints, the warnings and the policies."""

from __future__ import annotations

import contextlib
import itertools
import linecache
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType, TracebackType
from typing import Any, NamedTuple

import torch

from nestvmap.batching.signals import Rerun, Split
from nestvmap.errors import FallbackError, PerformanceWarning, SplitError

POLICIES = ("allow", "warn", "error")
# An op ran by our rule, by torch's own, or by a rule that chose a call for each example; or a
# compiled function ran as one graph.
BATCHED = ("rule", "torch", "separate", "compiled")
_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (__file__, torch.__file__))
_PASSES = os.path.join(_LIBRARIES[0], "call", "passes.py")


class Line(NamedTuple):
    file: str
    number: int
    scope: dict[str, Any]


def _line(frame: FrameType, number: int) -> Line | None:
    file = frame.f_code.co_filename
    inside = file.startswith(_LIBRARIES) or frame.f_globals.get("__name__") == "contextlib"
    inside = inside or file.startswith("<nestvmap")
    return None if inside else Line(file, number, frame.f_globals)


def user_line(trace: TracebackType | None = None) -> Line:
    """The innermost line outside nestvmap and torch, in a traceback or else on the stack."""
    line, frame = None, sys._getframe(1)
    while trace is not None:
        line, trace = _line(trace.tb_frame, trace.tb_lineno) or line, trace.tb_next
    while line is None and frame is not None:
        line, frame = _line(frame, frame.f_lineno), frame.f_back  # type: ignore[assignment]
    return line or Line("<unknown>", 0, {})


def user_stack(trace: TracebackType | None = None) -> list[tuple[CodeType, dict[str, Any]]]:
    """The frames within the vmap call, in a traceback or else on the stack, innermost first."""
    if trace is not None:
        frames = [frame for frame, _ in traceback.walk_tb(trace)][::-1]
    else:
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    inside = lambda frame: frame.f_code.co_filename != _PASSES
    return [(frame.f_code, frame.f_globals) for frame in itertools.takewhile(inside, frames)]


@dataclass
class Event:
    """Something that a line of the user's code did, summed over the call."""

    kind: str  # one of BATCHED, or "fallback", "split", "loop", "pass", "eager" or "bug"
    what: str  # the op or expression
    file: str
    line: int
    reason: str = ""
    count: int = 0
    groups: int = 0  # for a split: into how many
    seconds: float = 0.0
    remedy: str = ""


BUG_REMEDY = "The result is right. Unless the rule is your own, please report this."
FALLBACK_REMEDY = "Use an op that has a rule, or add one with nestvmap.register_rule."
REGION_REMEDY = "If that is meant, wrap it in nestvmap.each."


class Recorder:
    """Applies `fallback` and `split` to the events of one call."""

    def __init__(self, fallback: str, split: str, timed: bool = False) -> None:
        self.fallback, self.split = fallback, split
        self.timed = timed  # record every op, for `explain`
        self.passes = 0
        self.events: dict[tuple[Any, ...], Event] = {}
        self._warnings: dict[tuple[Any, ...], tuple[str, Line]] = {}
        self._failure: Exception | None = None
        self._last_failure: Exception | None = None  # any error of the loop's is worth more

    def inside(self, fallback: str, split: str) -> tuple[str, str]:
        """The policies for an inner vmap that has these of its own. "warn" yields to any other."""
        both = lambda *chosen: max(chosen, key=("warn", "allow", "error").index)
        return both(self.fallback, fallback), both(self.split, split)

    @contextlib.contextmanager
    def applying(self, fallback: str, split: str) -> Iterator[None]:
        """Record the events of an inner vmap."""
        before = self.fallback, self.split
        try:
            self.fallback, self.split = self.inside(fallback, split)
            yield
        finally:
            self.fallback, self.split = before

    def record(self, kind: str, what: str, line: Line, reason: str = "", remedy: str = "") -> Event:
        key = (kind, what, line.file, line.number, reason)
        if key not in self.events:
            self.events[key] = Event(kind, what, line.file, line.number, reason, remedy=remedy)
        self.events[key].count += 1
        return self.events[key]

    def fell_back(self, op: str, reason: str, line: Line) -> Event:
        self._apply("fallback", f"{op} runs example by example: {reason}.", line)
        return self.record("fallback", op, line, reason, FALLBACK_REMEDY)

    def confined(self, function: str, reason: str, remedy: str, line: Line) -> Event:
        """A function of the user's or a library's has run as a region, because of `line`."""
        text = f"{function} runs example by example, and the rest stays batched: {reason}."
        remedy = REGION_REMEDY if "nestvmap.each" in remedy else f"{REGION_REMEDY} {remedy}"
        self._apply("fallback", f"{text} {remedy}", line)
        return self.record("fallback", function.strip("`"), line, reason, remedy)

    def rule_failed(self, op: str, error: Exception, line: Line) -> None:
        """A rule raised for a call that the op accepts. The result came another way."""
        cause = f"its rule raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        if self.fallback != "allow":
            text = f"{op} ran without its batching rule, as {cause}. {BUG_REMEDY}"
            self._warnings.setdefault(("bug", line.file, line.number), (text, line))
        self.record("bug", op, line, cause, BUG_REMEDY)

    def looped(self, signal: Rerun) -> Event:
        line, remedy = signal.line or user_line(), signal.reason.remedy
        text = f"The function runs on plain tensors, one example at a time: {signal}. {remedy}"
        self._apply("fallback", text, line, signal.may_fail, signal.__cause__)
        return self.record("loop", "the whole function", line, str(signal), remedy)

    def divided(self, signal: Split, groups: int) -> Event:
        line, remedy = signal.line or user_line(), signal.reason.remedy
        text = f"The batch splits, because {signal} differs between examples."
        again = "The function runs once for each group."
        self._apply("split", f"{text} {again} {remedy}", line)
        event = self.record("split", str(signal), line, remedy=remedy)
        event.groups += groups
        return event

    def postponed(self, cause: str, line: Line | None = None) -> Event:
        """Some examples wait for another pass. That is no split, so no policy applies."""
        return self.record("pass", "the later examples", line or user_line(), cause)

    def alone(self, count: int) -> None:
        cause = "it is too large to gain from a batch"
        self.record("pass", "one example", user_line(), cause).count += count - 1

    def fail(self, error: Exception, first: bool = False) -> Exception:
        """Keep the first error for `raise_failure`. Raising it now would cut the function short.

        With `first`, it goes before one of another kind.
        """
        if self._failure is None or (first and type(self._failure) is not type(error)):
            self._failure = error
        return self._failure

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def raise_failure(self, last: bool = False) -> None:
        if (error := self._failure or (self._last_failure if last else None)) is not None:
            raise error from error.__cause__

    def _apply(
        self,
        option: str,
        text: str,
        line: Line,
        last: bool = False,
        cause: BaseException | None = None,
    ) -> None:
        policy, error = (
            (self.split, SplitError) if option == "split" else (self.fallback, FallbackError)
        )
        if policy == "error":
            failure = error(
                f'{line.file}:{line.number}: {option}="error" forbids this. {text} Pass '
                f'{option}="allow" to get the result anyway.'
            )
            failure.__cause__ = cause
            if last:
                self._last_failure = self._last_failure or failure
            else:
                self.fail(failure)
        if policy == "warn":
            text = f'{text} Pass {option}="allow" to silence this.'
            self._warnings.setdefault((option, line.file, line.number), (text, line))

    def warn(self, already: set[Any]) -> None:
        """Warn about each line that is not in `already`, and add it."""
        for key, (text, line) in self._warnings.items():
            if key not in already:
                warnings.warn_explicit(
                    text, PerformanceWarning, line.file, line.number,
                    line.scope.get("__name__", "<unknown>"),
                    line.scope.setdefault("__warningregistry__", {}),
                )  # fmt: skip
                already.add(key)


@dataclass(frozen=True, repr=False)
class Report:
    """How a call ran. Print it, or read its fields."""

    result: Any  # what vmap returned
    events: tuple[Event, ...] = ()  # in the order in which they first happened
    passes: int = 0  # how many times the function ran on a batch
    seconds: float = 0.0

    @property
    def rules(self) -> list[Event]:
        """The ops that ran batched."""
        return [event for event in self.events if event.kind in BATCHED]

    @property
    def fallbacks(self) -> list[Event]:
        """The ops, and the runs of the whole function, that went example by example."""
        return [event for event in self.events if event.kind in ("fallback", "loop")]

    @property
    def splits(self) -> list[Event]:
        return [event for event in self.events if event.kind == "split"]

    def __repr__(self) -> str:
        lines = [
            f"passes: {self.passes}, ops by rule: {sum(event.count for event in self.rules)}, "
            f"fallbacks: {len(self.fallbacks)}, splits: {len(self.splits)}, "
            f"time: {_time(self.seconds)}"
        ]
        files = list(dict.fromkeys(event.file for event in self.events))
        ordered = sorted(self.events, key=lambda event: (files.index(event.file), event.line))
        for (file, number), group in itertools.groupby(ordered, lambda e: (e.file, e.line)):
            source = linecache.getline(file, number).strip()
            lines += ["", f"{os.path.basename(file)}:{number}  {source}".rstrip()]
            events = list(group)
            for kind in BATCHED:
                if ops := [event for event in events if event.kind == kind]:
                    names = ", ".join(event.what for event in ops)
                    lines.append(_row(kind, sum(event.seconds for event in ops), names))
            for event in events:
                if event.kind not in BATCHED:
                    detail = f"{event.groups} groups" if event.kind == "split" else event.reason
                    lines.append(_row(event.kind, event.seconds, f"{event.what}: {detail}"))
                    lines += [f"{'':24}{event.remedy}"] * bool(event.remedy)
        return "\n".join(lines)


def _row(kind: str, seconds: float, text: str) -> str:
    return f"  {kind:9}{_time(seconds):>11}  {text}"


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms"
