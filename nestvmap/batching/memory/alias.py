"""Views and writes, with the loop's aliasing.

A view along a ragged dim cannot be a view of the packed buffer. So a view remembers how it was
taken from its parent, a write goes to the root tensor, and the other views are taken again when
they are next used. The root gets a new buffer unless it owns the old one; see `ownership`.

Whether `reshape` and its like alias depends on strides that are not tracked. Their result is a
root of its own that shares the `Memory`: once one root is written to, reading another one sends
the call to plain tensors.

A plain tensor made during the pass stays plain until a per-example value is written into it. From
then on a per-example twin stands in for it, and for every view of it.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nestvmap._compat import _autograd, _torch
from nestvmap.batching.layout import batched, expand
from nestvmap.batching.memory import ownership, policy
from nestvmap.batching.memory.ownership import Patch
from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.registry import resolve
from nestvmap.batching.signals import Rerun
from nestvmap.batching.state import Fact, Pass
from nestvmap.batching.tensor import BatchedNested, dense, map_operands
from nestvmap.batching.toolkit.creation import reserve_copy

DETACHES = frozenset(resolve("detach Tensor.data"))
(DATA,) = resolve("Tensor.data")
OVERLAPS = frozenset(resolve("expand expand_as broadcast_to unfold"))


class Memory:
    """What the tensors that may alias each other share."""

    version = 0
    base: Tensor | None = None  # once it has a twin: that plain tensor
    twins: Any = MappingProxyType({})  # then by id: each plain tensor, with its twin
    is_input = False
    items: Any = None  # of an input from a list: the caller's own tensors, by example
    made_leaf = False  # the function has called `requires_grad_` on that input
    is_merged = False  # its values were gathered from inner passes
    peers: Sequence[Memory] = ()  # with this one, those that may be the same memory

    def __init__(self, storage: Any = None) -> None:
        self.storage = storage  # of the plain tensor that it began as
        self.views: list[weakref.ref[BatchedNested]] = []  # taken since the last write in place

    def note_write(self) -> None:
        for memory in self.peers or (self,):
            memory.version += 1

    def may_be_plain(self) -> bool:
        """Whether it may belong to a plain tensor, which a per-example write would not reach."""
        return any(m.storage is not None and m.base is None for m in self.peers or (self,))

    def entangle(self, other: Memory) -> None:
        """Record that for some examples the two may be one, as after a branch that returns it."""
        if other is not self and other not in self.peers:
            peers = [*(self.peers or [self]), *(other.peers or [other])]
            for memory in peers:
                memory.peers = peers

    def expire(self) -> None:
        """Make a tensor with a twin that escaped the call raise, as its own values are stale."""
        for plain, _ in self.twins.values():
            if type(plain) is Tensor:
                plain.__class__ = BatchedNested
        self.twins, self.base = {}, None


class Link(NamedTuple):
    """How a view was taken. Most are never written through, so it only keeps the call."""

    run: Pass
    parent: Tensor
    grad_mode: bool
    call: Any  # the op, its arguments, and which of its results the view is
    taker: Callable[[Tensor], Any] | None = None  # for a twin, in place of a call
    overlaps: bool = False

    @property
    def detaches(self) -> bool:
        return self.call is not None and self.call[0] in DETACHES

    @property
    def opaque(self) -> bool:
        """Whether a write through it does more than set the elements that it shows.

        One through `.data` would also change what autograd has saved.
        """
        op = self.call and self.call[0]
        return self.overlaps or op in OVERLAPS or (self.grad_mode and op == DATA)

    def take(self, source: Tensor) -> Any:
        """The same view of `source`, in the parent's place."""
        if self.taker is not None:
            return self.taker(source)
        op, call, place = self.call
        out = self.run.climb(op, *map_operands(lambda x: source if x is self.parent else x, call))[
            0
        ]
        return out if place is None else out[place]

    def take_plain(self, plain: Callable[[Any], Any]) -> Tensor:
        """The same view as torch itself takes it, of the operands that `plain` gives."""
        op, call, place = self.call
        args, kwargs = map_operands(plain, call)
        with torch.set_grad_enabled(self.grad_mode):
            view = op(*args, **kwargs) if place is None else op(*args, **kwargs)[place]
            return view[...] if view is self.parent else view


def expose(run: Pass, plain: Tensor) -> None:
    """Note that NumPy or the like now shares a plain tensor, and may write to it."""
    if policy.is_new(run.ledger.token, plain):
        run.ledger.exposed.add(plain)
        if id(_torch.storage_of(plain)) in run.ledger.memories:
            memory_of(run, plain)
    elif (array := as_array(plain)) is not None:
        run.watch("a shared tensor's memory", array)


def as_array(plain: Tensor) -> Any:
    """The tensor's memory as NumPy has it, or None if NumPy cannot."""
    with _torch.no_torch_function(), contextlib.suppress(TypeError, RuntimeError):
        return plain.detach().numpy()
    return None


