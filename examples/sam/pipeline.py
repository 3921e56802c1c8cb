"""Segment Anything for one image, from pixels to masks. `nestvmap.vmap(segmenter)` batches it.

An example is a dict. `image` is uint8 (3, H, W), and the prompts, in its pixels, are optional:
`points` (objects, clicks, 2) with `labels` (objects, clicks), and `boxes` (objects, 4).
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Example = dict[str, Tensor]

MEAN, STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)  # ImageNet's, out of 255
SUPPRESSION_ROUNDS = 6


@dataclass
class Segmenter:
    """The pipeline around transformers' `SamModel` or `Sam2Model`."""

    model: Any
    min_iou: float = 0.8  # of the model's own prediction
    min_stability: float = 0.85
    max_overlap: float = 0.7  # the IoU of two kept boxes
    grid: int = 6  # without prompts, click on this many points a side

    def __call__(self, example: Example) -> Example:
        """`masks` (kept, H, W), `scores` (kept,) and `boxes` (kept, 4), best first."""
        size = example["image"].shape[-2:]
        embeddings = self.model.get_image_embeddings(self.prepare(example["image"])[None])
        logits, scores = self.decode(embeddings, self.prompts(example))
        return self.finish(logits, scores, size)

    @property
    def side(self) -> int:
        """The side of the square that the model sees."""
        return self.model.config.prompt_encoder_config.image_size

    @property
    def pads(self) -> bool:
        """SAM keeps the aspect ratio and pads; SAM 2 stretches."""
        return self.model.config.model_type == "sam"

    def resized(self, height: int, width: int) -> tuple[int, int]:
        """The part of that square which the image fills."""
        if not self.pads:
            return self.side, self.side
        # `max` and `int` would cost an extra pass on the first call; these two do not.
        scale = self.side / torch.sym_max(height, width)
        height, width = (torch.sym_max(math.floor(n * scale + 0.5), 1) for n in (height, width))
        return height, width

    def prepare(self, image: Tensor) -> Tensor:
        """Normalise, resize and pad: (3, H, W) -> (3, side, side)."""
        height, width = self.resized(*image.shape[-2:])
        mean, std = (torch.tensor(v, device=image.device)[:, None, None] for v in (MEAN, STD))
        pixels = ((image - mean) / std)[None]
        pixels = F.interpolate(pixels, (height, width), mode="bilinear", antialias=True)[0]
        if not self.pads:
            return pixels
        square = torch.zeros(3, self.side, self.side, device=image.device)
        square[:, :height, :width] = pixels
        return square

    def prompts(self, example: Example) -> Example:
        """The model's keyword arguments, in the square's pixels."""
        image = example["image"]
        (height, width), device = image.shape[-2:], image.device
        new_height, new_width = self.resized(height, width)

        def scaled(xy: Tensor) -> Tensor:
            x, y = xy.unbind(-1)
            return torch.stack([x * (new_width / width), y * (new_height / height)], -1)

        found = {}
        if "points" in example:
            found |= {"input_points": scaled(example["points"]), "input_labels": example["labels"]}
        if "boxes" in example:
            found["input_boxes"] = scaled(example["boxes"].unflatten(-1, (2, 2))).flatten(-2)
        if not found:
            steps = (torch.arange(self.grid, device=device) + 0.5) / self.grid
            x, y = torch.cartesian_prod(steps, steps).unbind(-1)
            found["input_points"] = torch.stack([x * new_width, y * new_height], -1)[:, None]
        return {name: prompt[None] for name, prompt in found.items()}

    def decode(self, embeddings: Any, prompts: Example) -> tuple[Tensor, Tensor]:
        """Each object's best low-resolution logits (objects, h, w), and their predicted IoU."""
        out = self.model(image_embeddings=embeddings, **prompts, multimask_output=True)
        scores, best = out.iou_scores[0].max(-1)
        return out.pred_masks[0][torch.arange(best.shape[0], device=best.device), best], scores

    def upscale(self, logits: Tensor, size: tuple[int, int]) -> Tensor:
        """Undo `prepare`: (objects, h, w) -> (objects, H, W)."""
        logits = logits[:, None]
        if self.pads:
            height, width = self.resized(*size)
            logits = F.interpolate(logits, self.side, mode="bilinear")[..., :height, :width]
        return F.interpolate(logits, tuple(size), mode="bilinear")[:, 0]

    def finish(self, logits: Tensor, scores: Tensor, size: tuple[int, int]) -> Example:
        """Upscale, threshold, filter and remove duplicates."""
        scores, order = scores.sort(descending=True, stable=True)
        confident = scores > self.min_iou  # first, so that the rest are never upscaled
        logits, scores = self.upscale(logits[order[confident]], size), scores[confident]
        masks = logits > 0
        boxes = boxes_of(masks)
        keep = suppress(boxes, stability(logits) > self.min_stability, self.max_overlap)
        return {"masks": masks[keep], "scores": scores[keep], "boxes": boxes[keep]}


def stability(logits: Tensor) -> Tensor:
    """The IoU of the masks cut at +1 and at -1; NaN for an empty mask."""
    return (logits > 1).sum((1, 2)) / (logits > -1).sum((1, 2))


def boxes_of(masks: Tensor) -> Tensor:
    """The first and last column and row of each mask, as x0, y0, x1, y1; zeros if it is empty."""

    def extent(hit: Tensor) -> tuple[Tensor, Tensor]:
        places = torch.arange(hit.shape[1], device=hit.device)
        last = torch.where(hit, places, 0).amax(1)
        return torch.where(hit, places, last[:, None]).amin(1), last

    (left, right), (top, bottom) = extent(masks.any(1)), extent(masks.any(2))
    return torch.stack([left, top, right, bottom], 1)


def suppress(boxes: Tensor, allowed: Tensor, max_overlap: float) -> Tensor:
    """Greedy non-maximum suppression among the `allowed` boxes, which are sorted best first.

    A box stays unless a better one that stays overlaps it. Repeating that rule for all boxes at
    once settles on the greedy result.
    """
    low, high = boxes[:, :2], boxes[:, 2:]
    sides = torch.minimum(high[:, None], high) - torch.maximum(low[:, None], low)
    common, area = sides.clamp(min=0).prod(-1), (high - low).prod(-1)
    beats = (common / (area[:, None] + area - common) > max_overlap).triu(1)

    def step(keep: Tensor) -> Tensor:
        return allowed & ~(beats & keep[:, None]).any(0)

    keep = allowed
    for _ in range(SUPPRESSION_ROUNDS):  # so that all images almost always agree on the `while`
        keep = step(keep)
    while ((following := step(keep)) != keep).any():
        keep = following
    return keep
