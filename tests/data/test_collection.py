"""Construction, validation and indexing of collections."""

import re

import numpy as np
import pytest

from dhbow import Collection, InputError
from dhbow.data.clip_metadata import _CONVERTERS


def test_getitem_accepts_integers_slices_lists_and_masks(clips):
    expected_names = clips.names[[5, 0]].tolist()
    assert clips[[5, 0]].names.tolist() == expected_names
    assert clips[np.array([5, 0]), ...].names.tolist() == expected_names
    assert len(clips[clips.labels == "b"]) == 12
    assert clips[2:4].shape == (2,)
    assert len(clips[[]]) == 0
    np.testing.assert_array_equal(clips[-1], clips[np.int64(35)])
    with pytest.raises(IndexError):
        clips[36]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"arrays": [np.ones((2, 3)), np.ones((2, 4))], "names": "ab"},
            "Clip 'b' has width 4, but clip 'a' has width 3",
        ),
        ({"arrays": [[[1], [np.inf]]], "names": ["x"]}, "Clip 'x' contains NaN or infinity in row 1"),
        ({"arrays": [np.ones(3)]}, "Clip 0 has shape (3,)"),
        ({"arrays": [[[1], [1, 2]]]}, "Clip 0 cannot be converted to a numeric array"),
        ({"arrays": [None, None], "names": "aa"}, "2 clips are named 'a'"),
        (
            {"arrays": [None], "labels": [1, 2]},
            "`labels` has length 2, but must have one entry for each of the 1 clips",
        ),
        ({"arrays": [None], "frame_sizes": []}, "`frame_sizes` has length 0"),
        ({"arrays": [None], "labels": [{}]}, "The label of clip 0 must be a string or a number"),
        (
            {"arrays": [[[1]]], "positions": [[[160, 120, 3]]]},
            "Clip 0 has positions from 3 to 160, but they must be in",
        ),
        (
            {"arrays": [[[1]]], "positions": [[[np.nan, 0, 0]]]},
            "Clip 0 has positions from nan to nan, but they must be",
        ),
        ({"arrays": [[[1]]], "positions": [np.zeros((2, 3))]}, "Clip 0 has positions of shape (2, 3)"),
        ({"arrays": [[[1]], [[1]]], "positions": [[[0, 0]], None]}, "Only one of clip 0 and clip 1"),
        ({"arrays": [[[1]]], "channels": {"hog": (0, 2)}}, "Channel 'hog' has the column range 0:2"),
    ],
)
def test_from_arrays_identifies_invalid_input(arguments, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Collection.from_arrays(**arguments)


def test_from_arrays_identifies_non_finite_value_among_short_clips():
    arrays = [np.ones((20, 700), np.float16) for _ in range(2000)]
    arrays[1500][7, 3] = np.inf
    with pytest.raises(InputError, match="Clip 1500 contains NaN or infinity in row 7"):
        Collection.from_arrays(arrays)


def test_from_dask_array_converts_each_distinct_value_once(monkeypatch):
    converted_values = []
    monkeypatch.setitem(_CONVERTERS, "group", lambda value, _: converted_values.append(value) or value)
    groups = [1, 1.0, True, "1"] * 250
    clips = Collection.from_dask_array(np.ones((1000, 2)), np.arange(1001), groups=groups, labels=np.arange(1000) % 2)
    assert repr(converted_values) == repr(groups[:4])
    assert repr(clips.groups.tolist()) == repr(groups)
    assert clips.label_sets[-2:] == [(0,), (1,)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": ["a", "b"]}, "`labels` has length 2, but must have one entry for each of the 3 clips"),
        ({"names": ["a", "b", "a"]}, "2 clips are named 'a'"),
        ({"names": "abc", "groups": [1, {}, {}]}, "The group of clip 'b' must be a string or a number"),
        ({"durations": np.array([1, -2, -2])}, "The duration of clip 1 must be finite and >= 0"),
    ],
)
def test_from_dask_array_names_the_clip_with_invalid_metadata(options, message):
    with pytest.raises(InputError, match=message):
        Collection.from_dask_array(np.ones((3, 2)), range(4), **options)
