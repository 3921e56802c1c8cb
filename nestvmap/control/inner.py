"""A pass inside a pass: for a branch, the trips of a loop, or the rows of a dense vmap.

Each of its examples belongs to one example of the outer pass, its owner. Outer values stay as they
are. When an op uses one, the inner pass takes its owners' share of it, which is called lifting.
"""

from __future__ import annotations

import contextlib
import weakref
from array import array
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from nestvmap._compat import _autograd, _torch
from nestvmap.batching import narrowing
from nestvmap.batching.batch import Batch
from nestvmap.batching.grid import grid_of
from nestvmap.batching.memory import alias, policy
from nestvmap.batching.number import Number
from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.signals import Rerun, Signal
from nestvmap.batching.size import make_number
from nestvmap.batching.state import THREAD, Fact
from nestvmap.batching.tensor import BatchedNested, from_batch, is_batched, to_batch
from nestvmap.interpreter.ladder import describe
from nestvmap.interpreter.outcome import Again, Done, Loop, Seen, outcome
from nestvmap.interpreter.run import Run
from nestvmap.interpreter.schedule import Schedule, Task
from nestvmap.kernels.noise import scramble
from nestvmap.nested import Jagged
from nestvmap.nested.partition import from_array
from nestvmap.python.state import leftovers
from nestvmap.python.state.fields import Field
from nestvmap.python.state.snapshot import Change, Snapshot

Part = TypeVar("Part")


class Around:
    """What a body can reach. It runs once for many examples, so it may change only its carry."""

    def __init__(
        self,
        functions: dict[str, Any],
        carried: Sequence[Any] = (),
        shallow: frozenset[str] = frozenset(),
    ) -> None:
        self.snapshot = Snapshot(functions, shallow=shallow)
        tables = [vars(x) for x in carried if type(x).__dictoffset__]
        self._carried = {id(x): x for x in (*carried, *tables)}

    def _differences(self) -> list[Change]:
        changes = self.snapshot.changes()
        return [
            c for c in changes if id(c.holder) not in self._carried and type(c.old) is not Field
        ]

    def changes(self) -> list[Change]:
        return leftovers.visible(self._differences(), history=False)

    def take_back(self) -> bool:
        """Returns whether all changes could be."""
        return not self.snapshot.undo(self._differences())


class Inner(Run):
    def __init__(
        self,
        outer: Run,
        owners: Tensor,
        indices: Sequence[int],
        budget: int,
        maps: bool,
        around: Around,
    ) -> None:
        """`owners[i]` is the place in `outer` of the example numbered `i`.

        With `maps`, its examples are the slices or items of an inner vmap.
        """
        batch = Batch(len(indices), outer.device, indices, owners)
        super().__init__(batch, outer.guard, lambda i: (), budget)
        self.outer, self.mode, self.maps = outer, outer.mode, maps
        self.ledger.shared, self.ledger.has_twins = outer.ledger.shared, outer.ledger.has_twins
        self.lifted: dict[int, tuple[BatchedNested, Any]] = {}  # by the id of the outer tensor
        self.outer_memories: dict[alias.Memory, alias.Memory] = {}  # from ours to the outer one
        self.seen |= outer.seen & {Fact.UNEVEN}
        self._around = around
        self._left_over: list[Any] = []  # the nodes of what was live when examples retired
        self.change: str | None = None  # the name of something around it that it has changed

    def watch(self, name: str, x: Any) -> None:
        self.outer.watch(name, x)
        self._around.snapshot.watch(name, x)

    def draw_as(self, randomness: str) -> None:
        self.randomness = randomness

    def look(self) -> None:
        """Call whenever some examples are done, as a later trip may put a change right."""
        self.change = self.change or next((change.label for change in self._around.changes()), None)

    @property
    def owners(self) -> Tensor:
        return self.batch.owners

    def identities(self) -> Tensor:
        owners = self.outer.identities()[self.owners]
        if not self.maps:
            return owners
        slices = as_tensor(self.indices) - self.batch.first_of_owners()
        return owners * scramble(len(self.lineage()) << 32) + slices + 1

    def lineage(self) -> list[Run]:
        """This pass and those around it."""
        return [self, *(self.outer.lineage() if isinstance(self.outer, Inner) else [self.outer])]

    def running(self, run: Run) -> contextlib.AbstractContextManager[None]:
        """Let this pass, or one around it, take the ops."""
        return self.outer.yielding(self) if run is self else run.yielding(None)

    def own(self, x: Any) -> Any:
        if is_batched(x) and x.run is self:
            return super().own(x)
        if not is_batched(x) and ((x := super().own(x)) is None or is_batched(x)):
            return x
        return self.lift(x)

    def real(self, x: Any) -> Any:
        return super().real(self.own(x))

    def lift(self, x: Any) -> Any:
        if is_batched(x) and x.run is self:
            return x
        outer = self.outer
        with _torch.no_torch_function():
            if type(x) is not BatchedNested or x.run is not outer or x.memory is not None:
                with self.running(outer):
                    x = outer.own(x)
            if not is_batched(x):
                return x
            self.note(Fact.USES_OUTER)
            if isinstance(x, Number):
                if ("lifted", id(x)) not in self.cache:
                    with _torch.lasting():
                        self.cache["lifted", id(x)] = make_number(self, x.values[self.owners])
                return self.cache["lifted", id(x)]
            if id(x) not in self.lifted:
                self.lifted[id(x)] = x, self._lift_tensor(x)
            return alias.latest(self, self.lifted[id(x)][1])

    def _lift_tensor(self, x: BatchedNested) -> Any:
        if self.plain:
            return to_batch(x)[int(self.owners[0])].clone()
        if self.budget:
            each = x.packed.numel() * x.packed.element_size() // self.outer.count
            grid_of(self, ()).reserve(each)
        with _autograd.where_made(x.packed):
            y = from_batch(self, narrowing.take(to_batch(x), self.owners))
        # If a view of it has been written to here, it starts out stale.
        y.memory, y.row_major = self.memory_for(alias.memory_of(self.outer, x)), x.row_major
        return y

    def memory_for(self, theirs: alias.Memory) -> alias.Memory:
        """What stands here for a memory of the outer pass."""
        for ours, outer in self.outer_memories.items():
            if outer is theirs:
                return ours
        self.outer_memories[ours := alias.Memory()] = theirs
        return ours

    def written(self) -> list[tuple[BatchedNested, BatchedNested]]:
        """The outer tensors that this pass has written to, each with its lifted form."""
        return [(x, y) for x, y in self.lifted.values() if 0 < y.memory.version == y.seen]

    def claim(self, target: Tensor) -> bool:
        """Prepare a write to a plain tensor that an outer pass made, by giving it a twin there."""
        lineage = self.lineage()
        for depth, run in enumerate(lineage[1:], 1):
            if policy.is_new(run.ledger.token, target):
                with self.running(run):
                    alias.make_twin(run, target)
                for inner in lineage[:depth]:
                    inner.ledger.has_twins = True
                return True
        return False

    def check_left_over(self) -> None:
        nodes, self._left_over = self._left_over, []
        if nodes and not self.doomed and narrowing.taints_gradients(nodes, self._first_node):
            self.spoil(Rerun(LoopOnly.UNUSED_CARRY))

    def retire(self, kept: Sequence[int]) -> None:
        """Go on without the examples that are done. What they leave unused, the others may use."""
        self._left_over += self._untried()
        self.narrow_to(kept)

    def narrow_to(self, places: Sequence[int]) -> None:
        # What is no longer in use is cheaper to lift again, if ever, than to narrow each time.
        written = self.written()
        known = [(key, x, weakref.ref(y)) for key, (x, y) in self.lifted.items()]
        self.lifted = {}
        self.lifted = {key: (x, y) for key, x, ref in known if (y := ref()) is not None}
        del written
        super().narrow_to(places)

    def _become_plain(self, signal: Rerun) -> None:
        self.spoil(signal)  # its one example need not be the outer pass's first
        super()._become_plain(signal)

    def tokens(self) -> list[object]:
        return [run.ledger.token for run in self.lineage()]


