"""A ragged vmap inside a ragged vmap. The oracle is a Python loop at every level."""

import copy
import dataclasses
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import unruled
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import nestvmap
from nestvmap import Jagged, vmap
from nestvmap.batching import budget, picks

STRICT = {"fallback": "error", "split": "error"}
LENIENT = {"fallback": "allow", "split": "allow"}
W = torch.randn(3, 3, dtype=torch.float64, requires_grad=True)


def rows(*lengths):
    return [torch.randn(n, 3, dtype=torch.float64, requires_grad=True) for n in lengths]


def documents():
    return [rows(4, 7), rows(3), rows(5, 1, 6), rows(2, 2)]


def looped(f, **options):
    """What an inner vmap stands for."""

    def mapped(*batches):
        outs = [f(*items) for items in zip(*batches, strict=True)]
        alike = all(torch.is_tensor(y) and y.shape == outs[0].shape for y in outs)
        return torch.stack(outs) if alike else outs

    return mapped


def tensors_in(x):
    if dataclasses.is_dataclass(x) and not isinstance(x, Jagged):
        x = vars(x)
    if isinstance(x, (list, tuple, dict, Jagged)):
        return [t for y in (x.values() if isinstance(x, dict) else x) for t in tensors_in(y)]
    return [x] if torch.is_tensor(x) else []


def flat(outs):
    return [torch.cat([t.flatten() for t in tensors_in(y)]) for y in outs]


def compare(program, *batches, shared=(), **options):
    """`program(map, *example)` has the same values and gradients with `vmap` as with loops."""
    got = flat(vmap(lambda *xs: program(vmap, *xs), **options)(*batches))
    want = flat(program(looped, *xs) for xs in zip(*batches))
    assert_close(got, want)
    leaves = [t for t in tensors_in([W, batches, shared]) if t.requires_grad]
    if want[0].requires_grad:
        losses = [torch.cat(out).sin().sum() for out in (got, want)]
        assert_close(*[torch.autograd.grad(y, leaves, materialize_grads=True) for y in losses])


def attend(x):
    return ((x @ W).softmax(0) * x).sum(0)


def centre(x):
    return x - x.mean(0)


def maxsim(q, d):
    return (q @ d.T).amax(1).sum()


BATCHED = {
    "pooled": lambda m, q, doc: attend(m(attend)(doc)) * len(doc),
    "closure": lambda m, q, doc: m(lambda d: maxsim(q @ W, d) / len(q) + len(doc))(doc),
    "the outer length": lambda m, q, doc: m(lambda d: (q @ d.T).amax(1))(doc).softmax(1),
    "returned": lambda m, q, doc: m(centre)(doc),
    "mapped again": lambda m, q, doc: m(attend)(m(centre)(doc)),
    "with a tensor": lambda m, q, doc: m(lambda d, w: d * w)(doc, m(attend)(doc)),
    "made inside": lambda m, q, doc: m(attend)([q, q[1:] * 2, W]),
    "dicts made inside": lambda m, q, doc: m(lambda d: attend(d["x"]) * d["k"])(
        [{"x": q, "k": q.shape[0]}, {"x": q.exp(), "k": 7}]
    ),
    "lists made inside": lambda m, q, doc: m(lambda d: m(attend)(d).sum(0))([doc, doc]),
    "its own pairs": lambda m, q, doc: m(lambda a: m(lambda b: maxsim(a, b))(doc))(doc),
    "three levels returned": lambda m, q, doc: m(lambda a: m(lambda b: a @ b.T)(doc))(doc),
    "grad around": lambda m, q, doc: torch.func.grad(
        lambda w, q: m(lambda d: maxsim(q, d @ w))(doc).square().sum(), (0, 1)
    )(W, q)[1],
    "grad inside": lambda m, q, doc: m(lambda d: torch.func.grad(maxsim, 1)(q, d).sum(0))(doc),
    "in a branch": lambda m, q, doc: nestvmap.cond(
        len(doc) > 1, lambda d: m(attend)(d).sum(0), lambda d: q.sum(0), (doc,)
    ),
    "a branch inside": lambda m, q, doc: m(
        lambda d: nestvmap.cond(d.shape[0] > 3, lambda: attend(d), lambda: q.sum(0))
    )(doc),
    "a write to the result": lambda m, q, doc: m(lambda d: d.sum(0))(doc).mul_(2),
    "asked if empty": lambda m, q, doc: m(attend)(doc) if doc and isinstance(doc, list) else q,
}


