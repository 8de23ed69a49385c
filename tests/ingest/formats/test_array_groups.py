"""Files of arrays that hold several clips."""

import h5py
import numpy as np
import pytest

import dhbow
from dhbow import ImportingError
from tests.support.descriptor_files import ARRAY_WRITERS, write_hdf5


def make_hloc_arrays(rng, sizes_by_image, n_dims=16):
    arrays = {}
    for image, size in sizes_by_image.items():
        arrays[f"{image}/descriptors"] = rng.random((n_dims, size)).astype(np.float16)
        arrays[f"{image}/keypoints"] = (rng.random((size, 2)) * (640, 480)).astype(np.float16)
        arrays[f"{image}/scores"] = rng.random(size)
        arrays[f"{image}/image_size"] = np.array([640, 480])
    return arrays


@pytest.mark.parametrize("sizes", [(5, 0, 9, 2), (16, 16, 16, 16)])
def test_hloc_file_has_a_clip_for_each_image(tmp_path, import_clips, rng, sizes):
    names = ["db/a.jpg", "db/day/b.jpg", "query/c.jpg", "z.png"]
    arrays = make_hloc_arrays(rng, dict(zip(names, sizes, strict=True)))
    write_hdf5(tmp_path / "features.h5", arrays)
    clips = import_clips(tmp_path)
    assert clips.names.tolist() == names
    assert clips.labels.tolist() == ["db", "db", "query", None]
    for index, name in enumerate(names):
        np.testing.assert_array_equal(clips[index], arrays[f"{name}/descriptors"].T, strict=True)
        np.testing.assert_allclose(clips.positions(index)[:, :2], arrays[f"{name}/keypoints"] / (640, 480), rtol=1e-6)


def test_hloc_file_reads_the_image_size_from_an_attribute(tmp_path, import_clips):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({"a.jpg/descriptors": np.ones((1, 8)), "a.jpg/keypoints": [[16, -0.5]]})
        file["a.jpg"].attrs["image_size"] = [64, 48]
    clips = import_clips(tmp_path)
    assert (clips.names[0], clips[0].shape, clips.positions(0).tolist()) == ("a.jpg", (1, 8), [[0.25, 0, 0]])


def test_hloc_file_with_global_descriptors_grows_by_appending(tmp_path, rng):
    arrays = {f"{name}.jpg/global_descriptor": rng.random(8, np.float32) for name in "abc"}
    path = tmp_path / "global.h5"
    for count in (2, 3):
        write_hdf5(path, dict(list(arrays.items())[:count]) | {"a.jpg/image_size": [4, 4]})
        clips = dhbow.import_files(path, tmp_path / "store", append=True)
    assert clips.names.tolist() == ["a.jpg", "b.jpg", "c.jpg"]
    np.testing.assert_array_equal(clips.get_rows().read(), list(arrays.values()))


def test_hloc_file_errors_name_the_image(tmp_path, import_clips, rng):
    arrays = make_hloc_arrays(rng, {"a.jpg": 3, "b.jpg": 4})
    for changed_arrays, message in [
        (arrays | {"b.jpg/descriptors": np.full((16, 4), np.nan)}, r"NaN or infinity in row 0 \(in 'b.jpg'\)"),
        (arrays | {"b.jpg/descriptors": np.ones((8, 4))}, "'a.jpg' has 16 and 'b.jpg' has 8"),
        (arrays | {"c.jpg/keypoints": np.ones((8, 2))}, "no array 'c.jpg/descriptors'"),
    ]:
        write_hdf5(tmp_path / "a.h5", changed_arrays)
        with pytest.raises(ImportingError, match=message):
            import_clips(tmp_path)


def test_other_groups_are_clips_on_request(tmp_path, import_clips):
    write_hdf5(tmp_path / "a.h5", {"video_1/features": np.ones((3, 4)), "video_2/features": np.ones((5, 4))})
    with pytest.raises(ImportingError, match="If each group is a clip, give the array's name without its group"):
        import_clips(tmp_path)
    clips = import_clips(tmp_path, descriptors="features")
    assert dict(zip(clips.names, clips.sizes, strict=True)) == {"video_1": 3, "video_2": 5}
    assert import_clips(tmp_path, descriptors="video_2/features").names.tolist() == ["a"]


@pytest.mark.parametrize("extension", [".npz", ".mat", ".h5", ".safetensors"])
def test_each_array_is_a_clip_on_request(tmp_path, import_clips, extension):
    ARRAY_WRITERS[extension](tmp_path / f"a{extension}", {"u": np.ones((3, 4)), "v": np.ones((5, 4))})
    with pytest.raises(ImportingError, match=r"If each array is a clip, pass `descriptors='\*'`"):
        import_clips(tmp_path)
    clips = import_clips(tmp_path, descriptors="*")
    assert dict(zip(clips.names, clips.sizes, strict=True)) == {"u": 3, "v": 5}
