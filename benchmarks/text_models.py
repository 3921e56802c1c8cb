"""BERT and Llama as they come, under vmap and beside the three ways that they are batched by hand.

`gpu.py` times these. The weights are random, so nothing is downloaded. BERT gives the mean of a
text's hidden states, and Llama the mean loss of its tokens.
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

TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64}
SORTED_BATCHES = 4


class Bert:
    """BERT-base, with its dropout."""

    def __init__(self, tiny: bool) -> None:
        import transformers

        config = transformers.BertConfig(**(TINY | {"num_attention_heads": 2} if tiny else {}))
        self.model: Any = transformers.BertModel(config, add_pooling_layer=False)

    def one(self, ids: Tensor) -> Tensor:
        return self.model(ids[None]).last_hidden_state[0].mean(0)

    def padded(self, ids: Tensor) -> Tensor:
        mask = ids != 0
        states = self.model(ids, attention_mask=mask).last_hidden_state
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    @staticmethod
    def layer(layer: Any, h: Tensor) -> Tensor:
        """The model's own forward does not take a torch.nested tensor, so this restates a layer."""
        own = layer.attention.self
        q, k, v = (
            project(h).unflatten(-1, (own.num_attention_heads, -1)).transpose(1, 2)
            for project in (own.query, own.key, own.value)
        )
        context = F.scaled_dot_product_attention(q, k, v, dropout_p=own.dropout.p * own.training)
        h = layer.attention.output(context.transpose(1, 2).flatten(2), h)
        return layer.output(layer.intermediate(h), h)

    def nested(self, layer: Any, nest: Any, ids: Tensor, positions: Tensor) -> Tensor:
        h = nest(self.model.embeddings(ids[None], torch.zeros_like(ids)[None], positions[None])[0])
        for each in self.model.encoder.layer:
            h = layer(each, h)
        rows = h.values().float()  # `h.mean(1)` has no gradient
        return torch.segment_reduce(rows, "mean", offsets=h.offsets(), unsafe=True).to(h.dtype)


class Llama:
    """A Llama of BERT-base's depth and width, with grouped heads and 32,000 tokens."""

    def __init__(self, tiny: bool) -> None:
        import transformers

        base = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12}
        heads = 4 if tiny else 12
        config = transformers.LlamaConfig(
            **(TINY if tiny else base), num_attention_heads=heads, num_key_value_heads=heads // 2
        )
        self.model: Any = transformers.LlamaForCausalLM(config)

    def one(self, ids: Tensor) -> Tensor:
        return self.model(ids[None], labels=ids[None], use_cache=False).loss

    def padded(self, ids: Tensor) -> Tensor:
        """Padding comes last, so the causal mask hides it and torch may use its flash kernel."""
        logits, labels = self.model(ids, use_cache=False).logits, F.pad(ids[:, 1:], (0, 1))
        losses = _losses(logits.flatten(0, 1), labels.flatten()).view_as(labels)
        return losses.sum(1) / (labels != 0).sum(1)

    @staticmethod
    def layer(layer: Any, h: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def heads(project: Any, repeats: int, turned: bool) -> Tensor:
            x = project(normed).unflatten(-1, (-1, own.head_dim))
            if turned:
                first, second = x.chunk(2, -1)
                x = x * cos + torch.cat([-second, first], -1) * sin
            if repeats > 1:  # its attention takes no grouped heads
                x = torch.stack([x] * repeats, 3).flatten(2, 3)
            return x.transpose(1, 2)

        def norm(module: Any, x: Tensor) -> Tensor:
            return F.rms_norm(x, module.weight.shape, module.weight, module.variance_epsilon)

        own, normed = layer.self_attn, norm(layer.input_layernorm, h)
        group = own.num_key_value_groups
        q, k, v = map(heads, (own.q_proj, own.k_proj, own.v_proj), (1, group, group), (1, 1, 0))
        context = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        h = h + own.o_proj(context.transpose(1, 2).flatten(2))
        return h + layer.mlp(norm(layer.post_attention_layernorm, h))

    def nested(self, layer: Any, nest: Any, ids: Tensor, positions: Tensor) -> Tensor:
        body = self.model.model
        h = body.embed_tokens(ids)
        angles = [nest(x[0, :, None]) for x in body.rotary_emb(h, positions[None])]
        h = nest(h)
        for each in body.layers:
            h = layer(each, h, *angles)
        labels = ids.masked_fill(positions == 0, 0).roll(-1)
        losses = _losses(self.model.lm_head(body.norm(h.values())), labels)
        sums = torch.segment_reduce(losses, "sum", offsets=h.offsets(), unsafe=True)
        return sums / (h.offsets().diff() - 1)


def _losses(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels, ignore_index=0, reduction="none")


def contenders(
    job: Bert | Llama, lengths: list[int], layer: Callable[..., Tensor]
) -> dict[str, Any]:
    """Each has its input ready in its own layout. `layer` is the job's, compiled."""
    device, sizes = job.model.device, torch.tensor(lengths)
    tokens = torch.randint(1, job.model.config.vocab_size, (sum(lengths),), device=device)
    texts = tokens.split(lengths)

    def pad(rows: Tensor) -> Tensor:
        return pad_sequence([texts[i] for i in rows.tolist()], batch_first=True)

    order = sizes.argsort()
    batches, restore = list(map(pad, order.chunk(SORTED_BATCHES))), order.argsort().to(device)
    positions = torch.cat([torch.arange(n) for n in lengths]).to(device)
    nest = partial(
        torch.nested.nested_tensor_from_jagged,
        offsets=F.pad(sizes.cumsum(0), (1, 0)).to(device),
        min_seqlen=min(lengths),
        max_seqlen=max(lengths),
    )
    mapped = nestvmap.vmap(job.one, randomness="different", fallback="error")
    return {
        "loop": lambda: torch.stack([job.one(ids) for ids in texts]),
        "nestvmap": partial(mapped, nestvmap.jagged(list(texts))),
        "padded": partial(job.padded, pad(torch.arange(len(lengths)))),
        "sorted": lambda: torch.cat([job.padded(ids) for ids in batches])[restore],
        "torch.nested": partial(job.nested, layer, nest, tokens, positions),
    }
