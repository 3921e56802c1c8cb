"""The first ten minutes on a CUDA GPU: check the results, then time models, jobs and kernels.

    python benchmarks/gpu.py [--minutes M] [--tiny] [STAGE ...]

Each stage is a process with its own share of the time, and what it leaves goes to the next. Every
timed round has lengths that no contender has seen. Times are medians, in milliseconds. The stages
`bert` and `llama` print tables in Markdown, for docs/devices.md.

The exit status is 1 if a result is wrong, a kernel waits for the device, or a stage ran out of
time. A missed speed target is reported and does not change the status.

Targets: models ahead of padding, sorted batches and compiled torch.nested; jobs ahead of padding
and compiled torch.nested; memory-bound kernels at 80% of the bandwidth of a copy; attention at 0.9x
of torch's varlen_attn.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import signal
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT), str(ROOT / "tests" / "kernels")]  # nestvmap need not be installed

import cases  # noqa: E402
import hot_ops  # noqa: E402
import text_models  # noqa: E402
import timing  # noqa: E402
import workloads  # noqa: E402

Step = tuple[str, Callable[[], str]]
Runs = dict[str, hot_ops.Run]
SHARES = {
    "checks": 70,
    "rules": 100,
    "bert": 130,
    "llama": 150,
    "jobs": 75,
    "kernels": 45,
    "sam": 30,
}
BATCH_SIZES = (8, 32, 128, 512)
RIVALS = ("padded", "sorted", "torch.nested")
UNTIMED = 2  # rounds: the first is checked, and by the second a compiler has made sizes dynamic
WORKERS = max(min((os.cpu_count() or 1) - 1, 12), 1)  # for the stages that time nothing


@dataclass
class Setup:
    tiny: bool

    def __post_init__(self) -> None:
        self.device = "cpu" if self.tiny else "cuda"
        self.card = "the CPU" if self.tiny else torch.cuda.get_device_name()
        self.rounds = UNTIMED + (1 if self.tiny else 5)
        self.compile = partial(torch.compile, backend="aot_eager" if self.tiny else "inductor")

    def fresh(self, build: Callable[[], Any], dtype: torch.dtype = torch.float32) -> list[Any]:
        """One `build()` on the device for each round."""
        torch.manual_seed(0)
        torch.set_default_dtype(dtype)
        try:
            with torch.device(self.device):
                return [build() for _ in range(self.rounds)]
        finally:
            torch.set_default_dtype(torch.float32)


# Checks.


def check(case: cases.Case, batch: cases.Batch, dtype: torch.dtype) -> str:
    cases.check(case, batch, dtype)
    if batch.device == "cuda":
        batch = case.fit(batch)
        operands = case.operands(batch, dtype)
        torch.cuda.set_sync_debug_mode("error")
        try:
            cases.with_gradients(partial(case.kernel, batch), operands)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return "ok"


def checks(setup: Setup) -> Iterator[Step]:
    mixed = cases.Batch([0, 3, 1, 2300, 17, 70, 0], [2, 0, 1, 133, 66, 2, 0], setup.device)
    for table, dtype in ((cases.SHAPED, torch.float32), (cases.SMALL, torch.bfloat16)):
        for name, case in table.items():
            yield f"{name} {dtype}", partial(check, case, mixed, dtype)
    documents = cases.Batch([700, 0, 130, 301], device=setup.device)  # for torch's flash kernel
    for causal in (False, True):
        case = cases.attention_case(4, 4, 64, 64, causal)
        yield f"long attention {causal=}", partial(check, case, documents, torch.float16)
        dropping = cases.dropout_case(4, 2, 64, causal)
        yield f"dropout {causal=}", partial(check, dropping, documents, torch.float16)
        yield f"cross attention {causal=}", partial(check, case, mixed, torch.float16)


def rule_sweep(setup: Setup) -> list[str]:
    """The command that runs the rule tests with the device as the default one."""
    folder = "tests/batching/rules"
    command = [sys.executable, "-m", "pytest", folder, f"--device={setup.device}"]
    command += ["-q", "--tb=line", "--show-capture=no", "-p", "no:cacheprovider"]
    command += ["--every=100"] * setup.tiny
    if find_spec("expecttest") is None:
        print("The OpInfo sweep is left out: torch's samples need the expecttest package.")
        command.append(f"--ignore={folder}/test_opinfo.py")
    return command + [f"-n{WORKERS}"] * bool(find_spec("xdist") and not setup.tiny)


# Timing.


def device_clock(run: hot_ops.Run) -> float:
    """Milliseconds of a call with a cold L2 cache. Clearing the cache hides the launch."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.zeros(1 << 30, dtype=torch.uint8, device="cuda")
    start.record()
    run()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop)


