"""`explain`: how a call ran, line by line."""

from __future__ import annotations

import itertools
import linecache
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nestvmap.report import Event, Recorder, advice
from nestvmap.transform import Batched


@dataclass(frozen=True, repr=False)
class Report:
    """How a call ran. Print it, or read its fields."""

    result: Any  # what vmap returned
    events: tuple[Event, ...] = field(default=())  # in the order in which they first happened
    passes: int = 0  # how many times the function ran on a batch
    seconds: float = 0.0

    @property
    def rules(self) -> list[Event]:
        """The ops that ran batched."""
        return [event for event in self.events if event.kind == "rule"]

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
            if ruled := [event for event in events if event.kind == "rule"]:
                names = ", ".join(event.what for event in ruled)
                lines.append(_row("rule", sum(event.seconds for event in ruled), names))
            for event in events:
                if event.kind != "rule":
                    detail = f"{event.groups} groups" if event.kind == "split" else event.reason
                    lines.append(_row(event.kind, event.seconds, f"{event.what}: {detail}"))
                    lines.append(f"{'':24}{advice(event.kind, event.what)}")
        return "\n".join(lines)


def _row(kind: str, seconds: float, text: str) -> str:
    return f"  {kind:9}{_time(seconds):>11}  {text}"


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms"


def explain(f: Callable[..., Any], in_dims: Any = 0, **options: Any) -> Callable[..., Report]:
    """Like `vmap`, but the function returns a report of which lines ran batched and which did not.

    `options` are vmap's. `fallback` and `split` default to "allow", as the report covers both.
    """
    batched = Batched(f, in_dims, **{"fallback": "allow", "split": "allow", **options})

    def explained(*args: Any, **kwargs: Any) -> Report:
        recorder = Recorder(batched.fallback, batched.split, timed=True)
        start = time.perf_counter()
        result = batched.run(args, kwargs, recorder)
        seconds = time.perf_counter() - start
        return Report(result, tuple(recorder.events.values()), recorder.passes, seconds)

    return explained
