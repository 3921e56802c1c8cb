"""Every use of a private torch name, with the feature that is lost if a release removes it."""

from __future__ import annotations

import contextlib
import inspect
import threading
import traceback
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

from nestvmap._compat._registry import Feature, private, why_lost

__all__ = ["pytree"]

_FUNC = "torch._C._functorch"
_AUTOCAST_DEVICES = "cpu", "cuda", "xpu", "mps"


def _nothing(*args: Any) -> None:
    return None


def _blank(cls: type, shape: Any, *options: Any) -> Tensor:
    dtype, layout, device = options[3:]
    return torch.empty(shape, dtype=dtype, layout=layout, device=device).as_subclass(cls)


# Without one of these, a pass could miss what makes it differ from the loop. So the loop runs, and
# a substitute only has to let a pass start.
make_wrapper = private("torch.Tensor._make_wrapper_subclass", Feature.BATCHING, _blank)
with_torch_function = private(
    "torch._C._EnableTorchFunction", Feature.BATCHING, contextlib.nullcontext
)
no_torch_function = private(
    "torch._C.DisableTorchFunction", Feature.BATCHING, contextlib.nullcontext
)
_is_wrapped = private(f"{_FUNC}.is_functorch_wrapped_tensor", Feature.BATCHING, _nothing)
_get_unwrapped = private(f"{_FUNC}.get_unwrapped", Feature.BATCHING)
forward_grad_enabled = private("torch._C._is_fwd_grad_enabled", Feature.BATCHING, _nothing)
functorch_level = private(f"{_FUNC}.maybe_current_level", Feature.BATCHING, _nothing)
OpOverload = private("torch._ops.OpOverload", Feature.BATCHING)
OpOverloadPacket = private("torch._ops.OpOverloadPacket", Feature.BATCHING)
set_eval_frame = private("torch._C._dynamo.eval_frame.set_eval_frame", Feature.BATCHING, _nothing)
_has_kernel = private("torch._C._dispatch_has_kernel", Feature.BATCHING, _nothing)
_has_kernel_for = private(
    "torch._C._dispatch_has_kernel_for_dispatch_key", Feature.BATCHING, _nothing
)
_interpreters = private(f"{_FUNC}.get_interpreter_stack", Feature.BATCHING, _nothing)
_top_hooks = private(
    "torch._C._autograd._top_saved_tensors_default_hooks", Feature.BATCHING, _nothing
)
private("torch.Tensor._base", Feature.BATCHING)
private("torch.autograd.forward_ad._current_level", Feature.BATCHING)

add_batch_dim = private(f"{_FUNC}._add_batch_dim", Feature.TORCH_RULES)
remove_batch_dim = private(f"{_FUNC}._remove_batch_dim", Feature.TORCH_RULES)
_enter_vmap = private(f"{_FUNC}._vmap_increment_nesting", Feature.TORCH_RULES)
_leave_vmap = private(f"{_FUNC}._vmap_decrement_nesting", Feature.TORCH_RULES)
_load_vmap_rules = private("torch._functorch.vmap.lazy_load_decompositions", Feature.NONE, _nothing)
if why_lost(Feature.TORCH_RULES):  # never open a level that cannot be closed

    def _enter_vmap(*args: Any) -> int:
        raise NotImplementedError(why_lost(Feature.TORCH_RULES))


assert_async = private("torch._assert_async", Feature.COMPILE)
check = private("torch._check", Feature.COMPILE, _nothing)
FakeTensor = private("torch._subclasses.fake_tensor.FakeTensor", Feature.COMPILE)
FunctionalTensor = private("torch._subclasses.functional_tensor.FunctionalTensor", Feature.COMPILE)
ORDINARY = frozenset((Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor))


def ask_each_autocast() -> bool:
    return any(map(torch.is_autocast_enabled, _AUTOCAST_DEVICES))


any_autocast: Callable[[], bool] = ask_each_autocast
if not torch.backends.mps.is_built():  # torch's quick test leaves MPS out
    any_autocast = private("torch._C._is_any_autocast_enabled", Feature.NONE, ask_each_autocast)
