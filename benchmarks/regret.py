"""Where is vmap worse than the loop that it replaces? Time and memory, with no option set.

    python benchmarks/regret.py [--threads N] [NAME ...]

The functions were chosen because they are awkward to batch. Each gets a list of tensors in four
shapes, and the table gives vmap's speed-up: below 1 is a loss. vmap also packs the list and the
results, which the loop does not. A name that ends in `+grad` runs backward too.

`*` marks a slow case: over 1.25 times the loop's time, plus two copies of the input and 2 ms.
`!` marks a heavy one: over twice the loop's memory, plus two copies of the input and 128 MB.
Memory is the growth in peak resident size, and is measured only on Linux with glibc.
"""

from __future__ import annotations

import argparse
import math
import statistics
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import timing
import torch
import torch.nn.functional as F
from torch import Tensor

import nestvmap

# The number of examples, and their least and greatest rows or sides. "outlier" adds a huge one.
SHAPES = ("usual", "more", "longer", "outlier")
ROWS = dict(zip(SHAPES, [(256, 8, 64), (2560, 8, 64), (256, 80, 640), (255, 8, 64)]))
SIDES = dict(zip(SHAPES, [(64, 16, 48), (640, 16, 48), (8, 400, 800), (64, 16, 48)]))
WIDTH = 16

torch.manual_seed(0)
TABLE, LSTM, FILTERS = torch.randn(5000, 64), torch.nn.LSTM(WIDTH, 32), torch.randn(8, 3, 3, 3)


def attend(x: Tensor, **options: Any) -> Tensor:
    heads = x.unflatten(1, (4, 4)).transpose(0, 1)[None]
    return F.scaled_dot_product_attention(heads, heads, heads, **options)


def table_gradient(x: Tensor) -> Tensor:
    ids = (x[:, 0].abs() * 1000).long() % len(TABLE)
    return torch.func.grad(lambda table: F.embedding(ids, table).square().sum())(TABLE).norm()


def band(x: Tensor) -> Tensor:
    place = torch.arange(x.shape[0])
    return (place[:, None] - place).abs() < 9


def fill_rows(x: Tensor) -> Tensor:
    table, row = torch.zeros(100, 256), x.mean(0).repeat(16)
    for i in range(100):
        table[i] = row * i
    return table.sum(0)


def clear_diagonal(x: Tensor) -> Tensor:
    gram = x @ x.T
    for i in range(8):
        gram[i, i] = 0
    return gram.sum(0)


def halve(x: Tensor) -> Tensor:
    while x.shape[0] > 4:
        x = x[::2] * 2
    return x.sum(0)


def row_by_row(x: Tensor) -> Tensor:
    state = torch.zeros(WIDTH)
    for row in x:
        state = state * 0.9 + row
    return state


CASES: dict[str, Callable[[Tensor], Any]] = {  # a name that starts with "image" takes (3, H, W)
    "chain": lambda x: (x * 2 + 1).tanh().square().mul(x).sum(0),
    "sort": lambda x: x.sort(0)[0],
    "topk": lambda x: x.flatten().topk(4)[0],
    "median": lambda x: x.median(0)[0],
    "unique": lambda x: (x * 9).long().unique(),
    "cumprod": lambda x: x.cumprod(0),
    "rfft": lambda x: torch.fft.rfft(x, dim=0).abs(),
    "solve": lambda x: torch.linalg.solve(x @ x.T + torch.eye(x.shape[0]), x),
    "cityblock": lambda x: torch.cdist(x, x, p=1).mean(),
    "cityblock+grad": lambda x: torch.cdist(x, x.detach() + 1, p=1).mean(),
    "neighbours": lambda x: torch.cdist(x, x).topk(4, largest=False)[1],
    "pair_differences": lambda x: (x[:, None, :3] - x[None, :, :3]).square().sum(-1).amin(0),
    "key_mask": lambda x: attend(x, attn_mask=(x[:, 0] > -1)[None]),
    "band_mask+grad": lambda x: attend(x, attn_mask=band(x)),
    "lstm+grad": lambda x: LSTM(x)[0],
    "fill_rows": fill_rows,
    "clear_diagonal": clear_diagonal,
    "table_gradient": table_gradient,
    "shared_prefix": lambda x: torch.cat([TABLE[:, :WIDTH], x]).mean(0),
    "halve": halve,
    "row_by_row": row_by_row,
    "item": lambda x: x * math.tanh(x.sum().item()),
    "image_conv": lambda x: F.conv2d(x, FILTERS, padding=1),
    "image_flip": lambda x: x.flip(2),
    "image_median": lambda x: x.median(),
    "image_fft": lambda x: torch.fft.rfft2(x).abs(),
}


