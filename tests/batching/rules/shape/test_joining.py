import torch
from layouts import ANY, check_layout, check_raises, each
from support import LENGTHS, OTHER, batch, check

TOKEN = torch.randn(1, 3, requires_grad=True)


@each(ANY, "dims")
@each(
    {
        "cat": lambda x: [torch.cat([x, x.narrow(d, 0, x.shape[d] // 2), -x], d) for d in range(3)],
        "stack": lambda x: [torch.stack([x, torch.ones(x.shape)], dim=d) for d in (0, 2, -1)],
        "named": lambda x: [f([x, x * 2]) for f in (torch.hstack, torch.vstack, torch.dstack)],
        "empty vector": lambda x: torch.concatenate([torch.empty(0).double(), x], axis=1),
    }
)
def test_joins(f, dims):
    check_layout(f, dims)


def test_shared_dense_and_ragged_parts():
    def f(x, y, z):
        return (
            torch.cat([TOKEN, x, z, y.long()]),
            torch.cat([z, TOKEN]),
            torch.stack([z[:1], TOKEN]),
        )

    check(f, batch(LENGTHS, 3), batch(OTHER, 3), torch.randn(7, 2, 3))


def test_vectors_and_scalars():
    def f(x, y):
        return (
            torch.stack([y[-1], torch.tensor(1), y[0].double()]),
            torch.hstack([x, y.sum()]),
            torch.column_stack([x, x[:, None], torch.arange(x.shape[0])]),
            torch.block_diag(x[None], y, y[:, None] * y, TOKEN, x[:, None].long()),
            torch.cartesian_prod(x, y),
            torch.combinations(y),
            torch.combinations(y, 3, with_replacement=True),
        )

    check(f, batch(LENGTHS), batch(OTHER))


@each(
    {
        "cat": lambda x, y: torch.cat([x, y], 1),
        "cat does not broadcast": lambda x, y: torch.cat([x, TOKEN], 1),
        "ranks": lambda x, y: torch.cat([x, y[0]]),
        "stack": lambda x, y: torch.stack([x, y]),
    }
)
def test_mismatches_raise(f):
    check_raises(f, batch((1, 2, 3), 3), batch((3, 2, 1), 3))
