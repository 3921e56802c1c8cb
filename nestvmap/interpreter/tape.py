"""The draws of an abandoned pass, so that the next one repeats them.

Drawing afresh would bias the result: a pass that branches on a random value would be kept only
when its examples happened to agree.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from nestvmap.batching.registry import Op
from nestvmap.batching.state import Pass
from nestvmap.batching.tensor import BatchedNested, from_batch, map_operands, operands, to_batch


class Draw(NamedTuple):
    op: Op
    form: Any  # the op's result, with its tensors as placeholders
    batches: list[Any] | None  # None where they cannot be used again, as inside `grad`
    indices: Sequence[int]  # the examples that they hold


class Tape:
    """The results, with their autograd history, of the random ops that some examples have run."""

    def __init__(self, indices: Sequence[int] = (), draws: Sequence[Draw] = ()) -> None:
        self.indices, self.draws, self._next = indices, list(draws), 0

    def _advance(self) -> Draw | None:
        self._next += 1
        draw = self.draws[self._next - 1] if self._next <= len(self.draws) else None
        return None if draw is None or draw.batches is None else draw

    def replay(self, run: Pass, op: Op) -> Any:
        """What the next random op gave these examples before, or None."""
        draw = self._advance()
        if draw is None or draw.op != op:
            return None
        place = {index: i for i, index in enumerate(draw.indices)}
        chosen = torch.tensor([place[index] for index in self.indices], device="cpu")
        return _filled(draw, [from_batch(run, batch[chosen]) for batch in draw.batches or ()])

    def replay_plain(self) -> Any:
        """The same for one example on plain tensors, where the op may be an in-place twin."""
        draw = self._advance()
        if draw is None:
            return None
        place = draw.indices.index(self.indices[0])
        return _filled(draw, [batch[place].clone() for batch in draw.batches or ()])

    def record(self, op: Op, out: Any, reusable: bool) -> None:
        """Keep the result of the op for which `replay` had none."""
        tensors = operands((out,), [])
        reusable = reusable and all(type(x) is BatchedNested for x in tensors)
        batches = [to_batch(x) for x in tensors] if reusable else None
        form = map_operands(lambda _: _PLACEHOLDER, out)
        self.draws[self._next - 1 : self._next] = [Draw(op, form, batches, self.indices)]


_PLACEHOLDER = torch.empty(0, device="cpu")


def _filled(draw: Draw, tensors: list[Any]) -> Any:
    remaining = iter(tensors)
    return map_operands(lambda _: next(remaining), draw.form)
