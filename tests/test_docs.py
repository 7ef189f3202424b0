"""The docs' code runs, their commands parse, and their links lead somewhere."""

import re
import shlex
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

import gemd_plugin as gp
from gemd_plugin.cli import build_parser
from tests.photo_helpers import class_folders, photo
from tests.training_helpers import write_patterns

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    """All but those that follow a comment such as <!-- not run: reason -->."""
    return re.findall(rf"(?<! -->\n)^```(?:{language})\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def commands(page):
    text = "".join(blocks(page, "sh|console")).replace("\\\n", "")
    return [shlex.split(line, comments=True) for line in re.findall(r"(?:^|\$ |bin/)gemd (.*)", text, re.M)]


@pytest.fixture
def workspace(tmp_path, monkeypatch, gemd):
    monkeypatch.chdir(tmp_path)
    class_folders(tmp_path / "photos", count=6)
    photo("red", 99).save("new.jpg")
    write_patterns(tmp_path / "omniglot", count=6)
    assert gemd("convert", "omniglot", "records/omniglot")[0] == 0
    shutil.rmtree("omniglot")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_blocks_run(page, workspace):
    namespace = {}
    for block in blocks(page, "python"):
        if re.search(r"^(import|from) learn2learn", block, re.M) and not find_spec("learn2learn"):
            pytest.skip("the rest of the page needs learn2learn")
        exec(compile(block, page.name, "exec"), namespace)
    assert len(namespace) > 1


def test_the_first_pages_commands_run(workspace, gemd):
    outputs = [gemd(*words) for words in commands(ROOT / "docs" / "start.md")]
    assert [status for status, _, _ in outputs] == [0, 0]
    assert "gemd_multi" in outputs[1][1]


@every_page
def test_commands_parse(page):
    for words in commands(page):
        assert build_parser(words).parse_args(words).run


@every_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]


def test_every_head_and_export_is_documented():
    methods, reference = ((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("methods.md", "reference.md"))
    assert [name for name in gp.list_heads() if f"[`{name}`]" not in methods] == []
    assert [name for name in gp.__all__ if f"`{name}" not in reference] == []


def test_the_tests_that_the_docs_name_exist():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs" / "contributing.md").read_text(encoding="utf-8")))
    defined = {
        name
        for file in (ROOT / "tests").glob("*.py")
        for name in re.findall(r"def (test_\w+)", file.read_text("utf-8"))
    }
    assert named and not named - defined
