"""The results of a call: from each group's values to one batch in the caller's order."""

from __future__ import annotations

import functools
import itertools
import operator
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching import lists
from nestvmap.batching.lists import BatchedList, Batches
from nestvmap.batching.memory import alias
from nestvmap.batching.narrowing import as_jagged, concatenate, take
from nestvmap.batching.number import Number, Real
from nestvmap.batching.state import Pass, outlived
from nestvmap.batching.tensor import BatchedNested, is_batched, to_batch
from nestvmap.call.inputs import Mapped, nested_under_transform
from nestvmap.errors import RaggedShapeError
from nestvmap.kernels.transfer import await_downloads, upload
from nestvmap.nested import Jagged, Partition, pack
from nestvmap.nested.packing import differing_axes
from nestvmap.nested.partition import from_array
from nestvmap.python.state import fields, objects, trees

_SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool
_BATCHES = Jagged, Batches, BatchedList
_NUMERIC = (Tensor, int, float, complex, *_SYMBOLS)


@dataclass
class Leaf:
    value: Any
    dim: int | None
    name: str
    is_number: bool = False  # the function returned Python's, which has no dtype of its own


@dataclass
class Results:
    """What the function returned for some examples, by the path of each leaf."""

    indices: Sequence[int]
    leaves: list[Leaf]
    forms: dict[str, Any]
    build: trees.Build


@dataclass
class Objects:
    """A result that no plain tensor can hold, for each example.

    If `static`, equal ones come back as one.
    """

    items: list[Any]
    static: bool

    def __getitem__(self, index: slice) -> Objects:
        return Objects(self.items[index], self.static)


class Loose:
    """Tensors of one rank and dtype, one for each example, that `merge` has yet to pack."""

    def __init__(self, items: list[Tensor]) -> None:
        self.items, first = items, items[0]
        self.ndim, self.dtype, self.device = first.ndim + 1, first.dtype, first.device

    def __getitem__(self, index: int) -> Tensor:
        return self.items[index]

    def unbind(self) -> list[Tensor]:
        return self.items


LARGE_RESULTS = 1 << 20  # bytes
CALL_BYTES = 1 << 13  # copying this much takes as long as handling one more tensor does
_ONE_TENSOR = {"result": "a tensor"}
_first = operator.itemgetter(0)


def flatten(out: Any, out_dims: Any, indices: Sequence[int]) -> Results:
    if (
        not torch.compiler.is_dynamo_compiling()
        and type(out_dims) is int
        and isinstance(out, Tensor)
    ):
        return Results(indices, [Leaf(out, out_dims, "result")], _ONE_TENSOR, _first)
    if isinstance(out_dims, tuple) and len(out_dims) == 1 and isinstance(out, _NUMERIC):
        out_dims = out_dims[0]  # as torch allows
    results = Results(indices, [], {}, _first)
    results.build = _visit(out, out_dims, "result", results, (), False)
    return results


def _visit(
    value: Any, dim: Any, name: str, into: Results, around: tuple[trees.Around, ...], private: bool
) -> trees.Build:
    """`private`: the value is an object's bookkeeping, where numbers and text are constants."""
    forms = into.forms
    if value is None:
        forms[name] = "None"
        return lambda values: None
    if type(value) is BatchedList and (dim is None or not lists.is_result(value)):
        lists.refuse(value)
    if (
        type(value) in _BATCHES
        and isinstance(dim, int)
        and not torch.compiler.is_dynamo_compiling()
    ):
        if dim:
            raise ValueError(
                f"vmap: out_dim is {dim} for `{name}`, a list of batches. It must be 0."
            )
        forms[name] = "a tensor"  # which it is where an inner vmap's results have one shape
        value = value if type(value) is BatchedList else Objects([value], private)
        return trees.take(into.leaves, Leaf(value, dim, name))
    if around and (back := trees.refer_back([value], around)) is not None:
        return back
    node = None if isinstance(value, _NUMERIC) else _open(value, dim, name, private)
    if node is None:
        if not (dim is None or isinstance(dim, int)):
            raise trees.mismatch(dim, name, "out_dims")
        forms[name] = "a tensor"
        if dim is not None and not isinstance(value, (Tensor, *_SYMBOLS)):
            text = isinstance(value, (str, bytes))
            if text or not (isinstance(value, _NUMERIC) or getattr(value, "shape", 0) == ()):
                if not (text or around):
                    raise ValueError(
                        f"vmap: `{name}` is a {type(value).__name__}. The function must return "
                        "tensors, numbers, strings or None, in pytrees, dataclasses or objects."
                    )
                forms[name], value = "text or an object", Objects([value], private)
            elif private:
                value = Objects([value], True)
        return trees.take(into.leaves, Leaf(value, dim, name, not isinstance(value, Tensor)))
    kind = tuple if type(value) is torch.Size else objects.class_of(value)
    forms[name] = f"a {kind.__name__} of {len(node.keys)}"
    if not isinstance(value, (dict, tuple, list)):
        forms[f"the static part of {name}"] = node.form
    here, hides = None, private
    if node.kind is not None:
        here, hides = trees.Around([value], []), not objects.has_fields(kind)
        around = (*around, here)
    parts = []
    for key, x, d in zip(node.keys, node.children, trees.dims_for(node, dim, name, "out_dims")):
        # A mapping's items are data, whether it is a dict or keeps them in one.
        item = here is not None and isinstance(value, Mapping) and (
            type(key) is not objects.Attribute or type(x) is dict
        )  # fmt: skip
        parts.append(_visit(x, d, node.name(name, key), into, around, hides and not item))
    return trees.join(node, parts, here)


