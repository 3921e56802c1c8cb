"""The partition: how the rows of a packed buffer divide among examples."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.kernels.reference import repeated
from nestvmap.kernels.transfer import remember_lengths, upload

FEW_LENGTHS = 128


class Partition:
    """One length per example, and the indices that follow from them, each computed once.

    `lengths` is int64 on any device and is trusted. Numbers come from a host copy, so the device
    is waited for at most once. Under a compiler they are symbols.
    """

    def __init__(
        self,
        lengths: Tensor,
        total: int | None = None,
        *,
        offsets: Tensor | None = None,
        min_length: int | None = None,
        max_length: int | None = None,
        host: Tensor | None = None,
        recount: Callable[[], Tensor] | None = None,
        nested_offsets: Tensor | None = None,
        within: Partition | None = None,
    ) -> None:
        """Takes ownership of `lengths`. The other arguments are facts that the caller has at hand.

        `recount` computes `host` from other tensors on the host. `nested_offsets` belongs to a
        torch.nested tensor with these lengths, and `within` is a partition with all these examples.
        """
        self.lengths = _torch.mark_dynamic(lengths)
        self._within = within if torch.compiler.is_dynamo_compiling() else None
        cache: dict[Any, Any] = {}
        if total is not None:
            cache["total"] = total
        if offsets is not None:
            cache["offsets", offsets.device] = offsets
        if min_length is not None:
            cache["min"] = min_length
        if max_length is not None:
            cache["max"] = max_length
        if host is not None and host.is_cpu:
            cache["host"] = host
        if recount is not None:
            cache["recount"] = recount
        if nested_offsets is not None:
            cache["nested offsets", nested_offsets.device] = nested_offsets
        self._cache = cache

    def _cached(self, key: Any, compute: Callable[[], Any]) -> Any:
        if torch.compiler.is_dynamo_compiling():
            # A graph must not depend on what was cached outside it, and it stores nothing.
            return compute() if self._from_outside or key not in self._cache else self._cache[key]
        found = self._cache.get(key)
        if found is None:
            with _torch.lasting():
                found = self._cache[key] = compute()
        return found

    @property
    def _exists(self) -> bool:
        return "lengths" in self.__dict__

    @cached_property
    def bounds_as_sizes(self) -> tuple[Tensor, ...]:
        """The minimum and the maximum in a form that Dynamo takes for symbols."""
        with _torch.lasting():  # + 2, because Dynamo specialises the sizes 0 and 1
            tensors = [
                torch.empty(n + 2, 0, dtype=torch.uint8, device="cpu") for n in (self.min, self.max)
            ]
        return tuple(map(_torch.mark_dynamic, tensors))

    _from_outside = _torch.untraced("_exists")
    _bounds = _torch.untraced("bounds_as_sizes")

    def guarded_bounds(self) -> tuple[int, int] | None:
        """Bounds on the lengths that Python may branch on, even under Dynamo.

        They are the minimum and the maximum; under Dynamo, symbols whose comparisons become guards.
        Lengths computed in the graph have none, unless they were narrowed from lengths that do,
        whose bounds then hold but need not be reached.
        """
        if not torch.compiler.is_dynamo_compiling():
            return self.min, self.max
        if self._from_outside:
            low, high = self._bounds
            return low.shape[0] - 2, high.shape[0] - 2
        return None if self._within is None else self._within.guarded_bounds()

    def equals(self, other: Partition) -> bool:
        """Whether the two have the same lengths."""
        if self is other:
            return True
        with _torch.lasting():
            return torch.equal(self.host, other.host)

    @property
    def count(self) -> int:
        """The number of examples."""
        return self.lengths.shape[0]

    @property
    def host(self) -> Tensor:
        """The lengths on the CPU; under a compiler, wherever they are."""
        if self.lengths.is_cpu or _torch.is_traced(self.lengths):
            return self.lengths
        return self._cached("host", self._cache.get("recount", self.lengths.cpu))

    @property
    def total(self) -> int:
        return self._cached("total", lambda: as_count(self.host.sum()))

    def learn_total(self, total: int) -> int:
        """Spare a graph from adding up the lengths, if it has not yet."""
        return self._cached("total", lambda: total)

    @property
    def min(self) -> int:
        return self._cached("min", lambda: as_count(self.host.min()) if self.count else 0)

    @property
    def max(self) -> int:
        return self._cached("max", lambda: as_count(self.host.max()) if self.count else 0)

    def extremes(self) -> tuple[int, int]:
        """The minimum and the maximum of some real lengths. Python is faster for a few."""
        cache = self._cache
        if "min" not in cache or "max" not in cache:
            if self.count <= FEW_LENGTHS:
                lengths = cache["list"] = self.host.tolist()
                cache.update(min=min(lengths), max=max(lengths), total=sum(lengths))
            else:
                cache["min"], cache["max"] = map(int, torch.aminmax(self.host))
        return cache["min"], cache["max"]

    def tolist(self) -> list[int]:
        return self._cached("list", lambda: self.host.tolist())

    def on(self, device: torch.device) -> Tensor:
        """The lengths on `device`."""
        if self.lengths.device == device:
            return self.lengths
        if device.type == "cpu":
            return self.host.cpu()
        return self._cached(("lengths", device), lambda: upload(self.lengths, device))

    def offsets(self, device: torch.device) -> Tensor:
        """(count + 1,): the first row of each example, then the total."""

        def compute() -> Tensor:
            offsets = torch.constant_pad_nd(self.on(device).cumsum(0), (1, 0))
            if not (offsets.is_cpu or _torch.is_traced(offsets)):
                if self.lengths.is_cpu or "host" in self._cache:
                    remember_lengths(offsets, self.host.detach)
                elif "recount" in self._cache:
                    remember_lengths(offsets, self._cache["recount"])
            return offsets

        return self._cached(("offsets", device), compute)

    def nested_offsets(self, device: torch.device) -> Tensor:
        """The offsets for torch.nested, where tensors combine only if they share this object.

        The user can write to it, so it is kept only while it holds the right values.
        """
        key = "nested offsets", device
        if not _torch.is_traced(self.lengths) and device.type != "meta" and key in self._cache:
            with _torch.lasting():
                if not torch.equal(self._cache[key].long(), self.offsets(device)):
                    del self._cache[key]
        return self._cached(key, lambda: self.offsets(device).clone())

    def tensors(self) -> list[Tensor]:
        """The lengths, and every tensor that has been worked out from them."""
        return [self.lengths, *(x for x in self._cache.values() if isinstance(x, Tensor))]

    def span(self, index: int) -> tuple[int, int]:
        """The first row of one example, and its number of rows."""
        return as_count(self.offsets(self.host.device)[index]), as_count(self.host[index])

    def preview(self) -> str:
        """The first lengths, for messages."""
        first = ", ".join(map(str, self.host[:8].tolist()))
        return f"[{first}, ...]" if self.count > 8 else f"[{first}]"

    def owners(self, device: torch.device) -> Tensor:
        """(total,): the example that each row belongs to."""
        return self._cached(("owners", device), lambda: repeated(self.on(device), self.total))

    def positions(self, device: torch.device) -> Tensor:
        """(total,): each row's place within its example."""

        def compute() -> Tensor:
            owners = self.owners(device)
            rows = torch.arange(owners.shape[0], device=device)
            return rows - self.offsets(device).index_select(0, owners)

        return self._cached(("positions", device), compute)


def as_count(scalar: Tensor) -> int:
    """The value of a 0-dim tensor that is known not to be negative."""
    value: Any = scalar.item()
    if torch.compiler.is_dynamo_compiling() or not isinstance(value, int):
        _torch.check(value >= 0)
    return value


def to_host(tensor: Tensor) -> Tensor:
    """`tensor` on the CPU, free of torch.func's wrappers; under a compiler, itself."""
    return tensor if _torch.is_traced(tensor) else _torch.unwrapped(tensor).cpu()


def from_array(numbers: array[int]) -> Tensor:
    """An array of type "q" as a CPU tensor, several times faster than `torch.tensor` of a list."""
    if not numbers:
        return torch.empty(0, dtype=torch.int64, device="cpu")
    return torch.frombuffer(numbers, dtype=torch.int64).clone()
