"""Formats that users register, and the selection of a format for each file."""

import subprocess
import sys
from pathlib import Path

import dask
import numpy as np
import pytest

import dhbow
from dhbow import ImportingError, InputError
from dhbow.data.schema import ClipInfo, DescriptorSchema
from dhbow.ingest import store_builder
from dhbow.ingest.formats.base import ArrayFragment, DescriptorFile
from tests.support.descriptor_files import (
    TABLE_ROWS,
    TABLE_TEXT,
    format_rows,
    make_stip1_text,
    read_directory_contents,
    write_file,
    write_hdf5,
)

SCHEMA = DescriptorSchema(2, np.dtype(np.float32), True)
ROWS = np.ones((3, 2), np.float32)


def register_byte_format(extensions=(".bytes",)):
    """Register a format of the signature "BYTES" and pairs of uint8 values. Workers cannot import its local class."""

    class BytePairFile(DescriptorFile):
        def can_read(self):
            return super().can_read() and self.parse_once(Path.read_bytes).startswith(b"BYTES")

        def read_schema(self):
            self.values = np.frombuffer(self.parse_once(Path.read_bytes).removeprefix(b"BYTES"), np.uint8)
            if len(self.values) % 2:
                raise InputError("The file is truncated.")
            return DescriptorSchema(2, np.uint8, False, origin={"imported": "bytes", "shape": (2,)})

        def read(self, info):
            yield ArrayFragment("descriptors", self.values.reshape(-1, 2))
            yield info

    BytePairFile.extensions = extensions
    dhbow.register_file_format("bytes", BytePairFile)


def register_scripted_format(items, schema=SCHEMA):
    """Register a format that yields `items` for any .toy file."""

    class ScriptedFile(DescriptorFile):
        extensions = (".toy",)
        names_clips = True

        def read_schema(self):
            return schema

        def read(self, info):
            yield from items

    dhbow.register_file_format("scripted", ScriptedFile)


def test_custom_format_is_discovered_annotated_and_appended(tmp_path):
    register_byte_format()
    write_file(tmp_path / "in/walk/a.bytes", b"BYTES\1\2\3\4")
    write_file(tmp_path / "in/walk/b.BYTES", b"BYTES\5\6")
    annotation_file = write_file(tmp_path / "labels.csv", "file,label\na.bytes,run\nwalk/b.bytes,hop\n")
    clips = dhbow.import_files(tmp_path / "in", tmp_path / "store", manifest=annotation_file)
    assert clips.names.tolist() == ["walk/a", "walk/b"]
    assert clips.labels.tolist() == ["run", "hop"]
    assert clips.dtype == np.uint8
    assert clips[0].tolist() == [[1, 2], [3, 4]]

    write_file(tmp_path / "in/walk/c.bytes", b"BYTES\7\7")
    write_file(tmp_path / "in/walk/d.bytes", b"BYTES\7")
    with pytest.raises(ImportingError, match=r"d\.bytes: The file is truncated") as raised:
        dhbow.import_files(tmp_path / "in", tmp_path / "store", append=True)
    assert raised.value.clips.sizes.tolist() == [2, 1, 1]


def test_custom_format_takes_precedence_only_for_files_that_it_accepts(tmp_path, import_clips):
    register_byte_format((".csv", ".npy"))
    for name in ("a.csv", "a.npy"):
        assert import_clips(write_file(tmp_path / name, b"BYTES\1\2"))[0].tolist() == [[1, 2]]
    np.testing.assert_array_equal(import_clips(write_file(tmp_path / "b.csv", TABLE_TEXT))[0], TABLE_ROWS)


def test_custom_format_is_excluded_from_orientation_inference(tmp_path, import_clips):
    write_hdf5(tmp_path / "a.h5", {"d": np.zeros((128, 731), np.uint8)})
    with pytest.raises(InputError, match="orientation is ambiguous"):
        import_clips(tmp_path)
    register_byte_format((".h5",))
    assert import_clips(tmp_path, format="bytes").width == 2


@pytest.mark.parametrize("name", ["a.bytes", "a.txt", "a"])
def test_format_parameter_overrides_detection(tmp_path, import_clips, name):
    register_byte_format()
    assert import_clips(write_file(tmp_path / name, b"\1\2"), format="bytes")[0].tolist() == [[1, 2]]


@pytest.mark.parametrize("format_name", ["table", "stip", "trajectories", "arrays"])
def test_format_parameter_leaves_array_files_as_arrays(tmp_path, import_clips, format_name):
    np.save(tmp_path / "a.npy", TABLE_ROWS)
    np.testing.assert_array_equal(import_clips(tmp_path, format=format_name)[0], TABLE_ROWS)


def test_format_parameter_applies_to_text_beside_array_files(tmp_path, import_clips):
    np.save(tmp_path / "a.npy", np.ones((1, 436), np.float32))
    write_file(tmp_path / "b.txt", format_rows([], 2, 436))
    assert import_clips(tmp_path, format="table").sizes.tolist() == [1, 2]


