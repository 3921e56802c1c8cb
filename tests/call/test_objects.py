"""Objects as examples and as results, and fields that no tensor can stand for."""

import collections
import copy
import dataclasses
import datetime
import decimal
import json
import pickle
import types

import numpy as np
import pyarrow
import pytest
import tensordict
import torch
import transformers
from support import LENGTHS, NON_EMPTY, batch, check
from torch.testing import assert_close
from torch.utils import _pytree as pytree
from torch_geometric.data import Data, HeteroData

import nestvmap
from nestvmap import Jagged, vmap

STRICT = {"fallback": "error", "split": "error"}
Named = collections.namedtuple("Named", "x text")


@dataclasses.dataclass
class Item:
    x: torch.Tensor
    text: object = None


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    text: object = None


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


def encoding(**items):
    return transformers.BatchEncoding(items)


BY_KEY = [dict, collections.OrderedDict, collections.UserDict, encoding, Attributes, Data]
BY_NAME = [Item, Frozen, Named, types.SimpleNamespace, encoding, Attributes, Data]
READS = [(kind, lambda item, key: item[key]) for kind in BY_KEY]
READS += [(kind, getattr) for kind in BY_NAME]
READS += [(lambda x, text: (x, text), lambda item, key: item[key == "text"])]
TEXTS = ["a", "bb", "a", True, ["c"], 2**70, "bb"]


@pytest.mark.parametrize(("kind", "get"), READS)
def test_a_field_splits_only_if_it_is_read(kind, get):
    items = [kind(x=x, text=text) for x, text in zip(batch(LENGTHS, 2), TEXTS)]
    if kind is not Attributes:  # the oracle's deepcopy would part its items from its attributes
        check(lambda item: get(item, "x").sin() * isinstance(item, type(items[0])), items)
    assert vmap(lambda item: get(item, "x").shape[0], **STRICT)(items).tolist() == list(LENGTHS)

    def f(item):
        text = get(item, "text")
        return get(item, "x").sum(0), f"{type(text)} {text} {text is True}"

    report = nestvmap.explain(f)(items)
    assert report.passes == 5 and not report.fallbacks
    assert_close(list(report.result[0]), [f(item)[0] for item in items])
    assert report.result[1] == [f(item)[1] for item in items]


@pytest.mark.parametrize(
    "use",
    [
        lambda d: d.get("text"), lambda d: d.pop("text"), lambda d: d.popitem()[1], json.dumps,
        lambda d: dict(d)["text"], lambda d: {**d}["text"], lambda d: (d | {})["text"], repr,
        lambda d: ({} | d)["text"], lambda d: "{text}".format(**d), lambda d: d.copy()["text"],
        lambda d: copy.deepcopy(d)["text"], lambda d: pickle.loads(pickle.dumps(d))["text"],
        lambda d: "".join(d.values()), lambda d: str(d == {"text": "a"}), lambda d: d,
        lambda d: pytree.tree_map(str.upper, d)["text"], lambda d: next(reversed(d.items()))[1],
    ],
)  # fmt: skip
def test_every_way_into_a_dict(use):
    texts = ["a", "b", "a"]
    got = vmap(use, split="allow", fallback="error")([{"text": text} for text in texts])
    want = [use({"text": text}) for text in texts]
    assert got == ({"text": texts} if isinstance(got, dict) else want)


@pytest.mark.parametrize(
    "use",
    [
        lambda item: vars(item)["text"], lambda item: dataclasses.replace(item, x=0).text,
        lambda item: copy.copy(item).text, lambda item: dataclasses.astuple(item)[1],
    ],
)  # fmt: skip
def test_every_way_into_an_object(use):
    items = [Item(x, text) for x, text in zip(batch((1, 2, 3)), "aba")]
    assert vmap(use, split="allow", fallback="allow")(items) == list("aba")


def test_an_array_in_a_field_is_written_once():
    def f(item):
        item["a"] *= 2
        return torch.utils.checkpoint.checkpoint(torch.sin, item["x"], use_reentrant=True)

    items = [{"x": x.requires_grad_(), "a": np.ones(2)} for x in batch((1, 2))]
    vmap(f, split="allow", fallback="allow")(items)
    assert [item["a"].tolist() for item in items] == [[2, 2], [2, 2]]


def test_changes_to_an_object_reach_the_caller():
    def f(item):
        item.x = item.x + 1
        return item.x

    xs = batch((1, 2))
    items = [Item(x) for x in xs]
    vmap(f, **STRICT)(items)
    assert_close([item.x for item in items], [x + 1 for x in xs])
    check(lambda item: item.x.mul_(2), items, gradients=False)


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    weight: int = dataclasses.field(compare=False)


