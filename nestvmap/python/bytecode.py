"""Where the values in a function's bytecode come from and go to, on Python 3.11 and later.

Code that has an instruction which is not listed here, or whose stack does not add up, is not
`known`. Each of its values then comes from and goes to a step that no caller recognises, so a new
Python costs a split and not a wrong answer.
"""

from __future__ import annotations

import bisect
import dis
import functools
import inspect
from collections import defaultdict
from types import CodeType, FrameType
from typing import Any, NamedTuple

Slot = frozenset[int]  # the instructions that may have made a value on the stack

CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_LAST = frozenset(
    """RETURN_VALUE RETURN_CONST RAISE_VARARGS RERAISE JUMP_FORWARD JUMP_BACKWARD
    JUMP_BACKWARD_NO_INTERRUPT""".split()  # noqa: SIM905
)
_NO_RESULT = _LAST.union(
    """COPY_FREE_VARS DELETE_ATTR DELETE_DEREF DELETE_FAST DELETE_GLOBAL DELETE_NAME DELETE_SUBSCR
    DICT_MERGE DICT_UPDATE END_ASYNC_FOR END_FOR EXTENDED_ARG IMPORT_STAR JUMP_IF_FALSE_OR_POP
    JUMP_IF_TRUE_OR_POP KW_NAMES LIST_APPEND LIST_EXTEND MAKE_CELL MAP_ADD NOP NOT_TAKEN POP_EXCEPT
    POP_ITER POP_TOP PRECALL PRINT_EXPR RESUME SETUP_ANNOTATIONS SET_ADD SET_UPDATE STORE_ATTR
    STORE_DEREF STORE_FAST STORE_GLOBAL STORE_NAME STORE_SLICE STORE_SUBSCR""".split(),  # noqa: SIM905
    (
        f"POP_JUMP_{way}IF_{test}"
        for way in ("", "FORWARD_", "BACKWARD_")
        for test in ("TRUE", "FALSE", "NONE", "NOT_NONE")
    ),
)
# These have no operand, unless the height of the stack shows one.
_SOURCES = frozenset(
    """BUILD_LIST BUILD_MAP BUILD_SET BUILD_STRING BUILD_TUPLE LOAD_ASSERTION_ERROR LOAD_BUILD_CLASS
    LOAD_CLASSDEREF LOAD_CLOSURE LOAD_COMMON_CONSTANT LOAD_CONST LOAD_DEREF LOAD_FAST
    LOAD_FAST_AND_CLEAR LOAD_FAST_BORROW LOAD_FAST_CHECK LOAD_GLOBAL LOAD_LOCALS LOAD_NAME
    LOAD_SMALL_INT PUSH_NULL RETURN_GENERATOR""".split()  # noqa: SIM905
)
_PAIRS = frozenset(
    """LOAD_FAST_LOAD_FAST LOAD_FAST_BORROW_LOAD_FAST_BORROW STORE_FAST_LOAD_FAST
    STORE_FAST_STORE_FAST""".split()  # noqa: SIM905
)
_LISTED = _NO_RESULT.union(
    _SOURCES,
    _PAIRS,
    CALLS,
    ATTRIBUTES,
    """ASYNC_GEN_WRAP BEFORE_ASYNC_WITH BEFORE_WITH BINARY_OP BINARY_SLICE BINARY_SUBSCR
    BUILD_CONST_KEY_MAP BUILD_INTERPOLATION BUILD_SLICE BUILD_TEMPLATE CACHE CALL_INTRINSIC_1
    CALL_INTRINSIC_2 CHECK_EG_MATCH CHECK_EXC_MATCH CLEANUP_THROW COMPARE_OP CONTAINS_OP
    CONVERT_VALUE COPY END_SEND FORMAT_SIMPLE FORMAT_VALUE FORMAT_WITH_SPEC FOR_ITER GET_AITER
    GET_ANEXT GET_AWAITABLE GET_ITER GET_LEN GET_YIELD_FROM_ITER IMPORT_FROM IMPORT_NAME IS_OP
    LIST_TO_TUPLE LOAD_FROM_DICT_OR_DEREF LOAD_FROM_DICT_OR_GLOBALS LOAD_SPECIAL LOAD_SUPER_ATTR
    MAKE_FUNCTION MATCH_CLASS MATCH_KEYS MATCH_MAPPING MATCH_SEQUENCE PREP_RERAISE_STAR
    PUSH_EXC_INFO SEND SET_FUNCTION_ATTRIBUTE SWAP TO_BOOL UNARY_INVERT UNARY_NEGATIVE UNARY_NOT
    UNARY_POSITIVE UNPACK_EX UNPACK_SEQUENCE WITH_EXCEPT_START YIELD_VALUE""".split(),  # noqa: SIM905
)
# Where `dis.stack_effect` is not what the instruction does, in some version.
_EFFECTS = {"RETURN_VALUE": -1, "RETURN_GENERATOR": 1, "PRECALL": 0}
_OPERANDS = {"LOAD_SUPER_ATTR": 3, "UNPACK_SEQUENCE": 1}  # whose results vary in number
_JUMPS = frozenset(dis.hasjrel)
_NOWHERE = Slot((-1,))  # the last step stands for whatever the bytecode does not tell


