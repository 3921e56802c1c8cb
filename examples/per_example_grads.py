"""Fine-tune an unmodified pretrained encoder with per-example gradient clipping, as DP-SGD does.

The task is to tell questions from statements, in sentences of different lengths. There is no
padding and no mask, and no example's gradient is ever held. Before training, which has dropout, one
batch is checked against a loop. This example keeps no privacy account, so it promises no privacy.
"""

import argparse
import random
import sys
import time

import torch
import torch.nn.functional as F
import transformers
from torch.func import functional_call

import nestvmap

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SUBJECTS = ["the ferry", "my neighbour", "that old clock", "the night train", "our small dog"]
STATES = ["late", "ready", "still running", "far too loud", "back again"]
DETAILS = ["today", "in the rain", "after the long winter", "as usual", "near the north bridge"]


def make_sentence(rng):
    """A text, and 1 for a question. Only the word order tells."""
    subject, question = rng.choice(SUBJECTS), rng.random() < 0.5
    start = f"is {subject}" if question else f"{subject} is"
    details = rng.choices(DETAILS, k=min(int(rng.expovariate(0.6)), 10))
    return " ".join([start, rng.choice(STATES), *details]), int(question)


def clipped_sum_by_loop(loss, weights, ids, labels, clip):
    totals = [torch.zeros_like(weight) for weight in weights.values()]
    for example in zip(ids, labels):
        grads = torch.autograd.grad(loss(weights, *example), list(weights.values()))
        norm = torch.stack([grad.norm() for grad in grads]).norm().item()
        for total, grad in zip(totals, grads):
            total.add_(grad, alpha=clip / max(norm, clip))
    return totals


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="an encoder's name or folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--clip", type=float, default=1.0, help="the largest gradient norm")
    parser.add_argument("--noise", type=float, default=0.0, help="as a multiple of --clip")
    options = parser.parse_args()
    if min(options.steps, options.batch, options.clip) <= 0 or options.noise < 0:
        parser.error("--steps, --batch and --clip must be positive, and --noise not negative")

    torch.manual_seed(0)
    rng = random.Random(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(options.model)
    except OSError as error:
        sys.exit(f"Cannot load {options.model}. Check the network, or pass a folder.\n{error}")
    weights = dict(model.named_parameters())
    optimizer = torch.optim.Adam(weights.values(), lr=1e-4)

    def loss(weights, ids, label):
        return F.cross_entropy(functional_call(model, weights, (ids[None],)).logits[0], label)

    def draw_batch():
        texts, labels = zip(*(make_sentence(rng) for _ in range(options.batch)))
        return [torch.tensor(row) for row in tokenizer(list(texts)).input_ids], torch.tensor(labels)

    clipped = nestvmap.clipped_grad(loss, options.clip, randomness="different")

    model.eval()  # the loop would draw other masks
    batch = draw_batch()
    by_loop = clipped_sum_by_loop(loss, weights, *batch, options.clip)
    gap = max((a - b).abs().max() for a, b in zip(clipped(weights, *batch).grads.values(), by_loop))
    print(f"largest difference from the loop's clipped gradients: {gap:.1e}")
    if not gap < 1e-4 * options.clip * options.batch:
        sys.exit("the gradients do not match the loop")

    model.train()
    for step in range(options.steps):
        start = time.perf_counter()
        grads, _, losses = clipped(weights, *draw_batch())
        seconds = time.perf_counter() - start
        for weight, grad in zip(weights.values(), grads.values()):
            noise = torch.randn_like(grad) * options.noise * options.clip if options.noise else 0
            weight.grad = (grad + noise) / options.batch
        optimizer.step()
        if step % 5 == 0 or step == options.steps - 1:
            print(f"step {step:3}  loss {losses.mean():.3f}  {seconds * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
