"""Stock torch.func.vmap after `install`, and vmaps inside vmaps."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import NON_EMPTY, batch
from torch.func import jacfwd, jacrev
from torch.func import vmap as imported_early
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nestvmap
from nestvmap import MultiLevelError

CONTAINERS = {
    "Jagged": nestvmap.jagged,
    "jagged layout": lambda xs: torch.nested.nested_tensor(xs, layout=torch.jagged),
    "strided layout": torch.nested.nested_tensor,
}


@pytest.fixture(autouse=True)
def _uninstalled():
    yield
    nestvmap.uninstall()


def lists_are_batches():
    return torch.vmap(lambda x: torch.tensor(isinstance(x, list)))([torch.ones(1)]).item() is False


@pytest.mark.parametrize("stock", [imported_early, torch.vmap])
@pytest.mark.parametrize("kind", CONTAINERS)
def test_stock_vmap_takes_ragged_batches(kind, stock):
    def f(x, y, dense, shared):
        assert not x.is_nested and x.dim() == 2 and x.size(1) == 3
        return (
            x.sin() * dense + shared, x @ y, torch.cat([x, x]), torch.cat([x, x], 1),
            torch.full((x.shape[0],), x.numel()),
        )  # fmt: skip

    xs, ys, dense, shared = batch((2, 4), 3), batch(3, (5, 1)), torch.randn(2, 3), torch.randn(3)
    nestvmap.install()
    out = stock(f, (0, 0, 0, None))(CONTAINERS[kind](xs), CONTAINERS[kind](ys), dense, shared)
    want = zip(*(f(*example, shared) for example in zip(xs, ys, dense)))
    assert_close([column.unbind() for column in out], list(want))


def test_lists_and_uninstall():
    nestvmap.install()
    assert not lists_are_batches()
    for _ in range(2):
        nestvmap.install(lists=True)
    assert lists_are_batches()
    xs = batch(NON_EMPTY, 2)
    assert_close(torch.vmap(torch.sum)(xs), torch.stack([x.sum() for x in xs]))
    nestvmap.uninstall()
    assert not lists_are_batches()


def test_a_list_beside_a_ragged_batch_keeps_torchs_meaning():
    xs, pair = batch((1, 2)), [torch.tensor([1.0, 2.0]), torch.tensor([10.0, 20.0])]
    with nestvmap.install():
        out = torch.vmap(lambda x, pair: pair[0] + pair[1])(nestvmap.jagged(xs), pair)
    assert out.tolist() == [11, 22]


def test_the_context_manager_applies_to_its_own_thread():
    with ThreadPoolExecutor(1) as other:
        with nestvmap.install(lists=True):
            assert lists_are_batches() and not other.submit(lists_are_batches).result()
        assert not lists_are_batches()
        nestvmap.install(lists=True)
        with nestvmap.install():
            assert not lists_are_batches() and other.submit(lists_are_batches).result()
        assert lists_are_batches()


@pytest.mark.parametrize("jacobian", [jacrev, jacfwd])
def test_torchs_own_lists_are_left_alone(jacobian):
    f, xs = (lambda xs: [xs[0].sin(), xs[1].sum()]), batch((2, 3))
    want = jacobian(f)(xs)
    with nestvmap.install(lists=True):
        assert_close(jacobian(f)(xs), want)


def test_ragged_inside_ragged():
    def inner(x):
        return x.sum()

    nested = [batch((1, 2)), batch((3, 4))]
    want = torch.stack([torch.stack([x.sum() for x in xs]) for xs in nested])
    with nestvmap.install(lists=True):
        assert_close(torch.vmap(torch.vmap(inner))(nested), want)


def test_ragged_inside_dense():
    xs = batch(NON_EMPTY)
    with pytest.raises(MultiLevelError, match="a dense vmap"):
        torch.vmap(lambda w: nestvmap.vmap(lambda x: (x * w).sum())(xs))(torch.ones(3))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_as_in_the_block(reentrant):
    def f(values):
        return torch.vmap(lambda x: x.sin().sum(0))(list(values.split([2, 3])))

    values = torch.randn(5, 2, requires_grad=True)
    with nestvmap.install(lists=True):
        out = checkpoint(f, values, use_reentrant=reentrant)
    with ThreadPoolExecutor(1) as other:
        other.submit(out.sum().backward).result()
    assert_close(values.grad, values.detach().cos())
    assert not lists_are_batches()
