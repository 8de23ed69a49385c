"""A fit reads its source a bounded number of times, and the cache that allows this does not change the result."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
from dask.utils import key_split
from distributed import Client, LocalCluster, get_task_stream
from sklearn.pipeline import make_pipeline

import dhbow
from dhbow.codebooks import residual_chain, row_cache
from dhbow.codebooks.flat import Codebook
from dhbow.codebooks.in_memory_samples import run_on_sample
from dhbow.codebooks.kmeans import streaming
from dhbow.codebooks.training_data import TrainingData
from dhbow.data.lazy_rows import LazyRows
from dhbow.filesystem.zarr_arrays import ChunkedArray
from dhbow.parallel import cache_memory
from dhbow.parallel.cache_memory import reserve_cache_memory
from dhbow.parallel.scheduler import get_thread_count, is_on_worker
from dhbow.persistence.serialization import serialize_value
from tests.support.processes import wait_until

N_ROWS = 24_000
N_DIMS = 6
N_CHUNKS = 120

# Dask copies the arguments of a graph, so a task can update only a global.
computed_chunks = Counter()


def make_hbow(n_levels=3):
    return dhbow.HBoW(4, n_levels, kmeans=dhbow.KMeans(sample_size=500, max_iter=2), random_state=0)


# Each value is a model, and the maximum number of passes that fitting it may make.
MODELS = {
    "hbow": (make_hbow(), 1),
    "pca and hbow": (make_pipeline(dhbow.DescriptorPCA(3), make_hbow()), 2),
    "vlad": (dhbow.VLAD(4, kmeans=dhbow.KMeans(sample_size=500, max_iter=2), random_state=0), 1),
    "channels": (dhbow.PerChannel(make_pipeline(dhbow.DescriptorPCA(2), make_hbow()), {"a": (0, 3), "b": (3, 6)}), 2),
}


@pytest.fixture(scope="module")
def rows():
    return np.random.default_rng(0).random((N_ROWS, N_DIMS), np.float32)


@pytest.fixture(scope="module")
def store(rows, tmp_path_factory):
    clips = dhbow.Collection.from_arrays(np.split(rows, 4), labels=list("abab"))
    return clips.save(tmp_path_factory.mktemp("cache") / "store", chunk_rows=N_ROWS // N_CHUNKS)


@pytest.fixture(scope="module")
def local_cluster():
    """Return a cluster whose workers are threads of this process, so that they see the tests' patches."""
    options = {"processes": False, "protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, memory_limit=0, **options) as cluster:
        yield cluster


@pytest.fixture
def client(local_cluster):
    with Client(local_cluster) as client:
        yield client


@pytest.fixture
def read_chunks(monkeypatch):
    """Return a list that receives the index of each chunk of descriptors that is read."""
    indices = []
    read_chunk = ChunkedArray.read_chunk

    def record_and_read(array, index):
        if array.shape[1:] == (N_DIMS,):
            indices.append(index)
        return read_chunk(array, index)

    monkeypatch.setattr(ChunkedArray, "read_chunk", record_and_read)
    return indices


def count_passes(read_chunks):
    # The tasks on both sides of a boundary read its chunk, which adds a small fraction of a pass.
    return round(len(read_chunks) / N_CHUNKS)


@pytest.mark.parametrize("uses_cluster", [False, True])
@pytest.mark.parametrize("model_name", MODELS)
def test_fit_reads_store_once_per_step(rows, store, read_chunks, request, model_name, uses_cluster):
    model, max_passes = MODELS[model_name]
    expected = model.fit(np.split(rows, 4)).transform([rows])
    if uses_cluster:
        request.getfixturevalue("client")
    model.fit(store)
    assert 1 <= count_passes(read_chunks) <= max_passes
    np.testing.assert_array_equal(model.transform([rows]), expected)


def test_fit_without_cache_memory_gives_the_same_codebooks(store, read_chunks, client, monkeypatch):
    expected = make_hbow().fit(store).codebooks_
    monkeypatch.setattr(cache_memory, "_DEFAULT_WORKER_LIMIT_BYTES", 10**9)
    np.testing.assert_array_equal(make_hbow().fit(store).codebooks_, expected)
    assert count_passes(read_chunks) > 6


def test_tree_task_fetches_large_cache_in_chunks(rows, store, read_chunks, client, monkeypatch):
    monkeypatch.setattr(row_cache, "_MAX_DEPENDENCY_BYTES", 0)
    encoder = dhbow.TreeBoW(4, random_state=0)
    assert serialize_value(encoder.fit(store).trees_) == serialize_value(encoder.fit([rows]).trees_)
    assert count_passes(read_chunks) == 1


def test_streaming_tasks_are_named_for_their_level(store, client):
    with get_task_stream(client) as task_stream:
        make_hbow(2).fit(store)
    names = {key_split(record["key"]) for record in task_stream.data}
    assert {name for name in names if name.endswith("fit")} == {"level_1_stream_fit", "level_2_stream_fit"}


def describe_process(*_):
    return is_on_worker(), get_thread_count()


@pytest.mark.parametrize(("cpu_count", "expected_thread_count"), [(1, 1), (8, 2)])
def test_sample_fit_uses_the_threads_of_its_hosts_workers(store, client, monkeypatch, cpu_count, expected_thread_count):
    monkeypatch.setattr("dask.system.CPU_COUNT", cpu_count)
    sample = TrainingData.from_rows(store.get_rows())
    assert run_on_sample("test", describe_process, sample) == (True, expected_thread_count)
    assert client.gather(client.map(describe_process, range(8))) == [(True, 1)] * 8


def test_concurrent_streams_give_the_same_chain_on_threads_and_on_a_cluster(store, request, monkeypatch):
    monkeypatch.setattr(residual_chain, "_MAX_POOL_VALUES", 0)
    monkeypatch.setattr(streaming, "get_block_size", lambda _: 64)
    monkeypatch.setattr("dhbow.codebooks.kmeans.statistics.get_block_size", lambda _: 2048)
    encoder = dhbow.HBoW(4, 2, max_rows=5400, kmeans=dhbow.KMeans(sample_size=3000, max_iter=2), random_state=0)
    expected = encoder.fit(store).codebooks_
    request.getfixturevalue("client")
    np.testing.assert_array_equal(encoder.fit(store).codebooks_, expected)


def test_cache_is_loaded_again_after_all_workers_are_lost(rows, store, client):
    with row_cache.cache_rows("test", store.get_rows()) as cached_rows:
        assert [len(keys) > 0 for keys in client.has_what().values()] == [True, True]
        client.cluster.scale(0)
        wait_until(lambda: not client.nthreads() and not client.cluster.workers, timeout=60)
        client.cluster.scale(2)
        wait_until(lambda: sum(map(len, client.has_what().values())) >= 4, timeout=60)
        np.testing.assert_array_equal(cached_rows.read(), rows)


def record_chunk(chunk, block_id=None):
    computed_chunks[block_id] += 1
    return chunk


def make_recording_array(rows, chunk_rows):
    computed_chunks.clear()
    return da.from_array(rows, (chunk_rows, -1)).map_blocks(record_chunk, meta=rows[:0])


def test_hbow_computes_each_chunk_of_dask_array_once(rows, client):
    clips = dhbow.Collection.from_dask_array(make_recording_array(rows, 9000), [0, N_ROWS])
    np.testing.assert_array_equal(make_hbow().fit(clips).codebooks_, make_hbow().fit([rows]).codebooks_)
    assert list(computed_chunks.values()) == [1, 1, 1]


def test_kmeans_computes_each_large_chunk_of_dask_array_twice(rng):
    rows = rng.random((400_000, 2), np.float32)
    kmeans = dhbow.KMeans(8, max_iter=2, random_state=0)
    expected = kmeans.fit(rows).cluster_centers_
    np.testing.assert_array_equal(kmeans.fit(make_recording_array(rows, 200_000)).cluster_centers_, expected)
    assert list(computed_chunks.values()) == [2, 2]


def test_partition_rows_gives_slices_to_every_thread(store, monkeypatch):
    monkeypatch.setattr(row_cache, "get_thread_count", lambda: 20)
    row_slices = row_cache.partition_rows(store.get_rows())
    assert [row_slice.stop - row_slice.start for row_slice in row_slices] == [N_ROWS // 40] * 40


@pytest.mark.parametrize("n_finished_steps", [1, 3, 4])
def test_resumed_fit_reads_only_for_unfinished_levels(store, read_chunks, tmp_path, monkeypatch, n_finished_steps):
    monkeypatch.setattr(residual_chain, "_MAX_POOL_VALUES", 0)
    monkeypatch.setattr("dhbow.models.training.fit_classifier", lambda *_: None)
    # The first levels' codes come from streaming, and from a sample that is too large to be deduplicated.
    kmeans = dhbow.KMeans(sample_size=6000, max_iter=2)
    model = make_pipeline(dhbow.DescriptorPCA(3), dhbow.HBoW(4, 3, max_rows=8000, kmeans=kmeans, random_state=0))
    with pytest.raises(KeyboardInterrupt), dhbow.resumable(tmp_path):
        expected = dhbow.train(store, model)["encoder"]
        raise KeyboardInterrupt
    checkpoints = sorted(tmp_path.glob("*.step"))
    assert len(checkpoints) == 4  # the PCA and three levels
    for path in checkpoints[n_finished_steps:]:
        path.unlink()
    read_chunks.clear()
    with dhbow.resumable(tmp_path):
        assert serialize_value(dhbow.train(store, model)["encoder"]) == serialize_value(expected)
    assert count_passes(read_chunks) == (0 if n_finished_steps == 4 else 1)


def record_level_samples(level_sizes, max_rows):
    """Return the indices of the rows that each level of a chain is trained on."""
    samples = []

    def record_sample(residuals, n_words, seed, stage, codes_out):
        samples.append(set(residuals.all_rows.rows.read()[:, 0]))
        return np.zeros((n_words, 1))

    rows = LazyRows.from_array(np.arange(N_ROWS, dtype=float)[:, None])
    residual_chain.train_residual_chain(rows, level_sizes, max_rows, 1 / 3, 0, record_sample, Codebook)
    return samples


def test_chain_reduces_large_pool_to_first_sample(monkeypatch):
    first_sample, independent_sample = record_level_samples([2, 2], [2048, 2048])
    assert first_sample != independent_sample
    monkeypatch.setattr(residual_chain, "_MAX_POOL_VALUES", 0)
    assert record_level_samples([2, 2], [2048, 2048]) == [first_sample, first_sample]

    samples = record_level_samples([2, 1, 4], [2048, 1024, 4096])
    assert list(map(len, samples)) == [2048, 1024, 4096]
    assert samples[1] < samples[0]


@pytest.mark.parametrize(
    ("kmeans_params", "max_rows", "n_searched_rows"),
    [
        ({"sample_size": 3000}, 8000, 0),
        ({"sample_size": 500}, 8000, 500),  # a deduplicated sample has no labels
        ({"sample_size": 3000}, None, 8000),
        ({"sample_size": 3000, "learning_rate": "paper"}, 8000, 8000),
        ({"sample_size": 3000, "refine": None}, 8000, 8000),
    ],
)
def test_chain_takes_codes_of_reused_sample_from_kmeans(rows, monkeypatch, kmeans_params, max_rows, n_searched_rows):
    missing_counts = []
    level_codes = []
    complete_codes = residual_chain._complete_codes

    def record_and_complete(stage, codebooks, rows, codes):
        missing_counts.append(np.count_nonzero(codes < 0))
        codes = complete_codes(stage, codebooks, rows, codes)
        level_codes.append((codes[:, 0], codebooks[0].assign(rows.read())))
        return codes

    monkeypatch.setattr(residual_chain, "_MAX_POOL_VALUES", 0)
    monkeypatch.setattr(residual_chain, "_complete_codes", record_and_complete)
    monkeypatch.setattr(streaming, "get_block_size", lambda _: 128)
    dhbow.HBoW(4, 2, max_rows=max_rows, kmeans=dhbow.KMeans(**kmeans_params), random_state=0).fit([rows])
    assert missing_counts == [n_searched_rows]
    ((codes, nearest_words),) = level_codes
    assert np.mean(codes == nearest_words) > 0.9


@pytest.mark.parametrize("max_rows", [None, 100])
def test_chain_keeps_independent_samples_if_unlimited_or_small(monkeypatch, max_rows):
    expected = record_level_samples([2, 2], [max_rows] * 2)
    monkeypatch.setattr(residual_chain, "_MAX_POOL_VALUES", 0)
    assert record_level_samples([2, 2], [max_rows] * 2) == expected


def test_reserve_cache_memory_waits_for_other_threads_only():
    n_bytes = cache_memory._MIN_PROCESS_CAPACITY_BYTES
    is_released = threading.Event()

    def reserve_on_other_thread():
        with reserve_cache_memory(n_bytes, None) as is_reserved:
            return is_reserved, is_released.is_set()

    with ThreadPoolExecutor(1) as pool:
        with reserve_cache_memory(n_bytes, None) as is_reserved:
            future = pool.submit(reserve_on_other_thread)
            with reserve_cache_memory(n_bytes, None) as is_nested_reserved:
                assert (is_reserved, is_nested_reserved) == (True, False)
            with reserve_cache_memory(2**40, None) as is_oversized_reserved:
                assert not is_oversized_reserved
            is_released.set()
        assert future.result() == (True, True)
