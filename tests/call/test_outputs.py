"""Results that are Python's numbers beside tensors, or tensors of a subclass."""

import pytest
import torch
from support import LENGTHS, batch

import nestvmap
from nestvmap import RaggedShapeError, vmap

ALLOW = {"split": "allow", "fallback": "allow"}


@pytest.mark.parametrize("in_loop", [False, True])
@pytest.mark.parametrize(
    ("result", "other", "dtype"),
    [
        (torch.mean, 0, torch.float32),
        (lambda x: x.double().mean(), -1.5, torch.float64),
        (lambda x: x.half().max(), float("nan"), torch.float16),
        (lambda x: x.argmax().int(), -1, torch.int32),
        (lambda x: x.max().item(), 0, torch.float32),
        (len, False, torch.int64),
    ],
)
def test_a_number_takes_the_dtype_of_the_other_results(result, other, dtype, in_loop):
    def f(x):
        if in_loop:
            x.numpy()
        return result(x) if len(x) else other

    xs = batch(LENGTHS)
    expected = torch.tensor([float(f(x)) for x in xs]).to(dtype)
    torch.testing.assert_close(vmap(f, **ALLOW)(xs), expected, equal_nan=True)


@pytest.mark.parametrize(("dtype", "other"), [(torch.uint8, -1), (torch.int64, 0.5)])
def test_a_number_that_does_not_fit_is_an_error(dtype, other):
    with pytest.raises(RaggedShapeError, match="dtype"):
        vmap(lambda x: x.argmax().to(dtype) if len(x) else other, **ALLOW)(batch(LENGTHS))


class Metres(torch.Tensor):
    pass


def measured(x, unit=None):
    x = x.as_subclass(Metres)
    if unit is not None:
        x.unit = unit
    return x


SHARED = measured(torch.ones(2), "km")


@pytest.mark.parametrize(
    "f",
    [
        measured,
        lambda x: measured(x.sum()),
        lambda x: measured(x * 2, len(x)),
        lambda x: measured(x) if len(x) > 3 else x,
        lambda x: SHARED,
    ],
)
def test_a_result_keeps_its_class_and_attributes(f):
    xs = batch(LENGTHS)
    for got, expected in zip(vmap(f, **ALLOW)(xs), map(f, xs), strict=True):
        assert (type(got), vars(got)) == (type(expected), vars(expected)) and got.equal(expected)


def test_a_list_of_subclass_results_has_no_other_out_dim():
    with pytest.raises(ValueError, match="keep their class"):
        vmap(lambda x: SHARED, out_dims=1)(batch(LENGTHS))


def running_sums(x):
    return nestvmap.scan(lambda total, v: (total + v, total), torch.zeros(()), x)[1]


@pytest.mark.parametrize("is_none", [lambda ys: ys is None, lambda ys: not torch.is_tensor(ys)])
@pytest.mark.parametrize("lengths", [LENGTHS, LENGTHS[1:]])
def test_scan_gives_none_for_an_empty_example_if_that_is_tested(is_none, lengths):
    f = lambda x: torch.tensor(-1.0) if is_none(ys := running_sums(x)) else ys.mean()
    nestvmap.testing.assert_matches_loop(f, batch(lengths), fallback="error", split="allow")


def test_scan_keeps_empty_examples_whose_ys_are_only_used():
    out = vmap(lambda x: running_sums(x) * 2, split="error")(batch(LENGTHS))
    assert tuple(map(len, out)) == LENGTHS


def test_scan_keeps_empty_examples_if_only_the_carry_is_tested():
    def f(x, is_none=lambda x: x is None):
        total, _ = nestvmap.scan(lambda total, v: (total + v, total), torch.zeros(()), x)
        return total * is_none(total)

    assert vmap(f, split="error")(batch(LENGTHS)).shape == (len(LENGTHS),)
