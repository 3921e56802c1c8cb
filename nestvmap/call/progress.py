"""The bar that `progress=True` shows."""

from __future__ import annotations

from typing import Any

from nestvmap.errors import NestvmapError


def open_bar(total: int) -> Any:
    try:
        from tqdm.auto import tqdm  # type: ignore[import-untyped]
    except ImportError as error:
        raise NestvmapError("vmap: progress=True needs tqdm: pip install tqdm") from error
    return tqdm(total=total, unit="example")
