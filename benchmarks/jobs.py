"""Whole jobs, written the natural way, against the loop and against what people use today.

    python benchmarks/jobs.py [--seed N] [NAME ...]

Every contender is checked against the loop. Times are the best of several rounds in turn, and
memory is the growth in peak resident size. The models come from the Hugging Face Hub, and `private`
needs `pip install opacus`.
"""

from __future__ import annotations

import argparse
import copy
import gc
import importlib.util
import warnings
from collections.abc import Callable
from typing import Any

import timing
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.utils.rnn import pad_sequence

from nestvmap import clipped_grad, scan, vmap, while_loop

Job = dict[str, Callable[[], Any]]  # "loop", "nestvmap" and the usual alternative, "rival"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def lengths(count: int, median: int, longest: int) -> list[int]:
    return (median * torch.randn(count).mul(0.7).exp()).round().clamp(4, longest).long().tolist()


def sentences(count: int, median: int, longest: int) -> list[Tensor]:
    return [torch.randint(1000, 20000, (n,)) for n in lengths(count, median, longest)]


def by_length(ids: list[Tensor], size: int, run: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    order = torch.tensor([len(x) for x in ids]).argsort()
    groups = [pad_sequence([ids[i] for i in rows], True) for rows in order.split(size)]
    return torch.cat([run(group, (group > 0).long()) for group in groups])[order.argsort()]


def training(model: nn.Module, **losses: Callable[[], Tensor]) -> Job:
    def step(loss: Callable[[], Tensor]) -> Any:
        model.zero_grad()
        loss().square().mean().backward()
        return [p.grad for p in model.parameters() if p.grad is not None]

    return {name: lambda loss=loss: step(loss) for name, loss in losses.items()}


def classifier() -> Any:
    off = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], 0.0)
    return transformers.AutoModelForSequenceClassification.from_pretrained(MINILM, **off).train()


def checkpointed() -> Job:
    """Fine-tuning with activation checkpointing, against length-sorted batches."""
    model, ids = classifier(), sentences(64, 20, 200)
    model.gradient_checkpointing_enable()

    def f(x: Tensor) -> Tensor:
        return model(x[None]).logits[0]

    return training(
        model,
        loop=lambda: torch.stack([f(x) for x in ids]),
        nestvmap=lambda: vmap(f, randomness="different")(ids),
        rival=lambda: by_length(ids, 16, lambda x, mask: model(x, mask).logits),
    )


def private() -> Job:
    """The sum of clipped per-example gradients of a whole model, against Opacus' ghost clipping."""
    import opacus

    model, ids, labels = classifier(), sentences(32, 16, 100), torch.arange(32) % 2
    weights = dict(model.named_parameters())

    def loss(weights: dict[str, Tensor], x: Tensor, label: Tensor) -> Tensor:
        return F.cross_entropy(functional_call(model, weights, (x[None],)).logits[0], label)

    def loop() -> Any:
        totals = [torch.zeros_like(w) for w in weights.values()]
        for x, label in zip(ids, labels):
            grads = torch.autograd.grad(loss(weights, x, label), list(weights.values()))
            norm = torch.stack([g.norm() for g in grads]).norm().item()
            torch._foreach_add_(totals, grads, alpha=1 / max(norm, 1))
        return totals

    def ours() -> Any:
        return list(clipped_grad(loss, 1.0)(weights, ids, labels).grads.values())

    twin, padded = copy.deepcopy(model), pad_sequence(ids, True)
    ghost, optimizer, criterion, _ = opacus.PrivacyEngine().make_private(
        module=twin,
        optimizer=torch.optim.SGD(twin.parameters(), 0.0),
        criterion=nn.CrossEntropyLoss(),
        data_loader=torch.utils.data.DataLoader(range(32), 32),
        noise_multiplier=0.0,
        max_grad_norm=1.0,
        poisson_sampling=False,
        grad_sample_mode="ghost",
    )

    def rival() -> Any:
        optimizer.zero_grad(True)
        places = torch.arange(padded.shape[1]).repeat(32, 1)
        criterion(ghost(padded, (padded > 0).long(), padded * 0, places).logits, labels).backward()
        optimizer.pre_step()
        return [p.grad * 32 for p in twin.parameters()]

    return {"loop": loop, "nestvmap": ours, "rival": rival}


