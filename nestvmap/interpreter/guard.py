"""Ops on one example's plain tensors, with the promises of a pass about writes and draws."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nestvmap._compat import _autograd, _torch
from nestvmap.batching import randomness
from nestvmap.batching.batch import Batch
from nestvmap.batching.memory import alias, policy
from nestvmap.batching.registry import Op
from nestvmap.batching.signals import Signal
from nestvmap.batching.state import THREAD
from nestvmap.batching.tensor import dense, is_batched, map_operands, operands, to_batch
from nestvmap.batching.traits import TRAITS, Traits, traits_of
from nestvmap.interpreter.context import Context
from nestvmap.interpreter.dispatch import Dispatcher
from nestvmap.report import Recorder, user_line


class Earlier(NamedTuple):
    """How a tensor stood before a write."""

    target: Tensor
    memory: Tensor  # which stays, even if the target is given other `data`
    values: Tensor
    version: int
    grad: Tensor | None

    @staticmethod
    def of(target: Tensor) -> Earlier:
        with _torch.no_torch_function(), _autograd.where_made(target):
            return Earlier(
                target,
                target.detach(),
                target.clone(),
                _torch.version_of(target),
                target.grad if target.is_leaf else None,
            )

    def differs(self) -> bool:
        """NumPy's writes leave the version as it was."""
        with _torch.no_torch_function():
            return _torch.version_of(self.target) != self.version or not self.target.equal(
                self.values
            )

    def restore(self) -> None:
        target, memory, values, _, grad = self
        with _torch.no_torch_function():
            if (
                _torch.storage_of(target) is not _torch.storage_of(memory)
                or target.shape != memory.shape
            ):
                target.data = memory
            if target.is_leaf and target.grad is not grad:
                target.grad = grad
            recorded = target.grad_fn is not None and torch.is_grad_enabled()
            if recorded or target.layout != torch.strided or not target.equal(values):
                with torch.set_grad_enabled(recorded):  # this takes back the history too
                    target.copy_(values)


def undo(log: list[Earlier], keep: int = 0) -> None:
    while len(log) > keep:
        log[-1].restore()
        log.pop()


