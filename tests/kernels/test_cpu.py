"""What only large calls on the CPU reach: buckets, long sums, threads and forks."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import nestvmap
from nestvmap import kernels
from nestvmap.errors import NestvmapError
from nestvmap.kernels import backend as selection
from nestvmap.kernels import reference, thresholds
from tests.kernels import cases
from tests.kernels.cases import CPU_BACKENDS, SHAPED, SMALL, Batch, assert_near, check

fast_backend = pytest.mark.parametrize("backend", CPU_BACKENDS[1:], indirect=True)
every_shape = pytest.mark.parametrize("case", SHAPED.values(), ids=SHAPED)


def long_tailed(seed):
    lengths = 6 * torch.randn(30, generator=torch.Generator().manual_seed(seed)).exp()
    return [*lengths.long().tolist(), 0, 130]


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@fast_backend
@every_shape
def test_many_buckets(case, backend, monkeypatch):
    monkeypatch.setattr(thresholds.CPU, "own_bucket_elements", 1 << 10)
    monkeypatch.setattr(thresholds.CPU, "bucket_elements", 1 << 11)
    monkeypatch.setattr(thresholds.CPU, "one_bucket_elements", 1 << 12)
    check(case, Batch(long_tailed(0), long_tailed(1)), torch.float32)


@fast_backend
@every_shape
def test_a_few_long_examples(case, backend):
    short = "y" in [shape[0] for shape in case.shapes]
    check(case, Batch([140, 100] if short else [9000, 12000]), torch.float32)


@fast_backend
def test_many_tiny_wide_examples(backend):
    for case in cases.pair_cases(1, 20).values():
        check(case, Batch([2, 3, 0, 1] * 10, [3, 1, 2, 2] * 10), torch.float32)


def test_long_sums_keep_their_digits(backend):
    x, offsets = torch.rand(400_000) + 100, torch.tensor([0] * 40 + [400_000])
    exact = x.double()
    close = lambda a, b: torch.testing.assert_close(a[-1].double(), b, rtol=2e-7, atol=0)
    close(kernels.segment_sum(x, offsets), exact.sum())
    close(kernels.segment_cumsum(x, offsets), exact.sum())
    close(kernels.segment_logsumexp(x, offsets), exact.logsumexp(0))
    columns = x[:, None, None], torch.ones(len(x), 1, 2)
    close(kernels.segment_outer(*columns, offsets).flatten(), exact.sum())


def test_softmax_is_accurate_down_to_the_smallest_weights(backend):
    x = torch.stack([torch.zeros(2000), torch.linspace(-110, 0, 2000)], 1)
    actual = kernels.segment_softmax(x.flatten(), torch.arange(0, 4001, 2))
    expected = x.double().softmax(1).float().flatten()
    torch.testing.assert_close(actual, expected, rtol=5e-7, atol=2e-45)


@fast_backend
@pytest.mark.parametrize("heads", [1, 2])
def test_a_shared_matrix_is_never_copied(backend, heads):
    count = 1 << 20  # copies of this many would take over 256 GiB
    offsets = torch.arange(count + 1).clamp(max=3)
    x, w = torch.randn(3, heads, 256), torch.randn(heads, 256, 256)
    actual = kernels.segment_matmul(x, w.expand(count, -1, -1, -1), offsets)
    assert_near(actual, torch.einsum("thk,hkn->thn", x.double(), w.double()))


def large_results():
    batch = Batch(long_tailed(0))
    chosen = [SHAPED[name] for name in ("softmax-3x7", "distance-1x3", "attention-causal_grouped")]
    with kernels.use_backend("numba"):
        return [case.kernel(batch, *case.operands(batch, torch.float32)) for case in chosen]


def test_results_do_not_depend_on_threads_or_concurrent_callers(three_threads):
    pytest.importorskip("numba")
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: large_results(), range(8)))
    torch.set_num_threads(1)
    torch.testing.assert_close(results, [large_results()] * 8, rtol=0, atol=0)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_workers(three_threads):
    pytest.importorskip("numba")
    expected = large_results()
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 120}
    loader = torch.utils.data.DataLoader([0], collate_fn=lambda _: large_results(), **options)
    torch.testing.assert_close(list(loader), [expected], rtol=0, atol=0)


def test_the_forced_backend_governs_a_later_backward_pass(monkeypatch):
    calls, original = [], reference.segment_broadcast
    monkeypatch.setattr(reference, "segment_broadcast", lambda *a: calls.append(1) or original(*a))
    x, offsets = torch.randn(5, requires_grad=True), torch.tensor([0, 2, 5])
    kernels.segment_sum(x, offsets).sum().backward()
    assert not calls
    with kernels.use_backend("reference"):
        out = kernels.segment_sum(x, offsets)
    out.sum().backward()
    assert calls == [1]
    assert selection.forced.get() is None


@pytest.mark.skipif(not selection._AVX, reason="Numba is not chosen on this processor")
def test_a_back_end_that_cannot_run_hands_over_with_one_warning(monkeypatch):
    segment = pytest.importorskip("nestvmap.kernels.on_numba.segment")
    monkeypatch.setattr(selection, "_broken", {})
    monkeypatch.setattr(segment, "launch", lambda *args: 1 / 0)
    x, offsets = torch.randn(1 << 14), torch.tensor([0, 1 << 14])
    with pytest.warns(RuntimeWarning, match="numba kernels cannot run .division") as caught:
        for _ in range(2):
            torch.testing.assert_close(kernels.segment_softmax(x, offsets), x.softmax(0))
    assert len(caught) == 1
    assert selection.working("numba", "segment_logsumexp")
    assert not selection.working("numba", "segment_softmax")
    with kernels.use_backend("numba"), pytest.raises(ZeroDivisionError):
        kernels.segment_softmax(x, offsets)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_failure_in_a_thread_reaches_the_caller(three_threads):
    team = pytest.importorskip("nestvmap.kernels.on_numba.team")

    def failing(queue, offsets):
        if queue.any():
            raise MemoryError

    with pytest.raises(MemoryError):
        team.launch(failing, torch.arange(1000))


def test_an_unknown_backend_is_refused():
    with pytest.raises(NestvmapError, match="reference, torch"), kernels.use_backend("cuda"):
        pass


@pytest.mark.parametrize("name", ["numba", "triton"])
def test_every_op_has_a_kernel(name):
    pytest.importorskip(name)
    ops = {op for op in dir(torch.ops.nestvmap) if hasattr(reference, op) and op[0] != "_"}
    left_to_torch = (
        {"to_padded", "from_padded"} if name == "numba" else {"pair_compose", "segment_flip"}
    )
    assert len(ops) == 28
    assert {op for op in ops if not hasattr(selection._load(name), op)} == left_to_torch


def test_inference_mode():
    batch = Batch([2, 3])
    with torch.inference_mode():
        for case in SMALL.values():
            operands = case.operands(batch, torch.float32)
            assert_near(case.kernel(batch, *operands), case.loop(batch, *operands))


def test_small_calls_import_no_compiler_and_large_ones_need_none():
    script = """if True:
        import sys
        import torch
        from nestvmap import kernels
        x = torch.ones(1 << 16, requires_grad=True)
        kernels.segment_softmax(x[:4], torch.tensor([0, 4])).sum().backward()
        assert not {"numba", "triton", "torch._dynamo"} & set(sys.modules)
        sys.modules["numba"] = sys.modules["triton"] = None
        assert kernels.segment_sum(x, torch.arange(0, len(x) + 1, 4)).eq(4).all()
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_row_dots_through_the_sparse_product(recwarn):
    lengths = torch.tensor([0, 900, 1, 300, 0])
    offsets = torch.cat([lengths[:1], lengths.cumsum(0)])
    x, w = torch.randn(1201, 1, 128)[..., ::2], torch.randn(5, 1, 64, 1)
    x[900], w[0] = torch.nan, torch.inf
    with kernels.use_backend("torch"):
        got = kernels.segment_matmul(x, w, offsets)
    want = torch.cat([rows @ v[0] for rows, v in zip(x.split(lengths.tolist()), w)])
    torch.testing.assert_close(got, want, equal_nan=True, rtol=1e-4, atol=1e-4)
    assert not recwarn


