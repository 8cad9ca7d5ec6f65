"""Blocks fenced as `python` are run, page by page. Those fenced as `py` are fragments."""

import re

import pytest

import teamtape
from support import ROOT, run_script

PAGES = {
    str(path.relative_to(ROOT)): path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
CODE = {name: re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE) for name, text in PAGES.items()}


@pytest.mark.parametrize("page", [name for name, blocks in CODE.items() if blocks])
def test_the_code_runs(page, tmp_path):
    # Ray takes seconds to start, so only the README, and pages that connect by themselves, get to use it.
    inline = [] if page == "README.md" else ["import teamtape; teamtape.connect(inline=True)"]
    _, err = run_script(tmp_path, "\n".join([*inline, *CODE[page]]))
    assert "Traceback" not in err


def anchors(text):
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", text)}


def test_links_lead_somewhere():
    broken = []
    for page, text in PAGES.items():
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = (ROOT / page).parent / path if path else ROOT / page
            if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
                broken.append((page, path, anchor))
    assert broken == []


def test_the_readme_lists_every_page_and_the_reference_every_name():
    assert [page for page in PAGES if page != "README.md" and f"({page})" not in PAGES["README.md"]] == []
    assert [name for name in teamtape.__all__ if f"`{name}" not in PAGES["docs/api.md"]] == []