_key_for = private("torch._C._dispatch_key_for_device", Feature.NONE, _nothing)
_registered = private(
    "torch._C._dispatch_get_registrations_for_dispatch_key", Feature.NONE, _nothing
)


def autocast_ops(device: str) -> list[str] | None:
    """The dispatcher ops whose operands autocast casts on this type of device, if torch says."""
    try:
        return _registered(f"Autocast{_key_for(device)}")
    except (RuntimeError, TypeError):
        return None


functorch_active: Callable[[], bool] = private(
    "torch._C._are_functorch_transforms_active", Feature.NONE, lambda: bool(_interpreters())
)


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor beneath the wrappers that torch.func's transforms add."""
    while _is_wrapped(tensor):
        tensor = _get_unwrapped(tensor)
    return tensor


def is_traced(tensor: Tensor) -> bool:
    """Whether this tensor has no values because a compiler is tracing it."""
    return torch.compiler.is_dynamo_compiling() or isinstance(
        unwrapped(tensor), FakeTensor | FunctionalTensor
    )


def forward_mode_active() -> bool:
    """Whether `torch.func.jvp` or a `forward_ad.dual_level` is open."""
    return getattr(forward_ad, "_current_level", 0) >= 0


_NOTHING = contextlib.nullcontext()
_disable_functorch = private("torch._C._DisableFuncTorch", Feature.TRANSFORMS)


def no_functorch() -> contextlib.AbstractContextManager[Any]:
    return _disable_functorch() if functorch_active() else _NOTHING


def lasting() -> contextlib.AbstractContextManager[Any]:
    """Tensors made here are plain, so a cache may keep them past a transform or inference mode."""
    if torch.compiler.is_dynamo_compiling():
        return _NOTHING
    return _lasting() if functorch_active() or torch.is_inference_mode_enabled() else _NOTHING


@contextlib.contextmanager
def _lasting() -> Iterator[None]:
    with no_functorch(), torch.inference_mode(False):
        yield


def storage_of(tensor: Tensor) -> Any:
    """One object for all tensors over the same memory, or None for a tensor with no storage."""
    try:
        return (unwrapped(tensor) if _is_wrapped(tensor) else tensor).untyped_storage()
    except (RuntimeError, ValueError):  # the latter from an uninitialised parameter
        return None


def was_written(fresh: Tensor) -> bool:
    """Whether a tensor that an op has just made has been written to since."""
    return bool(getattr(fresh, "_version", 1))


def version_of(tensor: Tensor) -> int:
    """Rises with every write. An inference tensor counts none."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


_HOOKS = "torch.nn.modules.module._global_forward"
GLOBAL_HOOKS = [private(f"{_HOOKS}{kind}_hooks", Feature.NONE, {}) for kind in ("", "_pre")]
MODULE_TABLES = "_modules", "_parameters", "_buffers"


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def saved_tensor_hook() -> Any:
    """The innermost hook on saved tensors, as activation checkpointing sets one."""
    hooks = _top_hooks(False)
    return hooks and hooks[0]


def open_transforms() -> list[tuple[str, int]]:
    """The kind ("Vmap", "Grad", "Jvp") and level of each open torch.func transform."""
    return [(i.key().name, i.level()) for i in _interpreters() or ()]


def schema_of(overload: Any) -> Any:
    return overload._schema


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
    return [o for o in every if _has_kernel(o.name())]


def vmap_would_loop(op: Any) -> bool:
    """Whether torch's own vmap has no rule for `op` and would run it example by example."""
    keys = ("FuncTorchBatched", "FuncTorchVmapMode", "FuncTorchBatchedDecomposition")
    known = overloads(op)
    return bool(known) and not any(
        _has_kernel_for(o.name(), key)
        for o in known
        for key in (*keys, "CompositeImplicitAutograd")
    )


@contextlib.contextmanager
def vmap_level(count: Any, randomness: str) -> Iterator[int]:
    """One level of torch's own vmap, without the cost of its argument handling."""
    _load_vmap_rules()
    level = _enter_vmap(count, randomness)
    try:
        yield level
    finally:
        _leave_vmap()


