import runpy
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("name", ["config.md", "migrating.md", "rl.md"])
def test_the_generated_pages_match_the_code(name):
    page = (DOCS / name).read_text("utf-8")
    assert "<!-- generated:" in page
    regenerated = runpy.run_path(str(DOCS / "generate.py"))["regenerated"]
    assert page == regenerated(page), "Run `python docs/generate.py`."
