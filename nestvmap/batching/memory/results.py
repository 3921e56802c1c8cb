"""Give an op's results the aliasing that they have in the loop, however they were computed."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.memory import alias, policy
from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.registry import Alias, Op, Rule, name_of, resolve
from nestvmap.batching.signals import Rerun
from nestvmap.batching.size import NUMBERS, Size
from nestvmap.batching.state import Pass
from nestvmap.batching.tensor import BatchedNested, map_operands, operands, packed_of, wrap

# Looking a member up on an enum is slow.
FRESH, NEW, VIEW, RESHAPE, MAYBE, SELF = Alias
CONSTANTS = frozenset((int, type(None), type(...), Size))
# These return the very tensor that they got, if there is nothing to do.
IDLE = frozenset(
    resolve(
        "flatten contiguous conj real Tensor.sum_to_size atleast_1d atleast_2d atleast_3d "
        "broadcast_tensors"
    )
)


def give_aliasing(
    run: Pass, op: Op, rule: Rule | None, call: tuple[Any, Any], found: list[Any], out: Any
) -> Any:
    """`found` are the operands of `call`, and `out` is what `rule` (None: no rule) made of it."""
    kind, row_major = relation(rule, call, found)
    if kind is NEW and type(out) is BatchedNested:
        out.row_major = row_major
        return out
    tensors = [x for x in found if type(x) not in NUMBERS]
    if type(out) is BatchedNested:
        return _alias_one(run, op, kind, call, tensors, row_major, None, out)
    places = itertools.count()
    return map_operands(
        lambda y: _alias_one(run, op, kind, call, tensors, row_major, next(places), y), out
    )


def relation(rule: Rule | None, call: tuple[Any, Any], found: list[Any]) -> tuple[Any, bool]:
    """The `Alias` of a call's results, if known, and whether they are contiguous in the loop."""
    if rule is None:
        return None, False
    kind: Any = rule.alias
    if kind is not None and type(kind) is not Alias:
        kind = kind(*call[0], **call[1])
    if kind is RESHAPE:
        row_major = _row_major([x for x in found if type(x) not in NUMBERS][:1])
        return VIEW if row_major else MAYBE, row_major
    return kind, rule.keeps_order and _row_major(found)


def _alias_one(
    run: Pass, op: Op, kind: Any, call: Any, tensors: list[Any], row_major: bool, place: Any, y: Any
) -> Any:
    """One result; `place` says which, if there are several."""
    if type(y) is not BatchedNested:
        if kind is FRESH and type(y) not in NUMBERS:
            policy.mark_new(
                run.ledger.token, y, [x for x in tensors if type(x) is not BatchedNested]
            )
        return y
    reused = y.memory is not None
    if reused and kind is None:  # the fallback has seen what it aliases
        return y
    for x in tensors:
        if y is x:
            if kind is SELF:
                return y
            reused = True
    if reused:
        y = wrap(run, y.packed, y.dims, y.axes)
    y.row_major = row_major
    if y.packed.requires_grad and any(packed_of(x) is y.packed for x in tensors):
        y.packed = y.packed[...]  # `autograd.grad` and hooks tell tensors apart by their nodes
    if may_be_operand(op, kind, tensors, y.ndim):
        y.may_be_operand = True
        if not torch.is_grad_enabled() and any(map(_has_history, tensors)):
            run.abort(Rerun(LoopOnly.IDLE, name_of(op)))
    if kind is VIEW:
        attach_view(run, op, kind, call, tensors[0], y, place)
    elif kind is MAYBE:
        alias.attach(y, tensors[place or 0 if len(tensors) > 1 else 0], None)
    elif (storage := _torch.storage_of(y.packed)) is None:
        run.abort(Rerun(LoopOnly.SPARSE, name_of(op)))
    else:
        for x in tensors:
            if _torch.storage_of(packed_of(x)) is storage:
                if kind is None:
                    alias.attach(y, x, None)
                else:
                    y.packed = y.packed.clone()
                break
    return y


def may_be_operand(op: Op, kind: Any, tensors: list[Any], ndim: int) -> bool:
    """Whether, in the loop, a result of this rank may be one of the op's own tensors."""
    return op in IDLE and kind in (VIEW, MAYBE) and any(x.ndim == ndim for x in tensors)


def _has_history(x: Any) -> bool:
    """A view that was taken with gradients off claims to require them, and passes none on."""
    packed = packed_of(x)
    return packed.requires_grad and (packed.grad_fn is not None or not _torch.is_view(packed))


def attach_views(dense: Any, fixed: Any, out: Any, given: list[Any]) -> bool:
    """Mark the views among the results of torch's own rule, and say whether there were any.

    Making uniform dims fixed may copy. So look for shared memory between `dense` and the call
    `fixed`, and record it between their ragged forms, `out` and `given`.
    """
    attached = False
    for y, result in zip(operands((dense,), []), operands((out,), [])):
        storage = _torch.storage_of(packed_of(y))
        for x, parent in zip(operands(fixed, []), given):
            if isinstance(x, Tensor) and _torch.storage_of(packed_of(x)) is storage is not None:
                alias.attach(result, parent, None)
                attached = True
                break
    return attached


def _row_major(found: list[Any]) -> bool:
    for x in found:
        if not (
            x.row_major if type(x) is BatchedNested else type(x) in NUMBERS or x.is_contiguous()
        ):
            return False
    return True


def is_constant(call: tuple[Any, Any]) -> bool:
    """Whether nothing in a view op's arguments but the parent can change later."""
    return bool(call[0]) and _constant((*call[0][1:], *call[1].values()))


def _constant(items: Any) -> bool:
    for item in items:
        kind = type(item)
        if kind is slice:
            if not CONSTANTS.issuperset((type(item.start), type(item.stop), type(item.step))):
                return False
        elif kind not in CONSTANTS and not (kind in (tuple, torch.Size) and _constant(item)):
            return False
    return True


def attach_view(
    run: Pass,
    op: Op,
    kind: Alias,
    call: tuple[Any, Any],
    parent: Tensor,
    view: BatchedNested,
    place: int | None = None,
) -> None:
    """Record that `view` is, or with `MAYBE` may be, the view of `parent` that this call takes."""
    if kind is MAYBE:
        return alias.attach(view, parent, None)
    if not is_constant(call):
        call = map_operands(partial(_frozen, run, parent), call)  # this copies lists too
    alias.attach(view, parent, alias.Link(run, parent, torch.is_grad_enabled(), (op, call, place)))


def _frozen(run: Pass, parent: Tensor, x: Any) -> Any:
    """An index may be written to after it has chosen the view."""
    if x is parent or not isinstance(x, Tensor):
        return x
    if type(x) is BatchedNested:
        return wrap(run, x.packed, x.dims, x.axes)
    return x.clone() if x.numel() == 1 else x
