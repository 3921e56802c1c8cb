"""Modules inside the function that talk to other processes.

Ranks run the function different numbers of times, so a collective in it would hang. A DDP or FSDP
module therefore communicates as if the whole call were one forward: before its first use, and
after the results are known.
"""

from __future__ import annotations

import sys
import threading
import traceback
import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, distributed, nn

from nestvmap._compat import _parallel, _torch
from nestvmap.batching.state import THREAD
from nestvmap.errors import NestvmapError
from nestvmap.nested import Jagged
from nestvmap.python.state import objects, trees


def has_ranks() -> bool:
    return distributed.is_available() and distributed.is_initialized()


class Wrappers:
    """The DDP and FSDP modules that one call has used."""

    def __init__(self, fail: Callable[[Exception], Exception]) -> None:
        self._fail, self._thread = fail, threading.get_ident()
        self._open: dict[int, _parallel.Finish | None] = {}
        self._gradients: list[tuple[Tensor, Tensor | None]] = []
        self._meshes: list[Any] | None = []  # of the sharded ones; None once ranks have disagreed

    def around(self, call: Callable[[], Any]) -> Any:
        results = None
        try:
            with _parallel.before_forwards(self._before):
                try:
                    out = call()
                except Exception:
                    self._all_done()  # so that no rank waits to gather another layer with this one
                    raise
            if not self._all_done():
                raise _out_of_step("no more")
            if any(p.grad is not before for p, before in self._gradients):
                raise NestvmapError(
                    "The function calls backward through a DDP or FSDP module, so its gradients "
                    "would not be synchronised. Return the loss, and call backward outside vmap."
                )
            if not self._open:
                return out
            results = _tensors(out)
        finally:
            for finish in filter(None, reversed(self._open.values())):
                finish(results)
        return _with_tensors(out, dict(zip(map(id, _tensors(out)), results)))

    def _all_done(self) -> bool:
        return all(_all_say(mesh, "") for mesh in self._meshes or ())

    def _before(self, module: nn.Module) -> Any:
        """Open the module if it is a wrapper. Gives its FSDP state, if it has one."""
        if threading.get_ident() != self._thread:
            return None
        state = _parallel.sharded_state(module)
        if state is None and not isinstance(module, nn.parallel.DistributedDataParallel):
            if remedy := _cannot_work(module):
                raise self._fail(NestvmapError(
                    f"{type(module).__name__} cannot run inside vmap: it talks to the other ranks "
                    f"at every call, and they may run the function more or less often. {remedy}"
                ))  # fmt: skip
        elif (key := id(module if state is None else state)) not in self._open:
            with THREAD.watch.snapshot.overlooking(), _torch.no_torch_function():
                self._open[key] = self._start(module, state)
                self._gradients += [(p, p.grad) for p in module.parameters() if p.is_leaf]
        return state

    def _start(self, module: nn.Module, state: Any) -> _parallel.Finish | None:
        if state is None:
            if _in_checkpoint():
                raise self._fail(NestvmapError(
                    "The function checkpoints a DDP module, which would talk to the other ranks "
                    "each time it is recomputed. Put the checkpoint inside the module."
                ))  # fmt: skip
            return _parallel.open_replicated(module)
        if (shards := _parallel.shards_of(state)) is not None:
            mesh, name = shards  # ranks that gathered different layers would mix their weights
            if self._meshes is None or not _all_say(mesh, name):
                self._meshes = None
                raise self._fail(_out_of_step(f"a {type(module).__name__}"))
            if mesh not in self._meshes:
                self._meshes.append(mesh)
        return _parallel.open_sharded(state, module)


def _in_checkpoint() -> bool:
    """Whether the mapped function has begun a checkpoint that is still running."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is Wrappers.around.__code__:
            break
        if frame.f_globals is vars(torch.utils.checkpoint):
            return True
    return False


def _all_say(mesh: Any, text: str) -> bool:
    """Whether every rank of the mesh is here with the same text."""
    number = zlib.crc32(text.encode())
    with _torch.lasting():
        extremes = torch.tensor([number, -number], device=mesh.device_type)
        for group in mesh.get_all_groups():
            distributed.all_reduce(extremes, distributed.ReduceOp.MAX, group)
        return extremes.tolist() == [number, -number]


def _out_of_step(wanted: str) -> NestvmapError:
    return NestvmapError(
        f"The ranks do not use the same sharded layers in the same order inside vmap: this one "
        f"needs {wanted} next, and another does not, or has raised. Apply fully_shard to a module "
        "that holds all the branches and not to the layers within them, and call "
        "set_reduce_scatter_unused_params(True) on it."
    )


def _tensors(out: Any) -> list[Tensor]:
    leaves = trees.leaves_of(out, objects.can_open)
    buffers = (x.values() if isinstance(x, Jagged) else x for x in leaves)
    return [x for x in buffers if isinstance(x, Tensor) and x.requires_grad]


def _with_tensors(out: Any, new: dict[int, Tensor]) -> Any:
    """DDP may put the results behind an autograd node of its own."""
    if all(key == id(t) for key, t in new.items()):
        return out
    return _torch.pytree.tree_map(lambda x: _replaced(x, new, set()), out)


def _replaced(x: Any, new: dict[int, Tensor], seen: set[int]) -> Any:
    if id(x) not in seen and objects.can_open(type(x)) and trees.holds_values(x):
        seen.add(id(x))
        keys, values = objects.state(x)  # the call has made this object, so it may be changed
        objects.fill(x, keys, _torch.pytree.tree_map(lambda y: _replaced(y, new, seen), values))
    return new.get(id(x), x)


def _cannot_work(module: nn.Module) -> str | None:
    if isinstance(module, nn.SyncBatchNorm) and module.training:
        return "Apply it to the values() of a result, between two calls."
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel):
        return "Call vmap inside its forward, or shard with fully_shard."
    return None
