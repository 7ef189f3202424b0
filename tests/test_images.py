import io
import struct
import sys
import warnings
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import EpsImagePlugin, Image

import gemd_plugin as gp
from gemd_plugin.data import images
from gemd_plugin.data.images import load_image
from gemd_plugin.data.walk import find_photo_files
from gemd_plugin.errors import DataError
from tests.data_helpers import encoded, make_folders, noise
from tests.photo_helpers import tiny_backbone

# How a camera stores an upright picture under each EXIF orientation.
STORED = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_orientation_is_undone_exactly_once(orientation, format):
    upright = np.asarray(noise(0, (4, 6)))
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encoded(Image.fromarray(STORED[orientation](upright)), format, exif=exif, lossless=True)
    picture = load_image(content)
    assert np.array_equal(picture, upright)
    assert np.array_equal(load_image(picture), upright)


def test_broken_exif_leaves_the_pixels():
    assert load_image(encoded(noise(0, (4, 6)), "JPEG", exif=b"Exif\0\0MM\0*\xff\xff\xff\xff")).size == (6, 4)


def palette(**info):
    picture = Image.new("P", (4, 4), 1)
    picture.putpalette([0, 0, 0, 10, 200, 30])
    return encoded(picture, **info)


LOOKS = {
    "cmyk": (encoded(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
    "cmyk, bad profile": (encoded(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", icc_profile=b"x"), (255, 0, 0)),
    "clear": (encoded(Image.new("RGBA", (4, 4), (9, 9, 9, 0))), (255, 255, 255)),
    "half clear": (encoded(Image.new("RGBA", (4, 4), (255, 0, 0, 128))), (255, 127, 127)),
    "colour key": (encoded(Image.new("RGB", (4, 4), (1, 2, 3)), transparency=(1, 2, 3)), (255, 255, 255)),
    "grey": (encoded(Image.new("L", (4, 4), 77)), (77, 77, 77)),
    "clear grey": (encoded(Image.new("LA", (4, 4), (0, 0))), (255, 255, 255)),
    "one bit": (encoded(Image.new("1", (4, 4), 1)), (255, 255, 255)),
    "palette": (palette(), (10, 200, 30)),
    "clear palette": (palette(transparency=1), (255, 255, 255)),
    "16 bit": (encoded(Image.new("I;16", (4, 4), 100 * 257)), (100, 100, 100)),
    "dark 16 bit": (encoded(Image.new("I;16", (4, 4), 200)), (1, 1, 1)),
    "16 bit tiff": (encoded(Image.new("I;16B", (4, 4), 100 * 257), "TIFF"), (100, 100, 100)),
    "16 bit pgm": (b"P5 1 1 65535\n" + struct.pack(">H", 100 * 257), (100, 100, 100)),
    "float": (encoded(Image.new("F", (4, 4), 0.2), "TIFF"), (51, 51, 51)),
}


@pytest.mark.parametrize("kind", LOOKS)
def test_every_mode_loads_as_it_looks(kind):
    content, colour = LOOKS[kind]
    picture = load_image(content)
    assert picture.mode == "RGB"
    assert picture.getpixel((0, 0)) == pytest.approx(colour, abs=1)


@pytest.mark.parametrize("side", [11_000, 60_000])
def test_an_absurd_size_is_refused_from_the_header(side):
    content = bytearray(encoded(noise(0)))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(DataError, match=r"huge\.png is too large.*120,000,000"):
        load_image(bytes(content), "huge.png")


def test_an_absurd_file_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_FILE_BYTES", 10)
    noise(0).save(tmp_path / "a.png")
    with pytest.raises(DataError, match=r"a\.png is too large"):
        load_image(tmp_path / "a.png")


@pytest.mark.parametrize("content", [b"", b"<html>404</html>", encoded(noise(0, (64, 64)), "JPEG")[:900]])
def test_a_damaged_file_is_named(tmp_path, content):
    (tmp_path / "bad.jpg").write_bytes(content)
    with pytest.raises(DataError, match=r"bad\.jpg is damaged"):
        load_image(tmp_path / "bad.jpg")


def test_what_is_no_file_is_named(tmp_path):
    with pytest.raises(DataError, match=r"gone\.jpg does not exist"):
        load_image(tmp_path / "gone.jpg")
    with pytest.raises(DataError, match="is not a file"):
        load_image(tmp_path)
    with pytest.raises(ValueError, match="not int"):
        load_image(3)


def test_postscript_never_reaches_ghostscript(monkeypatch):
    calls = []
    monkeypatch.setattr(EpsImagePlugin, "Ghostscript", lambda *arguments: calls.append(arguments))
    with pytest.raises(DataError, match="not an image in a format"):
        load_image(encoded(noise(0), "EPS"), "photo.jpg")
    assert not calls


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "BMP"])
@given(place=st.floats(0, 1, exclude_max=True), value=st.integers(0, 255))
def test_any_changed_byte_gives_a_picture_or_a_data_error(format, place, value):
    content = bytearray(encoded(noise(0), format))
    content[int(place * len(content))] = value
    try:
        assert load_image(bytes(content), "x").mode == "RGB"
    except DataError as error:
        assert str(error).startswith("x is ")


def test_strays_are_skipped_and_a_looping_link_ends(tmp_path):
    wanted = ["B.JPG", "a.png", "sub/c.jpeg", "zürich 猫.Tiff"]
    for name in [*wanted, ".DS_Store", "._a.png", "Thumbs.db", "notes.txt", "__MACOSX/a.png", ".git/a.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    found = dict(find_photo_files(str(tmp_path)))
    assert "link back" in found.pop(str(tmp_path / "sub" / "loop"))
    assert list(found.items()) == [(str(tmp_path / wanted[place]), None) for place in (0, 1, 3, 2)]


@pytest.mark.parametrize("name", ["0.png", "2.png"])
def test_a_broken_link_that_no_episode_draws_does_not_fail_the_run(name, tmp_path):
    root = make_folders(tmp_path / "set", "abc", count=4)
    (root / "c" / "3.png").unlink()
    whole = gp.open_dataset(root).fingerprint()
    (root / "c" / name).unlink()
    (root / "c" / name).symlink_to("gone.png")
    assert gp.open_dataset(root).fingerprint() != whole

    protocol = {"ways": 2, "shots": 1, "queries": 1, "min_class_size": 4}  # class c is too small to be drawn
    results = gp.evaluate(root, "protonet", tiny_backbone(), protocol=protocol, episodes=2, progress=False)
    assert len(results["results"][0]["accuracies"]) == 2


def test_the_fingerprint_of_a_users_image_set_survives_a_missing_file(tmp_path):
    class Files(gp.ImageSet):
        name, split, class_names, class_sizes = "files", "test", ("a",), (3,)

        def read(self, image):
            return (tmp_path / "a" / f"{image.position}.png").read_bytes()

    make_folders(tmp_path, "a")
    whole = Files().fingerprint()
    (tmp_path / "a" / "2.png").unlink()
    assert Files().fingerprint() != whole


@pytest.mark.parametrize(("white", "odd"), [(1, 1.001), (1, 40), (255, 255.3), (255, 9000), (65535, 65600), (3.7, 3.7)])
def test_a_float_image_keeps_its_brightness_despite_an_odd_pixel(white, odd):
    ramp = np.linspace(0, 1, 1024, dtype=np.float32).reshape(32, 32)
    values = ramp * white
    values[-1, -1] = odd
    loaded = np.asarray(load_image(encoded(Image.fromarray(values), "TIFF")))[:, :, 0]
    assert np.abs(loaded - ramp * 255).max() <= 1


def test_loading_leaves_the_warning_filters_alone(monkeypatch):
    """Threads that each swap the filters restore them out of order, so they must be the same even while decoding."""
    filters, opener, seen = list(warnings.filters), Image.open, []
    monkeypatch.setattr(
        Image, "open", lambda *given, **named: seen.append(list(warnings.filters)) or opener(*given, **named)
    )
    load_image(encoded(noise(0)))
    assert seen == [filters]


def test_heic_loads_upright_with_its_package():
    heif = pytest.importorskip("pillow_heif")
    stored, exif, content = Image.new("RGB", (64, 32), "red"), Image.Exif(), io.BytesIO()
    stored.paste("blue", (0, 0, 32, 32))
    exif[0x0112] = 6
    heif.from_pillow(stored).save(content, exif=exif.tobytes())
    picture = load_image(content.getvalue())
    assert picture.size == (32, 64) and picture.getpixel((16, 8)) == pytest.approx((0, 0, 255), abs=12)


def test_heic_without_its_package_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(DataError, match=r"IMG\.HEIC .*pip install pillow-heif"):
        load_image(b"\0\0\0\x18ftypheic" + bytes(40), "IMG.HEIC")
