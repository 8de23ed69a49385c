"""Applies a protocol to a collection, which determines the clips, the splits and the metric of an evaluation."""

from typing import NamedTuple

import numpy as np

from dhbow.classifiers.labels import list_classes
from dhbow.classifiers.svm import OneVsRestSVM
from dhbow.data.collection import Collection
from dhbow.data.schema import Label
from dhbow.detection.metrics import PRIMARY_METRIC
from dhbow.errors import InputError
from dhbow.evaluation.clip_selection import ClipSelection, select_by_lists, select_by_metadata
from dhbow.evaluation.datasets import DATASETS
from dhbow.evaluation.metrics import METRICS, align_scores
from dhbow.evaluation.protocols import PROTOCOLS, Split, list_leaking_groups
from dhbow.filesystem.location import PathLike
from dhbow.models.selection import LabelType, select_label_type
from dhbow.reports.schema import ClipCounts
from dhbow.utils.typing import VectorsLike
from dhbow.utils.validation import check_choice


class EvaluationPlan(NamedTuple):
    """The clips, splits and metric of an evaluation protocol, as returned by `make_trial`.

    Parameters
    ----------
    clips : Collection
        Labeled clips that the protocol uses.
    protocol : str
        Name of the protocol.
    splits : list of Split
        Training and test sets, as indices into `clips`.
    metric : str
        Name of the primary metric.
    counts : dict
        The entries "clips", "unlabelled_clips", "unused_clips", "official_clips", "partial", "missing_clips" and
        "cautions" of an `EvaluationReport`.
    groups : tuple, default=()
        Group of each clip in `clips` as the protocol determines it, or None for a clip without one.

    See Also
    --------
    make_trial : Create a plan.
    """

    clips: Collection
    protocol: str
    splits: list[Split]
    metric: str
    counts: ClipCounts
    groups: tuple[Label | None, ...] = ()

    @property
    def classes(self) -> np.ndarray:
        """Sorted labels of all clips, as an array."""
        return list_classes(self.clips.label_sets)

    def score(self, svm: OneVsRestSVM, vectors: VectorsLike, split: Split) -> float:
        """Compute the plan's metric for a fitted SVM on the test clips of one split.

        Parameters
        ----------
        svm : LinearSVM or ChiSquareSVM
            Classifier that was fitted on the split's training clips.
        vectors : {array-like, sparse matrix} of shape (n_test_clips, n_features)
            Vectors of ``clips[split.test]``.
        split : Split
            One of `splits`.

        Returns
        -------
        float
            Value of `metric`, between 0 and 1. Empty clips count as misclassified.

        Raises
        ------
        InputError
            If the clips have timed labels.
        """
        if self.metric not in METRICS:
            raise InputError(f"The metric {self.metric!r} is computed from segments, not from vectors. Use evaluate.")
        y_true, scores = align_scores(svm.classes_, svm.class_scores(vectors), self.clips[split.test], self.classes)
        return METRICS[self.metric](y_true, scores)


def _drop_duplicates_of_test_clips(clips: Collection, splits: list[Split]) -> tuple[list[Split], list[str]]:
    """Return the splits without the training clips that equal a test clip, and cautions. Test sets are unchanged."""
    _, content_indices = np.unique(clips.hashes, return_inverse=True)
    deduplicated_splits = []
    dropped_indices: set[int] = set()
    for split in splits:
        is_nonempty = clips.sizes[split.train] > 0
        is_duplicate = is_nonempty & np.isin(content_indices[split.train], content_indices[split.test])
        if is_duplicate.all():
            raise InputError(
                f"Every training clip of the split {split.name!r}, such as {clips.names[split.train[0]]!r}, is "
                "identical to a test clip. Evaluation requires test clips that are not in the training set."
            )
        dropped_indices.update(split.train[is_duplicate].tolist())
        deduplicated_splits.append(split._replace(train=split.train[~is_duplicate]))
    if not dropped_indices:
        return splits, []
    example = clips.names[min(dropped_indices)]
    caution = (
        f"{len(dropped_indices)} clips, such as {example}, are identical to test clips and were excluded from training."
    )
    return deduplicated_splits, [caution]


def _describe_leaking_groups(selection: ClipSelection) -> list[str]:
    """Return a caution if the stored split divides a group."""
    if selection.protocol != "splits":
        return []
    (split,) = selection.splits
    test_flags = np.isin(np.arange(len(selection.clips)), split.test).tolist()
    groups = list_leaking_groups(selection.groups, test_flags)
    if not groups:
        return []
    return [f"{len(groups)} groups, such as {groups[0]}, have both training and test clips, which inflates the score."]


