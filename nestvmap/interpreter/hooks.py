"""The hooks into torch.func, and `install`.

Importing nestvmap patches nothing. The hooks go in once, on first use, and stay: adding and
removing them per call would not be safe across threads. They pass straight through unless this
thread is inside a vmap call or `install` applies.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.state import THREAD
from nestvmap.call import trees
from nestvmap.interpreter import transforms
from nestvmap.nested import Jagged


class _Shared:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.added = self.dynamo_added = False
        self.tracer: Any = None  # set only while Dynamo traces a call
        self.installs: tuple[Installation, ...] = ()
        self.lists: bool | None = None  # None: not installed
        self.ragged_vmap: Any = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.lists: bool | None = None


SHARED, _THIS = _Shared(), _Thread()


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
        lists = SHARED.lists if _THIS.lists is None else _THIS.lists
        if lists is not None and _ragged(
            args, in_dims, lists and not _torch.is_torchs_own_mapping(func)
        ):
            batched = SHARED.ragged_vmap(func, in_dims, out_dims, randomness, chunk_size, lists)
            return batched(*args, **kwargs)
        scope = _scope()
        if scope is not None and any(map(scope.varies, _torch.pytree.tree_leaves(args))):
            scope.apply(transforms.unbatched, "a dense vmap is not batched inside a ragged one")
        return stock(func, in_dims, out_dims, randomness, chunk_size, *args, **kwargs)

    return vmap_impl


def _ragged(value: Any, dims: Any, lists: bool) -> bool:
    """Whether something ragged is mapped. Malformed `dims` are left for the callee to refuse."""
    if dims is None:
        return False
    if isinstance(value, Tensor):
        return value.is_nested
    if isinstance(value, Jagged) or (lists and isinstance(value, list) and isinstance(dims, int)):
        return True
    node = trees.open_node(value)
    if node is None:
        return False
    given = trees.open_node(dims)
    by_key = {} if given is None else dict(zip(given.keys, given.children))
    return any(
        _ragged(child, dims if given is None else by_key.get(key), lists)
        for key, child in zip(node.keys, node.children)
    )


class Installation:
    """What `install` returns. Entering it narrows the installation to this thread and block."""

    def __init__(self, lists: bool) -> None:
        self.lists = lists
        self._outer: list[bool | None] = []

    def __enter__(self) -> None:
        _set_installs(lambda installs: tuple(i for i in installs if i is not self))
        self._outer.append(_THIS.lists)
        _THIS.lists = self.lists

    def __exit__(self, *exception: object) -> None:
        _THIS.lists = self._outer.pop()


def _set_installs(change: Callable[[tuple[Installation, ...]], tuple[Installation, ...]]) -> None:
    with SHARED.lock:
        SHARED.installs = change(SHARED.installs)
        SHARED.lists = SHARED.installs[-1].lists if SHARED.installs else None


def install(lists: bool = False) -> Installation:
    """Teach `torch.func.vmap` and `torch.vmap` to map over `Jagged` and nested tensors.

    With `lists`, a mapped list is a batch too, where torch takes it for a container. The effect is
    on the whole process; as a context manager, on this thread until the block ends.
    """
    from nestvmap.transform import stock_vmap  # which needs this module's hooks

    SHARED.ragged_vmap = stock_vmap
    add()
    installation = Installation(bool(lists))
    _set_installs(lambda installs: (*installs[-255:], installation))
    return installation


def uninstall() -> None:
    """Give `torch.func.vmap` its own behaviour back."""
    _set_installs(lambda installs: ())
    _THIS.lists = None