def _open(value: Any, dim: Any, name: str, private: bool) -> trees.Node | None:
    node = trees.open_node(value)
    if node is not None and dim is not None and trees.is_stack(value):
        raise ValueError(
            f"vmap: `{name}` is a {type(value).__name__}, whose own stack dim would be taken for "
            "the batch. Return its tensors, or a container that is not a stack."
        )
    if node is not None or dim is None or not objects.can_open(kind := objects.class_of(value)):
        return node
    if (objects.is_record(kind) and not private) or trees.holds_values(value):
        fields.read_all(value)
        return trees.open_object(value)
    return None


def leave_pass(run: Pass, value: Any, dim: int | None, name: str) -> Any:
    """One leaf of a pass's result as a dense batch or a `Jagged`."""
    if type(value) is Objects:
        return Objects(value.items * run.count, value.static)
    if type(value) is BatchedList:
        return Objects(lists.rows_in(run, value), False)
    value = alias.latest(run, value)
    if type(value) is BatchedNested and value.run is not run:
        raise outlived("tensor")
    if dim is None:
        if is_batched(value):
            raise _not_shared(name)
        return value
    if type(value) is BatchedNested:  # a `Jagged` marks its buffer, which may be the caller's
        packed = value.packed[:] if value.axes and value.memory else value.packed
        repeats = any(type(stride) is int and stride == 0 for stride in packed.stride())
        return to_batch(value.like(packed.contiguous() if repeats else packed))
    if isinstance(value, Number):
        dtype = torch.get_default_dtype() if type(value) is Real else None
        return upload(value.values.to(dtype, copy=True), run.device)
    if _is_subclass(value) and not run.traced:
        return Objects([value] * run.count, False)
    value = _as_tensor(value, run.device)
    run.ledger.shared.add(value)
    return value.expand(run.count, *value.shape).clone()


def _as_tensor(value: Any, device: torch.device) -> Tensor:
    value = value.items[0] if type(value) is Objects else value
    return value if isinstance(value, Tensor) else torch.tensor(value, device=device)


def are_batches(x: Any) -> bool:
    return type(x) is Objects and any(type(item) in _BATCHES for item in x.items)


def _is_subclass(x: Any) -> bool:
    return type(x) not in _torch.ORDINARY and isinstance(x, Tensor) and not _torch.is_nested(x)


def _of_one_dtype(batches: list[Any], are_numbers: Sequence[bool]) -> list[Any]:
    """Python's numbers take the dtype of the other examples' results, if that can hold them."""
    if not any(are_numbers) or len(dtypes := {x.dtype for x in batches}) == 1:
        return batches
    given = {x.dtype for x, is_number in zip(batches, are_numbers) if not is_number}
    dtype = functools.reduce(torch.promote_types, given or dtypes)

    def converted(x: Tensor) -> Tensor:
        y = x if x.is_complex() else x.to(dtype)
        before, after = (t.to("cpu", torch.complex128) for t in (x, y))
        return y if ((after == before) | after.isnan()).all() else x

    return [converted(x) if is_number else x for x, is_number in zip(batches, are_numbers)]


def _not_shared(name: str) -> ValueError:
    return ValueError(f"vmap: out_dim is None for `{name}`, but it differs between examples.")


