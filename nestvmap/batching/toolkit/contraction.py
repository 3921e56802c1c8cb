"""The one product behind matmul, einsum and their relatives.

Every dim of the two operands has a label. A label is a batch dim (in both operands and the
result), a free dim (in one operand and the result) or contracted (in both operands only). Ragged
batch dims cut the rows into segments, and fixed ones are the kernels' heads. Which of the other
groups are ragged picks the kernel:

    left free   contracted   right free
    fixed       fixed        fixed        one batched matmul
    ragged      fixed        fixed        segment_matmul
    fixed       ragged       fixed        segment_outer
    ragged      fixed        ragged       pair_product
    ragged      ragged       fixed        pair_matmul
    ragged      ragged       ragged       pair_compose
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap import kernels
from nestvmap._compat import _torch
from nestvmap.batching import picks
from nestvmap.batching.grid import grid_of
from nestvmap.batching.layout import (
    agree,
    batched,
    broadcast_size,
    expand,
    reorder,
    to_fixed,
    to_ragged,
)
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size, same
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested, pending, wrap
from nestvmap.batching.toolkit.dims import is_one, ragged_dims_in, shape_of
from nestvmap.batching.toolkit.dtypes import is_inexact
from nestvmap.batching.toolkit.gradients import may_be_differentiated
from nestvmap.batching.toolkit.per_example import separately
from nestvmap.kernels.pair import pair_compose
from nestvmap.kernels.thresholds import CPU
from nestvmap.nested import Partition

Labels = Sequence[Hashable]


class Term(NamedTuple):
    """A per-example or shared tensor, and a distinct label for each of its dims."""

    x: Any
    labels: Labels

    def size(self, label: Hashable) -> Any:
        return shape_of(self.x)[self.labels.index(label)]

    @property
    def ragged(self) -> list[Hashable]:
        """The labels of the ragged dims, in memory order."""
        return [self.labels[a] for a in self.x.axes] if type(self.x) is BatchedNested else []

    @property
    def fixed(self) -> list[Hashable]:
        return [k for k, d in zip(self.labels, shape_of(self.x)) if type(d) is not Size]

    def without(self, gone: Labels) -> Term:
        """Summed over these labels."""
        term = self
        for summed in (False, True):
            dims = [i for i, k in enumerate(term.labels) if k in gone]
            dims = [i for i in dims if summed or is_one(shape_of(term.x)[i])]
            if dims:
                x = term.x.sum(dims) if summed else term.x.squeeze(dims)
                term = Term(x, [k for i, k in enumerate(term.labels) if i not in dims])
        return term

    def arranged(self, labels: Labels) -> Tensor:
        """With its dims in this order, and a dim of size 1 for each label that it lacks."""
        x, order = self.x, [self.labels.index(k) for k in labels if k in self.labels]
        if order != sorted(order):
            x = x.permute(order)
        for i, k in enumerate(labels):
            if k not in self.labels:
                x = x.unsqueeze(i)
        return x

    def into_rows(self, labels: Labels) -> Term:
        """With these dims ragged, except those of size 1."""
        x = self.x
        for k in labels:
            if not is_one(self.size(k)):
                x = to_ragged(x, self.labels.index(k))
        return Term(x, self.labels)

    def folded(self, rows: Labels, *groups: Labels) -> Tensor:
        """(rows in this order, one dim for each group). Fixed dims in no group have size 1."""
        x = reorder(self.x, [self.labels.index(k) for k in rows])
        packed, fixed = agree(x.packed, x.grid), self.fixed
        places = [[1 + fixed.index(k) for k in group] for group in groups]
        order = [place for group in places for place in group]
        shape = [math.prod(packed.shape[place] for place in group) for group in places]
        if order != sorted(order):
            packed = packed.permute(*(i for i in range(packed.ndim) if i not in order), *order)
        return packed.reshape(packed.shape[0], *shape)


def contract(a: Term, b: Term, out: Labels) -> Tensor:
    """The product of two terms, summed over the labels that are not in `out`. Sizes broadcast."""
    if pending(a.x) and pending(b.x) and (crossed := _of_all_pairs(a, b, out)) is not None:
        return crossed
    for k in [k for k in a.labels if k in b.labels]:
        if a.size(k) is not b.size(k):
            a, b = _broadcast_label(a, b, k, k in out)
    summed = [k for k in a.labels if k in b.labels and k not in out and not is_one(a.size(k))]
    a, b = (t.without([k for k in t.labels if k not in out and k not in summed]) for t in (a, b))
    if not summed:
        return a.arranged(out) * b.arranged(out)
    require_multipliable(a.x, b.x)
    if type(a.x) is not BatchedNested:
        a, b = b, a
    if type(b.x) is not BatchedNested:
        return _with_shared(a, b, out)
    # A free dim whose sizes all agree costs no raggedness, and a dense product is faster.
    free = [
        (k, t.size(k)) for t, other in ((a, b), (b, a)) for k in t.ragged if k not in other.labels
    ]
    even = {k: size for k, size in free if size.constant is not None}
    if even:
        a, b = (
            Term(to_fixed(t.x, [i for i, k in enumerate(t.labels) if k in even]), t.labels)
            for t in (a, b)
        )
    if set(a.ragged) < set(b.ragged):
        a, b = b, a
    result: Any = _Product(a, b, out).compute()
    for k, size in even.items():
        result = to_ragged(result, out.index(k), size)
    return result


def _of_all_pairs(a: Term, b: Term, out: Labels) -> Tensor | None:
    common = [k for k in a.labels if k in b.labels]
    for p, q in ((a, b), (b, a)) if len(common) == 1 else ():
        if [k for k in (*p.labels, *q.labels) if k not in common] == list(out):
            return picks.product(p.x, p.labels.index(common[0]), q.x, q.labels.index(common[0]))
    return None


def matrix_product(a: BatchedNested, b: BatchedNested) -> BatchedNested | None:
    """`a @ b` without labels, which cost more than a small kernel does. None if it needs them.

    It does if leading dims broadcast or are ragged, or if a ragged size is the same everywhere.
    """
    run, lead, device = a.run, a.dims[:-2], a.device
    if run.traced or a.dtype != b.dtype or not a.dtype.is_floating_point:
        return None
    if pending(a) and pending(b):
        return None
    if (lead or b.ndim > 2) and (
        a.ndim != b.ndim or min(a.axes + b.axes, default=a.ndim) < len(lead) or lead != b.dims[:-2]
    ):
        return None
    rows, columns = a.dims[-2:-1], b.dims[-1:] if b.ndim > 1 else ()
    m, k, n = rows[0] if rows else 1, a.dims[-1], columns[0] if columns else 1
    inner = b.dims[-2 if columns else -1]
    if k is not inner and (type(k) is Size or type(inner) is Size or k != inner):
        return None
    x, y, heads, dims = a.packed, b.packed, math.prod(lead), lead + rows + columns
    if type(m) is not Size:
        if type(n) is Size:
            return None
        if run.count * heads * m * n * 8 > run.budget:
            grid_of(run, ()).reserve(heads * m * n * x.itemsize)
        if type(k) is Size:
            x, y = x.reshape(x.shape[0], heads, m), y.reshape(y.shape[0], heads, n)
            out = kernels.segment_outer(x, y, k.partition.offsets(device))
        else:
            out = x.reshape(run.count, heads, m, k) @ y.reshape(run.count, heads, k, n)
        return wrap(run, out.view(run.count, *dims), dims, ())
    if m.low == m.high:
        return None
    if type(n) is Size:
        if n.low == n.high:
            return None
        grid = grid_of(run, (m, n))
        if not lead and type(k) is not Size and _is_tiny(x, y):
            return wrap(run, F.linear(x, y).take(grid.among_all_pairs(device)), dims, (0, 1))
        grid.reserve(heads * x.itemsize)
        if type(k) is Size:
            return None
        x, y = x.reshape(x.shape[0], heads, k), y.reshape(y.shape[0], heads, k)
        offsets, others = m.partition.offsets(device), n.partition.offsets(device)
        out = kernels.pair_product(x, y, offsets, others, grid.offsets(device), grid.total)
        return wrap(run, out.view(grid.total, *lead), dims, (len(lead), len(lead) + 1))
    total, offsets = m.partition.total, m.partition.offsets(device)
    if total * heads * n * 8 > run.budget:
        grid_of(run, (m,)).reserve(heads * n * x.itemsize)
    if type(k) is Size:
        x, y = x.reshape(x.shape[0], heads), y.reshape(y.shape[0], heads, n)
        pairs = k.partition.offsets(device), a.grid.offsets(device)
        out = kernels.pair_matmul(x, y, offsets, *pairs, total, a.axes[0] > a.axes[1])
    else:
        x, y = x.reshape(total, heads, k), y.reshape(run.count, heads, k, n)
        out = kernels.segment_matmul(x, y, offsets)
    return wrap(run, out.view(total, *lead, *columns), dims, (len(lead),))


def _is_tiny(x: Tensor, y: Tensor) -> bool:
    """Whether to multiply all rows by all, and pick out each example's pairs.

    A gradient would pass through the other pairs too, and bring in a neighbour's NaN.
    """
    pairs = x.shape[0] * y.shape[0]
    small = pairs * (x.shape[1] + CPU.index_cost) <= CPU.call_cost * 2
    return small and x.is_cpu and not (y.requires_grad or may_be_differentiated(x))


def bytes_of(weight: Tensor) -> int:
    """What a product with this shared tensor reads. A graph keeps no count of that."""
    return 0 if current().traced else weight.numel() * weight.dtype.itemsize


def reserve_for(x: BatchedNested, outputs: int, inputs: int, weight: Tensor) -> None:
    """Call before a shared `weight` makes `outputs` elements of each `inputs` elements of `x`."""
    if x.run.traced:
        return
    budget, shared = x.run.budget, weight.numel() * weight.itemsize
    x.run.note_weights(shared)
    if budget and outputs > inputs > 0 and x.packed.numel() * outputs * 8 > budget * inputs:
        row = x.packed.shape[1:].numel() * outputs // inputs
        x.grid.reserve(row * weight.itemsize, shared)


def typical(size: Any) -> float:
    """A size for weighing one order of products against another: the mean, or a guess."""
    if type(size) is not Size:
        return size
    return 128 if size.run.traced else size.partition.total / size.run.count


def require_multipliable(a: Tensor, b: Tensor) -> None:
    """Decline what torch's matrix products reject."""
    inexact = is_inexact(a.dtype)
    if a.dtype != b.dtype or a.dtype == torch.bool or not (inexact or a.device.type == "cpu"):
        raise Decline("the dtypes cannot be multiplied")


