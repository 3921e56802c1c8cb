"""A ragged vmap inside another: an inner pass with one example for each item of each outer one.

No rule knows about levels. The items of all outer examples form one flat batch, which is grouped,
sized and merged as a call's is, and the results are dealt out to their owners again.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching import lists, narrowing
from nestvmap.batching.grid import grid_of
from nestvmap.batching.lists import BatchedList
from nestvmap.batching.memory import alias
from nestvmap.batching.number import Number
from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.signals import Decline, Rerun, Shrink, Split
from nestvmap.batching.size import Size, make_number, same
from nestvmap.batching.state import THREAD, Fact
from nestvmap.batching.streams import one_step
from nestvmap.batching.tensor import BatchedNested, from_batch, is_batched, to_batch
from nestvmap.call import outputs, passes
from nestvmap.call.call import Options
from nestvmap.call.groups import DEEPEST, Column, Group, Unlike, make_group
from nestvmap.call.inputs import Mapped
from nestvmap.call.sizing import Sizer
from nestvmap.control import rows
from nestvmap.control.inner import Around, Inner, as_tensor, run_inside
from nestvmap.control.pairs import REPEATS, Level
from nestvmap.errors import RaggedShapeError
from nestvmap.interpreter.run import Run, classes
from nestvmap.interpreter.schedule import Schedule, Task
from nestvmap.nested import Jagged, pack
from nestvmap.python.numbers.items import introduce
from nestvmap.python.state import edits, objects, trees

ITEM_BYTES = 64  # what keeping track of one inner example takes
SHARED_ROOM = 32  # times the budget: for copies of shared items, which a pass seldom has to make


class _Schedule(Schedule):
    """Gives each pass as many examples as fit, by what the passes before it have met."""

    def __init__(self, run: Run, chunk_size: int | None, shared: int) -> None:
        """`shared` is the number of items, if all outer examples have the same ones."""
        super().__init__(bounded=run.recorder.fallback != "error")
        self._sizer = Sizer(run.budget * (SHARED_ROOM if shared else 1))
        self._budget, self._chunk_size, self._shared = run.budget, chunk_size, shared
        self._most = (
            0  # to size for a pass, as looking at all the rest each time would be quadratic
        )

    def add_group(self, group: Group) -> None:
        """Shared items go in blocks, each with all outer examples, so that each is packed once."""
        if not (self._shared and self._budget):
            return self.add(Task(group.indices, group))
        own = [i for i in group.indices if i < self._shared]
        ends = itertools.accumulate(group.example_bytes[i] for i in own)
        blocks = {i: end // self._budget for i, end in zip(own, ends)}
        for places in classes([blocks[i % self._shared] for i in group.indices]):
            self.add(Task([group.indices[place] for place in places], group))

    def next(self, most: int | None = None) -> Task:
        task = super().next(min(filter(None, (self._chunk_size, self._most)), default=None))
        if self._sizer.base and not task.plain:
            count, _ = self._sizer.fit(task.group, task.indices, singly=False)
            self._most = 2 * count if self._most or count < len(task.indices) else 0
            task = self._part(task, 0, count)
        self.group: Group = task.group
        return task

    def review(self, task: Task, run: Run) -> None:
        super().review(task, run)
        for dropped in run.dropped:
            if isinstance(dropped.signal, Shrink):
                self._sizer.learn(task.group, [*dropped.kept, *dropped.parts[0]], dropped.signal)


class InnerMap:
    """One call. If `result` returns NotImplemented, the pass is plain, and `within` takes over."""

    def __init__(
        self,
        run: Run,
        call: Callable[[list[Any]], Any],
        roots: dict[str, Any],
        mapped: Sequence[Mapped],
        options: Options,
    ) -> None:
        self.run, self.call, self.roots, self.mapped = run, call, roots, mapped
        self.options, self.drew = options, False

    @one_step
    def result(self) -> Any:
        run = self.run
        run.apply(self._flatten)
        if run.plain:
            return NotImplemented
        with _torch.no_torch_function():
            self.owners = self.n.partition.owners(run.host)
        self.around = Around(self.roots)
        options = run.budget, True, self.schedule, Level
        parts = run_inside(run, self.owners, self._body, self.around, *options)
        if parts is None:
            run.leave_batch(Rerun(LoopOnly.INNER_CHANGE, "an inner vmap"))
            return NotImplemented
        if self.drew and THREAD.streams is not None:  # which a call in the loop would not repeat
            THREAD.streams.advance(run.device, None, pooled=True)
        return run.apply(self._deal_out, parts)

    def _flatten(self, run: Run) -> None:
        """Schedule the items of all examples."""
        if run.plain:
            return
        run.check_context(True)
        if _torch.saved_tensor_hook() is not run.context.hook:  # a checkpoint of the function's
            run.abort(Rerun(LoopOnly.SAVED_TENSOR_HOOK, spoils=True))
        if self.options.batch_norm == "batch":
            run.abort(Rerun(LoopOnly.OPTION, 'an inner vmap with batch_norm="batch"'))
        sizes = [self._count(run, argument) for argument in self.mapped]
        self.fixed = all(type(size) is not Size for size in sizes)
        self.n = rows.as_size(run, sizes[0])
        if not (self.n.at_least(1) and all(same(size, self.n) for size in sizes)):
            _refuse(run, "has an empty batch, or batches of different sizes")
        own = [_rows(run, argument.value) for argument in self.mapped]
        inputs = [x for x in own if any(batch is not x[0] for batch in x)]
        if run.budget:
            found = [t for x in inputs for t in trees.tensors(x[0][0])]
            grid_of(run, (self.n,)).reserve(ITEM_BYTES + sum(t.nbytes for t in found))
        flat = [
            Mapped(list(itertools.chain.from_iterable(_listed(x))), argument.name)
            for x, argument in zip(own, self.mapped)
        ]
        shared = not inputs and run.count > 1
        self.schedule = _Schedule(run, self.options.chunk_size, len(own[0][0]) * shared)
        self._add_groups(run, flat, None)

    def _count(self, run: Run, argument: Mapped) -> Any:
        x = argument.value
        if type(x) is BatchedList:
            return run.own(lists.length_of(x))
        if isinstance(x, Jagged) and is_batched(run.own(x.values())):
            run.abort(Rerun(LoopOnly.REAL_TENSOR, "a Jagged"))
        return len(x) if argument.ragged and not argument.nested else run.own(x).size(0)

    def _add_groups(self, run: Run, flat: list[Mapped], indices: list[int] | None) -> None:
        try:
            group = make_group(flat, indices, lambda: True, packs=False)
        except Unlike as unlike:
            if unlike.reason is LoopOnly.LINK:
                run.abort(Rerun(unlike.reason, unlike.name))
            parts = classes(unlike.forms)
            run.recorder.divided(Split(unlike.reason, unlike.forms, unlike.name), len(parts))
            for part in parts:
                self._add_groups(run, flat, part if indices is None else [indices[i] for i in part])
        except RaggedShapeError as error:  # those of one example may well fit together
            _refuse(run, f"cannot batch the items of all examples: {error}")
        else:
            self.schedule.add_group(group)

    def _body(self, inner: Any, parts: list[outputs.Results]) -> None:
        group = self.schedule.group
        inner.draw_as("error" if self.options.randomness == "error" else self.run.randomness)
        leaves = inner.apply(lambda run: [_enter(run, group, c) for c in group.columns])
        given = edits.Given(leaves, inner)
        passes.note_originals(given, group)
        out = passes.call_on(given, group, self.call, self.around.snapshot)
        if inner.spoiled is None:
            parts += inner.apply(self._leave, given, out)

    def _leave(self, inner: Inner, given: edits.Given, out: Any) -> list[outputs.Results]:
        if inner.plain:
            return []
        written = any(type(x) is BatchedNested and x.memory.version for x in given)
        if written or given.changed() or any(x.version for x in inner.outer_memories):
            inner.abort(Rerun(LoopOnly.INNER_WRITE))
        passes.check_attributes(inner, given)
        chosen, whole = {inner.randomness, self.options.randomness}, inner.count == len(self.owners)
        if Fact.DREW in inner.seen and "same" in chosen and not (whole and len(chosen) == 1):
            inner.abort(Rerun(LoopOnly.INNER_DRAW, may_fail=True))
        self.drew |= Fact.DREW in inner.seen
        results = outputs.flatten(out, self.options.out_dims, inner.indices)
        for leaf in results.leaves:
            if leaf.dim is not None and isinstance(leaf.value, (Tensor, Number)):
                leaf.value = inner.own(leaf.value)
            if leaf.dim is not None or not is_batched(leaf.value) or leaf.value.run is inner:
                leaf.value = outputs.leave_pass(inner, leaf.value, leaf.dim, leaf.name)
        return [results]

    def _deal_out(self, run: Run, parts: list[outputs.Results]) -> Any:
        if run.plain:
            return NotImplemented
        try:
            merged = outputs.merge(parts)
        except (RuntimeError, ValueError) as error:  # those of one example may well fit together
            _refuse(run, f"cannot join the results of all examples: {error}")
        if len({tuple(map(_requires_grad, part.leaves)) for part in parts}) > 1:
            run.note(Fact.UNEVEN)
        return merged.build([self._dealt(run, leaf) for leaf in merged.leaves])

    def _dealt(self, run: Run, leaf: outputs.Leaf) -> Any:
        """One result for all inner examples, as a value of the outer pass."""
        if leaf.dim is None:
            return leaf.value
        is_object = type(leaf.value) is outputs.Objects
        value = outputs.placed(leaf, (), inner=True) if is_object else leaf.value
        if is_object and not isinstance(value, Tensor) and value is leaf.value.items[0]:
            return value
        if isinstance(value, (Tensor, Jagged)) and type(_buffer(value)) is Tensor:
            with contextlib.suppress(Decline):
                return self._stacked(run, value, leaf.dim)
        if leaf.dim or any(argument.nested for argument in self.mapped):
            run.abort(Rerun(LoopOnly.INNER_RESULTS, may_fail=True))
        return BatchedList(run, lists.Parts(value, self.n.partition))

    def _stacked(self, run: Run, value: Tensor | Jagged, dim: int) -> Tensor:
        y = rows.stacked(value, self.n, self.fixed)
        if not -y.ndim <= dim < y.ndim:
            _refuse(run, "has an out_dim that is out of range")
        return run.dispatch(Tensor.movedim, (y, 0, dim), {}) if dim else y


def _refuse(run: Run, why: str) -> NoReturn:
    run.abort(Rerun(LoopOnly.BAD_CALL, f"an inner vmap {why}"))


def _buffer(batch: Tensor | Jagged) -> Tensor:
    return batch.values() if isinstance(batch, Jagged) else batch


def _requires_grad(leaf: outputs.Leaf) -> bool:
    return isinstance(leaf.value, (Tensor, Jagged)) and _buffer(leaf.value).requires_grad


def _listed(batches: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """The items of each batch. A batch that examples share gives the same objects each time."""
    known: dict[int, Sequence[Any]] = {}
    for batch in batches:
        if id(batch) not in known:
            known[id(batch)] = Mapped(batch, "").examples
        yield known[id(batch)]


def _rows(run: Run, x: Any, depth: int = 0) -> Sequence[Any]:
    """What each example has in the loop for `x`. What they share is not copied."""
    if type(x) is BatchedList:
        return lists.rows_in(run, x, as_lists=not depth)
    if isinstance(x, (Tensor, Number)) and is_batched(own := run.own(x)):
        return own.values.tolist() if isinstance(own, Number) else to_batch(own).unbind()
    if isinstance(x, (Tensor, Jagged)):
        run.ledger.shared.add(_buffer(x))
        return [x] * run.count
    node = trees.open_node(x) or (objects.is_record(x.__class__) and trees.open_object(x))
    if node and depth > DEEPEST:
        run.abort(Rerun(LoopOnly.LINK, "an item of an inner vmap"))
    columns = [_rows(run, child, depth + 1) for child in node.children] if node else []
    if not node or all(c[0] is child for c, child in zip(columns, node.children)):
        return [x] * run.count
    return [node.make(list(row)) for row in zip(*columns)]


def _enter(inner: Level, group: Group, column: Column) -> Any:
    if column.numbers:
        places = narrowing.places_in(group.indices, inner.indices)
        return make_number(inner, column.batch[narrowing.as_index(places)])
    items: Any = column.items
    chosen = [items[i] for i in inner.indices]
    distinct = {id(t): t for t in chosen}
    repeats = len(chosen) >= REPEATS * len(distinct)
    own = list(distinct.values()) if repeats else chosen
    batch = pack(own, column.batch.name, [a + 1 for a in column.batch.axes])
    if repeats:
        place = dict(zip(distinct, itertools.count()))
        x = inner.pick(batch, as_tensor([place[id(t)] for t in chosen]))
    else:
        x = from_batch(inner, batch)
    alias.memory_of(inner, x)
    x.source, x.row_major = items.__getitem__, all(map(Tensor.is_contiguous, own))
    introduce(x, own, inner.guard.watch.snapshot.route.names)
    return x
