"""Scaled dot-product attention."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap import kernels
from nestvmap._compat import _torch
from nestvmap.batching.grid import grid_of
from nestvmap.batching.layout import Frame, batched, positions, to_fixed, to_ragged
from nestvmap.batching.number import Flag
from nestvmap.batching.plan import Plan, planned
from nestvmap.batching.registry import Alias, rule
from nestvmap.batching.rules.linalg.matmul import matmul, scaled_sum
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size, constant_size, same
from nestvmap.batching.tensor import BatchedNested, is_batched, packed_of
from nestvmap.batching.toolkit.checks import decline_below, with_matching_dim
from nestvmap.batching.toolkit.dims import is_one, ragged_dims_in, shape_of
from nestvmap.batching.toolkit.noise import dropped, seeded, uniform
from nestvmap.batching.toolkit.per_example import is_large, separately
from nestvmap.batching.toolkit.stacks import Stack
from nestvmap.kernels import backend
from nestvmap.kernels import dropout as kernel_dropout
from nestvmap.kernels.thresholds import CPU, CUDA_GRID

# What one pair of a query and a key costs, in gathered numbers.
MASK_COST, WEIGHT_COST, DROPOUT_COST = 1 / 4, 1 / 2, 2


@rule("F.scaled_dot_product_attention", alias=Alias.NEW)
@planned
def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    """(..., L, E), (..., S, E) and (..., S, V) -> (..., L, V)."""
    q, k, v, mask = query, key, value, attn_mask
    if not (q.dtype == k.dtype == v.dtype and q.dtype.is_floating_point):
        raise Decline("the operands are not of one floating-point dtype")
    if is_batched(dropout_p) or not 0 <= dropout_p <= 1:
        raise Decline("the dropout probability is invalid or differs between examples")
    if mask is not None:
        if is_causal is not False or mask.dtype not in (torch.bool, torch.float32, q.dtype):
            raise Decline("the mask has the wrong dtype or comes with is_causal")
        if mask.ndim < 2:
            raise Decline("the mask has fewer than two dims")
    if is_causal is True and type(scale) in (int, float) and scale <= 0:
        q, scale = q * scale, 1.0  # torch's flash kernel would scale the -inf that hides a key
    plain = type(is_causal) is bool and (scale is None or type(scale) is float)
    singly = dropout_p and _drops_singly(q, k)
    if (
        plain
        and not singly
        and _suit_kernel(q, k, v, enable_gqa)
        and (mask is None or _hides_no_key(mask, k))
    ):
        return _by_kernel(q, k, v, is_causal, scale, float(dropout_p))
    k = with_matching_dim(q, -1, k, -1)
    v = with_matching_dim(k, -2, v, -2)
    (n, width), m, depth = shape_of(q)[-2:], shape_of(k)[-2], shape_of(v)[-1]
    if type(is_causal) is Flag:
        mask, is_causal = _triangle(n, m, q.device) | ~batched(is_causal, q.device), False
    if scale is None:
        scale = 1 / math.sqrt(max(width, 1)) if type(width) is not Size else width**-0.5
    if is_batched(scale):
        q, scale = (batched(q) * scale).to(q.dtype), 1.0
    shapes = [shape_of(q), *(_shape_per_query(x, q) if enable_gqa else shape_of(x) for x in (k, v))]
    stack = Stack(shapes, q.device)
    if len(stack.dims) > q.ndim - 2 or not all(map(same, stack.dims, shapes[0])):
        decline_below(1, (*stack.dims, n, m), "torch does not broadcast the query of an empty call")
    call = _Call(stack, mask, float(dropout_p), is_causal, float(scale))

    def each_example() -> Tensor:
        options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": call.scale}
        op = functools.partial(F.scaled_dot_product_attention, **options, enable_gqa=enable_gqa)
        ragged_dims = ragged_dims_in((*stack.dims, n, depth))
        if by_place:
            noise = _noise(Frame(stack.run, (*stack.dims, n, 1)), q.device)
            op = functools.partial(
                _with_weights, dropout=call.dropout, causal=is_causal, scale=call.scale
            )
            return separately(op, (q, k, v, mask, noise), ragged_dims)
        each = seeded(separately, q.device) if dropout_p else separately
        return each(op, (q, k, v, mask), ragged_dims)

    # Batched, these ways hold a number for each query and key. Torch's own op seldom does.
    shared = not is_batched(k) and not is_batched(v)
    ragged = type(n) is Size or type(m) is Size
    wide = any(type(shape_of(x)[-1]) is Size for x in (q, k, v))
    # Torch's own op draws by the order in memory. On the CPU it is no faster for that.
    by_place = bool(dropout_p) and q.device.type == "cpu" and not stack.run.traced
    if singly or (wide and (by_place or is_large((*stack.dims, n, m), q.device, WEIGHT_COST))):
        return each_example()
    if wide:
        return call.by_definition(q, k, v)
    if mask is not None:
        _require_fits(mask, Stack(shapes[:2], q.device))
    masked = mask is not None or (is_causal and shared)
    if masked and ragged and is_large((*stack.sizes, n, m), q.device, 1 if shared else MASK_COST):
        return each_example()
    stack.reserve((n, depth), q.dtype)
    if by_place:
        return call.ragged(q, k, v, n, m, width, depth)
    if shared and (ragged or not (masked or stack.run.traced)):
        return call.shared_keys(q, k, v, n, m, width, depth)
    dense = not ragged and (q.device.type == "cpu" or _fits_cudas_grid(stack))
    return (call.dense if dense else call.ragged)(q, k, v, n, m, width, depth)


def _drops_singly(q: Any, k: Any) -> bool:
    """Whether torch's ops would hash each weight twice, which costs more than separate calls."""
    if min(q.ndim, k.ndim) < 2:
        return False
    pairs = (*shape_of(q)[:-1], shape_of(k)[-2])
    slow = packed_of(k).is_cpu and not backend.is_compiled("attention", packed_of(k))
    return slow and is_large(pairs, q.device, DROPOUT_COST)


