"""Arguments that a rule declares as `int`, `float` or `bool`, read as torch's parser reads them.

Torch takes a 0-dim tensor for a number, and its Python functions reach the mode with nothing
checked. A rule that did arithmetic with such a tensor would accept what the loop rejects, and
would meet a size with the mode off.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from nestvmap.batching.number import Flag
from nestvmap.batching.signals import Decline
from nestvmap.batching.state import current
from nestvmap.batching.tensor import is_batched

Scalars = tuple[tuple[int, str, type], ...]  # each parameter's position, name and type
KINDS = {kind.__name__: kind for kind in (int, float, bool)}


def declared(function: Callable[..., Any]) -> Scalars:
    """The parameters whose annotation is a number, or a union that starts with one."""
    parameters = inspect.signature(function).parameters if inspect.isfunction(function) else {}
    return tuple(
        (sys.maxsize if p.kind is p.KEYWORD_ONLY else place, p.name, kind)
        for place, p in enumerate(parameters.values())
        if (kind := KINDS.get(str(p.annotation).partition(" | ")[0]))
    )


def parse(scalars: Scalars, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The same call with Python numbers for shared scalars. Declines what torch may refuse."""
    for place, name, kind in scalars:
        x = args[place] if place < len(args) else kwargs.get(name)
        if x is None or type(x) is kind:
            continue
        if place < len(args):
            args = (*args[:place], _number(x, name, kind), *args[place + 1 :])
        else:
            kwargs = kwargs | {name: _number(x, name, kind)}
    return args, kwargs


def _number(x: Any, name: str, kind: type) -> Any:
    if kind is bool:
        fits = type(x) is Flag
    elif isinstance(x, Tensor):
        fits = not (x.ndim or x.requires_grad or (kind is int and x.dtype.is_floating_point))
    else:
        fits = kind is float or not isinstance(x, float)
    if not fits:
        raise Decline(f"`{name}` is not a Python {kind.__name__}")
    if is_batched(x) or (isinstance(x, Tensor) and current().traced):
        return x
    return x.item() if getattr(x, "ndim", None) == 0 else x
