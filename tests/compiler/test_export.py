"""torch.export in its default mode, which runs no Dynamo."""

import io
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

from nestvmap import Jagged, NestvmapError, jagged, vmap


class Net(nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f, self.layer = f, nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)

    def forward(self, values, offsets):
        out = vmap(lambda x: self.f(self.layer, x))(Jagged.from_offsets(values, offsets))
        return out.to_padded(size=9) if self.f is written else out


def inputs(*lengths):
    return torch.randn(sum(lengths), 4), torch.tensor([0, *lengths]).cumsum(0)


def written(layer, x):
    y = x.clone()
    y[0] = 1
    with torch.no_grad():
        y += x.amax(0)
    return y


FUNCTIONS = {
    "pool": lambda layer, x: layer.linear1(x).relu().mean(0),
    "transformer": lambda layer, x: layer(x),
    "sizes": lambda layer, x: torch.cat([x[1:], x]).cumsum(0) / x.shape[0] ** 0.5,
    "pairs": lambda layer, x: (x @ x.T).softmax(-1),
    "mask": lambda layer, x: x[x[:, 0] > -1].sum(0),
    "written": written,
    "python": lambda layer, x: x[: int(len(x) * 0.6)].sum(0) / math.sqrt(max(len(x), 3)),
}


@pytest.mark.parametrize("f", FUNCTIONS.values(), ids=FUNCTIONS)
def test_one_saved_program_takes_any_lengths(f):
    net, free, file = Net(f).eval(), {0: Dim.DYNAMIC}, io.BytesIO()
    torch.export.save(torch.export.export(net, inputs(5, 2, 4), dynamic_shapes=(free, free)), file)
    file.seek(0)
    program = torch.export.load(file).module()
    for given in (inputs(5, 2, 4), inputs(1, 9, 3, 6, 2)):
        assert_close(program(*given).unbind(), net(*given).unbind())


def test_a_branch_on_a_length_assumes_two_and_checks_it():
    net, free = Net(lambda layer, x: x.cumsum(0) if x.shape[0] > 1 else -x), {0: Dim.DYNAMIC}
    program = torch.export.export(net, inputs(5, 2, 4), dynamic_shapes=(free, free)).module()
    given = inputs(2, 9, 3, 6)
    assert_close(program(*given).unbind(), net(*given).unbind())
    with pytest.raises(RuntimeError, match="at least 2"):
        program(*inputs(3, 1, 4))
    with pytest.raises(NestvmapError, match="condition on a size"):
        torch.export.export(Net(lambda layer, x: x if len(x) > 3 else -x), inputs(5, 6, 4))


def test_what_no_graph_can_hold_is_refused():
    with pytest.raises(NestvmapError, match=r"could not be exported.*condition"):
        torch.export.export(Net(lambda layer, x: x if x.sum() > 0 else -x), inputs(5, 2, 4))
    with pytest.raises(NestvmapError, match=r"could not be exported.*torch\.func"):
        torch.export.export(Net(lambda layer, x: torch.func.grad(torch.sum)(x)), inputs(5, 2, 4))
    assert vmap(torch.sum)(jagged([[1], [2, 3]])).tolist() == [1, 5]


class Served(nn.Module):
    def forward(self, values, lengths):
        def f(x):
            heads = x.cumsum(0)[None]
            mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)[0]
            return mixed.sum(0) if len(x) > 1 else -mixed.sum(0)

        return vmap(f)(Jagged.from_lengths(values, lengths))


def test_a_program_decomposes_to_torchs_own_ops_and_keeps_its_checks_in_onnx():
    free = {0: Dim.DYNAMIC}
    example = torch.randn(9, 4), torch.tensor([2, 4, 3])
    program = torch.export.export(Served().eval(), example, dynamic_shapes=(free, free))
    assert "nestvmap.attention" in str(program.graph)
    served = torch.onnx.export(program, verbose=False)
    assert "ops.nestvmap" not in str(served.exported_program.graph)
    values, lengths = torch.randn(14, 4), torch.tensor([2, 7, 2, 3])
    assert_close(served(values, lengths)[0], Served()(values, lengths))
    for bad in ([2, 7], [1, 13]):
        with pytest.raises(Exception, match="out of data bounds"):
            served(values, torch.tensor(bad))
