"""`grad_norm`: the norm of each example's gradient, without that gradient.

The squared norm of `left.T @ right` is also the sum of `(left @ left.T) * (right @ right.T)`, which
is much smaller when there are few tokens.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nestvmap import kernels
from nestvmap._compat import _torch
from nestvmap.batching.grid import Grid, grid_of
from nestvmap.batching.reasons import NotCompiled
from nestvmap.batching.registry import name_of
from nestvmap.batching.signals import Rerun
from nestvmap.batching.size import Size
from nestvmap.batching.state import Fact, Pass
from nestvmap.batching.tensor import dense
from nestvmap.batching.traits import traits_of
from nestvmap.control import hooks
from nestvmap.control.factors import Factors, Gradient, gradients, measuring
from nestvmap.control.inner import Inner
from nestvmap.errors import NestvmapError
from nestvmap.interpreter.run import Run, running
from nestvmap.kernels.reference import safe_sqrt

pytree = _torch.pytree


def grad_norm(f: Callable[..., Any], argnums: Any = 0) -> Callable[..., Tensor]:
    """A function that gives the 2-norm of `torch.func.grad(f, argnums)(...)`, over all its tensors.

    Inside vmap, the weights of linear layers, embeddings and convolutions never get a gradient for
    each example unless that is the cheaper way. `f` must draw no random numbers.
    """

    def norm(*args: Any, **kwargs: Any) -> Tensor:
        def steady(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling():
                with _NoDraws():
                    return f(*args, **kwargs)
            out = f(*args, **kwargs)
            if hooks.SHARED.tracer is not None:
                hooks.SHARED.tracer.apply(_leave_draws_to_eager_mode)
            return out

        run = running()
        if run is not None and (out := _batched(run, steady, argnums, args, kwargs)) is not None:
            return out
        grads = pytree.tree_leaves(torch.func.grad(steady, argnums)(*args, **kwargs))
        return torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(g) for g in grads]))

    return norm


def _leave_draws_to_eager_mode(run: Pass) -> None:
    if Fact.DREW in run.seen:
        run.abort(Rerun(NotCompiled.FALLBACK, "grad_norm in a function that draws"))


class _NoDraws(TorchFunctionMode):
    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if traits_of(op).draws(args, kwargs or {}):
            raise NestvmapError(
                f"grad_norm: {name_of(op)} draws random numbers, so no later call has the gradient "
                "that this is the norm of. To clip gradients, use nestvmap.clipped_grad, which "
                "runs the function once. If this is dropout, model.eval() turns it off."
            )
        return op(*args, **kwargs or {})


def _batched(run: Run, f: Any, argnums: Any, args: Any, kwargs: Any) -> Tensor | None:
    """None where only `torch.func.grad` will do, which includes raising for a bad call."""
    places = [argnums] if isinstance(argnums, int) else list(argnums)
    if not all(isinstance(i, int) and -len(args) <= i < len(args) for i in places):
        return None
    leaves, spec = pytree.tree_flatten([args[i] for i in places])
    if (
        isinstance(run, Inner)
        or _torch.functorch_active()
        or _torch.forward_mode_active()
        or torch.is_inference_mode_enabled()
        or len({i % len(args) for i in places}) < len(places)
        or not (leaves and all(isinstance(x, Tensor) and x.is_floating_point() for x in leaves))
    ):
        return None

    def loss_of(weights: list[Tensor]) -> Tensor:
        given = list(args)
        for i, tree in zip(places, pytree.tree_unflatten(weights, spec)):
            given[i] = tree
        loss = f(*given, **kwargs)
        if not isinstance(loss, Tensor) or loss.ndim:
            raise RuntimeError("grad_norm: the function must return a tensor with no dims.")
        return loss

    loss, grads, recorded = gradients(run, loss_of, leaves, torch.is_grad_enabled())
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in leaves])
    with measuring(run, loss.device, recorded):
        total, _ = squared_norms(run, grads, torch.promote_types(dtype, torch.float32))
        if run.plain:  # this pass will be thrown away
            return loss.new_zeros((), dtype=dtype)
        return run.apply(lambda run: dense(run, safe_sqrt(total.clamp(min=0)).to(dtype)))


def squared_norms(run: Run, grads: Sequence[Gradient], dtype: torch.dtype) -> tuple[Any, Any]:
    """For each example: it, and the sum of the sizes of those of its terms that may cancel."""
    if run.doomed:
        return run.apply(lambda run: torch.zeros(run.count, dtype=dtype, device=run.device)), None
    squares = _Squares(dtype)
    for grad in grads:
        factors = [make() for make in grad.factors]
        if not run.doomed:
            run.apply(squares.add, grad, factors)
    return squared_norms(run, [], dtype) if run.doomed else run.apply(squares.totals)


class _Squares:
    """Adds up terms on packed buffers, and sums each example's at the end."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.terms: dict[Grid, list[Tensor]] = defaultdict(list)
        self.sizes: dict[Grid, list[Tensor]] = defaultdict(list)
        self.last: tuple[Any, Any] = None, None  # attention's projections share their input

    def _wide(self, x: Tensor) -> Tensor:
        return (
            x
            if x.dtype == self.dtype
            else x.to(self.dtype if x.is_floating_point() else torch.long)
        )

    def add(self, run: Run, grad: Gradient, given: list[Factors]) -> None:
        factors = [Factors(self._wide(a), self._wide(b), rows) for a, b, rows in given]
        if factors and grad.whole is None:
            pairs = sum(grid_of(run, (a.rows, b.rows)).total for a in factors for b in factors)
            if pairs < run.count * math.prod(grad.shape):
                for k, a in enumerate(factors):
                    for b in factors[k:]:
                        self._add_pairs(run, *sorted((a, b), key=lambda x: x.left.ndim))
                return
        parts = [_each_product(*pair, grad.shape) for pair in factors]
        parts += [] if grad.whole is None else [self._wide(grad.whole)]
        if parts:
            whole = functools.reduce(torch.add, parts)
            whole = whole if whole.ndim == 2 else whole.unsqueeze(1).flatten(1)
            self.terms[grad.grid].append(torch.linalg.vecdot(whole, whole))

    def _add_pairs(self, run: Run, a: Factors, b: Factors) -> None:
        """A term for each pair of rows. They add up to the inner product of the two gradients."""
        grid, device = grid_of(run, (a.rows, b.rows)), a.right.device
        if a.left.ndim == 2:
            lefts = _dots(grid, a.left, b.left)
        else:
            ids, j = a.left[grid.project((0,), device)], grid.project((1,), device)
            lefts = ids == b.left[j] if b.left.ndim == 1 else b.left[j, ids]
        if a is not b:
            rights = 2 * _dots(grid, a.right, b.right)
        elif self.last[0] is not None and _same(self.last[0], a):
            rights = self.last[1]
        else:
            rights = _dots(grid, a.right, a.right)
            self.last = a, rights
        terms = lefts * rights
        for sums, new in (self.terms[grid], terms), (self.sizes[grid], terms.detach().abs()):
            sums[:] = [sum(sums, new)]

    def totals(self, run: Run) -> tuple[Tensor, ...]:
        totals = [torch.zeros(run.count, dtype=self.dtype, device=run.device)] * 2
        for k, sums in enumerate((self.terms, self.sizes)):
            for grid, terms in sums.items():
                rows = torch.stack(terms).sum(0)
                rows = kernels.segment_sum(rows, grid.offsets(rows.device)) if grid.sizes else rows
                totals[k] = totals[k] + rows.to(run.device)
        return tuple(totals)


