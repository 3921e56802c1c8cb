"""A device that is not the CPU, for machines without one: it counts what a GPU would pay for.

Tensors on "sim" are ordinary tensors of torch's PrivateUse1 back end, over CPU memory, so autograd
(on its own device thread), torch.func and modes work as they do on CUDA. Every op runs its CPU
kernel. As CUDA does, the device refuses operands on the CPU and integer matrix products, and a
failed `_assert_async` raises nothing that a caller could recover from: it is only recorded.

It does not simulate CUDA's kernels, autocast, streams, fused attention or torch.compile.
Importing this module claims the PrivateUse1 back end, so `test_devices.py` gives it a process.
"""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class _Module(backend_registration._DummyBackendModule):
    default_generators = (torch.default_generator,)

    def get_rng_state(self, device: Any = None) -> Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: Tensor, device: Any = None) -> None:
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend("sim", _Module())
DEVICE = torch.device("sim", 0)


@dataclass
class Costs:
    """Each counter is by the line that caused it."""

    ops: Counter[str] = field(default_factory=Counter)  # launches; views and allocations are free
    syncs: Counter[str] = field(default_factory=Counter)  # reads, and blocking uploads
    uploads: Counter[str] = field(default_factory=Counter)  # host-to-device copies
    doubles: Counter[str] = field(default_factory=Counter)  # float64 results, which are slow
    asserts: Counter[str] = field(default_factory=Counter)  # each would end the CUDA context


_open: list[Costs] = []  # not thread-local: the backward pass runs on another thread


@contextlib.contextmanager
def counting() -> Iterator[Costs]:
    _open.append(Costs())
    try:
        yield _open[-1]
    finally:
        _open.pop()


def _note(kind: str, what: str) -> None:
    if not _open:
        return
    frame, place = sys._getframe(1), "autograd"
    while frame is not None:
        file = frame.f_code.co_filename
        if file != __file__ and f"{os.sep}torch{os.sep}" not in file and file[0] != "<":
            place = f"{os.sep.join(file.split(os.sep)[-2:])}:{frame.f_lineno}"
            break
        frame = frame.f_back
    for costs in _open:
        getattr(costs, kind)[f"{place} {what}"] += 1


# The device.


def _map(f: Any, x: Any) -> Any:
    """`f` of each tensor in an op's arguments or results. Several times faster than a pytree."""
    if isinstance(x, Tensor):
        return f(x)
    if isinstance(x, (tuple, list)):
        return (list if isinstance(x, list) else tuple)([_map(f, item) for item in x])
    return {key: _map(f, item) for key, item in x.items()} if type(x) is dict else x


def _flagged(tensor: Tensor, like: Tensor) -> Tensor:
    if like.is_conj() or like.is_neg():
        torch._C._set_conj(tensor, like.is_conj())
        torch._C._set_neg(tensor, like.is_neg())
    return tensor


def _on_host(x: Tensor) -> Tensor:
    """The same memory as a CPU tensor."""
    if x.is_cpu:
        return x
    storage = getattr(x.untyped_storage(), "host", None)
    if storage is None:  # made in C++ without an op, as a wrapper is
        raise RuntimeError("This tensor on sim has no memory.")
    host = torch.empty(0, dtype=x.dtype, device="cpu")
    return _flagged(host.set_(storage, x.storage_offset(), x.shape, x.stride()), x)


def _on_device(x: Tensor, into: Tensor | None = None) -> Tensor:
    x = x.clone() if x._is_zerotensor() else x  # forward mode's zeros have no memory
    host = x.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, host.nbytes())
    storage.host, storage.resizable = host, lambda: True  # as on CUDA, where NumPy owns nothing
    into = torch._C._acc.create_empty_tensor((0,), x.dtype) if into is None else into
    geometry = x.storage_offset(), x.shape, x.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEY, into, storage, *geometry)
    return _flagged(into, x)


def _clone_storage(storage: Any, stock: Any = torch.UntypedStorage.clone) -> Any:
    """The back end has no allocator, which torch's own method would need."""
    if storage.device.type != "sim":
        return stock(storage)
    memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage.host.clone())
    return _on_device(memory).untyped_storage()


torch.UntypedStorage.clone = _clone_storage
_METADATA = ["as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"]
_FREE = {"empty", "empty_strided", "resize_", "set_", "is_set_to"}
# Composite on the CPU only because they pick a back end.
_WHOLE = {"copy_", "convolution", "convolution_backward", "_convolution", "native_group_norm"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_HOST_SCALARS = {"fill_", "masked_fill_", "index_fill_", "where", "_index_put_impl_", "lerp"}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "vdot"}
_READS = {
    "_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique", "_unique2",
    "unique_dim", "unique_consecutive", "unique_dim_consecutive", "_linalg_svd", "_linalg_eigh",
    "linalg_eig", "linalg_lstsq",
}  # fmt: skip


