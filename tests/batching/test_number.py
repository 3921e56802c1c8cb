"""A size is an int to all Python, and likewise a per-example float or bool."""

import collections
import datetime
import decimal
import fractions
import functools
import gc
import io
import json
import logging
import statistics
import struct
import warnings
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal

import numpy as np
import pytest
import torch
from support import NON_EMPTY, batch, check, check_compiled
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

import nestvmap
from nestvmap import explain, vmap
from nestvmap.batching.tensor import is_batched

LOG = logging.getLogger("test_number")
USES = {
    "json": lambda n: json.dumps(n),
    "json of a tree": lambda n: json.dumps({"n": [n, (n,)]}, indent=1, default=str),
    "pow base": lambda n: pow(n, 5, 7),
    "pow exponent": lambda n: pow(2, n, 7),
    "pow modulus": lambda n: pow(2, 5, n + 1),
    "mean": lambda n: statistics.mean([n, 2, 4]),
    "stdev": lambda n: statistics.stdev(k for k in (n, 2, 4)),
    "Fraction": lambda n: fractions.Fraction(n) + n,
    "Decimal": lambda n: Decimal(n) / 4,
    "deque": lambda n: list(collections.deque(range(4), maxlen=n)),
    "Decimal by its module": lambda n: decimal.Decimal.from_float(n) * n,
    "timedelta": lambda n: timedelta(seconds=n),
    "timedelta on lines": lambda n: datetime.timedelta(
        days=n,
        seconds=n / 2,
    ),
    "struct": lambda n: struct.pack("d?", n, n),
    "struct int": lambda n: struct.pack("i", n),
    "attributes": lambda n: [getattr(n, a, "no") for a in ("real", "imag", "numerator", "shape")],
    "bit_length": lambda n: n.bit_length() + n.bit_count(),
    "to_bytes": lambda n: n.to_bytes(2, "big"),
    "ratio": lambda n: (n.as_integer_ratio(), n.conjugate()),
    "is_integer": lambda n: (n / 2).is_integer(),
    "hex": lambda n: (n / 3).hex(),
    "round": lambda n: (round(n / 7, 2), round(n * 13, -1)),
    "NumPy right": lambda n: (n / np.sqrt(2), n > np.float64(3), n * np.int32(2)),
    "NumPy left": lambda n: (np.sqrt(2) / (n + 1), np.float32(3) < n, np.int8(2) * n),
    "text": lambda n: (str(n), repr(n), "%s %r %d" % (n, n, n), f"{n:4} {n!r}", str([n])),  # noqa: UP031
    "repeat": lambda n: "ab" * n,
    "negative zero": lambda n: (-n * 1.0 % 1.0, n * 0.0 // -1),
    "power": lambda n: (n**0.37, 2**n, 1 << n),
}
KINDS = {"int": lambda n: n, "float": lambda n: n / 4, "bool": lambda n: n > 3}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", USES)
def test_python_gets_the_real_number_and_only_the_loops_errors(name, kind):
    use, make, caught = USES[name], KINDS[kind], set()

    def f(x):
        try:
            text = repr(use(make(x.shape[0])))
        except Exception as error:
            caught.add(text := type(error).__name__)
        return torch.tensor(list(text.encode()))

    xs = batch((2, 7, 4, 7))
    got, seen = vmap(f, split="allow", fallback="allow")(xs), set(caught)
    caught.clear()
    assert [bytes(t.tolist()) for t in got] == [bytes(f(x).tolist()) for x in xs]
    assert seen == caught


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x * float(Decimal(x.shape[0])),
        lambda x: x * timedelta(seconds=x.sum().item()).total_seconds(),
        lambda x: x * len(json.dumps([x.shape, x.numel() * 9, x.size(0), len(x)])),
    ],
)
def test_a_size_read_within_such_a_call_is_real(f):
    check(f, batch(NON_EMPTY), split="allow")


def test_a_refusal_that_a_handler_swallows_is_noticed():
    @dataclass
    class Box:
        n: int

    def f(x):
        box = Box(x.shape[0])
        try:
            return x * float(Decimal(box.n))
        except TypeError:
            return -x

    check(f, batch(NON_EMPTY), split="allow", fallback="allow")


def test_a_line_with_no_per_example_number_costs_no_split():
    def f(x):
        n, rate = x.shape[0], timedelta(seconds=2).total_seconds()
        return x * n / rate

    check(f, batch(NON_EMPTY))


def kept_and_printed(x):
    text = f"{x.shape[0]}"
    print(text)
    return x * len(text)


def printed_to_a_buffer(x):
    buffer = io.StringIO()
    print(x.shape, file=buffer)
    return x * len(buffer.getvalue())


def read_by_a_handler(x):
    try:
        torch._assert(x.ndim == 9, f"{x.shape[0]}")
    except AssertionError as error:
        return x * len(str(error))


@pytest.mark.parametrize(
    "f",
    [
        lambda x, debug=False: print(x) if debug else x * len("%s" % x.shape[0]),  # noqa: UP031
        lambda x: x * len(str(x.shape)) * len(f"{x.shape}") * len(repr(x.shape[0])),
        lambda x: print(len(str(x.shape[0]))) or x * int(f"{x.shape[0]}"),
        kept_and_printed,
        printed_to_a_buffer,
        read_by_a_handler,
    ],
)
def test_text_that_python_computes_with_is_the_examples_own(f):
    check(f, batch(NON_EMPTY), split="allow")