@pytest.mark.parametrize("forward", CPU_BACKENDS)
def test_any_attention_backward_can_follow_any_forward(forward, backend):
    q, k, v, grad = torch.randn(4, 300, 2, 9)
    q_offsets, k_offsets = torch.tensor([0, 5, 5, 25, 300]), torch.tensor([0, 0, 7, 30, 300])
    options = q_offsets, k_offsets, None, 0.5, True, 0.0, None, None
    with kernels.use_backend(forward):
        saved = torch.ops.nestvmap.attention(q, k, v, None, None, *options)
    got = torch.ops.nestvmap.attention_backward(grad, q, k, v, None, None, *saved, *options, False)
    exact = [x.double() for x in (grad, q, k, v)]
    for a, b in zip(
        got[:3], reference.attention_backward(*exact, None, None, *saved, *options, False)
    ):
        assert_near(a, b)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths", [(600, 0, 1, 40), (300, 250, 250, 250)])
def test_attention_on_either_side_of_the_change_of_back_end(lengths, causal):
    def f(x):
        return torch.nn.functional.scaled_dot_product_attention(*x.unbind(1), is_causal=causal)

    xs = [torch.randn(2, 3, n, 16, requires_grad=True) for n in lengths]
    nestvmap.testing.assert_matches_loop(f, xs)


@pytest.mark.parametrize("poison", [None, torch.nan, torch.inf, -1e30])
@pytest.mark.parametrize(
    ("causal", "biased"), [(False, False), (True, False), (False, True), (True, True)]
)
def test_a_few_tiny_examples_attend_in_one_call_and_never_meet(poison, causal, biased):
    ns, ms = [2, 1, 4], [3, 2, 4]
    q, (k, v) = torch.randn(7, 4, 8), torch.randn(2, 9, 2, 8)
    bias = torch.randn(24, 4) if biased else None
    if poison is not None:
        k[3], v[4] = poison, poison
    offsets = [torch.tensor([0, *lengths]).cumsum(0) for lengths in (ns, ms)]
    results = []
    for name in ("torch", "reference"):
        with kernels.use_backend(name):
            out = kernels.attention(q, k, v, *offsets, scale=0.3, causal=causal, bias=bias)
        results.append(out[[0, 1, 3, 4, 5, 6]])
    torch.testing.assert_close(*results)


def test_a_gram_matrix_is_mirrored_from_its_lower_half():
    lengths = torch.tensor([70, 0, 1, 16, 17, 300])
    offsets, pairs = (torch.constant_pad_nd(n.cumsum(0), (1, 0)) for n in (lengths, lengths**2))
    x = torch.randn(int(offsets[-1]), 1, 21)
    with kernels.use_backend("numba"):
        got = kernels.pair_product(x, x, offsets, offsets, pairs, int(pairs[-1]))
    want = [(rows @ rows.T).flatten() for rows in x[:, 0].split(lengths.tolist())]
    torch.testing.assert_close(got[:, 0], torch.cat(want))
