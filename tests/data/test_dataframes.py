"""`Collection.from_dataframe` on pandas and Dask frames."""

import gc
import re
from itertools import pairwise

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from distributed import Client
from hypothesis import given, settings
from hypothesis import strategies as st

import dhbow
from dhbow.data import clip_runs

from_dataframe = dhbow.Collection.from_dataframe

SIZES = [3, 1, 6]
ROWS = np.arange(30, dtype=np.float32).reshape(10, 3)
NAMES = ["f0", "f1", "f2"]


def make_frame(**columns):
    return pd.DataFrame(ROWS, columns=NAMES).assign(**{"clip_id": np.repeat(["c", "a", "b"], SIZES)} | columns)


def split_frame(frame, offsets=(0, 0, 2, 2, 5, 8, 10)):
    """Return a Dask frame with these partitions. By default, two are empty and two clips span several."""
    with dask.config.set({"dataframe.convert-string": False}):
        partitions = [frame.iloc[start:stop] for start, stop in pairwise(offsets)]
        return dd.from_map(lambda index: partitions[index], range(len(partitions)), meta=frame.iloc[:0])


@pytest.fixture(params=["pandas", "dask"])
def convert(request):
    return split_frame if request.param == "dask" else lambda frame: frame


def assert_has_rows(clips, expected=ROWS):
    assert clips.sizes.tolist() == SIZES
    np.testing.assert_array_equal(np.concatenate(list(clips)), expected, strict=True)


def test_from_dataframe_reads_metadata_and_positions(convert):
    frame = make_frame(
        action=pd.Categorical(np.repeat(["run", None, "sit"], SIZES)),
        person=pd.array(np.repeat([7, 7, None], SIZES), "Int64"),
        subset=np.repeat(["train", "train", "test"], SIZES),
        x=np.linspace(0, 1, 10),
        y=0.5,
    )
    options = {"label_column": "action", "group_column": "person", "split_column": "subset", "positions": ["x", "y"]}
    clips = from_dataframe(convert(frame), channels={"head": (0, 2)}, origin={"name": "test"}, **options)
    assert_has_rows(clips)
    assert clips.names.tolist() == ["c", "a", "b"]
    assert clips.labels.tolist() == ["run", None, "sit"]
    assert clips.groups.tolist() == [7, 7, None]
    assert clips.splits.tolist() == ["train", "train", "test"]
    assert (clips.channels, clips.origin) == ({"head": (0, 2)}, {"name": "test"})
    np.testing.assert_allclose(clips.positions(1), [[1 / 3, 0.5, 0]])


@pytest.mark.parametrize(
    ("identifiers", "expected"),
    [
        (pd.array([5, 2**60 + 1, 0]), ["5", str(2**60 + 1), "0"]),
        (pd.array([1.0, 2.5, 3.0], "float64"), ["1", "2.5", "3"]),
        (pd.Categorical(list("zxy"), categories=list("wxyz")), list("zxy")),
        (pd.array(list("zxy"), "string[python]"), list("zxy")),
        (pd.array([1, 2, 3], "int8[pyarrow]"), list("123")),
    ],
)
def test_from_dataframe_accepts_any_clip_dtype(convert, identifiers, expected):
    frame = make_frame(clip_id=identifiers.repeat(SIZES))
    assert from_dataframe(convert(frame)).names.tolist() == expected


def test_from_dataframe_accepts_index_levels(convert):
    assert_has_rows(from_dataframe(convert(make_frame().set_index("clip_id"))))
    frame = make_frame(action=np.repeat([1, 0, 1], SIZES)).set_index(["clip_id", "action"])
    assert from_dataframe(frame, label_column="action").labels.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        ("uint8", "uint8"),
        ("int64", "float64"),
        ("Float32", "float32"),
        ("UInt8", "uint8"),
        ("float[pyarrow]", "float32"),
    ],
)
def test_from_dataframe_accepts_numeric_dtypes(convert, dtype, expected):
    assert_has_rows(from_dataframe(convert(make_frame().astype(dict.fromkeys(NAMES, dtype)))), ROWS.astype(expected))


@pytest.mark.parametrize(
    ("cells", "dtype"),
    [
        (list(ROWS), np.float32),
        (ROWS.tolist(), np.float64),
        (pd.arrays.ArrowExtensionArray(pa.chunked_array([list(ROWS[:4]), list(ROWS[4:])])), np.float32),
    ],
)
def test_from_dataframe_accepts_a_list_column(convert, cells, dtype):
    frame = make_frame(embedding=cells, tags=[["a", "b"]] * 4 + [["c"]] * 6).drop(columns=NAMES)
    clips = from_dataframe(convert(frame), label_column="tags")
    assert_has_rows(clips, ROWS.astype(dtype))
    assert clips.label_sets == [("a", "b"), ("a", "b"), ("c",)]


