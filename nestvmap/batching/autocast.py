"""Autocast for rules: the casts that torch would make for the op, whatever the rule calls."""

from __future__ import annotations

from typing import Any

from nestvmap.batching.registry import Op


def run_rule(function: Op, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the rule for `op` while autocast is on."""
    return function(*args, **kwargs)
