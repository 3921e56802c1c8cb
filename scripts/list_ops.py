"""Write docs/ops.md from the rule registry. A test checks that the page is current."""

import textwrap
from collections import defaultdict
from pathlib import Path

from nestvmap.batching.registry import FAMILIES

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


def page():
    families = defaultdict(set)
    for name, family in FAMILIES.items():
        families[family].add(f"`{name}`")
    sections = (
        f"\n## {family.replace('_', ' ').capitalize()}\n\n"
        f"{textwrap.fill(', '.join(sorted(names)), 100)}\n"
        for family, names in sorted(families.items())
    )
    return HEAD + "".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page())
