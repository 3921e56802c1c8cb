"""transformers' `Trainer`, on batches that are not padded. It needs transformers and accelerate."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import transformers
from torch import Tensor, nn

from nestvmap._compat._torch import pytree
from nestvmap.data import collate
from nestvmap.nested import Jagged
from nestvmap.transform import vmap

__all__ = ["Trainer"]

IGNORED = -100  # what transformers pads labels and predictions with


class Trainer(transformers.Trainer):
    """Runs an unmodified model on each example as a batch of one, through `nestvmap.vmap`.

    It takes the arguments of `transformers.Trainer`, and needs a `compute_loss_func`, in which
    outputs and labels that have a value for each token are `Jagged`. Predictions and metrics see
    them padded with -100, as usual. `vmap_options` are keyword arguments for `vmap`.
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
        collator = data_collator or functools.partial(collate, ragged_dims=1)
        super().__init__(model, args, collator, *rest, **kwargs)
        if self.args.n_gpu > 1:
            raise ValueError(
                "nn.DataParallel cannot split a Jagged between GPUs. Start one process for each "
                "with torchrun, or choose one with CUDA_VISIBLE_DEVICES."
            )
        if self.accelerator.dispatch_batches is None:  # it can send only tensors to other ranks
            self.accelerator.dataloader_config.dispatch_batches = False
        self.vmap_options = {"randomness": "different", **(vmap_options or {})}

    def training_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return super().training_step(_Unpadded(model, self.vmap_options), *args, **kwargs)

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        out = super().prediction_step(_Unpadded(model, self.vmap_options), inputs, *args, **kwargs)
        if "inputs" in self.args.include_for_metrics:  # the caller gathers them next
            inputs.update(_padded(dict(inputs)))
        return _padded(out)

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        if self.compute_loss_func is None:
            raise ValueError(
                "This Trainer needs a compute_loss_func(outputs, labels, num_items_in_batch). "
                "The model's own loss would be one mean for each example, and the mean of those is "
                "not the loss of the padded batch. For a label on each token, return "
                "F.cross_entropy(outputs.logits.values(), labels.values(), reduction='sum') / "
                "num_items_in_batch. See docs/recipes.md#transformers."
            )
        return super().compute_loss(*args, **kwargs)


class _Unpadded(nn.Module):
    """Takes a collated batch as keyword arguments, as the model takes a padded one."""

    def __init__(self, module: nn.Module, options: Mapping[str, Any]) -> None:
        super().__init__()
        self.module, self.options, self.training = module, options, module.training

    def __getattr__(self, name: str) -> Any:
        module = super().__getattr__("module")
        return module if name == "module" else getattr(module, name)

    def forward(self, **inputs: Any) -> Any:
        batch = {k: x for k, x in inputs.items() if _has_rows(x)}

        def one(example: dict[str, Any]) -> Any:
            own = {k: [x] if isinstance(batch[k], list) else x[None] for k, x in example.items()}
            return pytree.tree_map_only(Tensor, lambda x: x.squeeze(0), self.module(**inputs | own))

        return vmap(one, **self.options)(batch)


def _has_rows(x: Any) -> bool:
    return isinstance(x, (list, Jagged)) or (isinstance(x, Tensor) and x.ndim > 0)


def _padded(tree: Any) -> Any:
    def pad(x: Any) -> Any:
        return x.to_padded(IGNORED) if isinstance(x, Jagged) else x

    return pytree.tree_map(pad, tree, is_leaf=lambda x: isinstance(x, Jagged))
