"""Clip hashes, collection checksums and cache keys.

Clip hashes and checksums are stored in users' files, so their definitions must never change.
"""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from importlib.metadata import version
from itertools import accumulate

import numpy as np

from dhbow.data.schema import ArrayName, ClipInfo, Span

_HASH_LENGTH = 32  # hexadecimal digits
_EMPTY_DIGEST = sha256().digest()


def _combine_digests(descriptor_digest: bytes, position_digest: bytes) -> str:
    return sha256(descriptor_digest + position_digest).hexdigest()[:_HASH_LENGTH]


class ClipHasher:
    """An incremental hasher of one clip, or of several consecutive clips.

    A clip's hash is the first 32 hexadecimal digits of SHA-256(SHA-256(descriptors) + SHA-256(positions)), with each
    array as little-endian bytes in C order.
    """

    def __init__(self) -> None:
        self._states = {"descriptors": sha256(), "positions": sha256()}

    def update(self, array_name: ArrayName, rows: np.ndarray, clip_stops: Iterable[int] = ()) -> list[bytes]:
        """Add the next `rows` of one array, and return its digest for each clip that ends in them.

        A clip ends at each of the ascending row indices `clip_stops`. The remaining rows belong to the current clip.
        """
        content = np.ascontiguousarray(rows, rows.dtype.newbyteorder("<")).ravel().view(np.uint8).data
        row_bytes = rows.shape[1] * rows.itemsize
        state = self._states[array_name]
        digests = []
        byte_start = 0
        for row_stop in clip_stops:
            byte_stop = row_stop * row_bytes
            state.update(content[byte_start:byte_stop])
            digests.append(state.digest())
            state = sha256()
            byte_start = byte_stop
        state.update(content[byte_start:])
        self._states[array_name] = state
        return digests

    def get_hash(self) -> str:
        """Return the hash of the current clip."""
        return _combine_digests(self._states["descriptors"].digest(), self._states["positions"].digest())


def compute_clip_hashes(sizes: np.ndarray, blocks: Mapping[ArrayName, Iterable[np.ndarray]]) -> list[str]:
    """Return the hashes of clips with `sizes` rows each, whose rows are concatenated in each array's `blocks`."""
    clip_stops = list(accumulate(sizes.tolist()))
    hasher = ClipHasher()
    digests = {"descriptors": [_EMPTY_DIGEST] * len(sizes), "positions": [_EMPTY_DIGEST] * len(sizes)}
    for array_name, array_blocks in blocks.items():
        row_start = 0
        clip_start = 0
        for block in array_blocks:
            clip_stop = bisect_right(clip_stops, row_start + len(block))
            stops_in_block = [stop - row_start for stop in clip_stops[clip_start:clip_stop]]
            digests[array_name][clip_start:clip_stop] = hasher.update(array_name, block, stops_in_block)
            row_start += len(block)
            clip_start = clip_stop
    return list(map(_combine_digests, digests["descriptors"], digests["positions"], strict=True))


def _format_spans(spans: Sequence[Span] | None) -> str:
    if spans is None:
        return "None"
    items = [f"Span(start={span.start!a}, end={span.end!a}, label={span.label!a})" for span in spans]
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def compute_checksum(infos: Iterable[ClipInfo], clip_hashes: Iterable[str]) -> str:
    """Return the checksum of a collection's clips.

    The hashed text resembles the `repr` of a list of tuples, but is formatted explicitly, so that renaming or
    reordering Python fields cannot change it.
    """
    records = (
        f"({info.name!a}, {info.labels!a}, {info.group!a}, {info.split!a}, {_format_spans(info.spans)}, {clip_hash!a})"
        for info, clip_hash in zip(infos, clip_hashes, strict=True)
    )
    return sha256(f"[{', '.join(records)}]".encode()).hexdigest()[:_HASH_LENGTH]


def make_cache_key(*values: object) -> str:
    """Return a key that is equal for equal `values` in any process with the same version of dhbow."""
    from dask.tokenize import tokenize

    return tokenize(version("dhbow"), *values)


def join_clip_hashes(hashes_by_set: Sequence[Iterable[str]]) -> list[str]:
    """Return one value for each clip, which is equal for clips whose hashes are equal in all descriptor sets."""
    return ["+".join(hashes) for hashes in zip(*hashes_by_set, strict=True)]