def graphs() -> Job:
    """Training torch_geometric layers, against its own `Batch`. Both start from a list."""
    import torch_geometric.nn as geometric
    from torch_geometric.data import Batch, Data

    layers = nn.ModuleList(
        [geometric.GCNConv(32, 32), geometric.SAGEConv(32, 32), geometric.GATConv(32, 8, 4)]
    )
    data = [Data(torch.randn(n, 32), torch.randint(n, (2, 3 * n))) for n in lengths(256, 20, 200)]

    def f(graph: Any) -> Tensor:
        x = graph.x
        for layer in layers:
            x = layer(x, graph.edge_index).tanh()
        return geometric.global_mean_pool(x, graph.batch)

    return training(
        layers,
        loop=lambda: torch.stack([f(graph) for graph in data]),
        nestvmap=lambda: vmap(f)(data),
        rival=lambda: f(Batch.from_data_list(data)),
    )


def forces() -> Job:
    """A loss on forces from `torch.autograd.grad`, against hand-packed code."""
    net = nn.ModuleList(
        [nn.Embedding(10, 32), nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 32))]
    )
    sizes, centres = lengths(128, 20, 100), torch.linspace(0, 3, 16)
    places, kinds = (
        [1.5 * torch.randn(n, 3) for n in sizes],
        [torch.randint(10, (n,)) for n in sizes],
    )

    def pairs(place: Tensor) -> Tensor:
        near = (place[:, None] - place).square().sum(-1) < 6
        return (near & ~torch.eye(len(place), dtype=torch.bool)).nonzero().T

    def pull(place: Tensor, kind: Tensor, pair: Tensor) -> Tensor:
        place, h = place.detach().requires_grad_(), net[0](kind)
        gap = (place[pair[0]] - place[pair[1]]).norm(dim=-1, keepdim=True)
        energy = (
            h.index_add(0, pair[0], h[pair[1]] * net[1]((-((gap - centres) ** 2)).exp()))
            .tanh()
            .sum()
        )
        return torch.autograd.grad(energy, place, create_graph=True)[0].square().mean(1)

    def f(place: Tensor, kind: Tensor) -> Tensor:
        return pull(place, kind, pairs(place)).mean()

    def packed() -> Tensor:
        starts = torch.tensor([0, *sizes]).cumsum(0)
        pair = torch.cat([pairs(place) + start for place, start in zip(places, starts)], 1)
        return torch.segment_reduce(
            pull(torch.cat(places), torch.cat(kinds), pair), "mean", offsets=starts
        )

    return training(
        net,
        loop=lambda: torch.stack([*map(f, places, kinds)]),
        nestvmap=lambda: vmap(f)(places, kinds),
        rival=packed,
    )


def tagging() -> Job:
    """Training a CRF's forward algorithm, a scan over each sentence, against a masked loop."""
    moves = nn.Linear(12, 12, bias=False)
    scores = [torch.randn(n, 12) for n in lengths(256, 20, 150)]

    def step(alpha: Tensor, score: Tensor) -> tuple[Tensor, Tensor]:
        alpha = (alpha[..., None] + moves.weight).logsumexp(-2) + score
        return alpha, alpha

    def masked() -> Tensor:
        alpha, sizes = torch.zeros(256, 12), torch.tensor([[len(x)] for x in scores])
        for t, score in enumerate(pad_sequence(scores)):
            alpha = step(alpha, score)[0].where(t < sizes, alpha)
        return alpha.logsumexp(1)

    return training(
        moves,
        loop=lambda: torch.stack([scan(step, torch.zeros(12), x)[0].logsumexp(0) for x in scores]),
        nestvmap=lambda: vmap(lambda x: scan(step, torch.zeros(12), x)[0].logsumexp(0))(scores),
        rival=masked,
    )


