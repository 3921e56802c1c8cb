"""The state of the user's modules, which in the loop passes from each example to the next.

A pass stands for many trips of the loop only if none of them would leave the next a different
module. If a pass did change one, it is still right for its first example. So the module gets that
example's values, and the scheduler runs the others again.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nestvmap._compat import _autograd, _torch
from nestvmap.batching.memory import alias
from nestvmap.batching.memory.storages import Storages
from nestvmap.batching.number import Number
from nestvmap.batching.signals import Signal
from nestvmap.batching.state import THREAD, Pass
from nestvmap.batching.tensor import BatchedNested, is_batched, to_batch
from nestvmap.call.contents import MISSING, TABLES, WHOLE, Change, Contents, differences, identity
from nestvmap.python.state.reach import reachable

_HOOKS = frozenset(name for name in TABLES if "hook" in name)
_NO_VALUES = _HOOKS | {"_modules", "_non_persistent_buffers_set"}
_SWAPPED = "_parameters", "_buffers"  # `functional_call` writes to these directly, and back
_NOT_STATE = (nn.Module, types.FunctionType, types.MethodType, functools.partial)


class Journal:
    """How one module stood before it was first assigned to."""

    def __init__(self, module: nn.Module) -> None:
        own, self.module = vars(module), weakref.ref(module)
        tables = {"": own} | {name: own[name] for name in TABLES if name in own}
        self.tables = {kind: (t, dict(t)) for kind, t in tables.items() if kind not in _SWAPPED}
        self.swapped = [(tables[kind], dict[str, Any]()) for kind in _SWAPPED if kind in tables]
        self.assigned: dict[str, Any] = {}

    def note(self, name: str, value: Any) -> None:
        for table, before in self.swapped:
            before.setdefault(name, table.get(name, MISSING))
        self.assigned[name] = value

    def changes(self) -> list[Change]:
        found = [
            change
            for kind, (table, before) in self.tables.items()
            if kind not in _HOOKS
            for change in differences(table, before)
        ] + [
            Change(table, name, old, table.get(name, MISSING))
            for table, before in self.swapped
            for name, old in before.items()
            if name not in table or table[name] is self.assigned[name]  # or else swapped back
        ]
        return [change for change in found if change.old is not change.new]

    def restore(self) -> None:
        for change in self.changes():
            change.undo()
        for table, before in (self.tables[kind] for kind in _HOOKS & self.tables.keys()):
            for key in table.keys() - before.keys():  # a hook that is gone was meant to go
                del table[key]


class Modules:
    """Follows the modules of one call, one pass or example at a time."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self._roots = roots
        self.touched: dict[int, Journal] = {}  # by the id of each module that was assigned to
        self._attached: list[Any] = []  # what the call has given to modules so far
        self._outside: Storages | None = None
        self._contents: Contents | None = None

    def watch(self, wanted: bool = True) -> None:
        """Call before a pass or an example: whether to see changes that are no assignment."""
        if not wanted:
            self._contents = None
        elif self._contents is None or self._resized() or self._contents.changes():
            self._contents = Contents(self._roots)

    def note(self, module: nn.Module, name: str, value: Any) -> None:
        """Call before one of the module's attributes is set."""
        journal = self.touched.get(id(module))
        if journal is None or journal.module() is not module:
            journal = self.touched[id(module)] = Journal(module)
        journal.note(name, value)

    def _changes(self) -> list[Change]:
        found = self._assignments() + (self._contents.changes() if self._contents else [])
        return list({(id(c.holder), identity(c.name)): c for c in found}.values())

    def _assignments(self) -> list[Change]:
        return [c for j in self.touched.values() if j.module() is not None for c in j.changes()]

    def _resized(self) -> bool:
        return self._contents is not None and self._contents.resized()

    def changed(self) -> bool:
        """Whether a module now differs from what it was before this pass or example."""
        return self._resized() or any(not _equal(c.old, c.new) for c in self._changes())

    def was_set_up(self) -> bool:
        """Whether a module has set a flag or gained an object, as it does on first use.

        Tensors and numbers do not count: they are caches or state, and can be taken back.
        """
        return any(
            (old is MISSING or old is None or type(old) is bool)
            and not all(map(_is_data, _leaves(new)))
            for _, _, old, new in self._changes()
        )

    def accept(self) -> None:
        """Let the changes stand, and start afresh."""
        if self._outside is None:
            self._attached += [change.new for change in self._assignments()]
        self.touched = {}

    def restore(self) -> None:
        """Take the changes back, and start afresh."""
        for journal in self.touched.values():
            journal.restore()
        if self._contents is not None:
            for change in self._contents.changes():
                change.undo()
            self._contents.remove_new_hooks()
        self.touched, self._contents = {}, None

    def outside(self) -> Storages:
        """The tensors that the function could reach before the call."""
        if self._outside is None:
            attached = [*self._attached, *(change.new for change in self._changes())]
            new = {id(x): x for x in reachable(attached, (types.FunctionType, types.MethodType))}
            self._outside = Storages()
            for x in reachable(self._roots):
                if issubclass(type(x), Tensor) and not is_batched(x) and id(x) not in new:
                    self._outside.add(x)
        return self._outside

    def make_plain(self, run: Pass, in_step: bool) -> bool:
        """After a pass, put one example's values where modules hold per-example ones.

        Returns whether the pass changed something that later examples may depend on. `in_step`
        says that all examples so far have taken the same way through the function.
        """
        escaped = run.ledger.has_twins or run.batch.live_tensors() or run.batch.live_numbers()
        if not (escaped or self.touched):
            return self.changed()
        with _torch.no_torch_function():
            changes, stores = self._changes(), list(self._stores(run)) if escaped else []
            assigned = {(id(c.holder), identity(c.name)) for c in changes}
            lists = {id(c.new) for c in changes if type(c.new) is list}
            lists |= {id(c.holder) for c in changes if c.name is WHOLE}
            only_records = (
                in_step
                and not self._resized()
                and all((id(x), identity(key)) in assigned or id(x) in lists for x, key in stores)
                and all(_is_record(change, run.ledger.shared) for change in changes)
            )
            varies = any(_varies(run, x) for holder, key in stores for x in _leaves(holder[key]))
            place = run.count - 1 if only_records else 0
            for holder, key in stores:
                holder[key] = _mapped(lambda x: _of_example(run, x, place), held := holder[key])
                for journal in self.touched.values():
                    if journal.assigned.get(key) is held:
                        journal.assigned[key] = holder[key]
            return not only_records and (varies or self.changed())

    def _stores(self, run: Pass) -> Iterator[tuple[Any, Any]]:
        """Each container that belongs to a module, and key, at which there is a value of `run`."""
        touched = [journal.module() for journal in self.touched.values()]
        modules = [x for x in reachable([*self._roots, *touched]) if issubclass(type(x), nn.Module)]
        state = [x for m in modules for name, x in vars(m).items() if name not in _NO_VALUES]
        holders: dict[int, Any] = {}
        for x in (*modules, *reachable(state, _NOT_STATE)):
            if not issubclass(type(x), (dict, list, collections.deque)):
                closed = issubclass(type(x), (Tensor, Number, Pass, type, types.ModuleType))
                x = vars(x) if type(x).__dictoffset__ and not closed else ()
            holders[id(x)] = x
        kinds = (tuple, Number, Tensor if run.ledger.has_twins else BatchedNested)
        for holder in holders.values():
            for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
                if issubclass(type(value), kinds) and any(
                    _belongs(run, x) for x in _leaves(value, tuple)
                ):
                    yield holder, key


