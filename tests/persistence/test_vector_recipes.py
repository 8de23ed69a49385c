"""The manual's recipes for reading vectors with Zarr, Dask, xarray and pandas, without dhbow."""

import shutil

import numpy as np
import pytest
import xarray as xr
import zarr
from scipy.sparse import csr_array

import dhbow
from dhbow.filesystem import zarr_arrays
from tests.persistence.write_release_fixtures import RELEASED
from tests.support.manual import read_code_blocks


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def many_clips():
    """More clips than a block of the sparse recipe has. The first and the last are empty."""
    arrays = [None, *np.random.default_rng(0).random((298, 6, 4), np.float32), None]
    return dhbow.Collection.from_arrays(arrays, names=[f"é {index}" for index in range(300)])


def run_recipe(path, expected_vectors, expected_names):
    """Run the code block that reads `path`, check its results, and return its variables."""
    (code,) = (block for block in read_code_blocks("formats.md", "python") if f'"{path}"' in block)
    variables = {}
    exec(code, variables)
    expected = csr_array(expected_vectors).toarray()
    np.testing.assert_array_equal(csr_array(variables["vectors"]).toarray(), expected, strict=True)
    assert variables["names"] == expected_names
    if path.endswith(".zarr"):
        np.testing.assert_array_equal(variables["lazy_vectors"].compute(), expected, strict=True)
        np.testing.assert_array_equal(variables["labeled_vectors"].sel(clip=expected_names[1]), expected[1])
    return variables


@pytest.mark.parametrize("path", ["vectors.zarr", "sparse.zarr", "vectors.parquet"])
def test_recipe_reads_new_and_replaced_vectors(many_clips, monkeypatch, path):
    monkeypatch.setattr(zarr_arrays, "CHUNK_BYTES", 1000)
    monkeypatch.setattr("dhbow.encoders.blocks._MAX_GROUP_CLIPS", 64)
    for n_words in (9, 7):  # a replacement uses the other chunk key separator
        encoder = dhbow.BoW(n_words, sparse_output=path == "sparse.zarr", random_state=0).fit(many_clips)
        encoder.transform_to(many_clips, path, overwrite=True)
        expected = encoder.transform(many_clips)
        variables = run_recipe(path, expected, many_clips.names.tolist())
    if path == "vectors.zarr":
        assert zarr.open(path, mode="r").metadata.dimension_names == ("clip", "feature")
    elif path == "sparse.zarr":
        dataset = xr.open_zarr(path)
        assert dataset.sizes == {"entry": expected.nnz, "clip_boundary": 301}
        for name in ("data", "indices", "indptr"):
            np.testing.assert_array_equal(dataset[name], getattr(expected, name))
    else:
        np.testing.assert_array_equal(np.stack(variables["lazy_frame"]["vector"].compute()), expected)


@pytest.mark.parametrize(("name", "path"), [("bow", "vectors.zarr"), ("bow-sparse", "sparse.zarr")])
def test_recipe_reads_released_vectors(name, path):
    shutil.unpack_archive(RELEASED / "0.4.0.zip", "release")
    shutil.move(f"release/{name}-vectors.zarr", path)
    run_recipe(path, *dhbow.load_vectors(path))
