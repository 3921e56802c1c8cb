"""Every kernel beside the Python loop that it must equal. `benchmarks/gpu.py` uses these too."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from nestvmap import kernels
from nestvmap.kernels import attend, dropout, reference
from nestvmap.kernels.pair import pair_compose, pair_minkowski
from nestvmap.kernels.segment import copy_runs, segment_flip, segment_variance

CPU_BACKENDS = ["reference", "torch", *["numba"] * bool(importlib.util.find_spec("numba"))]


class Batch:
    """Examples with n rows of x and m rows of y.

    An operand has one of four kinds of row: those of "x" or "y", pairs "p", or one per example "b".
    """

    def __init__(self, n: Sequence[int], m: Sequence[int] | None = None, device="cpu") -> None:
        self.device, self.count, m = device, len(n), n if m is None else m
        pairs = [a * b for a, b in zip(n, m)]
        self.lengths = {"x": list(n), "y": list(m), "p": pairs, "b": [1] * len(n)}
        self.x, self.y, self.p = (
            torch.tensor([0, *each], device=device).cumsum(0) for each in (n, m, pairs)
        )
        self.y = self.x if m is n else self.y
        self.tx, self.ty, self.tp = sum(n), sum(m), sum(pairs)
        self.max_x, self.max_y = max(n, default=0), max(m, default=0)

    def squares(self) -> tuple[int, int]:
        """The sums of n * n and of n * n * m."""
        n, m = self.lengths["x"], self.lengths["y"]
        return sum(i * i for i in n), sum(i * i * j for i, j in zip(n, m))

    def only(self, keep: Sequence[int]) -> Batch:
        n, m = ([self.lengths[kind][i] for i in keep] for kind in "xy")
        return Batch(n, None if self.y is self.x else m, self.device)


@dataclass
class Case:
    kernel: Callable[..., Tensor]  # (batch, *operands)
    one: Callable[..., Tensor]  # (batch, *operands of one example)
    shapes: list[tuple]  # (kind, *fixed dims) of each operand
    result: str  # the kind of the result's rows
    allows_empty: bool = True

    def fit(self, batch: Batch) -> Batch:
        if self.allows_empty:
            return batch
        return batch.only([i for i, n in enumerate(batch.lengths["x"]) if n])

    def operands(self, batch: Batch, dtype: torch.dtype) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)
        source = torch.complex128 if dtype.is_complex else torch.float64
        made = []
        for kind, *dims in self.shapes:
            dims = [batch.max_x if dim == "longest" else dim for dim in dims]
            shape = (sum(batch.lengths[kind]), *dims)
            values = torch.randn(shape, generator=generator, dtype=source, device="cpu")
            if not (dtype.is_floating_point or dtype.is_complex):
                values = (3 * values).round()
            made.append(values.to(batch.device, dtype))
        return made

    def loop(self, batch: Batch, *operands: Tensor) -> Tensor:
        parts = (x.split(batch.lengths[shape[0]]) for x, shape in zip(operands, self.shapes))
        return torch.cat([self.one(batch, *example) for example in zip(*parts)])


def segmentwise(name: str, dense: Callable[..., Tensor], result: str, *dims: int, **options):
    kernel = getattr(kernels, f"segment_{name}")
    extreme = name in ("max", "min", "amax", "amin")
    return Case(
        lambda b, x: kernel(x, b.x)[0] if name in ("max", "min") else kernel(x, b.x, **options),
        lambda b, x: dense(x)[None] if result == "b" else dense(x),
        [("x", *dims)],
        result,
        allows_empty=not extreme,
    )


def segment_cases(*dims: int) -> dict[str, Case]:
    return {
        "sum": segmentwise("sum", lambda x: x.sum(0, dtype=x.dtype), "b", *dims),
        "mean": segmentwise("mean", lambda x: x.mean(0), "b", *dims),
        "logsumexp": segmentwise("logsumexp", lambda x: x.logsumexp(0), "b", *dims),
        "amax": segmentwise("amax", lambda x: x.amax(0), "b", *dims),
        "amin": segmentwise("amin", lambda x: x.amin(0), "b", *dims),
        "max": segmentwise("max", lambda x: x.max(0).values, "b", *dims),
        "min": segmentwise("min", lambda x: x.min(0).values, "b", *dims),
        "softmax": segmentwise("softmax", lambda x: x.softmax(0), "x", *dims),
        "log_softmax": segmentwise("log_softmax", lambda x: x.log_softmax(0), "x", *dims),
        "cumsum": segmentwise("cumsum", lambda x: x.cumsum(0, dtype=x.dtype), "x", *dims),
        "cumsum_reverse": segmentwise(
            "cumsum", lambda x: x.flip(0).cumsum(0, dtype=x.dtype).flip(0), "x", *dims, reverse=True
        ),
    }


def variance_cases(*dims: int) -> dict[str, Case]:
    def case(root: bool) -> Case:
        op = torch.std_mean if root else torch.var_mean
        return Case(
            lambda b, x: torch.stack(segment_variance(x, b.x, 0.5, root), 1),
            lambda b, x: torch.stack(op(x, 0, correction=0.5))[None],
            [("x", *dims)],
            "b",
            allows_empty=False,
        )

    return {"variance": case(False), "deviation": case(True)}


def minkowski_case(h: int, k: int, p: float) -> Case:
    def one(b: Batch, x: Tensor, y: Tensor) -> Tensor:
        if p > 1 and p != torch.inf:  # cdist has only a first derivative
            return torch.linalg.vector_norm(x[:, None] - y, p, 3).flatten(0, 1)
        return torch.cdist(x.transpose(0, 1), y.transpose(0, 1), p).flatten(1).T

    return Case(
        lambda b, x, y: pair_minkowski(x, y, b.x, b.y, b.p, b.tp, p),
        one,
        [("x", h, k), ("y", h, k)],
        "p",
    )


def copy_cases(*dims: int) -> dict[str, Case]:
    def pad(length: int, x: Tensor) -> Tensor:
        return torch.cat([x, x.new_full((length, *x.shape[1:]), 1)])[None, :length]

    def runs(b: Batch, x: Tensor, padded: Tensor) -> Tensor:
        starts = torch.arange(padded.shape[0], device=x.device) * padded.shape[1]
        return copy_runs(padded.flatten(0, 1), starts, b.x, b.tx)

    return {
        "broadcast": Case(
            lambda b, x, v: kernels.segment_broadcast(v, b.x, b.tx),
            lambda b, x, v: v.expand(len(x), *v.shape[1:]),
            [("x", 0), ("b", *dims)],
            "x",
        ),
        "flip": Case(
            lambda b, x: segment_flip(x, b.x), lambda b, x: x.flip(0), [("x", *dims)], "x"
        ),
        "copy_runs": Case(
            runs,
            lambda b, x, padded: padded[0, : len(x)],
            [("x", 0), ("b", "longest", *dims)],
            "x",
        ),
        "to_padded": Case(
            lambda b, x: kernels.to_padded(x, b.x, b.max_x + 1, 1),
            lambda b, x: pad(b.max_x + 1, x),
            [("x", *dims)],
            "b",
        ),
        "to_padded_cut": Case(
            lambda b, x: kernels.to_padded(x, b.x, 2, 1),
            lambda b, x: pad(2, x),
            [("x", *dims)],
            "b",
        ),
        "from_padded": Case(
            lambda b, x, padded: kernels.from_padded(padded, b.x, b.tx),
            lambda b, x, padded: padded[0, : len(x)],
            [("x", 0), ("b", "longest", *dims)],
            "x",
        ),
        "transpose": Case(
            lambda b, x, y, p: kernels.pair_transpose(p, b.x, b.y, b.p),
            lambda b, x, y, p: _matrix(p, x, y).transpose(0, 1).flatten(0, 1),
            [("x", 0), ("y", 0), ("p", *dims)],
            "p",
        ),
    }


def _matrix(p: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return p.unflatten(0, (len(x), len(y)))


def matmul_cases(h: int, k: int, n: int) -> dict[str, Case]:
    return {
        "matmul": Case(
            lambda b, x, w: kernels.segment_matmul(x, w, b.x),
            lambda b, x, w: torch.einsum("thk,hkn->thn", x, w[0]),
            [("x", h, k), ("b", h, k, n)],
            "x",
        ),
        "outer": Case(
            lambda b, x, y: kernels.segment_outer(x, y, b.x),
            lambda b, x, y: torch.einsum("thk,thn->hkn", x, y)[None],
            [("x", h, k), ("x", h, n)],
            "b",
        ),
    }


def pair_cases(h: int, k: int) -> dict[str, Case]:
    x, y, p = ("x", h, k), ("y", h, k), ("p", h)
    return {
        "product": Case(
            lambda b, x, y: kernels.pair_product(x, y, b.x, b.y, b.p, b.tp),
            lambda b, x, y: torch.einsum("ihk,jhk->ijh", x, y).flatten(0, 1),
            [x, y],
            "p",
        ),
        "distance": Case(
            lambda b, x, y: kernels.pair_distance(x, y, b.x, b.y, b.p, b.tp),
            lambda b, x, y: torch.linalg.vector_norm(x[:, None] - y, dim=3).flatten(0, 1),
            [x, y],
            "p",
        ),
        "pair_matmul": Case(
            lambda b, x, p, y: kernels.pair_matmul(p, y, b.x, b.y, b.p, b.tx),
            lambda b, x, p, y: torch.einsum("ijh,jhk->ihk", _matrix(p, x, y), y),
            [("x", 0), p, y],
            "x",
        ),
        "pair_matmul_transposed": Case(
            lambda b, x, p, y: kernels.pair_matmul(p, y, b.x, b.y, b.p, b.tx, True),
            lambda b, x, p, y: torch.einsum("jih,jhk->ihk", _matrix(p, y, x), y),
            [("x", 0), p, y],
            "x",
        ),
    }


def compose_case(h: int) -> Case:
    """(n, m) @ (m, n) has a result that no kind of row fits, so it is multiplied by x."""

    def kernel(b: Batch, x: Tensor, y: Tensor, p: Tensor, q: Tensor) -> Tensor:
        total, triples = b.squares()
        squares = reference.offsets_of_pairs(b.x, b.x)
        out = pair_compose(p, q, (b.x, b.y, b.x), (b.p, b.p, squares), total, triples)
        return kernels.pair_matmul(out, x, b.x, b.x, squares, b.tx)

    def one(b: Batch, x: Tensor, y: Tensor, p: Tensor, q: Tensor) -> Tensor:
        return torch.einsum("ijh,jkh,khd->ihd", _matrix(p, x, y), _matrix(q, y, x), x)

    return Case(kernel, one, [("x", h, 1), ("y", 0), ("p", h), ("p", h)], "x")


def attention_case(h: int, hk: int, d: int, dv: int, causal=False, bias_heads=0) -> Case:
    scale = 0.9 / max(d, 1) ** 0.5

    def kernel(b: Batch, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        options = {"bias": bias, "pair_offsets": b.p, "max_q": b.max_x, "max_k": b.max_y}
        return kernels.attention(q, k, v, b.x, b.y, scale=scale, causal=causal, **options)

    def one(b: Batch, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        mask = q.new_zeros(len(q), len(k)) if bias is None else _matrix(bias, q, k).movedim(2, 0)
        if causal:
            mask = mask.where(torch.ones_like(mask, dtype=torch.bool).tril(), -torch.inf)
        k, v = (x.repeat_interleave(h // hk, 1) for x in (k, v))
        with sdpa_kernel(SDPBackend.MATH):
            heads = (x.transpose(0, 1) for x in (q, k, v))
            return F.scaled_dot_product_attention(*heads, mask, scale=scale).transpose(0, 1)

    shapes = [("x", h, d), ("y", hk, d), ("y", hk, dv)] + [("p", bias_heads)] * bool(bias_heads)
    return Case(kernel, one, shapes, "x")


def dropout_case(h: int, hk: int, d: int, causal=False) -> Case:
    """With noise that depends on a query's position, so that the loop can repeat it."""

    def noise(positions: Tensor) -> Tensor:
        return (positions[:, None] * 7919 + torch.arange(h, device=positions.device)).int()

    def kernel(b: Batch, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        drawn = noise(reference.locate(b.x, b.tx)[1])
        return attend._forward(q, k, v, None, drawn, b.x, b.y, None, 0.2, causal, 0.3, None, None)[
            0
        ]

    def one(b: Batch, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        i, j = (torch.arange(len(x), device=x.device) for x in (q, k))
        k, v = (x.repeat_interleave(h // hk, 1) for x in (k, v))
        scores = torch.einsum("ihd,jhd->ihj", q, k) * 0.2
        weights = scores.masked_fill((j > i[:, None, None]) & causal, -torch.inf).softmax(2)
        factors = dropout.factors(noise(i)[..., None], j, 0.3, q.dtype)
        return torch.einsum("ihj,jhd->ihd", weights * factors, v)

    return Case(kernel, one, [("x", h, d), ("y", hk, d), ("y", hk, d)], "x")


def labelled(family: Callable[..., dict[str, Case]], *sizes: int) -> dict[str, Case]:
    label = "x".join(map(str, sizes)) or "scalar"
    return {f"{name}-{label}": case for name, case in family(*sizes).items()}


# One small case of each op.
SMALL = (
    segment_cases(2, 3)
    | copy_cases(3)
    | matmul_cases(2, 3, 2)
    | pair_cases(2, 3)
    | variance_cases(3)
    | {
        "minkowski": minkowski_case(2, 3, 3),
        "compose": compose_case(2),
        "attention": attention_case(2, 2, 4, 4),
        "attention_all": attention_case(4, 2, 3, 2, causal=True, bias_heads=1),
        "attention_dropout": dropout_case(2, 1, 3),
    }
)

# Every shape for which some back end has a path of its own, in sizes that fill no tile evenly.
SHAPED = (
    labelled(segment_cases)
    | labelled(segment_cases, 3, 7)
    | labelled(copy_cases)
    | labelled(copy_cases, 3, 7)
    | labelled(matmul_cases, 2, 19, 37)
    | labelled(matmul_cases, 1, 37, 1)
    | labelled(matmul_cases, 2, 1, 19)
    | labelled(pair_cases, 1, 3)
    | labelled(pair_cases, 2, 37)
    | labelled(variance_cases)
    | labelled(variance_cases, 3, 7)
    | {f"minkowski-{p}": minkowski_case(2, 19, p) for p in (0, 0.5, 1, torch.inf)}
    | {
        "compose-1": compose_case(1),
        "attention-plain": attention_case(2, 2, 32, 32),
        "attention-causal_grouped": attention_case(4, 2, 24, 24, causal=True),
        "attention-dropout": dropout_case(4, 2, 24, causal=True),
        "attention-bias": attention_case(2, 1, 8, 8, causal=True, bias_heads=2),
        "attention-shared_bias_wide_v": attention_case(2, 2, 5, 40, bias_heads=1),
    }
)

# Against the loop in float64 on the same inputs, relative to the largest expected magnitude.
TOLERANCE = {torch.float32: 5e-6, torch.float16: 3e-3, torch.bfloat16: 2.5e-2}


def assert_near(actual: Tensor, expected: Tensor) -> None:
    finite = expected[expected.isfinite()].abs()
    unit = max(finite.max().item(), 1) if finite.numel() else 1
    atol = TOLERANCE.get(actual.dtype.to_real(), 1e-12) * unit
    torch.testing.assert_close(
        actual.to(expected.dtype), expected, rtol=0, atol=atol, equal_nan=True
    )


def with_gradients(function: Callable[..., Tensor], operands: Sequence[Tensor], dtype=None):
    """The result, and each operand's gradient for a fixed cotangent that `dtype` can hold."""
    leaves = [x.detach().requires_grad_() for x in operands]
    out = function(*leaves)
    steps = torch.arange(out.numel(), device=out.device, dtype=torch.float64).view(out.shape)
    cotangent = (torch.polar(steps.cos(), steps) if out.is_complex() else steps.cos()).to(
        dtype or out.dtype
    )
    grads = torch.autograd.grad(out, leaves, cotangent.to(out.dtype), materialize_grads=True)
    return [out.detach(), *grads]


def check(case: Case, batch: Batch, dtype: torch.dtype, operands=None) -> None:
    """The kernel's result and gradients are the loop's."""
    batch = case.fit(batch)
    operands = operands or case.operands(batch, dtype)
    exact = [x.to(torch.complex128 if dtype.is_complex else torch.float64) for x in operands]
    actual = with_gradients(partial(case.kernel, batch), operands)
    assert actual[0].dtype == dtype
    assert actual[0].is_contiguous()
    for got, wanted in zip(actual, with_gradients(partial(case.loop, batch), exact, dtype)):
        assert_near(got, wanted)
