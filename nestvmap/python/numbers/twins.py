"""Python's functions for per-example numbers. Any other argument goes to the function itself."""

from __future__ import annotations

import itertools
import math
import types
from collections.abc import Callable
from typing import Any

import torch

from nestvmap.batching.arithmetic import each
from nestvmap.batching.lists import BatchedList, length_of
from nestvmap.batching.number import PYTHON, exact
from nestvmap.batching.size import NUMBERS, Size, same
from nestvmap.batching.state import THREAD
from nestvmap.batching.tensor import BatchedNested

Function = Callable[..., Any]
_PLAIN = frozenset((int, float, bool))
_SEQUENCES = tuple, list, torch.Size
_ITERATORS = types.GeneratorType, map
# Rounding and products already work through a number's own methods.
MATH = {
    name: function
    for name, function in vars(math).items()
    if type(function) is types.BuiltinFunctionType and name not in ("trunc", "prod", "sumprod")
}


def _length(function: Function, x: Any) -> Any:
    if type(x) is BatchedList:
        return length_of(x) if length_of(x).constant is None else len(x)
    if type(x) is not BatchedNested or not x.ndim:
        return len(x)
    n = x.shape[0]
    return n.here() if type(n) is Size and n.constant is None else len(x)


def _extreme(function: Function, *args: Any) -> Any:
    if len(args) == 1 and type(args[0]) in _ITERATORS:
        args = (list(args[0]),)
    return _on_numbers(function, *args)


def _on_scalars(function: Function, *args: Any) -> Any:
    """These read a tensor with one element as its number."""
    if function is math.fsum:
        return _extreme(function, *args)
    if BatchedNested in map(type, args):
        args = tuple(_scalar(x) if type(x) is BatchedNested else x for x in args)
    if function in (math.ceil, math.floor):  # a size gives its result a ragged dim in any batch
        return function(*args)
    return _on_numbers(function, *args)


def _scalar(x: BatchedNested) -> Any:
    if x.dtype.is_complex or not same(x.numel(), 1):
        return x
    return (x.long() if x.dtype == torch.bool else x).item()


def _on_numbers(function: Function, *args: Any) -> Any:
    kinds = {type(x) for arg in args for x in (arg if type(arg) in _SEQUENCES else (arg,))}
    if kinds.isdisjoint(NUMBERS) or not kinds <= _PLAIN | NUMBERS:
        return function(*args)
    if function in (min, max) and len(args) > 1 and type(args[0]) in _SEQUENCES:
        return function(*args)  # the result is one of the sequences
    return each(function, *args)


def broadcast_shapes(stock: Function, *shapes: Any) -> Any:
    """Torch's own asks whether each size is 1, which would split the batch."""
    run = THREAD.run
    if run is None or run.busy or not all(type(shape) in _SEQUENCES for shape in shapes):
        return stock(*shapes)
    kinds = {type(n) for shape in shapes for n in shape}
    if Size not in kinds or not kinds <= {int, Size}:
        return stock(*shapes)
    common = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        n, *others = {id(k): k for k in sizes if type(k) is Size or k != 1}.values() or [1]
        if others:
            n = each(_common, *sizes) if Size in map(type, sizes) else _common(*sizes)
        if n < 0:
            return stock(*([exact(k) for k in shape] for shape in shapes))
        common.append(n)
    return common[::-1]


def _common(*sizes: int) -> int:
    """Negative if they do not broadcast."""
    first, *others = {*sizes} - {1} or {1}
    return -1 if others else first


def _twin(function: Function, batched: Function) -> Function:
    def twin(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        lender, run = PYTHON.lender, THREAD.run
        if lender is None or run is None or lender.in_op(run) or not lender.may_lend(run):
            return function(*args, **kwargs)
        if batched is _extreme and kwargs.keys() == {"default"} and len(args) == 1:
            args = (list(args[0]),)
            kwargs = {} if args[0] else kwargs
        if kwargs or (function is len and len(args) != 1):
            return function(*args, **kwargs)
        return lender.lend(batched(function, *args))

    return twin


# By the id of the function, as what a call site holds may be anything.
TWINS: dict[int, Function] = {
    id(function): _twin(function, batched)
    for batched, functions in {
        _length: [len],
        _extreme: [min, max],
        _on_scalars: [int, float, *MATH.values()],
    }.items()
    for function in functions  # type: ignore[attr-defined]
}
