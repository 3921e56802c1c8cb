"""How many examples go into the next pass, from the inputs and from what earlier passes met."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence

from nestvmap.batching import budget
from nestvmap.batching.signals import Shrink
from nestvmap.batching.state import Pass
from nestvmap.call.groups import Group

# Examples so large that fewer than this many fill a pass gain nothing from batching.
FEWEST = 16
FEWEST_GRIDS = 64  # of a buffer with several ragged dims, on which rules are slower
FEWEST_WITH_WEIGHTS = 4  # in a pass that shares the reading of weights beyond the cache
WEIGHTS_SHARE = 4  # weights are that large from this fraction of the budget on
PACKED_ROOM = 4  # an input that is packed already costs no copy, so a pass may take more of it
AHEAD = 8  # this many passes' worth of like examples are sent to run one by one at a time
OPS_PER_CALL = 3  # a rule's call for one example costs what batching saves in this many ops


class Sizer:
    """Takes a pass's largest buffer to grow with a power of each example's bytes.

    The power is 0 for a buffer of fixed size, 1 for one with a row for each of the input's, and 2
    for one with a row for each pair.
    """

    def __init__(self, base: int) -> None:
        self.base = base
        self.room: dict[float, float] = {}  # by power: the sum that fills a pass
        self.grids: set[float] = set()  # the powers of buffers with several ragged dims
        self.has_weights = False
        self.futile = 0.0  # from this mean size of an example on, rules call their ops on each

    def fit(self, group: Group, indices: Sequence[int], singly: bool = True) -> tuple[int, bool]:
        """How many of these examples to run next, and whether they are best run one by one."""
        if not self.room:
            room: float = self.base * (1 if group.unpacked else PACKED_ROOM)
            if group.nbytes <= room * budget.SLACK:
                return len(indices), False
            self.room[1] = room
            self.grids |= {1} if group.ragged_dims > 1 else set()
        count, sizes, alone = len(indices), group.example_bytes, False
        for power, room in self.room.items():
            sums = itertools.accumulate(sizes[i] ** power for i in itertools.islice(indices, count))
            within = list(itertools.takewhile(lambda s, most=room * 1.25: s <= most, sums))  # type: ignore[misc]
            if len(within) < count:  # a little more is better than a pass for the last few
                count = bisect.bisect_right(within, room)
            if not count:
                return 1, singly
            fewest = FEWEST_GRIDS if power in self.grids else FEWEST
            fewest = FEWEST_WITH_WEIGHTS if self.has_weights else fewest
            if singly and not power and room < fewest:  # that holds for examples of any size
                return len(indices), True
            alone = alone or within[count - 1] * fewest > room * count
        mean = _mean_bytes(group, indices[:count])
        if not (singly and (alone or 0 < self.futile <= mean)):
            return count, False
        more = indices[: count * AHEAD]  # asking again after every few would cost too much
        return len(more) if _mean_bytes(group, more) > mean * 0.75 else count, True

    def fewest(self, count: int) -> int:
        """If fewer of `count` examples fit, the rest will run singly, so one is enough for now.

        That may prove wrong once weights are seen, which costs at most one pass in `AHEAD`.
        """
        return 0 if self.has_weights else min(FEWEST, count // AHEAD)

    def learn(self, group: Group, indices: Sequence[int], signal: Shrink) -> None:
        """These examples together needed `signal.excess` times the budget."""
        power = min(signal.ragged_dims / max(group.ragged_dims, 1), 3)
        sizes = [group.example_bytes[i] for i in indices]
        if signal.spread**4 < max(sizes) / min(sizes):  # mostly a fixed part, like a shared prefix
            power = 0
        room = sum(size**power for size in sizes) / signal.excess
        self.room[power] = min(room, self.room.get(power, room))
        if signal.ragged_dims > 1:
            self.grids.add(power)

    def halve(self, group: Group, indices: Sequence[int]) -> None:
        """These examples have run out of memory together."""
        room = sum(map(group.example_bytes.__getitem__, indices)) / 2
        self.room[1] = min(room, self.room.get(1, room))

    def review(self, group: Group, run: Pass, calls: int) -> None:
        """A pass has ended, whose rules made this many calls for single examples or groups."""
        if run.weights * WEIGHTS_SHARE > self.base:
            self.has_weights = True
        elif calls * OPS_PER_CALL >= run.ops * run.count > 0 and self.room:
            self.futile = _mean_bytes(group, run.indices) / 2


def _mean_bytes(group: Group, indices: Sequence[int]) -> float:
    return sum(map(group.example_bytes.__getitem__, indices)) / len(indices)
