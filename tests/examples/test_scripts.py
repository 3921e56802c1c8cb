"""examples/decode.py, per_example_grads.py and rerank.py, with tiny models in a folder."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")
EXAMPLES = Path(__file__).parents[2] / "examples"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "is", "a", "of", "."]
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(script, model, *arguments):
        tokenizer = transformers.BertTokenizer({word: i for i, word in enumerate(WORDS)})
        tokenizer.eos_token, tokenizer.chat_template = ".", "{{ messages[0].content }}"
        tokenizer.save_pretrained(tmp_path)
        model.save_pretrained(tmp_path)
        monkeypatch.setattr(sys, "argv", [script, "--model", str(tmp_path), *arguments])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_decode(run):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, initializer_range=1.0))
    out = run("decode.py", model, "--tokens", "8")
    assert "The loop gives the same" in out
    assert len(set(re.findall(r"\[(\d+) tokens\]", out))) > 1


def test_rerank(run):
    model = transformers.BertModel(transformers.BertConfig(**SIZES))
    out = run("rerank.py", model, "--top", "3", "the is a", "of")
    assert "The loop gives the same 512 scores" in out
    assert len(re.findall(r"^  \d\.\d\d  ", out, re.MULTILINE)) == 6


def test_per_example_grads(run):
    model = transformers.BertModel(transformers.BertConfig(**SIZES))
    out = run("per_example_grads.py", model, "--steps", "2", "--batch", "6", "--noise", "1")
    assert "difference from the loop" in out and "step   1" in out
