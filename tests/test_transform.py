"""`ImageClassifier.transform`, as scikit-learn's users call it."""

import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import gemd_plugin as gp
from tests.photo_helpers import class_folders, classifier, labelled

NEW, TRUTH = labelled(("blue", "green", "red", "yellow"), 3, first=20)


@pytest.mark.parametrize("head", [None, "protonet", "gemd_m:refine_steps=0", "deepemd:refine_steps=0"])
def test_vectors_are_compact_and_cluster_by_class_even_a_new_one(head, tmp_path):
    model = classifier(head, folds=0).fit(*labelled(count=2))
    vectors = model.transform(NEW)
    assert vectors.dtype == np.float32 and len(vectors) == len(NEW) and vectors.shape[1] <= 4096
    assert vectors.shape[1] == len(model.get_feature_names_out()) == model.transform([]).shape[1]
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    assert adjusted_rand_score(TRUTH, KMeans(4, n_init=5, random_state=0).fit_predict(vectors)) == 1
    model.save(tmp_path / "model")
    np.testing.assert_allclose(gp.ImageClassifier.load(tmp_path / "model").transform(NEW[5]), vectors[5:6], atol=1e-4)


def test_a_pipeline_gets_the_photos_in_order():
    pictures, names = labelled(("red", "blue", "green"), 2)
    pipeline = make_pipeline(classifier(views="mirror"), KNeighborsClassifier(1)).fit(pictures, names)
    assert pipeline.predict(NEW[:9]).tolist() == TRUTH[:9]
    vectors = classifier(views="mirror").fit_transform(iter(pictures), names)
    np.testing.assert_allclose(vectors, pipeline[0].transform(pictures), atol=1e-4)


def test_folders_data_frames_and_unreadable_photos(tmp_path):
    pytest.importorskip("pandas")
    model = classifier().set_output(transform="pandas")
    assert model.fit_transform(class_folders(tmp_path, count=2)).shape == model.transform(tmp_path).shape
    assert model.transform(NEW).columns[0] == "embedding0"
    with pytest.raises(gp.errors.DataError, match=r"absent\.png"):
        model.transform([NEW[0], "absent.png"])
