"""The tensor methods of `Jagged`. Each runs on the buffer if it can, and otherwise through vmap."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from nestvmap.errors import RaggedShapeError
from nestvmap.nested import Jagged

Map = Callable[..., Callable[..., Any]]

_ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
_IN_PLACE = [f"__i{name}__" for name in _ARITHMETIC]
_REFLECTED = [f"__r{name}__" for name in _ARITHMETIC]
OPERATORS = [
    *_IN_PLACE,
    *_REFLECTED,
    *(f"__{name}__" for name in _ARITHMETIC),
    *(
        f"__{name}__"
        for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert")
    ),
]
_REFUSED = {"__matmul__": "`@`", "__rmatmul__": "`@`", "__setitem__": "Assigning to an index"}
_BASIC = int, slice, type(None), type(...)  # indices that leave the batch in dim 0
POINTWISE = """
    abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor
    ceil clamp clamp_max clamp_min clip cos cosh div eq erf erfc erfinv exp exp2 expm1 floor
    floor_divide fmod frac ge gt isclose isfinite isinf isnan le lerp lgamma log log10 log1p log2
    logaddexp logical_and logical_not logical_or logical_xor logit lt masked_fill maximum minimum
    mul nan_to_num ne neg pow reciprocal relu remainder round rsqrt sigmoid sign sin sinh sqrt
    square sub tan tanh trunc where xlogy
    bfloat16 bool byte char clone cpu cuda detach double float half int long short
""".split()  # noqa: SIM905
REDUCTIONS = """
    all amax amin any argmax argmin count_nonzero logsumexp max mean median min nanmean nansum prod
    std sum var
