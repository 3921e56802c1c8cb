"""What the user's function may write to. Passes and the loop both ask here.

Memory that the call made is free to write. A mapped input belongs to its example, and the write
reaches the caller once. Anything else is shared, and only the loop may write to it.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _autograd, _torch
from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.registry import Op, name_of
from nestvmap.batching.signals import Rerun
from nestvmap.batching.state import THREAD, Pass
from nestvmap.batching.tensor import operands
from nestvmap.errors import MutationError, NestvmapError


def mark_new(token: object, result: Any, arguments: list[Any]) -> None:
    """Note the storages that an op on plain tensors has just made. NumPy's cannot be resized."""
    for t in (result,) if isinstance(result, Tensor) else operands((result,), []):
        storage = _torch.storage_of(t)
        if storage is not None and storage.resizable():
            for argument in arguments:
                if _torch.storage_of(argument) is storage:
                    break
            else:
                storage.nestvmap_origin = token


def memory_key(plain: Tensor) -> Any:
    """The tensor's storage or, as a sparse one has none, the tensor."""
    storage = _torch.storage_of(plain)
    return plain if storage is None else storage


def is_new(token: object, plain: Tensor) -> bool:
    """Whether an op made this memory in the pass or loop that `token` stands for."""
    return getattr(memory_key(plain), "nestvmap_origin", None) is token


def adopt(token: object, plain: Tensor) -> None:
    """Count this memory as new, although no op was seen to make it."""
    memory_key(plain).nestvmap_origin = token


def require_new(run: Pass, plain: Tensor, writer: str) -> None:
    """A pass writes to a plain tensor only if it made it. Only the loop can judge any other."""
    if not is_new(run.ledger.token, plain):
        run.abort(Rerun(LoopOnly.OUTSIDE_WRITE, writer, may_fail=True))


def autograd_may_refuse(target: Tensor, among_others: bool = False) -> bool:
    """Whether torch may object to a write, which depends on how the write or the view was made."""
    base = _torch.view_base(target)
    risky = target.is_leaf or (base is not None and (base.is_leaf or among_others))
    return (target.requires_grad and risky) or (
        target.is_inference() and not torch.is_inference_mode_enabled()
    )


def sets_up_lazy_module(targets: list[Tensor]) -> bool:
    """Whether a lazy module is making its parameters. As in the loop, that happens just once."""
    if not targets or not (THREAD.lazy or any(map(torch.nn.parameter.is_lazy, targets))):
        return False
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code is not _autograd.LAZY_SET_UP:
        frame = frame.f_back
    THREAD.lazy = frame is not None
    return THREAD.lazy


def needs_one_pass(cause: str) -> NestvmapError:
    return NestvmapError(
        f'batch_norm="batch" needs all examples in one pass, but {cause}. The running statistics '
        "have not changed. nestvmap.explain shows the cause if the model is in eval mode."
    )


def shared_write(op: Op, target: Tensor, line: Any) -> MutationError:
    hint = (
        ' This looks like BatchNorm in training. Pass batch_norm="batch" to normalise all examples '
        "together and update the statistics once, as an ordinary batch does. model.eval() also "
        "avoids the write, but normalises with the stored statistics, which gives other results."
        if name_of(op).endswith("batch_norm")
        else ' Only the loop can do that, which fallback="error" forbids. Return the value, '
        "map over the tensor, or clone it inside the function."
    )
    return MutationError(
        f"{line.file}:{line.number}: {name_of(op)} writes to a tensor of shape "
        f"{tuple(target.shape)} that comes from outside the vmap call and is not mapped, so every "
        f"example would write to it. The write was not made.{hint}"
    )