class Singles:
    """The results of examples on plain tensors."""

    def __init__(self, out_dims: Any) -> None:
        self.indices: list[int] = []
        self._outs: list[Any] = []
        self._dims = out_dims
        self._bare = (Results, Tensor, int, float, bool) if type(out_dims) is int else (Results,)

    def add(self, index: int, out: Any) -> None:
        """A container is opened at once, as a later example may change it."""
        self.indices.append(index)
        self._outs.append(out if type(out) in self._bare else flatten(out, self._dims, (index,)))

    def pop(self) -> None:
        del self.indices[-1], self._outs[-1]

    def stack(self, device: torch.device, packed: bool) -> Results:
        """As one group's. Unless `packed`, large ones stay apart, for `merge` to copy only once."""
        leaves = (x.leaves if type(x) is Results else [Leaf(x, None, "")] for x in self._outs)
        await_downloads((leaf.value for each in leaves for leaf in each), device)
        outs = [
            x.leaves[0].value if type(x) is Results and x.forms == _ONE_TENSOR else x
            for x in self._outs
        ]
        kinds, whole = set(map(type, outs)), None
        if type(self._dims) is int and len(kinds) == 1 and kinds <= {int, float, bool}:
            whole = torch.tensor(outs, device=device)
        elif (
            type(self._dims) is int
            and kinds == {Tensor}
            and len(set(map(_rank_and_dtype, outs))) == 1
        ):
            whole = _packed(outs, "result", (), packed)
        if whole is not None:
            return Results(
                self.indices,
                [Leaf(whole, self._dims, "result", kinds != {Tensor})],
                _ONE_TENSOR,
                _first,
            )
        pairs = zip(self._outs, self.indices)
        examples = [x if type(x) is Results else flatten(x, self._dims, (i,)) for x, i in pairs]
        return _stack(examples, device, packed)


def _stack(examples: Sequence[Results], device: torch.device, packed: bool) -> Results:
    leaves = []
    for column in _columns(examples):
        first, values = column[0], [leaf.value for leaf in column]
        if first.dim is None:
            leaves.append(_agreed(column))
            continue
        kinds = set(map(type, values))
        if kinds == {Objects}:
            whole = Objects([x.items[0] for x in values], values[0].static)
        elif kinds != {Tensor} and (
            any(map(_is_subclass, values)) or any(map(are_batches, values))
        ):
            items = [x.items[0] if are_batches(x) else _as_tensor(x, device) for x in values]
            whole = Objects(items, False)
        else:
            if kinds != {Tensor}:
                tensors = [_as_tensor(x, device) for x in values]
                values = _of_one_dtype(tensors, [leaf.is_number for leaf in column])
            whole = _packed(values, first.name, examples, packed or kinds != {Tensor})
        leaves.append(Leaf(whole, first.dim, first.name, all(leaf.is_number for leaf in column)))
    indices = [example.indices[0] for example in examples]
    return Results(indices, leaves, examples[0].forms, examples[0].build)


def _packed(tensors: list[Tensor], name: str, examples: Sequence[Results], now: bool) -> Any:
    forms = list(map(_rank_and_dtype, tensors))
    if forms.count(forms[0]) < len(forms):
        _check_alike(name, examples, forms, tensors.__getitem__)
    if set(map(_layout, tensors)) != {torch.strided}:
        return torch.stack(tensors)
    if not now and sum(map(Tensor.numel, tensors)) * tensors[0].itemsize > LARGE_RESULTS:
        return Loose(tensors)
    with _recording(tensors):
        return pack(tensors, name)


_rank_and_dtype, _layout = operator.attrgetter("ndim", "dtype"), operator.attrgetter("layout")


