"""`Collection`: a sequence of variable-length clips of descriptors, and its conversions from and to other forms."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from dhbow.data.annotated_clips import has_multiple_labels, merge_tables
from dhbow.data.array_sources import check_offsets_shape
from dhbow.data.clip_metadata import as_list, check_column_length, convert_columns, make_clip_table
from dhbow.data.clip_sequence import ClipSequence
from dhbow.data.clip_table import ClipTable
from dhbow.data.descriptor_set import DescriptorSet, check_set_name
from dhbow.data.schema import DEFAULT_SET, ClipInfo, Label, LabelsLike
from dhbow.data.store_contents import StoreContents
from dhbow.data.table_columns import ColumnSelection
from dhbow.data.writer import StoreWriter
from dhbow.data.xarray_export import make_dataset
from dhbow.errors import InputError
from dhbow.filesystem.location import PathLike
from dhbow.utils.typing import StorageOptions

if TYPE_CHECKING:
    import dask.array as da
    import dask.dataframe as dd
    import pandas as pd
    import xarray as xr

# A Collection, or an (n_rows, n_dims) array for each clip. None is a clip without descriptors.
type ClipsLike = Collection | Iterable[ArrayLike | None]


def _list_clip_arrays(arrays: object) -> list[ArrayLike | None]:
    if isinstance(arrays, str | Mapping) or not isinstance(arrays, Iterable):
        raise InputError(f"Expected a Collection or a list of arrays, not {type(arrays).__name__}.")
    if getattr(arrays, "ndim", None) == 2:
        raise InputError(
            "Expected a list of clips, not one 2-D array. For a single clip, pass [array]. For the rows of several "
            "clips, use Collection.from_dask_array."
        )
    return list(arrays)


@dataclass(frozen=True, eq=False, repr=False)
class Collection(ClipSequence):
    """A sequence of clips, each an array of descriptors with metadata.

    Create one with one of its `from_` methods, or with `open_collection`, `write_collection`,
    `import_files` or `extract`, and not by calling the constructor.

    An integer index reads one clip as an array of shape (n_rows, n_dims), and iteration reads each clip
    in turn. A slice, a list of integers or a boolean mask selects a lazy collection of those clips.

    Parameters
    ----------
    table : ClipTable
        Internal. The metadata of the clips.
    _is_multi_label : bool
        Internal. Subsets inherit it, so that `labels` has the same form in all of them.
    _sets : dict of str to DescriptorSet
        Internal. Where the descriptors are.

    Examples
    --------
    >>> import numpy as np
    >>> from dhbow import Collection
    >>> arrays = [np.ones((n_rows, 8), dtype=np.float32) for n_rows in (5, 3, 4)]
    >>> clips = Collection.from_arrays(arrays, labels=["run", "jump", "run"])
    >>> clips[1].shape
    (3, 8)
    >>> clips[clips.labels == "run"]
    <Collection of 2 clips: 9 x 8 float32>
    """

    @classmethod
    def from_arrays(
        cls,
        arrays: Iterable[ArrayLike | None],
        *,
        names: Iterable[object] | None = None,
        labels: Iterable[LabelsLike] | None = None,
        groups: Iterable[Label | None] | None = None,
        splits: Iterable[Label | None] | None = None,
        positions: Iterable[ArrayLike | None] | None = None,
        durations: Iterable[float | None] | None = None,
        frame_sizes: Iterable[tuple[int, int] | None] | None = None,
        spans: Iterable[Iterable[tuple[float, float, Label | None]] | None] | None = None,
        channels: Mapping[str, tuple[int, int]] | None = None,
        origin: Mapping[str, object] | None = None,
    ) -> Collection:
        """Create a collection that references arrays in memory.

        Arrays of type uint8, float16, float32 or float64 are not copied. The parameters from `names` to
        `spans` have one entry per clip, which is None if the value is unknown.

        Parameters
        ----------
        arrays : iterable of array-like of shape (n_rows, n_dims)
            Descriptors of each clip. None is a clip without descriptors.
        names : sequence of str, default=None
            Unique names. By default, each clip is named by its index.
        labels : sequence, default=None
            Class of each clip (a string or a number), or a sequence of several classes.
        groups : sequence of str, int or float, default=None
            Groups, such as actors. Cross-validation keeps a group on one side of each split.
        splits : sequence of str, int or float, default=None
            Predefined splits, such as "train" or "test".
        positions : sequence of array-like of shape (n_rows, 3) or (n_rows, 2), default=None
            Position (x, y, t) of each descriptor, with every coordinate in [0, 1]. If t is omitted, it
            is 0. Either all clips with descriptors have positions, or none does.
        durations : sequence of float, default=None
            Durations in seconds. Required with `spans`.
        frame_sizes : sequence of (int, int), default=None
            Width and height of each video in pixels.
        spans : sequence of sequences of (start, end, label), default=None
            Timed labels of each clip, with times in seconds.
        channels : mapping of str to (int, int), default=None
            Half-open column range of each named channel, such as ``{"hog": (0, 96)}``.
        origin : mapping, default=None
            JSON values that identify how the descriptors were produced. A fitted model rejects
            descriptors with another origin.

        Returns
        -------
        Collection
            The clips, in the order of `arrays`.

        Raises
        ------
        InputError
            If the clips differ in width, contain NaN or infinity, or have invalid metadata.
        """
        clip_arrays = _list_clip_arrays(arrays)
        table = make_clip_table(len(clip_arrays), names, labels, groups, splits, durations, frame_sizes, spans)
        position_arrays = None if positions is None else list(positions)
        descriptor_set = DescriptorSet.from_arrays(clip_arrays, position_arrays, table, channels, origin)
        clips = cls._from_table(table, {DEFAULT_SET: descriptor_set})
        clips._check_finite_values()
        return clips

    @classmethod
    def from_dask_array(
        cls,
        descriptors: ArrayLike,
        offsets: ArrayLike,
        *,
        names: Iterable[object] | None = None,
        labels: Iterable[LabelsLike] | None = None,
        groups: Iterable[Label | None] | None = None,
        splits: Iterable[Label | None] | None = None,
        positions: ArrayLike | None = None,
        durations: Iterable[float | None] | None = None,
        frame_sizes: Iterable[tuple[int, int] | None] | None = None,
        spans: Iterable[Iterable[tuple[float, float, Label | None]] | None] | None = None,
        channels: Mapping[str, tuple[int, int]] | None = None,
        origin: Mapping[str, object] | None = None,
        allow_missing_chunks: bool = False,
    ) -> Collection:
        """Create a collection that references one array with the descriptors of all clips.

        Nothing is copied. A Dask or Zarr array is read only when its rows are used, and may have any chunks.
        Unknown chunk sizes are computed now. The parameters from `names` to `origin` are those of
        `from_arrays`, except that `positions` is one array.

        Parameters
        ----------
        descriptors : Dask, Zarr or NumPy array of shape (n_rows, n_dims)
            Descriptors of all clips, one clip after another.
        offsets : array-like of shape (n_clips + 1,)
            Clip i has the rows ``offsets[i]:offsets[i + 1]``. They run from 0 to n_rows, and never decrease.
        names : sequence of str, default=None
            Unique names. By default, each clip is named by its index.
        labels : sequence, default=None
            Class of each clip, or a sequence of several classes.
        groups : sequence of str, int or float, default=None
            Group of each clip, such as its actor.
        splits : sequence of str, int or float, default=None
            Predefined split of each clip.
        positions : Dask, Zarr or NumPy array of shape (n_rows, 3) or (n_rows, 2), default=None
            Position (x, y, t) of each descriptor, with every coordinate in [0, 1].
        durations : sequence of float, default=None
            Durations in seconds.
        frame_sizes : sequence of (int, int), default=None
            Width and height of each video in pixels.
        spans : sequence of sequences of (start, end, label), default=None
            Timed labels of each clip.
        channels : mapping of str to (int, int), default=None
            Half-open column range of each named channel.
        origin : mapping, default=None
            JSON values that identify how the descriptors were produced.
        allow_missing_chunks : bool, default=False
            Whether a missing chunk of a Zarr array reads as its fill value, instead of raising `StorageError`.
            By default, Zarr does not write a chunk that holds only that value.

        Returns
        -------
        Collection
            The clips, in the order of `offsets`.

        Raises
        ------
        InputError
            If the offsets or the metadata are invalid, or a descriptor is not finite. For a lazy array, the
            last error is raised when that descriptor is read.

        Examples
        --------
        >>> import dask.array as da
        >>> from dhbow import Collection
        >>> descriptors = da.ones((1000, 8), dtype="float32", chunks=(300, 8))
        >>> Collection.from_dask_array(descriptors, [0, 250, 1000], labels=["run", "jump"])
        <Collection of 2 clips: 1000 x 8 float32>
        """
        offset_array = check_offsets_shape(offsets)
        table = make_clip_table(len(offset_array) - 1, names, labels, groups, splits, durations, frame_sizes, spans)
        descriptor_set = DescriptorSet.from_offsets(
            descriptors, offset_array, positions, table, channels, origin, allow_missing_chunks
        )
        return cls._from_table(table, {DEFAULT_SET: descriptor_set})

    @classmethod
    def from_dataframe(
        cls,
        frame: pd.DataFrame | dd.DataFrame,
        clip_column: Hashable = "clip_id",
        *,
        descriptors: ColumnSelection | None = None,
        positions: ColumnSelection | None = None,
        label_column: Hashable | None = None,
        group_column: Hashable | None = None,
        split_column: Hashable | None = None,
        channels: Mapping[str, tuple[int, int]] | None = None,
        origin: Mapping[str, object] | None = None,
    ) -> Collection:
        """Create a collection from a pandas or Dask DataFrame with one descriptor in each row.

        A pandas frame's descriptors are not copied if they are consecutive columns of one NumPy array, or one
        Arrow array of lists, of type uint8, float16, float32 or float64. Those of a Dask frame stay lazy, and a
        clip may span partitions. Its other selected columns are read at once, and so is the first partition of a
        column of lists.

        Parameters
        ----------
        frame : pandas.DataFrame or dask.dataframe.DataFrame
            Table in which the rows of each clip are consecutive.
        clip_column : str, default="clip_id"
            Column or named index level that identifies each row's clip. Its values become the clips' names.
        descriptors : str or sequence of str, default=None
            Numeric columns that hold the descriptors, or one column of lists or arrays. A str is a
            comma-separated list of names, 0-based indices and half-open ranges, such as ``"2:"``. By default,
            the columns that no other parameter names must be one column of lists, or one numbered series of one
            type, such as f0, f1, f2, which is used in the order of its numbers.
        positions : str or sequence of str, default=None
            Columns that hold x, y and optionally t, each in [0, 1], or one column of such lists.
        label_column : str, default=None
            Column or index level that holds the label, or the list of labels, of each row's clip.
        group_column : str, default=None
            Column or index level that holds the group of each row's clip.
        split_column : str, default=None
            Column or index level that holds the predefined split of each row's clip.
        channels : mapping of str to (int, int), default=None
            Half-open range of descriptor dimensions of each named channel, such as ``{"hog": (0, 96)}``.
        origin : mapping, default=None
            JSON values that identify how the descriptors were produced.

        Returns
        -------
        Collection
            The clips, in the order of the frame.

        Raises
        ------
        InputError
            If the descriptor columns are ambiguous, a row has no clip, a clip's rows are not consecutive or differ
            in their label, group or split, or a descriptor value is missing or infinite. For a Dask frame, the
            last error is raised when the value is read.

        Examples
        --------
        >>> import pandas as pd
        >>> from dhbow import Collection
        >>> frame = pd.DataFrame(
        ...     {"clip_id": ["a", "a", "b"], "action": ["run", "run", "sit"], "f0": [1.0, 2, 3], "f1": [4.0, 5, 6]}
        ... )
        >>> clips = Collection.from_dataframe(frame, label_column="action")
        >>> clips.names.tolist(), clips.labels.tolist(), clips.sizes.tolist()
        (['a', 'b'], ['run', 'sit'], [2, 1])
        """
        from dhbow.data.dataframes import read_dataframe  # imports pandas and pyarrow

        return read_dataframe(
            frame,
            clip_column,
            descriptors=descriptors,
            positions=positions,
            label_column=label_column,
            group_column=group_column,
            split_column=split_column,
            channels=channels,
            origin=origin,
        )

    @classmethod
    def from_sets(cls, sets: Mapping[str, Collection]) -> Collection:
        """Combine collections of the same clips into one that has several named descriptor sets.

        Each set keeps its own width, data type, positions, channels and origin. Nothing is read or copied.
        `PerSet` encodes several sets. For any other encoder, use `select_set` first.

        Parameters
        ----------
        sets : mapping of str to Collection
            A collection for each set name, which may have lowercase letters, digits and underscores. All
            have the same clip names in the same order. Metadata is taken from the first that has it.

        Returns
        -------
        Collection
            The clips, with all sets.

        Raises
        ------
        InputError
            If the collections have different clips, or contradictory labels, groups or splits.

        Examples
        --------
        >>> import numpy as np
        >>> from dhbow import Collection
        >>> motion = Collection.from_arrays([np.ones((5, 8), np.float32)], labels=["run"])
        >>> color = Collection.from_arrays([np.ones((2, 3), np.uint8)])
        >>> clips = Collection.from_sets({"motion": motion, "color": color})
        >>> clips.select_set("color")
        <Collection of 1 clips: 2 x 3 uint8>
        """
        if not (isinstance(sets, Mapping) and sets and all(isinstance(clips, Collection) for clips in sets.values())):
            raise InputError(f"`sets` must map one or more names to Collections, but is {sets!r:.200}.")
        table = merge_tables({name: clips.table for name, clips in sets.items()})
        return cls._from_table(table, {check_set_name(name): clips._only_set for name, clips in sets.items()})

    @classmethod
    def _from_table(cls, table: ClipTable, sets: dict[str, DescriptorSet]) -> Collection:
        return cls(table, has_multiple_labels(table), sets)

    @classmethod
    def from_store(cls, contents: StoreContents) -> Collection:
        """Create a collection of the clips in a store.

        :meta private:
        """
        sets = {set_name: DescriptorSet.from_store(contents, set_name) for set_name in contents.sets}
        return cls._from_table(contents.table.select_columns(ClipInfo._fields), sets)

    def relabelled(self, labels: Sequence[LabelsLike] | np.ndarray) -> Collection:
        """Return the same clips with new labels.

        Neither this collection nor its store is modified.

        Parameters
        ----------
        labels : sequence of length n_clips
            For each clip, a class (a string or a number), a sequence of several classes, or None.

        Returns
        -------
        Collection
            A collection that references the same descriptors.

        Raises
        ------
        InputError
            If `labels` has the wrong length or contains an invalid label.

        See Also
        --------
        relabel : Change the labels in a store.
        """
        label_list = as_list(labels)
        check_column_length("labels", len(label_list), len(self))
        return self._from_table(convert_columns(self.table, {"labels": label_list}), self._sets)

    def save(
        self,
        path: PathLike,
        *,
        append: bool = False,
        overwrite: bool = False,
        chunk_rows: int | None = None,
        storage_options: StorageOptions = None,
    ) -> Collection:
        """Write the clips to a store, in parallel.

        Parameters
        ----------
        path : str or path-like
            Local path or fsspec URL of the store.
        append : bool, default=False
            Whether to add the clips to an existing store. They must have new names, and descriptors of the
            store's width, data type, channels and origin.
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
            If two clips have the same name, or the clips cannot be appended.
        OutputExistsError
            If `path` exists and neither `append` nor `overwrite` is True, or if it is not a store.
        StorageError
            If there is not enough disk space, or another job is writing to `path`.

        See Also
        --------
        open_collection : Open a store.
        write_collection : Write a stream of clips to a store.
        """
        writer = StoreWriter(path, append, overwrite, chunk_rows, storage_options)
        return Collection.from_store(writer.write_sets(self.table, self._sets))

    def to_dask_array(self) -> da.Array:
        """Return the descriptors of all clips as one lazy array, without reading any.

        Returns
        -------
        dask.array.Array of shape (n_rows, n_dims)
            The rows of each clip, in order. `sizes` has their numbers.

        See Also
        --------
        to_xarray : Include the positions and the metadata.

        Examples
        --------
        >>> import numpy as np
        >>> from dhbow import Collection
        >>> clips = Collection.from_arrays([np.ones((3, 2)), np.zeros((1, 2))])
        >>> clips.to_dask_array().mean(axis=0).compute()
        array([0.75, 0.75])
        """
        return self.get_rows().to_dask_array()

    def to_xarray(self) -> xr.Dataset:
        """Return the clips as a lazy xarray Dataset, without reading any descriptor.

        This requires xarray, which the extra "xarray" installs.

        Returns
        -------
        xarray.Dataset
            Its dimension "clip" has the names as its index, and the coordinates "label", "group", "split",
            "duration", "n_rows" and, with timed labels, "spans". Its dimension "row" has the variables
            "descriptors" and, if present, "positions", and the coordinate "clip_index". With several descriptor
            sets, the names that belong to one set start with that set's name, as in "motion_descriptors".

        Examples
        --------
        >>> import numpy as np
        >>> from dhbow import Collection
        >>> clips = Collection.from_arrays([np.ones((3, 2)), np.zeros((1, 2))], labels=["run", "sit"])
        >>> dataset = clips.to_xarray()
        >>> dataset.descriptors.shape, dataset.label.values.tolist(), dataset.clip_index.values.tolist()
        ((4, 2), ['run', 'sit'], [0, 0, 0, 1])
        """
        return make_dataset(self, self._sets)


def as_collection(clips: object, check_values: bool = True) -> Collection:
    """Validate the input `clips` of an estimator, which must be `ClipsLike`, and return it as a Collection.

    With ``check_values=False``, the caller is responsible for detecting NaN and infinity.
    """
    if isinstance(clips, Collection):
        clips.check_worker_access()
        return clips
    arrays = _list_clip_arrays(clips)
    table = make_clip_table(len(arrays))
    collection = Collection._from_table(table, {DEFAULT_SET: DescriptorSet.from_arrays(arrays, None, table)})
    if check_values:
        collection._check_finite_values()
    return collection
