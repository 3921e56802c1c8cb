"""How the container scales: packing against torch.cat, and a million examples.

    python benchmarks/scale.py [--repeats N]

Rivals run in turn and each figure is the best of the repeats. Memory is the peak that torch
allocates on the CPU during the call, beyond its inputs.
"""

import argparse
from functools import partial

import timing
import torch

import nestvmap
from nestvmap import Jagged


def packing(repeats: int) -> None:
    def sizes(count: int, longest: int) -> list[int]:
        return torch.randint(1, longest + 1, (count,)).tolist()

    def cat_flat(xs: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat([x.flatten() for x in xs])

    lists = {
        "256 x (<=128, 384)": ([(n, 384) for n in sizes(256, 128)], torch.cat),
        "4096 x (<=64, 64)": ([(n, 64) for n in sizes(4096, 64)], torch.cat),
        "100000 x (<=16, 8)": ([(n, 8) for n in sizes(100_000, 16)], torch.cat),
        "10000 x (<=64,)": ([(n,) for n in sizes(10_000, 64)], torch.cat),
        "32 x (<=64,)": ([(n,) for n in sizes(32, 64)], torch.cat),
        "256 x (80, <=400)": ([(80, n) for n in sizes(256, 400)], lambda xs: torch.cat(xs, 1)),
        "128 x (3, <=128, <=128)": ([(3, *sizes(2, 128)) for _ in range(128)], cat_flat),
        "4096 x (<=8, <=8, 4)": ([(*sizes(2, 8), 4) for _ in range(4096)], cat_flat),
    }
    print(f"{'list':<26}{'torch.cat ms':>14}{'jagged ms':>12}{'ratio':>8}")
    for name, (shapes, cat) in lists.items():
        xs = [torch.randn(shape) for shape in shapes]
        runs = {"cat": partial(cat, xs), "jagged": partial(nestvmap.jagged, xs)}
        base, ours = timing.best(timing.in_turn(runs, repeats + 1)).values()
        print(f"{name:<26}{base:>14.3f}{ours:>12.3f}{ours / base:>8.2f}")


def many_examples(count: int, repeats: int) -> None:
    offsets = torch.cat([torch.tensor([0]), torch.randint(1, 16, (count,)).cumsum(0)])
    values = torch.randn(int(offsets[-1]), 8)
    batch = Jagged.from_offsets(values, offsets)
    mean = nestvmap.vmap(lambda x: x.mean(0), fallback="error", split="error")
    jobs: dict[str, timing.Run] = {
        "from_offsets": lambda: Jagged.from_offsets(values, offsets),
        "from_offsets + mean": lambda: mean(Jagged.from_offsets(values, offsets)),
        "torch.segment_reduce": lambda: torch.segment_reduce(values, "mean", offsets=offsets),
        "batch[i]": lambda: batch[count // 2],
    }
    for name, ms in timing.best(timing.in_turn(jobs, repeats + 1)).items():
        each, memory = ms / count * 1e6, timing.peak_allocated(jobs[name]) / count
        print(f"{name:<26}{count:>10}{ms:>10.3f}{each:>14.1f}{memory:>16.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=10)
    repeats = parser.parse_args().repeats
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    packing(repeats)
    print(f"\n{'job':<26}{'examples':>10}{'ms':>10}{'ns/example':>14}{'bytes/example':>16}")
    for count in (100_000, 1_000_000):
        many_examples(count, repeats)


if __name__ == "__main__":
    main()
