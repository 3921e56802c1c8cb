import torch
from layouts import ANY, check_layout, check_raises, each
from support import LENGTHS, OTHER, batch, check


@each(ANY, "dims")
@each(
    {
        "triangles": lambda x: (x.tril(), x.triu(1), x.clone().tril_(diagonal=1 - x.shape[0])),
        "diagonal": lambda x: (
            x.diagonal(),
            x.diagonal(-1, 2, 0),
            x.diagonal(x.shape[0] - 2, 1, 2),
        ),
        "embed": lambda x: (x.diag_embed(), torch.diag_embed(x, -1, 2, 0)),
        "scatter": lambda x: x.diagonal_scatter(torch.linalg.diagonal(x, offset=1) * 2, 1, 1, 2),
    }
)
def test_in_any_layout(f, dims):
    check_layout(f, dims)


def test_matrices():
    def f(x, v):
        y = x.clone()
        y.diagonal(1).add_(1)
        filled = x.clone().fill_diagonal_(x.shape[0]), x.clone().fill_diagonal_(0, wrap=True)
        cube = (v[:, None, None] * v[:, None] * v).fill_diagonal_(2)
        return y, filled, cube, x.diag(-1), v.diag(), torch.diagflat(v[None], 1)

    check(f, batch(LENGTHS, OTHER), batch(OTHER))


def test_factories():
    def f(x):
        n, m = x.shape
        return (
            torch.eye(n),
            torch.eye(n, m, dtype=torch.bool),
            torch.eye(2, m),
            torch.triu_indices(n, n, offset=1),
            torch.tril_indices(m, n, -1, dtype=torch.int32),
        )

    check(f, batch(LENGTHS, OTHER))


def test_filling_a_box_that_is_no_cube_raises():
    check_raises(lambda x: x.clone().fill_diagonal_(0), batch(2, 2, (2, 3)))
