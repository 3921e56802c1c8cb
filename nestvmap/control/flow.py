"""`cond`, `while_loop` and `scan`: control flow that may differ between examples.

Outside vmap each is the plain Python that it stands for. Inside, a branch or a trip runs once, in
an inner pass of only the examples that take it.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _autograd, _torch
from nestvmap.batching import narrowing
from nestvmap.batching.layout import batched, to_fixed
from nestvmap.batching.memory import alias
from nestvmap.batching.number import PYTHON, Flag, Number
from nestvmap.batching.reasons import Divergence, LoopOnly
from nestvmap.batching.signals import Decline, Rerun, Split
from nestvmap.batching.size import Size, same
from nestvmap.batching.state import Fact
from nestvmap.batching.streams import one_step
from nestvmap.batching.tensor import BatchedNested, from_batch, is_batched, packed_of, to_batch
from nestvmap.control import carry as carried
from nestvmap.control import rows
from nestvmap.control.carry import Part
from nestvmap.control.inner import Around, Inner, as_tensor, in_order, run_inside
from nestvmap.errors import RaggedShapeError
from nestvmap.interpreter.run import REWRITES, Run, running
from nestvmap.nested import Partition
from nestvmap.python.numbers import sites

pytree = _torch.pytree
_LEAF = pytree.tree_structure(0)


@one_step
def cond(
    pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Any = ()
) -> Any:
    """`true_fn(*operands) if pred else false_fn(*operands)`, where examples may disagree.

    Both results must have the same structure, and their tensors the same ranks and dtypes.
    """
    _require_tuple("cond", "operands", operands)
    run, answers = _ask(pred)
    if run is None:
        return true_fn(*operands) if answers else false_fn(*operands)
    before, sides = carried.snapshot(operands), []
    for side, branch in ((True, true_fn), (False, false_fn)):

        def body(inner: Inner, parts: list[Part], branch: Any = branch) -> None:
            _finish(inner, parts, (branch(*carried.restore(before)), operands), None)

        owners = as_tensor([i for i, answer in enumerate(answers) if answer == side])
        if (parts := _inside(run, owners, body, before, branch)) is None:
            return (true_fn if pred else false_fn)(*carried.restore(before))
        sides.append(parts)
    results = [[part.tree.entries[False, 0] for part in parts] for parts in sides]
    if not set.intersection(*({carried.form(x, ordered=False) for x in side} for side in results)):
        raise run.recorder.fail(
            RaggedShapeError(
                f"cond: the branches' results do not fit together. true_fn ({_name(true_fn)}) "
                f"returns {carried.sketch(results[0][0])}, and false_fn ({_name(false_fn)}) "
                f"returns {carried.sketch(results[1][0])}."
            )
        )
    return _merged(run, sides[0] + sides[1])[0]


@one_step
def while_loop(cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carry: Any) -> Any:
    """`while cond_fn(*carry): carry = body_fn(*carry)`, where each example stops on its own.

    `carry` is a tuple. Shapes in it may change from trip to trip.
    """
    _require_tuple("while_loop", "carry", carry)
    given = carry

    def trip(carry: Any) -> Any:
        carry = body_fn(*carry)
        _require_tuple("while_loop", "the result of body_fn", carry)
        return carry

    while True:
        run, going = _ask(pred := cond_fn(*carry))
        if run is not None:
            break
        if not going:
            return carry
        carry = trip(carry)
    before = carried.snapshot((carry, given))

    def body(inner: Inner, parts: list[Part]) -> None:
        state = carried.restore(before)[0]
        while True:
            state = trip(state)
            mixed, going = _ask(cond_fn(*state))
            if mixed is not None:
                _finish(inner, parts, (state, given), [i for i, on in enumerate(going) if not on])
                inner.apply(Inner.retire, [i for i, on in enumerate(going) if on])
            elif not going:
                return _finish(inner, parts, (state, given), None)

    done = Part(as_tensor([i for i, on in enumerate(going) if not on]), before)
    owners = as_tensor([i for i, on in enumerate(going) if on])
    parts = _inside(run, owners, body, before, cond_fn, body_fn)
    if parts is None:
        carry = carried.restore(before)[0]
        while pred:
            pred = cond_fn(*(carry := trip(carry)))
        return carry
    return _merged(run, [done, *parts])[0]


@one_step
def scan(step: Callable[[Any, Any], Any], init: Any, xs: Any, reverse: bool = False) -> Any:
    """Run `carry, y = step(carry, x)` for each `x` along dim 0 of `xs`. Returns `(carry, ys)`.

    `xs` and `y` are tensors or pytrees of them, and `y` may be None. `ys` has the `y`s stacked in
    the order of `xs`, also with `reverse`. It is None if `xs` is empty.
    """
    leaves, spec = pytree.tree_flatten(xs)
    if not leaves or not all(isinstance(x, Tensor) and x.ndim for x in leaves):
        raise TypeError("scan: xs must be a tensor with at least one dim, or a pytree of them.")
    n = leaves[0].shape[0]
    if any(x.shape[0] != n for x in leaves[1:]):
        raise RaggedShapeError("scan: the tensors in xs must have the same size in dim 0.")
    run = running()
    ragged = run is not None and type(n) is Size and (n := n.here()).constant is None
    if ragged and run.apply(Run.may_branch):
        out = _Scan(run, step, init, leaves, spec, n, reverse).result()
        if out is not None:
            # The loop has None for an empty example, so it leaves if the caller could tell.
            tells = out[1] is not None and not n.at_least(1) and sites.may_test(sites.caller())
            return (out[0], None) if tells and n == 0 else out
    carry, ys = init, []
    for x in list(zip(*[leaf.unbind() for leaf in leaves]))[:: -1 if reverse else 1]:
        carry, y = _pair(step(carry, pytree.tree_unflatten(list(x), spec)))
        ys.append(pytree.tree_map_only(Tensor, torch.clone, y))  # a later step may write to it
    if not ys:
        return carry, None
    stack = lambda *column: None if column[0] is None else torch.stack(column)
    stacked = pytree.tree_map(stack, *ys[:: -1 if reverse else 1])
    if run is not None and type(n) is Size:  # one length for all, but still a ragged dim
        stacked = pytree.tree_map_only(Tensor, lambda y: y[torch.arange(n)], stacked)
    return carry, stacked


def in_groups(
    run: Run, fn: Any, args: Any, kwargs: dict[str, Any], shallow: frozenset[str]
) -> tuple[Any, int] | None:
    """Call `fn` in inner passes, so that its splits repeat nothing that came before it.

    Returns its result and the number of passes, or None if it has to be called as it is.
    """
    if _torch.saved_tensor_hook() is not run.context.hook or not run.apply(Run.may_branch):
        return None
    before = carried.snapshot(given := (args, kwargs))

    def body(inner: Inner, parts: list[Part]) -> None:
        carried.restore(before)
        _finish(inner, parts, (fn(*args, **kwargs), given), None)

    holders = [node.holder for node in carried.nodes(before, set())]
    around = Around({"the function": fn, "its arguments": given}, holders, shallow)
    if (parts := run_inside(run, as_tensor(range(run.count)), body, around)) is None:
        carried.restore(before)
        return None
    return _merged(run, parts)[0], len(parts)


class _Scan:
    """The examples are sorted from long to short, so those that are left are always the first."""

    def __init__(
        self, run: Run, step: Any, init: Any, leaves: Any, spec: Any, n: Size, reverse: bool
    ) -> None:
        self.run, self.step, self.init, self.spec, self.n = run, step, init, spec, n
        self.before = carried.snapshot((init, init))
        self.y_spec: Any = None
        with _torch.no_torch_function(), _torch.lasting():
            lengths, self.order = n.values.sort(descending=True, stable=True)
            left = Partition(run.count - torch.bincount(lengths).cumsum(0)[:-1])  # at each step
            self.left, self.starts = left.tolist(), left.offsets(run.host).tolist()
            ranks, steps = left.positions(run.host), left.owners(run.host)
            first = n.partition.offsets(run.host)[self.order[ranks]]
            self.rows = first + (lengths[ranks] - 1 - steps if reverse else steps)
        self.columns = [run.apply(self._by_step, x) for x in leaves]
        self.memories = [
            run.apply(lambda run, x: alias.memory_of(run, run.own(x)), x) for x in leaves
        ]

    def _by_step(self, run: Run, x: Tensor) -> Sequence[Any]:
        x = run.own(x)
        with _autograd.where_made(x.packed):  # type: ignore[attr-defined]
            batch = narrowing.take(rows.rows_of(x, 0, self.n), self.rows)
            if isinstance(batch, Tensor):
                return batch.split_with_sizes(self.left)
            return [batch[a:b] for a, b in itertools.pairwise(self.starts)]

    def _slices(self, inner: Inner, t: int) -> list[Any]:
        xs, whole = [], not inner.plain and len(inner.batch.indices) == self.left[t]
        for column, theirs in zip(self.columns, self.memories):
            if whole:
                x = from_batch(inner, column[t])
            else:
                x = narrowing.adopt(inner, column[t], range(self.left[t]))
            if not inner.plain:
                x.memory = inner.memory_for(theirs)
                x.seen = x.memory.version
            xs.append(x)
        return xs

    def _keep(self, inner: Inner, t: int, xs: list[Any], y: Any) -> Any:
        leaves, spec = ([y], _LEAF) if type(y) is BatchedNested else pytree.tree_flatten(y)
        if self.y_spec is None:
            self.y_spec = spec
        if inner.plain:
            return None
        for x in xs:
            if x.memory.version:
                inner.spoil(Rerun(LoopOnly.UNTRACKED_WRITE, "to a scan's xs"))
        fits, batches = spec is self.y_spec or spec == self.y_spec, []
        for x in leaves:
            if isinstance(x, Tensor):
                x = inner.own(x)
                x = to_batch(x if type(x) is BatchedNested else batched(x.clone()))
            else:
                fits = fits and x is None
            batches.append(x)
        if not fits:
            raise TypeError(
                "scan: y must be a tensor, None, or the same pytree of those each time."
            )
        return self.starts[t], inner.batch.indices, batches

    def _advance(self, inner: Inner, t: int, xs: list[Any], y: Any) -> Any:
        """What to keep of step `t`, and the next step's slices unless some example is done."""
        goes_on = self.left[t + 1 : t + 2] > [inner.batch.indices[-1]]
        return self._keep(inner, t, xs, y), self._slices(inner, t + 1) if goes_on else None

    def _body(self, inner: Inner, parts: list[Any]) -> None:
        carry, alone = carried.restore(self.before)[0], self.spec.is_leaf()
        xs = None
        for t, left in enumerate([*self.left, 0]):
            if inner.batch.indices[-1] >= left:
                going = bisect.bisect_left(inner.indices, left)
                _finish(inner, parts, (carry, self.init), range(going, inner.count))
                if not going:
                    if inner.dropped:  # their first ys are among the others'
                        inner.note(Fact.TAINTED)
                    return
                inner.apply(Inner.retire, range(going))
                xs = None
            xs = xs or inner.apply(self._slices, t)
            carry, y = _pair(self.step(carry, xs[0] if alone else self.spec.unflatten(xs)))
            kept, xs = inner.apply(self._advance, t, xs, y)
            parts.append(kept)

    def result(self) -> Any:
        run = self.run
        found = _inside(run, self.order, self._body, self.before, self.step)
        if found is not None:
            ys = run.apply(self._stacked, [part for part in found if type(part) is not Part])
        if found is None or run.plain:
            carried.restore(self.before)
            return None
        return _merged(run, [part for part in found if type(part) is Part])[0], ys

    def _stacked(self, run: Run, steps: list[Any]) -> Any:
        if run.plain:
            return None
        whole = all(at == range(left) for (_, at, _), left in zip(steps, self.left))
        if whole and len(steps) == len(self.left):
            places = self.rows
        else:
            places = self.rows[torch.cat([as_tensor(at) + start for start, at, _ in steps])]
        columns = list(zip(*[batches for _, _, batches in steps]))
        try:
            if any(len({y.dtype for y in column if y is not None}) > 1 for column in columns):
                raise Decline("they differ in dtype")  # which each example promotes for itself
            ys = [
                None if column[0] is None else rows.stacked(in_order(column, places), self.n, False)
                for column in columns
            ]
        except (Decline, RuntimeError) as error:
            run.abort(Rerun(LoopOnly.BAD_CALL, f"scan cannot stack its ys: {error}", spoils=True))
        return pytree.tree_unflatten(ys, self.y_spec)


