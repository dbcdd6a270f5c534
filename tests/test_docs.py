import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/breaks.md"])
@pytest.mark.filterwarnings("ignore:.*for checking, not for speed")
def test_the_example_runs(page):
    """Each example ends by checking its own result."""
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert "assert" in example
    exec(compile(example, page, "exec"), {"__name__": "example"})


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for path, section in re.findall(r"\]\((?!http)([^)#]+)(?:#([^)]+))?\)", page.read_text()):
            target = page.parent / path
            assert target.exists(), f"{page.name} links to {path}"
            if section:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert section in [heading.lower().replace(" ", "-") for heading in headings]
