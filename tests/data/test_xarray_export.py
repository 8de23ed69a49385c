import dask
import numpy as np
import pytest

from dhbow import Collection


def fail_to_compute(*args, **kwargs):
    pytest.fail("a graph was computed")


def test_to_xarray_is_lazy_and_has_the_rows_and_metadata(clips, tmp_path):
    stored_clips = clips.save(tmp_path / "store", chunk_rows=50)[[7, 2, 30]]
    chunk_path = next(tmp_path.glob("store/*/descriptors/c"))
    hidden_path = chunk_path.rename(tmp_path / "hidden")
    with dask.config.set(scheduler=fail_to_compute):
        dataset = stored_clips.to_xarray()
    hidden_path.rename(chunk_path)

    assert dataset.indexes["clip"].tolist() == stored_clips.names.tolist()
    assert dataset.label.values.tolist() == stored_clips.labels.tolist()
    assert dataset.group.values.tolist() == stored_clips.groups.tolist()
    assert dataset.n_rows.values.tolist() == stored_clips.sizes.tolist()
    for index in range(3):
        clip = dataset.isel(row=dataset.clip_index.values == index)
        np.testing.assert_array_equal(clip.descriptors, stored_clips[index])
        np.testing.assert_array_equal(clip.positions.sel(coordinate="t"), stored_clips.positions(index)[:, 2])


def test_to_xarray_gives_each_set_its_own_rows():
    motion = Collection.from_arrays([None, np.ones((2, 3)), None, np.ones((1, 3))], labels=[("a", "b"), "a", None, "b"])
    dataset = Collection.from_sets({"motion": motion, "empty": Collection.from_arrays([None] * 4)}).to_xarray()
    assert dataset.motion_clip_index.values.tolist() == [1, 1, 3]
    assert dataset.motion_descriptors.dims == ("motion_row", "motion_dimension")
    assert dataset.empty_descriptors.values.shape == (0, 0)
    assert dataset.label.values.tolist() == [("a", "b"), ("a",), (), ("b",)]
