"""Where each op goes during a pass: our rule, else torch's rule, else the fallback."""

from __future__ import annotations

import time
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from nestvmap import fallback
from nestvmap._compat import _torch
from nestvmap.batching import autocast, randomness, rules, scalars  # noqa: F401
from nestvmap.batching.memory import alias
from nestvmap.batching.memory.results import attach_borrowed, settle_memory
from nestvmap.batching.registry import RULES, Alias, Op, Rule, name_of
from nestvmap.batching.signals import Decline, Rerun, Signal, Stop, Unmet
from nestvmap.batching.size import NUMBERS, Size
from nestvmap.batching.state import Pass, outlived
from nestvmap.batching.tensor import BATCHED, BatchedNested, is_batched, map_operands, operands
from nestvmap.batching.traits import TRAITS, Traits, traits_of
from nestvmap.errors import FallbackError
from nestvmap.interpreter.inplace import write_op
from nestvmap.interpreter.tape import Tape
from nestvmap.report import Event, Recorder, user_line

# NumPy's spellings, which torch's argument parser accepts too.
KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


class Mode(TorchFunctionMode):
    def __init__(self, run: Run) -> None:
        self.run = run

    def __torch_function__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = self.run
        if run.paused:
            return op(*args, **kwargs or {})
        if run.recorder.timed and not run.depth:
            return run.timed(op, args, kwargs or {})
        return run.dispatch(op, args, kwargs or {})


