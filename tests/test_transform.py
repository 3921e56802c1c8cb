"""Arguments, results, options and bad input."""

import collections
import copy
import pickle
import warnings

import pytest
import torch
from support import LENGTHS, NON_EMPTY, OTHER, Probe, batch, check, unruled
from torch.testing import assert_close

import nestvmap
from nestvmap import Jagged, RaggedShapeError, vmap

Pair = collections.namedtuple("Pair", "a b")


def test_ragged_dense_and_shared_arguments():
    def f(x, scale, shift, *, power):
        return {"y": (x * scale + shift) ** power, "both": Pair(x.sum(), [scale])}

    xs, scale, shift = batch(LENGTHS, 3), torch.randn(3, 7), torch.randn(3)
    out = vmap(f, (0, 1, None))(xs, scale, shift, power=2)
    want = [f(x, s, shift, power=2) for x, s in zip(xs, scale.T)]
    assert_close(list(out["y"]), [row["y"] for row in want])
    assert_close(out["both"].b[0], scale.T)


def test_containers_of_batches_with_their_own_in_dims():
    f = lambda d: d["x"] * d["w"] + d["t"][0].sum() + d["t"][1]
    data = {"x": batch(LENGTHS, 3), "w": torch.randn(3), "t": (batch(OTHER), torch.randn(3, 7))}
    check(f, data, in_dims=({"w": None, "x": 0, "t": (0, 1)},))


def test_list_of_dicts_with_numbers():
    rows = [
        {"x": x, "k": i, "rate": i / 4, "on": True, "name": "same", "more": (x * 2, None)}
        for i, x in enumerate(batch(LENGTHS, 2))
    ]
    check(lambda r: (r["x"] * r["rate"] + r["on"], r["more"][0][: r["k"]], r["k"] + 1), rows)


def test_items_of_different_structure_are_grouped():
    rows = [{"x": x} | ({"y": x + 1} if i % 2 else {}) for i, x in enumerate(batch(LENGTHS, 2))]
    f = lambda row, op: getattr(torch, op)(row["x"] * row.get("y", 3))
    names = ["sin", "cos", "sin", "sin", "exp", "cos", "sin"]
    check(f, rows, names, split="allow")
    with pytest.raises(nestvmap.SplitError, match="`row`"):
        vmap(f, split="error")(rows, names)


def test_items_of_a_tensor_subclass_keep_their_class():
    class Metres(torch.Tensor):
        pass

    items = [torch.ones(2), torch.ones(3).as_subclass(Metres), torch.ones(1)]
    out = vmap(lambda x: isinstance(x, Metres), split="allow")(items)
    assert out.tolist() == [False, True, False]


def test_bools_and_static_fields_are_grouped():
    assert vmap(lambda on: on is True, split="allow")([True, False]).tolist() == [True, False]
    rows = [collections.defaultdict(int, a=1), collections.defaultdict(lambda: 5, a=2)]
    assert vmap(lambda row: row["z"], split="allow")(rows).tolist() == [0, 5]


def test_a_nested_result_combines_with_its_input_after_chunking():
    nested = torch.nested.nested_tensor(batch(NON_EMPTY, 3), layout=torch.jagged)
    assert_close((vmap(torch.neg, chunk_size=2)(nested) + nested).values(), nested.values() * 0)


def test_ints_and_floats_in_one_list_keep_their_types():
    out = vmap(lambda k: isinstance(k, int), split="allow")([1, 2.5, 3, 4.0])
    assert out.tolist() == [True, False, True, False]


def test_numbers_sizes_and_none_as_results():
    out = vmap(lambda x: (x.shape, x.shape[0] / 2, x.shape[0] > 2, 3, None))(batch((1, 4), 2))
    assert_close(out[0], (torch.tensor([1, 4]), torch.tensor([2, 2])))
    assert_close(
        out[1:4], (torch.tensor([0.5, 2]), torch.tensor([False, True]), torch.tensor([3, 3]))
    )
    assert out[4] is None


def test_out_dims():
    xs, w = batch(LENGTHS, 3), torch.randn(2)
    total, shared, rows = vmap(lambda x: (x.sum(0), w, x), out_dims=(-1, None, 0))(xs)
    assert_close(total, torch.stack([x.sum(0) for x in xs], 1))
    assert shared is w
    assert isinstance(rows, Jagged)


