"""Draw masks and prompts on their image."""

from __future__ import annotations

import colorsys

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter

CLICK_COLOURS = {1: "lime", 0: "red"}


def overlay(example: dict[str, torch.Tensor], masks: torch.Tensor) -> Image.Image:
    """Each mask in its own colour, small ones on top; clicks as dots and boxes in white."""
    picture = Image.fromarray(example["image"].permute(1, 2, 0).cpu().numpy())
    line = max(1, round(max(picture.size) / 300))
    shapes = sorted(masks.cpu().numpy(), key=np.count_nonzero, reverse=True)
    for number, shape in enumerate(shapes):
        hue = (0.55 + 0.382 * number) % 1  # the golden angle keeps neighbours apart
        colour = tuple(round(255 * c) for c in colorsys.hsv_to_rgb(hue, 0.85, 1))
        mask = Image.fromarray(shape).convert("L")
        picture.paste(colour, mask=mask.point(lambda v: v * 2 // 5))
        picture.paste(colour, mask=mask.filter(ImageFilter.FIND_EDGES))
    draw = ImageDraw.Draw(picture)
    if "boxes" in example:
        for box in example["boxes"].tolist():
            draw.rectangle(box, outline="white", width=line)
    if "points" in example:
        clicks = zip(example["points"].flatten(0, 1).tolist(), example["labels"].flatten().tolist())
        for (x, y), label in clicks:
            if label in CLICK_COLOURS:
                dot = (x - 4 * line, y - 4 * line, x + 4 * line, y + 4 * line)
                draw.ellipse(dot, CLICK_COLOURS[label], "white", line)
    return picture
