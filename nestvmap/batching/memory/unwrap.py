"""A pass that is down to one example makes its values plain tensors, and goes on as the loop does.

The user's variables must stay valid, so each wrapper object turns into a plain tensor in place.
Inputs become the caller's memory again, and views are taken again from their parents.

Three things can then differ from the loop's: strides, whether a reshape made a view, and the
autograd history up to here. `Doubts` notices when the rest of the function depends on one of them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _autograd
from nestvmap.batching.memory import policy
from nestvmap.batching.memory.storages import Storages
from nestvmap.batching.number import Number
from nestvmap.batching.registry import RULES, Alias, Op
from nestvmap.batching.state import Pass
from nestvmap.batching.tensor import BatchedNested, operands, to_batch, users_attributes
from nestvmap.batching.traits import AUTOGRAD_STATE, READS_STRIDES, RESHAPE_IN_PLACE, Traits

_SETTERS = "__set__", "requires_grad_"
_CERTAIN = (Alias.FRESH, Alias.NEW, Alias.VIEW)


class Doubts:
    """Where the tensors that came out of wrappers may be unlike the loop's."""

    def __init__(self) -> None:
        self.strides = Storages()  # of tensors whose strides are not known, and what came of them
        self.aliases = Storages()  # that may share memory in the loop and not here, or the reverse
        self.inputs = Storages()  # here they are views of the caller's tensors
        self.saved = Storages()  # autograd may have saved the packed values instead of these
        self.stale = False  # a write may or may not have reached some tensor
        self.nodes = 0, 0  # the numbers of autograd's nodes on packed buffers

    def matter(self, op: Op, traits: Traits, call: Any, found: list[Tensor]) -> bool:
        """Whether this op could give something else than in the loop."""
        if traits.autograd or op in AUTOGRAD_STATE:
            return bool(_autograd.nodes_behind([t.grad_fn for t in found], *self.nodes))
        written = found[:1] if traits.exposes or traits.name in _SETTERS else traits.targets(*call)
        if (op in RESHAPE_IN_PLACE or traits.needs_real) and any(t in self.inputs for t in written):
            return True
        return any(
            t in self.aliases or (t in self.saved and not t.requires_grad) for t in written
        ) or (op in READS_STRIDES and any(t in self.strides for t in found))

    def spread(self, op: Op, found: list[Tensor], out: Any) -> None:
        """Pass doubts on from an op's operands to its results."""
        if any(t in self.strides for t in found):
            reshapes = op in RULES and RULES[op].alias not in _CERTAIN
            for t in operands((out,), []):
                if t.ndim:
                    self.strides.add(t)
                if reshapes:
                    self.aliases.add(t)
                    self.aliases.add(found[0])


def unwrap_all(run: Pass, first_node: int, overwrite: Callable[[Tensor, Tensor], bool]) -> Doubts:
    """Make every wrapper of a pass with one example plain.

    `overwrite(input, value)` gives an input what the pass has written to it so far, if it can.
    """
    unwrapper = _Unwrapper(run, overwrite)
    for x in run.batch.live_tensors():
        unwrapper.unwrap(x)
    run.ledger.memories, run.ledger.has_twins = {}, False
    unwrapper.doubts.nodes = first_node, _autograd.next_node_number()
    return unwrapper.doubts


class _Unwrapper:
    def __init__(self, run: Pass, overwrite: Callable[[Tensor, Tensor], bool]) -> None:
        self.run, self.overwrite, self.doubts = run, overwrite, Doubts()
        pairs = [pair for memory in run.ledger.memories.values() for pair in memory.twins.values()]
        self.held = {id(twin): plain for plain, twin in pairs}
        self.roots = Counter(id(x.memory) for x in run.batch.live_tensors() if x.link is None)

    def unwrap(self, x: Any) -> Any:
        if type(x) is not BatchedNested:
            return x.item() if isinstance(x, Number) else x
        if x.link is not None:  # first, as it may be at another level of torch.func
            self.unwrap(x.link.parent)
        with _autograd.where_made(x.packed):
            if x.link is None:
                plain = self._root(x)
                self._doubt_aliases(x, plain)
            elif id(x) in self.held:
                plain = self.held[id(x)][...]
            else:
                plain = x.link.take_plain(self.unwrap)
        item = plain if x.source is None else x.source(self.run.indices[0])
        ours = {} if x.origin is None else {"origin": x.origin}
        x.__dict__ = vars(item) | users_attributes(x) | ours
        _autograd.become(x, plain)
        if type(item) is torch.nn.Parameter:
            x.__class__ = type(item)
        return x

    def _root(self, x: BatchedNested) -> Tensor:
        value, doubts = to_batch(x)[0], self.doubts
        if id(x) in self.held:
            return self.held[id(x)].copy_(value)[...]
        if x.source is not None:
            given = x.source(self.run.indices[0])
            doubts.inputs.add(given)
            doubts.stale |= x.memory.made_leaf
            if not x.memory.version or self.overwrite(given, value):
                return given[...]
            doubts.stale = True
        plain = value.clone(memory_format=torch.contiguous_format)
        policy.adopt(self.run.ledger.token, plain)
        if not x.row_major and x.ndim > (x.memory is None):  # a new vector is contiguous
            doubts.strides.add(plain)
        if plain.requires_grad:
            doubts.saved.add(plain)
        return plain

    def _doubt_aliases(self, root: BatchedNested, plain: Tensor) -> None:
        if (memory := root.memory) is None:
            return
        self.doubts.stale |= root.seen != memory.version
        if memory.storage is not None and memory.base is None:  # it may view a plain tensor
            self.doubts.aliases.add_storage(memory.storage)
        elif self.roots[id(memory)] == 1 and not memory.peers:
            return
        self.doubts.aliases.add(plain)
