"""What becomes of a pass, from what it saw."""

from __future__ import annotations

from dataclasses import dataclass

from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.signals import Rerun


@dataclass(frozen=True)
class Seen:
    spoiled: Rerun | None = None  # why its results will not do
    tainted: bool = False  # its gradients will not do, but those of a pass of this width would
    change: str | None = None  # the name of something that it changed, which a later example sees
    changed_before: bool = False  # so has an earlier example of the call
    meddled: bool = False  # with a generator of torch's, whose numbers only the loop then has


@dataclass(frozen=True)
class Done:
    """Its results stand. With `first_only` they do for its first example, and all later examples
    start afresh, to see what that one has left behind.
    """

    first_only: bool = False


@dataclass(frozen=True)
class Again:
    """It is taken back, and its examples get another. With `first_alone`, the first one runs in
    the loop instead, and all later examples start afresh.
    """

    first_alone: bool = False


@dataclass(frozen=True)
class Loop:
    """It is taken back, and its examples run in the loop. With `to_the_end`, all later ones do."""

    reason: Rerun
    to_the_end: bool = False


Outcome = Done | Again | Loop


def after_change(name: str, changed_before: bool) -> Rerun | None:
    """Why later examples need the loop, if they do. A first change may be only set-up."""
    return Rerun(LoopOnly.CHANGE, name) if changed_before else None


def outcome(seen: Seen) -> Outcome:
    if seen.meddled:
        return Loop(Rerun(LoopOnly.GENERATOR), to_the_end=True)
    if seen.change is None:
        return Loop(seen.spoiled) if seen.spoiled else Again() if seen.tainted else Done()
    if not (seen.spoiled or seen.tainted):
        return Done(first_only=True)
    reason = after_change(seen.change, seen.changed_before)
    return Again(first_alone=True) if reason is None else Loop(reason, to_the_end=True)
