"""Matrix products."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from nestvmap.batching.layout import to_fixed
from nestvmap.batching.registry import rule
from nestvmap.batching.signals import Decline
from nestvmap.batching.tensor import is_batched, wrap


@rule("matmul Tensor.__matmul__")
def matmul(input: Any, other: Tensor) -> Tensor:
    if is_batched(other) or other.ndim > 2 or not input.ndim:
        raise Decline("the second operand is not a shared matrix")
    x = to_fixed(input, [input.ndim - 1])
    return wrap(x.run, x.packed @ other, (*x.dims[:-1], *other.shape[1:]), x.axes)