""".split()  # noqa: SIM905


def attach(vmap: Map) -> None:
    methods = {name: _method(vmap, name) for name in (*OPERATORS, *POINTWISE, *REDUCTIONS)}

    def torch_function(cls: type, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """`torch.exp(batch)` is `batch.exp()`."""
        name, kwargs = getattr(op, "__name__", ""), kwargs or {}
        if "out" in kwargs or (op is torch.where and len(args) + len(kwargs) < 3):
            _refuse(name)
        spelled = op is getattr(torch, name, None) or op is getattr(Tensor, name, None)
        if spelled and name in POINTWISE:
            return _elementwise(vmap, op, args, kwargs)
        first = Jagged if name in REDUCTIONS or name in _IN_PLACE else (Jagged, Tensor)
        if name in methods and spelled and args and isinstance(args[0], first):
            return methods[name](*args, **kwargs)
        _refuse(name)

    pick: Any = Jagged.__getitem__

    def getitem(self: Jagged, index: Any) -> Any:
        """`batch[:, 1:]` and `batch[..., 0]` index each example. Any other index picks examples."""
        index = (index,) if index is ... else index
        if type(index) is not tuple or not index or not all(isinstance(i, _BASIC) for i in index):
            return pick(self, index)
        if index[0] is not ... and index[0] != slice(None):
            return pick(self, index)
        own = index if index[0] is ... else index[1:]
        return vmap(lambda x: x[own])(self)

    for name, method in {**methods, "__getitem__": getitem}.items():
        setattr(Jagged, name, method)
    for name, what in _REFUSED.items():
        setattr(Jagged, name, lambda *args, what=what: _refuse(what))
    Jagged.__torch_function__ = classmethod(torch_function)  # type: ignore[attr-defined]
    Jagged.__array_ufunc__ = None  # type: ignore[attr-defined]  # so NumPy's scalars defer to it


def _refuse(what: str) -> NoReturn:
    raise TypeError(
        f"{what} cannot take a Jagged like this. Write a function for one example, and call "
        "nestvmap.vmap(function)(batch). For the rows of all examples at once, use batch.values()."
    )


def _method(vmap: Map, name: str) -> Callable[..., Any]:
    how: Any = _reduce if name in REDUCTIONS else _pointwise

    def method(self: Jagged, *args: Any, **kwargs: Any) -> Any:
        return how(vmap, name, self, *args, **kwargs)

    method.__name__, method.__qualname__ = name, f"Jagged.{name}"
    method.__doc__ = f"As `Tensor.{name}`, with the batch as dim 0."
    return method


def _pointwise(vmap: Map, name: str, first: Any, *args: Any, **kwargs: Any) -> Any:
    if name[0] == "_":
        args = tuple([torch.tensor(x) if _is_array(x) else x for x in args])
        if not all(isinstance(x, (Jagged, Tensor, numbers.Number)) for x in args):
            return NotImplemented

    def method(x: Any, *rest: Any, **options: Any) -> Any:
        if name in _REFLECTED:
            return getattr(operator, f"__{name[3:]}")(rest[0], x)
        return getattr(x, name)(*rest, **options)

    out = _elementwise(vmap, method, (first, *args), kwargs)
    return first if name in _IN_PLACE else out


def _is_array(x: Any) -> bool:
    return not isinstance(x, (Jagged, Tensor, numbers.Number)) and hasattr(x, "__array_interface__")


def _elementwise(vmap: Map, f: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    operands = [*args, *kwargs.values()]
    batch = next(x for x in operands if isinstance(x, Jagged))
    count, keys = len(args), list(kwargs)

    def op(*given: Any) -> Any:
        return f(*given[:count], **dict(zip(keys, given[count:])))

    if all(_fits_buffer(x, batch) for x in operands):
        return batch._with(op(*[x._parts[0] if isinstance(x, Jagged) else x for x in operands]))
    dims: list[int | None] = []
    for i, x in enumerate(operands):
        rank = x.ndim if isinstance(x, (Jagged, Tensor)) else 0
        if rank > batch.ndim or (isinstance(x, Jagged) and rank < batch.ndim):
            raise RaggedShapeError(
                f"Cannot broadcast a batch of shape {batch.shape} with shape {tuple(x.shape)}, as "
                "the batch must stay in dim 0. Combine single examples with nestvmap.vmap."
            )
        if rank == batch.ndim and isinstance(x, Tensor) and x.shape[0] == 1 and not x.is_nested:
            operands[i], rank = x[0], 0
        dims.append(0 if rank == batch.ndim else None)
    return vmap(op, tuple(dims))(*operands)


def _fits_buffer(x: Any, batch: Jagged) -> bool:
    """Whether an operand means to the buffer what it means to each example."""
    if not isinstance(x, Jagged):
        return not isinstance(x, Tensor) or x.ndim == 0
    return x._axes == batch._axes and x.ndim == batch.ndim and (
        all(x._dims[d] is batch._dims[d] for d in x._parts[2])
    )  # fmt: skip


def _reduce(vmap: Map, name: str, batch: Jagged, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    if name in ("max", "min") and isinstance(dim, (Jagged, Tensor)):
        return _pointwise(vmap, f"{name}imum", batch, dim, *args, **kwargs)
    if dim is None:
        dim = kwargs.pop("axis", None)  # torch takes NumPy's names too
    several = isinstance(dim, (tuple, list))
    given = [] if dim is None else list(dim) if several else [dim]
    if not all(isinstance(d, numbers.Integral) and not isinstance(d, bool) for d in given):
        raise TypeError(f"Jagged.{name} takes a dim or several first, not {dim!r}.")
    dims = [batch._wrap_dim(int(d)) - 1 for d in given]
    if dims and -1 not in dims:
        own = dims if several else dims[0]
        return vmap(lambda x: getattr(x, name)(own, *args, **kwargs))(batch)
    if dims or name.startswith("arg"):
        raise RaggedShapeError(
            f"Jagged.{name} cannot run along the batch dim of shape {batch.shape}, as the examples "
            "do not line up. Give other dims, or reduce values() or to_padded()."
        )
    if args:
        raise TypeError(f"Without a dim, Jagged.{name} takes its options by name.")
    keep = kwargs.pop("keepdim", False) or kwargs.pop("keepdims", False)
    out = getattr(batch._parts[0], name)(**kwargs)
    return out.view([1] * batch.ndim) if keep else out
