"""The examples of a pass, and every value that stands for them."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch


class Batch:
    def __init__(
        self,
        count: int,
        device: torch.device,
        indices: Sequence[int] | None = None,
        owners: Tensor | None = None,
    ) -> None:
        """Without `indices` it is traced: tensors have no values, and `count` is a symbol.

        In an inner pass, `owners[i]` is the place in the outer batch of the example numbered `i`.
        """
        self.count, self.device, self.traced = count, device, indices is None
        self.host = device if self.traced else torch.device("cpu")  # where sizes keep their numbers
        self.indices: Sequence[int] = indices or ()  # the number of each example, rising
        self.tensors: list[weakref.ref[Any]] = []  # every wrapper, so that narrowing finds it
        self.numbers: list[Any] = []
        self.cache: dict[Hashable, Any] = {}  # sizes and grids
        self._owners, self._asleep = owners, list[weakref.ref[Any]]()

    @property
    def owners(self) -> Tensor:
        """The owner of each example that is still here."""
        if "owners" not in self.cache:
            assert self._owners is not None
            at = self.indices
            with _torch.lasting():
                whole = isinstance(at, range)
                self.cache["owners"] = self._owners[slice(at[0], at[-1] + 1) if whole else list(at)]
        return self.cache["owners"]

    def first_of_owners(self) -> Tensor:
        """For each example, the number of the first that has its owner. The owners must rise."""
        assert self._owners is not None
        return torch.searchsorted(self._owners, self.owners)

    def live_tensors(self) -> list[Any]:
        live = [x for ref in self.tensors if (x := ref()) is not None and "dims" in x.__dict__]
        self.tensors = list(map(weakref.ref, live))
        return live

    def live_numbers(self) -> list[Any]:
        """The numbers that are in use. What was cached about them is forgotten."""
        self.sleep()
        self.wake()
        return self.numbers[:]

    def keep(self, places: Sequence[int]) -> None:
        """Go on with the examples at these places. `narrowing.narrow` cuts their values."""
        if isinstance(places, range):
            self.indices = self.indices[places.start : places.stop]
        else:
            self.indices = [self.indices[i] for i in places]
        self.count = len(places)

    def sleep(self) -> None:
        """Keep no number alive, until `wake`."""
        self._asleep = list(map(weakref.ref, self.numbers))
        self.numbers, self.cache = [], {}

    def wake(self) -> None:
        self.numbers = [number for ref in self._asleep if (number := ref()) is not None]

    def close(self) -> None:
        """Disarm the numbers that escaped, and break the cycles."""
        for number in self.numbers:
            number.expire()
        self.tensors, self.numbers, self.cache = [], [], {}
