"""The last resort: the function on the caller's own examples, one example at a time.

It is also where errors get their wording, since here an exception belongs to one example with real
shapes.
"""

from __future__ import annotations

import dis
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.reasons import FOR_GRADIENTS, LoopOnly
from nestvmap.batching.registry import name_of
from nestvmap.batching.state import THREAD
from nestvmap.call.inputs import Mapped, advice
from nestvmap.errors import RaggedIndexError, RaggedShapeError, RaggedValueError
from nestvmap.interpreter.guard import Earlier, Guard
from nestvmap.interpreter.schedule import Task
from nestvmap.python.state import trees

_ABOUT_SHAPES = re.compile(r"size|shape|dimension|broadcast|numel|length", re.IGNORECASE)
_SHAPE_ERRORS = {
    RuntimeError: RaggedShapeError,
    IndexError: RaggedIndexError,
    ValueError: RaggedValueError,
}


def needing_guard(task: Task, guard: Guard, first: bool) -> Iterator[int]:
    """The guard costs a few microseconds an op, and the first example has been through a mode. So
    it serves only to repeat draws, and to name the op in an error that is expected.
    """
    reason, streams = task.cause and task.cause.reason, THREAD.streams
    always = guard.randomness == "same" or guard.together or reason is LoopOnly.BAD_CALL
    first = first or reason is LoopOnly.EXCEPTION or not guard.recorder.passes
    yield from task.indices if always else task.indices[:first]
    if streams is not None and streams.have_drawn:
        if reason in FOR_GRADIENTS:
            streams.keep_for(task.indices)
        yield from filter(streams.reach, task.indices)


def runner(
    call: Callable[[list[Any]], Any],
    mapped: Sequence[Mapped],
    guard: Guard,
    watched: set[int],
    keeps_inputs: bool,
) -> Callable[[int], Any]:
    """What runs one example. With `keeps_inputs`, its writes to those can be taken back."""
    columns = [argument.examples for argument in mapped]

    def run(i: int) -> Any:
        own = [column[i] for column in columns]
        try:
            if i not in watched:
                if keeps_inputs:
                    guard.inputs += map(Earlier.of, trees.tensors(own))
                return call(own)
            guard.begin(i, trees.tensors(own))
            guard.rewind()
            if THREAD.streams is not None:
                THREAD.streams.position = 0
            with guard:
                return call(own)
        except Exception as error:
            guard.recorder.raise_failure()
            explain(error, mapped, i, guard if i in watched else None)
            raise

    return run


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


def _near(name: str, x: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """The leaves of a tree, which may hold itself, down to this depth."""
    if (node := trees.open_node(x)) is None:
        yield name, x
    elif depth:
        for key, child in itertools.islice(zip(node.keys, node.children), 32):
            yield from _near(node.name(name, key), child, depth - 1)


def _describe(mapped: Sequence[Mapped], i: int) -> str:
    shapes = [
        f"`{name}` has shape {tuple(leaf.shape)}"
        for argument in mapped
        for name, leaf in _near(argument.name, argument.examples[i], 3)
        if isinstance(leaf, Tensor) and not leaf.is_nested
    ]
    where = f", where {', '.join(shapes[:8])}" if shapes else ""
    return f"example {i} of {mapped[0].count}{where}."


def explain(error: Exception, mapped: Sequence[Mapped], i: int, guard: Guard | None = None) -> None:
    """Say which example an error belongs to. Torch's shape errors become ours."""
    _torch.end_checkpoints(error)
    if _torch.is_control_flow(error):
        return
    culprit = _guessed(error) if guard is None else _seen_by(guard, error)
    example, hint = _describe(mapped, i), advice(mapped)
    kind = _SHAPE_ERRORS.get(type(error))
    if culprit and kind and _ABOUT_SHAPES.search(str(error)):
        raise kind(
            f"{culprit} in {example}\n  {error}\nA loop over the examples would fail here too."
        ) from error
    wrong_type = isinstance(error, (TypeError, AttributeError))
    error.add_note(f"Raised under vmap for {example}{hint if wrong_type else ''}")
