"""Check a function under vmap against the loop.

`nestvmap.testing.strategies` has Hypothesis strategies for ragged batches.
"""

import importlib
from typing import Any

from nestvmap.testing.oracle import assert_matches_loop

__all__ = ["assert_matches_loop"]


def __getattr__(name: str) -> Any:
    if name == "strategies":  # on demand, as Hypothesis is optional
        return importlib.import_module(f"{__name__}.strategies")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