def merge(groups: list[Results]) -> Results:
    if len(groups) == 1:
        return groups[0]
    groups = sorted(groups, key=lambda group: group.indices[0])
    indices = list(itertools.chain.from_iterable(group.indices for group in groups))
    ordered = indices == sorted(indices)
    order = None if ordered else from_array(array("q", indices)).argsort()
    leaves = []
    for column in _columns(groups):
        first, batches = column[0], [leaf.value for leaf in column]
        if first.dim is None:
            leaves.append(_agreed(column))
            continue
        if any(type(b) is Objects and isinstance(b.items[0], (Tensor, *_BATCHES)) for b in batches):
            batches = [b if type(b) is Objects else Objects(b.unbind(), False) for b in batches]
        known = next((batch for batch in batches if type(batch) is not Objects), None)
        if known is None:
            items = [x for batch in batches for x in batch.items]
            items = items if order is None else [items[i] for i in order.tolist()]
            leaves.append(Leaf(Objects(items, batches[0].static), first.dim, first.name))
            continue
        batches = [
            torch.tensor(b.items, device=known.device) if type(b) is Objects else b for b in batches
        ]
        batches = _of_one_dtype(batches, [leaf.is_number for leaf in column])
        kinds = [(batch.ndim - 1, batch.dtype) for batch in batches]
        _check_alike(first.name, groups, kinds, lambda i: batches[i][0])  # noqa: B023
        buffers = [x for batch in batches for x in _buffers(batch)]
        with _recording(buffers), _torch.no_autocast():
            whole = _in_order(batches, buffers, order, first.name, len(indices))
        leaves.append(Leaf(whole, first.dim, first.name))
    return Results(range(len(indices)), leaves, groups[0].forms, groups[0].build)


def _buffers(batch: Any) -> list[Tensor]:
    if type(batch) is Loose:
        return batch.items
    return [batch.values() if isinstance(batch, Jagged) else batch]


def _in_order(
    batches: list[Any], buffers: list[Tensor], order: Tensor | None, name: str, count: int
) -> Any:
    """The examples of all the batches. Large ones are copied once, and small ones row by row."""
    loose = sum(len(batch.items) for batch in batches if type(batch) is Loose)
    layouts = {batch._axes if isinstance(batch, Jagged) else () for batch in batches}
    if order is None and not loose and len(layouts) == 1:  # no rows have to move
        return concatenate(batches)
    if sum(x.numel() for x in buffers) * buffers[0].itemsize < (count - loose) * CALL_BYTES:
        whole = concatenate([pack(b.items, name) if type(b) is Loose else b for b in batches])
        return whole if order is None else take(whole, order)
    examples = [x for batch in batches for x in batch.unbind()]
    ragged = {d for batch in batches if isinstance(batch, Jagged) for d in batch.ragged_dims}
    ragged |= {axis + 1 for axis in differing_axes(examples, name)}
    examples = examples if order is None else [examples[i] for i in order.tolist()]
    return pack(examples, name, sorted(ragged))


def _recording(tensors: list[Tensor]) -> Any:
    """Keep the history of results for which the function turned gradients on."""
    return torch.set_grad_enabled(torch.is_grad_enabled() or any(t.grad_fn for t in tensors))


def infer_ragged_results(results: Results, mapped: Sequence[Mapped]) -> None:
    """After a run on plain tensors, declare ragged the dims that have an input's one length.

    As in the fallback, a dim counts if no input has a fixed dim of that size, or it is in place.
    """
    shapes = [m.batch._dims for m in mapped if m.nested or isinstance(m.value, Jagged)]
    fixed = {d for dims in shapes for d in dims if not isinstance(d, Partition)}
    places = {
        (len(dims), i, d.min)
        for dims in shapes
        for i, d in enumerate(dims)
        if isinstance(d, Partition) and d.min == d.max
    }
    lengths = {n for _, _, n in places} - fixed
    for leaf in results.leaves:
        if leaf.dim == 0 and type(leaf.value) is Tensor:
            shape = leaf.value.shape[1:]
            ragged = [
                i + 1 for i, n in enumerate(shape) if n in lengths or (len(shape), i, n) in places
            ]
            if ragged:
                with _recording([leaf.value]):
                    leaf.value = pack(leaf.value.unbind(), leaf.name, ragged)


def _columns(groups: Sequence[Results]) -> list[list[Leaf]]:
    first = groups[0]
    for other in groups[1:]:
        if other.forms is not first.forms and other.forms != first.forms:
            name = next(
                n for n in first.forms | other.forms if first.forms.get(n) != other.forms.get(n)
            )
            raise RaggedShapeError(
                f"vmap: the results differ in structure: `{name}` is "
                f"{first.forms.get(name, 'missing')} for example {first.indices[0]} and "
                f"{other.forms.get(name, 'missing')} for example {other.indices[0]}."
            )
    if len(first.leaves) == 1:
        return [[group.leaves[0] for group in groups]]
    by_name = [{leaf.name: leaf for leaf in group.leaves} for group in groups]
    return [[leaves[leaf.name] for leaves in by_name] for leaf in first.leaves]


