"""How many examples go into the next pass, from the inputs and from what earlier passes met."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence

from nestvmap.batching import budget
from nestvmap.batching.signals import Shrink
from nestvmap.call.inputs import Group

FEWEST = 4  # an example so large that fewer than this fill a pass gains nothing from batching


class Sizer:
    """Takes a pass's largest buffer to grow with a power of each example's bytes.

    The power is 0 for a buffer of fixed size, 1 for one with a row for each of the input's, and 2
    for one with a row for each pair.
    """

    def __init__(self, base: int) -> None:
        self.base = base
        self.room: dict[float, float] = {}  # by power: the sum that fills a pass

    def fit(self, group: Group, indices: Sequence[int]) -> int:
        """How many of these examples to run next. 0: the first is best run on its own."""
        if not self.room:
            if group.nbytes <= self.base * budget.SLACK:
                return len(indices)
            self.room[1] = self.base
        count, sizes = len(indices), group.example_bytes
        for power, room in self.room.items():
            if sizes[indices[0]] ** power * FEWEST > room:
                return 0
            sums = itertools.accumulate(sizes[i] ** power for i in itertools.islice(indices, count))
            sums_within = list(itertools.takewhile(lambda s, most=room * 1.25: s <= most, sums))  # type: ignore[misc]
            if len(sums_within) < count:  # a little more is better than a pass for the last few
                count = bisect.bisect_right(sums_within, room)
        return count

    def learn(self, group: Group, indices: Sequence[int], signal: Shrink) -> None:
        """These examples together needed `signal.excess` times the budget."""
        power = min(signal.ragged_dims / max(group.ragged_dims, 1), 3)
        room = sum(group.example_bytes[i] ** power for i in indices) / signal.excess
        self.room[power] = min(room, self.room.get(power, room))
