"""Vectors in Parquet files."""

import sys

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from scipy.sparse import csr_array, issparse

import dhbow
from dhbow.filesystem.location import Location
from dhbow.persistence import vector_parquet
from tests.encoders.helpers import set_block_size
from tests.support.processes import run_process

parametrize_layouts = pytest.mark.parametrize("is_sparse", [False, True])


@pytest.fixture(scope="module")
def named_clips(clips):
    names = ["=é #1\n", "empty", *clips.names[2:]]
    labels = [("c", "a"), None, *clips.labels[2:]]
    return dhbow.Collection.from_arrays([clips[0], None, *clips[2:]], names=names, labels=labels)


@pytest.fixture
def encoder(clips, is_sparse, monkeypatch):
    set_block_size(monkeypatch, 500)
    monkeypatch.setattr(vector_parquet, "_ROW_GROUP_VALUES", 150)
    return dhbow.BoW(40, sparse_output=is_sparse, random_state=0).fit(clips)


@parametrize_layouts
def test_pandas_and_dask_read_one_row_per_clip(encoder, named_clips, tmp_path, is_sparse):
    path = tmp_path / "out.parquet"
    encoder.transform_to(named_clips, path)
    expected = csr_array(encoder.transform(named_clips))
    dask_frame = dd.read_parquet(path, split_row_groups=4)
    assert dask_frame.npartitions > 3
    for frame in (pd.read_parquet(path), dask_frame.compute()):
        assert frame["name"].tolist() == named_clips.names.tolist()
        assert list(map(tuple, frame["labels"])) == named_clips.label_sets
        assert frame["n_descriptors"].tolist() == named_clips.sizes.tolist()
        if is_sparse:
            np.testing.assert_array_equal(frame["feature_indices"].map(len), np.diff(expected.indptr))
            np.testing.assert_array_equal(np.concatenate(frame["feature_indices"].tolist()), expected.indices)
            np.testing.assert_array_equal(np.concatenate(frame["feature_values"].tolist()), expected.data, strict=True)
        else:
            np.testing.assert_array_equal(np.stack(frame["vector"].tolist()), expected.toarray(), strict=True)


@parametrize_layouts
@pytest.mark.parametrize("clip_slice", [slice(0), slice(1, 2), slice(None)])
def test_load_vectors_reads_parquet(encoder, named_clips, tmp_path, is_sparse, clip_slice):
    clips = named_clips[clip_slice]
    encoder.transform_to(clips, tmp_path / "out.parquet")
    vectors, names = dhbow.load_vectors(tmp_path / "out.parquet")
    assert issparse(vectors) == is_sparse
    assert names == clips.names.tolist()
    expected = csr_array(encoder.transform(clips)).toarray()
    np.testing.assert_array_equal(csr_array(vectors).toarray(), expected, strict=True)


@parametrize_layouts
def test_search_reads_parquet_of_the_same_model(encoder, named_clips, tmp_path):
    path = tmp_path / "out.parquet"
    encoder.transform_to(named_clips, path)
    query = named_clips.names[5]
    assert dhbow.search(encoder, path, query, top=99) == dhbow.search(encoder, named_clips, query, top=99)
    with pytest.raises(dhbow.InputError, match="encoded by another model"):
        dhbow.search(dhbow.BoW(40, random_state=1).fit(named_clips), path, query)


def test_parquet_replaces_only_its_own_files(clips, tmp_path):
    encoder = dhbow.BoW(4, random_state=0).fit(clips)
    path = tmp_path / "out.parquet"
    encoder.transform_to(clips, path)
    with pytest.raises(dhbow.OutputExistsError, match="`overwrite=True`"):
        encoder.transform_to(clips[:2], path)
    encoder.transform_to(clips[:2], path, overwrite=True)
    assert len(pd.read_parquet(path)) == 2

    pd.read_parquet(path).assign(score=1).to_parquet(tmp_path / "edited.parquet")
    pq.write_table(pq.read_table(path)[:1], tmp_path / "filtered.parquet")
    (tmp_path / "text.parquet").write_text("user data")
    for name, message in [
        ("edited.parquet", "not a dhbow"),
        ("filtered.parquet", "not a dhbow"),
        ("text.parquet", "not a Parquet file"),
    ]:
        content = (tmp_path / name).read_bytes()
        with pytest.raises(dhbow.OutputExistsError, match="never replaced"):
            encoder.transform_to(clips, tmp_path / name, overwrite=True)
        with pytest.raises(dhbow.StorageError, match=message):
            dhbow.load_vectors(tmp_path / name)
        assert (tmp_path / name).read_bytes() == content


@parametrize_layouts
def test_parquet_detects_a_corrupt_page(encoder, clips, tmp_path):
    path = tmp_path / "out.parquet"
    encoder.transform_to(clips, path)
    assert vector_parquet.verify_parquet_vectors(Location.from_path(path)) == []
    column = pq.read_metadata(path).row_group(2).column(3)
    content = bytearray(path.read_bytes())
    content[column.data_page_offset + column.total_compressed_size - 1] ^= 1
    path.write_bytes(content)
    with pytest.raises(dhbow.StorageError, match=r"out\.parquet .* is corrupt: .*checksum"):
        dhbow.load_vectors(path)
    (message,) = vector_parquet.verify_parquet_vectors(Location.from_path(path))
    assert message.startswith(f"Row group 2 of {path} is corrupt")


def test_parquet_rejects_a_name_that_is_not_unicode(clips, tmp_path):
    named_clips = dhbow.Collection.from_arrays([clips[0]], names=["caf\udce9.avi"])
    with pytest.raises(dhbow.InputError, match=r"caf\\udce9\.avi"):
        dhbow.BoW(4).fit(clips).transform_to(named_clips, tmp_path / "out.parquet")
    assert list(tmp_path.iterdir()) == []


def test_other_formats_do_not_import_the_parquet_library():
    script = "import sys, dhbow.encoders.output, dhbow.models.retrieval; print('pyarrow.parquet' in sys.modules)"
    assert run_process(sys.executable, "-c", script) == "False\n"
