"""Calling Dynamo for a compiled function that an eager pass has met."""

from __future__ import annotations

import contextlib
import threading
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor

from nestvmap._compat import _torch
from nestvmap._compat._dynamo import REFUSAL, dynamo
from nestvmap._compat._registry import Feature, patch, private
from nestvmap.errors import NestvmapError

_optimize = dynamo("optimize")
_code_context = dynamo("eval_frame.code_context")
_aot_options = private("torch._functorch.config", Feature.COMPILE)
_TracingContext = private("torch._guards.TracingContext", Feature.COMPILE)
_options = dynamo("config")
Before = Callable[[Any, list[Tensor]], None]


class _Thread(threading.local):
    before: Before | None = None  # None while a graph is only to be made
    note: Any = None
    refused: frozenset[type] = frozenset()


class _Made(Exception):
    """Ends the call that has made a graph."""


_THIS = _Thread()


def backend_of(callback: Any) -> Any:
    """What was given to `torch.compile`, with its mode and options."""
    while (inner := getattr(callback, "_torchdynamo_orig_backend", None)) is not None:
        callback = inner
    return callback


def _adapted(backend: Any) -> Any:
    """A backend whose graphs show their inputs, and whose backward can be run more than once."""

    def adapted(graph: Any, examples: Any) -> Callable[..., Any]:
        note = _THIS.note
        with _aot_options.patch(donated_buffer=False):
            compiled = backend(graph, examples)
        if (metadata := _TracingContext.get().fw_metadata) is not None:
            metadata.bw_donated_idxs = []  # the backward takes None for "some"

        def run(*inputs: Any) -> Any:
            if _THIS.before is None:
                raise _Made
            _THIS.before(note, [x for x in inputs if isinstance(x, Tensor)])
            return compiled(*inputs)

        return run

    for name in ("compiler_name", "reset", "get_compiler_config", "backend_ctx_ctor"):
        if hasattr(backend, name):
            setattr(adapted, name, getattr(backend, name))
    return adapted


class Graphs:
    """The graphs of a copy of `entry`, which must return None where Dynamo does not trace it."""

    def __init__(self, entry: Any, name: str, backend: Any) -> None:
        code = entry.__code__.replace(co_name=name, co_qualname=name)  # Dynamo keeps them per code
        self.entry, self.backend = types.FunctionType(code, entry.__globals__), backend
        self._compiling = _optimize(_adapted(backend), nopython=True, dynamic=False)(self.entry)

    @property
    def notes(self) -> dict[Any, Any]:
        """A dict that `torch.compiler.reset` forgets along with the graphs."""
        return _code_context.get_context(self.entry.__code__).setdefault(__name__, {})

    def run(self, before: Before, *args: Any) -> Any:
        """Call the graph for these arguments, if there is one, after `before(its note, inputs)`."""
        _THIS.before, dynamo = before, _torch.set_eval_frame(False)
        try:
            return self.entry(*args)
        finally:
            _torch.set_eval_frame(dynamo)
            _THIS.before = None

    def make(self, refused: frozenset[type], *args: Any) -> None:
        """Add a graph. The trace fails if it reaches an object of a `refused` type."""
        _THIS.refused = refused
        # Other modules share the graph, and may have hooks. DDP's cuts would fall inside it.
        options = _options.patch(skip_nnmodule_hook_guards=False, optimize_ddp=False)
        try:
            with options, contextlib.suppress(_Made):
                self._compiling(*args)
        finally:
            _THIS.refused = frozenset()


def attach(note: Any) -> None:
    """Give the graph that is being traced a note."""
    _THIS.note = note


def why(error: Exception) -> str:
    """The cause of a failure to compile, in one line."""
    text = str(error).strip()
    if REFUSAL in text:
        return text.partition(REFUSAL)[2].partition("\n")[0]
    return f"{type(error).__name__}: {text}".partition("\n")[0]


def _refusing(stock: Any) -> Any:
    def __call__(builder: Any, value: Any) -> Any:
        if type(value) in _THIS.refused:
            raise NestvmapError(f"{REFUSAL}it uses a per-example value that is not an argument")
        return stock(builder, value)

    return __call__


patch(
    "torch._dynamo.variables.builder.VariableBuilder.__call__",
    "A compiled function that closes over a per-example value runs eagerly",
    _refusing,
    Feature.COMPILE,
)
