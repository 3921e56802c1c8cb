"""The last resort: the function on plain tensors, one example at a time.

It is also where errors get their wording, since here an exception belongs to one example with real
shapes.
"""

from __future__ import annotations

import dis
import re
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.registry import name_of
from nestvmap.call.inputs import Mapped, advice
from nestvmap.errors import RaggedIndexError, RaggedShapeError, RaggedValueError
from nestvmap.interpreter.guard import Guard
from nestvmap.interpreter.tape import Draw, Tape
from nestvmap.python.state import trees

_ABOUT_SHAPES = re.compile(r"size|shape|dimension|broadcast|numel|length", re.IGNORECASE)
_SHAPE_ERRORS = {
    RuntimeError: RaggedShapeError,
    IndexError: RaggedIndexError,
    ValueError: RaggedValueError,
}


def run_example(
    call: Callable[[list[Any]], Any],
    mapped: Sequence[Mapped],
    i: int,
    guard: Guard,
    draws: Sequence[Draw],
    guarded: bool = True,
) -> Any:
    """`call` on example `i` of the mapped arguments, which has already made these draws.

    The guard costs a few microseconds an op, so it stays out where it is known to have no work.
    """
    own = [argument.examples[i] for argument in mapped]
    tensors = own
    if not _torch.ORDINARY.issuperset(map(type, own)):
        tensors = [t for x in own for t in trees.tensors(x)]
        own = list(map(trees.copied, own))  # containers of its own, as in a pass
    try:
        if not guarded:
            return call(own)
        guard.begin(i, tensors, Tape(draws) if draws else None)
        guard.rewind()
        with guard:
            return call(own)
    except Exception as error:
        _torch.end_checkpoints(error)
        guard.recorder.raise_failure()
        culprit = _seen_by(guard, error) if guarded else _guessed(error)
        _explain(error, culprit, _describe(mapped, i), advice(mapped))
        raise


def _seen_by(guard: Guard, error: Exception) -> str | None:
    """The op that raised this, if one did, and what it was given."""
    if not guard.failure or guard.failure[0] != id(error):
        return None
    _, op, shapes = guard.failure
    return f"{name_of(op)} cannot take {' with '.join(map(str, shapes)) or 'its arguments'}"


def _guessed(error: Exception) -> str | None:
    """Without the guard, anything but a `raise` statement outside torch is taken for an op."""
    last = error.__traceback__
    assert last is not None
    while last.tb_next is not None:
        last = last.tb_next
    by_user = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    in_op = last.tb_frame.f_globals.get("__name__") in ("torch.functional", "torch.nn.functional")
    return "An op cannot take its arguments" if in_op or not by_user else None


def _describe(mapped: Sequence[Mapped], i: int) -> str:
    shapes = [
        f"`{argument.name}{_torch.pytree.keystr(path)}` has shape {tuple(leaf.shape)}"
        for argument in mapped
        for path, leaf in _torch.pytree.tree_leaves_with_path(argument.examples[i])
        if isinstance(leaf, Tensor) and not leaf.is_nested
    ]
    where = f", where {', '.join(shapes[:8])}" if shapes else ""
    return f"example {i} of {mapped[0].count}{where}."


def _explain(error: Exception, culprit: str | None, example: str, hint: str) -> None:
    """Say which example an error belongs to. Torch's shape errors become ours."""
    if _torch.is_control_flow(error):
        return
    kind = _SHAPE_ERRORS.get(type(error))
    if culprit and kind and _ABOUT_SHAPES.search(str(error)):
        raise kind(
            f"{culprit} in {example}\n  {error}\nA loop over the examples would fail here too."
        ) from error
    wrong_type = isinstance(error, (TypeError, AttributeError))
    error.add_note(f"Raised under vmap for {example}{hint if wrong_type else ''}")
