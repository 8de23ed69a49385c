"""`dhbow.cluster`, and the library's behavior on a cluster."""

import gc
import inspect
import multiprocessing
import os
import signal
import socket
import sys
import textwrap
import time
from urllib.error import HTTPError
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import dask
import numpy as np
import psutil
import pytest
from distributed import LocalCluster, Security, rpc
from distributed.utils import get_mp_context
from sklearn.pipeline import make_pipeline
from tornado.iostream import IOStream, SSLIOStream

import dhbow
from dhbow.codebooks.kmeans import estimator
from dhbow.parallel.cluster import _maintain_worker_count, _use_loky_start_method
from dhbow.parallel.map_reduce import reduce_blocks, run_blocks
from tests.support.processes import run_process, wait_until

BLOCK_GROUPS = [list("abcdefghi"), ["j"], list("k" * 17)]
IN_PROCESS_TCP_OPTIONS = {
    "processes": False,
    "protocol": "tcp://",
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "threads_per_worker": 1,
}


def run_script(directory, script):
    """Run `script` in its own process, so that a deadlock becomes a timeout."""
    (directory / "script.py").write_text(textwrap.dedent(script))
    return run_process(sys.executable, directory / "script.py", timeout=300)


def is_tls_patched():
    return SSLIOStream.close_fd is not IOStream.close_fd


@pytest.fixture
def unreachable_address():
    with socket.socket() as endpoint:
        endpoint.bind(("127.0.0.1", 0))  # the socket never listens, so connections fail
        yield f"tcp://127.0.0.1:{endpoint.getsockname()[1]}"


def compute_all_outputs(videos, clips, directory):
    """Run every type of parallel stage, and return the outputs by name."""
    # The k-means sample is smaller than the data, so the streaming refinement runs too.
    encoder = dhbow.HBoW(16, 2, pyramid=True, max_rows=None, kmeans=dhbow.KMeans(sample_size=9000), random_state=0)
    model = dhbow.train(clips, encoder)
    dhbow.save_model(model, directory / "model")
    model[0].transform_to(clips, directory / "vectors")

    trees = dhbow.Joined([dhbow.FastHBoW(200, 2, branching=8), dhbow.FastBoW(6, branching=None, max_rows=9000)])
    for tree in trees.encoders:
        tree.set_params(sparse_output=True, random_state=0)
    trees.fit(clips).transform_to(clips, directory / "sparse")
    dhbow.save_model(trees, directory / "trees")

    fisher = make_pipeline(dhbow.DescriptorPCA(8), dhbow.FisherVector(4, pyramid=True, random_state=0))
    vlad = make_pipeline(dhbow.SignedRoot(), dhbow.VLAD(4, random_state=0))
    lloyd = dhbow.KMeans(8, refine="lloyd", max_iter=2, random_state=0)
    outputs = {path: (directory / path).read_bytes() for path in ("model", "vectors/c/0/0", "trees", "sparse/data/c/0")}
    return outputs | {
        "fisher": dhbow.PerChannel(fisher, {"a": (0, 200), "b": (200, 260)}).fit_transform(clips).tobytes(),
        "vlad": vlad.fit_transform(clips).tobytes(),
        "lloyd": lloyd.fit(clips).cluster_centers_.tobytes(),
        "extract": dhbow.extract(videos, directory / "store").hashes,
        "reduction": reduce_blocks("test", str.upper, BLOCK_GROUPS, lambda texts: f"({''.join(texts)})", str.swapcase),
    }


def test_outputs_are_independent_of_workers_and_chunk_size(rng, videos, tmp_path):
    sizes = [0, 40_000, 3, *rng.integers(1000, 5000, 15)]
    clips = dhbow.Collection.from_arrays(
        [rng.gamma(0.5, size=(size, 260)).astype(np.float32) for size in sizes],
        positions=[rng.random((size, 3)) for size in sizes],
        labels=np.arange(len(sizes)) % 3,
    )
    with dask.config.set(scheduler="sync"):
        expected = compute_all_outputs(videos, clips, tmp_path / "memory")
    assert expected["reduction"] == ["((abcdefgh)i)", "j", "((kkkkkkkk)(kkkkkkkk)k)"]
    for workers, chunk_rows in [(None, 333), (1, 50_000), (2, None)]:
        with dhbow.cluster(workers):
            stored_clips = clips.save(tmp_path / f"{workers}.zarr", chunk_rows=chunk_rows)
            assert compute_all_outputs(videos, stored_clips, tmp_path / f"{workers}") == expected
            if workers == 2:
                assert compute_all_outputs(videos, clips, tmp_path / "memory on a cluster") == expected


