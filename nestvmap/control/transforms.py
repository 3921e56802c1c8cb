"""torch.func's `grad`, `vjp` and `jvp` inside the function, one result per example.

Examples never meet, so torch's own transform of the packed tensors is each example's transform,
provided that every example has its own (stride 0) copy of a shared operand.

`scope` is the pass, or under torch.compile the tracer. Dynamo traces the functions that take one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.grid import grid_of
from nestvmap.batching.layout import batched, expand
from nestvmap.batching.memory import alias
from nestvmap.batching.narrowing import adopt, places_in
from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.signals import Decline, Rerun
from nestvmap.batching.size import require_same, same
from nestvmap.batching.state import PAUSED, Fact
from nestvmap.batching.tensor import (
    BatchedNested,
    from_batch,
    is_batched,
    packed_of,
    to_batch,
    wrap,
)
from nestvmap.kernels.transfer import upload
from nestvmap.nested import Partition

pytree = _torch.pytree
GRADIENT_BUFFERS = 4  # all gradients together may take as much as this many buffers


def _as_example(run: Any, x: Any) -> Any:
    if not isinstance(x, Tensor):
        _refuse(run, "a torch.func transform got a value that is no tensor")
    if run.plain:
        return run.real(x)
    x = run.own(x)
    form = batched(x)
    form = form.like(form.packed)  # a snapshot, whose layout later writes cannot change
    alias.attach(form, x, None)
    form.origin = None if run.traced else (to_batch(form), run.indices)
    return form


def _packed(run: Any, x: BatchedNested) -> Tensor:
    return x.packed


def _narrowed(run: Any, form: Any) -> bool:
    """Whether the pass has dropped examples since torch's transform got `form`'s buffer."""
    return not run.traced and (run.plain or form.origin[1] is not run.indices)


def _from_origin(run: Any, form: Any, packed: Tensor) -> Any:
    batch, indices = form.origin
    return adopt(run, packed if isinstance(batch, Tensor) else batch._with(packed), indices)


def _packed_like(run: Any, x: Any, form: Any) -> Tensor:
    """`x` laid out as the buffer that `form` had, with zeros for examples that were dropped."""
    x = _as_example(run, x)
    try:
        for have, want in zip(x.shape, form.shape, strict=True):
            require_same(have, want)
    except (Decline, ValueError):
        _refuse(run, "a tangent does not have the shape of its tensor")
    packed = x if run.plain else expand(x, form.dims, form.axes).packed
    if not _narrowed(run, form):
        return packed
    batch = form.origin[0]
    shape = batch.shape if isinstance(batch, Tensor) else batch.values().shape
    numbers = torch.arange(shape.numel(), device=packed.device).view(shape)
    places = packed_of(_from_origin(run, form, numbers)).flatten()
    return packed.new_zeros(shape.numel()).index_put((places,), packed.flatten()).view(shape)


def _own_memory(run: Any, packed: Tensor) -> Tensor:
    """Forward mode writes into a tensor with its primal's strides, so no stride may be 0."""
    return packed.contiguous()


def _with_values(run: Any, form: BatchedNested, packed: Tensor, same: bool) -> BatchedNested:
    x = _from_origin(run, form, packed) if _narrowed(run, form) else form.like(packed)
    if (
        same and not run.plain
    ):  # in the loop, a tensor keeps its memory on its way into and out of a transform
        alias.attach(x, form, None)
    return x


def _move_level(run: Any, level: Any) -> Any:
    """Tell the pass which functorch level its ops run at: the present one unless given."""
    level = _torch.functorch_level() if level == "here" else level
    return run.expect(run.context._replace(level=level)).level


def _check_context(run: Any) -> None:
    if not run.plain:
        run.check_context(True)


def _reserve(run: Any, primals: list[Tensor]) -> None:
    """Each example will get a gradient of its own for every shared tensor."""
    if run.budget and not run.plain:
        shared = [x.numel() * x.element_size() for x in primals if not is_batched(x)]
        run.note_weights(sum(shared))
        grid_of(run, ()).reserve(sum(shared), GRADIENT_BUFFERS * run.budget)


def _carried(run: Any, x: Any) -> Any:
    x = run.real(x) if run.plain else run.own(x)
    return _as_example(run, x) if is_batched(x) else x


