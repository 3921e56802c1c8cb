"""An unmodified BERT under vmap, beside the three ways that it is batched by hand.

`gpu.py` times these. The weights are random, so nothing is downloaded, and there is no dropout, so
every contender can be checked against the loop. Each gives the mean of a sentence's hidden states.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import nestvmap

TINY = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
SORTED_BATCHES = 4


def untrained(tiny: bool) -> Any:
    """BERT-base, unless `tiny`."""
    import transformers

    sizes = TINY if tiny else {}
    config = transformers.BertConfig(
        **sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0, attn_implementation="sdpa"
    )
    return transformers.BertModel(config, add_pooling_layer=False)


def nested_layer(layer: Any, h: Tensor) -> Tensor:
    """The model's own forward does not take a torch.nested tensor, so this restates one layer."""
    own = layer.attention.self
    q, k, v = (
        project(h).unflatten(-1, (own.num_attention_heads, -1)).transpose(1, 2)
        for project in (own.query, own.key, own.value)
    )
    context = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
    h = layer.attention.output.LayerNorm(layer.attention.output.dense(context) + h)
    return layer.output.LayerNorm(layer.output.dense(F.gelu(layer.intermediate.dense(h))) + h)


def contenders(model: Any, lengths: list[int], layer: Callable[..., Tensor]) -> dict[str, Any]:
    """Each has its input ready in its own layout. `layer` is `nested_layer`, compiled."""
    device, sizes = model.device, torch.tensor(lengths)
    tokens = torch.randint(1, model.config.vocab_size, (sum(lengths),), device=device)
    sentences = tokens.split(lengths)

    def one(ids: Tensor) -> Tensor:
        return model(ids[None]).last_hidden_state[0].mean(0)

    def masked(ids: Tensor) -> Tensor:
        mask = ids != 0
        states = model(ids, attention_mask=mask).last_hidden_state
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def pad(rows: Tensor) -> Tensor:
        return pad_sequence([sentences[i] for i in rows.tolist()], batch_first=True)

    order = sizes.argsort()
    batches, restore = list(map(pad, order.chunk(SORTED_BATCHES))), order.argsort().to(device)
    offsets = F.pad(sizes.cumsum(0), (1, 0)).to(device)
    positions = torch.cat([torch.arange(n) for n in lengths]).to(device)

    def nested() -> Tensor:
        h = model.embeddings(tokens[None], torch.zeros_like(tokens)[None], positions[None])[0]
        bounds = {"min_seqlen": min(lengths), "max_seqlen": max(lengths)}
        h = torch.nested.nested_tensor_from_jagged(h, offsets, **bounds)
        for each in model.encoder.layer:
            h = layer(each, h)
        rows = h.values().float()  # `h.mean(1)` has no gradient
        return torch.segment_reduce(rows, "mean", offsets=offsets, unsafe=True).to(h.dtype)

    return {
        "loop": lambda: torch.stack([one(ids) for ids in sentences]),
        "nestvmap": partial(nestvmap.vmap(one, fallback="error"), nestvmap.jagged(list(sentences))),
        "padded": partial(masked, pad(torch.arange(len(lengths)))),
        "sorted": lambda: torch.cat([masked(ids) for ids in batches])[restore],
        "njt+compile": nested,
    }
