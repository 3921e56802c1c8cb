"""The loop as the oracle for values, gradients and writes to the inputs."""

from __future__ import annotations

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.call import outputs
from nestvmap.call.inputs import Mapped, batch_size, find_mapped, parameter_names
from nestvmap.nested import Jagged, from_nested
from nestvmap.python.state import objects, trees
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

    constants: set[str] = set()  # results that are no tensors, which are not compared

    inner: set[str] = set()  # the results that are an inner vmap's ragged batch

    def run_loop() -> tuple[Columns, list[Any]]:
        # Views of one buffer would share a version, so that a write spoils another's backward.
        batches, rows = [_indexable(value) for value in leaves], []
        copies = [[_map(torch.clone, batch[i]) for i in range(count)] for batch in batches]
        for i in range(count):
            example = build([copy[i] for copy in copies])
            with _noting(f"The plain loop raised this, for example {i}.", gradients):
                rows.append(outputs.flatten(f(*example), 0, (i,)))
        found = [x for row in rows for x in row.leaves]
        inner.update(x.name for x in found if outputs.are_batches(x.value))
        for x in (x for x in found if x.name in inner):
            x.value = _flat(x.value.items[0] if outputs.are_batches(x.value) else x.value)
        constants.update(x.name for x in rows[0].leaves if type(x.value) is outputs.Objects)
        return {
            name: [torch.as_tensor(x.value) for row in rows for x in row.leaves if x.name == name]
            for name in (x.name for x in rows[0].leaves if x.name not in constants)
        }, copies

    def run_batched() -> tuple[Columns, list[Any]]:
        copies = [_map(torch.clone, value) for value in leaves]
        given = [copy.movedim(0, m.dim) if m.dim else copy for copy, m in zip(copies, mapped)]
        with _noting("vmap raised this, and the plain loop did not.", gradients):
            found = _batches(batched(*build(given)), "result", (), inner)
        return {name: _examples(batch) for name, batch in found.items()}, copies

    (expected, for_loop), (actual, for_vmap) = run_loop(), run_batched()
    actual = {name: batch for name, batch in actual.items() if name not in constants}
    if actual.keys() != expected.keys():
        raise AssertionError(f"vmap returns {list(actual)}, but the loop returns {list(expected)}")

    compare = functools.partial(_assert_close, rtol=rtol, atol=atol)
    written = [_indexable(value) for value in for_vmap]
    for i in range(count):
        for name in expected:
            compare(f"example {i}: `{name}`", actual[name][i], expected[name][i])
        for m, a, b in zip(mapped, written, for_loop):
            for got, want in zip(_tensors(a[i]), _tensors(b[i])):
                compare(f"example {i}: `{m.name}` after the call", got, want)
    if gradients:

        def loss(side: Columns) -> Tensor:
            return _weighted_sum({name: side[name] for name in expected})

        losses = loss(actual), loss(expected)
        inputs = dict(zip((m.name for m in mapped), leaves))
        wanted = _lasting_leaves(losses, inputs, lambda k: loss((run_batched, run_loop)[k]()[0]))
        _compare_gradients(losses, wanted, inputs, functools.partial(compare, scaled=True))


