"""`Jagged`: a batch of tensors whose sizes differ, in one packed buffer."""

from __future__ import annotations

import torch
from torch import Tensor

from nestvmap.nested import batchwise, layout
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

    @property
    def _parts(self):
        return self._packed, self._dims, self._axes, self._rows

    def values(self):
        return self._packed

    def offsets(self):
        return self._rows.offsets(self._packed.device)

    def lengths(self, dim=None):
        return self._dims[self._axes[0] if dim is None else dim - 1].on(self._packed.device)

    def __len__(self):
        return self._rows.count

    def unbind(self):
        return layout.unbind(self._parts)

    def __iter__(self):
        return iter(self.unbind())

    def __getitem__(self, index):
        if isinstance(index, int):
            return Jagged(*batchwise.narrow(self._parts, range(len(self))[index], 1)).unbind()[0]
        if isinstance(index, slice):
            index = range(len(self))[index]
            if index.step == 1:
                return Jagged(*batchwise.narrow(self._parts, index.start, len(index)))
        return Jagged(*batchwise.select(self._parts, torch.as_tensor(index, dtype=torch.int64)))

    @staticmethod
    def cat(batches):
        return Jagged(*batchwise.cat([b._parts for b in batches]))

    def to_nested(self, layout=torch.jagged):
        if layout == torch.strided:
            return torch.nested.as_nested_tensor(list(self.unbind()))
        d = self._axes[0]
        return torch.nested.nested_tensor_from_jagged(
            self._packed.movedim(0, d), self.offsets(), jagged_dim=d + 1
        )