def race(
    rounds: Sequence[Runs],
    compare: Callable[[Any, Any], None],
    targets: dict[str, float],
    clock: Callable[[hot_ops.Run], float] = timing.milliseconds,
) -> str:
    """A line of times and verdicts. The "loop" is only the oracle, and a "copy" is not checked.

    A rival that cannot do the job drops out. `targets` has the speed-up wanted over some of them.
    """
    expected, report = rounds[0]["loop"](), []
    times: dict[str, list[float]] = {name: [] for name in rounds[0] if name != "loop"}
    for number, runs in enumerate(rounds):
        for name in list(times):
            try:
                if number == 0 and name != "copy":
                    compare(runs[name](), expected)
                times[name].append(clock(runs[name]))
            except Exception as error:
                if name == "nestvmap":
                    raise
                del times[name]
                report.append(f"{name} fails ({error!r:.100})")
    medians = {name: statistics.median(each[UNTIMED:]) for name, each in times.items()}
    report[:0] = [f"{name}={ms:.3f}" for name, ms in medians.items()]
    report[0] += f" (worst {max(times['nestvmap'][UNTIMED:]):.3f})"  # new lengths could recompile
    for name in (name for name in targets if name in medians):
        ratio, target = medians[name] / medians["nestvmap"], targets[name]
        report.append(f"{ratio:.2f}x of {name}" + f" (MISSES {target}x)" * (ratio < target))
    return "  ".join(report)


