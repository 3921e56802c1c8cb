"""`Jagged` as a pytree node: its one leaf is the values, and the lengths are its structure."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap._compat._torch import pytree
from nestvmap.errors import RaggedShapeError
from nestvmap.nested import checks, layout
from nestvmap.nested.container import Jagged
from nestvmap.nested.partition import Partition


class Structure:
    """Everything about a batch but its values. Two are equal if their ragged dims are."""

    def __init__(self, batch: Jagged) -> None:
        _, self.dims, self.axes, self.rows = batch._parts
        self.total = (
            batch._packed.shape[0] if isinstance(batch._packed, Tensor) else self.rows.total
        )

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Structure)
            and self.axes == other.axes
            and len(self.dims) == len(other.dims)
            and all(
                layout.ragged(self.dims, d).equals(layout.ragged(other.dims, d)) for d in self.axes
            )
        )

    def __hash__(self) -> int:
        return hash((self.axes, len(self.dims), self.rows.count))

    def __repr__(self) -> str:
        return ", ".join(f"j{d + 1}={layout.ragged(self.dims, d).preview()}" for d in self.axes)


def _is_exported(batch: Jagged) -> bool:
    """A program cannot keep lengths that it computes in its structure, so they become leaves."""
    exporting = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
    return exporting and _torch.is_traced(batch._rows.lengths)


def _flatten(batch: Jagged) -> tuple[list[Any], Structure | list[int]]:
    if _is_exported(batch):
        packed, dims, axes, _ = batch._parts
        return [packed, *(layout.ragged(dims, d).lengths for d in axes)], list(axes)
    return [batch._packed], Structure(batch)


def _flatten_with_keys(batch: Jagged) -> tuple[list[tuple[Any, Any]], Any]:
    (packed, *lengths), context = _flatten(batch)
    keys = [pytree.GetAttrKey("_packed"), *map(pytree.SequenceKey, range(len(lengths)))]
    return list(zip(keys, [packed, *lengths])), context


def _from_leaves(axes: list[int], packed: Any, *lengths: Any) -> Jagged:
    if not all(isinstance(x, Tensor) for x in (packed, *lengths)):
        raise RaggedShapeError("Under torch.export, the leaves of a Jagged must stay tensors.")
    own = [checks.fits(checks.integers(n, "lengths"), 2**62) for n in lengths]
    parts = layout.assemble(packed[:], list(map(Partition, own)), tuple(axes))
    checks.lengths(parts[3].lengths, packed.shape[0])
    return Jagged(*parts)


def _unflatten(leaves: Any, structure: Structure | list[int]) -> Jagged:
    if isinstance(structure, list):
        return _from_leaves(structure, *leaves)
    (leaf,) = leaves
    dims, axes = structure.dims, structure.axes
    if isinstance(leaf, Tensor):
        rank = 1 + len(dims) - len(axes)
        if leaf.ndim != rank or leaf.shape[0] != structure.total:
            raise RaggedShapeError(
                f"The values of this Jagged have {structure.total} rows and {rank} dims, and "
                f"cannot be replaced by a tensor of shape {tuple(leaf.shape)}. "
                "To compute on each example, use nestvmap.vmap, or nestvmap.install() for torch's."
            )
        dims = layout.with_fixed([layout.ragged(dims, d) for d in axes], axes, leaf.shape[1:])
    # The constructor would mark the leaf, which is the caller's own and need not be a tensor.
    batch = Jagged.__new__(Jagged)
    batch._packed, batch._dims, batch._axes, batch._rows = leaf, dims, axes, structure.rows
    batch._shape = leaf.shape if isinstance(leaf, Tensor) else None
    return batch


pytree.register_pytree_node(
    Jagged,
    _flatten,
    _unflatten,
    serialized_type_name="nestvmap.Jagged",
    flatten_with_keys_fn=_flatten_with_keys,
)
