"""A kernel: one library op, and the way to differentiate it under each of torch's transforms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from nestvmap._compat import _torch
from nestvmap.errors import MultiLevelError
from nestvmap.kernels import backend, portable, reference

Needs = tuple[bool, ...]
Grads = tuple[Tensor | None, ...]

_library = torch.library.Library("nestvmap", "FRAGMENT")


class Kernel:
    """The op `torch.ops.nestvmap.<name>`, made differentiable. Arguments are positional.

    The op's definition is the function of the same name in `reference`.

    fake(*args): empty contiguous results.
    keep(needs, result, *args): what the backward pass needs.
    backward(needs, *grads, *kept): gradients of the leading arguments, from differentiable ops.
        A kernel without one takes only operands that need no derivative.
    operands: how many leading arguments hold values; offsets and options follow them.
    heads: the operands' dim 1 is a head dim, rather than the first of any number of features.
    outputs: how many leading results are differentiable.
    size(*args): the number of elements of the result, where it is not bounded by the operands'.
    """

    def __init__(
        self,
        schema: str,
        *,
        fake: Callable[..., Any],
        keep: Any = None,
        backward: Any = None,
        operands: int = 1,
        heads: bool = False,
        outputs: int = 1,
        size: Callable[..., int] | None = None,
    ) -> None:
        self.name = _library.define(schema)
        self._keep, self._backward, self._size = keep, backward, size
        self._operands, self._heads, self._outputs = operands, heads, outputs
        self._reference = getattr(reference, self.name)
        _library.impl(self.name, self._compute, "CompositeExplicitAutograd")
        torch.library.register_fake(f"nestvmap::{self.name}", fake, lib=_library)
        self.op = getattr(torch.ops.nestvmap, self.name).default
        decomposed = getattr(portable, self.name, self._reference)
        self._exported = portable.exportable(_library, self.op, self, decomposed)
        if backward is None:
            torch.library.register_vmap(self.op, self._vmap, lib=_library)
            return

        def forward(ctx: Any, *args: Any) -> Any:
            result = self.op(*args)
            self._save(ctx, args, result)
            return result

        # Only a Function with `setup_context` works under torch.func, and it is slower to call.
        self._plain = self._function(forward=forward)
        self._one_level = self._function(_torch.SingleLevelFunction, forward=forward)
        self._transformable = self._function(
            forward=lambda *args: self.op(*args), setup_context=self._save, vmap=self._vmap
        )

    def _function(self, base: type = Function, **methods: Callable[..., Any]) -> Any:
        methods["backward"] = self._differentiate
        members = {name: staticmethod(method) for name, method in methods.items()}
        return type(self.name.title().replace("_", ""), (base,), members)

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._reference(*args)
        if portable.is_exported(args[0]):
            return self._exported(*args)
        if self._backward is None:
            return self.op(*args)
        if _torch.forward_mode_active():  # a Function's jvp cannot itself be differentiated
            return self._reference(*args)
        if _torch.functorch_active():
            operands = [operand for operand in args[: self._operands] if operand is not None]
            beneath = any(_torch.unwrapped(operand).requires_grad for operand in operands)
            if _torch.only_grad_is_open() and not beneath:
                return _torch.apply_at_top_level(self._one_level, *args)
            return self._transformable.apply(*args)
        if torch.is_grad_enabled():
            for operand in args[: self._operands]:
                # What `torch.func.vjp` saved is still wrapped, which hides `requires_grad`.
                if operand is not None and _torch.unwrap_if_dead(operand).requires_grad:
                    return self._plain.apply(*args)
        return self.op(*args)

    def _compute(self, *args: Any) -> Any:
        if _torch.any_autocast():
            with _torch.no_autocast():
                return self._run(args)
        return self._run(args)

    def _run(self, args: tuple[Any, ...]) -> Any:
        elements = args[0].numel()
        if self._operands > 1 or self._size is not None:
            sizes = [operand.numel() for operand in args[: self._operands] if operand is not None]
            if self._size is not None:
                sizes.append(self._size(*args))
            elements = min(sizes) and max(sizes)
        result = backend.run(self.name, args, elements)
        return tuple(map(_fresh, result)) if isinstance(result, tuple) else _fresh(result)

    def _save(self, ctx: Any, args: tuple[Any, ...], result: Any) -> None:
        kept = self._keep(ctx.needs_input_grad, result, *args)
        ctx.save_for_backward(*[item if isinstance(item, Tensor) else None for item in kept])
        ctx.options = [None if isinstance(item, Tensor) else item for item in kept]
        ctx.backend = backend.forced.get()
        if isinstance(result, tuple):
            ctx.mark_non_differentiable(*result[self._outputs :])

    def _differentiate(self, ctx: Any, *grads: Tensor) -> Grads:
        kept = [o if t is None else t for t, o in zip(ctx.saved_tensors, ctx.options)]
        needs = ctx.needs_input_grad
        token = backend.forced.set(ctx.backend or backend.forced.get())
        try:
            result = _without_autocast(self._backward, needs, *grads[: self._outputs], *kept)
        finally:
            backend.forced.reset(token)
        return result + (None,) * (len(needs) - len(result))

    def _vmap(self, info: Any, in_dims: tuple[int | None, ...], *args: Any) -> tuple[Any, int]:
        """A dense vmap's batch becomes more heads, or one more feature dim."""
        count, size = self._operands, info.batch_size
        if any(dim is not None for dim in in_dims[count:]):
            raise MultiLevelError(f"{self.name} cannot be mapped over its offsets.")
        place = 1 if self._heads else -1

        def fold(operand: Tensor, dim: int | None) -> Tensor:
            if dim is None:
                operand, dim = operand.expand(size, *operand.shape), 0
            operand = operand.movedim(dim, place)
            return operand.flatten(1, 2) if self._heads else operand

        def unfold(out: Tensor) -> Tensor:
            return out.unflatten(1, (size, out.shape[1] // size)) if self._heads else out

        folded = [None if x is None else fold(x, dim) for x, dim in zip(args[:count], in_dims)]
        result = self(*folded, *args[count:])
        if isinstance(result, tuple):
            return tuple(map(unfold, result)), place % result[0].ndim
        return unfold(result), place % result.ndim


def _without_autocast(function: Callable[..., Any], *args: Any) -> Any:
    if not _torch.any_autocast():
        return function(*args)
    with _torch.no_autocast():
        return function(*args)


def _fresh(out: Tensor) -> Tensor:
    """Laid out as the fake result is, and not a view, which autograd would not let change."""
    out = out.contiguous()
    return out.detach() if _torch.is_view(out) else out
