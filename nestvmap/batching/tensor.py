"""`BatchedNested`: the whole batch, looking like one example."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _autograd, _torch
from nestvmap.batching.arithmetic import product
from nestvmap.batching.grid import Grid, grid_of
from nestvmap.batching.number import PYTHON, Number, exact
from nestvmap.batching.reasons import Divergence, LoopOnly
from nestvmap.batching.signals import Rerun
from nestvmap.batching.size import NUMBERS, Size, make_size
from nestvmap.batching.state import CLOSED, OP, THREAD, Pass, outlived
from nestvmap.nested import Jagged, Partition


class _Gathered:
    """The buffer of a tensor that has none yet."""

    def __get__(self, x: Any, kind: type | None = None) -> Any:
        if (how := pending(x)) is None:
            raise AttributeError("packed")
        with _torch.no_torch_function(), _autograd.where_made(how.buffer):
            if x.run.busy and x.run.inner is None:
                width = math.prod([d for d in x.dims if type(d) is not Size])
                x.grid.reserve(width * x.dtype.itemsize)
            x.packed = how.gather()
        del x.pending
        return x.packed


def pending(x: Any) -> Any:
    """What a per-example tensor has in place of a buffer, if it has none."""
    has_none = type(x) is BatchedNested and "packed" not in x.__dict__
    return x.__dict__.get("pending") if has_none else None


class BatchedNested(Tensor):
    """A per-example tensor.

    `dims` is one example's shape, of ints and `Size`s. `axes` lists its ragged dims, outermost in
    memory first. `packed` is (rows of `grid`, *the fixed dims in order), so with no ragged dim it
    is just (batch, *dims). Nothing ever writes into `packed`: a write replaces it (see `alias`).
    """

    __class__ = Tensor  # type: ignore[assignment]  # as in the loop; an input has its own
    run: Pass = None  # type: ignore[assignment]
    packed: Tensor = _Gathered()  # type: ignore[assignment]
    pending: Any  # in place of `packed`, until that is read: see `picks`
    dims: tuple[Any, ...]
    axes: tuple[int, ...]
    # Plain attributes here, where torch's getters would each cost a trip through the mode.
    dtype: torch.dtype = None  # type: ignore[assignment]
    device: torch.device = None  # type: ignore[assignment]
    ndim: int = 0
    form: Any = None  # see `form_of`; whatever changes `axes` or the fixed dims resets it
    # Kept by `alias`.
    memory: Any = None
    link: Any = None
    seen = 0
    source: Any = None  # of a mapped input: gives the caller's own tensor for an example
    origin: Any = None  # of a transform's operand: its batch and examples before any narrowing
    row_major = False  # the example is known to be contiguous in the loop
    may_be_operand = False  # in the loop, the op that made it may have returned its operand

    @classmethod
    def __torch_function__(
        cls, op: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached only with the mode off: from a rule, another thread, or after the call."""
        run = THREAD.run
        if run is not None and run.depth:
            return run.compute(op, args, kwargs or {})
        return _stray(args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _stray(args, kwargs)

    @property
    def grid(self) -> Grid:
        axes, dims = self.axes, self.dims
        return grid_of(self.run, (dims[axes[0]],) if len(axes) == 1 else [dims[a] for a in axes])

    def wrap_dim(self, dim: Any, extra: int = 0) -> int:
        """`dim` counted from the left. Like torch, lets a 0-dim tensor have dims 0 and -1."""
        rank, dim = max(self.ndim + extra, 1), dim.__index__()
        if not -rank <= dim < rank:
            raise IndexError(
                f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], "
                f"but got {dim})"
            )
        return dim % rank

    def physical(self, dim: int) -> int:
        """Where the fixed dim `dim` (not negative) is in `packed`."""
        place = dim + 1
        for a in self.axes:
            place -= a < dim
        return place

    def like(self, packed: Tensor) -> BatchedNested:
        """Other values with the same ragged dims and rank. The fixed sizes may differ."""
        dims = self.dims
        if self.run.traced or packed.shape != self.packed.shape:
            fixed = iter(packed.shape[1:])
            dims = tuple([d if type(d) is Size else next(fixed) for d in dims])
        return wrap(self.run, packed, dims, self.axes)

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        run = self.run
        if run is None or run.phase is CLOSED:
            raise outlived("tensor")
        if run.phase is not OP and PYTHON.exact:
            return torch.Size(map(exact, self.dims))
        return torch.Size(self.dims)

    def size(self, dim: Any = None) -> Any:  # type: ignore[override]
        shape = self.shape
        if dim is None:
            return shape
        if not shape:
            raise IndexError(f"Dimension specified as {dim} but tensor has no dimensions")
        return shape[
            dim if type(dim) is int and -self.ndim <= dim < self.ndim else self.wrap_dim(dim)
        ]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> Any:
        return product(self.size())

    nelement = numel

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d tensor")
        n = self.dims[0]
        return n.item(Divergence.LENGTH) if type(n) is Size else n

    def __iter__(self) -> Iterator[Tensor]:
        if not self.shape:
            raise TypeError("iteration over a 0-d tensor")
        return iter(self.unbind(0))


