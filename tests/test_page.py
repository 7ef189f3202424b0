"""The page of `gemd score --html`, in a real browser."""

import csv
import re
import shlex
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

    def open_file(path, size=(1280, 720)):
        page, address = context.new_page(), Path(path).resolve().as_uri()
        page.set_viewport_size({"width": size[0], "height": size[1]})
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


@pytest.fixture
def page(workplace, gemd, visit):
    assert gemd("score", "model.safetensors", "data", "--html", "page.html")[0] == 0
    return visit("page.html")


def card_of(page, name):
    """The card on the tab Mistakes."""
    page.get_by_role("link", name="Mistakes").click()
    return page.locator("#mistake-list .card", has_text=name)


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def saved_rows(page, file="fix.csv"):
    """Save by the key, and return (file name, action, label) for each row."""
    with page.expect_download() as download:
        page.keyboard.press("s")
    download.value.save_as(file)
    rows = csv.DictReader(Path(file).read_text("utf-8-sig").splitlines())
    return sorted((Path(row["path"]).name, row["action"], row["label"]) for row in rows)


def held():
    fitted = fitted_state(gp.ImageClassifier.load("model.safetensors"))
    return {entry.name: entry.label for entry in fitted.gallery.entries}


def test_she_reads_the_matrix_sees_the_mistakes_and_saves_corrections(page, gemd):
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


def test_three_rounds_end_with_exactly_the_marked_changes(page, gemd):
    def apply_as_the_page_says():
        saved_rows(page, "corrections.csv")  # each round writes over the last one's file
        page.keyboard.press("4")
        printed = ""
        for line in page.locator("#apply-commands").inner_text().splitlines() * 2:  # twice is the same as once
            status, printed, errors = gemd(*shlex.split(line)[1:])
            assert status == 0, errors
        page.reload()
        expect(page.locator("#mark-count")).to_have_text("0")
        return printed

    expected = held()
    button(card_of(page, "two.png"), "Remove").click()
    for key in ("3", "n", "r", "Escape"):
        page.keyboard.press(key)
    expected[f"data/train/{HOSTILE}/stray.png"] = FORMULA
    assert "1 test photo(s) removed, 0 relabelled" in apply_as_the_page_says()
    expect(page.locator("#applied-note")).to_have_text(
        "Applied corrections.csv: 1 test photo(s) removed, 0 relabelled."
    )

    mistake = card_of(page, "one.png")
    button(mistake, f"Relabel as {FORMULA}").click()
    nearest = mistake.locator(".nearest .tile").last
    del expected[nearest.get_attribute("title")]
    nearest.click()
    page.keyboard.press("x")
    page.keyboard.press("Escape")
    assert "4 of 4 photos right" in apply_as_the_page_says()
    assert held() == expected

    button(page.locator("#earlier-list"), f"Put back as {HOSTILE}").click()
    page.get_by_role("link", name="Overview").click()
    page.get_by_title("Labelled green, answered green").click()
    page.locator("#cell-photos .tile").click()
    page.keyboard.type("l'=x\n")
    page.keyboard.press("Escape")
    apply_as_the_page_says()
    assert held() == expected
    with pytest.warns(UserWarning, match="lacks the classes|no test photos"):
        report = gp.ImageClassifier.load("model.safetensors").score_report("data", corrections="corrections.csv")
    assert {Path(scored.photo.name).parts[2:]: scored.label for scored in report.outcomes} == {
        (HOSTILE, "<b>one.png"): FORMULA,
        (HOSTILE, "two.png"): HOSTILE,
        (HOSTILE, "right.png"): HOSTILE,
        (FORMULA, "right.png"): FORMULA,
        ("green", "right.png"): "'=x",
    }


