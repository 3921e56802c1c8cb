"""`vmap`, the public transform."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from nestvmap import _torch
from nestvmap.batching import randomness as random_policy
from nestvmap.inputs import batch_size, find_mapped, parameter_names
from nestvmap.report import POLICIES, Recorder
from nestvmap.splitting import Call


def vmap(
    f: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
    fallback: str = "warn",
    split: str = "warn",
) -> Callable[..., Any]:
    def batched(*args: Any, **kwargs: Any) -> Any:
        mapped, build = find_mapped(parameter_names(f), in_dims, args)
        batch_size(mapped)
        recorder = Recorder(fallback, split)
        out = Call(f, mapped, build, kwargs, out_dims, randomness, recorder).run(chunk_size)
        recorder.warn(set())
        return out

    return batched
