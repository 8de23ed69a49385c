"""Encoding of clips into the parts of an output, skipping the parts that an interrupted run has written."""

import logging
from collections.abc import Callable
from functools import partial
from itertools import batched
from typing import NamedTuple

import numpy as np

from dhbow.encoders.aggregation import Finalization, PartialAggregate, finalize_aggregate, has_sparse_output
from dhbow.encoders.blocks import EncodingJob, encode_groups
from dhbow.filesystem.shared_directory import SharedDirectory
from dhbow.kernels.encoding.csr import SparseRows
from dhbow.persistence.vector_formats import VECTOR_DTYPE
from dhbow.persistence.vector_parts import CompletedParts, Part, PartFiles, count_entries, iter_dense_batches, to_dense
from dhbow.utils.runtime import limit_blas_threads
from dhbow.utils.typing import Vectors

type Postprocess = Callable[[Vectors], Vectors]

_PARTS_PER_CHECK = 16
_MAX_GATHERED_PARTS = 64

log = logging.getLogger("dhbow")


class PartConversion(NamedTuple):
    """The steps from a group's sums to its part."""

    is_sparse: bool  # whether the output is sparse, after `postprocess`
    postprocess: Postprocess | None
    serialize: Callable[[Part], Part] | None = None

    def _apply_postprocess(self, postprocess: Postprocess, part: Part, keeps_sparse: bool) -> Part:
        inputs = [part.to_scipy()] if keeps_sparse and isinstance(part, SparseRows) else iter_dense_batches(part)
        with limit_blas_threads():
            outputs = [postprocess(vectors).astype(VECTOR_DTYPE, copy=False) for vectors in inputs]
        if self.is_sparse:
            return SparseRows.stack(list(map(SparseRows.from_matrix, outputs)))
        return np.concatenate(outputs)

    def make_part(self, finalizations: list[Finalization], aggregate: PartialAggregate) -> Part:
        part = finalize_aggregate(finalizations, aggregate)
        if self.postprocess is not None:
            part = self._apply_postprocess(self.postprocess, part, has_sparse_output(finalizations))
        if self.serialize is not None:
            return self.serialize(part)
        # A sparse entry takes twice the space of a dense value.
        if isinstance(part, SparseRows) and not self.is_sparse and 2 * len(part.values) > part.n_rows * part.n_columns:
            return to_dense(part)
        return part


def _finalize_to_file(
    files: PartFiles, conversion: PartConversion, finalizations: list[Finalization], aggregate: PartialAggregate
) -> np.ndarray:
    part = conversion.make_part(finalizations, aggregate)
    files.write(aggregate.first_clip, part)
    return count_entries(part)


class PartEncoder:
    """The state of a job that writes one part for each of `groups`."""

    def __init__(self, job: EncodingJob, groups: list[slice], files: PartFiles, directory: SharedDirectory) -> None:
        self._job = job
        self._groups = groups
        self._files = files
        self._directory = directory
        self._entry_counts: dict[int, np.ndarray] = {}  # of each valid part, by its first clip

    @property
    def missing_groups(self) -> list[slice]:
        return [group for group in self._groups if group.start not in self._entry_counts]

    def find_valid_parts(self) -> None:
        """Verify the files of the missing groups, and record those that are valid."""
        first_clips = self._files.list_existing([group.start for group in self.missing_groups])
        tasks = list(batched(first_clips, _PARTS_PER_CHECK, strict=False))
        for entry_counts in self._directory.run_blocks("check", self._files.inspect_parts, tasks):
            self._entry_counts |= entry_counts

    def _encode_in_tasks(self, conversion: PartConversion) -> None:
        groups = self.missing_groups
        finalize = self._directory.guard_task(partial(_finalize_to_file, self._files, conversion))
        for group, entry_counts in zip(groups, encode_groups(self._job, groups, finalize), strict=True):
            self._entry_counts[group.start] = entry_counts

    def _encode_through_client(self, conversion: PartConversion) -> None:
        """Gather a bounded number of parts at a time from the workers, and write them from this process."""
        for groups in batched(self.missing_groups, _MAX_GATHERED_PARTS, strict=False):
            for group, part in zip(groups, encode_groups(self._job, list(groups), conversion.make_part), strict=True):
                self._files.write(group.start, part)
                self._entry_counts[group.start] = count_entries(part)

    def encode_missing_parts(self, conversion: PartConversion) -> CompletedParts:
        if self._entry_counts:
            log.info("Resuming from the vectors in %s", self._directory.location)
        if not self._directory.has_access_failed:
            with self._directory.catch_access_error():
                self._encode_in_tasks(conversion)
        if self._directory.has_access_failed:
            self.find_valid_parts()  # other workers may have had access
            self._encode_through_client(conversion)
        first_clips = [group.start for group in self._groups]
        indptr = np.cumsum(np.concatenate([[0], *(self._entry_counts[first_clip] for first_clip in first_clips)]))
        return CompletedParts(self._files, first_clips, indptr, self._directory)
