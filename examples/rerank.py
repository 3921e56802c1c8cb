"""Rank passages for several queries by late interaction, with an unmodified encoder.

    python examples/rerank.py [QUERY ...]

Each token of a query finds its best match among a passage's tokens. The score is written for one
query and one passage, and two nested vmaps give it for all pairs. The loop checks the scores.
"""

import argparse
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

from nestvmap import vmap

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PASSAGES = Path(__file__).with_name("sentences.txt")
QUERIES = [
    "cooking eggs",
    "When is the meeting?",
    "a boat that departs ahead of time",
    "Who has a vegetable garden on top of the house?",
    "rain",
    "Something is wrong with my computer, and I do not know how to fix it.",
    "music lessons for children",
    "How do I get to the station?",
]


def score(query, passage):  # (m, width) and (n, width) -> ()
    return (query @ passage.T).amax(1).mean()


def batched(encode, queries, passages):
    passages = vmap(encode)(passages)
    return vmap(lambda query: vmap(score, (None, 0))(encode(query), passages))(queries)


def looped(encode, queries, passages):
    passages = [encode(passage) for passage in passages]
    rows = [[score(query, passage) for passage in passages] for query in map(encode, queries)]
    return torch.stack([torch.stack(row) for row in rows])


def timed(rank, *arguments):
    """The scores, and the seconds that they take once everything is set up."""
    rank(*arguments)
    start = time.perf_counter()
    return rank(*arguments), time.perf_counter() - start


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("queries", nargs="*", default=QUERIES)
    parser.add_argument("--model", default=MODEL, help="an encoder's name or folder")
    parser.add_argument("--top", type=int, default=2, help="how many passages to show for a query")
    options = parser.parse_args()
    if options.top <= 0:
        parser.error("--top must be positive")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        model = transformers.AutoModel.from_pretrained(options.model).float()
    except OSError as error:
        sys.exit(f"Cannot load {options.model}. Check the network, or pass a folder.\n{error}")

    def tokens(texts):
        most = min(model.config.max_position_embeddings, tokenizer.model_max_length)
        found = tokenizer(texts, truncation=True, max_length=most)
        return [torch.tensor(ids) for ids in found.input_ids]

    def encode(ids):  # (n,) -> (n, width)
        return F.normalize(model(ids[None]).last_hidden_state[0], dim=-1)

    texts = PASSAGES.read_text(encoding="utf-8").splitlines()
    arguments = encode, tokens(options.queries), tokens(texts)
    scores, seconds = timed(batched, *arguments)
    expected, loop_seconds = timed(looped, *arguments)

    for query, row in zip(options.queries, scores):
        print(f"> {query}")
        for value, place in zip(*row.topk(min(options.top, len(texts)))):
            print(f"  {value:.2f}  {texts[place][:90]}")
    if (difference := (scores - expected).abs().max()) > 1e-4:
        sys.exit(f"The scores differ from the loop's by up to {difference:.1e}.")
    print(f"\nThe loop gives the same {scores.numel()} scores, to within {difference:.1e}.")
    print(f"nestvmap: {seconds:.2f} s, loop: {loop_seconds:.2f} s")


if __name__ == "__main__":
    main()
