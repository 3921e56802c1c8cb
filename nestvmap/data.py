"""Data loading: a collate function that does not pad, and a sampler that counts tokens."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping, Sequence
from numbers import Number, Real
from typing import Any

import torch
from torch import Tensor, distributed
from torch.utils.data import Sampler, default_collate

from nestvmap.errors import RaggedShapeError
from nestvmap.nested import checks
from nestvmap.nested.convert import pack_any

Step = list[list[int]]  # one batch of indices for each rank


def collate(samples: Sequence[Any], ragged_dims: Any = None) -> Any:
    """Turns a list of samples into one batch of the same structure, for a `DataLoader`.

    Tensors, arrays and lists of numbers become a `Jagged` if they differ in shape or have
    `ragged_dims`, and are stacked otherwise. Numbers become a tensor; anything else, a list.

    `ragged_dims` counts the batch as dim 0. It is an int or a tuple of ints for a field, and for
    tuples and dicts either one value for all their arrays or a tuple or dict of such values.
    """
    if not len(samples):
        raise RaggedShapeError("`samples` is empty: a batch takes its shape from its examples.")
    return _collate(list(samples), ragged_dims, "samples", False)


def _collate(samples: list[Any], spec: Any, name: str, inherited: bool) -> Any:
    kinds = list(map(_kind, samples))
    if {"number", "array"} == set(kinds) and all(isinstance(x, Real) for x in samples):
        samples = [x if k == "number" else x.item() for x, k in zip(samples, kinds)]  # NumPy's
        kinds = list(map(_kind, samples))
    first, kind = samples[0], kinds[0]
    if kind == "empty list":  # it fits in with any list
        first, kind = next(((x, k) for x, k in zip(samples, kinds) if k != kind), (first, "array"))
    for i, found in enumerate(kinds):
        if found != kind and (found != "empty list" or kind not in ("array", "object")):
            raise RaggedShapeError(
                f"`{name}` mixes structures: example {i} holds {_describe(samples[i])}, "
                f"and another holds {_describe(first)}."
            )
    if kind in ("dict", "tuple"):
        return _collate_fields(samples, spec, name, inherited)
    if kind == "array":
        scalar = getattr(first, "ndim", 1) == 0
        return pack_any(samples, name, None if inherited and scalar else spec)
    if spec is not None and not inherited:
        raise RaggedShapeError(f"`{name}` has `ragged_dims` {spec}, but holds {_describe(first)}.")
    if kind == "number":  # torch takes the dtype from the first number
        floats = any(isinstance(x, float) for x in samples)
        return default_collate([float(x) for x in samples] if floats else samples)
    return samples


def _collate_fields(samples: list[Any], spec: Any, name: str, inherited: bool) -> Any:
    first = samples[0]
    keys = _keys(first)
    for i, sample in enumerate(samples):
        if _keys(sample) != keys:
            raise RaggedShapeError(
                f"`{name}` mixes structures: example {i} holds {_describe(sample)}, "
                f"and example 0 holds {_describe(first)}."
            )
    is_dict = isinstance(first, Mapping)
    by_field = isinstance(spec, Mapping) or (
        isinstance(spec, tuple | list) and not is_dict and not inherited
    )
    if by_field:
        if isinstance(spec, Mapping):
            fits = is_dict and all(key in keys for key in spec)
        else:
            fits, spec = len(spec) == len(keys), dict(enumerate(spec))
        if not fits:
            raise RaggedShapeError(
                f"`ragged_dims` has entries {list(spec)}, but `{name}` holds {_describe(first)}."
            )
    fields = [
        _collate(
            [sample[key] for sample in samples],
            spec.get(key) if by_field else spec,
            f"{name}[{key!r}]",
            not by_field,
        )
        for key in keys
    ]
    if is_dict:
        return dict(zip(keys, fields))
    return type(first)(*fields) if hasattr(first, "_fields") else tuple(fields)


def _keys(sample: Any) -> Any:
    return sample.keys() if isinstance(sample, Mapping) else range(len(sample))


def _kind(value: Any) -> str:
    if isinstance(value, Tensor):
        return "array"
    if isinstance(value, Mapping):
        return "dict"
    if isinstance(value, tuple):
        return "tuple"
    if isinstance(value, int | float):
        return "number"
    if isinstance(value, list):
        if not value:
            return "empty list"
        if _is_numbers(value):
            return "array"
        return "object" if all(isinstance(x, str) for x in value) else "tuple"
    if hasattr(value, "__array_interface__") and hasattr(value, "dtype"):
        return "array" if value.dtype.kind in "biufc" else "object"
    return "object"


def _is_numbers(value: Any) -> bool:
    if isinstance(value, list):
        return set(map(type, value)) <= {int, float, bool} or all(map(_is_numbers, value))
    return isinstance(value, Number)


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with keys {list(value)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return f"a {type(value).__name__}"


class TokenBudgetSampler(Sampler[list[int]]):
    """A `batch_sampler` whose batches hold as many examples as fit in `max_tokens`.

    `lengths[i]` is the cost of example `i`. Every rank gets the same number of batches, and within
    a step their costs differ by at most one example's, except towards the end of an epoch. Each
    example appears once per epoch; some repeat only if there are too few to give every rank a last
    batch. `drop_last` drops the last step, which is seldom full, unless it is the only one.

    `rank` and `world_size` default to those of the process group, if there is one. Call
    `set_epoch` before each epoch to get a new order.
    """

    def __init__(
        self,
        lengths: Sequence[int] | Tensor,
        max_tokens: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        grouped = distributed.is_available() and distributed.is_initialized()
        if world_size is None:
            world_size = distributed.get_world_size() if grouped else 1
        if rank is None:
            if world_size > 1 and not grouped:
                raise ValueError("Without a process group, `world_size` needs a `rank`.")
            rank = distributed.get_rank() if world_size > 1 else 0
        if not 0 <= rank < world_size:
            raise ValueError(f"`rank` is {rank}, but `world_size` is {world_size}.")
        if max_tokens < 1:
            raise ValueError(f"`max_tokens` must be positive, but is {max_tokens}.")
        self._lengths: list[int] = checks.integers(lengths, "lengths").tolist()
        for i, n in enumerate(self._lengths):
            if not 0 <= n <= max_tokens:
                raise ValueError(f"lengths[{i}] is {n}, not in 0 to `max_tokens`, {max_tokens}.")
        self._max_tokens, self._shuffle, self._seed = max_tokens, shuffle, int(seed)
        self._drop_last, self._rank, self._world_size = drop_last, rank, world_size
        self._epoch = 0
        self._batches: list[list[int]] | None = None

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order, and with it the number of batches. All ranks must pass one value."""
        self._epoch, self._batches = epoch, None

    def __iter__(self) -> Iterator[list[int]]:
        return map(list, self._plan())

    def __len__(self) -> int:
        return len(self._plan())

    def _plan(self) -> list[list[int]]:
        if self._batches is None:
            count = len(self._lengths)
            order = list(range(count))
            if self._shuffle:
                generator = torch.Generator().manual_seed(self._seed + self._epoch)
                order = torch.randperm(count, generator=generator, device="cpu").tolist()
            steps = _deal(order, self._lengths, self._max_tokens, self._world_size)
            if self._drop_last and len(steps) > 1:
                steps.pop()
            elif steps:
                _fill_last(steps, order)
            self._batches = [step[self._rank] for step in steps]
        return self._batches


def _deal(order: list[int], lengths: list[int], budget: int, ranks: int) -> list[Step]:
    """Gives each example to the rank with the least so far, in a new step if it does not fit."""
    steps: list[Step] = []
    loads: list[tuple[int, int, int]] = []  # a heap of (tokens, examples, rank)
    for i in order:
        if not steps or loads[0][0] + lengths[i] > budget:
            steps.append([[] for _ in range(ranks)])
            loads = [(0, 0, rank) for rank in range(ranks)]
        tokens, examples, rank = loads[0]
        steps[-1][rank].append(i)
        heapq.heapreplace(loads, (tokens + lengths[i], examples + 1, rank))
    return steps


def _fill_last(steps: list[Step], order: list[int]) -> None:
    """Finds an example for each rank that the last step left out, or the others would hang."""
    donors = [batch for step in steps for batch in step if len(batch) > 1]
    for rank, batch in enumerate(steps[-1]):
        if not batch:
            batch.append(donors[-1].pop() if donors else order[rank % len(order)])
            if donors and len(donors[-1]) == 1:
                donors.pop()
