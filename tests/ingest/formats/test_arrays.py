import json
import re
import sys

import dask
import h5py
import numpy as np
import pytest
from scipy.io import savemat

import dhbow
from dhbow import ImportingError, InputError
from dhbow.ingest import store_builder
from dhbow.ingest.formats import array_containers, arrays, hdf5_arrays, matlab_arrays
from tests.support.descriptor_files import ARRAY_WRITERS, write_clips, write_file, write_vecs


@pytest.mark.parametrize("extension", ARRAY_WRITERS)
def test_array_file_preserves_values_in_either_orientation(tmp_path, import_clips, rng, extension, monkeypatch):
    monkeypatch.setattr(arrays, "get_block_size", lambda n_dims: 4)
    monkeypatch.setattr(array_containers, "_MMAP_THRESHOLD_BYTES", 400)
    monkeypatch.setattr(hdf5_arrays, "_MAX_SMALL_DATASET_BYTES", 400)
    monkeypatch.setattr(matlab_arrays, "_MAX_SMALL_FILE_BYTES", 500)
    dtype = np.uint8 if extension == ".bvecs" else np.float32
    expected = [(rng.random((n_rows, 8)) * 255).astype(dtype) for n_rows in (5, 0, 20, 3)]
    inputs = {"rows": expected}
    if "vecs" not in extension:
        inputs["columns"] = [rows.T for rows in expected]
    for orientation, matrices in inputs.items():
        clips = import_clips(write_clips(tmp_path / orientation, extension, matrices))
        assert clips.dtype == dtype
        assert clips.sizes.tolist() == [5, 0, 20, 3]
        np.testing.assert_array_equal(clips.get_rows().read(), np.vstack(expected))


@pytest.mark.parametrize("extension", [".npz", ".mat", ".73.mat", ".h5", ".safetensors"])
def test_array_file_selects_arrays_by_name(tmp_path, import_clips, rng, extension):
    rows = rng.random((6, 9), np.float32)
    positions = rng.random((6, 3), np.float32)
    named_arrays = {"d": rows.T, "xyt": positions.T, "pixels": positions[:, :2] * 8, "size": np.full((1, 2), 8)}
    directory = write_clips(tmp_path, extension, [named_arrays])
    with pytest.raises(ImportingError, match=r"contains d \(9, 6\), .*with `descriptors`"):
        import_clips(directory)

    clips = import_clips(directory, descriptors="d", positions="xyt")
    assert clips[0].sum() == rows.sum()
    assert clips.positions(0).sum() == positions.sum()
    for extent in ("size", (8, 8)):
        clips = import_clips(directory, descriptors="d", positions="pixels", extent=extent)
        np.testing.assert_array_equal(clips.positions(0), positions * np.float32([1, 1, 0]))
    for array_name, message in [("pixels", "`extent`"), ("size", "positions must be"), ("no", "no array 'no'")]:
        with pytest.raises(ImportingError, match=message):
            import_clips(directory, descriptors="d", positions=array_name, layout="columns")


@pytest.mark.parametrize(
    ("shapes", "axis"),
    [
        ([(16,)], 0),
        ([(49, 16)], 1),
        ([(197, 384)], 1),
        ([(100, 128)], 1),
        ([(3, 3, 16)], 2),
        ([(1, 16, 3, 3)], 1),
        ([(3, 64, 7, 7)], 1),
        ([(2, 3, 64, 2, 2)], 2),
        ([(3, 7, 7, 64)], 3),
        ([(5, 64, 1, 1)], 1),
        ([(3, 10, 4, 4), (5, 10, 4, 4)], 1),
        ([(64, 3, 4, 4), (64, 5, 4, 4)], 0),
        ([(3, 128, 4, 5), (6, 128, 4, 5)], 1),
        ([(128, 4, 5)], 0),
        ([(4, 5, 128)], 2),
        ([(2, 197, 768)], 2),
        ([(10, 3, 4), (10, 5, 6), (10, 4, 3)], 0),
        ([(4, 25, 3), (6, 25, 3)], 2),
        ([(64, 2, 2), (3, 64, 2, 2)], -3),
    ],
    ids=str,
)
def test_array_file_finds_the_channel_axis(tmp_path, import_clips, rng, shapes, axis):
    feature_maps = [rng.random(shape).astype(np.float16) for shape in shapes]
    clips = import_clips(write_clips(tmp_path, ".npy", feature_maps), origin="resnet")
    assert clips.dtype == np.float16
    assert clips.origin == {"name": "resnet"}
    for rows, values in zip(clips, feature_maps, strict=True):
        np.testing.assert_array_equal(rows, np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis]))