def _inside(
    run: Run, owners: Tensor, body: Callable[[Inner, list[Any]], None], before: Any, *functions: Any
) -> Any:
    """`run_inside`, for the user's `functions`. They may change only the snapshot `before`."""

    def watched(inner: Inner, parts: list[Any]) -> None:
        body(inner, parts)
        if run.randomness == "same" and Fact.DREW in inner.seen:
            inner.spoil(Rerun(LoopOnly.SAME_DRAW))  # the others would be behind in the generator

    holders = [node.holder for node in carried.nodes(before, set())]
    around = Around({f"body {k}": f for k, f in enumerate(functions)}, holders)
    return run_inside(run, owners, watched, around)


def _ask(pred: Any) -> tuple[Any, Any]:
    """(None, the answer) if the examples agree, and otherwise the pass and each one's answer."""
    run = running()
    answers = None if run is None else run.apply(_truths, pred)
    if answers is None or run.plain:
        return None, bool(pred)
    if all(answers) or not any(answers):
        return None, answers[0]
    return (run, answers) if run.apply(Run.may_branch) else (None, bool(pred))


def _truths(run: Run, pred: Any) -> list[bool] | None:
    if run.plain or not isinstance(pred, (Tensor, Number)) or not is_batched(x := run.own(pred)):
        return None
    run.check_context(True)
    if type(x) is BatchedNested and not same(x.numel(), 1):
        return None
    if not isinstance(x, Number):
        run.note_read()
    values = x.values if isinstance(x, Number) else to_fixed(x, x.axes).packed.detach()
    return _torch.unwrapped(values.reshape(-1) != 0).tolist()


