import pytest
import torch
from support import LENGTHS, NON_EMPTY, OTHER, batch, check

import nestvmap

SHAPES = {
    "first": (LENGTHS, 2, 6),
    "middle": (2, LENGTHS, 6),
    "last": (2, 6, LENGTHS),
    "two": (LENGTHS, 2, OTHER),
    "square": (4, NON_EMPTY, NON_EMPTY),
    "dense": (2, 3, 4),
}
PROGRAMS = {
    "permute": lambda x: (x.permute(2, 0, 1), x.mT, x.transpose(0, 1), x.movedim(0, -1)),
    "unsqueeze": lambda x: x.unsqueeze(1).unsqueeze(-1).squeeze(1),
    "expand": lambda x: x.unsqueeze(1).expand(2, -1, x.shape[2], -1, -1),
    "flatten": lambda x: (x.flatten(), x.flatten(1), x.flatten(0, 1), x.mT.flatten()),
    "swap sizes": lambda x: x.reshape(x.shape[2], x.shape[0], x.shape[1]),
    "halves": lambda x: (x.reshape(2, x.numel() // 2), x.reshape(x.numel() // 2, 2)),
    "round trip": lambda x: x.flatten().view(x.shape) * x,
    "unflatten": lambda x: x.flatten(1).unflatten(1, x.shape[1:]),
    "view_as": lambda x: x.permute(1, 0, 2).reshape_as(x),
    "at least": lambda x: torch.atleast_3d(x.flatten()),
    "meshgrid": lambda x: torch.meshgrid(x.flatten(), torch.ones(3), indexing="xy"),
    "complex": lambda x: torch.view_as_real(torch.complex(x, -x).mH.resolve_conj()),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_views(name, shape):
    check(PROGRAMS[name], batch(*SHAPES[shape]))


def test_inferred_size_is_fixed_when_the_ragged_size_is_named():
    out = nestvmap.vmap(lambda x: x.reshape(x.shape[0], -1))(batch(NON_EMPTY, 2, 3))
    assert out.ragged_dims == (1,)
    assert out.shape[2] == 6


def test_inferred_size_of_an_empty_example_is_an_error_as_in_the_loop():
    with pytest.raises(nestvmap.RaggedShapeError, match="example 0"):
        nestvmap.vmap(lambda x: x.reshape(x.shape[0], -1))(batch(LENGTHS, 2))


def test_squeeze_of_a_dim_that_is_sometimes_one_splits():
    check(lambda x: x.squeeze().flatten() * x.squeeze().ndim, batch(LENGTHS, 2), split="allow")


def test_shared_tensor_takes_a_ragged_shape():
    w = torch.randn(3, requires_grad=True)
    check(lambda x: w.expand(x.shape[0], 3) + w.expand_as(x), batch(LENGTHS, 3))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.new(x),
        lambda x: torch.cartesian_prod(x[0]),
        lambda x: torch.ops.aten.slice(x, 0, 1),
    ],
)
def test_torchs_own_rule_keeps_a_view_a_view(view):
    def f(x):
        y = view(x)
        x.add_(1)
        before = y.clone()
        y.mul_(2)
        return before, x * 1

    xs = torch.randn(4, 3, 2)
    for given in (xs, nestvmap.jagged(list(xs), ragged_dims=(2,))):
        check(f, given, fallback="allow", gradients=False)