def unpacked(m, q, doc):
    match doc:
        case [a, b]:
            return m(attend)([b, a])
    return m(attend)(doc)


def measured(m, q, doc):
    def length():
        try:
            return list.__len__(doc)
        except TypeError:
            return -1

    return m(attend)(doc) * length()


DIVIDED = {
    "a swallowed error": measured,
    "a region": lambda m, q, doc: nestvmap.each(m(attend))(doc),
    "a region inside": lambda m, q, doc: m(lambda d: nestvmap.each(maxsim)(q, d))(doc),
    "match": unpacked,
    "comprehension": lambda m, q, doc: torch.stack([attend(d) for d in doc]) + m(attend)(doc),
    "index": lambda m, q, doc: m(attend)(doc) * doc[0].sum(),
    "slice": lambda m, q, doc: m(attend)(doc[-2:]),
    "cat": lambda m, q, doc: m(attend)(doc) * torch.cat(doc).sum(),
    "range": lambda m, q, doc: m(attend)([doc[i] for i in range(len(doc))]),
    "sorted": lambda m, q, doc: m(attend)(sorted(doc, key=len)),
    "copy": lambda m, q, doc: m(attend)(copy.copy(doc)),
    "type": lambda m, q, doc: m(attend)(doc) * (type(doc) is list),
    "inside the inner": lambda m, q, doc: m(lambda d: maxsim(d, doc[-1]))(doc),
    "inner split": lambda m, q, doc: m(lambda d: attend(d) if len(d) > 3 else q.sum(0))(doc),
    "outer split": lambda m, q, doc: m(attend)(doc) if len(q) > 2 else -m(attend)(doc),
    "split after": lambda m, q, doc: (lambda c: m(attend if len(q) > 2 else centre)(c)[0].sum())(
        m(centre)(doc)
    ),
    "inner fallback": lambda m, q, doc: m(lambda d: attend(unruled(d)))(doc),
    "inner loop": lambda m, q, doc: m(lambda d: d.sum() * float(d.detach().cpu().numpy().max()))(
        doc
    ),
    "plain before": lambda m, q, doc: float(q.detach().cpu().numpy().max()) * m(attend)(doc),
    "plain with a size": lambda m, q, doc: (
        lambda n: float(q.detach().cpu().numpy().max()) * m(lambda d: attend(d) * n)(doc)
    )(q.shape[0]),
    "plain after": lambda m, q, doc: (m(centre)(doc), q.detach().cpu().numpy())[0],
    "ragged results used": lambda m, q, doc: sum(y.abs().sum() for y in m(centre)(doc)),
    "checkpoint": lambda m, q, doc: checkpoint(lambda: m(attend)(doc), use_reentrant=False),
    "tree_map": lambda m, q, doc: m(attend)(tree_map_only(torch.Tensor, torch.sin, doc)),
}


@pytest.mark.parametrize("name", BATCHED)
def test_one_pass(name):
    compare(BATCHED[name], rows(2, 6, 1, 3), documents(), **STRICT)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", DIVIDED)
def test_any_other_use_gives_the_loops_answer(name, grad):
    with torch.set_grad_enabled(grad):
        compare(DIVIDED[name], rows(2, 6, 1, 3), documents(), **LENIENT)


@pytest.mark.parametrize("name", ["closure", "mapped again", "its own pairs", "grad around"])
def test_a_small_budget(name, monkeypatch):
    monkeypatch.setattr(budget, "CPU_BYTES", 128)
    compare(BATCHED[name], rows(2, 6, 1, 3), documents(), fallback="error")


def test_lists_of_one_length_and_empty_items():
    compare(BATCHED["pooled"], rows(1, 2), [rows(4, 0), rows(3, 5)], **STRICT)
    compare(BATCHED["pooled"], rows(1, 2), [rows(0), rows(3, 0, 1)], **STRICT)


@dataclasses.dataclass
class Query:
    text: str
    vector: torch.Tensor
    candidates: list
    labels: list


