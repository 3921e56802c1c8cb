"""Write docs/ops.md from the rule registry. A test checks that the page is current."""

import textwrap
from collections import defaultdict
from pathlib import Path

from nestvmap.batching.registry import MODULES

PAGE = Path(__file__).parent.parent / "docs" / "ops.md"
HEAD = """\
# Ops with batching rules

`scripts/run scripts/list_ops.py` generates this page from the registry. A bare name is both the
`torch` function and the `Tensor` method, where both exist, and `F` is `torch.nn.functional`.
In-place forms, `out=` and `inplace=True` use the same rules.

A rule may decline some arguments, such as a matrix inverse whose size is ragged. An op with no
ragged operand also runs batched if `torch.func.vmap` has a rule for it. Everything else uses the
[fallback](semantics.md#the-fallback). `nestvmap.explain` shows which applies to your code.
"""
TITLES = {
    "create": "Creating tensors",
    "elementwise": "Elementwise ops",
    "index": "Indexing",
    "linalg": "Linear algebra",
    "nn": "Neural networks",
    "reduce": "Reductions and sorting",
    "shape": "Shapes and views",
    "signal": "Signal processing",
}


def page():
    families = defaultdict(lambda: defaultdict(set))
    for name, module in MODULES.items():
        if module.startswith("nestvmap.batching.rules."):
            folder, file = module.split(".")[-2:]
            families[folder][file].add(f"`{name}`")
    parts = [HEAD]
    for folder, files in sorted(families.items()):
        parts.append(f"## {TITLES[folder]}\n")
        for file, names in sorted(files.items()):
            parts.append(f"### {file.replace('_', ' ').capitalize()}\n")
            parts.append(textwrap.fill(", ".join(sorted(names)), 100) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
