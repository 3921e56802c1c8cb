"""Notices effects outside the process, such as a file that the function opens.

No object shows those, so the function is profiled. That is slow, and is done only if it can reach
a name or an object that may have one.
"""

from __future__ import annotations

import io
import os
import sys
import types
from typing import Any

import torch

from nestvmap.python.state.snapshot import Change, Snapshot

_OS = "open write remove unlink rename replace mkdir rmdir truncate system urandom posix_spawn pipe"
_CALLS = {id(f): name for name in _OS.split() if (f := getattr(os, name, None))} | {
    id(io.open): "open"
}


class Outside:
    """Within it, `changes` gains the first such effect of this thread."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.changes: list[Change] = []
        self._wanted = snapshot.route.effects
        self._opaque = {id(x): type(x).__name__ for x in snapshot.at(snapshot.route.opaque)}

    def __enter__(self) -> None:
        if self._wanted and sys.getprofile() is None:
            sys.setprofile(self._profile)
        elif self._wanted:
            self._note(f"{self._wanted}, as far as can be seen under a profiler")

    def __exit__(self, *error: Any) -> None:
        if sys.getprofile() == self._profile:
            sys.setprofile(None)

    def _profile(self, frame: types.FrameType, event: str, called: Any) -> None:
        if event == "c_call":
            name = _CALLS.get(id(called)) or self._opaque.get(id(called.__self__))
            if name and not _is_incidental(frame):
                self._note(name)
        elif event == "call" and frame.f_code is _SAVE:
            self._note("torch.save")

    def _note(self, name: str) -> None:
        self.changes.append(Change(f"something outside Python, by {name}", None, None, self, None))
        self.__exit__()


_SAVE = getattr(torch.save, "__code__", None)
_INCIDENTAL = "importlib", "linecache", "logging", "numba", "triton", "torch._", "nestvmap.kernels"


def _is_incidental(frame: Any) -> bool:
    """Whether an import, a log or a compiler has made the call."""
    while frame is not None:
        name = str(frame.f_globals.get("__name__"))
        if name.startswith("nestvmap.call."):
            break
        if name.startswith(_INCIDENTAL) and not name.startswith("torch._functorch"):
            return True
        frame = frame.f_back
    return False
