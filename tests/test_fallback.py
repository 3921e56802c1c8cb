"""Calls that our rules decline, and that torch's own batching rules must not accept instead."""

import threading

import pytest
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


def test_a_loop_inside_torchs_own_vmap_is_a_fallback(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    f, xs = lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 255), torch.rand(9, 4)
    (event,) = nestvmap.explain(f)(xs).fallbacks
    assert "example by example" in event.reason
    with pytest.warns(UserWarning, match="performance drop"):  # torch's switch is back on
        torch.testing.assert_close(nestvmap.vmap(f, fallback="allow")(xs), torch.vmap(f)(xs))
