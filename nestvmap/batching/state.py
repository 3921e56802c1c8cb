"""The state of one pass: one run of the user's function over a group of examples."""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.batch import Batch
from nestvmap.batching.memory.storages import Ledger
from nestvmap.batching.reasons import BY_VALUE, NotCompiled, Reason
from nestvmap.batching.signals import Rerun, Signal, Split, Unmet
from nestvmap.errors import NestvmapError
from nestvmap.kernels.transfer import can_assert


class _Thread(threading.local):
    call: Any = None  # the function of the vmap call that this thread is in
    run: Pass | None = None  # its current pass, unless it is in the loop
    watch: Any = None  # what looks for the changes that the call makes
    streams: Any = None  # the call's draws, with randomness="different"
    guard: Any = None  # what keeps the call's promises on plain tensors
    lazy = False  # a lazy module was making its parameters at the last write


THREAD = _Thread()


def current() -> Pass:
    """The pass that this thread is in."""
    if THREAD.run is None:
        raise outlived("value")
    return THREAD.run


def outlived(what: str) -> NestvmapError:
    return NestvmapError(
        f"A per-example {what} was used after the vmap call that made it had returned. It stands "
        "for all examples at once and means nothing outside: return it from the function instead "
        "of storing it."
    )


class Phase(enum.Enum):
    USER = "the user's code runs, and a signal narrows the pass on the spot"
    OP = "an op runs, which a signal ends"
    PAUSED = "torch's own code works on packed tensors, so ops go straight through"
    CLOSED = "the pass has ended"


USER, OP, PAUSED, CLOSED = Phase  # looking a member up on an enum is slow


class Fact(enum.Enum):
    """What a pass has seen. It learns facts through `note`, and never forgets one."""

    DREW = "a random op has run"
    PINNED = "a backward pass will run the user's code for each of its examples"
    HOOKED = "that code is a hook, which must not run for a value that its example leaves unused"
    UNEVEN = "some buffer requires grad for the sake of only some of its examples"
    TAINTED = "its gradients will not do, but those of a pass of this width would"
    CHECKPOINTS = "a checkpoint may repeat some of its ops"
    WROTE_INPUT = "it has written to a mapped tensor"
    USES_OUTER = "an inner pass has used a per-example value of the pass around it"


def _of_batch(name: str) -> Any:
    return property(attrgetter(f"batch.{name}"))


