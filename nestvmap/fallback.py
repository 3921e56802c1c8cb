"""Ops without a rule: borrow torch's own batching rule, or unbind, compute and rebind."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.layout import to_fixed, to_ragged
from nestvmap.batching.memory import alias
from nestvmap.batching.number import PYTHON, Number
from nestvmap.batching.randomness import Rewind
from nestvmap.batching.reasons import Divergence, LoopOnly
from nestvmap.batching.registry import Op, name_of
from nestvmap.batching.signals import Decline, Rerun, Split
from nestvmap.batching.size import Size
from nestvmap.batching.state import Pass
from nestvmap.batching.tensor import (
    BatchedNested,
    dense,
    from_batch,
    is_batched,
    map_operands,
    operands,
    to_batch,
)
from nestvmap.batching.toolkit.noise import own_seeds
from nestvmap.batching.traits import traits_of
from nestvmap.nested import pack

Call = tuple[tuple[Any, ...], dict[str, Any]]  # an op's positional and keyword arguments
SMALLEST_GROUP = 8  # for fewer examples of one shape, separate calls beat torch's vmap


def fix_uniform_dims(x: Any) -> Any:
    """An operand with every size on which all examples agree made fixed."""
    if type(x) is BatchedNested:
        return to_fixed(x, [a for a in x.axes if x.dims[a].constant is not None])
    return x.constant if type(x) is Size and x.constant is not None else x


def require_dense(call: Call) -> list[Any]:
    """The operands, unless one is ragged or a per-example number."""
    found = operands(call, [])
    if any(isinstance(x, Number) or (type(x) is BatchedNested and x.axes) for x in found):
        raise Decline("it has no batching rule")
    return found


def under_torch_vmap(run: Pass, op: Op, call: Call) -> Any:
    """Run an op with no ragged operand under torch's own vmap."""
    found = require_dense(call)
    columns = [x.packed if type(x) is BatchedNested else None for x in found]
    return map_operands(lambda t: dense(run, t), _torch_vmap(run, op, call, columns, run.count))


def try_first_example(op: Op, call: Call) -> None:
    """Raise what the op raises for the first example, which has no ragged dim.

    Our rules decline a bad call, and torch's may then accept it by taking the batch for a dim.
    """
    args, kwargs = map_operands(lambda x: x.packed[0] if type(x) is BatchedNested else x, call)
    op(*args, **kwargs)


def _torch_vmap(run: Pass, op: Op, call: Call, columns: Sequence[Any], count: int) -> Any:
    """`columns` has, for each operand, a tensor to map over, a number to use instead, or None."""
    if traits_of(op).loops_in_torch:
        raise Decline("it has no batching rule")
    if _torch.any_autocast():  # torch's rules decompose an op before autocast sees it
        raise Decline("it has no batching rule under autocast")
    refusal = lambda: Decline("torch's own vmap would run a part of it example by example")
    with _torch.vmap_level(count, run.randomness) as level, _torch.instead_of_looping(refusal):
        mapped = (
            _torch.add_batch_dim(c, 0, level) if isinstance(c, Tensor) else c for c in columns
        )
        args, kwargs = map_operands(lambda x: x if (c := next(mapped)) is None else c, call)
        out = op(*args, **kwargs)
        out = map_operands(lambda t: _torch.remove_batch_dim(t, level, count, 0), out)
    if not run.traced and any(t.shape[0] != count for t in operands((out,), [])):
        raise Decline("torch's batching rule loses the batch")
    return out


def unbind_compute_rebind(run: Pass, op: Op, call: Call, draws: bool, alone: bool = False) -> Any:
    """Run an op on each example's own plain tensors. Unless `alone`, equal shapes share a call."""
    found = operands(call, [])
    columns = [_unbind(x) if is_batched(x) else None for x in found]
    results: dict[int, Any] = {} if draws or alone else _by_shape(run, op, call, columns)
    errors: list[Exception] = []
    aliased: dict[int, Tensor] = {}
    rewind = Rewind(run.randomness if draws else "")
    if draws and run.randomness == "same":
        rewind.note(run.device, call[1])
    with _seeds(run, call, found) if draws else contextlib.nullcontext(int) as seed_for:
        for i in range(run.count):
            if i in results:
                continue
            mine = [x if column is None else column[i] for x, column in zip(found, columns)]
            args, kwargs = _with_operands(call, mine)
            rewind()
            seed_for(i)
            try:
                results[i] = op(*args, **kwargs)
            except Exception as error:
                if _torch.is_control_flow(error):
                    raise
                errors.append(error)
                continue
            made = [_torch.storage_of(t) for t in operands((results[i],), [])]
            if None in made:
                run.abort(Rerun(LoopOnly.SPARSE, name_of(op)))
            for x, piece in zip(found, mine):
                if isinstance(piece, Tensor) and _torch.storage_of(piece) in made:
                    aliased[id(x)] = x
    if errors:
        everywhere = not results and len(set(map(type, errors))) == 1
        if everywhere and len(set(map(str, errors))) > 1 and PYTHON.lender is not None:
            everywhere = not PYTHON.lender.may_read_error()
        del errors[everywhere:]  # their tracebacks hold this frame
        if everywhere:
            raise errors.pop()  # every example raises here, so the user's handlers may see it
        run.abort(Rerun(LoopOnly.BAD_CALL, f"{name_of(op)} raises for some examples"))
    out = _rebind(run, op, [results[i] for i in range(run.count)])
    out = restore_ragged_dims(out, found)
    if len(aliased) > 1:
        run.abort(Rerun(LoopOnly.REAL_TENSOR, f"{name_of(op)}, with views of several tensors,"))
    for parent in aliased.values():
        for view in operands((out,), []):
            alias.attach(view, parent, None)
    return out


