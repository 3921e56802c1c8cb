"""What the Python code that asks for a per-example number's one value is going to do with it.

Every answer is "no" where the bytecode does not tell, and the batch then splits.
"""

from __future__ import annotations

import functools
import logging
import sys
import types
import warnings
from types import FrameType
from typing import Any

from nestvmap._compat import _symbols
from nestvmap.python.bytecode import CALLS, Flow, flow_of

_LEVELS = "debug", "info", "warning", "error", "exception", "critical", "log"
_LOGGERS = logging, logging.Logger, logging.LoggerAdapter
_LOGS = [warnings.warn, *(getattr(logger, level) for logger in _LOGGERS for level in _LEVELS)]
_TEXT_MAKERS = str, repr, ascii, format, str.format
_TEXT_STEPS = "FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE", "BUILD_STRING"
_ASSERTS = ("LOAD_ASSERTION_ERROR", None), ("LOAD_COMMON_CONSTANT", "AssertionError")
_DEBUGGERS = "pdb", "bdb", "_pydevd_bundle"
_CACHE = type(functools.cache(id))


def package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def caller(*skipped: str) -> FrameType:
    """The innermost frame outside nestvmap and these packages."""
    frame = sys._getframe(1)
    while package(frame) in ("nestvmap", *skipped) and frame.f_back is not None:
        frame = frame.f_back
    return frame


def is_entry(frame: FrameType) -> bool:
    """Whether this is where vmap calls the user's function."""
    return str(frame.f_globals.get("__name__")).startswith("nestvmap.call.")


def among(x: Any, choices: Any) -> bool:
    """`x in choices`, without running the `==` of the user's object."""
    return any(x is choice for choice in choices)


def only_shows(frame: FrameType) -> bool:
    """Whether the text that a frame is making goes only to the screen, a log or an error."""
    if package(frame) in _DEBUGGERS or frame.f_code is logging.LogRecord.getMessage.__code__:
        return True
    flow = flow_of(frame.f_code)
    return flow.known and _shows(flow, flow.at(frame), frame, set())


def only_shows_digits(frame: FrameType) -> bool:
    """The same for `"%d" % n`, which asks for a number and not for text."""
    flow = flow_of(frame.f_code)
    i = flow.at(frame)
    if flow.steps[i][:2] != ("BINARY_OP", "%"):
        return False
    return type(flow.value(flow.path(flow.inputs[i][0]), frame)) is str and only_shows(frame)


def _shows(flow: Flow, i: int, frame: FrameType, seen: set[int]) -> bool:
    """Whether text that reaches step `i` is only shown."""
    if i in seen:
        return True
    seen.add(i)
    name, value = flow.steps[i][:2]
    if name == "RAISE_VARARGS":
        return not _may_be_read(frame)
    if name == "RETURN_VALUE":
        own = frame.f_code.co_name in ("__repr__", "__str__")
        return own and frame.f_back is not None and only_shows(frame.f_back)
    if name in CALLS:
        callee = flow.called(i, frame)
        if callee is print:
            file = flow.keyword(i, "file")
            streams = sys.stdout, sys.stderr
            return file is None or among(flow.value(flow.path(file), frame), streams)
        if among(callee, _LOGS):
            return True
        if callee is _symbols.assertion:
            return not _may_be_read(frame)
        asserts = flow.steps[min(flow.inputs[i][0])][:2] in _ASSERTS
        if not (asserts or _is_plain_error(callee) or among(callee, _TEXT_MAKERS)):
            return False
    elif not (name in _TEXT_STEPS or (name == "BINARY_OP" and value in ("+", "+=", "%"))):
        return False
    return all(_shows(flow, user, frame, seen) for user in flow.ends(i))


def _is_plain_error(x: Any) -> bool:
    """Whether this is a class of exceptions that only keeps its message."""
    is_error = type(x) is type and issubclass(x, Exception)
    return is_error and type(x.__init__) is not types.FunctionType


def _may_be_read(frame: FrameType | None) -> bool:
    """Whether the user's function has a handler that could look at an exception from here.

    One that nothing catches is raised again by the loop, with the example's own text.
    """
    while frame is not None and not is_entry(frame):
        if frame.f_code.co_exceptiontable and package(frame) not in ("torch", "nestvmap"):
            flow = flow_of(frame.f_code)
            starts = (i for i, step in enumerate(flow.steps) if step.name == "PUSH_EXC_INFO")
            if not flow.known or not all(_only_cleans_up(flow, i) for i in starts):
                return True
        frame = frame.f_back
    return False


def _only_cleans_up(flow: Flow, i: int) -> bool:
    """Whether the handler that starts at step `i` is that of a `with` or a `finally`."""
    if flow.steps[i + 1].name in ("WITH_EXCEPT_START", "POP_TOP"):
        return flow.steps[i + 1].name != "POP_TOP"
    return not any(step.name.startswith("CHECK_E") for step in flow.steps)


def only_looks_up(frame: FrameType) -> bool:
    """Whether a frame hashes a key to read from a container."""
    flow = flow_of(frame.f_code)
    i = flow.at(frame)
    name, value = flow.steps[i][:2]
    reads = name in ("BINARY_SUBSCR", "CONTAINS_OP") or (name, value) == ("BINARY_OP", "[]")
    return flow.known and (reads or flow.called(i, frame) is dict.get)


def cache_called(frame: FrameType) -> Any:
    """The `functools.lru_cache` around a Python function that a frame is calling, if it is one."""
    flow = flow_of(frame.f_code)
    callee = flow.called(flow.at(frame), frame)
    callee = callee.__func__ if type(callee) is types.MethodType else callee
    is_cache = type(callee) is _CACHE and type(callee.__wrapped__) is types.FunctionType
    return callee if is_cache else None