def _broadcast_label(a: Term, b: Term, label: Hashable, kept: bool) -> tuple[Term, Term]:
    """Give a label the same size in both terms, or leave it in only one."""
    m, n = a.size(label), b.size(label)
    if type(m) is type(n) is not Size and m == n:
        return a, b
    if is_one(m) or is_one(n):
        return (a.without([label]), b) if is_one(m) else (a, b.without([label]))
    size = broadcast_size(m, n)
    if not kept and same(m, n):
        size = n if type(m) is Size else m

    def fitted(t: Term) -> Term:
        if type(size) is not Size and type(t.size(label)) is not Size:
            return t
        dims = [size if k == label else d for k, d in zip(t.labels, shape_of(t.x))]
        return Term(expand(batched(t.x), dims), t.labels)

    return fitted(a), fitted(b)


def _with_shared(a: Term, b: Term, out: Labels) -> Tensor:
    """`b` is shared, so the rows of `a` are one more free dim."""
    number = {k: i for i, k in enumerate(dict.fromkeys([*a.labels, *b.labels]))}
    ragged = a.ragged
    left, right, result = (
        [number[k] for k in labels if k not in ragged] for labels in (a.labels, b.labels, out)
    )
    if type(a.x) is not BatchedNested:
        return torch.einsum(a.x, left, b.x, right, result)
    rows, dims = len(number), [(a if k in a.labels else b).size(k) for k in out]
    if a.x.run.budget:
        width = math.prod(d for d in dims if type(d) is not Size)
        reserve_for(a.x, width, a.x.packed.shape[1:].numel(), b.x)
    packed = torch.einsum(a.x.packed, [rows, *left], b.x, right, [rows, *result])
    return wrap(a.x.run, packed, dims, tuple(map(out.index, ragged)))