def memory_of(run: Pass, x: Tensor) -> Memory:
    if type(x) is BatchedNested:
        if x.memory is None:
            x.memory = Memory()
        return x.memory
    storage = _torch.storage_of(x)
    if x in run.ledger.exposed:
        run.abort(Rerun(LoopOnly.EXPOSED))
    if id(storage) not in run.ledger.memories:
        run.ledger.memories[id(storage)] = Memory(storage)
    return run.ledger.memories[id(storage)]


def attach(view: BatchedNested, parent: Tensor, link: Link | None) -> None:
    """Record that `view` aliases `parent`; without a link, that it may."""
    memory = view.memory = memory_of(view.run, parent)
    view.link, view.seen = link, memory.version
    if link is not None:
        memory.views.append(weakref.ref(view))


def latest(run: Pass, x: Any) -> Any:
    """`x` with every write so far applied."""
    if type(x) is BatchedNested:
        if x.memory is not None and x.seen != x.memory.version:
            if x.link is None:
                run.abort(Rerun(LoopOnly.STRIDES, "whether a write is seen here"))
            parent = latest(run, x.link.parent)
            with _catching_up(x.link.grad_mode):
                fresh = expand(x.link.take(parent), x.dims)
            x.packed, x.axes, x.seen = fresh.packed, fresh.axes, x.memory.version
            x.form = None
            x.memory.views.append(weakref.ref(x))
    elif run.ledger.has_twins and isinstance(x, Tensor) and has_twin(run, x):
        return latest(run, _twin(run, memory_of(run, x), x))
    return x


@contextlib.contextmanager
def _catching_up(grad_mode: bool) -> Iterator[None]:
    """Take a view again as it was first taken, whatever modes are on where it is next used."""
    with contextlib.ExitStack() as modes:
        if grad_mode and torch.is_inference_mode_enabled():
            modes.enter_context(torch.inference_mode(False))
        with _torch.outside_checkpoints(), torch.set_grad_enabled(grad_mode):
            yield


def has_twin(run: Pass, plain: Tensor) -> bool:
    """Whether per-example values have been written to this plain tensor's memory."""
    memory = run.ledger.memories.get(id(_torch.storage_of(plain)))
    return memory is not None and memory.base is not None


def as_held(x: BatchedNested) -> Tensor:
    """The object that the user's code has for `x`: for a twin, the plain tensor."""
    pairs = x.memory.twins.values() if x.memory is not None else ()
    return next((plain for plain, twin in pairs if twin is x), x)


