"""A record of which memory was read."""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor

from nestvmap._compat import _torch


class Storages:
    """A set of tensors' storages, which keeps none of them alive.

    Ids alone would not do: a freed storage's id goes to the next one. Tensors without a storage all
    count as sharing one.
    """

    def __init__(self) -> None:
        self._known: dict[int, weakref.ref[Any]] = {}

    def add(self, tensor: Tensor) -> None:
        if (storage := _torch.storage_of(tensor)) is None:
            storage = Storages
        self._known[id(storage)] = weakref.ref(storage)

    def add_storage(self, storage: Any) -> None:
        self._known[id(storage)] = weakref.ref(storage)

    def update(self, other: Storages) -> None:
        self._known |= {key: ref for key, ref in other._known.items() if ref() is not None}

    def __contains__(self, tensor: Tensor) -> bool:
        storage = _identity(tensor)
        return (ref := self._known.get(id(storage))) is not None and ref() is storage


def _identity(tensor: Tensor) -> Any:
    storage = _torch.storage_of(tensor)
    return Storages if storage is None else storage


class Ledger:
    """What one pass knows about plain tensors. This package keeps it."""

    def __init__(self) -> None:
        self.token = object()  # marks the storages made during the pass
        self.shared = Storages()  # of those that were read
        self.exposed = Storages()  # of those made in the pass that NumPy or the like can write to
        self.memories: dict[int, Any] = {}  # by storage, for those with per-example views
        self.has_twins = False  # whether any has a per-example twin

    def close(self) -> None:
        for memory in self.memories.values():
            memory.expire()
        self.memories = {}
