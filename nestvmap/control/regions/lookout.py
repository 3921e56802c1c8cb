"""Whether a region has done anything that its examples may do only in the loop's order."""

from __future__ import annotations

import contextlib
from types import FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from nestvmap._compat import _autograd, _torch
from nestvmap.batching.memory.storages import Storages
from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.registry import Op, name_of
from nestvmap.batching.state import Fact
from nestvmap.batching.tensor import is_batched, operands
from nestvmap.batching.traits import AUTOGRAD_STATE, READS_STRIDES, TRAITS, traits_of
from nestvmap.control.regions import dice
from nestvmap.control.regions.places import Copies, Places, Unfit
from nestvmap.interpreter.guard import Earlier
from nestvmap.interpreter.run import ACCUMULATES
from nestvmap.python.state import leftovers, mentions, readers
from nestvmap.python.state.snapshot import Snapshot

# Copying this many bytes of shared tensors costs less than watching the ops of one example.
CHEAP_COPY = 1 << 17
# Code that has one of these names may do what no comparison shows afterwards.
_TRACELESS = frozenset(
    """backward grad grad_fn is_leaf register_hook retain_grad requires_grad_ detach_ enable_grad
    set_grad_enabled stride storage_offset data_ptr untyped_storage storage as_strided is_contiguous
    is_set_to""".split()  # noqa: SIM905
)
_DIFFERENTIATES = frozenset(
    "autograd func functorch requires_grad nn optim jit compile _base _version".split()  # noqa: SIM905
)
_REQUIRES_GRAD = torch.Tensor.requires_grad.__get__  # type: ignore[attr-defined]
# Whether these give a view depends on strides.
_RESHAPES = frozenset(("reshape", "reshape_as", "flatten", "ravel", "contiguous"))