def _same(a: Factors, b: Factors) -> bool:
    x, y = a.right, b.right
    alike = a.rows is b.rows and not torch.is_grad_enabled() and x.device == y.device
    return alike and (x.data_ptr(), x.shape, x.stride()) == (y.data_ptr(), y.shape, y.stride())


def _dots(grid: Grid, x: Tensor, y: Tensor) -> Tensor:
    """Of each row of `x` with each row of `y` in the same example."""
    m, n = grid.sizes
    if m.constant and n.constant:
        return (x.unflatten(0, (-1, m.constant)) @ y.unflatten(0, (-1, n.constant)).mT).flatten()
    xo, yo, po = (size.partition.offsets(x.device) for size in (m, n, grid.rows))
    return kernels.pair_product(x.unsqueeze(1), y.unsqueeze(1), xo, yo, po, grid.total).squeeze(1)


def _each_product(left: Tensor, right: Tensor, rows: Size, shape: Any) -> Tensor:
    examples, device = rows.partition, right.device
    if left.ndim == 1:
        places = examples.owners(device) * shape[0] + left
        out = right.new_zeros(examples.count * shape[0], shape[1]).index_add(0, places, right)
    else:
        out = kernels.segment_outer(left[:, None], right[:, None], examples.offsets(device))
    return out.reshape(examples.count, *shape)
