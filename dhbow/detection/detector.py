"""The estimator that holds the parameters of temporal detection."""

from typing import NoReturn

import numpy as np
from sklearn.base import BaseEstimator

from dhbow.errors import InputError


class Detector(BaseEstimator):
    """Detect labeled segments by scoring sliding windows and smoothing the scores over time.

    `train` creates and fits a detector as the last step of a model when the clips have timed labels, and `detect`
    applies that model. Each class is scored by a least-squares SVM on the vectors of the windows around a time.

    Parameters
    ----------
    window : float, default=None
        Window length in seconds. If None, it follows from the durations of the timed labels, and a shorter and a
        longer window are added if cross-validation favors them.
    C : float, default=100.0
        Inverse regularization strength of the SVMs.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        Class labels.
    window_ : float
        Window length in seconds.
    hop_ : float
        Time between consecutive windows, in seconds.
    views_ : list of (int or None, float, str)
        The vectors that describe a window. Each has the index of a descriptor set or None for all sets, a length as a
        multiple of `window_`, and the area "frame", "columns" or "rows".
    context_ : list of int
        Offsets, in hops, of the windows that contribute to the score at a time.
    calibrated_ : bool
        Whether scores are converted to probabilities. It is False for a detector of release 0.9 or earlier.
    thresholds_ : ndarray of shape (n_classes,)
        Minimum score of each class, which is the log odds of its probability. Increase it to get fewer segments. It is
        -1000 for classes that together cover all time.
    price_ : float
        Penalty for a change of label, in score × seconds. Increase it to get fewer label changes.
    transitions_ : ndarray of shape (n_classes + 1, n_classes + 1) or None
        Further penalty for a change from the row's label to the column's. Index 0 is the background.
    lag_ : float or None
        Seconds of later scores after which a label is final. Reduce it to get the segments of a live stream sooner.
        With None, labels are final at the end of the recording.
    tracks_ : list of list of int
        Groups of mutually exclusive classes, as indices into `classes_`. Only segments of different groups can overlap.
    coef_ : ndarray of shape (n_classes, n_features)
        Weights of each view, for each offset in turn.
    intercept_ : ndarray of shape (n_classes,)
        Intercepts of the scores.
    min_rows_ : int
        Minimum number of descriptors within one hop of a window's center. Windows with fewer are background.

    See Also
    --------
    train : Fit an encoder and a detector.
    detect : Apply them to videos or stored recordings.

    Examples
    --------
    >>> import numpy as np
    >>> import dhbow
    >>> rng = np.random.default_rng(0)
    >>> times = np.linspace(0, 1, 1200)
    >>> descriptors = rng.standard_normal((1200, 4), dtype=np.float32)
    >>> descriptors[400:600] += 5
    >>> clips = dhbow.Collection.from_arrays(
    ...     [descriptors],
    ...     positions=[np.column_stack([rng.random((1200, 2)), times])],
    ...     durations=[60],
    ...     spans=[[(20, 30, "wave")]],
    ... )
    >>> detector = dhbow.train(clips, dhbow.BoW(4, random_state=0), window=2)[-1]
    >>> detector.classes_.tolist(), detector.window_, detector.hop_
    (['wave'], 2.0, 0.5)
    """

    classes_: np.ndarray
    window_: float
    hop_: float
    views_: list[tuple]
    context_: list[int]
    calibrated_: bool
    thresholds_: np.ndarray
    price_: float
    transitions_: np.ndarray | None
    lag_: float | None
    tracks_: list[list[int]]
    coef_: np.ndarray
    intercept_: np.ndarray
    min_rows_: int

    def __init__(self, window: float | None = None, C: float = 100.0) -> None:
        self.window = window
        self.C = C

    def fit(self, X: object, y: object = None) -> NoReturn:
        """Raise InputError, because only `train` can fit a detector.

        This method exists because scikit-learn's `Pipeline` and `check_is_fitted` require it.

        Parameters
        ----------
        X : object
            Ignored.
        y : object, default=None
            Ignored.

        Raises
        ------
        InputError
            Always.
        """
        raise InputError(
            "A Detector cannot be fitted on vectors, because training requires its encoder's sums over time. "
            "Call dhbow.train(clips, encoder) with clips that have timed labels."
        )

    def describe_windows(self) -> str:
        """Return a phrase that says what training selected.

        :meta private:
        """
        lengths = sorted({scale * self.window_ for _, scale, _ in self.views_})
        parts = [f"{', '.join(f'{length:g}' for length in lengths)} s, every {self.hop_:g} s"]
        if areas := sorted({area for _, _, area in self.views_} - {"frame"}):
            parts.append(f"in {' and '.join(areas)} of the frame too")
        if (set_indices := {set_index for set_index, _, _ in self.views_}) != {None}:
            parts.append(f"from {len(set_indices)} of the descriptor sets")
        if len(self.context_) > 1:
            parts.append(f"with {max(self.context_) * self.hop_:g} s of context on each side")
        if self.transitions_ is not None:
            parts.append("with learned transitions")
        return "; ".join(parts)
