"""Directory layouts, label variants, moved and edited files, and changes to a store's labels."""

import os
import shutil
import unicodedata
import zlib

import numpy as np
import pytest
import zarr

import dhbow
from tests.persistence.write_release_fixtures import RELEASED, write_descriptor_files
from tests.support.commands import run_command
from tests.support.descriptor_files import write_workbook

NFC = unicodedata.normalize("NFC", "grüßen")
NFD = unicodedata.normalize("NFD", "grüßen")


def write_files(directory, *names):
    """Write a different clip under each name."""
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        np.save(directory / f"{name}.npy", rng.random((3, 4), np.float32))
    return directory


def write_annotation_file(directory, text):
    (directory / "labels.csv").write_text(text, "utf-8")
    return directory / "labels.csv"


def get_annotations(clips):
    return {info.name: (*info.labels, info.group, info.split) for info in clips.infos}


def test_directory_layout_keeps_splits_beside_a_top_level_file(tmp_path):
    directory = write_files(tmp_path / "in", "train/wave/a", "test/walk/b", "loose")
    assert get_annotations(dhbow.import_files(directory, tmp_path / "store")) == {
        "loose": (None, None),
        "test/walk/b": ("walk", None, "test"),
        "train/wave/a": ("wave", None, "train"),
    }


@pytest.mark.parametrize("names", [("train/wave/a", "holdout/wave/b"), ("train/a", "test/b", "extra/c")])
def test_directory_layout_rejects_splits_beside_other_directories(tmp_path, names):
    directory = write_files(tmp_path / "in", *names)
    with pytest.raises(dhbow.InputError, match=r"ambiguous: .*train could be splits.*`manifest`"):
        dhbow.import_files(directory, tmp_path / "store")
    annotation_file = write_annotation_file(tmp_path, "file,label\n" + "".join(f"{name},wave\n" for name in names))
    assert set(dhbow.import_files(directory, tmp_path / "store", manifest=annotation_file).labels) == {"wave"}


def test_directory_layout_allows_a_class_named_like_a_split(tmp_path):
    clips = dhbow.import_files(write_files(tmp_path / "in", "train/a", "car/b"), tmp_path / "store")
    assert get_annotations(clips) == {"car/b": ("car", None, None), "train/a": ("train", None, None)}


def test_append_treats_a_single_split_directory_as_a_split(tmp_path):
    dhbow.import_files(write_files(tmp_path / "old", "train/wave/a", "test/wave/b"), tmp_path / "store")
    clips = dhbow.import_files(write_files(tmp_path / "new", "test/wave/c") / "test", tmp_path / "store", append=True)
    assert get_annotations(clips)["test/wave/c"] == ("wave", None, "test")


@pytest.mark.parametrize("append", [False, True])
def test_import_files_merges_unicode_forms_of_labels_and_groups(tmp_path, append):
    directories = [write_files(tmp_path / "1", f"{NFD}/{NFD}/a"), write_files(tmp_path / "2", f"{NFC}/{NFC.title()}/b")]
    if append:
        dhbow.import_files(directories[0], tmp_path / "store")
    clips = dhbow.import_files(directories, tmp_path / "store", append=append)
    assert clips.labels.tolist() == [NFC, NFC]
    assert len(set(clips.groups)) == 1


@pytest.mark.parametrize("append", [False, True])
def test_import_files_rejects_labels_that_differ_only_in_letter_case(tmp_path, append):
    directories = [write_files(tmp_path / "1", "Wave/a"), write_files(tmp_path / "2", "wave/b")]
    if append:
        dhbow.import_files(directories[0], tmp_path / "store")
    with pytest.raises(dhbow.InputError, match="'wave' of clip 'wave/b' differs only in letter case from 'Wave'"):
        dhbow.import_files(directories, tmp_path / "store", append=append)


def test_group_pattern_ignores_letter_case_and_unicode_form(tmp_path):
    directory = write_files(tmp_path / "in", f"a/{NFC}-1", f"a/{NFD}-2", f"b/{NFC.title()}-3", "a/x-4", "b/x-5")
    clips = dhbow.import_files(directory, tmp_path / "store", group_pattern=r"^\w+")
    assert len(set(clips.groups)) == 2
    assert len(dhbow.make_trial(clips, group_pattern=r"^\w+").splits) == 2


def test_append_applies_the_group_pattern_to_new_clips_only(tmp_path):
    dhbow.import_files(write_files(tmp_path / "old", "wave/anna/x_1", "wave/ben/2"), tmp_path / "store")
    new_files = write_files(tmp_path / "new", "wave/carl_3")
    clips = dhbow.import_files(new_files, tmp_path / "store", append=True, group_pattern="^([^_]+)_")
    assert clips.groups.tolist() == ["anna", "ben", "carl"]


def test_append_detects_an_edit_anywhere_in_a_file(tmp_path):
    rows = np.zeros((20_000, 4), np.float32)
    path = tmp_path / "clip.npy"
    np.save(path, rows)
    dhbow.import_files(path, tmp_path / "store")
    status = path.stat()
    rows[-1] = 1
    np.save(path, rows)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(dhbow.InputError, match="came from a file with other content"):
        dhbow.import_files(path, tmp_path / "store", append=True)


