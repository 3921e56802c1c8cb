"""The rows of a packed buffer: which example, and which place in it, each one is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching import budget
from nestvmap.batching.arithmetic import product
from nestvmap.batching.signals import Shrink
from nestvmap.batching.size import Size, constant_size
from nestvmap.batching.state import Pass
from nestvmap.kernels.transfer import take
from nestvmap.nested import Partition


class Grid:
    """Each example's ragged `sizes`, laid out row-major, one example after another.

    With no sizes there is one row per example. Get one from `grid_of`, which shares the caches.
    """

    def __init__(self, run: Pass, sizes: tuple[Size, ...]) -> None:
        self.run, self.sizes = run, sizes
        self._cache: dict[Any, Any] = {}
        rows: Any
        if len(sizes) == 1:
            rows = sizes[0]
        else:
            rows = product(s if s.constant is None else s.constant for s in sizes)
        self.rows: Size = rows if type(rows) is Size else constant_size(run, rows)

    def _cached(self, key: Any, compute: Callable[[], Any]) -> Any:
        if key not in self._cache:
            with _torch.lasting():
                self._cache[key] = compute()
        return self._cache[key]

    @property
    def total(self) -> int:
        return self.rows.partition.total

    def reserve(self, row_bytes: int, shared: int = 0) -> None:
        """Call before making a buffer with these rows. If it is too large, the pass narrows.

        A buffer may always be as large as the `shared` bytes of weights that it is computed with.
        """
        run = self.run
        if not run.budget or run.count == 1 or self.total * row_bytes <= run.budget * budget.SLACK:
            return
        allowed = max(budget.allowance(run.budget, run.device, run.ops, run.records()), shared)
        if (excess := self.total * row_bytes / allowed) > budget.SLACK:
            with _torch.lasting():
                fit = int((self.offsets(run.host)[1:] <= int(allowed // row_bytes)).sum())
            spread = self.rows.partition.max / max(self.rows.partition.min, 1)
            run.leave_batch(Shrink(max(fit, 1), excess, len(self.sizes), spread))

    def offsets(self, device: torch.device) -> Tensor:
        """(batch + 1,): the first row of each example, then the total."""
        return self.rows.partition.offsets(device)

    def owners(self, device: torch.device) -> Tensor:
        """(total,): the example of each row."""
        return self.rows.partition.owners(device)

    def outer(self, depth: int) -> Grid:
        """The grid of the first `depth` sizes."""
        return grid_of(self.run, self.sizes[:depth])

    def segments(self, depth: int, device: torch.device) -> Partition:
        """The runs of rows that share an example and their first `depth` coordinates.

        There is one, possibly empty, for each row of `outer(depth)`.
        """
        if depth == 0:
            return self.rows.partition

        def compute() -> Partition:
            inner, outer = grid_of(self.run, self.sizes[depth:]).rows, self.outer(depth)
            lengths = inner.partition.on(device).index_select(0, outer.owners(device))
            if lengths.is_cpu or self.run.traced:
                return Partition(lengths, self.total)
            recount = partial(torch.repeat_interleave, inner.values, outer.rows.values)
            return Partition(lengths, self.total, recount=recount)

        return self._cached(("segments", depth, device), compute)

    def coordinate(self, k: int, device: torch.device) -> Tensor:
        """(total,): each row's index along `sizes[k]`."""
        last = len(self.sizes) - 1
        lines = self.segments(last, device)
        if k == last:
            return lines.positions(device)
        return self._cached(
            ("coordinate", k, device),
            lambda: self.outer(last).coordinate(k, device).index_select(0, lines.owners(device)),
        )

    def locate(self, owners: Tensor, coordinates: Sequence[Tensor]) -> Tensor:
        """The rows at these coordinates of these examples. All broadcast; nothing is checked."""
        if not self.sizes:
            return owners
        row = coordinates[0]
        for size, coordinate in zip(self.sizes[1:], coordinates[1:]):
            row = row * take(size.partition.on(owners.device), owners) + coordinate
        return row + take(self.offsets(owners.device), owners)

    def project(self, kept: tuple[int, ...], device: torch.device) -> Tensor:
        """(total,): for each row, the matching row of the grid of `sizes[k] for k in kept`."""
        if kept == tuple(range(len(kept))):
            return self.segments(len(kept), device).owners(device)
        source = grid_of(self.run, tuple(self.sizes[k] for k in kept))
        return self._cached(
            ("project", kept, device),
            lambda: source.locate(self.owners(device), [self.coordinate(k, device) for k in kept]),
        )

    def among_all_pairs(self, device: torch.device) -> Tensor:
        """(total,): for two sizes, each row's place in a matrix of all examples by all examples."""

        def compute() -> Tensor:
            m, n = (size.partition.owners(device) for size in self.sizes)
            return (m.unsqueeze(1) == n).view(-1).nonzero().view(-1)

        return self._cached(("among all pairs", device), compute)

    def block(self, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """For padding to (batch, longest) on the CPU, with each example's last row. None is empty.

        Gives each place's row, each row's place, and where the padding is: as (batch, longest, 1,
        1) flags, and as (batch, 1, 1, longest) zeros with -inf.
        """

        def compute() -> tuple[Tensor, ...]:
            lengths, host = self.rows.values[:, None], self.run.host
            steps = torch.arange(self.rows.high, device=host)
            rows, real = self.offsets(host)[:-1, None] + steps.minimum(lengths - 1), steps < lengths
            places, mask = real.view(-1).nonzero()[:, 0], real.to(dtype).log()[:, None, None]
            return rows.view(-1), places, ~real[..., None, None], mask

        return self._cached(("block", dtype), compute)

    def line_starts(self, kept: tuple[int, ...], device: torch.device) -> Tensor:
        """`project` for the first row of each line along the last size, which `kept` ends with."""

        def compute() -> Tensor:
            lines = self.outer(len(self.sizes) - 1)
            owners, source = lines.owners(device), grid_of(self.run, [self.sizes[k] for k in kept])
            at = [lines.coordinate(k, device) for k in kept[:-1]]
            return source.locate(owners, [*at, torch.zeros_like(owners)])

        return self._cached(("line starts", kept, device), compute)


def grid_of(run: Pass, sizes: Sequence[Any]) -> Grid:
    key = ("grid", *map(id, sizes))
    grid = run.cache.get(key)
    if grid is None:
        grid = run.cache[key] = Grid(run, tuple(sizes))
    return grid
