"""Every use of a private torch name. `tests/test_structure.py` says when one moves."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch import apis, eager_transforms
from torch._functorch import vmap as vmap_module
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nested._internal import nested_tensor
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import _StopRecomputationError

__all__ = ["apis", "eager_transforms", "pytree"]

add_batch_dim = _functorch._add_batch_dim
any_autocast: Callable[[], bool] = torch._C._is_any_autocast_enabled
assert_async = torch._assert_async
check = torch._check
forward_grad_enabled: Callable[[], bool] = torch._C._is_fwd_grad_enabled
functorch_active: Callable[[], bool] = torch._C._are_functorch_transforms_active
functorch_level: Callable[[], int | None] = _functorch.maybe_current_level
make_wrapper: Callable[..., Any] = Tensor._make_wrapper_subclass
no_torch_function = torch._C.DisableTorchFunction
ORDINARY = frozenset((Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor))
OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
remove_batch_dim = _functorch._remove_batch_dim
set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
_is_wrapped = _functorch.is_functorch_wrapped_tensor
_top_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor beneath the wrappers that torch.func's transforms add."""
    while _is_wrapped(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def is_traced(tensor: Tensor) -> bool:
    """Whether this tensor has no values because a compiler is tracing it."""
    return torch.compiler.is_dynamo_compiling() or isinstance(
        unwrapped(tensor), FakeTensor | FunctionalTensor
    )


def forward_mode_active() -> bool:
    """Whether `torch.func.jvp` or a `forward_ad.dual_level` is open."""
    return forward_ad._current_level >= 0


_NOTHING = contextlib.nullcontext()


def lasting() -> contextlib.AbstractContextManager[Any]:
    """Tensors made here are plain, so a cache may keep them past a transform or inference mode."""
    if torch.compiler.is_dynamo_compiling():
        return _NOTHING
    return _lasting() if functorch_active() or torch.is_inference_mode_enabled() else _NOTHING


@contextlib.contextmanager
def _lasting() -> Iterator[None]:
    with torch._C._DisableFuncTorch(), torch.inference_mode(False):
        yield


def storage_of(tensor: Tensor) -> Any:
    """One object for all tensors over the same memory, or None for a tensor with no storage."""
    try:
        return (unwrapped(tensor) if _is_wrapped(tensor) else tensor).untyped_storage()
    except (RuntimeError, ValueError):  # the latter from an uninitialised parameter
        return None


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def saved_tensor_hook() -> Any:
    """The innermost hook on saved tensors, as activation checkpointing sets one."""
    hooks = _top_hooks(False)
    return hooks and hooks[0]


def open_transforms() -> list[tuple[str, int]]:
    """The kind ("Vmap", "Grad", "Jvp") and level of each open torch.func transform."""
    return [(i.key().name, i.level()) for i in _functorch.get_interpreter_stack() or ()]


def schemas(op: Any) -> list[Any]:
    """The schemas of an op from `torch.ops`; none for any other callable."""
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name)._schema for name in op.overloads()]
    return [op._schema] if isinstance(op, OpOverload) else []


def overloads(op: Any) -> list[Any]:
    """The dispatcher ops that a callable stands for, as far as its name tells."""
    if isinstance(op, OpOverload):
        return [op]
    if not isinstance(op, OpOverloadPacket):
        op = getattr(torch.ops.aten, getattr(op, "__name__", "?"), None)
    if not isinstance(op, OpOverloadPacket):
        return []
    every = (getattr(op, name) for name in op.overloads())
    return [o for o in every if torch._C._dispatch_has_kernel(o.name())]


def vmap_would_loop(op: Any) -> bool:
    """Whether torch's own vmap has no rule for `op` and would run it example by example."""
    keys = ("FuncTorchBatched", "FuncTorchVmapMode", "FuncTorchBatchedDecomposition")
    known = overloads(op)
    return bool(known) and not any(
        torch._C._dispatch_has_kernel_for_dispatch_key(o.name(), key)
        for o in known
        for key in (*keys, "CompositeImplicitAutograd")
    )


@contextlib.contextmanager
def vmap_level(count: Any, randomness: str) -> Iterator[int]:
    """One level of torch's own vmap, without the cost of its argument handling."""
    vmap_module.lazy_load_decompositions()
    level = _functorch._vmap_increment_nesting(count, randomness)
    try:
        yield level
    finally:
        _functorch._vmap_decrement_nesting()


def is_control_flow(error: BaseException) -> bool:
    """Whether an exception says nothing about the op that it interrupted, so a retry is wrong."""
    return isinstance(error, _StopRecomputationError | torch.OutOfMemoryError | MemoryError)


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    return torch.get_device_module(device).default_generators[device.index or 0]


