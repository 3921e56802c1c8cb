"""Each example's gradient for shared weights, in factors that are much smaller than it is.

The gradient of a linear layer's weight is `left.T @ right`, with one row in each for every token.
Embeddings and convolutions have such factors too. Any other use of a weight gets a copy of it for
each example, with stride 0, and so a whole gradient.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from nestvmap import kernels
from nestvmap._compat import _autograd, _torch
from nestvmap.batching import autocast
from nestvmap.batching.arithmetic import product
from nestvmap.batching.grid import Grid
from nestvmap.batching.layout import batched, expand, to_fixed
from nestvmap.batching.memory import alias
from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.registry import resolve
from nestvmap.batching.signals import Rerun
from nestvmap.batching.size import Size, constant_size
from nestvmap.batching.state import Fact
from nestvmap.batching.tensor import BatchedNested, dense, is_batched, packed_of, wrap
from nestvmap.interpreter.run import Run

# From the gradient of an op's result, two per-example tensors that differ only in their last dim.
Operands = Callable[[Tensor], tuple[Tensor, Tensor]]


class Factors(NamedTuple):
    """Packed matrices, with `rows` for each example. An integer `left` stands for one-hot rows."""

    left: Tensor
    right: Tensor
    rows: Size


@dataclass
class Gradient:
    """Of one weight: `whole`, packed on `grid`, plus the product of each pair of factors."""

    shape: tuple[Any, ...]
    grid: Grid
    whole: Tensor | None = None
    # A convolution's factors are larger than its operands, so they are made each time anew.
    factors: list[Callable[[], Factors]] = field(default_factory=list)


@dataclass
class _Weight:
    shared: Tensor
    own: Any  # what the function gets
    buffer: Tensor  # its first one
    memory: alias.Memory
    gradient: Gradient


@dataclass
class _Use:
    """An op that had shared weights instead of their copies. It does not keep its result alive."""

    edge: Any
    dims: tuple[Any, ...]
    axes: tuple[int, ...]
    weight: _Weight
    operands: Operands
    bias: _Weight | None
    dim: int  # along which the bias is added


def gradients(
    run: Run, f: Callable[[list[Tensor]], Tensor], weights: Sequence[Tensor], record: bool
) -> tuple[Tensor, list[Gradient], bool]:
    """`f(weights)`, its gradients, and whether autograd has recorded them, which needs `record`."""
    first_node = _autograd.next_node_number()
    own = run.apply(lambda run: [_own_copy(run, x) for x in weights])
    uses = _Uses(own, run.rewrites)
    # Narrowing would cut the recorded results from the graph, so a pinned pass runs again.
    run.note(Fact.PINNED)
    before = run.expect(run.context._replace(grad_mode=True, may_record=True))
    try:
        with run.using(uses.rewrites(), run.budget), torch.enable_grad():
            loss = run.apply(_as_it_is, f([weight.own for weight in own]))
    finally:
        run.expect(before)
    if any(weight.memory.version for weight in own):
        run.spoil(Rerun(LoopOnly.UNTRACKED_WRITE, "to a weight", may_fail=True))
    if run.doomed or not packed_of(loss).requires_grad:
        return loss, [weight.gradient for weight in own], False
    with run.pause():
        record = record and _autograd.depends_on_others(loss.packed, uses.leaves, first_node)
        wanted = [*(weight.buffer for weight in own), *(use.edge for use in uses.made)]
        ones = torch.ones_like(loss.packed)
        found = torch.autograd.grad(loss.packed, wanted, ones, None, record, allow_unused=True)
    with measuring(run, loss.device, record):
        run.apply(_share_out, own, uses.made, found)
    return loss, [weight.gradient for weight in own], record


@contextlib.contextmanager
def measuring(run: Run, device: torch.device, recorded: bool) -> Iterator[None]:
    """With no budget, as narrowing after the backward pass would waste all of it."""
    with run.using(run.rewrites, 0), torch.set_grad_enabled(recorded), autocast.off(device.type):
        yield


def _share_out(run: Run, own: list[_Weight], uses: list[_Use], found: Sequence[Any]) -> None:
    for weight, whole in zip(own, found):
        weight.gradient.whole = whole
    for use, packed in zip(uses, found[len(own) :]):
        if packed is None:
            continue
        g = wrap(run, packed, use.dims, use.axes)
        make: Any = functools.partial(_factors, run, use.operands, g)
        use.weight.gradient.factors.append(functools.cache(make) if use.dim == -1 else make)
        if use.bias is not None:
            bias, g = use.bias.gradient, to_fixed(g, [g.wrap_dim(use.dim)])
            sums = _sums(g.packed.movedim(g.physical(g.wrap_dim(use.dim)), -1), _offsets(g))
            bias.whole = sums if bias.whole is None else bias.whole + sums


def _factors(run: Run, operands: Operands, g: Tensor) -> Factors:
    return run.apply(_packed_factors, *operands(g))


def _packed_factors(run: Run, left: Any, right: Any) -> Factors:
    right = to_fixed(right, [right.ndim - 1])
    rows, is_ids = product(right.dims[:-1]), not left.dtype.is_floating_point
    left = left if is_ids else to_fixed(left, [left.ndim - 1])
    if left.axes != right.axes:
        left = expand(left, right.dims[:-1] + (() if is_ids else left.dims[-1:]), right.axes)
    size = rows if type(rows) is Size else constant_size(run, rows)
    return Factors(left.packed.flatten(0, -1 if is_ids else -2), right.packed.flatten(0, -2), size)


def _offsets(x: BatchedNested) -> Tensor | None:
    return x.grid.offsets(x.device) if x.axes else None


def _sums(packed: Tensor, offsets: Tensor | None) -> Tensor:
    """(rows, ..., K) -> (examples, K)."""
    one_each = math.prod(packed.shape[1:-1]) == 1
    rows = packed.flatten(0, -2) if one_each else packed.flatten(1, -2).sum(1)
    return rows if offsets is None else kernels.segment_sum(rows, offsets)


class _Normalised(torch.autograd.Function):
    """The result of a norm with shared weights, as if it had used each example's copies."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Tensor:
        ctx.save_for_backward(x)
        ctx.normalise, ctx.offsets = rest
        return out.detach()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:  # type: ignore[override]
        (x,), (weight, bias) = ctx.saved_tensors, ctx.needs_input_grad[2:4]
        scale = _sums(g * ctx.normalise(x), ctx.offsets) if weight else None
        return g, None, scale, _sums(g, ctx.offsets) if bias else None, None, None


