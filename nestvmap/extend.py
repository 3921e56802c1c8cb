"""`register_rule`: batching rules for the user's own ops, in terms of public types."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.number import Number
from nestvmap.batching.registry import RULES, Rule
from nestvmap.batching.signals import Decline
from nestvmap.batching.state import current
from nestvmap.batching.tensor import (
    BatchedNested,
    from_batch,
    is_batched,
    map_operands,
    operands,
    to_batch,
)
from nestvmap.batching.toolkit.noise import seeded
from nestvmap.batching.traits import traits_of
from nestvmap.nested import Jagged, from_nested

Function = TypeVar("Function", bound=Callable[..., Any])

# No `Alias` is known, so a result that shares an argument's memory counts as a possible view.
_UNDECLARED: Any = None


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
    if _is_plain_python(op):
        raise TypeError(
            f"register_rule: vmap never sees a call of {getattr(op, '__qualname__', op)}, only the "
            "ops inside it, so the rule would not run. Make it an op with torch.library.custom_op "
            "or torch.overrides.wrap_torch_function."
        )

    def register(rule: Function) -> Function:
        def apply(*args: Any, **kwargs: Any) -> Any:
            if any(map(is_batched, operands(kwargs.values(), []))):
                raise Decline("a keyword argument differs between examples")
            args = tuple(tuple(a) if type(a) is torch.Size else a for a in args)
            in_dims = map_operands(lambda x: 0 if is_batched(x) else None, args)
            in_dims = tuple(d if operands((a,), []) else None for a, d in zip(args, in_dims))
            draws = traits_of(op).draws(args, kwargs)
            run = seeded(rule, current().device) if draws else rule
            out = run(in_dims, *map_operands(_whole_batch, args), **kwargs)
            if out is NotImplemented:
                raise Decline("its registered rule returned NotImplemented")
            if out is None:
                raise Decline("its registered rule returned None")
            return _torch.pytree.tree_map(
                _per_example, out, is_leaf=lambda x: isinstance(x, Jagged)
            )

        for spelling in _torch.spellings(op):
            RULES[spelling] = Rule(apply, _UNDECLARED)
        return rule

    return register


def _is_plain_python(op: Any) -> bool:
    """Whether calling `op` just runs its body, without consulting `__torch_function__`."""
    owner = getattr(op, "__self__", op)  # of an autograd.Function's `apply`
    if isinstance(owner, type(torch.autograd.Function) | torch.nn.Module):
        return True
    if not inspect.isfunction(op) or str(op.__module__).startswith("torch."):
        return False
    return not any("torch_function" in name for name in op.__code__.co_names)


def _whole_batch(x: Any) -> Any:
    if isinstance(x, Number):
        return x.values.clone()
    return to_batch(x) if type(x) is BatchedNested else x


def _per_example(batch: Any) -> BatchedNested | None:
    if batch is None:
        return None
    if not isinstance(batch, Tensor | Jagged):
        kind = type(batch).__name__
        raise Decline(f"its registered rule returned a result of type {kind}, which is no batch")
    if isinstance(batch, Tensor) and batch.is_nested:
        batch = from_nested(batch)
    run, shape = current(), batch.shape
    if not shape or shape[0] != run.count:
        raise Decline(f"its registered rule returned shape {tuple(shape)}, without the batch first")
    return from_batch(run, batch)
