"""Replacement of the labels, groups and splits in an existing store."""

from dhbow.data.collection import Collection
from dhbow.data.manifest import commit_store, open_store_transaction, read_store
from dhbow.filesystem.location import Location, PathLike
from dhbow.ingest.annotation_formats.options import ColumnMapping
from dhbow.ingest.annotations import Annotations, ManifestLike
from dhbow.utils.runtime import suspend_gc
from dhbow.utils.typing import StorageOptions


@suspend_gc()  # collections would repeatedly traverse every record of a large annotation file
def relabel(
    store: PathLike,
    manifest: ManifestLike,
    *,
    columns: ColumnMapping | None = None,
    replace: bool = False,
    storage_options: StorageOptions = None,
) -> Collection:
    r"""Apply the labels, groups and splits of an annotation file to a store.

    Only the affected parts of the clip table are rewritten; no descriptor is read.

    Parameters
    ----------
    store : path-like
        Path or URL of the store to modify.
    manifest : path-like or AnnotationFile
        Annotation file with labels, timed labels, groups or splits, or a directory with one for each video.
    columns : dict, default=None
        Columns of the annotation file that are not recognized automatically, by name or 0-based index, such as
        ``{"label": "Posture"}``. None switches a field off. The keys are "video", "label", "group", "split", "start",
        "end", "duration", "time", "status" and "subject".
    replace : bool, default=False
        Whether the clips that the annotation file does not list lose the fields for which it has columns. By default,
        they are unchanged.
    storage_options : dict, default=None
        Options for the fsspec file system of `store`.

    Returns
    -------
    Collection
        The opened store.

    Raises
    ------
    InputError
        If the annotation file is invalid, or one of its rows matches no clip or several.
    StorageError
        If the store is missing or unfinished, or another job is writing to it.

    See Also
    --------
    Collection.relabelled : Replace the labels in memory only.

    Examples
    --------
    >>> import tempfile
    >>> from pathlib import Path
    >>> import numpy as np
    >>> import dhbow
    >>> clips = dhbow.Collection.from_arrays([np.ones((2, 4))] * 2, names=["a", "b"], labels=["walk", "walk"])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     _ = clips.save(Path(directory, "clips.zarr"))
    ...     _ = Path(directory, "labels.csv").write_text("clip,label\nb,wave")
    ...     clips = dhbow.relabel(Path(directory, "clips.zarr"), Path(directory, "labels.csv"))
    >>> clips.labels.tolist()
    ['walk', 'wave']
    """
    location = Location.from_path(store, storage_options)
    annotations = Annotations(manifest, columns=columns)
    contents = read_store(location)  # reports a missing store, which a transaction would create
    with open_store_transaction(location, append=True, known_contents=contents) as (transaction, contents):
        if replace:
            contents = contents.clear_fields(annotations.fields)
        changes = annotations.apply(contents.get_set_table(), [])
        changes.log_warnings()
        contents = contents.annotate_clips(changes.stored_infos)
        commit_store(transaction, contents)
    return Collection.from_store(contents)
