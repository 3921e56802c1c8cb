"""MiniLM on 256 sentences with long-tailed lengths, against the loop, sorted batches and padding.

    python benchmarks/embed.py [--rounds N] [FILE]

This is `examples/embed.py` over several rounds, with the targets beside the result.
"""

import runpy
from pathlib import Path

TARGETS = {"loop": 2.0, "sorted batches of 32": 1.2}


def main() -> None:
    example = runpy.run_path(str(Path(__file__).resolve().parents[1] / "examples" / "embed.py"))
    parser = example["parser"](__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    texts = example["read_texts"](options.file)
    model, token_lists = example["load"](options.model, texts, options.device)
    seconds = example["compare"](model, token_lists, options.rounds)
    print()
    for rival, target in TARGETS.items():
        ratio = seconds[rival] / seconds["nestvmap"]
        print(f"{rival}: {ratio:.2f}x, target {target}x, {'met' if ratio >= target else 'missed'}")


if __name__ == "__main__":
    main()
