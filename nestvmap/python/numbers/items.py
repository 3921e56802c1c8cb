"""What belongs to an item of a mapped list as an object: its identity, class and attributes."""

from __future__ import annotations

import gc
import itertools
import sys
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.signals import Rerun
from nestvmap.batching.state import THREAD
from nestvmap.batching.tensor import OWN_ATTRIBUTES, BatchedNested, users_attributes
from nestvmap.python.numbers import clues, sites
from nestvmap.python.numbers.sites import takes_numbers
from nestvmap.python.state.edits import Given
from nestvmap.python.state.fields import Field
from nestvmap.python.state.mentions import mentions
from nestvmap.python.state.readers import MISSING, package
from nestvmap.python.state.snapshot import Snapshot

_CONTAINERS = Tensor, dict, list, tuple
_TABLES = dict, set, frozenset, weakref.WeakSet, weakref.WeakKeyDictionary


class _Attribute:
    """On the class of the wrappers, for a name that some item has had. It is read as a field is."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, x: Any, kind: type | None = None) -> Any:
        value = MISSING
        if x is not None and x.source is not None and x.run.alive and not x.run.busy:
            values = {i: vars(x.source(i)).get(self.name, MISSING) for i in x.run.indices}
            value = Field(self.name, values, x.run, False).read()
        if value is MISSING:
            raise AttributeError(f"'Tensor' object has no attribute {self.name!r}")
        return value


def introduce(x: BatchedNested, items: Sequence[Tensor], mentioned: frozenset[str]) -> None:
    """Give an input the class and the attributes of the caller's tensors."""
    kinds = list(map(type, items))
    if torch.nn.Parameter in kinds:
        if kinds.count(kinds[0]) < len(kinds) and mentioned & {"Parameter", "type", "__class__"}:
            needs_loop(x.run, "class")
        vars(x)["__class__"] = kinds[0]
    for name in set().union(*filter(None, map(vars, items))):
        taken = name in OWN_ATTRIBUTES or hasattr(Tensor, name)
        if (taken and name in mentioned) or ("__dict__" in mentioned and name[:1] != "_"):
            needs_loop(x.run, f"attribute `{name}`")
        elif not (taken or name in vars(BatchedNested)):
            setattr(BatchedNested, name, _Attribute(name))


def has_new_attribute(x: Any, item: Tensor) -> bool:
    """Whether the function has set one on this input, which in the loop the caller's would have."""
    return any(vars(item).get(name, MISSING) is not y for name, y in users_attributes(x).items())


def may_be_told(given: Given, snapshot: Snapshot, compares: bool) -> bool:
    """Whether the function could look up an item by its identity, or find it with `is`.

    A tensor's own `__hash__` notices a look-up, for as long as it is a wrapper.
    """
    indices, plain = given.run.indices, given.run.plain
    columns = [
        [id(items[i]) for i in indices]
        for x, items in given.originals.values()
        if (compares or plain or not isinstance(x, _CONTAINERS))
        and any(items[i] is not x for i in indices)
    ]
    if compares and any(len(set(row)) < len(row) for row in zip(*columns)):
        return True
    ids = set().union(*columns)
    if not ids:
        return False
    if compares:
        kinds = {type(items[i]) for _, items in given.originals.values() for i in indices}
        inside = gc.get_referents(*snapshot.at(snapshot.route.passed_over))
        return _has_any(ids, snapshot.of_classes(kinds.__contains__)) or _has_any(ids, inside)
    return _are_keys(ids, snapshot)


def could_tell_a_copy(x: Tensor, snapshot: Snapshot) -> bool:
    """Whether the code in `snapshot` could tell each example's copy of `x` from the loop's own."""
    is_input = type(x) is BatchedNested and x.source is not None
    own = list(map(x.source, x.run.indices)) if is_input else []  # type: ignore[attr-defined]
    names = set().union(users_attributes(x), *map(vars, own))
    if torch.nn.Parameter in map(type, own):
        names |= {"Parameter", "type", "__class__"}
    if names:
        names |= {"vars", "__dict__"}
    elif not own:
        return False
    large = snapshot.route.large_packages
    for code, scope in snapshot.route.functions:
        if takes_numbers(scope) and package(scope.get("__name__")) not in large:
            found = mentions(code)
            asks = own and "id" in found.variables and "id" not in scope
            if not names.isdisjoint(found.names) or (asks and not clues.asks_in_vain(code, "id")):
                return True
    return bool(own) and _are_keys(set(map(id, own)), snapshot)


def _are_keys(ids: set[int], snapshot: Snapshot) -> bool:
    tables = snapshot.of_classes(lambda kind: issubclass(kind, _TABLES))
    return any(_has_any(ids, x) for x in tables if not _has_atoms(x))


def _has_any(ids: set[int], things: Iterable[Any]) -> bool:
    return not ids.isdisjoint(map(id, things))


def _has_atoms(table: Any) -> bool:
    """A vocabulary is not searched."""
    return len(table) > 256 and {*map(type, itertools.islice(table, 256))} <= {str, int, bytes}


def needs_loop(run: Any, what: str = "identity") -> None:
    if run is not None and run.alive and not run.traced:
        run.spoil(Rerun(LoopOnly.OWN_OBJECT, what))


def _hash(x: BatchedNested) -> int:
    asked = x.source is not None and THREAD.run is not None and not THREAD.run.busy
    if asked and sites.package(sys._getframe(1)) not in ("nestvmap", "torch"):
        needs_loop(x.run)
    return id(x)


BatchedNested.__hash__ = _hash  # type: ignore[method-assign, assignment]
