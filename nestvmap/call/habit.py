"""What a function's earlier calls have shown. It decides only about speed."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nestvmap._compat import _torch
from nestvmap.control.regions.learning import Known
from nestvmap.python.state import swaps

SAMPLE = 8  # examples, for the first pass of a function whose last call has needed the loop


@dataclass
class Habit:
    needs_loop: bool = False
    regions: Known = field(default_factory=Known)

    def first_pass(self, count: int) -> int:
        """How many of these examples a call should start with."""
        return min(max(count // 16, 2), SAMPLE) if self.needs_loop else count


_habit: Callable[[Any], Habit] = functools.lru_cache(maxsize=256)(lambda key: Habit())


def habit_of(f: Any) -> Habit:
    if _torch.saved_tensor_hook() is not None:
        return Habit()  # a checkpoint's two runs must go the same way, whatever came between
    f = f.__func__ if type(f) is types.MethodType else f
    return _habit(swaps.code_of(f) if type(f) is types.FunctionType else id(f))
