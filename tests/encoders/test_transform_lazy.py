"""`Encoder.transform_lazy` for composite encoders, after preprocessing steps, and on invalid input."""

import dask
import dask.array as da
import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline

import dhbow
from dhbow import VLAD, BoW, Collection, InputError, Joined, Mirrored, PerChannel
from dhbow.encoders import blocks
from dhbow.encoders.pipeline_utils import clone_with_seed, split_encoder
from tests.encoders.helpers import record_chunk_reads, set_block_size

MODELS = {
    "preprocessed": make_pipeline(dhbow.SignedRoot(), dhbow.DescriptorPCA(6), BoW(8, pyramid=True)),
    "joined": Joined([VLAD(2), BoW(8)]),
    "joined sparse": Joined([VLAD(2), BoW(8, sparse_output=True)]),
    "mirrored": Mirrored(make_pipeline(dhbow.UnitLength(), BoW(8, pyramid=True)), columns=np.arange(12)[::-1]),
    "per channel": PerChannel(VLAD(2), {"a": (0, 5), "b": (5, 12)}),
}


@pytest.fixture(scope="module")
def store(clips, tmp_path_factory):
    return clips.save(tmp_path_factory.mktemp("lazy") / "store", chunk_rows=500)


@pytest.mark.parametrize("model_name", MODELS)
def test_transform_lazy_reads_nothing_and_computes_transform(store, monkeypatch, model_name):
    set_block_size(monkeypatch, 300)
    monkeypatch.setattr(blocks, "_MAX_GROUP_CLIPS", 5)
    model = clone_with_seed(MODELS[model_name], 0).fit(store)
    expected = model.transform(store)
    preprocessors, encoder = split_encoder(model)

    chunk_reads = record_chunk_reads(monkeypatch)
    clips = store
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("A graph was computed.")):
        for preprocessor in preprocessors:
            clips = preprocessor.transform(clips)
        vectors = encoder.transform_lazy(clips)
    assert chunk_reads == []
    assert isinstance(vectors, da.Array)
    assert (vectors.shape, vectors.dtype) == (expected.shape, np.float32)
    actual = vectors.compute()
    assert chunk_reads
    assert type(actual) is type(expected)
    np.testing.assert_array_equal(csr_array(actual).toarray(), csr_array(expected).toarray(), strict=True)


@pytest.mark.parametrize("model_name", ["joined", "per channel"])
def test_transform_lazy_names_the_clip_of_a_non_finite_value(clips, model_name):
    encoder = clone_with_seed(MODELS[model_name], 0).fit(clips)
    rows = np.ones((9, 12), np.float32)
    rows[6, 3] = np.nan
    with pytest.raises(InputError, match=r"[Cc]lip 1 .*NaN.* row 2"):
        encoder.transform_lazy([rows[:4], rows[4:]])
    lazy_clips = Collection.from_dask_array(da.from_array(rows, 5), [0, 4, 9], names=["first", "second"])
    vectors = encoder.transform_lazy(lazy_clips)
    with pytest.raises(InputError, match=r"'second'"):
        vectors.compute()


def test_transform_lazy_rejects_mismatched_clips_at_once(clips):
    with pytest.raises(NotFittedError):
        BoW(4).transform_lazy(clips)
    encoder = BoW(4, pyramid=True).fit(clips)
    with pytest.raises(InputError, match="has width 5"):
        encoder.transform_lazy([np.ones((3, 5))])
    with pytest.raises(InputError, match="no positions"):
        encoder.transform_lazy(list(clips))
