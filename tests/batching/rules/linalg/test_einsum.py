import pytest
import torch
from support import LENGTHS, NON_EMPTY, OTHER, batch, check

import nestvmap

SIZES = {"n": LENGTHS, "m": OTHER, "c": 3, "d": 2, "D": 4, "u": 1}


@pytest.mark.parametrize(
    "equation",
    [
        "nc",
        "nc->cn",
        "nc->",
        "nn->n",
        "nn",
        "cnc->n",
        "ndD,dc",
        "nc, mc -> nm",
        "nc,nc->n",
        "nc,nc->",
        "n,m->mn",
        "nm,nm->",
        "nm,mn->n",
        "nc,md->cd",
        "nm,nmc,mc->nc",
        "nc,cd,md,m->n",
        "nu,mu->nm",
        ",nc->c",
    ],
)
def test_equations(equation):
    subscripts = equation.replace(" ", "").partition("->")[0].split(",")
    operands = [batch(*(SIZES[k] for k in labels)) for labels in subscripts]
    check(lambda *xs: torch.einsum(equation, *xs), *operands)


def test_spellings_and_broadcasting():
    w = torch.randn(3, 3, requires_grad=True)

    def f(x, y):
        return (
            torch.einsum("...c,...c->...", x[:, None], y),
            torch.einsum("...c,c...", [x, w[0]]),
            torch.einsum("...c,dc->d", x, w),
            torch.einsum(x, [0, 1], y, [2, 1], [2, 0]),
            torch.einsum("ab,bc,nc->na", w, w, x),
            torch.einsum("nc,mc->nm", x[:, :1], y),
            torch.einsum("nc,nc->c", x, y[:1]),
        )

    check(f, batch(LENGTHS, 3), batch(OTHER, 3))


def test_one_operand_is_a_view():
    def f(x):
        y = x.clone()
        view = torch.einsum("nc->cn", y)
        y.mul_(2)
        return view

    check(f, batch(NON_EMPTY, 3), fallback="allow")


@pytest.mark.parametrize("equation", ["n,nc", "nc,nc->d", "nc,nc->nn", "nc,cn", "nc", "n.c,nc"])
def test_what_the_loop_rejects(equation):
    with pytest.raises(RuntimeError):
        nestvmap.vmap(lambda x: torch.einsum(equation, x, x), fallback="allow")(batch(OTHER, 3))


@pytest.mark.parametrize("dtype", [torch.int32, torch.bool])
def test_integers_widen_only_where_torch_sums(dtype):
    f = lambda x: torch.einsum("ij,ij->j", x, x[:1])
    check(f, batch((2, 3, 5), 2, dtype=dtype), fallback="allow")
    ones = nestvmap.jagged(batch(1, 2, dtype=dtype))
    check(lambda x: torch.einsum("ij,kl->jkl", x, x), ones, fallback="allow")


def test_autocast_leaves_a_sum_over_a_ragged_size_of_one_alone():
    with torch.autocast("cpu"):
        check(lambda x: torch.einsum("ij,ij->j", x, x[:1]), batch(NON_EMPTY, 2))
