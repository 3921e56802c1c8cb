"""`clipped_grad`: the sum of the examples' clipped gradients, from one forward and backward pass.

A pass may be thrown away, or stand for its first example alone, after the function has returned.
So the function adds nothing up. It returns a ticket, whose autograd node holds the pass's share of
the sum. A backward pass over the call's tickets then reaches just the shares that count, and tells
each one the numbers of its examples.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching import autocast
from nestvmap.batching.grid import grid_of
from nestvmap.batching.randomness import Rewind
from nestvmap.batching.size import Size
from nestvmap.batching.state import THREAD
from nestvmap.batching.tensor import dense
from nestvmap.call.inputs import Mapped, batch_size, find_mapped, parameter_names
from nestvmap.control.factors import Factors, Gradient, gradients, measuring
from nestvmap.control.norms import squared_norms
from nestvmap.errors import NestvmapError
from nestvmap.interpreter.run import Run, running
from nestvmap.kernels.transfer import widest_float
from nestvmap.transform import Batched

pytree = _torch.pytree
FEW_ELEMENTS = 1 << 14
ROUNDING = 1e-4  # the share of a squared norm beyond which it is taken again in double precision


class Clipped(NamedTuple):
    grads: Any
    norms: Tensor
    losses: Tensor


def clipped_grad(
    loss: Callable[..., Tensor], max_norm: float, **options: Any
) -> Callable[..., Clipped]:
    """Make a function that gives `grads, norms, losses` for `(weights, *batches)`.

    `grads` has the structure of `weights`. It is the sum over the examples of the gradient of
    `loss(weights, *example)`, each scaled down to a norm of at most `max_norm`. `norms` are from
    before the scaling, and an example whose norm is not finite adds nothing. `options` are vmap's,
    and `in_dims` is for the batches.
    """
    if not float(max_norm) > 0:
        raise ValueError(f"clipped_grad: max_norm must be positive, not {max_norm!r}.")
    if options.get("batch_norm") == "batch" or "out_dims" in options:
        raise ValueError(
            'clipped_grad takes no out_dims, and no batch_norm="batch", with which each example '
            "would change the gradients of the others."
        )
    checked = Batched(loss, **options)

    def clipped(weights: Any, *batches: Any, **kwargs: Any) -> Clipped:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(clipped)(weights, *batches, **kwargs)
        if THREAD.call is not None or _torch.functorch_active():
            raise NestvmapError("clipped_grad cannot run inside vmap or a torch.func transform.")
        mapped, build = find_mapped(parameter_names(loss)[1:], checked.in_dims, batches)
        count = batch_size(mapped) if any(x.count for x in mapped) else 0
        with torch.inference_mode(False), torch.enable_grad():
            tally = _Tally(weights, float(max_norm), count)
            one = _for_one_example(loss, tally.leaves, tally.spec, tally.ticket, float(max_norm))
            call = Batched(one, **options)
            call.warned, step = checked.warned, checked.chunk_size or count or 1
            rewind = Rewind(checked.randomness)
            if checked.randomness == "same":
                rewind.note(tally.norms.device, {})
            for start in range(0, count, step):
                rewind()
                chunk = build([_rows(x, start, step) for x in mapped])
                try:
                    results = call.run(tuple(chunk), kwargs)
                    with autocast.off(tally.norms.device.type):  # or the sum would be rounded
                        tally.add(start, *results)
                except Exception as error:
                    if start:
                        error.add_note(f"clipped_grad: examples are counted from example {start}.")
                    raise
        return tally.result()

    return clipped


def _rows(argument: Mapped, start: int, count: int) -> Any:
    """Some of its examples. Each chunk is a call, so that its share is added before the next."""
    rows = argument.batch if argument.nested else argument.value
    rows = rows if count >= argument.count else rows[start : start + count]
    return rows.movedim(0, argument.dim) if argument.dim else rows


@dataclass
class _Rows:
    """Part of a weight's gradient, scaled: `right.sum(0)`, or else the product of two factors."""

    left: Tensor | None
    right: Tensor
    first: int  # how many rows are the first example's
    added: Tensor | None = None  # the total, if only those rows are left

    @staticmethod
    def of_one(gradient: Tensor) -> _Rows:
        return _Rows(None, gradient[None], 1, gradient)

    def total(self, shape: Any, first_only: bool = False) -> Tensor:
        if self.added is not None and not first_only:
            return self.added
        left, right = self._firsts() if first_only else (self.left, self.right)
        if left is None:
            return right.sum(0)
        if left.ndim == 1:
            return right.new_zeros(shape).index_add_(0, left, right)
        return (left.T @ right).view(shape)

    def _firsts(self) -> tuple[Tensor | None, Tensor]:
        left = None if self.left is None else self.left[: self.first].clone()
        return left, self.right[: self.first].clone()

    def small(self, shape: Any) -> _Rows:
        """The same, added up already if that frees much memory."""
        size = self.right.numel() + (0 if self.left is None else self.left.numel())
        if size <= max(2 * math.prod(shape), FEW_ELEMENTS):
            return self
        return _Rows(*self._firsts(), self.first, self.total(shape))


