"""Give an op's results the aliasing that they have in the loop, however they were computed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nestvmap import _torch
from nestvmap.batching import alias
from nestvmap.batching.registry import Alias, Op, Rule, resolve
from nestvmap.batching.signals import Rerun
from nestvmap.batching.size import Size
from nestvmap.batching.state import Pass
from nestvmap.batching.tensor import BatchedNested, map_operands, wrap

DETACHES = frozenset(resolve("detach Tensor.data"))
(DATA,) = resolve("Tensor.data")
SCALARS = frozenset((int, type(None), Size))
OVERLAPS = frozenset(resolve("expand expand_as broadcast_to unfold"))


def settle_memory(
    run: Pass, op: Op, rule: Rule | None, call: tuple[Any, Any], found: list[Any], out: Any
) -> Any:
    """`found` are the operands of `call`, and `out` is what `rule` (None: no rule) made of it."""
    kind: Any = None if rule is None else rule.alias
    if callable(kind):
        kind = kind(*call[0], **call[1])
    tensors = [x for x in found if isinstance(x, Tensor)]
    row_major = rule is not None and rule.keeps_order and all(map(_row_major, tensors))
    if kind is Alias.RESHAPE:
        kind = Alias.VIEW if _row_major(tensors[0]) else Alias.MAYBE
        row_major = kind is Alias.VIEW
    single = type(out) is BatchedNested
    place = -1

    def settle(y: Any) -> Any:
        nonlocal place
        place += 1
        if type(y) is not BatchedNested:
            if kind is Alias.FRESH and isinstance(y, Tensor):
                alias.mark_new(run.token, y, [x for x in tensors if type(x) is not BatchedNested])
            return y
        if kind is None and y.memory is not None:  # the fallback has seen what it aliases
            return y
        reused = y.memory is not None
        for x in tensors:
            if y is x:
                if kind is Alias.SELF:
                    return y
                reused = True
        if reused:
            y = wrap(run, y.packed, y.dims, y.axes)
        y.row_major = row_major
        if kind is Alias.VIEW:
            alias.attach(y, tensors[0], _link(run, op, call, tensors[0], None if single else place))
            return y
        storage = _torch.storage_of(y.packed)
        if storage is None:
            run.abort(Rerun("a sparse tensor"))
        shares = [x for x in tensors if _torch.storage_of(_buffer(x)) is storage]
        if kind is Alias.MAYBE:
            alias.attach(y, tensors[place if len(tensors) > 1 and not single else 0], None)
        elif shares and kind is None:
            alias.attach(y, shares[0], None)
        elif shares:
            y.packed = y.packed.clone()
        return y

    return settle(out) if single else map_operands(settle, out)


def _buffer(x: Tensor) -> Tensor:
    return x.packed if type(x) is BatchedNested else x


def _row_major(x: Tensor) -> bool:
    return x.row_major if type(x) is BatchedNested else x.is_contiguous()


def _link(run: Pass, op: Op, call: tuple[Any, Any], parent: Tensor, place: int | None) -> Any:
    def frozen(x: Any) -> Any:  # an index may be written to after it has chosen the view
        if x is parent or not isinstance(x, Tensor):
            return x
        if type(x) is BatchedNested:
            return wrap(run, x.packed, x.dims, x.axes)
        return x.clone() if x.numel() == 1 else x

    if call[1] or not SCALARS.issuperset(map(type, call[0][1:])):
        call = map_operands(frozen, call)  # this copies lists too

    def take(source: Tensor) -> Any:
        args, kwargs = map_operands(lambda x: source if x is parent else x, call)
        out = run.batch(op, args, kwargs)[0]
        return out if place is None else out[place]

    grad_mode = torch.is_grad_enabled()
    unversioned = grad_mode and op == DATA  # a write would also change what autograd has saved
    return alias.Link(parent, take, grad_mode, op in DETACHES, op in OVERLAPS or unversioned)
