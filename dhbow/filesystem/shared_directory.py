"""A directory that a cluster's workers use directly if they can, and that only the client uses otherwise."""

import logging
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from dhbow.errors import FileSystemError
from dhbow.filesystem.location import Location
from dhbow.filesystem.transactions import WORKER_PROBE
from dhbow.parallel.map_reduce import run_blocks
from dhbow.parallel.scheduler import is_in_process

PROBE_NAMES = (WORKER_PROBE, f".{WORKER_PROBE}.dhbow-partial")  # the probe, and its `Location.staged`

log = logging.getLogger("dhbow")


class WorkerAccessError(Exception):
    """A task cannot use the client's directory."""


def _call_with_access[**Params, Result](
    probe: Location, token: bytes, function: Callable[Params, Result], *args: Params.args, **kwargs: Params.kwargs
) -> Result:
    try:
        if probe.read() == token:
            return function(*args, **kwargs)
    except FileSystemError as error:  # such as a read-only mount
        raise WorkerAccessError(str(error)) from error
    raise WorkerAccessError(f"{probe.parent} is not the client's directory.")


class SharedDirectory:
    """A runner of tasks that use a directory. Once a worker has failed to access it, they run in this process.

    Each task reads back a token first. A single check before the job would miss a worker that joins later, and that
    worker would write to a local directory of the same name.
    """

    def __init__(self, location: Location, uses_workers: bool) -> None:
        self.location = location
        self.uses_workers = uses_workers
        self.has_access_failed = False
        self._probe = location / WORKER_PROBE
        self._token = uuid.uuid4().bytes

    def guard_task[**Params, Result](self, function: Callable[Params, Result]) -> Callable[Params, Result]:
        """Return a function that calls `function`, or raises WorkerAccessError if it cannot access the directory."""
        return partial(_call_with_access, self._probe, self._token, function) if self.uses_workers else function

    @contextmanager
    def catch_access_error(self) -> Iterator[None]:
        """End the block and stop using the workers if a guarded task cannot access the directory."""
        try:
            yield
        except WorkerAccessError as error:
            self.uses_workers = False
            self.has_access_failed = True
            log.info("A worker cannot use %s, so this process writes the files itself. Cause: %s", self.location, error)

    def run_blocks[Block, Result](
        self, stage: str, function: Callable[[Block], Result], blocks: Sequence[Block]
    ) -> list[Result]:
        """Return `function(block)` for each block. `function` may be called twice for a block."""
        if self.uses_workers:
            with self.catch_access_error():
                return run_blocks(stage, self.guard_task(function), blocks)
        return run_blocks(stage, function, blocks, in_process=True)


@contextmanager
def share_directory(location: Location, in_process: bool) -> Iterator[SharedDirectory]:
    """Offer `location` to the current cluster's workers within the block, unless the job runs `in_process`."""
    directory = SharedDirectory(location, uses_workers=not is_in_process(in_process))
    if not directory.uses_workers:
        yield directory
        return
    probe = directory._probe
    probe.write(directory._token, staged=probe.staged)
    try:
        yield directory
    finally:
        with suppress(OSError):  # the output's cleanup removes the probe too
            probe.remove_file()
