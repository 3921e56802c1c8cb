"""Torch's own operator samples, made into batches and compared with the loop.

NESTVMAP_LONG=1 tries more samples and dtypes, and NESTVMAP_SEED picks other ones.
"""

import itertools
import os
import random
import warnings
from dataclasses import dataclass

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

import nestvmap
from nestvmap.testing import assert_matches_loop

pytestmark = pytest.mark.filterwarnings("ignore")

DEVICE = torch.get_default_device()
LONG = os.environ.get("NESTVMAP_LONG") == "1"
SEED = os.environ.get("NESTVMAP_SEED", "0")
# How many batches each op gets in each form.
TRIALS = {torch.float32: 1}
if LONG:
    TRIALS = {torch.float32: 5, torch.int64: 1, torch.bool: 1, torch.half: 1, torch.cdouble: 1}
LARGEST = 8000  # elements in an operand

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
# The ops that leave the batch in some case of the default run. Any other op must not.
FALL_BACK = """
    geqrf grid_sampler_2d grid_sampler_3d hash_tensor histogram histogramdd
    index_copy linalg.eigvals linalg.ldl_factor linalg.lstsq linalg.lstsq.grad_oriented
    linalg.lu linalg.lu_factor linalg.lu_factor_ex linalg.matrix_power linalg.matrix_sqrth
    linalg.polar linalg.qr linalg.svd linalg.tensorsolve lu max_pool2d_with_indices_backward
    native_dropout_backward nn.functional.adaptive_avg_pool2d nn.functional.conv1d
    nn.functional.conv2d nn.functional.conv_transpose2d nn.functional.conv_transpose3d
    nn.functional.grid_sample nn.functional.linear_cross_entropy.chunked
    nn.functional.linear_cross_entropy.chunked_none ormqr scatter svd
""".split()  # noqa: SIM905
if torch.__version__ < "2.14":
    FALL_BACK.append("qr")  # since removed from torch
    # For calls that 2.14 refuses: an empty stack of oblong matrices, a pad that crops all away.
    FALL_BACK += ["cholesky", "nn.functional.pad.replicate_negative"]
if torch.__version__ >= "2.15":  # for samples that 2.14 does not have
    FALL_BACK += """
        cholesky_solve nn.functional.interpolate.inter-area nn.functional.linear_cross_entropy
        nn.functional.max_unpool1d nn.functional.max_unpool2d
    """.split()  # noqa: SIM905
SPLIT = """
    signal.windows.bartlett signal.windows.blackman signal.windows.cosine
    signal.windows.gaussian signal.windows.general_cosine signal.windows.general_hamming
    signal.windows.hamming signal.windows.hann signal.windows.kaiser signal.windows.nuttall
""".split()  # noqa: SIM905
# Other releases have other samples, with which a listed op may stay in the batch.
LISTS_ARE_EXACT = torch.__version__.startswith("2.14.") and DEVICE.type == "cpu"


def is_comparable(op):
    private = op.name.startswith(("_", "torch._")) and not op.name.endswith("__")
    reseeds = "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ())
    no_oracle = private or reseeds or op.full_name.startswith(RAW_MEMORY + UNCHECKED)
    return bool(op.supported_dtypes("cpu")) and not no_oracle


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


def sized(leaves, rng):
    """For an op that takes no tensor: a whole number becomes the length of each example."""
    whole = [i for i, x in enumerate(leaves) if isinstance(x, int) and not isinstance(x, bool)]
    if not whole:
        return {}
    n = max(leaves[place := rng.choice(whole)], 2)
    return {place: [torch.zeros(length) for length in (n + 1, n, rng.choice([0, 1]))]}


@dataclass
class Case:
    op: object
    sample: object
    mapped: dict  # batches, by position among the sample's leaves

    def __call__(self, *examples):
        leaves, spec = tree_flatten((self.sample.input, self.sample.args, self.sample.kwargs))
        own = {
            i: x if torch.is_tensor(leaves[i]) else x.shape[0]
            for i, x in zip(self.mapped, examples)
        }
        first, args, kwargs = tree_unflatten([own.get(i, x) for i, x in enumerate(leaves)], spec)
        out = self.op.op(first, *args, **kwargs)
        return tuple(out) if isinstance(out, torch.Size) else out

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
        results = [[torch.tensor(t) if isinstance(t, int) else t for t in row] for row in results]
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
            if tensors or form is dense:
                case = Case(op, sample, form(op, tensors, rng))
            else:
                case = Case(op, sample, sized(tree_leaves((sample.input, sample.args)), rng))
            if case.mapped and case.is_valid():
                yield case


def moved(case):
    """The case on the default device. The CPU tried it first, where no bad index is fatal."""

    def move(x):
        return x.to(DEVICE) if isinstance(x, torch.Tensor) else x

    sample = case.sample.transform(move)
    if "device" in sample.kwargs:
        sample.kwargs["device"] = DEVICE
    return Case(case.op, sample, tree_map(move, case.mapped))


def chosen(op, form, dtype, count):
    found = itertools.islice(cases(op, form, dtype), count)
    if DEVICE.type == "cpu":
        return found
    with torch.device("cpu"):
        found = list(found)
    return [case for case in map(moved, found) if case.is_valid()]


def trials(op):
    """`TRIALS`, where an op that takes no float32 gets a dtype that it does take."""
    supported = op.supported_dtypes("cpu")
    usual = torch.float32, torch.int64, torch.complex64, *sorted(supported, key=str)
    return {**TRIALS, next(d for d in usual if d in supported): TRIALS[torch.float32]}


def compare(case):
    """Compare with the loop. Returns the warnings about leaving the batch."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", nestvmap.PerformanceWarning)
        try:
            assert_matches_loop(case, *case.mapped.values(), gradients=case.is_differentiable())
        except Exception as error:
            error.add_note(f"in {case}")
            raise
    return [f"{w.message} In {case}" for w in caught if w.category is nestvmap.PerformanceWarning]


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)
def test_matches_the_loop(op):
    results = [
        compare(case)
        for form, (dtype, count) in itertools.product((ragged, dense), trials(op).items())
        for case in chosen(op, form, dtype, count)
    ]
    assert results, "no sample of this op gave a valid batch"
    if LONG or SEED != "0":
        return
    for option, listed in (("fallback", FALL_BACK), ("split", SPLIT)):
        left = [text for texts in results for text in texts if f'{option}="allow"' in text]
        if op.full_name not in listed:
            assert not left, f"unlisted {option}: {left[0]}"
        elif LISTS_ARE_EXACT:
            assert left, f"no {option} any more: take the op off the list"


@pytest.mark.skipif(not LISTS_ARE_EXACT, reason="other releases have other ops")
def test_the_listed_ops_exist():
    assert {op.full_name for op in OPS} >= {*FALL_BACK, *SPLIT}
