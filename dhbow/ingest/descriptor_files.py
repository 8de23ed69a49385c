"""Parallel import of descriptor files into a store."""

import logging
from collections.abc import Sequence

from dhbow.data.collection import Collection
from dhbow.data.schema import EMPTY_SCHEMA
from dhbow.errors import InputError
from dhbow.filesystem.location import Location, PathLike
from dhbow.ingest.annotation_formats.options import ColumnMapping
from dhbow.ingest.annotations import Annotations, ManifestLike
from dhbow.ingest.directory_layout import find_labeled_files
from dhbow.ingest.discovery import InputPaths
from dhbow.ingest.formats.base import Orientation
from dhbow.ingest.formats.selection import load_file_formats
from dhbow.ingest.import_plan import check_for_unsupported_files, make_file_reader, make_file_type, make_import_options
from dhbow.ingest.store_builder import fill_store, read_append_target
from dhbow.utils.typing import StorageOptions

log = logging.getLogger("dhbow")


def import_files(
    files: InputPaths,
    store: PathLike,
    *,
    format: str | None = None,
    descriptors: str | None = None,
    positions: str | None = None,
    extent: Sequence[float] | str | None = None,
    layout: Orientation | None = None,
    axis: int | None = None,
    header: bool | None = None,
    worksheet: str | None = None,
    clip_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    split_column: str | None = None,
    origin: str | None = None,
    manifest: ManifestLike | None = None,
    columns: ColumnMapping | None = None,
    group_pattern: str | None = None,
    append: bool = False,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> Collection:
    """Import descriptor files into a store.

    The built-in formats are STIP 1.0 and 2.0, dense trajectories, COLMAP's text and numeric tables, each optionally
    gzipped, workbooks, Parquet tables, and arrays in ``.npy``, ``.npz``, ``.mat``, ``.h5``, ``.hdf5``,
    ``.safetensors``, ``.fvecs`` and ``.bvecs`` files. An interrupted import resumes from its finished segments when it
    is called again.

    Parameters
    ----------
    files : path-like or sequence of path-like
        Files, or directories to search recursively. A clip's name is its file's path relative to the directory,
        without the extension. That path is read as ``[split/][label/[group/]]file``.
    store : path-like
        Path or URL of the store to write.
    format : str, default=None
        Name of a registered format, such as "stip", "trajectories" or "table". By default, it is detected for each
        file. Array and Parquet files are still read as such, unless the requested format declares their extension.
    descriptors : str, default=None
        Name of the array that holds the descriptors. If HDF5 groups have an array of this name, each group is a clip,
        and with "*", each array is. For a table, a comma-separated list of column names, 0-based indices and half-open
        ranges, such as ``"3:"``. By default, the only array, or all other columns unless one looks like metadata. In a
        Parquet table, those must be one column of lists, or one numbered series such as f0, f1, f2.
    positions : str, default=None
        Array or columns that hold the x, y and optionally t coordinates of the descriptors. Of VLFeat's frames, or of
        an array whose name is followed by "[:2]", only x and y are used.
    extent : sequence of float or str, default=None
        Frame width and height, and the duration if the positions have t, by which to divide the positions to scale
        them to the range 0 to 1. A str names the arrays or HDF5 attributes that hold these values in each file, as in
        "size" or "width,height". It is an error if there are no positions.
    layout : {"rows", "columns"}, default=None
        Orientation of the arrays: "rows" if the last axis is the descriptor dimension, and "columns" if the first
        axis is. By default, it is inferred from a sample of the files.
    axis : int, default=None
        Axis of the arrays that is the descriptor dimension, numbered as in NumPy, such as 1 or -3 for the shape
        (frames, channels, height, width). Cannot be combined with `layout`.
    header : bool, default=None
        Whether a text table or a sheet has a row of column names. By default, it is detected for each file.
    worksheet : str, default=None
        Name of the sheet that holds the descriptors, if a workbook has several with numbers.
    clip_column : str, default=None
        Column of a table that identifies each row's clip. A clip's rows must be consecutive, and in one file.
        The identifier replaces the file name in the clip's name. By default, each file is one clip.
    label_column : str, default=None
        Column of a table that holds each clip's label, or in Parquet a list of labels. It replaces that from the path.
    group_column : str, default=None
        Column of a table that holds each clip's group, which replaces that from the path.
    split_column : str, default=None
        Column of a table that holds each clip's split, which replaces that from the path.
    origin : str, default=None
        Name of whatever produced the descriptors. A model trained on the store rejects clips of another origin.
    manifest : path-like or AnnotationFile, default=None
        Annotation file with labels, groups or splits, which override those from the paths.
    columns : dict, default=None
        Columns of the annotation file that are not recognized automatically, as in `relabel`.
    group_pattern : str, default=None
        Regular expression that extracts each clip's group from its file name: the first capture group, or the entire
        match if there is none.
    append : bool, default=False
        Whether to add to an existing store the clips that it lacks.
    overwrite : bool, default=False
        Whether to replace an existing store. Cannot be combined with `append`.
    storage_options : dict, default=None
        Options for the fsspec file system of `store`.

    Returns
    -------
    Collection
        The opened store.

    Raises
    ------
    ImportingError
        If some files cannot be read. The other files' clips are stored, unless that would replace an existing store.
    InputError
        If an argument or the annotation file is invalid, or if the arrays' orientation or a column's role is ambiguous.
    OutputExistsError
        If `store` exists, and neither `append` nor `overwrite` is True.

    See Also
    --------
    extract : Compute descriptors from videos.
    relabel : Change the annotations of a store.
    DescriptorFile : Base class for additional file formats.

    Examples
    --------
    >>> import tempfile
    >>> from pathlib import Path
    >>> import numpy as np
    >>> import dhbow
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     features = Path(directory, "features")
    ...     for label, n_rows in [("walk", 5), ("wave", 7)]:
    ...         (features / label).mkdir(parents=True)
    ...         np.save(features / label / "take1.npy", np.ones((n_rows, 16), np.float32))
    ...     clips = dhbow.import_files(features, Path(directory, "clips.zarr"))
    >>> clips.names.tolist(), clips.labels.tolist(), clips.sizes.tolist()
    (['walk/take1', 'wave/take1'], ['walk', 'wave'], [5, 7])
    """
    formats = load_file_formats()
    if group_column is not None and group_pattern is not None:
        raise InputError("Pass `group_column` or `group_pattern`, but not both.")
    options = make_import_options(
        formats,
        format=format,
        descriptors=descriptors,
        positions=positions,
        extent=extent,
        layout=layout,
        axis=axis,
        header=header,
        worksheet=worksheet,
        clip_column=clip_column,
        label_column=label_column,
        group_column=group_column,
        split_column=split_column,
    )
    file_type = make_file_type(formats)
    check_for_unsupported_files(files, file_type)

    location = Location.from_path(store, storage_options)
    annotations = Annotations(manifest, group_pattern, columns)
    target = read_append_target(location, append)
    stored_schema = EMPTY_SCHEMA if target.contents is None else target.contents.get_only_set(EMPTY_SCHEMA)[1]
    input_files = find_labeled_files(files, file_type, annotations, target.iter_names())
    reader = make_file_reader(
        input_files, options, formats, stored_schema, "the store", origin_name=origin, keeps_target_dtype=True
    )

    clips = fill_store(
        input_files, location, reader, annotations, append=append, overwrite=overwrite, known_contents=target.contents
    )
    empty_names = clips[clips.sizes == 0].names
    if len(empty_names):
        log.info("Clips with no descriptors: %d, such as %r", len(empty_names), empty_names[0])
    return clips
