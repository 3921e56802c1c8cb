"""Linear layers, embeddings and PReLU. With shared parameters each is one op on the rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.layout import batched, to_fixed
from nestvmap.batching.plan import Plan, planned
from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.registry import Alias, rule
from nestvmap.batching.rules.linalg.matmul import matmul, scaled_sum
from nestvmap.batching.signals import Decline, Rerun
from nestvmap.batching.size import Size
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested, is_batched, wrap
from nestvmap.batching.toolkit.checks import with_matching_dim
from nestvmap.batching.toolkit.contraction import bytes_of
from nestvmap.batching.toolkit.dims import is_one, shape_of
from nestvmap.batching.toolkit.gradients import may_be_differentiated, without_gradient
from nestvmap.kernels import thresholds

LARGE_TABLES = 2**18  # elements; copying fewer costs less than starting an `autograd.Function`


@rule("F.linear", alias=Alias.NEW, keeps_order=True)
@planned
def linear(input: Any, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not input.ndim or not weight.ndim or (bias is not None and weight.ndim != 2):
        raise Decline("an operand has the wrong number of dims")
    shared = type(weight) is not BatchedNested and type(bias) is not BatchedNested
    if shared and weight.ndim == 2 and (bias is None or bias.ndim < 2):
        last, outputs = input.ndim - 1, weight.shape[0]
        x = to_fixed(input, [last]) if last in input.axes else input
        dims, weights = (*x.dims[:last], outputs), bytes_of(weight)
        if x.run.traced or weight.numel() < thresholds.CPU.thin_weight_elements:
            return Plan(F.linear, (x, weight, bias), dims, x.axes, weights=weights)
        return Plan(_large_linear, (x, weight, bias), dims, x.axes, weights=weights)
    out = matmul(input, weight.t())
    return out if bias is None else scaled_sum(bias, out)


def _large_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return (_transposed_linear if _is_thin(rows, weight, bias) else F.linear)(rows, weight, bias)


def _is_thin(rows: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether this is a few rows times one of many large weights, as in a step of decoding.

    Never if autograd records it: a checkpoint must save the same tensors when it recomputes.
    """
    limits = thresholds.CPU
    return (
        current().weights > limits.thin_after_bytes
        and 1 < rows.shape[:-1].numel() <= limits.thin_rows
        and (rows.is_cpu and rows.dtype == torch.float32 and weight.layout == torch.strided)
        and not (torch.is_grad_enabled() and _any_differentiated(rows, weight, bias))
        and thresholds.copies_weights()
    )


def _any_differentiated(*tensors: Tensor | None) -> bool:
    return any(t is not None and may_be_differentiated(t) for t in tensors)


def _transposed_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    columns = x.flatten(0, -2).contiguous().T
    out = weight.mm(columns) if bias is None else bias.reshape(-1, 1).addmm(weight, columns)
    return out.T.contiguous().view(*x.shape[:-1], -1)


