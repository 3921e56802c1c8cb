"""The private names of Dynamo, apart from `_torch` because importing it takes a second."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import get_current_node
from torch._dynamo.variables import (
    BuiltinVariable,
    TensorVariable,
    TorchInGraphFunctionVariable,
    UserDefinedObjectVariable,
    UserFunctionVariable,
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


def close_gaps(mode: type, tensor: type, number: type, is_op: Callable[[Any], bool]) -> None:
    """Make Dynamo do what Python does where it would bypass a mode or an object's own methods.

    Only code that runs under a `mode`, or that holds a `tensor` or a `number`, is affected.
    """
    _close_mode_gaps(mode, is_op)
    _close_tensor_gaps(tensor)
    _close_number_gaps(number)


def _wrap(owner: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """Decorator that replaces a method by `function(the old method, *its arguments)`."""

    def replace(function: Callable[..., Any]) -> None:
        stock = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: function(stock, *args, **kwargs))

    return replace


def _close_mode_gaps(mode: type, is_op: Callable[[Any], bool]) -> None:
    def under_mode(tx: Any) -> bool:
        state = tx.symbolic_torch_function_state
        stack = state.mode_stack if state.torch_function_mode_enabled else ()
        return any(entry.python_type() is mode for entry in stack)

    @_wrap(TensorVariable, "method___setitem__")
    def set_item(stock: Any, self: Any, tx: Any, key: Any, value: Any) -> Any:
        if not under_mode(tx):
            return stock(self, tx, key, value)
        op = VariableTracker.build(tx, Tensor.__setitem__)
        return dispatch_torch_function(tx, op, [self, key, value], {})

    @_wrap(TorchInGraphFunctionVariable, "torch_function_override_enabled")
    def factories_too(stock: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> bool:
        return stock(self, tx, args, kwargs) or (under_mode(tx) and is_op(self.get_function()))

    @_wrap(UserFunctionVariable, "call_function")
    def not_inlined(stock: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if (
            is_op(getattr(self, "fn", None))
            and type(self) is UserFunctionVariable
            and under_mode(tx)
        ):
            return dispatch_torch_function(tx, self, args, kwargs)
        return stock(self, tx, args, kwargs)


def _close_tensor_gaps(tensor: type) -> None:
    @_wrap(TensorVariable, "unpack_var_sequence")
    def unpack(stock: Any, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        if self.class_type is not tensor:
            return stock(self, tx, *args, **kwargs)
        return self.call_method(tx, "unbind", [], {}).unpack_var_sequence(tx)

    def unary(name: str, stock: Any, self: Any, tx: Any) -> Any:
        return self.call_method(tx, name, [], {}) if self.class_type is tensor else stock(self, tx)

    for slot, name in {
        "nb_absolute_impl": "abs", "nb_positive_impl": "positive", "nb_index_impl": "__index__",
        "nb_int_impl": "__int__", "nb_float_impl": "__float__",
    }.items():  # fmt: skip
        if hasattr(TensorVariable, slot):  # not in torch 2.11
            _wrap(TensorVariable, slot)(functools.partial(unary, name))


def _smaller(a: Any, b: Any) -> Any:
    return b if a > b else a


def _larger(a: Any, b: Any) -> Any:
    return b if a < b else a


def _close_number_gaps(number: type) -> None:
    reflected = {operator.lt: "__gt__", operator.le: "__ge__", operator.gt: "__lt__",
                 operator.ge: "__le__", operator.truediv: "__rtruediv__",
                 operator.floordiv: "__rfloordiv__", operator.mod: "__rmod__",
                 operator.pow: "__rpow__"}  # fmt: skip

    def is_number(arg: Any) -> bool:  # `isinstance` would make a lazy variable add its guards
        return type(arg) is UserDefinedObjectVariable and issubclass(type(arg.value), number)

    @_wrap(BuiltinVariable, "call_function")
    def builtin(stock: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if len(args) == 2 and not kwargs and any(map(is_number, args)):
            a, b = args
            if self.fn is isinstance:  # with a tuple, Dynamo ignores `__class__`
                return VariableTracker.build(tx, isinstance(a.value, b.as_python_constant()))
            if self.fn is min or self.fn is max:
                op = VariableTracker.build(tx, _smaller if self.fn is min else _larger)
                return op.call_function(tx, [a, b], {})
            if self.fn in reflected and not is_number(a):
                return b.call_method(tx, reflected[self.fn], [a], {})
        return stock(self, tx, args, kwargs)
