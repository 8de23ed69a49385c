"""Appending clips from Python."""

import numpy as np
import pytest

import dhbow
from dhbow import Clip, Collection, InputError, open_collection, write_collection
from tests.support.descriptor_files import read_directory_contents

ROWS = np.ones((2, 4), np.float32)


def test_write_collection_appends_with_the_description_of_the_store(tmp_path):
    store = tmp_path / "store"
    write_collection([None], store, append=True, origin={"tool": "mine"}, channels={"a": (0, 2)})
    write_collection([Clip(ROWS, labels="x")], store, append=True)
    clips = write_collection([None, Clip(np.full((1, 4), 7, np.uint8), name="last")], store, append=True)
    for collection in (clips, open_collection(store)):
        assert collection.names.tolist() == ["0", "1", "2", "last"]
        assert collection.labels.tolist() == [None, "x", None, None]
        assert (collection.origin, collection.channels) == ({"tool": "mine"}, {"a": (0, 2)})
        assert collection.get_rows().read()[:, 0].tolist() == [1, 1, 7]
    assert dhbow.verify(store) == []


def test_write_collection_keeps_the_metadata_of_a_collection(clips, tmp_path):
    write_collection(clips[:10], tmp_path / "store", origin={"tool": "mine"})
    stored_clips = write_collection(clips[10:], tmp_path / "store", origin={"tool": "mine"}, append=True)
    assert stored_clips.checksum == clips.checksum
    assert stored_clips.origin == {"tool": "mine"}


@pytest.mark.parametrize(
    ("new_clips", "options", "message"),
    [
        ([ROWS, Clip(ROWS, name="a")], {}, "already has 1 of the new clips' names, such as 'a'"),
        ([ROWS[:, :3]], {}, "Clip 1 has width 3, but the store .* has width 4"),
        ([ROWS.astype(float)], {}, "float64, which cannot be cast safely to float32, the dtype of the store"),
        ([Clip(ROWS, positions=ROWS[:, :3])], {}, "Only one of the store .* and clip 1 has positions"),
        ([ROWS, ROWS * np.nan], {}, "Clip 2 contains NaN"),
        ([ROWS], {"origin": {"tool": "other"}}, "mine.*other"),
        ([ROWS], {"overwrite": True}, "not both"),
        (Collection.from_arrays([ROWS]), {}, "mine.*of unstated origin"),
        (Collection.from_arrays([ROWS], names=["a"], origin={"tool": "mine"}), {}, "such as 'a'"),
    ],
)
def test_append_leaves_the_store_unchanged_on_invalid_clips(tmp_path, new_clips, options, message):
    store = tmp_path / "store"
    write_collection([Clip(ROWS, name="a")], store, origin={"tool": "mine"})
    expected_contents = read_directory_contents(store)
    with pytest.raises(InputError, match=message):
        write_collection(new_clips, store, append=True, **options)
    assert read_directory_contents(store) == expected_contents
