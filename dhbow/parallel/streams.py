"""Feeds one stream to several generator functions, none of which makes the others buffer their items."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from enum import Enum, auto
from queue import SimpleQueue

type StreamConsumer[Item, Result] = Callable[[Iterator[Item]], Iterable[Result]]


class _Signal(Enum):
    NEEDS_ITEM = auto()
    END = auto()


class _ConsumerThread[Item, Result]:
    """Runs a consumer, which pulls its items, as a coroutine to which the caller pushes them."""

    def __init__(self, consumer: StreamConsumer[Item, Result]) -> None:
        self._items: SimpleQueue[Item | _Signal] = SimpleQueue()
        self._results: SimpleQueue[Result | _Signal | BaseException] = SimpleQueue()
        self._is_finished = False
        self._thread = threading.Thread(target=self._run_consumer, args=(consumer,), name="dhbow", daemon=True)
        self._thread.start()

    def _iter_items(self) -> Iterator[Item]:
        item = self._items.get()
        while not isinstance(item, _Signal):
            yield item
            self._results.put(_Signal.NEEDS_ITEM)
            item = self._items.get()

    def _run_consumer(self, consumer: StreamConsumer[Item, Result]) -> None:
        try:
            for result in consumer(self._iter_items()):
                self._results.put(result)
        except BaseException as error:  # `send_item` raises it in the caller's thread
            self._results.put(error)
        self._results.put(_Signal.END)

    def send_item(self, item: Item | _Signal) -> Iterator[Result]:
        """Yield the results that the consumer produces until it needs another item or returns."""
        if self._is_finished:
            return
        self._items.put(item)
        result = self._results.get()
        while not isinstance(result, _Signal):
            if isinstance(result, BaseException):
                raise result
            yield result
            result = self._results.get()
        self._is_finished = result is _Signal.END

    def close(self) -> None:
        self._items.put(_Signal.END)
        self._thread.join()


def feed_consumers_in_steps[Item, Result](
    consumers: Sequence[StreamConsumer[Item, Result]], indexed_items: Iterable[tuple[int, Item]]
) -> Generator[tuple[int, Item | None, Iterator[Result]]]:
    """Pass each item to the consumer with its index. Yield that index, the item and the results that it causes.

    Each consumer's last step has the item None. The results of a step must be exhausted before the next is taken.
    """
    with ExitStack() as stack:
        threads = []
        for consumer in consumers:
            threads.append(_ConsumerThread(consumer))
            stack.callback(threads[-1].close)
        for index, item in indexed_items:
            yield index, item, threads[index].send_item(item)
        for index, thread in enumerate(threads):
            yield index, None, thread.send_item(_Signal.END)


def feed_consumers[Item, Result](
    consumers: Sequence[StreamConsumer[Item, Result]], indexed_items: Iterable[tuple[int, Item]]
) -> Generator[tuple[int, Result]]:
    """Pass each item to the consumer with its index, and yield each result with the index of its consumer.

    One consumer runs at a time, so the order of the results is deterministic.
    """
    with closing(feed_consumers_in_steps(consumers, indexed_items)) as steps:
        for index, _, results in steps:
            for result in results:
                yield index, result