class Lookout(TorchFunctionMode):
    """It sees the examples' ops only where it has to, as that doubles the time of a small one."""

    def __init__(self, run: Any, snapshot: Snapshot, places: Places) -> None:
        self._run, self._snapshot, self._first_node = run, snapshot, _autograd.next_node_number()
        self._strides = Storages()  # of the tensors that may have other strides in the loop
        self._aliases = Storages()  # and of those that may therefore have other views
        for t in (t for each in places.copies if not each.has_strides for t in each.own):
            self._strides.add(t)
        shared = [
            *places.shared,
            *places.cached(),
            *(t for each in snapshot.added for t in _tensors(each)),
        ]
        self._shared, self._trained = Storages(), any(t.requires_grad for t in shared)
        for t in shared:
            self._shared.add(t)
            run.ledger.shared.add(t)
        codes = snapshot.route.own_codes
        names = frozenset[str]().union(*(mentions.mentions(code).variables for code in codes))
        self._reshapes = not _RESHAPES.isdisjoint(names)
        self.always = (
            run.guard.together
            or (Fact.UNEVEN in run.seen and "requires_grad" in names)
            or not _TRACELESS.isdisjoint(names)
            or (not all(each.has_strides for each in places.copies) and self._reshapes)
            or not all(map(_is_ordinary, shared))
            or sum(t.nbytes for t in shared) > CHEAP_COPY * run.count
        )
        # A size that the walk has missed would reach torch as garbage.
        self.first = bool(snapshot.route.large_packages or snapshot.route.passes_over)
        self._saved = [] if self.always else list(map(Earlier.of, shared))
        fixed = [] if run.randomness == "different" else dice.in_torch(snapshot, run.device)
        self._states = [(generator, generator.get_state()) for generator in fixed]
        self._unfit: Unfit | None = None
        given = [*shared, *(each.own[0] for each in places.copies)]
        idle = not (self.always or any(t.requires_grad for t in given)) and _is_plain(snapshot)
        # Small ops are a quarter faster without it. Writes are told by their values.
        self.autograd = _autograd.bypassed if idle else contextlib.nullcontext

    def __torch_function__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = args, kwargs or {}
        found = operands(call, [])
        if unfit := self._objection(op, call, found):
            self._unfit = unfit
            raise unfit
        out = op(*args, **call[1])
        if any(t in self._strides for t in found):
            name = (TRAITS.get(op) or traits_of(op)).name
            for t in operands((out,), []):
                if t.ndim and name != "contiguous":
                    self._strides.add(t)
                if name in _RESHAPES:
                    self._aliases.add(t)
                    self._aliases.add(found[0])
        return out

    def _objection(self, op: Op, call: Any, found: list[Any]) -> Unfit | None:
        traits, run = TRAITS.get(op) or traits_of(op), self._run
        if any(map(is_batched, found)):
            return Unfit("finds a per-example value in a place that vmap does not follow")
        if not run.context.may_record and run.context.outermost and torch.is_grad_enabled():
            run.start_recording()
        if op in READS_STRIDES and any(t in self._strides for t in found):
            return Unfit(name_of(op), LoopOnly.STRIDES)
        if traits.exposes and self._reshapes and found[0] in self._strides:  # NumPy has them too
            self._aliases.add(found[0])
        if op == _REQUIRES_GRAD and Fact.UNEVEN in run.seen and found[0].requires_grad:
            return Unfit("requires_grad", LoopOnly.UNEVEN)
        if traits.higher_order:
            return Unfit(f"calls {name_of(op)}")
        asks = traits.autograd or op in AUTOGRAD_STATE
        if asks and _autograd.nodes_behind([t.grad_fn for t in found], 0, self._first_node):
            return Unfit(name_of(op), LoopOnly.AUTOGRAD_GRAPH)
        if op in ACCUMULATES and self._trained:
            return Unfit(name_of(op), LoopOnly.AUTOGRAD_GRAPH)
        if run.guard.together and traits.normalises(*call):
            return Unfit("has a BatchNorm")
        if traits.exposes and found[0] in self._shared and self.always:
            self._saved.append(Earlier.of(found[0]))
        for t in traits.targets(*call):
            if t in self._aliases:
                return Unfit("whether a write is seen here", LoopOnly.STRIDES)
            if t in self._shared:
                return Unfit(f"changes a tensor of shape {tuple(t.shape)}")
        return None

    def check(self, lent: list[Any]) -> None:
        """Raise if anything has changed, but for the generators that are `lent`."""
        if self._unfit is not None:
            raise self._unfit
        for change in leftovers.visible(self._snapshot.changes(), history=False):
            if not (change.stamp is readers.DRAWS and any(change.holder is x for x in lent)):
                raise Unfit(f"changes {change.label}")
        if any(not state.equal(generator.get_state()) for generator, state in self._states):
            raise Unfit('draws random numbers, and randomness is not "different"')

    def check_tensors(self, written: list[Copies]) -> None:
        if any(t in self._aliases for copies in written for t in copies.own):  # through NumPy
            raise Unfit("whether a write is seen here", LoopOnly.STRIDES)
        for earlier in self._saved:
            if earlier.differs():
                raise Unfit(f"changes a tensor of shape {tuple(earlier.target.shape)}")

    def take_back(self) -> bool:
        """Undo what the examples have changed. Returns whether all of it could be."""
        lasting, undone = self._snapshot.undo(self._snapshot.changes()), Storages()
        for earlier in reversed(self._saved):
            if earlier.differs():
                with contextlib.suppress(RuntimeError):  # as the write itself was refused
                    earlier.restore()
                undone.add(earlier.target)
                self._run.guard.shared.append(earlier)  # its version has moved on
        for generator, state in self._states:
            generator.set_state(state)
        return all(c.stamp is readers.VERSION and c.holder in undone for c in lasting)


def _is_plain(snapshot: Snapshot) -> bool:
    """Whether no transform is open, and no reachable code can take a derivative."""
    route, functions = snapshot.route, snapshot.of_classes(lambda kind: kind is FunctionType)
    if route.large_packages or _torch.functorch_active() or _torch.forward_mode_active():
        return False
    homes = {readers.package(f.__globals__.get("__name__")) for f in functions}
    return "torch" not in homes and _DIFFERENTIATES.isdisjoint(route.names)


def _tensors(snapshot: Snapshot) -> list[Any]:
    return snapshot.at(snapshot.route.stamped.get(readers.VERSION, ()))


def _is_ordinary(t: Any) -> bool:
    plain = type(t) in _torch.ORDINARY and t.layout == torch.strided
    return plain and not (t.is_meta or t.is_nested)
