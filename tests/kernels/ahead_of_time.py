"""Compile the Triton kernels for GPUs that are not here, and report what each one needs.

    python -m tests.kernels.ahead_of_time [--all | CASE:DTYPE ...]

Launches become compilations, so the arguments and their specialisation are the real ones. The
default is one variant of each path through each kernel. `--all` crosses every case with every
dtype and architecture, which takes several minutes.
"""

from __future__ import annotations

import re
import subprocess
import sys
import tempfile
from functools import partial
from itertools import product
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from nestvmap import kernels
from nestvmap.kernels import order, segment
from nestvmap.kernels.noise import noise
from nestvmap.kernels.on_triton import grid
from tests.kernels import cases
from tests.kernels.cases import SHAPED, Batch, with_gradients

ARCHITECTURES = (80, 90)
SHARED_MEMORY = 99 * 1024  # the least that a block may have on any GPU from sm_80 on


def forward_only(kernel, *options) -> cases.Case:
    return cases.Case(lambda b, x: kernel(x, b.x, *options), None, [("x", 256)], "x", False)


def leaders(x, offsets):
    return order.segment_topk(x, offsets, offsets, len(x), True, False)


def random_rows(x, offsets):
    return noise(torch.arange(len(x)), torch.arange(256), len(x), torch.float32)


CASES = (
    SHAPED
    | {op: forward_only(segment.segment_scan, op) for op in ("cumprod", "logcumsumexp")}
    | {"cummin": forward_only(segment.segment_arg_scan, False), "topk": forward_only(leaders)}
    | {"median": forward_only(order.segment_select, "median")}
    | {"noise": forward_only(random_rows)}
    | {"argsort": forward_only(order.segment_argsort, True, True)}
    | cases.labelled(cases.segment_cases, 256)
    | cases.labelled(cases.copy_cases, 256)
    | cases.labelled(cases.matmul_cases, 1, 256, 256)
    | cases.labelled(cases.matmul_cases, 1, 256, 1)
    | cases.labelled(cases.pair_cases, 1, 128)
    | {f"attention-{d}": cases.attention_case(2, 2, d, d) for d in (64, 128, 256)}
    | {f"attention-{d}-dropout": cases.dropout_case(2, 2, d) for d in (64, 128, 256)}
    | {f"attention-{d}-all": cases.attention_case(4, 2, d, d, True, 4) for d in (32, 64, 128, 256)}
)
USUAL = [
    ("mean-scalar", torch.float32),
    ("max-256", torch.float16),
    ("softmax-256", torch.bfloat16),
    ("cumsum_reverse-256", torch.float32),
    ("to_padded-256", torch.bfloat16),
    ("transpose-scalar", torch.float32),
    ("matmul-1x256x256", torch.bfloat16),
    ("matmul-1x256x1", torch.float16),
    ("distance-1x3", torch.float32),
    ("minkowski-0.5", torch.float32),
    ("noise", torch.float32),
    ("topk", torch.float16),
    ("argsort", torch.bfloat16),
    ("product-1x128", torch.bfloat16),
    ("attention-64-all", torch.bfloat16),
]


class AbsentGPU:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, architecture: int) -> None:
        self.get_current_device = lambda: architecture
        self.get_current_stream = lambda device: 0
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)


def binaries(case: cases.Case, batch: Batch, dtype: torch.dtype, architecture: int) -> dict:
    """What the forward and backward passes would launch, by hash."""
    found = {}

    def compile_only(kernel, programs, *args, **options):
        binary = kernel.warmup(*args, grid=(programs,), **options)
        found[binary.hash] = binary

    triton.runtime.driver.set_active(AbsentGPU(architecture))
    with (
        mock.patch.multiple(grid, launch=compile_only, reaches=lambda device: True),
        kernels.use_backend("triton"),
    ):
        operands = case.operands(batch, dtype)
        if not case.allows_empty:
            case.kernel(
                batch, *operands
            )  # an extreme's backward could scatter by unwritten indices
        else:
            with_gradients(partial(case.kernel, batch), operands)
    return found


def resources(binary) -> dict[str, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    usage = {key: int(value) for key, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
    spilled = usage["STACK"] + usage["LOCAL"]
    return {"registers": usage["REG"], "spilled": spilled, "shared": binary.metadata.shared}


def main() -> int:
    dtypes = (torch.float32, torch.float16, torch.bfloat16)
    named = [word.split(":") for word in sys.argv[1:] if word != "--all"]
    chosen = list(product(CASES, dtypes)) if "--all" in sys.argv else USUAL
    chosen = [(name, getattr(torch, dtype)) for name, dtype in named] or chosen
    seen, problems = {}, []
    for (name, dtype), architecture in product(chosen, ARCHITECTURES):
        found = binaries(CASES[name], Batch([3, 70, 5], [2, 9, 4]), dtype, architecture)
        for other in (Batch([16], [16]), Batch([1] * 15 + [17], [2] * 16)):
            if binaries(CASES[name], other, dtype, architecture).keys() - found.keys():
                problems.append(f"{name} {dtype} is compiled again for other lengths")
        for key in found.keys() - seen.keys():
            seen[key], usage = found[key].name, resources(found[key])
            line = f"sm_{architecture} {name} {dtype} {seen[key]} {usage}"
            print(line, flush=True)
            if usage["spilled"] or usage["shared"] > SHARED_MEMORY:
                problems.append(line)
    modules = (m for name, m in sys.modules.items() if name.startswith(grid.__package__))
    functions = (x for m in modules for x in vars(m).values() if isinstance(x, triton.JITFunction))
    launched = {function.__name__ for function in functions if function.do_not_specialize}
    if not named:
        problems += [f"{name} was not compiled" for name in launched - set(seen.values())]
    print(*problems, sep="\n", file=sys.stderr)
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
