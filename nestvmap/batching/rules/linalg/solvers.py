"""Linear algebra.

A core dim may be ragged where padding leaves the answer unchanged. No padding is sure to keep the
signs of singular vectors and eigenvectors, so those ops need a fixed core.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.arithmetic import branch, larger, smaller
from nestvmap.batching.layout import (
    Frame,
    as_size,
    batched,
    to_fixed,
)
from nestvmap.batching.number import Number
from nestvmap.batching.registry import Op, family, rule
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size, same
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested, dense, wrap
from nestvmap.batching.toolkit.checks import decline_below, require_shared
from nestvmap.batching.toolkit.dims import shape_of
from nestvmap.batching.toolkit.gathers import ramp
from nestvmap.batching.toolkit.matrices import on_core

RESULTS: Any = torch.return_types  # its stubs lack the linalg types


def core(names: str, signature: str, pads: str = "", keywords: str = "") -> None:
    """Register ops whose tensors come first. `keywords` are the names of those after the first."""
    count = signature.partition("->")[0].count(",") + 1

    def make(op: Op) -> Op:
        def apply(*args: Any, **options: Any) -> Any:
            first = next((key for key in ("input", "A") if key in options), "")
            named = [options.pop(key) for key in (first, *keywords.split())[len(args) : count]]
            rest = (*args[count:], *options.values())
            require_shared(*rest)
            if any(isinstance(option, Tensor) for option in rest):
                raise Decline("an option is a tensor")
            call = lambda *tensors: op(*tensors, *args[count:], **options)
            return on_core(call, [*args[:count], *named], signature, pads)

        return apply

    family(make, names)


core("inverse linalg.inv cholesky linalg.cholesky cholesky_inverse", "nn->nn", "n")
core("matrix_power linalg.matrix_power", "nn->nn", "n")
core("linalg.inv_ex linalg.cholesky_ex", "nn->nn,", "n")
core("det logdet linalg.det", "nn->", "n")
core("slogdet linalg.slogdet", "nn->,", "n")
core("svd linalg.svd linalg.cond linalg.lu linalg.lu_factor linalg.lu_factor_ex geqrf", "mn")
core("linalg.eig linalg.eigh linalg.eigvals linalg.ldl_factor linalg.ldl_factor_ex", "nn")
core("orgqr linalg.householder_product", "mn,k", keywords="tau")
core("ormqr", "ab,c,de", keywords="input2 input3")


def _solve(f: Op, a: Tensor, b: Any, left: bool) -> Any:
    dim, shared = b.ndim - (2 if left else 1), type(a) is not BatchedNested and a.ndim == 2
    if shared and b.ndim > 1 and dim not in b.axes and not b.run.traced and b.packed.numel():
        # One system, whose right-hand sides are those of all examples.
        sides = b.packed.movedim(b.physical(dim), -1)
        rows = sides.flatten(0, -2)
        solved = f(a, rows.T).T if left else f(a, rows)
        return b.like(solved.reshape(sides.shape).movedim(-1, b.physical(dim)))
    return on_core(f, [a, b], "nn,nk->nk" if left else "nn,kn->kn", "nk")


def _is_vector(a: Tensor, b: Tensor) -> bool:
    """Torch's test for a right-hand side that is a batch of vectors."""
    if b.ndim == 1 or b.ndim != a.ndim - 1:
        return b.ndim == 1
    pairs = sorted(zip(shape_of(a), shape_of(b)), key=lambda pair: Size in map(type, pair))
    return all(branch(i, operator.eq, j) for i, j in pairs)  # fixed sizes first: they never split


@rule("linalg.solve")
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    op = lambda a, b: torch.linalg.solve(a, b, left=left)
    if not _is_vector(A, B):
        return _solve(op, A, B, left)
    if not left:
        raise Decline("a vector cannot be on the left")
    return _solve(op, A, B.unsqueeze(-1), left).squeeze(-1)


@rule("linalg.solve_ex")
def solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    vector = _is_vector(A, B)
    if vector and not left:
        raise Decline("a vector cannot be on the left")
    op = lambda a, b: torch.linalg.solve_ex(a, b, left=left, check_errors=check_errors).result
    out = _solve(op, A, B.unsqueeze(-1) if vector else B, left)
    info = torch.linalg.inv_ex(A.detach()).info  # it has only A's batch dims
    return RESULTS.linalg_solve_ex([out.squeeze(-1) if vector else out, info])


@rule("linalg.solve_triangular")
def solve_triangular(input: Tensor, B: Tensor, *, left: bool = True, **options: Any) -> Tensor:
    op = lambda a, b: torch.linalg.solve_triangular(a, b, left=left, **options)
    return _solve(op, input, B, left)


@rule("cholesky_solve")
def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    return _solve(lambda a, b: torch.cholesky_solve(b, a, upper), input2, input, True)


