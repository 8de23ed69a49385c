"""The three phases of encoding: accumulate sums over a block of rows, combine the blocks' sums, and finalize them.

A region is the set of rows that one sum covers: a clip, or one of a clip's six disjoint subsets for the pyramid.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import NamedTuple, cast

import numpy as np

from dhbow.data.lazy_rows import LazyRows, RowTransform, apply_transforms
from dhbow.kernels.core.arrays import as_readonly
from dhbow.kernels.encoding.csr import SparseRows
from dhbow.kernels.encoding.pyramid import PYRAMID_CELLS, REGION_CELLS, assign_regions, sum_regions_into_cells

type VectorBatch = np.ndarray | SparseRows

_NO_POSITIONS = as_readonly(np.empty((0, 3), np.float32))


def count_cells(pyramid: bool) -> int:
    return PYRAMID_CELLS if pyramid else 1


@dataclass(frozen=True, kw_only=True)
class Finalization[Sums: VectorBatch]:
    """The fields of an `Aggregation` that convert its sums to features. They do not reference the codebooks."""

    finalize: Callable[[Sums], Sums]
    cell_length: int
    pyramid: bool = False
    is_sparse: bool = False
    sparse_output: bool = False
    weight: float = 1.0
    adds_to_previous: bool = False

    @property
    def n_cells(self) -> int:
        """Number of cells per clip: 6 with the pyramid, and otherwise 1."""
        return count_cells(self.pyramid)

    @property
    def n_features(self) -> int:
        """Number of features per clip."""
        return self.n_cells * self.cell_length


@dataclass(frozen=True)
class Aggregation[Rows: np.ndarray | list[np.ndarray], Sums: VectorBatch](Finalization[Sums]):
    """A sum over a clip's descriptors, and the function that converts that sum to features.

    `Encoder.make_aggregations` returns one for each consecutive range of an encoder's features. dhbow divides the
    descriptors into blocks, calls `accumulate` on each block in parallel, adds the results of the blocks that contain
    the same clip, and calls `finalize`. Both functions must be picklable, and must not modify their arguments.

    A new encoder needs only the first four parameters. dhbow's histograms and composite encoders set the others.

    Parameters
    ----------
    accumulate : callable
        Function ``accumulate(rows, region_indices, n_regions)`` that returns an (n_regions, n_sums) array of sums.
        `rows` is an (n_rows, n_dims) floating-point array, which may have no rows. ``region_indices[i]`` is the sum to
        which row i contributes. A region is a clip, or a sixth of a clip with the pyramid.
    finalize : callable
        Function ``finalize(sums)`` that maps (n_cells, n_sums) sums to (n_cells, cell_length) features, row by row.
        A row of zeros, which comes from a cell without descriptors, should give zeros. This function is sent with
        many tasks, so it should not reference large arrays.
    cell_length : int
        Number of features per clip, or per cell with the pyramid.
    pyramid : bool, default=False
        Whether to concatenate the features of six spatio-temporal cells. Requires descriptor positions.
    is_sparse : bool, default=False
        Whether both functions return dhbow's internal CSR matrices instead of arrays.
    sparse_output : bool, default=False
        Whether `transform` returns a sparse matrix. Requires `is_sparse`.
    weight : float, default=1.0
        Factor applied to the features.
    adds_to_previous : bool, default=False
        Whether the features are added to those of the previous aggregation instead of appended.
    accepts_fragments : bool, default=False
        Whether `rows` is a list of consecutive arrays, which avoids copying them into one.
    transforms : tuple of callable, default=()
        Functions applied in order to `rows` before `accumulate`.
    set_index : int, default=0
        Index of the descriptor set that `rows` come from. It never decreases from one aggregation to the next.
    time_radius : float, default=0
        Seconds before and after its time during which a descriptor counts in a detector's windows.

    See Also
    --------
    Encoder : Shows a complete encoder.
    """

    accumulate: Callable[[Rows, np.ndarray, int], Sums]
    _: KW_ONLY
    accepts_fragments: bool = False
    transforms: tuple[RowTransform, ...] = ()
    set_index: int = 0
    time_radius: float = 0


def extract_finalization(aggregation: Aggregation) -> Finalization:
    """Return a copy without `accumulate` and `transforms`, whose codebooks would be sent with each finalizing task."""
    return Finalization(**{field.name: getattr(aggregation, field.name) for field in fields(Finalization)})


def count_features(aggregations: Sequence[Finalization]) -> int:
    return sum(aggregation.n_features for aggregation in aggregations if not aggregation.adds_to_previous)


def has_sparse_output(aggregations: Sequence[Finalization]) -> bool:
    return any(aggregation.sparse_output for aggregation in aggregations)


class EncodingBlock(NamedTuple):
    """Consecutive rows, whose first and last clips may continue in the adjacent blocks."""

    first_clip: int
    clip_offsets: np.ndarray  # the block's clip i has the rows clip_offsets[i]:clip_offsets[i + 1]
    rows: LazyRows | np.ndarray
    positions: LazyRows | None


class PartialAggregate(NamedTuple):
    """The sums of consecutive clips over one or more blocks."""

    first_clip: int
    n_clips: int
    # For each aggregation, an (n_clips, n_cells, n_sums) array, or SparseRows with a row for each region.
    sums: Sequence[VectorBatch]


def prepare_rows(aggregation: Aggregation, rows: LazyRows | np.ndarray) -> np.ndarray | list[np.ndarray]:
    """Read and transform `rows` into the first argument of `aggregation.accumulate`."""
    if isinstance(rows, LazyRows):
        if aggregation.accepts_fragments:
            return rows.read_fragments(aggregation.transforms)
        rows = rows.read()
    rows = apply_transforms(aggregation.transforms, rows)
    return [rows] if aggregation.accepts_fragments else rows


def accumulate_block(aggregations: Sequence[Aggregation], block: EncodingBlock) -> PartialAggregate:
    positions = _NO_POSITIONS if block.positions is None else as_readonly(block.positions.read())
    n_clips = len(block.clip_offsets) - 1
    rows = block.rows
    if isinstance(rows, LazyRows) and len(aggregations) > 1:
        rows = rows.read()  # once for all aggregations
    all_sums = []
    for aggregation in aggregations:
        n_cells = aggregation.n_cells
        region_indices = assign_regions(as_readonly(block.clip_offsets), positions, n_cells)
        sums = aggregation.accumulate(prepare_rows(aggregation, rows), region_indices, n_clips * n_cells)
        all_sums.append(sums if aggregation.is_sparse else sums.reshape(n_clips, n_cells, -1))
    return PartialAggregate(block.first_clip, n_clips, all_sums)


def accumulate_sets(aggregations: Sequence[Aggregation], blocks: Sequence[EncodingBlock]) -> PartialAggregate:
    """Accumulate one block of each descriptor set. The blocks have the same clips."""
    all_sums: list[VectorBatch] = []
    for set_index, block in enumerate(blocks):
        aggregate = accumulate_block([item for item in aggregations if item.set_index == set_index], block)
        all_sums += aggregate.sums
    return aggregate._replace(sums=all_sums)


def _add_sparse_batches(batches: Sequence[SparseRows], row_offsets: list[int], n_rows: int) -> SparseRows:
    """Return the sum of `batches`, each of which starts at its row offset."""
    targets = [offset + np.arange(batch.n_rows) for batch, offset in zip(batches, row_offsets, strict=True)]
    return SparseRows.stack(batches).sum_rows(np.concatenate(targets)[:, None], n_rows)


def _add_dense_batches(batches: Sequence[np.ndarray], row_offsets: list[int], n_rows: int) -> np.ndarray:
    """Return the sum of `batches`, each of which starts at its row offset."""
    sums = np.zeros((n_rows, *batches[0].shape[1:]), batches[0].dtype)
    for batch, offset in zip(batches, row_offsets, strict=True):
        sums[offset : offset + len(batch)] += batch
    return sums


def add_batches(batches: Sequence[VectorBatch], row_offsets: list[int], n_rows: int) -> VectorBatch:
    """Return the sum of `batches`, which are all sparse or all dense, and each of which starts at its row offset."""
    if isinstance(batches[0], SparseRows):
        return _add_sparse_batches(cast("Sequence[SparseRows]", batches), row_offsets, n_rows)
    return _add_dense_batches(cast("Sequence[np.ndarray]", batches), row_offsets, n_rows)


def combine_aggregates(cell_counts: list[int], aggregates: list[PartialAggregate]) -> PartialAggregate:
    """Add the sums of adjacent blocks, which may overlap in one clip. `cell_counts` has each aggregation's n_cells."""
    first_clip = aggregates[0].first_clip
    clip_offsets = [aggregate.first_clip - first_clip for aggregate in aggregates]
    n_clips = clip_offsets[-1] + aggregates[-1].n_clips
    all_sums: list[VectorBatch] = []
    for index, n_cells in enumerate(cell_counts):
        batches = [aggregate.sums[index] for aggregate in aggregates]
        rows_per_clip = n_cells if isinstance(batches[0], SparseRows) else 1
        row_offsets = [offset * rows_per_clip for offset in clip_offsets]
        all_sums.append(add_batches(batches, row_offsets, n_clips * rows_per_clip))
    return PartialAggregate(first_clip, n_clips, all_sums)


