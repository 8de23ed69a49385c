import threading
from itertools import batched, islice

import pytest

from dhbow.parallel.streams import feed_consumers


def sum_pairs(items):
    return map(sum, batched(items, 2, strict=False))


def sum_all(items):
    yield sum(items)


def test_feed_consumers_yields_each_result_before_reading_further():
    read_items = []

    def iter_items():
        for item in range(1, 10):
            read_items.append(item)
            yield item % 3, item

    results = feed_consumers([sum_all, sum_pairs, lambda items: islice(items, 1)], iter_items())
    assert [(*result, len(read_items)) for result in results] == [(2, 2, 2), (1, 5, 4), (0, 18, 9), (1, 7, 9)]


@pytest.mark.parametrize("failure", ["consumer", "source", "caller"])
def test_feed_consumers_stops_its_threads(failure):
    def iter_items():
        yield from [(0, 1), (1, 1), (1, 0 if failure == "consumer" else 2)]
        raise ZeroDivisionError

    threads = set(threading.enumerate())
    results = feed_consumers([sum_all, lambda items: (1 / item for item in items)], iter_items())
    assert next(results) == (1, 1)
    if failure == "caller":
        results.close()
    else:
        with pytest.raises(ZeroDivisionError):
            list(results)
    assert set(threading.enumerate()) <= threads
