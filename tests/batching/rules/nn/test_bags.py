import pytest
import torch
import torch.nn.functional as F
from support import LENGTHS, NON_EMPTY, OTHER, batch, check

import nestvmap


def ids(*shape):
    return batch(*shape, dtype=torch.int64)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding_idx", [None, -2])
@pytest.mark.parametrize("own_table", [False, True])
def test_modes(mode, padding_idx, own_table):
    shared = torch.randn(5, 3, requires_grad=True)
    lines = ids(LENGTHS)
    cuts = [torch.randint(n + 1, (k,)).sort().values for n, k in zip(LENGTHS, OTHER)]
    cuts = [cut - cut[0] for cut in cuts]
    closed = [torch.cat([cut, torch.tensor([n])]) for cut, n in zip(cuts, LENGTHS)]

    def f(table, line, cut, closed, wide, tall):
        def bag(x, offsets=None, **options):
            weight = table if own_table else shared
            return F.embedding_bag(
                x, weight, offsets, mode=mode, padding_idx=padding_idx, **options
            )

        return (
            bag(line, torch.tensor([0])),
            bag(line, cut),
            bag(line, closed, include_last_offset=True),
            bag(wide),
            bag(wide.T),
            bag(tall),
        )

    check(f, batch(5, 3), lines, cuts, closed, ids(2, NON_EMPTY), ids(OTHER, NON_EMPTY))


def test_per_sample_weights():
    bag = torch.nn.EmbeddingBag(5, 3, mode="sum")
    check(lambda x, w: bag(x, torch.tensor([0]), w), ids(LENGTHS), batch(LENGTHS))
    check(lambda x, w: bag(x, per_sample_weights=w.T), ids(2, OTHER), batch(OTHER, 2))


def test_an_offset_beyond_its_own_example_raises():
    bag = torch.nn.EmbeddingBag(5, 3)
    with pytest.raises(RuntimeError, match="offsets"):
        nestvmap.vmap(lambda x: bag(x, torch.tensor([0, 3])))(ids((2, 9)))
