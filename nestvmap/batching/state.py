"""The state of one pass: one run of the user's function over a group of examples."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.memory.storages import Storages
from nestvmap.batching.reasons import NotCompiled, Reason
from nestvmap.batching.signals import Rerun, Signal, Split, Unmet
from nestvmap.errors import NestvmapError


class _Thread(threading.local):
    call: Any = None  # the function of the vmap call that this thread is in
    run: Pass | None = None  # its current pass, unless it is in the loop
    modules: Any = None  # what follows the call's modules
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


class Pass:
    """What the values of one pass share. The dispatcher's subclass supplies the rest."""

    mode: torch.overrides.TorchFunctionMode

    def __init__(self, count: int, device: torch.device, randomness: str, traced: bool) -> None:
        self.count, self.device, self.randomness = count, device, randomness
        self.traced = traced  # under torch.compile: tensors have no values, `count` is a symbol
        self.host = device if traced else torch.device("cpu")  # where sizes keep their numbers
        self.indices: Sequence[int] = ()  # the number of each example in the call
        self.budget = 0  # the bytes that one buffer should stay within; 0 for no limit
        self.ops = 0  # how many of the user's ops have run batched
        self.weights = 0  # the bytes of shared weights that its products have read
        self.reads_values = False  # some size or number has come from a tensor's values
        self.asked = False  # Python has used a per-example value, on which it may branch
        self.inner: Pass | None = None  # the pass of a branch or loop body that is running in it
        self.alive = True
        self.plain = False  # it is down to one example, and its wrappers have become plain tensors
        self.busy = True  # an op is running, which a signal can end
        self.paused = False  # while torch's own transforms work on packed tensors
        self.checkpoints = False  # whether one of them may repeat some of its ops
        self.depth = 0  # how many rules are running
        self.signal: Signal | None = None
        self.crashes: list[tuple[Any, Exception]] = []  # of rules, during the user's current op
        self.tensors: list[weakref.ref[Any]] = []  # every wrapper, so that narrowing finds it
        self.numbers: list[Any] = []
        self.cache: dict[Hashable, Any] = {}  # sizes and grids
        self.notes: dict[str, Any] = {}  # what one rule leaves for a later one
        self.memories: dict[int, Any] = {}  # by storage, for plain tensors with per-example views
        self.shared = Storages()  # of the plain tensors that were read
        self.has_twins = False  # whether any plain tensor has a per-example twin
        self.exposed = Storages()  # of those made in the pass that NumPy or the like can write to
        self.token = object()  # marks the storages made during this pass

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

    def live_tensors(self) -> list[Any]:
        live = [x for ref in self.tensors if (x := ref()) is not None and "packed" in x.__dict__]
        self.tensors = list(map(weakref.ref, live))
        return live

    def live_numbers(self) -> list[Any]:
        """The numbers that are in use. What was cached about them is forgotten."""
        known = list(map(weakref.ref, self.numbers))
        self.numbers, self.cache = [], {}
        self.numbers = [number for ref in known if (number := ref()) is not None]
        return self.numbers[:]

    def require(self, condition: Tensor, reason: str) -> None:
        """The loop raises unless `condition` holds everywhere. Decline, so that it gets to.

        Reading a condition on a device waits for it. A graph cannot read one, and asserts it.
        """
        if self.traced:
            _torch.assert_async(condition.all(), f"nestvmap: {reason}")
        else:
            self.decline_unless(condition, reason)

    def require_or_assert(self, condition: Tensor, reason: str) -> None:
        """`require`, for what torch's own kernel asserts on a device. So does this, with no wait.

        A failed assertion ends the CUDA context.
        """
        if condition.is_cpu:
            self.require(condition, reason)
        else:
            _torch.assert_async(condition.all(), f"nestvmap: {reason}")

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
        self.asked = True
        if self.traced:
            self.abort(Rerun(NotCompiled.VALUE_NEEDED, reason.about(subject)))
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
        self.alive = False
        for number in self.numbers:
            number.expire()
        for memory in self.memories.values():
            memory.expire()
        self.signal, self.numbers, self.cache, self.memories = None, [], {}, {}
        self.tensors, self.notes = [], {}