class Step(NamedTuple):
    name: str
    value: Any  # its argument: a name, a constant, an operator's symbol or a jump's target
    offset: int
    effect: int  # on the height of the stack
    jump_effect: int | None = None


class Path(NamedTuple):
    """An expression such as `a.b.c`, as the places of its instructions."""

    root: int
    attributes: tuple[int, ...] = ()


class Flow:
    """`inputs[i]` has the operands of step `i`, and `users[i]` the steps that take its result."""

    def __init__(self, code: CodeType) -> None:
        listing = dis.Bytecode(code)
        self.steps = [step for op in listing for step in _steps(op, code)]
        self.steps.append(Step("UNKNOWN", None, len(code.co_code), 0))
        self._offsets = [step.offset for step in self.steps]
        self.inputs: dict[int, list[Slot]] = defaultdict(lambda: [_NOWHERE] * 2)
        self.users: dict[int, set[int]] = defaultdict(set)
        handlers = listing.exception_entries  # type: ignore[attr-defined]
        starts = [(0, 0), *((e.target, e.depth + 1 + e.lasti) for e in handlers)]
        pending = [(self._place(at), [_NOWHERE] * depth) for at, depth in starts]
        self.known = is_listed(code) and self._trace(pending)
        if not self.known:
            self.inputs.clear()
            self.users = defaultdict(lambda: set(_NOWHERE))
        self.calls = [i for i in self.inputs if self.steps[i].name in CALLS]

    def _place(self, offset: int) -> int:
        return bisect.bisect_left(self._offsets, offset)

    def _trace(self, pending: list[tuple[int, list[Slot]]]) -> bool:
        """Follow every way through the code. Returns whether its stack adds up."""
        seen: dict[int, list[Slot]] = {}
        while pending:
            i, stack = pending.pop()
            if i in seen:
                if len(stack) != len(seen[i]):
                    return False
                if (stack := list(map(Slot.union, seen[i], stack))) == seen[i]:
                    continue
            seen[i], step = stack, self.steps[i]
            try:
                if step.jump_effect is not None:
                    pending.append((self._place(step.value), self._run(i, stack, step.jump_effect)))
                after = self._run(i, stack, step.effect)
            except IndexError:
                return False
            if step.name == "UNKNOWN" or (after and step.name in ("RETURN_VALUE", "RETURN_CONST")):
                return False
            if step.name not in _LAST:
                pending.append((i + 1, after))
        return True

    def _run(self, i: int, stack: list[Slot], effect: int) -> list[Slot]:
        name, value = self.steps[i][:2]
        if name == "SWAP":
            stack = stack[:]
            stack[-1], stack[-value] = stack[-value], stack[-1]
            return stack
        if name == "COPY":
            return [*stack, stack[-value]]
        if name in _NO_RESULT or (name == "FOR_ITER" and effect < 0):
            taken = -effect
        else:
            taken = _OPERANDS.get(name, max(1 - effect, name not in _SOURCES))
        if not 0 <= (rest := len(stack) - taken) <= len(stack):
            raise IndexError(name)
        self.inputs[i] = stack[rest:]
        for source in Slot().union(*stack[rest:]):
            self.users[source].add(i)
        return stack[:rest] + [Slot((i,))] * (taken + effect)

    def ends(self, i: int) -> set[int]:
        """The steps that take the result of step `i`, at once or from a local variable."""
        reached, pending = set(), list(self.users[i])
        while pending:
            if (j := pending.pop()) not in reached:
                reached.add(j)
                name, local = self.steps[j][:2]
                if name == "STORE_FAST":
                    pending += [user for k in self.loads(local) for user in self.users[k]]
        return {j for j in reached if self.steps[j].name != "STORE_FAST"}

    def loads(self, local: str) -> list[int]:
        """The steps that may read a local variable. Those that name `locals` or the like do."""
        return [
            i
            for i, (name, value, *_) in enumerate(self.steps)
            if (name.startswith("LOAD_FAST") and value == local)
            or (name == "LOAD_GLOBAL" and value in ("locals", "vars", "eval", "exec"))
        ]

    def at(self, frame: FrameType) -> int:
        """The step that a frame is running. Python 3.11 makes some calls one step early."""
        i = bisect.bisect_right(self._offsets, frame.f_lasti) - 1
        return i + 1 if self.steps[i].name == "PRECALL" else i

    def path(self, slot: Slot) -> Path | None:
        if len(slot) != 1 or (i := min(slot)) < 0:
            return None
        if self.steps[i].name not in ATTRIBUTES:
            return Path(i)
        owner = self.path(self.inputs[i][0])
        return owner and Path(owner.root, (*owner.attributes, i))

    def callee(self, i: int) -> Path | None:
        """What step `i` calls, if it is a call."""
        if self.steps[i].name not in CALLS:
            return None
        first, second = self.inputs[i][:2]
        if first == second:
            return self.path(first)
        one, other = self.steps[min(first)], self.steps[min(second)]
        if one.name == "PUSH_NULL" or (one.name, one.effect) == ("LOAD_GLOBAL", 2):
            return self.path(second)  # before Python 3.13, an empty slot comes first
        return self.path(first) if other.name == "PUSH_NULL" else None

    def arguments(self, i: int) -> list[Slot]:
        """What the call at step `i` passes, or nothing if it has starred arguments."""
        ends = {"CALL": None, "CALL_KW": -1}
        return self.inputs[i][2 : ends.get(self.steps[i].name, 2)]

    def keyword(self, i: int, name: str) -> Slot | None:
        """What the call at step `i` passes by this name, or None if it surely passes nothing."""
        given, kind = self.inputs[i], self.steps[i].name
        before = self.steps[i - 1 - (self.steps[i - 1].name == "PRECALL")]
        if kind == "CALL_FUNCTION_EX":
            return None if len(given) == 3 or before.name == "PUSH_NULL" else _NOWHERE
        if kind == "CALL_KW":
            return dict(zip(before.value[::-1], given[-2::-1])).get(name)
        names = before.value if before.name == "KW_NAMES" else ()
        return dict(zip(names[::-1], given[::-1])).get(name)

    def value(self, path: Path | None, frame: FrameType) -> Any:
        """What a path stands for now, or None if only running some code could tell."""
        if path is None:
            return None
        kind, name = self.steps[path.root][:2]
        found: Any
        if kind == "LOAD_GLOBAL":
            found = frame.f_globals.get(name, frame.f_builtins.get(name))
        elif kind.startswith(("LOAD_FAST", "LOAD_DEREF")):
            found = frame.f_locals.get(name)
        else:
            found = name if kind == "LOAD_CONST" else None
        for i in path.attributes:
            found = inspect.getattr_static(found, self.steps[i].value, None)
        return found.__func__ if type(found) in (staticmethod, classmethod) else found

    def called(self, i: int, frame: FrameType) -> Any:
        return self.value(self.callee(i), frame)


