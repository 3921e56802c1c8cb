"""Decide once how an op runs on a form of operands, and reuse that for any lengths.

A key holds all that a rehearsal can see: each constant with its type, each tensor's dtype, device
and fixed sizes, which ragged sizes are the same, the rule, and autocast's state. The rest of the
context is not decided beforehand. Grad mode, torch.func, default dtypes and the choice of a back
end act on a plan's call as they do on any other.
"""

from __future__ import annotations

import math
import os
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching import autocast
from nestvmap.batching.memory import results
from nestvmap.batching.memory.results import FRESH, MAYBE, NEW, SELF, VIEW
from nestvmap.batching.plan import Plan
from nestvmap.batching.registry import Op, Rule
from nestvmap.batching.size import Size
from nestvmap.batching.state import Pass
from nestvmap.batching.tensor import BatchedNested, operands, wrap
from nestvmap.interpreter.rehearsal import rehearse, sizes_of

MOST_PLANS = 8192
MOST_ITEMS = 32  # a call with a longer list is decided afresh
CHECKING = bool(os.environ.get("NESTVMAP_CHECK_PLANS"))  # compare each use with the rule's result

# None where the rule has no plan. Threads need no lock: two that race store equal plans.
KNOWN: dict[tuple[Any, ...], Reusable | None] = {}

_CONSTANTS = frozenset(
    (int, bool, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)
)
_SEQUENCES = frozenset((tuple, list, torch.Size))
_SHARED = frozenset((Tensor, torch.nn.Parameter))


def key_of(
    run: Pass, op: Op, rule: Rule, args: tuple[Any, ...], kwargs: dict[str, Any], found: list[Any]
) -> tuple[Any, ...] | None:
    """The form of a call, whose operands are added to `found`.

    None unless all arguments are of known kinds, and some are per-example and all up to date.
    """
    key = [op, rule, *kwargs, len(args)]
    slots: dict[int, int] = {}
    if not _describe(run, (*args, *kwargs.values()) if kwargs else args, key, found, slots):
        return None
    if _torch.any_autocast():
        key.append(autocast.state_for(found))
    return tuple(key)


def _describe(run: Pass, items: Any, key: list[Any], found: list[Any], slots: Any) -> bool:
    """Each item adds its type first, so 1, 1.0 and True differ, and no two calls read alike."""
    for x in items:
        kind = type(x)
        if kind is BatchedNested:
            if x.run is not run or (x.memory is not None and x.seen != x.memory.version):
                return False
            if x.form is None:
                x.form = tuple([None if type(d) is Size else d for d in x.dims])
            key += kind, x.form, x.axes, x.dtype, x.device, x.row_major, x.from_numbers
            for a in x.axes:
                key.append(slots.setdefault(id(x.dims[a]), len(slots)))
            found.append(x)
        elif kind in _CONSTANTS:
            key += kind, x
        elif kind in _SHARED:
            if x.layout is not torch.strided or x.is_nested:
                return False
            key += kind, x.shape, x.dtype, x.device, x.is_contiguous()
            run.ledger.shared.add(x)
            found.append(x)
        elif kind is float:
            key += kind, x or (math.copysign(1, x),)  # 0.0 equals -0.0
        elif kind is Size:
            if x.run is not run or x.canonical is not None:
                return False
            key += kind, slots.setdefault(id(x), len(slots))
            found.append(x)
        elif kind in _SEQUENCES:
            key += kind, len(x)
            if len(x) > MOST_ITEMS or not _describe(run, x, key, found, slots):
                return False
        elif kind is slice:
            key.append(kind)
            if not _describe(run, (x.start, x.stop, x.step), key, found, slots):
                return False
        else:
            return False
    return True


def learn(key: tuple[Any, ...], op: Op, rule: Rule, call: Any) -> Reusable | None:
    """Rehearse a call that only computes a result, and remember what comes of it."""
    if key in KNOWN:
        return None
    rehearsed = rehearse(op, rule, *call)
    try:
        known = rehearsed and Reusable(op, rule, call, *rehearsed)
    except KeyError:  # the plan has a size or a tensor of its own
        known = None
    if len(KNOWN) >= MOST_PLANS:
        KNOWN.clear()
    KNOWN[key] = known
    return known


