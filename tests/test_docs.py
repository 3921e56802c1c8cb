"""The manual's code runs and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest
import torch.nn.functional as F

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_CODE = [page for page in PAGES if "```python" in page.read_text()]


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: str(page.relative_to(ROOT)))
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks))
    assert runpy.run_path(str(script))


def test_links():
    for page in (*PAGES, *ROOT.glob("examples/*/README.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page} links to {path}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
                assert anchor in slugs, f"{page} links to {path}#{anchor}"


def test_the_list_of_ops_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "list_ops.py"))
    written, current = (
        re.findall(r"[^\s,]+", text) for text in (script["PAGE"].read_text(), script["page"]())
    )
    newer = [] if hasattr(F, "linear_cross_entropy") else ["`F.linear_cross_entropy`"]
    assert [word for word in written if word not in newer] == current, "run scripts/list_ops.py"


def test_the_list_of_reasons_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "list_reasons.py"))
    assert script["PAGE"].read_text() == script["page"](), "run scripts/list_reasons.py"
