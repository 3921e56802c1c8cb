"""The batches of transformers' collators, without their padding."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers

from nestvmap.data import collate

# They treat each example on its own, apart from the padding.
PADDING_COLLATORS = (
    transformers.DataCollatorForLanguageModeling,
    transformers.DataCollatorForSeq2Seq,
    transformers.DataCollatorForTokenClassification,
    transformers.DataCollatorWithPadding,
)


class Collator:
    """Makes every array ragged in its first dim, after `padding` has seen each example alone."""

    def __init__(self, padding: Any = None) -> None:
        self.padding = copy.copy(padding)
        if padding is not None:
            self.padding.pad_to_multiple_of = None
            self.tokenizer = padding.tokenizer  # the Trainer saves it with the model

    def __call__(self, samples: Sequence[Any]) -> Any:
        if self.padding is not None:
            samples = [{k: x[0] for k, x in self.padding([sample]).items()} for sample in samples]
        return collate(list(map(_as_the_model_takes_it, samples)), ragged_dims=1)


def _as_the_model_takes_it(sample: Any) -> dict[str, Any]:
    """The names and dtypes that transformers' default collator gives."""
    fields = sample if isinstance(sample, Mapping) else vars(sample)
    return {
        "labels" if key in ("label", "label_ids") else key: (
            torch.tensor(float(x)) if isinstance(x, float) else x
        )
        for key, x in fields.items()
        if x is not None
    }