class _Product:
    """Two per-example terms whose sizes agree. If only one has a ragged free dim, it is `a`."""

    def __init__(self, a: Term, b: Term, out: Labels) -> None:
        self.a, self.b, self.out = a, b, out
        self.batch = [k for k in a.ragged if k in b.labels and k in out]
        self.heads = [k for k in a.fixed if k in b.labels and k in out]
        self.left = [k for k in a.labels if k not in b.labels]
        self.right = [k for k in b.labels if k not in a.labels]
        self.inner = [k for k in a.labels if k not in out]
        self.declared = a.ragged + b.ragged

    def compute(self) -> Tensor:
        a, b, batch, heads = self.a, self.b, self.batch, self.heads
        left, inner, right = self.left, self.inner, self.right
        m, k, n = _among(a, left), _among(a, inner), _among(b, right)
        if a.x.run.budget:
            width = math.prod(d for d in map(self.size, self.out) if type(d) is not Size)
            grid = grid_of(a.x.run, list(map(self.size, batch + m + n)))
            grid.reserve(width * a.x.dtype.itemsize)
        if m and k and n and _torch.forward_mode_active() and not a.x.run.traced:
            return self.each_example()  # the kernel's reference holds every single product
        # A kernel takes each group either as rows or as one fixed dim.
        a = self.a = a.into_rows((left if m else []) + (inner if k else []))
        b = self.b = b.into_rows((inner if k else []) + (right if n else []))
        m, k, n = _among(a, left), _among(a, inner), _among(b, right)
        if m and k and n:
            x, y = a.folded(batch + m + k, heads), b.folded(batch + k + n, heads)
            rows, grids = (list(map(self.offsets, g)) for g in ((m, k, n), (m + k, k + n, m + n)))
            packed = pair_compose(x, y, rows, grids, self.total(m + n), self.total(m + k + n))
            return self.result(packed, m + n, [])
        if m and k:
            transposed = a.ragged == batch + k + m
            pairs = batch + (k + m if transposed else m + k)
            x, y = a.folded(pairs, heads), b.folded(batch + k, heads, right)
            offsets = self.offsets(m), self.offsets(k), self.offsets(pairs[len(batch) :])
            packed = kernels.pair_matmul(x, y, *offsets, self.total(m), transposed)
            return self.result(packed, m, right)
        if n:
            x, y = a.folded(batch + m, heads, inner), b.folded(batch + n, heads, inner)
            offsets = self.offsets(m), self.offsets(n), self.offsets(m + n)
            return self.result(kernels.pair_product(x, y, *offsets, self.total(m + n)), m + n, [])
        if m:
            x, y = a.folded(batch + m, heads, inner), b.folded(batch, heads, inner, right)
            return self.result(kernels.segment_matmul(x, y, self.offsets(m)), m, right)
        if k:
            x, y = a.folded(batch + k, heads, left), b.folded(batch + k, heads, right)
            return self.result(kernels.segment_outer(x, y, self.offsets(k)), [], left + right)
        x, y = a.folded(batch, heads, left, inner), b.folded(batch, heads, inner, right)
        return self.result(x @ y, [], left + right)

    def each_example(self) -> Tensor:
        number = {k: i for i, k in enumerate(dict.fromkeys([*self.a.labels, *self.b.labels]))}
        left, right, out = (
            [number[k] for k in x] for x in (self.a.labels, self.b.labels, self.out)
        )
        op = lambda x, y: torch.einsum(x, left, y, right, out)
        return separately(op, (self.a.x, self.b.x), ragged_dims_in(list(map(self.size, self.out))))

    def size(self, label: Hashable) -> Any:
        return (self.a if label in self.a.labels else self.b).size(label)

    def segments(self, group: list[Hashable]) -> Partition:
        """How many rows these ragged dims have in each segment."""
        x = self.a.x
        grid = grid_of(x.run, [self.size(k) for k in self.batch + group])
        return grid.segments(len(self.batch), x.device)

    def offsets(self, group: list[Hashable]) -> Tensor:
        return self.segments(group).offsets(self.a.x.device)

    def total(self, group: list[Hashable]) -> int:
        return grid_of(self.a.x.run, [self.size(k) for k in self.batch + group]).total

    def result(self, packed: Tensor, rows: list[Hashable], columns: list[Hashable]) -> Tensor:
        """`packed` is (the batch dims and `rows`, heads, `columns`)."""
        out, rows, stored = self.out, self.batch + rows, self.heads + columns
        stored += [k for k in out if k not in rows and k not in stored]  # of size 1
        packed = packed.reshape(packed.shape[0], *map(self.size, stored))
        order = [1 + stored.index(k) for k in out if k in stored]
        if order != sorted(order):
            packed = packed.permute(0, *order)
        x = wrap(self.a.x.run, packed, list(map(self.size, out)), tuple(map(out.index, rows)))
        agree(packed, x.grid)
        return to_fixed(x, [out.index(k) for k in reversed(rows) if k not in self.declared])


def _among(term: Term, labels: Labels) -> list[Hashable]:
    """Those of these labels that are ragged, in memory order."""
    return [k for k in term.ragged if k in labels]
