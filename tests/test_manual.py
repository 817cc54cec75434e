"""The manual's examples run, and its reference is complete."""

import re
from pathlib import Path

import pytest

import seethru

ROOT = Path(__file__).parents[1]
EXAMPLE_PATTERN = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if EXAMPLE_PATTERN.search(page.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_page_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for example in EXAMPLE_PATTERN.findall(page.read_text("utf-8")):
        exec(compile(example, str(page), "exec"), namespace)


def test_every_public_name_is_documented_in_the_reference():
    documented_names = set(re.findall(r"^::: seethru\.(\w+)$", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE))
    assert documented_names == set(seethru.__all__)
    assert all(getattr(seethru, name).__doc__ for name in documented_names)
