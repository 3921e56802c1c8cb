"""Normalisation layers.

Each is torch's own kernel on the rows when its statistics run over fixed dims and its parameters
are shared. Otherwise it is `standardised`, then `affine`, in at least float32.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap import kernels
from nestvmap.batching.arithmetic import product
from nestvmap.batching.layout import Lines, as_size, batched, to_fixed
from nestvmap.batching.plan import like, planned
from nestvmap.batching.registry import rule
from nestvmap.batching.rules.nn.layers import by_channel, per_channel
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size, require_same
from nestvmap.batching.tensor import BatchedNested, is_batched
from nestvmap.batching.toolkit.checks import decline_below
from nestvmap.batching.toolkit.dims import ragged_dims_in, shape_of
from nestvmap.batching.toolkit.lines import calls_beat
from nestvmap.batching.toolkit.per_example import separately

_PASSES = 12  # what `standardised` and `affine` cost beyond torch's own kernel


def _shared(*arguments: Any) -> bool:
    return not any(map(is_batched, arguments))


def _each(op: Callable[..., Tensor], x: Tensor, *arguments: Any) -> Tensor:
    return separately(op, [x, *arguments], ragged_dims_in(shape_of(x)))


def _on_lines(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`op` on flattened images: torch's backward pass can mistake one image's memory format."""
    return lambda x, *rest: op(x.flatten(2), *rest).view(x.shape) if x.ndim > 3 else op(x, *rest)


def _wide(x: Tensor, *parameters: Tensor | None) -> BatchedNested:
    """`x` in the dtype of the computation, if torch accepts it with these parameters."""
    wide = torch.promote_types(x.dtype, torch.float32)
    dtypes = {p.dtype for p in parameters if p is not None}
    if not x.dtype.is_floating_point or len(dtypes) > 1 or not dtypes <= {x.dtype, wide}:
        raise Decline("the dtypes do not match")
    x = batched(x)
    return x.like(x.packed.to(wide))


def standardised(x: BatchedNested, over: Iterable[int], eps: Any, centre: bool = True) -> Tensor:
    """`x` with mean 0 (if centred) and mean square 1 over these dims."""
    if is_batched(eps):
        raise Decline("eps differs between examples")
    dims = list(over)
    lines = Lines(x, [a for a in x.axes if a in dims])
    fixed = [x.physical(d) for d in dims if d not in x.axes]

    def mean(values: Tensor, then: Callable[[Tensor], Tensor]) -> Tensor:
        values = values.mean(fixed, keepdim=True) if fixed else values
        if not lines.dims:
            return then(values)
        means = then(kernels.segment_mean(values, lines.offsets))
        return kernels.segment_broadcast(means, lines.offsets, values.shape[0])

    packed = lines.packed
    if centre:
        packed = packed - mean(packed, lambda m: m)
    return lines.along(packed * mean(packed.square(), lambda m: (m + eps).rsqrt()))


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if weight is not None:
        x = x * weight
    return (x if bias is None else x + bias).to(dtype)


def _trailing(x: Tensor, shape: Sequence[Any], *parameters: Tensor | None) -> range:
    """The dims that `shape` names, after checking it against them and the parameters."""
    if not 0 < len(shape) <= x.ndim:
        raise Decline("the normalised shape does not fit the input")
    for dims in (shape_of(x)[-len(shape) :], *(shape_of(p) for p in parameters if p is not None)):
        for have, want in zip(dims, shape, strict=True):
            require_same(have, want)
    return range(x.ndim - len(shape), x.ndim)


def _listed(shape: Any) -> Sequence[Any]:
    sizes = shape if isinstance(shape, (tuple, list)) else (shape,)
    return [as_size(size) for size in sizes]


