"""Which examples run when, and how far a batch may split.

Work is always taken from the earliest example that has no result, and a pass always keeps its first
example. So whatever a pass changes, it changes at that example's turn in the loop, and only results
for later examples can be out of date.
"""

from __future__ import annotations

import bisect
import heapq
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nestvmap.batching.reasons import Divergence, LoopOnly
from nestvmap.batching.signals import Rerun, Split
from nestvmap.interpreter.run import Dropped, Run, classes

# The budget for splitting, in ops so that a call always goes the same way.
OP_COST = 8  # a batched op costs about as much as this many small plain ones
FREE_GROUPS = 8  # up to this many groups always run batched
WASTE = 0.25  # after that, repeated ops may cost this share of what the loop has to do


@dataclass(frozen=True)
class Task:
    """Examples that have no result yet."""

    indices: Sequence[int]  # rising
    group: Any = None  # which has them, and perhaps others
    plain: bool = False  # they run in the loop
    cause: Rerun | None = None  # and this is why
    reached: int = 0  # how many ops they have been through in an earlier pass


class Schedule:
    def __init__(self, bounded: bool) -> None:
        """Unless `bounded`, every group gets a pass, however many there are."""
        self._bounded = bounded
        self._waiting: list[tuple[int, int, Task]] = []  # a heap: the next example, and its place
        self._batched = 0  # how many of those tasks are not plain
        self._groups = 1
        self._wasted = 0  # ops that have to be repeated
        self._loop_ops = 0  # ops that the loop is known to run
        self._peels: Counter[Hashable] = Counter()

    def __bool__(self) -> bool:
        return bool(self._waiting)

    @property
    def has_passes(self) -> bool:
        return self._batched > 0

    @property
    def groups(self) -> int:
        return self._groups

    @property
    def loop_is_next(self) -> bool:
        return bool(self._waiting) and self._waiting[0][2].plain

    def add(self, task: Task, start: int = 0) -> None:
        if start < len(task.indices):
            heapq.heappush(self._waiting, (task.indices[start], start, task))
            self._batched += not task.plain

    def clear(self) -> None:
        self._waiting, self._batched = [], 0

    def next(self, most: int | None = None) -> Task:
        """The examples whose turn it is."""
        _, start, task = heapq.heappop(self._waiting)
        self._batched -= not task.plain
        return self._part(task, start, len(task.indices) if most is None else start + most)

    def _part(self, task: Task, start: int, stop: int) -> Task:
        self.add(task, stop)
        whole = not start and stop >= len(task.indices)
        return task if whole else replace(task, indices=task.indices[start:stop])

    def next_in_loop(self) -> list[Task]:
        """All the examples that run in the loop before the next pass."""
        found = []
        while self.loop_is_next:
            found.append(heapq.heappop(self._waiting))
        turn = min((i for i, _, task in self._waiting[:1]), default=math.inf)
        return [self._part(t, start, bisect.bisect_left(t.indices, turn)) for _, start, t in found]

    def leave_to_loop(self, group: Any, cause: Rerun | None) -> None:
        """What a sample of this group has met, the rest of it would meet too."""
        waiting = self._waiting
        self.clear()
        for _, start, task in waiting:
            chosen = task.group is group and not task.plain
            self.add(replace(task, plain=True, cause=cause) if chosen else task, start)

    def review(self, task: Task, run: Run) -> None:
        """A pass has ended. Decide how the examples that it has dropped will run."""
        self._loop_ops += max(run.ops - task.reached, 0) * run.count
        for dropped in run.dropped:
            signal = dropped.signal
            later = Task(dropped.parts[0], task.group, reached=dropped.ops)
            if isinstance(signal, Rerun):
                self.add(replace(later, plain=True, cause=signal))
            elif isinstance(signal, Split) and not signal.once:
                self._divide(dropped, later, task.reached)
            else:
                self.add(later)

    def _divide(self, dropped: Dropped, later: Task, reached: int) -> None:
        parts, rest = self._peeled(dropped, later.group), []
        self._groups, self._wasted = self._groups + len(parts), self._wasted + dropped.ops
        self._loop_ops += max(dropped.ops - reached, 0) * sum(map(len, parts))
        for part in parts:
            if self._worth(len(part)):
                self.add(replace(later, indices=part))
            else:
                rest += part
        cause = Rerun(LoopOnly.TOO_MANY_GROUPS)
        cause.line = dropped.signal.line
        self.add(replace(later, indices=sorted(rest), plain=True, cause=cause))

    def _worth(self, size: int) -> bool:
        """Whether a new group of this size should get a batched pass."""
        if self._groups <= FREE_GROUPS or not self._bounded:
            return True
        return size >= OP_COST and self._wasted * OP_COST <= WASTE * self._loop_ops + 100

    def _peeled(self, dropped: Dropped, group: Any) -> list[list[int]]:
        """The dropped examples that go on together.

        A loop that counts a size down sheds one size at each split. Once a line has done that
        twice, each size becomes a group at once, so that no trip is repeated.
        """
        signal = dropped.signal
        assert isinstance(signal, Split)
        if signal.reason is not Divergence.SIZE_CONDITION or not (sizes := group and group.sizes):
            return dropped.parts
        self._peels[signal.line[:2]] += any(
            all(sizes[i] == sizes[part[0]] for i in part) for part in (dropped.kept, *dropped.parts)
        )
        if self._peels[signal.line[:2]] < 2:
            return dropped.parts
        return [
            [part[i] for i in places]
            for part in dropped.parts
            for places in classes([sizes[i] for i in part])
        ]
