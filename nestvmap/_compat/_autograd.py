"""The private names that narrowing needs: autograd's graph, torch.func's levels, identity."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap._compat._registry import Feature, private, why_lost

_LEAF = 2**64 - 1  # the number of every node that accumulates into a leaf


def _needed(path: str, instead: Any = None) -> Any:
    return private(path, Feature.BATCHING, instead)


# Autograd numbers the nodes that a thread makes. Later ones get this number or a higher.
next_node_number = _needed("torch._C._autograd._get_sequence_nr", int)
_creation = _needed("torch._C._autograd.CreationMeta")
_get_creation = _needed("torch._C._autograd._get_creation_meta")
_set_creation = _needed("torch._C._autograd._set_creation_meta")
_level_of = _needed("torch._C._functorch.maybe_get_level")
_leave_level = _needed("torch._C._functorch.pop_dynamic_layer_stack")
_enter_level = _needed("torch._C._functorch.push_dynamic_layer_stack")
_is_wrapped = _needed("torch._C._functorch.is_functorch_wrapped_tensor")
_beneath = _needed("torch._C._functorch.get_unwrapped")
_swap = _needed("torch._C._swap_tensor_impl")
_HigherOrder = _needed("torch._ops.HigherOrderOperator")
# Within it, ops skip autograd, and keep no track of views and versions.
bypassed = private(
    "torch._C._AutoDispatchBelowADInplaceOrView", Feature.NONE, contextlib.nullcontext
)
_lazy_set_up = private("torch.nn.modules.lazy.LazyModuleMixin._infer_parameters", Feature.NONE)
LAZY_SET_UP = getattr(_lazy_set_up, "__code__", None)


def nodes_behind(nodes: Iterable[Any], start: int, stop: int = _LEAF) -> list[Any]:
    """The nodes, numbered from `start` to before `stop`, that gradients pass from these on."""
    pending, seen = list(nodes), {}
    while pending:
        node: Any = pending.pop()
        if node is not None and node not in seen and start <= node._sequence_nr() < _LEAF:
            seen[node] = node._sequence_nr()
            pending += [parent for parent, _ in node.next_functions]
    return [node for node, number in seen.items() if number < stop]


def depends_on_others(tensor: Tensor, leaves: Sequence[Tensor], start: int) -> bool:
    """Whether gradients would reach anything but `leaves` and the nodes numbered from `start`."""
    nodes, ours = set(nodes_behind([tensor.grad_fn], start)), set(map(id, leaves))
    return any(
        parent is not None
        and parent not in nodes
        and id(getattr(parent, "variable", 0)) not in ours
        for node in nodes
        for parent, _ in node.next_functions
    )


def reaches(tensors: Iterable[Tensor], others: Iterable[Tensor], avoiding: Tensor) -> bool:
    """Whether these tensors' gradients get to one of `others` on a way that avoids a tensor."""
    stop, pending = _edge(avoiding), list(map(_edge, tensors))
    edges, leaves = set(), set()
    while pending:
        node, _ = edge = pending.pop()
        if node is not None and edge != stop and edge not in edges:
            edges.add(edge)
            pending += node.next_functions
            if node._sequence_nr() == _LEAF:
                leaves.add(id(node.variable))
    return any(id(x) in leaves or _edge(x) in edges for x in others)


def _edge(x: Tensor) -> tuple[Any, int]:
    return x.grad_fn, x.output_nr


def saved_by(kind: type) -> Callable[[Any], list[Tensor]]:
    """What gives the tensors that a node of this kind has saved."""
    raw = [name for name in dir(kind) if name.startswith("_raw_saved_")]
    names = [name.removeprefix("_raw") for name in raw]
    return lambda node: [x for name in names if (x := getattr(node, name)) is not None]


def backward_of_zeros(node: Any) -> list[Tensor]:
    """What one node makes of gradients that are all zero. No hook runs, and nothing is freed."""
    zeros = [torch.zeros(m.shape, dtype=m.dtype, device=m.device) for m in node._input_metadata]
    out = getattr(node, "apply", node)(*zeros)
    return [x for x in (out if isinstance(out, tuple) else (out,)) if x is not None]


def layers(tensor: Tensor, level: int | None) -> Iterator[Tensor]:
    """The tensor as each torch.func transform up to `level` sees it, then as autograd does."""
    while _is_wrapped(tensor):
        if 0 < _level_of(tensor) <= (level or 0):
            yield tensor
        tensor = _beneath(tensor)
    yield tensor


def where_made(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Ops here continue `tensor`'s history, whatever transforms and modes were entered since."""
    if _torch.functorch_active() or torch.is_inference_mode_enabled():
        return _where_made(tensor)
    return contextlib.nullcontext() if torch.is_grad_enabled() else torch.enable_grad()


@contextlib.contextmanager
def _where_made(tensor: Tensor) -> Iterator[None]:
    while (inner := _torch.unwrap_if_dead(tensor)) is not tensor:
        tensor = inner
    level, left = max(_level_of(tensor), 0), []
    try:
        while (_torch.functorch_level() or 0) > level:
            left.append(_leave_level())
        if tensor.is_inference() or not torch.is_inference_mode_enabled():
            with torch.enable_grad():
                yield
        else:
            with torch.inference_mode(False):
                yield
    finally:
        while left:
            _enter_level(left.pop())


def become(wrapper: Tensor, plain: Tensor) -> None:
    """Turn the very object `wrapper` into `plain`, which must not be used afterwards."""
    _swap(wrapper, plain)
    vars(object)["__class__"].__set__(wrapper, Tensor)  # a wrapper only claims its class


def writable(views: Sequence[Tensor]) -> Sequence[Tensor]:
    """`unbind`'s views, such that autograd records writes as it does for those from indexing."""
    if why_lost(Feature.BATCHING) or not _torch.is_view(views[0]):
        return views
    if _get_creation(views[0]) == _creation.MULTI_OUTPUT_NODE:
        for view in views:
            _set_creation(view, _creation.DEFAULT)
    # After a write, torch can renew the history only of a view that is its node's first result.
    return [view[...] for view in views] if views[0].grad_fn is not None else views


def is_higher_order(op: Any) -> bool:
    """Whether `op` takes functions as arguments, as `torch.cond`'s does."""
    return isinstance(op, _HigherOrder)


def call_higher_order(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call it through Dynamo, as torch's public forms do. Only Dynamo sees what closures hold."""
    if op.name() == "custom_function_call":  # an `autograd.Function` under a torch.func transform
        return op(*args, **kwargs)
    call = private("torch._higher_order_ops.utils._maybe_compile_and_run_fn", Feature.NONE)
    if op.name() == "flex_attention" and not any(args[7:]):  # Dynamo fills in those two itself
        args = args[:7]
    return call(lambda *given: op(*given, **kwargs), *args)
