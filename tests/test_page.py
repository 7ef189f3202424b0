"""The page of `gemd score --html`, in a real browser."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

import gemd_plugin as gp
from gemd_plugin.classifier import page as page_module
from gemd_plugin.classifier.estimator import fitted_state
from tests.photo_helpers import class_folders, classifier, photo

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

HOSTILE = "<img src=x onerror=alert(1)> \"$data\", 'a' <!--"
FORMULA = "=鳥"


@pytest.fixture(scope="module")
def browser():
    if (program := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.fail("Playwright is installed, but chromium is not on PATH.")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Opens a file offline. The test fails if the page throws, shows an alert or asks for anything else."""
    context, faults = browser.new_context(offline=True), []

    def open_file(path):
        page, address = context.new_page(), Path(path).resolve().as_uri()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
        page.on("request", lambda sent: sent.url.startswith((address, "data:", "blob:")) or faults.append(sent.url))
        page.goto(address)
        return page

    yield open_file
    context.close()
    assert faults == []


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """One fitted photo and two test photos are red, but labelled as the blue ones are."""
    monkeypatch.chdir(tmp_path)
    class_folders(Path("data/train"), count=5)
    for colour in ("blue", "green", "red"):
        Path("data/test", colour).mkdir(parents=True)
        photo(colour, 20).save(f"data/test/{colour}/right.png")
    for seed, name in enumerate(("train/blue/stray.png", "test/blue/<b>one.png", "test/blue/two.png"), 30):
        photo("red", seed).save(f"data/{name}")
    for part in ("train", "test"):
        Path("data", part, "blue").rename(Path("data", part, HOSTILE))
        Path("data", part, "red").rename(Path("data", part, FORMULA))
    classifier().fit("data").save("model.safetensors")


def titles(tiles):
    return [Path(title) for title in tiles.evaluate_all("tiles => tiles.map(tile => tile.title)")]


def test_she_reads_the_matrix_sees_the_mistakes_and_saves_corrections(workplace, gemd, visit):
    assert gemd("score", "model.safetensors", "data", "--html", "page.html")[0] == 0
    page = visit("page.html")
    expect(page.locator("#figures b").first).to_have_text("60.0%")
    expect(page.locator("#matrix .row")).to_have_text([HOSTILE, FORMULA, "green"])
    page.get_by_title("Labelled green, answered green").click()
    assert titles(page.locator("#cell-photos .tile")) == [Path("data/test/green/right.png")]
    page.get_by_title(f"Labelled {HOSTILE}, answered {FORMULA}").click()
    assert sorted(path.name for path in titles(page.locator("#cell-photos .tile"))) == ["<b>one.png", "two.png"]

    page.get_by_role("link", name="Mistakes").click()
    mistake = page.locator("#mistake-list .card", has_text="two.png")
    expect(mistake.get_by_alt_text("Heat map")).to_be_visible()
    nearest = titles(mistake.locator(".nearest .tile"))
    assert [path.parent.name for path in nearest] == [FORMULA] * 3 + [HOSTILE] * 3 and nearest[3].name == "stray.png"
    assert page.evaluate("Promise.all([...document.images].map(image => image.decode())).then(all => all.length)") > 16
    mistake.get_by_role("button", name="Remove").click()

    page.get_by_role("link", name="Likely mislabelled").click()
    suspect = page.locator("#fitted-list .card").first
    expect(suspect.locator("> p")).to_contain_text("stray.png")
    suspect.get_by_role("button", name=f"Relabel as {FORMULA}").click()
    suspect.locator(".nearest .tile").first.click()
    page.locator("dialog").get_by_placeholder("Another class").fill("crimson")
    page.keyboard.press("Enter")
    expect(page.locator("#mark-count")).to_have_text("3")
    page.reload()
    with page.expect_download() as download:
        page.get_by_role("button", name="Save corrections").click()
    download.value.save_as("fix.csv")

    assert "0 removed, 2 relabelled" in gemd("correct", "model.safetensors", "fix.csv")[1]
    entries = fitted_state(gp.ImageClassifier.load("model.safetensors")).gallery.entries
    assert [entry.label for entry in entries if "stray" in entry.name] == [FORMULA]
    assert sum(entry.label == "crimson" for entry in entries) == 1
    assert "of 4 photos right" in gemd("score", "model.safetensors", "data", "--corrections", "fix.csv")[1]


def test_rejections_strange_classes_and_missing_photos_are_shown(workplace, gemd, visit):
    shutil.move("data/train", "moved")
    Path("data/test/fractal").mkdir()
    Image.effect_mandelbrot((40, 40), (-2, -1.5, 1, 1.5), 20).save("data/test/fractal/0.png")
    words = ("score", "model.safetensors", "data/test", "--html", "page.html", "--reject", "0.2")
    assert "shown by name only" in gemd(*words)[2]
    page = visit("page.html")
    expect(page.get_by_title("Labelled fractal, answered none of these")).to_have_text("1")
    expect(page.locator("#notes")).to_contain_text("lacks the classes 'fractal'")
    assert page.locator(".absent").count() > 0
    gemd(*words, "--fitted", "moved")
    assert visit("page.html").locator(".absent").count() == 0


def test_ten_thousand_photos_of_two_hundred_classes_make_a_small_document(tmp_path, monkeypatch, visit):
    pictures = [photo("red", seed, (8, 8)) for seed in range(200)]
    report = classifier("protonet", folds=0).fit(pictures, range(200)).score_report([photo("red")], [0])
    answers = [(number % 200, number % 200 if number % 5 else number % 199) for number in range(10_000)]
    outcomes = [report.outcomes[0]._replace(label=label, answer=answer, likeliest=answer) for label, answer in answers]
    encoded = page_module._encoded(pictures[0], 8)
    for name in ("_thumbnail", "_heat"):
        monkeypatch.setattr(page_module, name, lambda *_: encoded)
    replace(report, outcomes=outcomes).save_page(tmp_path / "page.html", fitted=pictures)

    page = visit(tmp_path / "page.html")
    assert page.locator("#matrix .row").count() == 20 and page.locator("*").count() < 5_000
    page.locator("#matrix-scope").select_option("all")
    assert page.locator("#matrix button").count() == len(set(answers))
    page.get_by_title("Labelled 199, answered 199", exact=True).click()
    expect(page.locator("#cell-photos .tile")).to_have_count(50)
    page.get_by_role("link", name="Mistakes").click()
    page.locator("#mistake-list .more").click()
    expect(page.locator("#mistake-list .card")).to_have_count(40)
