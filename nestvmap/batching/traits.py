"""What an op does besides computing a result: write, draw random numbers, or look beneath."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _autograd, _torch
from nestvmap.batching.registry import NAMES, Op, resolve
from nestvmap.batching.tensor import operands

Reader = Callable[[int, str, Any], Any]  # an argument by position or name, with its default

OWN_OPS = ("aten::", "prims::", "nestvmap::")
# The same for every example, and read off the packed buffer.
METADATA = frozenset(
    resolve("""
    Tensor.dtype Tensor.device Tensor.layout Tensor.requires_grad Tensor.is_cuda Tensor.is_cpu
    Tensor.is_meta Tensor.is_mps Tensor.is_xpu Tensor.is_sparse Tensor.is_sparse_csr
    Tensor.is_mkldnn Tensor.is_nested Tensor.is_quantized Tensor.itemsize is_floating_point
    is_complex is_signed is_conj is_neg is_inference element_size get_device
    """)
)
# They make autograd treat each example on its own, even when they are given a shared tensor.
AUTOGRAD = frozenset(
    resolve("""
    Tensor.backward autograd.backward autograd.grad register_hook retain_grad Tensor.grad_fn
    register_post_accumulate_grad_hook
    """)
)
AUTOGRAD_STATE = frozenset(resolve("Tensor.grad Tensor.is_leaf Tensor._version"))
FINDS = frozenset(resolve("Tensor.grad"))  # the result is old memory, and no view of the operand
READS_STRIDES = frozenset(
    resolve("""
    stride storage_offset data_ptr untyped_storage Tensor.storage as_strided as_strided_
    as_strided_scatter as_strided_copy resize_ resize_as_ set_ is_set_to Tensor._base dim_order
    is_contiguous
    """)
)
# They expose or depend on the memory or the autograd state of one real tensor.
NEEDS_REAL = (
    (AUTOGRAD_STATE | READS_STRIDES)
    .difference(resolve("is_contiguous"))
    .union(
        resolve("""
    numpy __array__ __dlpack__ requires_grad_ Tensor.__reduce_ex__ __deepcopy__ apply_ map_ map2_
    share_memory_ is_shared is_pinned
    """)
    )
)
# They let other code read and write the memory unseen.
EXPOSES = frozenset(resolve("numpy __array__ __dlpack__ untyped_storage Tensor.storage"))
# In-place ops that change the shape or the history, and no value.
RESHAPE_IN_PLACE = frozenset(
    resolve("squeeze_ unsqueeze_ transpose_ t_ swapaxes_ swapdims_ detach_")
)


def _dropout(read: Reader) -> bool:
    return bool(read(2, "training", read(2, "train", True))) and read(1, "p", 0.5) != 0


def _recurrent(read: Reader) -> bool:
    shift = not isinstance(read(3, "has_biases", None), bool)  # the packed form has one more
    return read(5 + shift, "dropout", 0) != 0 and read(6 + shift, "train", False)


# Ops that draw only for some arguments, and those whose schema does not say that they draw.
_DRAWS: dict[Op, Callable[[Reader], Any]] = {
    op: test
    for names, test in {
        """F.dropout F.dropout1d F.dropout2d F.dropout3d F.alpha_dropout F.feature_alpha_dropout
        dropout dropout_ feature_dropout feature_dropout_ alpha_dropout alpha_dropout_
        feature_alpha_dropout feature_alpha_dropout_ native_dropout""": _dropout,
        "F.rrelu rrelu rrelu_": lambda read: read(3, "training", False),
        "F.scaled_dot_product_attention": lambda read: read(4, "dropout_p", 0) != 0,
        "F.multi_head_attention_forward": lambda read: (
            read(10, "dropout_p", 0) != 0 and read(13, "training", True)
        ),
        "lstm gru rnn_tanh rnn_relu": _recurrent,
        """F.fractional_max_pool2d F.fractional_max_pool3d F.fractional_max_pool2d_with_indices
        F.fractional_max_pool3d_with_indices""": lambda read: (
            read(5, "_random_samples", None) is None
        ),
        "F.gumbel_softmax svd_lowrank pca_lowrank lobpcg": lambda read: True,
    }.items()
    for op in resolve(names)
}
_DRAWS[torch.nn.init.kaiming_uniform_] = lambda read: True


def _statistics(first: int, flag: str, default: bool) -> Callable[[Reader], Any]:
    def written(read: Reader) -> Any:
        buffers = read(first, "running_mean", None), read(first + 1, "running_var", None)
        return buffers if read(5, flag, default) else ()

    return written


def _renormed(position: int) -> Callable[[Reader], Any]:
    return lambda read: () if read(position, "max_norm", None) is None else read(1, "weight", None)


# Ops that write without saying so in their name.
_WRITES: dict[Op, Callable[[Reader], Any]] = {
    op: written
    for names, written in {
        "F.batch_norm": _statistics(1, "training", False),
        "batch_norm native_batch_norm": _statistics(3, "training", False),
        "F.instance_norm": _statistics(1, "use_input_stats", True),
        "instance_norm": _statistics(3, "use_input_stats", True),
        "F.embedding F.embedding_bag": _renormed(3),
        "fused_moving_avg_obs_fake_quant": lambda read: [read(i, "", None) for i in range(3, 7)],
    }.items()
    for op in resolve(names)
}


def binding(op: Op) -> Op | None:
    """For an aten op, the function or method that takes its arguments, if a table names one."""
    if not isinstance(op, (_torch.OpOverload, _torch.OpOverloadPacket)):
        return None
    space, name, *_ = str(op).split(".")
    known = [*NAMES, getattr(Tensor, name, None)] if name.endswith("_") else list(NAMES)
    for kind in (types.BuiltinFunctionType, types.MethodDescriptorType):
        for function in known if space == "aten" else ():
            if isinstance(function, kind) and function.__name__ == name:
                return function
    return None


class Traits:
    """The answers for one op. `simple` ops need none of them unless keywords say so."""

    def __init__(self, op: Op) -> None:
        name = getattr(op, "__name__", "").partition(".")[0]
        augmented = name[3:-2] in ("and", "or", "xor", "lshift", "rshift", "add", "sub", "mul",
                                   "div", "truediv", "floordiv", "mod", "pow")  # fmt: skip
        self.name = name
        self.in_place = (
            (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")
            or (name.startswith("__i") and augmented)
            or name == "__setitem__"
            or (name == "__set__" and op.__self__ in (Tensor.data, Tensor.grad))  # type: ignore[attr-defined]
        )
        self.metadata = op in METADATA
        self.finds = op in FINDS
        self.needs_real = op in NEEDS_REAL or name in ("__set__", "__delete__")
        self.autograd, self.exposes = op in AUTOGRAD, op in EXPOSES
        seeded = any(torch.Tag.nondeterministic_seeded in o.tags for o in _torch.overloads(op))
        function = binding(op) or op
        self._draws = _DRAWS.get(function, (lambda read: True) if seeded else None)
        self._writes = _WRITES.get(function)
        schemas = _torch.schemas(op)
        self._schemas = [s for s in schemas if s.is_mutable]
        # Another's op need not return what it writes to, nor have a linear backward.
        self.custom = any(not s.name.startswith(OWN_OPS) for s in schemas)
        self.loops_in_torch = _torch.vmap_would_loop(op)
        self.higher_order = _autograd.is_higher_order(op)
        special = any((self.higher_order, self.autograd, self.exposes))
        special = special or bool(self._draws or self._writes or self._schemas)
        self.simple = not (special or self.in_place)
        self.only_writes_first = self.in_place and not (special or self.needs_real)

    def has_effects(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether this call does more than compute a result."""
        if self.simple and "out" not in kwargs and "inplace" not in kwargs:
            return False
        special = self.in_place or self.higher_order or self.autograd or self.exposes
        return special or self.draws(args, kwargs) or bool(self.targets(args, kwargs))

    def draws(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether this call draws random numbers."""
        return self._draws is not None and bool(self._draws(_reader(args, kwargs)))

    def normalises(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether this call is a BatchNorm that uses the statistics of its input."""
        return self.name == "batch_norm" and bool(_reader(args, kwargs)(5, "training", False))

    def targets(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """The tensors that this call writes to."""
        read = _reader(args, kwargs)
        written = [kwargs.get("out")]
        idle = self._draws is _dropout and not _dropout(read)
        idle = idle or (self.name == "__set__" and args[0] is args[1])  # as in `module.to`
        if (self.in_place or kwargs.get("inplace")) and not idle:
            written.append(args[0] if args else next(iter(kwargs.values())))
        if self._writes is not None:
            written.append(self._writes(read))
        for schema in self._schemas:
            for i, argument in enumerate(schema.arguments):
                if argument.alias_info is not None and argument.alias_info.is_write:
                    written.append(read(len(args) if argument.kwarg_only else i, argument.name, ()))
        return list({id(t): t for t in operands(written, [])}.values())


def _reader(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Reader:
    return lambda i, name, default: args[i] if i < len(args) else kwargs.get(name, default)


TRAITS: dict[Op, Traits] = {}


def traits_of(op: Op) -> Traits:
    with contextlib.suppress(KeyError):
        return TRAITS[op]
    if len(TRAITS) > 10_000:  # only callables made afresh for each call get this far
        TRAITS.clear()
    traits = TRAITS[op] = Traits(op)
    return traits