def test_marks_of_two_tabs_add_up(page, visit):
    other = visit("page.html")
    button(card_of(page, "two.png"), "Remove").click()
    field = card_of(page, "one.png").get_by_placeholder("Another class")
    field.press_sequentially("gr")
    button(card_of(other, "two.png"), "Undo").click()
    button(card_of(other, "two.png"), f"Relabel as {FORMULA}").click()
    expect(page.locator("#mistake-list")).to_contain_text(f"To be relabelled as {FORMULA}")
    field.press_sequentially("een\n")  # the other tab's marks have not wiped what she was typing
    expect(other.locator("#mark-count")).to_have_text("2")
    page.reload()
    expected = [("<b>one.png", "relabel", "green"), ("two.png", "relabel", f"'{FORMULA}")]
    assert saved_rows(page) == saved_rows(other) == expected


def test_a_later_page_keeps_what_was_not_saved_or_not_applied(page, gemd):
    for key in ("3", "n", "x", "Escape"):
        page.keyboard.press(key)
    saved_rows(page)
    page.evaluate("localStorage.clear()")  # as if she went on in another browser
    button(card_of(page, "two.png"), "Remove").click()
    errors = gemd("score", "model.safetensors", "data", "--html", "page.html", "--corrections", "fix.csv")[2]
    assert "1 correction(s) of fitted photos are not in the classifier yet" in errors
    page.reload()
    assert saved_rows(page) == [("stray.png", "remove", ""), ("two.png", "remove", "")]


def test_an_old_tab_and_a_new_round_keep_each_others_marks(page, gemd, visit):
    button(card_of(page, "two.png"), f"Relabel as {FORMULA}").click()
    saved_rows(page)
    button(card_of(page, "one.png"), "Remove").click()
    gemd("score", "model.safetensors", Path("data").absolute(), "--html", "next.html", "--corrections", "fix.csv")
    later = visit("next.html")
    later.keyboard.press("4")
    button(later.locator("#earlier-list"), "Keep").click()
    expected = [("<b>one.png", "remove", ""), ("two.png", "relabel", f"'{FORMULA}")]
    assert saved_rows(later) == saved_rows(page) == expected


def test_a_mark_outlasts_a_new_class_name_but_does_not_come_back_once_applied(page, gemd):
    def marks_after(*words):
        assert gemd("correct", "model.safetensors", *words)[0] == 0
        gemd("score", "model.safetensors", "data", "--html", "page.html")
        page.reload()
        return page.inner_text("#mark-count")

    stray = f"data/train/{HOSTILE}/stray.png"
    page.keyboard.type("3nkplgreen\n")  # L works on a marked photo too
    page.keyboard.press("Escape")
    assert saved_rows(page) == [("stray.png", "relabel", "green")]
    assert marks_after("--rename", HOSTILE, "blue") == "1"
    assert marks_after("fix.csv") == marks_after("--relabel", stray, "blue") == "0"


def test_a_mark_made_after_saving_outlasts_the_older_file(page, gemd):
    def apply_and_reload():
        assert gemd("correct", "model.safetensors", "fix.csv")[0] == 0
        gemd("score", "model.safetensors", "data", "--html", "page.html")
        page.reload()

    page.keyboard.type("3nlgreen\np")
    saved_rows(page)
    page.keyboard.press("r")
    page.keyboard.press("Escape")
    apply_and_reload()
    assert saved_rows(page) == [("stray.png", "relabel", f"'{FORMULA}")]
    apply_and_reload()
    expect(page.locator("#mark-count")).to_have_text("0")


def test_a_browser_without_storage_says_so(page):
    page.add_init_script("Storage.prototype.setItem = () => { throw new Error('full'); }")
    page.reload()
    button(card_of(page, "two.png"), "Remove").click()
    expect(page.get_by_role("alert")).to_contain_text("does not store your marks")
    assert saved_rows(page) == [("two.png", "remove", "")]


