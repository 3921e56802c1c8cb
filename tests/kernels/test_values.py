"""Each back end gives what the loop gives, in values and gradients."""

from functools import partial

import pytest
import torch

from nestvmap import kernels
from tests.kernels import cases
from tests.kernels.cases import SHAPED, SMALL, Batch, assert_near, check, with_gradients

pytestmark = pytest.mark.usefixtures("backend")

# Empty on either side, one row, lengths around the tile sizes, and an empty tail.
MIXED = Batch([0, 3, 1, 70, 17, 2, 1, 2, 0], [2, 0, 1, 33, 66, 2, 3, 1, 0])
TINY = Batch([2, 0, 5, 1], [3, 1, 2, 0])


def each(table, *names):
    chosen = {name: table[name] for name in names} or table
    return pytest.mark.parametrize("case", chosen.values(), ids=chosen)


@each(SHAPED)
def test_float32(case):
    check(case, MIXED, torch.float32)


@each(SMALL)
def test_half_precision(case, backend):
    check(case, TINY, torch.float16)
    if backend != "triton":  # the interpreter has no bfloat16 arithmetic
        check(case, TINY, torch.bfloat16)


@each(SMALL)
def test_float64(case):
    check(case, TINY, torch.float64)


LINEAR = ["sum", "cumsum", "cumsum_reverse", "broadcast", "to_padded", "from_padded", "transpose"]
PRODUCTS = ["matmul", "outer", "product", "pair_matmul", "pair_matmul_transposed"]
EXTREMES = ["amax", "amin", "max", "min"]


@each(SMALL, *LINEAR, *PRODUCTS, "mean", "logsumexp")
def test_complex(case):
    check(case, TINY, torch.complex64)


@each(SMALL, *LINEAR, *PRODUCTS, *EXTREMES)
def test_integers_are_exact(case):
    batch = case.fit(TINY)
    operands = case.operands(batch, torch.int64)
    operands[-1] += 2**55 + 1
    torch.testing.assert_close(case.kernel(batch, *operands), case.loop(batch, *operands))


@each(SMALL, "sum", "broadcast", "to_padded", "from_padded", "transpose", *EXTREMES)
def test_bool(case):
    batch = case.fit(TINY)
    operands = [x > 0 for x in case.operands(batch, torch.float32)]
    torch.testing.assert_close(case.kernel(batch, *operands), case.loop(batch, *operands))


def reversed_layout(x):
    order = tuple(range(x.ndim))[::-1]
    return x.permute(order).contiguous().permute(order)


