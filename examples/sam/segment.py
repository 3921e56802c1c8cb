"""Segment photographs of different sizes in batches, and write an overlay for each.

With no images and no prompt file it runs on five photographs that come with scikit-image.
"""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import models
import torch
from inputs import InputError, Job, read_prompts, without_prompts
from overlay import overlay
from pipeline import Example, Segmenter

import nestvmap

MIN_MASK_IOU, MAX_SCORE_ERROR = 0.999, 1e-3


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of at least 1")
    return int(text)


def _device(text: str) -> torch.device:
    try:
        return torch.zeros(1, device=text).cpu().to(text).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(f"{text} is not available") from error


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("images", nargs="*", type=Path, help="images to segment without prompts")
    add("--prompts", type=Path, metavar="FILE", help="a JSON file of images and their prompts")
    add("--out", type=Path, metavar="DIR", required=True, help="the folder for the overlays")
    add("--model", choices=models.CHECKPOINTS, default="sam", help="default: sam")
    add("--check", action="store_true", help="also run the loop, and exit with 1 if it differs")
    add("--device", type=_device, default="cuda" if torch.cuda.is_available() else "cpu")
    for name, kind, default, meaning in (
        ("--chunk-size", _positive, 2, "images in one batch"),
        ("--grid", _positive, Segmenter.grid, "clicks a side on an image without prompts"),
        ("--min-iou", float, Segmenter.min_iou, "the predicted IoU that a mask must exceed"),
        ("--min-stability", float, Segmenter.min_stability, "the stability that it must exceed"),
    ):
        add(name, type=kind, default=default, metavar="N", help=f"{meaning} (default: {default})")
    return parser.parse_args(argv)


def find_jobs(images: Sequence[Path], prompts: Path | None) -> list[Job]:
    if not images and not prompts:
        import skimage.data

        return read_prompts(Path(__file__).with_name("photos.json"), Path(skimage.data.data_dir))
    jobs = read_prompts(prompts) if prompts else []
    prompted = {job.path.resolve() for job in jobs}
    return jobs + [without_prompts(path) for path in images if path.resolve() not in prompted]


def overlay_paths(jobs: Sequence[Job], folder: Path) -> list[Path]:
    """A file for each job, which is neither another job's nor one of the images."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: cannot make this folder: {error.strerror}") from error
    taken, paths = {str(job.path.resolve()).casefold() for job in jobs}, []
    for job in jobs:
        path, number = folder / f"{job.path.stem}.masks.png", 1
        while str(path.resolve()).casefold() in taken:
            number += 1
            path = folder / f"{job.path.stem}-{number}.masks.png"
        taken.add(str(path.resolve()).casefold())
        _check_writable(path)
        paths.append(path)
    return paths


def _check_writable(path: Path) -> None:
    try:
        existed = os.path.lexists(path)
        path.open("ab").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise InputError(f"{path}: cannot write this file: {error.strerror}") from error


def mismatch(got: Example, want: Example) -> str | None:
    """How one image's batched result differs from the loop's, if it does."""
    if got["masks"].shape != want["masks"].shape:
        return f"masks of shape {tuple(got['masks'].shape)}, not {tuple(want['masks'].shape)}"
    for a, b in zip(got["masks"], want["masks"]):
        if (a & b).sum() < MIN_MASK_IOU * (a | b).sum():
            return f"a mask has IoU {(a & b).sum() / (a | b).sum():.4f} with the loop's"
    error = (got["scores"] - want["scores"]).abs()
    return None if (error <= MAX_SCORE_ERROR).all() else f"a score is off by {error.max():.2g}"


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    try:
        jobs = find_jobs(options.images, options.prompts)
        paths = overlay_paths(jobs, options.out)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"Loading {models.CHECKPOINTS[options.model]}", flush=True)
    model = models.pretrained(options.model).to(options.device)
    segment = Segmenter(model, options.min_iou, options.min_stability, grid=options.grid)
    # Images with different kinds of prompt take different branches, so each kind is one pass.
    batched = nestvmap.vmap(segment, fallback="error", split="allow")

    failures = 0
    for first in range(0, len(jobs), options.chunk_size):  # only one chunk is ever in memory
        chunk, start = jobs[first : first + options.chunk_size], time.perf_counter()
        names = ", ".join(job.path.name for job in chunk)
        print(f"[{first + len(chunk)}/{len(jobs)}] {names} ...", end=" ", flush=True)
        examples = [job.example(options.device) for job in chunk]
        results = batched(examples)
        print(f"{time.perf_counter() - start:.1f} s")
        for i, (example, path) in enumerate(zip(examples, paths[first:])):
            result = {key: column[i] for key, column in results.items()}
            overlay(example, result["masks"]).save(path)
            asked = next((len(t) for t in chunk[i].prompts.values()), options.grid**2)
            line = f"  {path}: kept {len(result['masks'])} of {asked} masks"
            if options.check:
                problem = mismatch(result, segment(example))
                failures += problem is not None
                line += f"; DIFFERS from the loop: {problem}" if problem else "; matches the loop"
            print(line, flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
