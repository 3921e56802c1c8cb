"""SIMD vectors and raw memory for Numba.

Rows here are a few vectors long. An auto-vectorised loop spends that long on its alias checks and
remainder, and cannot keep a tile of sums in registers.

An address is an integer that counts float32 elements, so `address + i` is element i.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir  # type: ignore[import-untyped]
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from nestvmap.kernels import dropout

_FEATURES = config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = binding.get_host_cpu_features().flatten()
LANES = 16 if "+avx512f" in _FEATURES else 8
TILE = 8  # the side of the square that `transpose` takes
WINDOW = 32  # the integers that `count_below` compares at once

_F32, _I32 = ir.FloatType(), ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"{dtype}x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


_SINGLE, _DOUBLE = Vector(types.float32, LANES), Vector(types.float64, LANES)


def _typed(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    """What an intrinsic returns, from `emit(builder, *arguments)`."""
    return signature, lambda context, builder, _, args: emit(builder, *args)


def _call(builder: Any, name: str, returns: Any, *args: Any, **flags: Any) -> Any:
    kind = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args, **flags)


def _suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _fill(kind: Any, value: float) -> Any:
    return ir.Constant(kind, [value] * kind.count)


def _shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_I32, len(order))(order))


def _splat(builder: Any, scalar: Any, lanes: int) -> Any:
    vector = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    return _shuffle(builder, builder.insert_element(vector, scalar, _I32(0)), [0] * lanes)


def _pointer(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(builder.shl(address, address.type(2)), kind.as_pointer())


def _mask(builder: Any, count: Any, lanes: int) -> Any:
    most = count.type(lanes)
    count = builder.trunc(builder.select(builder.icmp_signed("<", count, most), count, most), _I32)
    steps = ir.VectorType(_I32, lanes)(list(range(lanes)))
    return builder.icmp_signed("<", steps, _splat(builder, count, lanes))


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.{_suffix(a.type)}", a.type, a, b, c)


def _maximum(builder: Any, a: Any, b: Any) -> Any:
    wins = builder.or_(builder.fcmp_ordered(">", a, b), builder.fcmp_unordered("uno", a, a))
    return builder.select(wins, a, b)


def _across(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    lanes = vector.type.count
    for bit in reversed(range(lanes.bit_length() - 1)):
        vector = combine(vector, _shuffle(builder, vector, [i ^ 1 << bit for i in range(lanes)]))
    return vector


@intrinsic
def get(_: Any, address: Any) -> Any:
    return _typed(types.float32(types.int64), lambda b, at: b.load(_pointer(b, at, _F32)))


@intrinsic
def put(_: Any, address: Any, value: Any) -> Any:
    def emit(b: Any, at: Any, scalar: Any) -> Any:
        b.store(scalar, _pointer(b, at, _F32))

    return _typed(types.void(types.int64, types.float32), emit)


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start fetching a cache line. Any address will do, as this never faults."""

    def emit(b: Any, at: Any) -> Any:
        _call(b, "llvm.prefetch.p0", ir.VoidType(), _pointer(b, at, _F32), *map(_I32, (0, 3, 1)))

    return _typed(types.void(types.int64), emit)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return _typed(_SINGLE(types.float32), lambda b, x: _splat(b, x, LANES))


@intrinsic
def splat_double(_: Any, value: Any) -> Any:
    return _typed(_DOUBLE(types.float64), lambda b, x: _splat(b, x, LANES))


@intrinsic
def two_zeros(_: Any) -> Any:
    """Zeros that take two registers."""
    zeros = _fill(ir.VectorType(_F32, 2 * LANES), 0)
    return _typed(Vector(types.float32, 2 * LANES)(), lambda b: zeros)


@intrinsic
def splat_like(_: Any, value: Any, like: Any) -> Any:
    return _typed(like(types.float32, like), lambda b, x, _: _splat(b, x, like.lanes))


@intrinsic
def first_lane(_: Any, vector: Any) -> Any:
    return _typed(vector.dtype(vector), lambda b, x: b.extract_element(x, _I32(0)))


