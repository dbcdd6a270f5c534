import re
from pathlib import Path

import pytest

from support import published

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples():
    for page in PAGES:
        for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
            models = re.findall(r'(?:Generator|Encoder)\("(.+?)"', code)
            yield pytest.param(code, models, id=page.name, marks=[pytest.mark.hub] * bool(models))


@pytest.mark.parametrize(("code", "models"), list(examples()))
@pytest.mark.filterwarnings("ignore:.*for checking, not for speed")
def test_the_example_runs(code, models):
    """An example checks its own result, or is part of a program that another test runs."""
    if any(code in program.read_text() for program in (ROOT / "launch/examples").glob("*.py")):
        return
    assert "assert" in code
    for name in models:
        published(name)
    exec(compile(code, "example", "exec"), {"__name__": "example"})


def test_every_link_leads_somewhere():
    for page in PAGES:
        for path, section in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if section:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert section in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])
