"""`ClipSequence`: the members of `Collection` that select clips, and that describe and read their descriptors."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import chain, pairwise
from numbers import Integral
from types import EllipsisType
from typing import Self, cast, overload

import numpy as np

from dhbow.data.annotated_clips import AnnotatedClips
from dhbow.data.clip_metadata import format_clip_name
from dhbow.data.clip_table import ClipIndex
from dhbow.data.clip_validation import find_non_finite_block
from dhbow.data.descriptor_set import DescriptorSet
from dhbow.data.hashing import compute_checksum, compute_clip_hashes, join_clip_hashes, make_cache_key
from dhbow.data.lazy_rows import LazyRows, RowTransform
from dhbow.data.schema import ArrayName, ClipInfo, DescriptorSchema, Origin, join_origins
from dhbow.errors import InputError
from dhbow.parallel.pools import map_with_prefetch
from dhbow.parallel.scheduler import get_current_client, get_thread_count
from dhbow.utils.arrays import make_object_array
from dhbow.utils.slicing import get_block_size, partition_by_size
from dhbow.utils.validation import check_choice, check_finite

type _ClipSelection = ClipIndex | tuple[ClipIndex, EllipsisType]

_MIN_PREFETCH_BATCHES = 4


@dataclass(frozen=True, eq=False, repr=False)
class ClipSequence(AnnotatedClips):
    """A sequence of clips that have one or more descriptor sets."""

    _sets: dict[str, DescriptorSet]

    @property
    def _only_set(self) -> DescriptorSet:
        if len(self._sets) > 1:
            raise InputError(
                f"These clips have several descriptor sets: {', '.join(self._sets)}. Choose one with "
                "Collection.select_set, pass `descriptor_set` when opening the store, or encode all with PerSet."
            )
        return next(iter(self._sets.values()))

    @property
    def descriptor_sets(self) -> tuple[str, ...]:
        """The names of the descriptor sets. Most collections have one, named "default"."""
        return tuple(self._sets)

    def select_set(self, descriptor_set: str) -> Self:
        """Return the same clips with only one of their descriptor sets.

        Parameters
        ----------
        descriptor_set : str
            One of `descriptor_sets`.

        Returns
        -------
        Collection
            A collection that references the same descriptors.

        See Also
        --------
        from_sets : Combine several sets.
        """
        check_choice(descriptor_set, "descriptor_set", self.descriptor_sets)
        return replace(self, _sets={descriptor_set: self._sets[descriptor_set]})

    def select_sets(self, set_names: Iterable[str]) -> Self:
        """Return the same clips with some of their descriptor sets, in the order of `set_names`.

        :meta private:
        """
        return replace(self, _sets={name: self.select_set(name)._only_set for name in set_names})

    def split_sets(self) -> list[Self]:
        """Return a collection for each descriptor set.

        :meta private:
        """
        return [self] if len(self._sets) == 1 else list(map(self.select_set, self._sets))

    def _check_finite_values(self) -> None:
        """Raise an InputError that names the first clip with NaN or infinity."""
        row_slice = find_non_finite_block(self.get_rows())
        if row_slice is not None:
            first_clip_index = np.cumsum(self.sizes).searchsorted(row_slice.start, "right")
            for index in range(first_clip_index, len(self)):
                check_finite(self[index], format_clip_name(self.names[index], index))

    def __repr__(self) -> str:
        descriptions = {
            name: f"{rows.sizes.sum()} x {rows.schema.n_dims} {rows.schema.dtype.name}"
            for name, rows in self._sets.items()
        }
        if len(descriptions) > 1:
            descriptions = {name: f"{name} {description}" for name, description in descriptions.items()}
        return f"<Collection of {len(self)} clips: {', '.join(descriptions.values())}>"

    @overload
    def __getitem__(self, index: int) -> np.ndarray: ...
    @overload
    def __getitem__(self, index: _ClipSelection) -> Self: ...
    def __getitem__(self, index: int | _ClipSelection) -> np.ndarray | Self:
        if isinstance(index, tuple) and len(index) == 2 and index[1] is Ellipsis:
            index = index[0]  # scikit-learn indexes with `X[indices, ...]`
        if isinstance(index, Integral):
            return self[[int(index)]].get_rows().read_on_threads("read")
        clip_index = cast("ClipIndex", index)
        sets = {name: descriptor_set[clip_index] for name, descriptor_set in self._sets.items()}
        return replace(self, table=self.table[clip_index], _sets=sets)

    def __iter__(self) -> Iterator[np.ndarray]:
        batch_rows = get_block_size(self.width) // 2
        clip_slices = partition_by_size(self.sizes, batch_rows)
        row_offsets = np.append(0, np.cumsum(self.sizes))
        row_slices = [slice(row_offsets[clips.start], row_offsets[clips.stop]) for clips in clip_slices]
        rows = self.get_rows()
        if rows.in_memory or rows.is_stored:
            # Prefetching long clips would take too much memory, and `read_on_threads` already reads them in parallel.
            prefetches = len(clip_slices) >= _MIN_PREFETCH_BATCHES and self.sizes.max() <= batch_rows
            thread_count = get_thread_count(in_process=True) if prefetches else 1
            batches = map_with_prefetch(lambda batch: rows[batch].read_on_threads("read"), row_slices, thread_count)
        else:
            batches = rows.iter_blocks(row_slices)
        for clip_slice, batch in zip(clip_slices, batches, strict=True):
            offsets = [0, *np.cumsum(self.sizes[clip_slice]).tolist()]
            yield from (batch[start:stop] for start, stop in pairwise(offsets))

    def positions(self, index: int) -> np.ndarray:
        """Read the positions of one clip's descriptors.

        Parameters
        ----------
        index : int
            Index of the clip.

        Returns
        -------
        ndarray of shape (n_rows, 3)
            Position (x, y, t) of each descriptor, with every coordinate in [0, 1].

        Raises
        ------
        InputError
            If the collection has no positions.
        """
        return self[[index]].get_rows("positions").read()

    @property
    def schema(self) -> DescriptorSchema:
        """The properties that all descriptors have in common."""
        return self._only_set.schema

    @property
    def sizes(self) -> np.ndarray:
        """The number of descriptors in each clip, in all descriptor sets, as an array."""
        return reduce(np.add, (rows.sizes for rows in self._sets.values()))

    @property
    def n_rows(self) -> int:
        """The total number of descriptors."""
        return int(self.sizes.sum())

    @property
    def width(self) -> int:
        """The descriptor dimensionality, or 0 if it is unknown because no clip has descriptors."""
        return self.schema.n_dims

    @property
    def dtype(self) -> np.dtype:
        """The data type of the descriptors."""
        return self.schema.dtype

    @property
    def has_positions(self) -> bool:
        """Whether each descriptor has a position (x, y, t)."""
        return all(rows.schema.has_positions for rows in self._sets.values())

    @property
    def channels(self) -> dict[str, tuple[int, int]]:
        """The half-open column range of each named channel."""
        return self.schema.channels

    @property
    def origin(self) -> Origin:
        """The extractor and parameters that produced the descriptors, or None if they are unknown.

        With several descriptor sets, this is a dictionary whose key "sets" has the origin of each.
        """
        return join_origins({name: rows.schema.origin for name, rows in self._sets.items()})

    @cached_property
    def infos(self) -> np.ndarray:
        """The `ClipInfo` of each clip, as an array. With several descriptor sets, it has the first set's hash."""
        first_set = next(iter(self._sets.values()))
        return make_object_array(self.table.join(first_set.hashes).make_infos())

    @cached_property
    def hashes(self) -> list[str]:
        """The hash of each clip, which is equal for clips with the same descriptors and positions."""
        if len(self._sets) > 1:
            return join_clip_hashes([clips.hashes for clips in self.split_sets()])
        stored_hashes = self.stored_hashes
        return self.compute_hashes() if None in stored_hashes else stored_hashes

    @cached_property
    def checksum(self) -> str:
        """A hash of the clips in order, with their names, labels, groups, splits and timed labels."""
        return compute_checksum(self.infos, self.hashes)

    # The remaining members are for other dhbow modules.

    def get_rows(self, array_name: ArrayName = "descriptors") -> LazyRows:
        """Return the concatenated descriptors or positions of all clips, without reading them.

        :meta private:
        """
        return self._only_set.get_rows(array_name)

    def map_descriptors(
        self, transform: RowTransform, schema: DescriptorSchema, step_fingerprints: tuple[str, ...] = ()
    ) -> Self:
        """Return the same clips, with `transform` applied when descriptors are read.

        `schema` describes its output, and `step_fingerprints` identify the fitted steps that it stands for.

        :meta private:
        """
        descriptor_set = self._only_set.map_descriptors(transform, schema, step_fingerprints)
        return replace(self, _sets=dict.fromkeys(self._sets, descriptor_set))

    def replace_schema(self, schema: DescriptorSchema) -> Self:
        """Return the same clips with a `schema` that differs only in its channels, origin or column names.

        :meta private:
        """
        return replace(self, _sets=dict.fromkeys(self._sets, replace(self._only_set, schema=schema)))

    @property
    def step_fingerprints(self) -> tuple[str, ...]:
        """The fingerprints of the fitted steps that have preprocessed the descriptors.

        :meta private:
        """
        return tuple(chain.from_iterable(rows.step_fingerprints for rows in self._sets.values()))

    @property
    def stored_hashes(self) -> list[str]:
        """The hash that a store records for each clip, or None for each clip if they are not from a store.

        :meta private:
        """
        return self._only_set.hashes.get_column("hash").tolist()

    def compute_hashes(self) -> list[str]:
        """Read the clips one block at a time and return their hashes, ignoring any stored hashes.

        :meta private:
        """
        blocks = {array_name: rows.iter_blocks() for array_name, rows in self._only_set.get_arrays().items()}
        return compute_clip_hashes(self.sizes, blocks)

    @property
    def rows_identity(self) -> str | None:
        """A cache key for the stored rows and their transforms, or None for rows that are not in a store.

        It is equal in every process, and computing it reads no rows.

        :meta private:
        """
        if len(self._sets) > 1:
            identities = [clips.rows_identity for clips in self.split_sets()]
            return None if None in identities else make_cache_key(self.descriptor_sets, identities)
        rows_identity = self.get_rows().identity
        if rows_identity is None:
            return None
        return make_cache_key(rows_identity, ascii(self.schema), "".join(map(str, self.stored_hashes)), self.sizes)

    @property
    def identity(self) -> str | None:
        """A cache key like `rows_identity` that also covers the clips' metadata.

        :meta private:
        """
        rows_identity = self.rows_identity
        if rows_identity is None:
            return None
        metadata_columns = [self.table.get_column(field).tolist() for field in ClipInfo._fields]
        return make_cache_key(rows_identity, ascii(metadata_columns))

    def check_worker_access(self) -> None:
        """Raise an error unless every worker of the current cluster can read the store.

        :meta private:
        """
        if get_current_client():
            for rows in self._sets.values():
                rows.get_rows().check_worker_access()
