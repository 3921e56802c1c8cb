import torch
from layouts import ANY, check_layout, check_raises, each, numbered
from support import LENGTHS, batch, check


@each(ANY, "dims")
@each(
    {
        "nonzero": lambda x: (x.relu().nonzero(), torch.argwhere(x > 0), torch.where(x < 0)),
        "static": lambda x: [(x > 0).nonzero_static(size=n) for n in (0, 3, x.shape[0])],
        "filled": lambda x: torch.nonzero_static(torch.eye(2), size=x.shape[0], fill_value=7),
        "static scalar": lambda x: (x.sum() > 0).nonzero_static(size=2),
        "scalar": lambda x: ((x.sum() > 0).nonzero(), (x.sum() > 0).nonzero(as_tuple=True)),
        "unravel": lambda x: torch.unravel_index(torch.arange(3), (2, x.shape[0] + 1, 2)),
        "select": lambda x: (x.masked_select(x > 0), torch.masked_select(x, x.sum(0) > 0)),
        "scatter": lambda x: x.masked_scatter(x.sum(0) > 0, x.mT * 2),
        "scatter in place": lambda x: x.clone().masked_scatter_(x > 0, numbered(torch.ones(500))),
    }
)
def test_mask_ops(f, dims):
    check_layout(f, dims)


def test_a_shared_input():
    table = torch.randn(2, 3, requires_grad=True)
    check(table.masked_select, batch(LENGTHS, 1, 3, dtype=torch.bool))


def test_too_short_a_source_raises():
    check_raises(lambda x: x.masked_scatter(x == x, x[1:]), batch(LENGTHS))
