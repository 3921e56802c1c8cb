"""Python numbers that differ between examples: sizes, and the floats and bools made from them.

Each class derives from torch's symbolic number, has no node and no `__torch_function__`: only that
form gets `zeros(n, 4)` and `table[:n]` through torch's argument parser to the mode. With the mode
off torch reads one as garbage, so a rule must never hand one to an op on plain tensors.
"""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, SupportsFloat

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching import algebra
from nestvmap.batching.signals import Decline, Rerun
from nestvmap.batching.state import Pass, current, outlived
from nestvmap.nested import Partition

LIMIT = 2**61  # past this, int64 could wrap where Python's int would not
COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
BITWISE = (operator.and_, operator.or_, operator.xor)
DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
ARITHMETIC = (operator.add, operator.sub, operator.mul, *DIVISIONS, operator.pow, *BITWISE)
KNOW_SYMBOLS = ("torch", "einops", "nestvmap")  # these expect hashing a SymInt to fail
SHIFTS = (operator.lshift, operator.rshift)
EXACT: dict[Any, Any] = {torch.maximum: max, torch.minimum: min}
CONDITION = "a condition on a size"


class Number:
    """One number per example, in `values`. It claims the class that it has in the loop."""

    kind: type

    def __init__(self, run: Pass, values: Tensor) -> None:
        self.run, self.values = run, values
        run.numbers.append(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    @property
    def node(self) -> NoReturn:
        self.run.abort(Rerun("a size was passed to a function that bypasses torch's overrides"))

    def expire(self) -> None:
        self.__dict__.clear()
        object.__dict__["__class__"].__set__(self, Expired)

    def item(self, what: str = "a size used as a Python number") -> Any:
        """The value on which all examples agree; splits the batch if they do not."""
        with _torch.no_torch_function():
            return self.run.decide(self.values, what)

    def __bool__(self) -> bool:
        flag: Any = self if type(self) is Flag else self != 0
        return flag if type(flag) is bool else flag.item(CONDITION)

    def __int__(self) -> int:
        return int(math.trunc(self).item())

    def __float__(self) -> float:
        return float(self.item())

    def __neg__(self) -> Any:
        return combine(operator.mul, self, -1)

    def __pos__(self) -> Any:
        return combine(operator.mul, self, 1)

    def __abs__(self) -> Any:
        return combine(torch.maximum, +self, -self) + 0  # which turns -0.0 into 0.0

    def __invert__(self) -> Any:
        return combine(operator.sub, -1, self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return combine(operator.floordiv, self, other), combine(operator.mod, self, other)

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return combine(operator.floordiv, other, self), combine(operator.mod, other, self)

    def _whole(self, rounding: Callable[[Tensor], Tensor], exact: Callable[..., int]) -> Any:
        if type(self) is not Real:
            return +self
        with _torch.no_torch_function():
            try:
                self.run.require(self.values.abs() < LIMIT, "a number is too large to be a size")
            except Decline:
                return exact(self.item())
            return make_size(self.run, rounding(self.values).long())

    def __trunc__(self) -> Any:
        return self._whole(torch.trunc, math.trunc)

    def __floor__(self) -> Any:
        return self._whole(torch.floor, math.floor)

    def __ceil__(self) -> Any:
        return self._whole(torch.ceil, math.ceil)

    def __round__(self, digits: int | None = None) -> Any:
        return self._whole(torch.round, round) if digits is None else round(self.item(), digits)

    def __sym_max__(self, other: Any) -> Any:
        return combine(torch.maximum, self, other)

    def __sym_min__(self, other: Any) -> Any:
        return combine(torch.minimum, self, other)

    def __sym_float__(self) -> Any:
        return combine(operator.mul, self, 1.0)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        import numpy

        return numpy.asarray(self.item(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        """NumPy promotes a Python number differently from the array that it would make of it."""
        plain = (x.item() if isinstance(x, Number) else x for x in inputs)
        return getattr(ufunc, method)(*plain, **kwargs)

    def __deepcopy__(self, memo: Any = None) -> Number:
        return self

    __copy__ = __deepcopy__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.kind, (self.item(),)

    def __format__(self, spec: str) -> str:
        return format(self.item("a size used as text"), spec)

    def __str__(self) -> str:
        # Text that Python may compute with must be the example's own, but `print(x.shape)` lands
        # here too, and looking should not split the batch.
        names = sys._getframe(1).f_code.co_names
        return repr(self) if "print" in names and "str" not in names else format(self)

    def __repr__(self) -> str:
        if self.run.traced:
            return "<ragged>"
        with _torch.no_torch_function():
            first = ", ".join(map(repr, self.values[:6].tolist()))
        return f"<{first}{', ...' if self.run.count > 6 else ''}>"

    def __hash__(self) -> int:
        if sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] in KNOW_SYMBOLS:
            raise TypeError("unhashable type: non-nested SymInt")
        self.run.abort(Rerun("a size is used as a key"))  # a cache would keep it past the call


class Size(Number, torch.SymInt):  # type: ignore[misc]
    """One integer per example. Within a pass, sizes known to be equal are the same object.

    `low` and `high` bound it: exactly in eager mode, loosely or not at all (None) when traced.
    """

    kind = int

    def __init__(self, run: Pass, partition: Partition, bounds: algebra.Bounds) -> None:
        super().__init__(run, partition.host.to(run.host))
        self.partition = partition
        self.low, self.high = bounds
        self.terms: algebra.Terms = {(len(run.numbers),): 1}
        self.total: Any = None  # when traced: the sum, if known without reading values
        self.guarded: algebra.Bounds = bounds  # when traced: bounds that a graph can guard on
        run.cache.setdefault(frozenset(self.terms.items()), self)

    @property
    def constant(self) -> int | None:
        """The value that every example is known to have."""
        return self.low if self.low == self.high else None

    def at_least(self, k: int) -> bool:
        """Whether that is known to hold for every example."""
        return self.low is not None and self.low >= k

    def at_most(self, k: int) -> bool:
        return self.high is not None and self.high <= k

    def require_at_least(self, k: int, reason: str) -> None:
        """Decline unless it holds for every example; when traced, assert it."""
        if not self.at_least(k):
            self.run.require(self.values >= k, reason)

    def item(self, what: str = "a size used as a Python number") -> Any:
        return super().item(what) if self.constant is None else self.constant

    def __index__(self) -> int:
        return self.item()

    __int__ = __index__


class Real(Number, torch.SymFloat):  # type: ignore[misc]
    kind = float


class Flag(Number, torch.SymBool):  # type: ignore[misc]
    kind = bool

    def __index__(self) -> int:
        return int(bool(self))

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Unlike a size, only this gets a flag through the parser where a bool is expected."""
        return current().compute(op, args, kwargs or {})


class Expired:
    """What a number becomes when its call returns. Torch no longer takes it for a size."""

    def _fail(self, *_: Any, **__: Any) -> NoReturn:
        raise outlived("size")

    __index__ = __int__ = __float__ = __bool__ = __neg__ = __abs__ = __round__ = _fail
    __format__ = _fail
    __torch_function__ = classmethod(_fail)  # type: ignore[arg-type, var-annotated]

    def __repr__(self) -> str:
        return "<a per-example size whose vmap call has returned>"


Dim = int | Size
NUMBERS = frozenset((Size, Real, Flag))  # testing the type is much faster than `isinstance`


def make_size(
    run: Pass, lengths: Tensor | Partition, bounds: algebra.Bounds = (None, None)
) -> Size:
    """The size with these int64 values. `bounds` is what is known of them when traced."""
    if run.traced:
        partition = lengths if isinstance(lengths, Partition) else Partition(lengths)
        return Size(run, partition, bounds)
    if isinstance(lengths, Partition):
        partition = lengths
    else:
        with _torch.lasting():  # the partition may outlive the pass, in a result
            lengths = _torch.unwrapped(lengths).to(run.host, copy=True)
        partition = Partition(lengths)
    low, high = map(int, torch.aminmax(partition.host))
    alike = run.cache.setdefault(("range", low, high), [])
    for size in alike:
        if low == high or torch.equal(size.values, partition.host):
            return size
    alike.append(Size(run, partition, (low, high)))
    return alike[-1]


def constant_size(run: Pass, k: int) -> Size:
    """A fixed size as a ragged one."""
    if ("constant", k) not in run.cache:
        alike = [] if run.traced else run.cache.setdefault(("range", k, k), [])
        if not alike:
            lengths = torch.full((run.count,), k, dtype=torch.int64, device=run.host)
            alike.append(Size(run, Partition(lengths, k * run.count), (k, k)))
        size = run.cache["constant", k] = alike[0]
        size.total = k * run.count
    return run.cache["constant", k]


def make_number(run: Pass, values: Tensor) -> Number:
    if values.dtype == torch.bool:
        return Flag(run, values)
    return Real(run, values) if values.is_floating_point() else make_size(run, values)


def combine(op: Callable[..., Any], a: Any, b: Any) -> Any:
    """`op(a, b)` for each example, as Python would compute it. One of the two is a `Number`."""
    run = (a if isinstance(a, Number) else b).run
    other = b if isinstance(a, Number) else a
    # A tensor's reflected method dispatches, unless it is plain and the mode is off.
    if isinstance(other, Tensor) and torch.overrides.has_torch_function((other,)):
        return NotImplemented
    if run.traced:
        a, b = (int(x) if type(x) is torch.SymInt else x for x in (a, b))
    if _fits(a) and _fits(b):
        with _torch.no_torch_function():
            try:
                return _combine(run, op, a, b)
            except Decline:
                pass
    elif op in (operator.eq, operator.ne) and not isinstance(other, SupportsFloat | complex):
        return NotImplemented
    return EXACT.get(op, op)(*(x.item() if isinstance(x, Number) else x for x in (a, b)))


def _fits(x: Any) -> bool:
    return isinstance(x, Number | float) or (isinstance(x, int) and abs(x) < LIMIT)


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
    x, y = _values(run, a, torch.float64), _values(run, b, torch.float64)
    values = op(x, y)
    if op in EXACT:  # Python keeps the first unless the second beats it, which a NaN never does
        values = torch.where(y.isnan(), x, values)
    if op is operator.pow:
        run.require(values.isfinite(), "a power is not a real number")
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
    return Flag(run, values)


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
    values = op(_values(run, a, torch.int64), _values(run, b, torch.int64))
    known = len(run.numbers)
    if run.traced:
        total = _total(run, op, a, b)
        size = Size(run, Partition(values, total), algebra.bounds(op, _bounds(a), _bounds(b)))
        size.total = total
        size.guarded = algebra.bounds(op, _bounds(a, guarded=True), _bounds(b, guarded=True))
    else:
        size = make_size(run, values)
    if terms is not None and len(run.numbers) > known:
        size.terms = terms
    run.cache[key] = size
    return size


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


def same(a: Any, b: Any) -> bool:
    """Whether two sizes are known to be equal in every example. Never splits the batch."""
    if a is b:
        return True
    a, b = (d.constant if type(d) is Size else d for d in (a, b))
    return a is not None and b is not None and bool(a == b)


def require_same(a: Any, b: Any, reason: str = "sizes do not match") -> None:
    """Decline unless two sizes are equal in every example; when traced, assert it."""
    if same(a, b):
        return
    if type(a) is not Size or type(b) is not Size or not a.run.traced:
        raise Decline(reason)  # a traced size is never taken for a fixed one
    a.run.require(a.values == b.values, reason)


def _define_operators() -> None:
    for op in (*ARITHMETIC, *SHIFTS, *COMPARISONS):
        name = op.__name__.rstrip("_")
        setattr(Number, f"__{name}__", lambda a, b, op=op: combine(op, a, b))
        setattr(Expired, f"__{name}__", Expired._fail)
        if op not in COMPARISONS:
            setattr(Number, f"__r{name}__", lambda a, b, op=op: combine(op, b, a))
            setattr(Expired, f"__r{name}__", Expired._fail)


_define_operators()
