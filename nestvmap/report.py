"""What happened in a call that was not one batched pass: the policies, the warnings, the record."""

from __future__ import annotations

import os
import sys
import warnings
from dataclasses import dataclass
from types import FrameType, TracebackType
from typing import Any, NamedTuple

import torch

from nestvmap.errors import FallbackError, PerformanceWarning, SplitError

POLICIES = ("allow", "warn", "error")
_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (__file__, torch.__file__))


class Line(NamedTuple):
    file: str
    number: int
    scope: dict[str, Any]


def _line(frame: FrameType, number: int) -> Line | None:
    file = frame.f_code.co_filename
    inside = file.startswith(_LIBRARIES) or frame.f_globals.get("__name__") == "contextlib"
    return None if inside else Line(file, number, frame.f_globals)


def user_line(trace: TracebackType | None = None) -> Line:
    """The innermost line outside nestvmap and torch, in a traceback or else on the stack."""
    line, frame = None, sys._getframe(1)
    while trace is not None:
        line, trace = _line(trace.tb_frame, trace.tb_lineno) or line, trace.tb_next
    while line is None and frame is not None:
        line, frame = _line(frame, frame.f_lineno), frame.f_back  # type: ignore[assignment]
    return line or Line("<unknown>", 0, {})


@dataclass
class Event:
    """Something that a line of the user's code did, summed over the call."""

    kind: str  # "rule", "fallback", "split" or "loop"
    what: str  # the op or expression
    file: str
    line: int
    reason: str = ""
    count: int = 0
    groups: int = 0  # for a split: into how many
    seconds: float = 0.0


_ADVICE = {
    "len()": "len(x) must be one Python int and splits the batch; x.shape[0] does not.",
    "a size used": "Pass the size itself to torch: torch.arange(n) for range(n), x[:k] for min.",
    "a condition": "torch.where computes both branches and keeps the batch whole.",
    "a tensor used": "Keep the value as a tensor.",
    "tolist()": "Keep the values as a tensor.",
    "the structure": "Give all items the same keys and constants, with empty tensors for gaps.",
    "split": "Make the rank and the number of results independent of the example.",
    "fallback": "Use an op that has a rule, or add one with nestvmap.register_rule.",
    "loop": "Move this step out of the mapped function, so that the rest runs batched.",
}


def advice(kind: str, what: str) -> str:
    """What to change to avoid an event."""
    return next((text for start, text in _ADVICE.items() if what.startswith(start)), _ADVICE[kind])


class Recorder:
    """Applies `fallback` and `split` to the events of one call."""

    def __init__(self, fallback: str, split: str, timed: bool = False) -> None:
        self.fallback, self.split = fallback, split
        self.timed = timed  # record every op, for `explain`
        self.passes = 0
        self.events: dict[tuple[Any, ...], Event] = {}
        self._warnings: dict[tuple[Any, ...], tuple[str, Line]] = {}

    def record(self, kind: str, what: str, line: Line, reason: str = "") -> Event:
        key = (kind, what, line.file, line.number, reason)
        if key not in self.events:
            self.events[key] = Event(kind, what, line.file, line.number, reason)
        self.events[key].count += 1
        return self.events[key]

    def fell_back(self, op: str, reason: str, line: Line) -> Event:
        self._apply("fallback", f"{op} runs example by example: {reason}.", line)
        return self.record("fallback", op, line, reason)

    def looped(self, reason: str, line: Line) -> Event:
        text = f"The function runs on plain tensors, one example at a time: {reason}."
        self._apply("fallback", f"{text} Its Python side effects can repeat.", line)
        return self.record("loop", "the whole function", line, reason)

    def divided(self, what: str, groups: int, line: Line) -> Event:
        text = f"The batch splits, because {what} differs between examples."
        again = "The function runs again for each group, so its Python side effects can repeat."
        self._apply("split", f"{text} {again} {advice('split', what)}", line)
        event = self.record("split", what, line)
        event.groups += groups
        return event

    def _apply(self, option: str, text: str, line: Line) -> None:
        policy, error = (
            (self.split, SplitError) if option == "split" else (self.fallback, FallbackError)
        )
        if policy == "error":
            raise error(
                f'{line.file}:{line.number}: {option}="error" forbids this. {text} Pass '
                f'{option}="allow" to get the result anyway.'
            )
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
