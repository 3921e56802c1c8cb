"""Which form of a kernel runs.

A back end is a module with one function per op that it implements, under the op's name and with
its arguments. A function returns `NotImplemented` for a case it leaves to the next back end.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from nestvmap.errors import NestvmapError
from nestvmap.kernels import reference

BACKENDS = ("reference", "torch", "numba", "triton")

# Smaller calls gain too little to pay for importing Numba and compiling a kernel.
NUMBA_MIN_ELEMENTS = 1 << 13
# The Numba kernels rely on masked vector loads, which other processors only emulate.
_AVX = torch.backends.cpu.get_cpu_capability().startswith("AVX")

forced: ContextVar[str | None] = ContextVar(
    "nestvmap_backend", default=os.environ.get("NESTVMAP_BACKEND") or None
)

# OpenMP's threads do not survive a fork. This lives here because back ends load late.
forked = False
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: globals().update(forked=True))


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Prefer one back end in this thread, at every size, here and in the backward pass."""
    _require(name)
    token = forced.set(name)
    try:
        yield
    finally:
        forced.reset(token)


@functools.cache
def _load(name: str) -> ModuleType | ImportError:
    if name == "reference":
        return reference
    try:
        return importlib.import_module(f"nestvmap.kernels.on_{name}")
    except ImportError as error:
        return error


def _require(name: str) -> None:
    if name not in BACKENDS:
        raise NestvmapError(f"There is no back end {name!r}. Choose from {', '.join(BACKENDS)}.")
    if isinstance(error := _load(name), ImportError):
        raise NestvmapError(f"The {name} back end cannot be imported: {error}") from error


def _candidates(first: Tensor, elements: int) -> tuple[str, ...]:
    if (name := forced.get()) is not None:
        _require(name)
        return () if name == "reference" else (name, "torch")
    if first.is_cuda:
        return ("triton", "torch")
    if first.is_cpu and elements >= NUMBA_MIN_ELEMENTS and first.dtype == torch.float32 and _AVX:
        return ("numba", "torch")
    return ("torch",)


def run(op: str, args: tuple[Any, ...], elements: int) -> Any:
    """Compute `op` with the first back end that takes these arguments.

    `elements` measures the call's size. Back ends never see an empty operand or result.
    """
    for name in _candidates(args[0], elements) if elements else ():
        function = getattr(_load(name), op, None)
        if function is not None and (result := function(*args)) is not NotImplemented:
            return result
    return getattr(reference, op)(*args)
