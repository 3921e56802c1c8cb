"""Where the values in a function's bytecode come from and go to, on Python 3.11 and later.

An instruction that is not known here is taken to replace its operands by one result. Callers act
only on the instructions that they recognise, so a new one costs a split and not a wrong answer.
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
_NO_RESULT = (
    "STORE_", "POP_", "JUMP", "DELETE_", "RETURN_VALUE", "RETURN_CONST", "RAISE", "RERAISE", "NOP",
    "LIST_APPEND", "LIST_EXTEND", "SET_ADD", "SET_UPDATE", "MAP_ADD", "DICT_", "END_FOR", "RESUME",
    "KW_NAMES", "PRECALL", "EXTENDED_ARG", "NOT_TAKEN", "MAKE_CELL", "COPY_FREE_VARS",
)  # fmt: skip
_LAST = ("RETURN_VALUE", "RETURN_CONST", "RAISE", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_JUMPS = frozenset(dis.hasjrel)


class Step(NamedTuple):
    name: str
    value: Any  # its argument: a name, a constant, an operator's symbol or a jump's target
    offset: int
    lines: range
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
        self._offsets = [step.offset for step in self.steps]
        self.inputs: dict[int, list[Slot]] = {}
        self.users: dict[int, set[int]] = defaultdict(set)
        handlers = listing.exception_entries  # type: ignore[attr-defined]
        starts = [(0, 0), *((e.target, e.depth + 1 + e.lasti) for e in handlers)]
        # One spare slot, since a generator starts by popping what no instruction has pushed.
        self._trace([(self._place(at), [Slot((-1,))] * (depth + 1)) for at, depth in starts])
        self.calls = [i for i in self.inputs if self.steps[i].name in CALLS]

    def _place(self, offset: int) -> int:
        return bisect.bisect_left(self._offsets, offset)

    def _trace(self, pending: list[tuple[int, list[Slot]]]) -> None:
        seen: dict[int, list[Slot]] = {}
        while pending:
            i, stack = pending.pop()
            if i in seen:
                stack = [a | b for a, b in zip(seen[i][::-1], stack[::-1])][::-1]
            if i == len(self.steps) or seen.get(i) == stack:
                continue
            seen[i], step = stack, self.steps[i]
            if step.jump_effect is not None:
                pending.append((self._place(step.value), self._run(i, stack, step.jump_effect)))
            after = self._run(i, stack, step.effect)
            if not step.name.startswith(_LAST):
                pending.append((i + 1, after))

    def _run(self, i: int, stack: list[Slot], effect: int) -> list[Slot]:
        name, value = self.steps[i][:2]
        if name == "SWAP":
            stack = stack[:]
            stack[-1], stack[-value] = stack[-value], stack[-1]
            return stack
        if name == "COPY":
            return [*stack, stack[-value]]
        if name.startswith(_NO_RESULT):
            taken = max(-effect, 0)
        else:
            taken = max(1 - effect, name.startswith((*ATTRIBUTES, "UNPACK_")))
        rest = max(len(stack) - taken, 0)
        self.inputs[i] = stack[rest:]
        for source in Slot().union(*stack[rest:]):
            self.users[source].add(i)
        return stack[:rest] + [Slot((i,))] * (taken + effect)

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
        if self.steps[i].name not in CALLS or i not in self.inputs:
            return None
        first, second = self.inputs[i][:2]
        if first == second:
            return self.path(first)
        one, other = self.steps[min(first)], self.steps[min(second)]
        if one.name == "PUSH_NULL" or (one.name, one.effect) == ("LOAD_GLOBAL", 2):
            return self.path(second)  # before Python 3.13, an empty slot comes first
        return self.path(first) if other.name == "PUSH_NULL" else None

    def keywords(self, i: int) -> dict[str, Slot]:
        """The arguments that the call at step `i` passes by name."""
        given = self.inputs[i]
        if self.steps[i].name == "CALL_KW":
            return dict(zip(self.steps[min(given[-1])].value[::-1], given[-2::-1]))
        before = self.steps[i - 1 - (self.steps[i - 1].name == "PRECALL")]
        return dict(zip(before.value[::-1], given[::-1])) if before.name == "KW_NAMES" else {}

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


def _steps(op: dis.Instruction, code: CodeType) -> list[Step]:
    name, value, span = op.opname, op.argval, op.positions
    lines = range(span.lineno, span.end_lineno + 1) if span and span.lineno else range(0)  # type: ignore[operator]
    if name.count("_FAST") == 2:  # two instructions in one
        kinds = name.partition("_")[0], "LOAD" if "_LOAD_" in name else "STORE"
        return [
            Step(f"{kind}_FAST", local, op.offset, lines, 1 if kind == "LOAD" else -1)
            for kind, local in zip(kinds, value)
        ]
    effect = dis.stack_effect(op.opcode, op.arg, jump=False)
    if name in ("PRECALL", "CALL"):
        effect = 0 if name == "PRECALL" else -1 - value
    elif name == "KW_NAMES":
        value = code.co_consts[op.arg or 0]
    elif name == "BINARY_OP":
        value = op.argrepr
    jump = dis.stack_effect(op.opcode, op.arg, jump=True) if op.opcode in _JUMPS else None
    return [Step(name, value, op.offset, lines, effect, jump)]


flow_of = functools.lru_cache(maxsize=1024)(Flow)
