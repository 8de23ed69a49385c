"""Repairs a video's timestamps, so that a wrong one never shifts the times of other frames.

A long run of displaced timestamps is repaired on packets, which are small enough to look far ahead. Isolated and
reordered ones are repaired on decoded frames, which are in display order.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from statistics import median, median_low

from dhbow.features.containers import VideoPacket

MAX_PAUSE_SECONDS = 24 * 3600  # a longer jump means that the clock was reset, and is removed
_WINDOW_SIZE = 17  # packets or frames whose majority determines the current time
_LOOKAHEAD_PACKETS = 2048
_LOOKAHEAD_BYTES = 2**26
_MIN_PERIOD_SECONDS = 1e-6  # a shorter period could vanish in rounding when it is added to a time
_MIN_JUMP_SECONDS = 1.0
_MIN_JUMP_PERIODS = 20  # exceeds the distance by which B-frames are reordered
_MAX_REORDER_PERIODS = 8.5
_MAX_EDGE_GAP_SECONDS = 30.0  # between the first or the last frame and all the others
_MAX_DRIFT_SECONDS = 0.2  # between a frame's time and the one that a constant rate gives its number

type RepairCallback = Callable[[float], None]  # receives the time, in seconds, at which timestamps were wrong


def _get_timestamps(packets: Iterable[VideoPacket]) -> list[int]:
    return [item.packet.pts for item in packets if item.packet.pts is not None]


def _find_return_index(buffer: deque[VideoPacket], jump: int, min_jump: float) -> int | None:
    """Return the index of the packet at which a persistent step cancels `jump`, if there is one."""
    previous = None
    for index, item in enumerate(buffer):
        timestamp = item.packet.pts
        if timestamp is None:
            continue
        if previous is not None and abs(timestamp - previous + jump) < min_jump < abs(timestamp - previous):
            persistent_step = median_low(_get_timestamps(islice(buffer, index, index + _WINDOW_SIZE))) - previous
            if persistent_step * jump < 0:
                return index
        previous = timestamp
    return None


def repair_packet_timestamps(
    packets: Iterable[VideoPacket], time_base: float, period: float, on_repair: RepairCallback
) -> Iterator[VideoPacket]:
    """Yield the packets, with each run of displaced timestamps moved to follow the packets before it.

    A run is displaced if the timeline later returns from it, if it goes back in time as joined recordings do, or if it
    starts over `MAX_PAUSE_SECONDS` later. Any other step forward is a real gap.
    """
    source = iter(packets)
    buffer: deque[VideoPacket] = deque()
    min_jump = max(_MIN_JUMP_SECONDS, _MIN_JUMP_PERIODS * period) / time_base
    offset = 0  # for all later packets
    latest: int | None = None  # the largest accepted timestamp, before the offset

    def fill_buffer(n_packets: int) -> None:
        """Fill the buffer until it has `n_packets` packets or `_LOOKAHEAD_BYTES` bytes."""
        if len(buffer) >= n_packets:
            return
        n_bytes = sum(item.packet.size for item in buffer)
        while len(buffer) < n_packets and n_bytes < _LOOKAHEAD_BYTES:
            item = next(source, None)
            if item is None:
                return
            buffer.append(item)
            n_bytes += item.packet.size

    def handle_jump(timestamp: int, previous: int | None) -> int | None:
        """Return the new value of `latest`, for a head of the buffer that is far from the timeline."""
        nonlocal offset
        fill_buffer(_WINDOW_SIZE)
        window = _get_timestamps(islice(buffer, _WINDOW_SIZE))
        median_timestamp = median_low(window)
        if previous is None:
            return min(timestamp, median_timestamp)
        jump = timestamp - previous
        median_jump = median_timestamp - previous
        is_persistent = len(window) > _WINDOW_SIZE // 2 and abs(median_jump) > min_jump and median_jump * jump > 0
        if not is_persistent:
            return previous
        start = min(value for value in window if abs(value - timestamp) <= min_jump)
        shift = previous + round(period / time_base) - start
        fill_buffer(_LOOKAHEAD_PACKETS)
        return_index = _find_return_index(buffer, jump, min_jump)
        if return_index is not None:
            for item in islice(buffer, return_index):
                if item.packet.pts is not None:
                    item.packet.pts += shift
            on_repair((previous + offset) * time_base)
            return timestamp + shift
        if jump < 0 or jump * time_base > MAX_PAUSE_SECONDS:
            on_repair((previous + offset) * time_base)
            offset += shift
        return min(timestamp, median_timestamp)

    while True:
        if not buffer:
            buffer.extend(islice(source, 1))
        if not buffer:
            return
        packet = buffer[0].packet
        timestamp = packet.pts
        if timestamp is not None:
            if latest is not None and abs(timestamp - latest) <= min_jump:
                latest = max(latest, timestamp)
            else:
                latest = handle_jump(timestamp, latest)
            if offset and packet.pts is not None:
                packet.pts += offset
        yield buffer.popleft()


@dataclass(slots=True)
class TimedFrame[Picture]:
    picture: Picture
    time: float | None  # seconds


class FrameClock:
    """Gives decoded frames strictly increasing times. `period` is the typical interval between recent frames."""

    def __init__(self, period: float, on_repair: RepairCallback) -> None:
        self.period = period
        self._on_repair = on_repair
        self._recent_intervals: deque[float] = deque(maxlen=_WINDOW_SIZE)

    def assign_times[Picture](self, frames: Iterable[TimedFrame[Picture]]) -> Iterator[tuple[Picture, float]]:
        """Yield each picture with its time. One that the decoder emits too late to have a slot is dropped."""
        source = iter(frames)
        # Pictures are large, so the window fills only when the timestamps are irregular.
        window: deque[TimedFrame[Picture]] = deque()
        previous: float | None = None
        while True:
            if not window:
                window.extend(islice(source, 1))
            if not window:
                return
            time = window[0].time
            if previous is None:
                window.extend(islice(source, 2))
                time = self._choose_first_time([frame.time for frame in window])
            elif time is None:
                time = self._choose_time(window, previous)
            elif not 0.5 * self.period < time - previous < 1.5 * self.period:
                window.extend(islice(source, _WINDOW_SIZE - len(window)))
                time = self._choose_time(window, previous)
            picture = window.popleft().picture
            if time is not None:
                if previous is not None:
                    self._recent_intervals.append(time - previous)
                previous = time
                yield picture, time

    def _choose_first_time(self, times: list[float | None]) -> float:
        match times:
            case [float(first), float(second), float(third)] if abs(third - second) < _MIN_JUMP_SECONDS:
                is_late = first > max(second, third)
                is_early = second - first > _MAX_EDGE_GAP_SECONDS
                if is_late or is_early:
                    self._on_repair(second)
                    return min(second, third) - (abs(third - second) or self.period)
        for index, time in enumerate(times):
            if time is not None:
                return time - index * self.period
        return 0.0

    def _choose_time[Picture](self, window: deque[TimedFrame[Picture]], previous: float) -> float | None:
        """Return the time of the first frame of `window`, whose timestamp does not simply follow `previous`."""
        if len(self._recent_intervals) > 2:
            self.period = max(median(self._recent_intervals), _MIN_PERIOD_SECONDS)
        head, *others = window
        next_slot = previous + self.period
        later_times = [frame.time for frame in others if frame.time is not None and frame.time > previous]
        next_time = min(later_times, default=float("inf"))
        has_free_slot = next_time - next_slot > self.period / 2
        if head.time is None:
            return next_slot
        if head.time > previous:
            gap = head.time - previous
            is_isolated_last_frame = not others and gap > max(_MAX_EDGE_GAP_SECONDS, _MIN_JUMP_PERIODS * self.period)
            is_plausible = gap <= MAX_PAUSE_SECONDS and not is_isolated_last_frame
            if head.time <= next_time and is_plausible:
                return head.time
            if not has_free_slot and head.time - next_time < _MAX_REORDER_PERIODS * self.period:
                # AVI labels B-frames in decoding order: the frames are in order, and their timestamps are not.
                swapped_frame = next(frame for frame in others if frame.time == next_time)
                swapped_frame.time = head.time
                return next_time
            # Either the head is ahead of its slot, or it follows a gap and a frame from before the gap is late.
            n_preceding = sum(time < head.time for time in later_times)
            fills_slot = has_free_slot and head.time - next_time < (n_preceding + 1) * self.period
            if is_plausible and not fills_slot and 2 * n_preceding < len(later_times):
                return head.time
        if abs(head.time - next_slot) > _MIN_JUMP_SECONDS:
            self._on_repair(previous)
        return next_slot if has_free_slot else None


class FrameRateEstimator:
    """Determines, in constant memory, whether one rate converts the number of every frame to its time."""

    def __init__(self, nominal_rate: float) -> None:
        self._nominal_rate = nominal_rate
        self._last_index = -1
        self._last_time = 0.0
        self._min_period = 0.0
        self._max_period = float("inf")

    def add_frame(self, time: float) -> None:
        self._last_index += 1
        self._last_time = time
        if self._last_index:
            self._min_period = max(self._min_period, (time - _MAX_DRIFT_SECONDS) / self._last_index)
            self._max_period = min(self._max_period, (time + _MAX_DRIFT_SECONDS) / self._last_index)

    def get_constant_rate(self) -> float | None:
        """Return the frames per second, or None if they vary. The nominal rate is preferred if it fits."""
        is_nominal = abs(self._last_time * self._nominal_rate - self._last_index) < 0.5
        rate = self._nominal_rate if is_nominal or self._last_index < 1 else self._last_index / self._last_time
        return rate if self._min_period <= 1 / rate <= self._max_period else None