@contextlib.contextmanager
def unfollowed(wrapper: nn.Module) -> Iterator[None]:
    """What a DDP or FSDP module sets up meanwhile is not the model's state."""
    followed, THREAD.modules = THREAD.modules, None
    contents = followed and followed._contents
    try:
        with contents.overlooking(wrapper) if contents else contextlib.nullcontext():
            yield
    finally:
        THREAD.modules = followed


def _leaves(value: Any, containers: Any = (tuple, list)) -> list[Any]:
    if issubclass(type(value), containers):
        return [leaf for part in value for leaf in _leaves(part, containers)]
    return [value]


def _mapped(f: Callable[[Any], Any], value: Any) -> Any:
    if not issubclass(type(value), tuple):
        return f(value)
    return getattr(value, "_make", type(value))([_mapped(f, part) for part in value])


def _belongs(run: Pass, x: Any) -> bool:
    if is_batched(x):
        return x.run is run
    return run.ledger.has_twins and issubclass(type(x), Tensor) and alias.has_twin(run, x)


def _is_data(x: Any) -> bool:
    return issubclass(type(x), (Tensor, Number, int, float)) and type(x) is not bool


def _varies(run: Pass, x: Any) -> bool:
    """Whether this may differ between examples. `torch.func`'s copies of a weight do not."""
    if type(x) is BatchedNested and not x.axes and not (x.memory and x.memory.version):
        return x.run is run and _torch.unwrapped(x.packed).stride(0) != 0
    return _belongs(run, x)


def _of_example(run: Pass, x: Any, place: int) -> Any:
    if not _belongs(run, x):
        return x
    if isinstance(x, Number):
        return x.values[place].item()
    with contextlib.suppress(Signal):  # it has spoiled the pass, so the loop will set it again
        x = alias.latest(run, x)
    with _autograd.where_made(x.packed):
        return to_batch(x)[place].clone()


def _is_record(change: Change, read: Storages) -> bool:
    """Whether this only replaces tensors that the pass has not read, like `self.last = y`."""
    old, new = _leaves(change.old), _leaves(change.new)
    tensors = (Tensor, weakref.ref, type(None))  # torch's RNNs keep weak references to weights
    return (
        all(issubclass(type(x), tensors) for x in (*old, *new))
        and [x is None for x in old] == [x is None for x in new]
        and not any(type(x) is BatchedNested or x in read for x in old if isinstance(x, Tensor))
    )


def _equal(old: Any, new: Any) -> bool:
    if old is new or is_batched(new) or is_batched(old):
        return old is new
    if type(old) is not type(new) and not {type(old), type(new)} <= _torch.ORDINARY:
        return False
    if isinstance(old, (tuple, list)):
        return len(old) == len(new) and all(map(_equal, old, new))
    if isinstance(old, weakref.ref):  # what it refers to is compared where that is kept
        return True
    if isinstance(old, Tensor):
        old, new = _torch.unwrapped(old), _torch.unwrapped(new)
        alike = (old.dtype, old.device, old.layout) == (new.dtype, new.device, torch.strided)
        return alike and not old.is_meta and old.equal(new)
    return isinstance(old, (int, float, str, torch.dtype, torch.device)) and old == new
