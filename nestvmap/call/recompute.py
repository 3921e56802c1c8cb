"""A call inside a checkpoint, whose recomputation must save the very same tensors.

It would not after a first call that has set something up, as that takes more passes than later
ones. So a call keeps what autograd saves until it ends, and only then hands it to the checkpoint.
If the call was unlike the next, it hands over nothing, and neither does its recomputation.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch


class _Thread(threading.local):
    verdicts: Iterator[bool] = iter(())  # during a recomputation: which calls hand over


_THREAD = _Thread()


class _Saved:
    __slots__ = "handle", "tensor"

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self.handle: Any = None  # what the checkpoint gave for it


def repeatably(work: Callable[[], Any], is_typical: Callable[[], bool]) -> Any:
    """`work()`. Afterwards `is_typical()` says whether another call would go the same way."""
    if not torch.is_grad_enabled() or (checkpoint := _torch.checkpoint_around()) is None:
        return work()
    (pack, unpack, frame), saved = checkpoint, list[_Saved]()

    def keep(tensor: Tensor) -> _Saved:
        saved.append(_Saved(tensor))
        return saved[-1]

    keep.stands_for = pack  # type: ignore[attr-defined]
    give = lambda x: unpack(x.handle) if x.tensor is None else x.tensor
    with torch.autograd.graph.saved_tensors_hooks(keep, give):
        out = work()
    if frame is None:
        hands_over = next(_THREAD.verdicts, True)
    else:
        _verdicts_of(frame).append(hands_over := is_typical())
    for x in saved if hands_over else ():
        x.handle, x.tensor = pack(x.tensor), None
    saved.clear()
    return out


def _verdicts_of(frame: Any) -> list[bool]:
    if not hasattr(frame, "nestvmap_verdicts"):
        verdicts, recompute = list[bool](), frame.recompute_fn

        def with_verdicts(*args: Any, **kwargs: Any) -> None:
            before, _THREAD.verdicts = _THREAD.verdicts, iter(verdicts)
            try:
                recompute(*args, **kwargs)
            finally:
                _THREAD.verdicts = before

        frame.nestvmap_verdicts, frame.recompute_fn = verdicts, with_verdicts
    return frame.nestvmap_verdicts
