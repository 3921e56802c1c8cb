"""The private names of Dynamo, apart from `_torch` because importing it takes a second."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor
from torch.autograd import forward_ad

from nestvmap._compat._registry import Feature, private
from nestvmap._compat._torch import storage_of


def dynamo(path: str) -> Any:
    return private(f"torch._dynamo.{path}", Feature.COMPILE)


InstructionTranslator = dynamo("symbolic_convert.InstructionTranslator")
UserDefinedObjectVariable = dynamo("variables.UserDefinedObjectVariable")
VariableTracker = dynamo("variables.VariableTracker")
_get_closure_vars = dynamo("guards._get_closure_vars")
get_current_node = dynamo("utils.get_current_node")
install_guard = dynamo("guards.install_guard")
is_from_global_source = dynamo("source.is_from_global_source")
is_from_local_source = dynamo("source.is_from_local_source")
detect_fake_mode = private("torch._guards.detect_fake_mode", Feature.COMPILE)
_SHAPES = "torch.fx.experimental.symbolic_shapes"
GuardOnDataDependentSymNode = private(f"{_SHAPES}.GuardOnDataDependentSymNode", Feature.COMPILE)
guard_scalar = private(f"{_SHAPES}.guard_scalar", Feature.COMPILE)


REFUSAL = "nestvmap cannot compile this call: "


def graph_break(reason: str) -> None:
    torch._dynamo.graph_break(msg=f"{REFUSAL}{reason}")


def current_node() -> torch.fx.Node | None:
    """The graph node that Dynamo is running on fake tensors; None when a compiler runs it."""
    return get_current_node()


def output_graph() -> Any:
    """Dynamo's record of the trace that is under way."""
    return InstructionTranslator.current_tx().output


def guard_own_memory(fake: Tensor) -> None:
    """Recompile if this input comes to share its memory with another. Dynamo has no such guard."""
    output = output_graph()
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
