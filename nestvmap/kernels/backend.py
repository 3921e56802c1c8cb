"""Which form of a kernel runs.

A back end is a module with one function per op that it implements, under the op's name and with
its arguments. A function returns `NotImplemented` for a case it leaves to the next back end.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap._compat._registry import Feature, patch
from nestvmap.errors import NestvmapError
from nestvmap.kernels import reference

BACKENDS = ("reference", "torch", "numba", "triton")
ON_A_GPU = ("flash", "triton")  # the first is torch's own attention, which needs no compiler

# Smaller calls gain too little to pay for importing Numba and compiling a kernel.
NUMBA_MIN_ELEMENTS = 1 << 13
_ANY_DTYPE = frozenset(("segment_argsort", "segment_topk", "segment_select"))  # not only float32
# The Numba kernels rely on masked vector loads, which other processors only emulate.
_AVX = torch.backends.cpu.get_cpu_capability().startswith("AVX")

forced: ContextVar[str | None] = ContextVar(
    "nestvmap_backend", default=os.environ.get("NESTVMAP_BACKEND") or None
)

_broken: dict[tuple[str, str], str] = {}  # the error of each (back end, op) that has failed

# OpenMP's threads do not survive a fork. This lives here because back ends load late.
forked = False
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: globals().update(forked=True))


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Prefer one back end in this thread, at every size, here and in the backward pass."""
    _require(name)
    follow_checkpoints()
    token = forced.set(name)
    try:
        yield
    finally:
        forced.reset(token)


def follow_checkpoints() -> None:
    """A checkpoint recomputes after `use_backend` has ended, or on a thread that never saw it."""

    def keeping(recompute: Callable[..., Any]) -> Callable[..., Any]:
        name = forced.get()
        return recompute if name is None else use_backend(name)(recompute)

    def hook(stock: Callable[..., None]) -> Callable[..., None]:
        def __init__(hook: Any, frame: Any, *args: Any, **kwargs: Any) -> None:
            if forced.get() is not None:
                frame.recompute_fn = keeping(frame.recompute_fn)
            stock(hook, frame, *args, **kwargs)

        return __init__

    def reentrant(stock: Callable[..., Any]) -> Any:
        return staticmethod(lambda ctx, function, *args: stock(ctx, keeping(function), *args))

    purpose = "A checkpoint recomputes with the same `use_backend`"
    patch(_torch.CHECKPOINT_HOOK, purpose, hook, Feature.NONE)
    patch("torch.utils.checkpoint.CheckpointFunction.forward", purpose, reentrant, Feature.NONE)


@functools.cache
def _load(name: str) -> ModuleType | Exception:
    if name == "reference":
        return reference
    try:
        return importlib.import_module(f"nestvmap.kernels.on_{name}")
    except Exception as error:
        return error


def _require(name: str) -> None:
    if name not in BACKENDS:
        raise NestvmapError(f"There is no back end {name!r}. Choose from {', '.join(BACKENDS)}.")
    if isinstance(error := _load(name), Exception):
        raise NestvmapError(f"The {name} back end cannot be imported: {error}") from error


def _candidates(op: str, first: Tensor, elements: int) -> tuple[str, ...]:
    if (name := forced.get()) is not None:
        _require(name)
        return () if name == "reference" else (name, "torch")
    if not first.is_cpu:
        return (*ON_A_GPU, "torch")
    if elements >= NUMBA_MIN_ELEMENTS and _AVX:
        return (
            ("numba", "torch") if first.dtype == torch.float32 or op in _ANY_DTYPE else ("torch",)
        )
    return ("torch",)


def run(op: str, args: tuple[Any, ...], elements: int) -> Any:
    """Compute `op` with the first back end that takes these arguments.

    `elements` measures the call's size. Back ends never see an empty operand or result.
    """
    failed = {}
    for name in _candidates(op, args[0], elements) if elements else ():
        try:
            if (result := _try(name, op, args)) is not NotImplemented:
                break
        except Exception as error:
            if name == "torch" or forced.get() or _torch.is_control_flow(error):
                raise
            failed[name, op] = str(error).partition("\n")[0] or type(error).__name__
    else:
        result = getattr(reference, op)(*args)
    for key, cause in failed.items():  # another back end took the arguments, so they were right
        is_new, _broken[key] = cause not in _broken.values(), cause
        if is_new:
            message = f"One of nestvmap's {key[0]} kernels cannot run ({cause}). Slower ones"
            warnings.warn(f"{message} take the place of those that fail.", RuntimeWarning, 2)
    return result


def working(name: str, op: str) -> ModuleType | None:
    """The back end, unless it is absent or its `op` has failed."""
    module = _load(name)
    return None if isinstance(module, Exception) or (name, op) in _broken else module


def is_compiled(op: str, first: Tensor) -> bool:
    """Whether a large call is likely to get a kernel of its own, and not many of torch's ops."""
    names = _candidates(op, first, NUMBA_MIN_ELEMENTS)
    return any(name in ("numba", "triton") and hasattr(working(name, op), op) for name in names)


def _try(name: str, op: str, args: tuple[Any, ...]) -> Any:
    if _broken and (name, op) in _broken and not forced.get():
        return NotImplemented
    module = _load(name)
    if isinstance(module, Exception) and not isinstance(module, ModuleNotFoundError):
        raise module
    function = getattr(module, op, None)
    return NotImplemented if function is None else function(*args)