def model_times(kind: Any, setup: Setup) -> Iterator[Step]:
    """Check each contender against the loop, then time them. Only the timing has dropout."""
    torch.manual_seed(0)
    job, layer = kind(setup.tiny), setup.compile(kind.layer, dynamic=True)
    model, failures = job.model.to(setup.device, torch.bfloat16), {}

    def contenders(count: int, gradients: bool) -> Runs:
        # transformers has a branch of its own for a single token.
        lengths = [n + 2 for n in hot_ops.long_tailed(count, *(8, 30) if setup.tiny else (48, 510))]
        runs = text_models.contenders(job, lengths, layer)
        return {name: partial(step, run, gradients) for name, run in runs.items()}

    def step(run: hot_ops.Run, gradients: bool) -> Sequence[Tensor]:
        with torch.set_grad_enabled(gradients):
            out = run()
            if not gradients:
                return [out]
            loss = out[..., ::2].float().square().mean()  # layer norm makes the whole sum constant
            return [out.detach(), *torch.autograd.grad(loss, list(model.parameters()))]

    def compare(got: Sequence[Tensor], want: Sequence[Tensor]) -> None:
        """The result, then all gradients as one: some are zero but for bfloat16's rounding."""
        for part in (slice(1), slice(1, None))[: len(want)]:
            a, b = (torch.cat([x.flatten() for x in xs[part]]).float() for xs in (got, want))
            error = float((a - b).norm() / b.norm())
            assert error < 0.1, f"the relative error is {error}"

    def check(gradients: bool) -> str:
        model.eval()
        runs = contenders(BATCH_SIZES[0], gradients)
        want = runs["loop"]()
        compare(runs["nestvmap"](), want)
        for name in RIVALS:
            try:
                compare(runs[name](), want)
            except Exception as error:
                failures[name, gradients] = f"{name} fails ({error!r:.100})"
        return "  ".join(["ok", *(text for key, text in failures.items() if key[1] is gradients)])

    def cell(name: str, rounds: list[Runs], training: bool) -> float | str:
        if (name, training) in failures:
            return "fails"
        try:
            return statistics.median([timing.milliseconds(runs[name]) for runs in rounds][UNTIMED:])
        except torch.OutOfMemoryError:
            return "no memory"

    def row(training: bool, count: int) -> str:
        if not training:  # a large batch may take several passes
            runs = contenders(count, False)
            compare(runs["nestvmap"](), runs["loop" if count <= 32 else "sorted"]())
        model.train(training)
        rounds = [contenders(count, training) for _ in range(setup.rounds)]
        ours, *others = (cell(name, rounds, training) for name in ("nestvmap", *RIVALS))
        ratio = lambda ms: f"{ms:.1f} ms" if type(ours) is str else f"{ms / ours:.2f}x"
        cells = [ours if type(ours) is str else f"{ours:.1f} ms"]
        cells += [ms if type(ms) is str else ratio(ms) for ms in others]
        return f"| {'Training' if training else 'Forward'} | {count} | {' | '.join(cells)} |"

    yield "results", partial(check, False)
    yield "gradients", partial(check, True)
    head = f"{kind.__name__} in bfloat16 on {setup.card}", "Texts", "nestvmap"
    head += tuple(f"Speed-up over {name}" for name in RIVALS)
    yield "", lambda: f"\n| {' | '.join(head)} |\n{'|---' * len(head)}|"
    for training, count in itertools.product(
        (False, True), BATCH_SIZES[: 2 if setup.tiny else None]
    ):
        yield "", partial(row, training, count)


def job_times(setup: Setup) -> Iterator[Step]:
    def contenders(work: workloads.Workload) -> Runs:
        runs = workloads.contenders(work, False)
        if "njt" in runs:
            runs["njt+compile"] = setup.compile(runs.pop("njt"))
        runs = {"nestvmap": runs["nestvmap"]} | runs
        return {name: partial(workloads.step, work, run) for name, run in runs.items()}

    def measure(build: Callable[[], workloads.Workload]) -> str:
        compare = partial(torch.testing.assert_close, rtol=2e-3, atol=2e-3)
        targets = {"padded": 1.0, "njt+compile": 1.0}
        return race(list(map(contenders, setup.fresh(build))), compare, targets)

    return ((name, partial(measure, build)) for name, build in workloads.WORKLOADS.items())