@rule("matrix_exp linalg.matrix_exp")
def matrix_exp(input: Tensor) -> Tensor:
    return on_core(lambda a: torch.linalg.matrix_exp(a.contiguous()), [input], "nn->nn", "n")


@rule("linalg.eigvalsh")
def eigvalsh(input: Tensor, UPLO: str = "L") -> Tensor:
    def beyond_the_spectrum(block: Tensor) -> Tensor:
        half = block.detach().tril() if UPLO.upper() == "L" else block.detach().triu()
        bound = 2 * torch.linalg.matrix_norm(half, keepdim=True)
        steps = torch.linspace(1, 2, block.shape[-1], dtype=bound.dtype, device=block.device)
        return bound.where(bound > 0, 1) * steps  # distinct, for second derivatives

    op = lambda a: torch.linalg.eigvalsh(a, UPLO)
    return on_core(op, [input], "nn->n", "n", beyond_the_spectrum)


@rule("linalg.svdvals")
def svdvals(A: BatchedNested, **options: Any) -> Tensor:
    op = lambda a: torch.linalg.svdvals(a, **options)
    m, n = A.dims[-2:]
    differentiated = (A.requires_grad and torch.is_grad_enabled()) or _torch.open_transforms()
    if A.run.traced or not differentiated or type(smaller(m, n)) is not Size:
        return on_core(op, [A], "mn->r", "mn")

    def call(block: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        # Padding adds singular values of zero, at which second derivatives are NaN. So make each
        # matrix tall, and give its spare columns distinct values above its own.
        r, height = min(block.shape[-2:]), max(block.shape[-2:])
        upright, turned = (
            F.pad(t[..., :r], (0, 0, 0, height - t.shape[-2])) for t in (block, block.mT)
        )
        tall = upright.where((rows >= columns)[..., None, None], turned)
        plain, own = tall.detach(), rows.minimum(columns).unsqueeze(-1)
        top = plain.abs().amax((-2, -1), keepdim=True)
        top = top.where(top > 0, 1)
        bound = top[..., 0] * torch.linalg.matrix_norm(plain / top).clamp_min(1).unsqueeze(-1)
        at = torch.arange(r, device=block.device)
        spare = (bound * (1 + (at.to(bound.dtype) + 1) / r)).where(at >= own, 0)
        values = op(torch.cat([tall, spare.diag_embed()], -2))
        return values.gather(-1, ((at - own) % r).expand(values.shape))

    counts = [
        batched(k if type(k) is Size else torch.full((), k, device=A.device), A.device)
        for k in (m, n)
    ]
    return on_core(call, [A, *counts], "mn,,->r", "mn")


def _nothing(like: Tensor, dtype: torch.dtype) -> BatchedNested:
    """The empty vector that stands for a result that was not computed."""
    run = current()
    return dense(run, torch.empty(run.count, 0, dtype=dtype, device=like.device))


@rule("linalg.qr")
def qr(A: BatchedNested, mode: str = "reduced") -> Any:
    m, n = A.dims[-2:]
    if type(m) is Size and type(n) is not Size and mode != "complete":
        decline_below(n, [m], "a matrix is wide")
    pads = "" if mode == "complete" else "m"
    if mode == "r":
        r = on_core(lambda a: torch.linalg.qr(a, mode).R, [A], "mn->nn", pads)
        return RESULTS.linalg_qr([_nothing(A, A.dtype), r])
    return on_core(lambda a: torch.linalg.qr(a, mode), [A], "mn->mn,nn", pads)


def _thresholded(op: Op, input: Tensor, results: str, options: dict[str, Any]) -> Tensor:
    """For ops that drop singular values, by default those below a size-dependent threshold."""
    a, atol = batched(input), options.get("atol")
    size = larger(*a.dims[-2:])
    if type(size) is Size and options.get("rtol") is None:
        if isinstance(atol, (Tensor, Number)):
            raise Decline("the default rtol depends on an atol that is not a plain number")
        if not (atol or 0) > 0:
            lengths = size.partition.on(a.device).to(a.dtype.to_real())
            options["rtol"] = dense(a.run, lengths * torch.finfo(a.dtype).eps)
    tensors = {key: options.pop(key) for key in list(options) if isinstance(options[key], Tensor)}
    require_shared(*options.values())
    if any(t.ndim > a.ndim - 2 for t in tensors.values()):
        raise Decline("a tolerance has more dims than the batch")
    if tensors:  # torch takes the two tolerances as tensors or as numbers, but not mixed
        for key in {"atol", "rtol"} & options.keys():
            if (number := options.pop(key)) is not None:
                tensors[key] = torch.full((), number, dtype=a.dtype.to_real(), device=a.device)
    call = lambda t, *given: op(t, **dict(zip(tensors, given)), **options)
    return on_core(call, [a, *tensors.values()], f"mn{',' * len(tensors)}->{results}", "mn")


@rule("linalg.pinv")
def pinv(
    input: BatchedNested, rcond: Any = None, hermitian: bool = False, **options: Any
) -> Tensor:
    options |= {"hermitian": hermitian} | ({} if rcond is None else {"rtol": rcond})
    return _thresholded(torch.linalg.pinv, input, "nm", options)


@rule("pinverse")
def pinverse(input: BatchedNested, rcond: float = 1e-15) -> Tensor:
    return pinv(input, rcond)


@rule("linalg.matrix_rank")
def matrix_rank(
    input: BatchedNested, tol: Any = None, hermitian: bool = False, **options: Any
) -> Tensor:
    options |= {"hermitian": hermitian} | ({} if tol is None else {"atol": tol, "rtol": 0.0})
    return _thresholded(torch.linalg.matrix_rank, input, "", options)


@rule("linalg.lstsq")
def lstsq(input: Tensor, b: Tensor, rcond: Any = None, *, driver: str | None = None) -> Any:
    require_shared(rcond)
    a, vector = batched(input), _is_vector(input, b)
    b = batched(b.unsqueeze(-1) if vector else b)
    driver = (driver or ("gelsy" if a.device.type == "cpu" else "gels")).lower()
    m, n = a.dims[-2:]
    if a.ndim != b.ndim or not all(map(same, a.dims[:-2], b.dims[:-2])) or type(n) is Size:
        raise Decline("the batch dims differ, or the number of unknowns is ragged")
    decline_below(1, (m, n, b.dims[-1]), "an example is empty")
    tall = driver != "gelsy" and branch(m, operator.gt, n)
    if driver != "gelsy" and type(m) is Size and not tall:
        raise Decline("a matrix is not tall")
    computed = [True, tall, driver != "gels", driver in ("gelsd", "gelss")]

    def call(a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
        out = torch.linalg.lstsq(a, b, rcond, driver=driver)
        if tall and not out.residuals.numel():
            raise Decline("a matrix has dependent columns")
        return tuple(t for t, keep in zip(out, computed) if keep)

    cores = ",".join(core for core, keep in zip(("nk", "k", "", "n"), computed) if keep)
    if a.run.traced and driver == "gelsy":  # torch's op cannot be traced
        found = iter(
            [torch.linalg.pinv(a, rtol=rcond) @ b, torch.linalg.matrix_rank(a, rtol=rcond)]
        )
    else:
        found = iter(on_core(call, [a, b], f"mn,mk->{cores}", "mk"))
    dtypes = (a.dtype, a.dtype.to_real(), torch.int64, a.dtype.to_real())
    solution, residuals, rank, values = (
        next(found) if keep else _nothing(a, dtype) for keep, dtype in zip(computed, dtypes)
    )
    if type(m) is Size and rcond is None and computed[2] and not a.run.traced:
        # Padding raises the default threshold, which is harmless only if nothing fell below it.
        a.run.decline_unless((rank == smaller(m, n)).packed, "a matrix has dependent columns")
    solution = solution.squeeze(-1) if vector else solution
    return RESULTS.linalg_lstsq([solution, residuals, rank, values])


@rule("triangular_solve")
def triangular_solve(input: Tensor, A: Tensor, *flags: Any, **options: Any) -> Any:
    op = lambda b, a: torch.triangular_solve(b, a, *flags, **options)
    return on_core(op, [batched(input), A], "nk,nn->nk,nn", "nk")


@rule("linalg.vander")
def vander(x: BatchedNested, *, N: Any = None) -> Tensor:
    if not x.ndim:
        x = batched(x.unsqueeze(0))
    columns = x.dims[-1] if N is None else as_size(N)
    if type(columns) is not Size:
        packed = torch.linalg.vander(x.packed, N=columns)
        return wrap(x.run, packed, (*x.dims, columns), x.axes)
    columns.require_at_least(2, "there is only one column")
    return _powers(x, columns)


def _powers(x: Tensor, columns: Any) -> Tensor:
    return torch.where(ramp(0, columns, 1, x.device) > 0, x.unsqueeze(-1), 1).cumprod(-1)


@rule("torch.vander")
def legacy_vander(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    if x.ndim != 1:
        raise Decline("the input is not a vector")
    powers = _powers(x, shape_of(x)[0] if N is None else as_size(N))
    return powers if increasing else powers.flip(1)


@rule("linalg.cross")
def linalg_cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    if input.ndim != other.ndim or not all(same(shape_of(x)[dim], 3) for x in (input, other)):
        raise Decline("the operands are not vectors of length 3")
    dim %= input.ndim
    operands = [to_fixed(x, [dim]) if type(x) is BatchedNested else x for x in (input, other)]
    frame = Frame.of(operands)
    a, b = (frame.wrap(frame.fill(x)) for x in operands)
    return a.like(torch.linalg.cross(a.packed, b.packed, dim=a.physical(dim)))


@rule("cross")
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:  # the first dim of size 3, even if that is an accident of one example
        dim = next(d for d, size in enumerate(shape_of(input)) if branch(size, operator.eq, 3))
    return linalg_cross(input, other, dim=dim)