class Run(Pass):
    """A pass, with the dispatcher."""

    def __init__(
        self,
        count: int,
        device: torch.device,
        randomness: str,
        recorder: Recorder,
        rewind: randomness.Rewind,
        traced: bool = False,
    ) -> None:
        super().__init__(count, device, randomness, traced)
        self.recorder, self.rewind = recorder, rewind
        self.mode = Mode(self)
        self.ops = 0
        self.drew, self.tape = False, Tape()
        self.event: Event | None = None
        # The autograd context at the start. A change means that the function opened its own.
        self.level = self.first_level = _torch.functorch_level()
        self.grad_mode = torch.is_grad_enabled()
        self.hook = _torch.saved_tensor_hook()
        self.watches_functions = _torch.forward_grad_enabled() or self.grad_mode

    def close(self) -> None:
        super().close()
        del self.mode, self.tape

    def abort(self, signal: Signal) -> NoReturn:
        signal.line = user_line()
        super().abort(signal)

    def apply(self, function: Op, *args: Any) -> Any:
        """`function(self, *args)`, unseen by the mode. A tracer has the same method."""
        if not self.alive:
            raise outlived("function")
        with _torch.no_torch_function():
            return function(self, *args)

    def varies(self, x: Any) -> bool:
        return is_batched(x)

    def timed(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.event, before, start = None, self.ops, time.perf_counter()
        out = self.dispatch(op, args, kwargs)
        seconds = time.perf_counter() - start
        if self.ops > before:
            event = self.event or self.recorder.record("rule", name_of(op), user_line())
            event.seconds += seconds
        return out

    def dispatch(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an op as the user wrote it: bring its operands up to date, and note what aliases."""
        traits = TRAITS.get(op) or traits_of(op)
        if self.widened:
            args, kwargs = map_operands(lambda x: alias.latest(self, x), (args, kwargs))
        found = operands(args, [])
        if kwargs:
            operands(kwargs.values(), found)
        varies = foreign = False
        for x in found:
            if type(x) is BatchedNested:
                if x.run is not self:
                    raise outlived("tensor")
                if x.memory is not None:
                    alias.latest(self, x)
                varies = True
            elif type(x) in NUMBERS:
                varies = True
            else:
                self.shared.add(x)
                foreign = foreign or type(x) not in _torch.ORDINARY
        if traits.metadata:
            return op(found[0].packed) if varies else op(*args, **kwargs)
        if not self.depth:
            self.check_context(varies)
        if varies and foreign:  # it may override the op, and would see all examples as one
            self.abort(Rerun(f"{name_of(op)} is given a tensor subclass"))
        if varies and traits.needs_real:
            self.abort(Rerun(f"{name_of(op)} needs a real tensor"))
        if traits.custom and not varies and torch.is_grad_enabled():  # noqa: SIM102
            if any(x.requires_grad for x in found):
                self.abort(Rerun(f"{name_of(op)} has its own backward for one example"))
        if not traits.simple or "out" in kwargs or "inplace" in kwargs:
            return self._with_effects(op, traits, (args, kwargs), found, varies)
        return self._pure(op, (args, kwargs), found, varies)

    def _pure(
        self, op: Op, call: fallback.Call, found: list[Any], varies: bool, draws: bool = False
    ) -> Any:
        if not varies:
            out = op(*call[0], **call[1])
            alias.mark_new(self.token, out, found)
            return out
        out, rule = self.batch(op, call[0], call[1], draws)
        return settle_memory(self, op, rule, call, found, out)

    def _with_effects(
        self, op: Op, traits: Traits, call: fallback.Call, found: list[Any], varies: bool
    ) -> Any:
        if traits.autograd:
            self.abort(Rerun(f"{name_of(op)} works on one example's autograd graph"))
        if traits.exposes:
            alias.expose(self, found[0])
        draws = traits.draws(*call)
        varies = (draws and self._allow_draw(op, call[1], found)) or varies
        if targets := traits.targets(*call):
            out = write_op(self, op, traits, call, targets, varies, draws)
        else:
            out = self._pure(op, call, found, varies, draws)
        if draws and self.randomness == "same" and not self.rewind.repeats(op, out):
            self.abort(Stop(randomness.ragged_draw(op)))
        return out

    def check_context(self, varies: bool) -> None:
        """Leave the batch where autograd would otherwise see it as one example."""
        if (
            not _torch.forward_grad_enabled()
            and self.watches_functions
            and not torch.is_inference_mode_enabled()
        ):
            self.abort(Rerun("an autograd.Function has its own backward for one example"))
        if _torch.saved_tensor_hook() is not self.hook:
            self.abort(Rerun("checkpointing or a saved-tensor hook runs after the call"))
        if not self.grad_mode and self.level == self.first_level and torch.is_grad_enabled():
            self.abort(Rerun("the function turns gradients on, and the call has them off"))
        if varies and _torch.functorch_level() != self.level:
            self.abort(Rerun("this torch.func transform is not batched inside vmap"))

    def _allow_draw(self, op: Op, kwargs: dict[str, Any], found: list[Any]) -> bool:
        """Apply `randomness`. Returns whether each example draws for itself."""
        self.drew = True
        if self.randomness == "error":
            self.abort(Stop(randomness.forbidden(op)))
        if self.randomness == "different":
            return True
        if any(type(x) is Size or (type(x) is BatchedNested and x.axes) for x in found):
            self.abort(Stop(randomness.ragged_draw(op)))
        if not self.traced:
            self.rewind.note(self.device, kwargs)
        return False

    def compute(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        traits: Traits = TRAITS.get(op) or traits_of(op)
        if not traits.simple or traits.metadata or traits.needs_real:
            return self.dispatch(op, args, kwargs)
        if BATCHED.isdisjoint(map(type, operands((args, kwargs), []))):
            return op(*args, **kwargs)
        return self.batch(op, args, kwargs)[0]

    def batch(
        self,
        op: Op,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        draws: bool = False,
        pure: Op | None = None,
    ) -> tuple[Any, Rule | None]:
        self.ops += not self.depth
        taped = draws and self.randomness == "different" and not (self.depth or self.traced)
        if taped and (before := self.tape.replay(self, op)) is not None:
            return before, None
        rule = None if draws and self.randomness == "same" else RULES.get(op)
        self.depth += 1
        try:
            if rule is None:
                out, rule = self._otherwise(None, op, pure or op, (args, kwargs), draws, None)
            else:
                try:
                    out = self._apply(rule, op, args, kwargs)
                except Exception as error:
                    call = args, kwargs
                    out, rule = self._otherwise(
                        rule, op, pure or op, call, draws, _unless_fatal(error)
                    )
        finally:
            self.depth -= 1
        if taped:
            self.tape.record(op, out, reusable=self.level == self.first_level)
        return out, rule

    def _otherwise(
        self, rule: Rule | None, op: Op, pure: Op, call: fallback.Call, draws: bool, failure: Any
    ) -> tuple[Any, Rule | None]:
        """An op without a rule, or whose rule has given up with `failure`."""
        reason = failure and _reason(failure)
        try:
            return self._settled(rule, op, pure, call, draws, failure)
        except Exception as error:
            kind = Unmet if isinstance(_unless_fatal(error), Unmet) else Decline
            reason = reason or _reason(error)
        if self.depth > 1:  # within a rule: the op that the user called falls back instead
            raise kind(f"{name_of(op)}: {reason}")
        if self.traced:
            self.abort(Rerun(f"{name_of(op)} needs the fallback: {reason}"))
        out = fallback.unbind_compute_rebind(self, pure, call, draws)
        try:
            self.event = self.recorder.fell_back(name_of(op), reason, user_line())
        except FallbackError as error:
            self.abort(Stop(error))
        return out, None

    def _apply(self, rule: Rule, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs and not kwargs.keys().isdisjoint(KEYWORDS):
            kwargs = {KEYWORDS.get(key, key): value for key, value in kwargs.items()}
        if rule.scalars:
            args, kwargs = scalars.parse(rule.scalars, args, kwargs)
        if _torch.any_autocast():
            return autocast.run_rule(rule.function, op, args, kwargs)
        return rule.function(*args, **kwargs)

    def _settled(
        self, rule: Rule | None, op: Op, pure: Op, call: fallback.Call, draws: bool, failure: Any
    ) -> tuple[Any, Rule | None]:
        """Try again with the sizes on which all examples agree as fixed ones."""
        given = operands(call, [])
        settled = map_operands(fallback.settle, call)
        if rule is not None and any(a is not b for a, b in zip(given, operands(settled, []))):
            try:
                return fallback.keep_ragged(self._apply(rule, op, *settled), given), rule
            except Exception as error:
                failure = _unless_fatal(error)
        if isinstance(failure, Unmet | RuntimeError | IndexError) and not self.traced:
            raise Unmet(_reason(failure))
        borrowed = fallback.borrow(self, pure, settled)
        if rule is not None and not (draws or self.traced):
            fallback.try_first(pure, settled)
        out = fallback.keep_ragged(borrowed, given)
        if self.depth > 1 or (rule is not None and rule.alias not in (Alias.FRESH, Alias.NEW)):
            return out, rule
        # The rule's word on aliasing is for the calls that it takes.
        return out, None if attach_borrowed(borrowed, settled, out, given) else rule


def _unless_fatal(error: Exception) -> Exception:
    if _torch.is_control_flow(error):
        raise error
    return error


def _reason(failure: Exception | None) -> str:
    text = str(failure).partition("\n")[0].rstrip(".")
    return text if isinstance(failure, Decline) else f"{type(failure).__name__}: {text}"