def test_lists_within_objects():
    def program(m, query):
        score = lambda d, k: attend(d["x"]) @ query.vector * k
        return m(score)(query.candidates, query.labels)

    queries = [
        Query(str(i), rows(1)[0][0].detach(), [{"x": x, "id": f"{x}"} for x in doc], labels)
        for i, doc in enumerate(documents())
        for labels in [list(range(1, len(doc) + 1))]
    ]
    compare(program, queries, **STRICT)


def test_three_levels():
    books = [documents(), documents()[:1], documents()[1:]]
    compare(lambda m, book: m(lambda doc: attend(m(attend)(doc)))(book), books, **STRICT)
    compare(lambda m, book: m(m(centre))(book), books, **STRICT)
    compare(lambda m, book: m(m(attend))(m(m(centre))(book)), books, **STRICT)


@pytest.mark.parametrize("chunk_size", [None, 1])
def test_ragged_results_are_a_list_of_batches_that_can_be_mapped(chunk_size):
    docs = documents()
    centred = vmap(vmap(centre), chunk_size=chunk_size)(docs)
    assert type(centred) is list and {type(x) for x in centred} == {Jagged}
    got = vmap(vmap(attend), **STRICT)(centred)
    assert_close(list(got), [looped(attend)(map(centre, doc)) for doc in docs])


def test_assert_matches_loop_compares_ragged_inner_results():
    nestvmap.testing.assert_matches_loop(vmap(centre), documents(), **STRICT)
    f = lambda doc: vmap(lambda x: x + torch.rand(()), randomness="different")(doc)
    with pytest.raises(AssertionError, match="differs from the loop"):
        nestvmap.testing.assert_matches_loop(f, documents()[::2], randomness="different")


def test_results_of_any_kind():
    inner = vmap(lambda d: {"n": len(d), "y": d.sum(0), "none": None, "w": W}, 0, DIMS)
    out = vmap(lambda doc: {**inner(doc), "w": None}, **STRICT)(docs := documents())
    assert out["n"].tolist() == [[len(d) for d in doc] for doc in docs]
    assert_close(list(out["y"]), [torch.stack([d.sum(0) for d in doc], 1) for doc in docs])
    names = vmap(lambda doc: "+".join(vmap(lambda d: f"{len(d)}")(doc)), **LENIENT)(docs)
    assert names == ["4+7", "3", "5+1+6", "2+2"]


DIMS = {"n": 0, "y": 1, "none": 0, "w": None}


def test_a_comprehension_points_to_the_inner_vmap():
    with pytest.warns(nestvmap.PerformanceWarning, match=r"splits.*nestvmap.vmap\(fn\)\(items\)"):
        vmap(lambda doc: sum(d.sum() for d in doc))(documents())


def test_an_empty_inner_list_raises_as_in_the_loop():
    docs = [rows(2), [], rows(1, 3)]
    with pytest.raises(nestvmap.errors.RaggedValueError, match="is empty"):
        vmap(vmap(attend), **STRICT)(docs)
    program = lambda m, doc: m(attend)(doc).sum(0) if doc else W[0]
    compare(program, docs, fallback="error", split="allow")


def test_inner_batches_of_different_sizes_raise():
    with pytest.raises(ValueError, match="batch sizes differ"):
        vmap(vmap(maxsim))(documents(), documents()[::-1])


@pytest.mark.parametrize("plain", [False, True])
def test_writes_and_changes_happen_once(plain):
    docs = [[{"x": x.detach()} for x in doc] for doc in documents()]
    want, seen = copy.deepcopy(docs), []

    def step(item):
        item["n"] = len(item["x"])
        return item["x"].add_(1).sum()

    def f(q, doc):
        if plain:
            q.cpu().numpy()
        doc.append({"x": q.clone()}) if len(q) == 1 else None
        return vmap(step)(doc).sum()

    queries = [q.detach() for q in rows(2, 6, 1, 3)]
    got = vmap(f, **LENIENT)(queries, docs)
    assert_close((list(got), docs), (list(map(f, queries, want)), want))
    vmap(vmap(lambda item: seen.append(len(item["x"]))), **LENIENT)(docs)
    assert seen == [item["n"] for doc in want for item in doc]


@pytest.mark.parametrize("dense", [False, True])
def test_an_inner_function_that_fills_a_cache(dense):
    cache, batch = {}, rows(2, 3, 1) if dense else documents()

    def scaled(x):
        if "scale" not in cache:
            cache["scale"] = torch.tensor(2.0)
        return (x * cache["scale"]).sum()

    for options in (LENIENT, STRICT):
        got = vmap(lambda doc: vmap(scaled)(doc), **options)(batch)
        assert_close(list(got), list(map(looped(scaled), batch)))


