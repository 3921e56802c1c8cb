"""The private names of Dynamo, apart from `_torch` because importing it takes a second."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.source import is_from_global_source, is_from_local_source
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import get_current_node
from torch._dynamo.variables import (
    AutogradFunctionVariable,
    BuiltinVariable,
    TensorVariable,
    TorchInGraphFunctionVariable,
    UserDefinedObjectVariable,
    UserFunctionVariable,
    VariableTracker,
)
from torch._dynamo.variables import builtin as builtins
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._dynamo.variables.lists import ListVariable, SizeVariable, SliceVariable, TupleVariable
from torch._dynamo.variables.torch_function import dispatch_torch_function
from torch._guards import detect_fake_mode
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from nestvmap._compat._torch import storage_of


def graph_break(reason: str) -> None:
    torch._dynamo.graph_break(msg=f"nestvmap cannot compile this call: {reason}")


def current_node() -> torch.fx.Node | None:
    """The graph node that Dynamo is running on fake tensors; None when a compiler runs it."""
    return get_current_node()


def kept_values(package: str) -> list[Any]:
    """The plain tensors and objects that traced code can reach, outside frames in `package`."""
    output: Any = InstructionTranslator.current_tx().output
    effects, frame = output.side_effects, output.current_tx
    existing = AttributeMutationExisting, ValueMutationExisting
    roots: list[Any] = [
        v for v in effects.id_to_variable.values() if isinstance(v.mutation_type, existing)
    ]
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith(package):
            roots += [dict(frame.symbolic_locals), frame.stack]
        frame = frame.parent
    found: list[Any] = []
    seen: dict[int, Any] = {}

    def note(variable: Any) -> None:
        if type(variable) is TensorVariable:
            found.append(variable.as_proxy().node.meta["example_value"])
        elif type(variable) is UserDefinedObjectVariable:
            found.append(variable.value)
        if not issubclass(type(variable), TensorVariable):
            roots.extend(effects.store_attr_mutations.get(variable, {}).values())

    while roots:
        VariableTracker.visit(note, roots.pop(), seen)
    return found


def guard_own_memory(fake: Tensor) -> None:
    """Recompile if this input comes to share its memory with another. Dynamo has no such guard."""
    output: Any = InstructionTranslator.current_tx().output
    own: list[Any] = []
    others: list[Any] = []
    for given in output.graphargs:
        named = is_from_local_source(given.source) or is_from_global_source(given.source)
        if named and given.fake_tensor is not None and not given.pass_arg_as_tensor:
            shares = storage_of(given.fake_tensor) is storage_of(fake)
            (own if shares else others).append(given.source)

    def add(builder: Any, guard: Any) -> None:
        names = "".join(f"{source.name}, " for source in others)
        code = [f"storage_of({guard.name}) not in map(storage_of, ({names}))"]
        builder.add_python_lambda_leaf_guard_to_root(
            code, code, {**_get_closure_vars(), "storage_of": storage_of}
        )

    for source in own:
        install_guard(source.make_guard(add))


@contextlib.contextmanager
def sizes_from_values() -> Iterator[None]:
    """Let traced code make sizes from values, which stay its own business and not Dynamo's."""
    mode = detect_fake_mode()
    shapes: Any = None if mode is None else mode.shape_env
    if shapes is None:
        yield
        return
    settings, pending = shapes.settings, list(shapes.pending_fresh_unbacked_symbols)
    shapes.settings = dataclasses.replace(
        settings, allow_scalar_outputs=True, allow_dynamic_output_shape_ops=True
    )
    shapes.evaluate_sym_node = functools.partial(_evaluate_for_several_rows, shapes)
    try:
        yield
    finally:
        del shapes.evaluate_sym_node
        shapes.settings, shapes.pending_fresh_unbacked_symbols[:] = settings, pending


def _evaluate_for_several_rows(shapes: Any, *args: Any, **kwargs: Any) -> Any:
    """Some ops ask whether a tensor has under two rows. If values decide it, assert it has not."""
    try:
        return type(shapes).evaluate_sym_node(shapes, *args, **kwargs)
    except GuardOnDataDependentSymNode as error:
        counts = [s for s in error.cond.free_symbols if shapes.is_unbacked_symint(s)]
        for least in (1, 2):
            more = {s: sympy.Dummy(integer=True, nonnegative=True) + least for s in counts}
            if (answer := error.cond.subs(more)) in (sympy.true, sympy.false):
                for count in counts:
                    shapes.guard_or_defer_runtime_assert(count >= least, "nestvmap: too few rows")
                return bool(answer)
        raise


@contextlib.contextmanager
def dual_level(is_open: bool) -> Iterator[None]:
    """Tell `forward_ad` of a level that a graph has opened, which it does without telling it."""
    before = forward_ad._current_level
    forward_ad._current_level = max(before, 0) if is_open else before
    try:
        yield
    finally:
        forward_ad._current_level = before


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


