"""The private torch names and behaviour that the container relies on."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nested._internal import nested_tensor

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