def _refuse(run: Any, mistake: str) -> None:
    """Torch's own transform raises for this too, and the loop will give its error."""
    signal = Rerun(LoopOnly.BAD_CALL, mistake)
    if run.traced:
        run.abort(signal)
    run.spoil(signal)
    raise RuntimeError(mistake)


def unbatched(run: Any, transform: str) -> None:
    """Go on as one example, so that torch's own transform can run."""
    run.leave_batch(Rerun(LoopOnly.TRANSFORM, transform, may_fail=True))


class _Tree:
    """A pytree of tensors, as per-example tensors and as their packed buffers."""

    def __init__(self, scope: Any, tree: Any, shared: Any = False) -> None:
        """Where `shared` (one flag, or one for each leaf), a shared tensor stays that way."""
        leaves, self.spec = pytree.tree_flatten(tree)
        self.scope = scope
        flags = shared if isinstance(shared, list) else [shared] * len(leaves)
        self.forms = [
            scope.apply(_carried if flag and isinstance(x, Tensor) else _as_example, x)
            for x, flag in zip(leaves, flags)
        ]
        self.varies = [scope.varies(form) for form in self.forms]  # as of now, not after narrowing
        self.packed = [scope.apply(_packed, x) if scope.varies(x) else x for x in self.forms]

    def holding(self, buffers: Any, same: bool = False) -> Any:
        """The same tree with other buffers: derivatives, or the `same` values at another level."""
        leaves = [
            self.scope.apply(_with_values, form, packed, same) if varies else packed
            for form, varies, packed in zip(self.forms, self.varies, buffers)
        ]
        return pytree.tree_unflatten(leaves, self.spec)

    def pack(self, tree: Any) -> list[Tensor]:
        """Buffers in this tree's layout, for its tangents."""
        leaves, spec = pytree.tree_flatten(tree)
        if spec != self.spec:
            self.scope.apply(_refuse, "tangents do not have the structure of their tensors")
        return [
            self.scope.apply(_packed_like, x, form) if varies else x
            for x, form, varies in zip(leaves, self.forms, self.varies)
        ]


