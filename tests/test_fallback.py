"""Calls that our rules decline, and that torch's own batching rules must not accept instead."""

import torch
import torch.nn.functional as F
from layouts import check_raises, each

import nestvmap


@each(
    {
        "one_hot": lambda x: F.one_hot(x.long(), 9),
        "tril": lambda x: x.tril(),
        "expand": lambda x: x.expand(-1, -1),
        "logsumexp": lambda x: x[None].logsumexp(()),
        "searchsorted": lambda x: torch.searchsorted(x[0], 0.5),
        "slice_scatter": lambda x: x.slice_scatter(x[:2], 0, 1, 2),
        "linspace": lambda x: torch.linspace(0, x[0] * 50, 3, dtype=torch.uint8),
    }
)
def test_bad_calls_raise(f):
    xs = torch.arange(12.0).view(3, 4)
    check_raises(f, xs)
    check_raises(f, nestvmap.jagged(list(xs), ragged_dims=(1,)))
