"""The pass of an inner vmap, whose examples may have the same outer values or the same item.

Those stay picks. An op on one side alone runs once for each distinct item, a product of two sides
once for all their rows, and any other op makes each example its copy, within the budget.
"""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor

from nestvmap import fallback
from nestvmap.batching import picks
from nestvmap.batching.batch import Batch
from nestvmap.batching.memory import alias, results
from nestvmap.batching.picks import Crossed, Pick
from nestvmap.batching.registry import RULES, Op, resolve
from nestvmap.batching.signals import Decline, Signal
from nestvmap.batching.size import make_size
from nestvmap.batching.state import THREAD
from nestvmap.batching.tensor import (
    BatchedNested,
    from_batch,
    is_batched,
    map_operands,
    operands,
    pending,
    to_batch,
    wrap,
)
from nestvmap.control.inner import Inner
from nestvmap.interpreter import ladder
from nestvmap.interpreter.dispatch import Dispatcher
from nestvmap.nested import Jagged

REPEATS = 2  # from this many examples for each distinct value on, it is not copied at once
REDUCTIONS = frozenset(resolve("amax amin max min argmax argmin sum mean logsumexp"))
_NEW = results.NEW, results.FRESH


class _Side(Dispatcher):
    """A pass with one example for each distinct item, for the length of one op."""

    def __init__(self, run: Inner, count: int) -> None:
        batch = Batch(count, run.device, range(count))
        super().__init__(batch, "error", run.recorder, run.rewind, run.budget)
        self.ops, self.depth, self.records = run.ops, 1, run.records  # type: ignore[method-assign]


class Level(Inner):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._pending: list[weakref.ref[BatchedNested]] = []

    def close(self) -> None:
        super().close()
        self.lifted = {}  # each refers to this pass

    def pick(self, source: Tensor | Jagged, index: Any) -> BatchedNested:
        """A tensor for which example `i` has `source[index[i]]`."""
        x = picks.picked(source, index if is_batched(index) else make_size(self, index))
        self._pending.append(weakref.ref(x))
        return x

    def _lift_tensor(self, x: BatchedNested) -> Any:
        if self.plain or self.count < REPEATS * int(self.owners[-1] - self.owners[0] + 1):
            return super()._lift_tensor(x)
        y = self.pick(to_batch(x), self.owners)
        y.memory, y.row_major = self.memory_for(alias.memory_of(self.outer, x)), x.row_major
        return y

    def takes_shortcuts(self, op: Op) -> bool:
        if self._pending:  # a shortcut reads its operands' buffers
            self._pending = [ref for ref in self._pending if pending(ref())]
        return not self._pending and super().takes_shortcuts(op)

    def compute(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A rule may turn a side before it multiplies."""
        if self._pending and args and pending(args[0]) and (rule := RULES.get(op)):
            turns = rule.alias is results.VIEW and len(operands((args, kwargs), [])) == 1
            if turns and (out := self._one_sided(op, (args, kwargs), [args[0]])) is not None:
                return out
        return super().compute(op, args, kwargs)

    def _pure(
        self, op: Op, call: fallback.Call, found: list[Any], varies: bool, draws: bool = False
    ) -> Any:
        hows = [pending(x) for x in found if is_batched(x)]
        if draws or self.depth or not (hows and all(hows)) or op in results.IDLE:
            return super()._pure(op, call, found, varies, draws)
        kind, row_major = results.relation(RULES.get(op), call, found)
        out = None
        if type(hows[0]) is Crossed:
            out = self._reduced(op, call) if op in REDUCTIONS and len(found) == 1 else None
        elif kind in _NEW or (len(found) == 1 and kind is results.VIEW):
            out = self._one_sided(op, call, found)
        if out is None:
            out, rule = self.climb(op, *call)
            if kind not in _NEW or not all(map(pending, found)):
                return results.give_aliasing(self, op, rule, call, found, out)
            self._pending += [weakref.ref(out)] if pending(out) else []  # a product of two sides
        for y in operands((out,), []):
            y.row_major = row_major
        if kind is results.VIEW:
            results.attach_view(self, op, kind, call, found[0], out, None)
        return out

    def _one_sided(self, op: Op, call: fallback.Call, found: list[Any]) -> Any:
        own = [x for x in found if is_batched(x)]
        if any(type(x.pending) is not Pick for x in own):
            return None
        index, *others = [x.pending.compact().index for x in own]
        if any(other is not index for other in others):
            return None
        sources = {id(x): x.pending.source for x in own}
        if not isinstance(out := self._apart(op, call, sources), (Tensor, Jagged)):
            return None
        for x in own:
            picks.consume(x)
        return self.pick(out, index)

    def _reduced(self, op: Op, call: fallback.Call) -> Any:
        """Each block of a product along one dim, which leaves the other side's rows as they are."""
        (x, *rest), options = call if call[0] else ((None,), {})
        dims = [*rest, *options.values()]
        if x is None or options.keys() - {"dim"} or len(dims) != 1 or type(dims[0]) is not int:
            return None
        if not -2 <= dims[0] < 2:
            return None
        crossed, dim = x.pending, dims[0] % 2
        if (out := self._apart(op, call, {id(x): crossed.along(dim)})) is None:
            return None
        picks.consume(x)
        return map_operands(lambda y: wrap(self, crossed.cut(y, dim), (x.dims[1 - dim],)), out)

    def _apart(self, op: Op, call: fallback.Call, sources: dict[int, Any]) -> Any:
        """The op's rule on these batches in place of its operands, or None if that does not take
        them. Whatever stops it, the ordinary way will meet too.
        """
        side = THREAD.run = _Side(self, len(next(iter(sources.values()))))
        try:
            swap = lambda x: from_batch(side, sources[id(x)]) if id(x) in sources else x
            out = ladder.by_rule(ladder.Job(side, op, map_operands(swap, call), False, op))
            found = operands((out,), [])
            if side.signal or not found or any(type(y) is not BatchedNested for y in found):
                return None
            self.learn(side.seen, 1, side.weights)
            self.way = "rule"
            return map_operands(to_batch, out)
        except (Decline, Signal):
            return None
        finally:
            THREAD.run = self
            side.close()
