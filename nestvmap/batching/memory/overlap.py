"""Whether two elements of some plain tensors may lie at one address."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from torch import Tensor

from nestvmap._compat import _torch


def overlap(tensors: Sequence[Tensor]) -> bool:
    spans = []
    for t in map(_torch.unwrapped, tensors):
        if t.numel():
            reach = 1
            for stride, size in sorted(zip(t.stride(), t.shape)):
                if size > 1 and stride < reach:
                    return True
                reach += (size - 1) * stride
            spans.append((t.data_ptr(), t.data_ptr() + reach * t.element_size()))
    spans.sort()
    return any(start < end for (_, end), (start, _) in itertools.pairwise(spans))
