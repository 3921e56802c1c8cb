"""Narrowing: drop examples from a running pass, and leave the others' values as they were."""

from __future__ import annotations

import functools
import itertools
import re
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from nestvmap._compat import _autograd, _torch
from nestvmap.batching.size import Size, make_size
from nestvmap.batching.state import Pass
from nestvmap.batching.tensor import BatchedNested, from_batch, pending
from nestvmap.kernels.transfer import upload
from nestvmap.nested import Jagged, Partition
from nestvmap.nested.batchwise import rows_from
from nestvmap.nested.partition import from_array

# These only move or add gradients.
_LINEAR = re.compile(
    "(Add|Sub|Rsub|Neg|Sum|View|UnsafeView|Expand|Clone|Cat|Stack|Slice|Select|IndexSelect|Squeeze"
    "|Unsqueeze|T|Transpose|Permute|(Unsafe)?Split|SplitWithSizes|Unbind|Embedding|Relu|Where)Backward"
)
# The gradients of these are products of what they have saved, and so finite if that is.
_PRODUCT = re.compile("(Mm|Addmm|Bmm|Convolution|Mul|Tanh|Sigmoid|Softmax)Backward")


def as_index(places: Sequence[int]) -> Any:
    """Places in rising order as a slice if they have no gap, since that takes a view."""
    if places and places[-1] - places[0] + 1 == len(places):
        return slice(places[0], places[-1] + 1)
    with _torch.lasting():  # it may cut tensors from outside the current torch.func transform
        return from_array(array("q", places))


def places_in(whole: Sequence[int], part: Sequence[int]) -> Sequence[int]:
    """Where the examples numbered `part` stand among those numbered `whole`."""
    if isinstance(whole, range):
        if isinstance(part, range):
            return range(part.start - whole.start, part.stop - whole.start)
        return [i - whole.start for i in part] if whole.start else part
    place = {index: i for i, index in enumerate(whole)}
    return [place[index] for index in part]


def take(batch: Tensor | Jagged, index: Any) -> Any:
    """The examples at a slice, or at a CPU tensor of places."""
    if isinstance(batch, Jagged) or type(index) is slice:
        return batch[index]
    if (
        len(batch)
        and batch.stride(0) == 0
        and not (batch.requires_grad or _torch.functorch_active())
    ):
        return batch[0].expand(len(index), *batch.shape[1:])  # one shared tensor needs no copies
    return batch.index_select(0, upload(index, batch.device))


def concatenate(batches: Sequence[Tensor | Jagged]) -> Any:
    """All the examples in order. A dim is ragged if it is in any batch, or if they differ."""
    if len(batches) == 1:
        return batches[0]
    ragged = [batch.ragged_dims[0] for batch in batches if isinstance(batch, Jagged)] or [
        d for d in range(1, len(batches[0].shape)) if len({b.shape[d] for b in batches}) > 1
    ]
    with _torch.no_autocast():  # whose `cat` refuses the other half-precision dtype
        if not ragged:
            return torch.cat(list(batches))  # type: ignore[arg-type]
        return Jagged.cat(
            [b if isinstance(b, Jagged) else as_jagged(b, ragged[0]) for b in batches]
        )


def as_jagged(batch: Tensor, dim: int) -> Jagged:
    rows = Partition(torch.full((len(batch),), batch.shape[dim], device="cpu"))
    dims = (*batch.shape[1:dim], rows, *batch.shape[dim + 1 :])
    return Jagged(batch.movedim(dim, 1).flatten(0, 1), dims, (dim - 1,), rows)


def adopt(run: Pass, batch: Tensor | Jagged, indices: Sequence[int]) -> Any:
    """This pass's share of a batch that was put aside for the examples numbered `indices`."""
    if run.plain:
        return batch[indices.index(run.indices[0])]
    if len(indices) != len(run.indices):
        batch = take(batch, as_index(places_in(indices, run.indices)))
    return from_batch(run, batch)


def narrow(run: Pass, places: Sequence[int], exact: bool) -> None:
    """Keep only the examples at these places, in every value that is still in use.

    Unless `exact`, the gradients do not matter, so a shared weight is never copied.
    """
    index, tensors = as_index(places), run.batch.live_tensors()
    rows: dict[int, Any] = {id(None): index}
    cut: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}  # many views share one buffer
    for x in itertools.filterfalse(pending, tensors):
        grid = x.grid if x.axes else None
        if grid is not None and id(grid) not in rows:
            with _torch.lasting():
                rows[id(grid)] = _rows(grid.rows.partition, index)
        key = id(x.packed), id(grid)
        if key not in cut:
            with _autograd.where_made(x.packed), _torch.outside_checkpoints():
                same = not (exact or x.axes or x.packed.stride(0))
                cut[key] = x.packed, take(x.packed, slice(len(places)) if same else rows[id(grid)])
        x.packed = cut[key][1]
        x.packed.nestvmap_narrowed = True
    numbers = run.batch.live_numbers()
    run.batch.keep(places)
    for number in numbers:
        with _torch.lasting():
            number.values = number.values[index]
        if type(number) is Size:  # sizes that have become equal must be one object again
            number.stand_for(make_size(run, number.values))
    for x in tensors:
        x.dims = tuple([d.canonical if type(d) is Size else d for d in x.dims])


def was_narrowed(packed: Tensor) -> bool:
    """Whether earlier ops used a wider buffer than this one."""
    return hasattr(packed, "nestvmap_narrowed")


def _rows(partition: Partition, index: Any) -> Any:
    offsets = partition.offsets(partition.host.device)
    if type(index) is slice:
        return slice(int(offsets[index.start]), int(offsets[index.stop]))
    return rows_from(offsets[index], Partition(partition.host[index]), index.device)


def recorded(tensors: Sequence[BatchedNested], level: int | None) -> list[Any]:
    """The nodes that made these tensors, for autograd and for each transform up to `level`."""
    buffers = [x.pending.buffer if pending(x) else x.packed for x in tensors]
    return [t.grad_fn for x in buffers for t in _autograd.layers(x, level)]


def taints_gradients(nodes: Sequence[Any], first_node: int) -> bool:
    """Whether dropped examples could put NaN into the gradients of the others' results.

    Backward still passes through their rows of the earlier ops, with gradients of zero. That adds
    nothing, unless a derivative there is infinite, as of `sqrt` at 0. So try each node on zeros.
    """
    found: dict[int, Tensor] = {}
    try:
        with torch.no_grad():
            for node in _autograd.nodes_behind(nodes, first_node):
                kind: Any = type(node)
                if (probe := _probe_for(kind)) is not None:
                    found.update({id(t): t for t in probe(node)})
            tensors = list(map(_torch.unwrapped, found.values()))
            tensors = [t for t in tensors if t.is_floating_point() or t.is_complex()]
            narrow = [t.float() if t.dtype == torch.float16 else t for t in tensors]
            return bool(tensors) and not torch.nn.utils.get_total_norm(narrow, 1).isfinite()
    except RuntimeError:  # this node cannot be tried on its own
        return True


@functools.lru_cache(maxsize=1024)
def _probe_for(kind: type) -> Callable[[Any], list[Tensor]] | None:
    """What gives tensors that are all finite if a node of this kind turns zeros into zeros."""
    if issubclass(kind, BackwardCFunction):  # the user's need not be linear
        return lambda node: [t / (t == 0) for t in _autograd.backward_of_zeros(node)]
    if _LINEAR.match(kind.__name__):
        return None
    is_product = _PRODUCT.match(kind.__name__)
    return _autograd.saved_by(kind) if is_product else _autograd.backward_of_zeros
