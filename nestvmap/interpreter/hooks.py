"""The hooks into torch.func.

Importing nestvmap patches nothing. The hooks go in once, on first use, and stay: adding and
removing them per call would not be safe across threads. They pass straight through unless this
thread is inside a vmap call or `install` applies.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from nestvmap._compat import _torch
from nestvmap.batching.state import THREAD
from nestvmap.interpreter import transforms


class _Shared:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.added = self.dynamo_added = False
        self.tracer: Any = None  # set only while Dynamo traces a call
        self.take_over: Any = None  # set by `install`: gives our vmap where torch's will not do


SHARED = _Shared()


def add() -> None:
    """Put the hooks in, if they are not there yet."""
    if SHARED.added and SHARED.dynamo_added:
        return
    with SHARED.lock:
        if not SHARED.dynamo_added:
            SHARED.dynamo_added = _torch.compile_eagerly_when(lambda: THREAD.call is not None)
        if not SHARED.added:
            for (owner, name), batched in (
                (_torch.GRAD, transforms.grad_and_value),
                (_torch.VJP, transforms.vjp),
                (_torch.JVP, transforms.jvp),
            ):
                setattr(owner, name, _per_example(getattr(owner, name), batched))
            setattr(*_torch.VMAP, _ragged_aware(getattr(*_torch.VMAP)))
            SHARED.added = True


def _scope() -> Any:
    """The pass or tracer, if the user's function is what is running."""
    if torch.compiler.is_dynamo_compiling():
        tracer = SHARED.tracer
        return None if tracer is None or tracer.paused else tracer
    run = THREAD.run
    return None if run is None or run.depth or run.paused else run


def _per_example(stock: Callable[..., Any], batched: Callable[..., Any]) -> Callable[..., Any]:
    def transform(*args: Any, **kwargs: Any) -> Any:
        scope = _scope()
        return stock(*args, **kwargs) if scope is None else batched(scope, stock, *args, **kwargs)

    return transform


def _ragged_aware(stock: Callable[..., Any]) -> Callable[..., Any]:
    def vmap_impl(
        func: Any, in_dims: Any, out_dims: Any, randomness: str, chunk_size: Any, /,
        *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        if SHARED.take_over is not None:
            batched = SHARED.take_over(func, in_dims, out_dims, randomness, chunk_size, args)
            if batched is not None:
                return batched(*args, **kwargs)
        scope = _scope()
        if scope is not None and any(map(scope.varies, _torch.pytree.tree_leaves(args))):
            scope.apply(transforms.unbatched, "a dense vmap")
        return stock(func, in_dims, out_dims, randomness, chunk_size, *args, **kwargs)

    return vmap_impl