def test_a_write_to_an_outer_tensor():
    def program(m, q, doc):
        total = q.sum(0) * 1
        return m(lambda d: total.add_(d.sum(0)).clone())(doc) + total

    with torch.no_grad():
        compare(program, rows(2, 6, 1, 3), documents(), **LENIENT)


def test_results_that_are_stored():
    items, kept = [{"doc": doc} for doc in documents()], []
    vmap(lambda item: item.update(centred=vmap(centre)(item["doc"])), **STRICT)(items)
    assert_close(
        *[flat(x["centred"] for x in items), flat(looped(centre)(x["doc"]) for x in items)]
    )
    vmap(lambda x: kept.append((x["doc"], vmap(centre)(x["doc"]))), **LENIENT)(items)
    assert all(doc is x["doc"] for (doc, _), x in zip(kept, items, strict=True))
    assert_close(flat(y for _, y in kept), flat(x["centred"] for x in items))


def test_randomness():
    def draws(outer, inner):
        draw = vmap(lambda d: torch.rand(()), randomness=inner)
        return vmap(draw, randomness=outer, fallback="allow")([rows(1, 2), rows(3, 1, 2)]).tolist()

    assert len({x for row in draws("different", "different") for x in row}) == 5
    assert len({x for row in draws("same", "same") for x in row}) == 1
    (a, b), (c, d, e) = draws("different", "same")
    assert a == b != c == d == e
    (a, b), (c, d, e) = draws("same", "different")
    assert a == c != b == d != e
    for options in (("error", "different"), ("different", "error")):
        with pytest.raises(nestvmap.NestvmapError, match="draws random"):
            draws(*options)


def test_a_branch_on_inner_draws_is_fair():
    def f(doc):
        if vmap(lambda d: torch.rand(()), randomness="different")(doc)[0] < 0.5:
            return 0.0
        return float(doc[0].detach().cpu().numpy().size > 0)

    docs = [rows(*range(1, 2 + i % 2)) for i in range(200)]
    assert 0.38 < vmap(f, randomness="different", **LENIENT)(docs).mean() < 0.62


def test_policies_and_explain_cover_both_levels():
    branch = lambda d: attend(d) if len(d) > 3 else unruled(d).sum(0)
    report = nestvmap.explain(lambda doc: vmap(branch)(doc))(documents())
    assert (report.passes, len(report.splits), len(report.fallbacks)) == (1, 1, 1)
    assert any("softmax" in event.what for event in report.rules)
    for outer, inner in (({"split": "error"}, {}), ({}, {"split": "error"})):
        with pytest.raises(nestvmap.SplitError):
            vmap(vmap(branch, **inner), **outer)(documents())


def test_an_inner_chunk_size():
    report = nestvmap.explain(vmap(lambda d: d.sum(), chunk_size=3))(documents())
    assert [event.count for event in report.rules] == [3]


PAIRS = {
    "maxsim": maxsim,
    "the other way": lambda q, d: (d @ q.T).amax(1).mean(),
    "whole matrix": lambda q, d: q @ d.T,
    "scaled": lambda q, d: (q @ d.mT / 2).logsumexp(-1).sum() + (q @ d.t()).max(0).values.sum(),
    "einsum": lambda q, d: torch.einsum("ik,jk->ji", q, d).softmax(0),
    "linear": lambda q, d: F.linear(q, d).sum(1),
    "normalised": lambda q, d: maxsim(F.normalize(q, dim=-1), F.normalize(d @ W, dim=-1)),
    "a vector": lambda q, d: (d @ q.mean(0)).max(),
    "two vectors": lambda q, d: q.mean(0) @ d.mean(0),
    "fixed rows": lambda q, d: (q.T @ q) @ d.T,
    "joined": lambda q, d: attend(torch.cat([q, d])),
    "distance": lambda q, d: torch.cdist(q, d).amin(1).mean(),
    "one side": lambda q, d: attend(d),
    "a write": lambda q, d: (lambda y: (y.T, y.add_(q.sum()))[0].sum(1))(d * 2),
    "a branch": lambda q, d: nestvmap.cond(len(d) > len(q), maxsim, lambda q, d: q.sum(), (q, d)),
}


