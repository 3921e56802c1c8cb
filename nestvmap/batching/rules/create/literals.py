"""Tensors made from numbers and lists, some of which differ between examples."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.registry import Alias, rule
from nestvmap.batching.signals import Decline
from nestvmap.batching.tensor import BatchedNested, is_batched, operands, packed_of
from nestvmap.batching.toolkit.creation import refuse_leaf
from nestvmap.batching.toolkit.literals import as_scalar, from_lists


@rule("torch.tensor", keeps_order=True)
def tensor(data: Any, *, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
    refuse_leaf(options)
    if type(data) is BatchedNested:
        return data.like(data.packed.detach().to(device, dtype, copy=True))
    return from_lists(data, dtype, device)


@rule("Tensor.new_tensor")
def new_tensor(
    input: Tensor, data: Any, *, dtype: Any = None, device: Any = None, **options: Any
) -> Tensor:
    if not any(map(is_batched, operands((data,), []))):
        return packed_of(input).new_tensor(data, dtype=dtype, device=device, **options)
    return tensor(data, dtype=dtype or input.dtype, device=device or input.device, **options)


@rule("torch.as_tensor", alias=Alias.SELF)
def as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Tensor:
    if type(data) is not BatchedNested:
        return from_lists(data, dtype, device)
    packed = torch.as_tensor(data.packed, dtype=dtype, device=device)
    return data if packed is data.packed else data.like(packed)


@rule("torch.asarray", alias=Alias.SELF)
def asarray(obj: Any, **options: Any) -> Tensor:
    if options.pop("requires_grad", None) is not None:
        raise Decline("it sets whether one example requires grad")
    if type(obj) is not BatchedNested:
        if options.get("copy") is False:
            raise Decline("numbers have no memory to share")
        return from_lists(obj, options.get("dtype"), options.get("device"))
    given = obj.packed.view_as(obj.packed)  # some versions of torch change a leaf's flag
    packed = torch.asarray(given, **options)
    return obj if packed is given else obj.like(packed)


@rule("torch.scalar_tensor", keeps_order=True)
def scalar_tensor(s: Any, **options: Any) -> Tensor:
    refuse_leaf(options)
    sample = torch.scalar_tensor(0, **options)
    return as_scalar(s, sample.dtype, sample.device)
