"""The private names of Dynamo, apart from `_torch` because importing it takes a second."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import get_current_node
from torch._dynamo.variables import (
    BuiltinVariable,
    TensorVariable,
    UserDefinedObjectVariable,
    VariableTracker,
)
from torch._dynamo.variables.torch_function import dispatch_torch_function
from torch._guards import detect_fake_mode


def graph_break(reason: str) -> None:
    torch._dynamo.graph_break(msg=f"nestvmap cannot compile this call: {reason}")


def current_node() -> torch.fx.Node | None:
    """The graph node that Dynamo is running on fake tensors; None when a compiler runs it."""
    return get_current_node()


@contextlib.contextmanager
def sizes_from_values() -> Iterator[None]:
    """Let traced code make sizes from values, which stay its own business and not Dynamo's."""
    mode = detect_fake_mode()
    shapes = None if mode is None else mode.shape_env
    if shapes is None:
        yield
        return
    settings, pending = shapes.settings, list(shapes.pending_fresh_unbacked_symbols)
    shapes.settings = dataclasses.replace(
        settings, allow_scalar_outputs=True, allow_dynamic_output_shape_ops=True
    )
    try:
        yield
    finally:
        shapes.settings, shapes.pending_fresh_unbacked_symbols[:] = settings, pending


_UNARY_SLOTS = {
    "nb_absolute_impl": "abs",
    "nb_positive_impl": "positive",
    "nb_index_impl": "__index__",
    "nb_int_impl": "__int__",
    "nb_float_impl": "__float__",
}


def _smaller(a: Any, b: Any) -> Any:
    return b if b < a else a


def _larger(a: Any, b: Any) -> Any:
    return b if b > a else a


def close_gaps(mode: type, tensor: type, number: type) -> None:
    """Make Dynamo do what Python does in a few places. Only these classes are affected.

    It lets `x[i] = y` bypass a mode, unpacks a tensor subclass or takes its `abs` without asking it,
    ignores an object's `__class__` when `isinstance` gets a tuple, and has no `min` or `max` of objects.
    """
    set_item, unpack = TensorVariable.method___setitem__, TensorVariable.unpack_var_sequence
    is_instance, min_max = BuiltinVariable.call_isinstance, BuiltinVariable._call_min_max_binary

    def is_number(arg: Any) -> bool:
        return isinstance(arg, UserDefinedObjectVariable) and issubclass(type(arg.value), number)

    def set_item_through_mode(self: Any, tx: Any, key: Any, value: Any) -> Any:
        state = tx.symbolic_torch_function_state
        if state.torch_function_mode_enabled and any(
            entry.python_type() is mode for entry in state.mode_stack
        ):
            op = VariableTracker.build(tx, Tensor.__setitem__)
            return dispatch_torch_function(tx, op, [self, key, value], {})
        return set_item(self, tx, key, value)

    def unpack_by_unbind(self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        if self.class_type is tensor:
            return self.call_method(tx, "unbind", [], {}).unpack_var_sequence(tx)
        return unpack(self, tx, *args, **kwargs)

    def call_isinstance(self: Any, tx: Any, arg: Any, kinds: Any) -> Any:
        if is_number(arg):
            return VariableTracker.build(tx, isinstance(arg.value, kinds.as_python_constant()))
        return is_instance(self, tx, arg, kinds)

    def call_min_max(self: Any, tx: Any, a: Any, b: Any) -> Any:
        if is_number(a) or is_number(b):
            op = VariableTracker.build(tx, _smaller if self.fn is min else _larger)
            return op.call_function(tx, [a, b], {})
        return min_max(self, tx, a, b)

    def through_method(slot: Any, name: str) -> Any:
        def unary(self: Any, tx: Any) -> Any:
            return (
                self.call_method(tx, name, [], {}) if self.class_type is tensor else slot(self, tx)
            )

        return unary

    for slot, name in _UNARY_SLOTS.items():
        if hasattr(TensorVariable, slot):  # from torch 2.14
            setattr(TensorVariable, slot, through_method(getattr(TensorVariable, slot), name))
    BuiltinVariable._call_min_max_binary = call_min_max  # type: ignore[method-assign]
    TensorVariable.method___setitem__ = set_item_through_mode  # type: ignore[method-assign]
    TensorVariable.unpack_var_sequence = unpack_by_unbind  # type: ignore[method-assign]
    BuiltinVariable.call_isinstance = call_isinstance  # type: ignore[method-assign, assignment]
    BuiltinVariable.call_function_handler_cache.clear()
