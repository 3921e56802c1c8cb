"""Ops that compute each element from the same element of their broadcast operands."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.grid import grid_of
from nestvmap.batching.layout import Frame, batched, spread
from nestvmap.batching.number import Number
from nestvmap.batching.plan import Plan, like, planned, view
from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.registry import Alias, Op, family, name_of, resolve, rule
from nestvmap.batching.signals import Decline, Rerun
from nestvmap.batching.size import NUMBERS, Size
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested, map_operands, packed_of
from nestvmap.batching.toolkit.checks import decline_if_read_as_number, not_one_number
from nestvmap.batching.toolkit.dims import is_one, shape_of
from nestvmap.batching.toolkit.dtypes import HALF, is_inexact
from nestvmap.batching.toolkit.literals import require_fits
from nestvmap.batching.toolkit.per_example import is_large, moved
from nestvmap.kernels.transfer import await_downloads, upload

CPU = torch.device("cpu")
# In half precision, torch rounds a scalar operand first. The exceptions are the second operand of
# `SCALING` on the CPU, and either operand of `EXACT_SCALAR` elsewhere.
SCALING = frozenset(
    resolve("""
    mul multiply div divide true_divide floor_divide Tensor.__mul__ Tensor.__rmul__
    Tensor.__truediv__ Tensor.__rtruediv__ Tensor.__floordiv__
    """)
)
ARITHMETIC = frozenset(  # either operand may be a vector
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


def pointwise(op: Op) -> planned[...]:
    @planned
    def apply(*args: Any, **kwargs: Any) -> Any:
        if op in SCALING and any(map(_is_sparse, (*args, *kwargs.values()))):
            current().abort(Rerun(LoopOnly.SPARSE, name_of(op)))
        return _on_buffers(op, args, kwargs) or _broadcast(op, args, kwargs)

    return apply


def _is_sparse(x: Any) -> bool:
    return type(x) is not BatchedNested and isinstance(x, Tensor) and x.layout is not torch.strided


def _on_buffers(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan | None:
    """The plan for operands that have the same rows, one row for each example, or none."""
    values = (*args, *kwargs.values())
    tensors = [a for a in values if isinstance(a, Tensor)]
    own = [t for t in tensors if type(t) is BatchedNested]
    if not own or not NUMBERS.isdisjoint(map(type, values)) or not _promote_alike(tensors, own):
        return None
    x, rank = max(own, key=lambda t: len(t.axes)), max(t.ndim for t in tensors)
    dims, axes = [1] * (rank - x.ndim) + [*x.dims], tuple(a + rank - x.ndim for a in x.axes)
    shapes: dict[int, tuple[int, ...]] = {}  # of the operands whose buffers must change
    for place, t in enumerate(values):
        if not isinstance(t, Tensor):
            continue
        shift = rank - t.ndim
        shape, ragged = (1,) * shift + shape_of(t), getattr(t, "axes", ())
        if ragged:
            if tuple(a + shift for a in ragged) != axes:
                return None
            if not all(shape[a] is dims[a] for a in axes):
                return None
        elif not all(is_one(shape[a]) for a in axes):
            return None
        fixed = [d for d in range(rank) if d not in axes]
        for d in fixed:
            dims[d] = shape[d] if dims[d] == 1 else dims[d]
        if type(t) is not BatchedNested:
            if any(a >= shift for a in axes):
                shapes[place] = tuple(shape[d] for d in fixed)
        elif axes and not ragged and len(axes) > 1:
            return None
        elif (axes and not ragged) or shift:
            shapes[place] = tuple(shape[d] for d in fixed)
    scalars = any(type(a) is BatchedNested and not a.ndim for a in values[1:])
    scalars = scalars and not (op in ARITHMETIC and len(args) == len(values) == 2)
    if not (shapes or scalars or any(isinstance(a, Tensor) for a in kwargs.values())):
        return Plan(partial(op, **kwargs) if kwargs else op, args, dims, axes, passes=0)
    steps = [
        (place, shape, getattr(values[place], "axes", None)) for place, shape in shapes.items()
    ]
    call = partial(_fit_and_call, op, tuple(kwargs), steps, scalars)
    return Plan(call, (dims[axes[0]] if axes else None, *values), dims, axes, passes=1)


def _promote_alike(tensors: list[Any], own: list[Any]) -> bool:
    """Whether the op treats a batch of scalars, which is a vector, as it treats one scalar."""
    if all(t.ndim for t in own):
        return True
    x = own[0]
    if any(t.device != x.device for t in tensors):
        return False
    only_scalars = len(own) == len(tensors) and not any(t.ndim for t in own)
    return only_scalars or (x.dtype not in HALF and all(t.dtype == x.dtype for t in tensors))


def _fit_and_call(
    op: Op, names: tuple[str, ...], steps: list[Any], scalars: bool, n: Any, *given: Any
) -> Any:
    """A step is an operand's place, the shape of its rows, and its `axes` unless it is shared."""
    values = list(given)
    for place, shape, axes in steps:
        t = values[place]
        t = t.reshape(1 if axes is None else t.shape[0], *shape)  # a scalar would promote otherwise
        values[place] = spread(t, (), grid_of(n.run, (n,))) if axes == () and n is not None else t
    count = len(values) - len(names)
    try:
        return op(*values[:count], **dict(zip(names, values[count:])))
    except (TypeError, RuntimeError) as error:
        if scalars:
            raise not_one_number(error) from None
        raise