class _Uses:
    """Rewrites for the ops whose weights need no copy."""

    def __init__(self, weights: list[_Weight], outer: dict[Any, Any]) -> None:
        self.outer = outer
        self.weights = {id(w.own): w for w in weights if w.shared is not w.own}
        self.transposed: dict[int, tuple[Tensor, _Weight]] = {}
        self.leaves = [weight.buffer for weight in weights]
        self.made: list[_Use] = []

    def _find(self, run: Run, x: Any, rank: int | None = None) -> _Weight | None:
        weight = self.weights.get(id(x))
        usable = weight is not None and rank in (None, x.ndim)
        return weight if usable and run.context.outermost and torch.is_grad_enabled() else None

    def _record(self, run: Run, out: Tensor, *use: Any) -> Tensor:
        """Notes the result of an op on shared tensors, unless the pass will be thrown away."""
        if run.plain:
            return out
        x: Any = batched(run.own(out))
        packed = x.packed
        if not packed.requires_grad:
            packed = packed.detach().requires_grad_()
            self.leaves.append(packed)
        # A write to a view would take its node out of the graph.
        own = x.like(
            _torch.alias_without_base(packed, packed.shape) if x is out else packed.clone()
        )
        own.row_major = x.row_major
        self.made.append(_Use(get_gradient_edge(own.packed), x.dims, x.axes, *use))
        return own

    def _affine(
        self, run: Run, op: Any, weight: _Weight, factors: Operands, bias: Any = None, dim: int = -1
    ) -> Tensor:
        """`op(weight, bias)` on the shared tensors. The bias is added along `dim`."""
        offset = self._find(run, bias, 1)
        offset = offset if offset and len(offset.shared) > 1 else None  # one number may broadcast
        out = op(weight.shared, bias if offset is None else offset.shared)
        return run.apply(self._record, out, weight, factors, offset, dim)

    def linear(self, run: Run, input: Tensor, weight: Tensor, bias: Any = None) -> Any:
        if (found := self._find(run, weight, 2)) is None:
            return NotImplemented
        x = run.apply(_as_it_is, input)
        op = functools.partial(F.linear, input)
        return self._affine(run, op, found, lambda g: (g, x), bias)

    def transpose(self, run: Run, input: Tensor) -> Any:
        if (found := self._find(run, input, 2)) is None:
            return NotImplemented
        out = input.transpose(0, 1)
        self.transposed[id(out)] = out, found
        return out

    def matmul(self, run: Run, input: Tensor, other: Tensor, **options: Any) -> Any:
        if options:
            return NotImplemented
        if id(other) in self.transposed:
            return self.linear(run, input, self.transposed[id(other)][1].own)
        if (found := self._find(run, other, 2)) is None:
            return NotImplemented
        x = run.apply(_as_it_is, input)
        return self._affine(run, lambda w, _: input @ w, found, lambda g: (x, g))

    def addmm(self, run: Run, input: Tensor, *matrices: Tensor, **options: Any) -> Any:
        if options or len(matrices) != 2 or (found := self._find(run, matrices[1], 2)) is None:
            return NotImplemented
        if input.ndim != 1 or input.shape[0] != found.shared.shape[1]:
            return NotImplemented
        x = run.apply(_as_it_is, matrices[0])
        op = lambda w, b: torch.addmm(b, matrices[0], w)
        return self._affine(run, op, found, lambda g: (x, g), input)

    def embedding(self, run: Run, input: Tensor, weight: Tensor, **options: Any) -> Any:
        special = any(options.get(name) for name in ("max_norm", "scale_grad_by_freq", "sparse"))
        if special or (found := self._find(run, weight, 2)) is None:
            return NotImplemented
        ids, padding = run.apply(_as_it_is, input), options.get("padding_idx")

        def factors(g: Tensor) -> tuple[Tensor, Tensor]:
            if padding is not None:
                g = g.masked_fill((ids == padding % len(found.shared)).unsqueeze(-1), 0)
            return ids, g

        return self._affine(run, lambda w, _: F.embedding(input, w, padding), found, factors)

    def index(self, run: Run, x: Tensor, ids: Any) -> Any:
        is_ids = isinstance(ids, Tensor) and ids.dtype == torch.int64 and ids.ndim
        if not is_ids or self._find(run, x, 2) is None or ids.device != x.device:
            return NotImplemented
        return self.embedding(run, ids.where(ids >= 0, ids + len(x)), x)

    def normalise(self, op: Any, run: Run, input: Tensor, shape: Any, **options: Any) -> Any:
        """Layer norm and RMS norm. A weight for each example would be copied for each token."""
        given = {name: options.pop(name) for name in ("weight", "bias") if name in options}
        found = {name: self._find(run, weight, 1) for name, weight in given.items()}
        if not any(found.values()):
            return NotImplemented
        out = op(input, shape, **options, **given | {k: w.shared for k, w in found.items() if w})
        copies = [w and w.buffer for w in (found.get("weight"), found.get("bias"))]
        return run.apply(_normalised, out, input, copies, lambda x: op(x, x.shape[-1:], **options))

    def convolution(self, dims: int, run: Run, *args: Any, **kwargs: Any) -> Any:
        names = "input", "weight", "bias", "stride", "padding", "dilation", "groups"
        given = {"bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
        given |= dict(zip(names, args)) | kwargs
        input, weight, bias = (given.pop(name) for name in names[:3])
        found = self._find(run, weight, dims + 2)
        if found is None or given.pop("groups") != 1 or isinstance(given["padding"], str):
            return NotImplemented
        x, kernel = run.apply(_as_it_is, input), found.shared.shape[2:]

        def factors(g: Tensor) -> tuple[Tensor, Tensor]:
            def in_2d(value: Any, extra: int) -> tuple[int, ...]:
                value = (value,) if isinstance(value, int) else tuple(value)
                return (extra,) * (2 - dims) + value * (dims // len(value))

            options = {name: in_2d(value, int(name != "padding")) for name, value in given.items()}
            patches = F.unfold(x.unsqueeze(-2) if dims == 1 else x, in_2d(kernel, 1), **options)
            return _rows(g.flatten(-dims)), _rows(patches)

        op = functools.partial((F.conv1d, F.conv2d)[dims - 1], input, **given)
        return self._affine(run, op, found, factors, bias, -dims - 1)

    def grad(self, run: Run, outputs: Any, inputs: Any, **options: Any) -> Any:
        """A weight's would miss the uses so far, and a recorded one leaves no factors."""
        for_weight = any(id(x) in self.weights or id(x) in self.transposed for x in inputs)
        if self.made and (for_weight or options.get("create_graph")):
            run.spoil(Rerun(LoopOnly.AUTOGRAD_GRAPH, "torch.autograd.grad within the loss"))
            options |= {"allow_unused": True, "materialize_grads": True}
        return self.outer[torch.autograd.grad](run, outputs, inputs, **options)

    def register_hook(self, run: Run, x: Tensor, hook: Any) -> Any:
        """A hook on a weight needs the very gradient that is never made."""
        if id(x) in self.weights or id(x) in self.transposed:
            run.spoil(Rerun(LoopOnly.AUTOGRAD_GRAPH, "a hook on a weight"))
        return self.outer[Tensor.register_hook](run, x, hook)

    def rewrites(self) -> dict[Any, Any]:
        named = {
            "autograd.grad": self.grad,
            "Tensor.register_hook": self.register_hook,
            "F.linear": self.linear,
            "t Tensor.T Tensor.mT": self.transpose,
            "matmul Tensor.__matmul__": self.matmul,
            "addmm": self.addmm,
            "F.embedding": self.embedding,
            "Tensor.__getitem__": self.index,
            "F.layer_norm": functools.partial(self.normalise, F.layer_norm),
            "F.rms_norm": functools.partial(self.normalise, F.rms_norm),
            "conv1d": functools.partial(self.convolution, 1),
            "conv2d": functools.partial(self.convolution, 2),
        }
        return self.outer | {op: new for names, new in named.items() for op in resolve(names)}


def _rows(x: Tensor) -> Tensor:
    return x.transpose(-1, -2).flatten(0, -2)


def _normalised(run: Run, out: Any, x: Any, copies: list[Any], normalise: Any) -> Tensor:
    if run.plain:
        return out
    given, last = out, [out.ndim - 1]
    out = to_fixed(batched(run.own(out)), last)
    x = to_fixed(batched(run.own(x)), last)
    x = x if x.axes == out.axes else expand(x, out.dims, out.axes)
    packed = out.packed if is_batched(given) else out.packed.clone()
    own = out.like(_Normalised.apply(packed, x.packed, *copies, normalise, _offsets(out)))
    own.row_major = out.row_major
    return own


def _as_it_is(run: Run, x: Tensor) -> Any:
    """`x` as later writes will not change it."""
    if run.plain:
        return x
    form: BatchedNested = batched(run.own(x))
    return form.like(form.packed)


def _own_copy(run: Run, x: Tensor) -> _Weight:
    """A tensor to differentiate by, with a node of its own."""
    x = run.own(x)
    if not (is_batched(x) or x.requires_grad):
        own = dense(run, x.expand(run.count, *x.shape).requires_grad_())
    else:
        form = batched(x)
        with torch.enable_grad():
            packed = form.packed[...] if form.packed.requires_grad else form.packed.detach()
        own = form.like(packed if packed.requires_grad else packed.requires_grad_())
    own.row_major = x.row_major if is_batched(x) else x.is_contiguous()  # type: ignore[attr-defined]
    shared, memory = own if is_batched(x) else x, alias.memory_of(run, own)
    return _Weight(shared, own, own.packed, memory, Gradient(own.dims, own.grid))