class Pass:
    """A batch, and one phase. Only its own methods assign to its fields."""

    mode: torch.overrides.TorchFunctionMode
    idle = OP  # its phase between ops
    count: int = _of_batch("count")
    indices: Sequence[int] = _of_batch("indices")
    cache: dict[Any, Any] = _of_batch("cache")

    def __init__(self, batch: Batch, randomness: str, budget: int = 0) -> None:
        self.batch, self.randomness, self.ledger = batch, randomness, Ledger()
        self.device, self.host, self.traced = batch.device, batch.host, batch.traced
        self.phase = self.idle
        self.seen: set[Fact] = set()
        self.asserted: list[Tensor] = []  # the conditions that its graph checks
        self.budget = budget  # the bytes that one buffer should stay within; 0 for no limit
        self.ops = 0  # how many of the user's ops have run batched
        self.weights = 0  # the bytes of shared weights that its products have read
        self.inner: Pass | None = None  # the pass of a branch or loop body that is running in it
        self.plain = False  # it is down to one example, and its wrappers have become plain tensors
        self.depth = 0  # how many rules are running
        self.signal: Signal | None = None
        self.crashes: list[tuple[Any, Exception]] = []  # of rules, during the user's current op
        self.notes: dict[str, Any] = {}  # what one rule leaves for a later one

    @property
    def busy(self) -> bool:
        return self.phase is OP

    @property
    def alive(self) -> bool:
        return self.phase is not CLOSED

    def shift(self, phase: Phase) -> Phase:
        """Go into another phase. Returns the one to come back to."""
        before, self.phase = self.phase, phase
        return before

    def note(self, *facts: Fact) -> None:
        self.seen.update(facts)

    def note_read(self) -> None:
        """Python has come by a size or an answer that follows from a tensor's values."""
        if not self.traced and THREAD.streams is not None:
            THREAD.streams.note_read()

    def identities(self) -> Tensor:
        """On the host: for each example, a number that no other of the call has."""
        at = self.indices
        if isinstance(at, range):
            return torch.arange(at.start, at.stop, device="cpu")
        return torch.tensor(at, device="cpu")

    def watch(self, name: str, x: Any) -> None:
        """Look for changes to something that the function has come by in another way."""

    def note_weights(self, nbytes: int) -> None:
        self.weights += nbytes

    def compute(self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an op on per-example values, for a rule."""
        raise NotImplementedError

    def climb(
        self,
        op: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        draws: bool = False,
        pure: Callable[..., Any] | None = None,
    ) -> tuple[Any, Any]:
        """The op's result, and the rule that gave it. `pure` is an in-place op acting on a copy."""
        raise NotImplementedError

    def abort(self, signal: Signal) -> NoReturn:
        """End the current op. The signal is kept too, as C++ may swallow it."""
        if self.signal is None:
            self.signal = signal
        raise signal

    def leave_batch(self, signal: Signal) -> None:
        """The same, but between ops an eager pass narrows on the spot, and this returns."""
        self.abort(signal)

    def give_up(self, signal: Signal) -> NoReturn:
        """End the whole pass."""
        self.abort(signal)

    def innermost(self) -> Pass:
        return self if self.inner is None else self.inner.innermost()

    def lift(self, x: Any) -> Any:
        """A value of a pass around this one, as a value of this one."""
        raise outlived("value")

    def records(self) -> bool:
        """Whether autograd has recorded anything in this pass."""
        raise NotImplementedError

    def can_read(self, tensor: Tensor) -> bool:
        """Whether the tensor has values, and no device has to be waited for."""
        return tensor.is_cpu and not self.traced

    def require(self, condition: Tensor, reason: str) -> None:
        """The loop raises unless `condition` holds everywhere. Decline, so that it gets to.

        Reading a condition on a device waits for it. A graph cannot read one, and asserts it.
        """
        if self.traced:
            self.asserted.append(condition.all())
            _torch.assert_async(self.asserted[-1], f"nestvmap: {reason}")
        else:
            self.decline_unless(condition, reason)

    def require_or_assert(self, condition: Tensor, reason: str) -> None:
        """`require`, for what torch's own kernel asserts on a device. So does this, with no wait.

        A failed assertion ends the CUDA context.
        """
        if can_assert(condition.device) and not self.traced:
            _torch.assert_async(condition.all(), f"nestvmap: {reason}")
        else:
            self.require(condition, reason)

    def decline_unless(self, condition: Tensor, reason: str) -> None:
        """The call may be valid, but the rule needs `condition`. It is never asserted.

        Reading it waits for its device. A graph cannot read it, so a traced call always declines.
        """
        if self.traced or not condition.all():
            raise Unmet(reason)

    def decide(
        self, answers: Tensor | Sequence[Any], reason: Reason, subject: str = "", once: bool = False
    ) -> Any:
        """The answer that all examples give to a question from Python, after a split if need be."""
        if self.traced:
            self.abort(Rerun(NotCompiled.VALUE_NEEDED, reason.about(subject)))
        if reason in BY_VALUE:
            self.note_read()
        if isinstance(answers, Tensor):
            exact = not (answers.is_floating_point() or answers.is_complex())
            if exact and (answers == answers[0]).all():
                return answers[0].tolist()
            if exact and answers.ndim == 1:
                self.leave_batch(Split(reason, answers.tolist(), subject, once))
                return answers[0].tolist()
            answers = answers.tolist()
        keys = [repr(answer) for answer in answers]  # NaN equals NaN, and 0.0 is not -0.0
        if len(set(keys)) > 1:
            self.leave_batch(Split(reason, keys, subject, once))
        return answers[0]

    def close(self) -> None:
        """Disarm whatever escaped, and break the cycles so that buffers are freed at once."""
        self.phase, self.signal, self.notes = CLOSED, None, {}
        self.batch.close()
        self.ledger.close()
