"""The patches that stop Dynamo from going round a mode, or round an object's own methods."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat._dynamo import UserDefinedObjectVariable, VariableTracker, dynamo, graph_break
from nestvmap._compat._dynamo_variables import NATIVE, SizeVariable, call, variable
from nestvmap._compat._registry import Feature, patch, why_lost
from nestvmap._compat._torch import forward_mode_active

ListVariable = dynamo("variables.lists.ListVariable")
TupleVariable = dynamo("variables.lists.TupleVariable")
UserFunctionVariable = dynamo("variables.UserFunctionVariable")
dispatch_torch_function = dynamo("variables.torch_function.dispatch_torch_function")


def close_gaps(mode: type, tensor: type, number: type, is_op: Callable[[Any], bool]) -> None:
    """Make Dynamo do what Python does where it would bypass a mode or an object's own methods.

    Only code that runs under a `mode`, or that holds a `tensor` or a `number`, is affected.
    """
    if why_lost(Feature.COMPILE):  # the patches would break other code's compilation too
        return
    _close_mode_gaps(mode, is_op)
    _close_tensor_gaps(tensor)
    _close_number_gaps(number, tensor)


def _wrap(method: str, purpose: str, everywhere: bool = True) -> Callable[[Any], None]:
    """Decorator that replaces a method by `function(the old method, *its arguments)`.

    Where a method is not `everywhere`, older releases take a path that needs no patch or has
    another. `tests/_compat/test_patches.py` says which releases must have it.
    """

    def replace(function: Callable[..., Any]) -> None:
        def wrap(stock: Any) -> Any:
            return lambda *args, **kwargs: function(stock, *args, **kwargs)

        feature = Feature.COMPILE if everywhere else Feature.NONE
        patch(f"torch._dynamo.variables.{method}", purpose, wrap, feature)

    return replace


def _close_mode_gaps(mode: type, is_op: Callable[[Any], bool]) -> None:
    def under_mode(tx: Any) -> bool:
        state = tx.symbolic_torch_function_state
        stack = state.mode_stack if state.torch_function_mode_enabled else ()
        return any(entry.python_type() is mode for entry in stack)

    @_wrap("TensorVariable.method___setitem__", "`x[i] = y` reaches the mode")
    def set_item(stock: Any, self: Any, tx: Any, key: Any, value: Any) -> Any:
        if not under_mode(tx):
            return stock(self, tx, key, value)
        op = VariableTracker.build(tx, Tensor.__setitem__)
        return dispatch_torch_function(tx, op, [self, key, value], {})

    @_wrap("TensorVariable.unpack_var_sequence", "Iteration over a tensor reaches the mode")
    def unpack(stock: Any, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        if not under_mode(tx):
            return stock(self, tx, *args, **kwargs)
        return self.call_method(tx, "unbind", [], {}).unpack_var_sequence(tx)

    def attribute(name: str, stock: Any, self: Any, tx: Any) -> Any:
        if not under_mode(tx):
            return stock(self, tx)
        op = VariableTracker.build(tx, getattr(Tensor, name).__get__)
        return dispatch_torch_function(tx, op, [self], {})

    for name in ("requires_grad", "grad_fn"):  # a per-example write can change them
        wrap = _wrap(f"TensorVariable.method_attr_{name}", f"`x.{name}` reaches the mode")
        wrap(functools.partial(attribute, name))

    def unary(name: str, stock: Any, self: Any, tx: Any) -> Any:
        return self.call_method(tx, name, [], {}) if under_mode(tx) else stock(self, tx)

    for slot, name, code in (("absolute", "abs", "abs(x)"), ("positive", "positive", "+x")):
        wrap = _wrap(f"TensorVariable.nb_{slot}_impl", f"`{code}` reaches the mode", False)
        wrap(functools.partial(unary, name))

    @_wrap(
        "TorchInGraphFunctionVariable.torch_function_override_enabled",
        "Ops that take no tensor, such as `torch.zeros(n)`, reach the mode",
    )
    def factories_too(stock: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> bool:
        return stock(self, tx, args, kwargs) or (under_mode(tx) and is_op(self.get_function()))

    @_wrap("AutogradFunctionVariable.call_apply", "An `autograd.Function` breaks the graph")
    def own_backward(stock: Any, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        if under_mode(tx) and (torch.is_grad_enabled() or forward_mode_active()):
            reason = f"{self.fn_cls.__name__}.apply has its own derivative for one example"
            call(tx, graph_break, VariableTracker.build(tx, reason))
        return stock(self, tx, *args, **kwargs)

    @_wrap(
        "UserFunctionVariable.call_function",
        "An op written in Python reaches its rule, and nestvmap's own helpers are not traced",
    )
    def not_inlined(stock: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        function = self.fn if type(self) is UserFunctionVariable else None
        if function in NATIVE:
            return variable(tx, function(tx, *args))  # type: ignore[misc]
        if is_op(function) and under_mode(tx):
            return dispatch_torch_function(tx, self, args, kwargs)
        return stock(self, tx, args, kwargs)


def _close_tensor_gaps(tensor: type) -> None:
    def length(stock: Any, self: Any, tx: Any) -> Any:
        if self.class_type is not tensor:
            return stock(self, tx)
        return self.call_method(tx, "size", [VariableTracker.build(tx, 0)], {})

    for name in ("sq_length", "sq_length_impl"):  # renamed in torch 2.14
        _wrap(f"TensorVariable.{name}", "`len(x)` gives the example's length", False)(length)

    def convert(name: str, stock: Any, self: Any, tx: Any) -> Any:
        return self.call_method(tx, name, [], {}) if self.class_type is tensor else stock(self, tx)

    for kind in ("index", "int", "float"):
        purpose = f"`x.__{kind}__()` reads the example's value"
        wrap = _wrap(f"TensorVariable.nb_{kind}_impl", purpose, False)
        wrap(functools.partial(convert, f"__{kind}__"))

    @_wrap("lists.SliceVariable.__init__", "A per-example tensor can bound a slice")
    def bounds(stock: Any, self: Any, items: Any, tx: Any = None, **kwargs: Any) -> None:
        """Dynamo calls `item` on a tensor in a slice."""
        items = [
            call(tx, _as_size, x) if x.is_tensor() and x.python_type() is tensor else x
            for x in items
        ]
        stock(self, items, tx, **kwargs)


def _as_size(x: Any) -> Any:
    return x.as_size()


def _smaller(a: Any, b: Any) -> Any:
    return _choose(a > b, b, a, torch.sym_min)


def _larger(a: Any, b: Any) -> Any:
    return _choose(a < b, b, a, torch.sym_max)


def _choose(condition: Any, a: Any, b: Any, for_each: Any) -> Any:
    """`a if condition else b`. Two sizes need not have the same order in every example."""
    whole = all(isinstance(x, (int,)) and not isinstance(x, (bool,)) for x in (a, b))
    if whole and type(condition) is not bool:
        return condition.dispatch(for_each, a, b)
    return a if condition else b


def _product(numbers: Any) -> Any:
    return functools.reduce(operator.mul, numbers)


def _as_int(x: Any) -> Any:
    return x.__trunc__()


def _as_float(x: Any) -> Any:
    return x * 1.0


def _is_users(tx: Any) -> bool:
    """Whether the traced frame is none of ours or of torch's, which need the real classes."""
    return str(tx.f_globals.get("__name__")).partition(".")[0] not in ("nestvmap", "torch")