@intrinsic
def load(_: Any, address: Any, count: Any, rest: Any) -> Any:
    """At most `count` elements. The other lanes are those of `rest`, and are not read."""

    def emit(b: Any, at: Any, n: Any, other: Any) -> Any:
        args = _pointer(b, at, other.type), _I32(4), _mask(b, n, rest.lanes), other
        return _call(b, f"llvm.masked.load.{_suffix(other.type)}.p0", other.type, *args)

    return _typed(rest(types.int64, types.int64, rest), emit)


@intrinsic
def load_whole(_: Any, address: Any, like: Any) -> Any:
    """As many elements as `like` has. A mask would take a turn on the units that multiply."""
    emit = lambda b, at, other: b.load(_pointer(b, at, other.type), align=4)
    return _typed(like(types.int64, like), emit)


@intrinsic
def store(_: Any, address: Any, count: Any, vector: Any) -> Any:
    """At most `count` elements. A masked store is slow on AMD, so a whole vector takes none."""

    def emit(b: Any, at: Any, n: Any, x: Any) -> Any:
        pointer = _pointer(b, at, x.type)
        with b.if_else(b.icmp_signed(">=", n, n.type(vector.lanes))) as (whole, part):
            with whole:
                b.store(x, pointer, align=4)
            with part:
                args = x, pointer, _I32(4), _mask(b, n, vector.lanes)
                _call(b, f"llvm.masked.store.{_suffix(x.type)}.p0", ir.VoidType(), *args)

    return _typed(types.void(types.int64, types.int64, vector), emit)


@intrinsic
def transpose(_: Any, out: Any, out_stride: Any, source: Any, stride: Any, factor: Any) -> Any:
    """Write `factor` times the transpose of a square of TILE rows."""

    def emit(b: Any, to: Any, to_step: Any, at: Any, step: Any, scalar: Any) -> Any:
        kind, order = ir.VectorType(_F32, TILE), ir.VectorType(_I32, TILE)
        row = lambda first, gap, i: _pointer(b, b.add(first, b.mul(gap, gap.type(i))), kind)
        scale = _splat(b, scalar, TILE)
        rows = [b.fmul(b.load(row(at, step, i), align=4), scale) for i in range(TILE)]
        for bit in (1, 2, 4):  # swap this bit of the row's number with that of the column's
            low = [TILE + j - bit if j & bit else j for j in range(TILE)]
            rows = [
                b.shuffle_vector(rows[i & ~bit], rows[i | bit], order([j + (i & bit) for j in low]))
                for i in range(TILE)
            ]
        for i in range(TILE):
            b.store(rows[i], row(to, to_step, i), align=4)

    return _typed(types.void(*[types.int64] * 4, types.float32), emit)


@intrinsic
def double(_: Any, vector: Any) -> Any:
    return _typed(_DOUBLE(_SINGLE), lambda b, x: b.fpext(x, ir.VectorType(ir.DoubleType(), LANES)))


@intrinsic
def single(_: Any, vector: Any) -> Any:
    return _typed(_SINGLE(_DOUBLE), lambda b, x: b.fptrunc(x, ir.VectorType(_F32, LANES)))


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    return _typed(a(a, a, a), _fma)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """NaN if either is."""
    return _typed(a(a, a), _maximum)


@intrinsic
def sum_across(_: Any, vector: Any) -> Any:
    """The sum of the lanes, in every lane."""
    return _typed(vector(vector), lambda b, x: _across(b, x, b.fadd))


@intrinsic
def max_across(_: Any, vector: Any) -> Any:
    return _typed(vector(vector), lambda b, x: _across(b, x, lambda u, v: _maximum(b, u, v)))


@intrinsic
def finite_or_zero(_: Any, vector: Any) -> Any:
    def emit(b: Any, x: Any) -> Any:
        zeros = _fill(x.type, 0)
        return b.select(b.fcmp_ordered("==", b.fsub(x, x), zeros), x, zeros)

    return _typed(vector(vector), emit)


def _llvm_function(name: str) -> Any:
    def function(_: Any, vector: Any) -> Any:
        emit = lambda b, x: _call(b, f"llvm.{name}.{_suffix(x.type)}", x.type, x)
        return _typed(vector(vector), emit)

    return intrinsic(function)


sqrt, log, magnitude = map(_llvm_function, ("sqrt", "log", "fabs"))


@intrinsic
def larger_number(_: Any, a: Any, b: Any) -> Any:
    """The maximum, or `a` if `b` is NaN."""
    return _typed(a(a, a), lambda build, x, y: build.select(build.fcmp_ordered(">", y, x), y, x))


