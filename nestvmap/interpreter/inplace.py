"""Ops that write. The rule gives the target's new value, or a patch for its buffer."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching import autocast
from nestvmap.batching.layout import batched, expand
from nestvmap.batching.memory import alias, ownership, policy
from nestvmap.batching.memory.ownership import Patch
from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.registry import RULES, Op, name_of
from nestvmap.batching.signals import Decline, Rerun
from nestvmap.batching.size import require_same
from nestvmap.batching.state import Pass
from nestvmap.batching.tensor import BatchedNested, map_operands, operands, packed_of
from nestvmap.batching.toolkit.creation import reserve_copy
from nestvmap.batching.traits import RESHAPE_IN_PLACE, Traits, traits_of
from nestvmap.fallback import Call

GET, SET = Tensor.__getitem__, Tensor.__setitem__


def write_op(
    run: Pass, op: Op, traits: Traits, call: Call, targets: list[Tensor], varies: bool, draws: bool
) -> Any:
    """Run an op that writes to `targets`. `varies` says whether examples write different values."""
    args, kwargs = call
    plain = [t for t in targets if type(t) is not BatchedNested]
    for t in plain:
        policy.require_new(run, t, traits.name)
    if not varies:
        for t in plain:
            if memory := run.ledger.memories.get(id(_torch.storage_of(t))):
                if op in RESHAPE_IN_PLACE or traits.needs_real:
                    run.abort(Rerun(LoopOnly.REAL_TENSOR, name_of(op)))
                memory.note_write()
        out = op(*args, **kwargs)
        policy.mark_new(run.ledger.token, out, operands(call, []))
        return out
    given = targets[0]
    first = args[0] if args else next(iter(kwargs.values()))
    in_place = given is first and (traits.in_place or kwargs.get("inplace"))
    if len(targets) > 1 or traits.custom or not (in_place or given is kwargs.get("out")):
        run.abort(Rerun(LoopOnly.UNTRACKED_WRITE, f"from {name_of(op)} to more than its result"))
    target = given if type(given) is BatchedNested else alias.make_twin(run, given)
    if op in RESHAPE_IN_PLACE:
        return _reshape_in_place(run, op, call, target)

    args, kwargs = (
        map_operands(lambda x: alias.latest(run, x), call) if run.ledger.has_twins else call
    )
    reserve_copy(target)
    unrecorded = ownership.unrecorded(target, operands((args, kwargs), []))
    if unrecorded and op is SET and _is_indexed(args[2], given, args[1]):
        return None  # the last step of `x[index] += y`

    def operand(x: Any) -> Any:
        if type(x) is not BatchedNested or x.memory is None:
            return x
        if unrecorded:  # a view of the target would keep it from owning its buffer
            copy = x.memory is target.memory and x is not target and target.link is None
        else:  # autograd may save it, and the caller's will change
            copy = x.memory.is_input
        return x.like(_copied(x.packed)) if copy else x

    if target.memory is not None or not unrecorded:
        args, kwargs = map_operands(operand, (args, kwargs))
    if unrecorded and in_place and target.link is None:
        run.notes["patched"] = target, run.depth + 1
    uncast = _torch.any_autocast() and (traits.in_place or "out" in kwargs)  # as in torch
    try:
        with autocast.off(target.device.type) if uncast else contextlib.nullcontext():
            value = _new_value(run, op, traits, args, kwargs, draws)
    finally:
        run.notes.pop("patched", None)
    if type(value) is Patch:
        alias.patch(target, value)
    else:
        _assign(run, target, _fitted(run, op, batched(value), target, (args, kwargs)))
    return None if traits.name == "__setitem__" else alias.as_held(target)


def _copied(packed: Tensor) -> Tensor:
    """A copy in which what was expanded, as an index often is, stays expanded."""
    steps = packed.stride()
    if packed.requires_grad or not any(type(step) is int and step == 0 for step in steps):
        return packed.clone()
    once = [slice(1 if type(step) is int and step == 0 else None) for step in steps]
    return packed[tuple(once)].clone().expand(packed.shape)


def _is_indexed(view: Any, parent: Tensor, index: Any) -> bool:
    """Whether `view` is `parent[index]`."""
    link = view.link if type(view) is BatchedNested else None
    if link is None or link.call is None or link.call[0] is not GET:
        return False
    return link.parent is parent and link.call[1][0][1] is index


def _assign(run: Pass, target: BatchedNested, value: BatchedNested) -> None:
    link = target.link
    indexed = link is not None and link.call is not None and link.call[0] is GET
    if not indexed or run.traced or link.grad_mode != torch.is_grad_enabled():
        return alias.write(target, value)
    if ownership.unrecorded(target, [value]) and alias.shows_root(target):
        return alias.write(target, value)
    # That rule places whole rows, where a write through a view needs an index for each element.
    call: Call = (link.parent, link.call[1][0][1], value), {}
    write_op(run, SET, traits_of(SET), call, [link.parent], varies=True, draws=False)


def _fitted(
    run: Pass, op: Op, value: BatchedNested, target: BatchedNested, call: Call
) -> BatchedNested:
    """`value` with the target's dims and dtype, in a buffer that no operand has."""
    try:
        if value.ndim != target.ndim or not torch.can_cast(value.dtype, target.dtype):
            raise Decline("the result does not fit")
        for have, want in zip(value.dims, target.dims):
            require_same(have, want)
    except Decline:
        run.abort(Rerun(LoopOnly.BAD_CALL, f"the result of {name_of(op)} does not fit its target"))
    if any(have is not want for have, want in zip(value.dims, target.dims)):
        value = expand(value, target.dims)
    read = [packed_of(x) for x in operands(call, [])]
    storage = _torch.storage_of(value.packed)
    copy = any(isinstance(x, Tensor) and _torch.storage_of(x) is storage for x in read)
    if copy or value.dtype != target.dtype:
        return value.like(value.packed.to(target.dtype, copy=True))
    return value


