"""Plain Python on Dynamo's variables, which takes a fraction of the time that tracing it would."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from nestvmap._compat import _dynamo
from nestvmap._compat._dynamo import UserDefinedObjectVariable, VariableTracker, dynamo

ConstDictVariable = dynamo("variables.ConstDictVariable")
SizeVariable = dynamo("variables.lists.SizeVariable")
wrap_fx_proxy = dynamo("variables.builder.wrap_fx_proxy")
# Functions that get `(tx, *variables)` where traced code calls them.
NATIVE: set[Callable[..., Any]] = set()
Function = TypeVar("Function", bound=Callable[..., Any])


def native(function: Function) -> Callable[..., Any]:
    """Decorator. The function returns variables and constants, which may be in tuples or lists."""
    NATIVE.add(function)
    return function


def call(tx: Any, function: Any, *args: Any) -> Any:
    """Trace a call."""
    return variable(tx, function).call_function(tx, [variable(tx, x) for x in args], {})


def variable(tx: Any, x: Any) -> Any:
    return x if issubclass(type(x), VariableTracker) else VariableTracker.build(tx, x)


def constant(x: Any) -> Any:
    return x.as_python_constant()


def shape(tx: Any, dims: list[Any]) -> Any:
    return SizeVariable([variable(tx, d) for d in dims])


def as_subclass(tx: Any, tensor: Any, kind: Any) -> Any:
    return tensor.method_as_subclass(tx, kind)


def node(tx: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Add a call to the graph, and run it on fake tensors. `args` come from `lower`."""
    return wrap_fx_proxy(tx, tx.output.create_proxy("call_function", function, args, {}))


@native
def attributes_set(tx: Any, x: Any) -> int:
    """How many attributes traced code has given an object."""
    return len(tx.output.side_effects.store_attr_mutations.get(x.realize(), ()))


def kind_of(x: Any) -> type:
    try:
        return x.python_type()
    except NotImplementedError:
        return object


def is_tensor(x: Any) -> bool:
    return x.is_tensor() and issubclass(kind_of(x), Tensor)  # some numbers are held as tensors


def identity(x: Any) -> Any:
    """A key that is the same for all variables of one tensor or object."""
    return id(x.value) if issubclass(type(x), UserDefinedObjectVariable) else x.as_proxy().node


def _open(x: Any) -> tuple[Callable[[Any], Any], list[Any]] | None:
    """How to make the container that `x` stands for, and its items."""
    kind = kind_of(x)
    if issubclass(kind, dict) and issubclass(type(x), ConstDictVariable):
        keys = [constant(key.vt) for key in x.items]
        return lambda parts: dict(zip(keys, parts)), list(x.items.values())
    if kind is slice:
        return lambda parts: slice(*parts), x.items
    if issubclass(kind, (tuple, list)):
        parts = x.unpack_var_sequence(_dynamo.output_graph().current_tx)
        return list if issubclass(kind, list) else tuple, parts
    return None


def leaves(x: Any) -> Iterator[Any]:
    if (container := _open(x := x.realize())) is None:
        yield x
    else:
        for part in container[1]:
            yield from leaves(part)


def lower(x: Any, leaf: Callable[[Any], Any]) -> Any:
    """The tuples, lists, dicts and slices that `x` stands for, around what `leaf` gives."""
    if (container := _open(x := x.realize())) is None:
        return leaf(x)
    return container[0]([lower(part, leaf) for part in container[1]])


def as_argument(tx: Any, x: Any, specialise: bool) -> Any:
    """A tensor or a constant as a node takes it. A number stays a symbol unless `specialise`."""
    kind = kind_of(x)
    if is_tensor(x):
        return x.as_proxy()
    if x.is_python_constant():
        return constant(x)
    if kind not in (int, float, bool, torch.SymInt, torch.SymFloat, torch.SymBool):
        return NotImplemented
    return constant(call(tx, _dynamo.guard_scalar, x)) if specialise else x.as_proxy()
