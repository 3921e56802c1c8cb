"""What a function's code can do to objects, as far as its bytecode tells."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import NamedTuple

from nestvmap.python.bytecode import ATTRIBUTES, CALLS, Flow, flow_of

_BY_NAME = frozenset(("getattr", "setattr", "delattr"))
_ANY_NAME = frozenset(("vars", "__dict__", "globals", "eval", "exec", "attrgetter", "methodcaller"))
# These neither change their arguments nor keep them. Writes to a tensor are seen anyway.
_PURE = frozenset(
    """float int bool str len abs round sum isinstance print tensor as_tensor from_numpy FloatTensor
    LongTensor array stack concatenate""".split()  # noqa: SIM905
)
_LOOKS = frozenset(
    """shape ndim dtype size keys index count sum mean std min max dot item tolist argmax argmin
    any all astype""".split()  # noqa: SIM905
)
_ELEMENTS = frozenset(("get", "T"))
_TESTS = "COMPARE_OP", "CONTAINS_OP", "IS_OP", "POP_", "TO_BOOL", "UNARY_", "FORMAT_", "CONVERT_"
_LOADS = "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST", "LOAD_NAME", *ATTRIBUTES


class Mentions(NamedTuple):
    variables: frozenset[str]  # the names of its globals, attributes and imports
    names: frozenset[str]  # with the texts that could be such a name


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from codes_in(constant)


def _texts(code: CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        for x in constant if type(constant) in (tuple, frozenset) else (constant,):
            if type(x) is str and x.isidentifier():
                yield x


@functools.lru_cache(maxsize=8192)
def mentions(code: CodeType) -> Mentions:
    codes = list(codes_in(code))
    variables = frozenset(name for c in codes for name in c.co_names)
    names = variables.union(*map(_texts, codes))
    return Mentions(variables, names)


@functools.lru_cache(maxsize=8192)
def works_out_names(code: CodeType) -> bool:
    """Whether the code may use an attribute that it does not mention."""
    return any(map(_works_out_names, codes_in(code)))


def _works_out_names(code: CodeType) -> bool:
    if not _ANY_NAME.isdisjoint(code.co_names):
        return True
    if _BY_NAME.isdisjoint(code.co_names):
        return False
    flow = flow_of(code)
    for i, step in enumerate(flow.steps):
        if step.name == "LOAD_GLOBAL" and step.value in _BY_NAME:
            for user in flow.users[i]:
                given = flow.inputs[user]
                if flow.steps[user].name != "CALL" or len(given) < 4:
                    return True
                if any(flow.steps[j].name != "LOAD_CONST" for j in given[3]):
                    return True
    return False


@functools.lru_cache(maxsize=8192)
def assigned(code: CodeType) -> frozenset[str]:
    """The names that the code may assign to or delete."""
    codes = list(codes_in(code))
    steps = [step for c in codes for step in dis.get_instructions(c)]
    names = {x.argval for x in steps if x.opname.startswith(("STORE_", "DELETE_"))}
    return frozenset(names).union(*map(_texts, codes))


@functools.lru_cache(maxsize=8192)
def imported(code: CodeType) -> frozenset[str]:
    """The modules that the code imports as it runs."""
    if not any(dis.opmap["IMPORT_NAME"] in c.co_code[::2] for c in codes_in(code)):
        return frozenset()
    steps = [step for c in codes_in(code) for step in dis.get_instructions(c)]
    return frozenset(step.argval for step in steps if step.opname == "IMPORT_NAME")


def uses(codes: Iterable[CodeType], name: str) -> list[tuple[Flow, int]]:
    """Where these load the name. Nowhere, if it also comes as a text, as for `getattr`."""
    if any(
        name in _texts(c) for code in codes for c in codes_in(code) if name in mentions(code).names
    ):
        return []
    return [use for code in codes for use in _loads(code, name)]


def _loads(code: CodeType, name: str) -> Iterator[tuple[Flow, int]]:
    """Each step that loads a variable or an attribute of this name."""
    for c in codes_in(code):
        if name in (*c.co_names, *c.co_freevars, *c.co_varnames):
            flow = flow_of(c)
            for i, step in enumerate(flow.steps):
                if step.name.startswith(_LOADS) and step.value == name:
                    yield flow, i


def only_reads(flow: Flow, i: int, deep: bool, seen: frozenset[int] = frozenset()) -> bool:
    """Whether the container that step `i` gives is only read. With `deep`, its elements too.

    An instruction that is not known here may write.
    """
    if i in seen:
        return True
    seen |= {i}
    for user in flow.users[i]:
        name, value = flow.steps[user][:2]
        first = i in flow.inputs[user][0]
        onward: list[int] = []
        if name in ("BINARY_SUBSCR", "BINARY_SLICE") or (name, value) == ("BINARY_OP", "[]"):
            onward = [user] * (first and deep)
        elif name == "BINARY_OP":
            if first and value.endswith("="):
                return False
        elif name in ATTRIBUTES and value in _ELEMENTS:
            onward = [user] if value == "T" else list(flow.users[user]) * deep
        elif name == "STORE_FAST":
            loaded = lambda step: step.name.startswith("LOAD_FAST") and step.value == value  # noqa: B023
            onward = [j for j, step in enumerate(flow.steps) if loaded(step)]
        elif name in CALLS:
            path = flow.callee(user)
            called = path and flow.steps[(path.root, *path.attributes)[-1]]
            if not called or called.value not in _PURE:
                return False
        elif not (name.startswith(_TESTS) or (name in ATTRIBUTES and value in _LOOKS)):
            return False
        if not all(only_reads(flow, j, deep, seen) for j in onward):
            return False
    return True
