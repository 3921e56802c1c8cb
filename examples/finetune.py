"""Fine-tune a pretrained encoder for token classification with transformers' Trainer, unpadded.

    python examples/finetune.py [FILE]

The task is to restore punctuation. FILE has one text per line, and a rule makes the labels: the
marks are taken out, and each word is labelled with the one that followed it. The script trains,
evaluates and predicts, then does the same with the padding collator and compares the two.
"""

from __future__ import annotations

import argparse
import multiprocessing
import random
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers
from embed import parser, read_texts

from nestvmap.trainer import Trainer

MARKS = ["", ",", ".", "?"]
IGNORED = -100
HELD_OUT = 5  # one text in this many is kept for evaluation
SHOWN = 4


def labelled_words(text: str) -> list[tuple[str, int]]:
    found = re.findall(r"(\w+(?:['\u2019-]\w+)*)([,.?]?)", text.lower())
    return [(word, MARKS.index(mark)) for word, mark in found]


def encode(tokenizer: Any, text: str, limit: int) -> dict[str, list[int]]:
    """The label of a word goes on its last token."""
    words, marks = zip(*labelled_words(text))
    tokens = tokenizer(list(words), is_split_into_words=True, truncation=True, max_length=limit)
    owners = tokens.word_ids()
    labels = [
        IGNORED if owner is None or owner == following else marks[owner]
        for owner, following in zip(owners, [*owners[1:], None])
    ]
    return {"input_ids": tokens.input_ids, "labels": labels}


def scores(prediction: Any) -> dict[str, float]:
    """F1 over the marks. Accuracy would say little, as most words have none."""
    real = prediction.label_ids != IGNORED
    guessed, true = prediction.predictions.argmax(-1)[real], prediction.label_ids[real]
    right = ((guessed == true) & (true > 0)).sum()
    return {"f1": float(2 * right / max((guessed > 0).sum() + (true > 0).sum(), 1))}


class StepTimer(transformers.TrainerCallback):
    """The first step also loads kernels, and on a new machine compiles them."""

    def __init__(self) -> None:
        self.ends = [time.perf_counter()]

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.ends.append(time.perf_counter())


def run(texts: list[str], options: argparse.Namespace, padded: bool) -> dict[str, Any]:
    """Train on most of the texts, then evaluate and predict on the others."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        model = transformers.AutoModelForTokenClassification.from_pretrained(
            options.model, num_labels=len(MARKS)
        )
    except OSError as error:
        sys.exit(f"Cannot load {options.model}. Check the network, or pass a folder.\n{error}")
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = options.dropout
    limit = tokenizer.model_max_length
    limit = min(limit, getattr(model.config, "max_position_embeddings", limit))
    data, held = [encode(tokenizer, text, limit) for text in texts], len(texts) // HELD_OUT

    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            num_train_epochs=options.epochs,
            per_device_train_batch_size=options.batch,
            per_device_eval_batch_size=options.batch,
            learning_rate=3e-4,
            use_cpu=options.device == "cpu",
            save_strategy="no",
            disable_tqdm=True,
        )
        common = {"train_dataset": data[held:], "compute_metrics": scores}
        if padded:
            collator = transformers.DataCollatorForTokenClassification(tokenizer)
            trainer = transformers.Trainer(model, args, collator, **common)
        else:
            trainer = Trainer(model, args, **common)
        trainer.remove_callback(transformers.PrinterCallback)

        trainer.add_callback(timer := StepTimer())
        loss = trainer.train().training_loss
        trained = time.perf_counter()
        f1 = trainer.evaluate(data[:held])["eval_f1"]
        evaluated = time.perf_counter()
        logits = trainer.predict([{"input_ids": x["input_ids"]} for x in data[:held]]).predictions

    restored = []
    for text, example, row in zip(texts, data, logits.argmax(-1)):
        marks = [MARKS[mark] for mark, label in zip(row, example["labels"]) if label != IGNORED]
        restored.append(" ".join(w + mark for (w, _), mark in zip(labelled_words(text), marks)))
    start, first, last = timer.ends[0], timer.ends[1], timer.ends[-1]
    figures = {"first step s": first - start, "other steps s": last - first}
    figures["evaluation s"] = evaluated - trained
    figures |= {"peak MB": peak_megabytes(args.device), "mean loss": loss, "F1": f1}
    return {"figures": figures, "restored": restored}


def peak_megabytes(device: torch.device) -> float:
    """Of the GPU, or else of the whole process, with its libraries and the model."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    if sys.platform == "win32":
        return float("nan")
    import resource

    unit = 1 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def parse(argv: list[str] | None = None) -> tuple[list[str], argparse.Namespace]:
    arguments = parser(__doc__)
    arguments.add_argument("--epochs", type=int, default=3)
    arguments.add_argument("--batch", type=int, default=16)
    arguments.add_argument(
        "--dropout", type=float, default=0.0, help="with any, the two runs draw different masks"
    )
    options = arguments.parse_args(argv)
    if options.epochs < 1 or options.batch < 1 or not 0 <= options.dropout < 1:
        arguments.error("--epochs and --batch must be positive, and --dropout from 0 to below 1")
    texts = [text for text in read_texts(options.file) if labelled_words(text)]
    if len(texts) < HELD_OUT:
        sys.exit(f"Only {len(texts)} lines of {options.file} have words. It needs {HELD_OUT}.")
    random.Random(0).shuffle(texts)
    return texts, options


def main() -> None:
    texts, options = parse()
    results = {}
    for name in ("nestvmap", "padded"):
        print(f"Fine-tuning {options.model} on {len(texts)} texts: {name}", flush=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as own_memory:
            results[name] = own_memory.submit(run, texts, options, name == "padded").result()
    print("\nHeld-out texts, with the predicted punctuation:")
    for text in results["nestvmap"]["restored"][:SHOWN]:
        print(" ", text)
    print(f"\n{'':14}{'nestvmap':>10}{'padded':>10}")
    for name in results["nestvmap"]["figures"]:
        digits = 0 if "MB" in name else 2 if name.endswith(" s") else 5
        print(
            f"{name:14}", *(f"{r['figures'][name]:10.{digits}f}" for r in results.values()), sep=""
        )


if __name__ == "__main__":
    main()
