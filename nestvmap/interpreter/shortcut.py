"""A plan as one short Python function, since each bytecode here is paid for every op of a model.

For `x.unsqueeze(0)` on a per-example vector it is, in outline:

    def shortcut(run, args, kwargs, related):
        v0, v1 = args
        if not (type(v0) is BatchedNested and v0.form is FORM and type(v1) is int and v1 == 0):
            return None
        packed = torch.unsqueeze(v0.packed, 1)
        y = ...  # a wrapper of dims (1, v0.dims[0])
        if related:
            ...  # note that y is a view of v0
        return y

Its tests cover all that a rehearsal can see: each constant with its type, each tensor's dtype,
device and fixed sizes, which ragged sizes are the same, the rule, and autocast's state. Grad mode,
torch.func, default dtypes and the choice of a back end act on its call as they do on any other.

`related` is for an op that comes straight from the user's code. The function then stands for all of
`Dispatcher.dispatch`, and otherwise only for the ladder. It holds no tensor and no size.
"""

from __future__ import annotations

import functools
import math
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching import autocast
from nestvmap.batching.budget import SLACK
from nestvmap.batching.memory import alias, results
from nestvmap.batching.memory.results import FRESH, MAYBE, NEW, SELF, VIEW
from nestvmap.batching.plan import Plan
from nestvmap.batching.registry import RULES, Op, Rule
from nestvmap.batching.size import Size
from nestvmap.batching.state import OP
from nestvmap.batching.tensor import BatchedNested, blank, form_of, operands
from nestvmap.batching.traits import traits_of

Shortcut = Callable[[Any, tuple[Any, ...], Any, bool], Any]

SINGLETONS = frozenset((bool, type(None), type(...), torch.dtype, torch.memory_format))
SEQUENCES = frozenset((tuple, list, torch.Size))
_NATIVE = types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType
_SCOPE = {
    "__name__": __name__,
    "BatchedNested": BatchedNested,
    "Link": alias.Link,
    "Memory": alias.Memory,
    "OP": OP,
    "RULES": RULES,
    "VIEW": VIEW,
    "any_autocast": _torch.any_autocast,
    "attach_view": results.attach_view,
    "autocast_state": autocast.state_for,
    "blank": blank,
    "copysign": math.copysign,
    "form_of": form_of,
    "is_grad_enabled": torch.is_grad_enabled,
    "stops_checkpoint": _torch.stops_checkpoint,
    "new_tuple": tuple.__new__,
    "ref": weakref.ref,
}


def write(op: Op, rule: Rule, call: Any, plan: Plan, stand_ins: list[Any], out: Any) -> Shortcut:
    """The shortcut for calls like this one, whose result was `out`.

    Raises `LookupError` if the plan has a tensor or a size that is not among the operands.
    """
    writer = _Writer(op, rule, call, plan, stand_ins)
    tried = [*writer.tests(), *writer.computation()]
    lines = [
        "def shortcut(run, args, kwargs, related):",
        "  try:",
        *(f"    {line}" for line in tried),
        "  except Exception as error:",  # the ladder will say what is wrong
        "    if stops_checkpoint(error): raise",
        "    return None",
        *(f"  {line}" for line in writer.wrapping(out)),
    ]
    # Python adapts a code object to the globals that it meets, so each function gets a copy.
    return types.FunctionType(_compiled("\n".join(lines)).replace(), writer.scope)


@functools.lru_cache(maxsize=1024)
def _compiled(source: str) -> types.CodeType:
    (code,) = (c for c in compile(source, __file__, "exec").co_consts if type(c) is types.CodeType)
    return code