def test_only_enter_or_a_suggestion_chooses_a_class(page):
    mistake = card_of(page, "two.png")
    field = mistake.get_by_placeholder("Another class")
    for key in ("Tab", "Escape"):
        field.press_sequentially("xk")
        page.keyboard.press(key)
    for refused in (" ", "None of these", "unsure"):
        field.fill(refused)
        page.keyboard.press("Enter")
    expect(page.locator("#mark-count")).to_have_text("0")

    for typed, choose, shown in [
        ("gre", lambda: button(mistake, "Remove").dblclick(), "To be removed"),
        ("gre", lambda: button(mistake, "green").click(), "To be relabelled as green"),
        ("gre", lambda: [page.keyboard.press(key) for key in ("ArrowDown", "Enter")], "To be relabelled as green"),
        ("GREEN ", lambda: page.keyboard.press("Enter"), "To be relabelled as green"),
        ("gre", lambda: button(mistake, "New class: gre").click(), "To be relabelled as gre new class"),
    ]:
        field.fill(typed)
        choose()
        expect(mistake.locator(".actions b")).to_have_text(shown)
        button(mistake, "Undo").click()


def test_the_dialog_closes_and_goes_back(page):
    dialog, tile = page.locator("dialog"), card_of(page, "two.png").locator(".own button")
    for close in (
        button(dialog, "Close").click,
        lambda: button(dialog, "Close").press("Enter"),
        lambda: page.keyboard.press("Escape"),
        lambda: page.mouse.click(3, 700),
        page.go_back,
    ):
        tile.click()
        expect(dialog).to_contain_text("two.png")
        close()
        expect(dialog).to_be_hidden()
        page.wait_for_function("() => !history.state")
        expect(tile).to_be_visible()

    tile.click()
    for back in (button(dialog, "Back").click, lambda: page.keyboard.press("Backspace"), page.go_back):
        dialog.locator(".nearest .tile").first.click()
        expect(dialog).to_contain_text("Fitted photo")
        back()
        expect(dialog).to_contain_text("two.png")
        page.wait_for_function("() => history.state.depth === 1")
    page.keyboard.press("Escape")
    page.wait_for_function("() => !history.state")
    page.go_back()
    expect(page.locator("#overview")).to_be_visible()


def test_a_review_by_keys_alone(page):
    page.keyboard.press("2")
    page.keyboard.press("n")
    names = [Path(name).name for name in page.locator("#mistake-list .card > p").all_inner_texts()]
    for key, shown, marks in [
        ("ArrowRight", 1, 0),
        ("p", 0, 0),
        ("Control+x", 0, 0),
        ("x", 1, 1),
        ("u", 0, 0),
        ("k", 1, 0),
        ("r", 1, 1),
        ("u", 1, 0),
        ("u", 0, 0),
    ]:
        page.keyboard.press(key)
        expect(page.locator("dialog .card > p")).to_contain_text(names[shown])
        expect(page.locator("#mark-count")).to_have_text(str(marks))
    page.keyboard.down("Delete")
    page.keyboard.down("Delete")  # the key is held
    page.keyboard.up("Delete")
    page.keyboard.type("lsky\nxu")  # one key too many, and its undoing
    expect(page.locator("#progress")).to_have_text("2 of 2; all are marked.")
    assert saved_rows(page) == sorted([(names[0], "remove", ""), (names[1], "relabel", "sky")])


def test_the_figures_are_the_commands(workplace, gemd, visit):
    class_folders(Path("data/test"), ["yellow"], 3)
    Image.blend(photo("red"), photo("green"), 0.5).save("data/test/green/unclear.png")
    words = ("score", "model.safetensors", "data", "--html", "page.html")
    printed = gemd(*words)[1]
    page = visit("page.html")
    mistakes = 6 - int(re.search(r"(\d) of 6 photos right", printed)[1])
    expect(page.locator("#figures .figure").nth(2)).to_have_text(f"Mistakes{mistakes}among 6 test photos")
    expect(page.locator("#mistake-count")).to_have_text(str(mistakes))
    expect(page.locator("#confusions .choice")).to_have_count(printed.count(" -> ") - 1)  # less the table's header
    expect(page.locator("#lacking-list .card")).to_have_count(3)
    shown = [row.split() for row in page.locator("#thresholds .choice").all_inner_texts()]
    assert [[row[0], *row[-2:]] for row in shown] == [line.split() for line in printed.splitlines()[-6:]]

    page.get_by_label("Threshold in percent").press("End")
    counts = re.match(r"At 0.99, (\d) of 6 photos get a class.*Unsure: (\d)", page.inner_text("#threshold-effect"))
    command = page.inner_text("#threshold-command").splitlines()[0]
    assert command == "gemd predict model.safetensors PHOTOS --threshold 0.99"
    shutil.rmtree("data/test/yellow")
    rows = list(csv.DictReader(gemd(*command.replace("PHOTOS", "data/test").split()[1:])[1].splitlines()))
    assert 0 < int(counts[2]) == sum(row["label"] == "unsure" for row in rows) == 6 - int(counts[1])

    printed = gemd(*words, "--threshold", "0.995")[1]
    page.reload()
    expect(page.locator("#threshold-command")).to_contain_text("--threshold 0.995")
    unsure = re.search(r"Unsure: (\d)", page.inner_text("#threshold-effect"))[1]
    assert f'{unsure} photo(s) are "unsure"' in printed
    expect(page.locator("#matrix .column").last).to_have_text("unsure")
    expect(page.locator("#unsure-list .card")).to_have_count(int(unsure))


