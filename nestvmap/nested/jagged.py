"""`Jagged`: a batch of tensors whose sizes differ, in one packed buffer."""

from __future__ import annotations

from torch import Tensor

from nestvmap.nested.partition import Partition


class Jagged:
    """A batch of tensors that differ in one or more dims."""

    def __init__(
        self,
        packed: Tensor,
        dims: tuple[int | Partition, ...],
        axes: tuple[int, ...],
        rows: Partition,
    ) -> None:
        """Trusts its arguments; users build one with `nestvmap.jagged` or a `from_` method.

        `dims` is one example's shape and `axes` lists its ragged dims, outermost in memory first.
        `packed` is (rows, *fixed dims in order). `rows` is the product of the ragged dims.
        """
        self._packed, self._dims, self._axes, self._rows = packed, dims, axes, rows
