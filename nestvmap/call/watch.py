"""Whether what some examples have changed could be seen by the others."""

from __future__ import annotations

import functools
import threading
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.memory.storages import Storages
from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.signals import Rerun
from nestvmap.batching.state import Fact
from nestvmap.call.inputs import Mapped
from nestvmap.call.writeback import Overlaps
from nestvmap.control.regions.learning import Regions
from nestvmap.errors import NestvmapError
from nestvmap.interpreter.guard import Guard
from nestvmap.interpreter.run import Run
from nestvmap.python.state import leftovers, readers
from nestvmap.python.state.edits import Given
from nestvmap.python.state.mentions import mentions
from nestvmap.python.state.outside import Outside
from nestvmap.python.state.snapshot import Change, Snapshot


class Watch:
    """One call's snapshot, which is taken again whenever it has gone out of date."""

    def __init__(self, roots: dict[str, Any], mapped: Sequence[Mapped], same: bool) -> None:
        """With `same`, every example finds the generators as the first one did."""
        self._roots, self._mapped, self._same, self._stale = roots, mapped, same, False
        self.regions = Regions()
        self._changes: list[Change] = []

    @functools.cached_property
    def snapshot(self) -> Snapshot:
        return Snapshot(self._roots)

    def include(self, reached: dict[str, Any]) -> None:
        """Add what the function gets with some of its examples."""
        for name, x in reached.items():
            if self._roots.setdefault(name, x) is not x and isinstance(x, type):
                self._roots[f"{name} ({x.__name__})"] = x
        self._stale = "snapshot" in vars(self)

    @functools.cached_property
    def _overlaps(self) -> Overlaps:
        return Overlaps(self._mapped)

    def begin(self, guard: Guard, in_turn: bool) -> None:
        """Call before a pass or some examples. `in_turn`: no later example has a result yet."""
        if self._stale:
            self.snapshot.added.clear()
            self.snapshot.retake()
        self._guard, self._in_turn, self._stale = guard, in_turn, True
        self._overlooks = False
        self._inputs, self._name = len(guard.inputs), ""
        self.outside = Outside(self.snapshot)
        # Another thread's draws from torch's generator are common, and would look the same.
        self._drawn = torch.get_rng_state() if threading.active_count() == 1 else None
        guard.shared.clear()

    def begin_loop(self, guard: Guard) -> None:
        """The same for examples in the loop, which have the caller's own items."""
        self.begin(guard, in_turn=True)
        if self._overlaps.shared:
            self.add("an item that several examples share", self._overlaps.shared)

    def close(self) -> None:
        """Let go of the user's objects. A checkpoint keeps its pass, and with that this."""
        if self.__dict__:
            self.regions.close()
        self.__dict__ = {}

    def generators(self) -> tuple[list[torch.Generator], bool]:
        """Torch's that the function can reach, and whether any draw from them must be its own."""
        found = self.snapshot.of_classes(lambda kind: kind is torch.Generator)
        scripted = bool(self.snapshot.of_classes(lambda k: k.__module__.startswith("torch.jit")))
        return found, scripted or threading.active_count() == 1

    def reads_generators(self) -> bool:
        """Whether the function may look at the state of one, which leaves no trace."""
        names = self.snapshot.route.names
        if "get_state" in names and ("default_generator" in names or self.generators()[0]):
            return True
        # Not in all the code that a library merely names: that of peft has `fork_rng`.
        reads, route = {"get_rng_state", "get_rng_state_all", "fork_rng"}, self.snapshot.route
        return not reads.isdisjoint(names) and (
            any(code.co_name in reads for code in route.codes)
            or any(not reads.isdisjoint(mentions(code).names) for code in route.own_codes)
        )

    def forget(self) -> None:
        """Examples run unwatched."""
        self._stale = True

    def add(self, name: str, x: Any) -> None:
        self.snapshot.watch(name, x)

    def objects(self) -> list[Any]:
        return self.snapshot.objects()

    @property
    def reversible(self) -> bool:
        return not self.snapshot.route.lasting

    def may_map(self) -> bool:
        """Whether the function may call vmap, and its pass could be repeated if it does not."""
        ours = lambda x: readers.module_of(type(x)) == "nestvmap.transform" or (
            type(x) is types.FunctionType and x.__name__ == "vmap"
        )  # fmt: skip
        named = "vmap" in self.snapshot.route.names
        return self.reversible and (named or any(map(ours, self.objects())))

    def tensors(self) -> Storages:
        return self.snapshot.tensors()

    def others_see(self, run: Run | None, tensors: Sequence[Tensor], items: Sequence[Any]) -> bool:
        """Whether another example can get at these parts of an example's input."""
        if not (tensors or items):
            return False
        known = (
            self._overlaps.memory,
            self.tensors(),
            *([run.ledger.shared] if run and not run.plain else []),
        )
        seen = any(t in storages for storages in known for t in tensors)
        unseen = set(map(id, self.snapshot.beneath())) if self.snapshot.route.large else ()
        shared = self._overlaps.twice.union(unseen) if unseen else self._overlaps.twice
        return seen or not shared.isdisjoint(map(id, (*items, *tensors)))

    def note_shared_write(self) -> None:
        self._name = "an input that other examples share"

    def _look(self) -> list[Change]:
        guard, found = self._guard, self.snapshot.changes()
        self._stale = bool(found) or bool(self.snapshot.added)
        if self._same:
            found = [change for change in found if change.stamp is not readers.DRAWS]
        statistics = {id(earlier.target) for earlier in guard.statistics}
        self._changes = [c for c in found if id(c.holder) not in statistics] + self.outside.changes
        if guard.shared:
            self._name = f"a tensor of shape {tuple(guard.shared[0].memory.shape)}"
        elif self.others_see(None, guard.written(self._inputs), ()):
            self.note_shared_write()
        return leftovers.visible(self._changes)

    def _first_name(self, changes: Sequence[Change]) -> str | None:
        return changes[0].label if changes else self._name or None

    def after_loop(self, any_change: bool) -> str | None:
        """What the examples have changed. Unless `any_change`, only what makes packed
        inputs out of date counts.
        """
        changes = self._look()
        if not any_change:
            changes, self._name = [c for c in changes if self._overlaps.is_input(c.holder)], ""
        return self._first_name(changes)

    def libraries(self) -> frozenset[str]:
        """The large packages, which a region need not watch. If the pass then turns out to have
        changed something, the region may have done so for each example.
        """
        found = frozenset(self.snapshot.route.large_packages)
        self._overlooks |= bool(found)
        return found

    def has_only_drawn(self) -> bool:
        """Whether the last look has found only draws from Python's and NumPy's generators."""
        changes = leftovers.visible(self._changes)
        return not self._name and all(change.stamp is readers.DRAWS for change in changes)

    def after_pass(self, run: Run, given: Given) -> str | None:
        """What the pass has changed for later examples, if anything. It then stands for its first.

        Either way, no per-example value stays in the user's objects, unless the pass is doomed.
        """
        changes, indices = self._look(), run.indices
        hidden = self._drawn is not None and not (Fact.DREW in run.seen or run.plain)
        if hidden and not self._drawn.equal(torch.get_rng_state()):  # type: ignore[union-attr]
            self._name = self._name or "torch's generator, out of vmap's sight"
        if not (changes or self._name):
            return None
        if changes and self._overlooks:
            run.spoil(Rerun(LoopOnly.CHANGE, changes[0].label))
        in_turn = self._in_turn and indices[-1] - indices[0] < len(indices)
        records = not (run.plain or self._name) and leftovers.are_records(
            changes, self._changes, run.ledger.shared
        )
        if records and (in_turn or not leftovers.visible(changes, history=False)):
            if not run.doomed:
                last = functools.partial(leftovers.of_last_example, run)
                real = lambda x: y if (y := given.own(x, indices[-1])) is not x else last(x)
                leftovers.replace(changes, real, self.objects())
            return None
        if not run.doomed:
            run.leave_batch(Rerun(LoopOnly.CHANGE, self._first_name(changes) or ""))
        if not run.doomed:
            real = lambda x: leftovers.real_number(given.own(x, indices[0]))
            leftovers.replace(self._changes, real, self.objects())
        return self._first_name(changes)

    def can_take_back(self) -> bool:
        return all(change.put is not None for change in self._changes)

    def take_back(self, run: Run | None = None) -> None:
        """Undo a pass whose examples will run again, or that the call does not survive."""
        guard, logged = self._guard, Storages()
        for earlier in (*guard.shared, *guard.inputs[self._inputs :]):
            logged.add(earlier.target)
        if run is None:
            self._changes = self.snapshot.changes()
        lasting = self.snapshot.undo(self._changes)
        guard.take_back(self._inputs)
        self._stale = True
        with _torch.no_torch_function():
            lasting = [
                c for c in lasting if not (c.stamp is readers.VERSION and c.holder in logged)
            ]
        if run is not None and lasting:
            if run.spoiled is not None and run.spoiled.__cause__ is not None:
                raise run.spoiled.__cause__  # as the loop does, having made the same change
            raise NestvmapError(
                f"vmap: the function changes {lasting[0].label}, which cannot be taken back, in a "
                f"pass that has to be repeated, as {run.spoiled or 'it taints gradients'}. "
                "Make that change outside the function, or use a loop."
            )