_vmap_may_loop = private(f"{_FUNC}._is_vmap_fallback_enabled", Feature.NONE, _nothing)
_let_vmap_loop = private(f"{_FUNC}._set_vmap_fallback_enabled", Feature.NONE, _nothing)


@contextlib.contextmanager
def instead_of_looping(refusal: Callable[[], Exception]) -> Iterator[None]:
    """Raise `refusal()` where torch's own vmap would run some inner op example by example.

    The switch is the whole process's. So beside other threads torch does loop, and warns itself.
    """
    switches = threading.active_count() == 1 and _vmap_may_loop()
    try:
        if switches:
            _let_vmap_loop(False)
        yield
    except RuntimeError as error:
        if "hit the vmap fallback" in str(error):
            raise refusal() from None
        raise
    finally:
        if switches:
            _let_vmap_loop(True)


def is_control_flow(error: BaseException) -> bool:
    """Whether an exception says nothing about the op that it interrupted, so a retry is wrong."""
    return stops_checkpoint(error) or is_out_of_memory(error)


def stops_checkpoint(error: BaseException) -> bool:
    """A checkpoint ends its recomputation early by raising."""
    return type(error).__module__ == "torch.utils.checkpoint"


# Only the caching allocators of CUDA and XPU raise a type of their own.
_NO_MEMORY = "out of memory", "can't allocate memory", "Invalid buffer size", "_ALLOC_FAILED"


def is_out_of_memory(error: BaseException) -> bool:
    said = isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_MEMORY)
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError)


_mps_generator = private("torch.mps._get_default_mps_generator", Feature.NONE)
function_modes = private("torch.overrides._get_current_function_mode_stack", Feature.BATCHING, list)


def default_generator(device: torch.device) -> torch.Generator:
    """The generator that a draw on `device` uses. With no index, that is the current device's."""
    if device.type == "cpu":
        return torch.default_generator
    if device.type == "mps":
        return _mps_generator()
    module = torch.get_device_module(device)
    index = module.current_device() if device.index is None else device.index
    return module.default_generators[index]


def spellings(op: Any) -> list[Any]:
    """Every object that a call of `op` may reach a mode as."""
    op = getattr(op, "_opoverload", op)  # of a torch.library.custom_op
    if isinstance(op, OpOverloadPacket):
        return [op, *(getattr(op, name) for name in op.overloads())]
    alone = isinstance(op, OpOverload) and len(op.overloadpacket.overloads()) == 1
    return [op, op.overloadpacket] if alone else [op]


# What torch's public transforms look up each time that they are called.
GRAD = "torch._functorch.eager_transforms.grad_and_value_impl"
VJP = "torch._functorch.eager_transforms._vjp_with_argnums"
JVP = "torch._functorch.eager_transforms._jvp_with_argnums"
VMAP = "torch._functorch.apis.vmap_impl"


broadcast_dims = private("torch.utils._pytree._broadcast_to_and_flatten", Feature.NONE, _nothing)


# What `Function.apply` calls before `forward`, by whatever name it was itself reached.
FUNCTION_NODE = "torch.autograd.function.BackwardCFunction.__init__"
function_call = private("torch._functorch.autograd_function.custom_function_call", Feature.NONE)
_set_forward_grad = private("torch.autograd.forward_ad._set_fwd_grad_enabled", Feature.TRANSFORMS)


def function_of(node: Any) -> Any:
    return node._forward_cls


@contextlib.contextmanager
def outside_forward(grad_mode: bool) -> Iterator[None]:
    """Undo what `Function.apply` turns off for `forward`."""
    inference = torch.is_inference_mode_enabled()
    with _set_forward_grad(not inference), torch.set_grad_enabled(grad_mode):
        yield


CHECKPOINT = "torch.utils.checkpoint._CheckpointFrame.__init__"
CHECKPOINT_HOOK = "torch.utils.checkpoint._checkpoint_hook.__init__"
dispatch_modes = private("torch._C._len_torch_dispatch_stack", Feature.NONE, int)


