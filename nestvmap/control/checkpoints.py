"""Activation checkpointing inside the function.

Torch's own checkpoint drops the packed tensors that autograd saves. When the backward pass asks for
them, it calls the user's code again on the same per-example values, so their pass is woken up.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nestvmap._compat import _torch
from nestvmap.batching.number import PYTHON
from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.signals import Rerun
from nestvmap.batching.state import THREAD, Fact
from nestvmap.control.inner import Inner
from nestvmap.interpreter.run import REWRITES, Run


def recomputing(run: Run, recompute: Callable[..., None]) -> Callable[..., None]:
    """Call as a checkpoint begins. Returns what to run in place of `recompute`."""
    if not torch.is_grad_enabled():
        return recompute
    in_grad_norm = run.rewrites is not REWRITES
    if isinstance(run, Inner) or in_grad_norm or _torch.saved_tensor_hook() is not None:
        run.leave_batch(Rerun(LoopOnly.SAVED_TENSOR_HOOK))
    if not run.plain:
        run.note(Fact.PINNED, Fact.CHECKPOINTS)
    streams = THREAD.streams and THREAD.streams.repeating()

    serve = PYTHON.lender.serve if PYTHON.lender else operator.call

    def in_pass(*args: Any, **kwargs: Any) -> None:
        with run.woken(streams and streams()):
            serve(lambda: recompute(*args, **kwargs))

    return recompute if run.plain else in_pass


def reentrant(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    """The reentrant form gives the same gradients, but none unless an argument requires them."""
    if not any(isinstance(x, Tensor) and x.requires_grad for x in args):
        with torch.no_grad():
            return function(*args)
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)