def _noise(frame: Frame, device: torch.device) -> BatchedNested:
    """For (..., queries, 1): the number from which `kernels.dropout` works out a query's mask."""
    return frame.wrap(uniform(frame, torch.int64, device).int())


def _kernel(device: torch.device, dropout: float) -> Any:
    """On a device that has none of ours, the kernel leaves dropout to torch."""
    return (
        seeded(kernels.attention, device) if dropout and device.type != "cpu" else kernels.attention
    )


def _fits_cudas_grid(stack: Stack) -> bool:
    """Whether torch's fused kernels take the leading dims of all examples as one batch."""
    if stack.run.traced:
        return not stack.sizes
    return max(stack.total(), math.prod(d for d in stack.dims if type(d) is not Size)) <= CUDA_GRID


def _suit_kernel(q: Any, k: Any, v: Any, grouped: bool) -> bool:
    """Whether nothing broadcasts, and only the keys and perhaps the queries are ragged."""
    if not (type(q) is type(k) is type(v) is BatchedNested):
        return False
    axes = (q.ndim - 2,)
    if not (q.ndim == k.ndim == v.ndim and k.axes == v.axes == axes and q.axes in (axes, ())):
        return False
    a, b, c = q.dims, k.dims, v.dims
    if b[-2] is not c[-2] or a[-1] != b[-1] or b[:-2] != c[:-2] or a[:-3] != b[:-3] or not a[-1]:
        return False
    if q.ndim == 2:
        return not grouped
    return b[-3] > 0 and (a[-3] % b[-3] == 0 if grouped else a[-3] == b[-3])


def _hides_no_key(mask: Tensor, k: BatchedNested) -> bool:
    """Whether this is a padding mask with nothing to hide, as it is for an unpadded example."""
    if type(mask) is not BatchedNested or mask.dtype != torch.bool or mask.ndim > k.ndim:
        return False
    fits = mask.dims[-1] is k.dims[-2] and all(map(is_one, mask.dims[:-1]))
    readable = mask.run.can_read(mask.packed) and not _torch.functorch_active()
    return fits and readable and bool(mask.packed.all())


