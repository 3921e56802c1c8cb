"""The draws of one call with randomness="different".

An example's numbers are a hash of a key from torch's generator, the example's number, how far it
has come in the function, and the place of each element. So they do not depend on which pass it is
in. One that a random value has sent to a later pass meets the same value there, which keeps the
branch fair.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from nestvmap._compat import _torch
from nestvmap.batching.state import THREAD
from nestvmap.kernels.noise import scramble

Function = TypeVar("Function", bound=Callable[..., Any])

# Held while one of torch's generators is looked at, or is lent to an op with a seed of ours.
_LOCK = threading.RLock()
_STEPS = 2**32  # more branches, loops and regions than there can be between two draws


class _Watched:
    """A generator during a pass. It is moved on, so that seeding or rewinding it always shows."""

    def __init__(self, generator: torch.Generator) -> None:
        self.generator, self.seed = generator, generator.initial_seed()
        self.before = generator.get_state()
        word = self.move()
        self.key = int(word) if word.is_cpu else hash(tuple(self.before.tolist()))
        self.after = self.left  # where taking the key has left it

    def move(self) -> torch.Tensor:
        word = torch.empty((), dtype=torch.int64, device=self.generator.device)
        word.random_(generator=self.generator)
        self.left = self.generator.get_state()
        return word

    def was_meddled_with(self, alone: bool) -> bool:
        """Unless this thread is `alone` in using it, a mere draw is taken to be another's."""
        state = self.generator.get_state()
        if state.equal(self.left):
            return False
        fresh = torch.Generator(self.generator.device).manual_seed(self.seed).get_state()
        if alone or self.generator.initial_seed() != self.seed:
            return True
        if state.equal(fresh) or state.equal(self.before):
            return True
        self.before = self.after = self.left = state
        return False


