"""When a call for each example beats one batched call, and the count of such calls."""

from __future__ import annotations

import threading


class _Tally(threading.local):
    calls = 0


TALLY = _Tally()  # `explain` reads it before and after each op


def note_calls(count: int) -> None:
    """Record that a rule or a kernel makes this many calls, each for one example or group."""
    TALLY.calls += count