def _by_kernel(q: Any, k: Any, v: Any, causal: bool, scale: float | None, dropout: float) -> Any:
    """The usual call, straight from the buffers."""
    dim, width = q.ndim - 2, q.dims[-1]
    x = q if q.axes or is_one(q.dims[dim]) else to_ragged(q, dim)
    options = causal, 1 / math.sqrt(width) if scale is None else scale, dropout, q.ndim == 4
    noise = _noise(Frame(q.run, (*x.dims[:-1], 1), x.axes), q.device) if dropout else None
    args = x, k, v, noise, x.dims[dim] if x.axes else None, k.dims[dim], *options
    plan = Plan(_on_rows, args, (*x.dims[:-1], v.dims[-1]), x.axes)
    return plan if x is q else to_fixed(plan.run(), [dim])


def _on_rows(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    noise: Tensor | None,
    n: Size | None,
    m: Size,
    causal: bool,
    scale: float,
    dropout: float,
    four_dims: bool,
) -> Tensor:
    """Without `n`, each example has one query, as in decoding."""
    rows = constant_size(m.run, 1) if n is None else n
    first_order = four_dims or not torch.is_grad_enabled()
    if first_order and (n is m or not causal) and _is_tiny(queries, keys, rows, m):
        return _on_one_block(queries, keys, values, rows, m, causal, scale, dropout, noise)
    q, k, v = _by_head(queries), _by_head(keys), _by_head(values)
    if q.is_cpu and not dropout and q.shape[1] > k.shape[1] and rows.constant == 1 and not causal:
        # The heads that share a key become its queries, so that the keys are read once.
        group = constant_size(m.run, q.shape[1] // k.shape[1])
        q = q.unflatten(1, (k.shape[1], -1)).transpose(1, 2).flatten(0, 1)
        out = _on_rows(q, k, v, None, group, m, causal, scale, dropout, four_dims)
        out = out.unflatten(0, (m.run.count, -1)).transpose(1, 2).flatten(1, 2)
    else:
        out = _kernel(q.device, dropout)(
            q,
            k,
            v,
            rows.partition.offsets(q.device),
            m.partition.offsets(q.device),
            scale=scale,
            causal=causal,
            dropout_p=dropout,
            noise=noise if noise is None else noise.view(q.shape[:2]),
            max_q=rows.guarded[1],
            max_k=m.guarded[1],
            first_order=first_order,
        )
    return out if q is queries else out.view(*queries.shape[:-1], v.shape[2])


def _by_head(packed: Tensor) -> Tensor:
    """(rows, heads, width), where the heads are all the leading dims."""
    return packed.flatten(1, -2) if packed.ndim > 2 else packed.unsqueeze(1)


def _is_tiny(q: Tensor, k: Tensor, n: Size, m: Size) -> bool:
    """Whether starting a kernel takes longer than padding does."""
    return (
        n.run.can_read(q)
        and 0 < min(q.numel(), k.numel()) <= max(q.numel(), k.numel()) < backend.NUMBA_MIN_ELEMENTS
        and n.run.count * n.high * m.high * q.shape[1:-1].numel() <= CPU.padding_elements
        and n.low > 0 < m.low
        and not (backend.forced.get() or _torch.forward_mode_active())
    )


def _on_one_block(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    n: Size,
    m: Size,
    causal: bool,
    scale: float,
    dropout: float,
    noise: Any,
) -> Tensor:
    """Torch's own op, on examples that are padded with copies of their own last row."""
    columns, _, padding, mask = blocks = grid_of(m.run, (m,)).block(q.dtype)
    rows, places, _, _ = blocks if n is m else grid_of(n.run, (n,)).block(q.dtype)
    count, (*lead, width), depth = n.run.count, q.shape[1:], v.shape[-1]
    heads, key_heads = math.prod(lead), k.shape[1:-1].numel()
    a = q.index_select(0, rows).view(count, n.high, heads, width).transpose(1, 2)
    b = k.index_select(0, columns).view(count, m.high, key_heads, width).transpose(1, 2)
    c = v.index_select(0, columns).view(count, m.high, key_heads, depth)
    c = c.masked_fill(padding, 0).transpose(1, 2)  # 0 * inf is NaN
    # Under a causal mask, only queries that are padding would see keys that are.
    hidden = None if causal else mask
    if dropout:
        noise = noise.index_select(0, rows).view(count, n.high, heads, 1).transpose(1, 2)
        out = _with_weights(a, b, c, hidden, noise, dropout=dropout, causal=causal, scale=scale)
    else:
        grouped = heads > key_heads
        out = F.scaled_dot_product_attention(
            a, b, c, hidden, 0.0, causal, scale=scale, enable_gqa=grouped
        )
    return out.transpose(1, 2).reshape(count * n.high, *lead, depth).index_select(0, places)


def _with_weights(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    noise: Tensor,
    *,
    dropout: float,
    causal: bool,
    scale: float,
) -> Tensor:
    """By the definition, on plain tensors and with the kernels' dropout."""
    wide, heads = torch.promote_types(q.dtype, torch.float32), (1, *noise.shape)[-3]
    k, v = (
        x if (1, *x.shape)[-3] in (1, heads) else x.repeat_interleave(heads // x.shape[-3], -3)
        for x in (k, v)
    )
    scores = (q.to(wide) * scale) @ k.to(wide).mT
    n, m = scores.shape[-2:]
    factors = kernel_dropout.factors(
        noise.contiguous(), torch.arange(m, device=q.device), dropout, wide
    )
    if causal:
        scores = scores.add_(_additive(_triangle(n, m, q.device), wide))
    if mask is not None:  # a query that sees no key gives zeros
        bias = _additive(mask, wide).to(wide)
        blind = (bias == -math.inf).all(-1, keepdim=True)
        scores, factors = (
            scores.add_(bias.masked_fill(blind, 0)),
            factors.masked_fill_(blind, 0),
        )
    return ((scores.softmax(-1) * factors) @ v.to(wide)).to(q.dtype)


def _is_first_order(q: Tensor) -> bool:
    """Whether the loop has no second derivative either. Torch fuses only calls with four dims."""
    return q.ndim == 4 or not torch.is_grad_enabled()


def _shape_per_query(x: Tensor, q: Tensor) -> tuple[Any, ...]:
    """The shape of grouped keys or values once they are repeated for each head of the query."""
    dims, heads = shape_of(x), shape_of(q)[-3]
    if dims[-3] is not heads and (Size in (type(heads), type(dims[-3])) or heads % dims[-3]):
        raise Decline("the heads do not form groups of one size")
    return (*dims[:-3], heads, *dims[-2:])


def _require_fits(mask: Tensor, scores: Stack) -> None:
    """Decline unless the mask broadcasts to the scores, to which torch adds it in place."""
    leading = shape_of(mask)[:-2]
    pairs = zip(reversed(leading), reversed(scores.dims))
    if len(leading) > len(scores.dims) or any(is_one(b) and not is_one(a) for a, b in pairs):
        raise Decline("the mask is larger than the scores")


def _triangle(n: Any, m: Any, device: torch.device) -> Tensor:
    rows, columns = (
        positions(d, device) if type(d) is Size else torch.arange(d, device=device) for d in (n, m)
    )
    return columns <= rows.unsqueeze(1)


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """The mask as numbers to add to scores of this dtype."""
    if type(mask) is BatchedNested:
        if mask.dtype != torch.bool or _torch.functorch_active():
            return mask.like(_additive(mask.packed, dtype))
        last = mask.run.cache.get(("additive", dtype))  # a model gives all its layers one mask
        if last is None or last[0] is not mask.packed:
            with _torch.lasting():
                last = mask.run.cache["additive", dtype] = (
                    mask.packed,
                    _additive(mask.packed, dtype),
                )
        return mask.like(last[1])
    if mask.dtype != torch.bool:
        return mask.to(torch.promote_types(mask.dtype, dtype))
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -math.inf)


class _Call:
    """The ways to compute one call. `n` and `m` count queries and keys."""

    def __init__(self, stack: Stack, mask: Any, dropout: float, causal: bool, scale: float) -> None:
        self.stack, self.mask = stack, mask
        self.dropout, self.causal, self.scale = dropout, causal, scale

    def key_heads(self, k: Tensor, v: Tensor) -> int | None:
        """The heads that keys and values share among groups of query heads; None if not grouped."""
        a, b = ((1, *shape_of(x))[-3] for x in (k, v))
        heads = self.stack.dims[-1] if self.stack.dims else None
        if heads is None or Size in (type(heads), type(a), type(b)):
            return None
        return a if a == b else b if a == 1 else a

    def ragged(
        self, q: Tensor, k: Tensor, v: Tensor, n: Any, m: Any, width: int, depth: int
    ) -> Tensor:
        stack, heads = self.stack, self.key_heads(k, v)
        rows, columns = stack.ragged(n), stack.ragged(m)
        bias = pair_offsets = None
        if self.mask is not None:
            stack.reserve((rows, columns), q.dtype, heads=1)
            bias = stack.fold(_additive(self.mask, q.dtype), rows, columns)
            pair_offsets = stack.offsets(rows, columns)
        noise: Any = None
        if self.dropout:
            noise = _noise(Frame(stack.run, (*stack.dims, rows, 1)), q.device)
            noise = stack.fold(noise, rows, 1)[..., 0]
        out = _kernel(q.device, self.dropout)(
            stack.fold(q, rows, width),
            stack.fold(k, columns, width, heads=heads),
            stack.fold(v, columns, depth, heads=heads),
            stack.offsets(rows),
            stack.offsets(columns),
            scale=self.scale,
            causal=self.causal,
            bias=bias,
            pair_offsets=pair_offsets,
            dropout_p=self.dropout,
            noise=noise,
            max_q=rows.guarded[1],
            max_k=columns.guarded[1],
            first_order=_is_first_order(q),
        )
        return stack.unfold(out, (rows, depth), (n, depth))

    def dense(self, q: Tensor, k: Tensor, v: Tensor, n: int, m: int, width: int, depth: int) -> Any:
        """Neither sequence is ragged, so the rows are torch's batch dim."""
        stack, heads = self.stack, self.key_heads(k, v)
        mask = None if self.mask is None else stack.fold(_additive(self.mask, q.dtype), n, m)
        keys, values = stack.fold(k, m, width, heads=heads), stack.fold(v, m, depth, heads=heads)
        out = self.fused(stack.fold(q, n, width), keys, values, mask, self.causal)
        return stack.unfold(out, (n, depth), (n, depth))

    def shared_keys(
        self, q: Tensor, k: Tensor, v: Tensor, n: Any, m: int, width: int, depth: int
    ) -> Tensor:
        """Queries never meet each other, so those of all examples are one long sequence."""
        stack, heads = self.stack, self.key_heads(k, v)
        leading = stack.dims if heads is None else [*stack.dims[:-1], heads]
        leading = [1 if type(d) is Size else d for d in leading]
        keys, values = (x.expand(*leading, -1, -1)[None, None].flatten(1, -3) for x in (k, v))
        if self.causal or is_batched(self.mask):
            stack.reserve((n, m), q.dtype, heads=1)
        mask = _triangle(n, m, q.device) if self.causal else self.mask
        if mask is not None:
            mask = stack.fold(_additive(mask, q.dtype), n, m).transpose(0, 1)[None]
        rows = stack.ragged(n)
        queries = stack.fold(q, rows, width).transpose(0, 1)[None]
        out = self.fused(queries, keys, values, mask, False)
        return stack.unfold(out[0].transpose(0, 1), (rows, depth), (n, depth))

    def fused(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool) -> Tensor:
        grouped = bool(q.shape[1] != k.shape[1])
        op = F.scaled_dot_product_attention
        op = seeded(op, q.device) if self.dropout else op
        return op(q, k, v, mask, self.dropout, causal, scale=self.scale, enable_gqa=grouped)

    def by_definition(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """With the weights as a tensor, for ragged widths."""
        dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
        k, v = (self.repeated(x).to(wide) for x in (k, v))
        scores: Any = batched(matmul(q.to(wide) * self.scale, k.mT))
        n, m = scores.dims[-2:]
        mask = _triangle(n, m, q.device) if self.causal else self.mask
        if mask is not None:
            scores = scaled_sum(_additive(mask, wide).to(wide), scores)
        blind = (scores == -math.inf).all(-1, keepdim=True)  # these queries give zeros
        weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
        if self.dropout:
            weights = dropped(weights, self.dropout)
        return matmul(weights, v).to(dtype)

    def repeated(self, x: Tensor) -> Tensor:
        """Grouped keys or values with a head for each head of the query."""
        have, want = (1, *shape_of(x))[-3], (1, *self.stack.dims)[-1]
        if Size in (type(have), type(want)) or have in (1, want):
            return x
        return x.repeat_interleave(want // have, -3)