@pytest.mark.parametrize("extension", [".npy", ".mat", ".73.mat", ".h5"])
def test_array_file_applies_the_axis_option(tmp_path, import_clips, rng, extension, monkeypatch):
    monkeypatch.setattr(arrays, "get_block_size", lambda n_dims: 4)
    values = rng.random((5, 2, 3, 4), np.float32)
    directory = write_clips(tmp_path, extension, [values])
    for axis in (0, 1, -2, 3):
        expected = np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])
        np.testing.assert_array_equal(import_clips(directory, axis=axis)[0], expected)
    with pytest.raises(ImportingError, match=r"shape \(5, 2, 3, 4\), which lacks `axis=4`"):
        import_clips(directory, axis=4)
    with pytest.raises(InputError, match="`layout` or `axis`, but not both"):
        import_clips(directory, axis=1, layout="rows")


@pytest.mark.parametrize(
    ("extension", "shapes"),
    [
        (".mat", [(128, 300)]),
        (".mat", [(9, 9), (9, 9)]),
        (".npy", [(128, 731)]),
        (".npy", [(256, 512)] * 2),
        (".npy", [(768, 196)]),
        (".npy", [(2048, 1)]),
        (".npy", [(20, 300)]),
        (".npy", [(2, 3, 4)]),
        (".npy", [(8, 64, 64)]),
        (".npy", [(64, 32, 2, 2)]),
        (".npy", [(64, 8, 2, 2)]),
        (".npy", [(9, 4), (9, 4), (9, 5)]),
    ],
    ids=str,
)
def test_infer_orientation_rejects_ambiguous_shapes(tmp_path, import_clips, extension, shapes):
    directory = write_clips(tmp_path, extension, [np.ones(shape, np.float32) for shape in shapes])
    with pytest.raises(InputError, match=rf"0{extension} has shape .*orientation is ambiguous. Pass `layout=.*`axis`"):
        import_clips(directory)
    assert import_clips(directory, layout="columns").width == shapes[0][0]


def test_array_file_reads_bfloat16(tmp_path, import_clips):
    header = json.dumps({"d": {"dtype": "BF16", "shape": [2, 2], "data_offsets": [0, 8]}}).encode()
    values = np.array([0x3F80, 0xC020, 0x0000, 0x4049], "<u2")
    path = write_file(tmp_path / "a.safetensors", len(header).to_bytes(8, "little") + header + values.tobytes())
    assert import_clips(path)[0].tolist() == [[1, -2.5], [0, 3.140625]]


@pytest.mark.parametrize("n_frame_values", [2, 3, 4, 5, 6])
def test_array_file_takes_positions_from_vlfeat_frames(tmp_path, import_clips, rng, n_frame_values):
    descriptors = rng.integers(0, 256, (128, 4), np.uint8)
    frames = rng.uniform(-3, 3, (n_frame_values, 4))
    frames[:2] = [[1, 32, 64.5, 16], [1, 12, 48, 36]]
    directory = write_clips(tmp_path, ".mat", [{"f": frames, "d": descriptors}])
    if n_frame_values == 3:
        with pytest.raises(ImportingError, match=r"If it is a scale, pass `positions='f\[:2\]'`"):
            import_clips(directory, positions="f", extent=(64, 48))
    clips = import_clips(directory, positions="f[:2]" if n_frame_values == 3 else "f", extent=(64, 48))
    np.testing.assert_array_equal(clips[0], descriptors.T, strict=True)
    np.testing.assert_allclose(clips.positions(0)[1:], [[0.5, 0.25, 0], [1, 1, 0], [0.25, 0.75, 0]])