BatchedNested.__name__ = "Tensor"  # for the messages of Python's own errors
OWN_ATTRIBUTES = frozenset((*vars(BatchedNested), *BatchedNested.__annotations__))


def users_attributes(x: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(x).items() if name not in OWN_ATTRIBUTES}


def wrap(
    run: Pass, packed: Tensor, dims: Sequence[Any], axes: tuple[int, ...] | None = None
) -> BatchedNested:
    """Trusts its arguments. Without `axes`, the ragged dims lie in memory in their own order."""
    dtype, device = packed.dtype, packed.device
    if run.traced:  # only the batch and the ragged dims stay symbolic
        dims = [d if type(d) is Size else int(d) for d in dims]
    if axes is None:
        axes = tuple([i for i, d in enumerate(dims) if type(d) is Size])
    x = blank(run, dtype, device)
    x.__dict__ = {  # several times faster than setting each attribute
        "run": run,
        "packed": packed,
        "dims": tuple(dims),
        "axes": axes,
        "dtype": dtype,
        "device": device,
        "ndim": len(dims),
    }
    return x


def blank(run: Pass, dtype: torch.dtype, device: torch.device) -> BatchedNested:
    """A wrapper with no attributes yet, which the pass can find."""
    x = _torch.make_wrapper(BatchedNested, (), None, None, None, dtype, torch.strided, device)
    known = run.batch.tensors
    known.append(weakref.ref(x))
    if not len(known) % 4096:
        run.batch.tensors = [ref for ref in known if ref() is not None]
    return x


def form_of(x: BatchedNested) -> object:
    """A token that only tensors with these fixed sizes, `axes`, dtype and device have."""
    x.form = _token(x.axes, x.dtype, x.device, *[None if type(d) is Size else d for d in x.dims])
    return x.form


@functools.lru_cache(maxsize=4096)
def _token(*parts: Any) -> object:
    return object()


def dense(run: Pass, packed: Tensor) -> BatchedNested:
    """(batch, *shape) as a per-example tensor with no ragged dim."""
    return wrap(run, packed, packed.shape[1:], ())


def from_batch(run: Pass, batch: Tensor | Jagged) -> BatchedNested:
    if isinstance(batch, Tensor):
        return dense(run, batch)
    dims = [make_size(run, d) if isinstance(d, Partition) else d for d in batch._dims]
    return wrap(run, batch._packed, dims, batch._axes)


def to_batch(x: BatchedNested) -> Tensor | Jagged:
    if not x.axes:
        return x.packed
    dims = tuple(d.partition if type(d) is Size else d for d in x.dims)
    return Jagged(x.packed, dims, x.axes, x.grid.rows.partition)


def packed_of(x: Any) -> Any:
    """A per-example tensor's buffer. Anything else comes back as it is."""
    return x.packed if type(x) is BatchedNested else x


def is_batched(x: Any) -> bool:
    """Whether `x` is a per-example tensor or number."""
    return type(x) in BATCHED


BATCHED = NUMBERS | {BatchedNested}
_OPERANDS = BATCHED | {Tensor, torch.nn.Parameter}
_CONSTANTS = frozenset((int, float, bool, str, type(None), type(...), torch.dtype, torch.device))


def operands(items: Any, found: list[Any]) -> list[Any]:
    """Collect the tensors and per-example numbers among an op's arguments."""
    for item in items:
        kind = type(item)
        if kind in _OPERANDS:
            found.append(item)
        elif kind in _CONSTANTS:
            pass
        elif kind is slice:
            operands((item.start, item.stop, item.step), found)
        elif kind is dict:
            operands(item.values(), found)
        elif isinstance(item, (tuple, list)):
            operands(item, found)
        elif isinstance(item, Tensor):
            found.append(item)
    return found


def map_operands(f: Callable[[Any], Any], item: Any) -> Any:
    """Replace what `operands` finds, in the same order."""
    if isinstance(item, (Tensor, Number)):
        return f(item)
    if isinstance(item, (tuple, list)):
        mapped = [map_operands(f, part) for part in item]
        return type(item)(*mapped) if hasattr(item, "_make") else type(item)(mapped)
    if type(item) is slice:
        return slice(*(map_operands(f, part) for part in (item.start, item.stop, item.step)))
    if type(item) is dict:
        return {key: map_operands(f, value) for key, value in item.items()}
    return item


def _stray(args: Any, kwargs: Any) -> Any:
    for x in operands((args, kwargs), []):
        if type(x) is BatchedNested and x.run is not None and x.run.alive:
            x.run.give_up(Rerun(LoopOnly.BYPASS, "tensor"))
    raise outlived("tensor")
