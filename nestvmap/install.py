"""`install`: teach torch's own vmap to take ragged batches."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from nestvmap._compat import _torch
from nestvmap.control import hooks
from nestvmap.nested import Jagged
from nestvmap.python.state import trees
from nestvmap.transform import code_key, stock_vmap


class _Process:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.installs: tuple[Installation, ...] = ()
        self.lists: bool | None = None  # None: not installed


class _Thread(threading.local):
    def __init__(self) -> None:
        self.lists: bool | None = None


_PROCESS, _THIS = _Process(), _Thread()
_TRACKER = ModuleTracker()
# The functions that were last mapped inside a `with install()`, and its `lists`.
_IN_BLOCKS: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def _take_over(
    func: Any, in_dims: Any, out_dims: Any, randomness: str, chunk_size: Any, args: Any
) -> Callable[..., Any] | None:
    """Our vmap in place of torch's, if it is installed and these arguments are ragged."""
    lists = _PROCESS.lists if _THIS.lists is None else _THIS.lists
    if not torch.compiler.is_dynamo_compiling() and _ragged(args, in_dims, True):
        lists = _as_in_forward(code_key(func), lists)
    if lists is None or not _ragged(
        args, in_dims, lists and not _torch.is_torchs_own_mapping(func)
    ):
        return None
    return stock_vmap(func, in_dims, out_dims, randomness, chunk_size, lists)


def _as_in_forward(key: Any, lists: bool | None) -> bool | None:
    """A checkpoint repeats a call during backward, after the block or on autograd's thread."""
    if _TRACKER.is_bw:
        return _IN_BLOCKS.get(key, lists)
    if _THIS.lists is None:
        _IN_BLOCKS.pop(key, None)
    else:
        _IN_BLOCKS[key] = _THIS.lists
    return lists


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
    with _PROCESS.lock:
        _PROCESS.installs = change(_PROCESS.installs)
        _PROCESS.lists = _PROCESS.installs[-1].lists if _PROCESS.installs else None


def install(lists: bool = False) -> Installation:
    """Teach `torch.func.vmap` and `torch.vmap` to map over `Jagged` and nested tensors.

    With `lists`, a mapped list is a batch too, where torch takes it for a container. The effect is
    on the whole process; as a context manager, on this thread until the block ends.
    """
    hooks.SHARED.take_over = _take_over
    hooks.add()
    installation = Installation(bool(lists))
    _set_installs(lambda installs: (*installs[-255:], installation))
    return installation


def uninstall() -> None:
    """Give `torch.func.vmap` its own behaviour back."""
    _set_installs(lambda installs: ())
    _THIS.lists = None
    _IN_BLOCKS.clear()
