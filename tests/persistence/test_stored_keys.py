"""The table of stored keys agrees with the classes, and with the files that releases wrote."""

import json
import zipfile
from collections import defaultdict

import numpy as np
import pytest

import dhbow
from dhbow.filesystem.location import Location
from dhbow.persistence.fingerprints import compute_fingerprint
from dhbow.persistence.introspection import get_fitted_attributes
from dhbow.persistence.serialization import read_value, serialize_value
from dhbow.persistence.stored_keys import STORED_KEYS
from dhbow.registry import find_model_class
from tests.persistence.write_release_fixtures import RELEASED, make_clips, make_estimators, make_recordings


def test_stored_keys_list_every_param_and_fitted_attribute():
    rng = np.random.default_rng(0)
    clips = make_clips(rng)
    models = [model.fit(clips, clips.labels) for model in make_estimators(rng).values()]
    models.append(dhbow.train(make_recordings(rng), dhbow.BoW(4, random_state=0)))
    models.append(dhbow.PerSet({"default": dhbow.BoW(4)}).fit(clips))
    estimators = {type(step).__name__: step for model in models for _, step in getattr(model, "steps", [("", model)])}
    for class_name, row in STORED_KEYS.items():
        estimator = estimators[class_name]
        assert type(estimator) is find_model_class(class_name)
        assert row.params.keys() == estimator.get_params(deep=False).keys(), class_name
        assert row.attributes.keys() == get_fitted_attributes(estimator).keys(), class_name


def test_stored_keys_are_unique_and_include_released_keys(tmp_path):
    released_keys = defaultdict(set)

    def record_keys(json_object):
        if "class" in json_object:
            released_keys[json_object["class"]] |= {*json_object["settings"], *json_object["fitted"]}
        return json_object

    with zipfile.ZipFile(RELEASED / "0.4.0.zip") as archive:
        archive.extractall(tmp_path)
    for path in tmp_path.glob("*.model"):
        json.loads(zipfile.Path(path, "model.json").read_text(), object_hook=record_keys)
    for class_name, row in STORED_KEYS.items():
        keys = [*row.params.values(), *row.attributes.values()]
        assert len(keys) == len(set(keys)), class_name
        assert released_keys[class_name] <= set(keys), class_name


@pytest.mark.parametrize("new_name", ["axes_", "principal_axes_"])
def test_renamed_attribute_keeps_model_file_and_fingerprint(clips, tmp_path, monkeypatch, new_name):
    pca = dhbow.DescriptorPCA().fit(clips)
    expected_content = serialize_value(pca)
    expected_fingerprint = compute_fingerprint(pca)

    setattr(pca, new_name, vars(pca).pop("components_"))
    attribute_keys = STORED_KEYS["DescriptorPCA"].attributes
    monkeypatch.delitem(attribute_keys, "components_")
    monkeypatch.setitem(attribute_keys, new_name, "components_")
    assert serialize_value(pca) == expected_content
    assert compute_fingerprint(pca) == expected_fingerprint
    (tmp_path / "model").write_bytes(expected_content)
    loaded_pca = read_value(Location.from_path(tmp_path / "model"))
    assert get_fitted_attributes(loaded_pca).keys() == attribute_keys.keys()
