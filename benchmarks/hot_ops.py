"""Each CPU kernel against the loop, padding, torch.nested and, if it is installed, FBGEMM.

    python benchmarks/hot_ops.py [--rounds N] [--seed N] [--no-rivals] [NAME ...]

Every contender gets its input in its own layout and is checked against the loop. Contenders take
turns, and the table gives median milliseconds. `benchmarks/gpu.py` runs the same jobs on a GPU.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import timing
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nestvmap import kernels

Run = Callable[[], Any]


class Rows:
    """Long-tailed examples of `(n, *dims)`, in every layout."""

    def __init__(self, lengths: list[int], *dims: int) -> None:
        self.sizes, self.lengths, self.longest = lengths, torch.tensor(lengths), max(lengths)
        self.offsets, self.total = F.pad(self.lengths.cumsum(0), (1, 0)), sum(lengths)
        self.values = torch.randn(self.total, *dims)
        self.parts = list(self.values.split(lengths))
        self.padded = pad_sequence(self.parts, batch_first=True)
        self.mask = torch.arange(self.longest) < self.lengths[:, None]
        self.real = self.mask.view(*self.mask.shape, *[1] * len(dims))
        self.nested = torch.nested.nested_tensor_from_jagged(
            self.values, self.offsets, min_seqlen=min(lengths), max_seqlen=self.longest
        )

    def filled(self, value: float) -> Tensor:
        return self.padded.where(self.real, value)


def long_tailed(count: int, median: int, longest: int) -> list[int]:
    return (median * torch.randn(count).exp()).round().clamp(1, longest).long().tolist()


@dataclass
class Job:
    kernel: Run
    loop: Callable[[], list[Tensor]]
    rivals: dict[str, Run] = field(default_factory=dict)
    real: Tensor | None = None  # which entries of a padded result are not padding
    traffic: int = 0  # elements read and written, for a job that memory bounds

    def packed(self, result: Any) -> Tensor:
        """Any contender's result in the kernel's layout, flat."""
        if isinstance(result, list):
            return torch.cat([part.flatten() for part in result])
        if result.is_nested:
            return result.values().flatten()
        is_padded = self.real is not None and result.shape[: self.real.ndim] == self.real.shape
        return (result[self.real] if is_padded else result).flatten()


def segment_jobs(count: int, width: int) -> dict[str, Job]:
    x, per_example = Rows(long_tailed(count, 20, 500), width), torch.randn(count, width)
    fbgemm, inf = torch.ops.fbgemm, torch.inf

    def job(kernel: Any, dense: Any, padded: Run, rowwise: bool = False, **rivals: Run) -> Job:
        return Job(
            lambda: kernel(x.values, x.offsets),
            lambda: [dense(part, 0) for part in x.parts],
            {"padded": padded, "nested": lambda: dense(x.nested, 1), **rivals},
            x.mask if rowwise else None,
            (x.total + (x.total if rowwise else count)) * width,
        )

    k, top = kernels, lambda t, dim: t.max(dim)[0]
    jobs = {
        "sum": job(k.segment_sum, torch.sum, lambda: x.padded.sum(1)),
        "amax": job(k.segment_amax, torch.amax, lambda: x.filled(-inf).amax(1)),
        "max": job(lambda *a: k.segment_max(*a)[0], top, lambda: top(x.filled(-inf), 1)),
        "logsumexp": job(k.segment_logsumexp, torch.logsumexp, lambda: x.filled(-inf).logsumexp(1)),
        "softmax": job(
            k.segment_softmax,
            torch.softmax,
            lambda: x.filled(-inf).softmax(1),
            rowwise=True,
            fbgemm=lambda: fbgemm.jagged_softmax(x.values, x.offsets, x.longest)[0],
        ),
        "cumsum": job(k.segment_cumsum, torch.cumsum, lambda: x.padded.cumsum(1), rowwise=True),
        "broadcast": Job(
            lambda: k.segment_broadcast(per_example, x.offsets, x.total),
            lambda: [row.repeat(n, 1) for row, n in zip(per_example, x.sizes)],
            {"padded": lambda: per_example[:, None].repeat(1, x.longest, 1)},
            x.mask,
            (x.total + count) * width,
        ),
        "to_padded": Job(
            lambda: k.to_padded(x.values, x.offsets, x.longest),
            lambda: [pad_sequence(x.parts, batch_first=True)],
            {
                "nested": lambda: x.nested.to_padded_tensor(0.0),
                "fbgemm": lambda: fbgemm.jagged_to_padded_dense(x.values, [x.offsets], [x.longest]),
            },
            traffic=x.values.numel() + x.padded.numel(),
        ),
        "from_padded": Job(
            lambda: k.from_padded(x.padded, x.offsets, x.total),
            lambda: [torch.cat([row[:n] for row, n in zip(x.padded, x.sizes)])],
            {
                "padded": lambda: x.padded[x.mask],
                "fbgemm": lambda: fbgemm.dense_to_jagged(x.padded, [x.offsets], x.total)[0],
            },
            traffic=2 * x.values.numel(),
        ),
    }
    return {f"{name} {width}": each for name, each in jobs.items()}


def matmul_jobs(count: int, k: int, n: int) -> dict[str, Job]:
    lengths, fbgemm = long_tailed(count, 20, 500), torch.ops.fbgemm
    x, y, w = Rows(lengths, k), Rows(lengths, n), torch.randn(count, k, n)
    traffic = (x.total * (k + n) + w.numel()) * (min(k, n) == 1)
    matmul = Job(
        lambda: kernels.segment_matmul(x.values[:, None], w[:, None], x.offsets),
        lambda: [a @ b for a, b in zip(x.parts, w)],
        {
            "padded": lambda: x.padded @ w,
            "nested": lambda: x.nested @ w,
            "fbgemm": lambda: fbgemm.jagged_dense_bmm(x.values, x.offsets, w, x.longest)[0],
        },
        x.mask,
        traffic,
    )
    y_nested = torch.nested.nested_tensor_from_jagged(y.values, x.offsets, max_seqlen=x.longest)
    outer = Job(
        lambda: kernels.segment_outer(x.values[:, None], y.values[:, None], x.offsets),
        lambda: [a.T @ b for a, b in zip(x.parts, y.parts)],
        {
            "padded": lambda: x.padded.mT @ y.padded,
            "nested": lambda: x.nested.mT @ y_nested,
            "fbgemm": lambda: fbgemm.jagged_jagged_bmm(x.values, y.values, x.offsets, x.longest),
        },
        traffic=traffic,
    )
    return {f"matmul {k}x{n}": matmul, f"outer {k}x{n}": outer}


def pair_jobs(count: int, k: int) -> dict[str, Job]:
    x, y = (Rows(long_tailed(count, 16, 256), k) for _ in range(2))
    sizes, real = x.lengths * y.lengths, x.mask[:, :, None] & y.mask[:, None]
    offsets, total = (x.offsets, y.offsets, F.pad(sizes.cumsum(0), (1, 0))), int(sizes.sum())
    p, a, b = torch.randn(total, 1), x.values[:, None], y.values[:, None]
    matrices = [part.view(n, -1) for part, n in zip(p.split(sizes.tolist()), x.sizes)]
    padded = torch.zeros(real.shape).masked_scatter(real, p)

    def job(kernel: Any, dense: Any) -> Job:
        return Job(
            lambda: kernel(a, b, *offsets, total),
            lambda: [dense(*pair) for pair in zip(x.parts, y.parts)],
            {"padded": lambda: dense(x.padded, y.padded)},
            real,
        )

    return {
        f"product {k}": job(kernels.pair_product, lambda u, v: u @ v.mT),
        f"distance {k}": job(kernels.pair_distance, torch.cdist),
        f"pair_matmul {k}": Job(
            lambda: kernels.pair_matmul(p, b, *offsets, x.total),
            lambda: [u @ v for u, v in zip(matrices, y.parts)],
            {"padded": lambda: padded @ y.padded},
            x.mask,
        ),
        "transpose": Job(
            lambda: kernels.pair_transpose(p, *offsets),
            lambda: [matrix.T.contiguous() for matrix in matrices],
            {"padded": lambda: padded.mT.contiguous()},
            real.mT,
            2 * total,
        ),
    }


def attention_jobs(name: str, lengths: list[int], heads: int, d: int) -> dict[str, Job]:
    x = Rows(lengths, 3, heads, d)
    bounds = {"max_q": x.longest, "max_k": x.longest}

    def packed(fused: Tensor) -> Tensor:
        return kernels.attention(*fused.unbind(1), x.offsets, x.offsets, scale=d**-0.5, **bounds)

    def dense(fused: Tensor, mask: Tensor | None = None) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in fused.unbind(2))
        return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)

    def nested(fused: Tensor) -> Tensor:
        wrap = partial(torch.nested.nested_tensor_from_jagged, offsets=x.offsets)
        sizes = {"min_seqlen": min(lengths), "max_seqlen": x.longest}
        q, k, v = (wrap(part.contiguous(), **sizes).transpose(1, 2) for part in fused.unbind(1))
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).values()

    def varlen(fused: Tensor) -> Any:
        from torch.nn.attention.varlen import varlen_attn

        return varlen_attn(*fused.unbind(1), narrow, narrow, x.longest, x.longest)

    def with_backward(function: Callable[[Tensor], Tensor], fused: Tensor) -> Tensor:
        with torch.enable_grad():
            leaf = fused.detach().requires_grad_()
            out = function(leaf)
            return torch.autograd.grad(out, leaf, out.detach())[0]

    def job(call: Callable[..., Tensor]) -> Job:
        padded = lambda fused: dense(fused, x.mask[:, None, None]) * x.mask[..., None, None]
        rivals = {
            "padded": partial(call, padded, x.padded),
            "nested": partial(call, nested, x.values),
        }
        if x.values.is_cuda:
            rivals["varlen"] = partial(call, varlen, x.values)
        loop = lambda: [call(dense, part[None]) for part in x.parts]
        return Job(partial(call, packed, x.values), loop, rivals, x.mask)

    narrow = x.offsets.int()
    return {name: job(lambda f, fused: f(fused)), f"{name} backward": job(with_backward)}


def families(scale: float = 1) -> dict[str, Callable[[], dict[str, Job]]]:
    """Builders of jobs; `scale` multiplies the number of examples."""
    of = lambda count: max(round(count * scale), 2)
    return {
        "narrow": lambda: segment_jobs(of(8192), 1),
        "wide": lambda: segment_jobs(of(1024), 64),
        "vector": lambda: matmul_jobs(of(2048), 64, 1),
        "matrix": lambda: matmul_jobs(of(512), 64, 32),
        "points": lambda: pair_jobs(of(1024), 3),
        "scores": lambda: pair_jobs(of(256), 64),
        "sentences": lambda: attention_jobs("sentences", long_tailed(of(256), 13, 128), 12, 32),
        "documents": lambda: attention_jobs("documents", long_tailed(of(8), 400, 1500), 4, 64),
    }


def forcing(backend: str, run: Run) -> Any:
    with kernels.use_backend(backend):
        return run()


def race(
    job: Job,
    ours: dict[str, Run],
    rivals: dict[str, Run],
    rounds: int,
    tolerance: float = 2e-3,
) -> dict[str, float]:
    """Median milliseconds. A rival that cannot do the job is left out; our kernels must do it."""
    expected, runs = job.packed(job.loop()).float(), dict(ours)

    def check(run: Run) -> None:
        atol = tolerance * expected.abs().max().item()
        torch.testing.assert_close(job.packed(run()).float(), expected, rtol=0, atol=atol)

    for run in ours.values():
        check(run)
    for name, run in rivals.items():
        with contextlib.suppress(Exception):
            check(run)
            runs[name] = run
    return timing.medians(timing.in_turn(runs, rounds))


def print_row(name: str, cells: list[Any]) -> None:
    text = (f"{cell:.3f}" if isinstance(cell, float) else cell or "-" for cell in cells)
    print(f"{name:20}", *(f"{cell:>9}" for cell in text), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(families()), help=" ".join(families()))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-rivals", action="store_true", help="compare only the back ends")
    options = parser.parse_args()
    if importlib.util.find_spec("fbgemm_gpu"):
        importlib.import_module("fbgemm_gpu")
    backends = ["torch", *["numba"] * bool(importlib.util.find_spec("numba"))]
    columns = [*backends, "loop", "padded", "nested", "fbgemm"]
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, float32, milliseconds")
    print_row("", columns)
    for family in options.names:
        torch.manual_seed(options.seed)
        for name, job in families()[family]().items():
            ours = {backend: partial(forcing, backend, job.kernel) for backend in backends}
            rivals = {} if options.no_rivals else {"loop": job.loop, **job.rivals}
            times = race(job, ours, rivals, options.rounds)
            print_row(name, [times.get(column) for column in columns])


if __name__ == "__main__":
    main()
