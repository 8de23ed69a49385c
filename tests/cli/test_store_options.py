"""The options that select how descriptors are stored, and which of a store's descriptor sets is used."""

import json

import numpy as np
import pandas as pd
import pytest

import dhbow
from tests.encoders.helpers import map_clips
from tests.support.commands import run_command

MODEL_OPTIONS = ("--encoder", "bow", "--words", 8)


@pytest.fixture(scope="module")
def store(clips, tmp_path_factory):
    path = tmp_path_factory.mktemp("sets") / "store"
    narrow_clips = map_clips(clips, lambda rows: rows[:, :5], names=clips.names)
    dhbow.Collection.from_sets({"wide": clips, "narrow": narrow_clips}).save(path)
    return path


@pytest.mark.parametrize(("set_name", "n_dims"), [("wide", 12), ("narrow", 5)])
def test_train_and_encode_use_the_chosen_descriptor_set(store, tmp_path, set_name, n_dims):
    run_command("train", store, tmp_path / "model", "--descriptor-set", set_name, *MODEL_OPTIONS)
    encoder = dhbow.load_model(tmp_path / "model")[0]
    assert encoder.width_ == n_dims
    run_command("encode", tmp_path / "model", store, tmp_path / "out.parquet")
    expected = encoder.transform(dhbow.open_collection(store, descriptor_set=set_name))
    np.testing.assert_array_equal(dhbow.load_vectors(tmp_path / "out.parquet")[0], expected)


def test_evaluate_uses_the_chosen_descriptor_set(store, tmp_path):
    run_command("evaluate", store, "--out", tmp_path, "--descriptor-set", "narrow", "--folds", 2, *MODEL_OPTIONS)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["clips_checksum"] == dhbow.open_collection(store, descriptor_set="narrow").checksum


@pytest.mark.parametrize("command", [("train",), ("evaluate", "--out")])
def test_commands_list_the_descriptor_sets_to_choose_from(store, tmp_path, command):
    name, *output_flag = command
    arguments = (name, store, *output_flag, tmp_path / "out")
    message = run_command(*arguments, "--encoder", "other:bow", status=1).stderr
    assert all(text in message for text in ("--encoder other:bow", "wide", "narrow"))
    message = run_command(*arguments, "--descriptor-set", "other", status=1).stderr
    assert all(text in message for text in ("other", "wide", "narrow"))
    assert list(tmp_path.iterdir()) == []


def test_extract_stores_the_chosen_data_type(videos, tmp_path):
    video = videos / "bow/actor0_bow.mp4"
    assert "uint8" in run_command("extract", video, tmp_path / "default").stdout
    assert "uint8" not in run_command("extract", video, tmp_path / "float", "--dtype", "float32").stdout
    rounded, exact = (dhbow.open_collection(tmp_path / name)[0] for name in ("default", "float"))
    assert len(np.unique(rounded)) <= 256 < len(np.unique(exact))


def test_import_reads_the_named_parquet_columns(tmp_path):
    columns = {"take": list("aab"), "action": list("xxy"), "person": list("ppq"), "role": ["train", "train", "test"]}
    pd.DataFrame(columns | {"d0": [0.0, 1.0, 2.0], "d1": [3.0, 4.0, 5.0]}).to_parquet(tmp_path / "table.parquet")
    options = [
        "--clip-column",
        "take",
        "--label-column",
        "action",
        "--group-column",
        "person",
        "--split-column",
        "role",
    ]
    run_command("import", tmp_path / "table.parquet", tmp_path / "store", *options)
    clips = dhbow.open_collection(tmp_path / "store")
    assert [rows.tolist() for rows in clips] == [[[0, 3], [1, 4]], [[2, 5]]]
    assert clips.labels.tolist() == ["x", "y"]
    assert clips.groups.tolist() == ["p", "q"]
    assert clips.splits.tolist() == ["train", "test"]