def _is_bool(x: Any) -> bool:
    return x.is_python_constant() and type(x.as_python_constant()) is bool


def _is_same(a: Any, b: Any, wanted: bool) -> bool:
    """`is`, for a per-example number and a bool."""
    return wanted == (isinstance(a, (bool,)) and isinstance(b, (bool,)) and bool(a) == bool(b))


def _close_number_gaps(number: type, tensor: type) -> None:
    reflected = {operator.lt: "__gt__", operator.le: "__ge__", operator.gt: "__lt__",
                 operator.ge: "__le__", operator.truediv: "__rtruediv__",
                 operator.floordiv: "__rfloordiv__", operator.mod: "__rmod__",
                 operator.pow: "__rpow__"}  # fmt: skip

    def is_number(arg: Any) -> bool:  # `isinstance` would make a lazy variable add its guards
        return type(arg) is UserDefinedObjectVariable and issubclass(type(arg.value), number)

    def identity(stock: Any, wanted: bool, tx: Any, args: Any, kwargs: Any) -> Any:
        others = [x for x in args if not is_number(x)]
        if len(others) == 1 and _is_bool(others[0]):
            return call(tx, _is_same, *args, wanted)
        return stock(tx, args, kwargs)

    def with_identity(stock: Any) -> Any:
        tests = {"is": True, "is not": False}
        return stock | {k: functools.partial(identity, stock[k], v) for k, v in tests.items()}

    path = "torch._dynamo.symbolic_convert.compare_op_handlers"
    patch(path, "`(n > 2) is True` asks for the value", with_identity, Feature.NONE)

    @_wrap("lists.SizeVariable.call_method", "`x.shape.numel()` works on ragged sizes")
    def size_method(stock: Any, self: Any, tx: Any, name: str, *args: Any) -> Any:
        if name == "numel" and any(map(is_number, self.items)):
            return call(tx, _product, self)
        return stock(self, tx, name, *args)

    def convert(function: Any, stock: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and is_number(args[0]):
            return call(tx, function, *args)
        return stock(self, tx, args, kwargs)

    for name, function in (("Int", _as_int), ("Float", _as_float)):
        purpose = f"`{name.lower()}(n)` works on a ragged size"
        wrap = _wrap(f"builtin.{name}BuiltinVariable.call_function", purpose, False)
        wrap(functools.partial(convert, function))

    @_wrap(
        "BuiltinVariable.call_function",
        "`int`, `float`, `min`, `max`, `type`, `isinstance` and operators work on ragged sizes",
    )
    def builtin(stock: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if self.fn is int or self.fn is float:
            return convert(_as_int if self.fn is int else _as_float, stock, self, tx, args, kwargs)
        if self.fn is type and len(args) == 1 and _is_users(tx):
            if is_number(args[0]):
                return VariableTracker.build(tx, args[0].value.__class__)
            if args[0].is_tensor() and args[0].python_type() is tensor:
                return VariableTracker.build(tx, Tensor)
        if (self.fn is min or self.fn is max) and not kwargs:
            listed = len(args) == 1 and type(args[0]) in (SizeVariable, TupleVariable, ListVariable)
            if any(map(is_number, items := args[0].items if listed else args)):
                choose = _smaller if self.fn is min else _larger
                return functools.reduce(functools.partial(call, tx, choose), items)
        if len(args) == 2 and not kwargs and any(map(is_number, args)):
            a, b = args
            if self.fn is isinstance:  # with a tuple, Dynamo ignores `__class__`
                return VariableTracker.build(tx, isinstance(a.value, b.as_python_constant()))
            if self.fn in reflected and not is_number(a):
                return b.call_method(tx, reflected[self.fn], [a], {})
        return stock(self, tx, args, kwargs)
