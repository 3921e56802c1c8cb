"""Unusual calls that torch accepts: a rule declines them with a reason, and does not crash."""

import pytest
import torch
import torch.nn.functional as F
from support import NON_EMPTY, batch, check

import nestvmap

ZERO = torch.tensor(0)
CALLS = {
    "a tensor for a number": lambda x, s: F.leaky_relu(x, s),
    "the same on a scalar": lambda x, s: F.leaky_relu(s, s),
    "the same by keyword": lambda x, s: torch.nan_to_num(x / 0, posinf=s.abs(), neginf=0),
    "a size for a number": lambda x, s: F.softplus(x, x.shape[0]),
    "a bound that Python compares": lambda x, s: F.hardtanh(x, -s.abs()),
    "a shared tensor for a number": lambda x, s: F.rrelu(x, 0, ZERO),
    "scatter on a scalar": lambda x, s: s.scatter(0, ZERO, 1.0),
    "index_copy on a scalar": lambda x, s: s.index_copy(0, ZERO, s * 2),
    "vecdot of scalars": lambda x, s: torch.linalg.vecdot(s, s),
    "mT of a scalar": lambda x, s: s.mT,
    "new with a keyword": lambda x, s: x.new(size=(0, 2)),
}


@pytest.mark.filterwarnings("ignore:Tensor.mT is deprecated")
@pytest.mark.parametrize("name", CALLS)
def test_declined(name):
    f, args = CALLS[name], (batch(NON_EMPTY, 2), batch())
    report = nestvmap.explain(f, randomness="different")(*args)
    assert "bug" not in {event.kind for event in report.events}
    check(f, *args, fallback="allow", randomness="different", gradients=False)
