"""Fine-tune an unmodified pretrained encoder with per-example gradient clipping, as DP-SGD does.

The task is to tell questions from statements, in sentences of different lengths. There is no
padding and no mask, and no example's gradient is ever held: one pass finds the norms, and a second
weights the losses by them. The first step is checked against a loop. This example keeps no privacy
account, so it promises no privacy.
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


def clipped_sum(loss, weights, ids, labels, clip):
    """The sum of the examples' gradients, each cut to a norm of `clip`, and their losses."""
    with torch.no_grad():
        norms = nestvmap.vmap(nestvmap.grad_norm(loss), (None, 0, 0))(weights, ids, labels)
    losses = nestvmap.vmap(loss, (None, 0, 0))(weights, ids, labels)
    total = (losses * clip / norms.clamp(min=clip)).sum()
    return torch.autograd.grad(total, list(weights.values())), losses.detach()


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
    weights = dict(model.eval().named_parameters())  # no dropout: both passes must agree
    optimizer = torch.optim.Adam(weights.values(), lr=1e-4)

    def loss(weights, ids, label):
        return F.cross_entropy(functional_call(model, weights, (ids[None],)).logits[0], label)

    for step in range(options.steps):
        texts, labels = zip(*(make_sentence(rng) for _ in range(options.batch)))
        ids = [torch.tensor(row) for row in tokenizer(list(texts)).input_ids]
        arguments = loss, weights, ids, torch.tensor(labels), options.clip
        start = time.perf_counter()
        grads, losses = clipped_sum(*arguments)
        seconds = time.perf_counter() - start
        if step == 0:
            gap = max((a - b).abs().max() for a, b in zip(grads, clipped_sum_by_loop(*arguments)))
            print(f"largest difference from the loop's clipped gradients: {gap:.1e}")
            if not gap < 1e-4 * options.clip * options.batch:
                sys.exit("the gradients do not match the loop")
        for weight, grad in zip(weights.values(), grads):
            noise = torch.randn_like(grad) * options.noise * options.clip if options.noise else 0
            weight.grad = (grad + noise) / options.batch
        optimizer.step()
        if step % 5 == 0 or step == options.steps - 1:
            print(f"step {step:3}  loss {losses.mean():.3f}  {seconds * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
