"""Per-example numbers where Python expects real ones, for the length of one pass.

Such a number is only lent. If the function keeps it, or computes more with it than a batch saves,
the batch splits after all, and the function gets real numbers from then on.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import sys
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from nestvmap._compat import _symbols, _torch
from nestvmap.batching import arithmetic
from nestvmap.batching.memory import alias
from nestvmap.batching.number import PYTHON, Flag, Number, Real, held_by
from nestvmap.batching.reasons import Divergence, LoopOnly
from nestvmap.batching.signals import Rerun, Split
from nestvmap.batching.size import NUMBERS
from nestvmap.batching.state import THREAD, Fact, Pass
from nestvmap.batching.tensor import to_batch
from nestvmap.python.bytecode import flow_of
from nestvmap.python.numbers import guards, shadows, sites, text  # noqa: F401
from nestvmap.python.numbers.plans import Load, gets_twin, plan_for, takes_numbers
from nestvmap.python.numbers.twins import TWINS, broadcast_shapes
from nestvmap.python.state.reach import reachable
from nestvmap.report import user_line

# One step of arithmetic on per-example numbers costs about as much as this many small plain ops.
STEP_COST = 8
FREE_STEPS = 100
_OTHER = Load.OTHER


def _bypass() -> Rerun:
    return Rerun(LoopOnly.BYPASS, "size")


class Lender:
    def __init__(self, run: Any, f: Any) -> None:
        self.run, self.plan = run, plan_for(f)
        _symbols.patch_broadcast_shapes(broadcast_shapes)
        self.lent = False
        self.steps = 0
        self._exact = self.plan.exact and not run.traced
        self._learnt = self._watching = False
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Lender:
        try:
            self._stack.enter_context(self.in_place())
            if self.plan.watches:
                self._watch()
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        self._stack.close()
        plan, run = self.plan, self.run
        plan.watches = self._learnt and self._watching  # until a pass runs no new code
        if not run.traced:
            plan.exact |= guards.is_refusal(error) or str(run.spoiled) == str(_bypass())
            plan.refused |= self.lent and getattr(run.cause, "reason", None) is LoopOnly.SIZE_AS_KEY

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Serve this thread. A checkpoint that repeats some of the pass needs that again."""
        outer = PYTHON.lender, PYTHON.exact, shadows.HERE.finds
        user = object() if PYTHON.lender is self else self
        try:
            PYTHON.lender, PYTHON.exact, shadows.HERE.finds = self, self._exact, self._finds
            shadows.add(user, self.plan.shadows.values())
            yield
        finally:
            PYTHON.lender, PYTHON.exact, shadows.HERE.finds = outer
            shadows.remove(user)

    def _shadow(self) -> None:
        PYTHON.exact = self._exact = self.plan.exact and not self.run.traced
        shadows.add(self, self.plan.shadows.values())

    def _watch(self) -> None:
        """Learn of each code as it is called, through a hook that no other tool needs."""
        if self._watching:
            return
        outer, passed_over = sys.getprofile(), set[int]()
        shares = outer is None or type(outer) in (types.FunctionType, types.MethodType)
        if not shares and sys.gettrace() is not None:
            self.plan.learn_all()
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
        self._stack.callback(lambda: get() is hook and put(before))
        put(hook)

    def _learn(self, frame: types.FrameType) -> None:
        if self.plan.learn(frame.f_code, frame.f_globals):
            self._learnt = True
            self._shadow()

    def _finds(self, name: str) -> bool:
        """Whether the frame that looks up this name gets its shadow."""
        load = self.plan.load(sys._getframe(1), name)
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
        kept = not self.plan.compares or self.run.repeating or sites.keeps_disguise(frame)
        return flag if kept else flag.item(Divergence.SIZE_CONDITION)

    def in_op(self, run: Pass) -> bool:
        return run.busy

    def may_lend(self, run: Pass) -> bool:
        """With `split="error"` there is no budget, and no other way to go on."""
        refused = self.plan.refused and self.run.budget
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
        if not self.lent and (type(x) in NUMBERS or type(x) is tuple):
            self.lent, self._line = True, user_line()
        return x

    def overspends(self, run: Pass) -> bool:
        """Count a step of the user's arithmetic, and say whether real numbers would be faster."""
        if not (self.lent and self.run.budget) or self._in_checkpoint():
            return False
        self.steps += 1
        if self.steps <= FREE_STEPS + max(run.ops, self.run.ops) * max(run.count / STEP_COST, 2):
            return False
        self.plan.refused = True
        return True

    def meet(self, run: Pass, values: Tensor) -> None:
        """Python needs one of these values. If a twin would not, learn that for the other examples.

        It is too late for this call, so the first example goes on alone and shows which other code
        the function runs.
        """
        frame, plan = sites.caller(), self.plan
        code, scope = frame.f_code, frame.f_globals
        known = plan.lends and (id(code), id(scope)) in plan.known
        if known or not (takes_numbers(scope) and self.may_lend(run)):
            return
        flow = flow_of(code)
        path = flow.callee(flow.at(frame))
        if id(function := flow.value(path, frame)) not in TWINS or (values == values[0]).all():
            return
        if path is None or not gets_twin(flow, path.root, frame):
            return
        plan.lend()
        outer: Any = frame
        while outer is not None and not sites.is_entry(outer):
            plan.learn(outer.f_code, outer.f_globals)
            outer = outer.f_back
        self._watch()
        self._shadow()
        name = f"{function.__name__}()"
        run.leave_batch(Split(Divergence.PYTHON_RESULT, range(run.count), name, once=True))

    def recall(self) -> bool:
        """Call when the pass holds no more values. Returns whether the function has kept a number.

        That number becomes the first example's, and the other examples have to run again. So does
        a tensor that was made from numbers alone, which real ones would have left plain.
        """
        run = self.run
        if not (self.lent and (kept := self._kept())):
            return False
        self.plan.refused = True
        if run.count > 1:
            name = "item() or the like, which the function stores,"
            signal = Split(Divergence.PYTHON_RESULT, range(run.count), name)
            signal.line = self._line
            run.answer(signal)
        first = {}
        for x in kept:
            x.stays = True
            first[id(x)] = x.item() if type(x) in NUMBERS else run.apply(_first_example, x)
        run.batch.live_numbers()  # which empties the pass's cache
        _replace(kept, first, run.batch.numbers)
        return True

    def _kept(self) -> list[Any]:
        tensors, numbers = self.run.batch.live_tensors(), self.run.batch.live_numbers()
        caches = {cache for x in numbers for cache in x.caches}
        cached = {id(x) for cache in caches for x in held_by(cache)}
        found = [x for x in numbers if not x.caches] + [x for x in tensors if x.from_numbers]
        found = [x for x in found if id(x) not in cached]
        if not (tensors and found):
            return found
        # Tensors hold sizes and other tensors too, and a module's values are looked after.
        stored = set(map(id, reachable([THREAD.call], (nn.Module,))))
        return [x for x in found if type(x) is Real or id(x) in stored]


