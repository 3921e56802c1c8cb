"""`Plan`: how an op runs on one form of operands, for any lengths and any values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec

from torch import Tensor

from nestvmap.batching.grid import grid_of
from nestvmap.batching.size import Size
from nestvmap.batching.state import Pass
from nestvmap.batching.tensor import BatchedNested, is_batched, packed_of, wrap

Arguments = ParamSpec("Arguments")


@dataclass(slots=True)
class Plan:
    """One call on plain tensors, which a rule returns in place of its result.

    `function` gets `args`, with its buffer for each per-example tensor. It may read the lengths of
    a `Size` among them and may decline, but must not signal. It returns a buffer with the ragged
    dims of `dims`, or a tuple of those. The fixed sizes in `dims` serve only to reserve memory.
    """

    function: Callable[..., Any] | None  # None gives the first buffer as it is
    args: tuple[Any, ...]
    dims: Sequence[Any]
    axes: tuple[int, ...]
    allocates: bool = True  # if not, it may give a view, or the first operand itself
    weights: int = 0  # the bytes of shared weights that it reads
    passes: int | None = None  # from here, `args` are the op's own, whatever numbers those are
    nonempty: Sequence[Size] = ()  # the loop raises if one of these is 0

    def run(self) -> Any:
        run: Pass = next(x.run for x in self.args if is_batched(x))
        for n in self.nonempty:
            n.require_at_least(1, "a dim is empty")
        run.note_weights(self.weights)
        buffers = list(map(packed_of, self.args))
        if run.budget and self.allocates:
            rows = max([x.packed.shape[0] for x in self.args if type(x) is BatchedNested])
            if rows * math.prod([d for d in self.dims if type(d) is not Size]) * 8 > run.budget:
                grid = grid_of(run, [self.dims[a] for a in self.axes])
                grid.reserve(self.row_bytes(), self.shared_bytes())
        return self.result(run, buffers[0] if self.function is None else self.function(*buffers))

    def row_bytes(self) -> int:
        """The size of a row of the result, which is taken to have the operands' widest floats."""
        dtypes = [x.dtype for x in self.args if isinstance(x, Tensor)]
        itemsize = max((d.is_floating_point or d.is_complex, d.itemsize) for d in dtypes)[1]
        return math.prod([d for d in self.dims if type(d) is not Size]) * itemsize

    def shared_bytes(self) -> int:
        """The size of the largest shared operand, which the result may always have."""
        shared = [x for x in self.args if isinstance(x, Tensor) and type(x) is not BatchedNested]
        return max([x.numel() * x.dtype.itemsize for x in shared], default=0)

    def result(self, run: Pass, out: Any) -> Any:
        """What `function` has returned, as per-example tensors."""
        if isinstance(out, tuple):
            return type(out)([self.result(run, part) for part in out])
        x = self.args[0]
        same = not self.allocates and out is x.packed and self.axes == x.axes
        if same and all(self.dims[a] is x.dims[a] for a in x.axes):
            return x
        fixed = iter(out.shape[1:])
        return wrap(run, out, [d if type(d) is Size else next(fixed) for d in self.dims], self.axes)


def like(x: BatchedNested, function: Callable[..., Any], *args: Any) -> Plan:
    """The plan `function(x.packed, *args)`, for a new tensor with x's ragged dims and rank."""
    return Plan(function, (x, *args), x.dims, x.axes)


def view(
    x: BatchedNested,
    dims: Sequence[Any],
    axes: tuple[int, ...],
    function: Callable[..., Any] | None = None,
    *args: Any,
) -> Plan:
    """The plan for a view of x's buffer: `function(x.packed, *args)`, or the buffer itself."""
    return Plan(function, (x, *args), dims, axes, allocates=False)


def itself(x: BatchedNested) -> Plan:
    """The plan of an op that has nothing to do."""
    return view(x, x.dims, x.axes)


def result_of(out: Any) -> Any:
    """What a rule has returned, with a plan carried out."""
    return out.run() if type(out) is Plan else out


class planned(Generic[Arguments]):
    """Decorator for a function that may return a `Plan`. A call gives the result either way.

    A rule that ends in another one hands on its plan, by calling that one's `decide`.
    """

    def __init__(self, decide: Callable[Arguments, Any]) -> None:
        self.decide = decide

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        return result_of(self.decide(*args, **kwargs))
