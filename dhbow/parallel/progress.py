"""Progress bars on standard error. The library shows none unless the caller enables them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

_BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left"
_DELAY_SECONDS = 1
_LINE_FORMAT = "{desc}: {percentage:.0f}%, {elapsed}, {remaining} left"
_LINE_INTERVAL_SECONDS = 30

_is_enabled = False


@contextmanager
def show_progress() -> Iterator[None]:
    """Show progress bars within a ``with`` block.

    Each stage that lasts longer than one second draws a bar on standard error, if that is a terminal. Otherwise,
    as in a job's log file, a stage writes a line every 30 seconds.

    Yields
    ------
    None
        The context manager has no value.

    See Also
    --------
    cluster : Run the work on a Dask cluster, which also has a dashboard.

    Examples
    --------
    >>> import numpy as np
    >>> import dhbow
    >>> rows = np.random.default_rng(0).random((100, 8), dtype=np.float32)
    >>> with dhbow.show_progress():
    ...     kmeans = dhbow.KMeans(4, random_state=0).fit(rows)
    """
    global _is_enabled
    was_enabled = _is_enabled
    _is_enabled = True
    try:
        yield
    finally:
        _is_enabled = was_enabled


class _ProgressLines(tqdm):
    """Writes a line instead of redrawing a bar, for a stream that is not a terminal."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None:  # tqdm passes an empty message to erase a bar
            self.fp.write(f"{self}\n")
        return False


def open_progress_bar(stage: str, total: int) -> tqdm:
    """Return a bar of `total` steps, which is drawn only inside `show_progress`."""
    is_disabled = not (_is_enabled and sys.stderr)
    options = {"desc": stage.replace("_", " "), "total": total, "disable": is_disabled, "leave": False}
    if is_disabled or sys.stderr.isatty():
        return tqdm(**options, delay=_DELAY_SECONDS, bar_format=_BAR_FORMAT)
    interval = _LINE_INTERVAL_SECONDS
    return _ProgressLines(**options, delay=interval, mininterval=interval, miniters=1, bar_format=_LINE_FORMAT)
