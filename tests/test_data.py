import collections
import functools
import itertools

import numpy as np
import pytest
import torch
from nested.batches import assert_holds, examples, sequences
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

from nestvmap import RaggedShapeError
from nestvmap.data import TokenBudgetSampler, collate

Pair = collections.namedtuple("Pair", "x y")


def test_collate_keeps_the_structure():
    xs = sequences([2, 0, 3], 4)
    assert_holds(collate(xs), xs)
    samples = [
        {"pair": Pair(x, i), "ids": [7] * len(x), "more": [np.ones(2), i / 2], "text": "a" * i}
        for i, x in enumerate(xs)
    ]
    batch = collate(samples)
    assert_holds(batch["pair"].x, xs)
    assert batch["pair"].y.tolist() == [0, 1, 2]
    assert_holds(batch["ids"], [torch.full((len(x),), 7) for x in xs])
    assert torch.equal(batch["more"][0], torch.ones(3, 2).double())
    assert batch["more"][1].tolist() == [0, 0.5, 1]
    assert batch["text"] == ["", "a", "aa"]
    assert collate([[], ["a"], ["b", "c"]]) == [[], ["a"], ["b", "c"]]
    assert collate([1, 2**24 + 0.5]).tolist() == [1, 2**24 + 0.5]


def test_declared_dims_stay_ragged_when_lengths_coincide():
    x, label = torch.ones(3, 4, 5), torch.tensor(1)
    a, b, c = collate([(x, x, label)] * 2, ((2, 3), None, None))
    assert (a.ragged_dims, b.shape, c.shape) == ((2, 3), (2, 3, 4, 5), (2,))
    a, b, c = collate([(x, label, 5)], 1)
    assert (a.ragged_dims, b.shape, c.shape) == ((1,), (1,), (1,))
    batch = collate([{"a": x, "b": (x, x)}], (2, 3))
    assert batch["a"].ragged_dims == batch["b"][1].ragged_dims == (2, 3)
    batch = collate([{"a": x, "b": (x, x)}], {"b": (1, 2)})
    assert batch["a"].shape == (1, 3, 4, 5)
    assert [field.ragged_dims for field in batch["b"]] == [(1,), (2,)]


@pytest.mark.parametrize(
    ("samples", "ragged_dims", "message"),
    [
        ([], None, "is empty"),
        ([{"a": 1}, {"b": 1}], None, r"example 1 holds a dict with keys \['b'\]"),
        ([(1, 2), (1,)], None, "example 1 holds a tuple of 1"),
        ([{"a": 1}, {"a": None}], None, r"samples\['a'\].* example 1 holds a NoneType"),
        ([(x,) for x in examples([(2,), (2, 3)])], None, r"samples\[0\]` mixes ranks: example 1"),
        ([{"a": [1]}], {"b": 1}, r"has entries \['b'\]"),
        ([([1], [2])], (1,), "holds a tuple of 2"),
        ([([1], 2)], (1, 1), r"samples\[1\]` has `ragged_dims` 1, but holds a int"),
    ],
)
def test_bad_samples(samples, ragged_dims, message):
    with pytest.raises(RaggedShapeError, match=message):
        collate(samples, ragged_dims)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers(start):
    xs = sequences([3, 1, 0, 4, 4, 2, 8], 2)
    sampler = TokenBudgetSampler([len(x) for x in xs], 8)
    loader = DataLoader(
        [{"x": x, "index": i} for i, x in enumerate(xs)],
        batch_sampler=sampler,
        collate_fn=functools.partial(collate, ragged_dims=1),
        num_workers=1,
        multiprocessing_context=start,
    )
    for batch, index in zip(loader, sampler, strict=True):
        assert batch["index"].tolist() == index
        assert_holds(batch["x"], [xs[i] for i in index])


def test_the_loader_pins_the_values(monkeypatch):
    pinned = []  # real pinning needs an accelerator
    monkeypatch.setattr(
        torch.Tensor, "pin_memory", lambda x: pinned.append(x.clone()) or pinned[-1]
    )
    xs = sequences([1, 2], 3)
    batch = pin_memory(collate([{"x": x} for x in xs]))["x"]
    assert batch.values() is pinned[0]
    assert_holds(batch, xs)


def steps(lengths, budget, ranks, epoch=0, **options):
    samplers = [
        TokenBudgetSampler(lengths, budget, rank=r, world_size=ranks, **options)
        for r in range(ranks)
    ]
    for sampler in samplers:
        sampler.set_epoch(epoch)
        assert len(sampler) == len(list(sampler))
    return list(zip(*samplers, strict=True))


@pytest.mark.parametrize("ranks", [1, 2, 5])
@pytest.mark.parametrize("count", [40, 41, 42, 43, 300])
def test_the_sampler_fills_and_balances(ranks, count):
    lengths = torch.randint(0, 20, (count,))
    plan = steps(lengths, 64, ranks)
    batches = list(itertools.chain(*plan))
    assert sorted(itertools.chain(*batches)) == list(range(count))
    assert all(batch and lengths[batch].sum() <= 64 for batch in batches)
    for step in plan[:-2]:
        assert min(lengths[batch].sum() for batch in step) > 64 - lengths.max()


def test_the_order_depends_on_seed_and_epoch_alone():
    lengths = list(range(30))
    assert steps(lengths, 50, 2) == steps(lengths, 50, 2) != steps(lengths, 50, 2, epoch=1)
    assert steps(lengths, 50, 2) != steps(lengths, 50, 2, seed=5)
    assert list(TokenBudgetSampler([2, 2, 3, 1, 4], 4, shuffle=False)) == [[0, 1], [2, 3], [4]]


def test_every_rank_gets_a_last_batch():
    assert steps([2] * 5, 4, 2, shuffle=False) == [([0, 2], [1]), ([4], [3])]
    assert steps([4] * 3, 4, 2, shuffle=False) == [([0], [1]), ([2], [1])]
    assert steps([4] * 3, 4, 2, shuffle=False, drop_last=True) == [([0], [1])]
    assert steps([1], 4, 3) == [([0], [0], [0])]
    assert steps([], 4, 2) == []


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([1, 9], {}, r"lengths\[1\] is 9"),
        ([-1], {}, r"lengths\[0\] is -1"),
        ([1], {"rank": 2, "world_size": 2}, "`rank` is 2"),
        ([1], {"world_size": 2}, "needs a `rank`"),
    ],
)
def test_bad_sampler_arguments(lengths, options, message):
    with pytest.raises(ValueError, match=message):
        TokenBudgetSampler(lengths, 8, **options)


def test_numpy_scalars_collate_with_python_numbers():
    assert collate([np.int32(1), 2]).equal(torch.tensor([1, 2]))
    assert collate([1, np.float32(0.5), np.float64(2)]).tolist() == [1, 0.5, 2]
