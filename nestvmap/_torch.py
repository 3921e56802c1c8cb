"""Every use of a private torch name. `tests/test_private_names.py` says when one moves."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch import apis, eager_transforms
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

__all__ = ["apis", "eager_transforms", "pytree"]

assert_async = torch._assert_async
check = torch._check
functorch_active: Callable[[], bool] = torch._C._are_functorch_transforms_active
make_wrapper = Tensor._make_wrapper_subclass
no_torch_function = torch._C.DisableTorchFunction
OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor beneath the wrappers that torch.func's transforms add."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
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