@rule("F.layer_norm torch.layer_norm", keeps_order=True)
@planned
def layer_norm(
    input: Any,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    shape = _listed(normalized_shape)
    first = input.ndim - len(shape)
    if first >= 0 and _shared(weight, bias, eps, *shape):
        x = to_fixed(input, range(first, input.ndim))
        return like(x, torch.layer_norm, shape, weight, bias, eps, cudnn_enable)
    if calls_beat(_PASSES, input) and not _shared(*shape):
        op = lambda x, *rest: torch.layer_norm(x, x.shape[first:], *rest)
        _trailing(input, shape, weight, bias)
        return _each(op, input, weight, bias, eps)
    dims, x = _trailing(input, shape, weight, bias), _wide(input, weight, bias)
    plain = layer_norm(x, shape, eps=eps) if _shared(eps, *shape) else standardised(x, dims, eps)
    return affine(plain, weight, bias, input.dtype)


@rule("F.rms_norm torch.rms_norm", keeps_order=True)
@planned
def rms_norm(
    input: Any, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Any:
    shape = _listed(normalized_shape)
    first = input.ndim - len(shape)
    if first >= 0 and _shared(weight, eps, *shape):
        x = to_fixed(input, range(first, input.ndim))
        return like(x, torch.rms_norm, shape, weight, eps)
    dims, x = _trailing(input, shape, weight), _wide(input, weight)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    return affine(standardised(x, dims, eps, centre=False), weight, None, input.dtype)


def _require_several(count: Any) -> None:
    """Torch refuses to take statistics of a single value."""
    if type(count) is not Size:
        if count == 1:
            raise Decline("the statistics are of a single value")
    elif not count.at_least(2):
        count.run.require(count.values != 1, "the statistics are of a single value")


def _channel_affine(x: Tensor, weight: Any, bias: Any, dtype: torch.dtype) -> Tensor:
    weight, bias = (None if p is None else per_channel(p, x) for p in (weight, bias))
    return affine(x, weight, bias, dtype)


@rule("torch.group_norm")
def group_norm(
    input: Any,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    num_groups = num_groups.__index__()
    if _shared(weight, bias, eps) and input.axes in ((), (0,)) and input.ndim > 1:
        return by_channel(input, lambda rows: torch.group_norm(rows, num_groups, weight, bias, eps))
    if calls_beat(_PASSES, input):
        return _each(torch.group_norm, input, num_groups, weight, bias, eps)
    x: Any = _wide(input, weight, bias)
    if not x.run.traced:
        decline_below(1, x.dims[2:], "not every version of torch accepts an empty image")
    groups = x.unflatten(1, (num_groups, x.dims[1] // num_groups))
    plain = standardised(groups, range(2, groups.ndim), eps).reshape(x.dims)
    return _channel_affine(plain, weight, bias, input.dtype)


@rule("F.group_norm")
def checked_group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    n, channels, *rest = shape_of(input)
    _require_several(product([n, channels // num_groups, *rest]))
    return group_norm(input, num_groups, weight, bias, eps)


def _with_statistics(input: Any, mean: Any, var: Any, weight: Any, bias: Any, eps: Any) -> Tensor:
    if input.ndim < 2 or eps < 0:
        raise Decline("the input has no channels, or eps is negative")

    def on_rows(rows: Tensor) -> Tensor:
        # For an image with a dim of size 1, torch's backward pass can mistake the memory format.
        if rows.ndim > 3 and (input.run.traced or 1 in rows.shape):
            rows = rows.flatten(2)
        return F.batch_norm(rows, mean, var, weight, bias, eps=eps)

    if _shared(mean, var, weight, bias, eps):
        return by_channel(input, on_rows)
    x = _wide(input, mean, var, weight, bias)
    mean, var = (per_channel(p.to(x.dtype), x) for p in (mean, var))
    if any(p.requires_grad for p in (mean, var)):
        raise Decline("the running statistics are not differentiable")
    return _channel_affine((x - mean) * (batched(var) + eps).rsqrt(), weight, bias, input.dtype)


@rule("F.batch_norm")
def batch_norm(
    input: Any,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training:
        return _with_statistics(input, running_mean, running_var, weight, bias, eps)
    if running_mean is not None or running_var is not None or eps <= 0:
        raise Decline("the running statistics are updated, or eps is not positive")
    if calls_beat(_PASSES, input):
        return _each(_on_lines(F.batch_norm), input, None, None, weight, bias, True, momentum, eps)
    n, _, *rest = shape_of(input)
    _require_several(product([n, *rest]))
    plain = standardised(_wide(input, weight, bias), [0, *range(2, input.ndim)], eps)
    return _channel_affine(plain, weight, bias, input.dtype)


@rule("F.instance_norm")
def instance_norm(
    input: Any,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not use_input_stats:
        return _with_statistics(input, running_mean, running_var, weight, bias, eps)
    if running_mean is not None or running_var is not None:
        raise Decline("the running statistics are updated")
    if calls_beat(_PASSES, input):
        op = _on_lines(F.instance_norm)
        return _each(op, input, None, None, weight, bias, True, momentum, eps)
    _require_several(product(shape_of(input)[2:]))
    plain = standardised(_wide(input, weight, bias), range(2, input.ndim), eps)
    return _channel_affine(plain, weight, bias, input.dtype)


@rule("F.local_response_norm")
def local_response_norm(
    input: BatchedNested, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    if input.ndim < 3 or size < 1 or not input.dtype.is_floating_point:
        raise Decline("the input or the window is invalid")
    squares = F.pad(input.square().movedim(1, -1), (size // 2, (size - 1) // 2))
    channels = input.dims[1]
    total: Any = sum(squares.narrow(-1, shift, channels) for shift in range(size))
    return input / (total.movedim(-1, 1) / size * alpha + k) ** beta