def test_local_cluster_runs_tasks_and_listens_only_on_loopback():
    previous_environment = dict(os.environ)
    with dhbow.cluster(workers=2) as client:
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        connections = [connection for process in processes for connection in process.net_connections()]
        listening_ips = [connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN]
        assert len(listening_ips) >= 6
        assert set(listening_ips) == {"127.0.0.1"}
        assert set(client.run(os.getenv, "MALLOC_TRIM_THRESHOLD_").values()) == {str(2**26)}
        assert set(client.run(gc.get_threshold).values()) != {gc.get_threshold()}
        assert all(client.run(lambda: "close_fd" in vars(SSLIOStream)).values())
        assert os.getpid() not in run_blocks("test", lambda _: os.getpid(), range(4))
        assert run_blocks("test", lambda _: os.getpid(), range(2), in_process=True) == [os.getpid()] * 2
    assert dict(os.environ) == previous_environment


def test_import_and_cluster_leave_global_state_unchanged(tmp_path):
    script = """
        import copy, gc, os
        # Importing these libraries sets environment variables and Dask's defaults.
        import dask.array, dask_ml.wrappers, distributed.dashboard.scheduler, sklearn
        from tornado.iostream import SSLIOStream

        def get_global_state():
            return {
                **{f"os.environ[{name}]": value for name, value in os.environ.items()},
                **{f"dask.config[{key}]": copy.deepcopy(value) for key, value in dask.config.config.items()},
                "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), list(gc.callbacks)),
                "close_fd": SSLIOStream.close_fd,
            }

        def assert_unchanged(expected):
            actual = get_global_state()
            changed_keys = [key for key in actual | expected if actual.get(key) != expected.get(key)]
            assert not changed_keys, changed_keys

        initial_state = get_global_state()
        import dhbow, dhbow.cli.main, dhbow.parallel.tls
        for name in dhbow.__all__:
            getattr(dhbow, name)
        assert_unchanged(initial_state)
        with dhbow.cluster(1):
            assert get_global_state() != initial_state
            dhbow.parallel.map_reduce.run_blocks("test", abs, range(2))
        assert_unchanged(initial_state)
    """
    assert run_script(tmp_path, script) == ""


def test_tls_patch_lasts_until_the_outermost_block_ends():
    with dhbow.cluster(workers=1) as client:
        with dhbow.cluster(scheduler=client.scheduler.address):
            assert is_tls_patched()
        assert is_tls_patched()
    assert not is_tls_patched()


def test_tls_patch_is_applied_only_for_tls_schedulers():
    with (
        LocalCluster(n_workers=0, **IN_PROCESS_TCP_OPTIONS) as tcp_cluster,
        dhbow.cluster(scheduler=tcp_cluster.scheduler_address),
    ):
        assert not is_tls_patched()
    security = Security.temporary()
    options = IN_PROCESS_TCP_OPTIONS | {"protocol": "tls://", "security": security}
    with LocalCluster(n_workers=0, **options) as tls_cluster, tls_cluster.get_client():
        with dhbow.cluster(scheduler=tls_cluster.scheduler_address):
            assert is_tls_patched()
        assert not is_tls_patched()


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"workers": 0}, "`workers=0` must be an integer >= 1 and <= 1024"),
        ({"workers": 10**9}, "`workers=1000000000` must be"),
        ({"workers": 1.5}, "`workers=1.5` must be"),
        ({"worker_memory": "2GB"}, "`worker_memory` applies only to local workers"),
        ({"workers": 1, "worker_memory": "2MB"}, "`worker_memory='2MB'` must be a size of at least 1GB"),
        ({"workers": 1, "worker_memory": "much"}, "`worker_memory='much'` must be a size"),
    ],
)
def test_cluster_rejects_invalid_parameters(params, message):
    with pytest.raises(dhbow.InputError, match=message), dhbow.cluster(**params):
        pass


def test_cluster_rejects_workers_with_scheduler(unreachable_address):
    with pytest.raises(dhbow.InputError, match="cannot be combined"), dhbow.cluster(1, unreachable_address):
        pass


def test_cluster_reports_an_unreachable_scheduler(unreachable_address):
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "200ms"}),
        pytest.raises(dhbow.DhbowError, match=f"Cannot connect to the Dask scheduler at {unreachable_address}"),
        dhbow.cluster(scheduler=unreachable_address),
    ):
        pass


def test_loky_start_method_is_registered_and_scoped():
    key = "distributed.worker.multiprocessing-method"
    previous_method = dask.config.get(key)
    with _use_loky_start_method():
        assert get_mp_context() is multiprocessing.get_context("loky")
    assert dask.config.get(key) == previous_method


