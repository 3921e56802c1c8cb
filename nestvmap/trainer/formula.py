"""A model's loss on a batch, from what it computes on each example.

A loss is arithmetic on a few sums: over the labelled tokens of their losses, say, divided by the
sum of ones. On a padded batch each sum runs over all the examples. So `Watch` notes an example's
sums and the arithmetic, and `evaluate` does that arithmetic on the totals.

The formula is JSON text, which leaves `vmap` as any result does.
"""

from __future__ import annotations

import inspect
import json
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name

from nestvmap._compat._torch import pytree
from nestvmap.batching.registry import resolve
from nestvmap.batching.tensor import operands
from nestvmap.errors import NestvmapError

SUMS, MEANS = frozenset(resolve("sum")), frozenset(resolve("mean"))
CASTS = frozenset(resolve("to Tensor.float Tensor.double type_as contiguous clone"))
LOSSES = {
    op: inspect.signature(op)
    for op in resolve("""
    F.binary_cross_entropy F.binary_cross_entropy_with_logits F.cosine_embedding_loss
    F.cross_entropy F.ctc_loss F.gaussian_nll_loss F.hinge_embedding_loss F.huber_loss F.kl_div
    F.l1_loss F.margin_ranking_loss F.mse_loss F.multi_margin_loss F.multilabel_margin_loss
    F.multilabel_soft_margin_loss F.nll_loss F.poisson_nll_loss F.smooth_l1_loss
    F.soft_margin_loss F.triplet_margin_loss
    """)
}
REDUCING = SUMS | MEANS | set(LOSSES)


class Term(NamedTuple):
    """A sum, and the number of elements that went into it. Any other tensor counts as one."""

    value: Any
    elements: Any


@dataclass
class Step:
    op: str | None
    args: Any
    kwargs: Any


def cannot_weight(why: str) -> NestvmapError:
    return NestvmapError(
        f"The model's own loss cannot be weighted as on a padded batch: {why}. Give the Trainer a "
        "compute_loss_func, which sees the outputs of the whole batch. See docs/recipes.md#trainer."
    )


class Watch(TorchFunctionMode):
    """Notes how each tensor with no dims comes from sums."""

    def __init__(self) -> None:
        self.known: dict[int, tuple[Tensor, Term | Step]] = {}  # the tensor keeps its id alive
        self.grad_mode = torch.is_grad_enabled()
        self.spread: list[Term | Step] = []  # floats that went back into a tensor with dims

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op not in REDUCING and not (
            self.known and any(id(x) in self.known for x in operands((*args, kwargs), []))
        ):
            return op(*args, **kwargs)
        tensors = [x for x in operands((args, kwargs), []) if isinstance(x, Tensor)]
        node: Term | Step | None = None
        if torch.is_grad_enabled() != self.grad_mode:  # the formula would have other gradients
            out = op(*args, **kwargs)
        elif any(id(x) in self.known for x in tensors):
            if op in CASTS and id(args[0]) in self.known:
                node = self.node(args[0])
            elif all(id(x) in self.known or x.ndim == 0 for x in tensors):
                node = Step(
                    resolve_name(op), *pytree.tree_map_only(Tensor, self.node, (args, kwargs))
                )
            else:
                floats = [x for x in tensors if x.ndim == 0 and x.is_floating_point()]
                self.spread += [self.node(x) for x in floats if id(x) in self.known]
            out = op(*args, **kwargs)
        elif op in LOSSES:
            out, node = _loss(op, LOSSES[op].bind(*args, **kwargs).arguments)
        else:
            out = op(*args, **kwargs)
            if (op in SUMS or op in MEANS) and out.ndim == 0:
                node = _reduced(tensors[0], op in MEANS)
        if node is not None and isinstance(out, Tensor):
            self.known[id(out)] = out, node
        elif op not in CASTS or id(args[0]) != id(out):
            self.known.pop(id(out), None)  # it has been written to
        return out

    def node(self, x: Tensor) -> Term | Step:
        return self.known[id(x)][1] if id(x) in self.known else Term(x.clone(), 1)

    def write(self, loss: Tensor, named: Mapping[str, Tensor]) -> tuple[str, list[Term]]:
        """The formula of `loss` and its terms. The parts in `named` appear by their names."""
        names = {id(self.known[id(x)][1]): k for k, x in named.items() if id(x) in self.known}
        terms: list[Term] = []

        def plain(x: Any) -> Any:
            if id(x) in names:
                return {"name": names[id(x)]}
            if type(x) is Term:
                terms.append(x)
                return {"term": len(terms) - 1}
            if type(x) is Step and x.op is not None:
                kwargs = {key: plain(value) for key, value in x.kwargs.items()}
                return {"op": x.op, "args": plain(x.args), "kwargs": kwargs}
            if type(x) in (tuple, list):
                return list(map(plain, x))
            if x is None or type(x) in (bool, int, float, str):
                return x
            if isinstance(x, float):  # NumPy's
                return float(x)
            raise cannot_weight("it depends on a size, or on more than arithmetic on sums")

        return json.dumps(plain(self.node(loss))), terms


