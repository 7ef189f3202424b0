"""The docs' code runs, their commands parse, and their links lead somewhere."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

import gemd_plugin as gp
from docs import generate
from gemd_plugin.cli import build_parser
from tests.learn2learn_marks import without_learn2learn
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


def scripts():
    """Each page's Python blocks. A page that needs learn2learn runs whole with it, and in part without it."""
    for page in PAGES:
        whole = blocks(page, "python")
        independent = without_learn2learn(whole)
        if independent:
            yield pytest.param(page, independent, id=page.name)
        if independent != whole:
            yield pytest.param(page, whole, marks=pytest.mark.learn2learn, id=f"{page.name}-whole")


@pytest.fixture
def workspace(tmp_path, monkeypatch, gemd):
    monkeypatch.chdir(tmp_path)
    class_folders(tmp_path / "photos", count=6)
    photo("red", 99).save("new.jpg")
    write_patterns(tmp_path / "omniglot", count=6)
    assert gemd("convert", "omniglot", "records/omniglot")[0] == 0
    shutil.rmtree("omniglot")


@pytest.mark.parametrize(("page", "script"), list(scripts()))
def test_python_blocks_run(page, script, workspace, capsys):
    """A page's blocks run as one script. Where a text block follows one, it is that block's output."""
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in script:
        capsys.readouterr()
        exec(compile(block, page.name, "exec"), namespace)
        if shown := re.search(re.escape(block) + r"```\n\n```text\n(.*?)^```", text, re.M | re.S):
            assert_alike(capsys.readouterr().out, shown[1])


def test_a_block_needs_learn2learn_by_its_imports_or_by_the_names_that_it_uses():
    script = [
        "from gemd_plugin.adapters.learn2learn import fast_adapt",
        "import learn2learn.data as data",
        "tasks = data.Taskset",
        "print(tasks)",
        "from gemd_plugin.adapters.meta_dataset import task_dataset",
        "print(fast_adapt)",
    ]
    assert without_learn2learn(script) == [script[0], script[-1]]


def assert_alike(printed, shown):
    """The same words, and numbers that another machine's rounding could give."""
    number = r"\d+\.?\d*"
    assert re.sub(number, "", printed).split() == re.sub(number, "", shown).split()
    actual, expected = ([float(digits) for digits in re.findall(number, text)] for text in (printed, shown))
    assert actual == pytest.approx(expected, rel=0.05, abs=0.5)


def test_the_notebook_trains_a_head_and_draws_a_heat_map(workspace):
    cells = json.loads((ROOT / "examples" / "tour.ipynb").read_bytes())["cells"]
    install, *code = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert install.startswith("%pip install")
    namespace = {}
    exec("\n".join(code), namespace)
    accuracies, (gemd_t, *_) = namespace["accuracies"], namespace["results"]["results"]
    assert sum(accuracies[-20:]) > sum(accuracies[:20]) and gemd_t["mean"] > 55
    assert namespace["evidence"].label == 7 and namespace["evidence"].values.max() > 0


def test_the_generated_pages_are_current():
    stale = [path.name for path, text in generate.pages().items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "run python -m docs.generate"


def test_the_first_pages_commands_run(workspace, gemd):
    (words,) = commands(ROOT / "docs" / "start.md")
    status, table, _ = gemd(*words, "--episodes", 2)
    assert status == 0 and "gemd_multi" in table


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
    assert [name for name in gp.list_heads() if f"`{name}`" not in methods] == []
    assert [name for name in gp.__all__ if f"`{name}" not in reference] == []


def test_the_paper_of_every_head_is_credited():
    papers = yaml.safe_load((ROOT / "CITATION.cff").read_text(encoding="utf-8"))["references"]
    credited = {name for paper in papers for name in paper["scope"].split(" and ")}
    assert set(gp.list_heads()) - credited == {"gemd_multi"}  # it is ours


def test_the_tests_that_the_docs_name_exist():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "tests" / "README.md").read_text(encoding="utf-8")))
    defined = {
        name
        for file in (ROOT / "tests").glob("*.py")
        for name in re.findall(r"def (test_\w+)", file.read_text("utf-8"))
    }
    assert named and not named - defined
