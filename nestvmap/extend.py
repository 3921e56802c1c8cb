"""`register_rule`: batching rules for the user's own ops, in terms of public types."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from nestvmap import _torch
from nestvmap.batching.registry import RULES, Rule
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Number
from nestvmap.batching.state import current
from nestvmap.batching.tensor import (
    BatchedNested,
    from_batch,
    is_batched,
    map_operands,
    operands,
    to_batch,
)
from nestvmap.nested import Jagged

Function = TypeVar("Function", bound=Callable[..., Any])


def register_rule(op: Callable[..., Any]) -> Callable[[Function], Function]:
    """Decorator that makes `rule(in_dims, *args, **kwargs)` the batching rule for `op`.

    `op` is an op from `torch.ops`, a `torch.library.custom_op`, or a function that takes part in
    `__torch_function__`. The rule gets the op's arguments for the whole batch. `in_dims` has, for
    each positional one, None if all examples share it, and otherwise 0: it is then a `Jagged`, or a
    tensor with the batch first if it has no ragged dim. The rule must not write to them.

    The rule returns the op's results for the whole batch, in the same two forms, or
    `NotImplemented` to leave the call to the fallback.
    """
    if not callable(op):
        raise TypeError(f"register_rule: expected an op, but got a {type(op).__name__}.")

    def register(rule: Function) -> Function:
        def apply(*args: Any, **kwargs: Any) -> Any:
            if any(map(is_batched, operands(kwargs.values(), []))):
                raise Decline("a keyword argument differs between examples")
            in_dims = map_operands(lambda x: 0 if is_batched(x) else None, args)
            in_dims = tuple(d if operands((a,), []) else None for a, d in zip(args, in_dims))
            out = rule(in_dims, *map_operands(_whole_batch, args), **kwargs)
            if out is NotImplemented:
                raise Decline("its registered rule returned NotImplemented")
            return _torch.pytree.tree_map_only(
                (Tensor, Jagged), _per_example, out, is_leaf=lambda x: isinstance(x, Jagged)
            )

        for spelling in _torch.spellings(op):
            RULES[spelling] = Rule(apply)
        return rule

    return register


def _whole_batch(x: Any) -> Any:
    if isinstance(x, Number):
        return x.values.clone()
    return to_batch(x) if type(x) is BatchedNested else x


def _per_example(batch: Tensor | Jagged) -> BatchedNested:
    run, shape = current(), batch.shape
    if not shape or shape[0] != run.count:
        raise Decline(f"its registered rule returned shape {tuple(shape)}, without the batch first")
    return from_batch(run, batch)
