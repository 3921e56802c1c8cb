"""The draws of a pass, so that the examples that it drops get the same ones in their own.

Drawing afresh would bias the result: examples that a random value had sent one way would get a
second chance to go the other.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from nestvmap.batching.narrowing import adopt
from nestvmap.batching.registry import Op
from nestvmap.batching.state import Pass
from nestvmap.batching.tensor import BatchedNested, map_operands, operands, to_batch


class Draw(NamedTuple):
    op: Op
    form: Any  # the op's result, with its tensors as placeholders
    batches: list[Any] | None  # None where they cannot be used again, as inside `grad`
    indices: Sequence[int]  # the examples that they hold


class Tape:
    """The results, with their autograd history, of the random ops that some examples have run."""

    def __init__(self, draws: Sequence[Draw] = ()) -> None:
        self.draws, self.place = list(draws), 0
        self.unrepeatable = False  # some draw is not among them

    def _advance(self) -> Draw | None:
        self.place += 1
        draw = self.draws[self.place - 1] if self.place <= len(self.draws) else None
        return None if draw is None or draw.batches is None else draw

    def has_more(self) -> bool:
        """Whether draws of an earlier pass are still to be given again."""
        return any(draw.batches is not None for draw in self.draws[self.place :])

    def replay(self, run: Pass, op: Op) -> Any:
        """What the next random op gave these examples before, or None."""
        draw = self._advance()
        if draw is None or draw.op != op:
            return None
        return _filled(draw, [adopt(run, batch, draw.indices) for batch in draw.batches or ()])

    def replay_plain(self, index: int) -> Any:
        """The same for one example on plain tensors, where the op may be an in-place twin."""
        draw = self._advance()
        if draw is None:
            return None
        place = draw.indices.index(index)
        return _filled(draw, [batch[place].clone() for batch in draw.batches or ()])

    def record(self, run: Pass, op: Op, out: Any, reusable: bool) -> None:
        """Keep the result of the op for which `replay` had none."""
        tensors = operands((out,), [])
        reusable = reusable and not self.unrepeatable  # a later pass may count the draws otherwise
        reusable = reusable and all(type(x) is BatchedNested for x in tensors)
        self.unrepeatable |= not reusable
        batches = [to_batch(x) for x in tensors] if reusable else None
        form = map_operands(lambda _: _PLACEHOLDER, out)
        self.draws[self.place - 1 : self.place] = [Draw(op, form, batches, run.indices)]


_PLACEHOLDER = torch.empty(0, device="cpu")


def _filled(draw: Draw, tensors: list[Any]) -> Any:
    remaining = iter(tensors)
    return map_operands(lambda _: next(remaining), draw.form)
