"""The Segment Anything example against the loop, stage by stage.

    python benchmarks/sam.py [--quick] [--model sam2] [--device cuda] [--images N]

The models have their published size and random weights, and the images are noise: the work is the
same as for real ones, and nothing is downloaded. No mask is filtered out before it is upscaled.
"""

from __future__ import annotations

import argparse
import math
import resource
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import timing
import torch

import nestvmap

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "sam"))

import models
from pipeline import Example, Segmenter

STAGES = ("prepare", "encoder", "decoder", "finish", "pipeline")


class Timing(NamedTuple):
    stage: str
    images: int
    loop_ms: float
    vmap_ms: float
    peak_gb: float  # of the process so far, the loop included


def make_examples(count: int, side: int, device: torch.device) -> list[Example]:
    """Images 0.3 to 1 times `side` high and wide, with 1 to 8 objects of 1 to 4 clicks."""
    generator, examples = torch.Generator().manual_seed(0), []

    def draw(low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high + 1, shape, generator=generator)

    for _ in range(count):
        height, width = draw(side * 3 // 10, side, 2).tolist()
        objects, clicks = int(draw(1, 8)), int(draw(1, 4))
        example = {
            "image": draw(0, 255, height, width, 3).byte().permute(2, 0, 1),
            "points": draw(0, min(height, width) - 1, objects, clicks, 2).float(),
            "labels": draw(0, 1, objects, clicks),
        }
        examples.append({key: t.to(device) for key, t in example.items()})
    return examples


def _compare(
    f: Callable[..., Any],
    batched: Callable[..., Any],
    rows: Sequence[tuple[Any, ...]],
    repeats: int,
) -> tuple[float, float]:
    columns = [list(column) for column in zip(*rows)]
    runs = {"loop": lambda: [f(*row) for row in rows], "vmap": lambda: batched(*columns)}
    times = timing.best(timing.in_turn(runs, repeats))
    return times["loop"], times["vmap"]


def _peak_gb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


@torch.no_grad()
def measure(
    device: torch.device | str = "cpu",
    model: str = "sam",
    *,
    tiny: bool = False,
    images: int = 8,
    chunk_size: int | None = 2,
    repeats: int = 3,
    stages: Sequence[str] = STAGES,
    quick: bool = False,
) -> Iterator[Timing]:
    """The best of `repeats` runs of each stage. `quick` runs the encoder once, on one chunk."""
    device = torch.device(device)
    segment = Segmenter(models.untrained(model, tiny).to(device), -math.inf, 0.0)
    examples = make_examples(images, segment.side, device)
    config = segment.model.config

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device)

    def embedding() -> Any:
        width, side = config.prompt_encoder_config.hidden_size, segment.side // 16
        if segment.pads:
            return noise(1, width, side, side)
        return [noise(1, width // k, side * m, side * m) for k, m in ((8, 4), (4, 2), (1, 1))]

    def decoded(example: Example) -> tuple[Any, ...]:
        objects, side = len(example["points"]), segment.side // 4
        return 10 * noise(objects, side, side), noise(objects), example["image"]

    # For each stage: the function of one image, and its arguments for an example.
    work: dict[str, tuple[Callable[..., Any], Callable[[Example], tuple[Any, ...]]]] = {
        "prepare": (segment.prepare, lambda e: (e["image"],)),
        "encoder": (
            segment.model.get_image_embeddings,
            lambda e: (segment.prepare(e["image"])[None],),
        ),
        "decoder": (lambda x, e: segment.decode(x, segment.prompts(e)), lambda e: (embedding(), e)),
        "finish": (lambda x, s, image: segment.finish(x, s, image.shape[1:]), decoded),
        "pipeline": (segment, lambda e: (e,)),
    }
    for stage in stages:
        (f, arguments), brief = work[stage], quick and stage in ("encoder", "pipeline")
        rows = [arguments(example) for example in examples[: chunk_size if brief else None]]
        batched = nestvmap.vmap(f, chunk_size=chunk_size, fallback="error")
        # Within the pipeline a stage sees one chunk at a time, and its results are never joined.
        step = chunk_size if chunk_size and stage != "pipeline" else len(rows)
        loop_ms = vmap_ms = 0.0
        for first in range(0, len(rows), step):
            times = _compare(f, batched, rows[first : first + step], 1 if brief else repeats)
            loop_ms, vmap_ms = loop_ms + times[0], vmap_ms + times[1]
        yield Timing(stage, len(rows), loop_ms, vmap_ms, _peak_gb(device))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", choices=models.CHECKPOINTS, default="sam")
    add("--device", default="cpu")
    add("--images", type=int, default=8)
    add("--chunk-size", type=int, default=2)
    add("--repeats", type=int, default=3)
    add("--stages", nargs="+", choices=STAGES)
    add("--tiny", action="store_true", help="the tests' model, for 64 x 64 pixels")
    add("--quick", action="store_true", help="the encoder once on one chunk, and no whole pipeline")
    options = vars(parser.parse_args())
    options["stages"] = options["stages"] or (STAGES[:-1] if options["quick"] else STAGES)
    print(f"{'stage':10}{'images':>7}{'loop ms':>11}{'vmap ms':>11}{'speed-up':>10}{'peak GB':>9}")
    for t in measure(**options):
        times = f"{t.loop_ms:11.1f}{t.vmap_ms:11.1f}{t.loop_ms / t.vmap_ms:9.2f}x"
        print(f"{t.stage:10}{t.images:7}{times}{t.peak_gb:9.2f}", flush=True)


if __name__ == "__main__":
    main()