class _Inside:
    """The user's function as one of packed buffers. It remembers the form of the results."""

    def __init__(
        self,
        scope: Any,
        func: Callable[[Any], Any],
        primals: Any,
        has_aux: bool,
        shared: Any = False,
    ) -> None:
        scope.apply(_check_context)
        self.scope, self.func, self.has_aux = scope, func, has_aux
        if shared is False:
            scope.apply(_reserve, [x for x in pytree.tree_leaves(primals) if isinstance(x, Tensor)])
        self.primals = _Tree(scope, primals, shared)
        self.out: Any = None
        self.aux: Any = None

    def run(self, buffers: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        scope = self.scope
        scope.shift(scope.idle)
        outside = scope.apply(_move_level, "here")
        try:
            out, aux = self.func(self.primals.holding(buffers, same=True)), []
            if self.has_aux:
                if not (isinstance(out, tuple) and len(out) == 2):
                    scope.apply(_refuse, "with has_aux, the function must return a pair")
                out, aux = out
            self.out, self.aux = _Tree(scope, out), _Tree(scope, aux, shared=True)
        finally:
            scope.apply(_move_level, outside)
            scope.shift(PAUSED)
        return self.out.packed, self.aux.packed


def _unseen(scope: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    before = scope.shift(PAUSED)
    try:
        return function(*args, **kwargs)
    finally:
        scope.shift(before)


def _of_chosen(
    scope: Any, func: Any, argnums: Any, args: Any, kwargs: Any
) -> tuple[Callable[[Any], Any], tuple[Any, ...]]:
    """`func` as a function of the tuple of arguments that `argnums` picks, and that tuple."""
    places = (
        range(len(args)) if argnums is None else [argnums] if isinstance(argnums, int) else argnums
    )
    valid = all(isinstance(i, int) and -len(args) <= i < len(args) for i in places)
    if not (valid and places and len({i % len(args) for i in places}) == len(places)):
        scope.apply(_refuse, "argnums is invalid")

    def with_primals(primals: Any) -> Any:
        given = list(args)
        for i, primal in zip(places, primals):
            given[i] = primal
        return func(*given, **kwargs)

    return with_primals, tuple([args[i] for i in places])


def grad_and_value(
    scope: Any, stock: Any, func: Any, argnums: Any, has_aux: bool, args: Any, kwargs: Any
) -> Any:
    inside = _Inside(scope, *_of_chosen(scope, func, argnums, args, kwargs), has_aux)

    def total(buffers: list[Tensor]) -> Any:
        losses, aux = inside.run(buffers)
        if not inside.out.spec.is_leaf() or inside.out.forms[0].ndim:
            scope.apply(_refuse, "the function given to grad must return a scalar")
        return losses[0].sum(), (losses, aux)

    grads, (_, (losses, aux)) = _unseen(scope, stock, total, 0, True, (inside.primals.packed,), {})
    grads, loss = inside.primals.holding(grads), inside.out.holding(losses)
    return (
        grads[0] if isinstance(argnums, int) else grads,
        (loss, inside.aux.holding(aux, same=True)) if has_aux else loss,
    )


def vjp(
    scope: Any, stock: Any, func: Any, *primals: Any, argnums: Any = None, has_aux: bool = False
) -> Any:
    inside = _Inside(scope, *_of_chosen(scope, func, argnums, primals, {}), has_aux)
    out, pull, aux = _unseen(scope, stock, inside.run, inside.primals.packed, has_aux=True)
    pullback = Pullback(inside, pull, isinstance(argnums, int))
    out = inside.out.holding(out, same=True)
    return (out, pullback, inside.aux.holding(aux, same=True)) if has_aux else (out, pullback)


class Pullback:
    """What `vjp` returns. `pull` is torch's own, on buffers."""

    def __init__(self, inside: _Inside, pull: Any, single: bool) -> None:
        self.inside, self.pull, self.single = inside, pull, single

    def __call__(self, cotangents: Any, retain_graph: bool = True, create_graph: Any = None) -> Any:
        inside, pull, scope = self.inside, self.pull, self.inside.scope
        if not torch.compiler.is_dynamo_compiling() and scope.inner is not None:
            pull_rows = lambda slots: pull(slots, retain_graph, create_graph)[0]
            grads = _pull_inside(scope, inside, pull_rows, cotangents)
        else:
            scope.apply(_check_context)
            (grads,) = _unseen(scope, pull, inside.out.pack(cotangents), retain_graph, create_graph)
            grads = inside.primals.holding(grads)
        return grads[0] if self.single else grads

    def mapped(self, run: Any, cotangents: Any) -> Any:
        """A dense vmap of this over a fixed dim 0, which needs no inner pass; or NotImplemented."""
        leaves, spec = pytree.tree_flatten(cotangents)
        usable = run is self.inside.scope and spec == self.inside.out.spec
        if not usable or (stacks := run.apply(self._stacks, leaves)) is None:
            return NotImplemented
        (grads,) = _unseen(run, torch.func.vmap(self.pull, 1, 1), stacks)
        leaves = [run.apply(_stack_like, *pair) for pair in zip(self.inside.primals.forms, grads)]
        grads = pytree.tree_unflatten(leaves, self.inside.primals.spec)
        return grads[0] if self.single else grads

    def _stacks(self, run: Any, leaves: list[Any]) -> list[Tensor] | None:
        """The cotangents in the results' layouts, with the mapped dim after the rows."""
        results, primals = self.inside.out.forms, self.inside.primals.forms
        if any(_narrowed(run, form) for form in (*results, *primals)):
            return None
        if not (leaves and all(isinstance(x, Tensor) and x.ndim for x in leaves)):
            return None
        run.check_context(True)
        leaves = list(map(run.own, leaves))
        count = leaves[0].shape[0]
        shapes = [(count, *form.dims) for form in results]
        if type(count) is not int or not count:
            return None
        for x, shape in zip(leaves, shapes):
            if x.ndim != len(shape) or not all(map(same, x.shape, shape)):
                return None
        for form in (*results, *primals):
            form.grid.reserve(count * form.packed.shape[1:].numel() * form.packed.itemsize)
        return [
            expand(x, shape, [a + 1 for a in form.axes]).packed
            for x, shape, form in zip(leaves, shapes, results)
        ]


def _stack_like(run: Any, form: BatchedNested, packed: Tensor) -> BatchedNested:
    return wrap(run, packed, (packed.shape[1], *form.dims), tuple([a + 1 for a in form.axes]))


def _pull_inside(scope: Any, inside: _Inside, pull: Any, cotangents: Any) -> Any:
    """A pullback that is called in an inner pass, as `jacrev` does with a dense vmap.

    The graph is the outer pass's. Slot k holds each outer example's k-th cotangent, and torch's own
    vmap pulls all the slots back at once.
    """
    inner = scope.innermost()
    leaves, spec = pytree.tree_flatten(cotangents)
    if spec != inside.out.spec:
        inner.apply(_refuse, "tangents do not have the structure of their tensors")
    slots = inner.apply(_Slots, scope)
    given = [inner.apply(slots.fill, x, form) for x, form in zip(leaves, inside.out.forms)]
    if inner.plain:
        inner.give_up(inner.cause)
    grads = _unseen(inner, torch.func.vmap(pull), given)
    leaves = [inner.apply(slots.read, g, form) for g, form in zip(grads, inside.primals.forms)]
    return pytree.tree_unflatten(leaves, inside.primals.spec)


class _Slots:
    def __init__(self, inner: Any, scope: Any) -> None:
        if inner.plain:
            inner.give_up(inner.cause)
        self.scope, self.owners = scope, inner.owners
        for run in inner.lineage():
            run.note(Fact.USES_OUTER)
        with _torch.lasting():
            for run in inner.lineage()[1 : inner.lineage().index(scope)]:
                self.owners = run.owners[self.owners]
            counts = Partition(self.owners.bincount())
            self.slots = torch.empty_like(self.owners)
            self.slots[self.owners.argsort(stable=True)] = counts.positions(self.owners.device)
        self.count = counts.max

    def _rows(self, form: Any) -> tuple[Any, Tensor, Tensor]:
        """The inner examples' layout for `form`, their rows among all slots, and its buffer."""
        batch, indices = form.origin
        buffer = batch if isinstance(batch, Tensor) else batch.values()
        with _torch.lasting():
            places = torch.tensor(places_in(indices, self.scope.indices), device="cpu")[self.owners]
            if isinstance(batch, Tensor):
                return None, upload(places + self.slots * len(buffer), buffer.device), buffer
            layout = batch._with(torch.arange(len(buffer), device="cpu"))[places]
            rows = layout.values() + self.slots[layout._rows.owners(places.device)] * len(buffer)
        return layout, upload(rows, buffer.device), buffer

    def fill(self, inner: Any, x: Any, form: Any) -> Tensor:
        layout, rows, buffer = self._rows(form)
        like = buffer[:1].expand(len(rows), *buffer.shape[1:]) if len(buffer) else buffer
        like = from_batch(inner, like if layout is None else layout._with(like))
        x = _as_example(inner, x)
        if x.ndim != like.ndim or not all(map(same, x.dims, like.dims)):
            _refuse(inner, "a tangent does not have the shape of its tensor")
        values = expand(x, like.dims, like.axes).packed
        empty = values.new_zeros(self.count * len(buffer), *buffer.shape[1:])
        return empty.index_copy(0, rows, values).unflatten(0, (self.count, len(buffer)))

    def read(self, inner: Any, grads: Tensor, form: Any) -> BatchedNested:
        layout, rows, _ = self._rows(form)
        packed = grads.flatten(0, 1).index_select(0, rows)
        return from_batch(inner, packed if layout is None else layout._with(packed))


def jvp(
    scope: Any,
    stock: Any,
    func: Any,
    primals: Any,
    tangents: Any,
    argnums: Any,
    *,
    strict: bool = False,
    has_aux: bool,
) -> Any:
    if not isinstance(primals, tuple):
        scope.apply(_refuse, "the primals of jvp are no tuple")
    func, primals = _of_chosen(scope, func, argnums, primals, {})
    # Forward mode sums nothing, so an operand whose tangent is shared too needs no copies.
    shared = [not scope.varies(form) for form in _Tree(scope, tangents, shared=True).forms]
    if len(shared) != len(pytree.tree_leaves(primals)):
        scope.apply(_refuse, "tangents do not have the structure of their tensors")
    inside = _Inside(scope, func, primals, has_aux, shared)
    points, directions = [
        [scope.apply(_own_memory, x) for x in buffers]
        for buffers in (inside.primals.packed, inside.primals.pack(tangents))
    ]
    out, pushed, aux = _unseen(
        scope, stock, inside.run, (points,), (directions,), None, strict=strict, has_aux=True
    )
    out, pushed = inside.out.holding(out, same=True), inside.out.holding(pushed)
    return (out, pushed, inside.aux.holding(aux, same=True)) if has_aux else (out, pushed)
