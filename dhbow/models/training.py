"""Trains a complete model on a collection."""

import logging

from sklearn.pipeline import Pipeline

from dhbow.classifiers.labels import list_classes
from dhbow.classifiers.svm import OneVsRestSVM
from dhbow.data.collection import Collection
from dhbow.detection.training import check_detector_inputs, check_window_applies, train_detector
from dhbow.detection.training_labels import select_timed_recordings
from dhbow.encoders.pipeline_utils import EncoderLike
from dhbow.errors import InputError
from dhbow.models.fitting import (
    check_c_applies,
    check_training_resources,
    clone_encoder_and_svm,
    fit_classifier,
    make_job_key,
)
from dhbow.models.selection import LabelType, get_test_mask, select_label_type, select_labeled_clips
from dhbow.persistence import checkpoints

log = logging.getLogger("dhbow")


def _drop_test_clips(clips: Collection) -> Collection:
    is_test = get_test_mask(clips)
    if not is_test.any():
        return clips
    if is_test.all():
        raise InputError("Every clip has the split 'test'. Pass `all_splits=True` to train on them anyway.")
    log.warning("Excluding %d clips whose split is 'test'. Pass `all_splits=True` to include them.", is_test.sum())
    return clips[~is_test]


def _fit_encoder(encoder: EncoderLike, clips: Collection) -> None:
    with checkpoints.open_checkpoint_job(make_job_key(encoder, [], clips)):
        encoder.fit(clips)


def _train_detection_model(
    encoder: EncoderLike, svm: OneVsRestSVM, clips: Collection, window: float | None
) -> Pipeline:
    recordings = select_timed_recordings(clips)
    check_detector_inputs(svm, recordings, window)
    _fit_encoder(encoder, clips)
    detector = train_detector(encoder, recordings, svm.C, window)
    return Pipeline([("encoder", encoder), ("detector", detector)])


def _train_classification_model(encoder: EncoderLike, svm: OneVsRestSVM, clips: Collection) -> Pipeline:
    labeled_clips = select_labeled_clips(clips)
    check_training_resources(encoder, svm, labeled_clips)
    with checkpoints.open_checkpoint_job(make_job_key(encoder, [svm], clips)):
        encoder.fit(clips)
        fit_classifier(encoder, svm, labeled_clips)
    return Pipeline([("encoder", encoder), ("classifier", svm)])


def train(
    clips: Collection,
    encoder: EncoderLike,
    *,
    C: float | None = None,
    window: float | None = None,
    all_splits: bool = False,
    label_type: LabelType | None = None,
) -> Pipeline:
    """Fit an encoder on clips, followed by a classifier or a detector on the labeled ones.

    The encoder is fitted on labeled and unlabeled clips. The classifier is fitted on the labeled clips that have
    descriptors. If the clips have timed labels, a `Detector` is fitted instead.

    Parameters
    ----------
    clips : Collection
        Training clips.
    encoder : Encoder or Pipeline
        An encoder, or a Pipeline of optional preprocessing steps, an encoder, and optionally a `LinearSVM` or
        `ChiSquareSVM`, as `make_model` returns. It is cloned, and remains unfitted.
    C : float, default=None
        Regularization parameter of the `LinearSVM` that is added if `encoder` has no SVM. None means 100.
    window : float, default=None
        Length of the detector's window in seconds, at most 600. If None, it is selected by cross-validation on the
        training recordings. Applies only to timed labels.
    all_splits : bool, default=False
        Whether to train on the clips whose split is "test" too. By default, no step is fitted on them.
    label_type : {"clip", "timed"}, default=None
        Labels to use. Required if some clips have timed labels and others have only clip-level labels.

    Returns
    -------
    Pipeline
        The fitted step "encoder", followed by "classifier", or by "detector" for timed labels. If clip-level labels
        have fewer than two classes, "encoder" is the only step.

    Raises
    ------
    InputError
        If `C` or `window` is set but has no effect, or if the model does not support the type of labels.

    See Also
    --------
    make_model : Build a Pipeline with suitable defaults.
    predict : Classify clips with the trained model.
    detect : Find segments with a model that was trained on timed labels.

    Examples
    --------
    >>> import numpy as np
    >>> import dhbow
    >>> rng = np.random.default_rng(0)
    >>> arrays = [rng.normal(center, size=(50, 4)) for center in (0, 5, 0, 5)]
    >>> clips = dhbow.Collection.from_arrays(arrays, labels=["run", "walk", "run", "walk"])
    >>> model = dhbow.train(clips, dhbow.BoW(n_words=4, random_state=0))
    >>> model.predict(clips).tolist()
    ['run', 'walk', 'run', 'walk']
    """
    check_c_applies([encoder], C)
    encoder, svm = clone_encoder_and_svm(encoder, C)
    if not all_splits:
        clips = _drop_test_clips(clips)
    clips = select_label_type(clips, label_type)
    check_window_applies(clips, window)
    if clips.is_timed:
        return _train_detection_model(encoder, svm, clips, window)
    if len(list_classes(clips.label_sets)) >= 2:
        return _train_classification_model(encoder, svm, clips)

    if C is not None:
        raise InputError(f"`C={C!r}` has no effect, because a classifier requires clips of at least two classes.")
    log.warning("The clips have fewer than two classes, so the model can encode but not predict")
    _fit_encoder(encoder, clips)
    return Pipeline([("encoder", encoder)])
