"""Dropout. When active its rules run only under randomness="different"."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap.batching.layout import Frame, batched
from nestvmap.batching.plan import itself, planned
from nestvmap.batching.registry import Alias, Op, family
from nestvmap.batching.tensor import BatchedNested
from nestvmap.batching.toolkit.checks import require_all
from nestvmap.batching.toolkit.noise import dropped, uniform

Drop = Callable[[BatchedNested, float], Tensor]
SELU_FLOOR = -1.7580993408473766  # what alpha dropout puts in place of a dropped value


def _register(names: str, drop: Drop, ranks: tuple[int, ...] | None = None) -> None:
    def make(op: Op) -> Op:
        active = op not in (F.alpha_dropout, F.feature_alpha_dropout)

        @planned
        def apply(
            input: Tensor,
            p: float = 0.5,
            training: Any = active,
            inplace: Any = False,
            **named: Any,
        ) -> Any:
            require_all((p >= 0) & (p <= 1), "the probability is not between 0 and 1")
            require_all(
                ranks is None or input.ndim in ranks, "torch warns of this rank, or refuses it"
            )
            if not named.get("train", training) or p == 0:
                return itself(input) if type(input) is BatchedNested else input
            return drop(batched(input), float(p))

        return apply

    # With the lower rank, the functions for channels return a view when inactive.
    def aliasing(input: Tensor, *args: Any, **kwargs: Any) -> Alias:
        return Alias.MAYBE if ranks and input.ndim < ranks[-1] else Alias.SELF

    family(make, names, alias=aliasing if ranks else Alias.SELF, keeps_order=True)


def _kept(x: BatchedNested, p: float, lead: int) -> BatchedNested:
    """A random mask over the first `lead` dims: 1 keeps the whole slice there, and 0 drops it."""
    require_all(x.ndim >= lead, "there is no dim of channels")
    require_all(x.dtype.is_floating_point, "the input is not of floats")
    frame = Frame(x.run, [*x.dims[:lead], *[1] * (x.ndim - lead)], [a for a in x.axes if a < lead])
    return frame.wrap(uniform(frame, torch.float32, x.device).ge_(p).to(x.dtype))


def _channels(lead: Callable[[int], int]) -> Drop:
    return lambda x, p: x * (_kept(x, p, lead(x.ndim)) / (1 - p if p < 1 else 1))


def _alpha(lead: Callable[[int], int]) -> Drop:
    def drop(x: BatchedNested, p: float) -> Tensor:
        kept = _kept(x, p, lead(x.ndim))
        if p == 1:
            return x * kept
        scale = ((SELU_FLOOR**2 * p + 1) * (1 - p)) ** -0.5  # restores mean 0 and variance 1
        return x * (kept * scale) + (1 - kept - p) * (SELU_FLOOR * scale)

    return drop


_register("F.dropout torch.dropout torch.dropout_", dropped)
_register("F.alpha_dropout torch.alpha_dropout torch.alpha_dropout_", _alpha(lambda rank: rank))
_register("F.dropout2d torch.feature_dropout torch.feature_dropout_", _channels(lambda rank: 2))
_register("F.dropout1d", _channels(lambda rank: rank - 1), ranks=(2, 3))
_register("F.dropout3d", _channels(lambda rank: rank - 3), ranks=(4, 5))
_register(
    "F.feature_alpha_dropout torch.feature_alpha_dropout torch.feature_alpha_dropout_",
    _alpha(lambda rank: 2),
)
