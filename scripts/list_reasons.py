"""Rewrite docs/reasons.md from the reasons that warnings and `explain` give."""

from pathlib import Path

from nestvmap.batching.reasons import Divergence, LoopOnly, NotCompiled

PAGE = Path(__file__).parent.parent / "docs" / "reasons.md"
HEAD = """# Why a function leaves the batch

These are all the reasons that a warning or `explain` gives, each with its remedy. The result is the
loop's in every case. "…" stands for the op or argument concerned. `scripts/list_reasons.py` writes
this page.
"""
SECTIONS = {
    Divergence: "The batch splits",
    LoopOnly: "The function runs on one example at a time",
    NotCompiled: "The function does not compile into one graph",
}


def page():
    parts = [HEAD]
    for kind, title in SECTIONS.items():
        rows = [f"| {reason.about('…')} | {reason.remedy} |" for reason in kind]
        parts.append("\n".join([f"## {title}\n", "| Reason | Remedy |", "|---|---|", *rows, ""]))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
