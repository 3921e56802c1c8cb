"""Each example's own random numbers, for the rules that draw. `batching/streams.py` says how."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.arithmetic import LIMIT
from nestvmap.batching.layout import Frame
from nestvmap.batching.size import Size
from nestvmap.batching.state import THREAD, Fact, Pass, current
from nestvmap.batching.streams import lent
from nestvmap.batching.tensor import BatchedNested
from nestvmap.batching.toolkit.checks import require_all
from nestvmap.batching.toolkit.creation import packed_shape
from nestvmap.kernels.noise import noise, scramble
from nestvmap.kernels.transfer import upload


def uniform(
    frame: Frame, dtype: torch.dtype, device: torch.device, generator: torch.Generator | None = None
) -> Tensor:
    """A buffer for `frame`: float32 or float64 in [0, 1), or int64 from 0 to 2^62 or more."""
    shape = packed_shape(frame, dtype)
    if frame.run.traced or frame.run.randomness != "different":  # or the call is about to fail
        options: Any = {"dtype": dtype, "device": device}
        options |= {} if generator is None else {"generator": generator}
        draw = torch.rand if dtype.is_floating_point else functools.partial(torch.randint, LIMIT)
        return draw(shape, **options)
    with _torch.lasting():
        starts, steps = _starts(frame, device), _steps(frame, device)
    seed = THREAD.streams.seed(device, generator)
    THREAD.streams.advance(device, generator, pooled=False)
    THREAD.streams.note_drawers()
    with _torch.no_functorch():
        return noise(starts, steps, seed, dtype).view(shape)


def dropped(x: BatchedNested, p: float) -> BatchedNested:
    """`F.dropout`. Autograd keeps only a mask of booleans."""
    require_all(x.dtype.is_floating_point, "the input is not of real floats")
    kept = uniform(Frame(x.run, x.dims, x.axes), torch.float32, x.device) >= p
    scale = 1 / (1 - p) if p < 1 else 0
    if _torch.forward_mode_active():  # which the fused product lacks
        return x.like(x.packed * kept * scale)
    return x.like(torch.ops.aten.native_dropout_backward(x.packed, kept, scale))


@functools.cache
def _stride(dim: int) -> int:
    """Each dim has an odd constant, so a place does not depend on which dims are ragged."""
    return scramble(dim) | 1


def _starts(frame: Frame, device: torch.device) -> Tensor:
    run, grid = frame.run, frame.grid
    key = "noise", id(grid), frame.axes, device
    if key not in run.cache:
        starts = upload(run.identities() * _stride(-1), device)
        if frame.axes:
            starts = starts.index_select(0, grid.owners(device))
        for k, axis in enumerate(frame.axes):
            starts = starts.add_(grid.coordinate(k, device), alpha=_stride(axis))
        run.cache[key] = starts
    return run.cache[key]


def _steps(frame: Frame, device: torch.device) -> Tensor:
    fixed = [(dim, n) for dim, n in enumerate(frame.dims) if type(n) is not Size]
    key = "noise", *fixed, device
    if key not in frame.run.cache:
        steps = torch.zeros(1, dtype=torch.int64, device=device)
        for dim, n in fixed:
            steps = steps[:, None].add(torch.arange(n, device=device), alpha=_stride(dim)).view(-1)
        frame.run.cache[key] = steps
    return frame.run.cache[key]


@contextlib.contextmanager
def own_seeds(
    run: Pass, device: torch.device, generator: torch.Generator | None = None, pooled: bool = False
) -> Iterator[Callable[[int], None]]:
    """For code that may draw from torch's generator itself.

    Gives a function that seeds the generator for the example at a place. With `pooled`, the code
    takes all examples at once, and its numbers depend on the pass.
    """
    if run.traced or run.randomness != "different":
        yield lambda place: None
        return
    source, streams = generator or _torch.default_generator(device), THREAD.streams
    seed, fresh, drew = streams.seed(device, generator), None, False
    with _torch.no_torch_function(), _torch.lasting():
        identities = run.identities()[: 1 if pooled else None].tolist()

    def seed_for(place: int) -> None:
        nonlocal fresh, drew
        with _torch.no_torch_function():
            drew = drew or (fresh is not None and not fresh.equal(source.get_state()))
        source.manual_seed(scramble(seed + identities[place] * _stride(-1)) % 2**63)
        fresh = None if drew else source.get_state()

    with lent(source):
        seed_for(0)
        yield seed_for
        seed_for(0)
    if drew:
        run.note(Fact.DREW)
        streams.advance(device, generator, pooled)
        streams.note_drawers()


def seeded(op: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """An op of torch's that draws for all examples at once."""

    def with_seed(*args: Any, **kwargs: Any) -> Any:
        with own_seeds(current(), device, pooled=True):
            return op(*args, **kwargs)

    return with_seed