def _seeds(run: Pass, call: Call, found: Sequence[Any]) -> Any:
    device = next((x.device for x in found if isinstance(x, Tensor)), run.device)
    given = (x for x in (*call[0], *call[1].values()) if isinstance(x, torch.Generator))
    return own_seeds(run, torch.device(call[1].get("device") or device), next(given, None))


def _with_operands(call: Call, replacements: Sequence[Any]) -> Call:
    remaining = iter(replacements)
    return map_operands(lambda _: next(remaining), call)


def _unbind(x: Any) -> Sequence[Any]:
    return x.values.tolist() if isinstance(x, Number) else to_batch(x).unbind()


def _by_shape(run: Pass, op: Op, call: Call, columns: list[Any]) -> dict[int, Any]:
    """The results of the large groups of equal shape. The rest are left to separate calls."""
    results: dict[int, Any] = {}
    if run.count < SMALLEST_GROUP or traits_of(op).loops_in_torch:
        return results
    groups = defaultdict(list)
    for i, row in enumerate(zip(*(column for column in columns if column is not None))):
        groups[tuple(x.shape if isinstance(x, Tensor) else x for x in row)].append(i)
    shared = [_torch.storage_of(x) for x in operands(call, []) if not is_batched(x)]
    with contextlib.suppress(Decline, RuntimeError, TypeError, ValueError, IndexError):
        for group in groups.values():
            if len(group) < SMALLEST_GROUP:
                continue
            stacked = [column and _stack([column[i] for i in group]) for column in columns]
            out = _torch_vmap(run, op, call, stacked, len(group))
            taken = shared + [_torch.storage_of(x) for x in stacked if isinstance(x, Tensor)]
            tensors = operands((out,), [])
            if not tensors or any(_torch.storage_of(t) in taken for t in tensors):
                break  # views and Python values need each example's own call
            for i, row in zip(group, zip(*(t.unbind() for t in tensors))):
                results[i] = _with_operands(out, row)
    return results


def _stack(items: list[Any]) -> Any:
    return torch.stack(items) if isinstance(items[0], Tensor) else items[0]


def _rebind(run: Pass, op: Op, results: Sequence[Any]) -> Any:
    def kind(x: Any) -> Any:
        if isinstance(x, Tensor):
            return x.ndim, x.dtype, x.device
        return (type(x), len(x)) if isinstance(x, (tuple, list)) else None

    first, kinds = results[0], [kind(result) for result in results]
    if len(set(kinds)) > 1:
        run.abort(Split(Divergence.RESULT_FORM, kinds, name_of(op)))
    if isinstance(first, Tensor):
        return from_batch(run, pack(results))
    if not operands(results, []):
        return run.decide(results, Divergence.PYTHON_RESULT, name_of(op))
    parts = [_rebind(run, op, column) for column in zip(*results)]
    return type(first)(*parts) if hasattr(first, "_make") else type(first)(parts)


def restore_ragged_dims(out: Any, given: Sequence[Any]) -> Any:
    """Declare ragged again the dims of a result that come from sizes whose values all agree.

    The op is a black box, so a dim counts if it has such a size and either no fixed dim has that
    size too, or it is in the same place.
    """
    tensors = [x for x in given if type(x) is BatchedNested]
    sizes = [x for x in given if type(x) is Size] + [x.dims[a] for x in tensors for a in x.axes]
    uniform = {size.constant: size for size in sizes if size.constant is not None}
    if not uniform:
        return out
    shapes = [x.shape for x in given if isinstance(x, Tensor)]
    fixed = {d for shape in shapes for d in shape if type(d) is not Size}

    def restore(y: BatchedNested) -> BatchedNested:
        for i, d in enumerate(y.dims):
            if type(d) is not Size and d in uniform:
                placed = any(x.ndim == y.ndim and x.dims[i] is uniform[d] for x in tensors)
                if placed or d not in fixed:
                    y = to_ragged(y, i, uniform[d])
        return y

    return map_operands(restore, out)
