"""Division of an encoding job into groups of clips and blocks of rows, and its execution.

A group is a range of clips that one task finalizes. It is also one chunk of streamed output, so each chunk has one
writer. A block is a range of a group's rows that one call accumulates. Both depend only on the sizes of the clips and
of the vectors, so results do not depend on chunks or workers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from dhbow.data.collection import Collection
from dhbow.data.lazy_rows import LazyRows, should_run_in_process
from dhbow.encoders.aggregation import (
    Aggregation,
    EncodingBlock,
    Finalization,
    PartialAggregate,
    VectorBatch,
    accumulate_block,
    accumulate_sets,
    combine_aggregates,
    count_features,
    extract_finalization,
    finalize_aggregate,
    has_sparse_output,
)
from dhbow.encoders.block_plan import BlockPlan, SetRows
from dhbow.filesystem.preflight import check_memory
from dhbow.kernels.encoding.csr import SparseRows
from dhbow.parallel.lazy_reduction import reduce_blocks_lazily, stack_arrays
from dhbow.parallel.map_reduce import run_reduction
from dhbow.parallel.reduction import Reduction
from dhbow.parallel.scheduler import is_in_process
from dhbow.utils.slicing import get_block_size, make_slices, partition_by_size
from dhbow.utils.typing import Vectors

if TYPE_CHECKING:
    import dask.array as da

VECTOR_DTYPE = np.dtype(np.float32)

_FLOAT32 = np.dtype(np.float32)  # comparing with a dtype is faster than with a type
_MAX_GROUP_VALUES = 2**20
_MAX_GROUP_CLIPS = 1024


class EncodingJob(NamedTuple):
    aggregations: list[Aggregation]
    clips: Collection
    # The dimensionality of each descriptor set in training. That of `clips` may be 0 if no clip has rows.
    set_widths: list[int]

    @property
    def runs_in_process(self) -> bool:
        return all(should_run_in_process(clips.get_rows()) for clips in self.clips.split_sets())


def get_dense_group_size(aggregations: Sequence[Finalization]) -> int:
    """Return the number of clips in a group of dense vectors."""
    return min(max(1, _MAX_GROUP_VALUES // count_features(aggregations)), _MAX_GROUP_CLIPS)


def plan_groups(job: EncodingJob) -> list[slice]:
    clips = job.clips
    if not all(aggregation.is_sparse for aggregation in job.aggregations):
        return make_slices(len(clips), get_dense_group_size(job.aggregations))
    # Sparse sums grow with the number of rows instead of features, so the best group is a single block.
    block_size = get_block_size(max(set_clips.width for set_clips in clips.split_sets()))
    if 0 < clips.n_rows <= block_size:
        return [slice(0, len(clips))]
    return partition_by_size(clips.sizes + 1, block_size * 3 // 4)


def _make_reduction[Result](
    aggregations: list[Aggregation], finalize: Callable[[list[Finalization], PartialAggregate], Result]
) -> Reduction[list[EncodingBlock], PartialAggregate, Result]:
    return Reduction(
        partial(accumulate_sets, aggregations),
        partial(combine_aggregates, [aggregation.n_cells for aggregation in aggregations]),
        partial(finalize, list(map(extract_finalization, aggregations))),
    )


def _plan_blocks(job: EncodingJob, groups: list[slice], is_deferred: bool = False) -> tuple[BlockPlan, list[int]]:
    """Return the blocks of `groups`, and the number of blocks in each group."""
    sets = []
    for set_index, (clips, n_dims) in enumerate(zip(job.clips.split_sets(), job.set_widths, strict=True)):
        rows = clips.get_rows().as_floats()
        if not clips.n_rows:
            rows = LazyRows.from_array(np.empty((0, n_dims), np.float32))
        has_pyramid = any(item.pyramid and item.set_index == set_index for item in job.aggregations)
        positions = clips.get_rows("positions") if has_pyramid else None
        if is_deferred:
            rows = rows.defer()
            positions = None if positions is None else positions.defer()
        sets.append(SetRows(rows, positions, np.concatenate([[0], np.cumsum(clips.sizes)])))
    return BlockPlan.from_groups(groups, sets)


def encode_groups[Result](
    job: EncodingJob,
    groups: list[slice],
    finalize: Callable[[list[Finalization], PartialAggregate], Result],
    on_gather: Callable[[Result], object] | None = None,
) -> list[Result]:
    """Accumulate the sums of each group in parallel, and return the result of `finalize` for each.

    `on_gather` is passed to `run_reduction`.
    """
    blocks, block_counts = _plan_blocks(job, groups)
    reduction = _make_reduction(job.aggregations, finalize)
    in_process = all(should_run_in_process(rows) for rows, _, _ in blocks.sets)
    return run_reduction("encode", reduction, blocks, block_counts, in_process, on_gather=on_gather)


def _make_vector_chunk(chunk_type: type, batches: list[VectorBatch], clip_slice: slice) -> Vectors:
    """Return the rows `clip_slice` of the concatenated `batches`, as an ndarray or in a CSR class of SciPy."""
    if isinstance(batches[0], np.ndarray):
        return stack_arrays(cast("list[np.ndarray]", batches), clip_slice)
    matrix = SparseRows.stack(cast("list[SparseRows]", batches)).slice_rows(clip_slice.start, clip_slice.stop)
    if chunk_type is np.ndarray:
        return matrix.add_to(np.zeros((matrix.n_rows, matrix.n_columns), VECTOR_DTYPE))
    # `to_scipy` follows scikit-learn's configuration, which other threads and workers do not share.
    return chunk_type(matrix.to_scipy())


def encode_lazily(job: EncodingJob) -> da.Array:
    """Return a Dask array whose value is that of `encode_collection`. Nothing is computed or submitted."""
    aggregations = job.aggregations
    groups = plan_groups(job)
    blocks, block_counts = _plan_blocks(job, groups, is_deferred=True)
    empty_result = _make_output(aggregations, 0, [])
    return reduce_blocks_lazily(
        "encode",
        _make_reduction(aggregations, finalize_aggregate),
        blocks,
        block_counts,
        row_counts=[group.stop - group.start for group in groups],
        make_chunk=partial(_make_vector_chunk, type(empty_result)),
        empty_result=empty_result,
    )


def _copy_batch(vectors: np.ndarray, batch: VectorBatch, first_clip: int) -> None:
    """Copy `batch` to ``vectors[first_clip:]``, which must be zero."""
    if isinstance(batch, SparseRows):
        batch.add_to(vectors, first_clip)
    else:
        vectors[first_clip : first_clip + len(batch)] = batch


def _finalize_into(vectors: np.ndarray, finalizations: list[Finalization], aggregate: PartialAggregate) -> None:
    _copy_batch(vectors, finalize_aggregate(finalizations, aggregate), aggregate.first_clip)


def _finalize_with_offset(finalizations: list[Finalization], aggregate: PartialAggregate) -> tuple[VectorBatch, int]:
    return finalize_aggregate(finalizations, aggregate), aggregate.first_clip


def _make_output(aggregations: list[Aggregation], n_clips: int, batches: list[VectorBatch]) -> Vectors:
    """Return the output of `transform` from each group's vectors. A dense output has at most one group."""
    if has_sparse_output(aggregations):
        matrices = [batch if isinstance(batch, SparseRows) else SparseRows.from_matrix(batch) for batch in batches]
        if not matrices:
            matrices = [SparseRows.from_matrix(np.zeros((0, count_features(aggregations)), VECTOR_DTYPE))]
        return SparseRows.stack(matrices).to_scipy()
    if len(batches) == 1 and isinstance(batches[0], np.ndarray):
        # A result from a cluster may be an unaligned or read-only view of a message.
        return np.require(batches[0], requirements=["A", "W"])
    vectors = np.zeros((n_clips, count_features(aggregations)), VECTOR_DTYPE)
    for batch in batches:
        _copy_batch(vectors, batch, 0)
    return vectors


