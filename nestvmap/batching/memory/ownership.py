"""When a write may go into a buffer itself, so that it costs only what it writes.

A buffer can be shared with the caller, other wrappers, results that were put
aside, or autograd. None of them has to say so: each holds a tensor, and torch counts the tensors
over a storage. A buffer that anything else holds is copied first, and the copy is then owned.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _storage, _torch
from nestvmap.batching.state import Pass
from nestvmap.batching.tensor import BatchedNested, packed_of


@dataclass
class Patch:
    """What a rule may return in place of the new value of a tensor that `takes_patch`."""

    write: Callable[[Tensor], Any]  # into a buffer of the tensor's shape; it must not signal
    contiguous: bool = False  # it needs such a buffer


def takes_patch(x: Tensor) -> bool:
    """Whether `x` is the target of the in-place op whose own rule is running, and may get one."""
    if type(x) is not BatchedNested:
        return False
    target, depth = x.run.notes.get("patched", (None, 0))
    return target is x and depth == x.run.depth


def patched(x: BatchedNested, patch: Patch) -> BatchedNested | Patch:
    """The patch itself if `x` takes one, and otherwise a copy of `x` that has had it."""
    if takes_patch(x):
        return patch
    layout = torch.contiguous_format if patch.contiguous else torch.preserve_format
    packed = x.packed.clone(memory_format=layout)
    patch.write(packed)
    return x.like(packed)


def unrecorded(target: BatchedNested, operands: Iterable[Any]) -> bool:
    """Whether a write to `target` from these operands concerns no derivative and no compiler.

    The others are made out of place. In the loop too, their backward copies the whole tensor.
    """
    if target.run.traced or _torch.functorch_active() or _torch.forward_mode_active():
        return False
    sources = operands if torch.is_grad_enabled() else ()
    return not any(isinstance(x, Tensor) and packed_of(x).requires_grad for x in (target, *sources))


def is_dense(packed: Tensor) -> bool:
    """Whether the buffer has no gaps or overlaps, with its rows outermost or innermost."""
    return packed.is_contiguous() or packed.movedim(0, -1).is_contiguous()


def own(root: BatchedNested, contiguous: bool) -> Tensor:
    """Make `root` the only user of a buffer. A dense one keeps its strides unless `contiguous`."""
    if not (root.packed.is_contiguous() if contiguous else is_dense(root.packed)):
        root.packed = root.packed.clone(memory_format=torch.contiguous_format)
        return root.packed
    # The old tensor object dies here unless something else has it, and then it counts as a user.
    root.packed = packed = root.packed.detach()
    frozen = packed.is_inference() and not torch.is_inference_mode_enabled()
    if frozen or type(packed) is not Tensor or not _storage.is_only_user(packed):
        root.packed = packed.clone()
    return root.packed


def numbered(run: Pass, count: int, device: torch.device) -> Tensor:
    """`arange(count)`, to read only. It is kept, or each write would cost a whole buffer."""
    if run.traced:
        return torch.arange(count, device=device)
    known = run.cache.get(("numbered", device))
    if known is None or len(known) < count:
        with _torch.lasting():
            known = run.cache["numbered", device] = torch.arange(count, device=device)
    return known[:count]