def _new_value(
    run: Pass, op: Op, traits: Traits, args: Any, kwargs: dict[str, Any], draws: bool
) -> Any:
    kwargs = {key: value for key, value in kwargs.items() if key != "out"}
    if not traits.in_place:
        kwargs.update({"inplace": False} if "inplace" in kwargs else {})
        return run.climb(op, args, kwargs, draws)[0]
    twin = _out_of_place(op)
    if op not in RULES and twin in RULES:
        return run.climb(twin, args, kwargs, draws)[0]
    return run.climb(op, args, kwargs, draws, pure=_on_a_copy(op))[0]


@functools.lru_cache(maxsize=1024)
def _out_of_place(op: Op) -> Any:
    name = op.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    places = (Tensor, torch, torch.nn.functional)
    home = [place for place in places if getattr(place, op.__name__, None) is op]
    return getattr(home[0], name, None) if home else None


@functools.lru_cache(maxsize=1024)
def _on_a_copy(op: Op) -> Op:
    @functools.wraps(op)
    def pure(*args: Any, **kwargs: Any) -> Tensor:
        if args:
            copy = args[0].clone()
            op(copy, *args[1:], **kwargs)
        else:
            name = next(iter(kwargs))
            copy = kwargs[name].clone()
            op(**{**kwargs, name: copy})
        return copy

    return pure


def _reshape_in_place(run: Pass, op: Op, call: Call, target: BatchedNested) -> BatchedNested:
    if target.memory is not None:
        run.abort(Rerun(LoopOnly.REAL_TENSOR, name_of(op)))
    new = run.climb(_out_of_place(op), *call)[0]
    target.packed, target.dims, target.axes, target.ndim = new.packed, new.dims, new.axes, new.ndim
    target.row_major, target.form = False, None
    return target