def _check_alike(name: str, groups: Sequence[Results], kinds: list[Any], example: Any) -> None:
    for i, kind in enumerate(kinds):
        if kind != kinds[0]:
            a, b = (
                f"shape {tuple(example(k).shape)} and dtype {kinds[k][1]} for example "
                f"{groups[k].indices[0]}"
                for k in (0, i)
            )
            raise RaggedShapeError(
                f"vmap: the results differ in rank or dtype: `{name}` has {a}, but {b}."
            )


def _agreed(column: list[Leaf]) -> Leaf:
    first = column[0].value
    for leaf in column[1:]:
        tensors = isinstance(first, Tensor) and isinstance(leaf.value, Tensor)
        if not (
            leaf.value is first or (first.equal(leaf.value) if tensors else first == leaf.value)
        ):
            raise _not_shared(leaf.name)
    return column[0]


def finish(results: Results, mapped: Sequence[Mapped], inner: bool = False) -> Any:
    """The results as the caller gets them: nested tensors if the ragged inputs were."""
    nested = [argument for argument in mapped if argument.nested]
    return results.build([placed(leaf, nested, inner) for leaf in results.leaves])


def placed(leaf: Leaf, nested: Sequence[Mapped], inner: bool) -> Any:
    value, dim = leaf.value, leaf.dim
    if dim is None:
        return value
    if type(value) is Objects:
        first, items = value.items[0], value.items
        equal = type(first) in (*trees.ATOMS, torch.device)
        if value.static and all(x is first or (equal and x == first) for x in items):
            return first
        if not torch.compiler.is_dynamo_compiling() and are_batches(value):
            return (Batches if inner else _as_lists)(_of_one_kind(items))
        if not isinstance(first, _NUMERIC):
            return items
        if not isinstance(first, Tensor):
            value = torch.tensor(items)
        elif (value := _keeping_class(items, leaf)) is items:
            return items
    if isinstance(value, Jagged):
        if dim != 0:
            raise ValueError(
                f"vmap: out_dim is {dim} for `{leaf.name}`, which is ragged (shape {value.shape}). "
                "A ragged result has its batch in dim 0."
            )
        if not nested:
            return value
        with _recording([value.values()]):
            return _as_nested(value, nested, leaf.name)
    if not -value.ndim <= dim < value.ndim:
        raise IndexError(
            f"vmap: out_dim is {dim} for `{leaf.name}`, but with the batch it has only "
            f"{value.ndim} dims."
        )
    if not dim:
        return value
    with _recording([value]):
        return value.movedim(0, dim)


def _of_one_kind(batches: list[Any]) -> list[Any]:
    """An inner vmap gives a plain tensor where one example's results happen to have one shape."""
    if (like := next((x for x in batches if type(x) is Jagged), None)) is not None:
        dim, plain = like.ragged_dims[0], lambda x: type(x) is Tensor and x.ndim == like.ndim
        with _recording([x for x in batches if plain(x)]):
            batches = [as_jagged(x, dim) if plain(x) else x for x in batches]
    return batches


def _as_lists(batches: list[Any]) -> list[Any]:
    return [_as_lists(x) if type(x) is Batches else x for x in batches]


def _keeping_class(items: list[Tensor], leaf: Leaf) -> Any:
    """Tensors of a subclass as one batch, or as they are if that would lose something."""
    if len({(type(x), x.ndim, x.dtype) for x in items}) == 1 and not any(map(vars, items)):
        with _recording(items):
            batch = pack(items, leaf.name)
        if type(batch[0]) is type(items[0]):
            return batch
    if leaf.dim:
        raise ValueError(
            f"vmap: out_dim is {leaf.dim} for `{leaf.name}`, but it comes back as a list, so that "
            "its tensors keep their class."
        )
    return items


def _as_nested(batch: Jagged, inputs: Sequence[Mapped], name: str) -> Tensor:
    packed, dims, axes, rows = batch._parts
    layout = inputs[0].value.layout if len(axes) == 1 else torch.strided
    if torch.compiler.is_dynamo_compiling():
        return batch.to_nested(layout)
    if _torch.unwrapped(packed) is not packed:
        raise nested_under_transform(f"`{name}`")
    for given in (argument.batch._rows for argument in inputs if layout == torch.jagged):
        if given.equals(rows):  # torch.nested combines tensors only if they share their offsets
            dims = tuple(given if isinstance(d, Partition) else d for d in dims)
            return Jagged(packed, dims, axes, given).to_nested(layout)
    return batch.to_nested(layout)
