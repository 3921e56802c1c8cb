"""Python's operators on per-example numbers, with exactly the answers that Python gives."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching import algebra
from nestvmap.batching.number import PYTHON, Exact, Expired, Flag, Number, Real, exact
from nestvmap.batching.reasons import Divergence
from nestvmap.batching.signals import Decline, Split
from nestvmap.batching.size import NUMBERS, Size, constant_size, make_number, make_size
from nestvmap.batching.state import Pass
from nestvmap.nested import Partition

LIMIT = 2**61  # past this, int64 could wrap where Python's int would not
COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
BITWISE = (operator.and_, operator.or_, operator.xor)
DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
ARITHMETIC = (operator.add, operator.sub, operator.mul, *DIVISIONS, operator.pow, *BITWISE)
SHIFTS = (operator.lshift, operator.rshift)
EXACT: dict[Any, Any] = {torch.maximum: max, torch.minimum: min}
WHOLE = frozenset((int, Size))
REAL = math.sqrt, math.exp, math.log, math.log2, math.log10, math.log1p
DTYPES = {int: torch.int64, float: torch.float64, bool: torch.bool}


def combine(op: Callable[..., Any], a: Any, b: Any) -> Any:
    """`op(a, b)` for each example, as Python would compute it. One of the two is a `Number`."""
    a, b = a.here() if type(a) in NUMBERS else a, b.here() if type(b) in NUMBERS else b
    run = (a if type(a) in NUMBERS else b).run
    if type(a) is Size and type(b) is int and op in COMPARISONS and not run.traced:  # noqa: SIM102
        if (answer := algebra.compare(op, (a.low, a.high), (b, b))) is not None:
            return answer
    if run.depth and not run.traced and type(a) in WHOLE and type(b) in WHOLE:
        key = op, a if type(a) is int else (id(a),), b if type(b) is int else (id(b),)
        if key not in run.cache:  # rules ask the same in every layer of a model
            run.cache[key] = _as_python(run, op, a, b), a, b
        return run.cache[key][0]
    return _as_python(run, op, a, b)


def _as_python(run: Pass, op: Callable[..., Any], a: Any, b: Any) -> Any:
    other = b if isinstance(a, Number) else a
    if isinstance(other, Tensor) and _dispatches(run, other):
        return NotImplemented
    if run.traced:
        a, b = (int(x) if type(x) is torch.SymInt else x for x in (a, b))
    if not (_fits(run, a) and _fits(run, b)):
        if op in (operator.eq, operator.ne) and not isinstance(other, SupportsFloat | complex):
            return NotImplemented
    elif not (run.plain or _too_slow(run)):
        with _torch.no_torch_function():
            try:
                out = _combine(run, op, a, b)
                is_users = type(out) is Flag and not run.busy and PYTHON.lender is not None
                return PYTHON.lender.flag(out) if is_users else out
            except Decline:
                pass
        if not run.depth:
            return each(EXACT.get(op, op), a, b)
    return EXACT.get(op, op)(exact(a), exact(b))


def _dispatches(run: Pass, x: Tensor) -> bool:
    """Whether the tensor's reflected method would reach the pass.

    A plain tensor's does only through the pass's own mode. A default device is a mode too.
    """
    if not torch.overrides.has_torch_function((x,)):
        return False
    return type(x) not in _torch.ORDINARY or type(run.mode) in map(type, _torch.function_modes())


def _fits(run: Pass, x: Any) -> bool:
    """A subclass, such as NumPy's float64, has its own arithmetic. Rules only want its value."""
    if type(x) not in DTYPES and not run.depth:
        return type(x) in NUMBERS
    return isinstance(x, Number | float) or (isinstance(x, int) and abs(x) < LIMIT)


def _too_slow(run: Pass) -> bool:
    return PYTHON.lender is not None and not run.busy and PYTHON.lender.overspends(run)


def each(function: Callable[..., Any], *args: Any) -> Any:
    """Python's own `function` on each example's numbers, which may be in lists and tuples.

    The batch splits only where the results are not numbers of one type.
    """
    found: list[Number] = []
    _arguments(args, found.append)
    run = found[0].here().run
    if run.traced and (result := in_graph(run, function, args)) is not None:
        return result
    if run.traced or run.plain or _too_slow(run):
        return function(*_arguments(args, exact))
    with _torch.no_torch_function():
        columns = [_column(x, run.count) for x in args]
        try:
            results = list(map(function, *columns))
        except Exception:
            results = [_outcome(function, row) for row in zip(*columns)]
        forms = list(map(_form, results))
        if forms.count(forms[0]) < len(forms):
            name = f"{function.__name__}()"
            run.leave_batch(Split(Divergence.PYTHON_RESULT, forms, name))
            results = [result for result, form in zip(results, forms) if form == forms[0]]
        if isinstance(results[0], Exception):
            return function(*(column[0] for column in columns))
        return gather(run, results)


