"""How a rule gives up, and how a pass over the batch is abandoned."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from nestvmap.batching.reasons import LoopOnly, Reason


class Decline(Exception):
    """A rule cannot batch this call. The fallback runs instead and reports the reason."""


class Unmet(Decline):
    """Some example's values fail a check, which torch's own batching rule might skip."""


class Signal(BaseException):
    """Ends a pass. It is no `Exception`, so that it gets through the user's handlers."""

    line: Any = None  # where in the user's code


class Split(Signal):
    """Python asked for one value and the examples gave these answers."""

    def __init__(self, reason: Reason, answers: Sequence[Hashable], subject: str = "") -> None:
        super().__init__(reason.about(subject))
        self.reason, self.answers = reason, answers


class Rerun(Signal):
    """Only the function on plain tensors, one example at a time, can give the loop's result.

    With `may_fail`, the loop probably raises, and its error is worth more than a `FallbackError`.
    """

    def __init__(self, reason: Reason, subject: str = "", may_fail: bool = False) -> None:
        super().__init__(reason.about(subject))
        self.reason, self.may_fail = reason, may_fail or reason is LoopOnly.BAD_CALL


class Stop(Signal):
    """The call ends with this error."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error