def test_append_stores_a_moved_file_once(tmp_path):
    directory = write_files(tmp_path / "in", "wave/a", "walk/b")
    dhbow.import_files(directory, tmp_path / "store")
    (directory / "wave/a.npy").rename(directory / "wave/renamed.npy")
    result = run_command("import", write_files(directory, "walk/c"), tmp_path / "store", "--append")
    assert "'wave/renamed', which is 'wave/a'" in result.stderr
    assert dhbow.open_collection(tmp_path / "store").names.tolist() == ["walk/b", "wave/a", "walk/c"]

    (directory / "wave/renamed.npy").rename(directory / "walk/a.npy")
    with pytest.raises(dhbow.InputError, match=r"'walk/a' has the content of the stored clip 'wave/a'.*`manifest`"):
        dhbow.import_files(directory, tmp_path / "store", append=True)
    for name in ("walk/a", "a"):
        annotation_file = write_annotation_file(tmp_path, f"file,label\n{name},walk\n")
        clips = dhbow.import_files(directory, tmp_path / "store", append=True, manifest=annotation_file)
        assert clips.labels.tolist() == ["walk"] * 3


def test_append_stores_copies_and_empty_clips_as_a_new_store_would(tmp_path):
    directory = write_files(tmp_path / "in", "wave/a")
    np.save(directory / "wave/empty.npy", np.zeros((0, 4), np.float32))
    dhbow.import_files(directory, tmp_path / "store")
    (directory / "wave/empty.npy").rename(directory / "wave/other_empty.npy")
    shutil.copytree(directory / "wave", directory / "walk")
    assert len(dhbow.import_files(directory, tmp_path / "store", append=True)) == 5


def test_append_to_a_released_store_recognizes_its_files(tmp_path):
    shutil.unpack_archive(RELEASED / "0.4.0.zip", tmp_path)
    store = tmp_path / "imported.zarr"
    write_descriptor_files(tmp_path / "in")
    (tmp_path / "in/a/clip.npy").rename(tmp_path / "in/a/moved.npy")
    clips = dhbow.import_files(write_files(tmp_path / "in", "a/new"), store, append=True)
    assert clips.names.tolist() == ["a/clip", "b/clip", "a/new"]
    assert dhbow.verify(store) == []
    np.save(tmp_path / "in/b/clip.npy", np.full((3000, 4), 2, np.float32))
    with pytest.raises(dhbow.InputError, match="came from a file with other content"):
        dhbow.import_files(tmp_path / "in", store, append=True)


def test_label_command_changes_unlisted_clips_only_with_replace(tmp_path):
    store = tmp_path / "store"
    dhbow.import_files(write_files(tmp_path / "in", "wave/anna/a", "walk/ben/b"), store)
    annotation_file = write_annotation_file(tmp_path, "file,label\na,bow\n")
    run_command("label", store, annotation_file)
    expected = {"walk/ben/b": ("walk", "ben", None), "wave/anna/a": ("bow", "anna", None)}
    assert get_annotations(dhbow.open_collection(store)) == expected
    run_command("label", store, annotation_file, "--replace")
    assert get_annotations(dhbow.open_collection(store)) == expected | {"walk/ben/b": ("ben", None)}


def test_relabel_matches_stored_integer_labels_and_groups(tmp_path):
    dhbow.Collection.from_arrays([None] * 3, labels=[1, 2, 2], groups=[7, 8, 8]).save(tmp_path / "store")
    clips = dhbow.relabel(tmp_path / "store", write_annotation_file(tmp_path, "clip,label,group\n1,1,7\n2,3,7\n"))
    assert clips.labels.tolist() == [1, 1, 3]
    assert clips.groups.tolist() == [7, 7, 7]


def test_relabel_and_append_keep_user_attributes(tmp_path):
    store = tmp_path / "store"
    dhbow.import_files(write_files(tmp_path / "in", "wave/a"), store)
    zarr.open_group(store, mode="r+").attrs["license"] = {"name": "CC-BY"}
    dhbow.relabel(store, write_annotation_file(tmp_path, "file,label\na,bow\n"))
    dhbow.import_files(write_files(tmp_path / "in", "wave/b"), store, append=True)
    assert zarr.open_group(store, mode="r").attrs["license"] == {"name": "CC-BY"}


def test_relabel_keeps_the_order_of_timed_labels(tmp_path):
    dhbow.Collection.from_arrays([None], names=["day"], durations=[2000]).save(tmp_path / "store")
    rows = "".join(f"day,{second},{second + 1},a\n" for second in range(2000))
    clips = dhbow.relabel(tmp_path / "store", write_annotation_file(tmp_path, f"video,start,end,label\n{rows}"))
    assert [span.start for span in clips.spans[0]] == list(range(2000))


def test_import_files_keeps_the_split_of_an_unlisted_clip(tmp_path):
    directory = write_files(tmp_path / "in", "train/wave/a", "test/wave/b")
    clips = dhbow.import_files(
        directory, tmp_path / "store", manifest=write_annotation_file(tmp_path, "file,split\na,val\n")
    )
    assert clips.splits.tolist() == ["test", "val"]


def test_import_files_reads_workbooks_only_if_a_directory_has_nothing_else(tmp_path):
    directory = write_files(tmp_path / "in", "wave/a")
    write_workbook(directory / "wave/notes.xlsx", {"S": [["hue", "area"], [0.5, 1.5]]})
    assert dhbow.import_files(directory, tmp_path / "arrays").names.tolist() == ["wave/a"]
    next(directory.glob("wave/a.*")).unlink()
    assert dhbow.import_files(directory, tmp_path / "workbooks").names.tolist() == ["wave/notes"]
