"""Decodes every decodable frame of a video, assigns its time, and records the intervals of `Damage`."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dhbow.data.schema import MAX_RECORDING_SECONDS, Damage
from dhbow.errors import VideoError
from dhbow.features.containers import Demuxer, VideoPacket, get_frame_rate
from dhbow.features.timestamps import FrameClock, FrameRateEstimator, TimedFrame, repair_packet_timestamps
from dhbow.parallel.cancellation import raise_if_cancelled
from dhbow.utils.validation import check_real

if TYPE_CHECKING:
    import av

_MAX_ERROR_DISTANCE = 1.0  # seconds between a gap and an error that explains it
_MIN_PAUSE_SECONDS = 0.5
_MIN_PAUSE_PERIODS = 5
_MAX_BRIDGED_SECONDS = 0.25  # motion is still estimated across a shorter loss
_MERGE_PERIODS = 2.5
_MAX_LISTED_INTERVALS = 10
_MAX_FRAME_RATE = 100_000
_MAX_RECENT_ERRORS = 256
_SECONDS_PER_DAY = 24 * 3600


@dataclass(frozen=True)
class DecodingOptions:
    """The parameters of `extract` that control decoding."""

    frame_rate: float | None = None
    max_lost: float = 0.25

    def __post_init__(self) -> None:
        if self.frame_rate is not None:
            check_real(self.frame_rate, "frame_rate", 1 / _MAX_FRAME_RATE, _MAX_FRAME_RATE)
        check_real(self.max_lost, "max_lost", 0, 1)


class Picture(NamedTuple):
    frame: av.VideoFrame
    pixel_aspect: float


class DecodedFrame(NamedTuple):
    picture: Picture
    time: float  # seconds since the first frame
    follows_loss: bool


def format_damage(damage: Sequence[Damage]) -> str:
    descriptions = [
        f"{cause} at {start:.2f} s" if start == end else f"{cause} from {start:.2f} s to {end:.2f} s"
        for start, end, cause in damage[:_MAX_LISTED_INTERVALS]
    ]
    if len(damage) > len(descriptions):
        descriptions.append(f"{len(damage) - len(descriptions)} more intervals")
    return "; ".join(descriptions)


def _is_near_interval(time: float, start: float, end: float) -> bool:
    return start - _MAX_ERROR_DISTANCE <= time <= end + _MAX_ERROR_DISTANCE


def _merge_intervals(intervals: Iterable[Damage], tolerance: float) -> list[Damage]:
    merged: list[Damage] = []
    for interval in sorted(intervals):
        if merged and merged[-1].cause == interval.cause and interval.start <= merged[-1].end + tolerance:
            merged[-1] = merged[-1]._replace(end=max(merged[-1].end, interval.end))
        else:
            merged.append(interval)
    return merged


class Decoder:
    """Iterates over a stream's frames. `duration`, `damage` and `clock_offset` are final once it has ended.

    A gap between frames is *lost* if a demuxer or decoder error is near it. Otherwise it is a pause, as a recorder
    with a motion trigger makes, which is reported but does not count toward `max_lost`.
    """

    def __init__(self, path: Path, stream: av.VideoStream, options: DecodingOptions) -> None:
        stated_rate = get_frame_rate(stream)
        frame_rate = stated_rate or options.frame_rate
        if frame_rate is None:
            raise VideoError("The video states no frame rate. Set `frame_rate` to its frames per second.")
        self.duration = 0.0
        self.damage: list[Damage] = []
        self.clock_offset = 0.0
        self.rate_estimator = FrameRateEstimator(frame_rate)
        self._stream = stream
        self._max_lost = options.max_lost
        self._has_timestamps = stated_rate is not None
        self._demuxer = Demuxer(path, stream, 1 / frame_rate)
        # Until `_finalize`, times are on the container's clock.
        self._repair_times: list[float] = []
        self._error_times: list[float] = []
        self._suspect_times: deque[float] = deque(maxlen=_MAX_RECENT_ERRORS)  # of errors, and of skipped bytes
        self._gaps: list[Damage] = []
        self._first_key_time: float | None = None  # if the stream starts with a key frame
        self._latest_time = 0.0
        self._clock = FrameClock(1 / frame_rate, self._repair_times.append)

    def _to_seconds(self, timestamp: int | None) -> float | None:
        time_base = self._stream.time_base
        if timestamp is None or not time_base or not self._has_timestamps:
            return None
        return float(timestamp) * time_base.numerator / time_base.denominator

    def _record_error(self, timestamp: int | None, is_certain: bool = True) -> None:
        time = self._to_seconds(timestamp)
        if time is None:
            time = self._latest_time
        self._suspect_times.append(time)
        if is_certain:
            self._error_times.append(time)

    def _decode_packet(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        import av

        try:
            return self._stream.decode(packet)
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            self._record_error(packet.pts if packet else None)
            return []

    def _decode_packets(self, packets: Iterable[VideoPacket]) -> Iterator[av.VideoFrame]:
        for index, item in enumerate(packets):
            raise_if_cancelled()
            packet = item.packet
            if index == 0 and packet.is_keyframe and not packet.is_discard:
                self._first_key_time = self._to_seconds(packet.pts)
            if packet.is_corrupt or item.follows_skipped_bytes:
                self._record_error(packet.pts, is_certain=packet.is_corrupt)
            yield from self._decode_packet(packet)
        yield from self._decode_packet(None)

    def _iter_pictures(self) -> Iterator[TimedFrame[Picture]]:
        stream = self._stream
        pixel_aspect = float(stream.sample_aspect_ratio or 1)
        # The codec's aspect ratio can change at a key frame. A different one in the container overrides it.
        follows_codec = pixel_aspect == float(stream.codec_context.sample_aspect_ratio or 1)
        packets: Iterable[VideoPacket] = self._demuxer
        if self._has_timestamps and stream.time_base:
            time_base = float(stream.time_base)
            packets = repair_packet_timestamps(packets, time_base, self._clock.period, self._repair_times.append)
        for frame in self._decode_packets(packets):
            if frame.is_corrupt:
                self._record_error(frame.pts)
            if follows_codec and frame.key_frame:
                pixel_aspect = float(stream.codec_context.sample_aspect_ratio or 1)
            yield TimedFrame(Picture(frame, pixel_aspect), self._to_seconds(frame.pts))

    def _record_gap(self, start: float, end: float) -> bool:
        """Classify an interval without frames, and return whether no motion may be estimated across it."""
        is_lost = any(_is_near_interval(time, start, end) for time in self._suspect_times)
        if is_lost:
            self._gaps.append(Damage(start, end, "lost frames"))
        elif end - start > max(_MIN_PAUSE_SECONDS, _MIN_PAUSE_PERIODS * self._clock.period):
            self._gaps.append(Damage(start, end, "no frames"))
        return is_lost and end - start > _MAX_BRIDGED_SECONDS

    def _choose_start_time(self, first_time: float) -> float:
        """Return the container's time at which the video starts.

        Frames before the first key frame were never viewable, so they do not count. A corrupt key frame does.
        """
        key_time = self._first_key_time
        if key_time is not None and key_time < first_time and self._suspect_times and not self._repair_times:
            return key_time
        return first_time

    def __iter__(self) -> Iterator[DecodedFrame]:
        start_time = None
        last_frame = None
        for picture, time in self._clock.assign_times(self._iter_pictures()):
            if start_time is None:
                start_time = self._choose_start_time(time)
                self._set_clock_offset(start_time)
                expected_time = start_time
            if time - start_time > MAX_RECORDING_SECONDS:
                max_days = MAX_RECORDING_SECONDS // _SECONDS_PER_DAY
                raise VideoError(f"The video has timestamps that span over {max_days} days, which is the maximum.")
            follows_loss = False
            if time - expected_time > self._clock.period / 2:
                follows_loss = self._record_gap(expected_time, time)
            expected_time = time + self._clock.period
            self._latest_time = time
            self.duration = expected_time - start_time
            last_frame = picture.frame
            self.rate_estimator.add_frame(time - start_time)
            yield DecodedFrame(picture, time - start_time, follows_loss)
        if start_time is None or last_frame is None:
            raise VideoError("The video contains no decodable frames.")
        self._finalize(start_time, last_frame)

    def _set_clock_offset(self, start_time: float) -> None:
        """Set `clock_offset`. A player counts from the start of the earliest stream, which may be audio."""
        container_start = self._stream.container.start_time  # type: ignore[attr-defined]
        if container_start is not None and not self._repair_times:
            self.clock_offset = max(round(start_time - container_start / 1e6, 3), 0.0)

    def _finalize(self, start_time: float, last_frame: av.VideoFrame) -> None:
        """Set the final `duration` and `damage`. Raise VideoError if more than `max_lost` of the video is lost."""
        display_seconds = self._to_seconds(last_frame.duration) or self._clock.period
        # An MP4 muxer stretches the frame before a wrong timestamp.
        if display_seconds > MAX_RECORDING_SECONDS or self._repair_times:
            display_seconds = self._clock.period
        self.duration = self._latest_time - start_time + display_seconds

        losses = self._collect_losses(start_time, self._latest_time + display_seconds)
        pauses = [gap for gap in self._gaps if gap.cause == "no frames"]
        repairs = self._collect_repairs(losses)
        self.damage = [
            Damage(round(max(start - start_time, 0), 3), round(max(end - start_time, 0), 3), cause)
            for start, end, cause in sorted([*losses, *pauses, *repairs])
        ]
        lost_fraction = sum(end - start for start, end, _ in losses) / self.duration
        if lost_fraction > self._max_lost:
            raise VideoError(
                f"The video has lost {lost_fraction:.0%} of its {self.duration:.1f} s ({format_damage(self.damage)}), "
                f"and the maximum is {self._max_lost:.0%}. Increase `max_lost` to use the remaining frames."
            )

    def _collect_losses(self, start_time: float, decoded_end: float) -> list[Damage]:
        """Return the lost and truncated intervals, and extend `duration` by those after `decoded_end`."""
        period = self._clock.period
        error_times = [time for time in self._error_times if start_time <= time < start_time + MAX_RECORDING_SECONDS]
        losses = [gap for gap in self._gaps if gap.cause == "lost frames"]
        losses += [Damage(time, time + period, "lost frames") for time in error_times]

        # Packets after the last frame may have been read, but have failed to decode.
        read_end = max(decoded_end, max(error_times, default=start_time) + period)
        if read_end > decoded_end + period / 2:
            losses.append(Damage(decoded_end, read_end, "lost frames"))
            self.duration = read_end - start_time
        losses = _merge_intervals(losses, _MERGE_PERIODS * period)

        missing_seconds = self._demuxer.measure_truncation()
        if missing_seconds is not None:
            missing_seconds = min(missing_seconds, MAX_RECORDING_SECONDS)
            truncation_time = start_time + self.duration
            losses.append(Damage(truncation_time, truncation_time + missing_seconds, "truncated"))
            self.duration += missing_seconds
        return losses

    def _collect_repairs(self, losses: Sequence[Damage]) -> list[Damage]:
        """Return the intervals of repaired timestamps.

        Those near `losses` are omitted: after a loss, a decoder emits its buffered frames late.
        """
        repairs = [
            Damage(time, time, "wrong timestamps")
            for time in self._repair_times
            if not any(_is_near_interval(time, start, end) for start, end, _ in losses)
        ]
        return _merge_intervals(repairs, _MAX_ERROR_DISTANCE)
