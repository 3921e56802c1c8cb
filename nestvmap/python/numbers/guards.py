"""Twins of the functions that could tell a stand-in from what it stands for.

Some look at its class or its attributes. Others, such as `Decimal`, check its type in C, and raise
without asking it anything.
"""

from __future__ import annotations

import collections
import itertools
import re
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from nestvmap.batching.arithmetic import each
from nestvmap.batching.lists import BatchedList
from nestvmap.batching.number import PYTHON, Real
from nestvmap.batching.size import NUMBERS
from nestvmap.batching.tensor import BATCHED, BatchedNested
from nestvmap.python.numbers import clues, items, sites

STRICT_MODULES = frozenset(("json", "decimal", "datetime", "statistics", "fractions", "marshal"))
# What a refused stand-in raises.
REFUSALS = TypeError, ValueError, RuntimeError
_OUR_TYPES = re.compile(r"(?<![\w.])(Size|Real|Flag|Number|BatchedList)\b")
_OTHER_CAUSES = re.compile(r"'[\w.]+' object|type:? '[\w.]+'|(keyword|positional) argument")
_SUMMED = NUMBERS | {int, float, bool}


def is_refusal(error: BaseException | None) -> bool:
    """Whether some code has raised this for the type of a per-example number."""
    return isinstance(error, REFUSALS) and bool(_OUR_TYPES.search(str(error)))


def may_be_refusal(error: BaseException | None) -> bool:
    """C code and the standard library do not always say which type they have refused."""
    if not isinstance(error, TypeError) or error.__traceback__ is None:
        return False
    trace = error.__traceback__
    while trace.tb_next is not None:
        trace = trace.tb_next
    home, code = sites.package(trace.tb_frame), trace.tb_frame.f_code
    if home not in sys.stdlib_module_names and clues.raises_at(code, trace.tb_lasti):
        return False
    return home in STRICT_MODULES or not _OTHER_CAUSES.search(str(error))


def is_strict(x: Any) -> bool:
    """Whether this is a function that takes only real numbers."""
    kind = type(x)
    if x is collections.deque or kind.__name__ == "tensortype":  # as in `torch.FloatTensor(n, 3)`
        return True
    if kind is types.ClassMethodDescriptorType:
        x = x.__objclass__
    elif kind is types.BuiltinFunctionType and type(x.__self__) is type:
        x = x.__self__
    named = issubclass(type(x), (type, types.FunctionType, types.BuiltinFunctionType))
    return named and str(x.__module__).partition(".")[0] in STRICT_MODULES


def on_real_numbers(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if function is collections.deque:  # only for its `maxlen`
        return function(*args[:1], *_real(args[1:]), **_real(kwargs))
    return function(*_real(args), **_real(kwargs))


def _real(x: Any, around: tuple[int, ...] = ()) -> Any:
    """A container is copied only if it holds a per-example number."""
    kind = type(x)
    if kind in NUMBERS:
        return x.item()
    if kind in (types.GeneratorType, map):
        return map(_real, x)
    if kind not in (tuple, list, torch.Size, dict) or id(x) in around:
        return x
    given = list(x.values() if kind is dict else x)
    parts = [_real(part, (*around, id(x))) for part in given]
    if all(a is b for a, b in zip(parts, given)):
        return x
    return dict(zip(x, parts)) if kind is dict else kind(parts)


def _type(x: Any) -> type:
    return x.__class__ if type(x) in BATCHED or type(x) is BatchedList or _is_input(x) else type(x)


def _is_input(x: Any) -> bool:
    """Whether this stands for an item of a mapped list, or a part of one."""
    lender = PYTHON.lender
    while lender is not None and id(x) not in lender.inputs:
        lender = lender.outer
    return lender is not None and any(
        lender.inputs[id(x)][1][i] is not x for i in lender.run.indices
    )


def _id(x: Any) -> int:
    if _is_input(x):
        items.needs_loop(PYTHON.lender.run)
    return id(x.item() if type(x) in NUMBERS else x)


def _vars(x: Any) -> Any:
    if type(x) is BatchedNested:
        items.needs_loop(x.run, "attributes")
    return vars(x.kind() if type(x) in NUMBERS else x)


def _without_ours(x: Any, name: str) -> Any:
    """`x`, or if the attribute is one that only its stand-in could have, a thing that lacks it."""
    if type(x) in NUMBERS:
        return x if hasattr(x.kind(), name) else x.kind()
    return object() if type(x) is BatchedNested and name in clues.OUR_ATTRIBUTES else x


def _getattr(x: Any, name: str, /, *default: Any) -> Any:
    return getattr(_without_ours(x, name), name, *default)


def _hasattr(x: Any, name: str, /) -> bool:
    return hasattr(x.kind() if type(x) in NUMBERS else _without_ours(x, name), name)


def _pow(*args: Any, **kwargs: Any) -> Any:
    """With a modulus it asks only its first argument."""
    args = (*args, *[kwargs[name] for name in ("base", "exp", "mod") if name in kwargs])
    kinds = set(map(type, args))
    return each(pow, *args) if kinds & NUMBERS and kinds <= _SUMMED else pow(*args)


def _sum(terms: Iterable[Any], /, start: Any = 0) -> Any:
    """From Python 3.12 on, `sum` keeps more digits for real floats than `+` does."""
    numbers, terms = [], iter(terms)
    for x in terms:
        numbers.append(x)
        if type(x) not in _SUMMED:
            return sum(itertools.chain(numbers, terms), start)
    found = [x for x in (*numbers, start) if type(x) in NUMBERS]
    inexact = not {Real, float}.isdisjoint(map(type, (*numbers, start)))
    if found and inexact and type(start) in _SUMMED and not found[0].run.traced:
        return each(sum, numbers, start)
    return sum(numbers, start)


# By the id of the function, as what a call site holds may be anything.
GUARDS: dict[int, Callable[..., Any]] = {
    id(type): _type,
    id(id): _id,
    id(vars): _vars,
    id(getattr): _getattr,
    id(hasattr): _hasattr,
    id(pow): _pow,
}
if sys.version_info >= (3, 12):
    GUARDS[id(sum)] = _sum
ARGUMENTS = {id(type): 1, id(vars): 1, id(pow): 3}  # with any other number, these need no guard