# Gives the norms and the parts of each weight's gradient, for the examples of one run.
Share = Callable[[], tuple[Tensor, list[list[_Rows]]]]


class _Tally:
    """The results of one call so far."""

    def __init__(self, weights: Any, max_norm: float, count: int) -> None:
        given, self.spec = pytree.tree_flatten(weights)
        if not (given and all(isinstance(x, Tensor) and x.is_floating_point() for x in given)):
            raise TypeError(
                "clipped_grad: the weights must be floating-point tensors, in any pytree, such as "
                "dict(model.named_parameters())."
            )
        self.leaves = [x.detach().requires_grad_() for x in given]
        self.sums: list[Any] = [None] * len(given)
        self.norms = given[0].new_zeros(count, dtype=_wide(given))
        self.losses: list[Tensor] = []
        self.anchor = anchor = given[0].new_zeros((), dtype=torch.float32).requires_grad_()
        self.claims: list[tuple[Share, Tensor]] = []
        claims = self.claims

        def ticket(share: Share, shape: Sequence[int]) -> Tensor:
            with _torch.no_torch_function():
                hooked = anchor.expand(shape).clone()
                hooked.register_hook(lambda numbers: claims.append((share, numbers)))
                return hooked.clone()

        self.ticket = ticket

    @torch.no_grad()
    def add(self, start: int, losses: Tensor, tickets: Tensor) -> None:
        self.losses.append(losses)
        numbers = torch.arange(1, len(tickets) + 1, dtype=tickets.dtype, device=tickets.device)
        torch.autograd.grad(tickets, self.anchor, numbers)
        added = 0
        while self.claims:
            share, numbers = self.claims.pop()
            places = [start + int(n) - 1 for n in numbers.reshape(-1).tolist()]
            whole = min(places) >= start
            if places[0] < start:
                continue
            norms, parts = share()
            kept = places if whole else places[:1]
            self.norms[kept], added = norms[: len(kept)].to(self.norms), added + len(kept)
            for k, x in enumerate(self.leaves):
                for rows in parts[k]:
                    total = rows.total(x.shape, first_only=not whole)
                    self.sums[k] = total if self.sums[k] is None else self.sums[k].add_(total)
        if added != len(tickets):
            raise NestvmapError("clipped_grad has lost track of an example. Pass chunk_size=1.")

    def result(self) -> Clipped:
        pairs = zip(self.leaves, self.sums)
        grads = [torch.zeros_like(x) if g is None else g.to(x.dtype) for x, g in pairs]
        losses = torch.cat(self.losses) if self.losses else self.norms.clone()
        return Clipped(pytree.tree_unflatten(grads, self.spec), self.norms, losses)


def _wide(weights: Sequence[Tensor]) -> torch.dtype:
    return functools.reduce(torch.promote_types, [x.dtype for x in weights], torch.float32)