@rule("F.embedding", keeps_order=True)
@planned
def embedding(
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if max_norm is not None or is_batched(padding_idx):
        raise Decline("the rows are renormalised, or the padding index differs between examples")
    ids = batched(input)
    if type(weight) is not BatchedNested:
        args, dims = (ids, weight, padding_idx, None, 2.0, False, sparse), weight.shape[-1:]
        plan = Plan(F.embedding, args, (*ids.dims, *dims), ids.axes, weights=bytes_of(weight))
        if not scale_grad_by_freq:
            return plan
        out = plan.run()
    else:
        if sparse and weight.requires_grad and torch.is_grad_enabled():
            ids.run.abort(Rerun(LoopOnly.SPARSE, "F.embedding"))
        out = _look_up(ids, weight, padding_idx)
    return _scale_gradient(out, ids, shape_of(weight)[0], sparse) if scale_grad_by_freq else out


class _Rows(torch.autograd.Function):
    """`tables[owners, index]`. Under torch.func, torch's own backward makes the gradient twice."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tables: Tensor, owners: Tensor, index: Tensor) -> Tensor:
        return tables[owners, index]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.shape = inputs[0].shape
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        (owners, index), (examples, count, width) = ctx.saved_tensors, ctx.shape
        rows, total = owners * count + index, grads[0].new_zeros(examples * count, width)
        total.index_add_(0, rows.flatten(), grads[0].flatten(0, -2))
        return total.view(ctx.shape), None, None


def _look_up(ids: BatchedNested, table: BatchedNested, padding: int | None) -> BatchedNested:
    """Rows of each example's own table."""
    if ids.dtype not in (torch.int32, torch.int64):
        raise Decline("the ids are not integers")
    count, width = table.dims
    if table.axes:
        ids.run.require_or_assert(ids.packed >= 0, "an id is negative")
        out: Any = table[ids]
    else:
        index = ids.packed
        ids.run.require_or_assert((index >= 0) & (index < count), "an id is out of range")
        owners = ids.grid.owners(ids.device)[(..., *(None,) * (index.ndim - 1))]
        if ids.run.traced:
            packed = table.packed[owners, index.clamp(0, count - 1)]
        elif table.packed.numel() > LARGE_TABLES and not _torch.forward_mode_active():
            packed = _Rows.apply(table.packed, owners, index)
        else:
            packed = table.packed[owners, index]
        out = wrap(ids.run, packed, (*ids.dims, width), ids.axes)
    if padding is None:
        return out
    if (padding >= count and padding > 0) or padding < -count:
        raise Decline("the padding index is out of range")
    padded = ids == (padding if padding >= 0 else padding + count)
    return torch.where(padded.unsqueeze(-1), without_gradient(out), out)  # type: ignore[return-value]


def _scale_gradient(out: BatchedNested, ids: BatchedNested, count: Any, sparse: bool) -> Tensor:
    """The same values, with each row's gradient divided by how often its example has that id."""
    if sparse or Size in (type(count), type(out.dims[-1])):
        # Not a Decline: torch's own batching rule counts across examples.
        ids.run.abort(Rerun(LoopOnly.OPTION, "scale_grad_by_freq with a sparse or ragged table"))
    owners = ids.grid.owners(ids.device)[(..., *(None,) * (ids.packed.ndim - 1))]
    keys = (owners * count + ids.packed).contiguous()
    ordered = keys.flatten().sort().values
    times = torch.searchsorted(ordered, keys, right=True) - torch.searchsorted(ordered, keys)
    values = without_gradient(out.packed)
    scaled = values + (out.packed - values) / times.unsqueeze(-1)
    return out.like(scaled.where(values.isfinite(), out.packed))


def by_channel(x: BatchedNested, f: Callable[[Tensor], Tensor]) -> BatchedNested:
    """Apply an op on (N, C, *) whose samples and positions never meet, with rows as samples."""
    x = to_fixed(x, [1])
    return x.like(f(x.packed.flatten(0, x.physical(1) - 1)).reshape(x.packed.shape))


def per_channel(vector: Tensor, x: Tensor) -> Tensor:
    """A vector with one value for each channel of (N, C, *), shaped to broadcast against it."""
    if vector.ndim != 1:
        raise Decline("a parameter is not a vector")
    vector = with_matching_dim(x, 1, vector, 0)
    return vector.reshape(shape_of(vector)[0], *(1,) * (x.ndim - 2))


@rule("prelu", keeps_order=True)
def prelu(input: Any, weight: Tensor) -> Tensor:
    if weight.ndim > 1 or weight.dtype != input.dtype or not input.dtype.is_floating_point:
        raise Decline("the weight is not a vector of the input's floating-point dtype")
    single = all(map(is_one, shape_of(weight)))
    if not single and input.ndim < 2:
        raise Decline("the input has no channels")
    if type(weight) is not BatchedNested:
        if single:
            return input.like(F.prelu(input.packed, weight))
        return by_channel(input, lambda rows: F.prelu(rows, weight))
    slope = weight.reshape(()) if single else per_channel(weight, input)
    positive = input > 0
    return torch.where(positive, input, slope * input.masked_fill(positive, 0))
