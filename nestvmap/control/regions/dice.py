"""A region's random numbers, with randomness="different".

Each generator is seeded for each example and then put back. So, as for a batched draw, an example
gets the same numbers in whichever pass it is, and a branch that follows them stays fair.
"""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from nestvmap._compat import _torch
from nestvmap.batching.state import THREAD, Fact
from nestvmap.batching.streams import Streams
from nestvmap.control.regions.places import Unfit
from nestvmap.kernels.noise import scramble
from nestvmap.python.state import mentions, readers
from nestvmap.python.state.snapshot import Snapshot

_SEEDING = frozenset(("seed", "setstate", "set_state"))


def in_torch(snapshot: Snapshot, device: torch.device) -> list[torch.Generator]:
    found = snapshot.of_classes(lambda kind: kind is torch.Generator)
    every = torch.default_generator, _torch.default_generator(device), *found
    return list({id(x): x for x in every}.values())


def in_python(snapshot: Snapshot, call: Snapshot) -> list[Any]:
    """Python's and NumPy's generators that the call's function has not made and cannot seed."""
    own, older = (
        {id(x): x for x in each.at(each.route.stamped.get(readers.DRAWS, ()))}
        for each in (snapshot, call)
    )
    codes = call.route.own_codes if own else ()
    if any(_SEEDING & mentions.mentions(code).variables for code in codes):
        return []
    return [x for key, x in own.items() if key in older]


def _state(generator: Any) -> Any:
    if type(generator) is torch.Generator:
        return generator.get_state()
    return readers.DRAWS.take(generator)


def _set_state(generator: Any, state: Any) -> None:
    if type(generator) is torch.Generator:
        generator.set_state(state)
    else:
        readers.DRAWS.restore(generator, state)  # type: ignore[misc]


def _word(generator: Any) -> int:
    """Draw from one of Python's or NumPy's."""
    if isinstance(generator, random.Random):
        return random.Random.getrandbits(generator, 32)
    if hasattr(generator, "random_raw"):
        return int(generator.random_raw())
    return int.from_bytes(generator.bytes(4))


def _seed(generator: Any, seed: int) -> None:
    seed %= 1 << 63
    if type(generator) is torch.Generator:
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        random.Random.seed(generator, seed)
    elif hasattr(generator, "random_raw"):
        generator.state = type(generator)(seed).state
    else:
        generator.seed([seed % (1 << 32), seed >> 32])


class Dice:
    """The generators that the regions of one call have drawn from."""

    def __init__(self) -> None:
        self.used: dict[int, Any] = {}
        self.are_lent = False
        self._keys: dict[int, int] = {}  # of Python's and NumPy's

    def _key(self, generator: Any, streams: Streams) -> int:
        if type(generator) is torch.Generator:
            return streams.seed(generator.device, generator)
        if id(generator) not in self._keys:
            self._keys[id(generator)] = _word(generator)
        return scramble(self._keys[id(generator)] ^ scramble(streams.position))

    @contextlib.contextmanager
    def lent(self, generators: Sequence[Any]) -> Iterator[Any]:
        """Gives what makes a context for the example with a given identity."""
        streams, drawn = THREAD.streams, dict[int, Any]()
        states = list(map(_state, generators))
        keys = [self._key(generator, streams) for generator in generators]

        @contextlib.contextmanager
        def example(identity: int) -> Iterator[None]:
            seeds = [scramble(key ^ scramble(identity + 1)) % (1 << 63) for key in keys]
            for generator, seed in zip(generators, seeds):
                _seed(generator, seed)
            unused = [(x, _state(x)) for x in generators if id(x) not in drawn]
            yield
            for x, state in unused:
                if not (
                    state.equal(_state(x)) if type(x) is torch.Generator else state == _state(x)
                ):
                    drawn[id(x)] = x
            for x, seed in zip(generators, seeds):
                if type(x) is torch.Generator and x.initial_seed() != seed:
                    drawn[id(x)] = None

        THREAD.streams, self.are_lent = Streams(streams.device), True  # those owe nothing
        try:
            yield example
        finally:
            THREAD.streams, self.are_lent = streams, False
            for generator, state in zip(generators, states):
                _set_state(generator, state)
        if None in drawn.values():
            raise Unfit("seeds a generator")
        self.used |= drawn
        if drawn and THREAD.run is not None:
            THREAD.run.note(Fact.DREW)
        for x in drawn.values():
            own = x if type(x) is torch.Generator else torch.default_generator
            streams.advance(own.device, own, pooled=False)

    def close(self) -> None:
        """Move the generators on, so that the next call has other numbers."""
        for generator in self.used.values():
            if type(generator) is not torch.Generator:
                _word(generator)