def encode_collection(job: EncodingJob) -> Vectors:
    """Return the vectors of all clips in memory."""
    aggregations, clips, _ = job
    groups = plan_groups(job)
    if not has_sparse_output(aggregations):
        n_features = count_features(aggregations)
        check_memory(VECTOR_DTYPE.itemsize * n_features * len(clips), f"{len(clips):,} vectors", "use `transform_to`")
        if len(groups) > 1:
            # Each batch is copied to the result as soon as it is finished, so the vectors are never in memory twice.
            vectors = np.zeros((len(clips), n_features), VECTOR_DTYPE)
            if is_in_process(job.runs_in_process):
                encode_groups(job, groups, partial(_finalize_into, vectors))
            else:
                encode_groups(job, groups, _finalize_with_offset, lambda result: _copy_batch(vectors, *result))
            return vectors
    return _make_output(aggregations, len(clips), encode_groups(job, groups, finalize_aggregate))


def get_single_block_offsets(clips: object, n_dims: int) -> list[int] | None:
    """Return the row offsets of `clips` if it is a list of (n, n_dims) float32 arrays that fits in a block, or None."""
    if type(clips) is not list or not 0 < len(clips) <= _MAX_GROUP_CLIPS:
        return None
    row_shape = (n_dims,)
    for clip in clips:
        if type(clip) is not np.ndarray or clip.dtype != _FLOAT32 or clip.shape[1:] != row_shape:
            return None
    clip_offsets = [0, *accumulate(map(len, clips))]
    return clip_offsets if clip_offsets[-1] <= get_block_size(n_dims) else None


def can_encode_arrays(aggregations: list[Aggregation], n_clips: int) -> bool:
    """Return whether the clips of a single block need no positions, and form a single group."""
    if any(aggregation.pyramid for aggregation in aggregations):
        return False
    return all(aggregation.is_sparse for aggregation in aggregations) or n_clips <= get_dense_group_size(aggregations)


def encode_arrays(aggregations: list[Aggregation], arrays: list[np.ndarray], clip_offsets: list[int]) -> Vectors:
    """Encode a single block without a Collection, whose construction takes longer than encoding a clip."""
    rows = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
    aggregate = accumulate_block(aggregations, EncodingBlock(0, np.array(clip_offsets), rows, None))
    batch = finalize_aggregate(aggregations, aggregate)
    return _make_output(aggregations, len(arrays), [batch])