def _finalize_dense(finalization: Finalization[np.ndarray], sums: np.ndarray, n_clips: int) -> np.ndarray:
    if finalization.pyramid:
        sums = sum_regions_into_cells(as_readonly(sums))
    features = np.asarray(finalization.finalize(sums.reshape(-1, sums.shape[2])), np.float32)
    if features.size != n_clips * finalization.n_features:
        raise ValueError(
            f"Aggregation.finalize returned shape {features.shape}, but `cell_length={finalization.cell_length}` "
            f"implies {(n_clips * finalization.n_cells, finalization.cell_length)}."
        )
    features = features.reshape(n_clips, -1)
    return features if finalization.weight == 1 else features * finalization.weight


def _finalize_sparse(finalization: Finalization[SparseRows], sums: SparseRows, n_clips: int) -> SparseRows:
    if finalization.pyramid:
        cell_indices = PYRAMID_CELLS * np.arange(n_clips)[:, None, None] + REGION_CELLS
        sums = sums.sum_rows(cell_indices.reshape(sums.n_rows, -1), sums.n_rows)
    features = finalization.finalize(sums).reshape_rows(finalization.n_cells)
    return features if finalization.weight == 1 else features._replace(values=features.values * finalization.weight)


def _concatenate_sparse(
    batches: list[VectorBatch], column_offsets: list[int], n_clips: int, n_features: int
) -> SparseRows:
    shifted_batches = []
    for batch, column_offset in zip(batches, column_offsets, strict=True):
        matrix = batch if isinstance(batch, SparseRows) else SparseRows.from_matrix(batch)
        shifted_batches.append(matrix._replace(indices=matrix.indices + column_offset, n_columns=n_features))
    return _add_sparse_batches(shifted_batches, [0] * len(batches), n_clips)


