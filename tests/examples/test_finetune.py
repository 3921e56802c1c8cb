"""examples/finetune.py, with a tiny model in a folder."""

import importlib
from pathlib import Path

import pytest
import transformers


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("finetune")


def test_both_runs_learn_the_same(example, tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "a", "##s", "of"]
    tokenizer = transformers.BertTokenizer({word: i for i, word in enumerate(words)})
    assert example.encode(tokenizer, "As, of the?", 16)["labels"] == [-100, -100, 1, 0, 3, -100]
    tokenizer.save_pretrained(tmp_path)
    sizes = {"hidden_size": 12, "intermediate_size": 16, "max_position_embeddings": 16}
    config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path)

    texts, options = example.parse(["--model", str(tmp_path), "--epochs", "1", "--batch", "8"])
    ours, padded = (example.run(texts[:31], options, padded) for padded in (False, True))
    assert len(ours["restored"]) == 6 and ours["restored"] == padded["restored"]
    for name in ("mean loss", "F1"):
        assert ours["figures"][name] == pytest.approx(padded["figures"][name])


def test_too_few_texts(example, tmp_path):
    (tmp_path / "texts.txt").write_text("One.\n...\nTwo.\n")
    with pytest.raises(SystemExit, match="Only 2 lines"):
        example.parse([str(tmp_path / "texts.txt")])
