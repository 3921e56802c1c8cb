"""`vmap` and `explain`."""

from __future__ import annotations

import time
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from nestvmap._compat import _torch
from nestvmap.batching import randomness as draws
from nestvmap.batching.state import THREAD
from nestvmap.call import methods, parallel, within
from nestvmap.call.call import Call, Options
from nestvmap.call.inputs import batch_size, find_mapped, is_method_of, parameter_names
from nestvmap.call.levels import InnerMap
from nestvmap.control import hooks
from nestvmap.errors import MultiLevelError
from nestvmap.interpreter.run import running
from nestvmap.python.state import trees
from nestvmap.report import POLICIES, Recorder, Report

BATCH_NORMS = "example", "batch"
_NO_FUNCTION: Any = object()


def vmap(
    f: Callable[..., Any] = _NO_FUNCTION,
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
    fallback: str = "warn",
    split: str = "warn",
    batch_norm: str = "example",
    progress: bool = False,
) -> Callable[..., Any]:
    """Make a function written for one example take a batch of examples whose sizes differ.

    `vmap(f)(xs)` gives what `[f(x) for x in xs]` gives, as a tensor with a batch dim or, where the
    shape depends on a ragged size, as a `Jagged`.

    Args:
        f: The function. It returns tensors, numbers, strings or None, in any pytree or object.
            Without it the result is a decorator. On a method, all examples share `self`.
        in_dims: For each positional argument, the dim to map over, or None to share it. A list, a
            `Jagged` and a nested tensor map over dim 0. Keyword arguments are always shared.
        out_dims: Where the batch dim goes in each result. A ragged result takes only 0.
        randomness: Whether random ops are an "error", or draw "different" or the "same" numbers
            for each example.
        chunk_size: The most examples to run at once.
        fallback: Whether to "allow", "warn" about or raise an "error" for work that has to run
            example by example.
        split: The same for Python that goes different ways for different examples. The function
            then runs once per group. "error" also turns off
            the memory budget, so that it means one pass.
        batch_norm: Whether batch norm in training takes its statistics from each "example", as
            the loop does, or from the whole "batch".
        progress: Whether to show a bar, which needs tqdm.
    """
    options = in_dims, out_dims, randomness, chunk_size, fallback, split, progress, batch_norm

    def decorate(f: Callable[..., Any]) -> Callable[..., Any]:
        return _entry(Batched(f, *options))

    return decorate if f is _NO_FUNCTION else decorate(f)


def explain(f: Callable[..., Any], in_dims: Any = 0, **options: Any) -> Callable[..., Report]:
    """Like `vmap`, but the function returns a report of which lines ran batched and which did not.

    `options` are vmap's. `fallback` and `split` default to "allow", as the report covers both.
    """
    batched = Batched(f, in_dims, **{"fallback": "allow", "split": "allow", **options})

    def explained(*args: Any, **kwargs: Any) -> Report:
        recorder = Recorder(batched.fallback, batched.split, timed=True)
        start = time.perf_counter()
        result = batched.run(args, kwargs, recorder)
        seconds = time.perf_counter() - start
        return Report(result, tuple(recorder.events.values()), recorder.passes, seconds)

    return explained


def stock_vmap(
    f: Callable[..., Any],
    in_dims: Any,
    out_dims: Any,
    randomness: str,
    chunk_size: Any,
    lists: bool,
) -> Callable[..., Any]:
    """What torch's own vmap becomes, after `install`, when it is given a ragged batch."""
    batched = Batched(f, in_dims, out_dims, randomness, chunk_size)
    batched.lists = lists
    return _entry(batched)