def _count_clips(selection: ClipSelection, n_input_clips: int, cautions: list[str]) -> ClipCounts:
    n_clips = len(selection.clips)
    # A data set's size is irrelevant to recordings, even if their names follow its convention.
    dataset = None if selection.clips.is_timed else DATASETS.get(selection.protocol)
    return {
        "clips": n_clips,
        "unlabelled_clips": selection.n_unlabeled,
        "unused_clips": n_input_clips - n_clips - selection.n_unlabeled,
        "official_clips": dataset.n_clips if dataset else None,
        "partial": dataset is not None and (bool(selection.missing_names) or n_clips < dataset.n_clips),
        "missing_clips": list(selection.missing_names),
        "cautions": cautions,
    }


def _choose_metric(clips: Collection, protocol: str) -> str:
    if clips.is_timed:
        return PRIMARY_METRIC
    if max(map(len, clips.label_sets)) > 1:
        return "mean_average_precision"
    return DATASETS[protocol].metric if protocol in DATASETS else "accuracy"


def _check_timed_options(protocol: str | None, lists: PathLike | None, metric: str | None) -> None:
    if protocol in DATASETS:
        raise InputError(f"`protocol={protocol!r}` does not apply to timed labels. Use 'groups' or 'splits'.")
    if lists is not None:
        raise InputError("`lists` does not apply to timed labels, which are split by their groups or stored splits.")
    if metric is not None:
        raise InputError(f"`metric={metric!r}` does not apply to timed labels, which are scored by segment F1.")


def make_trial(
    clips: Collection,
    protocol: str | None = None,
    *,
    lists: PathLike | None = None,
    metric: str | None = None,
    group_pattern: str | None = None,
    n_folds: int = 5,
    label_type: LabelType | None = None,
) -> EvaluationPlan:
    """Compute the splits and the metric that `evaluate` would use, for custom experiments.

    Unlabeled clips are excluded. A training clip that is identical to a test clip is removed from that split's
    training set.

    Parameters
    ----------
    clips : Collection
        Clips to split.
    protocol : str, default=None
        "groups" for grouped cross-validation, "splits" for the clips' stored split, or one of the data sets "ucf101",
        "hmdb51", "kth", "weizmann", "ucf-youtube", "olympic" and "hollywood2". If None, a protocol that divides no
        group is inferred from the clips' splits, names and groups.
    lists : str or path-like, default=None
        Directory of the data set's official list files, which then supply the labels and the splits.
    metric : str, default=None
        Primary metric: "accuracy", "mean_class_accuracy", "mean_average_precision" or "mean_11_point_precision".
        If None, it is mean average precision if any clip has several labels, else the data set's metric, else
        accuracy. Timed labels always use "segment_f1".
    group_pattern : str, default=None
        Regular expression that extracts each clip's group from its name, overriding the stored groups.
        Implies ``protocol="groups"``.
    n_folds : int, default=5
        Number of folds of the "groups" protocol. It is reduced to the number of groups if that is smaller.
    label_type : {"clip", "timed"}, default=None
        Labels to use. Required if some clips have timed labels and others have only clip-level labels.

    Returns
    -------
    EvaluationPlan
        The clips that the protocol uses, with their splits and metric.

    Raises
    ------
    InputError
        If the protocol does not apply to the clips, or if a training or test set would be empty.

    See Also
    --------
    evaluate : Train and score encoders on these splits.

    Examples
    --------
    >>> import numpy as np
    >>> import dhbow
    >>> rng = np.random.default_rng(0)
    >>> clips = dhbow.Collection.from_arrays(
    ...     [rng.random((20, 4)) for _ in range(6)], labels=["run", "walk"] * 3, groups=[1, 1, 2, 2, 3, 3]
    ... )
    >>> plan = dhbow.make_trial(clips)
    >>> plan.protocol, plan.metric
    ('groups', 'accuracy')
    >>> [(split.name, len(split.train), len(split.test)) for split in plan.splits]
    [('fold 1', 4, 2), ('fold 2', 4, 2), ('fold 3', 4, 2)]
    """
    clips = select_label_type(clips, label_type)
    check_choice(protocol, "protocol", [None, *PROTOCOLS])
    check_choice(metric, "metric", [None, *METRICS])
    if group_pattern and protocol not in (None, "groups"):
        raise InputError(f"`group_pattern` has no effect with `protocol={protocol!r}`. Pass `protocol='groups'`.")
    if clips.is_timed:
        _check_timed_options(protocol, lists, metric)

    if lists is None:
        selection = select_by_metadata(clips, protocol, group_pattern, n_folds)
    else:
        selection = select_by_lists(clips, protocol, lists)
    splits, duplicate_cautions = _drop_duplicates_of_test_clips(selection.clips, selection.splits)
    cautions = duplicate_cautions + _describe_leaking_groups(selection)
    return EvaluationPlan(
        clips=selection.clips,
        protocol=selection.protocol,
        splits=splits,
        metric=metric or _choose_metric(selection.clips, selection.protocol),
        counts=_count_clips(selection, len(clips), cautions),
        groups=tuple(selection.groups),
    )