def test_from_dataframe_does_not_copy_pandas_values():
    rows = ROWS.copy()
    frame = pd.DataFrame(rows, copy=False)
    frame.insert(0, "clip_id", make_frame()["clip_id"])
    lists = pd.arrays.ArrowExtensionArray(pa.FixedSizeListArray.from_arrays(rows.ravel(), 3))
    for table in (frame, pd.DataFrame({"clip_id": frame["clip_id"], "embedding": lists})):
        clips = from_dataframe(table)
        assert_has_rows(clips)
        assert np.shares_memory(clips[2], rows)


@pytest.mark.parametrize(
    ("descriptors", "expected"), [("0:2", [0, 1]), ("F2, 0", [2, 0]), (["f1"], [1]), (pd.Index(["f2", "f1"]), [2, 1])]
)
def test_from_dataframe_selects_descriptors(descriptors, expected):
    assert_has_rows(from_dataframe(make_frame(time=1.0), descriptors=descriptors), ROWS[:, expected])


@pytest.mark.parametrize(
    "columns",
    [
        {"activity": 1, "f0": 0.5, "f1": 0.5},
        {"f0": 0.5, "f1": 0.5, "seconds": 0.5},
        {"Unnamed: 0": 1, "f0": 1, "f1": 1},
        {0: 0.5, 1: 0.5, 2: 1},
        {"f0": 0.5, "f1": "#N/A", "f2": 0.5},
        {"f0": 0.5, "f2": 0.5},
        {"x1": 0.5, "y1": 0.5, "x2": 0.5, "y2": 0.5},
        {"label_1": 1, "label_2": 0},
        {"frameTime0": 0.5, "frameTime1": 0.5},
        {"f0": 0.5},
        {"bbox": [[1, 2, 3, 4]]},
        {"embedding": [[1, 2]], "logits": [[1, 2]]},
        {"embedding": [[1, 2]], "score": 0.5},
    ],
)
def test_from_dataframe_never_guesses_descriptors(columns):
    with pytest.raises(dhbow.InputError, match=rf"ambiguous among the table's columns '{next(iter(columns))}'.*`descr"):
        from_dataframe(pd.DataFrame({"clip_id": ["a"], **columns}))


def replace_cell(values, index, value):
    return [*values[:index], value, *values[index + 1 :]]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"clip_id": list("aaabbbbbaa")}, {}, "clip 'a' are not consecutive: it starts in row 0, and again in row 8"),
        ({"y": [0] * 8 + [1] * 2}, {"label_column": "y"}, "within clip 'b': it is 0 in row 4, but 1 in row 8"),
        ({"y": [0] * 8 + [np.nan] * 2}, {"group_column": "y"}, "it is 0.0 in row 4, but None in row 8"),
        ({"f1": replace_cell(ROWS[:, 1], 6, np.float32("nan"))}, {}, "Clip 'b' contains NaN or infinity in row 2"),
        ({"v": pd.array([1] * 9 + [None], "UInt8")}, {"descriptors": "v"}, "'v' has a missing value in row 9"),
        ({"v": replace_cell(list(ROWS), 5, None)}, {"descriptors": "v"}, "'v' has a missing value in row 5"),
        ({"v": replace_cell(list(ROWS), 6, ROWS[0, :2])}, {"descriptors": "v"}, "2 values in row 6, but 3 in row 0"),
        ({"v": replace_cell(list(ROWS), 6, ROWS)}, {"descriptors": "v"}, "a 2-D array of float32 in row 6"),
        ({"v": [ROWS] * 10}, {"descriptors": "v"}, "selects 'v' (object); expected columns of numbers"),
        ({"v": pd.Categorical([1] * 10)}, {"descriptors": "v"}, "selects 'v' (category)"),
        ({"v": list(ROWS)}, {"descriptors": "f0,v"}, "a list column must be the only one"),
        ({"x": 0.5, "y": [0] * 9 + [2]}, {"positions": "x,y"}, "Clip 'b' has the position (0.5, 2)"),
        ({}, {"positions": "f0"}, "expected 2 columns"),
        ({"y": 1}, {"label_column": "y", "descriptors": "f0,y"}, "'y', which `label_column` has already selected"),
        ({"y": [1, "a"] * 5}, {"label_column": "y"}, "`label_column='y'` must hold only strings or only numbers"),
        ({}, {"clip_column": "video"}, "'video' in `clip_column` matches no column. The table's 4 columns are 'f0' to"),
    ],
)
def test_from_dataframe_names_invalid_values(convert, columns, options, message):
    with pytest.raises(dhbow.InputError, match=re.escape(message)):
        _ = from_dataframe(convert(make_frame(**columns)), **options).hashes  # reads descriptors and positions


