"""Whole generated programs against the loop. NESTVMAP_LONG=1 tries many more, unseeded."""

import os

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import nestvmap
from nestvmap.testing import assert_matches_loop, strategies
from nestvmap.testing.oracle import assert_same_as_loop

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


# Python around the ops. `s` is a module that keeps state.
PYTHON = """
a * 2 if n > 3 + k else a - 1; a + 1 if a.flatten()[:1].ne(0).any() else a * 3; countdown(a, d)
handled(lambda: a.select(d, 2 + k).unsqueeze(d), a); a * min(len(a), 3); a * {0: 2}.get(n, 1)
a * a.stride(d) * 0 + a; torch.from_numpy(a.detach().double().numpy().copy()); a * len(str(n))
s.cached(a, n); s.counted(a); s.recorded(a); s.previous(a); s.set_up(a); s.hooked(a, n > 3)
nestvmap.cond(n > 3 + k, lambda: a * 2, lambda: a + 1); nestvmap.cond(n % 2 == 0, lambda: a, a.neg)
nestvmap.while_loop(lambda t: t.shape[d] > 3, lambda t: (t.narrow(d, 2, t.shape[d] - 2),), (a,))[0]
nestvmap.scan(lambda c, row: (c + row, None), a.sum(0), a)[0]
"""


class State(torch.nn.Module):
    longest, calls, scale, last, before = 0, 0, None, torch.zeros(()), torch.zeros(())

    def forward(self, a):
        return a

    def cached(self, a, n):
        if n > self.longest:
            self.longest, self.table = n, torch.arange(n) * n
        return a * self.table[:n].sum() if n else a

    def counted(self, a):
        self.calls += 1
        return a * self.calls

    def recorded(self, a):
        self.last = a.detach().ne(0).sum()
        return a

    def previous(self, a):
        out, self.before = a * self.before.long(), a.detach().ne(0).sum()
        return out

    def set_up(self, a):
        if self.scale is None:
            self.scale = a.numel() + 1
        return a * self.scale

    def hooked(self, a, twice):
        handle = self.register_forward_hook(lambda module, args, out: out * 2)
        out = self(self(a)) if twice else self(a)
        handle.remove()
        return out

    def summary(self):
        kept = [self.longest, self.calls, self.scale, self.last.item(), self.before.item()]
        return [(type(x), x) for x in kept], len(self._forward_hooks)


def countdown(a, d):
    while a.shape[d] > 2:
        a = a.narrow(d, 0, a.shape[d] // 2) * 2
    return a


def handled(f, otherwise):
    try:
        return f()
    except IndexError:
        return otherwise


def run(program, *inputs, state=None):
    values = list(inputs)
    known = {"torch": torch, "F": F, "nestvmap": nestvmap, "s": state or State()}
    known |= {"countdown": countdown, "handled": handled}
    for text, i, j, d, e, k in program:
        a, b = values[-1 - i % len(values)], values[-1 - j % len(values)]
        d, e = d % max(a.ndim, 1), e % max(a.ndim, 1)
        n = a.shape[d] if a.ndim else 1
        values.append(eval(text, known | {"a": a, "b": b, "d": d, "e": e, "k": k, "n": n}))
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
def cases(draw, python=False):
    dtype = torch.float64 if python else draw(st.sampled_from(DTYPES))
    low = draw(st.sampled_from([1, 2, 0]))
    n = draw(strategies.lengths(min_length=low, max_length=40))
    m = draw(strategies.lengths(len(n), min_length=low))
    shapes = st.sampled_from([(n, 2), (n,), (2, n), (n, m), (m, 2), (m, 2, n), (n, n), (2, 2), ()])
    arguments = [draw(strategies.batches(draw(shapes), dtype, count=len(n))) for _ in range(2)]
    arguments.append(draw(strategies.tensors(draw(st.sampled_from([(2,), (2, 2), ()])), dtype)))
    rounds = dtype in (torch.float16, torch.bfloat16, torch.float32)
    program = []
    for step in draw(steps(MOVES, WRITES, "" if rounds else SUMS, *[PYTHON] * 4 * python)):
        exact = step[0] in SUMS or not any(text in SUMS for text, *_ in program)
        branches = step[0].startswith(("s.rec", "s.pre")) or any(
            word in step[0] for word in (">", "max", "min", "sort", "abs", "any", "ne(0)")
        )
        if (exact or not branches) and loop_runs([*program, step], arguments, (0, 0, None)):
            program.append(step)
    return program, arguments


def generated(count):
    return settings(
        max_examples=count * (30 if LONG else 1),
        derandomize=not LONG,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def test_generated_programs_match_the_loop_and_mostly_run_batched():
    batched = []

    @generated(250)
    @given(cases())
    def check(case):
        program, (x, y, shared) = case
        if shared.is_floating_point():
            shared = shared.clone().requires_grad_()
        f = lambda x, y: run(program, x, y, shared)
        try:
            assert_matches_loop(f, x, y, fallback="error", split="error")
            batched.append(True)
        except (nestvmap.FallbackError, nestvmap.SplitError):
            assert_matches_loop(f, x, y, fallback="allow", split="allow")
            batched.append(False)
        if x[0].ndim == 1:  # the same with the dim declared ragged, whatever the lengths
            assert_matches_loop(f, nestvmap.jagged(x), y, fallback="allow", split="allow")

    check()
    assert sum(batched) > 0.85 * len(batched), sum(batched) / len(batched)


@generated(120)
@given(cases(python=True))
def test_generated_python_leaves_the_loops_results_and_state(case):
    program, (x, y, shared) = case
    shared, ours, theirs = shared.clone().requires_grad_(), State(), State()
    for _ in range(2):  # the second call starts from the state that the first has left
        mapped = nestvmap.vmap(
            lambda x, y: run(program, x, y, shared, state=ours), fallback="allow", split="allow"
        )
        assert_same_as_loop(mapped, lambda x, y: run(program, x, y, shared, state=theirs), (x, y))
        assert ours.summary() == theirs.summary()