class Guard(TorchFunctionMode):
    """Watches the first example of a pass that has become plain, and a few in the loop."""

    def __init__(
        self,
        device: torch.device,
        draws: str,
        recorder: Recorder,
        together: bool,
        watch: Any,
        vmap: Callable[..., Any],
    ) -> None:
        """`together` is `batch_norm="batch"`. `watch` is the call's.

        `vmap(f, *batches)` is a call of its own, for a backward pass.
        """
        self.device, self.randomness, self.recorder = device, draws, recorder
        self.together, self.watch, self.vmap = together, watch, vmap
        self.rewind, self._context = randomness.Rewind(draws), Context.now()
        self.inputs: list[Earlier] = []  # the writes of the call to examples' own tensors
        self.shared: list[Earlier] = []  # those of this pass or example to other old tensors
        self.statistics: list[Earlier] = []  # those of a BatchNorm over the whole batch
        self.retries = False  # a pass that runs out of memory starts again with fewer examples
        self.normalised = False  # there has been such a BatchNorm
        self.paused = False  # an inner vmap is running as a call of its own
        self.failure: tuple[int, Op, list[Any]] | None = None  # an exception's id, op and shapes

    def begin(self, index: int, inputs: Sequence[Tensor], tokens: Sequence[object] = ()) -> None:
        """Start on example `index`. `tokens` mark what passes have already made for it."""
        self.index, self._inputs = index, inputs
        self._tokens = object(), *tokens
        self._saved: dict[int, Any] = {}
        self.failure, self.differentiated = None, False  # the latter by `backward` or a hook

    def __torch_function__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.paused:
            return op(*args, **kwargs or {})
        traits, kwargs = TRAITS.get(op) or traits_of(op), kwargs or {}
        try:
            if traits.simple and "out" not in kwargs and "inplace" not in kwargs:
                out = op(*args, **kwargs)
            else:
                out = self._with_effects(op, traits, args, kwargs)
        except Exception as error:
            tensors = [t for t in operands((args, kwargs), []) if not torch.nn.parameter.is_lazy(t)]
            self.failure = id(error), op, [tuple(t.shape) for t in tensors if not t.is_nested]
            raise
        if isinstance(out, (Tensor, tuple, list)) and not traits.finds:
            policy.mark_new(self._tokens[0], out, operands((args, kwargs) if kwargs else args, []))
        return out

    def _with_effects(self, op: Op, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        self.differentiated |= traits.autograd
        if traits.higher_order:
            return _as_outside_vmap(op, args, kwargs)
        draws, targets = traits.draws(args, kwargs), traits.targets(args, kwargs)
        if policy.sets_up_lazy_module(targets):
            return op(*args, **kwargs)
        normalises = traits.normalises(args, kwargs)
        if self.together and normalises:
            self.recorder.fail(
                policy.needs_one_pass("the function has to run one example at a time")
            )
        if draws and self.randomness == "error":
            self.recorder.fail(randomness.forbidden(op))
        if draws and self.randomness == "same":
            self.rewind.note(self.device, kwargs)
        if traits.exposes and not (self._is_new(args[0]) or self._save_inputs(args[0])):
            self.watch.add("a shared tensor's memory", alias.as_array(args[0]))
        for target in targets:
            self._before_write(op, target, normalises)
        if draws and self.randomness == "different" and self._owes_draw(args, kwargs):
            return self._as_in_a_pass(op, (args, kwargs), targets)
        out = op(*args, **kwargs)
        if draws and self.randomness == "same" and not self.rewind.repeats(op, out):
            self.recorder.fail(randomness.ragged_draw(op))
        return out

    def _owes_draw(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Code that runs again in a backward pass, or under a transform, draws for itself."""
        now, then = Context.now(), self._context
        if (now.level, now.hook, now.watches_functions) != (
            then.level,
            then.hook,
            then.watches_functions,
        ):
            return False
        found = operands((args, kwargs), [])
        device = found[0].device if found else kwargs.get("device") or torch.get_default_device()
        ordinary = all(type(x) in _torch.ORDINARY and x.layout == torch.strided for x in found)
        streams, generator = THREAD.streams, kwargs.get("generator")
        return ordinary and streams.owe(self.index, torch.device(device), generator)

    def _as_in_a_pass(self, op: Op, call: Any, targets: list[Tensor]) -> Any:
        """Draw in a pass of this one example and this one op."""
        batch = Batch(1, self.device, range(self.index, self.index + 1))
        run = Dispatcher(batch, self.randomness, Recorder("allow", "allow"), self.rewind)
        outer, THREAD.run, position = THREAD.run, run, THREAD.streams.position
        try:
            with _torch.no_torch_function():
                own = {id(t): dense(run, t[None].clone()) for t in targets}
                args, kwargs = map_operands(lambda x: own.get(id(x), x), call)
            with run.mode:
                out = op(*args, **kwargs)
            out = map_operands(lambda y: to_batch(y)[0].clone() if is_batched(y) else y, out)
        except Signal:  # it is a bad call, or one that no batch can stand in for
            THREAD.streams.position = position
            return op(*call[0], **call[1])
        finally:
            THREAD.run = outer
            run.close()
        for t in targets:  # the ops of `nn.init` turn gradients off for themselves
            with torch.set_grad_enabled(
                torch.is_grad_enabled() and not (t.is_leaf and t.requires_grad)
            ):
                return t.copy_(out)
        return out

    def _is_new(self, plain: Tensor) -> bool:
        return any(policy.is_new(token, plain) for token in self._tokens)

    def _before_write(self, op: Op, target: Tensor, normalises: bool) -> None:
        if self._is_new(target) or self._save_inputs(target):
            return
        if id(target) in self._saved:
            return
        self._saved[id(target)] = target
        self.shared.append(Earlier.of(target))
        # `from_numpy` and the legacy constructors bypass the mode, so no mark proves nothing.
        if (normalises or self.recorder.fallback == "error") and target in self.watch.tensors():
            self.recorder.fail(
                policy.shared_write(op, target, user_line()), first=not self.together
            )

    def _save_inputs(self, target: Tensor) -> bool:
        """Keep the values of this example's inputs in `target`'s memory. Are there any?"""
        key = policy.memory_key(target)
        own = [x for x in self._inputs if policy.memory_key(x) is key]
        if own and id(key) not in self._saved:
            self._saved[id(key)] = key
            self.inputs += map(Earlier.of, own)
        return bool(own)

    @contextlib.contextmanager
    def pause(self, watching: bool) -> Iterator[None]:
        """Let the ops of an inner call through, which may draw, and write to the inputs."""
        if self.randomness == "same":
            self.rewind.note(self.device, {})
        before = list(map(Earlier.of, self._inputs)) if watching else []
        try:
            self.paused = True
            yield
        finally:
            self.paused = False
            self.inputs += filter(Earlier.differs, before)

    def overwrite(self, target: Tensor, value: Tensor) -> bool:
        """Write to an input in a way that can be taken back, unless autograd may object."""
        if policy.autograd_may_refuse(target):
            return False
        self._save_inputs(target)
        with _autograd.where_made(value):
            target.copy_(value)
        return True

    def keep_statistics(self, *buffers: Tensor | None) -> None:
        """Call before a BatchNorm updates these for the whole batch."""
        self.statistics += [Earlier.of(t) for t in buffers if t is not None]
        self.normalised = True

    def written(self, start: int) -> list[Tensor]:
        """The inputs from this place in the log on that have been changed, and not only exposed."""
        return [earlier.target for earlier in self.inputs[start:] if earlier.differs()]

    def take_back(self, inputs: int = 0) -> None:
        """Undo the writes, but for this many to inputs."""
        undo(self.shared)
        undo(self.statistics)
        undo(self.inputs, inputs)
        self.normalised = False


def _as_outside_vmap(op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
    """Within a call `torch.compile` does nothing, but a higher-order op depends on it."""
    call, THREAD.call = THREAD.call, None
    try:
        return _autograd.call_higher_order(op, args, kwargs)
    finally:
        THREAD.call = call