def in_graph(run: Pass, function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """`each` as ops on tensors, for a traced pass. None if the function has no such form."""
    if function in (min, max):
        numbers = args[0] if len(args) == 1 else args
        return functools.reduce(smaller if function is min else larger, numbers)
    if len(args) != 1 or not isinstance(x := args[0], Number):
        return None
    if function in (int, float):
        return _METHODS["trunc" if function is int else "sym_float"](x)
    if function not in REAL:
        return None
    with _torch.no_torch_function():
        given = x.values.double()
        values = getattr(torch, function.__name__)(given)
        run.require(values.isfinite() | given.isnan() | given.isposinf(), "math domain error")
    return Real(run, values)


def _arguments(x: Any, read: Callable[[Any], Any]) -> Any:
    if type(x) in (tuple, list, torch.Size):
        return [_arguments(part, read) for part in x]
    return read(x) if type(x) in NUMBERS else x


def _column(x: Any, count: int) -> list[Any]:
    if type(x) in (tuple, list, torch.Size) and x:
        return list(zip(*map(_column, x, itertools.repeat(count))))
    return x.here().values.tolist() if type(x) in NUMBERS else [x] * count


def _outcome(function: Callable[..., Any], args: Iterable[Any]) -> Any:
    try:
        return function(*args)
    except Exception as error:
        return error.with_traceback(None)


def _form(x: Any) -> Any:
    """Equal for results that one per-example value can stand for. A bool must stay itself."""
    kind = type(x)
    if kind is float or (kind is int and abs(x) < LIMIT):
        return kind
    return tuple(map(_form, x)) if kind is tuple else x if kind is int else repr(x)


def gather(run: Pass, results: list[Any]) -> Any:
    """The examples' results, all of one form, as one value: a plain one if they agree."""
    first = results[0]
    if type(first) is tuple:
        return tuple(gather(run, list(column)) for column in zip(*results))
    if _form(first) not in (int, float):
        return first
    if results.count(first) == len(results) and (first or len(set(map(repr, results))) == 1):
        return first
    return make_number(run, torch.tensor(results, dtype=DTYPES[type(first)], device=run.host))


def _combine(run: Pass, op: Callable[..., Any], a: Any, b: Any) -> Any:
    whole = not (isinstance(a, float) or isinstance(b, float))
    if not run.traced and (not whole or op is operator.truediv):
        for x in (a, b):
            if isinstance(x, int) and max(map(abs, _bounds(x))) > 2**53:
                raise Decline("a float cannot hold the integer")
    if op in COMPARISONS:
        return _compare(run, op, a, b, whole)
    if (op in BITWISE or op in EXACT) and isinstance(a, bool) and isinstance(b, bool):
        return Flag(run, op(_values(run, a, torch.bool), _values(run, b, torch.bool)))
    if op in DIVISIONS and not (_bounds(b)[0] or 0) > 0:
        run.require(_values(run, b, torch.float64) != 0, "division by zero")
    if whole and op is operator.pow and type(b) is int and 0 < b <= 4:
        return product([a] * b) * 1
    if op in SHIFTS and type(b) is int and 0 <= b < 60 and whole:
        return a * 2**b if op is operator.lshift else a // 2**b
    if op in SHIFTS or (op is operator.pow and whole and not (type(b) is int and b < 0)):
        raise Decline("the result may not fit 64 bits")
    if whole and op not in (operator.truediv, operator.pow):
        return _integer(run, op, a, b)
    if op in BITWISE:
        raise Decline("floats have no bits")
    if op in (operator.pow, operator.floordiv, operator.mod) and not run.traced:
        # Torch's differ from Python's in the last digit, or in the sign of zero.
        results = [_outcome(op, row) for row in zip(_column(a, run.count), _column(b, run.count))]
        if {*map(type, results)} != {float}:
            raise Decline("a result is not a real number")
        return Real(run, torch.tensor(results, dtype=torch.float64, device=run.host))
    x, y = _values(run, a, torch.float64), _values(run, b, torch.float64)
    values = op(x, y)
    if op in EXACT:  # Python keeps the first unless the second beats it, which a NaN never does
        values = torch.where(y.isnan(), x, values)
    if op is operator.pow:
        run.require(values.isfinite() | ~(x + y).isfinite(), "a power is not a real number")
    return Real(run, values)


def _compare(run: Pass, op: Callable[..., Any], a: Any, b: Any, whole: bool) -> bool | Flag:
    if a is b and whole:
        return op(0, 0)
    answer = algebra.compare(op, _bounds(a), _bounds(b))
    if answer is None and run.traced:
        gap = algebra.polynomial(operator.sub, _terms(a), _terms(b)) if whole else None
        if gap is not None and gap.keys() <= {()}:
            return op(gap.get((), 0), 0)
        if not run.depth:  # only the user's own branches are worth a guard
            answer = algebra.compare(op, _bounds(a, guarded=True), _bounds(b, guarded=True))
    if answer is not None:
        return answer
    dtype = torch.int64 if whole else torch.float64
    values = op(_values(run, a, dtype), _values(run, b, dtype))
    if not run.traced and (agreed := int(values.sum())) in (0, run.count):
        return agreed > 0
    flag = Flag(run, values)
    if run.traced and torch.compiler.is_exporting():
        flag.usual = algebra.compare(op, _usual_bounds(a), _usual_bounds(b))
    return flag


def _usual_bounds(x: Any) -> algebra.Bounds:
    """Like torch.export's own sizes, ours are taken to be at least 2 where Python needs to know."""
    low, high = _bounds(x)
    return (max(low or 0, 2), high) if type(x) is Size and not x.at_most(1) else (low, high)


def _integer(run: Pass, op: Callable[..., Any], a: Any, b: Any) -> Size:
    if not run.traced:
        (j, j_high), (k, k_high) = _bounds(a), _bounds(b)
        if j == j_high and k == k_high and abs(value := int(EXACT.get(op, op)(j, k))) < LIMIT:
            return constant_size(run, value)
    left, right = _terms(a), _terms(b)
    terms = algebra.polynomial(op, left, right)
    if terms is not None and terms.keys() <= {()}:
        return constant_size(run, terms.get((), 0))
    key: Any = (
        (op, frozenset(left.items()), frozenset(right.items()))
        if terms is None
        else frozenset(terms.items())
    )
    if key in run.cache:
        return run.cache[key]
    if op in (torch.maximum, torch.minimum):
        for x, y in ((a, b), (b, a)):
            wins = operator.ge if op is torch.maximum else operator.le
            if x is y or algebra.compare(wins, _bounds(x), _bounds(y)):
                return x if type(x) is Size else constant_size(run, x) if type(x) is int else +x
    if not run.traced and op in (operator.add, operator.sub, operator.mul):
        j, k = (max(map(abs, _bounds(x))) for x in (a, b))
        if (j * k if op is operator.mul else j + k) >= LIMIT:
            raise Decline("the result may not fit 64 bits")
    if run.traced and not run.depth and _may_wrap(op, a, b):
        wide = op(_values(run, a, torch.float64), _values(run, b, torch.float64))
        run.require(wide.abs() < LIMIT, "arithmetic on sizes does not fit 64 bits")
    values = op(_values(run, a, torch.int64), _values(run, b, torch.int64))
    known = len(run.batch.numbers)
    if run.traced:
        total = _total(run, op, a, b)
        size = Size(run, Partition(values, total), algebra.bounds(op, _bounds(a), _bounds(b)))
        size.total = total
        size.guarded = algebra.bounds(op, _bounds(a, guarded=True), _bounds(b, guarded=True))
    else:
        size = make_size(run, values)
    if terms is not None and len(run.batch.numbers) > known:
        size.terms = terms
    run.cache[key] = size
    return size


def _may_wrap(op: Callable[..., Any], a: Any, b: Any) -> bool:
    """For operands below `LIMIT`. No graph adds a small constant often enough to matter."""
    small = any(type(x) is int and abs(x) < 2**32 for x in (a, b))
    return op is operator.mul or (op in (operator.add, operator.sub) and not small)


def _total(run: Pass, op: Callable[..., Any], a: Any, b: Any) -> Any:
    """The sum of a linear combination, which spares a graph from reading it."""
    j, k = (x * run.count if type(x) is int else getattr(x, "total", None) for x in (a, b))
    if j is None or k is None:
        return None
    if op is operator.mul and int in (type(a), type(b)):
        return a * k if type(a) is int else j * b
    return op(j, k) if op in (operator.add, operator.sub) else None


def _terms(x: Any) -> algebra.Terms:
    if type(x) is Flag:
        return {(-id(x),): 1}
    return x.terms if type(x) is Size else {(): int(x)}


def _bounds(x: Any, guarded: bool = False) -> algebra.Bounds:
    if type(x) is Size:
        return x.guarded if guarded else (x.low, x.high)
    return (0, 1) if type(x) is Flag else (None, None) if type(x) is Real else (x, x)


def _values(run: Pass, x: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(x, Number):
        return x.values if x.values.dtype == dtype else x.values.to(dtype)
    return torch.scalar_tensor(x, dtype=dtype, device=run.host)


def branch(a: Any, comparison: Callable[..., Any], b: Any) -> bool:
    """For a rule that cannot go on without one answer: compare sizes as the user's `if` does.

    In eager mode this may split the batch. When traced it guards on the inputs' lengths.
    """
    run = next((x.run for x in (a, b) if isinstance(x, Number)), None)
    if run is not None and run.traced:
        answer = algebra.compare(comparison, _bounds(a, guarded=True), _bounds(b, guarded=True))
        if answer is not None:
            return answer
    return bool(comparison(a, b))


def larger(a: Any, b: Any) -> Any:
    """`max` that does not split the batch."""
    varies = isinstance(a, Number) or isinstance(b, Number)
    return combine(torch.maximum, a, b) if varies else max(a, b)


def smaller(a: Any, b: Any) -> Any:
    """`min` that does not split the batch."""
    varies = isinstance(a, Number) or isinstance(b, Number)
    return combine(torch.minimum, a, b) if varies else min(a, b)


def product(dims: Iterable[Any]) -> Any:
    """The product of fixed and ragged sizes; an int if all are fixed."""
    dims = list(dims)
    ragged = [d for d in dims if isinstance(d, Number)]
    fixed = math.prod(d for d in dims if not isinstance(d, Number))
    return functools.reduce(operator.mul, ragged if ragged and fixed == 1 else [*ragged, fixed])


def _rounded(x: Number, rounding: Callable[[Tensor], Tensor], python: Callable[..., int]) -> Any:
    x = x.here()
    if x.run.plain:
        return python(x.item())
    if type(x) is not Real:
        return combine(operator.mul, x, 1)
    with _torch.no_torch_function():
        try:
            x.run.require(x.values.abs() < LIMIT, "a number is too large to be a size")
        except Decline:
            return python(x.item())
        return make_size(x.run, rounding(x.values).long())


def _round(x: Number, digits: int | None = None) -> Any:
    return _rounded(x, torch.round, round) if digits is None else each(round, x, digits)


def _power(x: Number, exponent: Any, modulus: Any = None) -> Any:
    return (
        combine(operator.pow, x, exponent) if modulus is None else each(pow, x, exponent, modulus)
    )


def _method_of(name: str, x: Number) -> Callable[[], Any]:
    return functools.partial(each, getattr(x.kind, name), x)


def _on_value(x: Exact, name: str, *others: Any) -> Any:
    others = tuple(other.value if type(other) is Exact else other for other in others)
    value = float(x.value) if any(type(other) is float for other in others) else x.value
    return getattr(value, f"__{name}__")(*others)


_METHODS: dict[str, Callable[..., Any]] = {
    "neg": lambda x: x * -1,
    "pos": lambda x: x * 1,
    "abs": lambda x: combine(torch.maximum, +x, -x) + 0,  # which turns -0.0 into 0.0
    "invert": lambda x: -1 - x,
    "divmod": lambda a, b: (combine(operator.floordiv, a, b), combine(operator.mod, a, b)),
    "rdivmod": lambda b, a: (combine(operator.floordiv, a, b), combine(operator.mod, a, b)),
    "trunc": lambda x: _rounded(x, torch.trunc, math.trunc),
    "floor": lambda x: _rounded(x, torch.floor, math.floor),
    "ceil": lambda x: _rounded(x, torch.ceil, math.ceil),
    "round": _round,
    "sym_max": lambda a, b: combine(torch.maximum, a, b),
    "sym_min": lambda a, b: combine(torch.minimum, a, b),
    "sym_float": lambda x: x * 1.0,
}
for _op in (*ARITHMETIC, *SHIFTS, *COMPARISONS):
    _name = _op.__name__.rstrip("_")
    _METHODS[_name] = lambda a, b, op=_op: combine(op, a, b)
    if _op not in COMPARISONS:
        _METHODS[f"r{_name}"] = lambda a, b, op=_op: combine(op, b, a)
_METHODS["pow"] = _power
for _name, _method in _METHODS.items():
    setattr(Number, f"__{_name}__", _method)
    setattr(Expired, f"__{_name}__", Expired.fail)
    if not _name.startswith("sym_"):
        setattr(Exact, f"__{_name}__", functools.partialmethod(_on_value, _name))
for _name in ("as_integer_ratio", "bit_length", "conjugate", "hex", "is_integer"):
    # Torch's symbols have these too, and would answer first.
    setattr(Number, _name, property(functools.partial(_method_of, _name)))
for _name in ("index", "int", "float", "bool", "hash", "str", "repr", "format"):
    setattr(Exact, f"__{_name}__", functools.partialmethod(_on_value, _name))