LAYOUTS = {
    "reversed": reversed_layout,
    "sliced": lambda x: torch.cat([x, x + 1], -1)[..., x.shape[-1] :],
    "same_rows": lambda x: x[:1].expand_as(x),
    "same_columns": lambda x: x[..., :1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@each(SMALL)
def test_strides(case, layout):
    batch = case.fit(Batch([4, 3], [2, 5]))
    check(case, batch, torch.float32, [layout(x) for x in case.operands(batch, torch.float32)])


@each(SMALL)
def test_no_rows_no_examples_and_one_example(case):
    for batch in (Batch([0, 0], [0, 2]), Batch([2, 1], [0, 0]), Batch([3], [2])):
        if case.fit(batch).count:
            check(case, batch, torch.float32)
    nothing = Batch([])
    results = with_gradients(partial(case.kernel, nothing), case.operands(nothing, torch.float32))
    assert [len(result) for result in results] == [0] * len(results)


@each(
    cases.labelled(cases.segment_cases, 2, 0)
    | cases.labelled(cases.copy_cases, 0)
    | cases.labelled(cases.matmul_cases, 2, 0, 3)
    | cases.labelled(cases.matmul_cases, 2, 3, 0)
    | cases.labelled(cases.pair_cases, 2, 0)
    | {"attention": cases.attention_case(2, 2, 0, 3)}
)
def test_empty_feature_dim(case):
    check(case, TINY, torch.float32)


@each(SMALL)
def test_nothing_reaches_a_neighbour(case):
    batch = Batch([3, 2, 4, 1, 2, 3, 2, 1, 2], [2, 3, 1, 2, 2, 4, 3, 2, 1])
    poison = {1: torch.nan, 3: torch.inf, 5: -1e30}
    clean, dirty = (case.operands(batch, torch.float32) for _ in range(2))
    for x, (kind, *_) in zip(dirty, case.shapes):
        for example, value in poison.items():
            x.split(batch.lengths[kind])[example].fill_(value)
    results = (with_gradients(partial(case.kernel, batch), each) for each in (clean, dirty))
    for kind, before, after in zip([case.result, *(s[0] for s in case.shapes)], *results):
        for a, b in zip(*(x.split(batch.lengths[kind])[::2] for x in (before, after))):
            assert torch.equal(a, b)


@each(cases.labelled(cases.segment_cases) | cases.labelled(cases.segment_cases, 17))
def test_infinities_and_nans(case):
    inf, nan = torch.inf, torch.nan
    rows = [[-inf, -inf], [1, -inf, 2], [inf, 1], [inf, -inf], [1, nan, 3, nan], [nan], [inf, inf]]
    rows += [[-1e30, -1e30], [0, -200, 200], [nan, -inf]]
    batch = Batch([len(row) for row in rows])
    x = torch.tensor([value for row in rows for value in row])
    x = x[:, None].repeat(1, 17) if case.shapes[0][1:] else x
    torch.testing.assert_close(case.kernel(batch, x), case.loop(batch, x), equal_nan=True)


@each(SMALL, "logsumexp", "softmax", "log_softmax", *EXTREMES)
def test_gradients_at_ties_infinities_and_nans(case):
    x = torch.tensor([1, 3, 3, 1, -torch.inf, 2, 2, -torch.inf, 1, torch.nan, 2, 0, 0])
    check(case, Batch([4, 4, 3, 2]), torch.float32, [x])


@pytest.mark.parametrize("name", ["max", "min"])
@pytest.mark.parametrize("dims", [(), (19,)])
def test_index_is_the_first_tie_or_nan(name, dims):
    batch = Batch([5, 1, 700, 40, 3])
    x = SMALL[name].operands(batch, torch.float32)[0].flatten()
    x = x.repeat(4)[: batch.tx * max(dims, default=1)].view(-1, *dims).round().clamp(-1, 1)
    x[[710, 730]], x[-3:] = torch.nan, -torch.inf if name == "max" else torch.inf
    expected = [getattr(part, name)(0) for part in x.split(batch.lengths["x"])]
    actual = getattr(kernels, f"segment_{name}")(x, batch.x)
    torch.testing.assert_close(actual, tuple(map(torch.stack, zip(*expected))), equal_nan=True)


@each(SMALL, *EXTREMES)
def test_the_extreme_of_zeros_keeps_their_sign(case):
    x = torch.tensor([0.0, 0.0, -0.0, -0.0])
    assert case.kernel(Batch([2, 2]), x).signbit().tolist() == [False, True]


@each(SMALL, *EXTREMES)
def test_empty_segments_leave_the_other_extremes_alone(case):
    batch = Batch([0, 3, 0, 2, 0])
    x = case.operands(batch, torch.float32)
    actual = with_gradients(lambda x: case.kernel(batch, x)[1::2], x)
    for got, wanted in zip(actual, with_gradients(partial(case.loop, case.fit(batch)), x)):
        assert_near(got, wanted)


@each(
    cases.labelled(cases.segment_cases)
    | cases.labelled(cases.segment_cases, 18)
    | cases.labelled(cases.matmul_cases, 1, 1, 18)
    | cases.labelled(cases.matmul_cases, 1, 17, 3)
)
def test_one_long_example_among_short_ones(case):
    check(case, Batch([3, 0, 2300, 1, 5]), torch.float32)


def test_fully_masked_rows_give_zeros_and_huge_biases_stay_finite():
    case, batch = cases.attention_case(2, 2, 4, 4, bias_heads=1), Batch([4, 2], [3, 70])
    operands = case.operands(batch, torch.float32)
    first, second = operands[3][:12].view(4, 3), operands[3][12:].view(2, 70)
    first[0], first[1, 1:], first[2] = -torch.inf, -torch.inf, torch.finfo(torch.float32).min
    second[0, :66] = -torch.inf
    check(case, batch, torch.float32, operands)
    assert not case.kernel(batch, *operands)[0].any()


def test_a_nan_query_gives_nan():
    case, batch = SMALL["attention"], Batch([3], [20])
    q, k, v = case.operands(batch, torch.float32)
    q[1] = torch.nan
    assert_near(case.kernel(batch, q, k, v), case.loop(batch, q, k, v))


@pytest.mark.parametrize("width", [3, 20])
def test_close_and_equal_points_far_from_the_origin(width):
    case, batch = cases.pair_cases(1, width)["distance"], Batch([40, 2])
    x = case.operands(batch, torch.float32)[0] + 1000
    y = x.clone()
    y[::2] += 1e-3
    check(case, batch, torch.float32, [x, y])
    assert case.kernel(batch, x, y)[41] == 0


def test_half_precision_accumulates_in_float32():
    x, offsets = torch.full((3000,), 100.0, dtype=torch.float16), torch.tensor([0, 3000])
    assert kernels.segment_mean(x, offsets) == 100
    assert kernels.segment_sum(x / 100, offsets) == 3000
    assert kernels.segment_cumsum(x / 100, offsets)[-1] == 3000


@each(SMALL)
def test_autocast_changes_nothing(case):
    with torch.autocast("cpu", torch.bfloat16):
        batch = case.fit(Batch([3, 2]))
        operands = case.operands(batch, torch.float32)
        actual = with_gradients(partial(case.kernel, batch), operands)
    expected = with_gradients(partial(case.kernel, batch), operands)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@each(SMALL)
def test_results_are_fresh(case):
    batch = Batch([1, 1])
    operands = [x.requires_grad_() for x in case.operands(batch, torch.float32)]
    before = [x.detach().clone() for x in operands]
    case.kernel(batch, *operands).add_(1)
    torch.testing.assert_close(operands, before, rtol=0, atol=0)
