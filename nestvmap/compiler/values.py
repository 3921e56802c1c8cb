"""What the user's function holds while Dynamo traces it: names for the values in the slots."""

from __future__ import annotations

import math
import operator
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from nestvmap.batching import layout
from nestvmap.batching.arithmetic import ARITHMETIC, COMPARISONS, SHIFTS
from nestvmap.batching.state import outlived
from nestvmap.compiler import nodes
from nestvmap.control import hooks


def _in_call(what: str) -> None:
    if hooks.SHARED.tracer is None:
        raise outlived(what)


def dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    _in_call("value")
    out = nodes.dispatch(op, args, kwargs)
    if out is NotImplemented:
        out = op(*args, **kwargs)
        nodes.note_new(out, (args, kwargs))
    return out


class TracedTensor(Tensor):
    @property
    def shape(self) -> Any:  # type: ignore[override]
        _in_call("tensor")
        return nodes.shape_of(self)

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.shape)

    def as_size(self) -> Any:
        return nodes.call(layout.as_size, (self,))

    @classmethod
    def __torch_function__(cls, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Dynamo sends properties such as `T` here, past the mode."""
        return dispatch(op, args, kwargs or {})


class TracedNumber:
    def __init__(self) -> None:
        """Torch's symbolic numbers take a node."""

    def dispatch(self, op: Any, *args: Any) -> Any:
        return dispatch(op, args, {})

    @property
    def node(self) -> NoReturn:
        raise outlived("size")

    def __repr__(self) -> str:
        return str(self) if torch.compiler.is_dynamo_compiling() else "<ragged>"


class TracedSize(TracedNumber, torch.SymInt):  # type: ignore[misc]
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int


class TracedReal(TracedNumber, torch.SymFloat):  # type: ignore[misc]
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float


class TracedFlag(TracedNumber, torch.SymBool):  # type: ignore[misc]
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return bool


NUMBERS = TracedSize, TracedReal, TracedFlag


def _forward(op: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: TracedNumber, *others: Any) -> Any:
        args = (*others, self) if reflected else (self, *others)
        if others and isinstance(others[0], Tensor):
            return dispatch(TENSOR_OPS[op, not reflected], (others[0], self), {})
        _in_call("size")
        return nodes.call(op, args)

    return method


_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
TENSOR_OPS = {}  # by operator, and whether the tensor is its right operand

_op: Any
for _op in (*ARITHMETIC, *SHIFTS, *COMPARISONS):
    _name = _op.__name__.rstrip("_")
    TENSOR_OPS[_op, False] = getattr(Tensor, f"__{_name}__")
    TENSOR_OPS[_op, True] = getattr(Tensor, f"__{_MIRRORED.get(_name, 'r' + _name)}__")
    setattr(TracedNumber, f"__{_name}__", _forward(_op))
    if _op not in COMPARISONS:
        setattr(TracedNumber, f"__r{_name}__", _forward(_op, reflected=True))
for _op in (
    bool, int, float, str, round, divmod, format, operator.index, operator.neg, operator.pos,
    operator.abs, operator.invert, math.ceil, math.floor, math.trunc,
):  # fmt: skip
    setattr(TracedNumber, f"__{_op.__name__}__", _forward(_op))


def _tensor_method(op: Callable[..., Any]) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        return dispatch(op, args, kwargs)

    return method


for _name, _op in vars(Tensor).items():  # Dynamo takes a subclass's Python methods for properties
    if isinstance(_op, types.FunctionType) and not _name.startswith("_"):
        setattr(TracedTensor, _name, _tensor_method(_op))