def _check(op: Any, name: str, args: Any, kwargs: Any) -> None:
    """Refuse what CUDA refuses, and count what it would cost."""
    given: list[Tensor] = []
    _map(given.append, (args, kwargs))
    if name == "copy_":
        if args[0].is_cpu != args[1].is_cpu and args[0].numel():
            if args[1].is_cpu:
                _note("uploads", "copy")
            if args[0].is_cpu or not (args[2:] and args[2]):
                _note("syncs", "download" if args[0].is_cpu else "blocking upload")
            return
        given = []
    if name in _INDEXING and not args[0].is_cpu:
        indices = [i for i in args[1] if i is not None]
        given = [x for x in given if not any(x is i for i in indices)]
        for index in indices:
            if index.is_cpu:
                _note("uploads", name)
                _note("syncs", f"{name} with a CPU index")
            elif index.dtype == torch.bool:
                _note("syncs", f"{name} with a mask")
    for x in given:
        if x.is_cpu and (
            x.ndim
            or not (torch.Tag.pointwise in op.tags or name in _HOST_SCALARS)
            or (name.endswith("_") and x is args[0])
        ):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
    if name.rstrip("_") in _PRODUCTS and not (
        given[0].is_floating_point() or given[0].is_complex()
    ):
        raise NotImplementedError(f'"{name}" not implemented for {given[0].dtype} on a GPU')
    if name in _READS or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        _note("syncs", name)
    if name not in _FREE:
        _note("ops", name)


def _kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
    name = op.overloadpacket.__name__
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        if name in _METADATA:
            return op.redispatch(_CPU_KEY, *args, **kwargs)
        _check(op, name, args, kwargs)
        return _compute(op, name, args, kwargs)


@cache
def _tensor_places(op: Any) -> list[int]:
    positional = [a for a in op._schema.arguments if not a.kwarg_only]
    return [i for i, a in enumerate(positional) if isinstance(a.type, torch.TensorType)]


def _compute(op: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name == "_assert_async":
        if not _on_host(args[0]):
            _note("asserts", args[1] if args[1:] else "")
        return None
    if name == "set_" and args[1:]:
        return op.redispatch(_CPU_KEY, *args, **kwargs)
    pairs: list[tuple[Tensor, Tensor]] = []

    def down(x: Tensor) -> Tensor:
        pairs.append((x, _on_host(x)))
        return pairs[-1][1]

    def up(y: Tensor) -> Tensor:
        if y.dtype in (torch.float64, torch.complex128):
            _note("doubles", name)
        given = [x for x, host in pairs if host is y and op._schema.is_mutable]
        return given[0] if given else _on_device(y)

    args, kwargs = _map(down, (args, kwargs))
    if name == "sort":  # as a radix sort is
        kwargs["stable"] = True
    if kwargs.get("device") is not None:
        kwargs["device"] = torch.device("cpu")
    # A Python number that torch wrapped as a tensor arrives as a number again.
    numbers = any(not isinstance(args[i], Tensor | None) for i in _tensor_places(op))
    out = (op.overloadpacket if numbers else op)(*args, **kwargs)
    if op._schema.is_mutable:
        for x, host in pairs:
            if not x.is_cpu and (x.shape, x.stride()) != (host.shape, host.stride()):  # resized
                _on_device(host, into=x)
    return _map(up, out)


def _gru_cell(gates: Tensor, hidden: Tensor, state: Tensor, b: Any = None, c: Any = None) -> Any:
    (r, z, n), (hr, hz, hn) = (
        (x if bias is None else x + bias).chunk(3, 1) for x, bias in ((gates, b), (hidden, c))
    )
    new = (n + (r + hr).sigmoid() * hn).tanh()
    return new + (z + hz).sigmoid() * (state - new), state.new_empty(0)


def _lstm_cell(gates: Tensor, hidden: Tensor, state: Tensor, b: Any = None, c: Any = None) -> Any:
    i, f, g, o = (gates + hidden if b is None else gates + hidden + b + c).chunk(4, 1)
    state = f.sigmoid() * state + i.sigmoid() * g.tanh()
    return o.sigmoid() * state.tanh(), state, state.new_empty(0)


_libraries = [torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")]
_libraries[1].fallback(_kernel, "PrivateUse1")  # for other packages' ops, such as torchvision's
with warnings.catch_warnings(action="ignore"):
    for _full in torch._C._dispatch_get_all_op_names():
        _space, _, _rest = _full.partition("::")
        _name, _, _overload = _rest.partition(".")
        _has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, _full)
        _native = _space == "aten" and (_has("CPU") or _name in _WHOLE)
        if _native and not _has("CompositeImplicitAutograd"):
            _op = getattr(getattr(aten, _name), _overload or "default")
            _libraries[0].impl(_op, partial(_kernel, _op), "PrivateUse1")
    _libraries[0].impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
    _libraries[0].impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")


# nestvmap on it.


@contextlib.contextmanager
def with_triton() -> Iterator[None]:
    """Choose back ends as on an NVIDIA GPU. Triton's host code runs, and the CPU gives values."""
    from nestvmap.kernels import backend, on_triton
    from nestvmap.kernels.on_triton import grid

    stock = backend.run

    def launch(kernel: Any, programs: int, *args: Any, **options: Any) -> None:
        tensors = [x for x in tree_leaves(args) if isinstance(x, Tensor)]
        if not 0 < programs < 2**31 or any(x.is_cpu for x in tensors):
            _note("asserts", f"{kernel.__name__} gets a bad grid or a CPU tensor")
        _note("ops", kernel.__name__)

    def run(op: str, args: tuple[Any, ...], elements: int) -> Any:
        if args[0].is_cpu or not elements or backend.forced.get() is not None:
            return stock(op, args, elements)
        if not hasattr(on_triton, op) or getattr(on_triton, op)(*args) is NotImplemented:
            return stock(op, args, elements)
        with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
            # Among equal values, Triton chooses as the reference does.
            with backend.use_backend("reference" if op in on_triton.order.__all__ else "torch"):
                out = stock(op, _map(_on_host, args), elements)
            return _map(_on_device, out)

    reaches = lambda device: device.type == "sim"
    with patch.object(backend, "run", run), patch.multiple(grid, launch=launch, reaches=reaches):
        yield
