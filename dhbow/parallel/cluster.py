"""Starts a Dask cluster on this machine, or connects to an existing one."""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from dhbow.errors import DhbowError, InputError
from dhbow.parallel.pools import shield_children_from_interrupt
from dhbow.parallel.scheduler import get_current_client
from dhbow.utils.validation import check_integer

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess

    from distributed import Client, LocalCluster

MAX_WORKERS = 1024

_MIN_WORKER_MEMORY_BYTES = 10**9
_RESCALE_INTERVAL_MILLISECONDS = 2000
_TLS_SCHEMES = ("tls", "wss")
_WORKER_PRELOADS = ("dhbow.parallel.tls", "dhbow.parallel.startup")
_WORKER_ENVIRONMENT_KEY = "distributed.nanny.pre-spawn-environ"
# With Dask's thresholds, malloc returns each chunk's memory to the system, which makes reading 2.5 times slower.
# With these, it reuses the memory of a block, which has up to 2^24 bytes. It still returns larger arrays, such as
# cached rows, because Dask counts freed memory that stays in the heap toward spilling.
_WORKER_ENVIRONMENT = {"MALLOC_TRIM_THRESHOLD_": 2**26, "MALLOC_MMAP_THRESHOLD_": 2**24 + 2**16}
_MONITORING_CONFIG = {
    # At Dask's intervals of 10 and 20 ms, these timers take about 4% of a core in each process.
    "distributed.worker.profile.interval": "100ms",
    "distributed.admin.tick.interval": "250ms",
    # By default, each connection keeps its last 1000 messages for debugging, with the codebooks in them.
    "distributed.admin.low-level-log-length": 10,
}
# The variables that Dask adds to those under `_WORKER_ENVIRONMENT_KEY`.
_IMPLICIT_WORKER_VARIABLES = ("PYTHONHASHSEED", "__DASK_PARENT_PID")


@contextmanager
def cluster(
    workers: int | None = None,
    scheduler: str | None = None,
    *,
    worker_memory: str | None = None,
    dashboard_address: str | int | None = None,
) -> Iterator[Client | None]:
    """Run the work of a ``with`` block on local worker processes or on an existing Dask cluster.

    With neither `workers` nor `scheduler`, the work runs on threads. The results are identical in all three cases.

    Parameters
    ----------
    workers : int, default=None
        Number of single-threaded worker processes to start on this machine, from 1 to 1024. They stop when the block
        ends.
    scheduler : str, default=None
        Address of a running Dask scheduler, such as ``"tls://head:8786"``. Cannot be combined with `workers`.
    worker_memory : str, default=None
        Memory limit of each local worker, such as ``"2GB"``; at least 1 GB. Requires `workers`. By default, the
        machine's memory is divided among the workers.
    dashboard_address : str or int, default=None
        Address of the local cluster's dashboard: ``"HOST:PORT"``, or a port on the loopback interface. Port 0 selects
        a free port. Requires `workers`. The default is ``"127.0.0.1:8787"``, or a free port if that one is in use.

    Yields
    ------
    distributed.Client or None
        The client, which is Dask's default client within the block, or None if the work runs on threads.

    Raises
    ------
    InputError
        If a parameter is invalid, both `workers` and `scheduler` are given, or `dashboard_address` is unavailable.
    DhbowError
        If the scheduler is unreachable.

    See Also
    --------
    show_progress : Show progress bars.

    Notes
    -----
    A local cluster listens only on the loopback interface, and accepts only this process: it uses TLS with temporary
    credentials, and its dashboard requires the token in ``client.dashboard_link``. `dashboard_address` can expose the
    dashboard on another interface, where it still requires the token. A script that starts a local cluster does not
    need an ``if __name__ == "__main__"`` guard.

    Examples
    --------
    >>> import dhbow
    >>> with dhbow.cluster(workers=1) as client:
    ...     print(len(client.nthreads()))
    1
    """
    _check_parameters(workers, scheduler, worker_memory, dashboard_address)
    if workers is not None:
        with (
            _start_local_cluster(workers, worker_memory, dashboard_address) as local_cluster,
            _connect(local_cluster) as client,
        ):
            yield client
    elif scheduler is not None:
        with _connect(scheduler) as client:
            yield client
    else:
        yield None


def _check_parameters(
    workers: int | None, scheduler: str | None, worker_memory: str | None, dashboard_address: str | int | None
) -> None:
    if workers is not None and scheduler is not None:
        raise InputError("`workers` and `scheduler` cannot be combined. Pass only one of them.")
    if workers is not None:
        check_integer(workers, "workers", maximum=MAX_WORKERS)
    if dashboard_address is not None and workers is None:
        hint = "Pass `workers` too." if scheduler is None else "An existing scheduler has its own dashboard."
        raise InputError(f"`dashboard_address` applies only to local workers. {hint}")
    if worker_memory is None:
        return
    if workers is None:
        raise InputError("`worker_memory` applies only to local workers. Pass `workers` too.")
    from dask.utils import parse_bytes

    with suppress(ValueError):
        if parse_bytes(worker_memory) >= _MIN_WORKER_MEMORY_BYTES:
            return
    raise InputError(f"`{worker_memory=}` must be a size of at least 1GB.")


