"""What belongs to a mapped tensor as an object: its identity, its class and its attributes."""

from __future__ import annotations

import sys
from typing import Any

from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.signals import Rerun
from nestvmap.batching.state import THREAD
from nestvmap.batching.tensor import BatchedNested
from nestvmap.python.numbers import sites


def needs_loop(run: Any) -> None:
    if run is not None and run.alive and not run.traced:
        run.spoil(Rerun(LoopOnly.OBJECT_AS_KEY, "tensor"))


def is_asked(x: BatchedNested) -> None:
    """Python wants to know which object this is. Only an input could be found elsewhere."""
    if x.source is not None:
        needs_loop(x.run)


def _hash(x: BatchedNested) -> int:
    if x.source is not None and THREAD.run is not None and not THREAD.run.busy:  # noqa: SIM102
        if sites.package(sys._getframe(1)) not in ("nestvmap", "torch"):
            is_asked(x)
    return id(x)


BatchedNested.__hash__ = _hash  # type: ignore[method-assign, assignment]
