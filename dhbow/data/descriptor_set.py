"""`DescriptorSet`: where the rows of each clip of a collection are, for one kind of descriptor."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter

import numpy as np
from numpy.typing import ArrayLike

from dhbow.data.array_sources import open_array_sources
from dhbow.data.clip_metadata import check_column_length, format_clip_name
from dhbow.data.clip_table import ClipIndex, ClipTable
from dhbow.data.clip_validation import ClipValidator
from dhbow.data.lazy_rows import LazyRows, RowTransform
from dhbow.data.quantization import dequantize_rows
from dhbow.data.schema import POSITION_DIMS, POSITION_DTYPE, ArrayName, DescriptorSchema, get_array_formats
from dhbow.data.segments import StoreSegment
from dhbow.data.store_contents import StoreContents
from dhbow.errors import InputError
from dhbow.utils.arrays import make_object_array

# A name is part of directory names, on file systems that may ignore letter case.
_SET_NAME = re.compile(r"[a-z][a-z0-9_]{0,63}")


def check_set_name(name: object) -> str:
    if not (isinstance(name, str) and _SET_NAME.fullmatch(name)):
        raise InputError(
            f"The descriptor set name {name!r} must start with a lowercase letter, and have up to 64 lowercase "
            "letters, digits and underscores."
        )
    return name


def _open_segment_arrays(rows: LazyRows, array_name: ArrayName) -> LazyRows:
    """Replace the segments that are the sources of `rows` with their arrays. Only these segments are opened."""
    segments = rows.sources.tolist()
    segments[0].store.map_reads(attrgetter("arrays"), list(set(segments)))
    return replace(rows, sources=make_object_array(segment.arrays[array_name] for segment in segments))


@dataclass(frozen=True, eq=False)
class DescriptorSet:
    """One kind of descriptor of a collection. Each array, and `hashes`, has one entry per clip."""

    schema: DescriptorSchema
    sizes: np.ndarray
    starts: np.ndarray  # index of the clip's first row in its source
    sources: dict[ArrayName, np.ndarray]  # objects: StoreSegments, or arrays that LazyRows accepts
    hashes: ClipTable  # has the column "hash" if hashes are stored
    transforms: tuple[RowTransform, ...] = ()  # applied to the descriptors when they are read
    step_fingerprints: tuple[str, ...] = ()  # of the fitted steps that have preprocessed the descriptors

    @classmethod
    def from_arrays(
        cls,
        arrays: Sequence[ArrayLike | None],
        positions: Sequence[ArrayLike | None] | None,
        table: ClipTable,
        channels: Mapping[str, tuple[int, int]] | None = None,
        origin: Mapping[str, object] | None = None,
    ) -> DescriptorSet:
        """Validate the shapes, but not the values, of one array for each clip in `table`."""
        if positions is not None:
            check_column_length("positions", len(positions), len(arrays))
        validator = ClipValidator()
        descriptor_arrays, position_arrays = validator.validate_all(arrays, positions, table)
        sizes = np.array([0 if rows is None else len(rows) for rows in descriptor_arrays], np.int64)
        has_positions = validator.has_positions if validator.n_dims else positions is not None
        schema = DescriptorSchema.from_validated(validator.n_dims, validator.dtype, has_positions, channels, origin)
        sources: dict[ArrayName, np.ndarray] = {"descriptors": descriptor_arrays, "positions": position_arrays}
        return cls(schema, sizes, np.zeros_like(sizes), sources, table.select_columns(()))

    @classmethod
    def from_offsets(
        cls,
        descriptors: ArrayLike,
        offsets: np.ndarray,
        positions: ArrayLike | None,
        table: ClipTable,
        channels: Mapping[str, tuple[int, int]] | None,
        origin: Mapping[str, object] | None,
        allow_missing_chunks: bool,
    ) -> DescriptorSet:
        """Validate one array in which the clips of `table` begin at `offsets`."""

        def get_clip_phrase(index: int) -> str:
            return format_clip_name(table[[index]].get_column("name")[0], index)

        offsets, arrays = open_array_sources(descriptors, offsets, positions, get_clip_phrase, allow_missing_chunks)
        source = arrays["descriptors"]
        schema = DescriptorSchema.from_validated(source.shape[1], source.dtype, "positions" in arrays, channels, origin)
        sources = {array_name: make_object_array([array]).repeat(len(table)) for array_name, array in arrays.items()}
        return cls(schema, np.diff(offsets), offsets[:-1], sources, table.select_columns(()))

    @classmethod
    def from_store(cls, contents: StoreContents, set_name: str) -> DescriptorSet:
        schema, segments = contents.sets[set_name]
        table = contents.get_set_table(set_name)
        clip_segments = make_object_array([*segments, None])[table.get_column("segment")]  # the last is NO_SEGMENT
        return cls(
            schema,
            table.get_column("rows"),
            table.get_column("start"),
            dict.fromkeys(get_array_formats(schema), clip_segments),
            table.select_columns(["hash"]),
            () if schema.scale is None else (partial(dequantize_rows, schema.scale),),
        )

    def __getitem__(self, index: ClipIndex) -> DescriptorSet:
        return replace(
            self,
            sizes=self.sizes[index],
            starts=self.starts[index],
            sources={array_name: arrays[index] for array_name, arrays in self.sources.items()},
            hashes=self.hashes[index],
        )

    def get_rows(self, array_name: ArrayName = "descriptors") -> LazyRows:
        """Return the concatenated descriptors or positions of all clips, without reading them."""
        schema = self.schema
        if array_name == "descriptors":
            rows = LazyRows.from_runs(self.sources[array_name], self.starts, self.sizes, schema.n_dims, schema.dtype)
            rows = replace(rows, transforms=self.transforms) if self.transforms else rows
        elif schema.has_positions or not self.sizes.any():
            # Without positions there are no rows here, so the fallback sources are never read.
            sources = self.sources.get(array_name, self.sources["descriptors"])
            rows = LazyRows.from_runs(sources, self.starts, self.sizes, POSITION_DIMS, POSITION_DTYPE)
        else:
            raise InputError("These clips have no positions. Pass `positions` when creating the collection.")
        is_stored = len(rows.sources) > 0 and isinstance(rows.sources[0], StoreSegment)
        return _open_segment_arrays(rows, array_name) if is_stored else rows

    def get_arrays(self) -> dict[ArrayName, LazyRows]:
        return {array_name: self.get_rows(array_name) for array_name in get_array_formats(self.schema)}

    def map_descriptors(
        self, transform: RowTransform, schema: DescriptorSchema, step_fingerprints: tuple[str, ...]
    ) -> DescriptorSet:
        """Return this set with `transform` applied when descriptors are read. `schema` describes its output."""
        # The scale, the record of the import and the stored hashes do not describe the transformed descriptors.
        return replace(
            self,
            schema=replace(schema, scale=None, column_names=None, import_options=None),
            hashes=self.hashes.select_columns(()),
            transforms=(*self.transforms, transform),
            step_fingerprints=(*self.step_fingerprints, *step_fingerprints),
        )
