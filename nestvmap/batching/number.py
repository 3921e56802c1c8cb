"""Python numbers that differ between examples: sizes, and the floats and bools made from them.

Each class derives from torch's symbolic number, has no node and no `__torch_function__`: only that
form gets `zeros(n, 4)` and `table[:n]` through torch's argument parser to the mode. With the mode
off torch reads one as garbage, so a rule must never hand one to an op on plain tensors.

`arithmetic` gives them their operators, and `python.numbers.text` their text and hash.
"""

from __future__ import annotations

import gc
import math
import threading
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from nestvmap._compat import _symbols, _torch
from nestvmap.batching.reasons import Divergence, LoopOnly, Reason
from nestvmap.batching.signals import Rerun
from nestvmap.batching.state import THREAD, Pass, current, outlived


class _Python(threading.local):
    lender: Any = None  # in an eager pass: what lets `len`, `item` and the like give a `Number`
    exact = False  # the user's code could tell one from a real number, so it gets none


PYTHON = _Python()


class Number:
    """One number per example, in `values`. It claims the class that it has in the loop."""

    kind: type
    run: Pass
    values: Tensor
    canonical: Any = None  # the equal number that ops get instead, if there is one
    known: Any = None  # its value, once all examples are seen to agree
    caches: tuple[Any, ...] = ()  # each `functools.lru_cache` that has it in a key
    key = 0  # its hash there

    def __init__(self, run: Pass, values: Tensor) -> None:
        self.run, self.values = run, values
        run.batch.numbers.append(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    @property
    def node(self) -> Any:
        """Torch's own Python and C++ take it for a symbol here."""
        run, signal = self.here().run, Rerun(LoopOnly.BYPASS, "size")
        if run.busy:
            run.abort(signal)
        reason = Divergence.SIZE_CONDITION if self.kind is bool else Divergence.SIZE_AS_NUMBER
        read, spoil = partial(self.item, reason), partial(run.spoil, signal)
        return _symbols.Node(self.kind, read, partial(run.abort, signal), spoil)

    def __init_subclass__(cls) -> None:
        """`__getattr__` would be slow, as torch looks for attributes on each size in a call."""
        for name in dir(cls.kind):
            if not (name.startswith("__") or hasattr(cls, name)):
                setattr(cls, name, property(lambda x, name=name: getattr(x.item(), name)))  # type: ignore[misc]

    def __dir__(self) -> list[str]:
        return dir(self.kind)

    def expire(self) -> None:
        if self.caches:  # the first to expire does it for all, as a key may hold several
            for cache in {
                cache
                for number in self.run.batch.numbers
                for cache in getattr(number, "caches", ())
            }:
                _forget(cache, self.run)
        kept = {"value": self.values[0].item()} if self.run.plain else {}
        self.__dict__ = kept
        object.__dict__["__class__"].__set__(self, Exact if kept else Expired)

    def here(self) -> Any:
        """This number in the pass that is running, which may be one inside its own."""
        run = self.run
        if not run.alive:
            raise outlived("size")
        return self if run.inner is None else run.innermost().lift(self)

    def item(self, reason: Reason = Divergence.SIZE_AS_NUMBER) -> Any:
        """The value on which all examples agree; splits the batch if they do not."""
        number = self.here()
        if number.known is None:
            with _torch.no_torch_function():
                if PYTHON.lender is not None and not number.run.busy:
                    PYTHON.lender.meet(number.run, number.values)
                number.known = number.run.decide(number.values, reason)
        return number.known

    def digits(self) -> Any:
        """`item`, but where `%d` only puts it into a message, the first example's value will do."""
        raise NotImplementedError

    def __bool__(self) -> bool:
        flag: Any = self if type(self) is Flag else self != 0
        if type(flag) is Flag and flag.usual is not None:
            with _torch.no_torch_function():
                flag.run.require(flag.values == flag.usual, "exported for sizes of at least 2")
            return flag.usual
        if type(flag) is bool:
            return flag
        in_rule = THREAD.run is not None and THREAD.run.depth
        return flag.item(Divergence.SIZE_IN_OP if in_rule else Divergence.SIZE_CONDITION)

    def __int__(self) -> int:
        whole: Any = math.trunc(self)  # type: ignore[arg-type]
        return whole if type(whole) is int else whole.digits()

    def __float__(self) -> float:
        return float(self.digits())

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


def _forget(cache: Any, run: Pass) -> None:
    """Free an `lru_cache`'s entries for a pass that has ended. Nothing can ask for them again."""
    held = gc.get_referents(cache)
    if cache.cache_parameters()["maxsize"] is None:
        table = next(x for x in held if type(x) is dict and x is not cache.__dict__)
        keys = [key for key in list(table) if any(map(partial(_belongs, run), _parts(key)))]
        held = [table.pop(key) for key in keys]
    for x in _parts(held):  # a bounded cache drops its entries in its own time
        if issubclass(type(x), Tensor) and _belongs(run, x):
            vars(x).clear()


def _belongs(run: Pass, x: Any) -> bool:
    return issubclass(type(x), (Number, Tensor)) and vars(x).get("run") is run


def _parts(x: Any) -> list[Any]:
    if issubclass(type(x), (tuple, list)):
        return [leaf for part in x for leaf in _parts(part)]
    return [x]


def exact(x: Any) -> Any:
    """A per-example number as the one that all examples agree on. Anything else as it is."""
    return x.item() if isinstance(x, Number) else x


class Real(Number, torch.SymFloat):  # type: ignore[misc, override]
    kind = float


class Flag(Number, torch.SymBool):  # type: ignore[misc, override]
    kind = bool
    usual: bool | None = None  # in an export: the answer that a branch assumes, and then asserts

    def __index__(self) -> int:
        return int(bool(self))

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Unlike a size, only this gets a flag through the parser where a bool is expected."""
        return current().compute(op, args, kwargs or {})


class Exact:
    """What a number becomes if its pass ended as one example. It may live on in a cache."""

    value: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.value), (self.value,)

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _torch.pytree.tree_map_only((Exact, torch.Size), _real, (args, kwargs or {}))
        return op(*args, **kwargs)


def _real(x: Any) -> Any:
    return x.value if type(x) is Exact else tuple(n.__index__() for n in x)


class Expired:
    """What a number becomes when its call returns. Torch no longer takes it for a size."""

    def fail(self, *_: Any, **__: Any) -> NoReturn:
        raise outlived("size")

    __index__ = __int__ = __float__ = __bool__ = __format__ = fail
    __torch_function__ = classmethod(fail)  # type: ignore[arg-type, var-annotated]

    def __repr__(self) -> str:
        return "<a per-example size whose vmap call has returned>"
