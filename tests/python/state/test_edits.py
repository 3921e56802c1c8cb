"""Changes to an example's own item reach the caller, and links between items cost little."""

import collections
import dataclasses
import types

import pytest
import tensordict
import torch
import transformers
from layouts import each
from support import batch
from torch import nn
from torch.testing import assert_close

from nestvmap import cond, explain, vmap

pytestmark = pytest.mark.filterwarnings("ignore::nestvmap.PerformanceWarning")
SIZES = 2, 0, 3, 1, 4
W = torch.randn((), requires_grad=True)
KINDS = {
    "dict": (dict, lambda item: item),
    "ordered": (collections.OrderedDict, lambda item: item),
    "object": (types.SimpleNamespace, vars),
    "encoding": (lambda **parts: transformers.BatchEncoding(parts), lambda item: item),
}
EDITS = {
    "counter": lambda d: d.update(step=d["step"] + 1),
    "tensor": lambda d: d.update(y=d["x"] * W, total=d["x"].sum()),
    "size": lambda d: d.update(n=d["x"].shape[0], shape=d["x"].shape),
    "renamed": lambda d: d.update(y=d.pop("x")),
    "list": lambda d: d["past"].append(d["x"].sum()),
    "nested": lambda d: d.update(out={"a": [d["x"] + 1, None], "b": torch.ones(2)}),
    "written": lambda d: d.update(y=d["x"].mul_(2)),
}


def items_of(make):
    torch.manual_seed(0)
    return [make(x=x, step=i % 2, past=[], name=str(i)) for i, x in enumerate(batch(SIZES))]


def contents(items, view):
    assert [view(item)["name"] for item in items] == list("01234")
    return [{k: v for k, v in view(item).items() if k != "name"} for item in items]


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("kind", KINDS)
@each(EDITS, "edit")
def test_an_edit_stays_batched(kind, edit, chunk_size):
    make, view = KINDS[kind]
    ours, theirs = items_of(make), items_of(make)
    policy = {"fallback": "error", "split": "allow" if kind == "object" else "error"}
    vmap(lambda item: edit(view(item)), chunk_size=chunk_size, **policy)(ours)
    for item in theirs:
        edit(view(item))
    assert_close(contents(ours, view), contents(theirs, view))
    assert [list(view(a)) for a in ours] == [list(view(b)) for b in theirs]


def test_what_is_not_replaced_keeps_its_identity_and_the_rest_has_gradients():
    items = items_of(dict)
    before = [(item["x"], item["past"]) for item in items]
    vmap(lambda d: d.update(y=d["x"] * W, z=torch.zeros(1)), fallback="error")(items)
    assert all(d["x"] is x and d["past"] is past for d, (x, past) in zip(items, before))
    items[0]["z"] += 1
    assert not items[1]["z"].any()
    total = sum(d["y"].relu_().sum() for d in items[:1])
    assert_close(torch.autograd.grad(total, W)[0], items[0]["x"][items[0]["y"] > 0].sum())


@pytest.mark.parametrize(
    "f",
    [
        lambda d: d.update(step=d["step"] + (1 if d["x"].shape[0] > 2 else 2)),
        lambda d: d.update(step=d["step"] + d["x"].stride(0)),
        lambda d: cond(d["x"].shape[0] > 2, lambda: d.update(step=7), lambda: None),
        lambda d: d.update(step=d["step"] + 1, layer=nn.Identity()),
    ],
)
def test_an_edit_is_made_once_however_the_call_runs(f):
    ours, theirs = items_of(dict), items_of(dict)
    vmap(f)(ours)
    list(map(f, theirs))
    assert [d["step"] for d in ours] == [d["step"] for d in theirs]
    assert len({id(d.get("layer", d)) for d in ours}) == len(ours)


def step(d):
    d["step"] += 1
    return d["step"]


def test_one_item_twice():
    a, b = items_of(dict)[:2]
    assert vmap(step)([a, b, a, a]).tolist() == [1, 2, 2, 3]


def test_a_part_that_items_share():
    totals = {"step": 0}
    items = [{"x": x, "totals": totals} for x in batch(SIZES)]
    assert vmap(lambda d: step(d["totals"]))(items).tolist() == [1, 2, 3, 4, 5]


def test_items_that_the_function_also_closes_over():
    items = items_of(dict)
    assert vmap(lambda d: step(d) * 0 + sum(o["step"] for o in items))(items).tolist() == [
        3,
        4,
        5,
        6,
        7,
    ]


def test_earlier_edits_stand_when_an_example_raises():
    items = items_of(dict)
    with pytest.raises(ZeroDivisionError):
        vmap(lambda d: step(d) / (d["x"].shape[0] - 1), chunk_size=2)(items)
    assert [d["step"] for d in items] == [1, 2, 1, 2, 0]


def test_a_tensordict_gets_its_new_key():
    items = [tensordict.TensorDict({"x": x}, []) for x in batch(SIZES)]
    vmap(lambda item: item.set("y", item["x"] * 2)["y"])(items)
    assert_close([item["y"] for item in items], [item["x"] * 2 for item in items])


def test_equal_objects_each_change():
    @dataclasses.dataclass(unsafe_hash=True)
    class Tally:
        count: int = 0

    tallies = [Tally() for _ in SIZES]
    vmap(lambda x, tally: setattr(tally, "count", tally.count + 1))(batch(SIZES), tallies)
    assert [tally.count for tally in tallies] == [1] * len(SIZES)


@pytest.mark.parametrize("name", ["data", "grad"])
def test_assigning_to_an_input(name):
    params, new = [nn.Parameter(torch.zeros(n)) for n in (1, 2)], [torch.ones(n) for n in (1, 2)]
    vmap(lambda p, x: setattr(p, name, x))(params, new)
    assert torch.cat([*new, *(getattr(p, name) for p in params)]).tolist() == [1] * 6


@pytest.mark.parametrize("make", [dict, types.SimpleNamespace])
@pytest.mark.parametrize("links", [lambda xs, i: xs[i - 1 :][:1], lambda xs, i: xs[: i % 4]])
def test_links_cost_nothing_until_they_are_followed(make, links):
    items = [make(x=x) for x in batch((2, 3) * 600)]
    get = (lambda item, key: item[key]) if make is dict else getattr
    for i, item in enumerate(items):
        (item if make is dict else vars(item))["others"] = links(items, i)
    assert explain(lambda item: get(item, "x").sum()).__call__(items).passes == 1
    f = lambda item: sum(get(other, "x").sum() for other in [item, *get(item, "others")])
    assert_close(list(vmap(f)(items)), list(map(f, items)))


def test_a_stored_view_of_an_input_stays_one():
    items = items_of(dict)
    vmap(lambda d: d.update(rest=d["x"][1:]), fallback="error")(items)
    items[0]["x"].fill_(7)
    assert items[0]["rest"].tolist() == [7]


@pytest.mark.parametrize("where", ["class", "shared field", "own field"])
def test_code_that_comes_with_the_items_is_followed(where):
    state = types.SimpleNamespace(log=[])

    @dataclasses.dataclass(frozen=True)
    class Counter:
        x: object

        def count(self, state):
            state.log.append(0)
            return len(state.log)

    shared, xs = Counter(None), batch(SIZES)
    if where == "class":
        out = vmap(lambda item: item.count(state))(list(map(Counter, xs)))
    else:
        tools = [shared if where == "shared field" else Counter(i > 0) for i in range(5)]
        out = vmap(lambda d: d["tool"].count(state))(
            [{"x": x, "tool": t} for x, t in zip(xs, tools)]
        )
    assert out.tolist() == [1, 2, 3, 4, 5]
