"""What a call costs the host, against a padded batch. Lower is better.

    python benchmarks/host.py [--compile layers|whole] [--rounds N] [NAME ...]

The models have 12 layers of width 16, so Python and dispatch are nearly all of the time. That is
what bounds a GPU at the usual batch sizes. Every round has four sentences of new lengths, each side
starts from the list, and one thread runs. `fixed` times a call, a step of `scan` and the import.
"""

from __future__ import annotations

import argparse
import compileall
import copy
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import timing
import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import nestvmap

SIZES = {"vocab_size": 64, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 12}
MODELS: dict[str, Callable[[], Any]] = {
    "bert": lambda: transformers.BertConfig(intermediate_size=16, **SIZES),
    "llama": lambda: transformers.LlamaConfig(intermediate_size=16, use_cache=False, **SIZES),
    "gpt2": lambda: transformers.GPT2Config(n_inner=16, use_cache=False, **SIZES),
}
UNTIMED = 5  # rounds, in which plans are made and graphs compiled
Step = Callable[[list[Tensor]], Tensor]


def sentences() -> list[Tensor]:
    return [torch.randint(4, 64, (n,)) for n in (torch.randperm(10)[:4] + 2).tolist()]


def padded(model: nn.Module, xs: list[Tensor]) -> Tensor:
    mask = ((ids := pad_sequence(xs, batch_first=True)) > 0).long()
    return (model(ids, attention_mask=mask)[0] * mask[..., None]).sum(1)


def mapped(model: nn.Module, compiled: str | None) -> Step:
    if compiled == "layers":
        model = copy.deepcopy(model)
        for layer in next(m for m in model.modules() if isinstance(m, nn.ModuleList)):
            layer.compile(dynamic=True)
    f = nestvmap.vmap(lambda x: model(x[None])[0][0].sum(0), randomness="different")
    if compiled != "whole":
        return f
    whole = torch.compile(f, fullgraph=True)
    return lambda xs: whole(nestvmap.jagged(xs))


def race(ours: Step, theirs: Step, trains: bool, rounds: int) -> list[float]:
    xs: list[Tensor] = []

    def step(f: Step) -> None:
        with torch.set_grad_enabled(trains):
            out = f(xs)
        if trains:
            out.square().sum().backward()

    def renew() -> None:
        xs[:] = sentences()

    runs = {"nestvmap": partial(step, ours), "padded": partial(step, theirs)}
    timing.in_turn(runs, UNTIMED, before=renew)
    return list(timing.medians(timing.in_turn(runs, rounds, before=renew)).values())


def model_row(name: str, compiled: str | None, rounds: int) -> str:
    model, xs = transformers.AutoModel.from_config(MODELS[name]()).eval(), sentences()
    ours, theirs = mapped(model, compiled), partial(padded, model)
    with torch.no_grad():
        torch.testing.assert_close(ours(xs), theirs(xs), rtol=1e-3, atol=1e-3)
        report = nestvmap.explain(lambda x: model(x[None])[0][0].sum(0))(xs)
    ops = sum(event.count for event in report.events)
    a, b = race(ours, theirs, False, rounds)
    cells = [f"forward {a:.1f} ms, {a / b:.2f}x"]
    if not compiled:
        cells.append(f"{ops} ops, {1e3 * (a - b) / ops:.0f} us more each")
        for label, drops in (("training", False), ("with dropout", True)):
            model.train(drops)
            a, b = race(ours, theirs, True, rounds)
            cells.append(f"{label} {a / b:.2f}x")
    return "   ".join(cells)


def fixed_costs(rounds: int) -> str:
    def step(state: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
        return row + 0.9 * state, state

    steps, tiny = 200, nestvmap.jagged([torch.ones(2), torch.ones(3)])
    rows = nestvmap.jagged([torch.ones(steps), torch.ones(steps - 1)])
    empty = nestvmap.vmap(lambda x: x)
    scan = nestvmap.vmap(lambda x: nestvmap.scan(step, torch.zeros(()), x)[1])
    runs = {"calls": lambda: [empty(tiny) for _ in range(steps)], "scan": partial(scan, rows)}
    call, trip = (1e3 * ms / steps for ms in timing.medians(timing.in_turn(runs, rounds)).values())
    compileall.compile_dir(nestvmap.__path__[0], quiet=1)  # as installing does
    program = "import timeit, torch; print(timeit.timeit('import nestvmap', number=1))"
    seconds = min(float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(3))
    return f"an empty call {call:.0f} us   a step of scan {trip:.0f} us   import {seconds:.2f} s"


def main() -> None:
    names = [*MODELS, "fixed"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(names)}")
    parser.add_argument(
        "--compile", choices=["layers", "whole"], help="the padded batch stays eager"
    )
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in names]:
        parser.error(f"there is no case {unknown[0]!r}; choose from {', '.join(names)}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    for name in options.names or (MODELS if options.compile else names):
        torch.manual_seed(0)
        if name == "fixed":
            print(f"{name:8}{fixed_costs(options.rounds)}")
        else:
            print(f"{name:8}{model_row(name, options.compile, options.rounds)}", flush=True)


if __name__ == "__main__":
    main()
