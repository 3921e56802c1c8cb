"""Asking a rule for its plan, with stand-ins that have a form but no lengths and no values.

A rule that looks at more fails on them. So a plan that comes out holds for every call of that form.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching import autocast
from nestvmap.batching.plan import Plan
from nestvmap.batching.registry import Op, Rule
from nestvmap.batching.size import Size
from nestvmap.batching.state import OP, THREAD, Pass
from nestvmap.batching.tensor import BatchedNested, map_operands, operands


class _Shared(Tensor):
    """Stands in for a shared tensor. Its strides, its values and its history are unknown."""

    dtype: Any = None
    device: Any = None
    shape: Any = None
    layout = torch.strided
    ndim = 0

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        raise LookupError("a stand-in has no values")

    __torch_dispatch__ = __torch_function__

    def numel(self) -> int:
        return self.shape.numel()


def rehearse(
    op: Op, rule: Rule, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Plan, list[Any]] | None:
    """The rule's plan for calls of this form, if it has one, and the stand-ins for the operands."""
    blank = Pass.__new__(Pass)
    blank.phase, blank.traced = OP, False
    sizes: dict[int, Size] = {}

    def stand_in(x: Any) -> Any:
        if type(x) is Size:
            return sizes.setdefault(id(x), object.__new__(Size))
        own = type(x) is BatchedNested
        kind = BatchedNested if own else _Shared
        y: Any = _torch.make_wrapper(kind, (), None, None, None, x.dtype, torch.strided, x.device)
        y.dtype, y.device, y.ndim = x.dtype, x.device, x.ndim
        if own:
            y.run, y.axes, y.row_major = blank, x.axes, x.row_major
            y.dims = tuple([stand_in(d) if type(d) is Size else d for d in x.dims])
        else:
            y.shape = x.shape
        return y

    args, kwargs = map_operands(stand_in, _with_tuples((args, kwargs)))
    found = operands((args, kwargs), [])
    if not torch.overrides.has_torch_function(found):  # a stand-in would answer as a tensor does
        return None
    run, THREAD.run = THREAD.run, blank
    try:
        plan = _decide(op, rule, *rule.read(args, kwargs))
    except Exception:
        return None
    finally:
        THREAD.run = run
    return (plan, found) if type(plan) is Plan else None


def _with_tuples(item: Any) -> Any:
    """A `torch.Size` would ask a stand-in for its value."""
    if type(item) is dict:
        return {name: _with_tuples(part) for name, part in item.items()}
    if type(item) in (tuple, list, torch.Size):
        return (list if type(item) is list else tuple)(map(_with_tuples, item))
    return item


def _decide(op: Op, rule: Rule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    casts = autocast.casts_for(op, args, kwargs) if _torch.any_autocast() else None
    if casts is None:
        return rule.function(*args, **kwargs)
    for x in operands((args, kwargs), []):
        if casts.changes(x):
            x.dtype = casts.dtype
    plan = rule.function(*args, **kwargs)
    plan.function = casts.before(plan.function)
    return plan
