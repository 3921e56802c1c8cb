"""Products of packed rows with one matrix per segment, and the products that give such matrices."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from nestvmap.kernels.kernel import Grads, Kernel, Needs


def segment_matmul(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    """x (T, H, K) with w (B, H, K, N) -> (T, H, N): each row times its segment's matrix."""
    return _matmul(x, w, offsets)


def segment_outer(x: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
    """x (T, H, K) with y (T, H, N) -> (B, H, K, N): `x.T @ y` for each segment."""
    return _outer(x, y, offsets)


def keep_factors(needs: Needs, out: Tensor, a: Tensor, b: Tensor, *rest: Any) -> tuple[Any, ...]:
    """Each factor of a product is kept only for the other's gradient, as in torch."""
    return (a if needs[1] else None, b if needs[0] else None, *rest)


def _matmul_backward(needs: Needs, grad: Tensor, x: Tensor, w: Tensor, offsets: Tensor) -> Grads:
    return (
        segment_matmul(grad, w.mH, offsets) if needs[0] else None,
        segment_outer(x.conj(), grad, offsets) if needs[1] else None,
    )


_matmul = Kernel(
    "segment_matmul(Tensor x, Tensor w, Tensor offsets) -> Tensor",
    operands=2,
    heads=True,
    fake=lambda x, w, offsets: x.new_empty(*x.shape[:2], w.shape[3]),
    keep=keep_factors,
    backward=_matmul_backward,
)


def _outer_backward(needs: Needs, grad: Tensor, x: Tensor, y: Tensor, offsets: Tensor) -> Grads:
    return (
        segment_matmul(y.conj(), grad.mT, offsets) if needs[0] else None,
        segment_matmul(x.conj(), grad, offsets) if needs[1] else None,
    )


_outer = Kernel(
    "segment_outer(Tensor x, Tensor y, Tensor offsets) -> Tensor",
    operands=2,
    heads=True,
    fake=lambda x, y, offsets: x.new_empty(offsets.shape[0] - 1, *x.shape[1:], y.shape[2]),
    keep=keep_factors,
    backward=_outer_backward,
)
