"""nestvmap's Trainer against transformers' own on padded batches."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from nestvmap.trainer import Trainer

SIZES = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2}
BERT = transformers.BertConfig(
    **SIZES, num_labels=9, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
)
STRICT = {"fallback": "error", "split": "error"}
LENGTHS = 3, 7, 2, 4, 4, 4, 5  # in threes: one batch has equal lengths, and the last has one text


def per_token(outputs, labels, num_items_in_batch):
    total = F.cross_entropy(outputs.logits.values(), labels.values(), reduction="sum")
    return total / num_items_in_batch


def next_token(outputs, labels, num_items_in_batch):
    logits, labels = outputs.logits[:, :-1], labels[:, 1:]
    return F.cross_entropy(logits.values(), labels.values(), reduction="sum") / num_items_in_batch


def per_text(outputs, labels, num_items_in_batch):
    return F.cross_entropy(outputs.logits, labels, reduction="sum") / num_items_in_batch


def texts(labels=lambda ids: [-100, *ids[1:]]):
    ids = [torch.randint(1, 9, (n,)).tolist() for n in LENGTHS]
    return [{"input_ids": x, "attention_mask": [1] * len(x), "labels": labels(x)} for x in ids]


def pad(samples):
    def column(key):
        rows = [torch.tensor(sample[key]) for sample in samples]
        fill = -100 if key == "labels" else 0
        return pad_sequence(rows, True, fill) if rows[0].ndim else torch.stack(rows)

    return {key: column(key) for key in samples[0]}


def arguments(folder, **more):
    batches = {"per_device_train_batch_size": 3, "per_device_eval_batch_size": 3}
    quiet = {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True}
    steps = {"optim": "sgd", "learning_rate": 0.5, "num_train_epochs": 1}
    return transformers.TrainingArguments(folder, **batches, **quiet, **steps, **more)


TASKS = {
    "tokens": (lambda: transformers.BertForTokenClassification(BERT), per_token, texts, {}),
    "texts": (
        lambda: transformers.BertForSequenceClassification(BERT),
        per_text,
        lambda: texts(lambda ids: ids[0]),
        {"gradient_checkpointing": True},
    ),
    "causal": (
        lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)),
        next_token,
        texts,
        {"gradient_accumulation_steps": 2},
    ),
}


@pytest.mark.parametrize(("build", "loss", "make", "more"), TASKS.values(), ids=TASKS)
def test_it_trains_evaluates_and_predicts_as_with_padding(tmp_path, build, loss, make, more):
    model, data, args = build(), make(), arguments(tmp_path, **more)
    theirs = transformers.Trainer(copy.deepcopy(model), args, pad, data)
    ours = Trainer(model, args, None, data, compute_loss_func=loss, vmap_options=STRICT)
    assert ours.train().training_loss == pytest.approx(theirs.train().training_loss)
    assert_close(ours.model.state_dict(), theirs.model.state_dict())
    got, want = ours.predict(data), theirs.predict(data)
    assert got.metrics["test_loss"] == pytest.approx(want.metrics["test_loss"])
    assert_close(got.label_ids, want.label_ids)
    real = want.label_ids != -100
    assert_close(got.predictions[real], want.predictions[real])
    unlabelled = ours.predict([{"input_ids": x["input_ids"]} for x in data])
    assert_close(unlabelled.predictions, got.predictions)


def test_a_stream_and_inputs_for_metrics(tmp_path):
    data, seen = texts(), []

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(data)

    trainer = Trainer(
        transformers.BertForTokenClassification(BERT),
        arguments(tmp_path, max_steps=2, include_for_metrics=["inputs"]),
        train_dataset=Stream(),
        compute_loss_func=per_token,
        compute_metrics=lambda prediction: seen.append(prediction.inputs) or {},
    )
    assert trainer.train().global_step == 2
    trainer.evaluate(Stream())
    assert [row[row != -100].tolist() for row in np.asarray(seen[0])] == [
        x["input_ids"] for x in data
    ]


def test_the_models_own_loss_is_refused(tmp_path):
    trainer = Trainer(transformers.BertForTokenClassification(BERT), arguments(tmp_path))
    with pytest.raises(ValueError, match="needs a compute_loss_func"):
        trainer.evaluate(texts())