@intrinsic
def sign(_: Any, vector: Any) -> Any:
    """1, -1, or 0 for zero and NaN."""

    def emit(b: Any, x: Any) -> Any:
        zeros = _fill(x.type, 0)
        rest = b.select(b.fcmp_ordered("<", x, zeros), _fill(x.type, -1), zeros)
        return b.select(b.fcmp_ordered(">", x, zeros), _fill(x.type, 1), rest)

    return _typed(vector(vector), emit)


@intrinsic
def exp(_: Any, vector: Any) -> Any:
    """exp(x) to about an ulp for x up to 40, and NaN for NaN. LLVM's own calls libm per lane."""

    def emit(b: Any, x: Any) -> Any:
        const = lambda value: _fill(x.type, value)
        ints = ir.VectorType(_I32, LANES)
        vanishes = b.fcmp_ordered("<", x, const(-104.0))
        x = b.select(vanishes, const(0), x)
        # x = n ln 2 + r. Adding 1.5 * 2^23 rounds n and leaves it in the low bits.
        rounded = _fma(b, x, const(1 / math.log(2)), const(1.5 * 2**23))
        n, high = b.fsub(rounded, const(1.5 * 2**23)), 355 / 512  # n * high is exact
        r = _fma(b, n, const(high - math.log(2)), _fma(b, n, const(-high), x))
        # The series carries 2^-64 and the power 2^64, which keeps it a normal number.
        series = const(2.0**-64 / math.factorial(7))
        for degree in reversed(range(7)):
            series = _fma(b, series, r, const(2.0**-64 / math.factorial(degree)))
        power = b.shl(b.add(b.bitcast(rounded, ints), _fill(ints, 127 + 64)), _fill(ints, 23))
        return b.fmul(series, b.select(vanishes, const(0), b.bitcast(power, x.type)))

    return _typed(_SINGLE(_SINGLE), emit)


@intrinsic
def dropout_factors(_: Any, noise: Any, first: Any, least: Any, gain: Any) -> Any:
    """`dropout.factors` for the noise at an address, and the positions from `first` on."""

    def emit(b: Any, at: Any, start: Any, bound: Any, factor: Any) -> Any:
        ints = ir.VectorType(_I32, LANES)
        positions = b.add(_splat(b, b.trunc(start, _I32), LANES), ints(list(range(LANES))))
        x = _splat(b, b.load(_pointer(b, at, _I32)), LANES)
        x = b.add(x, b.mul(positions, _fill(ints, dropout.STRIDE)))
        for shift, times in dropout.ROUNDS:
            x = b.mul(b.xor(x, b.ashr(x, _fill(ints, shift))), _fill(ints, times))
        kept = b.icmp_signed(">=", x, _splat(b, b.trunc(bound, _I32), LANES))
        factors = _splat(b, factor, LANES)
        return b.select(kept, factors, _fill(factors.type, 0))

    return _typed(_SINGLE(types.int64, types.int64, types.int64, types.float32), emit)


def _define_operator(python: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        return _typed(a(a, a), lambda builder, x, y: getattr(builder, instruction)(x, y))

    overload(python)(lambda a, b: (lambda a, b: apply(a, b)) if isinstance(a, Vector) else None)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def fetch_add(_: Any, counters: Any, index: Any, amount: Any) -> Any:
    """Atomically `counters[index] += amount`, giving the old value."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(counters)(context, builder, args[0]).data
        return builder.atomic_rmw("add", builder.gep(data, [args[1]]), args[2], "monotonic")

    return types.int64(counters, types.int64, types.int64), emit


@intrinsic
def count_below(_: Any, items: Any, start: Any, bound: Any) -> Any:
    """How many of the `WINDOW` integers from `items[start]` on are less than `bound`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.gep(context.make_array(items)(context, builder, args[0]).data, [args[1]])
        kind, bits = ir.VectorType(args[2].type, WINDOW), ir.IntType(WINDOW)
        window = builder.load(builder.bitcast(first, kind.as_pointer()), align=8)
        below = builder.icmp_signed("<", window, _splat(builder, args[2], WINDOW))
        return builder.zext(builder.ctpop(builder.bitcast(below, bits)), args[2].type)

    return types.int64(items, types.int64, types.int64), emit