def decoding(stock: bool = False) -> Job:
    """Greedy answers that end at different steps, against left-padded `generate`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        SMOL, dtype=torch.float32
    ).requires_grad_(False)
    places = ["France", "Japan", "Peru", "Kenya", "Italy", "Canada", "Egypt", "Norway"]
    asks = [f"Capital of {p}?" for p in places] + [
        f"I am planning a {'long, ' * i}trip. Say what {p} is known for."
        for i, p in enumerate(places)
    ]
    texts = [f"<|im_start|>user\n{ask}<|im_end|>\n<|im_start|>assistant\n" for ask in asks]
    ids, end, most = (
        [torch.tensor(tokenizer(t).input_ids) for t in texts],
        tokenizer.eos_token_id,
        24,
    )
    options = {"max_new_tokens": most, "do_sample": False}

    def generate(x: Tensor) -> Tensor:
        return model.generate(x[None], attention_mask=torch.ones_like(x)[None], **options)[
            0, x.shape[0] :
        ]

    def step(answer: Tensor, unread: Tensor, cache: Any) -> tuple[Any, ...]:
        out = model(unread[None], past_key_values=cache, logits_to_keep=1)
        token = out.logits[0].argmax(1)
        return torch.cat([answer, token]), token, out.past_key_values

    def decode(x: Tensor) -> Tensor:
        return while_loop(
            lambda answer, *_: (answer != end).all() & (len(answer) < most), step, (x[:0], x, None)
        )[0]

    def rival() -> list[Tensor]:
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        rows = model.generate(**batch, **options)[:, batch.input_ids.shape[1] :]
        return [row[: int(((row == end).cumsum(0) == 0).sum()) + 1] for row in rows]

    return {
        "loop": lambda: [*map(generate, ids)],
        "nestvmap": lambda: vmap(generate if stock else decode)(ids).unbind(),
        "rival": rival,
    }


def generate() -> Job:
    """The same with the model's own `generate` inside the function."""
    return decoding(stock=True)


def detection() -> Job:
    """DETR on images at their own sizes. Padding changes its answers, so there is no rival."""
    model = transformers.AutoModelForObjectDetection.from_pretrained(
        "facebook/detr-resnet-50"
    ).requires_grad_(False)
    images = [torch.rand(3, h, w) for h, w in torch.randint(128, 320, (8, 2)).tolist()]

    def f(image: Tensor) -> Tensor:
        return model(image[None]).pred_boxes[0]

    return {"loop": lambda: torch.stack([*map(f, images)]), "nestvmap": lambda: vmap(f)(images)}


def corpus() -> Job:
    """5,000 texts in one call with no options, through one layer, against sorted batches."""
    model = transformers.AutoModel.from_pretrained(MINILM, num_hidden_layers=1).requires_grad_(
        False
    )
    ids = sentences(5000, 20, 256)

    def f(x: Tensor) -> Tensor:
        return model(x[None]).last_hidden_state[0, 0]

    return {
        "loop": lambda: torch.stack([f(x) for x in ids]),
        "nestvmap": lambda: vmap(f)(ids),
        "rival": lambda: by_length(
            ids, 32, lambda x, mask: model(x, mask).last_hidden_state[:, 0].clone()
        ),
    }


JOBS = {
    job.__name__: job
    for job in (
        checkpointed,
        private,
        graphs,
        forces,
        tagging,
        decoding,
        generate,
        detection,
        corpus,
    )
}


def race(job: Job) -> str:
    def flat(out: Any) -> Tensor:
        return torch.cat([t.flatten().double() for t in out])

    expected, peaks = flat(job["loop"]()), {}
    for name in [name for name in job if name != "loop"]:
        assert (flat(job[name]()) - expected).norm() <= 1e-3 * expected.norm(), f"{name} is wrong"
    for name, run in job.items():
        gc.collect()
        peaks[name] = timing.peak_growth(run)
    times = timing.best(timing.in_turn(job, 7, seconds=10))
    return "   ".join(
        f"{name} {ms / 1e3:.3f} s ({ms / times['nestvmap']:.2f}) {peaks[name]:.0f} MB"
        for name, ms in times.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(JOBS)}")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in JOBS]:
        parser.error(f"there is no job {unknown[0]!r}; choose from {', '.join(JOBS)}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in options.names or JOBS:
        if name == "private" and importlib.util.find_spec("opacus") is None:
            print(f"{name:14}needs `pip install opacus`")
            continue
        torch.manual_seed(options.seed)
        print(f"{name:14}{race(JOBS[name]())}", flush=True)


if __name__ == "__main__":
    main()