def _beside(a: Any, device: torch.device | None) -> Any:
    """Torch takes one example's CPU scalar beside a device's tensor, but a batch is a vector."""
    if type(a) is BatchedNested and not a.ndim and a.packed.is_cpu and device not in (None, CPU):
        return a.like(upload(a.packed.clone(), device))
    return a


def _broadcast(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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
@planned
def where(*args: Any, **kwargs: Any) -> Any:
    if len(args) + len(kwargs) == 1:
        return torch.nonzero(*args, *kwargs.values(), as_tuple=True)
    return _select.decide(*args, **kwargs)


def clamping(op: Op) -> Op:
    """Torch takes two number bounds or two tensors, and a per-example number becomes a tensor."""
    together = pointwise(op)

    @planned
    def apply(input: Tensor, min: Any = None, max: Any = None) -> Any:
        if min is None or max is None or isinstance(min, Number) == isinstance(max, Number):
            return together.decide(input, min, max)
        if isinstance(min, Tensor) or isinstance(max, Tensor):
            raise Decline("beside a number, torch reads a tensor bound as one too")
        return together(together(batched(input), min, None), None, max)

    return apply


family(clamping, "clamp clip", alias=Alias.NEW, keeps_order=True)


@rule("masked_fill", keeps_order=True)
@planned
def masked_fill(input: Tensor, mask: Tensor, value: Any) -> Any:
    if isinstance(value, Tensor) and value.ndim:
        raise Decline("the value is not a scalar")
    if type(value) is BatchedNested or isinstance(value, Number):
        require_fits(value.values if isinstance(value, Number) else value.packed, input.dtype)
        return _select(mask, _cast(value, input.dtype, input.device), input)
    alike = type(input) is type(mask) is BatchedNested and input.axes == mask.axes
    if alike and (plan := _on_buffers(torch.masked_fill, (input, mask, value), {})):
        return plan
    frame = Frame.of([input, mask])
    if len(frame.axes) > 1 and _repeats_many_rows(frame, [input, mask]):
        return moved(torch.masked_fill, [input, mask, value], frame.dims, frame.axes)
    return frame.wrap(frame.fill(input).masked_fill(frame.place(mask), value))


def conversion(op: Op) -> Op:
    """Rule for an op that returns its argument when there is nothing to convert."""

    @planned
    def apply(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("memory_format", None)
        named = any(isinstance(a, Tensor) for a in kwargs.values())
        # Narrowing would read a download that has not finished.
        waits = input.device.type != "cpu" and any(a is True for a in (*args, *kwargs.values()))
        if type(input) is BatchedNested and op is not Tensor.type and not (named or waits):
            call = partial(op, **kwargs) if kwargs else op
            return view(input, input.dims, input.axes, call, *args)
        args, kwargs = map_operands(packed_of, (args, kwargs))  # only their dtype and device count
        out = op(packed_of(input), *args, **kwargs)
        if waits:
            await_downloads([out], input.device)
        if type(input) is not BatchedNested or not isinstance(out, Tensor):
            return out
        return input if out is input.packed else input.like(out)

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
@planned
def clone(input: BatchedNested, *, memory_format: Any = torch.preserve_format) -> Plan:
    if memory_format not in (torch.preserve_format, torch.contiguous_format):
        raise Decline("the memory format is not row-major")
    return like(input, torch.clone)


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
