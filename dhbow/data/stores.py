"""Functions that open a store, or write one from a stream of clips."""

from collections.abc import Iterable, Mapping

from numpy.typing import ArrayLike

from dhbow.data.collection import Collection
from dhbow.data.manifest import read_store
from dhbow.data.schema import Clip, replace_description
from dhbow.data.writer import StoreWriter
from dhbow.filesystem.location import Location, PathLike
from dhbow.utils.typing import JsonObject, StorageOptions


def open_store(location: Location, document: JsonObject | None = None) -> Collection:
    """Open the store at `location`. `document` is the content of its zarr.json, if that has already been read."""
    return Collection.from_store(read_store(location, document))


def open_collection(
    path: PathLike, *, descriptor_set: str | None = None, storage_options: StorageOptions = None
) -> Collection:
    """Open a store as a lazy collection.

    Only metadata is read. Descriptors are read when they are used.

    Parameters
    ----------
    path : str or path-like
        Local path or fsspec URL of the store.
    descriptor_set : str, default=None
        Name of the descriptor set to open, if the store has several. None opens all of them.
    storage_options : mapping, default=None
        Options for the fsspec file system of a URL, such as credentials.

    Returns
    -------
    Collection
        The clips of the store.

    Raises
    ------
    StorageError
        If `path` does not exist, is not a store, or is unfinished or corrupt.

    See Also
    --------
    Collection.save : Write a collection to a store.
    verify : Check all the data of a store.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> from dhbow import Collection, open_collection
    >>> clips = Collection.from_arrays([np.ones((5, 8), dtype=np.float32)])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     _ = clips.save(f"{directory}/clips.zarr")
    ...     open_collection(f"{directory}/clips.zarr")
    <Collection of 1 clips: 5 x 8 float32>
    """
    clips = open_store(Location.from_path(path, storage_options))
    return clips if descriptor_set is None else clips.select_set(descriptor_set)


def write_collection(
    clips: Iterable[Clip | ArrayLike | None] | Collection,
    path: PathLike,
    *,
    channels: Mapping[str, tuple[int, int]] | None = None,
    origin: Mapping[str, object] | None = None,
    append: bool = False,
    overwrite: bool = False,
    chunk_rows: int | None = None,
    storage_options: StorageOptions = None,
) -> Collection:
    """Write a stream of clips to a store, in bounded memory.

    One long clip, or one batch of short clips, is in memory at a time. The first clip with descriptors
    determines the width and the data type. A generator may reuse its arrays.

    Parameters
    ----------
    clips : iterable of Clip, array-like of shape (n_rows, n_dims) or None
        Clips to write. An array is a clip without metadata, and None is a clip without descriptors.
        A Collection is written with its metadata, as by `Collection.save`.
    path : str or path-like
        Local path or fsspec URL of the store.
    channels : mapping of str to (int, int), default=None
        Half-open column range of each named channel, such as ``{"hog": (0, 96)}``.
    origin : mapping, default=None
        JSON values that identify how the descriptors were produced. A fitted model rejects descriptors
        with another origin.
    append : bool, default=False
        Whether to add the clips to an existing store. They must have new names, and match the store's
        width and data type. `channels` and `origin` default to the store's, and a clip without a name is
        named by its index in the store.
    overwrite : bool, default=False
        Whether to replace an existing store. It stays valid until the new one is complete.
    chunk_rows : int, default=None
        Number of descriptors in each Zarr chunk. By default, a chunk is about 2 MB.
    storage_options : mapping, default=None
        Options for the fsspec file system of a URL, such as credentials.

    Returns
    -------
    Collection
        All clips of the store.

    Raises
    ------
    InputError
        If a clip is invalid, or is incompatible with the previous clips or with the store.
    OutputExistsError
        If `path` exists and neither `append` nor `overwrite` is True, or if it is not a store.

    See Also
    --------
    Collection.save : Write an existing collection in parallel.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> from dhbow import Clip, write_collection
    >>> clips = (Clip(np.ones((5, 8), dtype=np.float32), labels=index % 2) for index in range(3))
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     write_collection(clips, f"{directory}/clips.zarr").labels.tolist()
    [0, 1, 0]
    """
    if isinstance(clips, Collection):
        if channels is not None or origin is not None:
            clips = clips.replace_schema(replace_description(clips.schema, channels, origin))
        return clips.save(
            path, append=append, overwrite=overwrite, chunk_rows=chunk_rows, storage_options=storage_options
        )
    writer = StoreWriter(path, append, overwrite, chunk_rows, storage_options)
    return Collection.from_store(writer.write_stream(clips, channels, origin))