def elements_in(x: Any) -> int:
    """How many went into all the sums of some steps."""
    if type(x) is Term:
        return x.elements
    if type(x) is Step:
        return elements_in([*x.args, *x.kwargs.values()])
    return sum(map(elements_in, x)) if type(x) in (tuple, list) else 0


def _reduced(x: Tensor, mean: bool) -> Term | Step:
    wide = torch.promote_types(x.dtype, torch.float32) if x.is_floating_point() else None
    total = Term(x.sum(dtype=wide), x.numel())
    return _ratio(total, x.numel()) if mean else total


def _ratio(total: Term, count: Any) -> Step:
    return Step("mean", (total, Term(count, total.elements)), {})


def _loss(op: Any, given: dict[str, Any]) -> tuple[Tensor, Term | Step | None]:
    """One of torch's losses, and its sums."""
    how, first = given.get("reduction", "mean"), next(iter(given.values()))
    old_style = given.get("size_average") is not None or given.get("reduce") is not None
    weighted = op in (F.mse_loss, F.l1_loss) and given.get("weight") is not None
    if how == "none" or old_style or (weighted and how == "mean"):
        return op(**given), None
    if op not in (F.cross_entropy, F.nll_loss) or given["target"].is_floating_point():
        if how == "mean" and op is not F.ctc_loss:
            each = op(**given | {"reduction": "none"})
            total = Term(each.sum(), first.numel())
            return each.mean(), _ratio(total, each.numel())
        if how == "batchmean":  # an example with no rows has no mean
            total = Term(op(**given | {"reduction": "sum"}), first.numel())
            rows = first.shape[0] if first.ndim else 1
            return total.value / rows, _ratio(total, rows)
        out = op(**given)
        total = Term(out.clone(), first.numel())
        if how == "sum":
            return out, total
        rows = first.shape[1] if first.ndim > 2 else 1  # of `ctc_loss`
        return out, _ratio(Term(out * rows, total.elements), rows)
    total = Term(op(**given | {"reduction": "sum"}), first.numel())
    if how == "sum":
        return total.value.clone(), total
    target, weight = given["target"], given.get("weight")
    counted = target != given.get("ignore_index", -100)
    count = (counted if weight is None else weight[target * counted] * counted).sum()
    return total.value / count, _ratio(total, count)


def _mean(total: Tensor, count: Tensor) -> Tensor:
    """Of nothing it is NaN, and as in torch's own losses that does not reach the gradients."""
    return (total / count.where(count != 0, 1)).where(count != 0, torch.nan)


def evaluate(formula: str, terms: Sequence[Tensor], named: Mapping[str, Tensor]) -> Tensor:
    def value(node: dict[str, Any]) -> Any:
        if "term" in node or "name" in node:  # a copy, as a step may work in place
            return (terms[node["term"]] if "term" in node else named[node["name"]]).clone()
        if "op" not in node:
            return node
        op = _mean if node["op"] == "mean" else pkgutil.resolve_name(node["op"])
        return op(*node["args"], **node["kwargs"])

    return json.loads(formula, object_hook=value)