def names_in(code: CodeType) -> set[str]:
    """The kinds of instruction that some code has. This is far cheaper than its `Flow`."""
    return {dis.opname[op] for op in set(code.co_code[::2])}


def is_listed(code: CodeType) -> bool:
    return names_in(code) <= _LISTED


def _steps(op: dis.Instruction, code: CodeType) -> list[Step]:
    name, value = op.opname, op.argval
    if name in _PAIRS:
        kinds = name.partition("_")[0], "LOAD" if "_LOAD_" in name else "STORE"
        return [
            Step(f"{kind}_FAST", local, op.offset, 1 if kind == "LOAD" else -1)
            for kind, local in zip(kinds, value)
        ]
    effect = _EFFECTS.get(name, dis.stack_effect(op.opcode, op.arg, jump=False))
    if name == "CALL":
        effect = -1 - value
    elif name == "KW_NAMES":
        value = code.co_consts[op.arg or 0]
    elif name in ("BINARY_OP", "LOAD_COMMON_CONSTANT"):
        value = op.argrepr
    jumps = op.opcode in _JUMPS and name != "END_ASYNC_FOR"  # whose target is only for tools
    jump = dis.stack_effect(op.opcode, op.arg, jump=True) if jumps else None
    return [Step(name, value, op.offset, effect, jump)]


flow_of = functools.lru_cache(maxsize=1024)(Flow)
