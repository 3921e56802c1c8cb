"""A quick look at the global generators of Python and NumPy."""

from __future__ import annotations

import ctypes
import functools
import random
import sys
from collections.abc import Callable
from typing import Any

_HEADER = object.__basicsize__  # holds the reference count


def fingerprints() -> dict[str, Any]:
    """For each, a value that changes with every draw. `getstate` costs more than a small call."""
    python = vars(random)["_inst"]  # a test may mock the functions
    found: dict[str, Any] = {"Python": (_memory(python), python.gauss_next)}
    if (numpy := _numpy()) is not None:
        found["NumPy"] = _memory(numpy.mtrand._rand), _memory(numpy.get_bit_generator())
    return found


def _numpy() -> Any:
    """NumPy loads `random` on first use, which may be the very draw that has to be noticed."""
    return getattr(sys.modules.get("numpy"), "random", None)


def _memory(x: Any) -> bytes:
    return ctypes.string_at(id(x) + _HEADER, type(x).__basicsize__ - _HEADER)


def savers() -> list[Callable[[], None]]:
    """For each, a function that puts it back to where it is now."""
    found = [functools.partial(random.setstate, random.getstate())]
    if (numpy := _numpy()) is not None:
        found.append(functools.partial(numpy.set_state, numpy.get_state()))
    return list(found)
