"""Unmodified library models, with tiny random weights, against the loop."""

import pytest
import torch
import transformers
from support import NON_EMPTY, batch, check
from torch import nn

# transformers branches on whether there is more than one token, so a single one would split.
SEVERAL = (2, 3, 7, 4, 4, 23, 2)
SMALL = {
    "vocab_size": 5,
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
    "initializer_range": 0.2,
}
both_attentions = pytest.mark.parametrize("attention", ["sdpa", "eager"])


def tokens(lengths):
    return batch(lengths, dtype=torch.int64)


@both_attentions
def test_bert(attention):
    config = transformers.BertConfig(**SMALL, attn_implementation=attention)
    model = transformers.BertModel(config).eval()

    def f(ids):
        out = model(ids[None])
        masked = model(ids[None], attention_mask=(torch.arange(ids.shape[0]) != 1)[None])
        return out.last_hidden_state[0], out.pooler_output[0], masked.last_hidden_state[0]

    check(f, tokens(SEVERAL))


@both_attentions
def test_gpt2(attention):
    config = transformers.GPT2Config(
        **SMALL, bos_token_id=0, eos_token_id=0, attn_implementation=attention
    )
    model = transformers.GPT2LMHeadModel(config).eval()

    def f(ids):
        out = model(ids[None], labels=ids[None])
        return out.loss, out.logits[0]

    check(f, tokens(SEVERAL))


@both_attentions
def test_llama(attention):
    config = transformers.LlamaConfig(**SMALL, num_key_value_heads=1, attn_implementation=attention)
    model = transformers.LlamaForCausalLM(config).eval()
    check(lambda ids: model(ids[None]).logits[0], tokens(SEVERAL))


def test_t5_encoder():
    config = transformers.T5Config(
        vocab_size=5, d_model=8, d_kv=4, d_ff=16, num_layers=2, num_heads=2
    )
    model = transformers.T5EncoderModel(config).eval()
    check(lambda ids: model(ids[None]).last_hidden_state[0], tokens(SEVERAL))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("batched", [False, True])
def test_torch_transformer(batched, training):
    model = nn.Transformer(8, 2, 1, 1, 16, dropout=0.0, batch_first=True).train(training)

    def f(source, target):
        future = model.generate_square_subsequent_mask(target.shape[0])
        if batched:
            source, target = source[None], target[None]
        return model(source, target, tgt_mask=future)

    # Unbatched, the model's own Python asks whether the two lengths are equal. Here none are.
    check(f, batch(NON_EMPTY, 8), batch((1, 5, 2, 1, 3, 3, 6), 8))