def _concatenate_dense(
    batches: list[VectorBatch], column_offsets: list[int], n_clips: int, n_features: int
) -> np.ndarray:
    vectors = np.zeros((n_clips, n_features), np.float32)
    for batch, column_offset in zip(batches, column_offsets, strict=True):
        if isinstance(batch, SparseRows):
            batch.add_to(vectors, first_column=column_offset)
        else:
            vectors[:, column_offset : column_offset + batch.shape[1]] += batch
    return vectors


def finalize_aggregate(aggregations: Sequence[Finalization], aggregate: PartialAggregate) -> VectorBatch:
    """Return the clips' vectors. They are sparse if all aggregations are, or if one has `sparse_output`."""
    batches: list[VectorBatch] = []
    for aggregation, sums in zip(aggregations, aggregate.sums, strict=True):
        if isinstance(sums, SparseRows):
            batches.append(_finalize_sparse(aggregation, sums, aggregate.n_clips))
        else:
            batches.append(_finalize_dense(aggregation, sums, aggregate.n_clips))
    if len(batches) == 1:
        return batches[0]

    n_features = 0
    column_offsets = []
    for aggregation in aggregations:
        if not aggregation.adds_to_previous:
            n_features += aggregation.n_features
        column_offsets.append(n_features - aggregation.n_features)
    if all(aggregation.is_sparse for aggregation in aggregations) or has_sparse_output(aggregations):
        return _concatenate_sparse(batches, column_offsets, aggregate.n_clips, n_features)
    return _concatenate_dense(batches, column_offsets, aggregate.n_clips, n_features)
