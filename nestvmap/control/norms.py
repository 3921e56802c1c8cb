"""`grad_norm`: the norm of each example's gradient, without that gradient.

The gradient of a linear layer's weight is `left.T @ right`, with one row in each for every token.
Its squared norm is also the sum of `(left @ left.T) * (right @ right.T)`, which is much smaller
when there are few tokens. Embeddings and convolutions have such factors too.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap._compat import _autograd, _torch
from nestvmap.batching import autocast
from nestvmap.batching.layout import batched
from nestvmap.batching.memory import alias
from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.registry import resolve
from nestvmap.batching.signals import Rerun
from nestvmap.batching.size import Size
from nestvmap.batching.state import Fact
from nestvmap.batching.tensor import BatchedNested, is_batched, packed_of
from nestvmap.control.inner import Inner
from nestvmap.interpreter.run import Run, running

pytree = _torch.pytree
Factors = tuple[Tensor, Tensor]  # left and right. An integer `left` stands for its one-hot rows.


def grad_norm(f: Callable[..., Any], argnums: Any = 0) -> Callable[..., Tensor]:
    """A function that gives the 2-norm of `torch.func.grad(f, argnums)(...)`, over all its tensors.

    Inside vmap, the weights of linear layers, embeddings and convolutions never get a gradient for
    each example unless that is the cheaper way.
    """

    def norm(*args: Any, **kwargs: Any) -> Tensor:
        run = running()
        if run is not None and (out := _batched(run, f, argnums, args, kwargs)) is not None:
            return out
        grads = pytree.tree_leaves(torch.func.grad(f, argnums)(*args, **kwargs))
        return torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(g) for g in grads]))

    return norm


@dataclass
class _Weight:
    shared: Tensor
    own: Tensor  # what the function gets: a copy for each example, with stride 0
    memory: alias.Memory  # of that copy
    # For each use that had the shared tensor instead: its result, and what its gradient then gives.
    uses: list[tuple[Tensor, Callable[[Tensor], Any]]] = field(default_factory=list)


class _Uses:
    """Rewrites for the ops whose weights have factors."""

    def __init__(self, weights: list[_Weight], outer: dict[Any, Any]) -> None:
        self.outer = outer
        self.weights = {
            id(weight.own): weight for weight in weights if weight.shared is not weight.own
        }
        self.leaves = [weight.own for weight in weights]

    def _find(self, run: Run, x: Any, rank: int) -> _Weight | None:
        weight = self.weights.get(id(x))
        usable = weight is not None and x.ndim == rank and x.dtype.is_floating_point
        return weight if usable and run.context.outermost and torch.is_grad_enabled() else None

    def _record(
        self, run: Run, op: Any, weight: _Weight, factors: Any, bias: Any = None, dim: int = -1
    ) -> Tensor:
        """`op(weight, bias)` on the shared tensors. The bias is added along `dim`."""
        offset = self._find(run, bias, 1)
        out = op(weight.shared, bias if offset is None else offset.shared)
        if run.plain:  # this pass will be thrown away
            return out
        kept, out = run.apply(_with_node, out, self.leaves)
        weight.uses.append((kept, factors))
        if offset is not None:
            offset.uses.append((kept, lambda g: _rows(g.movedim(dim, -1)).sum(0)))
        return out

    def linear(self, run: Run, input: Tensor, weight: Tensor, bias: Any = None) -> Any:
        if (found := self._find(run, weight, 2)) is None:
            return NotImplemented
        x = run.apply(_as_it_is, input)
        op = functools.partial(F.linear, input)
        return self._record(run, op, found, lambda g: (_rows(g), _rows(x)), bias)

    def matmul(self, run: Run, input: Tensor, other: Tensor, **options: Any) -> Any:
        if options or (found := self._find(run, other, 2)) is None:
            return NotImplemented
        x = run.apply(_as_it_is, input)
        return self._record(run, lambda w, _: input @ w, found, lambda g: (_rows(x), _rows(g)))

    def addmm(self, run: Run, input: Tensor, *matrices: Tensor, **options: Any) -> Any:
        if options or len(matrices) != 2 or (found := self._find(run, matrices[1], 2)) is None:
            return NotImplemented
        if input.ndim != 1 or input.shape[0] != found.shared.shape[1]:
            return NotImplemented
        x = run.apply(_as_it_is, matrices[0])
        op = lambda w, b: torch.addmm(b, matrices[0], w)
        return self._record(run, op, found, lambda g: (x, g), input)

    def embedding(self, run: Run, input: Tensor, weight: Tensor, **options: Any) -> Any:
        special = any(options.get(name) for name in ("max_norm", "scale_grad_by_freq", "sparse"))
        if special or (found := self._find(run, weight, 2)) is None:
            return NotImplemented
        ids, padding = run.apply(_as_it_is, input).reshape(-1), options.get("padding_idx")

        def factors(g: Tensor) -> Factors:
            g = _rows(g)
            return ids, g if padding is None else g * (ids != padding % len(weight))[:, None]

        return self._record(run, lambda w, _: F.embedding(input, w, padding), found, factors)

    def convolution(self, dims: int, run: Run, *args: Any, **kwargs: Any) -> Any:
        names = "input", "weight", "bias", "stride", "padding", "dilation", "groups"
        given = {"bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
        given |= dict(zip(names, args)) | kwargs
        input, weight, bias = (given.pop(name) for name in names[:3])
        found = self._find(run, weight, dims + 2)
        if found is None or given.pop("groups") != 1 or isinstance(given["padding"], str):
            return NotImplemented
        x, kernel = run.apply(_as_it_is, input), found.shared.shape[2:]

        def factors(g: Tensor) -> Factors:
            def in_2d(value: Any, extra: int) -> tuple[int, ...]:
                value = (value,) if isinstance(value, int) else tuple(value)
                return (extra,) * (2 - dims) + value * (dims // len(value))

            options = {name: in_2d(value, int(name != "padding")) for name, value in given.items()}
            patches = F.unfold(x.unsqueeze(-2) if dims == 1 else x, in_2d(kernel, 1), **options)
            return _rows(g.flatten(-dims).transpose(-1, -2)), _rows(patches.transpose(-1, -2))

        op = functools.partial((F.conv1d, F.conv2d)[dims - 1], input, **given)
        return self._record(run, op, found, factors, bias, -dims - 1)

    def grad(self, run: Run, *args: Any, **options: Any) -> Any:
        """A recorded backward pass would use the shared weights again, and leave no factors."""
        if options.get("create_graph") and any(weight.uses for weight in self.weights.values()):
            run.spoil(Rerun(LoopOnly.AUTOGRAD_GRAPH, "torch.autograd.grad within grad_norm"))
        return self.outer[torch.autograd.grad](run, *args, **options)

    def register_hook(self, run: Run, x: Tensor, hook: Any) -> Any:
        """A hook on a weight needs the very gradient that is never made."""
        if id(x) in self.weights:
            run.spoil(Rerun(LoopOnly.AUTOGRAD_GRAPH, "a hook within grad_norm"))
        return self.outer[Tensor.register_hook](run, x, hook)

    def rewrites(self) -> dict[Any, Any]:
        named = {
            "autograd.grad": self.grad,
            "Tensor.register_hook": self.register_hook,
            "F.linear": self.linear,
            "matmul Tensor.__matmul__": self.matmul,
            "addmm": self.addmm,
            "F.embedding": self.embedding,
            "conv1d": functools.partial(self.convolution, 1),
            "conv2d": functools.partial(self.convolution, 2),
        }
        return self.outer | {op: new for names, new in named.items() for op in resolve(names)}


def _rows(x: Tensor) -> Tensor:
    return x[None] if x.ndim == 1 else x.flatten(0, -2)


def _as_it_is(run: Run, x: Tensor) -> Tensor:
    """`x` as later writes will not change it."""
    if run.plain:
        return x
    x = batched(run.own(x))
    return x.like(x.packed)  # type: ignore[attr-defined]


def _with_node(run: Run, out: Tensor, leaves: list[Any]) -> tuple[Tensor, Tensor]:
    """A per-example result twice: to ask for its gradient, and for the function to write to."""
    x: Any = batched(run.own(out))
    packed = x.packed
    if not packed.requires_grad:
        leaves.append(x.like(packed.detach().requires_grad_()))
        packed = leaves[-1].packed
    copy = x.like(packed[...] if type(out) is BatchedNested else packed.clone())
    copy.row_major = x.row_major
    return x.like(packed), copy


def _own_copy(run: Run, x: Tensor) -> _Weight:
    """A tensor to differentiate by, with a node of its own."""
    x = run.own(x)
    form: Any = batched(x)
    with torch.enable_grad():
        packed = form.packed[...] if form.packed.requires_grad else form.packed.detach()
    own = form.like(packed if packed.requires_grad else packed.requires_grad_())
    own.row_major = x.row_major if is_batched(x) else x.is_contiguous()  # type: ignore[attr-defined]
    return _Weight(own if is_batched(x) else x, own, alias.memory_of(run, own))


@contextlib.contextmanager
def _watching(run: Run, uses: _Uses) -> Iterator[None]:
    # Narrowing would cut the recorded results from the graph, so a pinned pass runs again.
    run.note(Fact.PINNED)
    before = run.expect(run.context._replace(grad_mode=True, may_record=True))
    try:
        with run.using(uses.rewrites(), run.budget), torch.enable_grad():
            yield
    finally:
        run.expect(before)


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
    first_node, recorded = _autograd.next_node_number(), torch.is_grad_enabled()
    weights = [run.apply(_own_copy, x) for x in leaves]
    uses, given = _Uses(weights, run.rewrites), list(args)
    for i, tree in zip(places, pytree.tree_unflatten([weight.own for weight in weights], spec)):
        given[i] = tree
    with _watching(run, uses):
        loss = f(*given, **kwargs)
        if not isinstance(loss, Tensor) or loss.ndim:
            raise RuntimeError("grad_norm: the function must return a tensor with no dims.")
        loss = run.apply(_as_it_is, loss)
    if any(weight.memory.version for weight in weights):
        run.spoil(Rerun(LoopOnly.UNTRACKED_WRITE, "to an argument of grad_norm", may_fail=True))
    with _torch.no_torch_function():
        ours = [packed_of(x) for x in uses.leaves]
        recorded = recorded and _autograd.depends_on_others(packed_of(loss), ours, first_node)
    results = list({id(y): y for weight in weights for y, _ in weight.uses}.values())
    wanted = [*(weight.own for weight in weights), *results]
    found: Any = [None] * len(wanted)
    if loss.requires_grad:
        found = torch.autograd.grad(loss, wanted, create_graph=recorded, allow_unused=True)
    grads = dict(zip(map(id, wanted), found))
    with run.using(run.rewrites, budget=0):  # narrowing now would waste the whole pass  # noqa: SIM117
        with torch.set_grad_enabled(recorded), autocast.off(loss.device.type):
            total = sum((_squared_norm(weight, grads) for weight in weights), loss.new_zeros(()))
            dtype = functools.reduce(torch.promote_types, [x.dtype for x in leaves])
            return (total.where(total > 0, 1).sqrt().where(total > 0, total.clamp(min=0))).to(dtype)


def _squared_norm(weight: _Weight, grads: dict[int, Any]) -> Any:
    dtype = torch.promote_types(weight.own.dtype, torch.float32)
    widen = lambda x: x.to(dtype) if x.dtype.is_floating_point else x
    parts = [part(g) for y, part in weight.uses if (g := grads[id(y)]) is not None]
    whole = [widen(x) for x in (grads[id(weight.own)], *parts) if isinstance(x, Tensor)]
    factors = [(widen(part[0]), widen(part[1])) for part in parts if isinstance(part, tuple)]
    tokens = sum(right.shape[0] for _, right in factors)
    pairs = float(tokens.values.float().square().mean()) if type(tokens) is Size else tokens**2
    if factors and not whole and pairs < weight.own.numel():
        return sum(
            _inner_product(a, b) * (1 if a is b else 2)
            for k, a in enumerate(factors)
            for b in factors[k:]
        )
    whole += [_product(*pair, weight.own.shape) for pair in factors]
    return functools.reduce(torch.add, whole).square().sum() if whole else 0


def _inner_product(a: Factors, b: Factors) -> Tensor:
    """Of the two gradients that these are the factors of."""
    if a[0].ndim > b[0].ndim:
        a, b = b, a
    if b[0].ndim == 1:
        lefts = a[0][:, None] == b[0]
    else:
        lefts = b[0].T[a[0]] if a[0].ndim == 1 else a[0] @ b[0].T
    return (lefts * (a[1] @ b[1].T)).sum()


def _product(left: Tensor, right: Tensor, shape: Any) -> Tensor:
    if left.ndim == 1:
        return right.new_zeros(shape).index_add(0, left, right)
    return (left.T @ right).reshape(shape)
