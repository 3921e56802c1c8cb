"""What users can do to the tensors behind a batch, and lengths too large to add up."""

import copy

import pytest
import torch
from nested.batches import assert_holds, sequences
from torch.utils import _pytree as pytree

from nestvmap import Jagged, RaggedShapeError, jagged, vmap

CHANGES = {
    "unsqueeze_": lambda t: t.unsqueeze_(0),
    "t_": lambda t: t.t_(),
    "resize_": lambda t: t.resize_(2, 4),
    "set_": lambda t: t.set_(t.new_ones(3)),
    "data": lambda t: setattr(t, "data", t[:1].clone()),
    "storage": lambda t: t.untyped_storage().resize_(8),
}
USES = [
    vmap(lambda x: x.softmax(0)), Jagged.to_padded, Jagged.unbind, Jagged.to_nested, Jagged.sum,
    lambda b: b[1], lambda b: b[[1, 0]], lambda b: b.to(torch.float16), lambda b: b + 1,
    lambda b: Jagged.cat([b, b]), copy.copy, copy.deepcopy, pytree.tree_leaves,
]  # fmt: skip


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_buffer_is_refused(change):
    batch = jagged(sequences([3, 5], 4))
    change(batch.values())
    for use in USES:
        with pytest.raises(RaggedShapeError, match="changed in place"):
            use(batch)


def test_a_graph_notices_it_too():
    torch.compiler.reset()
    f = torch.compile(vmap(lambda x: x.softmax(0)), backend="eager")
    batch = jagged(sequences([3, 5], 4))
    f(batch)
    batch.values().resize_(6, 4)
    with pytest.raises(RaggedShapeError, match="changed in place"):
        f(batch)


def test_the_callers_own_tensors_stay_the_callers():
    xs = sequences([3, 5], 4)
    values, offsets, lengths = torch.cat(xs), torch.tensor([0, 3, 8]), torch.tensor([3, 5])
    batches = Jagged.from_offsets(values, offsets), Jagged.from_lengths(values, lengths)
    values.unsqueeze_(0)
    for numbers in (offsets, lengths, batches[0].offsets(), batches[1].lengths()):
        numbers.fill_(10**6)
    for batch in batches:
        assert_holds(vmap(torch.clone)(batch), xs)


def test_backward_reads_the_values_of_the_forward():
    batch = jagged(sequences([300, 500], 4)).requires_grad_()
    want = torch.cat([x.softmax(0) for x in batch])
    out = vmap(lambda x: x.logsumexp(0))(batch)
    seen = []
    batch.values().register_hook(seen.append)
    batch.values().data = torch.zeros(1, 4, dtype=batch.dtype)
    with pytest.raises(RuntimeError, match="shape"):  # torch's, as it stores the gradient
        out.sum().backward()
    torch.testing.assert_close(seen[0], want)


@pytest.mark.parametrize(
    "build",
    [
        lambda rows: Jagged.from_lengths(rows, [len(rows)] * 5),
        lambda rows: Jagged.from_lengths(rows, [len(rows)])[[0] * 4],
        lambda rows: Jagged.cat([Jagged.from_lengths(rows, [len(rows)])] * 4),
        lambda rows: jagged([rows] * 4 + [rows[:1]]),
    ],
)
def test_lengths_whose_sum_wraps(build):
    with pytest.raises(RaggedShapeError, match="add up to"):
        build(torch.empty(2**62, 0))
