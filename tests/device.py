"""A device that is not the CPU, for machines without one: it counts what a GPU would pay for.

Tensors on "sim" are ordinary tensors of torch's PrivateUse1 back end, over CPU memory, so autograd
(on its own device thread), torch.func and modes work as they do on CUDA. Every op runs its CPU
kernel. As CUDA does, the device refuses operands on the CPU and integer matrix products, and a
failed `_assert_async` raises nothing that a caller could recover from: it is only recorded. It
fuses attention with four dims, within CUDA's limits. A download that does not block holds garbage
until something waits for the device. `card` gives it a size, and `as_mps` the gaps of a Mac.

It does not simulate CUDA's kernels, autocast's casts, streams or torch.compile.
Importing this module claims the PrivateUse1 back end, so `test_devices.py` gives it a process.
"""

from __future__ import annotations

import contextlib
import math
import os
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torchgen
import yaml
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

    def synchronize(self, device: Any = None) -> None:
        while _downloads:
            target, values = _downloads.pop(0)
            target.copy_(values)

    def mem_get_info(self, device: Any = None) -> tuple[int, int]:
        return _card.size - _card.used, _card.size

    def memory_reserved(self, device: Any = None) -> int:
        return _card.used

    memory_allocated = memory_reserved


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
    # The ops that MPS or CUDA lacks, by name: those of nestvmap's own choosing, and the others.
    chosen: Counter[str] = field(default_factory=Counter)
    asked: Counter[str] = field(default_factory=Counter)


_open: list[Costs] = []  # not thread-local: the backward pass runs on another thread


@contextlib.contextmanager
def counting() -> Iterator[Costs]:
    _open.append(Costs())
    try:
        yield _open[-1]
    finally:
        _open.pop()


def _caller() -> Any:
    """The innermost frame that is neither torch's nor the device's, if there is one."""
    frame = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if file != __file__ and f"{os.sep}torch{os.sep}" not in file and file[0] != "<":
            break
        frame = frame.f_back
    return frame


def _note(kind: str, what: str) -> None:
    if not _open:
        return
    frame, place = _caller(), "autograd"
    if frame is not None:
        place = f"{os.sep.join(frame.f_code.co_filename.split(os.sep)[-2:])}:{frame.f_lineno}"
    for costs in _open:
        getattr(costs, kind)[f"{place} {what}"] += 1


@dataclass
class Card:
    """The bytes that ops have allocated since `card` began."""

    size: int
    used: int = 0
    peak: int = 0
    blocks: set[int] = field(default_factory=set)

    def allocate(self, host: torch.UntypedStorage) -> None:
        if (address := host.data_ptr()) in self.blocks:
            return
        if self.used + host.nbytes() > self.size:
            raise torch.OutOfMemoryError(f"sim out of memory: {host.nbytes()} more bytes")
        self.blocks.add(address)
        self.used += host.nbytes()
        self.peak = max(self.peak, self.used)
        weakref.finalize(host, self._free, address, host.nbytes())

    def _free(self, address: int, size: int) -> None:
        self.blocks.discard(address)
        self.used -= size


_card = _UNWATCHED = Card(16 << 30)
_downloads: list[tuple[Tensor, Tensor]] = []


@contextlib.contextmanager
def card(size: int = _UNWATCHED.size) -> Iterator[Card]:
    with patch.object(sys.modules[__name__], "_card", Card(size)):
        yield _card


