"""Ops that compute each element from the same element of their broadcast operands."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.layout import Frame, batched, spread
from nestvmap.batching.number import Number
from nestvmap.batching.registry import Alias, Op, family, resolve, rule
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import NUMBERS, Size
from nestvmap.batching.tensor import BatchedNested, map_operands, packed_of, wrap
from nestvmap.batching.toolkit.checks import decline_if_read_as_number
from nestvmap.batching.toolkit.creation import reserve_copy
from nestvmap.batching.toolkit.dtypes import HALF, is_inexact
from nestvmap.batching.toolkit.literals import require_fits
from nestvmap.batching.toolkit.per_example import is_large, moved
from nestvmap.kernels.transfer import upload

CPU = torch.device("cpu")
# In half precision, torch rounds a scalar operand first. The exceptions are the second operand of
# `SCALING` on the CPU, and either operand of `EXACT_SCALAR` elsewhere.
SCALING = frozenset(
    resolve("""
    mul multiply div divide true_divide floor_divide Tensor.__mul__ Tensor.__rmul__
    Tensor.__truediv__ Tensor.__rtruediv__ Tensor.__floordiv__
    """)
)
ARITHMETIC = frozenset(
    resolve("add sub mul div Tensor.__add__ Tensor.__sub__ Tensor.__mul__ Tensor.__truediv__")
)
POWERS = frozenset(resolve("pow Tensor.__pow__"))
EXACT_SCALAR = SCALING.union(
    resolve("""
    add sub subtract rsub Tensor.__add__ Tensor.__radd__ Tensor.__sub__ Tensor.__rsub__
    """)
)
# These refuse a Python number that the dtype cannot hold, where the others wrap it.
CHECKED = POWERS.union(resolve("clamp clip clamp_min clamp_max where lerp"))
# The operand that selects and takes no part in type promotion, by position and name.
MASKS = {
    **dict.fromkeys(resolve("torch.where"), (0, "condition")),
    **dict.fromkeys(resolve("Tensor.where"), (1, "condition")),
}


def pointwise(op: Op) -> Op:
    def apply(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and type(x := args[0]) is BatchedNested:
            packed = x.packed
            if 0 < x.run.budget < packed.numel() * 8:
                _reserve_if_input(x)
            out = op(packed)
            if type(out) is Tensor:
                return wrap(x.run, out, x.dims, x.axes)
            return map_operands(x.like, out)
        # The usual case needs no rows moved: per-example operands that are stored alike, and
        # shared ones that reach only their last, fixed dims.
        x, reach, other, buffers = None, -1, None, []
        for a in (*args, *kwargs.values()) if kwargs else args:
            kind = type(a)
            if kind is BatchedNested:
                if x is None:
                    x = a
                elif _aligned(x, a):
                    other = a.packed
                else:
                    return _broadcast(op, args, kwargs)
                a = a.packed
            elif kind in NUMBERS:
                return _broadcast(op, args, kwargs)
            elif kind is not float and kind is not int and isinstance(a, Tensor):
                reach, other = max(reach, a.ndim), a
            buffers.append(a)
        if x is None or (reach >= 0 and x.ndim <= max(x.axes or (-1,)) + (reach or not x.axes)):
            return _broadcast(op, args, kwargs)
        if other is not None and x.run.budget:
            _reserve_if_wider(x, other, args)
        if 0 < x.run.budget < x.packed.numel() * 8:
            _reserve_if_input(x)
        plain = dict(zip(kwargs, buffers[len(args) :])) if kwargs else kwargs
        try:
            out = op(*buffers[: len(args)], **plain)
        except (TypeError, RuntimeError) as error:
            decline_if_read_as_number(error, (*args[1:], *kwargs.values()))
            raise
        return map_operands(x.like, out) if isinstance(out, tuple) else x.like(out)

    return apply


def _reserve_if_input(x: BatchedNested) -> None:
    """An input, and so a result of its size, may exceed the budget."""
    if x.memory is not None and x.memory.is_input:
        x.grid.reserve(x.packed.nbytes // len(x.packed))


def _reserve_if_wider(x: BatchedNested, other: Tensor, args: tuple[Any, ...]) -> None:
    """Before an op whose result may be far larger than either buffer, as an outer product is."""
    packed = x.packed
    if packed.numel() * other.numel() * 8 <= x.run.budget:
        return
    pairs = list(zip(packed.shape[::-1], other.shape[::-1]))
    if any(m < n for m, n in pairs) and (other.ndim < packed.ndim or any(m > n for m, n in pairs)):
        Frame.of([a for a in args if isinstance(a, Tensor)] or [x])  # which reserves


def _aligned(x: BatchedNested, y: BatchedNested) -> bool:
    if x.axes != y.axes or x.ndim != y.ndim:
        return False
    for a in x.axes:
        if x.dims[a] is not y.dims[a]:
            return False
    return bool(x.ndim) or x.packed.is_cpu == y.packed.is_cpu


def _beside(a: Any, device: torch.device | None) -> Any:
    """Torch takes one example's CPU scalar beside a device's tensor, but a batch is a vector."""
    if type(a) is BatchedNested and not a.ndim and a.packed.is_cpu and device not in (None, CPU):
        return a.like(upload(a.packed.clone(), device))
    return a


def _with_repeated(op: Op, a: Any, b: Any) -> Any:
    """`op(a, b)` if one has a ragged dim along which the other repeats, as in `x - x.mean(0)`."""
    if type(a) is not BatchedNested or type(b) is not BatchedNested or a.dtype != b.dtype:
        return None
    if a.device != b.device or a.dtype in HALF:  # a scalar is then treated apart
        return None
    x, y = (a, b) if a.axes else (b, a)
    if len(x.axes) != 1 or y.axes or y.ndim > x.ndim or x.run.traced:
        return None
    (axis,), dims = x.axes, (1,) * (x.ndim - y.ndim) + y.dims
    shape = dims[:axis] + dims[axis + 1 :]
    if dims[axis] != 1 or any(m != 1 and m != n for m, n in zip(shape, x.packed.shape[1:])):
        return None
    values = y.packed if shape == y.dims else y.packed.reshape(x.run.count, *shape)
    rows = spread(values, (), x.grid)
    return x.like(op(x.packed, rows) if x is a else op(rows, x.packed))


def _broadcast(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if op in ARITHMETIC and len(args) == 2 and not kwargs:  # noqa: SIM102
        if (out := _with_repeated(op, *args)) is not None:
            return out
    keys = [*range(len(args)), *kwargs]
    given = dict(zip(keys, [*args, *kwargs.values()]))
    operands: dict[Any, Any] = {
        key: a for key, a in given.items() if isinstance(a, (Tensor, Number))
    }
    tensors = [a for a in operands.values() if isinstance(a, Tensor)]
    device = max(tensors, key=lambda t: t.device.type != "cpu").device if tensors else None
    operands = {key: _beside(a, device) for key, a in operands.items()}

    def call(values: dict[Any, Any]) -> Any:
        merged = given | values
        try:
            return op(*map(merged.get, range(len(args))), **{key: merged[key] for key in kwargs})
        except (TypeError, RuntimeError) as error:
            decline_if_read_as_number(error, (*args[1:], *kwargs.values()))
            raise

    # A batch of scalars is a vector, and vectors promote differently: settle the dtype first.
    promoted = {key: a for key, a in operands.items() if key not in MASKS.get(op, ())}
    scalars = [a for a in promoted.values() if isinstance(a, Number) or not a.ndim]
    wanted = None
    if any(type(a) is BatchedNested or isinstance(a, Number) for a in scalars) and (
        len({a.kind if isinstance(a, Number) else a.dtype for a in promoted.values()}) > 1
        or not tensors
    ):
        samples = {key: _stand_in(a, device) for key, a in operands.items()}
        wanted = call(samples).dtype
        if wanted == torch.bool and len(promoted) == 2:
            common = torch.result_type(*(samples[key] for key in promoted))
        elif wanted in HALF and _keeps_scalar(op, given.get(1, given.get("other")), device):
            common, first = torch.float32, 0 if args else "input"
            if device == CPU and first in promoted:
                promoted[first] = _cast(promoted[first], wanted, device)
        else:
            common = wanted
        if op in CHECKED:
            _check_numbers(op, promoted, common)
        operands |= {key: _cast(a, common, device) for key, a in promoted.items()}
    elif any(isinstance(a, Number) for a in operands.values()):
        raise Decline("an argument differs between examples")
    frame = Frame.of(list(operands.values()))
    if len(frame.axes) > 1 and _repeats_many_rows(frame, tensors):
        own = [given[key] for key in operands]
        return moved(lambda *row: call(dict(zip(operands, row))), own, frame.dims, frame.axes)
    out = call({key: frame.place(a) for key, a in operands.items()})
    return map_operands(lambda t: frame.wrap(t if wanted is None else t.to(wanted)), out)


def _repeats_many_rows(frame: Frame, tensors: list[Tensor]) -> bool:
    """Whether placing an operand in the frame costs more than a call for each example."""
    shifts = [len(frame.dims) - t.ndim for t in tensors]
    return any(
        type(t) is BatchedNested and tuple(a + shift for a in t.axes) != frame.axes
        for t, shift in zip(tensors, shifts)
    ) and is_large(frame.dims, tensors[0].device)


def _keeps_scalar(op: Op, second: Any, device: torch.device | None) -> bool:
    if device != CPU:
        return op in EXACT_SCALAR
    return op in SCALING and not (isinstance(second, Tensor) and second.ndim)


def _check_numbers(op: Op, operands: dict[Any, Any], dtype: torch.dtype) -> None:
    for key, a in operands.items():
        if isinstance(a, Number):
            require_fits(a.values, dtype)
            if (
                op in POWERS
                and key in (1, "exponent")
                and type(a) is Size
                and not is_inexact(dtype)
            ):
                a.require_at_least(0, "an integer has a negative power")


def _stand_in(a: Any, device: torch.device | None) -> Any:
    """A small stand-in that promotes as one example of `a` does."""
    if isinstance(a, Number):
        return a.kind(1)
    return torch.ones((1,) * min(a.ndim, 1), dtype=a.dtype, device=device)


def _cast(a: Any, dtype: torch.dtype, device: torch.device | None) -> Tensor:
    a = batched(a, device) if isinstance(a, Number) else a
    if type(a) is BatchedNested:
        return a.like(a.packed.to(device, dtype))
    return a.to(dtype)


family(
    pointwise,
    """
    abs absolute acos arccos acosh arccosh asin arcsin asinh arcsinh atan arctan atanh arctanh
    angle bitwise_not ceil cos cosh deg2rad digamma erf erfc erfinv exp exp2 expm1 fix floor frac
    frexp i0 isfinite isinf isnan isneginf isposinf isreal lgamma log log10 log1p log2 logical_not
    logit mvlgamma nan_to_num neg negative polygamma rad2deg reciprocal round rsqrt sgn sigmoid sign
    signbit sin sinc sinh sqrt square tan tanh trunc __invert__ __neg__ __abs__

    add sub subtract rsub mul multiply div divide true_divide floor_divide remainder fmod pow
    float_power atan2 arctan2 copysign hypot ldexp logaddexp logaddexp2 nextafter heaviside igamma
    igammac xlogy gcd lcm maximum minimum fmax fmin complex polar
    eq ne not_equal lt less le less_equal gt greater ge greater_equal isclose
    logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor bitwise_left_shift
    bitwise_right_shift
    Tensor.__add__ Tensor.__radd__ Tensor.__sub__ Tensor.__rsub__ Tensor.__mul__ Tensor.__rmul__
    Tensor.__truediv__ Tensor.__rtruediv__ Tensor.__floordiv__ Tensor.__rfloordiv__ Tensor.__mod__
    Tensor.__rmod__ Tensor.__pow__ Tensor.__rpow__ Tensor.__eq__ Tensor.__ne__ Tensor.__lt__
    Tensor.__le__ Tensor.__gt__ Tensor.__ge__ Tensor.__and__ Tensor.__rand__ Tensor.__or__
    Tensor.__ror__ Tensor.__xor__ Tensor.__rxor__ Tensor.__lshift__ Tensor.__rlshift__
    Tensor.__rshift__ Tensor.__rrshift__
    addcdiv addcmul lerp clamp_min clamp_max Tensor.where

    relu selu celu hardshrink threshold F.relu F.relu6 F.elu F.selu F.celu F.gelu F.silu F.mish
    F.leaky_relu F.hardtanh F.hardswish F.hardsigmoid F.hardshrink F.softshrink F.tanhshrink
    F.softplus F.softsign F.logsigmoid F.threshold

    special.airy_ai special.bessel_j0 special.bessel_j1 special.bessel_y0 special.bessel_y1
    special.chebyshev_polynomial_t special.chebyshev_polynomial_u special.chebyshev_polynomial_v
    special.chebyshev_polynomial_w special.digamma special.entr special.erf special.erfc
    special.erfcx special.erfinv special.exp2 special.expit special.expm1 special.gammainc
    special.gammaincc special.gammaln special.hermite_polynomial_h special.hermite_polynomial_he
    special.i0 special.i0e special.i1 special.i1e special.laguerre_polynomial_l
    special.legendre_polynomial_p special.log1p special.log_ndtr special.logit
    special.modified_bessel_i0 special.modified_bessel_i1 special.modified_bessel_k0
    special.modified_bessel_k1 special.multigammaln special.ndtr special.ndtri special.polygamma
    special.psi special.round special.scaled_modified_bessel_k0 special.scaled_modified_bessel_k1
    special.shifted_chebyshev_polynomial_t special.shifted_chebyshev_polynomial_u
    special.shifted_chebyshev_polynomial_v special.shifted_chebyshev_polynomial_w special.sinc
    special.spherical_bessel_j0 special.xlog1py special.xlogy special.zeta
    """,
    alias=Alias.NEW,
    keeps_order=True,
)

_select = pointwise(torch.where)


@rule("torch.where")
def where(*args: Any, **kwargs: Any) -> Any:
    if len(args) + len(kwargs) == 1:
        return torch.nonzero(*args, *kwargs.values(), as_tuple=True)
    return _select(*args, **kwargs)


def clamping(op: Op) -> Op:
    """Torch takes two number bounds or two tensors, and a per-example number becomes a tensor."""
    together = pointwise(op)

    def apply(input: Tensor, min: Any = None, max: Any = None) -> Any:
        if min is None or max is None or isinstance(min, Number) == isinstance(max, Number):
            return together(input, min, max)
        if isinstance(min, Tensor) or isinstance(max, Tensor):
            raise Decline("beside a number, torch reads a tensor bound as one too")
        return together(together(batched(input), min, None), None, max)

    return apply


family(clamping, "clamp clip", alias=Alias.NEW, keeps_order=True)


@rule("masked_fill", keeps_order=True)
def masked_fill(input: Tensor, mask: Tensor, value: Any) -> BatchedNested:
    if isinstance(value, Tensor) and value.ndim:
        raise Decline("the value is not a scalar")
    if type(value) is BatchedNested or isinstance(value, Number):
        require_fits(value.values if isinstance(value, Number) else value.packed, input.dtype)
        return _select(mask, _cast(value, input.dtype, input.device), input)
    frame = Frame.of([input, mask])
    if len(frame.axes) > 1 and _repeats_many_rows(frame, [input, mask]):
        return moved(torch.masked_fill, [input, mask, value], frame.dims, frame.axes)
    return frame.wrap(frame.fill(input).masked_fill(frame.place(mask), value))


def conversion(op: Op) -> Op:
    """Rule for an op that returns its argument when there is nothing to convert."""

    def apply(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        layout = kwargs.pop("memory_format", torch.preserve_format)
        args, kwargs = map_operands(packed_of, (args, kwargs))  # only their dtype and device count
        out = op(packed_of(input), *args, **kwargs)
        if type(input) is not BatchedNested or not isinstance(out, Tensor):
            return out
        return input if out is input.packed and layout == torch.preserve_format else input.like(out)

    return apply


def _converted(*args: Any, memory_format: Any = torch.preserve_format, **kwargs: Any) -> Alias:
    return Alias.SELF if memory_format == torch.preserve_format else Alias.MAYBE


family(
    conversion,
    """
    to type_as Tensor.type Tensor.cpu Tensor.cuda Tensor.float Tensor.double Tensor.half
    Tensor.bfloat16 Tensor.long Tensor.int Tensor.short Tensor.char Tensor.byte Tensor.bool
    Tensor.cfloat Tensor.cdouble Tensor.chalf positive resolve_conj resolve_neg conj_physical
    """,
    alias=_converted,
)
family(pointwise, "conj real imag", alias=Alias.MAYBE)
family(pointwise, "detach Tensor.data", alias=Alias.VIEW, keeps_order=True)


@rule("clone", keeps_order=True)
def clone(input: BatchedNested, *, memory_format: Any = torch.preserve_format) -> BatchedNested:
    if memory_format not in (torch.preserve_format, torch.contiguous_format):
        raise Decline("the memory format is not row-major")
    reserve_copy(input)
    return input.like(input.packed.clone())


@rule("copy_")
def copy_(input: BatchedNested, other: Any, non_blocking: bool = False) -> BatchedNested:
    if not isinstance(other, (Tensor, Number)):
        return fill_(input, other)
    frame = Frame(input.run, input.dims, input.axes)
    source = frame.fill(_cast(other, input.dtype, input.device).to(input.device))
    # Through the old buffer, so that it gets a zero gradient and not none.
    return frame.wrap(input.packed.clone().copy_(source) if input.requires_grad else source.clone())


@rule("fill_ torch.fill")
def fill_(input: Tensor, value: Any) -> BatchedNested:
    x = batched(input)
    if not isinstance(value, (Tensor, Number)):
        return x.like(x.packed.clone().fill_(value))
    if isinstance(value, Tensor) and value.ndim:
        raise Decline("the value is not a scalar")
    if isinstance(value, Number):
        require_fits(value.values, x.dtype)
    return copy_(x, value)


@rule("zero_")
def zero_(input: BatchedNested) -> BatchedNested:
    return fill_(input, 0)