def spellings(op: Any) -> list[Any]:
    """Every object that a call of `op` may reach a mode as."""
    op = getattr(op, "_opoverload", op)  # of a torch.library.custom_op
    if isinstance(op, OpOverloadPacket):
        return [op, *(getattr(op, name) for name in op.overloads())]
    alone = isinstance(op, OpOverload) and len(op.overloadpacket.overloads()) == 1
    return [op, op.overloadpacket] if alone else [op]


# What torch's public transforms look up each time that they are called: (owner, name).
GRAD = eager_transforms, "grad_and_value_impl"
VJP = eager_transforms, "_vjp_with_argnums"
JVP = eager_transforms, "_jvp_with_argnums"
VMAP = apis, "vmap_impl"


def is_torchs_own_mapping(func: Any) -> bool:
    """Whether `func` is one that `jacrev` or `jacfwd` gives to vmap, along with lists."""
    ours = getattr(func, "__module__", None) == "torch._functorch.eager_transforms"
    return ours and func.__name__ in ("wrapper", "push_jvp")


def compile_eagerly_when(condition: Callable[[], Any]) -> bool:
    """Make compiled functions run uncompiled while `condition()` holds, if Dynamo is loaded."""
    frames: Any = sys.modules.get("torch._dynamo.eval_frame")
    stock = getattr(frames, "_callback_from_stance", None)
    if stock is None:
        return False
    count_frames = getattr(frames, "set_fullgraph_compiled_frame_count", None)

    def callback_from_stance(callback: Any) -> Any:
        if not condition():
            return stock(callback)
        if count_frames is not None and callback is not None:
            count_frames(-1)  # or `fullgraph` would complain that nothing was compiled
        return None

    frames._callback_from_stance = callback_from_stance
    return True


# For the container.

alias_without_base = torch.ops.aten._unsafe_view
no_functorch = torch._C._DisableFuncTorch
flatten_dense_tensors = torch._C._nn.flatten_dense_tensors  # type: ignore[attr-defined]
nested_view_from_buffer = torch._nested_view_from_buffer
# The public nested_tensor_from_jagged is this, plus a logged warning about torch.fx.
nested_view_from_offsets = nested_tensor.nested_view_from_values_offsets

_instancemethod = type(vars(torch._C.Graph)["nodes"])


def untraced(name: str) -> Any:
    """A property that reads attribute `name`, and that Dynamo evaluates for real.

    Dynamo takes it for a field of a C++ class: it reads the value when it traces and again when it
    checks its guards. For an object built in the graph it reads a blank instance.
    """
    return property(_instancemethod(attrgetter(name)))


def mark_dynamic(tensor: Tensor) -> Tensor:
    """`torch._dynamo.maybe_mark_dynamic(tensor, 0)`, without the second that the import takes."""
    if not torch.compiler.is_dynamo_compiling():
        tensor._dynamo_weak_dynamic_indices = {0}  # type: ignore[attr-defined]
    return tensor


def nested_ragged_dim(nested: Tensor) -> int:
    """The ragged dim of a tensor in the jagged layout, counting the batch."""
    return nested._ragged_idx  # type: ignore[attr-defined]


def nested_sizes(nested: Tensor) -> Tensor:
    """(batch, rank): the shapes in a tensor of the strided layout."""
    return nested._nested_tensor_size()


def nested_strides(nested: Tensor) -> Tensor:
    return nested._nested_tensor_strides()


def is_nested(tensor: Tensor) -> bool:
    """`tensor.is_nested`, which torch.func's wrappers hide."""
    return (tensor if torch.compiler.is_dynamo_compiling() else unwrapped(tensor)).is_nested


# For the kernels.

SingleLevelFunction = torch.autograd.function._SingleLevelFunction
no_autocast = torch._C._DisableAutocast
unwrap_if_dead = torch._C._functorch.unwrap_if_dead
is_view = torch.Tensor._is_view
cpu_flash_attention = torch._scaled_dot_product_flash_attention_for_cpu
cpu_flash_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
# dlsym on this library also searches the OpenMP runtime that it links.
extension_path: str = torch._C.__file__


def varlen_attention_backward() -> torch._ops.OpOverloadPacket:
    importlib.import_module("torch.nn.attention.varlen")  # defines the op
    return torch.ops.torch_attn._varlen_attn_backward


def only_grad_is_open() -> bool:
    """Whether the one open torch.func transform is a `grad` or a `vjp`."""
    top = _functorch.peek_interpreter_stack()
    return top.level() == 1 and top.key() == _functorch.TransformType.Grad


def apply_at_top_level(function: Any, *args: Any) -> Any:
    """Apply a `SingleLevelFunction`, for the innermost transform alone.

    Torch's general path makes a class for each call, which takes ten times as long.
    """
    allowed = _functorch.get_single_level_autograd_function_allowed()
    _functorch.set_single_level_autograd_function_allowed(True)
    try:
        return function.apply(*args)
    finally:
        _functorch.set_single_level_autograd_function_allowed(allowed)
