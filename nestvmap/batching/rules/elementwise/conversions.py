"""Where a tensor becomes a Python value: a number per example, or the answer after a split."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.arithmetic import LIMIT, gather, larger, smaller
from nestvmap.batching.layout import to_fixed
from nestvmap.batching.number import PYTHON, Number, exact
from nestvmap.batching.reasons import Divergence, LoopOnly
from nestvmap.batching.registry import Op, family, rule
from nestvmap.batching.signals import Decline, Rerun
from nestvmap.batching.size import same
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested, map_operands, to_batch
from nestvmap.batching.toolkit.dtypes import is_inexact


def scalars(x: BatchedNested) -> Tensor:
    if not same(x.numel(), 1):
        raise Decline("a tensor has more than one element")
    return to_fixed(x, x.axes).packed.detach().reshape(-1)


@rule("__bool__ is_nonzero")
def truth(input: BatchedNested) -> bool:
    return input.run.decide(scalars(input) != 0, Divergence.TENSOR_CONDITION)


def _number(name: str, convert: Callable[[Any], Any]) -> None:
    @rule(name)
    def number(input: BatchedNested) -> Any:
        values = scalars(input)
        if name == "__index__" and is_inexact(values.dtype):
            raise Decline("an index is not an integer")
        if name == "__int__" and values.is_floating_point():
            values = values.to(input.run.host)
            input.run.require(values.isfinite(), "a value is not finite")
            values = values.trunc() + 0
        run, lender = input.run, PYTHON.lender
        if lender is not None and run.depth == 1 and not run.traced:
            values = values.to(run.host)  # the one wait for the device
            if name != "item":
                lender.meet(run, values)
            elif _fits_a_number(values) and lender.lends(run):
                run.note_read()
                return lender.lend(gather(run, values.tolist()))
        return convert(run.decide(values, Divergence.TENSOR_AS_NUMBER))


def _fits_a_number(values: Tensor) -> bool:
    """A bool stays real, as `flag is True` must work and it splits in two at most."""
    if is_inexact(values.dtype) or values.dtype == torch.bool:
        return values.is_floating_point()
    return bool(values.double().abs().max() < LIMIT)


_number("item", lambda value: value)
_number("__int__", int)
_number("__index__", int)
_number("__float__", float)
_number("__complex__", complex)


@rule("tolist")
def tolist(input: BatchedNested) -> Any:
    rows = input.packed if input.run.traced else [x.tolist() for x in to_batch(input).unbind()]
    return input.run.decide(rows, Divergence.TENSOR_AS_LIST)


@rule("Tensor.__contains__")
def contains(input: Tensor, element: Any) -> bool:
    return bool((input == element).any())


@rule("is_same_size")
def is_same_size(input: Tensor, other: Tensor) -> bool:
    return input.ndim == other.ndim and all(a == b for a, b in zip(input.shape, other.shape))


@rule("equal")
def equal(input: Tensor, other: Tensor) -> bool:
    return is_same_size(input, other) and bool((input == other).all())


@rule("allclose")
def allclose(*args: Any, **kwargs: Any) -> bool:
    return bool(torch.isclose(*args, **kwargs).all())


@rule("numel Tensor.nelement")
def numel(input: BatchedNested) -> Any:
    return exact(input.numel()) if PYTHON.exact and input.run.depth == 1 else input.numel()


@rule("Tensor.size Tensor.shape")
def size(input: BatchedNested, dim: Any = None) -> Any:
    return input.size(dim)


@rule("Tensor.dim Tensor.ndim Tensor.ndimension")
def dim(input: BatchedNested) -> int:
    return input.ndim


@rule("Tensor.__len__")
def length(input: BatchedNested) -> int:
    return len(input)


@rule("Tensor.nbytes")
def nbytes(input: BatchedNested) -> Any:
    return numel(input) * input.dtype.itemsize


@rule("is_contiguous")
def is_contiguous(input: BatchedNested, memory_format: Any = torch.contiguous_format) -> bool:
    if not input.row_major or memory_format != torch.contiguous_format:
        current().abort(Rerun(LoopOnly.STRIDES, "is_contiguous"))
    return True


@rule("torch.result_type")
def result_type(*args: Any, **kwargs: Any) -> torch.dtype:
    def sample(x: Any) -> Any:
        return x.kind(1) if isinstance(x, Number) else torch.empty((0,) * x.ndim, dtype=x.dtype)

    args, kwargs = map_operands(sample, (args, kwargs))
    return torch.result_type(*args, **kwargs)


def extreme(op: Op) -> Op:
    def apply(a: Any, b: Any) -> Any:
        if isinstance(a, Tensor) or isinstance(b, Tensor):
            raise Decline("an operand is not a number")
        return larger(a, b) if op is torch.sym_max else smaller(a, b)

    return apply


family(extreme, "torch.sym_min torch.sym_max")
rule("torch._is_all_true")(torch.all)  # torch.distributions validates with it
