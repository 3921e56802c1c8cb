"""transformers' `Trainer`, on batches that are not padded. It needs transformers and accelerate."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
import transformers
from torch import nn

from nestvmap._compat._torch import pytree
from nestvmap.nested import Jagged
from nestvmap.trainer.collator import PADDING_COLLATORS, Collator
from nestvmap.trainer.model import Unpadded, unwrapped
from nestvmap.transform import vmap

__all__ = ["Trainer"]

IGNORED = -100  # what transformers pads labels and predictions with


class Trainer(transformers.Trainer):
    """Runs an unmodified model on each example as a batch of one, through `nestvmap.vmap`.

    It takes the arguments of `transformers.Trainer`, and gives its loss and its update. In a
    `compute_loss_func`, outputs and labels that have a value for each token are `Jagged`.
    Predictions and metrics see them padded with -100, as usual. `vmap_options` are keyword
    arguments for `vmap`.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        *rest: Any,
        vmap_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, args, data_collator or Collator(), *rest, **kwargs)
        if self.args.n_gpu > 1:
            raise ValueError(
                "nn.DataParallel cannot split a Jagged between GPUs. Start one process for each "
                "with torchrun, or choose one with CUDA_VISIBLE_DEVICES."
            )
        if self.accelerator.dispatch_batches is None:  # it can send only tensors to other ranks
            self.accelerator.dataloader_config.dispatch_batches = False
        # A loss function that comes with a padding collator is written for padded tensors.
        if type(data_collator) in PADDING_COLLATORS and self.compute_loss_func is None:
            self.data_collator = Collator(data_collator)
        if self.label_smoother is not None:
            self.label_smoother: Any = functools.partial(_smoothed, self.label_smoother)
        self.vmap_options = {"randomness": "different", **(vmap_options or {})}
        self._checked: dict[Any, Any] = {}

    def _unpadded(self, model: nn.Module) -> Unpadded:
        if isinstance(model, Unpadded):
            return model
        own_loss = self.compute_loss_func is None
        return Unpadded(model, self.model, self.vmap_options, self._checked if own_loss else None)

    def training_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """The model is wrapped this early for subclasses that replace `compute_loss`."""
        return super().training_step(self._unpadded(model), *args, **kwargs)

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        out = super().prediction_step(self._unpadded(model), inputs, *args, **kwargs)
        if "inputs" in self.args.include_for_metrics:  # the caller gathers them next
            inputs.update(_padded(dict(inputs)))
        return _padded(out)

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        # A decoder that is not shown the labels needs its inputs, which a padding collator adds.
        shift = getattr(unwrapped(self.model), "prepare_decoder_input_ids_from_labels", None)
        hidden = self.compute_loss_func or self.label_smoother
        labels = inputs.get("labels")
        if shift and hidden and isinstance(labels, Jagged) and "decoder_input_ids" not in inputs:
            inputs["decoder_input_ids"] = vmap(lambda y: shift(labels=y[None])[0])(labels)
        return super().compute_loss(self._unpadded(model), inputs, *args, **kwargs)


def _smoothed(
    smoother: Any, outputs: Any, labels: Any, shift_labels: bool = False, **kwargs: Any
) -> Any:
    """transformers' label smoothing, over the packed tokens."""
    logits = outputs["logits"] if isinstance(outputs, Mapping) else outputs[0]
    if not isinstance(logits, Jagged):
        return smoother(outputs, _padded(labels), shift_labels, **kwargs)
    if shift_labels:
        labels = vmap(lambda y: F.pad(y, (0, 1), value=IGNORED)[1:])(labels)
    return smoother([logits.values()], labels.values(), **kwargs)


def _padded(tree: Any) -> Any:
    def pad(x: Any) -> Any:
        return x.to_padded(IGNORED) if isinstance(x, Jagged) else x

    return pytree.tree_map(pad, tree, is_leaf=lambda x: isinstance(x, Jagged))