@contextmanager
def _connect(scheduler: str | LocalCluster) -> Iterator[Client]:
    """Yield a client of `scheduler`. If the connection uses TLS, keep the workaround in `tls` until it has closed."""
    from distributed import Client
    from distributed.comm import parse_address

    from dhbow.parallel.tls import patch_tls_streams

    # Only the current client has the credentials of a local cluster that this process started.
    outer_client = get_current_client()
    security = outer_client.security if outer_client and outer_client.scheduler.address == scheduler else None
    try:
        client = Client(scheduler, security=security)
    except (OSError, ValueError, TypeError) as error:
        raise DhbowError(f"Cannot connect to the Dask scheduler at {scheduler}: {error}") from None
    with ExitStack() as patches, client:
        scheme, _ = parse_address(client.scheduler.address)
        if scheme in _TLS_SCHEMES:
            patches.enter_context(patch_tls_streams())
        yield client


@contextmanager
def _restore_environment(names: Iterable[str]) -> Iterator[None]:
    """Restore the environment variables `names` when the block ends."""
    previous_values = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _kill_process(process: BaseProcess) -> None:
    import psutil

    with suppress(psutil.NoSuchProcess):
        psutil.Process(process.pid).kill()


@contextmanager
def _use_loky_start_method() -> Iterator[None]:
    """Make Dask start workers with loky. Python's own start methods would run the user's script again in each."""
    import dask
    from joblib.externals.loky.backend.process import LokyProcess  # the import registers the start method

    with dask.config.set({"distributed.worker.multiprocessing-method": "loky"}), ExitStack() as patches:
        # Dask kills a worker that does not stop in time, but the method that loky's processes inherit for that fails.
        if "kill" not in vars(LokyProcess):
            LokyProcess.kill = _kill_process
            patches.callback(delattr, LokyProcess, "kill")
        yield


def _maintain_worker_count(local_cluster: LocalCluster, n_workers: int) -> None:
    """Rescale `local_cluster` to `n_workers` periodically, until it closes.

    Dask does not replace a worker that dies or times out during its startup. With no worker left, a job would hang.
    """
    from tornado.ioloop import PeriodicCallback

    callback = PeriodicCallback(lambda: local_cluster.scale(n_workers), _RESCALE_INTERVAL_MILLISECONDS)
    local_cluster.periodic_callbacks["dhbow-rescale"] = callback  # closing the cluster stops every entry
    local_cluster.loop.add_callback(callback.start)


@contextmanager
def _start_local_cluster(
    n_workers: int, worker_memory: str | None, dashboard_address: str | int | None
) -> Iterator[LocalCluster]:
    import dask
    from distributed import LocalCluster, Security

    from dhbow.parallel.dashboard import bind_dashboard_address, protect_dashboard
    from dhbow.parallel.tls import patch_tls_streams

    environment = dask.config.get(_WORKER_ENVIRONMENT_KEY) | _WORKER_ENVIRONMENT
    with (
        # Dask also sets the workers' variables in this process.
        _restore_environment([*environment, *_IMPLICIT_WORKER_VARIABLES]),
        dask.config.set({_WORKER_ENVIRONMENT_KEY: environment, "distributed.worker.http.routes": []}),
        dask.config.set(_MONITORING_CONFIG),
        _use_loky_start_method(),
        patch_tls_streams(),
        ExitStack() as stack,
    ):
        listener = None if dashboard_address is None else stack.enter_context(bind_dashboard_address(dashboard_address))
        with warnings.catch_warnings(), shield_children_from_interrupt():
            warnings.filterwarnings("ignore", "Port 8787 is already in use")  # Dask then selects a free port
            local_cluster = LocalCluster(
                n_workers=n_workers,
                threads_per_worker=1,
                memory_limit=worker_memory or "auto",
                preload=list(_WORKER_PRELOADS),
                host="127.0.0.1",
                protocol="tls://",
                security=Security.temporary(),
                # Dask serves its address before the token is required, so it never gets the user's.
                dashboard_address="127.0.0.1:8787" if listener is None else "127.0.0.1:0",
                # A failed task is reported once, by the caller that receives its error.
                silence_logs=logging.CRITICAL,
            )
            # This precedes the delivery of a pending signal, so that an interrupt also closes the cluster.
            stack.enter_context(local_cluster)
        dashboard_link = protect_dashboard(local_cluster.scheduler, listener)
        stack.enter_context(dask.config.set({"distributed.dashboard.link": dashboard_link}))
        _maintain_worker_count(local_cluster, n_workers)
        yield local_cluster