@cache
def lacking(device: str) -> frozenset[str]:
    """The ops that have a CPU kernel in this version of torch, and none for "CUDA" or "MPS"."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(table.read_text(), yaml.CSafeLoader)
    ops = {entry["func"].partition("(")[0]: entry for entry in entries}

    def keys(op: dict[str, Any]) -> str:
        delegate = ops.get(op.get("structured_delegate", ""), {})
        return ", ".join([*op.get("dispatch", ()), *delegate.get("dispatch", ())])

    def lacks(names: list[str]) -> bool:
        generic = any(name.startswith("Composite") for name in names)
        return "CPU" in names and device not in names and not generic

    return frozenset(name for name, op in ops.items() if lacks(keys(op).split(", ")))


# Among the ops that rules might call, these had no kernel for MPS in torch 2.11.
_LATE_ON_MPS = {
    "_assert_async", "_assert_async.msg", "nonzero_static", "index_reduce", "index_reduce_",
    "_cdist_backward", "grid_sampler_2d_backward", "grid_sampler_3d_backward", "linalg_qr", "lcm",
    "_linalg_svd", "_linalg_eigh", "linalg_lu_solve", "linalg_matrix_exp", "poisson", "binomial",
}  # fmt: skip
_chosen_nodes: set[int] = set()  # the autograd nodes of the ops that nestvmap has called


def _note_gap(op: Any) -> None:
    module = getattr(_caller(), "f_globals", {}).get("__name__", "")
    ours = module.startswith(("nestvmap.batching.", "nestvmap.kernels.", "nestvmap.nested."))
    if (node := torch._C._current_autograd_node()) is not None:
        ours = ours or node._sequence_nr() in _chosen_nodes
    elif ours:
        _chosen_nodes.add(torch.autograd._get_sequence_nr() - 1)
    name = op.name().removeprefix("aten::")
    if name in _LATE_ON_MPS or name in lacking("MPS") or name in lacking("CUDA"):
        for costs in _open:
            (costs.chosen if ours else costs.asked)[name] += 1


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
            if not (args[2:] and args[2]):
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
        if _as_mps and _open:
            _note_gap(op)
        if name == "copy_" and args[0].is_cpu and args[2:] and args[2]:
            _downloads.append((args[0].detach(), _on_host(args[1]).clone()))
            return args[0].fill_(math.nan if args[0].is_floating_point() else 111)
        if _downloads and (name in _READS or (name == "copy_" and args[0].is_cpu)):
            torch.sim.synchronize()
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
        if _card is not _UNWATCHED:
            _card.allocate(y.untyped_storage())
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


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Any = None, *rest: Any, **options: Any) -> Any:
    """`scaled_dot_product_attention`, which like CUDA's is fused only where nothing broadcasts."""
    dropout_p, causal = (*rest, *(0.0, False)[len(rest) :])
    fuses = q.ndim == k.ndim == v.ndim == 4 and q.shape[:2] == k.shape[:2] == v.shape[:2]
    usual = q.dtype == k.dtype == v.dtype != torch.float64 and q.numel() and v.numel()
    if not (fuses and usual and torch.backends.cuda.mem_efficient_sdp_enabled()):
        return aten.scaled_dot_product_attention.default.decompose(q, k, v, mask, *rest, **options)
    if max(q.shape[:2]) > 65_535:
        raise RuntimeError("The batch or the heads exceed CUDA's grid.")
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -math.inf)
        mask = mask.expand(*q.shape[:3], k.shape[2])
    fused = aten._scaled_dot_product_efficient_attention
    return fused(q, k, v, mask, True, dropout_p, causal, scale=options.get("scale"))[0]


def _by_math(
    q: Any, k: Any, v: Any, bias: Any, seed: Any, p: float, causal: bool, scale: Any
) -> Any:
    """The result, and the weights before and after dropout."""
    scale = q.shape[3] ** -0.5 if scale is None else scale
    scores = q.float() @ k.float().mT * scale + (0 if bias is None else bias)
    if causal:
        scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    weights = aten._safe_softmax(scores, 3)
    draws = torch.empty_like(weights).uniform_(generator=torch.Generator().manual_seed(int(seed)))
    kept = weights * (draws >= p) / (1 - p if p < 1 else 1)
    return (kept @ v.float()).to(q.dtype), weights, kept, scale


def _fused(q: Any, k: Any, v: Any, bias: Any, _: bool, p=0.0, causal=False, scale=None) -> Any:
    seed = torch.randint(2**62, (), device="cpu") if p else torch.zeros((), device="cpu").long()
    out = _by_math(q, k, v, bias, seed, p, causal, scale)[0]
    return out, q.new_zeros(q.shape[:3]), seed, seed.clone()


def _fused_backward(grad: Any, q: Any, k: Any, v: Any, bias: Any, *rest: Any, scale=None) -> Any:
    (_, _, seed, _, p, needs), causal = rest[:6], any(rest[6:])
    _, weights, kept, scale = _by_math(q, k, v, bias, seed, p, causal, scale)
    scores = grad.float() @ v.float().mT * kept
    scores = scores - weights * scores.sum(3, keepdim=True)
    grads = scores @ k.float() * scale, scores.mT @ q.float() * scale, kept.mT @ grad.float()
    return *(x.to(q.dtype) for x in grads), scores.to(bias.dtype) if needs[3] else None


_libraries = [torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")]
_libraries[0].impl("_scaled_dot_product_efficient_attention", _fused, "CPU")
_libraries[0].impl("_scaled_dot_product_efficient_attention_backward", _fused_backward, "CPU")
for _key in ("PrivateUse1", "AutogradPrivateUse1"):
    _libraries[0].impl("scaled_dot_product_attention", _attend, _key)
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


@contextlib.contextmanager
def pinning() -> Iterator[None]:
    """Allow `to("cpu", non_blocking=True)`, for which torch wants pinned memory."""

    def to_copy(x: Tensor, dtype=None, device=None, non_blocking=False, **options: Any) -> Tensor:
        out = torch.empty_like(x, dtype=dtype, device=device or x.device)
        return out.copy_(x, non_blocking)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_to_copy", to_copy, "PrivateUse1")
        yield


# nestvmap on it.

_as_mps = False


@contextlib.contextmanager
def as_mps() -> Iterator[None]:
    """Pass for MPS, and fail if nestvmap calls an op that a GPU lacks and the caller did not."""
    from nestvmap.kernels import transfer

    noting = patch.object(sys.modules[__name__], "_as_mps", True)
    with patch.object(transfer, "_MPS", "sim"), noting, counting() as costs:
        yield
    missing = costs.chosen.keys() - costs.asked.keys()
    assert not missing, f"MPS or CUDA has no kernel for {missing}"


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
