"""The results of temporal detection."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dhbow.data.schema import Damage, Label


class Segment(NamedTuple):
    """A time interval in which `detect` recognized a class.

    Parameters
    ----------
    start : float
        Start time in seconds, measured from the first frame.
    end : float
        End time in seconds.
    label : str, int or float
        Detected class.
    score : float
        Mean probability of the class. With a detector that is not `calibrated_`, the mean margin by which the class's
        scores exceed its threshold.

    See Also
    --------
    Recording : All segments of one video.
    """

    start: float
    end: float
    label: Label
    score: float


@dataclass(frozen=True, eq=False)
class ClassProbabilities:
    """The probability of each class at regular times in a recording.

    Parameters
    ----------
    classes : tuple of str, int or float
        Class of each column.
    hop : float
        Seconds between consecutive rows. The first row is at time 0.
    values : ndarray of shape (n_times, n_classes)
        Probabilities. Those of mutually exclusive classes sum to at most 1, and the rest is that of the background.

    See Also
    --------
    Recording : Has one as its `probabilities`.
    """

    classes: tuple[Label, ...]
    hop: float
    values: np.ndarray

    __hash__ = None  # type: ignore[assignment]

    @property
    def times(self) -> np.ndarray:
        """The time of each row, in seconds."""
        return np.arange(len(self.values)) * self.hop

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ClassProbabilities):
            return NotImplemented
        return (self.classes, self.hop) == (other.classes, other.hop) and np.array_equal(self.values, other.values)


class Recording(NamedTuple):
    """The result of `detect` for one video or stored recording.

    Parameters
    ----------
    video : str
        Name of the video or clip.
    duration : float
        Duration in seconds, or 0 if the video could not be decoded.
    segments : list of Segment
        Detected segments, sorted by start time. Segments of different classes may overlap.
    error : str or None, default=None
        Reason why the video could not be decoded, or None on success.
    damage : tuple of (float, float, str), default=()
        Start, end and cause of each interval that did not decode normally.
    clock_offset : float, default=0.0
        Time in seconds at which a video player shows the first frame.
    frame_rate : float or None, default=None
        Frames per second, if that rate is known and constant.
    path : str or None, default=None
        Absolute path of the video, or None for a stored recording.
    probabilities : ClassProbabilities or None, default=None
        Each class's probability over time, or None if the video has an `error` or the detector is not `calibrated_`.

    See Also
    --------
    save_detections : Write recordings as tables, a timeline and subtitles.
    """

    video: str
    duration: float
    segments: list[Segment]
    error: str | None = None
    damage: tuple[Damage, ...] = ()
    clock_offset: float = 0.0
    frame_rate: float | None = None
    path: str | None = None
    probabilities: ClassProbabilities | None = None
