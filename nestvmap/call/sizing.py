"""How many examples go into the next pass, from the inputs and from what earlier passes met."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence

from nestvmap.batching import budget
from nestvmap.batching.signals import Shrink
from nestvmap.batching.state import Pass
from nestvmap.call.groups import Group

FEWEST = 16  # examples so large that fewer than this fill a pass gain nothing from batching
FEWEST_WITH_WEIGHTS = 4  # unless they can share the reading of weights that exceed the cache
WEIGHTS_SHARE = 4  # which weights do from this fraction of the budget on
AHEAD = 8  # this many passes' worth of like examples are sent to run one by one at a time
OPS_PER_CALL = 3  # a rule's call for one example costs what batching saves in this many ops


class Sizer:
    """Takes a pass's largest buffer to grow with a power of each example's bytes.

    The power is 0 for a buffer of fixed size, 1 for one with a row for each of the input's, and 2
    for one with a row for each pair.
    """

    def __init__(self, base: int) -> None:
        self.base, self.fewest = base, FEWEST
        self.room: dict[float, float] = {}  # by power: the sum that fills a pass
        self.futile = 0.0  # from this mean size of an example on, rules call their ops on each

    def fit(self, group: Group, indices: Sequence[int]) -> tuple[int, bool]:
        """How many of these examples to run next, and whether they are best run one by one."""
        if not self.room:
            if group.nbytes <= self.base * budget.SLACK:
                return len(indices), False
            self.room[1] = self.base
        count, sizes, alone = len(indices), group.example_bytes, False
        for power, room in self.room.items():
            sums = itertools.accumulate(sizes[i] ** power for i in itertools.islice(indices, count))
            within = list(itertools.takewhile(lambda s, most=room * 1.25: s <= most, sums))  # type: ignore[misc]
            if len(within) < count:  # a little more is better than a pass for the last few
                count = bisect.bisect_right(within, room)
            if not count:
                return 1, True
            alone = alone or within[count - 1] * self.fewest > room * count
        mean = _mean_bytes(group, indices[:count])
        if not (alone or 0 < self.futile <= mean):
            return count, False
        more = indices[: count * AHEAD]  # asking again after every few would cost too much
        return len(more) if _mean_bytes(group, more) > mean * 0.75 else count, True

    def learn(self, group: Group, indices: Sequence[int], signal: Shrink) -> None:
        """These examples together needed `signal.excess` times the budget."""
        power = min(signal.ragged_dims / max(group.ragged_dims, 1), 3)
        room = sum(group.example_bytes[i] ** power for i in indices) / signal.excess
        self.room[power] = min(room, self.room.get(power, room))

    def review(self, group: Group, run: Pass, calls: int) -> None:
        """A pass has ended, whose rules made this many calls for single examples or groups."""
        if run.weights * WEIGHTS_SHARE > self.base:
            self.fewest = FEWEST_WITH_WEIGHTS
        elif calls * OPS_PER_CALL >= run.ops * run.count > 0 and self.room:
            self.futile = _mean_bytes(group, run.indices) / 2


def _mean_bytes(group: Group, indices: Sequence[int]) -> float:
    return sum(map(group.example_bytes.__getitem__, indices)) / len(indices)