@pytest.mark.parametrize("room", [None, 256])
@pytest.mark.parametrize("name", PAIRS)
def test_all_pairs(name, room, monkeypatch):
    monkeypatch.setattr(budget, "CPU_BYTES", room or budget.CPU_BYTES)
    docs = rows(5, 1, 7, 2, 3)
    program = lambda m, q: m(lambda d: PAIRS[name](q, d))(docs)
    compare(
        program, rows(2, 3, 1, 6), shared=docs, fallback="error", split="warn" if room else "error"
    )


@pytest.mark.parametrize(
    ("name", "autocast"), [(name, False) for name in list(PAIRS)[:10]] + [("whole matrix", True)]
)
def test_all_pairs_do_not_copy_the_sides(name, autocast, monkeypatch):
    queries, docs = ([x.float() for x in xs] for xs in (rows(2, 3, 1, 6), rows(5, 1, 7, 2, 3)))
    score = lambda q, d: (
        PAIRS[name](q, d) if name != "normalised" else maxsim(q.exp(), d / d.norm())
    )
    monkeypatch.setattr(picks.Pick, "gather", lambda pick: pytest.fail("a side is copied"))
    with torch.autocast("cpu", torch.bfloat16, autocast):
        got = vmap(lambda q: vmap(partial(score, q))(docs), **STRICT)(queries)
        assert_close(flat(got), flat(looped(partial(score, q))(docs) for q in queries))


def test_all_pairs_of_a_jagged_and_of_dicts():
    queries, docs = rows(2, 3, 1), rows(5, 1, 7)
    want = torch.stack([looped(partial(maxsim, q))(docs) for q in queries])
    packed, records = nestvmap.jagged(docs), [{"x": d, "name": str(i)} for i, d in enumerate(docs)]
    assert_close(vmap(lambda q: vmap(maxsim, (None, 0))(q, packed), **STRICT)(queries), want)
    assert_close(
        vmap(lambda q: vmap(lambda d: maxsim(q, d["x"]))(records), **STRICT)(queries), want
    )


def test_a_pair_that_goes_another_way_leaves_no_nan():
    docs = [*rows(2, 3), torch.full((4, 3), torch.nan, dtype=torch.float64), rows(1)[0]]

    def score(q, d):
        return maxsim(q, d.abs().sqrt()) if len(q) == 1 or len(d) != 4 else q.sum()

    queries = rows(2, 1, 3)
    got = vmap(lambda q: vmap(lambda d: score(q, d))(docs), **LENIENT)(queries)
    want = [looped(partial(score, q))(docs) for q in queries]
    grads = [torch.autograd.grad(y[0].sum() + y[2].sum(), queries[::2]) for y in (got, want)]
    assert_close(*grads)


def test_autograd_grad_by_one_side():
    def score(q, d):
        return torch.autograd.grad((q * 2).sin().sum() + maxsim(q, d), q)[0].sum(0)

    docs = rows(5, 1, 7)
    compare(lambda m, q: m(lambda d: score(q, d).detach())(docs), rows(2, 3), **LENIENT)


def test_a_ragged_vmap_inside_torchs_dense_one_says_what_to_do():
    with pytest.raises(nestvmap.MultiLevelError, match=r"dense.*list\(batch\)"):
        torch.func.vmap(lambda w: vmap(lambda x: (x * w).sum())([W, W[1:]]))(W)


def test_a_list_that_is_no_batch_is_returned():
    docs = [["a", "bc"], ["d"], ["ef", "g"]]
    with pytest.raises(nestvmap.RaggedShapeError, match="differ in structure"):
        vmap(vmap(lambda word: word * 2), **LENIENT)(docs)
    assert vmap(vmap(lambda word: word * 2), **LENIENT)(docs[::2]) == [
        ["aa", "efef"],
        ["bcbc", "gg"],
    ]
    with pytest.raises(nestvmap.RaggedShapeError, match="differ in structure"):
        vmap(lambda doc: (vmap(torch.sum)(doc), doc), **LENIENT)(documents())


def test_inner_results_of_which_only_some_require_grad():
    def f(doc):
        return vmap(lambda x: x.sum().detach() if len(doc) > 1 else x.sum())(doc).requires_grad

    assert vmap(f, **LENIENT)(documents()).tolist() == [False, True, False, False]
