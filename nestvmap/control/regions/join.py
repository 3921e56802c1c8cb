"""The results of a region's examples as one value of the pass, with the loop's aliasing."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.arithmetic import LIMIT
from nestvmap.batching.memory import alias
from nestvmap.batching.memory.overlap import overlap
from nestvmap.batching.memory.storages import Storages
from nestvmap.batching.number import PYTHON
from nestvmap.batching.size import make_number
from nestvmap.batching.state import Fact
from nestvmap.batching.tensor import BatchedNested, from_batch, is_batched
from nestvmap.control.regions.places import Places, Unfit, Unlike, rebuilder
from nestvmap.fallback import restore_ragged_dims
from nestvmap.nested import pack
from nestvmap.python.state import fields, objects, readers, trees
from nestvmap.python.state.snapshot import Snapshot

_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


def _open(x: Any) -> trees.Node | None:
    kind = type(x)
    if issubclass(kind, tuple):
        make = rebuilder(x.__class__)
        return trees.Node((), list(tuple.__iter__(x)), make, (x.__class__, len(x)))
    if kind not in (dict, list) and objects.can_open(x.__class__):
        return trees.open_object(x)
    return trees.open_node(x)


class Joiner:
    def __init__(self, run: Any, snapshot: Snapshot, places: Places) -> None:
        self._run, self._places = run, places
        self._old = set(map(id, snapshot.objects()))
        self._has_arrays = bool(snapshot.route.stamped.get(readers.BYTES) or snapshot.added)
        self._done: dict[tuple[int, ...], Any] = {}
        self._made: list[tuple[BatchedNested, Sequence[Tensor]]] = []

    @property
    def has_history(self) -> bool:
        return any(joined.packed.requires_grad for joined, _ in self._made)

    def join(self, column: Sequence[Any]) -> Any:
        """One value for these, of which there is one for each example."""
        originals, first = self._places.originals, column[0]
        ids = tuple([id(originals[id(x)][1] if id(x) in originals else x) for x in column])
        if len(set(ids)) == 1 and (len(ids) > 1 or ids[0] in self._old or is_batched(first)):
            return originals[id(first)][1] if id(first) in originals else first
        if (key := tuple(map(id, column))) not in self._done:
            self._done[key] = None
            self._done[key] = self._join(column), column
        if self._done[key] is None:
            raise Unfit("returns something that holds itself")
        return self._done[key][0]

    def _join(self, column: Sequence[Any]) -> Any:
        first, nodes = column[0], [None if self._is_leaf(x) else _open(x) for x in column]
        forms = [node.form if node else self._form(x) for x, node in zip(column, nodes)]
        if len(set(forms)) > 1:
            raise Unlike(forms)
        if nodes[0] is not None:
            children = zip(*[node.children for node in nodes if node])
            return nodes[0].make(list(map(self.join, children)))
        if isinstance(first, Tensor):
            self._made.append((joined := self.tensors(column), column))
            return joined
        if type(forms[0]) is not type or len(set(map(repr, column))) == 1:
            return first
        self._run.note_read()
        with _torch.lasting():
            values = torch.tensor(column, dtype=_DTYPES[type(first)], device="cpu")
        return PYTHON.lender.lend(make_number(self._run, values))

    def _is_leaf(self, x: Any) -> bool:
        if isinstance(x, Tensor) or readers.layout_of(type(x)) is readers.INERT:
            return True
        return id(x) in self._old and not issubclass(type(x), tuple)

    def _form(self, x: Any) -> Any:
        kind: Any = type(x)
        if kind in _torch.ORDINARY and x.layout == torch.strided and not x.is_nested:
            original = self._places.originals.get(id(x), (x, x))[1]
            is_old = original is not x or id(x) in self._old
            if is_old and PYTHON.lender is not None and PYTHON.lender.survey.compares_objects:
                return (id(original),)
            if kind is not torch.nn.Parameter and not (kind is Tensor and vars(x)):
                return x.ndim, x.dtype, x.device
        if kind in _DTYPES and (kind is float or abs(x) < LIMIT) and self._lends(kind):
            return kind
        if (id(x) in self._old and kind not in readers.ATOMS) or kind is fields.Field:
            return (id(x),)
        if isinstance(x, Tensor) or readers.layout_of(kind) is not readers.INERT:
            raise Unfit(f"returns a {kind.__name__}{' with attributes' * (kind is Tensor)}")
        return trees.likeness(x)

    def _lends(self, kind: type) -> bool:
        lender = PYTHON.lender
        if lender is None or not lender.may_lend(self._run):
            return False
        return kind is not bool or not lender.survey.compares

    def tensors(self, column: Sequence[Tensor]) -> BatchedNested:
        with torch.set_grad_enabled(not torch.is_inference_mode_enabled()):
            joined = from_batch(self._run, pack(column))
            if joined.axes:
                self._run.note_read()
            joined = restore_ragged_dims(joined, [each.value for each in self._places.copies])
        if joined.packed.requires_grad:  # the region's own uses of them do not pass through it
            alias.memory_of(self._run, joined).is_merged = True
            if not all(t.requires_grad for t in column):
                self._run.note(Fact.UNEVEN)
        joined.row_major = all(map(Tensor.is_contiguous, column))
        return joined

    def entangle(self) -> None:
        """Record what each new tensor may share its memory with. Call after the writes."""
        run, shared = self._run, Storages()
        for t in (*self._places.shared, *self._places.cached()):
            shared.add(t)
        given = [(each.held, list(map(_span, each.own))) for each in self._places.copies]
        for joined, column in self._made:
            spans = list(map(_span, column))
            others = [x for x, theirs in given if any(map(_overlap, spans, theirs))]
            others = list(map(run.own, others))
            repeats = any(itertools.starmap(_overlap, itertools.pairwise(sorted(spans))))
            repeats = repeats or any(overlap([t]) for t in column if not t.is_contiguous())
            others += [t for t in column if repeats or t in shared or self._is_array(t)][:1]
            for other in others:
                alias.memory_of(run, joined).entangle(alias.memory_of(run, other))
            given.append((joined, spans))

    def _is_array(self, t: Tensor) -> bool:
        """Whether this may be the memory of an array that the region has found."""
        return self._has_arrays and not _torch.storage_of(t).resizable()


def _span(t: Tensor) -> tuple[int, int]:
    """Addresses, as a tensor that has been through NumPy has a storage of its own."""
    storage = _torch.storage_of(_torch.unwrapped(t))
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _overlap(a: tuple[int, int], b: tuple[int, int]) -> bool:
    return max(a[0], b[0]) < min(a[1], b[1])
