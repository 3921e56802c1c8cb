"""What `randomness` allows, and how "same" repeats a draw."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.registry import Op, name_of
from nestvmap.batching.tensor import operands
from nestvmap.errors import NestvmapError

CHOICES = ("error", "different", "same")


def forbidden(op: Op) -> NestvmapError:
    return NestvmapError(
        f'{name_of(op)} draws random numbers, and vmap was called with randomness="error". Pass '
        'randomness="different" for a draw per example or "same" for one draw for all. If this is '
        "dropout, model.eval() turns it off."
    )


def ragged_draw(op: Op) -> NestvmapError:
    return NestvmapError(
        f'{name_of(op)} draws random numbers in a ragged shape, so randomness="same" cannot give '
        'all examples one draw. Pass randomness="different".'
    )


class Rewind:
    """Puts generators back to where they were when first noted."""

    def __init__(self, randomness: str) -> None:
        self._others: list[Callable[[], Any]] = []
        self._states: dict[Any, tuple[torch.Generator, Tensor]] = {}
        self._history = 0  # a hash of the ops that have drawn since the last rewind
        self._shapes: dict[int, list[Any]] = {}

    def include(self, rewinds: Sequence[Callable[[], Any]]) -> None:
        """Also call these, which do the same for generators that are not torch's."""
        self._others += rewinds

    def note(self, device: torch.device, kwargs: dict[str, Any]) -> None:
        """Call before an op with these keywords draws."""
        devices = {torch.device("cpu"), torch.device(kwargs.get("device") or device)}
        given = kwargs.get("generator")
        for generator in [given] if given is not None else map(_torch.default_generator, devices):
            if id(generator) not in self._states:
                self._states[id(generator)] = generator, generator.get_state()

    def repeats(self, op: Op, out: Any) -> bool:
        """Whether this draw has the shape that it had for the earlier examples."""
        self._history = hash((self._history, op))
        shapes = [tuple(t.shape) for t in operands((out,), [])]
        return self._shapes.setdefault(self._history, shapes) == shapes

    def __call__(self) -> None:
        self._history = 0
        for generator, state in self._states.values():
            generator.set_state(state)
        for restore in self._others:
            restore()
