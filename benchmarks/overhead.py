"""The fixed costs: one op, one call, the import, and the worst case for splitting.

scripts/run benchmarks/overhead.py
"""

import compileall
import statistics
import subprocess
import sys
import time
import timeit

import torch

import nestvmap


def microseconds(run, number=2000):
    return min(timeit.repeat(run, number=number, repeat=7)) / number * 1e6


def one_op(count):
    """The batch has 8 rows whatever its size, so that only the overhead can grow."""
    xs = [torch.ones(n, 4) for n in [5, 3] + [0] * (count - 2)]
    nested = torch.nested.nested_tensor(xs, layout=torch.jagged)
    ours = nestvmap.vmap(lambda x: (microseconds(x.sin), microseconds(lambda: x + x)))(xs)
    print(
        f"batch {count:5}: sin {ours[0][0]:.1f} us, add {ours[1][0]:.1f} us; "
        f"torch.nested sin {microseconds(nested.sin, 200):.0f} us"
    )


def ragged_ops():
    """Ops along the ragged dim of four tiny examples, timed in turn."""
    xs = [torch.randn(n, 8) for n in (3, 5, 2, 7)]
    nested = torch.nested.nested_tensor(xs, layout=torch.jagged)
    ops = {
        "sin": lambda x: x.sin(),
        "view": lambda x: x.view(-1, 2, 4),
        "x[1:]": lambda x: x[1:],
        "mean(0)": lambda x: x.mean(0),
        "cat": lambda x: torch.cat([x, x]),
        "softmax(0)": lambda x: x.softmax(0),
        "x @ x.T": lambda x: x @ x.T,
    }

    def each(x):
        return {name: microseconds(lambda op=op: op(x), 30) for name, op in ops.items()}

    rounds = [(nestvmap.vmap(each)(xs), microseconds(nested.sin, 30)) for _ in range(10)]
    best = {name: min(float(ours[name][0]) for ours, _ in rounds) for name in ops}
    best["torch.nested sin"] = min(theirs for _, theirs in rounds)
    for name, us in best.items():
        print(f"{name:17}{us:6.1f} us {us / best['sin']:5.1f}x sin")


def countdown(x):
    steps = x.shape[0]
    while steps > 0:
        x, steps = (x * 0.9).tanh(), steps - 1
    return x.sum()


def divergent_loop(longest):
    xs = [torch.randn(n, 8) for n in torch.randint(1, longest + 1, (256,)).tolist()]
    batched = nestvmap.vmap(countdown, split="allow", fallback="allow")
    ratios = []
    for _ in range(7):
        start = time.perf_counter()
        torch.stack([countdown(x) for x in xs])
        middle = time.perf_counter()
        batched(xs)
        ratios.append((time.perf_counter() - middle) / (middle - start))
    print(f"while loop of 1 to {longest} trips: {statistics.median(ratios):.2f}x the loop's time")


def import_seconds():
    compileall.compile_dir(nestvmap.__path__[0], quiet=1)  # as installing does
    program = (
        "import time, torch; start = time.perf_counter(); import nestvmap; "
        "print(time.perf_counter() - start)"
    )
    return min(float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(3))


if __name__ == "__main__":
    torch.manual_seed(0)
    for count in (2, 256, 10_000):
        one_op(count)
    ragged_ops()
    call, tiny = nestvmap.vmap(lambda x: x), nestvmap.jagged([torch.ones(2), torch.ones(3)])
    print(f"an empty call: {microseconds(lambda: call(tiny), 500):.0f} us")
    for longest in (5, 20, 100):
        divergent_loop(longest)
    print(f"import: {import_seconds():.3f} s after torch")