class Plain:
    def __init__(self):
        self.calls = 0


ZONES = [datetime.timezone(datetime.timedelta(hours=h)) for h in (0, 1)]


@pytest.mark.parametrize(
    "pair",
    [
        (Source("a", 1), Source("a", 2)),
        (decimal.Decimal("1"), decimal.Decimal("1.0")),
        (np.float32(0), -np.float32(0)),
        [datetime.datetime(2020, 1, 1, h, tzinfo=zone) for h, zone in enumerate(ZONES)],
    ],
)
def test_equal_values_need_not_be_alike(pair):
    values = [*pair, copy.deepcopy(pair[0])]
    in_fields = [Item(torch.ones(1), value) for value in values]
    for f, items in [(lambda v: repr(v), values), (lambda item: repr(item.text), in_fields)]:
        report = nestvmap.explain(f)(items)
        assert report.result == list(map(repr, values)) and report.passes == 2


@pytest.mark.parametrize("pair", [lambda x: (x, x), lambda x: Item(x, x), lambda x: ([x],) * 2])
def test_a_tensor_in_two_places_of_an_item(pair):
    def f(item):
        first, second = pytree.tree_leaves(vars(item) if isinstance(item, Item) else item)
        first.add_(1)
        return second.sum()

    assert vmap(f, fallback="allow")([pair(torch.zeros(n)) for n in (2, 3)]).tolist() == [2, 3]


@pytest.mark.parametrize("in_field", [True, False])
def test_an_object_without_tensors_is_changed_once(in_field):
    def f(x, note):
        note.calls += 1
        note.total = x.sum()
        return x

    xs, notes = [torch.ones(n) for n in (2, 3)], [Plain(), Plain()]
    options = {"split": "allow", "fallback": "allow"}
    if in_field:
        vmap(lambda item: f(item.x, item.text), **options)(list(map(Item, xs, notes)))
    else:
        vmap(f, **options)(xs, notes)
    assert [(note.calls, note.total.item()) for note in notes] == [(1, 2), (1, 3)]


def test_a_set_in_a_field_is_changed_once():
    def f(item):
        item.text.add(len(item.text))
        return item.x.numpy().sum()

    items = [Item(torch.ones(n), set()) for n in (2, 3)]
    vmap(f, split="allow", fallback="allow")(items)
    assert [item.text for item in items] == [{0}, {0}]


def test_a_tensor_as_text():
    xs = batch((2, 3))
    assert vmap(lambda x: f"x is {x}", fallback="allow")(xs) == [f"x is {x}" for x in xs]


@pytest.mark.parametrize("lengths", [(2,), (2, 3)])
def test_a_field_of_a_result_has_a_value_for_each_example(lengths):
    assert vmap(lambda x: Item(x, ZONES[0]))(batch(lengths)).text == [ZONES[0]] * len(lengths)


def test_graphs_refer_to_themselves():
    graphs = [
        Data(x, torch.randint(len(x), (2, 3 * len(x))), id=str(x)) for x in batch(NON_EMPTY, 2)
    ]

    def f(graph):
        graph = copy.copy(graph.to("cpu", "x"))
        graph.x = graph.x[graph.edge_index[0]] * graph.num_nodes * graph.num_edges
        return graph.x

    check(f, graphs)
    out = vmap(lambda x: Data(x=x), **STRICT)(batch(NON_EMPTY, 2))
    assert isinstance(out.x, Jagged) and out._store._parent() is out
    mixed = [HeteroData(paper={"x": x}) for x in batch(NON_EMPTY, 2)]
    check(lambda graph: graph["paper"].x * graph["paper"].num_nodes, mixed)


def test_an_object_of_batches():
    xs = batch(LENGTHS, 2)
    out = vmap(lambda item: item.x * item.text, **STRICT)(Item(xs, 3))
    assert_close(list(out), [x * 3 for x in xs])


@pytest.mark.parametrize("options", [{}, {"chunk_size": 2}, {"loop": True}])
def test_objects_as_results(options):
    class Cache:
        def __init__(self, x):
            self.layers, self.seen, self.window, self.dtype = [x * 2], x.shape[0], 8, x.dtype

    def f(x):
        if options.get("loop") and x.shape[0] > 3:
            x.detach().numpy()
        return Frozen(x.sum(0), "same"), Cache(x)

    xs = batch(NON_EMPTY, 2)
    item, cache = vmap(f, chunk_size=options.get("chunk_size"), fallback="allow", split="allow")(xs)
    assert item.text == ["same"] * 7 and item.x.shape == (7, 2)
    assert (cache.window, cache.dtype, cache.seen.tolist()) == (8, torch.float32, list(NON_EMPTY))
    assert_close(list(cache.layers[0]), [x * 2 for x in xs])