def _for_one_example(
    loss: Any, leaves: list[Tensor], spec: Any, ticket: Any, max_norm: float
) -> Callable[..., tuple[Tensor, Tensor]]:
    detached, dtype = [x.detach() for x in leaves], _wide(leaves)

    def one(*example: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        def loss_of(weights: list[Tensor]) -> Tensor:
            out = loss(pytree.tree_unflatten(weights, spec), *example, **kwargs)
            if not isinstance(out, Tensor) or out.ndim or not out.is_floating_point():
                raise ValueError("clipped_grad: the loss must be a float tensor with no dims.")
            return out

        run = running()
        if run is None:  # its backward pass waits, so that no two whole gradients exist at once
            out = loss_of(leaves)
            return out.detach(), ticket(functools.partial(_plain_share, out, leaves, max_norm), ())
        out, grads, _ = gradients(run, loss_of, detached, False)
        with measuring(run, out.device, False):
            share = _batched_share(run, grads, max_norm, dtype)
        if run.plain:  # this pass will be thrown away
            return out.detach(), ticket(None, ())
        return out.detach(), run.apply(lambda run: dense(run, ticket(lambda: share, [run.count])))

    return one


def _scales(norms: Tensor, max_norm: float) -> Tensor:
    return (max_norm / norms).clamp(max=1).where(norms.isfinite(), 0)


def _plain_share(out: Tensor, leaves: list[Tensor], max_norm: float) -> Any:
    grads: Any = [None] * len(leaves)
    if out.requires_grad:
        grads = torch.autograd.grad(out, leaves, allow_unused=True)
    dtype = _wide(leaves)
    grads = [None if g is None else g.to_dense().to(dtype) for g in grads]
    each = [torch.linalg.vector_norm(g).to(out.device) for g in grads if g is not None]
    norm = torch.linalg.vector_norm(torch.stack([out.new_zeros((), dtype=dtype), *each]))
    scale = float(_scales(norm, max_norm))
    parts = [[_Rows.of_one(g * scale)] if scale and g is not None else [] for g in grads]
    return norm[None], parts


def _batched_share(run: Run, grads: list[Gradient], max_norm: float, dtype: torch.dtype) -> Any:
    total, spread = squared_norms(run, grads, dtype)
    with _torch.no_torch_function():
        rough = not run.doomed and bool((spread * torch.finfo(dtype).eps > ROUNDING * total).any())
    if rough:
        total, _ = squared_norms(run, grads, widest_float(run.device))
    with _torch.no_torch_function():
        norms = total.clamp(min=0).sqrt().to(dtype)
        scales, finite = _scales(norms, max_norm), bool(norms.isfinite().all())

    columns: dict[Any, Tensor] = {}  # the scale of each row

    def scaled(x: Tensor, by: Tensor, multiply: bool = True) -> Tensor:
        by = by if by.device == x.device else by.to(x.device)
        x = x if finite else x.where(by != 0, 0)
        return x * by if multiply else x.detach().to(dtype)

    def of_factors(left: Tensor, right: Tensor, rows: Size) -> _Rows:
        if (by := columns.get(key := grid_of(run, (rows,)))) is None:
            by = columns[key] = scales[rows.partition.owners(scales.device), None]
        narrower = left.ndim == 2 and left.shape[1] < right.shape[1]
        left = left if left.ndim == 1 else scaled(left, by, narrower)
        return _Rows(left, scaled(right, by, not narrower), int(rows.partition.host[0]))

    def of_weight(run: Run, grad: Gradient, factors: list[Factors]) -> list[_Rows]:
        by = scales.view(-1, *[1] * len(grad.shape))
        whole = [] if grad.whole is None else [_Rows(None, scaled(grad.whole, by), 1)]
        return [rows.small(grad.shape) for rows in (*whole, *starmap(of_factors, factors))]

    parts = []
    while grads and not run.doomed:
        grad = grads.pop(0)  # so that its factors are freed
        parts.append(run.apply(of_weight, grad, [make() for make in grad.factors]))
    return norms, parts