class Streams:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.position = 0  # a hash of the draws so far, times `_STEPS`, plus the steps since
        self.meddled = (
            False  # the function has made, seeded or rewound a generator, or drawn unseen
        )
        self.unfair = False  # Python may branch on a draw that a later pass would not repeat
        self._pooled = False  # this pass has made such a draw
        self._unread: list[int] = []  # the positions of its draws since Python last read a value
        self._decisive: set[int] = set()  # those of the earlier ones, in any pass
        self._owed: set[int] = set()  # the examples that get a pass's draws in the loop too
        self._keys: dict[int, int] = {}  # by the id of each generator that has given one
        self._older: set[int] = set()  # the ids of those from before this pass
        self._watched: dict[int, _Watched] = {}
        self._alone = False
        self._drawers: set[int] = set()  # the ids of the code that was running at each draw
        self.deciders: set[int] = set()  # of those, the ones before Python last read a value

    @property
    def have_drawn(self) -> bool:
        return bool(self._keys)

    def begin(self, first: int, reachable: Sequence[torch.Generator], alone: bool) -> None:
        """Call before a pass. With `alone`, no other thread is taken to use the generators."""
        self.position, self._unread, self._older = 0, [], set(self._keys)
        self._alone, self.unfair, self._pooled = alone, False, False
        self._owed.add(first)
        generators = torch.default_generator, _torch.default_generator(self.device), *reachable
        with _undisturbed():
            self._watched = {k: _Watched(g) for k, g in {id(g): g for g in generators}.items()}

    def end(self) -> None:
        """Leave each generator where it was, but for its key. If it was meddled with, the pass
        does not stand.
        """
        watched, self._watched = self._watched, {}
        with _undisturbed():
            for each in watched.values():
                self.meddled |= each.was_meddled_with(self._alone)
            if self.meddled:
                self._keys = {known: self._keys[known] for known in self._older}
            for known, each in watched.items():
                taken = known in self._keys and known not in self._older
                each.generator.set_state(each.after if taken else each.before)

    def _source(self, device: torch.device, generator: torch.Generator | None) -> int:
        home = device if device.type == "cpu" else self.device
        return id(generator or _torch.default_generator(home))

    def seed(self, device: torch.device, generator: torch.Generator | None) -> int:
        """What makes a draw at this position unlike any other."""
        watched = self._watched.get(known := self._source(device, generator))
        key = self._keys.get(known, watched.key if watched else 0)
        return scramble(key ^ scramble(self.position // _STEPS))

    def advance(
        self, device: torch.device, generator: torch.Generator | None, pooled: bool
    ) -> None:
        """There has been a draw. A `pooled` one depends on which examples the pass has."""
        if watched := self._watched.get(known := self._source(device, generator)):
            with _undisturbed():
                self.meddled |= watched.was_meddled_with(self._alone)
                if watched.generator.device.type == "cpu":  # elsewhere that would cost a launch
                    watched.move()
            self._keys.setdefault(known, watched.key)
        self.meddled |= known not in self._keys
        self._pooled |= pooled
        self._unread.append(self.position // _STEPS)
        self.position = scramble(self.position // _STEPS) * _STEPS

    def note_drawers(self) -> None:
        """The code that is running has made a batched draw."""
        self._drawers.update([id(frame.f_code) for frame in _frames()])

    def note_read(self) -> None:
        """Python has come by a value, which may follow from the draws so far."""
        self.unfair = self._pooled
        self._decisive.update(self._unread)
        self._unread.clear()
        self.deciders |= self._drawers

    def keep_for(self, indices: Sequence[int]) -> None:
        """These examples are in the loop this time, but might be in a pass another time."""
        self._owed.update(indices)

    def reach(self, index: int) -> bool:
        """Whether an example in the loop may have to get the draws that a pass would give it.

        Once a branch may have followed them, that is so for all. The first example of a pass
        always gets them, as it goes on from the pass or starts again according to the grad mode.
        """
        return self.have_drawn and not self.meddled and bool(self._decisive or index in self._owed)

    def owe(self, index: int, device: torch.device, generator: torch.Generator | None) -> bool:
        """Whether it has to get the next one."""
        known = self._source(device, generator)
        due = index in self._owed or self.position // _STEPS in self._decisive
        return due and not self.meddled and (known in self._keys or known in self._watched)

    def repeating(self) -> Callable[[], Streams]:
        """What gives streams that make the same draws from here on, whenever it is called."""
        position = self.position

        def again() -> Streams:
            streams = Streams(self.device)
            streams.position, streams._keys = position, self._keys
            return streams

        return again


def _frames() -> Iterator[Any]:
    frame: Any = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    with _LOCK, _torch.no_torch_function(), _torch.no_functorch():
        yield


@contextlib.contextmanager
def lent(generator: torch.Generator) -> Iterator[None]:
    """The block may seed and use this generator, which is then put back."""
    with _LOCK:
        state = generator.get_state()
        try:
            yield
        finally:
            generator.set_state(state)


@contextlib.contextmanager
def rejoining() -> Iterator[None]:
    """Draws in the block are as without it. However many it makes, those after it are the same."""
    streams = THREAD.streams
    draws, steps = divmod(streams.position, _STEPS) if streams is not None else (0, 0)
    try:
        yield
    finally:
        if streams is not None:
            streams.position = scramble(scramble(draws) - steps - 1) * _STEPS


def one_step(control: Function) -> Function:
    """For control flow. Draws in it have positions of their own, and shift none after it."""

    @functools.wraps(control)
    def stepping(*args: Any, **kwargs: Any) -> Any:
        streams = None if torch.compiler.is_dynamo_compiling() else THREAD.streams
        if streams is None:
            return control(*args, **kwargs)
        draws, steps = divmod(start := streams.position, _STEPS)
        streams.position = scramble(scramble(draws) + steps + 1) * _STEPS
        try:
            return control(*args, **kwargs)
        finally:
            streams.position = start + 1

    return stepping  # type: ignore[return-value]
