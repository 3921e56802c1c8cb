"""A dense `torch.func.vmap` inside the function: an inner pass with one example for each slice."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching import narrowing
from nestvmap.batching.layout import batched
from nestvmap.batching.memory import alias, policy
from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.signals import Decline, Rerun
from nestvmap.batching.size import Size, same
from nestvmap.batching.state import Fact
from nestvmap.batching.streams import one_step
from nestvmap.batching.tensor import is_batched, to_batch
from nestvmap.control import rows
from nestvmap.control.inner import Around, Inner, as_tensor, in_order, run_inside
from nestvmap.control.transforms import Pullback
from nestvmap.interpreter.run import Run

pytree = _torch.pytree


class DenseVmap:
    """One call. If `result` returns NotImplemented, the pass is plain and torch's own can run."""

    def __init__(
        self, run: Run, func: Callable[..., Any], in_dims: Any, out_dims: Any, randomness: str
    ) -> None:
        self.run, self.func, self.in_dims, self.out_dims = run, func, in_dims, out_dims
        self.randomness = randomness

    @one_step
    def result(self, args: Any, kwargs: dict[str, Any]) -> Any:
        run, self.kwargs = self.run, kwargs
        simple = (self.in_dims, self.out_dims, len(args), kwargs) == (0, 0, 1, {})
        if simple and type(self.func) is Pullback:  # as in `jacrev`
            out = self.func.mapped(run, *args)
            if out is not NotImplemented:
                return out
        self.leaves, self.spec = pytree.tree_flatten(args)
        run.apply(self._slice)
        if run.plain:
            return NotImplemented
        # A checkpoint must recompute in the same steps, and has no budget then.
        budget = 0 if _torch.is_checkpoint_hook(_torch.saved_tensor_hook()) else run.budget
        around = Around({"the function": self.func, **kwargs})
        with _torch.no_torch_function():
            owners = self.n.partition.owners(run.host)
        parts = run_inside(run, owners, self._body, around, budget, maps=True)
        if parts is None:
            run.leave_batch(Rerun(LoopOnly.INNER_CHANGE, "a dense vmap"))
        leaves = None if parts is None else run.apply(self._stack, parts)
        if leaves is None:
            return NotImplemented
        placed = [y.movedim(0, d) if d else y for y, d in zip(leaves, self.flat_out_dims)]
        return pytree.tree_unflatten(placed, self.out_spec)

    def _refuse(self, run: Run, why: str) -> None:
        run.leave_batch(Rerun(LoopOnly.BAD_CALL, f"a dense vmap {why}", spoils=True))

    def _slice(self, run: Run) -> None:
        if run.plain:
            return
        run.check_context(True)
        dims = _torch.broadcast_dims(self.in_dims, self.spec) or []
        self.places = [i for i, dim in enumerate(dims) if dim is not None]
        mapped = [(self.leaves[i], dims[i]) for i in self.places]
        if not mapped or not all(
            isinstance(x, Tensor) and type(d) is int and -x.ndim <= d < x.ndim for x, d in mapped
        ):
            self._refuse(run, "has in_dims that do not fit its arguments")
        mapped = [(run.own(x), d % x.ndim) for x, d in mapped]
        sizes = [x.shape[d] for x, d in mapped]
        if not all(same(size, sizes[0]) for size in sizes):
            self._refuse(run, "maps over dims of different sizes")
        self.fixed = all(type(size) is not Size for size in sizes)
        self.varies = any(is_batched(x) for x, _ in mapped)
        self.n = rows.as_size(run, sizes[0])
        if not self.n.partition.total:
            self._refuse(run, "has nothing to map over")
        self.columns = [rows.rows_of(x, d, self.n) for x, d in mapped]

    def _enter(self, inner: Inner) -> list[Any]:
        leaves, everything = list(self.leaves), range(self.n.partition.total)
        for i, column in zip(self.places, self.columns):
            leaves[i] = narrowing.adopt(inner, column, everything)
            alias.memory_of(inner, leaves[i])
        return leaves

    def _body(self, inner: Inner, parts: list[Any]) -> None:
        leaves = inner.apply(self._enter)
        out = self.func(*pytree.tree_unflatten(leaves, self.spec), **self.kwargs)
        parts.append(inner.apply(self._leave, leaves, out))

    def _leave(self, inner: Inner, given: list[Any], out: Any) -> Any:
        if inner.plain:
            return None
        if inner.written() or any(given[i].memory.version for i in self.places):
            self._refuse(inner, "writes to its arguments")
        if Fact.DREW in inner.seen and self.randomness != inner.randomness:
            self._refuse(inner, "draws with another randomness than the call")
        leaves, self.out_spec = pytree.tree_flatten(out)
        one = (
            isinstance(out, Tensor) and isinstance(self.out_dims, tuple) and len(self.out_dims) == 1
        )
        dims = self.out_dims if one else _torch.broadcast_dims(self.out_dims, self.out_spec)
        if dims is None or not all(isinstance(y, Tensor) for y in leaves):
            self._refuse(inner, "has results that do not fit its out_dims")
        self.flat_out_dims: Any = dims
        if any(d is None and is_batched(y) and y.run is inner for y, d in zip(leaves, dims)):
            self._refuse(inner, "has a mapped result whose out_dim is None")
        batches = [
            y if d is None else to_batch(batched(inner.own(y))) for y, d in zip(leaves, dims)
        ]
        self.varies |= bool(inner.seen & {Fact.USES_OUTER, Fact.DREW})
        return as_tensor(inner.indices), batches, [self._viewed(inner, given, y) for y in leaves]

    def _viewed(self, inner: Inner, given: list[Any], y: Tensor) -> list[alias.Memory]:
        """The outer pass's memories that a result may share, as in torch a view stays one."""
        run, y = self.run, inner.own(y)
        if not is_batched(y):
            return [] if policy.is_new(inner.ledger.token, y) else [alias.memory_of(run, y)]
        ours = [] if y.memory is None else y.memory.peers or [y.memory]
        with inner.running(run):
            mapped = [run.own(self.leaves[i]) for i in self.places if given[i].memory in ours]
        found = [inner.outer_memories.get(m, m if m.storage is not None else None) for m in ours]
        return [alias.memory_of(run, x) for x in mapped] + [m for m in found if m is not None]

    def _stack(self, run: Run, parts: list[Any]) -> list[Any] | None:
        if run.plain:
            return None
        places, leaves = narrowing.concatenate([part[0] for part in parts]), []
        for k, dim in enumerate(self.flat_out_dims):
            column = [batches[k] for _, batches, _ in parts]
            if dim is None:
                leaves.append(column[0])
                continue
            try:
                y = rows.stacked(in_order(column, places), self.n, self.fixed)
            except (Decline, RuntimeError) as error:
                self._refuse(run, f"cannot stack its results: {error}")
            alias.memory_of(run, y).is_merged = len(self.flat_out_dims) > 1
            viewed = [memory for _, _, memories in parts for memory in memories[k]]
            for memory in viewed:
                alias.memory_of(run, y).entangle(memory)
            leaves.append(y if self.varies or viewed else to_batch(y)[0])
        return leaves
