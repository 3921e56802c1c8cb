"""Ops on one example's plain tensors, with the promises of a pass about writes and draws."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nestvmap._compat import _autograd, _torch
from nestvmap.batching import randomness
from nestvmap.batching.memory import policy
from nestvmap.batching.memory.storages import Storages
from nestvmap.batching.registry import Op
from nestvmap.batching.state import THREAD
from nestvmap.batching.tensor import map_operands, operands
from nestvmap.batching.traits import TRAITS, Traits, traits_of
from nestvmap.interpreter.tape import Tape
from nestvmap.report import Recorder, user_line

# A refused write is skipped so that the function can finish, but it may be waiting for that write.
MOST_SKIPPED = 10_000
_LOOP = "the function has to run one example at a time"


class Guard(TorchFunctionMode):
    """Watches the examples of one call that run on plain tensors."""

    def __init__(self, draws: str, recorder: Recorder, outside: Callable[[], Storages]) -> None:
        """`outside()` gives memory that is known to be older than the call."""
        self.randomness, self.recorder, self._outside = draws, recorder, outside
        self.device = torch.device("cpu")
        self.vmap: Any = None  # `vmap(f, *batches)`: a call of its own, for a backward pass
        self.together = False  # `batch_norm="batch"`
        self.statistics: list[tuple[Tensor, Tensor]] | None = (
            None  # as they were, once that is used
        )
        self.rewind = randomness.Rewind(draws)
        self.overwritten: list[tuple[Tensor, Tensor]] = []  # each target, and its earlier values
        self.failure: tuple[int, Op, list[Any]] | None = None  # an exception's id, op and shapes
        self._tokens = [object()]
        self._examples = self._skipped = 0
        self._writes = False
        self._unknown: Any = None  # by storage of unknown origin: who wrote, and its earlier bytes

    def begin(
        self, index: int, inputs: Any, tape: Tape | None, tokens: Sequence[object] = ()
    ) -> None:
        """Start on example `index`. `tokens` mark what passes have already made for it."""
        self._index, self._inputs, self._tape = index, inputs, tape
        self._tokens[1:] = tokens
        self._saved: set[int] = set()
        self.failure = None
        # Noting what each op makes doubles its cost, so that stops if nothing is being written.
        self._marks = self._writes or not self._examples
        self._examples += 1

    def __torch_function__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traits = TRAITS.get(op) or traits_of(op)
        try:
            if not kwargs and traits.simple:
                out = op(*args)
            elif traits.simple and "out" not in kwargs and "inplace" not in kwargs:
                out = op(*args, **kwargs)
            elif not kwargs and traits.only_writes_first and self._made(args[0]):
                return op(*args)
            else:
                out = self._with_effects(op, traits, args, kwargs or {})
        except Exception as error:
            tensors = [t for t in operands((args, kwargs), []) if not torch.nn.parameter.is_lazy(t)]
            self.failure = id(error), op, [tuple(t.shape) for t in tensors if not t.is_nested]
            raise
        if self._marks and isinstance(out, (Tensor, tuple, list)):
            policy.mark_new(self._tokens[0], out, operands((args, kwargs) if kwargs else args, []))
        return out

    def _with_effects(self, op: Op, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        if traits.higher_order:
            return _as_outside_vmap(op, args, kwargs)
        draws, targets = traits.draws(args, kwargs), traits.targets(args, kwargs)
        if policy.sets_up_lazy_module(targets):
            return op(*args, **kwargs)
        if self.together and traits.normalises(args, kwargs):
            self.recorder.fail(policy.needs_one_pass(_LOOP))
        if draws and self.randomness == "error":
            self.recorder.fail(randomness.forbidden(op))
        if draws and self.randomness == "same":
            self.rewind.note(self.device, kwargs)
        if traits.exposes:
            self._save_inputs(args[0])
        if refused := [t for t in targets if not self._may_write(t)]:
            return self._refuse(op, traits, (args, kwargs), refused)
        if draws and self._tape and (out := self._tape.replay_plain(self._index)) is not None:
            return next((t.copy_(out) for t in targets), out)
        out = op(*args, **kwargs)
        if draws and self.randomness == "same" and not self.rewind.repeats(op, out):
            self.recorder.fail(randomness.ragged_draw(op))
        return out

    def _made(self, target: Any) -> bool:
        """Whether an op of the loop made this tensor, which makes a write to it harmless."""
        made = type(target) is Tensor and policy.is_new(self._tokens[0], target)
        self._writes |= made
        return made

    def _may_write(self, target: Tensor) -> bool:
        self._writes = self._marks = True
        if any(policy.is_new(token, target) for token in self._tokens) or self._save_inputs(target):
            return True
        # `from_numpy` and the legacy constructors bypass the mode, so no mark proves nothing.
        if target in self._outside():
            return False
        if self._unknown is None:
            self._unknown = weakref.WeakKeyDictionary()
        key = policy.memory_key(target)
        if key is target:  # a sparse tensor
            return False
        if key not in self._unknown:
            self._unknown[key] = self._examples, key.clone()
        example, before = self._unknown[key]
        if example != self._examples:  # an earlier example wrote to it too, so it is shared
            key.copy_(before)
        return example == self._examples

    def _save_inputs(self, target: Tensor) -> bool:
        """Keep the values of this example's inputs in `target`'s memory. Are there any?"""
        key, leaves = policy.memory_key(target), _torch.pytree.tree_leaves(self._inputs)
        own = [x for x in leaves if isinstance(x, Tensor) and policy.memory_key(x) is key]
        if id(key) not in self._saved:
            self._saved.add(id(key))
            for x in own:
                with _autograd.where_made(x):  # undoing the write restores this history
                    self.overwritten.append((x, x.clone()))
        return bool(own)

    def _refuse(self, op: Op, traits: Traits, call: Any, refused: list[Tensor]) -> Any:
        """The call will end in an error. Until then, the write goes to a copy."""
        if self.together and policy.is_statistic(op, refused[0]):
            self.recorder.fail(policy.needs_one_pass(_LOOP))
        error = self.recorder.fail(policy.shared_write(op, refused[0], user_line()))
        self._skipped += 1
        if self._skipped > MOST_SKIPPED:
            raise error
        copies = {id(t): t.detach().clone() for t in refused}
        args, kwargs = map_operands(lambda t: copies.get(id(t), t), call)
        originals = {id(copies[id(t)]): t for t in refused}
        return map_operands(lambda t: originals.get(id(t), t), op(*args, **kwargs))

    def overwrite(self, target: Tensor, value: Tensor) -> bool:
        """Write to an input in a way that `undo` can take back, unless autograd may object."""
        if policy.autograd_may_refuse(target):
            return False
        self._save_inputs(target)
        with _autograd.where_made(value):
            target.copy_(value)
        return True

    def keep_statistics(self, *buffers: Tensor | None) -> None:
        """Call before a BatchNorm updates these for the whole batch."""
        kept = [(t, t.clone()) for t in buffers if t is not None]
        self.statistics = (self.statistics or []) + kept

    def undo(self, keep: int = 0) -> None:
        """Take back the writes to statistics, and those to inputs but for the first `keep`."""
        _restore(self.overwritten, keep)
        _restore(self.statistics or [], 0)
        self.statistics = None


def _restore(saved: list[tuple[Tensor, Tensor]], keep: int) -> None:
    while len(saved) > keep:
        target, before = saved[-1]
        recorded = target.grad_fn is not None and torch.is_grad_enabled()
        if target.shape == before.shape and (recorded or not target.equal(before)):
            with torch.set_grad_enabled(recorded):  # this takes back the history too
                target.copy_(before)
        saved.pop()


def _as_outside_vmap(op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
    """Within a call `torch.compile` does nothing, but a higher-order op depends on it."""
    call, THREAD.call = THREAD.call, None
    try:
        return _autograd.call_higher_order(op, args, kwargs)
    finally:
        THREAD.call = call
