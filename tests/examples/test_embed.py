"""examples/embed.py, with a tiny model in a folder."""

import runpy
from pathlib import Path

import pytest
import torch
import transformers

example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "embed.py"))
read_texts = example["read_texts"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    path = tmp_path / "texts.txt"
    path.write_bytes(newline.join(["café ", "", " \t", "a\u2028b", ""]).encode(encoding))
    assert read_texts(path) == ["café", "a\u2028b"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        (b" \n\n", "is empty"),
        ("tea\ncafé\n".encode("cp1252"), "Line 2 .* not valid UTF-8"),
        ("tea".encode("utf-16-le"), "without a byte order mark"),
    ],
)
def test_bad_files(tmp_path, content, message):
    path = tmp_path / "texts.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        read_texts(path)


def test_all_contenders_agree_and_long_texts_are_cut(tmp_path, capsys):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "a", "of", "."]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(tmp_path)
    config = transformers.BertConfig(
        vocab_size=len(words),
        hidden_size=12,
        num_hidden_layers=1,
        intermediate_size=16,
        max_position_embeddings=32,
    )
    transformers.BertModel(config).save_pretrained(tmp_path)

    texts = read_texts(example["SENTENCES"])[:40]
    model, token_lists = example["load"](str(tmp_path), texts, "cpu")
    assert max(map(len, token_lists)) == 32
    assert "limit of 32 tokens" in capsys.readouterr().out
    results = {name: run() for name, run in example["contenders"](model, token_lists).items()}
    for result in results.values():
        torch.testing.assert_close(result, results["loop"])
    assert example["compare"](model, token_lists).keys() == results.keys()
