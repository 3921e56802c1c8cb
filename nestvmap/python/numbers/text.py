"""The text and the hash of per-example values, which depend on what the code will do with them.

Looking should not split a batch, so text that is only shown describes all examples. Any other is
the example's own.
"""

from __future__ import annotations

import itertools
import logging
import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.number import PYTHON, Number
from nestvmap.batching.reasons import Divergence, LoopOnly
from nestvmap.batching.registry import rule
from nestvmap.batching.rules.elementwise.conversions import scalars
from nestvmap.batching.signals import Rerun
from nestvmap.batching.size import Size
from nestvmap.batching.state import THREAD
from nestvmap.batching.tensor import BatchedNested
from nestvmap.python.numbers import sites

KNOW_SYMBOLS = ("torch", "einops", "nestvmap")  # these expect hashing a SymInt to fail
_KEYS = itertools.count(2**60)


class Shown:
    """The first examples' numbers, for a person to read. Where only one fits, it is the first."""

    def __init__(self, values: Tensor) -> None:
        with _torch.no_torch_function():
            self.agree, self.more = bool((values == values[0]).all()), len(values) > 6
            self.first = values[:6].tolist()

    def __format__(self, spec: str) -> str:
        texts = [format(value, spec) for value in self.first]
        return texts[0] if self.agree else f"<{', '.join(texts + ['...'] * self.more)}>"

    def __repr__(self) -> str:
        return format(self)

    def __index__(self) -> int:
        return int(self.first[0])

    def __float__(self) -> float:
        return float(self.first[0])


def _show(number: Number, frame: FrameType) -> Shown:
    if frame.f_code is logging.LogRecord.getMessage.__code__:  # a handler may keep the record
        record = frame.f_locals["self"]
        record.args = _for_show(record.args)
    return Shown(number.values)


def _for_show(x: Any) -> Any:
    if type(x) is torch.Size:
        return x if all(type(n) is int for n in x) else f"torch.Size({_for_show(list(x))})"
    if type(x) is dict:
        return {key: _for_show(part) for key, part in x.items()}
    if type(x) in (tuple, list):
        return type(x)(map(_for_show, x))
    return Shown(x.values) if isinstance(x, Number) else x


def _is_ours() -> bool:
    """Whether one of our own messages is asking, or a debugger's thread."""
    return THREAD.run is None or THREAD.run.busy


def _text(n: Number, spec: str = "", depth: int = 1) -> str:
    number, frame = n.here(), sys._getframe(depth)
    if not (number.run.traced or number.run.plain) and sites.only_shows(frame):
        return format(_show(number, frame), spec)
    if sites.package(frame) == "json":  # its C code has taken this for no number
        number.run.spoil(Rerun(LoopOnly.BYPASS, "size"))
    return format(n.item(Divergence.SIZE_AS_TEXT), spec)


def _number_repr(n: Number) -> str:
    if n.run.traced:
        return "<ragged>"
    return repr(Shown(n.values)) if _is_ours() else _text(n, depth=2)


def _digits(n: Number) -> Any:
    number = n.here()
    asked = number.known is None and not number.run.busy
    if asked and sites.only_shows_digits(frame := sites.caller()):
        return _show(number, frame).first[0]
    return n.item()


def _number_hash(n: Number) -> int:
    if n.key and not n.run.alive:  # it is being taken out of a cache
        return n.key
    frame, run = sys._getframe(1), n.here().run
    if sites.package(frame) in KNOW_SYMBOLS:
        raise TypeError("unhashable type: non-nested SymInt")
    if not (run.plain or run.traced):
        # In an inner pass, the entry would outlive its value and could be found again.
        if run is n.run and (cache := sites.cache_called(frame)) is not None:
            n.key = n.key or next(_KEYS)  # no other key has this hash
            n.caches = tuple({*n.caches, cache})
            return n.key
        if PYTHON.lender is not None and PYTHON.lender.lent and sites.only_looks_up(frame):
            return hash(n.item())
    run.leave_batch(Rerun(LoopOnly.SIZE_AS_KEY))  # a table would keep it past the call
    return hash(n.item())


def _describe(x: BatchedNested) -> str:
    if x.run is None or not x.run.alive:
        return "BatchedNested(<its vmap call has returned>)"
    if x.run.traced:
        shapes = repr(list(x.dims))
    else:
        shown = min(x.run.count, 4)
        with _torch.no_torch_function():
            columns = [
                d.values[:shown].tolist() if type(d) is Size else [d] * shown for d in x.dims
            ]
        rows = [str(tuple(column[i] for column in columns)) for i in range(shown)]
        shapes = f"[{', '.join(rows)}{', ...' if x.run.count > shown else ''}]"
    return f"BatchedNested({x.run.count} examples, shapes={shapes}, dtype={x.dtype})"


def _needs_loop(x: BatchedNested) -> Rerun:
    """The text of a tensor with a history names the last op, which a batch has run in its way."""
    return Rerun(LoopOnly.TENSOR_AS_TEXT, may_fail=True, spoils=x.packed.requires_grad)


def _tensor_repr(x: BatchedNested) -> str:
    if _is_ours() or x.run is None or not x.run.alive or sites.only_shows(sites.caller("torch")):
        return _describe(x)
    with _torch.no_torch_function():
        signal = _needs_loop(x)
    x.run.innermost().leave_batch(signal)
    return _describe(x) if type(x) is BatchedNested else repr(x)


@rule("Tensor.__repr__")
def _twin_repr(input: BatchedNested, tensor_contents: None = None) -> str:
    """For a plain tensor that a per-example value has been written to."""
    if not (input.run.traced or sites.only_shows(sites.caller("torch"))):
        input.run.abort(_needs_loop(input))
    return _describe(input)


@rule("Tensor.__format__")
def _tensor_format(input: BatchedNested, spec: str) -> str:
    if input.ndim:
        return format(_twin_repr(input), spec)
    shown = not input.run.traced and sites.only_shows(sites.caller("torch"))
    return format(Shown(scalars(input)) if shown else input.item(), spec)


for _kind, _methods in {
    Number: {
        "__format__": _text,
        "__str__": _text,
        "__repr__": _number_repr,
        "__hash__": _number_hash,
        "digits": _digits,
    },
    BatchedNested: {"__repr__": _tensor_repr},
}.items():
    for _name, _method in _methods.items():  # type: ignore[attr-defined]
        setattr(_kind, _name, _method)
