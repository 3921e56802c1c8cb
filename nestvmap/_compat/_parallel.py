"""The private names of DDP and FSDP. Each wrapper communicates before and after its forward."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from nestvmap._compat._registry import Feature, patch
from nestvmap._compat._torch import pytree

Finish = Callable[[list[Tensor] | None], None]  # takes the results, or None after an error


def move_with_inputs(kind: Any) -> None:
    """Let DDP and FSDP move a `kind` to their device. They look only into built-in containers."""

    def wrap(stock: Any) -> Any:
        def _recursive_to(inputs: Any, device: Any, *args: Any, **kwargs: Any) -> Any:
            is_ours = lambda x: isinstance(x, kind)
            if any(map(is_ours, pytree.tree_leaves(inputs, is_ours))):
                inputs = pytree.tree_map_only(kind, lambda x: x.to(device), inputs, is_ours)
            return stock(inputs, device, *args, **kwargs)

        return _recursive_to

    purpose = "DDP with `device_ids`, and FSDP, move a `Jagged` input to their device"
    patch("torch.distributed.utils._recursive_to", purpose, wrap, Feature.NONE)


def _converted(call: Any, device: torch.device | None, dtype: torch.dtype | None) -> Any:
    def convert(x: Tensor) -> Tensor:
        x = x.to(device) if device else x
        return x.to(dtype) if dtype and x.is_floating_point() else x

    return pytree.tree_map_only(Tensor, convert, call) if device or dtype else call


@contextlib.contextmanager
def before_forwards(hook: Callable[[nn.Module], Any]) -> Iterator[None]:
    """Call `hook` before every module. If it gives an open FSDP state, convert the inputs for it.

    A global hook gets keywords only where the module lists it, so one hook lists the next.
    """

    def first(module: nn.Module, args: Any) -> None:
        if hook(module) is not None:
            module._forward_pre_hooks_with_kwargs[converter.id] = True

    def second(module: nn.Module, *call: Any) -> Any:
        if not module._forward_pre_hooks_with_kwargs.pop(converter.id, False):
            return None
        state = sharded_state(module)
        moves = state._state_ctx.iter_forward_root is state and state._device.type != "cpu"
        dtype = state._mp_policy.param_dtype if state._mp_policy.cast_forward_inputs else None
        return _converted(call, state._device if moves else None, dtype)

    register = nn.modules.module.register_module_forward_pre_hook
    with register(first), register(second) as converter:
        yield


def open_replicated(ddp: Any) -> Finish:
    """Do DDP's work before a forward now, and let its calls do none until `finish`."""
    records = torch.is_grad_enabled()
    ddp._pre_forward(None)
    device = ddp.device_ids and torch.device(ddp.device_type, ddp.device_ids[0])
    dtype = ddp.mixed_precision and ddp.mixed_precision.param_dtype

    only_convert = lambda *args, **kwargs: _converted((args, kwargs), device, dtype)
    vars(ddp).update(_pre_forward=only_convert, _post_forward=lambda output: output)

    def finish(results: list[Tensor] | None) -> None:
        del vars(ddp)["_pre_forward"], vars(ddp)["_post_forward"]
        if results is not None:
            with torch.set_grad_enabled(records or torch.is_grad_enabled()):
                results[:] = ddp._post_forward(results)

    return finish


def sharded_state(module: nn.Module) -> Any:
    """What `fully_shard` keeps for this module, perhaps together with others; or None."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return module._get_fsdp_state() if fsdp and isinstance(module, fsdp.FSDPModule) else None  # type: ignore[operator]


def shards_of(state: Any) -> tuple[Any, str] | None:
    """The mesh over which its parameters are sharded, and a text that all ranks have for them."""
    groups = getattr(state, "_fsdp_param_groups", None)
    if groups is None:  # older releases have at most one
        groups = list(filter(None, [state._fsdp_param_group]))
    if not groups:
        return None
    shapes = [tuple(p._orig_size) for group in groups for p in group.fsdp_params]
    return groups[0].mesh_info.mesh, f"{groups[0]._module_fqn} {shapes}"


def open_sharded(state: Any, module: nn.Module) -> Finish | None:
    """Gather the module's parameters now, and keep them until `finish`."""
    stages = type(state._training_state)
    if state._training_state is stages.PRE_BACKWARD:  # a checkpoint is recomputing
        return None
    state._pre_forward(module, (), {})
    state._training_state = stages.PRE_BACKWARD  # in which its hooks move no input

    def finish(results: list[Tensor] | None) -> None:
        state._training_state = stages.FORWARD
        state._post_forward(module, (), results or [])

    return finish
