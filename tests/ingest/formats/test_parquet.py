"""Parquet tables: one clip in each file, and long tables with a clip column."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dhbow
from dhbow.ingest.formats import parquet
from tests.support.commands import run_command
from tests.support.descriptor_files import write_file
from tests.support.processes import run_python

N_DIMS = 3


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(parquet, "get_block_size", lambda _: 16)  # batches of 4 rows


def make_columns(rows):
    return {f"f{index}": column for index, column in enumerate(rows.T)}


def write_table(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.float64])
def test_parquet_files_are_one_clip_each(tmp_path, import_clips, rng, dtype):
    arrays = [(rng.random((size, N_DIMS)) * 200).astype(dtype) for size in (9, 0, 2, 5, 6)]
    write_table(tmp_path / "run/a.parquet", make_columns(arrays[0]))
    write_table(tmp_path / "run/b.pq", make_columns(arrays[1]))
    write_table(tmp_path / "sit/c.parquet", {"embedding": list(arrays[2])})
    write_table(tmp_path / "sit/d.parquet", {"embedding": pa.FixedShapeTensorArray.from_numpy_ndarray(arrays[3])})
    reordered_columns = dict(reversed(make_columns(arrays[4]).items()))
    pd.DataFrame(reordered_columns, index=[3, 1, 4, 1, 5, 9]).to_parquet(tmp_path / "sit/e.parquet")

    clips = import_clips(tmp_path)
    assert clips.names.tolist() == ["run/a", "run/b", "sit/c", "sit/d", "sit/e"]
    assert clips.labels.tolist() == ["run", "run", "sit", "sit", "sit"]
    assert clips.dtype == dtype
    for actual, expected in zip(clips, arrays, strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (np.int8([0, -1]), np.uint64([3, 2**40])),
        (np.float32([0.1, 1]), np.int32([3, 2**24 + 1])),
        (np.bool([0, 1]), np.float16([0.1, 2])),
        (np.float16([0.1, 2]), np.int16([3, 2049])),
    ],
)
def test_parquet_columns_of_different_types_keep_their_values(tmp_path, import_clips, first, second):
    path = write_table(tmp_path / "a.parquet", {"a": first, "b": second})
    assert import_clips(path, descriptors="b,a")[0].T.tolist() == [second.tolist(), first.tolist()]


def test_parquet_is_recognized_by_signature(tmp_path, import_clips):
    write_table(tmp_path / "a.csv", {"embedding": [[1.0, 2.0]]})
    (tmp_path / "b.csv").write_text("PAR1,PAR2\n3,4\n")
    assert [rows.tolist() for rows in import_clips(tmp_path)] == [[[1, 2]], [[3, 4]]]


@pytest.mark.parametrize("row_group_size", [3, 1000])
def test_long_table_is_divided_into_clips(tmp_path, import_clips, rng, row_group_size):
    sizes = [4, 1, 11, 2, 2, 1]
    rows = rng.random((sum(sizes), N_DIMS), np.float32)
    pixels = rng.integers(0, 100, (len(rows), 2))
    labels = [["run"], ["sit", "wave"], None, ["run"], ["sit"], ["sit"]]
    metadata = {
        "video": pa.array(np.repeat(list("fedcba"), sizes)).dictionary_encode(),
        "action": pa.array(labels).take(np.repeat(range(6), sizes)),
        "person": np.repeat([1, 1, 2, 2, 3, 3], sizes),
        "x": pixels[:, 0],
        "y": pixels[:, 1],
    }
    path = write_table(tmp_path / "in/test/table.parquet", metadata | make_columns(rows), row_group_size=row_group_size)
    write_table(path.with_name("empty.parquet"), pq.read_table(path)[:0])

    options = {"clip_column": "video", "label_column": "action", "group_column": "person"}
    clips = import_clips(tmp_path / "in", positions="x,y", extent=(100, 200), **options)
    assert clips.names.tolist() == [f"test/{name}" for name in "fedcba"]
    assert clips.sizes.tolist() == sizes
    assert clips.label_sets == [tuple(clip_labels or ()) for clip_labels in labels]
    assert clips.groups.tolist() == [1, 1, 2, 2, 3, 3]
    assert set(clips.splits) == {"test"}
    np.testing.assert_array_equal(np.concatenate(list(clips)), rows)
    np.testing.assert_allclose(clips.positions(2)[:, :2], pixels[5:16] / (100, 200), rtol=1e-6)


def test_import_command_reads_a_long_table(tmp_path):
    path = write_table(tmp_path / "table.parquet", {"video": list("aab"), "y": list("uuv"), "embedding": [[1.0]] * 3})
    arguments = ("import", path, tmp_path / "store", "--clip-column", "video")
    assert "--label-column, --group-column" in run_command(*arguments, status=1).output
    run_command(*arguments, "--label-column", "y")
    assert dhbow.open_collection(tmp_path / "store").labels.tolist() == ["u", "v"]


def test_long_table_appends_only_new_clips(tmp_path):
    path = write_table(tmp_path / "table.parquet", {"clip": [1, 2], "embedding": [[1.0], [2.0]]})
    dhbow.import_files(path, tmp_path / "store", clip_column="clip")
    write_table(path, {"clip": [1, 2, 3], "embedding": [[1.0], [2.0], [3.0]]})
    clips = dhbow.import_files(path, tmp_path / "store", clip_column="clip", append=True)
    assert dict(zip(clips.names, map(np.ndarray.item, clips), strict=True)) == {"1": 1, "2": 2, "3": 3}


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({}, {"clip_column": None}, "columns 'clip' (string), 'f0' to 'f1' (float64). Pass any metadata as `clip_col"),
        ({"time": range(6)}, {}, "as in `descriptors='1:3'`"),
        ({"clip": list("aabbba")}, {}, "clip 'a' are not consecutive: it starts in row 0, and again in row 5"),
        ({"clip": [*"aabbb", None]}, {}, "Row 5 has no clip identifier in the column 'clip'"),
        ({"y": [0, 0, 1, 1, 2, 2]}, {"label_column": "y"}, "within clip 'b': it is 1 in row 2, but 2 in row 4"),
        ({}, {"clip_column": None, "label_column": "clip"}, "If the table has several clips, pass `clip_column`"),
        ({"f1": [1.0] * 5 + [None]}, {}, "The column 'f1' has a missing value in row 5"),
        ({"f1": [1.0] * 5 + [np.inf]}, {}, "The column 'f1' has NaN or infinity in row 5"),
        ({"v": [[1, 2]] * 5 + [[1]]}, {"descriptors": "v"}, "'v' has 1 values in row 5, but 2 in row 0"),
        ({"v": [[1, 2]] * 5 + [[1, None]]}, {"descriptors": "v"}, "'v' has a missing value in row 5"),
        ({"v": [[[1]]] * 6}, {"descriptors": "v"}, "a flat list of numbers"),
        ({"v": [[0] * 4] * 6}, {"positions": "v"}, "`positions='v'` has 4 values in each row"),
        ({}, {"layout": "columns"}, "needs `layout='rows'`"),
    ],
)
def test_parquet_rejects_invalid_tables(tmp_path, import_clips, columns, options, message):
    valid_columns = {"clip": list("aabbbb"), **make_columns(np.ones((6, 2)))}
    path = write_table(tmp_path / "table.parquet", valid_columns | columns)
    with pytest.raises(dhbow.ImportingError, match=re.escape(message)):
        import_clips(path, **{"clip_column": "clip"} | options)


def test_parquet_reports_corrupt_files_and_keeps_the_others(tmp_path, import_clips, rng):
    rows = rng.random((50, N_DIMS))
    path = write_table(tmp_path / "valid.parquet", make_columns(rows), write_page_checksum=True, compression=None)
    content = path.read_bytes()
    (tmp_path / "truncated.parquet").write_bytes(content[:-20])
    (tmp_path / "altered.parquet").write_bytes(content.replace(rows[7, 1].tobytes(), bytes(8)))
    with pytest.raises(dhbow.ImportingError) as raised:
        import_clips(tmp_path)
    assert raised.value.clips.names.tolist() == ["valid"]
    assert [cause.startswith("The file cannot be read as Parquet") for cause in raised.value.failures.values()] == [
        1,
        1,
    ]


def test_mutated_parquet_files_raise_only_import_errors(tmp_path, import_clips, rng):
    columns = {"clip": list("aaabbb"), "action": list("uuuvvv"), "embedding": list(rng.random((6, 2)))}
    content = np.fromfile(write_table(tmp_path / "table.parquet", columns, compression=None), np.uint8)
    for index in range(60):
        mutated_content = content.copy()
        mutated_content[rng.integers(len(content), size=2)] = rng.integers(256, size=2)
        write_file(tmp_path / f"files/{index}/table.parquet", mutated_content.tobytes())
    with pytest.raises(dhbow.ImportingError) as raised:
        import_clips(tmp_path / "files", clip_column="clip", group_column="action")
    assert len(raised.value.clips) > 0
    assert np.isfinite(np.concatenate(list(raised.value.clips))).all()


def test_clip_column_is_an_error_for_other_formats(tmp_path, import_clips):
    np.save(tmp_path / "a.npy", np.ones((4, N_DIMS)))
    with pytest.raises(dhbow.ImportingError, match="`clip_column='clip'` has no effect"):
        import_clips(tmp_path, clip_column="clip")


def test_file_formats_load_without_pyarrow():
    code = "import sys, dhbow.ingest.formats.selection as s; s.load_file_formats(); print('pyarrow' in sys.modules)"
    assert run_python("-c", code).stdout.strip() == "False"