def test_array_file_reads_the_extent_from_attributes(tmp_path, import_clips):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({"d": np.ones((1, 5)), "xy": [[10, 10]]})
        file.attrs.update({"width": 20, "height": 40, "size": [100, 100], "name": "a"})
        file["xy"].attrs["size"] = [10, 80]
    for extent, expected in [("width,height", [0.5, 0.25, 0]), ("size", [1, 0.125, 0])]:
        assert import_clips(tmp_path, positions="xy", extent=extent).positions(0).tolist() == [expected]
    with pytest.raises(ImportingError, match="no array or attribute of numbers called 'name'"):
        import_clips(tmp_path, positions="xy", extent="name")


def test_import_files_rejects_a_lossy_cast(tmp_path):
    store = tmp_path / "store"
    directory = write_clips(tmp_path / "in", ".npy", [np.ones((2, 3), np.uint8)])
    dhbow.import_files(directory, store)
    write_clips(directory, ".npy", [np.ones((2, 3), np.uint8), np.full((2, 3), 7, ">f8"), np.full((2, 3), 0.5)])
    with pytest.raises(ImportingError, match=r"2\.npy: The file has float64 values that the store's dtype, uint8, "):
        dhbow.import_files(directory, store, append=True)
    assert dhbow.open_collection(store)[1].tolist() == [[7] * 3] * 2
    assert dhbow.import_files(directory, store, overwrite=True)[2].tolist() == [[0.5] * 3] * 2


class FailsWhenUnpickled:
    def __reduce__(self):
        return pytest.fail, ("The array was unpickled.",)


def test_array_file_reports_the_cause_of_each_failure(tmp_path, import_clips):
    np.save(tmp_path / "objects.npy", np.array([FailsWhenUnpickled()]))
    np.savez(tmp_path / "zipped.npz", d=np.array([FailsWhenUnpickled()]))
    np.save(tmp_path / "nan.npy", [[1, 2], [3, np.nan]])
    np.save(tmp_path / "complex.npy", [[1j, 2]])
    savemat(tmp_path / "complex2.mat", {"d": [[1j, 2]]})
    truncated_path = tmp_path / "truncated.npy"
    np.save(truncated_path, np.ones((9, 2)))
    truncated_path.write_bytes(truncated_path.read_bytes()[:-8])
    write_vecs(tmp_path / "ragged.fvecs", {"d": [np.ones(length, np.float32) for length in (2, 2, 1, 3)]})
    with h5py.File(tmp_path / "external.h5", "w") as file:
        file.create_dataset("d", (2, 2), "u1", external=[(str(truncated_path), 0, 4)])
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("d", (2**40, 2), "f4", chunks=(8, 2))
    expected_causes = {
        "complex.npy": "complex128 values",
        "complex2.mat": "complex",
        "external.h5": "other files",
        "huge.h5": "decompresses to",
        "nan.npy": "NaN or infinity.* row 1",
        "objects.npy": "never unpickled",
        "ragged.fvecs": "Row 3 has length 1",
        "truncated.npy": "is truncated",
        "zipped.npz": "never unpickled",
    }

    with pytest.raises(ImportingError) as raised:
        import_clips(tmp_path, layout="rows")
    failures = raised.value.failures
    assert list(failures) == [str(tmp_path / name) for name in expected_causes]
    for cause, pattern in zip(failures.values(), expected_causes.values(), strict=True):
        assert re.search(pattern, cause)


def test_import_files_gives_the_same_store_in_processes_and_threads(rng, tmp_path, monkeypatch):
    for index in range(40):
        n_dims = 51 if index == 7 else 50
        np.save(tmp_path / f"{index}.npy", rng.random((index + 2, n_dims), np.float32))
    checksums = []
    for min_files in (1, 100):
        monkeypatch.setattr(store_builder, "_MIN_FILES_FOR_PROCESSES", min_files)
        with dask.config.set(num_workers=2), pytest.raises(ImportingError, match=r"7\.npy") as raised:
            dhbow.import_files(sorted(tmp_path.glob("*.npy")), tmp_path / f"store{min_files}", layout="rows")
        checksums.append(raised.value.clips.checksum)
    assert checksums[0] == checksums[1]


def test_import_of_hdf5_without_h5py_names_the_package(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "clip.h5", "w") as file:
        file["descriptors"] = np.ones((5, 3))
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(dhbow.DhbowError, match=r"clip\.h5.*pip install h5py"):
        dhbow.import_files(tmp_path / "clip.h5", tmp_path / "store")