def _call(tx: Any, function: Any, *args: Any) -> Any:
    return VariableTracker.build(tx, function).call_function(tx, list(args), {})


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

    @_wrap(TensorVariable, "unpack_var_sequence")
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
        _wrap(TensorVariable, f"method_attr_{name}")(functools.partial(attribute, name))

    def unary(name: str, stock: Any, self: Any, tx: Any) -> Any:
        return self.call_method(tx, name, [], {}) if under_mode(tx) else stock(self, tx)

    for slot, name in (("nb_absolute_impl", "abs"), ("nb_positive_impl", "positive")):
        if hasattr(TensorVariable, slot):  # not in torch 2.11
            _wrap(TensorVariable, slot)(functools.partial(unary, name))

    @_wrap(TorchInGraphFunctionVariable, "torch_function_override_enabled")
    def factories_too(stock: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> bool:
        return stock(self, tx, args, kwargs) or (under_mode(tx) and is_op(self.get_function()))

    @_wrap(AutogradFunctionVariable, "call_apply")
    def own_backward(stock: Any, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        if under_mode(tx) and (torch.is_grad_enabled() or forward_ad._current_level >= 0):
            reason = f"{self.fn_cls.__name__}.apply has its own derivative for one example"
            _call(tx, graph_break, VariableTracker.build(tx, reason))
        return stock(self, tx, *args, **kwargs)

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
    def length(stock: Any, self: Any, tx: Any) -> Any:
        if self.class_type is not tensor:
            return stock(self, tx)
        return self.call_method(tx, "size", [VariableTracker.build(tx, 0)], {})

    if hasattr(TensorVariable, "sq_length_impl"):  # not in torch 2.11
        _wrap(TensorVariable, "sq_length_impl")(length)

    def convert(name: str, stock: Any, self: Any, tx: Any) -> Any:
        return self.call_method(tx, name, [], {}) if self.class_type is tensor else stock(self, tx)

    for kind in ("index", "int", "float"):
        if hasattr(TensorVariable, f"nb_{kind}_impl"):  # not in torch 2.11
            _wrap(TensorVariable, f"nb_{kind}_impl")(functools.partial(convert, f"__{kind}__"))

    @_wrap(SliceVariable, "__init__")
    def bounds(stock: Any, self: Any, items: Any, tx: Any = None, **kwargs: Any) -> None:
        """Dynamo calls `item` on a tensor in a slice."""
        items = [
            _call(tx, _as_size, x) if x.is_tensor() and x.python_type() is tensor else x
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
        return condition.tracer.dispatch(for_each, (a, b), {})
    return a if condition else b


def _product(numbers: Any) -> Any:
    return functools.reduce(operator.mul, numbers)


def _as_int(x: Any) -> Any:
    return x.__trunc__()


def _as_float(x: Any) -> Any:
    return x * 1.0


def _close_number_gaps(number: type) -> None:
    reflected = {operator.lt: "__gt__", operator.le: "__ge__", operator.gt: "__lt__",
                 operator.ge: "__le__", operator.truediv: "__rtruediv__",
                 operator.floordiv: "__rfloordiv__", operator.mod: "__rmod__",
                 operator.pow: "__rpow__"}  # fmt: skip

    def is_number(arg: Any) -> bool:  # `isinstance` would make a lazy variable add its guards
        return type(arg) is UserDefinedObjectVariable and issubclass(type(arg.value), number)

    @_wrap(SizeVariable, "call_method")
    def size_method(stock: Any, self: Any, tx: Any, name: str, *args: Any) -> Any:
        if name == "numel" and any(map(is_number, self.items)):
            return _call(tx, _product, self)
        return stock(self, tx, name, *args)

    def convert(function: Any, stock: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and is_number(args[0]):
            return _call(tx, function, *args)
        return stock(self, tx, args, kwargs)

    for name, function in (("IntBuiltinVariable", _as_int), ("FloatBuiltinVariable", _as_float)):
        if hasattr(builtins, name):  # from torch 2.16
            _wrap(getattr(builtins, name), "call_function")(functools.partial(convert, function))

    @_wrap(BuiltinVariable, "call_function")
    def builtin(stock: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if self.fn is int or self.fn is float:
            return convert(_as_int if self.fn is int else _as_float, stock, self, tx, args, kwargs)
        if (self.fn is min or self.fn is max) and not kwargs:
            listed = len(args) == 1 and type(args[0]) in (SizeVariable, TupleVariable, ListVariable)
            if any(map(is_number, items := args[0].items if listed else args)):
                choose = _smaller if self.fn is min else _larger
                return functools.reduce(functools.partial(_call, tx, choose), items)
        if len(args) == 2 and not kwargs and any(map(is_number, args)):
            a, b = args
            if self.fn is isinstance:  # with a tuple, Dynamo ignores `__class__`
                return VariableTracker.build(tx, isinstance(a.value, b.as_python_constant()))
            if self.fn in reflected and not is_number(a):
                return b.call_method(tx, reflected[self.fn], [a], {})
        return stock(self, tx, args, kwargs)