class Reusable:
    """A plan with places for the operands, and how its result relates to them. It holds none."""

    def __init__(self, op: Op, rule: Rule, call: Any, plan: Plan, stand_ins: list[Any]) -> None:
        self.op, self.rule, self.function = op, rule, plan.function
        self.axes, self.allocates, self.weights = plan.axes, plan.allocates, plan.weights
        places = {id(x): place for place, x in enumerate(stand_ins)}
        sizes = {id(n): where for n, where in sizes_of(stand_ins)}
        self.args = [None if type(x) is Size or isinstance(x, Tensor) else x for x in plan.args]
        self.dims = [None if type(d) is Size else d for d in plan.dims]
        if operands(self.args, []):
            raise KeyError("an operand is inside another argument")
        tensors = [(i, x) for i, x in enumerate(plan.args) if isinstance(x, Tensor)]
        self.buffers = [(i, places[id(x)]) for i, x in tensors if type(x) is BatchedNested]
        self.shared = [(i, places[id(x)]) for i, x in tensors if type(x) is not BatchedNested]
        self.sizes = [(i, *sizes[id(x)]) for i, x in enumerate(plan.args) if type(x) is Size]
        self.ragged = [(a, *sizes[id(plan.dims[a])]) for a in plan.axes]
        self.form: tuple[Any, ...] | None = None  # of the result, once there has been one

        # An operand with the result's rows tells the result's size: `growth` bytes per element.
        self.source, self.growth = None, 0.0
        rows = [id(plan.dims[a]) for a in plan.axes]
        for x in (x for _, x in tensors if type(x) is BatchedNested and plan.allocates):
            width = math.prod([d for d in x.dims if type(d) is not Size])
            if width and [id(x.dims[a]) for a in x.axes] == rows:
                self.source, self.growth = places[id(x)], plan.row_bytes() / width

        found = operands(call, [])
        own = [x for x in found if type(x) is BatchedNested]
        self.from_numbers = all(x.from_numbers for x in own)
        self.kind, self.row_major = results.relation(rule, call, found)
        alone = [isinstance(x, Tensor) for x in found] == [True, *[False] * (len(found) - 1)]
        self.is_view = self.kind in (VIEW, MAYBE) and alone and bool(own)
        self.is_self = self.kind is SELF and not plan.allocates
        self.is_new = self.kind is SELF or (self.kind in (NEW, FRESH) and plan.allocates)
        self.frozen = results.is_constant(call)
        self.is_idle = self.is_view and op in results.IDLE and own[0].ndim == len(plan.dims)

    def bound(self, found: list[Any]) -> Plan:
        """The plan for these operands."""
        args, dims = self.args.copy(), self.dims.copy()
        for i, place in self.buffers + self.shared:
            args[i] = found[place]
        for items, sizes in ((args, self.sizes), (dims, self.ragged)):
            for i, place, dim in sizes:
                items[i] = found[place] if dim is None else found[place].dims[dim]
        return Plan(self.function, tuple(args), dims, self.axes, self.allocates)

    def run(self, run: Pass, call: Any, found: list[Any]) -> Any:
        """The op's result. None if the call fails, which leaves it to the ladder to say why."""
        if self.source is not None and 0 < run.budget < (
            found[self.source].packed.numel() * self.growth
        ):
            self.bound(found).reserve(run)
        args: list[Any] = self.args.copy()
        for i, place in self.buffers:
            args[i] = found[place].packed
        for i, place in self.shared:
            args[i] = found[place]
        for i, place, dim in self.sizes:
            args[i] = found[place] if dim is None else found[place].dims[dim]
        try:
            packed = args[0] if self.function is None else self.function(*args)
        except Exception as error:
            if _torch.is_control_flow(error):
                raise
            return None
        if self.weights:
            run.note_weights(self.weights)
        if self.is_self and packed is args[0]:
            return found[0]
        if self.form is None or not (self.is_new or self.is_view):
            return self._in_full(run, call, found, packed)
        dims = [*self.form]
        for a, place, dim in self.ragged:
            dims[a] = found[place] if dim is None else found[place].dims[dim]
        y = wrap(run, packed, dims, self.axes)
        y.form, y.row_major, y.from_numbers = self.form, self.row_major, self.from_numbers
        if self.is_view:
            if packed is args[0] and packed.requires_grad:
                y.packed = packed[...]  # as `give_aliasing` does
            y.may_be_operand = self.is_idle
            results.attach_view(run, self.op, self.kind, call, found[0], y, self.frozen)
        return y

    def _in_full(self, run: Pass, call: Any, found: list[Any], packed: Any) -> Any:
        out = self.bound(found).result(run, packed)
        if type(out) is BatchedNested:
            self.form = tuple([None if type(d) is Size else d for d in out.dims])
        out = results.give_aliasing(run, self.op, self.rule, call, found, out)
        return results.mark_from_numbers(out) if self.from_numbers else out


def differences(got: Any, want: Any, found: list[Any]) -> list[str]:
    """The ways in which the result of a reused plan is unlike the rule's own."""
    if type(got) is not type(want) or len(operands((got,), [])) != len(operands((want,), [])):
        return ["structure"]
    names = []
    for x, y in zip(operands((got,), []), operands((want,), [])):
        ours, theirs = _facts(x, found), _facts(y, found)
        names += [name for name in ours if ours[name] != theirs[name]]
        a, b = (_torch.unwrapped(t.packed).detach() for t in (x, y))
        if not (names or a.equal(b) or torch.allclose(a, b, equal_nan=True)):
            names.append("values")
    return names


def _facts(x: BatchedNested, found: list[Any]) -> dict[str, Any]:
    flags = "axes", "dtype", "device", "row_major", "from_numbers", "may_be_operand"
    return {name: getattr(x, name) for name in flags} | {
        "dims": [(id(d),) if type(d) is Size else d for d in x.dims],
        "form": x.form in (None, tuple([None if type(d) is Size else d for d in x.dims])),
        "buffer": (x.packed.shape, x.packed.requires_grad),
        "identity": [x is operand for operand in found],
        "aliasing": (x.memory, x.link and (id(x.link.parent), x.link.detaches, x.link.opaque)),
    }
