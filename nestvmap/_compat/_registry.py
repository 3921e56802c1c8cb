"""Every look-up of a private torch name, and every patch, goes through here.

Any torch release may remove such a name. That must cost one feature and not the import.
"""

from __future__ import annotations

import enum
import importlib
from collections.abc import Callable
from typing import Any

import torch

from nestvmap.errors import NestvmapError


class Feature(enum.Enum):
    """What a name is needed for. The value says what happens without it."""

    BATCHING = "vmap cannot run examples as one batch"
    COMPILE = "vmap cannot be compiled"
    INSTALL = "install() cannot work"
    NESTED = "nested tensors cannot be converted"
    TRANSFORMS = "a torch.func transform cannot be batched"
    TORCH_RULES = "torch's own batching rules cannot be used"
    ATTENTION = "torch's fused attention cannot be used"
    FAST_GRAD = "kernels take longer to start under torch.func.grad"
    NONE = "a substitute is used"


NAMES: dict[str, Feature] = {}  # all that were looked up
MISSING: dict[str, Feature] = {}
PATCHES: dict[str, str] = {}  # with their purposes; also those that this torch has no place for


def _find(path: str) -> Any:
    first, *rest = path.split(".")
    found: Any = importlib.import_module(first)
    for part in rest:
        first += f".{part}"
        try:
            found = getattr(found, part) if hasattr(found, part) else importlib.import_module(first)
        except ImportError:
            return None
    return found


def _message(path: str) -> str:
    return (
        f"torch {torch.__version__} has no {path}, so {MISSING[path].value}. "
        "Upgrade nestvmap, or use a torch release that it supports."
    )


def private(path: str, feature: Feature, instead: Any = None) -> Any:
    """The object at a dotted path. If it is gone: `instead`, or a class that raises when called."""
    NAMES[path] = feature
    if (found := _find(path)) is not None:
        return found
    MISSING[path] = feature

    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise NestvmapError(_message(path))

    return type("Missing", (), {"__new__": refuse}) if instead is None else instead


def why_lost(*features: Feature) -> str | None:
    """The message for the user, if one of these features lacks a name."""
    return next((_message(path) for path in MISSING if MISSING[path] in features), None)


def patch(path: str, purpose: str, wrap: Callable[[Any], Any], feature: Feature) -> None:
    """Replace the function at `path` by `wrap(function)`, once and for the whole process.

    `docs/torch.md` lists the purposes.
    """
    if path not in PATCHES:
        PATCHES[path] = purpose
        stock = private(path, feature)
        if path not in MISSING:
            owner, _, name = path.rpartition(".")
            setattr(_find(owner), name, wrap(stock))