def test_a_causal_models_whole_output():
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MistralConfig(
        vocab_size=9, intermediate_size=8, num_hidden_layers=1, **sizes
    )
    model = transformers.MistralForCausalLM(config).eval()
    check(lambda ids: model(ids[None]), batch((3, 5), dtype=torch.int64))


def test_a_dataclass_compiles():
    torch.compiler.reset()
    f = vmap(lambda item: Item(item.x.sum(0), "sum"))
    xs = batch(NON_EMPTY, 2)
    out = torch.compile(f, fullgraph=True, backend="eager")(Frozen(nestvmap.jagged(xs)))
    assert_close(out.x, torch.stack([x.sum(0) for x in xs]))
    assert out.text == ["sum"] * 7


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_containers_with_their_own_batch_dims(dim):
    rows = [tensordict.TensorDict({"a": torch.randn(3, 3)}, [3]) for _ in range(3)]
    lazy = tensordict.lazy_stack(rows)
    f = lambda t: (t[1]["a"] * 2, len(t.batch_size))
    for whole in (lazy, tensordict.lazy_stack(rows, 1), lazy.contiguous()):
        got, want = vmap(f, dim)(whole), [f(t) for t in whole.unbind(dim)]
        assert_close(list(got[0]), [a for a, _ in want])
        assert got[1].tolist() == [1] * 3
    with pytest.raises(ValueError, match="in_dim is 2"):
        vmap(f, 2)(lazy)
    with pytest.raises(ValueError, match="stack dim"):
        vmap(lambda t: tensordict.lazy_stack([t, t]))(lazy)


def test_text_in_a_tensordict():
    rows = [tensordict.TensorDict({"a": torch.ones(2), "name": name}, []) for name in "xy"]
    assert vmap(lambda t: t["name"], split="allow")(torch.stack(rows)) == ["x", "y"]


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        (lambda xs: tuple(xs), r"pass list\(x\)"),
        (lambda xs: (xs[0], xs[0]), r"pass list\(x\)"),
        (lambda xs: dict(enumerate(xs)).values(), r"Pass list\(x\)"),
        (lambda xs: pyarrow.array([[1], [2, 3]]), r"Pass nestvmap.jagged\(x\)"),
        (lambda xs: Data(xs[0]), "Pass a list of examples"),
        (lambda xs: (x for x in xs), r"Pass list\(x\)"),
        (lambda xs: [x.tolist() for x in xs], r"nestvmap.jagged\(x\)"),
    ],
)
def test_examples_in_the_wrong_container(given, advice):
    with pytest.raises((ValueError, AttributeError), match=advice):
        vmap(lambda x: x.sum(), split="allow")(given(batch((2, 3))))


def test_large_results_come_back_in_order():
    xs = [torch.randn(n, 2, 512) + sign for n, sign in [(5, 1), (9, -1), (4, 1), (6, -1)]]
    check(lambda x: (x if x.sum() > 0 else x[:, :1], x.T * 1), [x[:, 0] for x in xs], split="allow")


@pytest.mark.parametrize(
    ("f", "item", "advice"),
    [
        (lambda d: d["x"] * len(d["text"]), lambda x: {"x": x, "text": str(x)}, "Convert it"),
        (len, str, "Convert it"),
        (lambda d: d["x"], lambda x: {"x": x, len(x): 0}, "same keys"),
        (lambda x: x.squeeze().sum(), lambda x: x, "Name the dims"),
        (lambda x: x if x.shape[0] > 1 else -x, lambda x: x, "nestvmap.cond"),
    ],
)
def test_the_advice_fits_the_cause(f, item, advice):
    with pytest.raises(nestvmap.SplitError, match=advice):
        vmap(f, split="error")([item(torch.ones(n, 2)) for n in (1, 3)])


def test_a_record_known_by_its_identity_is_found_in_a_table():
    @dataclasses.dataclass(eq=False)
    class Key:
        x: torch.Tensor

    items = [Key(torch.ones(n)) for n in (2, 3, 4)]
    table = {item: i for i, item in enumerate(items)}
    assert vmap(lambda item: table.get(item, -1), fallback="allow")(items).tolist() == [0, 1, 2]
    assert vmap(lambda item: item in items[1:], fallback="allow")(items).tolist() == [0, 1, 1]
    assert vmap(lambda item: item.x.sum(), fallback="error")(items).tolist() == [2, 3, 4]