def is_checkpoint_hook(hook: Any) -> bool:
    return getattr(hook, "__qualname__", "").startswith("_checkpoint_hook.")


def checkpoint_around() -> tuple[Any, Any, Any] | None:
    """Within a checkpoint: its hooks on saved tensors, and its frame unless it is recomputing."""
    hooks: Any = _top_hooks(False)
    pack, unpack = hooks or (None, None)
    if is_checkpoint_hook(pack):
        return pack, unpack, inspect.getclosurevars(hooks[0]).nonlocals["frame"]
    recomputing = getattr(pack, "__qualname__", "").startswith("_recomputation_hook.")
    return (pack, unpack, None) if recomputing else None


def outside_checkpoints() -> contextlib.AbstractContextManager[Any]:
    """For ops that a checkpoint's two runs may not both have. They keep what autograd saves."""
    name = getattr(saved_tensor_hook(), "__qualname__", "")
    if not name.startswith(("_checkpoint_hook.", "_recomputation_hook.")):
        return _NOTHING
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t)


_graph_task = private("torch._C._current_graph_task_id", Feature.NONE, int)


def may_be_recomputed() -> bool:
    """Whether this may be within a checkpoint of either kind, or within its recomputation."""
    in_function = not (forward_grad_enabled() or torch.is_inference_mode_enabled())
    hook = getattr(saved_tensor_hook(), "stands_for", saved_tensor_hook())
    return in_function or is_checkpoint_hook(hook) or _graph_task() != -1


def end_checkpoints(error: BaseException) -> None:
    """Close the checkpoints that an exception has left.

    In torch 2.11 their hooks stay on, and catch other code's tensors, while the traceback lives.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module, name = frame.f_globals.get("__name__"), frame.f_code.co_name
        if (module, name) == ("torch.utils.checkpoint", "checkpoint"):
            frame.clear()


def is_torchs_own_mapping(func: Any) -> bool:
    """Whether `func` is one that `jacrev` or `jacfwd` gives to vmap, along with lists."""
    ours = getattr(func, "__module__", None) == "torch._functorch.eager_transforms"
    return ours and func.__name__ in ("wrapper", "push_jvp")


pop_mode = private("torch._C._pop_torch_function_stack", Feature.COMPILE)
_push_mode = private("torch._C._push_on_torch_function_stack", Feature.COMPILE)


@contextlib.contextmanager
def without_mode(mode: Any) -> Iterator[bool]:
    """Take the innermost `TorchFunctionMode` off, if it is this one. Says whether it was."""
    if not (torch.overrides.has_torch_function((None,)) and function_modes()[-1:] == [mode]):
        yield False
        return
    pop_mode()
    try:
        yield True
    finally:
        _push_mode(mode)


@contextlib.contextmanager
def leaving_out(mode: Any) -> Iterator[None]:
    """Take this `TorchFunctionMode` off, wherever it is, and leave the others on."""
    modes = function_modes()
    try:
        _set_modes([each for each in modes if each is not mode])
        yield
    finally:
        _set_modes(modes)


def _set_modes(modes: list[Any]) -> None:
    for _ in function_modes():
        pop_mode()
    for mode in modes:
        _push_mode(mode)


# For the container.

alias_without_base = private("torch.ops.aten._unsafe_view", Feature.NONE, Tensor.view)
flatten_dense_tensors = private(
    "torch._C._nn.flatten_dense_tensors",
    Feature.NONE,
    lambda tensors: torch.cat([x.reshape(-1) for x in tensors]),
)
nested_view_from_buffer = private("torch._nested_view_from_buffer", Feature.NESTED)
# The public nested_tensor_from_jagged is this, plus a logged warning about torch.fx.
nested_view_from_offsets = private(
    "torch.nested._internal.nested_tensor.nested_view_from_values_offsets", Feature.NESTED
)
# (batch, rank): the shapes and the strides in a tensor of the strided layout.
nested_sizes = private("torch.Tensor._nested_tensor_size", Feature.NESTED)
nested_strides = private("torch.Tensor._nested_tensor_strides", Feature.NESTED)

_BOUND_IN_CPP = private("torch._C.Graph.__dict__", Feature.COMPILE, {}).get("nodes")


def untraced(name: str) -> Any:
    """A property that reads attribute `name`, and that Dynamo evaluates for real.

    Dynamo takes it for a field of a C++ class: it reads the value when it traces and again when it
    checks its guards. For an object built in the graph it reads a blank instance.
    """
    read = attrgetter(name)
    return property(read if _BOUND_IN_CPP is None else type(_BOUND_IN_CPP)(read))


def mark_dynamic(tensor: Tensor) -> Tensor:
    """`torch._dynamo.maybe_mark_dynamic(tensor, 0)`, without the second that the import takes."""
    if not torch.compiler.is_dynamo_compiling():
        tensor._dynamo_weak_dynamic_indices = {0}  # type: ignore[attr-defined]
    return tensor


@contextlib.contextmanager
def marked_dynamic(tensors: list[Tensor]) -> Iterator[None]:
    """The same for a while, as they may be the caller's."""
    before = [dict(vars(x)) for x in tensors]
    try:
        list(map(mark_dynamic, tensors))
        yield
    finally:
        for x, attributes in zip(tensors, before):
            x.__dict__ = attributes


