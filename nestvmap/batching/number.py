"""Python numbers that differ between examples: sizes, and the floats and bools made from them.

Each class derives from torch's symbolic number, has no node and no `__torch_function__`: only that
form gets `zeros(n, 4)` and `table[:n]` through torch's argument parser to the mode. With the mode
off torch reads one as garbage, so a rule must never hand one to an op on plain tensors.

`arithmetic` gives them their operators.
"""

from __future__ import annotations

import math
import sys
from typing import Any, NoReturn

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.reasons import Divergence, LoopOnly, Reason
from nestvmap.batching.signals import Rerun
from nestvmap.batching.state import Pass, current, outlived

KNOW_SYMBOLS = ("torch", "einops", "nestvmap")  # these expect hashing a SymInt to fail


class Number:
    """One number per example, in `values`. It claims the class that it has in the loop."""

    kind: type
    canonical: Any = None  # the equal number that ops get instead, if there is one

    def __init__(self, run: Pass, values: Tensor) -> None:
        self.run, self.values = run, values
        run.numbers.append(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    @property
    def node(self) -> NoReturn:
        self.run.abort(Rerun(LoopOnly.BYPASS, "size"))

    def expire(self) -> None:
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
        with _torch.no_torch_function():
            return number.run.decide(number.values, reason)

    def __bool__(self) -> bool:
        flag: Any = self if type(self) is Flag else self != 0
        return flag if type(flag) is bool else flag.item(Divergence.SIZE_CONDITION)

    def __int__(self) -> int:
        return int(math.trunc(self).item())  # type: ignore[arg-type]

    def __float__(self) -> float:
        return float(self.item())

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
        return format(self.item(Divergence.SIZE_AS_TEXT), spec)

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
        # A cache would keep it past the call.
        self.here().run.leave_batch(Rerun(LoopOnly.SIZE_AS_KEY))
        return hash(self.item())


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