@pytest.mark.parametrize("lengths", [(4,), (4, 4, 4)])
@pytest.mark.parametrize("chunk_size", [None, 1])
def test_declared_ragged_dims_stay_ragged(lengths, chunk_size):
    f = lambda x: (x * 2, x.T, x[1:], x @ x.T, unruled(x), x.sum(0))
    xs = batch(lengths, 4)
    *ragged, total = vmap(f, chunk_size=chunk_size, fallback="allow")(nestvmap.jagged(xs))
    assert [j.ragged_dims for j in ragged] == [(1,), (2,), (1,), (1, 2), (1,)]
    assert all(type(y) is torch.Tensor for y in (total, *vmap(f, fallback="allow")(xs)))


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_in_nested_out(layout):
    xs = batch(NON_EMPTY, 3)
    out, total = vmap(lambda x: (x * 2, x.sum(0)))(torch.nested.nested_tensor(xs, layout=layout))
    assert out.is_nested and out.layout == layout and not total.is_nested
    assert_close(list(out.unbind()), [x * 2 for x in xs])


@pytest.mark.parametrize("chunk_size", [1, 3, 100])
def test_chunks(chunk_size):
    def f(x, y):
        return x.softmax(0) * y, x.sum()

    xs, ys = batch(LENGTHS, 2), torch.randn(7, 2)
    assert nestvmap.explain(f, chunk_size=chunk_size)(xs, ys).passes == -(-7 // chunk_size)
    check(f, xs, ys, chunk_size=chunk_size)


def test_results_do_not_share_memory_that_the_loops_would_not():
    xs, w = torch.randn(3, 2), torch.randn(2)
    before = xs.clone(), w.clone()
    for out in vmap(
        lambda x: (x.clone(), torch.cat([x]), x.repeat(1), w, torch.broadcast_tensors(w, x)[0])
    )(xs):
        out[0].zero_()
        assert out[1].all()
    assert_close((xs, w), before)


BAD_CALLS = [
    (lambda f: f(batch((1, 2), 2), batch((1, 2, 3))), RaggedShapeError, "`x` has 2 .* `y` has 3"),
    (lambda f: f([], []), RaggedShapeError, "`x` is empty"),
    (lambda f: f([torch.ones(2), torch.ones(2, 3)], [1, 2]), RaggedShapeError, r"x.*1.*\(2, 3\)"),
    (lambda f: f([1, 2], [torch.ones(2), torch.ones(3).long()]), RaggedShapeError, "y.*int64"),
    (lambda f: f([1, 2], [torch.ones(2), torch.ones(3, device="meta")]), RaggedShapeError, "meta"),
    (lambda f: f(batch((1, 2)), 3), ValueError, "`y` is mapped, but a int"),
    (lambda f: f(batch((1, 2)), torch.tensor(1.0)), ValueError, r"`y`, which has shape \(\)"),
    (lambda f: f(x=batch((1, 2))), ValueError, "no argument is mapped"),
    (
        lambda f: f(batch((3, 5, 2), 4), batch((3, 7, 2), 4)),
        RaggedShapeError,
        r"add cannot take \(5, 4\) with \(7, 4\) in example 1 of 3, where `x` has shape \(5, 4\)",
    ),
]


@pytest.mark.parametrize("policy", ["warn", "error"])
@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_bad_arguments(call, error, message, policy):
    with pytest.raises(error, match=message):
        call(vmap(lambda x, y=0: x + y, fallback=policy, split=policy))


@pytest.mark.parametrize(
    ("f", "options", "error", "message"),
    [
        (lambda x: x, {"in_dims": 1}, ValueError, "in_dim is 1 for `x`"),
        (lambda x: x, {"in_dims": (0, 0)}, ValueError, "in_dims has 2 entries"),
        (lambda x: x, {"out_dims": 1}, ValueError, "out_dim is 1 .* ragged"),
        (lambda x: x.sum(), {"out_dims": 1}, IndexError, "out_dim is 1"),
        (lambda x: x.sum(), {"out_dims": None}, ValueError, "differs between examples"),
        (lambda x: (x, x), {"out_dims": (0, 0, 0)}, ValueError, "out_dims has"),
        (lambda x: {1}, {}, ValueError, "is a set"),
        (lambda x: x, {"fallback": "never"}, ValueError, "fallback must be"),
        (lambda x: x, {"chunk_size": 0}, ValueError, "chunk_size"),
        (lambda x: x, {"batch_norm": "all"}, ValueError, "batch_norm must be"),
        (lambda x: x if len(x) > 2 else x[0], {}, RaggedShapeError, "rank or dtype.*example 1"),
        (lambda x: x if len(x) > 2 else x.long(), {}, RaggedShapeError, "rank or dtype"),
        (lambda x: x if len(x) > 2 else None, {}, RaggedShapeError, "structure"),
        (lambda x: {len(x): x}, {}, RaggedShapeError, "structure"),
        (lambda x: x[2], {}, IndexError, "example 0"),
        (lambda x: x.size(5), {}, IndexError, r"\[-2, 1\]"),
    ],
)
def test_bad_options_and_results(f, options, error, message):
    with pytest.raises(error, match=message):
        vmap(f, **{"split": "allow", **options})(batch((2, 3), 4))


def test_values_that_outlive_their_call():
    kept = Probe()

    def f(x):
        total = torch.zeros(2)
        total += x.sum(0)
        kept([x, x.shape[0], total, torch.ones(2)])
        return x

    xs = batch(LENGTHS, 2)
    vmap(f)(xs)
    [(x, n, total, shared)] = kept.seen
    uses = [
        lambda: x + 1, lambda: x.shape, lambda: torch.cat([x]), lambda: total * 2, lambda: n + 1,
        lambda: int(n), lambda: torch.ones(1) * n, lambda: torch.zeros(n), lambda: vmap(abs)([x]),
        lambda: vmap(lambda y: y + x)(xs), lambda: vmap(lambda y: y * n)(xs),
    ]  # fmt: skip
    for use in uses:
        with pytest.raises(nestvmap.NestvmapError, match="had returned"):
            use()
    assert type(shared) is torch.Tensor and shared.add_(1).tolist() == [2, 2]


def test_an_exception_keeps_its_type_and_names_the_example():
    class Mine(Exception):
        pass

    def f(x):
        if x.shape[0] == 4:
            raise Mine("no")
        return x

    with pytest.raises(Mine) as caught:
        vmap(f, fallback="error", split="allow")(batch(LENGTHS, 2))
    assert "example 3 of 7" in caught.value.__notes__[0]
    assert torch._C._len_torch_function_stack() == 0
    assert type(torch.zeros(2).add_(1)) is torch.Tensor


def test_each_line_warns_once():
    def f(x):
        for _ in range(3):
            y = unruled(x)
        return y if x.shape[0] > 3 else -y

    g, line = vmap(f), f.__code__.co_firstlineno
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        g(batch(NON_EMPTY))
        g(batch(OTHER))
    assert [(w.category, w.filename, w.lineno - line) for w in caught] == [
        (nestvmap.PerformanceWarning, __file__, 2),
        (nestvmap.PerformanceWarning, __file__, 3),
    ]
    assert "unruled" in str(caught[0].message) and "each group" in str(caught[1].message)


class Owner(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 3)
        self.of_module, self.of_method = vmap(self.layer), vmap(self.one, split="error")

    def one(self, x):
        return self.layer(x)

    @vmap(randomness="different")
    def decorated(self, x):
        return self.layer(x)

    @vmap(in_dims=(0, None))
    def without_self(self, x, k=1):
        return self.layer(x) * k

    @vmap(in_dims=(None, 0))
    def with_self(self, x):
        return self.layer(x)

    @vmap
    def __private(self, x):
        return self.layer(x)

    def forward(self, xs):
        whole = self.of_module, self.of_method, self.decorated, self.with_self, self.__private
        return [*(f(xs) for f in whole), self.without_self(xs, 1)]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_the_owner_uses_its_own_weights(duplicate):
    owner, xs = Owner(), batch(LENGTHS, 2)
    twin, alone = duplicate(owner), duplicate(owner.of_method)
    torch.nn.init.normal_(twin.layer.weight)
    for out in twin(xs):
        assert_close(list(out), [twin.layer(x) for x in xs])
    assert_close(list(alone(xs)), [owner.layer(x) for x in xs])
    assert list(twin.state_dict()) == ["layer.weight", "layer.bias"]


def test_stored_and_decorated_functions_compile():
    torch.compiler.reset()
    owner, xs = Owner(), nestvmap.jagged(batch(NON_EMPTY, 2))
    for out in torch.compile(owner, fullgraph=True, backend="eager")(xs):
        assert_close(out.values(), owner.layer(xs.values()))
