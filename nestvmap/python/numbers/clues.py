"""What some code could do to tell a stand-in, as far as its bytecode shows before it runs."""

from __future__ import annotations

import dis
import itertools
import types
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import Tensor

from nestvmap.batching.number import Number, Real
from nestvmap.batching.size import Size
from nestvmap.batching.tensor import OWN_ATTRIBUTES
from nestvmap.python.bytecode import (
    ATTRIBUTES,
    CALLS,
    Flow,
    Path,
    Slot,
    flow_of,
    is_listed,
    names_in,
)
from nestvmap.python.numbers.sites import FUNCTIONS, MATCHES, is_subscript

_SIZES = frozenset(("shape", "size", "numel", "len", "item"))
_CONSTANTS = "LOAD_CONST", "LOAD_COMMON_CONSTANT"
_OF_NUMBERS = {*dir(Size), *dir(Real), *Size.__annotations__, *Number.__annotations__} - {*dir(int)}
OUR_ATTRIBUTES = OWN_ATTRIBUTES - {*dir(Tensor)}


def _identity_tests(code: CodeType) -> list[list[Slot]]:
    """The operands of each `is`."""
    if "IS_OP" not in names_in(code):
        return []
    flow = flow_of(code)
    return [flow.inputs[i] for i, step in enumerate(flow.steps) if step.name == "IS_OP"]


def may_compare(code: CodeType) -> bool:
    return "IS_OP" in names_in(code) or "is_" in code.co_names or not is_listed(code)


def compares_bools(code: CodeType) -> bool:
    """Whether code may have `is True` or `is False`."""
    operands = (i for test in _identity_tests(code) for slot in test for i in slot)
    return not is_listed(code) or any(type(flow_of(code).steps[i].value) is bool for i in operands)


def compares_objects(code: CodeType, scope: dict[str, Any]) -> bool:
    """Whether code may use `is` on two values of which neither is a constant, class or sentinel."""

    def is_constant(slot: Slot) -> bool:
        flow = flow_of(code)
        path = flow.path(slot)
        if path is None:
            return False
        name, value = flow.steps[path.root][:2]
        if name in CALLS:
            callee = flow.callee(path.root)
            return callee is not None and flow.steps[callee.root][:2] == ("LOAD_GLOBAL", "type")
        if name != "LOAD_GLOBAL":
            return name in _CONSTANTS
        kind = type(scope.get(value, object))
        return kind is object or issubclass(kind, (type, types.ModuleType, *FUNCTIONS))

    return not is_listed(code) or any(not any(map(is_constant, x)) for x in _identity_tests(code))


def compares_sizes(code: CodeType) -> bool:
    """Whether code uses `is` on a size that it has read, which works for CPython's small ints."""
    if _SIZES.isdisjoint(code.co_names):
        return False
    for operands in _identity_tests(code):
        flow = flow_of(code)
        steps = [flow.steps[i] for slot in operands for i in slot]
        with_others = all(x.name not in _CONSTANTS or type(x.value) is int for x in steps)
        if with_others and any(_is_size(flow, slot, set()) for slot in operands):
            return True
    return False


def _is_size(flow: Flow, slot: Slot, seen: set[int]) -> bool:
    for i in slot - seen:
        seen.add(i)
        name, value = flow.steps[i][:2]
        picks = name.startswith("UNPACK_") or is_subscript(flow.steps[i])
        sources = flow.inputs[i][:1] if picks else []
        if name.startswith("LOAD_FAST"):
            stores = (j for j, step in enumerate(flow.steps) if step[:2] == ("STORE_FAST", value))
            sources = [flow.inputs[j][0] for j in stores]
        elif (path := flow.callee(i)) is not None:
            if flow.steps[(path.root, *path.attributes)[-1]].value in _SIZES:
                return True
        elif name in ATTRIBUTES and value == "shape":
            return True
        if any(_is_size(flow, source, seen) for source in sources):
            return True
    return False


def raises_at(code: CodeType, offset: int) -> bool:
    return dis.opname[code.co_code[offset]] == "RAISE_VARARGS"


def caught(code: CodeType) -> Iterator[list[Any]]:
    """Each class after an `except`, as a global's name and its attributes, or else as `[None]`."""
    if not MATCHES & names_in(code):
        return
    flow = flow_of(code)
    slots = [flow.inputs[i][-1] for i, step in enumerate(flow.steps) if step.name in MATCHES]
    for slot in slots:
        path = flow.path(slot)
        kind = path and flow.steps[path.root].name
        if path and kind == "LOAD_GLOBAL":
            yield [flow.steps[i].value for i in (path.root, *path.attributes)]
        elif path and kind == "BUILD_TUPLE":
            slots += flow.inputs[path.root]
        else:
            yield [None]


def has_bare_except(code: CodeType) -> bool:
    if not code.co_exceptiontable:
        return False
    names = [dis.opname[op] for op in code.co_code[::2]]
    return ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(names)


def probes_a_number(code: CodeType) -> bool:
    """Whether code may try an attribute that a per-example number has and an int lacks."""
    tried = _OF_NUMBERS.intersection(code.co_names)
    if "AttributeError" in code.co_names and tried - {"item"}:  # which gives the number itself
        return True
    if not tried or _SIZES.isdisjoint(code.co_names):
        return False
    flow = flow_of(code)
    asked = (i for i, x in enumerate(flow.steps) if x.name in ATTRIBUTES and x.value in tried)
    return any(_is_size(flow, flow.inputs[i][0], set()) for i in asked)


def asks_in_vain(code: CodeType, name: str) -> bool:
    """Whether code calls this global only on `self`, or for an attribute that is not ours."""
    flow = flow_of(code)
    for i, step in enumerate(flow.steps):
        for call in flow.users[i] if step[:2] == ("LOAD_GLOBAL", name) else ():
            given = [[flow.steps[j][:2] for j in slot] for slot in flow.arguments(call)]
            if flow.callee(call) != Path(i) or not given:
                return False
            on_self = all(k.startswith("LOAD_") and v == "self" for k, v in given[0])
            foreign = name in ("getattr", "hasattr") and len(given) > 1 and all(
                k == "LOAD_CONST" and v not in OUR_ATTRIBUTES | _OF_NUMBERS for k, v in given[1]
            )  # fmt: skip
            if not (on_self or foreign):
                return False
    return True
