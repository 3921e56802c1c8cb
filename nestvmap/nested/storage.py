"""The stored form of a batch, for pickle, `torch.save` and `deepcopy`.

Version 1 is a dict:

    version       1
    values        tensor (rows, *fixed dims)
    ragged_dims   list of ints, counting the batch as dim 0, outermost in `values` first
    lengths       for each of those, a bytearray of little-endian int64, one per example

Lengths are not tensors because `map_location` would move them off the host, and because torch's
older file format fills tensors only after the whole object is built, too late to check them.
Every version must stay readable: add a reader for a new one, and never change an old one.
"""

from __future__ import annotations

import sys
from array import array
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.errors import NestvmapError, RaggedShapeError
from nestvmap.nested import checks, layout
from nestvmap.nested.layout import Parts
from nestvmap.nested.partition import Partition, from_array

VERSION = 1


def dump(parts: Parts) -> dict[str, Any]:
    packed, dims, axes, _ = parts
    values = packed.detach()
    if values.untyped_storage().nbytes() > values.nbytes:  # a view would take its whole base along
        values = values.clone()
    return {
        "version": VERSION,
        "values": values.requires_grad_() if packed.requires_grad else values,
        "ragged_dims": [d + 1 for d in axes],
        "lengths": [_encode(layout.ragged(dims, d).host) for d in axes],
    }


def load(state: Any) -> Parts:
    if not isinstance(state, dict) or "version" not in state:
        raise _damaged("it has no version")
    if state["version"] != VERSION:
        raise NestvmapError(
            f"This Jagged was saved in format version {state['version']!r}, and this release of "
            f"nestvmap reads only version {VERSION}. Upgrade nestvmap."
        )
    values, ragged_dims, stored = (
        state.get("values"),
        state.get("ragged_dims"),
        state.get("lengths"),
    )
    if not isinstance(values, Tensor) or values.layout != torch.strided or not values.ndim:
        raise _damaged("`values` is not a dense tensor with rows")
    if not isinstance(ragged_dims, list) or not isinstance(stored, list):
        raise _damaged("`ragged_dims` or `lengths` is not a list")
    if not ragged_dims or len(ragged_dims) != len(stored):
        raise _damaged(f"it has ragged dims {ragged_dims} and {len(stored)} sets of lengths")
    rank = values.ndim - 1 + len(ragged_dims)
    for i, d in enumerate(ragged_dims):
        if type(d) is not int or not 1 <= d <= rank or d in ragged_dims[:i]:
            raise _damaged(f"ragged_dims[{i}] is {d!r}, which is repeated or not in 1 to {rank}")
    with _torch.lasting():
        lengths = [_decode(data, d) for data, d in zip(stored, ragged_dims)]
        _check_rows(lengths, values.shape[0])
    return layout.assemble(
        values, list(map(Partition, lengths)), tuple([d - 1 for d in ragged_dims])
    )


def _check_rows(lengths: list[Tensor], rows: int) -> None:
    counts = [len(x) for x in lengths]
    if min(counts) != max(counts):
        raise _damaged(f"its ragged dims have {counts} examples")
    sizes = torch.stack(lengths, 1)
    too_large = sizes.double().prod(1) > min(rows, 2**63 - 1024)  # in int64 it could wrap around
    if too_large.any():
        i = checks.first_true(too_large)
        raise _damaged(f"example {i} has lengths {sizes[i].tolist()}, but there are {rows} rows")
    total = checks.total(sizes.prod(1), rows)
    if total != rows:
        raise _damaged(f"the lengths add up to {total} rows, but `values` has {rows}")


def _encode(lengths: Tensor) -> bytearray:
    numbers = array("q", lengths.tolist())
    if sys.byteorder == "big":
        numbers.byteswap()
    return bytearray(numbers)


def _decode(data: Any, dim: int) -> Tensor:
    if not isinstance(data, bytearray) or len(data) % 8:
        raise _damaged(f"the lengths of dim {dim} are not 8-byte integers")
    numbers = array("q", data)
    if sys.byteorder == "big":
        numbers.byteswap()
    lengths = from_array(numbers)
    if (lengths < 0).any():
        i = checks.first_true(lengths < 0)
        raise _damaged(f"example {i} has length {int(lengths[i])} in dim {dim}")
    return lengths


def _damaged(why: str) -> RaggedShapeError:
    return RaggedShapeError(f"This saved Jagged is inconsistent: {why}.")
