"""An inner vmap for one outer example, in the loop or in a plain pass: a call of its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nestvmap._compat import _torch
from nestvmap.batching.lists import BatchedList, first_row
from nestvmap.batching.memory import policy
from nestvmap.batching.number import Number
from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.signals import Rerun
from nestvmap.batching.state import THREAD
from nestvmap.call.call import Call, Options
from nestvmap.call.inputs import Mapped, batch_size
from nestvmap.call.writeback import buffer_of
from nestvmap.python.state import readers, trees
from nestvmap.python.state.snapshot import Snapshot
from nestvmap.report import Recorder


def call(
    f: Callable[[list[Any]], Any],
    roots: dict[str, Any],
    mapped: list[Mapped],
    options: Options,
    recorder: Recorder,
) -> Any:
    guard, run = THREAD.guard, THREAD.run
    if guard.randomness == "error":
        options = replace(options, randomness="error")

    def work(mapped: list[Mapped]) -> Any:
        batch_size(mapped)
        with guard.pause(watching=run is not None or guard in _torch.function_modes()):
            return Call(f, roots, mapped, options, recorder).run()

    return work(mapped) if run is None else _in_pass(run, work, roots, mapped)


def _in_pass(
    run: Any, work: Callable[[list[Mapped]], Any], roots: dict[str, Any], mapped: list[Mapped]
) -> Any:
    """The pass does not see the call's ops, so it ends here unless it can do without that."""
    cause = run.cause or Rerun(LoopOnly.OPTION, "this inner vmap")
    if run.doomed or not run.plain:  # what the call writes would be written twice
        run.give_up(cause)
    with run.pause():
        mapped = [
            Mapped(first_row(x.value), x.name) if type(x.value) is BatchedList else x
            for x in mapped
        ]
        reach = Snapshot(roots | {x.name: x.value for x in mapped})
        if any(issubclass(type(x), (Number, BatchedList)) for x in reach.objects()):
            run.give_up(cause)
        out = work(mapped)
        token, given = run.ledger.token, [x.value for x in mapped]
        written = [change.holder for change in reach.changes() if change.stamp is readers.VERSION]
        if any(policy.is_new(token, t) for t in written):  # its aliases may not be the loop's
            run.spoil(cause)
        known = [*trees.tensors(given), *[buffer_of(x) for x in given if not isinstance(x, list)]]
        policy.mark_new(token, trees.tensors(out), known)
    return out