def time_kernel(setup: Setup, jobs: Sequence[hot_ops.Job], dtype: torch.dtype) -> str:
    def contenders(job: hot_ops.Job) -> Runs:
        runs = {"nestvmap": job.kernel, "loop": job.loop, **job.rivals}
        runs.pop("fbgemm", None)
        if job.traffic:
            runs["copy"] = torch.empty(job.traffic // 2, dtype=dtype, device=setup.device).clone
        return runs

    def compare(got: Any, want: Any) -> None:
        got, want = (jobs[0].packed(x).float() for x in (got, want))
        atol = (2e-3 if dtype == torch.float32 else 3e-2) * float(want.abs().max())
        torch.testing.assert_close(got, want, rtol=0, atol=atol)

    clock = timing.milliseconds if setup.tiny else device_clock
    return race(list(map(contenders, jobs)), compare, {"copy": 0.8, "varlen": 0.9}, clock)


def kernel_times(setup: Setup) -> Iterator[Step]:
    def measure(build: Callable[[], dict[str, hot_ops.Job]], dtype: torch.dtype) -> str:
        rounds = setup.fresh(build, dtype)
        return "".join(
            f"\n  {name:24} {time_kernel(setup, [jobs[name] for jobs in rounds], dtype)}"
            for name in rounds[0]
        )

    for family, build in hot_ops.families(scale=1 / 64 if setup.tiny else 4).items():
        dtype = torch.bfloat16 if family in ("matrix", "sentences", "documents") else torch.float32
        yield f"{family} {dtype}", partial(measure, build, dtype)


def sam_times(setup: Setup) -> Iterator[Step]:
    def measure() -> str:
        import sam

        images = 2 if setup.tiny else 16
        timings = sam.measure(setup.device, tiny=setup.tiny, images=images, chunk_size=8)
        return "  ".join(f"{t.stage} {t.loop_ms / t.vmap_ms:.2f}x the loop" for t in timings)

    yield "Segment Anything", measure


# Processes.

STEPS = {
    "checks": checks,
    "bert": partial(model_times, text_models.Bert),
    "llama": partial(model_times, text_models.Llama),
    "jobs": job_times,
    "kernels": kernel_times,
    "sam": sam_times,
}


def work(setup: Setup, stage: str, part: int, parts: int) -> bool:
    """Run this process's part of a stage, and say whether a step failed."""
    failed = False
    for name, step in list(STEPS[stage](setup))[part::parts]:
        try:
            print(f"{name:44} {step()}" if name else step(), flush=True)
        except Exception:
            failed = True
            print(f"{name:44} FAILED\n{traceback.format_exc(limit=-3)}", flush=True)
    return failed


def run_stage(setup: Setup, stage: str, deadline: float) -> str:
    """A failed assertion ends a CUDA context and a compiler may take long, hence the processes."""
    if stage in ("bert", "llama", "sam") and find_spec("transformers") is None:
        return "not run: it needs transformers"
    if stage == "rules":
        commands = [rule_sweep(setup)]
    else:
        parts = WORKERS if stage == "checks" else 1
        script = [sys.executable, __file__, stage, *["--tiny"] * setup.tiny]
        commands = [[*script, "--part", str(part), str(parts)] for part in range(parts)]
    environment = os.environ | ({"OMP_NUM_THREADS": "1"} if stage in ("checks", "rules") else {})
    started = [
        subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True)
        for command in commands
    ]
    try:
        left = lambda: None if setup.tiny else max(deadline - time.monotonic(), 0)
        codes = [process.wait(left()) for process in started]
        return "FAILED" if any(codes) else "ok"
    except subprocess.TimeoutExpired:
        return "OUT OF TIME"
    finally:
        for stop in (signal.SIGINT, signal.SIGKILL):  # pytest answers the first with its summary
            running = [process for process in started if process.poll() is None]
            for process in running:
                os.killpg(process.pid, stop)
            with contextlib.suppress(subprocess.TimeoutExpired):
                for process in running:
                    process.wait(3)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stages", nargs="*", default=list(SHARES), help=" ".join(SHARES))
    parser.add_argument("--minutes", type=float, default=10, help="for all the stages together")
    parser.add_argument("--tiny", action="store_true", help="try this script out on the CPU")
    parser.add_argument("--part", type=int, nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := [stage for stage in options.stages if stage not in SHARES]:
        parser.error(f"there is no stage {unknown[0]!r}; choose from {', '.join(SHARES)}")
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("this needs a CUDA GPU, or --tiny")
    setup = Setup(options.tiny)
    if options.part:
        return work(setup, *options.stages, *options.part)
    print(f"{setup.card}, torch {torch.__version__}, milliseconds")
    deadline, outcomes = time.monotonic(), {}
    for stage in options.stages:
        print(f"== {stage}", flush=True)
        deadline += 60 * options.minutes * SHARES[stage] / sum(map(SHARES.get, options.stages))
        outcomes[stage] = run_stage(setup, stage, deadline)
    print(*(f"{stage}: {outcome}" for stage, outcome in outcomes.items()), sep="\n")
    return any(outcome.isupper() for outcome in outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
