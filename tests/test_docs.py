"""The manual's snippets run, its links lead somewhere, and its generated pages are current.

A page's ```python blocks run in order, in one namespace, in an empty folder; ```py marks one that
cannot run. A block whose first line is `# name.yaml` or `# name.py` is written to that file
instead. Lines of a ```console block that start with `$ optim-factory` run too, and must print what
stands under them, where `...` stands for any text.
"""

import re
import shlex
import sys
import textwrap
import types
from pathlib import Path

import pytest
from typer.testing import CliRunner

from optim_factory.cli.app import app
from optim_factory.registry import OPTIMIZERS, SCHEDULERS
from scripts import api_reference
from tests.cli.built_in import built_in

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
REFERENCE = ROOT / "docs" / "reference"
FILE_NAME = re.compile(r"\s*# (\S+\.(?:yaml|py))\n")
FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    """Each block's text, under as many blank lines as keep the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    for match in FENCED.finditer(text):
        if match[2] == language:
            yield "\n" * text.count("\n", 0, match.start(3)) + textwrap.dedent(match[3])


def write_files(page):
    for block in [*blocks(page, "yaml"), *blocks(page, "python")]:
        if name := FILE_NAME.match(block):
            Path(name[1]).write_text(block.lstrip(), encoding="utf-8")


def command(line):
    result = CliRunner().invoke(app, shlex.split(line, comments=True), catch_exceptions=False)
    assert result.exit_code == 0, f"{line}\n{result.stderr}"
    return result.stdout


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    """A module to run a page in. What the page registers or imports from its folder is undone."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    for registry in (OPTIMIZERS, SCHEDULERS):
        monkeypatch.setattr(registry, "classes", built_in(registry))
        monkeypatch.setattr(registry, "_builders", registry._builders.copy())
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)  # Dataclasses and pickle look there.
    yield vars(module)
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


@each_page
def test_the_snippets_run(page, namespace):
    write_files(ROOT / "docs" / "getting-started.md")  # The guides use its model.
    write_files(page)
    for block in blocks(page, "python"):
        if not FILE_NAME.match(block):
            exec(compile(block, str(page), "exec"), namespace)
    for block in blocks(page, "console"):
        for line, shown in re.findall(r"^\$ optim-factory (.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
            printed = command(line.partition(" > ")[0])
            parts = (re.escape(" ".join(part.split())) for part in (shown or "...").split("..."))
            assert re.fullmatch(".*".join(parts), " ".join(printed.split())), printed


@each_page
def test_the_links_lead_somewhere(page):
    prose = FENCED.sub("", page.read_text(encoding="utf-8"))
    for target, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    linked = {ROOT / target for target in re.findall(r"\]\(([^)#]*)", readme)}
    assert set(PAGES) - linked == {ROOT / "README.md"}


@pytest.mark.usefixtures("namespace")
def test_the_config_reference_is_current():
    written = (REFERENCE / "keys.md").read_text(encoding="utf-8")
    assert written == command("list --markdown"), "make docs"


def test_the_api_reference_is_current_and_describes_every_argument():
    assert (REFERENCE / "api.md").read_text(encoding="utf-8") == api_reference.page(), "make docs"
    assert list(api_reference.undescribed()) == []