class Batched:
    """A function and how to map it."""

    def __init__(
        self,
        f: Callable[..., Any],
        in_dims: Any = 0,
        out_dims: Any = 0,
        randomness: str = "error",
        chunk_size: int | None = None,
        fallback: str = "warn",
        split: str = "warn",
        progress: bool = False,
        batch_norm: str = "example",
    ) -> None:
        if not callable(f):
            raise TypeError(f"vmap: expected a function, but got a {type(f).__name__}.")
        for name, value, choices in (
            ("randomness", randomness, draws.CHOICES),
            ("fallback", fallback, POLICIES),
            ("split", split, POLICIES),
            ("batch_norm", batch_norm, BATCH_NORMS),
        ):
            if value not in choices:
                raise ValueError(f"vmap: {name} must be one of {choices}, not {value!r}.")
        if chunk_size is not None and not (isinstance(chunk_size, int) and chunk_size > 0):
            raise ValueError(f"vmap: chunk_size must be None or positive, not {chunk_size!r}.")
        self.f, self.in_dims, self.out_dims, self.randomness = f, in_dims, out_dims, randomness
        self.chunk_size, self.fallback, self.split = chunk_size, fallback, split
        self.progress, self.batch_norm = progress, batch_norm
        self.lists = True  # whether a list is a batch, or a container as in torch
        self.warned: set[Any] = set()

    def run(self, args: Any, kwargs: dict[str, Any], recorder: Recorder | None = None) -> Any:
        hooks.add()
        in_dims = self.dims_for(args, is_method_of)
        roots = {"the function": self.f}
        mapped, build = find_mapped(parameter_names(self.f), in_dims, args, self.lists, roots)
        run, ragged = running(), [argument.name for argument in mapped if argument.ragged]
        in_dense = any(kind == "Vmap" for kind, _ in _torch.open_transforms())
        if in_dense and ragged:
            raise MultiLevelError(
                f"A ragged vmap of {_name(self.f)} over `{ragged[0]}` was called inside a dense "
                "vmap of torch's. Make the outer level a nestvmap.vmap over list(batch), or a "
                "Python loop. jacfwd and hessian are such vmaps."
            )
        if in_dense or (not ragged and THREAD.run is not None and not THREAD.run.plain):
            dense = in_dims, self.out_dims, self.randomness
            return torch.func.vmap(self.f, *dense, chunk_size=self.chunk_size)(*args, **kwargs)
        if torch.compiler.is_exporting() and _torch.is_traced(torch.empty(0)):
            from nestvmap.compiler import export  # it imports Dynamo

            return export.trace(self, mapped, build, kwargs, batch_size(mapped))
        f = hooks.refusing_batches(self.f) if hooks.SHARED.loop_only else self.f
        call, roots = lambda own: f(*build(own), **kwargs), roots | kwargs
        options = Options(
            self.out_dims, self.randomness, self.chunk_size, self.batch_norm, self.progress
        )
        if run is not None and recorder is None:
            with run.recorder.applying(self.fallback, self.split):
                out = InnerMap(run, call, roots, mapped, options).result()
            if out is not NotImplemented:
                return out
        if THREAD.guard is not None:
            recorder = recorder or Recorder(
                *THREAD.guard.recorder.inside(self.fallback, self.split)
            )
            out = within.call(call, roots, mapped, options, recorder)
        else:
            batch_size(mapped)
            recorder = recorder or Recorder(self.fallback, self.split)
            work = lambda: Call(call, roots, mapped, options, recorder).run()
            out = parallel.Wrappers(recorder.fail).around(work) if parallel.has_ranks() else work()
        recorder.warn(self.warned)
        return out

    def dims_for(self, args: Any, is_method_of: Callable[[Any, type], bool]) -> Any:
        """`in_dims`, to which a method need not add None for `self`."""
        dims = self.in_dims
        if type(self.f) is not types.FunctionType or not args or isinstance(args[0], trees.BATCHES):
            return dims
        listed = isinstance(dims, (tuple, list))
        if (listed and len(dims) != len(args) - 1) or trees.open_node(args[0]) is not None:
            return dims
        if not is_method_of(self.f, args[0] if isinstance(args[0], type) else type(args[0])):
            return dims
        return None, *(dims if listed else [dims] * (len(args) - 1))

    def trace(self, args: Any, kwargs: dict[str, Any]) -> Any:
        from nestvmap.compiler import tracer  # it imports Dynamo, which is slow to load

        return tracer.trace(self, self.dims_for(args, tracer.is_method_of), args, kwargs)

    @property
    def vmapped(self) -> Callable[..., Any]:
        """What `vmap` returns, as a method, whose object `deepcopy` and `pickle` take along."""

        def vmapped(batched: Batched, /, *args: Any, **kwargs: Any) -> Any:
            for _ in (0,):  # as in `_entry`
                if torch.compiler.is_dynamo_compiling():
                    out = batched.trace(args, kwargs)
                else:
                    dynamo = _torch.set_eval_frame(None)
                    try:
                        out = batched.run(args, kwargs)
                    finally:
                        _torch.set_eval_frame(dynamo)
            return out

        _own_code(vmapped, getattr(self, "f", None))  # a pickle with a cycle asks before it is set
        return types.MethodType(vmapped, self)


def _name(f: Any) -> str:
    return f"`{getattr(f, '__name__', type(f).__name__)}`"


# Dynamo keeps its graphs, its limit on them and its decision to give up per code object.
_CODES: weakref.WeakKeyDictionary[Any, dict[Any, types.CodeType]] = weakref.WeakKeyDictionary()


def _own_code(vmapped: Any, f: Any) -> None:
    key = code_key(f)
    codes = _CODES.setdefault(key, {})
    if (code := vmapped.__code__) not in codes:
        name = f"vmap({_name(f).strip('`')})"
        codes[code] = code.replace(co_name=name, co_qualname=name)
    vmapped.__code__, vmapped.__doc__ = codes[code], f.__doc__


def code_key(f: Any) -> Any:
    """What stays the same when a function is defined or wrapped again."""
    inner = getattr(f, "__wrapped__", None) or getattr(f, "func", None) or f
    return getattr(inner, "__code__", type(inner))


def _entry(batched: Batched) -> Callable[..., Any]:
    f, tracing = batched.f, torch.compiler.is_dynamo_compiling()
    if not tracing and type(f) is not types.FunctionType:
        return batched.vmapped

    def vmapped(*args: Any, **kwargs: Any) -> Any:
        # A call compiles whole or not at all: Dynamo skips a frame that breaks inside a loop.
        for _ in (0,):
            if torch.compiler.is_dynamo_compiling():
                out = batched.trace(args, kwargs)
            else:
                dynamo = _torch.set_eval_frame(None)
                try:
                    out = batched.run(args, kwargs)
                finally:
                    _torch.set_eval_frame(dynamo)
        return out

    if not tracing:
        _own_code(vmapped, f)
        vmapped.__name__, vmapped.__qualname__ = f.__name__, f.__qualname__
        vmapped.__module__ = f.__module__  # so that a decorated function pickles by its name
    return vmapped


def _part(*args: Any) -> Any:
    from nestvmap.compiler import parts  # it imports Dynamo, which the caller has loaded

    return parts.call(*args)


hooks.SHARED.part = _part
methods.attach(vmap)
