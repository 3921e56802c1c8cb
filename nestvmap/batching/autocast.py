"""Autocast for rules: the casts that torch would make for the op, whatever the rule calls.

A rule seldom calls the op that it stands for, so autocast would treat the two differently. The
operands are therefore cast here, and the rule runs with autocast off. The tables hold the ops that
torch casts and the composite ops that are made of them; `test_autocast.py` checks them.
"""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.picks import converted
from nestvmap.batching.plan import result_of
from nestvmap.batching.registry import NAMES, Op, resolve
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import same
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested, map_operands, operands


class Cast(enum.Enum):
    NONE = "leave the operands as they are"
    LOWER = "to autocast's dtype"
    FLOAT32 = "to float32"
    WIDEST = "to float32 if one operand has it"
    INNER = "the rule calls the ops that torch calls, so autocast stays on for them"
    IRREGULAR = "no cast of the operands gives torch's dtypes, so the fallback runs"


Policy = Cast | Callable[..., Cast]  # a callable gets the op's arguments


def _table(rows: dict[str, Policy]) -> dict[Op, Policy]:
    return {op: policy for names, policy in rows.items() for op in resolve(names)}


def _cpu_pad(input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Cast:
    widened = mode == "replicate" or (mode == "reflect" and len(pad) < 6)
    return Cast.FLOAT32 if widened else Cast.NONE


def _cpu_tensordot(a: Tensor, b: Tensor, dims: Any = 2, out: None = None) -> Cast:
    """It is a matrix product unless the result has one element."""
    if isinstance(dims, Tensor) or a.dtype != b.dtype:
        return Cast.IRREGULAR
    summed = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    free = [
        size
        for x, gone in zip((a, b), summed)
        for d, size in enumerate(x.shape)
        if d not in gone and d - x.ndim not in gone
    ]
    return Cast.NONE if all(same(size, 1) for size in free) else Cast.LOWER


def _cpu_inner(input: Tensor, other: Tensor) -> Cast:
    return _cpu_tensordot(input, other, ([-1], [-1])) if input.ndim and other.ndim else Cast.NONE


def _cpu_multi_dot(tensors: Sequence[Tensor]) -> Cast:
    return Cast.LOWER if len({x.dtype for x in tensors}) == 1 else Cast.IRREGULAR


def _cpu_local_response_norm(input: Tensor, *args: Any, **kwargs: Any) -> Cast:
    return Cast.FLOAT32 if input.ndim > 3 else Cast.NONE


def _cpu_interpolate(input: Tensor, *args: Any, mode: str = "nearest", **kwargs: Any) -> Cast:
    return Cast.FLOAT32 if mode == "area" and input.ndim == 5 else Cast.NONE


def _gpu_interpolate(*args: Any, mode: str = "nearest", **kwargs: Any) -> Cast:
    widened = mode.endswith(("linear", "cubic")) or mode.startswith("nearest")
    return Cast.FLOAT32 if widened else Cast.NONE


def _as_torch_does(op: Op) -> Policy:
    """Versions of torch differ, so ask this one."""

    def policy(input: Tensor, *args: Any, **kwargs: Any) -> Cast:
        sample = torch.empty(0, 1, dtype=torch.float16, device=input.device)
        return Cast.FLOAT32 if op(sample).dtype == torch.float32 else Cast.NONE

    return policy


def _widens_in_places(*args: Any, **kwargs: Any) -> Cast:
    halves = (
        getattr(x, "dtype", None) in (torch.float16, torch.bfloat16)
        for x in operands((args, kwargs), [])
    )
    return Cast.IRREGULAR if any(halves) else Cast.NONE


def _gpu_inner(input: Tensor, other: Tensor) -> Cast:
    return Cast.WIDEST if input.ndim and other.ndim else Cast.NONE


_COMMON: dict[str, Policy] = {
    """
    matmul Tensor.__matmul__ Tensor.__rmatmul__ linalg.matmul mm bmm addmm addbmm baddbmm
    linalg.vecdot linalg.multi_dot chain_matmul F.linear prelu F.scaled_dot_product_attention
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d conv_tbc
    """: Cast.LOWER,
    """
    torch.cdist F.binary_cross_entropy_with_logits F.cosine_embedding_loss F.cross_entropy
    F.hinge_embedding_loss F.huber_loss F.kl_div F.l1_loss F.margin_ranking_loss F.mse_loss
    F.multi_margin_loss F.multilabel_margin_loss F.nll_loss F.poisson_nll_loss F.smooth_l1_loss
    F.soft_margin_loss F.triplet_margin_loss prod
    """: Cast.FLOAT32,
    "F.multi_head_attention_forward": Cast.INNER,
    "F.linear_cross_entropy": Cast.INNER,
    """
    lstm gru rnn_tanh rnn_relu cov corrcoef matrix_power linalg.matrix_power linalg.pinv
    """: Cast.IRREGULAR,
}
_CPU = _table(
    _COMMON
    | {
        """
        F.binary_cross_entropy F.ctc_loss F.grid_sample F.avg_pool3d F.adaptive_avg_pool3d
        F.max_pool3d max_pool3d F.adaptive_max_pool3d F.adaptive_max_pool3d_with_indices F.lp_pool3d
        F.fractional_max_pool2d F.fractional_max_pool3d F.max_unpool1d F.max_unpool2d F.max_unpool3d
        quantile nanquantile stft trace polar view_as_complex fake_quantize_per_tensor_affine
        cholesky_inverse cholesky_solve geqrf inverse orgqr ormqr pinverse svd triangular_solve
        lu_solve linalg.cholesky linalg.cholesky_ex linalg.cond linalg.eig linalg.eigh
        linalg.eigvals linalg.eigvalsh linalg.householder_product linalg.inv linalg.inv_ex
        linalg.lstsq linalg.matrix_rank linalg.qr linalg.solve linalg.svd linalg.svdvals
        linalg.tensorinv linalg.tensorsolve fft.fft fft.fft2 fft.fftn fft.hfft fft.ifft fft.ifft2
        fft.ifftn fft.ihfft fft.irfft fft.irfft2 fft.irfftn fft.rfft fft.rfft2 fft.rfftn
        """: Cast.FLOAT32,
        "torch.cholesky torch.qr": Cast.FLOAT32,
        "cat stack index_copy": Cast.WIDEST,
        "torch.einsum": Cast.INNER,
        "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell": Cast.IRREGULAR,
        "F.pad": _cpu_pad,
        "F.interpolate": _cpu_interpolate,
        "tensordot": _cpu_tensordot,
        "inner": _cpu_inner,
        "linalg.multi_dot": _cpu_multi_dot,
        "F.local_response_norm": _cpu_local_response_norm,
    }
)
_GPU = _table(
    _COMMON
    | {
        """
        torch.einsum mv addmv addr lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
        """: Cast.LOWER,
        """
        acos asin cosh erfinv exp expm1 log log10 log1p log2 reciprocal rsqrt sinh tan pow
        Tensor.__pow__ F.softplus F.layer_norm torch.layer_norm F.group_norm torch.group_norm
        cosine_similarity dist pdist renorm logsumexp softmax F.softmax
        log_softmax F.log_softmax cumprod cumsum sum norm linalg.vector_norm linalg.matrix_norm
        arccos arcsin special.expm1 special.log1p special.erfinv special.logsumexp special.softmax
        special.log_softmax Tensor.__rpow__ Tensor.__rtruediv__ square F.softmin F.normalize
        F.local_response_norm F.multilabel_soft_margin_loss F.triplet_margin_with_distance_loss
        F.gaussian_nll_loss trapz trapezoid cumulative_trapezoid pairwise_distance linalg.norm
        """: Cast.FLOAT32,
        """
        addcdiv addcmul atan2 arctan2 bilinear cross dot vdot F.grid_sample index_put tensordot
        scatter_add
        """: Cast.WIDEST,
        "F.binary_cross_entropy sum_to_size": Cast.IRREGULAR,
        "F.interpolate": _gpu_interpolate,
        "inner": _gpu_inner,
        "F.rms_norm torch.rms_norm": _as_torch_does(lambda x: torch.rms_norm(x, (1,))),
    }
)
_MPS = _GPU | _table(
    {
        "F.batch_norm F.instance_norm conv_transpose3d": Cast.FLOAT32,
        "F.interpolate vdot pairwise_distance": Cast.NONE,
        "F.normalize": _as_torch_does(torch.nn.functional.normalize),
        "norm F.triplet_margin_with_distance_loss": _widens_in_places,
        "linalg.vecdot gru_cell rnn_tanh_cell rnn_relu_cell": Cast.IRREGULAR,
    }
)
TABLES = {"cpu": _CPU, "cuda": _GPU, "xpu": _GPU, "mps": _MPS}


@functools.cache
def _table_for(device: str) -> dict[Op, Policy] | None:
    """If another device casts only what one of these does, it casts in no op outside the tables."""
    if device in TABLES:
        return TABLES[device]
    known = {name for each in TABLES for name in _torch.autocast_ops(each) or ()}
    if (own := _torch.autocast_ops(device)) is None or not known.issuperset(own):
        return None
    return {op: Cast.IRREGULAR for table in TABLES.values() for op in table}


def run_rule(function: Op, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the rule for `op` while autocast is on."""
    if (casts := casts_for(op, args, kwargs)) is None:
        return result_of(function(*args, **kwargs))
    with off(casts.device):
        args, kwargs = casts.applied((args, kwargs))
        return result_of(function(*args, **kwargs))


class Casts(NamedTuple):
    """The floats on this type of device become `dtype`, and then autocast is off there."""

    device: str
    dtype: torch.dtype | None

    def changes(self, x: Any) -> bool:
        return self.dtype is not None and _eligible(x, self.device) and x.dtype != self.dtype

    def applied(self, call: Any) -> Any:
        done = {
            id(x): converted(x, self.dtype) if type(x) is BatchedNested else x.to(self.dtype)
            for x in {id(x): x for x in operands(call, [])}.values()
            if self.changes(x)
        }
        return map_operands(lambda x: done.get(id(x), x), call) if done else call

    def before(self, function: Op | None) -> Op | None:
        """The function of a plan, for operands that are yet to be cast."""

        def cast_and_call(*args: Any) -> Any:
            with _torch.no_autocast():
                if self.dtype is not None:
                    args = tuple([x.to(self.dtype) if self.changes(x) else x for x in args])
                return args[0] if function is None else function(*args)

        return function if function is None and self.dtype is None else cast_and_call


def casts_for(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Casts | None:
    """What to do before the rule for `op` runs. None to leave autocast as it is."""
    found = operands((args, kwargs), [])
    device = _device_of(found)
    # A user's own op meets autocast in the ops that it calls, and so does its rule.
    if op not in NAMES or not _enabled(device):
        return None
    if (table := _table_for(device)) is None:
        raise Decline(f"autocast's casts on {device} are not known")
    policy = table.get(op, Cast.NONE)
    cast = policy if isinstance(policy, Cast) else policy(*args, **kwargs)
    if cast is Cast.INNER:
        return None
    if cast is Cast.IRREGULAR:
        raise Decline("autocast casts inside it")
    dtype = torch.float32 if cast is Cast.FLOAT32 else torch.get_autocast_dtype(device)
    if cast is Cast.WIDEST:
        dtypes = {x.dtype for x in found if _eligible(x, device)}
        if not dtypes <= {dtype, torch.float32}:
            raise Decline("an operand has another half-precision dtype than autocast")
        dtype = torch.float32 if torch.float32 in dtypes else dtype
    return Casts(device, None if cast is Cast.NONE else dtype)


def state_for(found: list[Any]) -> torch.dtype | None:
    """All that `casts_for` reads of autocast, for an op with these operands."""
    device = _device_of(found)
    return torch.get_autocast_dtype(device) if _enabled(device) else None


def _device_of(found: list[Any]) -> str:
    devices = [x.device.type for x in found if isinstance(x, Tensor)] or [current().device.type]
    return next((d for d in devices if d != "cpu"), "cpu")


def _eligible(x: Any, device: str) -> bool:
    floats = isinstance(x, Tensor) and x.dtype.is_floating_point and x.dtype != torch.float64
    return floats and x.device.type == device


def _enabled(device: str) -> bool:
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


@contextlib.contextmanager
def off(device: str) -> Iterator[None]:
    """No autocast on this type of device. Torch also runs in-place and `out=` ops that way."""
    if not _enabled(device):
        yield
        return
    torch.set_autocast_enabled(device, False)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, True)
