"""A model that takes a ragged batch as it takes a padded one, and gives the same loss."""

from __future__ import annotations

import contextlib
import inspect
import re
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nestvmap._compat._torch import pytree
from nestvmap.errors import RaggedShapeError
from nestvmap.nested import Jagged
from nestvmap.trainer.formula import Term, Watch, cannot_weight, elements_in, evaluate
from nestvmap.transform import vmap

TOLERANCE = 0.02  # between two batch sizes, in half precision too
UNEQUAL = "it is not the same formula for all examples"


class Unpadded(nn.Module):
    """Stands for `module`, which is `model` or wraps it for several ranks.

    `checked` remembers for each formula which of its terms add up over the examples. Without it
    the loss is left as it is, with a value for each example.
    """

    def __init__(
        self, module: nn.Module, model: Any, options: Mapping[str, Any], checked: Any
    ) -> None:
        super().__init__()
        self.module, self.options, self.training = module, options, module.training
        vars(self).update(_model=model, _checked=checked)  # not as a second child

    def __getattr__(self, name: str) -> Any:
        module = super().__getattr__("module")
        return module if name == "module" else getattr(module, name)

    def _get_name(self) -> str:
        """By this the Trainer tells whether label smoothing has to shift the labels."""
        return type(unwrapped(self._model)).__name__

    def forward(self, **inputs: Any) -> Any:
        module, model, own_loss = self.module, self._model, self._checked is not None
        if not any(isinstance(x, (list, Jagged)) for x in inputs.values()):
            return module(**inputs)  # it is padded, or needs no padding
        batch = {k: x for k, x in inputs.items() if _has_rows(x)}
        shared = {k: x for k, x in inputs.items() if k not in batch}
        listed = {k for k, x in batch.items() if isinstance(x, list)}
        balance = _router_loss(model)

        def as_batch(example: dict[str, Any]) -> dict[str, Any]:
            return shared | {k: [x] if k in listed else x[None] for k, x in example.items()}

        def one(example: dict[str, Any]) -> Any:
            given = as_batch(example)
            out, *loss = _watched(module, given, balance)[:3] if own_loss else [module(**given)]
            flat = set(map(id, _routed(out)))  # they have no batch dim
            squeeze = lambda x: x if id(x) in flat else x.squeeze(0)
            return pytree.tree_map_only(Tensor, squeeze, out), loss

        try:
            out, loss = vmap(one, **self.options)(batch)
        except RaggedShapeError as error:
            if "`result[1]" in str(error):  # the terms
                raise cannot_weight(UNEQUAL) from None
            raise
        named = {}
        if balance and _routed(out):
            named["aux_loss"] = out["aux_loss"] = balance(out, inputs.get("attention_mask"))
        if not loss or loss[0] is None:
            return out
        (formula, *others), terms = loss
        if set(others) - {formula}:
            raise cannot_weight(UNEQUAL)
        key = tuple(re.findall('".*?"', formula))
        if others and key not in self._checked:
            i = _telling_example(terms)
            pair = [as_batch({k: x[j] for k, x in batch.items()}) for j in (i, i - 1)]
            self._checked[key] = _check(model, pair, list(batch), formula, balance)
        adds = self._checked[key] if others else [True] * len(terms)
        total = evaluate(formula, list(map(_pooled, terms, adds)), named)
        if not isinstance(out, Mapping):
            return total, *out[1:]
        out["loss"] = total  # type: ignore[index]
        return out


def unwrapped(model: Any) -> Any:
    """Without peft's wrapper."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _has_rows(x: Any) -> bool:
    return isinstance(x, (list, Jagged)) or (isinstance(x, Tensor) and x.ndim > 0)


def _watched(module: Any, inputs: dict[str, Any], balance: Any) -> tuple[Any, ...]:
    """The model's outputs, the formula and terms of its loss if it has one, and the watch."""
    with Watch() as watch:
        out = module(**inputs)
    loss = _loss_in(out)
    if isinstance(out, Tensor) or not isinstance(loss, Tensor) or loss.ndim:
        return out, None, [], watch
    named = {"aux_loss": out["aux_loss"]} if balance and _routed(out) else {}
    return out, *watch.write(loss, named), watch


def _loss_in(out: Any) -> Any:
    return out.get("loss") if isinstance(out, Mapping) else out[0]


def _pooled(term: Term, adds: bool) -> Tensor:
    if adds:
        return term.value.sum(0)
    if not term.value.isclose(term.value[0], equal_nan=True).all():
        raise cannot_weight("a part of it is no sum or mean, and differs between examples")
    return term.value[0]


def _telling_example(terms: list[Term]) -> int:
    """The smallest of those with the fewest zeros, which an example with no label has."""
    zeros = sum((term.value == 0).reshape(len(term.value), -1).all(1) for term in terms)
    ranks = zip(zeros.tolist(), sum(term.elements for term in terms).tolist())  # type: ignore[union-attr]
    return min(enumerate(ranks), key=lambda pair: pair[1])[0]