@pytest.mark.parametrize("size", [(700, 560), (360, 640)])
def test_a_small_window(size, page, visit):
    page = visit("page.html", size)
    page.get_by_title("Labelled green, answered green").click()
    expect(page.locator("#cell-photos .tile")).to_be_in_viewport(ratio=1)
    for name in page.locator("td.name").all():
        assert name.evaluate("cell => cell.scrollWidth <= cell.clientWidth && cell.clientWidth > 70")
    for key in "4312":
        page.keyboard.press(key)
        assert page.evaluate("document.documentElement.scrollWidth") <= size[0]
    page.keyboard.press("n")
    for part in (".own img >> nth=0", "#close", "text=Remove", "input"):
        expect(page.locator("dialog").locator(part)).to_be_in_viewport(ratio=1)


CONTRASTS = """() => {
  const luminance = (colour) => {
    const [r, g, b] = colour.match(/[\\d.]+/g).map((value) => (value / 255) ** 2.2);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const ground = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return colour.startsWith("rgba") ? ground(node.parentElement) : colour;
  };
  const nodes = document.querySelectorAll("body :is(h1, h2, h3 b, p, a, td, pre, li, kbd, .actions > button)");
  return [...nodes].map((node) => luminance(getComputedStyle(node).color) / luminance(ground(node)));
}"""


def test_text_is_readable_in_both_themes(page):
    page.emulate_media(color_scheme="light")
    assert max(page.evaluate(CONTRASTS)) < 1 / 4.5
    page.emulate_media(color_scheme="dark")
    assert min(page.evaluate(CONTRASTS)) > 4.5


def test_ten_thousand_photos_of_two_hundred_classes_make_a_small_document(tmp_path, monkeypatch, visit):
    pictures = [photo("red", seed, (8, 8)) for seed in range(200)]
    report = classifier("protonet", folds=0).fit(pictures, range(200)).score_report([photo("red")], [0])
    answers = [(number % 200, number % 200 if number % 5 else number % 199) for number in range(10_000)]
    outcomes = [report.outcomes[0]._replace(label=label, answer=answer, likeliest=answer) for label, answer in answers]
    outcomes = [scored._replace(key=str(number)) for number, scored in enumerate(outcomes)]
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
    assert page.locator("#overview :is(button, select, input, [tabindex]):not([tabindex='-1'])").count() < 20
    for key, title in [("ArrowUp", "Labelled 198, answered 198"), ("ArrowRight", "Labelled 198, answered 198")]:
        page.keyboard.press(key)
        expect(page.locator("#cell-title")).to_have_text(title)
    page.get_by_role("link", name="Mistakes").click()
    page.locator("#mistake-list .more").click()
    expect(page.locator("#mistake-list .card")).to_have_count(40)

    page.keyboard.type("n" + "x" * 105)
    page.keyboard.press("Escape")
    page.keyboard.press("4")
    page.locator("#mark-list .more").click()
    undo = button(page.locator("#mark-list"), "Undo").nth(101)
    undo.scroll_into_view_if_needed()
    undo.click()
    expect(page.locator("#mark-list .card")).to_have_count(104)
    expect(undo).to_be_in_viewport()
