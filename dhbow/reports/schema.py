"""The types of an evaluation report. Their keys are stored in results.json, and must not change."""

from collections.abc import Sequence
from typing import NotRequired, TypedDict

from dhbow.data.schema import Label
from dhbow.detection.metrics import ClassDetectionScores
from dhbow.utils.typing import JsonObject

# "class" is a keyword, which requires the functional syntax.
ClassScores = TypedDict(
    "ClassScores",
    {
        "class": Label,
        "tests": int,
        "recall": float | None,
        "precision": float | None,
        "average_precision": float | None,
    },
)


class Misclassification(TypedDict):
    clip: str
    label: Label
    predicted: Label
    lead: float | None  # the predicted class's score minus the true class's; None if the true class was not trained


class Timeline(TypedDict):
    """The segments of one recording, each as [start, end, label]."""

    video: str
    duration: float
    true: NotRequired[Sequence[Sequence[float | Label]]]  # absent without annotations
    unknown: NotRequired[Sequence[Sequence[float]]]  # each as [start, end]; absent without annotations
    found: Sequence[Sequence[float | Label]]
    error: NotRequired[float]  # the fraction of the annotated time with incorrect labels


class GroupScores(TypedDict):
    """The detection metrics on the recordings of one held-out group."""

    group: Label
    recordings: int
    metrics: dict[str, float | None]


class RunSummary(TypedDict):
    """The result of one split with one seed."""

    seed: int
    split: str
    score: float
    train_clips: int
    test_clips: int
    n_features: int
    held_out_groups: list[Label]
    untrained_classes: list[Label]
    seconds: float


class ResultDetails(TypedDict):
    """The entries of a result that depend on the type of labels."""

    per_class: list[ClassScores] | list[ClassDetectionScores]
    confusion: NotRequired[list[list[int]]]  # [true index, predicted index, count]; only with clip-level labels
    worst_mistakes: NotRequired[list[Misclassification]]  # only with clip-level labels
    # These are only present with timed labels.
    timelines: NotRequired[list[Timeline]]
    per_group: NotRequired[list[GroupScores]]
    confusion_seconds: NotRequired[list[list[float]]]  # as `confusion`; the index after the classes is the background


class EncoderResult(ResultDetails):
    """The result of one model over all splits and seeds."""

    encoder: str
    metric: str
    mean: float
    std: float | None  # over seeds
    metrics: dict[str, float | None]
    settings: dict[str, object]
    model: str
    runs: list[RunSummary]


class ProtocolOptions(TypedDict):
    lists: str | None
    group_pattern: str | None
    n_folds: int


class ClipCounts(TypedDict):
    """The entries of a report that describe which clips were used."""

    clips: int
    unlabelled_clips: int
    unused_clips: int
    official_clips: int | None
    partial: bool
    missing_clips: list[str]
    cautions: list[str]


class EvaluationReport(ClipCounts):
    """The dictionary that `evaluate` returns and writes to results.json.

    Attributes
    ----------
    protocol : str
        Name of the protocol.
    protocol_settings : dict
        The arguments "lists" and "group_pattern", and the number of splits as "n_folds".
    clips : int
        Number of clips that were evaluated.
    unlabelled_clips : int
        Number of clips that were excluded because they have no label.
    unused_clips : int
        Number of clips that the protocol does not use.
    official_clips : int or None
        Number of clips in the published protocol, or None if `protocol` is not a data set.
    partial : bool
        Whether clips of the published protocol are missing, so that scores are not comparable with published ones.
    missing_clips : list of str
        Names in the official list files that match no clip.
    cautions : list of str
        Conditions that affect the scores, such as duplicate or empty clips.
    origin : dict or None
        Extractor and parameters that produced the descriptors.
    clips_checksum : str
        Checksum of the evaluated clips.
    C : float or None
        Regularization parameter of the SVMs, or None if it differs between models.
    dhbow_version : str
        Version of dhbow.
    versions : dict
        Versions of the main dependencies, by package name.
    command : str or None
        Command line that reproduces the evaluation.
    config : str or None
        Text of the file for ``dhbow evaluate --config`` that repeats the evaluation.
    results : list of dict
        One result for each model. "encoder", "settings" and "model" describe the model. "metric", "mean" and "std"
        give the primary metric, "metrics" the means of all metrics, "runs" each split and seed, and "per_class" each
        class. A result also has "confusion" and "worst_mistakes" or, for timed labels, "timelines", "per_group" and
        "confusion_seconds".

    See Also
    --------
    evaluate : Compute a report.
    """

    protocol: str
    protocol_settings: ProtocolOptions
    origin: JsonObject | None
    clips_checksum: str
    C: float | None
    dhbow_version: str
    versions: dict[str, str]
    command: str | None
    config: str | None
    results: list[EncoderResult]
