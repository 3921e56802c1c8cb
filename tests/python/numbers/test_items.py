"""The identity, class and attributes of a mapped list's items are the loop's."""

import collections
import dataclasses
import weakref
from decimal import Decimal

import pytest
import torch
from support import NON_EMPTY, batch
from torch import nn

from nestvmap import explain, vmap

ALLOW = {"split": "allow", "fallback": "allow"}
STRICT = {"split": "error", "fallback": "error"}


def same(f, *columns, **options):
    got = vmap(lambda *own: repr(f(*own)), **ALLOW | options)(*columns)
    assert got == [repr(f(*own)) for own in zip(*columns)]


@dataclasses.dataclass(eq=False)
class Graph:
    x: torch.Tensor


@pytest.mark.parametrize("make", [lambda x: x, lambda x: {"x": x}, Graph])
@pytest.mark.parametrize("others", [0, 300])
def test_an_item_is_found_among_the_callers_own(make, others):
    xs = list(map(make, batch(NON_EMPTY)))
    pool, places = xs + [None] * others, {id(x): i for i, x in enumerate(xs)}
    same(lambda x: [x is other for other in pool][:9], xs)
    same(lambda x: places.get(id(x)), xs)
    same(lambda x: (torch.ones(len(str(x))).numpy().ndim, places.get(id(x))), xs)
    same(lambda a, b: a is b, xs, xs[::-1])
    same(lambda x: type(x), xs, **STRICT)


@pytest.mark.parametrize("table", [dict, collections.OrderedDict])
@pytest.mark.parametrize("make", [lambda x: x, Graph])
def test_an_item_is_a_key(make, table):
    xs = list(map(make, batch(NON_EMPTY)))
    places = table((x, i) for i, x in enumerate(xs))
    same(lambda x: places.get(x), xs)
    same(lambda x: (getattr(x, "x", x).numpy().ndim, places.get(x)), xs)


def test_a_tensor_is_in_a_weak_table():
    xs = batch((1, 1, 1))
    seen = weakref.WeakSet(xs[1:])
    same(lambda x: x in seen, xs)
    same(lambda x: (x.numpy().ndim, x in seen), xs)


def test_reaching_the_items_or_using_is_alone_costs_nothing():
    xs, unset, other = batch(NON_EMPTY), object(), []
    for f in (
        lambda x: sum(x.sum() * y.sum() for y in xs),
        lambda x: x * len(xs) if type(x) is not int and x is not None else x,
        lambda x: x if unset is not other else -x,
    ):
        assert explain(f, **STRICT)(xs).passes == 1


@pytest.mark.parametrize("name", ["scale", "source"])
def test_attributes_are_read(name):
    xs = batch(NON_EMPTY)
    for i, x in enumerate(xs[1:]):
        setattr(x, name, i % 2)
    read = {"scale": lambda x: getattr(x, "scale", 9), "source": lambda x: getattr(x, "source", 9)}
    same(read[name], xs)
    same(lambda x: (x.numpy().ndim, read[name](x), hasattr(x * 1, name)), xs)
    same(lambda x: sorted(vars(x)), xs)


def test_an_attribute_splits_only_if_it_is_read_and_differs():
    xs = batch(NON_EMPTY)
    for i, x in enumerate(xs):
        x.label, x.scale = str(i), 2
    assert explain(lambda x: x * x.scale, **STRICT)(xs).passes == 1


def test_an_attribute_that_is_set_stays():
    def f(x):
        x.rows, y = len(x), x * 2
        y.tag = 1
        return y.numpy().ndim + getattr(y, "tag", 0) if x.ndim > 1 else 0

    for xs in (batch(NON_EMPTY), batch(NON_EMPTY, 2)):
        assert vmap(f, **ALLOW)(xs).tolist() == [3 * (xs[0].ndim > 1)] * len(xs)
        assert [x.rows for x in xs] == list(NON_EMPTY)


def test_a_parameter_is_one():
    xs = list(map(nn.Parameter, batch(NON_EMPTY)))
    f = lambda x: (isinstance(x, nn.Parameter), type(x), isinstance(x * 1, nn.Parameter))
    same(f, xs, **STRICT)
    same(f, [*xs, torch.ones(2)])
    same(lambda x: (x.detach().numpy().ndim, f(x)), xs)


def test_the_code_of_an_items_class_is_served_too():
    @dataclasses.dataclass
    class Sample:
        x: torch.Tensor

        def describe(self):
            return type(self.x.shape[0]), (self.x.shape[0] > 2) is True

    same(lambda sample: sample.describe(), list(map(Sample, batch(NON_EMPTY))))


def test_mapped_numbers_are_real_for_code_that_could_tell():
    def f(n, make=Decimal):
        try:
            return make(n)
        except:  # noqa: E722
            return None

    same(f, [1, 2, 3])