@contextlib.contextmanager
def _noting(text: str, gradients: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        hint = " Its floating-point inputs require grad unless you pass gradients=False."
        error.add_note(f"assert_matches_loop: {text}{hint if gradients else ''}")
        raise


def _indexable(batch: Any) -> Any:
    """Torch cannot unbind every nested tensor, and autograd refuses writes to what it unbinds."""
    return from_nested(batch) if isinstance(batch, Tensor) and batch.is_nested else batch


def _examples(batch: Any) -> Sequence[Any]:
    jagged = isinstance(batch, Tensor) and batch.layout == torch.jagged
    return Mapped(from_nested(batch) if jagged else batch, "").examples


def _flat(batch: Tensor | Jagged) -> Tensor:
    return torch.cat([x.flatten() for x in batch])


def _batches(x: Any, name: str, around: tuple[int, ...], inner: set[str]) -> dict[str, Any]:
    """The batches in a result, by the names that `outputs.flatten` gives them."""
    if name in inner:
        return {name: list(map(_flat, x))}
    if isinstance(x, (Tensor, Jagged)):
        return {name: x}
    node = trees.open_node(x)
    if node is None and objects.can_open(type(x)) and id(x) not in around:
        node = trees.open_object(x)
    found: dict[str, Any] = {}
    if node is not None:
        for key, child in zip(node.keys, node.children):
            found |= _batches(child, node.name(name, key), (*around, id(x)), inner)
    return found


def _lasting_leaves(
    losses: Sequence[Tensor], inputs: dict[str, Any], again: Callable[[int], Tensor]
) -> list[Tensor]:
    """The leaves of either loss, except those that `f` made, which `again(side)` makes anew."""
    sides = [{id(t): t for t in _graph_leaves(loss)} for loss in losses]
    lasting = (sides[0].keys() & sides[1].keys()) | set(map(id, _tensors(inputs)))
    for k, side in enumerate(sides):
        if not side.keys() <= lasting:
            lasting |= side.keys() & set(map(id, _graph_leaves(again(k))))
    return [t for key, t in (sides[0] | sides[1]).items() if key in lasting]


def _compare_gradients(
    losses: Sequence[Tensor],
    wanted: list[Tensor],
    inputs: dict[str, Any],
    compare: Callable[..., None],
) -> None:
    if not wanted:
        return

    def gradients(loss: Tensor) -> Sequence[Tensor]:
        if not loss.requires_grad:
            return [torch.zeros_like(t) for t in wanted]
        return torch.autograd.grad(loss, wanted, materialize_grads=True, retain_graph=True)

    with _noting("The plain loop raised this, in its backward pass.", True):
        want = gradients(losses[1])
    got = gradients(losses[0])
    pairs = {id(t): (a, b) for t, a, b in zip(wanted, got, want)}
    for name, value in inputs.items():
        if not any(id(t) in pairs for t in _tensors(value)):
            continue
        sides = [
            _examples(_map(lambda t, k=k: pairs[id(t)][k] if id(t) in pairs else t, value))
            for k in range(2)
        ]
        for i, examples in enumerate(zip(*sides)):
            for a, b in zip(*map(_tensors, examples)):
                compare(f"example {i}: the gradient for `{name}`", a, b)
    for a, b in (pair for pair in pairs.values() if not pair[0].is_nested):
        compare(f"the gradient for a shared tensor of shape {tuple(b.shape)}", a, b)


def _assert_close(
    what: str, got: Tensor, want: Tensor, rtol: Any, atol: Any, scaled: bool = False
) -> None:
    if got.is_sparse and want.is_sparse:  # their entries may repeat and come in any order
        got, want = got.to_dense(), want.to_dense()
    default = (0.0, 0.0)
    if _inexact(want):
        width = want.dtype.to_real().itemsize
        finite = want.detach().to_dense().abs().nan_to_num(0, 0, 0)
        scale = max(float(finite.max()), 1.0) if scaled and want.numel() else 1.0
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
    def mapped(x: Any) -> Any:
        if isinstance(x, Tensor):
            return f(x)
        if not (objects.is_record(type(x)) and trees.tensors(x)):
            return x
        leaves = [leaf for leaf in trees.leaves_of(x) if type(leaf) is not weakref.ref]
        return copy.deepcopy(x, {id(leaf): mapped(leaf) for leaf in leaves})

    return _torch.pytree.tree_map(mapped, tree)


def _tensors(tree: Any) -> list[Tensor]:
    return [t for x in _torch.pytree.tree_leaves(tree) for t in trees.tensors(x)]


def _inexact(t: Tensor) -> bool:
    return t.is_floating_point() or t.is_complex()
