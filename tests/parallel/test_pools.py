import threading
from itertools import count

import dask
import pytest

from dhbow.parallel import pools


@pytest.mark.parametrize(("cpu_fraction", "uses_other_threads"), [(1.0, False), (0.1, True)])
def test_run_short_calls_uses_threads_only_for_calls_that_wait(monkeypatch, cpu_fraction, uses_other_threads):
    monkeypatch.setattr(pools, "perf_counter", count().__next__)
    monkeypatch.setattr(pools, "thread_time", count(step=cpu_fraction).__next__)
    with dask.config.set(num_workers=2):
        results = pools.run_short_calls("test", lambda block: (block, threading.get_ident()), range(6))
    blocks, thread_ids = zip(*results, strict=True)
    assert blocks == tuple(range(6))
    assert (set(thread_ids) != {threading.get_ident()}) == uses_other_threads
