"""einsum: read the equation, then contract the operands two at a time."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching import autocast
from nestvmap.batching.registry import Alias, rule
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size, require_same, same
from nestvmap.batching.toolkit.contraction import Labels, Term, contract, typical
from nestvmap.batching.toolkit.dims import shape_of
from nestvmap.batching.toolkit.dtypes import is_inexact

SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@functools.lru_cache(maxsize=1024)
def _parse_equation(equation: str, ranks: tuple[int, ...]) -> tuple[list[Labels], Labels]:
    """The labels of each operand and of the result. Those under an ellipsis count up to -1."""

    def split(subscripts: str) -> tuple[Any, ...]:
        match = SUBSCRIPTS.fullmatch(subscripts)
        if match is None or ". " in equation.replace("...", "") or "- " in equation:
            raise Decline("the equation is invalid")
        return match.groups()

    given, arrow, wanted = equation.replace(" ", "").partition("->")
    inputs: list[Labels] = []
    for subscripts, rank in zip(given.split(","), ranks, strict=True):
        before, dots, after = split(subscripts)
        hidden = rank - len(before + after)
        if hidden < 0 or (hidden and not dots):
            raise Decline("the subscripts do not match an operand's dims")
        inputs.append([*before, *range(-hidden, 0), *after])
    counts = Counter(k for labels in inputs for k in labels)
    broadcast = sorted(k for k in counts if isinstance(k, int))
    if not arrow:
        return inputs, [*broadcast, *sorted(k for k in counts if type(k) is str and counts[k] == 1)]
    before, dots, after = split(wanted)
    out = [*before, *(broadcast if dots else ()), *after]
    if len(set(out)) < len(out) or not counts.keys() >= set(out):
        raise Decline("the result's subscripts are invalid")
    return inputs, out


def _diagonals(x: Tensor, labels: Labels) -> Term:
    """Take the diagonal of the dims that share a label, so that each label names one dim."""
    for j, label in enumerate(labels):
        if (i := labels.index(label)) < j:
            require_same(shape_of(x)[i], shape_of(x)[j])
            rest = [k for d, k in enumerate(labels) if d not in (i, j)]
            return _diagonals(x.diagonal(0, i, j), [*rest, label])
    return Term(x, labels)


def _operand_list(operands: tuple[Any, ...]) -> Any:
    return operands[0] if isinstance(operands[0], (list, tuple)) else operands


def _alias(equation: str, *operands: Any) -> Alias:
    return Alias.MAYBE if len(_operand_list(operands)) == 1 else Alias.FRESH


@rule("torch.einsum", alias=_alias)
def einsum(equation: str, *operands: Any) -> Tensor:
    """Torch has already rewritten the sublist form as an equation."""
    tensors = _operand_list(operands)
    inputs, out = _parse_equation(equation, tuple(x.ndim for x in tensors))
    term, *rest = map(_diagonals, tensors, inputs)
    if not rest:
        return term.without([k for k in term.labels if k not in out]).arranged(out)
    _require_one_dtype([term, *rest], out)
    while rest:
        if len(rest) > 1 and _may_reorder([term, *rest]):
            term, *rest = _cheapest_first([term, *rest])
        other = rest.pop(0)
        needed: set[Hashable] = {*out, *(k for t in rest for k in t.labels)}
        both = dict.fromkeys([*term.labels, *other.labels])
        kept = [k for k in both if k in needed] if rest else out
        term = Term(_step(term, other, kept), kept)
    return term.x


def _may_reorder(terms: list[Term]) -> bool:
    """Torch chooses the order if it has opt_einsum. Otherwise it goes from left to right."""
    settings, (dtype, *others) = torch.backends.opt_einsum, {t.x.dtype for t in terms}
    return settings.is_available() and settings.enabled and is_inexact(dtype) and not others


def _cheapest_first(terms: list[Term]) -> list[Term]:
    """The terms, led by the two whose product takes the fewest multiplications.

    Terms that share no label come last, as their product only makes the next one larger.
    """

    def cost(pair: tuple[int, int]) -> tuple[bool, float]:
        a, b = (dict(zip(terms[i].labels, map(typical, shape_of(terms[i].x)))) for i in pair)
        return a.keys().isdisjoint(b), math.prod(max(a.get(k, 0), b.get(k, 0)) for k in a | b)

    pair = min(itertools.combinations(range(len(terms)), 2), key=cost)
    return [terms[i] for i in pair] + [t for i, t in enumerate(terms) if i not in pair]


def _require_one_dtype(terms: list[Term], out: Labels) -> None:
    """Torch skips a sum over a size of 1, and whether it sums decides if integers widen."""
    dtypes = {t.x.dtype for t in terms}
    if all(is_inexact(d) or d == torch.int64 for d in dtypes):
        return
    for label in {k for t in terms for k in t.labels if k not in out}:
        sizes = [t.size(label) for t in terms if label in t.labels]
        if len(sizes) == 2 and same(*sizes) and torch.bool not in dtypes:
            continue
        for n in sizes:
            if type(n) is Size and not n.guard_at_least(2):
                n.run.decline_unless(n.values != 1, "the dtype depends on whether a size is 1")


def _step(a: Term, b: Term, out: Labels) -> Tensor:
    """Where autocast leaves einsum alone, it still casts the steps that are matrix products."""
    if _torch.any_autocast() and any(
        k in b.labels and k not in out and not same(a.size(k), 1) and not same(b.size(k), 1)
        for k in a.labels
    ):
        return autocast.run_rule(contract, torch.bmm, (a, b, out), {})
    return contract(a, b, out)