@pytest.mark.parametrize("identifiers", [["a"] * 6 + [None] * 4, ["a"] * 6 + [""] * 4, [1] * 6 + [np.nan] * 4])
def test_from_dataframe_names_a_row_without_a_clip(identifiers):
    frame = make_frame(clip_id=identifiers)
    with pytest.raises(dhbow.InputError, match="Row 6 has no clip identifier in the column 'clip_id'"):
        from_dataframe(frame)
    with pytest.raises(dhbow.InputError, match=r"In partition 1 .* Row 2 has no clip identifier"):
        from_dataframe(split_frame(frame, (0, 4, 10)))


def test_from_dataframe_rejects_other_tables():
    with pytest.raises(dhbow.InputError, match=r"not pyarrow.*Call its to_pandas"):
        from_dataframe(pa.table(make_frame()))
    with pytest.raises(dhbow.InputError, match="convert-string"):
        from_dataframe(dd.from_pandas(make_frame(embedding=list(ROWS)).drop(columns=NAMES)))
    with pytest.raises(dhbow.InputError, match="2 columns named 'f0'"):
        from_dataframe(make_frame().rename(columns={"f1": "f0"}))


def test_from_dataframe_accepts_empty_frames(convert):
    for frame in (make_frame()[:0], pd.DataFrame(columns=["clip_id", "embedding"])):
        assert len(from_dataframe(convert(frame))) == 0


@pytest.mark.parametrize("has_list_column", [False, True])
def test_from_dataframe_reads_parquet_descriptors_on_demand(tmp_path, has_list_column):
    frame = make_frame(embedding=list(ROWS)).drop(columns=NAMES if has_list_column else "embedding")
    for index, (start, stop) in enumerate(pairwise([0, 0, 2, 3, 5, 8, 10])):
        table = pa.Table.from_pandas(frame)[start:stop]
        pq.write_table(table, tmp_path / f"part.{index}.parquet")
    clips = from_dataframe(dd.read_parquet(tmp_path))
    assert_has_rows(clips)
    np.testing.assert_array_equal(clips.to_dask_array(), ROWS)

    frame[5:8].assign(clip_id="z").to_parquet(tmp_path / "part.4.parquet")
    np.testing.assert_array_equal(clips[0], ROWS[:3])
    with pytest.raises(dhbow.InputError, match="partition that starts in row 5 has other rows"):
        clips[2]


def test_from_dataframe_rejects_a_varying_row_order_within_a_clip():
    partitions = [make_frame(x=np.linspace(0, 1, 10), y=0.5)]
    frame = dd.from_map(lambda index: partitions[index], [0], meta=partitions[0][:0])
    clips = from_dataframe(frame, positions="x,y")
    assert_has_rows(clips)
    partitions[0] = partitions[0].iloc[[2, 1, 0, *range(3, 10)]]
    with pytest.raises(dhbow.InputError, match="has other rows"):
        clips[0]


def test_from_dataframe_keeps_a_persisted_frame_on_the_cluster():
    with Client(
        n_workers=1, processes=False, protocol="tcp://", host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as client:
        clips = from_dataframe(dd.from_pandas(make_frame(), npartitions=3).persist())
        gc.collect()
        client.submit(int).result()  # the scheduler has now processed any release of the partitions
        assert_has_rows(clips)


def test_from_dataframe_reads_only_the_clip_column_of_a_dask_frame():
    read_columns = set()

    def read_partition(start, columns=None):
        partition = make_frame()[start : start + 5]
        read_columns.update(partition.columns if columns is None else columns)
        return partition if columns is None else partition[columns]

    clips = from_dataframe(dd.from_map(read_partition, [0, 5], meta=make_frame()[:0]))
    assert read_columns == {"clip_id"}
    assert_has_rows(clips)


@settings(max_examples=20)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=8), st.lists(st.integers(0, 48), max_size=4))
def test_from_dataframe_finds_clips_for_any_partitioning(sizes, boundaries):
    n_rows = sum(sizes)
    frame = pd.DataFrame({"clip_id": np.repeat(range(len(sizes)), sizes), "f0": range(n_rows), "f1": 1})
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(clip_runs, "_BATCH_ROWS", 4)
        clips = from_dataframe(split_frame(frame, [0, *sorted(boundaries), 48]), group_column="clip_id")
    assert clips.sizes.tolist() == sizes
    assert clips.groups.tolist() == list(range(len(sizes)))
    assert np.concatenate(list(clips))[:, 0].tolist() == list(range(n_rows))
