"""How a dense matrix op runs on per-example operands, given the signature of its core dims.

A signature such as "nn,nk->nk" names the last dims of the operands and results; the dims before
them are batch dims. If the core is fixed, the rows of the buffer are one more batch dim. If it is
ragged, small matrices are padded with zeros, and square ones with an identity block. Large ones get
a call for each size.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.arithmetic import smaller
from nestvmap.batching.layout import (
    Frame,
    batched,
    broadcast_size,
    to_fixed,
    to_ragged,
)
from nestvmap.batching.registry import Op
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size, require_same
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested, dense, wrap
from nestvmap.batching.toolkit.blocks import Alike, Blocks
from nestvmap.batching.toolkit.dims import shape_of
from nestvmap.kernels.reference import as_column


def _bind(operands: Sequence[Tensor], cores: Sequence[str]) -> tuple[list[Tensor], dict[str, Any]]:
    """The size of each letter, and the operands with exactly those sizes."""
    sizes: dict[str, Any] = {}
    bound = []
    for x, core in zip(operands, cores, strict=True):
        if x.ndim < len(core):
            raise Decline("an operand has too few dims")
        for dim, letter in enumerate(core, x.ndim - len(core)):
            have = shape_of(x)[dim]
            want = sizes.setdefault(letter, have)
            require_same(have, want)
            if have is not want and Size in (type(have), type(want)):
                x = (
                    to_ragged(batched(x), dim, want)
                    if type(want) is Size
                    else to_fixed(batched(x), [dim])
                )
        bound.append(x)
    return bound, sizes


def _each(f: Callable[..., Any], *outs: Any) -> Any:
    """Map over the corresponding tensors of results that are tensors or tuples of them."""
    if isinstance(outs[0], Tensor):
        return f(0, *outs)
    return type(outs[0])([f(i, *parts) for i, parts in enumerate(zip(*outs))])


def _over_rows(f: Op, operands: Sequence[Tensor], ranks: Sequence[int]) -> Any:
    """Call `f` once, with the ragged batch dims merged into a leading one."""
    leads = [shape_of(x)[: x.ndim - rank] for x, rank in zip(operands, ranks)]
    frame = _batch_frame(operands, leads)
    # Torch copies a shared operand for each row, and an operand that broadcasts likewise.
    if frame.run.budget:
        stacked = math.prod(d for d in frame.dims if type(d) is not Size)
        cores = sum(math.prod(shape_of(x)[len(lead) :]) for x, lead in zip(operands, leads))
        frame.grid.reserve(stacked * cores * operands[0].dtype.itemsize // len(operands))
    placed = [
        Frame(frame.run, (*frame.dims, *shape_of(x)[len(lead) :]), frame.axes).fill(x)
        if type(x) is BatchedNested or lead or i
        else x  # a shared matrix is factored once
        for i, (x, lead) in enumerate(zip(operands, leads))
    ]
    skip = 1 + len(frame.dims) - len(frame.axes)
    return _each(
        lambda _, t: wrap(frame.run, t, (*frame.dims, *t.shape[skip:]), frame.axes), f(*placed)
    )


def _batch_frame(operands: Sequence[Tensor], leads: Sequence[Sequence[Any]]) -> Frame:
    run = current()
    if len(operands) == 1:
        return Frame(run, leads[0], batched(operands[0]).axes)
    dims: list[Any] = [1] * max(map(len, leads))
    for lead in leads:
        for i, size in enumerate(lead, len(dims) - len(lead)):
            dims[i] = broadcast_size(dims[i], size)
    return Frame(run, dims)


def _with_diagonal(block: Tensor, n: Tensor, value: Any) -> Tensor:
    """Put `value` on the diagonal of the padding of square matrices of size `n`."""
    at = torch.arange(block.shape[-1], device=block.device)
    return torch.where((at == at[:, None]) & (at >= as_column(n, block.ndim)), value, block)


def _blocks_for(
    operands: Sequence[Tensor], ragged: Sequence[Size], sizes: dict[str, Any]
) -> Alike | Blocks:
    own = [x for x in operands if type(x) is BatchedNested]
    if not own[0].run.traced and all(n.at_least(1) for n in ragged):
        elements = sum(x.packed.numel() for x in own)
        if (alike := Alike.if_large(own[0], ragged, elements)) is not None:
            return alike
    return Blocks(own[0].run, ragged, sum(n for n in sizes.values() if type(n) is not Size))


def on_core(
    f: Op, operands: Sequence[Tensor], signature: str, pads: str = "", filler: Op | None = None
) -> Any:
    """Apply `f`. Letters in `pads` may be ragged; the result's "r" is the smaller of m and n.

    `filler(block)` gives what the padding of a square matrix gets on its diagonal instead of 1.
    """
    given, _, results = signature.partition("->")
    cores = given.split(",")
    operands, sizes = _bind(operands, cores)
    ragged = {letter: size for letter, size in sizes.items() if type(size) is Size}
    if not ragged:
        return _over_rows(f, operands, [len(core) for core in cores])
    leads = [shape_of(x)[: x.ndim - len(core)] for x, core in zip(operands, cores)]
    if not ragged.keys() <= set(pads) or any(type(d) is Size for lead in leads for d in lead):
        raise Decline("the size of the matrix differs between examples")
    run, rank = current(), max(map(len, leads))
    blocks = _blocks_for(operands, list(ragged.values()), sizes)
    columns = []
    for i, (x, core, lead) in enumerate(zip(operands, cores, leads)):
        if type(x) is BatchedNested or lead or i:
            x = batched(x)[(None,) * (rank - len(lead))] if rank > len(lead) else batched(x)
        column = blocks.stack(x)
        if core == "nn" and "n" in ragged and type(blocks) is Blocks:
            lengths = blocks.stack(dense(run, ragged["n"].partition.on(x.device)))
            column = [
                _with_diagonal(a, n, filler(a) if filler else 1) for a, n in zip(column, lengths)
            ]
        columns.append(column)
    if "r" in results:
        sizes["r"] = smaller(sizes["m"], sizes["n"])
    shapes = [[sizes[letter] for letter in core] for core in results.split(",")]
    return _each(lambda i, *parts: blocks.cut(parts, shapes[i]), *map(f, *columns))