def make_twin(run: Pass, plain: Tensor) -> BatchedNested:
    """The per-example twin of a plain tensor that is about to be written to."""
    policy.require_new(run, plain, "an op")
    memory = memory_of(run, plain)
    if memory.base is None:
        base = _torch.view_base(plain)
        base = plain if base is None else base
        if plain.is_inference():  # these do not know their base
            base = plain.as_strided((memory.storage.nbytes() // plain.element_size(),), (1,), 0)
            base = plain if plain.numel() == base.numel() and plain.is_contiguous() else base
        if base.requires_grad and base.is_leaf:
            run.abort(Rerun(LoopOnly.BAD_CALL, "a write to a leaf that requires grad"))
        with _autograd.where_made(base):
            root = batched(base)
        root.memory, root.seen, root.row_major = memory, memory.version, base.is_contiguous()
        memory.base, memory.twins, run.ledger.has_twins = base, {id(base): (base, root)}, True
    return latest(run, plain)


def _twin(run: Pass, memory: Memory, plain: Tensor) -> BatchedNested:
    if id(plain) not in memory.twins:
        base = memory.base
        assert base is not None
        if not (
            (plain.is_inference() or _torch.view_base(plain) is base)
            and (base.is_contiguous() and base.storage_offset() == 0 and plain.dtype == base.dtype)
        ):
            run.abort(Rerun(LoopOnly.UNTRACKED_WRITE, "to an alias that cannot be followed"))
        index = torch.arange(base.numel(), device=base.device)
        index = index.as_strided(plain.shape, plain.stride(), plain.storage_offset())

        def take(root: Any) -> BatchedNested:
            return dense(run, root.packed.reshape(run.count, index_count)[:, index])

        index_count, root = base.numel(), memory.twins[id(base)][1]
        with _catching_up(not base.is_inference()):
            twin = take(latest(run, root))
        overlaps = index.unique().numel() < index.numel() if not run.traced else 0 in index.stride()
        attach(twin, root, Link(run, root, True, None, take, overlaps))
        twin.row_major = plain.is_contiguous()
        memory.twins[id(plain)] = plain, twin
    return memory.twins[id(plain)][1]


def _root_to_write(target: BatchedNested) -> tuple[BatchedNested, list[Link]]:
    """The tensor that a write to `target` changes, and the links from `target` up to it."""
    run, root, links = target.run, target, []
    while root.link is not None:
        links.append(root.link)
        parent = root.link.parent
        root = latest(run, parent) if type(parent) is BatchedNested else make_twin(run, parent)
    memory = root.memory
    if any(link.opaque for link in links):
        run.abort(Rerun(LoopOnly.UNTRACKED_WRITE, "through `.data` or an overlapping view", True))
    if memory is not None and memory.may_be_plain():
        run.abort(Rerun(LoopOnly.UNTRACKED_WRITE, "to what may be a view of a shared tensor", True))
    reserve_copy(root)
    return root, links


def shows_root(target: BatchedNested) -> bool:
    """Whether a view's buffer is a real view of its root's, as one along fixed dims is."""
    root = target
    while type(root) is BatchedNested and root.link is not None:
        root = root.link.parent
    return (
        type(root) is BatchedNested
        and _torch.storage_of(root.packed) is _torch.storage_of(target.packed)
        and ownership.is_dense(root.packed)
    )


def write(target: BatchedNested, value: BatchedNested) -> None:
    """Give `target` this value, which has its shape and dtype and a buffer of its own."""
    run, (root, links) = target.run, _root_to_write(target)
    if links and ownership.unrecorded(root, [value]):
        return patch(root, _patch_through(root, links, target, value))
    detached = any(link.detaches or not link.grad_mode for link in links)
    tracked = torch.is_grad_enabled() and value.packed.requires_grad
    if detached and (tracked or _torch.forward_mode_active()):
        run.abort(Rerun(LoopOnly.UNTRACKED_WRITE, "through a detached view, with gradients", True))

    if links:
        places, values = _places(root, links, value)
        new = root.packed.reshape(-1).index_put((places,), values).view(root.packed.shape)
    else:
        new = expand(value, root.dims, root.axes).packed
    if detached or not torch.is_grad_enabled():
        new = _with_history_of(root.packed, new)
    root.packed = new
    _note_write(root)


def _note_write(root: BatchedNested) -> None:
    if (
        Fact.CHECKPOINTS in root.run.seen
    ):  # they keep their arguments, and must see the write as torch's do
        views = [ref() for ref in root.memory.views] if root.memory is not None else []
        torch.autograd.graph.increment_version([root, *[x for x in views if x is not None]])
    if root.memory is not None:
        if root.memory.is_input:
            root.run.note(Fact.WROTE_INPUT)
        root.memory.note_write()
        root.seen = root.memory.version


def _places(root: BatchedNested, links: list[Link], value: BatchedNested) -> tuple[Tensor, Tensor]:
    """The same views, taken of the root's element numbers, say where the values go."""
    old = root.packed
    index = root.like(ownership.numbered(root.run, old.numel(), old.device).view(old.shape))
    for link in reversed(links):
        index = link.take(index)
    return index.packed.reshape(-1), expand(value, index.dims, index.axes).packed.reshape(-1)


def _patch_through(
    root: BatchedNested, links: list[Link], view: BatchedNested, value: BatchedNested
) -> Patch:
    if not shows_root(view):
        places, values = _places(root, links, value)
        return Patch(lambda buffer: buffer.view(-1).index_put_((places,), values), contiguous=True)
    shape, strides = view.packed.shape, view.packed.stride()
    start = view.packed.storage_offset() - root.packed.storage_offset()
    values = expand(value, view.dims, view.axes).packed
    return Patch(lambda t: t.as_strided(shape, strides, t.storage_offset() + start).copy_(values))


def patch(root: BatchedNested, change: Patch) -> None:
    """Write into the buffer of a tensor that is no view."""
    _root_to_write(root)
    _note_write(root)
    if root.memory is not None:  # its views are out of date now, and must not pass for users
        views, root.memory.views = root.memory.views, []
        for ref in views:
            if type(view := ref()) is BatchedNested:
                view.packed = view.packed.new_zeros(()).expand(view.packed.shape)
    buffer = ownership.own(root, change.contiguous)
    try:
        change.write(buffer)
    except (RuntimeError, IndexError, TypeError):  # it may be half done
        root.run.abort(Rerun(LoopOnly.BAD_CALL, "a write", spoils=True))


def _with_history_of(old: Tensor, new: Tensor) -> Tensor:
    """An unrecorded write changes the values and leaves the autograd history, as in torch."""
    if not (old.requires_grad or new.requires_grad or _torch.functorch_active()):
        return new
    with _catching_up(True):
        kept = old.clone(memory_format=torch.contiguous_format)
    kept.nestvmap_stands_for = getattr(old, "nestvmap_stands_for", old)  # type: ignore[attr-defined]
    with torch.no_grad():
        return kept.copy_(new)


def in_graph(x: BatchedNested) -> Tensor:
    """The buffer whose gradient is `x`'s: an earlier one, if there were unrecorded writes since."""
    return getattr(x.packed, "nestvmap_stands_for", x.packed)
