import numpy as np
import pytest

import gemd_plugin as gp
from gemd_plugin.data.source import ImageId
from gemd_plugin.errors import DataError

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 9, 8, 3), dtype=np.uint8)
LABELS = np.array([0, 1, 0, 1])


@pytest.mark.parametrize(
    ("arrays", "options"),
    [
        ({"test_images": PIXELS, "test_labels": LABELS[:, None]}, {}),
        ({"x_train": PIXELS[::-1], "y_train": LABELS, "x_test": PIXELS, "y_test": LABELS}, {}),
        ({"images": PIXELS.transpose(0, 3, 1, 2) / 255, "labels": LABELS}, {}),
        ({"arr_0": PIXELS.astype(np.int64), "arr_1": LABELS}, {}),
        ({"X": PIXELS.astype(np.float32), "y": LABELS}, {"layout": "pixels"}),
    ],
)
def test_pixels_come_back_as_they_were_saved(tmp_path, arrays, options):
    np.savez_compressed(tmp_path / "p.npz", **arrays)
    images = gp.open_dataset(tmp_path / "p.npz", **options)
    assert (images.class_names, images.class_sizes) == (["0", "1"], [2, 2])
    assert np.array_equal(images.load(ImageId(1, 1)), PIXELS[3])


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"X": PIXELS / 255, "y": LABELS}, "--layout pixels or --layout features"),
        ({"images": np.zeros((4, 8, 8, 8), np.uint8), "labels": LABELS}, "1, 3 or 4 channels"),
        ({"images": PIXELS.astype(np.uint16) * 16, "labels": LABELS}, "outside 0 to 255"),
        ({"images": PIXELS, "labels": np.ones((4, 14), np.uint8)}, "one integer or name per row"),
    ],
)
def test_other_arrays_are_not_taken_for_pictures(tmp_path, arrays, cause):
    np.savez(tmp_path / "p.npz", **arrays)
    with pytest.raises(DataError, match=cause):
        gp.open_dataset(tmp_path / "p.npz")
