"""Torch's own operator samples, made into batches and compared with the loop.

NESTVMAP_LONG=1 tries more samples and dtypes, and NESTVMAP_SEED picks other ones.
"""

import itertools
import os
import random
from dataclasses import dataclass

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import nestvmap
from nestvmap.testing import assert_matches_loop

pytestmark = pytest.mark.filterwarnings("ignore")

LONG = os.environ.get("NESTVMAP_LONG") == "1"
SEED = os.environ.get("NESTVMAP_SEED", "0")
# How many batches each op gets in each form.
TRIALS = {torch.float32: 1}
if LONG:
    TRIALS = {torch.float32: 5, torch.int64: 1, torch.bool: 1, torch.half: 1, torch.cdouble: 1}
LARGEST = 5000  # elements in an operand

# The loop is no oracle for these: they expose raw memory, or their kernels trust the sizes,
# pivots and offsets that this file changes.
RAW_MEMORY = ("empty", "new_empty", "as_strided", "resize", "sparse", "to_sparse", "jiterator")
UNCHECKED = (
    "lu_solve", "lu_unpack", "linalg.lu_solve", "linalg.ldl_solve", "native_batch_norm",
    "nn.functional.ctc_loss", "nn.functional.embedding_bag", "nn.functional.pad.circular",
    "torch.ops",
)  # fmt: skip
# For an empty example these return uninitialised memory, or an operand that was not broadcast.
NEVER_EMPTY = ("addmv", "nn.functional.multi_margin_loss", "nn.functional.multilabel_margin_loss")


def is_comparable(op):
    private = op.name.startswith("_") and not op.name.endswith("__")
    reseeds = "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ())
    return not (private or reseeds or op.full_name.startswith(RAW_MEMORY + UNCHECKED))


OPS = [op for op in op_db if is_comparable(op)]


def cut(t, dims, n):
    for dim in dims:
        t = t.narrow(dim, 0, n)
    return t.clone(memory_format=torch.contiguous_format)


def ragged(op, tensors, rng):
    """Pick a size, and shorten it either in one place of each operand or wherever it occurs."""
    places = [(t.shape[d], d - t.ndim) for t in tensors.values() for d in range(t.ndim)]
    size, place = rng.choice([p for p in places if p[0] > 1] or [(None, 0)])
    anywhere = rng.random() < 0.4
    dims = {
        i: [d for d in range(-t.ndim, 0) if t.shape[d] == size and (anywhere or d == place)]
        for i, t in tensors.items()
    }
    if size is None:
        return {}
    lengths = [size - 1, size, rng.choice([int(op.name in NEVER_EMPTY), 1, (size + 1) // 2])]
    return {i: [cut(tensors[i], dims[i], n) for n in lengths] for i in dims if dims[i]}


def dense(op, tensors, rng):
    """Map over some operands, with other values of the same shape in each example."""

    def variant(t, k):
        if t.is_floating_point() or t.is_complex():
            return t * (1 - k / 8)
        return t.roll(k)

    chosen = rng.sample(list(tensors), rng.randint(min(len(tensors), 1), len(tensors)))
    return {i: torch.stack([variant(tensors[i], k) for k in range(3)]) for i in sorted(chosen)}


@dataclass
class Case:
    op: object
    sample: object
    mapped: dict  # batches, by position among the sample's leaves

    def __call__(self, *examples):
        leaves, spec = tree_flatten((self.sample.input, self.sample.args, self.sample.kwargs))
        own = dict(zip(self.mapped, examples))
        first, args, kwargs = tree_unflatten([own.get(i, x) for i, x in enumerate(leaves)], spec)
        return self.op.op(first, *args, **kwargs)

    def __str__(self):
        shapes = {i: [tuple(x.shape) for x in batch] for i, batch in self.mapped.items()}
        return f"{self.op.full_name} of {self.sample.summary()}, mapped over {shapes}"

    def loop(self, prepare):
        rows = zip(*self.mapped.values())
        return [tree_leaves(self(*(prepare(x.clone()) for x in row))) for row in rows]

    def is_valid(self):
        """Whether the loop runs, neither draws nor writes, and has results that form a batch."""
        state, sample = torch.get_rng_state(), self.sample
        operands = tree_leaves((sample.input, sample.args, sample.kwargs))
        before = [(t, t._version, t.clone()) for t in operands if is_strided(t)]

        def watched(x):
            before.append((x, x._version, x.clone()))
            return x

        try:
            results = self.loop(watched)
        except Exception:
            return False
        if any(t._version != version or changed(t, copy) for t, version, copy in before):
            return False
        if not all(is_strided(t) for row in results for t in row):
            return False
        kinds = {tuple((t.ndim, t.dtype) for t in row) for row in results}
        return len(kinds) == 1 and bool(results[0]) and state.equal(torch.get_rng_state())

    def is_differentiable(self):
        """Whether the loop has gradients that can be stacked."""
        leaves = []

        def leaf(x):
            leaves.append(x.requires_grad_(x.is_floating_point() or x.is_complex()))
            return x

        try:
            sum(t.real.sum() for t in tree_leaves(self.loop(leaf)) if t.requires_grad).backward()
        except Exception:
            return False
        return all(x.grad is None or is_strided(x.grad) for x in leaves)


def changed(t, copy):
    return bool(((t != copy) & ~copy.isnan()).any())


def is_strided(x):
    return isinstance(x, torch.Tensor) and x.layout == torch.strided


def cases(op, form, dtype):
    """Valid batches made from the op's samples, in a seeded random order."""
    if dtype not in op.supported_dtypes("cpu"):
        return
    rng = random.Random(f"{SEED} {op.full_name} {form.__name__} {dtype}")
    torch.default_generator.manual_seed(rng.getrandbits(32))
    samples = op.sample_inputs_func(op, "cpu", dtype, False)  # its wrapper is slow under pytest
    samples = list(itertools.islice(samples, 300 if LONG else 30))
    for sample in rng.choices(samples, k=30 if LONG else 10) if samples else ():
        if dtype == torch.half:  # small values, so that rounding hides no mistake and fakes none
            sample = sample.transform(lambda t: t / 8 if getattr(t, "dtype", 0) == dtype else t)
        leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
        tensors = {i: x for i, x in enumerate(leaves) if isinstance(x, torch.Tensor)}
        if all(is_strided(t) and t.numel() <= LARGEST for t in tensors.values()):
            case = Case(op, sample, form(op, tensors, rng))
            if case.mapped and case.is_valid():
                yield case


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)
def test_matches_the_loop(op):
    for form, (dtype, count) in itertools.product((ragged, dense), TRIALS.items()):
        for case in itertools.islice(cases(op, form, dtype), count):
            try:
                assert_matches_loop(
                    case,
                    *case.mapped.values(),
                    gradients=case.is_differentiable(),
                    fallback="allow",
                    split="allow",
                )
            except Exception as error:
                error.add_note(f"in {case}")
                raise


def test_nearly_all_ops_run_without_the_fallback():
    tried = [case for op in OPS for case in itertools.islice(cases(op, ragged, torch.float32), 1)]
    unbatched = []
    for case in tried:
        try:
            nestvmap.vmap(case, fallback="error", split="error")(*case.mapped.values())
        except (nestvmap.FallbackError, nestvmap.SplitError):
            unbatched.append(case.op.full_name)
    assert len(tried) > 550
    assert len(unbatched) < len(tried) / 10, unbatched
