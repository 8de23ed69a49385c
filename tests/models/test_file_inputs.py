"""`predict` and `search` on descriptor files."""

import json

import numpy as np
import pandas as pd
import pytest

import dhbow
from dhbow import InputError
from dhbow.models.vectorizer import Vectorizer
from tests.support.commands import run_command
from tests.support.descriptor_files import write_clips, write_file

NAMES = ["hue", "speed", "area"]


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    centers = np.repeat([[9, 0, 0], [0, 9, 0]] * 2, 20, axis=0)
    frame = pd.DataFrame(centers + rng.normal(size=(80, 3)), columns=NAMES)
    frame.insert(0, "action", np.repeat(["run", "sit"] * 2, 20))
    frame.insert(0, "video", np.repeat(list("abcd"), 20))
    return frame


def train_on_table(directory, table, **options):
    table.to_csv(directory / "train.csv", index=False)
    clips = dhbow.import_files(
        directory / "train.csv", directory / "store", clip_column="video", label_column="action", **options
    )
    dhbow.save_model(dhbow.train(clips, dhbow.BoW(2, random_state=0)), directory / "model")
    return dhbow.load_model(directory / "model"), clips


@pytest.mark.parametrize("descriptors", [None, "2:"])
def test_predict_reads_tables_as_the_training_store_was_read(tmp_path, table, descriptors):
    model, clips = train_on_table(tmp_path, table, descriptors=descriptors)
    expected = dhbow.predict(model, clips)
    assert [prediction.label for prediction in expected] == ["run", "sit", "run", "sit"]
    assert dhbow.predict(model, tmp_path / "train.csv") == expected
    table[["speed", "hue", "video", "area"]].to_csv(tmp_path / "new.csv", index=False)
    assert dhbow.predict(model, tmp_path / "new.csv") == expected

    table.rename(columns={"hue": "mass"}).to_csv(tmp_path / "new.csv", index=False)
    (prediction,) = dhbow.predict(model, tmp_path / "new.csv")
    assert prediction.label is None
    assert "'hue'" in prediction.error


def test_model_matches_the_columns_of_a_store_by_name(tmp_path, table):
    model, clips = train_on_table(tmp_path, table)
    options = {"clip_column": "video", "descriptors": "speed,hue,area"}
    reordered_clips = dhbow.import_files(tmp_path / "train.csv", tmp_path / "reordered", **options)
    assert dhbow.predict(model, tmp_path / "reordered") == dhbow.predict(model, clips)
    assert dhbow.search(model, reordered_clips, clips[1], top=2) == dhbow.search(model, clips, clips[1], top=2)
    with pytest.raises(InputError, match="in another order than those of the training clips"):
        model.predict(reordered_clips)

    # A model from an earlier release records neither the names nor the options.
    fingerprint = Vectorizer(model).compute_fingerprint()
    del model[0].column_names_, model[0].import_options_
    assert Vectorizer(model).compute_fingerprint() == fingerprint
    assert dhbow.predict(model, tmp_path / "train.csv", clip_column="video", descriptors="2:") == dhbow.predict(
        model, clips
    )


def test_predict_and_search_commands_accept_descriptor_files(tmp_path, table):
    model, clips = train_on_table(tmp_path, table)
    directory = write_clips(tmp_path / "new", ".npz", [{"d": rows.T, "other": np.ones(4)} for rows in clips])
    write_file(directory / "4.npz", "corrupt")
    result = run_command("predict", tmp_path / "model", directory, "--descriptors", "d", "--format", "json", status=1)
    assert [row["label"] for row in json.loads(result.stdout)] == ["run", "sit", "run", "sit"]
    assert "1 of the files could not be imported" in result.stderr

    (directory / "4.npz").unlink()
    table[NAMES][20:40].to_csv(tmp_path / "query.csv", index=False)
    result = run_command("search", tmp_path / "model", tmp_path / "store", tmp_path / "query.csv", "--format", "json")
    assert {row["clip"] for row in json.loads(result.stdout)[:2]} == {"b", "d"}
    matches = dhbow.search(model, directory, directory / "0.npz", top=2, descriptors="d")
    assert {match.clip for match in matches} == {"0", "2"}
    with pytest.raises(InputError, match=r"The query has 4 clips \(a, b, c, d\); expected one"):
        dhbow.search(model, clips, tmp_path / "train.csv")
    assert (
        "--axis 0 applies to"
        in run_command("predict", tmp_path / "model", tmp_path / "store", "--axis", 0, status=1).output
    )


def test_predict_applies_the_training_orientation_to_a_square_array(tmp_path, rng):
    arrays = [rng.normal(np.eye(4)[index % 2] * 9, size=(size, 4)) for index, size in enumerate([20, 30, 25, 35, 4])]
    clips = dhbow.import_files(
        write_clips(tmp_path / "train", ".npy", [rows.T for rows in arrays[:4]]), tmp_path / "store", origin="toy"
    )
    model = dhbow.train(clips.relabelled(["run", "sit"] * 2), dhbow.BoW(2, random_state=0))
    (prediction,) = dhbow.predict(model, write_clips(tmp_path / "new", ".npy", [arrays[4].T]))
    (expected,) = dhbow.predict(model, dhbow.Collection.from_arrays(arrays[4:]))
    assert prediction == expected
