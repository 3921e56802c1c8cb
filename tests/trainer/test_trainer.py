"""nestvmap's Trainer against transformers' own on padded batches."""

import copy

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from nestvmap import NestvmapError, explain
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

    return {"labels" if key == "label" else key: column(key) for key in samples[0]}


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


def same_as_padded(folder, model, data, collator=None, options=STRICT, loss=None, **more):
    args = arguments(folder, gradient_accumulation_steps=2, **more)
    theirs = transformers.Trainer(copy.deepcopy(model), args, collator or pad, data)
    ours = Trainer(model, args, collator, data, compute_loss_func=loss, vmap_options=options)
    want = theirs.train().training_loss
    assert ours.train().training_loss == pytest.approx(want, rel=1e-5, nan_ok=True)
    assert_close(ours.model.state_dict(), theirs.model.state_dict())
    want = theirs.evaluate(data)["eval_loss"]
    assert ours.evaluate(data)["eval_loss"] == pytest.approx(want, rel=1e-5, nan_ok=True)


def masked():
    """One text has no label, and the others have different numbers."""
    data = texts(lambda ids: [-100] * (len(ids) // 2) + ids[len(ids) // 2 :])
    data[1]["labels"] = [-100] * LENGTHS[1]
    return data


def labelled(label):
    return [{"label": x.pop("labels"), **x} for x in texts(label)]


def translations():
    return texts(lambda ids: ids[len(ids) // 2 - 1 :])


def bert(kind, **more):
    return lambda: kind(transformers.BertConfig(**BERT.to_diff_dict() | more))


def classifier(labels):
    return bert(
        transformers.BertForSequenceClassification, id2label=dict.fromkeys(range(labels), "")
    )


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def t5():
    sizes = {"vocab_size": 9, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def mixtral():
    routing = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    config = transformers.MixtralConfig(**SIZES, **routing, num_key_value_heads=2)
    return transformers.MixtralForCausalLM(config)


def adapted(config, **more):
    return lambda: peft.get_peft_model(llama(), config(task_type="CAUSAL_LM", **more))


LORA = adapted(peft.LoraConfig, init_lora_weights=False)
OWN_LOSSES = {
    "masked": (bert(transformers.BertForMaskedLM), masked, {}),
    "no label in a batch": (bert(transformers.BertForMaskedLM), lambda: masked()[1:2] * 3, {}),
    "regression": (classifier(1), lambda: labelled(lambda ids: ids[0] / 3), {}),
    "many labels": (classifier(2), lambda: texts(lambda ids: [ids[0] % 2 * 1.0, 1.0]), {}),
    "smoothed texts": (classifier(9), lambda: labelled(min), {"label_smoothing_factor": 0.2}),
    "smoothed lora": (LORA, masked, {"label_smoothing_factor": 0.2}),
    "prompt tuning": (adapted(peft.PromptTuningConfig, num_virtual_tokens=2), masked, {}),
    "t5": (t5, translations, {}),
    "chunks": (LORA, masked, {"options": {"chunk_size": 2}}),
    "router": (mixtral, masked, {"options": {"fallback": "allow", "split": "allow"}}),
}


@pytest.mark.parametrize(("build", "make", "more"), OWN_LOSSES.values(), ids=OWN_LOSSES)
def test_the_models_own_loss_is_that_of_the_padded_batch(tmp_path, build, make, more):
    same_as_padded(tmp_path, build(), make(), **more)


def test_a_peft_model_takes_one_pass():
    model, ids = LORA(), [torch.randint(9, (n,)) for n in LENGTHS]
    report = explain(lambda x: model(x[None], use_cache=False).logits, randomness="different")(ids)
    assert report.passes == 1 and {event.kind for event in report.events} <= {"rule", "torch"}


def test_a_loss_function_for_a_decoder(tmp_path):
    def mean(outputs, labels, num_items_in_batch):
        return F.cross_entropy(outputs.logits.values(), labels.values())

    model, data = t5(), translations()[:3]
    trainer = Trainer(model, arguments(tmp_path), compute_loss_func=mean)
    assert trainer.evaluate(data)["eval_loss"] == pytest.approx(model(**pad(data)).loss.item())


def test_transformers_collators_stop_padding(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    model, data = t5(), translations()
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, model, pad_to_multiple_of=8)
    batch = Trainer(model, arguments(tmp_path), collator).data_collator(data)
    assert batch["input_ids"].lengths().tolist() == list(LENGTHS)
    same_as_padded(tmp_path, model, data, collator, label_smoothing_factor=0.1)


class Custom(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.table, self.loss = nn.Embedding(9, 9), loss

    def forward(self, input_ids, attention_mask, labels):
        logits = self.table(input_ids) * attention_mask[..., None]
        return {"loss": self.loss(self, logits, labels), "logits": logits}


def two_terms(model, logits, labels):
    loss = torch.zeros(())
    loss += F.cross_entropy(logits.transpose(1, 2), labels, torch.arange(1.0, 10.0))
    return torch.stack([loss, 0.1 * logits.sum(1).square().mean()]).sum()


def by_hand(model, logits, labels):
    each = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    return each.sum() / (labels >= 0).sum().clamp(min=1) + model.table.weight.square().mean()


def distilled(model, logits, labels):
    scores = (logits / model.table.weight.abs().mean())[labels >= 0].log_softmax(-1)
    return F.kl_div(scores, torch.full_like(scores, 1 / 9), reduction="batchmean")


@pytest.mark.parametrize("loss", [two_terms, by_hand, distilled])
def test_any_arithmetic_on_sums_is_weighted(tmp_path, loss):
    same_as_padded(tmp_path, Custom(loss), masked())


def through_an_alias(model, logits, labels):
    loss = logits.sum()
    alias = loss.detach()
    return loss.mul_(2) + alias


UNWEIGHABLE = {
    "centred tokens": lambda _, x, y: (x[y >= 0] - x[y >= 0].mean()).square().mean(),
    "centred texts": lambda _, x, y: (x.sum(1) - x.sum(1).mean(0)).square().mean(),
    "branch": lambda _, x, y: x.mean() if x.shape[1] > 2 else x.sum(),
    "alias": through_an_alias,
    "in-batch": lambda _, x, y: F.cross_entropy(x.sum(1) @ x.sum(1).T, torch.arange(len(x))),
    "largest": lambda _, x, y: x.amax(),
    "batch size": lambda _, x, y: x.square().sum() / len(x),
    "length": lambda _, x, y: x.square().sum() / x.shape[1],
    "variance": lambda _, x, y: (x - x.mean(0)).square().mean(),
    "square of a mean": lambda _, x, y: x.mean((0, 1)).square().sum(),
}


@pytest.mark.parametrize("loss", UNWEIGHABLE.values(), ids=UNWEIGHABLE)
def test_any_other_loss_is_refused(tmp_path, loss):
    with pytest.raises(NestvmapError, match=r"cannot be weighted.*compute_loss_func"):
        Trainer(Custom(loss), arguments(tmp_path), vmap_options={"fallback": "allow"}).evaluate(
            texts()
        )
