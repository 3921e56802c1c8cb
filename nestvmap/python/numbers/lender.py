"""Per-example numbers where Python expects real ones, for the length of one pass.

Such a number is only lent. If the function computes more with it than a batch saves, or could tell
it from a real one, the batch splits after all, and the function gets real numbers from then on.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor

from nestvmap._compat import _symbols, _torch
from nestvmap.batching import arithmetic
from nestvmap.batching.number import PYTHON, Flag
from nestvmap.batching.reasons import Divergence, LoopOnly
from nestvmap.batching.signals import Rerun, Split
from nestvmap.batching.size import NUMBERS
from nestvmap.batching.state import PAUSED, THREAD, Fact, Pass
from nestvmap.python.bytecode import flow_of
from nestvmap.python.numbers import guards, shadows, sites, text  # noqa: F401
from nestvmap.python.numbers.sites import takes_numbers
from nestvmap.python.numbers.survey import Load, Survey, gets_twin
from nestvmap.python.numbers.twins import TWINS, broadcast_shapes

# One step of arithmetic on per-example numbers costs about as much as this many small plain ops.
STEP_COST = 8
FREE_STEPS = 100
_OTHER = Load.OTHER


def _bypass() -> Rerun:
    return Rerun(LoopOnly.BYPASS, "size")


class Lender:
    def __init__(self, run: Any, survey: Survey, inputs: dict[int, tuple[Any, Any]]) -> None:
        """`inputs` has, by id, each stand-in for an item with the examples' own objects."""
        self.run, self.survey, self.inputs = run, survey, inputs
        self.outer = PYTHON.lender  # of the vmap around this one
        _symbols.patch_broadcast_shapes(broadcast_shapes)
        self.lent = False
        self.steps = 0
        self._exact = self.survey.exact and not run.traced
        self._learnt = self._watching = False
        self._unhook: Callable[[], Any] = tuple

    def call(self, function: Callable[[], Any]) -> Any:
        """Serve a pass of the function, and learn from how it ends."""
        survey, run = self.survey, self.run
        try:
            return self.serve(function)
        except Exception as error:
            survey.exact |= guards.is_refusal(error)
            raise
        finally:
            self.inputs = {}
            survey.watches = self._learnt and self._watching  # until a pass runs no new code
            if not run.traced:
                survey.exact |= run.spoiled is not None and str(run.spoiled) == str(_bypass())
                keyed = getattr(run.cause, "reason", None) is LoopOnly.SIZE_AS_KEY
                survey.refused |= self.lent and keyed

    def serve(self, function: Callable[[], Any]) -> Any:
        """Run code with the shadows in place. A checkpoint needs that again in backward."""
        outer = PYTHON.lender, PYTHON.exact, shadows.HERE.finds
        user = object() if PYTHON.lender is self else self

        def end() -> None:
            PYTHON.lender, PYTHON.exact, shadows.HERE.finds = outer
            if user is self:
                self._unhook()
            shadows.remove(user)

        try:
            PYTHON.lender, PYTHON.exact, shadows.HERE.finds = self, self._exact, self._finds
            shadows.add(user, self.survey.shadows.values())
            if self.survey.watches and not getattr(self.run, "repeating", False):
                self._watch()
            out = function()
            end()
        except BaseException:
            end()  # perhaps again, if that is where Ctrl-C has landed
            raise
        return out

    def _shadow(self) -> None:
        PYTHON.exact = self._exact = self.survey.exact and not self.run.traced
        shadows.add(self, self.survey.shadows.values())

    def _watch(self) -> None:
        """Learn of each code as it is called, through a hook that no other tool needs."""
        if self._watching:
            return
        outer, passed_over = sys.getprofile(), set[int]()
        shares = outer is None or type(outer) in (types.FunctionType, types.MethodType)
        if not shares and sys.gettrace() is not None:
            self.survey.learn_all()
            return self._shadow()
        get, put = (sys.getprofile, sys.setprofile) if shares else (sys.gettrace, sys.settrace)
        before: Any = get()

        def hook(frame: types.FrameType, event: str, arg: Any) -> None:
            if event == "call" and id(frame.f_globals) not in passed_over:
                if not takes_numbers(frame.f_globals):
                    passed_over.add(id(frame.f_globals))
                elif THREAD.run is not None and not self.in_op(THREAD.run):
                    self._learn(frame)
            if before is not None:
                before(frame, event, arg)

        self._watching = True
        self._unhook = lambda: get() is hook and put(before)
        put(hook)

    def _learn(self, frame: types.FrameType) -> None:
        if self.survey.learn(frame.f_code, frame.f_globals):
            self._learnt = True
            self._shadow()

    def _finds(self, name: str) -> bool:
        """Whether the frame that looks up this name gets its shadow."""
        load = self.survey.load(sys._getframe(1), name)
        if load is _OTHER or (run := THREAD.run) is None or self.in_op(run):
            return False
        if load is Load.CALL:
            return True
        if run.traced:
            return False
        error, has_numbers = sys.exception(), self.run.batch.numbers and not PYTHON.exact
        doubt = has_numbers and (load is Load.BLIND or guards.may_be_refusal(error))
        if doubt or load is Load.UNKNOWN or guards.is_refusal(error):
            self.run.spoil(_bypass())
        return False

    def flag(self, flag: Flag) -> Any:
        """A bool that differs between examples, or a real one where it might meet `is True`."""
        frame: Any = sys._getframe(1)
        while frame.f_globals is vars(arithmetic):
            frame = frame.f_back
        kept = not self.survey.compares or self.run.repeating or sites.keeps_disguise(frame)
        return flag if kept else flag.item(Divergence.SIZE_CONDITION)

    def may_read_error(self) -> bool:
        """Whether the user's code could see the message of an error that an op raises now."""
        return sites.may_read_error(sites.caller())

    def in_op(self, run: Pass) -> bool:
        return run.busy or run.phase is PAUSED  # a backward pass, which may load a kernel

    def may_lend(self, run: Pass) -> bool:
        """With `split="error"` there is no budget, and no other way to go on."""
        refused = self.survey.refused and self.run.budget
        return not (refused or run.plain or PYTHON.exact or self._in_checkpoint())

    def _in_checkpoint(self) -> bool:
        """Its code runs again in the backward pass, where the batch cannot split."""
        run = self.run
        return Fact.CHECKPOINTS in run.seen and (
            run.repeating or _torch.saved_tensor_hook() is not run.context.hook
        )

    def lends(self, run: Pass) -> bool:
        """The same, for a tensor's own method."""
        return self.may_lend(run) and takes_numbers(sites.caller().f_globals)

    def lend(self, x: Any) -> Any:
        self.lent |= type(x) in NUMBERS or type(x) is tuple
        return x

    def overspends(self, run: Pass) -> bool:
        """Count a step of the user's arithmetic, and say whether real numbers would be faster."""
        if not (self.lent and self.run.budget) or self._in_checkpoint():
            return False
        self.steps += 1
        if self.steps <= FREE_STEPS + max(run.ops, self.run.ops) * max(run.count / STEP_COST, 2):
            return False
        self.survey.refused = True
        return True

    def meet(self, run: Pass, values: Tensor) -> None:
        """Python needs one of these values. If a twin would not, learn that for the other examples.

        It is too late for this call, so the first example goes on alone and shows which other code
        the function runs.
        """
        frame, survey = sites.caller(), self.survey
        code, scope = frame.f_code, frame.f_globals
        known = survey.lends and (id(code), id(scope)) in survey.known
        if known or not (takes_numbers(scope) and self.may_lend(run)):
            return
        flow = flow_of(code)
        path = flow.callee(flow.at(frame))
        if id(function := flow.value(path, frame)) not in TWINS or (values == values[0]).all():
            return
        if path is None or not gets_twin(flow, path.root, frame):
            return
        survey.lend()
        outer: Any = frame
        while outer is not None and not sites.is_entry(outer):
            survey.learn(outer.f_code, outer.f_globals)
            outer = outer.f_back
        self._watch()
        self._shadow()
        name = f"{function.__name__}()"
        run.leave_batch(Split(Divergence.PYTHON_RESULT, range(run.count), name, once=True))
