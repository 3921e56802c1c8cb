"""How every benchmark measures. With CPU_TIME=1, times leave out the machine's other work."""

from __future__ import annotations

import ctypes
import itertools
import math
import os
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

Run = Callable[[], Any]
Times = dict[str, list[float]]


def milliseconds(run: Run) -> float:
    """The time of one call, until a GPU has finished its work too."""
    clock = time.process_time if os.environ.get("CPU_TIME") else time.perf_counter
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = clock()
    run()
    wait()
    return 1e3 * (clock() - start)


def in_turn(
    runs: dict[str, Run], rounds: int, seconds: float = math.inf, before: Run = lambda: None
) -> Times:
    """Each contender's milliseconds in each round. They take turns, so that noise hits all alike.

    It stops early, after two rounds or more, once the first one has taken `seconds` in all.
    `before` starts each round, and is not timed.
    """
    times: Times = {name: [] for name in runs}
    for done in range(rounds):
        if done >= 2 and sum(next(iter(times.values()))) > 1e3 * seconds:
            break
        before()
        for name, run in runs.items():
            times[name].append(milliseconds(run))
    return times


def medians(times: Times) -> dict[str, float]:
    return {name: statistics.median(samples) for name, samples in times.items()}


def best(times: Times) -> dict[str, float]:
    return {name: min(samples) for name, samples in times.items()}


def peak_growth(run: Run) -> float:
    """By how many megabytes the resident size grows, or NaN where the system cannot tell."""
    if platform.libc_ver()[0] != "glibc":
        run()
        return math.nan

    def read(key: str) -> float:
        return int(Path("/proc/self/status").read_text().partition(key)[2].split()[0]) / 1024

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = read("VmRSS:")
    run()
    return read("VmHWM:") - before


def peak_allocated(run: Run) -> int:
    """The most bytes that torch's CPU allocator holds during a call, beyond what it held before."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]
    return max(itertools.accumulate(sizes), default=0)