class _Writer:
    """Writes the lines. Every constant goes into `scope`, so no text comes from the user."""

    def __init__(self, op: Op, rule: Rule, call: Any, plan: Plan, stand_ins: list[Any]) -> None:
        self.op, self.rule, self.call, self.plan = op, rule, call, plan
        self.scope, self.lines, self.variables = dict(_SCOPE), list[str](), 0
        self.found, self.stand_ins = operands(call, []), iter(stand_ins)
        self.names: dict[int, str] = {}  # how to get each stand-in, by its id
        self.sizes: list[str] = []  # the distinct ones
        self.tensors: list[tuple[str, Any]] = []
        # The variables that hold numbers which the plan only hands on, by their place in its call.
        self.free = {
            plan.passes + i: f"v{i}"
            for i, x in enumerate(call[0])
            if plan.passes is not None
            and type(x) in (int, float)
            and plan.args[plan.passes + i] is x
        }
        self.kind, self.row_major = results.relation(rule, call, self.found)

    def constant(self, value: Any) -> str:
        self.scope[name := f"c{len(self.scope)}"] = value
        return name

    def require(self, *conditions: str) -> None:
        self.lines.append(f"if not ({' and '.join(conditions)}): return None")

    def tests(self) -> list[str]:
        (args, kwargs), c = self.call, self.constant
        named = f"kwargs and tuple(kwargs) == {c(tuple(kwargs))}" if kwargs else "not kwargs"
        self.require(named, *["not args"] * (not args))  # unpacking tests any other number
        self.unpack("args", args)
        self.unpack("kwargs.values()", list(kwargs.values()))
        self.require(f"RULES.get({c(self.op)}) is {c(self.rule)}")
        if _torch.any_autocast():
            tensors = ", ".join(name for name, _ in self.tensors)
            state = c(autocast.state_for(self.found))
            self.require("any_autocast()", f"autocast_state([{tensors}]) is {state}")
        else:
            self.require("not any_autocast()")
        for n in self.plan.nonempty:
            self.require(f"{self.argument(n)}.low > 0")
        self.require(f"not related or {' and '.join(self.tests_if_related())}")
        return self.lines + self.reservation()

    def unpack(self, source: str, items: Sequence[Any]) -> None:
        names = [f"v{self.variables + i}" for i in range(len(items))]
        self.variables += len(items)
        if names:
            self.lines.append(f"{', '.join(names)}, = {source}")
        for name, item in zip(names, items):
            self.test(name, item)

    def test(self, v: str, x: Any) -> None:
        kind, c = type(x), self.constant
        if v in self.free.values():
            return self.require(f"type({v}) is {c(kind)}")
        if kind in SINGLETONS or (kind is int and -5 <= x <= 256):  # Python has one of each
            return self.require(f"{v} is {c(x)}")
        typed = f"type({v}) is {c(kind)}"  # 1, 1.0 and True are equal
        if kind is BatchedNested:
            self.require(
                typed,
                f"({v}.form or form_of({v})) is {c(x.form or form_of(x))}",
                f"{v}.run is run",
                f"{v}.row_major is {x.row_major}",
                f"({v}.memory is None or {v}.seen == {v}.memory.version)",
            )
            stand_in = self.name_tensor(v, x)
            for a in x.axes:
                self.name_size(f"{v}.dims[{a}]", stand_in.dims[a])
        elif isinstance(x, Tensor):
            where = f"{v}.is_cpu" if x.is_cpu else f"{v}.device == {c(x.device)}"
            self.require(typed, f"{v}.shape == {c(x.shape)}", f"{v}.dtype is {c(x.dtype)}", where)
            self.require(f"{v}.layout is {c(torch.strided)}")
            self.name_tensor(v, x)
        elif kind is Size:
            self.require(typed, f"{v}.run is run", f"{v}.canonical is None")
            self.name_size(v, next(self.stand_ins))
        elif kind in SEQUENCES:
            self.require(typed, f"len({v}) == {len(x)}")
            self.unpack(v, x)
        elif kind is slice:
            self.require(typed)
            self.unpack(f"{v}.start, {v}.stop, {v}.step", (x.start, x.stop, x.step))
        else:
            self.require(typed, f"{v} == {c(x)}")
            if x != x:
                raise LookupError("no test tells one NaN from another")
            if kind is float and not x:  # 0.0 equals -0.0
                self.require(f"copysign(1, {v}) == {math.copysign(1, x)}")

    def name_tensor(self, v: str, x: Tensor) -> Any:
        stand_in = next(self.stand_ins)
        self.names[id(stand_in)] = f"{v}.packed" if type(x) is BatchedNested else v
        self.tensors.append((v, x))
        return stand_in

    def name_size(self, v: str, stand_in: Size) -> None:
        if id(stand_in) in self.names:
            return self.require(f"{v} is {self.names[id(stand_in)]}")
        if self.sizes:
            self.require(*(f"{v} is not {other}" for other in self.sizes))
        self.names[id(stand_in)] = v
        self.sizes.append(v)

    def reservation(self) -> list[str]:
        """An operand with the result's rows tells its size. Without one, it has fewer rows."""
        plan = self.plan
        rows = [id(plan.dims[a]) for a in plan.axes]
        for x in plan.args if self.kind not in (VIEW, MAYBE) and plan.function else ():
            if type(x) is BatchedNested and [id(x.dims[a]) for a in x.axes] == rows:
                width = math.prod([d for d in x.dims if type(d) is not Size])
                if not width:
                    raise LookupError("the buffer does not tell its rows")
                growth = (plan.row_bytes() / width if plan.allocates else 8) / SLACK
                buffer = self.names[id(x)]
                reserve = f".grid.reserve({plan.row_bytes()}, {plan.shared_bytes()})"
                # Only `user_op` can answer a signal, or look at a conversion's size afterwards.
                return [
                    f"if 0 < run.budget < {buffer}.numel() * {growth}:",
                    "  if related: return None",
                    *[f"  {buffer.removesuffix('.packed')}{reserve}"] * plan.allocates,
                ]
        return []

    def tests_if_related(self) -> list[str]:
        (v, first), plan = self.tensors[0], self.plan
        views = self.kind in (VIEW, MAYBE) and type(first) is BatchedNested
        simple = views or self.kind is SELF or (self.kind in (NEW, FRESH) and plan.allocates)
        if not simple or traits_of(self.op).has_effects(*self.call):
            return ["False"]
        tests = [f"run.takes_shortcuts({self.constant(self.op)})"]
        if self.may_be_operand(len(plan.dims)):
            tests.append(f"(is_grad_enabled() or not {v}.packed.requires_grad)")
        own = all(x.row_major for _, x in self.tensors if type(x) is BatchedNested)
        for v, x in self.tensors:
            if type(x) is not BatchedNested:
                tests.append("not run.ledger.has_twins")
                if own and self.rule.keeps_order:
                    tests.append(f"{v}.is_contiguous() is {x.is_contiguous()}")
        return list(dict.fromkeys(tests))

    def may_be_operand(self, ndim: int) -> bool:
        return results.may_be_operand(self.op, self.kind, [x for _, x in self.tensors], ndim)

    def computation(self) -> list[str]:
        args = [self.free.get(i) or self.argument(x) for i, x in enumerate(self.plan.args)]
        if self.plan.function is None:
            return [f"out = {args[0]}"]
        call = f"out = {self.constant(self.plan.function)}({', '.join(args)})"
        if isinstance(self.plan.function, _NATIVE):
            return [call]
        # A kernel's `autograd.Function` must not pass for the user's.
        return ["phase, run.phase = run.phase, OP", f"try: {call}", "finally: run.phase = phase"]

    def argument(self, x: Any) -> str:
        if type(x) is Size or isinstance(x, Tensor):
            return self.names[id(x)]
        if operands([x], []):
            raise LookupError("an operand is inside another argument")
        return self.constant(x)

    def wrapping(self, out: Any) -> list[str]:
        lines = [f"run.weights += {self.plan.weights}"] if self.plan.weights else []
        lines += ["if related:", "  run.ops += 1"]
        shared = [v for v, x in self.tensors if type(x) is not BatchedNested]
        lines += [f"  run.ledger.shared.add({v})" for v in shared]
        if self.kind is SELF and not self.plan.allocates:
            first = self.tensors[0][0]
            lines.append(f"if out is {first}.packed: return {first}")
        if type(out) is BatchedNested:
            return [*lines, *self.wrapper("y", "out", out, None), "return y"]
        names = [f"y{place}" for place in range(len(out))]
        for place, name in enumerate(names):
            lines += self.wrapper(name, f"out[{place}]", out[place], place)
        return [*lines, f"return {self.constant(type(out))}(({', '.join(names)},))"]

    def wrapper(self, y: str, buffer: str, like: BatchedNested, place: int | None) -> list[str]:
        """What `wrap` and `give_aliasing` do. The fixed sizes are those of an earlier result."""
        plan, c = self.plan, self.constant
        if like.axes != plan.axes or like.ndim != len(plan.dims):
            raise LookupError("the result did not come from this plan")
        dims = [
            self.argument(plan.dims[a] if a in like.axes else d) for a, d in enumerate(like.dims)
        ]
        # The default dtype can change a result's, and the current device where `cuda()` puts it.
        dtype, device, form = c(like.dtype), c(like.device), c(like.form or form_of(like))
        lines = [f"packed = {buffer}"]
        if plan.function is not None and self.kind is not VIEW:
            lines.append("dtype = packed.dtype")
            dtype, usual = "dtype", f"dtype is {dtype}"
            if not (plan.allocates or like.device.type == "cpu"):
                lines.append("device = packed.device")
                device, usual = "device", f"{usual} and device == {device}"
            form = f"{form} if {usual} else None"
        flags = {
            "row_major": self.row_major,
            "may_be_operand": self.may_be_operand(like.ndim),
        }
        attributes = {
            **{"run": "run", "packed": "packed", "dtype": dtype, "device": device, "form": form},
            "dims": f"({''.join(f'{d}, ' for d in dims)})",
            "axes": c(like.axes),
            "ndim": str(like.ndim),
            **{name: "related" for name, is_set in flags.items() if is_set},
        }
        lines += [
            f"{y} = blank(run, {dtype}, {device})",
            f"{y}.__dict__ = {{{', '.join(f'{k!r}: {v}' for k, v in attributes.items())}}}",
        ]
        return lines + self.aliasing(y, place) if self.kind in (VIEW, MAYBE) else lines

    def aliasing(self, y: str, place: int | None) -> list[str]:
        """What `attach_view` does, which is written out where the call needs no copy."""
        parent, op, call = self.tensors[0][0], self.constant(self.op), "(args, kwargs or {})"
        lines = [f"if packed is {parent}.packed and packed.requires_grad: {y}.packed = packed[...]"]
        if self.kind is VIEW and not results.is_constant(self.call):
            lines.append(f"attach_view(run, {op}, VIEW, {call}, {parent}, {y}, {place})")
        else:
            lines += [
                f"if {parent}.memory is None: {parent}.memory = Memory()",
                f"memory = {y}.memory = {parent}.memory",
                f"if memory.version: {y}.seen = memory.version",
            ]
            if self.kind is VIEW:
                link = f"run, {parent}, is_grad_enabled(), ({op}, {call}, {place}), None, False"
                lines += [f"{y}.link = new_tuple(Link, ({link}))", f"memory.views.append(ref({y}))"]
        return ["if related:", *(f"  {line}" for line in lines)]
