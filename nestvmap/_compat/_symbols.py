"""What torch asks of a symbolic number's node, answered for a number that has none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nestvmap._compat._registry import Feature, patch, private

assertion = private("torch._assert", Feature.NONE)

Action = Callable[[], Any]
_FACTS = {"has_hint": True, "nested_int": None} | dict.fromkeys(
    ("is_nested_int", "is_symbolic", "is_constant"), False
)
_GUARDS = frozenset(
    """guard_int guard_float guard_bool int_ bool_ expect_true guard_size_oblivious guard_or_false
    guard_or_true statically_known_true maybe_as_int maybe_as_float maybe_as_bool require_hint
    constant_int constant_bool""".split()  # noqa: SIM905
)


class Node:
    """It reads the number only when torch needs its value. `refuse` takes any other question.

    C++ asks for the kind first. If it then never reads the value, it has passed a symbol to code
    that takes none, and `spoil` is called.
    """

    shape_env = None

    def __init__(self, kind: type, read: Action, refuse: Action, spoil: Action) -> None:
        self._kind, self._read, self._refuse, self._spoil = kind, read, refuse, spoil
        self._taken = self._was_read = False

    def __getattr__(self, name: str) -> Any:
        if name in _FACTS:
            return lambda: _FACTS[name]
        if name in ("is_int", "is_float", "is_bool"):
            self._taken = True
            return lambda: name == f"is_{self._kind.__name__}"
        if name in _GUARDS:
            self._was_read = True
            return lambda *where: self._read()
        if name.startswith("__"):
            raise AttributeError(name)
        return self._read() if name == "hint" else self._refuse()

    def __del__(self) -> None:
        if self._taken and not self._was_read:
            self._spoil()


def patch_broadcast_shapes(function: Callable[..., Any]) -> None:
    """Send `torch.broadcast_shapes` through `function(the old one, *shapes)`."""

    def wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
        def broadcast(*shapes: Any) -> Any:
            return stock(*shapes) if torch.compiler.is_compiling() else function(stock, *shapes)

        return broadcast

    purpose = "`torch.broadcast_shapes` of ragged sizes does not split the batch"
    patch("torch._refs._broadcast_shapes", purpose, wrap, Feature.NONE)
