"""`Jagged`: a batch of tensors whose sizes differ, in one packed buffer."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, SupportsIndex, overload

import torch
from torch import Tensor

from nestvmap._compat import _parallel, _torch
from nestvmap.errors import RaggedShapeError
from nestvmap.nested import arrow, batchwise, building, checks, interop, layout, storage, views
from nestvmap.nested import padded as padding_
from nestvmap.nested.partition import Partition
from nestvmap.nested.views import RaggedDim


# DDP and FSDP look for tensors in the fields of a dataclass, but not in a pytree node.
@dataclasses.dataclass(init=False, repr=False, eq=False, match_args=False)
class Jagged:
    """A batch of tensors that differ in one or more dims. Dim 0 is the batch.

    It has arithmetic, pointwise methods and reductions, from `call/methods.py`. Any other
    computation goes through `nestvmap.vmap`.
    """

    _packed: Tensor
    _dims: layout.Dims
    _axes: layout.Axes
    _rows: Partition

    def __init__(
        self, _packed: Tensor, _dims: layout.Dims, _axes: layout.Axes, _rows: Partition
    ) -> None:
        """Trusts its arguments; users build one with `nestvmap.jagged` or a `from_` method.

        `dims` is one example's shape and `axes` lists its ragged dims, outermost in memory first.
        `packed` is (rows, *fixed dims in order). `rows` is the product of the ragged dims.
        The object `packed` gets a mark for torch.compile, so pass a view of a user's tensor.
        """
        self._packed = _torch.mark_dynamic(_packed)
        self._dims, self._axes, self._rows = _dims, _axes, _rows
        self._shape: Any = _packed.shape
        if not torch.compiler.is_dynamo_compiling():
            _introduce()

    @property
    def _damage(self) -> str | None:
        return checks.why_damaged(self.__dict__.get("_packed"), self.__dict__.get("_shape"))

    _damage_outside = _torch.untraced("_damage")

    def _check(self) -> None:
        """Users hold the buffer too, and kernels trust that it has the rows that they are told."""
        damage = self._damage_outside if torch.compiler.is_dynamo_compiling() else self._damage
        if damage is not None:
            raise RaggedShapeError(
                f"The values of this Jagged were changed in place: they {damage}. Use the "
                "out-of-place form, such as values().unsqueeze(0), or build a new batch."
            )

    @property
    def _parts(self) -> layout.Parts:
        self._check()
        axes = self._axes
        if torch.compiler.is_dynamo_compiling():
            axes = tuple([layout.concrete(d, len(self._dims)) for d in axes])
        return self._packed, self._dims, axes, self._rows

    # Building

    @staticmethod
    def from_offsets(
        values: Any, offsets: Any, *, min_length: int | None = None, max_length: int | None = None
    ) -> Jagged:
        """A view of `values` in which example `i` is `values[offsets[i]:offsets[i + 1]]`."""
        return Jagged(*building.from_offsets(values, offsets, min_length, max_length))

    @staticmethod
    def from_lengths(
        values: Any, lengths: Any, *, min_length: int | None = None, max_length: int | None = None
    ) -> Jagged:
        """A view of `values` whose examples are `values.split(lengths)`."""
        return Jagged(*building.from_lengths(values, lengths, min_length, max_length))

    @staticmethod
    def from_padded(padded: Any, lengths: Any = None, mask: Any = None) -> Jagged:
        """A copy in which example `i` is `padded[i, :lengths[i]]`, or else `padded[i, mask[i]]`."""
        return Jagged(*padding_.from_padded(padded, lengths, mask))

    @staticmethod
    def cat(batches: Iterable[Jagged]) -> Jagged:
        """One batch of all the examples of `batches`, in order."""
        parts = []
        for i, batch in enumerate(batches):
            if not isinstance(batch, Jagged):
                raise TypeError(
                    f"Jagged.cat joins Jagged batches, but item {i} is a {type(batch).__name__}."
                )
            parts.append(batch._parts)
        return Jagged(*batchwise.cat(parts))

    # Reading

    def values(self) -> Tensor:
        """The packed buffer, of shape (rows, *fixed dims). Writes to it change the batch."""
        return self._packed

    def offsets(self) -> Tensor:
        """The first row of each example in `values()`, then the number of rows. A copy."""
        return self._rows.offsets(self.device).clone()

    def lengths(self, dim: int | None = None) -> Tensor:
        """Each example's size in ragged dim `dim`, needed only if there are several. A copy."""
        return self._partition(dim).on(self.device).clone()

    @property
    def min_length(self) -> int:
        """The shortest length of the one ragged dim; 0 for an empty batch."""
        return self._partition(None).min

    @property
    def max_length(self) -> int:
        """The longest length of the one ragged dim; 0 for an empty batch."""
        return self._partition(None).max

    @property
    def shape(self) -> tuple[Any, ...]:
        """The batch size, then one example's shape, with a marker for each ragged dim."""
        return views.shape_of(self._parts)

    @property
    def ragged_dims(self) -> tuple[int, ...]:
        return tuple([d + 1 for d in sorted(self._parts[2])])

    @property
    def dtype(self) -> torch.dtype:
        return self._packed.dtype

    @property
    def device(self) -> torch.device:
        return self._packed.device

    @property
    def is_cuda(self) -> bool:
        return self._packed.is_cuda

    @property
    def ndim(self) -> int:
        return 1 + len(self._dims)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        if dim == 0:
            return self._rows.count
        return self.shape if dim is None else self.shape[self._wrap_dim(dim)]

    def numel(self) -> int:
        """The number of elements in all examples."""
        return self._parts[0].numel()

    @property
    def requires_grad(self) -> bool:
        return self._packed.requires_grad

    def requires_grad_(self, requires_grad: bool = True) -> Jagged:
        self._packed.requires_grad_(requires_grad)
        return self

    @property
    def grad(self) -> Jagged | None:
        return None if self._packed.grad is None else self._with(self._packed.grad[:])

    def is_floating_point(self) -> bool:
        return self._packed.is_floating_point()

    def __len__(self) -> int:
        return self._rows.count

    def __bool__(self) -> bool:
        """Whether there are examples. But `if a == b` must not pass for that reason alone."""
        return bool(self._parts[0]) if self.dtype == torch.bool else len(self) > 0

    def __getattr__(self, name: str) -> Any:
        hint = ""
        if name[0] != "_" and hasattr(Tensor, name):
            hint = f" Use nestvmap.vmap(lambda x: x.{name}(...))(batch), where x is one example."
        raise AttributeError(f"A Jagged has no attribute {name!r}.{hint}")

    def __repr__(self) -> str:
        if not isinstance(self._packed, Tensor):  # tree_map can put anything here
            return f"Jagged(values={self._packed!r})"
        first = {d: self._partition(d).preview() for d in self.ragged_dims}
        fields = [f"shape={self.shape}"]
        fields += [f"{'lengths' if len(first) == 1 else f'j{d}'}={x}" for d, x in first.items()]
        fields.append(f"dtype={self.dtype}")
        if not self._packed.is_cpu:
            fields.append(f"device='{self.device}'")
        if self._packed.requires_grad:
            fields.append("requires_grad=True")
        return f"Jagged({', '.join(fields)})"

    def _wrap_dim(self, dim: int) -> int:
        rank = 1 + len(self._dims)
        if not -rank <= dim < rank:
            raise IndexError(f"Dim {dim} is out of range for a batch of shape {self.shape}.")
        return layout.concrete(dim % rank, rank)

    def _partition(self, dim: int | None) -> Partition:
        if dim is None:
            if len(self._axes) > 1:
                raise RaggedShapeError(
                    f"This batch is ragged in dims {self.ragged_dims}; use lengths(dim)."
                )
            return self._rows
        axis = self._wrap_dim(dim) - 1
        if axis not in self._parts[2]:
            raise RaggedShapeError(f"Dim {dim} is not ragged in a batch of shape {self.shape}.")
        return layout.ragged(self._dims, axis)

    # Converting

    def unbind(self) -> tuple[Tensor, ...]:
        """The examples, as views."""
        return layout.unbind(self._parts)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.unbind())

    def tolist(self) -> list[Any]:
        return [x.tolist() for x in self._with(self._parts[0].detach().cpu()).unbind()]

    def __arrow_array__(self, type: Any = None) -> Any:
        """What `pyarrow.array(batch)` calls."""
        return arrow.to_arrow(self._parts, type)

    def to_padded(self, padding: Any = 0, size: int | Sequence[int] | None = None) -> Tensor:
        """A dense copy, with `padding` after the end of each example.

        `size` is the length to pad every ragged dim to, or the whole shape of the result, in which
        -1 means just large enough. A size that would cut an example is an error.
        """
        return padding_.to_padded(self._parts, padding, size)

    def mask(self, size: int | Sequence[int] | None = None) -> Tensor:
        """Where `to_padded(size=size)` has real elements: bools over the batch and ragged dims."""
        return padding_.mask(self._parts, size)

    def to_nested(self, layout: torch.layout = torch.jagged) -> Tensor:
        """The batch as a torch.nested tensor, sharing memory where the layout allows."""
        if layout == torch.jagged:
            return interop.to_jagged_layout(self._parts)
        if layout == torch.strided:
            return interop.to_strided_layout(self._parts)
        raise ValueError(f"`layout` must be torch.jagged or torch.strided, not {layout!r}.")

    def to(self, *args: Any, **kwargs: Any) -> Jagged:
        """The batch with `values().to(...)` as its values. The lengths follow when needed."""
        return self._with(self._parts[0].to(*args, **kwargs))

    def pin_memory(self) -> Jagged:
        """The batch with its values in pinned memory. `DataLoader(pin_memory=True)` calls this."""
        return self._with(self._parts[0].pin_memory())

    def is_pinned(self) -> bool:
        return self._packed.is_pinned()

    def record_stream(self, stream: torch.Stream) -> None:
        """Keep the batch's memory from being reused while `stream` may still read it."""
        partitions = [self._rows, *(layout.ragged(self._dims, axis) for axis in self._axes)]
        for tensor in (self._packed, *(x for each in partitions for x in each.tensors())):
            if tensor.device == self.device:
                tensor.record_stream(stream)

    def _with(self, packed: Tensor) -> Jagged:
        return (
            self if packed is self._packed else Jagged(packed, self._dims, self._axes, self._rows)
        )

    # Reshaping

    def narrow(self, dim: int, start: int, length: int) -> Jagged:
        """A view of part of the batch dim or of a fixed dim."""
        dim = self._wrap_dim(dim)
        if dim:
            return Jagged(*views.narrow(self._parts, dim - 1, start, length))
        count = self._rows.count
        first = start + count if start < 0 else start
        if first < 0 or length < 0 or first + length > count:
            raise IndexError(f"Cannot take {length} examples from {start} in a batch of {count}.")
        return Jagged(*batchwise.narrow(self._parts, first, length))

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice | list[int] | list[bool] | range) -> Jagged: ...
    @overload
    def __getitem__(self, index: Tensor | SupportsIndex) -> Any: ...
    def __getitem__(self, index: Any) -> Tensor | Jagged:
        """One example or a slice of them as a view; those of an index or a mask as a copy."""
        count = self._rows.count
        if isinstance(index, slice):
            if index.step not in (None, 1):
                return self[range(count)[index]]
            start, stop = _clamp(index.start, 0, count), _clamp(index.stop, count, count)
            return Jagged(*batchwise.narrow(self._parts, start, max(stop - start, 0)))
        is_flag = isinstance(index, Tensor) and index.dtype == torch.bool and not index.ndim
        if is_flag or isinstance(index, (tuple, bool, Jagged)):
            raise IndexError(
                f"A Jagged takes one index, over its examples, or ints and slices after `:` or "
                f"`...`, not {index!r}. Index within examples with nestvmap.vmap."
            )
        if not isinstance(index, int):
            if isinstance(index, list | range) or getattr(index, "ndim", 0) > 0:
                return Jagged(*batchwise.select(self._parts, index))
            index = operator.index(index)
        if not -count <= index < count:
            raise IndexError(f"Example {index} is out of range for a batch of {count}.")
        return layout.example(self._parts, index + count if index < 0 else index)

    def view(self, *shape: int | RaggedDim | Sequence[int | RaggedDim]) -> Jagged:
        """A view with fixed dims split or merged. The batch and ragged dims may be given as -1."""
        sizes: Any = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        return Jagged(*views.view(self._parts, sizes))

    def transpose(self, dim0: int, dim1: int) -> Jagged:
        """A view with two dims of every example swapped."""
        dim0, dim1 = self._wrap_dim(dim0), self._wrap_dim(dim1)
        if dim0 == 0 or dim1 == 0:
            raise RaggedShapeError("Dim 0 is the batch, and cannot be transposed.")
        return Jagged(*views.transpose(self._parts, dim0 - 1, dim1 - 1))

    # Saving

    def __getstate__(self) -> dict[str, Any]:
        return storage.dump(self._parts)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Jagged.__init__(self, *storage.load(state))

    def __copy__(self) -> Jagged:
        return Jagged(*self._parts)


@functools.cache
def _introduce() -> None:
    """With the first batch and not on import, which patches nothing."""
    if torch.distributed.is_available():
        _parallel.move_with_inputs(Jagged)


def _clamp(bound: Any, default: int, count: int) -> int:
    """One end of a slice as a position. `slice.indices` would fix the batch size of a graph."""
    if bound is None:
        return default
    if not isinstance(bound, int):
        bound = operator.index(bound)
    if bound < 0:
        return bound + count if bound + count >= 0 else 0
    return bound if bound <= count else count


Jagged.__module__ = "nestvmap"  # saved files name the class by this path, so it must never change
torch.serialization.add_safe_globals([Jagged])