def test_loky_process_can_be_killed():
    with _use_loky_start_method():
        process = get_mp_context().Process(target=time.sleep, args=(600,))
        process.start()
        process.kill()
        process.join()
    assert process.exitcode == -signal.SIGKILL


def test_script_without_main_guard_runs_once(tmp_path):
    script = """
        import dhbow
        print("top")
        with dhbow.cluster(1) as client:
            print(client.submit(abs, -3).result())
    """
    assert run_script(tmp_path, script) == "top\n3\n"


def test_maintain_worker_count_rescales_until_the_cluster_closes():
    with LocalCluster(n_workers=0, **IN_PROCESS_TCP_OPTIONS) as local_cluster:
        previous_names = set(local_cluster.periodic_callbacks)
        _maintain_worker_count(local_cluster, 1)
        (name,) = local_cluster.periodic_callbacks.keys() - previous_names
        callback = local_cluster.periodic_callbacks[name]
        wait_until(lambda: len(local_cluster.scheduler.workers) == 1, timeout=30)
        assert callback.is_running()
    assert not callback.is_running()


async def request_identity(address, security):
    connection_args = security.get_connection_args("client") if security else {}
    async with rpc(address, timeout=1, connection_args=connection_args) as server:
        return await server.identity()


def test_local_cluster_accepts_only_its_client():
    with dhbow.cluster(workers=1) as client:
        for address in (client.scheduler.address, *client.nthreads()):
            host_and_port = address.partition("://")[2]
            for scheme, security in (("tcp", None), ("tls", Security.temporary())):
                with pytest.raises(OSError):
                    client.sync(request_identity, f"{scheme}://{host_and_port}", security)
        assert client.sync(request_identity, client.scheduler.address, client.security)["type"] == "Scheduler"

        dashboard_url, _, query = client.dashboard_link.partition("/status")
        (worker_port,) = client.run(lambda dask_worker: dask_worker.http_server.port).values()
        dashboard_paths = ("/status", "/status?token=guess", "/info/main/logs.html", "/sitemap.json")
        protected_urls = [*(dashboard_url + path for path in dashboard_paths), f"http://127.0.0.1:{worker_port}/health"]
        opener = build_opener(ProxyHandler({}), HTTPCookieProcessor())
        for url in protected_urls:
            with pytest.raises(HTTPError):
                opener.open(url)
        assert b"Dask" in opener.open(f"{dashboard_url}/status{query}").read()
        assert opener.open(f"{dashboard_url}/info/main/logs.html").status == 200


def test_kmeans_predict_runs_under_map_blocks_on_a_cluster(tmp_path):
    script = """
        import dask.array as da, dask_ml, numpy as np, dhbow
        rows = np.random.default_rng(0).random((150_000, 128), np.float32)
        with dhbow.cluster(1):
            kmeans = dhbow.KMeans(4, refine=None, random_state=0).fit(rows)
            labels = da.from_array(rows[:1000], (500, -1)).map_blocks(kmeans.predict, drop_axis=1, dtype=np.int32)
            print("equal:", np.array_equal(labels.compute(), kmeans.labels_[:1000]))
    """
    assert "equal: True" in run_script(tmp_path, script)


def test_kmeans_introspection_starts_no_pass_over_the_data(rng, monkeypatch):
    kmeans = dhbow.KMeans(50, random_state=0).fit(rng.random((20_000, 16)))
    with monkeypatch.context() as patch:
        for name in ("labels_", "inertia_"):
            patch.setitem(estimator._LAZY_ATTRIBUTES, name, lambda *_: pytest.fail("A pass over the data started."))
        assert "cluster_centers_" in dict(inspect.getmembers(kmeans))
        assert "KMeans" in kmeans._repr_mimebundle_()["text/html"]
    assert len(kmeans.labels_) == 20_000
    assert kmeans.inertia_ > 0


def test_adaptive_cluster_starts_from_zero_workers(tmp_path):
    script = f"""
        import numpy as np, dhbow
        from distributed import Client, LocalCluster
        clips = dhbow.Collection.from_arrays([np.eye(3)] * 4).save("{tmp_path}/store")
        options = dict(processes=False, protocol="tcp://", host="127.0.0.1", dashboard_address="127.0.0.1:0")
        with LocalCluster(n_workers=0, threads_per_worker=1, **options) as cluster, Client(cluster):
            cluster.adapt(minimum=0, maximum=1, interval="100ms")
            print("shape:", dhbow.BoW(2).fit_transform(clips).shape)
    """
    assert "shape: (4, 2)" in run_script(tmp_path, script)
