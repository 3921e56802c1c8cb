"""The loop as the oracle for values, gradients and writes to the inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap import _torch, outputs
from nestvmap.inputs import Mapped, batch_size, find_mapped, parameter_names
from nestvmap.nested import Jagged
from nestvmap.transform import vmap

Columns = dict[str, Sequence[Tensor]]  # for each leaf, its value in every example
_TOLERANCES = {2: (2e-2, 2e-2), 4: (1e-4, 1e-4), 8: (1e-7, 1e-7)}  # by bytes per real number


def assert_matches_loop(
    f: Callable[..., Any],
    *args: Any,
    in_dims: Any = 0,
    rtol: float | None = None,
    atol: float | None = None,
    gradients: bool = True,
    **options: Any,
) -> None:
    """Assert that `vmap(f, in_dims, **options)(*args)` gives what a loop over the examples gives.

    Shapes, dtypes, values and writes to the mapped inputs are compared. So are the gradients of a
    random weighting of the results, for every floating-point mapped input and every other tensor
    that requires grad, unless `gradients` is false. The error names the first example that
    differs. Both runs work on copies of the mapped inputs.
    """
    if "out_dims" in options:
        raise TypeError("assert_matches_loop compares example by example and takes no out_dims")
    assert_same_as_loop(vmap(f, in_dims, **options), f, args, in_dims, rtol, atol, gradients)


def assert_same_as_loop(
    batched: Callable[..., Any],
    f: Callable[..., Any],
    args: tuple[Any, ...],
    in_dims: Any = 0,
    rtol: float | None = None,
    atol: float | None = None,
    gradients: bool = True,
) -> None:
    """The same check for any batched form of `f`, such as a compiled one."""
    mapped, build = find_mapped(parameter_names(f), in_dims, args)
    count = batch_size(mapped)

    def leaf(t: Tensor) -> Tensor:
        return t.detach().clone().requires_grad_(gradients and _inexact(t))

    leaves = [_map(leaf, argument.value) for argument in mapped]
    for_loop, for_vmap = (
        [Mapped(_map(torch.clone, value), m.name, m.dim) for value, m in zip(leaves, mapped)]
        for _ in range(2)
    )
    rows = [
        outputs.flatten(f(*build([m.writable(i) for m in for_loop])), 0, (i,)) for i in range(count)
    ]
    result = batched(*build([m.value.movedim(0, m.dim) if m.dim else m.value for m in for_vmap]))
    flat = outputs.flatten(_batches_as_leaves(result), None, ())
    actual: Columns = {leaf.name: leaf.value.examples for leaf in flat.leaves}
    expected: Columns = {
        name: [torch.as_tensor(x.value) for row in rows for x in row.leaves if x.name == name]
        for name in (leaf.name for leaf in rows[0].leaves)
    }
    if actual.keys() != expected.keys():
        raise AssertionError(f"vmap returns {list(actual)}, but the loop returns {list(expected)}")

    def compare(what: str, got: Any, want: Any) -> None:
        _assert_close(what, got, want, rtol, atol)

    for i in range(count):
        for name in expected:
            compare(f"example {i}: `{name}`", actual[name][i], expected[name][i])
        for a, b in zip(for_vmap, for_loop):
            for got, want in zip(_tensors(a.writable(i)), _tensors(b.writable(i))):
                compare(f"example {i}: `{a.name}` after the call", got, want)
    if gradients:
        _compare_gradients(actual, expected, dict(zip((m.name for m in mapped), leaves)), compare)


def _batches_as_leaves(result: Any) -> Any:
    return _torch.pytree.tree_map_only(
        (Tensor, Jagged), lambda x: Mapped(x, ""), result, is_leaf=lambda x: isinstance(x, Jagged)
    )


def _compare_gradients(
    actual: Columns, expected: Columns, inputs: dict[str, Any], compare: Callable[..., None]
) -> None:
    losses = [_weighted_sum({name: side[name] for name in expected}) for side in (actual, expected)]
    wanted = list({id(t): t for loss in losses for t in _graph_leaves(loss)}.values())
    if not wanted:
        return
    got, want = (
        torch.autograd.grad(loss, wanted, materialize_grads=True, retain_graph=True)
        if loss.requires_grad
        else [torch.zeros_like(t) for t in wanted]
        for loss in losses
    )
    pairs = {id(t): (a, b) for t, a, b in zip(wanted, got, want)}
    for name, value in inputs.items():
        if not any(id(t) in pairs for t in _tensors(value)):
            continue
        sides = [
            Mapped(_map(lambda t, k=k: pairs[id(t)][k] if id(t) in pairs else t, value), name)
            for k in range(2)
        ]
        for i, examples in enumerate(zip(sides[0].examples, sides[1].examples)):
            for a, b in zip(*map(_tensors, examples)):
                compare(f"example {i}: the gradient for `{name}`", a, b)
    for a, b in (pair for pair in pairs.values() if not pair[0].is_nested):
        compare(f"the gradient for a shared tensor of shape {tuple(b.shape)}", a, b)


def _assert_close(what: str, got: Tensor, want: Tensor, rtol: Any, atol: Any) -> None:
    default = (0.0, 0.0)
    if _inexact(want):
        width = want.dtype.to_real().itemsize
        finite = want.detach().to_dense().abs().nan_to_num(0, 0, 0)
        scale = max(float(finite.max()), 1.0) if "gradient" in what and want.numel() else 1.0
        relative, absolute = _TOLERANCES.get(width, _TOLERANCES[2])
        default = relative, absolute * scale
    torch.testing.assert_close(
        got,
        want,
        rtol=default[0] if rtol is None else rtol,
        atol=default[1] if atol is None else atol,
        equal_nan=True,
        msg=lambda text: f"{what} differs from the loop.\n{text}",
    )


def _weighted_sum(columns: Columns) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    total = torch.zeros((), device="cpu")
    for t in (t for column in columns.values() for t in column if _inexact(t)):
        t = torch.view_as_real(t.resolve_conj()) if t.is_complex() else t
        weights = torch.randn(t.shape, generator=generator, device="cpu")
        total = total + (t * weights.to(t.device)).sum()
    return total


def _graph_leaves(loss: Tensor) -> list[Tensor]:
    pending, seen = [loss.grad_fn], {}
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen[node] = getattr(node, "variable", None)
            pending += [parent for parent, _ in node.next_functions]
    return [leaf for leaf in seen.values() if leaf is not None]


def _map(f: Callable[..., Tensor], tree: Any) -> Any:
    return _torch.pytree.tree_map_only(Tensor, f, tree)


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in _torch.pytree.tree_leaves(tree) if isinstance(x, Tensor)]


def _inexact(t: Tensor) -> bool:
    return t.is_floating_point() or t.is_complex()
