"""How a rule gives up, and how an op asks for fewer examples."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from nestvmap.batching.reasons import LoopOnly, Reason


class Decline(Exception):
    """A rule cannot batch this call. The fallback runs instead and reports the reason."""


class Unmet(Decline):
    """Some example's values fail a check, which torch's own batching rule might skip."""


class Signal(BaseException):
    """Ends an op, which an eager pass tries again after narrowing. No rule's handler stops it."""

    line: Any = None  # where in the user's code
    stack: Sequence[Any] = ()  # the code and the globals of each frame there, innermost first


class Split(Signal):
    """Python asked for one value and the examples gave these answers.

    With `once`, the question will not come up in later passes, so the dropped examples stay
    together and it counts as no split.
    """

    def __init__(
        self, reason: Reason, answers: Sequence[Hashable], subject: str = "", once: bool = False
    ) -> None:
        super().__init__(reason.about(subject))
        self.reason, self.answers, self.once = reason, answers, once


class Shrink(Signal):
    """A buffer with this many ragged dims needs `excess` times the budget. `keep` examples fit.

    The largest example has `spread` times the smallest one's share of it.
    """

    CAUSE = "they do not fit the memory budget together"

    def __init__(self, keep: int, excess: float, ragged_dims: int, spread: float) -> None:
        super().__init__(self.CAUSE)
        self.keep, self.excess, self.ragged_dims, self.spread = keep, excess, ragged_dims, spread


class Rerun(Signal):
    """Only the function on plain tensors, one example at a time, can give the loop's result.

    With `may_fail`, the loop probably raises, and its error is worth more than a `FallbackError`.
    With `spoils`, it is too late even for the first example to go on as in the loop.
    """

    def __init__(
        self, reason: Reason, subject: str = "", may_fail: bool = False, spoils: bool = False
    ) -> None:
        super().__init__(reason.about(subject))
        self.reason, self.may_fail = reason, may_fail or reason is LoopOnly.BAD_CALL
        self.spoils = spoils


class Exhausted(Rerun):
    """An allocation has failed. Narrowing frees little, so fewer examples start afresh."""

    def __init__(self) -> None:
        super().__init__(LoopOnly.EXCEPTION, "it ran out of memory", may_fail=True)


class Stop(Signal):
    """Under torch.compile: the call would end with this error."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error
