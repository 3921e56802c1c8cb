"""Ops of `torch.ops.aten`, which exported programs call, as the functions that they stand for.

A function that torch implements in C++ takes the arguments of the op that has its name. `FORMS`
has the other ops. A form returns `NotImplemented` for a call that its function cannot express.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.registry import RULES, Op
from nestvmap.batching.tensor import operands
from nestvmap.batching.traits import binding

KINDS = frozenset((_torch.OpOverload, _torch.OpOverloadPacket))
REDUCTIONS = "none", "mean", "sum"


def call(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of the op's function, or `NotImplemented` if the op has to run as it is."""
    function, gives_list, on_numbers = _function_of(op)
    if function is None or op in RULES:  # the user has given it a rule
        return NotImplemented
    if not (on_numbers or any(isinstance(x, Tensor) for x in operands(args, []))):
        return NotImplemented  # TorchScript's arithmetic has the same names
    out = function(*args, **kwargs)
    return list(out) if gives_list and type(out) is tuple else out


@functools.cache
def _function_of(op: Any) -> tuple[Op | None, bool, bool]:
    space, name, *_ = str(op).split(".")
    schemas = _torch.schemas(op)
    if space != "aten":
        return None, False, False
    factory = any(argument.name == "device" for s in schemas for argument in s.arguments)
    gives_list = all(len(schema.returns) == 1 for schema in schemas)
    return FORMS.get(name) or binding(op), gives_list, factory or name in ON_NUMBERS


def _slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Tensor:
    end = None if type(end) is int and end == sys.maxsize else end
    before = (slice(None),) * range(x.ndim)[dim]
    return x[(*before, slice(start, end, step))]


def _key(indices: list[Any]) -> Any:
    """With a tensor of no dims, Python's indexing would give a view."""
    if any(index is not None and index.ndim == 0 for index in indices):
        return None
    return tuple(slice(None) if index is None else index for index in indices)


def _index(x: Tensor, indices: list[Any]) -> Any:
    return NotImplemented if (key := _key(indices)) is None else x[key]


def _index_put_(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False) -> Any:
    if all(index is not None for index in indices):
        return x.index_put_(tuple(indices), values, accumulate)
    if accumulate or (key := _key(indices)) is None:
        return NotImplemented
    x[key] = values
    return x


def _to(x: Tensor, *args: Any, layout: Any = None, pin_memory: Any = None, **options: Any) -> Any:
    if pin_memory or layout not in (None, x.layout):
        return NotImplemented
    return x.to(*args, **{name: value for name, value in options.items() if value is not None})


def _assert_metadata(
    x: Tensor, size: Any = None, stride: Any = None, dtype: Any = None, **place: Any
) -> Any:
    fits = dtype in (None, x.dtype) and all(v in (None, getattr(x, k)) for k, v in place.items())
    return None if fits and size is None and stride is None else NotImplemented


def _in_range(n: Any, *, min: int | None = None, max: int | None = None) -> Any:
    return None if (min is None or n >= min) and (max is None or n <= max) else NotImplemented


def _scaled(function: Op) -> Op:
    """Its overload for a number takes `alpha` by position."""
    return lambda x, other, alpha=1, **more: (
        function(x, other, **more) if alpha == 1 else function(x, other, alpha=alpha, **more)
    )


def _embedding(weight: Tensor, ids: Tensor, padding_idx: int = -1, *options: bool) -> Tensor:
    return F.embedding(ids, weight, None if padding_idx < 0 else padding_idx, None, 2.0, *options)


def _convolution(x: Tensor, weight: Tensor, bias: Any, *options: Any) -> Tensor:
    stride, padding, dilation, transposed, extra, groups = options
    if transposed:
        function = getattr(F, f"conv_transpose{weight.ndim - 2}d")
        return function(x, weight, bias, stride, padding, extra, groups, dilation)
    return getattr(F, f"conv{weight.ndim - 2}d")(x, weight, bias, stride, padding, dilation, groups)


def _with_statistics(out: Tensor, x: Tensor, dims: Any, eps: float, keepdim: bool) -> Any:
    if x.dtype.itemsize < 4:  # their dtype then depends on the device
        return NotImplemented
    variance, mean = torch.var_mean(x, dims, correction=0, keepdim=keepdim)
    return out, mean, (variance + eps).rsqrt()


def _layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    out = F.layer_norm(x, shape, weight, bias, eps)
    return _with_statistics(out, x.detach(), tuple(range(-len(shape), 0)), eps, True)


def _group_norm(x: Tensor, weight: Any, bias: Any, *sizes: Any) -> Any:
    *_, groups, eps = sizes
    out = F.group_norm(x, groups, weight, bias, eps)
    return _with_statistics(out, x.unflatten(1, (groups, -1)).flatten(2), 2, eps, False)


def _running_norm(function: Op) -> Op:
    return lambda x, weight, bias, mean, var, own, momentum, eps, cudnn: function(
        x, mean, var, weight, bias, own, momentum, eps
    )


