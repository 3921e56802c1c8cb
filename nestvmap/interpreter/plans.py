"""Decide once how an op runs on a form of operands, and reuse that for any lengths.

A call that has been seen twice is rehearsed, and its plan becomes a shortcut. The keys here only
find candidates, so they may be loose: each shortcut tests for itself whether it fits a call.

Threads share the tables with no lock. One that loses a race only has to learn a plan again.
"""

from __future__ import annotations

import contextlib
import os
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.registry import Op, Rule
from nestvmap.batching.size import Size
from nestvmap.batching.state import Pass
from nestvmap.batching.tensor import BatchedNested, form_of, operands
from nestvmap.interpreter import shortcut
from nestvmap.interpreter.rehearsal import rehearse
from nestvmap.interpreter.shortcut import SEQUENCES, SINGLETONS, Shortcut

MOST_KEYS = 4096  # in each table, which starts afresh when it is full
MOST_CANDIDATES = 8  # for each key
MOST_ITEMS = 32  # a call with a longer list, or with more results, is decided each time
CHECKING = bool(os.environ.get("NESTVMAP_CHECK_PLANS"))  # compare each reuse with the rule

KNOWN: dict[Any, tuple[Shortcut, ...]] = {}  # by `key_of`
RECENT: dict[Any, tuple[Shortcut, ...]] = {}  # by the op, its arguments' count, the first's form
MISSES: dict[Any, int] = {}  # by `key_of`

_VALUES = SINGLETONS | {int, str, torch.device}
_COMPARED = frozenset(("packed", "dims", "form", "link"))  # in other ways than by `==`
_SHARED = frozenset((Tensor, torch.nn.Parameter))


def key_of(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
    """A summary of a call. None if it has a kind of argument that no shortcut can test."""
    key = [op]
    return tuple(key) if _add(args, key) and _add(kwargs.values(), key) else None


def _add(items: Any, key: list[Any]) -> bool:
    for x in items:
        kind = type(x)
        if kind is BatchedNested:
            key.append(x.form or form_of(x))
        elif kind in _VALUES:
            key.append(x)
        elif kind is float:  # it may never come again, and many plans take any
            key.append(kind)
        elif kind in _SHARED and x.layout is torch.strided and not x.is_nested:
            key.append(x.shape)
        elif kind is slice:
            if not _add((x.start, x.stop, x.step), key):
                return False
        elif kind is not Size and not (kind in SEQUENCES and len(x) <= MOST_ITEMS and _add(x, key)):
            return False
    return True


def reuse(run: Pass, key: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What the rule would give for this call, if a shortcut fits it. Otherwise None."""
    for candidate in KNOWN.get(key, ()):
        if (out := candidate(run, args, kwargs, False)) is not None:
            if not run.depth:
                form = args[0].form if args and type(args[0]) is BatchedNested else None
                _put_first(RECENT, (key[0], len(args), form), candidate)
            return out
    return None


def learn(key: tuple[Any, ...], rule: Rule, call: Any, out: Any) -> None:
    """Note that no shortcut fitted a call, of which the rule has made `out`.

    A constant may never come again, and a rule may have no plan. So not every miss is rehearsed.
    """
    misses = _put(MISSES, key, MISSES.get(key, 0) + 1)
    if not (CHECKING or misses in (2, 4, 8, 16, 32) or misses % 64 == 0):
        return
    results = out if isinstance(out, tuple) else (out,)
    if set(map(type, results)) != {BatchedNested} or len(results) > MOST_ITEMS:
        return
    if rehearsed := rehearse(key[0], rule, *call):
        with contextlib.suppress(LookupError):
            _put_first(KNOWN, key, shortcut.write(key[0], rule, call, *rehearsed, out))


def _put_first(table: dict[Any, Any], key: Any, candidate: Shortcut) -> None:
    if candidate not in (others := table.get(key, ())):
        _put(table, key, (candidate, *others[: MOST_CANDIDATES - 1]))


def _put(table: dict[Any, Any], key: Any, value: Any) -> Any:
    if len(table) >= MOST_KEYS and key not in table:
        table.clear()
    table[key] = value
    return value


def may_repeat() -> bool:
    """Whether an op may run twice to be checked. A checkpoint counts what autograd saves."""
    return _torch.saved_tensor_hook() is None


def differences(got: Any, want: Any, found: list[Any] | None) -> list[str]:
    """How a shortcut's result is unlike the rule's. With the operands, how they relate counts."""
    ours, theirs = operands((got,), []), operands((want,), [])
    if type(got) is not type(want) or len(ours) != len(theirs):
        return ["structure"]
    names = []
    for x, y in zip(ours, theirs):
        facts = _facts(y, found)
        names += [name for name, fact in _facts(x, found).items() if fact != facts[name]]
        a, b = (_torch.unwrapped(t.packed).detach() for t in (x, y))
        a, b = (t.to(torch.cfloat) if t.dtype == torch.chalf else t for t in (a, b))
        if not (names or a.equal(b) or torch.allclose(a, b, equal_nan=True)):
            names.append("values")
    return names


def _facts(x: BatchedNested, found: list[Any] | None) -> dict[str, Any]:
    facts = {
        "dims": ([(id(d),) if type(d) is Size else d for d in x.dims], x.axes, x.ndim),
        "buffer": (x.packed.shape, x.dtype, x.device, x.packed.requires_grad),
        "form": x.form in (None, form_of(x)),
    }
    if found is None:
        return facts
    link = x.link and (id(x.link.parent), x.link.grad_mode, x.link.detaches, x.link.opaque)
    return facts | {
        "flags": {
            name: value for name, value in vars(x).items() if name not in _COMPARED and value
        },
        "identity": [(x is y, x.packed is getattr(y, "packed", y)) for y in found],
        "aliasing": (x.memory, link),
    }
