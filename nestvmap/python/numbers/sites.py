"""What the Python code that asks for a per-example number's one value is going to do with it.

Every answer is "no" where the bytecode does not tell, and the batch then splits.
"""

from __future__ import annotations

import functools
import logging
import sys
import types
import typing
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from nestvmap._compat import _symbols
from nestvmap.python.bytecode import (
    ATTRIBUTES,
    CALLS,
    Flow,
    Path,
    Step,
    flow_of,
    is_listed,
)

_LEVELS = "debug", "info", "warning", "error", "exception", "critical", "log"
_LOGGERS = logging, logging.Logger, logging.LoggerAdapter
_LOGS = [warnings.warn, *(getattr(logger, level) for logger in _LOGGERS for level in _LEVELS)]
_TEXT_MAKERS = str, repr, ascii, format, str.format
_TEXT_STEPS = "FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE", "BUILD_STRING"
_ASSERTS = ("LOAD_ASSERTION_ERROR", None), ("LOAD_COMMON_CONSTANT", "AssertionError")
_DEBUGGERS = "pdb", "bdb", "_pydevd_bundle"
_TESTS = "TO_BOOL", "POP_", "JUMP_IF_", "UNARY_", "COMPARE_OP", "FORMAT_", "CONVERT_VALUE"
FUNCTIONS = types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType
MATCHES = {"CHECK_EXC_MATCH", "CHECK_EG_MATCH"}
_READERS = frozenset(("exc_info", "exception", "format_exc"))
_UNPACKED = "UNPACK_SEQUENCE", "STORE_FAST", "STORE_FAST"
# These call `int` and `float` to get what their C code takes.
_WANT_REAL = sys.stdlib_module_names | {"nestvmap", "torch", "numpy", "scipy"}
_CACHE = type(functools.cache(id))


def package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def takes_numbers(scope: dict[str, Any]) -> bool:
    """Whether the code of this module may be given a per-example number for a real one."""
    return str(scope.get("__name__")).partition(".")[0] not in _WANT_REAL


def caller(*skipped: str) -> FrameType:
    """The innermost frame outside nestvmap and these packages."""
    frame = sys._getframe(1)
    while package(frame) in ("nestvmap", *skipped) and frame.f_back is not None:
        frame = frame.f_back
    return frame


def is_entry(frame: FrameType) -> bool:
    """Whether this is where vmap calls the user's function."""
    return str(frame.f_globals.get("__name__")).startswith(("nestvmap.call.", "nestvmap.transform"))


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


def may_read_error(frame: FrameType | None) -> bool:
    """The same, but a plain `except E:` with no `as` counts only if its code calls a reader."""
    while frame is not None and not is_entry(frame):
        code = frame.f_code
        if code.co_exceptiontable and package(frame) not in ("torch", "nestvmap"):
            names = [step.name for step in flow_of(code).steps if step.name != "NOT_TAKEN"]
            binds = any(a in MATCHES and b != "POP_TOP" for a, b in zip(names, names[2:]))
            if binds or _READERS.intersection(code.co_names) or not is_listed(code):
                return True
        frame = frame.f_back
    return False


def _only_cleans_up(flow: Flow, i: int) -> bool:
    """Whether the handler that starts at step `i` is that of a `with` or a `finally`."""
    if flow.steps[i + 1].name in ("WITH_EXCEPT_START", "POP_TOP"):
        return flow.steps[i + 1].name != "POP_TOP"
    return not any(step.name in MATCHES for step in flow.steps)


def only_looks_up(frame: FrameType) -> bool:
    """Whether a frame hashes a key to read from a container."""
    flow = flow_of(frame.f_code)
    i = flow.at(frame)
    reads = flow.steps[i].name == "CONTAINS_OP" or is_subscript(flow.steps[i])
    return flow.known and (reads or flow.called(i, frame) is dict.get)


def cache_called(frame: FrameType) -> Any:
    """The `functools.lru_cache` around a Python function that a frame is calling, if it is one."""
    flow = flow_of(frame.f_code)
    callee = flow.called(flow.at(frame), frame)
    callee = callee.__func__ if type(callee) is types.MethodType else callee
    is_cache = type(callee) is _CACHE and type(callee.__wrapped__) is types.FunctionType
    return callee if is_cache else None


def _ends(
    frame: FrameType, through: Callable[[Step], bool], start: Iterable[int] | None = None
) -> Iterator[tuple[FrameType, int]]:
    """The steps that take what a frame is making, also after it is returned or goes `through`."""
    flow = flow_of(frame.f_code)
    reached = [flow.at(frame)] if start is None else list(start)
    for i in reached:
        for user in flow.ends(i).difference(reached):
            if through(flow.steps[user]):
                reached.append(user)
            elif flow.steps[user].name != "RETURN_VALUE" or frame.f_back is None:
                yield frame, user
            elif package(frame.f_back) not in ("nestvmap", "torch"):
                yield from _ends(frame.f_back, through)
            elif not is_entry(frame.f_back):
                yield frame, user


def is_subscript(step: Step) -> bool:
    return step.name == "BINARY_SUBSCR" or step[:2] == ("BINARY_OP", "[]")


def keeps_disguise(maker: FrameType) -> bool:
    """Whether the bool that a frame is making goes only to torch, to us or to an operator."""
    if package(maker) in ("nestvmap", "torch"):
        return True
    for frame, i in _ends(maker, lambda step: step.name == "BUILD_TUPLE" or is_subscript(step)):
        flow = flow_of(frame.f_code)
        if flow.steps[i].name in CALLS:
            if not _takes_flags(flow.called(i, frame)):
                return False
        elif not flow.steps[i].name.startswith((*_TESTS, "BINARY_OP", "RETURN_VALUE")):
            return False
    return True


def may_test(caller: FrameType) -> bool:
    """Whether a frame may ask if the second of the two results of its call is None."""
    flow = flow_of(caller.f_code)
    start: list[int] | None = None
    first, second, third, *_ = flow.steps[flow.at(caller) + 1 :] + flow.steps[-1:] * 3
    if flow.known and first.name.startswith(("LOAD_CONST", "LOAD_SMALL")) and is_subscript(second):
        start = [] if first.value == 0 else None
    elif flow.known and (first.name, second.name, third.name) == _UNPACKED:
        start = flow.loads(third.value)
    parts = "UNPACK_SEQUENCE", "BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP"
    for frame, i in _ends(caller, lambda step: step.name in parts or is_subscript(step), start):
        flow = flow_of(frame.f_code)
        name = flow.steps[i].name
        computes = name in ("POP_TOP", "BINARY_OP", "BINARY_SLICE", *ATTRIBUTES)
        if not (computes or _home(flow.called(i, frame)) == "torch") or _may_be_read(frame):
            return True
    return False


def _home(callee: Any) -> str | None:
    """The package that a function is from."""
    if type(callee) not in FUNCTIONS:
        return None
    return str(getattr(callee, "__objclass__", callee).__module__).partition(".")[0]


def _takes_flags(callee: Any) -> bool:
    return among(callee, (print, int, float, bool)) or _home(callee) in ("nestvmap", "torch")


def passes_on(flow: Flow, i: int, frame: FrameType) -> bool:
    """Whether the class that step `i` loads may go to code that calls it."""
    for user in flow.ends(i):
        tests = among(flow.called(user, frame), (isinstance, issubclass, typing.cast))
        if flow.steps[user].name in CALLS and not (tests or flow.callee(user) == Path(i)):
            return True
    return False
