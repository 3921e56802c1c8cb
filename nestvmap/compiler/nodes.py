"""From a call in traced code to a graph node, and from the node's results to Dynamo's variables.

Traced code calls the `native` functions without `tx`. Dynamo runs them as they are, on variables.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _dynamo
from nestvmap._compat import _dynamo_variables as variables
from nestvmap._compat._dynamo_variables import constant, native
from nestvmap.batching.traits import traits_of
from nestvmap.compiler import steps
from nestvmap.compiler.steps import Session

CONSTANTS = (
    *(type(None), type(...), int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


class Names:
    """The variables that stand for the slots of one session."""

    def __init__(self, session: Session, token: Any, classes: Any) -> None:
        self.session, self.token = session, token
        self.tensor, *numbers = classes
        self.numbers = dict(zip(("int", "float", "bool"), numbers))
        self.classes = tuple(map(constant, classes))
        self.variables: dict[str, Any] = {}
        self.slots: dict[Any, str] = {}

    def varies(self, x: Any) -> bool:
        return variables.kind_of(x) in self.classes

    def slot(self, tx: Any, x: Any) -> str:
        if (slot := self.slots.get(variables.identity(x))) is None:
            _refuse(tx, "a per-example value is used that no op of this call has made")
        return slot  # type: ignore[return-value]

    def lower(self, tx: Any, tree: Any, specialise: bool = True) -> Any:
        """With the names of slots for per-example values."""

        def leaf(x: Any) -> Any:
            if self.varies(x):
                return self.slot(tx, x)
            lowered = variables.as_argument(tx, x, specialise)
            if not isinstance(lowered, (torch.fx.Proxy, *CONSTANTS)) or _is_numpy(lowered):
                _refuse(
                    tx, f"an op takes a {variables.kind_of(x).__name__}, which a graph cannot hold"
                )
            return lowered

        return variables.lower(tree, leaf)

    def step(self, tx: Any, function: Any, is_op: bool, args: Any, kwargs: Any) -> Any:
        number, token = steps.number_of(function), self.token.as_proxy()
        self.token, *tensors = variables.node(
            tx, steps.step, token, number, is_op, args, kwargs
        ).items
        failure, described = self.session.outcome
        if failure is not None:
            _refuse(tx, failure)
        return self.build(tx, described, tensors)

    def build(self, tx: Any, described: Any, tensors: list[Any]) -> Any:
        """The reverse of `Session.describe`."""
        kind, what, *rest = described
        if kind in ("constant", "tensor"):
            return what if kind == "constant" else tensors[what]
        if kind == "sequence":
            parts = [self.build(tx, part, tensors) for part in rest[0]]
            if what is torch.Size:
                return variables.shape(tx, parts)
            return what(parts) if what in (tuple, list) else variables.call(tx, what, parts)
        if what not in self.variables:
            if kind == "example":
                x = variables.as_subclass(tx, tensors[rest[0]], self.tensor)
            else:
                x = variables.call(tx, self.numbers[kind])
            self.variables[what], self.slots[variables.identity(x)] = x, what
        return self.variables[what]


def _is_numpy(x: Any) -> bool:
    return type(x).__module__ == "numpy"


def _refuse(tx: Any, reason: str) -> None:
    variables.call(tx, _dynamo.graph_break, reason)


def _names() -> Names:
    return _dynamo.output_graph().nestvmap_names


@native
def begin(tx: Any, first: Any, count: Any, randomness: Any, *classes: Any) -> None:
    """`classes` are those of a traced tensor, int, float and bool."""
    args = (variables.as_argument(tx, x.realize(), False) for x in (first, count, randomness))
    token = variables.node(tx, steps.begin, *args)
    tx.output.nestvmap_names = Names(steps.session(), token, [x.realize() for x in classes])


@native
def dispatch(tx: Any, op: Any, args: Any, kwargs: Any) -> Any:
    """An op's result, or NotImplemented if it is Dynamo's business like any op outside vmap."""
    names, op = _names(), constant(op)
    if op is Tensor.__len__:  # from torch 2.12 a patch does this, as the mode is not asked
        return names.step(tx, Tensor.size, True, (*names.lower(tx, args), 0), {})
    if op is Tensor.__iter__:
        return variables.call(
            tx, iter, names.step(tx, Tensor.unbind, True, names.lower(tx, args), {})
        )
    if op is math.prod:
        return variables.call(tx, _product, args, kwargs)
    found = [*variables.leaves(args), *variables.leaves(kwargs)]
    if any(map(names.varies, found)):
        if getattr(op, "__module__", None) == "math":  # Dynamo treats these as torch's
            given = steps.number_of(op), *names.lower(tx, args)
            return names.step(tx, steps.call_math, False, given, {})
    elif traits_of(op).simple and not {"out", "inplace"} & variables.lower(kwargs, id).keys():
        has_twins = names.session.run.ledger.has_twins
        if not (has_twins and any(map(variables.is_tensor, found))):
            return NotImplemented
    return names.step(tx, op, True, names.lower(tx, args), names.lower(tx, kwargs))


def _product(args: Any, kwargs: dict[str, Any]) -> Any:
    return functools.reduce(operator.mul, args[0], kwargs.get("start", 1))


@native
def note_new(tx: Any, result: Any, arguments: Any) -> None:
    """Tell the pass of an op that `dispatch` has left to Dynamo."""
    made, given = (
        [x.as_proxy() for x in variables.leaves(tree) if variables.is_tensor(x)]
        for tree in (result, arguments)
    )
    if made:
        _names().step(tx, steps.note_new, False, (made, given), {})


@native
def apply(tx: Any, function: Any, args: Any, specialise: Any) -> Any:
    """`function(run, *args)`, for the pass in which the nodes run."""
    lowered = _names().lower(tx, args, constant(specialise))
    return _names().step(tx, constant(function), False, lowered, {})


@native
def call(tx: Any, function: Any, args: Any) -> Any:
    """`function(*args)`, in that pass."""
    given = steps.number_of(constant(function)), *_names().lower(tx, args)
    return _names().step(tx, steps.call, False, given, {})


@native
def shape_of(tx: Any, x: Any) -> Any:
    names = _names()
    dims = names.session.load(names.slot(tx, x.realize())).dims
    return names.build(tx, names.session.describe(torch.Size(dims), []), [])