def test_format_parameter_rejects_unknown_names_and_mismatched_files(tmp_path, import_clips):
    path = write_file(tmp_path / "a.txt", TABLE_TEXT)
    with pytest.raises(InputError, match=r"`format='bytes'` must be one of .*'stip'"):
        import_clips(path, format="bytes")
    with pytest.raises(ImportingError, match=r"extension '\.txt'; expected one of \.npy"):
        import_clips(path, format="arrays")


def test_custom_format_reaches_pool_processes_and_dask_workers(tmp_path, monkeypatch):
    register_byte_format()
    directory = tmp_path / "in"
    for index in range(4):
        write_file(directory / f"{index}.bytes", b"BYTES" + bytes([index, 1]))
    dhbow.import_files(directory, tmp_path / "threads")
    # A new class of the same name must give the same segment names, or a job could not resume in another process.
    register_byte_format()
    with dhbow.cluster(workers=1):
        dhbow.import_files(directory, tmp_path / "workers")
    monkeypatch.setattr(store_builder, "_MIN_FILES_FOR_PROCESSES", 1)
    monkeypatch.setattr(store_builder, "_MAX_TASK_INPUT_BYTES", 0)
    with dask.config.set(num_workers=2):
        clips = dhbow.import_files(directory, tmp_path / "processes")
    assert read_directory_contents(tmp_path / "workers") == read_directory_contents(tmp_path / "threads")
    assert clips.checksum == dhbow.open_collection(tmp_path / "threads").checksum


def test_custom_format_may_yield_several_clips_with_2d_positions(tmp_path, import_clips):
    positions = ArrayFragment("positions", ROWS / 2)
    register_scripted_format([ClipInfo("empty"), positions, ArrayFragment("descriptors", ROWS), ClipInfo("full")])
    clips = import_clips(write_file(tmp_path / "a.toy", ""))
    assert clips.names.tolist() == ["empty", "full"]
    assert clips.positions(1).tolist() == [[0.5, 0.5, 0]] * 3


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([ArrayFragment("descriptors", ROWS[:, :1])], r"shape \(3, 1\); expected \(n_rows, 2\)"),
        ([ArrayFragment("descriptors", ROWS * 1j)], "dtype complex64; expected float32"),
        ([ArrayFragment("descriptors", ROWS * np.nan)], "NaN or infinity"),
        ([ArrayFragment("descriptors", np.full((3, 2), 1e300))], "NaN or infinity"),
        ([ArrayFragment("positions", ROWS * 2)], "has positions from 2 to 2"),
        ([ArrayFragment("scores", ROWS)], "the array 'scores'"),
        ([ArrayFragment("descriptors", ROWS), ClipInfo("a")], "3 descriptors and 0 positions"),
        ([ArrayFragment("descriptors", ROWS)], "must yield a ClipInfo"),
    ],
)
def test_custom_format_output_is_validated(tmp_path, import_clips, items, message):
    register_scripted_format(items)
    with pytest.raises(ImportingError, match=rf"a\.toy: .*{message}"):
        import_clips(write_file(tmp_path / "a.toy", ""))


def test_custom_format_resources_are_closed_after_a_failure(tmp_path, import_clips):
    opened_files = []

    class FailingFile(DescriptorFile):
        extensions = (".toy",)

        def read_schema(self):
            opened_files.append(self.resources.enter_context(self.path.open("rb")))
            return SCHEMA

        def read(self, info):
            raise InputError("The file is corrupt.")

    dhbow.register_file_format("failing", FailingFile)
    with pytest.raises(ImportingError, match="is corrupt"):
        import_clips(write_file(tmp_path / "a.toy", ""))
    assert {file.closed for file in opened_files} == {True}


@pytest.mark.parametrize("extensions", [".bytes", ("bytes",), (".BYTES",), (".bytes.gz",)])
def test_import_files_rejects_a_format_with_invalid_extensions(tmp_path, import_clips, extensions):
    register_byte_format(extensions)
    with pytest.raises(InputError, match=r"'bytes' has extensions=.*; expected a tuple"):
        import_clips(tmp_path)


def test_import_files_rejects_a_format_that_is_not_a_descriptor_file(tmp_path, import_clips):
    dhbow.register_file_format("path", "pathlib:Path")
    with pytest.raises(InputError, match="expected a subclass of DescriptorFile"):
        import_clips(tmp_path)


@pytest.mark.parametrize("text", [TABLE_TEXT, make_stip1_text()], ids=["table", "stip"])
def test_select_format_opens_a_small_text_file_once(tmp_path, import_clips, monkeypatch, text):
    opened_paths = []
    open_path = Path.open

    def record_open(path, *args, **kwargs):
        opened_paths.append(path)
        return open_path(path, *args, **kwargs)

    path = write_file(tmp_path / "a.csv", text)
    monkeypatch.setattr(Path, "open", record_open)
    import_clips(path)
    assert opened_paths.count(path) == 3  # to infer the schema, to compute the fingerprint, and to read the rows


def test_load_file_formats_imports_no_heavy_library():
    program = (
        "import sys; from dhbow.ingest.formats.selection import load_file_formats; load_file_formats(); "
        "print(sorted({'av', 'cv2', 'dask', 'h5py', 'numba', 'scipy', 'sklearn'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