def _stored_norm(x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, _: Any, eps: float) -> Any:
    """The statistics of the batch, which come second and third, are not computed."""
    return F.batch_norm(x, mean, var, weight, bias, eps=eps), mean.new_empty(0), mean.new_empty(0)


def _upsample(mode: str) -> Op:
    """Only the overload that has a list of scales, or None for it, as its last argument."""

    def form(x: Tensor, size: Any, *rest: Any) -> Any:
        if len(rest) != (1 if "nearest" in mode else 2) or isinstance(rest[-1], float):
            return NotImplemented
        return F.interpolate(x, size, rest[-1], mode, *rest[:-1])

    return form


def _max_pool(function: Op) -> Op:
    return lambda x, kernel, stride=(), *rest: function(x, kernel, stride or None, *rest)


def _distance(function: Op) -> Op:
    return lambda x, y, reduction=1: function(x, y, reduction=REDUCTIONS[reduction])


def _cross_entropy(
    x: Tensor,
    y: Tensor,
    weight: Any = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    how = REDUCTIONS[reduction]
    return F.cross_entropy(x, y, weight, None, ignore_index, None, how, label_smoothing)


def _softmax(function: Op) -> Op:
    return lambda x, dim, widen: function(x, dim, torch.float32 if widen else None)


def _padding(mode: str) -> Op:
    return lambda x, padding: F.pad(x, padding, mode)


ON_NUMBERS = {
    "_assert_scalar": lambda condition, message: None if condition else NotImplemented,
    "sym_constrain_range": _in_range,
    "sym_constrain_range_for_size": lambda n, min=None, max=None: _in_range(
        n, min=min or 0, max=max
    ),
}
_SAME_ARGUMENTS = """adaptive_avg_pool2d adaptive_avg_pool3d glu hardsigmoid hardswish hardtanh
leaky_relu mish pad relu6 silu threshold""".split()  # noqa: SIM905
FORMS: dict[str, Any] = {
    **ON_NUMBERS,
    **{name: getattr(F, name) for name in _SAME_ARGUMENTS},
    **{name: _scaled(getattr(torch, name)) for name in ("add", "sub", "rsub")},
    **{name: _scaled(getattr(Tensor, name)) for name in ("add_", "sub_")},
    **{
        f"{name}_": functools.partial(getattr(F, name), inplace=True)
        for name in ("hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "mish", "relu6", "silu")
    },
    **{f"reflection_pad{n}d": _padding("reflect") for n in (1, 2, 3)},
    **{f"replication_pad{n}d": _padding("replicate") for n in (1, 2, 3)},
    **{f"upsample_nearest{n}d": _upsample("nearest") for n in (1, 2, 3)},
    "upsample_linear1d": _upsample("linear"),
    "upsample_bilinear2d": _upsample("bilinear"),
    "upsample_bicubic2d": _upsample("bicubic"),
    "upsample_trilinear3d": _upsample("trilinear"),
    "_adaptive_avg_pool2d": F.adaptive_avg_pool2d,
    "_adaptive_avg_pool3d": F.adaptive_avg_pool3d,
    "_assert_tensor_metadata": _assert_metadata,
    "_local_scalar_dense": Tensor.item,
    "_log_softmax": _softmax(torch.log_softmax),
    "_native_batch_norm_legit_no_training": _stored_norm,
    "_softmax": _softmax(torch.softmax),
    "_to_copy": functools.partial(_to, copy=True),
    "_unsafe_view": Tensor.reshape,
    "alias": lambda x: x[...],
    "batch_norm": _running_norm(F.batch_norm),
    "cdist": lambda x, y, p=2.0, mode=None: NotImplemented if mode else torch.cdist(x, y, p),
    "convolution": _convolution,
    "copy": lambda x, source, non_blocking=False: x.clone().copy_(source),
    "cross_entropy_loss": _cross_entropy,
    "einsum": lambda equation, tensors, path=None: torch.einsum(equation, *tensors),
    "elu": lambda x, alpha=1, *scales: NotImplemented if set(scales) - {1} else F.elu(x, alpha),
    "embedding": _embedding,
    "index": _index,
    "index_put": lambda x, *rest, **more: _index_put_(x.clone(), *rest, **more),
    "index_put_": _index_put_,
    "instance_norm": _running_norm(F.instance_norm),
    "l1_loss": _distance(F.l1_loss),
    "max_pool2d_with_indices": _max_pool(F.max_pool2d_with_indices),
    "max_pool3d_with_indices": _max_pool(F.max_pool3d_with_indices),
    "mse_loss": _distance(F.mse_loss),
    "mT": lambda x: x.mT,
    "native_group_norm": _group_norm,
    "native_layer_norm": _layer_norm,
    "numpy_T": lambda x: x.T,
    "slice": _slice,
    "split": torch.split,
    "sym_numel": Tensor.numel,
    "sym_size": Tensor.size,
    "to": _to,
}
