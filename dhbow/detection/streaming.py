"""Applies a fitted detector to a stream of descriptors, keeping only the recent ones in memory."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from dhbow.detection.detector import Detector
from dhbow.detection.inference import Detections, SegmentFinder, SegmentOptions, make_window_classifier
from dhbow.detection.results import Segment
from dhbow.detection.time_bins import assign_bins, count_steps, merge_bins
from dhbow.encoders.pipeline_utils import EncoderLike
from dhbow.errors import InputError
from dhbow.features.base import DescriptorBatch
from dhbow.utils.runtime import limit_blas_threads

_EXPECTED_BATCH_ROWS = 4096
_STEPS_PER_BATCH = 32


class StreamDetector:
    """Takes one recording's descriptors in roughly ascending time, and returns its segments as they become final."""

    def __init__(
        self, encoder: EncoderLike, detector: Detector, options: SegmentOptions, *, keeps_probabilities: bool = True
    ) -> None:
        self.finder = SegmentFinder(detector, options, keeps_probabilities=keeps_probabilities)
        self._classifier = make_window_classifier(encoder, detector, _EXPECTED_BATCH_ROWS)
        self.binner = self._classifier.encoder.binner
        self._bins = self.binner.empty_bins
        self.n_sets = 1 + self.binner.aggregations[-1].set_index
        self._pending_batches: list[list[DescriptorBatch]] = [[] for _ in range(self.n_sets)]
        self._n_steps = 0  # whose responses have been computed
        # The number of bins after a step whose descriptors its window needs.
        self._radius = self._classifier.encoder.radius + max(map(self.binner.get_radius, range(self.n_sets)))

    @property
    def delay(self) -> float:
        """The maximum time from the end of a segment to the `complete_time` at which it is returned."""
        return self.finder.delay + (self._radius + 1) * self.binner.hop

    def add_batch(self, set_index: int, batch: DescriptorBatch) -> None:
        rows, positions = batch
        if len(rows) == 0:
            return
        if self._n_steps and assign_bins(positions[:, 2], self.binner.hop).min() < self._n_steps - 1 + self._radius:
            raise InputError(
                f"The extractor of descriptor set {set_index} yielded a descriptor for the time "
                f"{positions[:, 2].min():.1f} s later than its `max_delay` allows. Increase that property."
            )
        self._pending_batches[set_index].append(batch)

    def _bin_pending_rows(self, stop_bin: int) -> None:
        """Add the pending rows before `stop_bin` to the bins. Later ones could be far away, and would widen those."""
        partial_bins = [self._bins]
        for set_index, batches in enumerate(self._pending_batches):
            if batches:
                rows, positions = map(np.concatenate, zip(*batches, strict=True))
                bin_indices = assign_bins(positions[:, 2], self.binner.hop)
                is_due = bin_indices < stop_bin
                partial_bins.append(
                    self.binner.bin_rows(set_index, rows[is_due], positions[is_due, :2], bin_indices[is_due])
                )
                batches[:] = [] if is_due.all() else [(rows[~is_due], positions[~is_due])]
        self._bins = merge_bins(partial_bins)

    def _process_steps(self, stop_step: int) -> list[Segment]:
        segments = []
        while self._n_steps < stop_step:
            step_indices = np.arange(self._n_steps, min(self._n_steps + _STEPS_PER_BATCH, stop_step))
            self._n_steps += len(step_indices)
            with limit_blas_threads():
                self._bin_pending_rows(self._n_steps - 1 + self._radius)
                responses = self._classifier.compute_responses(self._bins, step_indices)
            segments += self.finder.add_responses(responses)
            self._bins = self._bins.select_range(self._n_steps - self._classifier.encoder.radius, self._bins.stop)
        return segments

    def advance(self, complete_time: float, min_steps: int = 1) -> list[Segment]:
        """Return the new segments, given that all descriptors before `complete_time` have been added."""
        stop_step = math.floor(complete_time / self.binner.hop) - self._radius + 1
        return self._process_steps(stop_step) if stop_step >= self._n_steps + min_steps else []

    def finish(self, duration: float) -> list[Segment]:
        return self._process_steps(count_steps(duration, self.binner.hop)) + self.finder.finish(duration)


def detect_in_batches(
    stream: StreamDetector,
    batches: Iterable[tuple[int, DescriptorBatch]],
    get_duration: Callable[[], float],
    max_delay: float,
) -> Detections:
    """Return the detections in `batches`, each of which has the index of its descriptor set.

    No descriptor is over `max_delay` seconds older than an earlier one. `get_duration` is called after the last batch,
    because a video's duration is unknown until it is decoded.
    """
    segments = []
    latest_time = 0.0
    # A network may lag far behind the other extractors, because each of its threads holds some frames.
    network_times = {index: 0.0 for index in range(stream.n_sets) if stream.binner.get_radius(index)}
    for set_index, (rows, positions) in batches:
        if len(rows):
            stream.add_batch(set_index, (rows, positions))
            batch_time = float(positions[:, 2].max())
            latest_time = max(latest_time, batch_time)
            if set_index in network_times:
                network_times[set_index] = batch_time
            complete_time = min([latest_time, *network_times.values()]) - max_delay
            segments += stream.advance(complete_time, _STEPS_PER_BATCH)
    return stream.finder.make_detections(segments + stream.finish(get_duration()))
