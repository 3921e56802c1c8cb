"""A record of which memory was read."""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor

from nestvmap import _torch


class Storages:
    """A set of tensors' storages, which keeps none of them alive.

    A set of ids would not do: a freed storage's id goes to the next one. Tensors without a storage
    all count as sharing one.
    """

    def __init__(self) -> None:
        self._known: dict[int, weakref.ref[Any]] = {}

    def add(self, tensor: Tensor) -> None:
        storage = _identity(tensor)
        self._known[id(storage)] = weakref.ref(storage)

    def update(self, other: Storages) -> None:
        self._known.update((key, ref) for key, ref in other._known.items() if ref() is not None)

    def __contains__(self, tensor: Tensor) -> bool:
        storage = _identity(tensor)
        ref = self._known.get(id(storage))
        return ref is not None and ref() is storage


def _identity(tensor: Tensor) -> Any:
    storage = _torch.storage_of(tensor)
    return Storages if storage is None else storage
