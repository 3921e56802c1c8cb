"""Variable-length attention."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.kernels import backend, dropout, fused, reference
from nestvmap.kernels.kernel import Grads, Kernel, Needs
from nestvmap.kernels.pair import pair_mix, pair_product
from nestvmap.kernels.thresholds import CUDA_GRID

_OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? noise"
_OPTIONS = (
    "Tensor q_offsets, Tensor k_offsets, Tensor? pair_offsets, float scale, bool causal,"
    " float dropout_p, SymInt? max_q, SymInt? max_k"
)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    *,
    scale: float,
    causal: bool = False,
    bias: Tensor | None = None,
    pair_offsets: Tensor | None = None,
    dropout_p: float = 0.0,
    noise: Tensor | None = None,
    max_q: int | None = None,
    max_k: int | None = None,
    first_order: bool = False,
) -> Tensor:
    """`F.scaled_dot_product_attention` for each example.

    q (Tq, H, D), k (Tk, Hk, D) and v (Tk, Hk, Dv) give (Tq, H, Dv). `bias` is a pair buffer
    (P, H or 1) that is added to the scores. `max_q` and `max_k` are upper bounds on the lengths,
    which allow torch's own kernel on CUDA. With `first_order`, the caller needs only the
    derivatives that torch's fused kernels have, so a device without Triton may use those.
    `noise` is int32 (Tq, H), from which dropout's mask follows. By default it is drawn.
    """
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"`dropout_p` must be between 0 and 1, not {dropout_p}.")
    if bias is not None:
        bias = bias.expand(-1, q.shape[1])
        if pair_offsets is None:
            pair_offsets = reference.offsets_of_pairs(q_offsets, k_offsets)
    options = (q_offsets, k_offsets, pair_offsets, scale, causal, dropout_p, max_q, max_k)
    if first_order and not q.is_cpu and _is_left_to_torch(q, k, v, bias, None, *options):
        with _torch.no_autocast():
            out = fused.attention(q, k, v, bias, options[:3], scale, causal, dropout_p)
        if out is not NotImplemented:
            return out
    if dropout_p and noise is None:
        noise = dropout.draw(q)
    return _forward(q, k, v, bias, noise, *options)[0]


def _is_left_to_torch(q: Tensor, *rest: Any) -> bool:
    if backend.forced.get() or _torch.is_traced(q) or _torch.forward_mode_active():
        return False
    packed = (backend.working(name, "attention") for name in backend.ON_A_GPU)
    taken = any(module and module.takes_attention(q, *rest) for module in packed)
    return not taken and 0 < q.shape[1] <= CUDA_GRID


def _forward_fake(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    stats = q.new_empty(*q.shape[:2], 2, dtype=torch.promote_types(q.dtype, torch.float32))
    return q.new_empty(*q.shape[:2], v.shape[2]), stats


def _first_order(needs: Needs, grad: Tensor, out: Tensor, stats: Tensor, *args: Any) -> Grads:
    grads = _backward(grad, *args[:5], out.detach(), stats, *args[5:], needs[3])
    return grads if needs[3] else grads[:3]


_forward = Kernel(
    f"attention({_OPERANDS}, {_OPTIONS}) -> (Tensor, Tensor)",
    operands=5,
    heads=True,
    fake=_forward_fake,
    keep=lambda needs, result, *args: (*result, *args),
    backward=_first_order,
)


def _backward_fake(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    grad_bias = bias.new_empty(bias.shape) if rest[-1] else q.new_empty(0, q.shape[1])
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), grad_bias


def _second_order(needs: Needs, *given: Any) -> Grads:
    """Differentiate the definition of the backward pass, built on the fast pair kernels."""
    grads, args = given[:4], given[4:]
    count = 4 if args[4] is None else 5  # grad, q, k, v and perhaps bias

    def first_order(*operands: Tensor) -> tuple[Tensor, ...]:
        every: Any = (*operands, *args[count:])
        return reference.attention_backward(*every, product=pair_product, matmul=pair_mix)

    return torch.func.vjp(first_order, *args[:count])[1](grads)


_backward = Kernel(
    f"attention_backward(Tensor grad, {_OPERANDS}, Tensor out, Tensor stats, {_OPTIONS},"
    " bool bias_grad) -> (Tensor, Tensor, Tensor, Tensor)",
    operands=8,
    heads=True,
    outputs=4,
    fake=_backward_fake,
    keep=lambda needs, result, *args: args,
    backward=_second_order,
)
