"""`Size`: one integer per example, such as the length of a ragged dim."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching import algebra
from nestvmap.batching.number import Flag, Number, Real
from nestvmap.batching.reasons import Divergence, Reason
from nestvmap.batching.signals import Decline
from nestvmap.batching.state import Pass
from nestvmap.nested import Partition

_SERIALS = itertools.count(1)


class Size(Number, torch.SymInt):  # type: ignore[misc, override]
    """One integer per example. Within a pass, sizes known to be equal are the same object.

    `low` and `high` bound it: exactly in eager mode, loosely or not at all (None) when traced.
    """

    kind = int
    partition: Partition
    low: Any
    high: Any
    terms: algebra.Terms
    total: Any  # when traced: the sum, if known without reading values
    guarded: algebra.Bounds  # when traced: bounds that a graph can guard on

    def __init__(self, run: Pass, partition: Partition, bounds: algebra.Bounds) -> None:
        super().__init__(run, partition.host.to(run.host) if run.traced else partition.host)
        self.partition = partition
        self.low, self.high = bounds
        self.terms, self.total, self.guarded = {(next(_SERIALS),): 1}, None, bounds
        run.cache.setdefault(frozenset(self.terms.items()), self)

    def stand_for(self, size: Size) -> None:
        """After narrowing: become another name for `size`, which ops get instead."""
        self.__dict__.update(size.__dict__, canonical=size, key=self.key, caches=self.caches)

    @property
    def constant(self) -> int | None:
        """The value that every example is known to have."""
        return self.low if self.low == self.high else None

    def at_least(self, k: int) -> bool:
        """Whether that is known to hold for every example."""
        return self.low is not None and self.low >= k

    def guard_at_least(self, k: int) -> bool:
        """`at_least`, for which a graph may guard on the lengths of its inputs."""
        return self.at_least(k) or bool(algebra.compare(operator.ge, self.guarded, (k, k)))

    def at_most(self, k: int) -> bool:
        return self.high is not None and self.high <= k

    def require_at_least(self, k: int, reason: str) -> None:
        """The loop raises for an example with less. See `Pass.require`. A graph checks it once."""
        if not self.guard_at_least(k) and self.run.cache.get(("at least", id(self)), k - 1) < k:
            self.run.require(self.values >= k, reason)
            self.run.cache["at least", id(self)] = k

    def item(self, reason: Reason = Divergence.SIZE_AS_NUMBER) -> Any:
        return super().item(reason) if self.constant is None else self.constant

    def __index__(self) -> int:
        return self.digits() if self.constant is None else self.constant

    __int__ = __index__


Dim = int | Size
NUMBERS = frozenset((Size, Real, Flag))  # testing the type is much faster than `isinstance`


def make_size(
    run: Pass, lengths: Tensor | Partition, bounds: algebra.Bounds = (None, None)
) -> Size:
    """The size with these int64 values. `bounds` is what is known of them when traced."""
    if run.traced:
        partition = lengths if isinstance(lengths, Partition) else Partition(lengths)
        return Size(run, partition, bounds)
    if isinstance(lengths, Partition):
        partition = lengths
    else:
        with _torch.lasting():  # the partition may outlive the pass, in a result
            lengths = _torch.unwrapped(lengths).to(run.host, copy=True)
        partition = Partition(lengths)
    low, high = partition.extremes()
    alike = run.cache.setdefault(("range", low, high), [])
    for size in alike:
        if low == high or torch.equal(size.values, partition.host):
            return size
    alike.append(Size(run, partition, (low, high)))
    return alike[-1]


def read_size(run: Pass, values: Tensor, bounds: algebra.Bounds = (0, None)) -> Size:
    """A size that depends on a tensor's values, and so perhaps on a random draw."""
    run.note_read()
    return make_size(run, values, bounds)


def constant_size(run: Pass, k: int) -> Size:
    """A fixed size as a ragged one."""
    if ("constant", k) not in run.cache:
        alike = run.cache.setdefault(("range", k, k), [])
        if not alike:
            lengths = torch.full((run.count,), k, dtype=torch.int64, device=run.host)
            alike.append(Size(run, Partition(lengths, k * run.count), (k, k)))
        size = run.cache["constant", k] = alike[0]
        size.total = k * run.count
    return run.cache["constant", k]


def make_number(run: Pass, values: Tensor) -> Number:
    if values.dtype == torch.bool:
        return Flag(run, values)
    return Real(run, values) if values.is_floating_point() else make_size(run, values)


def same(a: Any, b: Any) -> bool:
    """Whether two sizes are known to be equal in every example. Never splits the batch."""
    if a is b:
        return True
    a, b = (d.constant if type(d) is Size else d for d in (a, b))
    return a is not None and b is not None and bool(a == b)


def require_same(a: Any, b: Any, reason: str = "sizes do not match") -> None:
    """Decline unless two sizes are equal in every example; when traced, assert it."""
    if same(a, b):
        return
    if type(a) is not Size or type(b) is not Size or not a.run.traced:
        raise Decline(reason)  # a traced size is never taken for a fixed one
    a.run.require(a.values == b.values, reason)
