"""Aten ops, called directly and by an exported module, stay batched."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from nestvmap import vmap
from nestvmap.testing import assert_matches_loop

aten = torch.ops.aten
TABLE, KERNEL = torch.linspace(-1, 1, 20).view(5, 4), torch.linspace(-1, 1, 48).view(4, 4, 3)
MEAN, VAR, PLACES = TABLE[0], TABLE[4], torch.tensor([3, 0])
CALLS = {
    "packet": lambda x: aten.sum(aten.linear(x, TABLE), [0]),
    "alpha": lambda x: aten.sub.Scalar(x, 2, 3) + aten.rsub.Scalar(x, 2, 3),
    "numbers": lambda x: x.sum() * len(str(aten.add(1, 2))),
    "sizes": lambda x: aten.arange.default(aten.sym_size.int(x, 0)) + aten.sym_numel.default(x),
    "slice": lambda x: aten.slice.Tensor(aten.slice.Tensor(x, -1, 1), 0, 1, 2**63 - 1, 2),
    "list": lambda x: aten.split.Tensor(x, 2, 1) + aten.unbind.int(x, 1)[::-1],
    "index": lambda x: aten.index.Tensor(x, [None, PLACES]),
    "put": lambda x: aten.index_put.default(x, [None, PLACES], x[:, :2]),
    "in place": lambda x: aten.silu_.default(
        aten.mul_.Tensor(x + aten.copy.default(x, -x).detach() * 3, 2)
    ),
    "to": lambda x: aten._to_copy.default(x, dtype=torch.float64, layout=torch.strided).add_(1) + x,
    "embedding": lambda x: aten.embedding.default(TABLE, x.argmax(1)),
    "layer norm": lambda x: aten.native_layer_norm.default(x, [4], MEAN, None, 0.1),
    "group norm": lambda x: aten.native_group_norm.default(
        x.T[None].contiguous(), VAR, MEAN, 1, 4, len(x), 2, 0.1
    )[0],
    "batch norm": lambda x: aten.batch_norm.default(x, VAR, None, MEAN, VAR, False, 0.1, 0.2, True),
    "convolution": lambda x: aten.convolution.default(
        x.T[None], KERNEL, MEAN, [2], [1], [1], True, [1], 1
    ),
    "upsample": lambda x: aten.upsample_linear1d.vec(x.T[None], None, True, [2.0]),
    "loss": lambda x: aten.cross_entropy_loss.default(x, x.argmin(1), VAR, 2, 1, 0.1),
    "idle dropout": lambda x: aten.dropout.default(x, 0.5, False),
}


@pytest.mark.parametrize("f", CALLS.values(), ids=CALLS)
def test_an_op_uses_its_functions_rule(f):
    assert_matches_loop(f, [torch.randn(n, 4) for n in (3, 1, 6)])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layer = nn.Embedding(9, 4), nn.TransformerEncoderLayer(4, 2, 8)

    def forward(self, ids):
        x = self.layer(self.embed(ids) + torch.arange(ids.shape[0])[:, None])
        return F.conv1d(x.T, KERNEL, padding=1).float()[1:].softmax(1)


def test_an_exported_module_is_batched_and_draws_nothing_in_eval_mode():
    net, ids = Net().eval(), [torch.randint(9, (n,)) for n in (3, 2, 6)]
    program = torch.export.export(net, (ids[0],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    for options in ({"fallback": "error", "split": "error"}, {"chunk_size": 1}):
        assert_close(vmap(program.module(), **options)(ids).unbind(), tuple(map(net, ids)))


def test_dropout_that_is_on_draws_for_each_example():
    masks = vmap(lambda x: aten.dropout(x, 0.5, True), randomness="different")(torch.ones(2, 64))
    assert not masks[0].equal(masks[1])
