"""The manual's class for sentence-transformers, in that library's own trainer."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close

import nestvmap

datasets, library = pytest.importorskip("datasets"), pytest.importorskip("sentence_transformers")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefg"]


def recipe():
    page = (Path(__file__).parents[1] / "docs" / "recipes.md").read_text()
    (code,) = re.findall(r"```python\n(from sentence_transformers .*?)```", page, re.DOTALL)
    strict = lambda f, **options: nestvmap.vmap(f, fallback="error", split="error", **options)
    names = {"torch": torch, "Jagged": nestvmap.Jagged, "vmap": strict}
    exec(code, names)
    return names["UnpaddedSentenceTransformer"]


def test_sentence_transformers_trains_as_with_padding(tmp_path):
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    off = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(vocab_size=len(WORDS), intermediate_size=8, **sizes, **off)
    transformers.BertModel(config).save_pretrained(tmp_path)
    transformers.BertTokenizer({word: i for i, word in enumerate(WORDS)}).save_pretrained(tmp_path)
    pairs = {"query": ["a", "b c", "d", "e f g"], "passage": ["a b c d", "c", "d d e", "g a"]}
    steps = {"optim": "sgd", "learning_rate": 0.1, "max_steps": 2, "save_strategy": "no"}
    args = library.SentenceTransformerTrainingArguments(tmp_path, use_cpu=True, **steps)
    seen = []
    for kind in (library.SentenceTransformer, recipe()):
        model = kind(str(tmp_path), device="cpu")
        data, loss = datasets.Dataset.from_dict(pairs), MultipleNegativesRankingLoss(model)
        trainer = library.SentenceTransformerTrainer(model, args, data, loss=loss)
        seen.append(
            [trainer.train().training_loss, model.state_dict(), model.encode(pairs["query"])]
        )
    assert_close(seen[1], seen[0], rtol=1e-4, atol=1e-5)
    model.save(str(tmp_path / "saved"))
    loaded = library.SentenceTransformer(str(tmp_path / "saved"), device="cpu")
    assert_close(loaded.encode(pairs["query"]), seen[1][2])
