import pytest
import torch
import torch.nn.functional as F
from layouts import FILLED, check_layout, check_raises, each, numbered, places
from support import LENGTHS, NON_EMPTY, OTHER, batch, check, check_compiled

import nestvmap

TABLE = torch.randn(5, 3, requires_grad=True)


def resized(x, d, k):
    return (*x.shape[:d], k, *x.shape[d + 1 :])


def elements(x, d, k):
    index = places(x.shape[d], *resized(x, d, k))
    src = x.gather(d, index) + numbered(index)
    return (
        x.gather(d, index[:1, :, 1:]),
        x.take_along_dim(index[:1] - 1, d),
        x.scatter(d, index, src),
        x.scatter(dim=d, index=index[1:], value=k),
        x.clone().scatter_add_(d, index[:, :1], src.detach()),
        x.nan_to_num().scatter_reduce(d, index, src.nan_to_num(), "amax", include_self=False),
    )


def slices(x, d, k):
    index = places(x.shape[d], k)
    source = x.index_select(d, index) + numbered(torch.empty(resized(x, d, k)))
    return (
        x.index_add(d, index, source, alpha=k),
        x.clone().index_copy_(d, index[:1], source.narrow(d, 0, 1)),
        x.index_reduce(d, index, source, "mean"),
        x.index_fill(d, index - 1, 2.0),
        x.index_fill(d, index[0], x.nansum()),
    )


@pytest.mark.filterwarnings("ignore:index_reduce")
@each(FILLED, "dims")
@pytest.mark.parametrize("d", [0, 2])
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("f", [elements, slices])
def test_along_a_dim(f, ragged, d, dims):
    check_layout(lambda x: f(x, d, x.numel() % 5 + 1 if ragged else 3), dims)


@each(FILLED, "dims")
def test_flat_and_view_forms(dims):
    def f(x):
        index = places(x.numel(), x.shape[0], 2) - 1
        return (
            x.take(index),
            x.flatten().gather(0, index[0, 0] + 1),
            x.contiguous().take_along_dim(index + 1),
            x.contiguous().put(index, x.take(index).flatten(), accumulate=True),
            x.select_scatter(x[..., 0] * 2, 2, -1),
            x.slice_scatter(x[1::2] * 2, 0, 1, step=2),
        )

    check_layout(f, dims)


def test_shared_operands():
    def f(i, x):
        rows = i[:, None].expand(-1, 3)
        return (
            TABLE.gather(0, rows),
            TABLE.index_select(0, i),
            TABLE.take(i),
            TABLE.scatter_add(0, rows, x),
            TABLE.index_add(0, i, x),
            torch.zeros(5, 3).index_add_(0, i, x),
            x.scatter_add(0, rows * 0, x),
        )

    check(f, batch(LENGTHS, dtype=torch.int64), batch(LENGTHS, 3))


def test_one_hot():
    def f(i):
        return F.one_hot(i, 5), F.one_hot(i), F.one_hot(i, num_classes=i.shape[0] + 4)

    check(f, batch(NON_EMPTY, 2, dtype=torch.int64))


ONE, BACK = torch.tensor([1]), torch.tensor([-1])


@each(
    {
        "gather": lambda x: x.gather(0, ONE),
        "gather backwards": lambda x: x.gather(0, BACK),
        "gather a larger index": lambda x: x[:, None].gather(1, torch.zeros(2, 1, dtype=int)),
        "scatter": lambda x: x.scatter(0, ONE, 1.0),
        "scatter a short source": lambda x: x.scatter(0, torch.zeros(2, dtype=int), x),
        "index_select": lambda x: x.index_select(0, ONE),
        "index_select backwards": lambda x: x.index_select(0, BACK),
        "index_add": lambda x: x.index_add(0, ONE, x[:1]),
        "index_add a long source": lambda x: x.index_add(0, ONE - 1, x),
        "index_fill": lambda x: x.index_fill(0, ONE, 0),
        "take": lambda x: x.take(ONE),
        "slice_scatter": lambda x: x.slice_scatter(x[:1]),
        "one_hot": lambda x: F.one_hot(ONE, x.shape[0]),
    }
)
def test_leaving_an_example_raises(f):
    check_raises(f, batch((2, 1, 3)))


def test_compiled():
    def f(x, i):
        rows = i[:, None].expand(-1, 2)
        sent = x.index_select(0, i) + x.gather(0, rows)
        return x.index_add(0, i, sent), torch.zeros_like(x).scatter_add(0, rows, sent)

    check_compiled(
        f, batch(NON_EMPTY, 2), [torch.randint(n, (m,)) for n, m in zip(NON_EMPTY, OTHER)]
    )


def test_take_along_dim_wraps_any_index():
    shared = torch.tensor([[-7, 0], [30, -1]])
    check(
        lambda x: (x.take_along_dim(shared, 0), x.T.take_along_dim(shared, 1)), batch(NON_EMPTY, 2)
    )


def edges_of(lengths):
    return [torch.randint(max(n, 1), (2, 3 * n)) for n in lengths]


def passed(x, edges):
    sent = x.index_select(0, edges[0]) * x[edges[1]]
    return torch.zeros_like(x).scatter_add_(0, edges[1][:, None].expand_as(sent), sent)


def test_an_index_that_is_used_again():
    def f(x, edges):
        own = edges.clone()
        before = passed(x.detach(), own)
        own[0] //= 2
        own.mul_(own > 1)
        return before, passed(x, own), passed(torch.cat([x, x]), own), passed(x, edges)

    def splits(x, edges):
        y = passed(x, edges)
        return passed(y if x.shape[0] < 4 else -y, edges)

    check(f, batch(LENGTHS, 3), edges_of(LENGTHS))
    check(splits, batch(LENGTHS, 3), edges_of(LENGTHS), split="allow")


def test_an_index_that_fits_one_tensor_and_not_the_next():
    f = lambda x, index: x[index] + x[1:][index]
    with pytest.raises(IndexError):
        nestvmap.vmap(f)(batch((3, 4)), [torch.tensor([2]), torch.tensor([0, 1])])