def _first_example(run: Pass, x: Any) -> Tensor:
    return to_batch(alias.latest(run, x))[0].clone()


def _replace(values: list[Any], real: dict[int, Any], ours: Any, depth: int = 2) -> None:
    """Put real values into whatever holds these. Where that cannot be done, an `Exact` remains."""
    tuples = []
    for holder in gc.get_referrers(*values):
        if type(holder) is tuple or (issubclass(type(holder), tuple) and hasattr(holder, "_make")):
            tuples.append(holder)
        elif holder is not ours and holder is not values and holder is not tuples:
            _fill(holder, real)
    if tuples and depth:
        real.update({id(x): _rebuilt(x, real) for x in tuples})
        _replace(tuples, real, values, depth - 1)


def _rebuilt(x: Any, real: dict[int, Any]) -> Any:
    return getattr(x, "_make", tuple)([real.get(id(part), part) for part in x])


def _fill(holder: Any, real: dict[int, Any]) -> None:
    kind = type(holder)
    if kind is types.CellType:
        holder.cell_contents = real[id(holder.cell_contents)]
    elif issubclass(kind, (list, collections.deque)):
        for place, x in enumerate(list(holder)):
            if id(x) in real:
                holder[place] = real[id(x)]
    elif kind is dict and isinstance(holder.get("run"), Pass):
        pass  # the attributes of a per-example value
    elif issubclass(kind, (dict, set)):
        keys = [real.get(id(key), key) for key in holder]
        if any(type(x) in NUMBERS for x in _torch.pytree.tree_leaves(keys)):
            return  # hashing that key would ask the pass
        held = [real.get(id(x), x) for x in holder.values()] if issubclass(kind, dict) else None
        if any(id(key) in real for key in holder):
            holder.clear()
        if held is None:
            holder.update(keys)
        for key, x in zip(keys, held or ()):
            holder[key] = x
    elif kind.__dictoffset__ and not issubclass(kind, (Number, Tensor)):
        _fill(vars(holder), real)