def _check(
    model: Any, pair: list[dict[str, Any]], mapped: list[str], formula: str, balance: Any
) -> list[bool]:
    """Which terms add up over the examples. The others must be the same for all.

    The model itself says so, on two examples alone and together. The second is the first with
    another input of the same size, so that the pair needs no padding.
    """
    first, other = pair
    arrays = [k for k in mapped if isinstance(first[k], Tensor) and first[k].ndim > 1]
    main = getattr(model, "main_input_name", None)
    changed = [main] if main in arrays else arrays[:1]
    join = lambda a, b: a + b if isinstance(a, list) else torch.cat([a, b])

    def runs_with(source: dict[str, Any]) -> list[tuple[Any, ...]]:
        second = first | {k: _ending_in(first[k], source[k]).roll(1, 1) for k in changed}
        both = first | {k: join(first[k], second[k]) for k in mapped}
        return [_watched(model, inputs, balance) for inputs in (first, second, both, both)]

    modes = {module: module.training for module in model.modules()}
    device = next(first[k].device for k in mapped if isinstance(first[k], Tensor))
    devices = [] if device.type == "cpu" else [device]
    try:
        model.eval()
        with torch.no_grad(), torch.random.fork_rng(devices, device_type=device.type):
            runs = []
            with contextlib.suppress(Exception):  # a model may count its special tokens
                runs = runs_with(other)
            runs = runs or runs_with(first)
    finally:
        for module, training in modes.items():
            module.training = training
    if any(text != formula for _, text, _, _ in runs):
        raise cannot_weight("its formula changes with the batch size, or in evaluation mode")
    out, _, terms, watch = runs[2]
    named = {"aux_loss": out["aux_loss"]} if balance and _routed(out) else {}
    # The router loss does this, and is taken again from the whole batch.
    if not named and elements_in(watch.spread) != elements_in(runs[0][3].spread):
        raise cannot_weight("it uses a sum or mean over the batch within each example")
    loss = _loss_in(out).float()
    ours = evaluate(formula, [torch.as_tensor(term.value) for term in terms], named)
    if not ours.to(loss).isclose(loss, TOLERANCE, TOLERANCE, equal_nan=True):
        raise cannot_weight("it is more than arithmetic on sums")
    if named:
        mask = first.get("attention_mask")
        ours = balance(out, None if mask is None else join(mask, mask))
        if not torch.allclose(ours.float(), out["aux_loss"].float(), TOLERANCE):
            raise cannot_weight("its router loss is not transformers' usual one")
    return [_adds_up(*values) for values in zip(*(terms for _, _, terms, _ in runs))]


def _ending_in(x: Tensor, other: Tensor) -> Tensor:
    return torch.cat([x, other], 1)[:, other.shape[1] :]


def _adds_up(a: Term, b: Term, both: Term, again: Term) -> bool:
    adds = both.elements != a.elements
    x, y, got, other = (torch.as_tensor(term.value).float() for term in (a, b, both, again))
    error = (got - x - y if adds else (got - x).abs() + (got - y).abs()).abs()
    draws = not got.equal(other)  # also in evaluation mode, so only the sizes can be compared
    wrong = not draws and (error > TOLERANCE * (x.abs() + y.abs()) + 1e-5).any()
    if wrong or (adds and both.elements != a.elements + b.elements):
        raise cannot_weight("it compares examples with each other, or is no sum or mean over them")
    return adds


def _routed(out: Any) -> Any:
    """The router logits behind the auxiliary loss of a mixture of experts."""
    found = isinstance(out, Mapping) and isinstance(out.get("aux_loss"), Tensor)
    return out.get("router_logits") or () if found else ()


def _router_loss(model: Any) -> Any:
    """That loss from a batch's outputs. It is a product of means, so examples have no share."""
    model = unwrapped(model)
    modules = [sys.modules.get(kind.__module__) for kind in type(model).__mro__]
    found = (getattr(module, "load_balancing_loss_func", None) for module in modules)
    if (function := next(filter(None, found), None)) is None:
        return None
    top_k = getattr(model, "num_experts_per_tok", None)
    top_k = top_k or getattr(model.config.get_text_config(), "num_experts_per_tok", None)
    if not top_k or list(inspect.signature(function).parameters)[2:] != ["top_k", "attention_mask"]:
        return None

    def rows(x: Any, dims: int) -> Tensor:
        return x.values() if isinstance(x, Jagged) else x.flatten(0, -dims)

    def balance(out: Any, mask: Any) -> Tensor:
        logits = tuple(rows(x, 2) for x in out["router_logits"])
        mask = None if mask is None or mask.all() else rows(mask, 1)[None]
        return function(logits, logits[0].shape[-1], top_k, mask)

    return balance