def _finish(inner: Inner, parts: list[Any], tree: Any, places: Sequence[int] | None) -> None:
    def put_aside(inner: Inner) -> None:
        if not inner.plain:
            inner.look()
            part = carried.put_aside(inner, tree, places or range(inner.count))
            if earlier := next((p for p in reversed(parts) if type(p) is Part), None):
                carried.let_go(earlier, part)
            parts.append(part)

    inner.apply(put_aside)


def _merged(run: Run, parts: list[Part]) -> Any:
    """Widen again. Examples whose trees cannot be one, as after no trip and one, are split."""
    with _torch.no_torch_function():
        forms = [carried.form(part.tree) for part in parts]
    if len(set(forms)) > 1:
        with _torch.no_torch_function():
            answers = {i: form for part, form in zip(parts, forms) for i in part.places.tolist()}
            kept = as_tensor([i for i in range(run.count) if answers[i] == answers[0]])
            parts = [part for part, form in zip(parts, forms) if form == answers[0]]
            for part in parts:
                part.places = torch.searchsorted(kept, part.places)
        if run.records():  # the others' rows are in the inner passes' graphs
            run.note(Fact.TAINTED)
        run.leave_batch(Split(Divergence.CARRY, [answers[i] for i in range(run.count)]))
    for target, value in run.apply(carried.write_back, parts):
        with torch.set_grad_enabled(torch.is_grad_enabled() and packed_of(value).requires_grad):
            target.copy_(value)
    if run.plain:  # a write needed the loop
        run.give_up(run.cause)  # type: ignore[arg-type]
    known = len(run.batch.numbers)
    merged = run.apply(carried.merge, parts)
    if len(run.batch.numbers) != known:
        run.note_read()
        has_flag = Flag in map(type, run.batch.numbers[known:])
        if has_flag and PYTHON.lender is not None and PYTHON.lender.survey.compares_bools:
            run.spoil(Rerun(LoopOnly.BYPASS, "bool"))
    return merged


def _pair(out: Any) -> Any:
    if not (isinstance(out, tuple) and len(out) == 2):
        raise TypeError(f"scan: step must return (carry, y), but returned a {type(out).__name__}.")
    return out


def _require_tuple(function: str, name: str, value: Any) -> None:
    if not isinstance(value, (tuple, list)):
        raise TypeError(f"{function}: {name} must be a tuple, but is a {type(value).__name__}.")


def _name(f: Any) -> str:
    return getattr(f, "__name__", type(f).__name__)


def _torch_while_loop(run: Run, going: Any, body: Any, carry: Any, more: Any) -> Any:
    return tuple(while_loop(lambda *c: going(*c, *more), lambda *c: body(*c, *more), carry))


REWRITES[torch.ops.higher_order.cond] = lambda run, *args: cond(*args)
REWRITES[torch.ops.higher_order.while_loop] = _torch_while_loop