def test_text_that_is_only_shown_does_not_split(capsys, caplog):
    @dataclass
    class Box:
        n: int

        def __repr__(self):
            return f"Box({self.n})"

    def f(x):
        n = x.shape[0]
        print(n, x.shape, f"{n:03d}|{n / 2:.1f}", "n=%s" % n + str(n), "{}".format(n), Box(n))  # noqa: UP031, UP032
        message = f"{n} rows" if x.ndim else "a scalar"
        torch._assert(n > 0, message)
        torch._assert(n > 0, f"rows: {n}" if x.ndim else "none")
        LOG.warning(f"{x.shape} sums to {x.sum():.1f}, {x.sum().item():.0f}")
        LOG.warning("%s, the first %d", n, n)
        with warnings.catch_warnings(record=True):
            warnings.warn(f"{n} rows", stacklevel=1)
        return x

    assert explain(f, split="error", fallback="error")([torch.ones(2), torch.ones(3)]).passes == 1
    assert capsys.readouterr().out == (
        "<2, 3> torch.Size([<2, 3>]) <002, 003>|<1.0, 1.5> n=<2, 3><2, 3> <2, 3> Box(<2, 3>)\n"
    )
    assert caplog.messages == [
        "torch.Size([<2, 3>]) sums to <2.0, 3.0>, <2, 3>",
        "<2, 3>, the first 2",
    ]


def test_a_failed_assertion_has_the_examples_own_text():
    scope = {}  # out of the reach of pytest, which rewrites assertions
    exec('def f(x): assert x.ndim == 2, f"got {x.shape}"', scope)

    def g(x):
        torch._assert(x.shape[0] < 3, f"got {x.shape[0]} rows")
        return x

    with pytest.raises(AssertionError, match=r"got torch.Size\(\[2\]\)"):
        vmap(scope["f"], split="error")(batch((2, 3)))
    with pytest.raises(AssertionError, match="got 3 rows"):
        vmap(g, split="allow")(batch((2, 3, 4)))


@pytest.mark.parametrize("maxsize", [None, 2])
def test_a_size_is_the_key_of_an_lru_cache(maxsize):
    @functools.lru_cache(maxsize)
    def table(shape, scale=1):
        return torch.arange(shape[0]).sin() * scale

    f = lambda x: x * table(x.shape) + table(x.shape) + table((3,), scale=x.shape[0]).sum()
    own = table((9,))
    for xs in (batch(NON_EMPTY), batch(NON_EMPTY[::-1])):
        report = explain(f, fallback="error", split="error")(xs)
        held = torch.utils._pytree.tree_leaves(gc.get_referents(table))
        assert report.passes == 1 and not any(is_batched(x) and vars(x) for x in held)
        assert_close(list(report.result), [f(x) for x in xs])
    assert maxsize or table((9,)) is own


@pytest.mark.parametrize(
    "f",
    [
        lambda x: torch.ones(torch.broadcast_shapes(x.shape, (3, 1, 1), x.shape[1:])),
        lambda x: MultivariateNormal(x, torch.eye(2), validate_args=False).log_prob(x * 2),
        lambda x: torch.ones(torch.broadcast_shapes(x.shape, (x[:1].shape[0], 1), ())),
        lambda x: torch._check(x.shape[0] > 0) or x,
    ],
)
def test_torchs_helpers_for_symbols_stay_batched(f):
    check(f, batch(NON_EMPTY, 2))


def test_torch_gets_the_real_size_where_it_bypasses_the_mode():
    f = lambda x: torch.ones_like(torch.FloatTensor(x.shape[0], 3)) + torch.LongTensor([x.shape[0]])
    xs = batch((2, 3, 2))
    report = explain(f, fallback="error")(xs)
    assert report.passes == 2
    assert_close(list(report.result), [f(x) for x in xs])


def test_shapes_that_do_not_broadcast_raise_torchs_error():
    def f(x):
        try:
            return torch.ones(torch.broadcast_shapes(x.shape, (4,)))
        except RuntimeError:
            return x

    check(f, batch(NON_EMPTY), split="allow")


def test_a_symbol_that_torch_refuses_is_noticed():
    def f(x, makers=(torch.FloatTensor,)):
        try:
            return makers[0](x.shape[0], 3).fill_(2)
        except RuntimeError:
            return x

    check(f, batch(NON_EMPTY, 3), split="allow", fallback="allow")


def test_compiled_sizes_do_not_wrap():
    check_compiled(lambda x: x * (x.shape[0] * 1103515245 * x.shape[0] % 1000), batch(NON_EMPTY))
    f = lambda x: x * (x.shape[0] * 1103515245 * 1103515245 * 31 % 1000)
    with pytest.raises(RuntimeError, match="64 bits"):
        torch.compile(vmap(f), backend="aot_eager")(nestvmap.jagged(batch(NON_EMPTY)))


@pytest.mark.parametrize(
    "text",
    [lambda x: repr(x.shape[0]), lambda x: f"{x.shape}", lambda x: "%s" % x.shape[0]],  # noqa: UP031
)
def test_compiled_text_is_the_examples_own(text):
    torch._dynamo.reset()
    f, xs = lambda x: x * len(text(x)), batch((3, 12))
    got = torch.compile(vmap(f, split="allow"), backend="eager")(nestvmap.jagged(xs))
    assert_close(list(got), [f(x) for x in xs])