def run_inside(
    outer: Run,
    owners: Tensor,
    body: Callable[[Inner, list[Part]], None],
    around: Around,
    budget: int = 0,
    maps: bool = False,
    schedule: Schedule | None = None,
    kind: type[Inner] = Inner,
) -> list[Part] | None:
    """Run `body` in as many inner passes as it takes. It adds a part for the examples that finish.

    Returns None, with nothing changed, if it cannot run that way. If something needs the loop, the
    outer pass has then become plain. A `schedule` that is given has all the examples.
    """
    if around.snapshot.route.lasting or around.snapshot.route.too_large:
        return None
    parts: list[Part] = []
    if schedule is None:
        (schedule := Schedule(bounded=False)).add(Task(range(len(owners))))
    streams = THREAD.streams
    start = streams and streams.position
    while schedule:
        task, found = schedule.next(), list[Part]()
        if task.cause is not None:
            outer.spoil(task.cause)
            outer.leave_batch(task.cause)
            return None
        inner = kind(outer, owners, task.indices, budget, maps, around)
        try:
            with inner.running(inner):
                body(inner, found)
                inner.apply(Inner.check_left_over)
            inner.look()
        except (Exception, Signal) as error:
            # Only some examples have raised, so a handler in the outer pass would be wrong.
            text = describe(error) if isinstance(error, Exception) else str(error)
            outer.spoil(inner.spoiled or Rerun(LoopOnly.EXCEPTION, text, may_fail=True))
            raise
        finally:
            outer.absorb(inner)
            inner.close()
            if streams is not None:
                streams.position = start
        if inner.change is not None and inner.spoiled is None:
            if around.take_back():
                return None
            inner.spoil(Rerun(LoopOnly.CHANGE, inner.change))
        match outcome(Seen(inner.spoiled, Fact.TAINTED in inner.seen)):
            case Loop(reason):
                around.take_back()
                outer.spoil(reason)
                outer.leave_batch(reason)
                return None
            case Again():
                gone = {i for dropped in inner.dropped for part in dropped.parts for i in part}
                schedule.add(Task([i for i in task.indices if i not in gone], task.group))
            case Done():
                parts += found
        schedule.review(task, inner)
    return parts


def as_tensor(indices: Sequence[int]) -> Tensor:
    with _torch.lasting():
        if isinstance(indices, range):
            return torch.arange(indices.start, indices.stop, device="cpu")
        return from_array(array("q", indices))


def in_order(batches: Sequence[Tensor | Jagged], places: Tensor) -> Any:
    """One batch of all these examples, where `places` says where each belongs."""
    whole = narrowing.concatenate(batches)
    with _torch.lasting():
        order = places.argsort()
    return narrowing.take(whole, order)
