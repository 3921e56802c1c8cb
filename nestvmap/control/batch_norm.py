"""BatchNorm in training, which writes to its running statistics.

With `batch_norm="example"` each example is normalised alone, and may update buffers of its own.
With "batch" all examples are normalised together, which is the one op in which they meet.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.layout import batched, to_fixed
from nestvmap.batching.memory import policy
from nestvmap.batching.signals import Decline
from nestvmap.batching.tensor import is_batched
from nestvmap.control.inner import Inner
from nestvmap.interpreter.run import REWRITES, Run


def batch_norm(
    run: Run,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if not training or input.ndim < 2:
        return NotImplemented
    if run.guard.together:
        return run.apply(_together, input, running_mean, running_var, weight, bias, momentum, eps)
    if (
        running_mean is None
        or running_var is None
        or not run.apply(_own, running_mean, running_var)
    ):
        return NotImplemented
    out = F.batch_norm(input, None, None, weight, bias, True, momentum, eps)
    with torch.no_grad():
        lines = input.detach().transpose(0, 1).flatten(1).to(running_mean.dtype)
        if input.numel() > 0:
            running_mean.lerp_(lines.mean(1), momentum)
            running_var.lerp_(lines.var(1), momentum)
    return out


def _own(run: Run, *buffers: Tensor) -> bool:
    return not run.plain and all(
        is_batched(run.own(x)) or policy.is_new(run.ledger.token, x) for x in buffers
    )


def _together(run: Run, input: Tensor, *others: Any) -> Any:
    if run.plain:
        return NotImplemented
    run.check_context(True)
    x, others = (
        batched(run.own(input)),
        tuple(run.own(t) if isinstance(t, Tensor) else t for t in others),
    )
    if isinstance(run, Inner) or not run.context.outermost or any(map(is_batched, others)):
        cause = "it is inside a branch or a torch.func transform, or has per-example parameters"
        raise run.recorder.fail(policy.needs_one_pass(cause))
    try:
        x = to_fixed(x, [1])
    except Decline:
        raise run.recorder.fail(
            policy.needs_one_pass("the examples differ in their channels")
        ) from None
    mean, var, weight, bias, momentum, eps = others
    run.guard.keep_statistics(mean, var)
    channels_last = x.packed.movedim(x.physical(1), -1)
    rows = channels_last.flatten(0, -2)
    if run.dropped and len(rows) == 1:  # torch would raise, and this pass cannot stand anyway
        return x.like(x.packed.clone())
    flat = F.batch_norm(rows, mean, var, weight, bias, True, momentum, eps)
    return x.like(flat.view(channels_last.shape).movedim(-1, x.physical(1)))


def count_batch(run: Run, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Let a BatchNorm module add to its `num_batches_tracked`, once for all examples."""
    if not run.guard.together or type(input) is not Tensor or input.dtype != torch.int64:
        return NotImplemented
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith("nestvmap."):
        frame = frame.f_back
    module = frame and frame.f_locals.get("self")
    if getattr(module, "num_batches_tracked", None) is not input:
        return NotImplemented
    with _torch.no_torch_function():
        run.guard.keep_statistics(input)
        return input.add_(*args, **kwargs)


REWRITES[F.batch_norm] = batch_norm
REWRITES[torch.batch_norm] = lambda run, x, weight, bias, mean, var, *options: batch_norm(
    run, x, mean, var, weight, bias, *options[:3]
)
REWRITES[Tensor.add_] = count_batch