def nested_ragged_dim(nested: Tensor) -> int:
    """The ragged dim of a tensor in the jagged layout, counting the batch."""
    return nested._ragged_idx  # type: ignore[attr-defined]


def is_nested(tensor: Tensor) -> bool:
    """`tensor.is_nested`, which torch.func's wrappers hide."""
    return (tensor if torch.compiler.is_dynamo_compiling() else unwrapped(tensor)).is_nested


# For the kernels.


@contextlib.contextmanager
def _no_autocast() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


no_autocast = private("torch._C._DisableAutocast", Feature.NONE, _no_autocast)
unwrap_if_dead = private(f"{_FUNC}.unwrap_if_dead", Feature.NONE, unwrapped)
is_view = private("torch.Tensor._is_view", Feature.NONE, lambda x: x._base is not None)
_FLASH = "_scaled_dot_product_flash_attention_for_cpu"
cpu_flash_attention = private(f"torch.{_FLASH}", Feature.ATTENTION)
cpu_flash_attention_backward = private(f"torch.ops.aten.{_FLASH}_backward", Feature.ATTENTION)
cuda_flash_attention = private("torch.ops.aten._flash_attention_forward", Feature.ATTENTION)
cuda_flash_attention_backward = private(
    "torch.ops.aten._flash_attention_backward", Feature.ATTENTION
)
# dlsym on this library also searches the OpenMP runtime that it links.
extension_path: str = torch._C.__file__


SingleLevelFunction = private("torch.autograd.function._SingleLevelFunction", Feature.FAST_GRAD)
_GRAD_KEY = private(f"{_FUNC}.TransformType.Grad", Feature.FAST_GRAD)
_innermost = private(f"{_FUNC}.peek_interpreter_stack", Feature.FAST_GRAD)
_is_allowed = private(f"{_FUNC}.get_single_level_autograd_function_allowed", Feature.FAST_GRAD)
_allow = private(f"{_FUNC}.set_single_level_autograd_function_allowed", Feature.FAST_GRAD)
_HAS_FAST_GRAD = why_lost(Feature.FAST_GRAD) is None


def only_grad_is_open() -> bool:
    """Whether the one open transform is a `grad` or a `vjp`, so that `apply_at_top_level` works."""
    return _HAS_FAST_GRAD and (top := _innermost()).level() == 1 and top.key() == _GRAD_KEY


def apply_at_top_level(function: Any, *args: Any) -> Any:
    """Apply a `SingleLevelFunction`, for the innermost transform alone.

    Torch's general path makes a class for each call, which takes ten times as long.
    """
    allowed = _is_allowed()
    _allow(True)
    try:
        return function.apply(*args)
    finally:
        _allow(allowed)
