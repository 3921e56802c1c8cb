"""Read images and prompt files, and say what is wrong with them."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
import torch
from PIL import Image, ImageOps

NO_CLICK = -1  # the label that fills up an object with fewer clicks than the others


class InputError(Exception):
    """A problem with the user's files. The message names the file and the entry."""


@dataclass
class Job:
    """An image that is known to be readable, and its prompts. The pixels are read when needed."""

    path: Path
    prompts: dict[str, torch.Tensor]

    def example(self, device: torch.device | str = "cpu") -> dict[str, torch.Tensor]:
        image = torch.from_numpy(np.array(read_image(self.path))).permute(2, 0, 1)
        return {key: t.to(device) for key, t in {"image": image, **self.prompts}.items()}


def read_image(path: Path) -> Image.Image:
    """The image in RGB as a viewer shows it: upright, and on white where it is transparent."""
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory and scrambles a rotated one.
        with path.open("rb") as file, Image.open(file) as stored:
            image = ImageOps.exif_transpose(stored)
        if image.mode[0] in "IF":  # more than 8 bits, which `convert` would clip
            values = np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)
            clear = values == image.info.get("transparency", np.nan)
            values = (values - values.min()) / (np.ptp(values) or 1)
            image = Image.fromarray(np.where(clear, 255, values * 255).round().astype(np.uint8))
        image = image.convert("RGBA")
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{path}: cannot read this image: its format is unknown") from error
    except Exception as error:  # Pillow's parsers raise many types for a damaged file
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: cannot read this image: {reason}") from error
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def without_prompts(path: Path) -> Job:
    read_image(path)
    return Job(path, {})


def read_prompts(path: Path, folder: Path | None = None) -> list[Job]:
    """The jobs in a prompt file. Its image paths start from `folder`, or else from its own."""
    try:
        entries = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise InputError(f"{path}: cannot read this file: {error.strerror}") from error
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        found = repr(rest) if error.pos < len(error.doc) else "the end of the file"
        raise InputError(f"{path}: this is not valid JSON: {error}, at {found}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: this is not valid JSON: {error}") from error
    if not isinstance(entries, list) or not entries:
        raise InputError(f'{path}: expected a list like [{{"image": "a.jpg", "objects": [...]}}]')
    return [
        _job(entry, folder or path.parent, f"{path}: entry {number}")
        for number, entry in enumerate(entries, 1)
    ]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    for key in keys:
        if keys.count(key) > 1:
            raise ValueError(f'"{key}" appears twice in one {{...}}')
    return dict(pairs)


def _fields(item: Any, known: tuple[str, ...], where: str) -> dict[str, Any]:
    """The fields that are set. Null and an empty list count as left out."""
    expected = ", ".join(f'"{key}"' for key in known)
    if not isinstance(item, dict):
        raise InputError(f"{where}: expected {{...}} with {expected}, not {json.dumps(item)}")
    for key in item:
        if key not in known:
            raise InputError(f'{where}: unknown key "{key}"; the keys are {expected}')
    return {key: value for key, value in item.items() if value not in (None, [])}


def _job(entry: Any, folder: Path, where: str) -> Job:
    entry = _fields(entry, ("image", "objects"), where)
    if not isinstance(entry.get("image"), str):
        raise InputError(f'{where}: "image" must be the path of an image')
    # Systems store accented letters in different ways.
    names = [entry["image"], *(normalize(form, entry["image"]) for form in ("NFC", "NFD"))]
    paths = [folder / os.path.expanduser(name) for name in names]
    path = next(filter(os.path.exists, paths), paths[0])
    try:
        size = read_image(path).size
    except InputError as error:
        raise InputError(f"{where}: {error}") from error
    where, listed = f"{where} ({entry['image']})", entry.get("objects", [])
    if not isinstance(listed, list):
        raise InputError(f'{where}: "objects" must be a list')
    objects = [_object(item, size, f"{where}, object {i}") for i, item in enumerate(listed, 1)]
    for number, item in enumerate(objects, 1):
        if item.keys() != objects[0].keys():
            raise InputError(
                f"{where}, object {number}: its kind of prompt differs from that of object 1. All "
                "objects of an entry have points, a box or both: add an entry for each kind"
            )
    fills = {"points": 0, "labels": NO_CLICK, "boxes": 0}
    return Job(
        path,
        {
            key: torch.nn.utils.rnn.pad_sequence([item[key] for item in objects], True, fills[key])
            for key in (objects[0] if objects else ())
        },
    )


def _object(item: Any, size: tuple[int, int], where: str) -> dict[str, torch.Tensor]:
    item, found = _fields(item, ("points", "labels", "box"), where), {}
    if "points" in item:
        points = item["points"]
        if not isinstance(points, list) or not isinstance(points[0], list):
            raise InputError(f'{where}: "points" must be a list like [[x, y], ...]')
        for number, point in enumerate(points, 1):
            _check_inside(point, "[x, y]", size, f"{where}, point {number}")
        labels = item.get("labels", [1] * len(points))
        if not isinstance(labels, list) or len(labels) != len(points):
            raise InputError(f'{where}: "labels" must be a list with one label for each point')
        if any(label not in (0, 1) for label in labels):
            raise InputError(
                f"{where}: labels are 1 (on the object) or 0, not {json.dumps(labels)}"
            )
        found["points"] = torch.tensor(points, dtype=torch.float32)
        found["labels"] = torch.tensor([int(label) for label in labels])
    elif "labels" in item or "box" not in item:
        raise InputError(f'{where}: needs "points", with or without "labels", or a "box"')
    if "box" in item:
        box = item["box"]
        _check_inside(box, "[left, top, right, bottom]", size, f"{where}, box")
        if box[0] >= box[2] or box[1] >= box[3]:
            raise InputError(f"{where}: box {box} is empty; it is [left, top, right, bottom]")
        found["boxes"] = torch.tensor(box, dtype=torch.float32)
    return found


def _check_inside(values: Any, form: str, size: tuple[int, int], where: str) -> None:
    count = form.count(",") + 1
    numbers = isinstance(values, list) and all(type(v) in (int, float) for v in values)
    if not numbers or len(values) != count:
        raise InputError(f"{where}: expected the numbers {form}, not {json.dumps(values)}")
    on_edge = count == 4  # a box may end on the far edge, where there is no pixel to click on
    if not all(0 <= v < n or (on_edge and v == n) for v, n in zip(values, size * 2)):
        raise InputError(
            f"{where}: {values} is outside the image, which is {size[0]} wide and {size[1]} high"
        )
