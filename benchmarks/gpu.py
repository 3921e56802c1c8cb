"""Check every kernel and the six jobs on a CUDA GPU, then time them.

    python benchmarks/gpu.py [--minutes M] [checks] [kernels] [jobs]

The exit status is 1 if a result is wrong, a kernel waits for the device, or time ran out before
everything was checked. A missed speed target is reported and does not change the status.

Targets: memory-bound kernels at 80% of the bandwidth of a copy, attention at 0.9x of torch's
varlen_attn, and every job ahead of padding and of compiled torch.nested.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import hot_ops as yardstick
from benchmarks import sam, workloads
from tests.kernels import cases

Step = tuple[str, Callable[[], str]]


@contextlib.contextmanager
def defaults(device: str, dtype: torch.dtype) -> Iterator[None]:
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


def check(case: cases.Case, batch: cases.Batch, dtype: torch.dtype) -> str:
    cases.check(case, batch, dtype)
    batch = case.fit(batch)
    operands = case.operands(batch, dtype)
    torch.cuda.set_sync_debug_mode("error")
    try:
        cases.with_gradients(partial(case.kernel, batch), operands)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return "ok"


def checks() -> Iterator[Step]:
    mixed = cases.Batch([0, 3, 1, 2300, 17, 70, 0], [2, 0, 1, 133, 66, 2, 0], "cuda")
    for table, dtype in ((cases.SHAPED, torch.float32), (cases.SMALL, torch.bfloat16)):
        for name, case in table.items():
            yield f"{name} {dtype}", partial(check, case, mixed, dtype)
    documents = cases.Batch([700, 0, 130, 301], device="cuda")  # these reach varlen_attn
    for causal in (False, True):
        case = cases.attention_case(4, 4, 64, 64, causal)
        yield f"long attention {causal=}", partial(check, case, documents, torch.float16)
        yield f"cross attention {causal=}", partial(check, case, mixed, torch.float16)


def on_device(run: yardstick.Run) -> float:
    """Milliseconds of a call with a cold L2 cache. Clearing the cache hides the launch."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.zeros(1 << 30, dtype=torch.uint8, device="cuda")
    start.record()
    run()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop)


def verdict(ratio: float, target: float, of: str) -> str:
    return f"{ratio:.2f}x of {of}" + ("" if ratio >= target else f" (MISSES {target}x)")


def time_kernel(job: yardstick.Job, dtype: torch.dtype) -> str:
    rivals = {name: run for name, run in job.rivals.items() if name != "fbgemm"}
    if job.traffic:
        source = torch.empty(job.traffic // 2, dtype=dtype, device="cuda")
        copy = min(on_device(source.clone) for _ in range(5))
    tolerance = 2e-3 if dtype == torch.float32 else 3e-2
    times = yardstick.race(job, {"nestvmap": job.kernel}, rivals, 7, on_device, tolerance)
    report = [f"{name}={ms:.3f}" for name, ms in times.items()]
    if job.traffic:
        report.append(verdict(copy / times["nestvmap"], 0.8, "copy bandwidth"))
    if "varlen" in times:
        report.append(verdict(times["varlen"] / times["nestvmap"], 0.9, "varlen_attn"))
    return "  ".join(report)


def kernel_times() -> Iterator[Step]:
    for family, build in yardstick.families(scale=4).items():
        dtype = torch.bfloat16 if family in ("matrix", "sentences", "documents") else torch.float32
        torch.manual_seed(0)
        with defaults("cuda", dtype):
            jobs = build()
        for name, job in jobs.items():
            yield f"{name} {dtype}", partial(time_kernel, job, dtype)


def time_job(name: str) -> str:
    torch.manual_seed(0)
    with torch.device("cuda"):
        work = workloads.WORKLOADS[name]()
    runs = workloads.contenders(work, False)
    if "njt" in runs:
        runs["njt+compile"] = torch.compile(runs["njt"])
    times = workloads.race(work, runs, rounds=5)
    if isinstance(ours := times["nestvmap"], str):
        raise AssertionError(f"nestvmap {ours}")
    report = [f"{who}={ms}" for who, ms in times.items()]
    for rival in ("padded", "njt+compile"):
        if isinstance(theirs := times.get(rival), float):
            report.append(verdict(theirs / ours, 1.0, rival))
    return "  ".join(report)


def job_times() -> Iterator[Step]:
    return ((name, partial(time_job, name)) for name in workloads.WORKLOADS)


def time_sam() -> str:
    if importlib.util.find_spec("transformers") is None:
        return "not run: it needs transformers"
    timings = sam.measure("cuda", "sam", images=16, chunk_size=8)
    return "  ".join(f"{t.stage} {t.loop_ms / t.vmap_ms:.2f}x the loop" for t in timings)


def sam_times() -> Iterator[Step]:
    yield "Segment Anything", time_sam


STAGES = {"checks": checks, "kernels": kernel_times, "jobs": job_times, "sam": sam_times}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stages", nargs="*", default=list(STAGES), help=" ".join(STAGES))
    parser.add_argument("--minutes", type=float, default=7, help="start nothing after this long")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, milliseconds")
    deadline, failed = time.monotonic() + 60 * options.minutes, []
    for stage in options.stages:
        for name, step in STAGES[stage]():
            if time.monotonic() > deadline:
                print(f"Out of time at {stage}: {name}. Failed so far: {failed}")
                return 1
            try:
                print(f"{name:44}", step(), flush=True)
            except Exception:
                failed.append(name)
                print(f"{name:44} FAILED\n{traceback.format_exc(limit=-3)}", flush=True)
    print(f"Failed: {failed}" if failed else "Every result is right.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
