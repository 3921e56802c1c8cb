"""The last resort: the function on plain tensors, one example at a time.

It keeps the promises that a batched pass makes about writes and random numbers. It is also where
errors get their wording, since here an exception belongs to one example with real shapes.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nestvmap import _torch
from nestvmap.batching import alias, randomness
from nestvmap.batching.registry import Op, name_of
from nestvmap.batching.signals import Stop
from nestvmap.batching.tensor import operands
from nestvmap.batching.traits import TRAITS, Traits, traits_of
from nestvmap.errors import RaggedShapeError
from nestvmap.mutation import shared_write

_ABOUT_SHAPES = re.compile(r"size|shape|dimension|broadcast|numel|length", re.IGNORECASE)


class RaggedIndexError(RaggedShapeError, IndexError):
    """Torch raises some shape errors as `IndexError`; handlers for that still apply."""


class RaggedValueError(RaggedShapeError, ValueError):
    """The same for `ValueError`."""


_SHAPE_ERRORS = {
    RuntimeError: RaggedShapeError,
    IndexError: RaggedIndexError,
    ValueError: RaggedValueError,
}


class Loop(TorchFunctionMode):
    """Runs the examples of one call, and remembers what they overwrote."""

    def __init__(self, device: torch.device, policy: str, rewind: randomness.Rewind) -> None:
        self.device, self.policy, self.rewind = device, policy, rewind
        self.overwritten: dict[int, tuple[Tensor, Tensor]] = {}
        self._first_draws: dict[tuple[Any, ...], Any] = {}
        self._token = object()
        self._mapped: Any = ()
        self._draws: tuple[Any, ...] = ()
        self._stop: Stop | None = None
        self._failure: tuple[int, Op, list[Any]] | None = None

    def example(self, call: Callable[[], Any], mapped: Any, describe: Callable[[], str]) -> Any:
        """`call()` for the example whose own tensors are in `mapped`."""
        self._mapped, self._draws, self._failure = mapped, (), None
        self.rewind()
        try:
            with self:
                out = call()
        except Stop:
            pass
        except Exception as error:
            if self._stop is None:
                self._explain(error, describe)
                raise
        if self._stop is not None:
            error, self._stop = self._stop.error, None
            raise error
        return out

    def undo(self) -> None:
        with torch.no_grad():
            for target, before in reversed(self.overwritten.values()):
                if target.shape == before.shape:
                    target.copy_(before)
        self.overwritten.clear()

    def __torch_function__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traits = TRAITS.get(op) or traits_of(op)
        draws = (kwargs or not traits.simple) and self._check(op, traits, args, kwargs or {})
        try:
            out = op(*args, **kwargs) if kwargs else op(*args)
        except Exception as error:
            shapes = [tuple(t.shape) for t in operands((args, kwargs), []) if not t.is_nested]
            self._failure = id(error), op, shapes
            raise
        if isinstance(out, (Tensor, tuple, list)):
            alias.mark_new(self._token, out, operands((args, kwargs) if kwargs else args, []))
        if draws and self.policy == "same":
            self._draws = (hash(self._draws), op)
            shapes = [t.shape for t in operands((out,), [])]
            if self._first_draws.setdefault(self._draws, shapes) != shapes:
                self._fail(randomness.ragged_draw(op))
        return out

    def _check(self, op: Op, traits: Traits, args: Any, kwargs: dict[str, Any]) -> bool:
        draws = traits.draws(args, kwargs)
        if draws and self.policy == "error":
            self._fail(randomness.forbidden(op))
        if draws and self.policy == "same":
            self.rewind.note(self.device, kwargs)
        for target in traits.targets(args, kwargs):
            storage = _torch.storage_of(target)
            if storage is None or alias.is_new(self._token, target):
                continue
            mapped = [x for x in _torch.pytree.tree_leaves(self._mapped) if isinstance(x, Tensor)]
            if all(storage is not _torch.storage_of(x) for x in mapped):
                self._fail(shared_write(op, target))
            if id(target) not in self.overwritten:
                self.overwritten[id(target)] = target, target.detach().clone()
        return draws

    def _fail(self, error: Exception) -> NoReturn:
        self._stop = Stop(error)
        raise self._stop

    def _explain(self, error: Exception, describe: Callable[[], str]) -> None:
        """Say which example an error belongs to. Torch's shape errors become ours."""
        if _torch.is_control_flow(error):
            return
        from_op = self._failure is not None and self._failure[0] == id(error)
        kind = _SHAPE_ERRORS.get(type(error))
        if from_op and kind is not None and _ABOUT_SHAPES.search(str(error)):
            _, op, shapes = self._failure  # type: ignore[misc]
            raise kind(
                f"{name_of(op)} cannot take {' with '.join(map(str, shapes)) or 'its arguments'} "
                f"in {describe()}\n  {error}\nA loop over the examples would fail here too."
            ) from error
        error.add_note(f"Raised under vmap for {describe()}")
