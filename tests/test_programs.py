"""Whole generated programs against the loop. NESTVMAP_LONG=1 tries many more, unseeded."""

import os

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import nestvmap
from nestvmap.testing import assert_matches_loop, strategies

LONG = bool(os.environ.get("NESTVMAP_LONG"))
DTYPES = [torch.float64] * 6 + [
    torch.float32, torch.float16, torch.bfloat16, torch.complex128, torch.int64, torch.int32,
    torch.int16, torch.int8, torch.uint8, torch.bool,
]  # fmt: skip

# Each step is an expression in two earlier values `a` and `b`, dims `d` and `e` of `a`, a small
# int `k`, and `n`, which is `a.shape[d]`.
MOVES = """
a + b; a * b; torch.maximum(a, b); torch.where(a > 0, a, b); a > b; a * n; a - k; -a; a.abs()
a.clone(); a.double(); a.masked_fill(b > 0, k); a.detach()
a.transpose(d, e); a.movedim(d, e); a.unsqueeze(d); a.squeeze(d); a.flatten(); a.flatten(d)
a.reshape(a.shape[::-1]); a.unsqueeze(d).expand(*a.shape[:d], b.shape[0], *a.shape[d:])
a.contiguous(); a.unsqueeze(0) * b.unsqueeze(1); a.unflatten(d, (1, n)); a.diagonal(k, d, e)
a[k:]; a[:k]; a[..., ::2]; a[k]; a[..., n // 2 :]; a[None, ..., k]; a.narrow(d, n // 3, n // 2)
a[a > 0]; a[torch.arange(a.shape[0]).flip(0)]; a.index_select(d, torch.arange(n) // 2)
a.gather(d, torch.zeros_like(a, dtype=torch.int64)); (a > 0).nonzero()
a.index_add(d, torch.arange(n) // 2, a); torch.cat([a, b], d); torch.cat([a, a], d)
torch.stack([a, b], d); a.flip(d); a.roll(k, d); a.repeat_interleave(2, d); a.repeat(2, 1, 1)
F.pad(a, (k, 1)); a.tril(k); a.unfold(d, 2, 1); a.chunk(2, d)[0]; a.diff(dim=d)
a.amax(d); a.max(d).values; a.argmin(d); a.any(d); a.sort(dim=d, stable=True).values
torch.arange(n); torch.ones(n, 2); torch.zeros(2); torch.eye(n); torch.full_like(a, k)
"""
WRITES = """
a.mul_(2); a.add_(b.clone()); a[k:].zero_(); a[..., k].add_(1); a.copy_(b.clone())
a.__setitem__(a > 0, k) or a; a.__setitem__(slice(k), 1) or a; a.transpose(d, e)[0].neg_()
"""
# These round, so in half precision a later comparison could go either way. The default `cdist`
# is no oracle: past 25 rows it loses half the digits of a distance near 0.
SUMS = """
a.sum(d); a.sum(); a.sum((d, e), keepdim=True); a.mean(d); a.cumsum(d); a.prod(d); a.tanh()
a.softmax(d); a.logsumexp(d); a @ b; a @ a.mT; a.mT @ a
torch.cdist(a, b, compute_mode='donot_use_mm_for_euclid_dist')
torch.einsum('...i,...i->...', a, b); F.scaled_dot_product_attention(a, b, b); a.var(d)
"""


def steps(*groups):
    texts = [text.strip() for group in groups for text in group.replace("\n", ";").split(";")]
    small = st.integers(0, 7)
    step = st.tuples(st.sampled_from([t for t in texts if t]), *[small] * 4, st.integers(-2, 2))
    return st.lists(step, min_size=3, max_size=12)


def run(program, *inputs):
    values = list(inputs)
    for text, i, j, d, e, k in program:
        a, b = values[-1 - i % len(values)], values[-1 - j % len(values)]
        d, e = d % max(a.ndim, 1), e % max(a.ndim, 1)
        n = a.shape[d] if a.ndim else 1
        names = {"a": a, "b": b, "d": d, "e": e, "k": k, "n": n, "torch": torch, "F": F}
        values.append(eval(text, names))
    return values[len(inputs) :]


def loop_runs(program, arguments, in_dims):
    """Whether the loop runs forward and backward, with modest and stackable results."""
    kinds = set()
    for i in range(len(arguments[0])):
        mine = [x if dim is None else x[i] for x, dim in zip(arguments, in_dims)]
        inexact = [x.is_floating_point() or x.is_complex() for x in mine]
        mine = [x.clone().requires_grad_(on).clone() for x, on in zip(mine, inexact)]
        try:
            out = run(program, *mine)
            if mine[-1]._version or max(y.numel() for y in out) > 5000 or out[-1].ndim > 5:
                return False
            total = sum(y.abs().sum() for y in out if y.requires_grad)
            if torch.is_tensor(total):
                total.backward()
        except (RuntimeError, IndexError, ValueError, TypeError):
            return False
        kinds.add(tuple((y.ndim, y.dtype) for y in out))
    return len(kinds) == 1


@st.composite
def cases(draw):
    dtype = draw(st.sampled_from(DTYPES))
    low = draw(st.sampled_from([1, 2, 0]))
    n = draw(strategies.lengths(min_length=low, max_length=40))
    m = draw(strategies.lengths(len(n), min_length=low))
    shapes = st.sampled_from([(n, 2), (n,), (2, n), (n, m), (m, 2), (m, 2, n), (n, n), (2, 2), ()])
    arguments = [draw(strategies.batches(draw(shapes), dtype, count=len(n))) for _ in range(2)]
    arguments.append(draw(strategies.tensors(draw(st.sampled_from([(2,), (2, 2), ()])), dtype)))
    rounds = dtype in (torch.float16, torch.bfloat16, torch.float32)
    program = []
    for step in draw(steps(MOVES, WRITES, "" if rounds else SUMS)):
        exact = step[0] in SUMS or not any(text in SUMS for text, *_ in program)
        branches = any(word in step[0] for word in (">", "max", "min", "sort", "abs", "any"))
        if (exact or not branches) and loop_runs([*program, step], arguments, (0, 0, None)):
            program.append(step)
    return program, arguments


@settings(
    max_examples=8000 if LONG else 250,
    derandomize=not LONG,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(cases())
def test_generated_programs_match_the_loop(case):
    program, (x, y, shared) = case
    if shared.is_floating_point():
        shared = shared.clone().requires_grad_()
    f = lambda x, y: run(program, x, y, shared)
    assert_matches_loop(f, x, y, fallback="allow", split="allow")
    if x[0].ndim == 1:  # the same with the dim declared ragged, whatever the lengths
        assert_matches_loop(f, nestvmap.jagged(x), y, fallback="allow", split="allow")
