"""Train an unmodified transformers BERT with per-example gradient clipping, as DP-SGD does.

The task is to tell questions from statements, in sentences of different lengths. There is no
padding and no mask. The first step is checked against a loop. No noise is added, so this shows the
clipping and gives no privacy guarantee.
"""

import argparse
import random
import sys
import time

import torch
import torch.nn.functional as F
from torch.func import functional_call, grad_and_value
from transformers import BertConfig, BertForSequenceClassification

import nestvmap

SUBJECTS = ["the ferry", "my neighbour", "that old clock", "the night train", "our small dog"]
STATES = ["late", "ready", "still running", "far too loud", "back again"]
DETAILS = ["today", "in the rain", "after the long winter", "as usual", "near the north bridge"]


def make_sentence(rng):
    """Words, and 1 for a question. Only the word order tells."""
    subject, question = rng.choice(SUBJECTS), rng.random() < 0.5
    start = f"is {subject}" if question else f"{subject} is"
    details = rng.choices(DETAILS, k=min(int(rng.expovariate(0.6)), 10))
    return " ".join(["[CLS]", start, rng.choice(STATES), *details]).split(), int(question)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--clip", type=float, default=1.0, help="the largest gradient norm")
    options = parser.parse_args()
    if min(options.steps, options.batch, options.clip) <= 0:
        parser.error("--steps, --batch and --clip must be positive")

    torch.manual_seed(0)
    rng = random.Random(0)
    words = sorted({"[CLS]", "is", *" ".join(SUBJECTS + STATES + DETAILS).split()})
    vocabulary = {word: i for i, word in enumerate(words, start=1)}  # BERT keeps 0 for padding
    config = BertConfig(
        vocab_size=len(words) + 1, hidden_size=32, num_hidden_layers=2, num_attention_heads=2,
        intermediate_size=64, max_position_embeddings=64, hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )  # fmt: skip
    model = BertForSequenceClassification(config)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    params = {name: p.detach() for name, p in model.named_parameters()}  # they share memory

    def loss(params, ids, label):
        return F.cross_entropy(functional_call(model, params, (ids[None],)).logits[0], label)

    def clipped_gradient(ids, label):
        grads, value = grad_and_value(loss)(params, ids, label)
        norm = torch.stack([g.norm() for g in grads.values()]).norm()
        scale = options.clip / norm.clamp(min=options.clip)
        return {name: g * scale for name, g in grads.items()}, value

    batched = nestvmap.vmap(clipped_gradient, fallback="error", split="error")
    for step in range(options.steps):
        sentences, labels = zip(*(make_sentence(rng) for _ in range(options.batch)))
        ids = [torch.tensor([vocabulary[word] for word in sentence]) for sentence in sentences]
        labels = torch.tensor(labels)
        start = time.perf_counter()
        grads, losses = batched(ids, labels)
        seconds = time.perf_counter() - start
        if step == 0:
            rows = [clipped_gradient(*example)[0] for example in zip(ids, labels)]
            gap = max((grads[n] - torch.stack([r[n] for r in rows])).abs().max() for n in grads)
            print(f"largest difference from the loop's per-example gradients: {gap:.1e}")
            if not gap < 1e-4:
                sys.exit("the gradients do not match the loop")
        for name, p in model.named_parameters():
            p.grad = grads[name].mean(0)
        optimizer.step()
        if step % 10 == 0 or step == options.steps - 1:
            print(f"step {step:3}  loss {losses.mean():.3f}  {seconds * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
