"""The commands of docs/classifier.md, run as they stand on real photos."""

import csv
import io
import re
import runpy
import shlex
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import gemd_plugin as gp
from gemd_plugin.classifier.model import PHOTO_BACKBONES
from gemd_plugin.errors import DownloadError

ROOT = Path(__file__).parents[1]
FLOWERS = {"camellia": "096.camellia", "daffodil": "042.daffodil", "iris": "015.yellow iris", "rose": "040.lenten rose"}
PARTS = {"flowers/train/{name}/{k}.jpg": range(6), "flowers/test/{name}/{k}.jpg": range(6, 14)}


def lay_out(source, steel):
    """Four kinds of flower, with one daffodil filed among the irises. The inbox has a fifth kind from 9.jpg on."""
    for number, (name, folder) in enumerate(FLOWERS.items()):
        files = sorted((source / folder).iterdir())
        targets = [pattern.format(name=name, k=k) for pattern, places in PARTS.items() for k in places]
        for file, target in zip(files, [*targets, *(f"inbox/{4 * k + number}.jpg" for k in range(2))], strict=False):
            Path(target).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, target)
    for number, file in enumerate(sorted((source / "016.globe-flower").iterdir())[:6], start=9):
        shutil.copy(file, f"inbox/{number}.jpg")
    for folder in sorted(steel.iterdir())[:3]:  # fewer photos than in the docs, since five models read them
        Path("steel", folder.name).mkdir(parents=True)
        for file in sorted(folder.iterdir())[:2]:
            shutil.copy(file, Path("steel", folder.name))
    Path("flowers/train/daffodil/5.jpg").rename("flowers/train/iris/6.jpg")


@pytest.mark.skipif(not find_spec("onnxscript"), reason="needs the extra onnx")
@pytest.mark.exports
@pytest.mark.slow
def test_fit_score_correct_and_export(real_images, gemd, capsys, tmp_path, monkeypatch):
    try:
        gp.create_backbone(PHOTO_BACKBONES)
    except DownloadError:
        pytest.skip("the weights of the default backbones cannot be had")
    source = real_images("vgg_flower")
    monkeypatch.chdir(tmp_path)
    lay_out(source, real_images("neu"))
    printed = {}
    for line in re.findall(r"^\$ (.*)", (ROOT / "docs" / "classifier.md").read_text(encoding="utf-8"), re.M):
        program, *words = shlex.split(line)
        if program == "gemd":
            status, output, errors = gemd(*words)
            assert status == 0, errors
            assert words[0] != "suggest" or "6 photos may be a new class" in errors
        else:
            monkeypatch.setattr(sys, "argv", words)
            assert not runpy.run_path(str(ROOT / words[0]))["main"]()
            output = capsys.readouterr().out
        printed.setdefault(Path(words[0]).stem, []).append(output)

    assert "mislabelled:\n  flowers/train/iris/6.jpg" in printed["fit"][0]
    changes, _, report = printed["correct"][0].partition("Fitted")
    assert "iris/6.jpg: relabelled from 'iris' to 'daffodil'" in changes and "iris/6.jpg" not in report
    assert all(f"\n{name} " in printed["fit"][1] for name in ("small", "linear probe", "default", "with views"))
    assert float(re.match(r"Accuracy: (.*?)%", printed["score"][0])[1]) >= 90
    assert Path("report.html").stat().st_size > 100_000
    ours, served = (list(csv.reader(io.StringIO(printed[name][0])))[1:] for name in ("predict", "predict_onnx"))
    assert [row[:2] for row in served] == [row[:2] for row in ours]
    assert [row[1] for row in ours] == ["daffodil", "iris", "none of these"]
    assert [float(row[2]) for row in served[:2]] == pytest.approx([float(row[2]) for row in ours[:2]], abs=1e-3)
