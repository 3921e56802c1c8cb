"""The last resort: the function on plain tensors, one example at a time.

It keeps the promises that a batched pass makes about writes and random numbers. It is also where
errors get their wording, since here an exception belongs to one example with real shapes.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nestvmap._compat import _torch
from nestvmap.batching import randomness
from nestvmap.batching.memory import policy
from nestvmap.batching.registry import Op, name_of, resolve
from nestvmap.batching.signals import Signal, Stop
from nestvmap.batching.tensor import operands
from nestvmap.batching.traits import TRAITS, Traits, traits_of
from nestvmap.call import trees
from nestvmap.call.inputs import Mapped
from nestvmap.errors import RaggedIndexError, RaggedShapeError, RaggedValueError
from nestvmap.interpreter.tape import Draw, Tape

ACCUMULATES = frozenset(resolve("Tensor.backward autograd.backward"))
_ABOUT_SHAPES = re.compile(r"size|shape|dimension|broadcast|numel|length", re.IGNORECASE)


_SHAPE_ERRORS = {
    RuntimeError: RaggedShapeError,
    IndexError: RaggedIndexError,
    ValueError: RaggedValueError,
}


def _copied(tree: Any) -> Any:
    node = trees.open_node(tree)
    return (
        tree
        if node is None or type(tree) is torch.Size
        else node.make([_copied(part) for part in node.children])
    )


def _describe(mapped: Sequence[Mapped], i: int) -> str:
    shapes = [
        f"`{argument.name}{_torch.pytree.keystr(path)}` has shape {tuple(leaf.shape)}"
        for argument in mapped
        for path, leaf in _torch.pytree.tree_leaves_with_path(argument.examples[i])
        if isinstance(leaf, Tensor) and not leaf.is_nested
    ]
    where = f", where {', '.join(shapes[:8])}" if shapes else ""
    return f"example {i} of {mapped[0].count}{where}."


class Loop(TorchFunctionMode):
    """Runs the examples of one call, and remembers what they overwrote."""

    def __init__(self, device: torch.device, draws: str, rewind: randomness.Rewind) -> None:
        self.device, self.randomness, self.rewind = device, draws, rewind
        self.overwritten: list[tuple[Tensor, Tensor]] = []
        self._saved: set[int] = set()
        self._writes = False  # whether the function is known to write to its inputs
        self._repeatable = True  # whether the example can still start again unnoticed
        self._tape: Tape | None = None
        self._marks = False
        self._token = object()
        self._mapped: Any = ()
        self._signal: Signal | None = None
        self._suspects: list[Any] = []  # storages of unknown origin that the example writes to
        self._cleared = 0
        self._failure: tuple[int, Op, list[Any]] | None = None

    def example(
        self,
        call: Callable[[list[Any]], Any],
        mapped: Sequence[Mapped],
        i: int,
        draws: Sequence[Draw],
    ) -> Any:
        """`call` on example `i` of the mapped arguments, which has already made these draws."""
        self._suspects, writes, grad_mode = [], len(self.overwritten), torch.is_grad_enabled()
        while True:
            self._mapped = [m.writable(i) if self._writes else m.examples[i] for m in mapped]
            self._tape = Tape((i,), draws) if draws else None
            # The function gets containers of its own, as in a pass.
            given = [x if isinstance(x, Tensor) else _copied(x) for x in self._mapped]
            self._failure, self._signal, self._cleared = None, None, 0
            self._repeatable = True
            self._saved.clear()
            self.rewind()
            try:
                with self:
                    out = call(given)
            except Signal as signal:
                if signal is not self._signal:
                    raise
            except Exception as error:
                if self._signal is None:
                    self._explain(error, _describe(mapped, i))
                    raise
            ended, self._signal = self._signal, None
            if ended is None:
                return out
            if isinstance(ended, Stop):
                raise ended.error
            torch.set_grad_enabled(grad_mode)
            self.undo(writes)

    def undo(self, keep: int = 0) -> None:
        """Take back the writes to mapped inputs, but for the first `keep`."""
        while len(self.overwritten) > keep:
            target, before = self.overwritten.pop()
            recorded = target.grad_fn is not None and torch.is_grad_enabled()
            if target.shape == before.shape and (recorded or not target.equal(before)):
                with torch.set_grad_enabled(recorded):  # this takes back the history too
                    target.copy_(before)

    def __torch_function__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traits = TRAITS.get(op) or traits_of(op)
        draws = (kwargs or not traits.simple) and self._check(op, traits, args, kwargs or {})
        try:
            if draws and self._tape is not None and (out := self._tape.replay_plain()) is not None:
                out = next((t.copy_(out) for t in traits.targets(args, kwargs or {})), out)
            else:
                out = op(*args, **kwargs) if kwargs else op(*args)
        except Exception as error:
            shapes = [tuple(t.shape) for t in operands((args, kwargs), []) if not t.is_nested]
            self._failure = id(error), op, shapes
            raise
        if self._marks and isinstance(out, (Tensor, tuple, list)):
            policy.mark_new(self._token, out, operands((args, kwargs) if kwargs else args, []))
        if draws and self.randomness == "same" and not self.rewind.repeats(op, out):
            self._end(Stop(randomness.ragged_draw(op)))
        return out

    def _check(self, op: Op, traits: Traits, args: Any, kwargs: dict[str, Any]) -> bool:
        draws, targets = traits.draws(args, kwargs), traits.targets(args, kwargs)
        if not self._marks and (draws or targets or traits.autograd or traits.exposes):
            self._marks = True  # noting what each op makes doubles its cost, so it starts only now
            self._end(Signal())
        self._repeatable &= op not in ACCUMULATES
        if draws and self.randomness == "error":
            self._end(Stop(randomness.forbidden(op)))
        if draws and self.randomness == "same":
            self.rewind.note(self.device, kwargs)
        for target in args[:1] if traits.exposes else targets:
            storage = policy.memory_key(target)
            if policy.is_new(self._token, target):
                continue
            leaves = _torch.pytree.tree_leaves(self._mapped)
            own = [x for x in leaves if isinstance(x, Tensor) and policy.memory_key(x) is storage]
            if not own and not traits.exposes:
                self._question(op, target, storage)
            recorded = any(t.requires_grad for t in operands((args, kwargs), []))
            if own and recorded and self._repeatable and not (self._writes or traits.exposes):
                self._writes = True
                self._end(Signal())
            if id(storage) not in self._saved:
                self._saved.add(id(storage))
                self.overwritten += [(x, x.clone()) for x in own]
        return draws

    def _question(self, op: Op, target: Tensor, storage: Any) -> None:
        """Allow a write to a tensor that no op made only if the example makes it afresh.

        `from_numpy` and the legacy constructors bypass the mode. So start the example again, and
        see whether the same storage comes up.
        """
        if not self._repeatable or any(storage is suspect for suspect in self._suspects):
            self._end(Stop(policy.shared_write(op, target)))
        if self._cleared == len(self._suspects):
            self._suspects.append(storage)
            self._end(Signal())
        self._cleared += 1
        policy.adopt(self._token, target)

    def _end(self, signal: Signal) -> NoReturn:
        self._signal = signal
        raise signal

    def _explain(self, error: Exception, example: str) -> None:
        """Say which example an error belongs to. Torch's shape errors become ours."""
        if _torch.is_control_flow(error):
            return
        from_op = self._failure is not None and self._failure[0] == id(error)
        kind = _SHAPE_ERRORS.get(type(error))
        if from_op and kind is not None and _ABOUT_SHAPES.search(str(error)):
            _, op, shapes = self._failure  # type: ignore[misc]
            raise kind(
                f"{name_of(op)} cannot take {' with '.join(map(str, shapes)) or 'its arguments'} "
                f"in {example}\n  {error}\nA loop over the examples would fail here too."
            ) from error
        error.add_note(f"Raised under vmap for {example}")
