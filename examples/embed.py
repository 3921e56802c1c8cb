"""Embed texts of very different lengths with an unmodified transformer: no padding, no mask.

    python examples/embed.py [FILE]

FILE has one text per line. The script compares nestvmap with the loop, with one padded batch and
with batches sorted by length.
"""

from __future__ import annotations

import argparse
import codecs
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import nestvmap

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = Path(__file__).with_name("sentences.txt")
BATCH = 32
MOST_PADDED_TOKENS = 100_000  # beyond this, one padded batch takes minutes and gigabytes
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def contenders(model: Any, token_lists: list[Tensor]) -> dict[str, Callable[[], Tensor]]:
    """Four ways to compute the same (texts, width) embeddings."""

    def embed(ids: Tensor) -> Tensor:
        return model(ids[None]).last_hidden_state[0].mean(0)

    def padded(batch: list[Tensor]) -> Tensor:
        mask = pad_sequence([torch.ones_like(ids) for ids in batch], batch_first=True)
        hidden = model(pad_sequence(batch, batch_first=True), attention_mask=mask).last_hidden_state
        return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def sorted_batches() -> Tensor:
        order = torch.tensor([len(ids) for ids in token_lists]).argsort()
        parts = [padded([token_lists[i] for i in part.tolist()]) for part in order.split(BATCH)]
        return torch.cat(parts)[order.argsort()]

    return {
        "nestvmap": lambda: nestvmap.vmap(embed, fallback="error")(token_lists),
        "loop": lambda: torch.stack([embed(ids) for ids in token_lists]),
        f"sorted batches of {BATCH}": sorted_batches,
        "one padded batch": lambda: padded(token_lists),
    }


def read_texts(path: Path) -> list[str]:
    """The lines that are not blank. Exits with a message if there are none to read."""
    try:
        data = path.read_bytes()
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    encoding = next((name for mark, name in MARKS.items() if data.startswith(mark)), "utf-8")
    advice = "Save it as plain text in UTF-8, one text per line."
    try:
        content = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = len(re.split("\r\n|\r|\n", data[: error.start].decode(encoding, "replace")))
        sys.exit(f"Line {line} of {path} is not valid {encoding.upper()}. {advice}")
    if "\0" in content:
        sys.exit(f"{path} is not text, or is UTF-16 without a byte order mark. {advice}")
    lines = re.split("\r\n|\r|\n", content.replace("\ufeff", ""))
    texts = [line.strip() for line in lines if line.strip()]
    if not texts:
        sys.exit(f"{path} is empty. Put one text on each line.")
    return texts


def load(name: str, texts: list[str], device: str) -> tuple[Any, list[Tensor]]:
    """The model, and each text's token ids, cut to the length that the model accepts."""
    import transformers  # slow, so a bad file is reported first

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModel.from_pretrained(name).to(device).eval()
    except OSError as error:
        sys.exit(f"Cannot load {name}. Check the network, or pass --model FOLDER.\n{error}")
    limit = tokenizer.model_max_length
    limit = min(limit, getattr(model.config, "max_position_embeddings", limit))
    too_long = sum(len(ids) > limit for ids in tokenizer(texts).input_ids)
    if too_long:
        print(f"Cut {too_long} of {len(texts)} texts to the model's limit of {limit} tokens.")
    token_lists = tokenizer(texts, truncation=True, max_length=limit).input_ids
    return model, [torch.tensor(ids, device=device) for ids in token_lists]


@torch.no_grad()
def compare(model: Any, token_lists: list[Tensor], rounds: int = 1) -> dict[str, float]:
    """Print and return the median seconds of each contender. They take turns in every round."""
    lengths = [len(ids) for ids in token_lists]
    print(
        f"{len(lengths)} texts, {sum(lengths)} tokens: shortest {min(lengths)}, "
        f"median {statistics.median_low(lengths)}, longest {max(lengths)}",
        flush=True,
    )
    for warm_up in contenders(model, token_lists[:4]).values():
        warm_up()
    runs = contenders(model, token_lists)
    if len(lengths) * max(lengths) > MOST_PADDED_TOKENS:
        print(f"Leaving out the padded batch, which has {len(lengths) * max(lengths)} tokens.")
        del runs["one padded batch"]
    results: dict[str, Tensor] = {}
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            results[name] = run().cpu()  # which also waits for a GPU
            samples[name].append(time.perf_counter() - start)
    seconds = {name: statistics.median(times) for name, times in samples.items()}
    print(f"\n{'':22}{'seconds':>8}{'relative':>10}   largest difference from the loop")
    for name, taken in seconds.items():
        difference = (results[name] - results["loop"]).abs().max()
        print(f"{name:22}{taken:8.2f}{taken / seconds['nestvmap']:9.2f}x   {difference:.1e}")
    return seconds


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    options.add_argument("file", nargs="?", type=Path, default=SENTENCES, help="one text per line")
    options.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    options.add_argument("--device", default="cpu")
    return options


def main() -> None:
    options = parser(__doc__).parse_args()
    compare(*load(options.model, read_texts(options.file), options.device))


if __name__ == "__main__":
    main()
