"""Each page's Python blocks run in order, as one script, in an empty folder and with no key."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import sureloop

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUNNER = """
import ast, asyncio, inspect, pathlib
__file__ = "example.py"
flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
rest = eval(compile(pathlib.Path(__file__).read_text(), __file__, "exec", flags))
if inspect.iscoroutine(rest):
    asyncio.run(rest)
"""


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def with_needs(page):
    needs = re.findall(r"<!-- needs: (\w+) -->", page.read_text())
    return pytest.param(page, needs, id=page.name, marks=[getattr(pytest.mark, n) for n in needs])


@pytest.mark.parametrize(("page", "needs"), [with_needs(page) for page in PAGES if code_of(page)])
def test_examples_run(page, needs, tmp_path, request):
    (tmp_path / "example.py").write_text(code_of(page))
    env = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    if needs:
        env["SURELOOP_STORE"] = request.getfixturevalue("postgres_url")
    if "temporal" in needs:
        env["TEMPORAL_ADDRESS"] = os.environ["SURELOOP_TEST_TEMPORAL"]
    command = [sys.executable, "-c", RUNNER]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], path


def test_the_readme_lists_every_page_and_the_reference_every_name():
    readme, reference = (ROOT / "README.md").read_text(), (ROOT / "docs/api.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    assert [name for name in sureloop.__all__ if f"`{name}" not in reference] == []
