"""One op in a pass: what it may do, and how its result is computed and relates to its operands."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nestvmap import fallback
from nestvmap._compat import _torch
from nestvmap.batching import randomness
from nestvmap.batching.batch import Batch
from nestvmap.batching.memory import alias, policy
from nestvmap.batching.memory.results import give_aliasing
from nestvmap.batching.reasons import LoopOnly, NotCompiled
from nestvmap.batching.registry import RULES, Op, Rule, name_of
from nestvmap.batching.signals import Decline, Rerun, Stop
from nestvmap.batching.size import NUMBERS, Size
from nestvmap.batching.state import OP, THREAD, USER, Fact, Pass, outlived
from nestvmap.batching.tensor import (
    BATCHED,
    BatchedNested,
    form_of,
    is_batched,
    map_operands,
    operands,
)
from nestvmap.batching.traits import FINDS, TRAITS, Traits, traits_of
from nestvmap.interpreter import aten, ladder, plans
from nestvmap.interpreter.context import Context
from nestvmap.interpreter.inplace import write_op
from nestvmap.report import Event, Recorder, user_line


class Mode(TorchFunctionMode):
    def __init__(self, run: Any) -> None:
        self.run = run

    def __torch_function__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = self.run
        if args and run.phase is USER:
            x = args[0]
            key = op, len(args), x.form or form_of(x) if type(x) is BatchedNested else None
            for shortcut in plans.RECENT.get(key, ()):
                if (out := shortcut(run, args, kwargs, True)) is not None:
                    return (
                        run.checked(op, args, kwargs or {}, out)
                        if plans.CHECKING and plans.may_repeat()
                        else out
                    )
        if type(op) in aten.KINDS and run.phase is USER:
            with self:
                if (out := aten.call(op, args, kwargs or {})) is not NotImplemented:
                    return out
        if run.phase is USER:
            return run.user_op(op, args, kwargs or {})
        if run.phase is OP:
            return run.dispatch(op, args, kwargs or {})
        return op(*args, **kwargs or {})


class Dispatcher(Pass):
    """A pass that can run ops. Under torch.compile this is all there is; `Run` adds narrowing."""

    def __init__(
        self,
        batch: Batch,
        randomness: str,
        recorder: Recorder,
        rewind: randomness.Rewind,
        budget: int = 0,
    ) -> None:
        super().__init__(batch, randomness, budget)
        self.recorder, self.rewind = recorder, rewind
        self.mode, self.context = Mode(self), Context.now()
        self.event: Event | None = None  # for `explain`: of the last op, if it fell back
        self.way = "rule"  # and how it ran

    def expect(self, context: Context) -> Context:
        """Take ops in this autograd context from here on. Returns the one to come back to."""
        before, self.context = self.context, context
        return before

    def close(self) -> None:
        super().close()
        del self.mode

    def fail(self, error: Exception) -> None:
        """The call ends with this error, once the function has finished."""
        if self.traced:
            self.abort(Stop(error))
        self.recorder.fail(error)

    def own(self, x: Any) -> Any:
        """An operand as this pass's ops take it, with every write and narrowing so far applied."""
        if is_batched(x) and x.run is not self:
            raise outlived("tensor" if type(x) is BatchedNested else "size")
        return x.canonical if type(x) is Size and x.canonical is not None else alias.latest(self, x)

    def claim(self, target: Tensor) -> bool:
        """Whether a pass around this one made `target`, and has now given it a twin."""
        return False

    def varies(self, x: Any) -> bool:
        return is_batched(x)

    def dispatch(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an op as the user wrote it: bring its operands up to date, and note what aliases."""
        if self.ledger.has_twins:
            args, kwargs = map_operands(self.own, (args, kwargs))
        traits, found = TRAITS.get(op) or traits_of(op), operands(args, [])
        if kwargs:
            operands(kwargs.values(), found)
        varies = foreign = False
        for x in found:
            if type(x) is BatchedNested:
                if x.run is not self:
                    return self.dispatch(op, *map_operands(self.own, (args, kwargs)))
                if x.memory is not None and x.seen != x.memory.version:
                    alias.latest(self, x)
                varies = True
            elif type(x) in NUMBERS:
                if x.canonical is not None or x.run is not self:
                    return self.dispatch(op, *map_operands(self.own, (args, kwargs)))
                varies = True
            else:
                self.ledger.shared.add(x)
                foreign = foreign or type(x) not in _torch.ORDINARY
        if traits.metadata:
            return op(found[0].packed) if varies else op(*args, **kwargs)
        if not self.depth:
            self.check_context(varies)
        if varies and foreign:  # it may override the op, and would see all examples as one
            self.abort(Rerun(LoopOnly.SUBCLASS, name_of(op)))
        if varies and traits.needs_real:
            self.abort(Rerun(LoopOnly.REAL_TENSOR, name_of(op)))
        if traits.custom and not varies and torch.is_grad_enabled():  # noqa: SIM102
            if any(x.requires_grad for x in found):
                self.abort(Rerun(LoopOnly.OWN_BACKWARD, name_of(op)))
        if traits.has_effects(args, kwargs):
            return self._with_effects(op, traits, (args, kwargs), found, varies)
        return self._pure(op, (args, kwargs), found, varies)

    def _pure(
        self, op: Op, call: fallback.Call, found: list[Any], varies: bool, draws: bool = False
    ) -> Any:
        if not varies:
            out = op(*call[0], **call[1])
            if op not in FINDS:
                policy.mark_new(self.ledger.token, out, found)
            return out
        out, rule = self.climb(op, call[0], call[1], draws)
        return give_aliasing(self, op, rule, call, found, out)

    def _with_effects(
        self, op: Op, traits: Traits, call: fallback.Call, found: list[Any], varies: bool
    ) -> Any:
        if traits.higher_order:  # its functions may close over per-example values
            self.abort(Rerun(LoopOnly.REAL_TENSOR, name_of(op)))
        if traits.autograd:
            self.abort(Rerun(LoopOnly.AUTOGRAD_GRAPH, name_of(op)))
        if traits.exposes:
            alias.expose(self, found[0])
        draws, targets = traits.draws(*call), traits.targets(*call)
        if not varies and policy.sets_up_lazy_module(targets):
            self.note(Fact.DREW)
            return op(*call[0], **call[1])
        if any(type(t) is not BatchedNested and self.claim(t) for t in targets):
            return self.dispatch(op, *call)
        varies = (draws and self._allow_draw(op, call[1], found)) or varies
        streams = THREAD.streams if draws and not self.traced else None
        position = streams and streams.position
        try:
            if targets:
                out = write_op(self, op, traits, call, targets, varies, draws)
            else:
                out = self._pure(op, call, found, varies, draws)
        except BaseException:
            if streams is not None:  # the op is tried again, for fewer examples
                streams.position = position
            raise
        if draws and self.randomness == "same" and not self.rewind.repeats(op, out):
            self.fail(randomness.ragged_draw(op))
        return out

    def check_context(self, varies: bool) -> None:
        """Leave the batch where autograd would otherwise see it as one example."""
        if (
            not _torch.forward_grad_enabled()
            and self.context.watches_functions
            and not torch.is_inference_mode_enabled()
        ):
            self.abort(Rerun(LoopOnly.OWN_BACKWARD, "an autograd.Function", spoils=True))
        if (hook := _torch.saved_tensor_hook()) is not self.context.hook and not self._follows(
            hook
        ):
            self.abort(Rerun(LoopOnly.SAVED_TENSOR_HOOK, spoils=True))
        if not self.context.may_record and self.context.outermost and torch.is_grad_enabled():
            self.start_recording()
        if varies and _torch.functorch_level() != self.context.level:
            self.abort(Rerun(LoopOnly.TRANSFORM, "this torch.func transform", spoils=True))

    def start_recording(self) -> None:
        """The function has turned gradients on, in a pass that began without."""
        self.abort(Rerun(LoopOnly.GRADIENTS_ON))

    def _follows(self, hook: Any) -> bool:
        """Whether this is the hook of a checkpoint that wakes the pass, and is not selective."""
        plain = _torch.dispatch_modes() == self.context.dispatch_modes
        return Fact.CHECKPOINTS in self.seen and _torch.is_checkpoint_hook(hook) and plain

    def _allow_draw(self, op: Op, kwargs: dict[str, Any], found: list[Any]) -> bool:
        """Apply `randomness`. Returns whether each example draws for itself."""
        self.note(Fact.DREW)
        if self.randomness == "error":
            self.fail(randomness.forbidden(op))
        if self.randomness != "same":
            return True
        if any(type(x) is Size or (type(x) is BatchedNested and x.axes) for x in found):
            self.fail(randomness.ragged_draw(op))
        if not self.traced:
            self.rewind.note(self.device, kwargs)
        return False

    def compute(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        traits: Traits = TRAITS.get(op) or traits_of(op)
        if not traits.simple or traits.metadata or traits.needs_real:
            return self.dispatch(op, args, kwargs)
        if BATCHED.isdisjoint(map(type, operands((args, kwargs), []))):
            return op(*args, **kwargs)
        return self.climb(op, args, kwargs)[0]

    def climb(
        self,
        op: Op,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        draws: bool = False,
        pure: Op | None = None,
    ) -> tuple[Any, Rule | None]:
        self.ops += not self.depth
        rule = RULES.get(op)
        key = rule and rule.plans and not (draws or self.traced) and plans.key_of(op, args, kwargs)
        if key and not plans.CHECKING and (out := plans.reuse(self, key, args, kwargs)) is not None:
            self.way = "rule"
            return out, rule
        job = ladder.Job(self, op, (args, kwargs), draws, pure or op)
        self.depth += 1
        try:
            out = self._or_fall_back(job)
            if self.signal is not None:  # something swallowed it, so `out` means nothing
                raise self.signal
            if self.crashes and self.depth == 1:  # the op has a result, so they were at fault
                for crashed, error in self.crashes:
                    self.recorder.rule_failed(name_of(crashed), error, user_line())
        finally:
            self.depth -= 1
            if not self.depth:
                self.way = job.way
                self.crashes.clear()
        if key and rule and not job.declined:
            self._learn(key, rule, job.call, out)
        return out, job.rule

    def _learn(self, key: Any, rule: Rule, call: fallback.Call, out: Any) -> None:
        if not (plans.CHECKING and plans.may_repeat()):
            return plans.learn(key, rule, call, out)
        weights = self.weights
        if (reused := plans.reuse(self, key, *call)) is None:
            plans.learn(key, rule, call, out)
            reused = plans.reuse(self, key, *call)
        self.weights = weights
        if reused is not None:
            self.compare(key[0], reused, out, None)

    def compare(self, op: Op, reused: Any, own: Any, found: list[Any] | None) -> None:
        """Report a bug if a shortcut's result is unlike the rule's own."""
        with _torch.no_torch_function():
            if unlike := plans.differences(reused, own, found):
                error = AssertionError(f"its plan gives another result: {', '.join(unlike)}")
                self.recorder.rule_failed(name_of(op), error, user_line())

    def _or_fall_back(self, job: ladder.Job) -> Any:
        try:
            return ladder.climb(job)
        except Decline as declined:
            name = name_of(job.op)
            if self.depth > 1:  # within a rule: the op that the user called falls back instead
                raise type(declined)(f"{name}: {job.reason}") from None
        if self.traced:
            self.abort(Rerun(NotCompiled.FALLBACK, f"{name} needs the fallback: {job.reason}"))
        out = fallback.unbind_compute_rebind(self, job.pure, job.call, job.draws)
        job.rule, job.way = None, "fallback"
        self.event = self.recorder.fell_back(name, job.reason, user_line())
        return out
