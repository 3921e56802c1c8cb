"""The partition: how the rows of a packed buffer divide among examples."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nestvmap import _torch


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
    ) -> None:
        self.lengths = lengths
        self._cache: dict[Any, Any] = {}
        for key, known in (("total", total), ("min", min_length), ("max", max_length)):
            if known is not None:
                self._cache[key] = known
        if offsets is not None:
            self._cache["offsets", offsets.device] = offsets

    def _cached(self, key: Any, compute: Callable[[], Any]) -> Any:
        if torch.compiler.is_dynamo_compiling():  # a graph must not depend on what is cached
            return compute()
        found = self._cache.get(key)
        if found is None:
            with _torch.lasting():
                found = self._cache[key] = compute()
        return found

    @property
    def count(self) -> int:
        """The number of examples."""
        return self.lengths.shape[0]

    @property
    def host(self) -> Tensor:
        """The lengths on the CPU; under a compiler, wherever they are."""
        if self.lengths.is_cpu or _torch.is_traced(self.lengths):
            return self.lengths
        return self._cached("host", self.lengths.cpu)

    @property
    def total(self) -> int:
        return self._cached("total", lambda: as_count(self.host.sum()))

    @property
    def min(self) -> int:
        return self._cached("min", lambda: as_count(self.host.min()) if self.count else 0)

    @property
    def max(self) -> int:
        return self._cached("max", lambda: as_count(self.host.max()) if self.count else 0)

    def tolist(self) -> list[int]:
        return self._cached("list", lambda: self.host.tolist())

    def on(self, device: torch.device) -> Tensor:
        """The lengths on `device`."""
        if self.lengths.device == device:
            return self.lengths
        if device.type == "cpu":
            return self.host.cpu()
        return self._cached(("lengths", device), lambda: self.lengths.to(device, non_blocking=True))

    def offsets(self, device: torch.device) -> Tensor:
        """(count + 1,): the first row of each example, then the total."""
        return self._cached(
            ("offsets", device), lambda: torch.constant_pad_nd(self.on(device).cumsum(0), (1, 0))
        )

    def owners(self, device: torch.device) -> Tensor:
        """(total,): the example that each row belongs to."""
        return self._cached(
            ("owners", device),
            lambda: torch.repeat_interleave(self.on(device), output_size=self.total),
        )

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