class Outcome(NamedTuple):
    case: str
    loop_ms: float
    vmap_ms: float
    copy_ms: float
    loop_mb: float
    vmap_mb: float
    input_mb: float

    @property
    def speedup(self) -> float:
        return self.loop_ms / self.vmap_ms

    @property
    def slow(self) -> bool:
        return self.vmap_ms > 1.25 * self.loop_ms + 2 * self.copy_ms + 2

    @property
    def heavy(self) -> bool:
        return self.vmap_mb > 2 * self.loop_mb + 2 * self.input_mb + 128

    def __str__(self) -> str:
        return (
            f"{self.case}, {self.speedup:.2f}x: {self.vmap_ms:.1f} ms and {self.vmap_mb:.0f} MB "
            f"against the loop's {self.loop_ms:.1f} ms and {self.loop_mb:.0f} MB"
        )


def examples(name: str, shape: str) -> list[Tensor]:
    torch.manual_seed(0)
    if name.startswith("image"):
        count, low, high = SIDES[shape]
        sides = torch.randint(low, high + 1, (count, 2)).tolist()
        shapes = [(3, h, w) for h, w in sides + [(3200, 32), (32, 3200)] * (shape == "outlier")]
    else:
        count, low, high = ROWS[shape]
        lengths = torch.randint(low, high + 1, (count,)).tolist()
        shapes = [(n, WIDTH) for n in lengths + [3600] * (shape == "outlier")]
    return [torch.randn(s, requires_grad=name.endswith("+grad")) for s in shapes]


def measure(name: str, shape: str) -> Outcome:
    """The best time of up to five turns each, after one that loads the kernels."""
    f, xs, trains = CASES[name], examples(name, shape), name.endswith("+grad")
    batched = nestvmap.vmap(f)

    def loop() -> Any:
        out = [f(x) for x in xs]
        return torch.autograd.grad(sum(y.sum() for y in out), xs) if trains else out

    def vmap() -> Any:
        out = batched(xs)
        values = out.values() if isinstance(out, nestvmap.Jagged) else out
        return torch.autograd.grad(values.sum(), xs) if trains else out

    def copy() -> Tensor:
        return torch.cat([x.detach().flatten() for x in xs])

    with torch.set_grad_enabled(trains):
        vmap()
        memory = *map(timing.peak_growth, (loop, vmap)), sum(x.nbytes for x in xs) / 2**20
        times = timing.in_turn({"loop": loop, "vmap": vmap, "copy": copy}, 5, seconds=0.5)
    return Outcome(f"{name}:{shape}", *timing.best(times).values(), *memory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}; choose from {', '.join(CASES)}")
    warnings.simplefilter("ignore", nestvmap.PerformanceWarning)
    torch.set_num_threads(options.threads)
    print(f"{'':18}" + "".join(f"{shape:>8}  " for shape in SHAPES) + "  most MB: vmap   loop")
    outcomes: list[Outcome] = []
    for name in options.names or CASES:
        row = [measure(name, shape) for shape in SHAPES]
        cells = "".join(f"{o.speedup:8.2f}{'*' * o.slow + '!' * o.heavy:2}" for o in row)
        most = max(row, key=lambda o: o.vmap_mb)
        print(f"{name:18}{cells}{most.vmap_mb:15.0f}{most.loop_mb:7.0f}", flush=True)
        outcomes += row
    print(
        f"\n{len(outcomes)} cases, {sum(o.slow for o in outcomes)} slow, "
        f"{sum(o.heavy for o in outcomes)} heavy, "
        f"median {statistics.median(o.speedup for o in outcomes):.2f}x"
    )
    print("Lowest ratio:    ", min(outcomes, key=lambda o: o.speedup))
    print("Most time lost:  ", max(outcomes, key=lambda o: o.vmap_ms - o.loop_ms))
    print("Most memory lost:", max(outcomes, key=lambda o: o.vmap_mb - o.loop_mb))


if __name__ == "__main__":
    main()
