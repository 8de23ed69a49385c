"""Classifies stored clips, videos or descriptor files with a fitted model."""

import copy
from collections.abc import Iterator
from typing import NamedTuple, Unpack

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.pipeline import Pipeline

from dhbow.classifiers.svm import OneVsRestSVM
from dhbow.data.collection import Collection
from dhbow.data.schema import Label
from dhbow.detection.detector import Detector
from dhbow.encoders.pipeline_utils import split_model
from dhbow.errors import InputError
from dhbow.features.decoding import DecodingOptions
from dhbow.features.frame_source import FrameSource, TimedFrames, detect_frame_source
from dhbow.features.selection import FeaturesLike
from dhbow.filesystem.location import PathLike
from dhbow.ingest.import_plan import FileOptions
from dhbow.models.file_inputs import check_no_file_options
from dhbow.models.frame_inputs import extract_frames_clip
from dhbow.models.sources import VideoOptions, open_clips
from dhbow.models.vectorizer import Vectorizer
from dhbow.utils.typing import Vectors
from dhbow.utils.validation import check_integer


class Prediction(NamedTuple):
    """One class that `predict` assigned to a clip.

    Parameters
    ----------
    clip : str
        Name of the clip or video.
    label : str, int, float or None
        Predicted class, or None if the clip has no descriptors or its file could not be read.
    score : float or None
        Decision function value of that class, or None if `label` is None.
    error : str or None, default=None
        Reason why the video or descriptor file could not be read, or None on success.

    See Also
    --------
    predict : Classify clips or videos.
    """

    clip: str
    label: Label | None
    score: float | None
    error: str | None = None


def _enable_class_scores(classifier: BaseEstimator) -> BaseEstimator:
    """Return `classifier`, or a copy whose `decision_function` has a column for each class instead of each pair."""
    if hasattr(classifier, "best_estimator_"):
        return _enable_class_scores(classifier.best_estimator_)
    if isinstance(classifier, Pipeline):
        *transform_steps, (name, final_step) = classifier.steps
        return Pipeline([*transform_steps, (name, _enable_class_scores(final_step))])
    if getattr(classifier, "decision_function_shape", None) == "ovo":
        return copy.copy(classifier).set_params(decision_function_shape="ovr")
    # These meta-estimators fit only binary problems, for which both shapes are the same.
    if type(classifier).__module__ == "sklearn.multiclass":
        return classifier
    for name, value in classifier.get_params().items():
        if name.endswith("__decision_function_shape") and value == "ovo":
            raise InputError(f"{type(classifier).__name__} scores pairs of classes. Fit it with {name}='ovr'.")
    return classifier


def _rank_classes(classifier: BaseEstimator, vectors: Vectors, top: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n_clips, top) indices of the highest-ranked classes, and their scores."""
    scores = np.asarray(classifier.decision_function(vectors))
    if scores.ndim == 1:
        scores = np.stack([-scores, scores], axis=1)
    classes = classifier.classes_
    if scores.shape[1] != len(classes):
        raise InputError(
            f"{type(classifier).__name__} gives {scores.shape[1]} scores for {len(classes)} classes. "
            "Expected one score per class."
        )
    sort_keys = -scores
    if not isinstance(classifier, OneVsRestSVM):
        # An SVC breaks a tied vote differently in `predict` than in its scores, so rank its prediction first.
        labels = classifier.predict(vectors)
        if labels.ndim == 1:
            sort_keys[labels[:, None] == classes] = -np.inf
    top_indices = np.argsort(sort_keys, axis=1, kind="stable")[:, :top]
    return top_indices, np.take_along_axis(scores, top_indices, axis=1)


def _iter_predictions(model: Pipeline, clips: Collection, top: int) -> Iterator[Prediction]:
    vectorizer = Vectorizer(model)
    _, _, steps_after_encoder = split_model(model)
    classifier = _enable_class_scores(steps_after_encoder[-1])
    classes = classifier.classes_.tolist()
    for clip_slice in vectorizer.make_batch_slices(len(clips)):
        top_indices, top_scores = _rank_classes(classifier, vectorizer.transform(clips[clip_slice]), top)
        names = clips.names[clip_slice].tolist()
        sizes = clips.sizes[clip_slice].tolist()
        for name, size, indices, scores in zip(names, sizes, top_indices.tolist(), top_scores.tolist(), strict=True):
            if size == 0:
                yield Prediction(name, None, None)
                continue
            for class_index, score in zip(indices, scores, strict=True):
                yield Prediction(name, classes[class_index], score)


def _check_classification_model(model: object) -> None:
    if isinstance(model, Pipeline) and isinstance(model[-1], Detector):
        raise InputError("The model was trained on timed labels. Use detect instead of predict.")
    if not (isinstance(model, Pipeline) and hasattr(model, "decision_function") and is_classifier(model)):
        raise InputError(
            "The model has no classifier with a decision function. Train it on clips of at least two classes."
        )


def predict(
    model: Pipeline,
    source: PathLike | Collection | TimedFrames,
    *,
    top: int = 1,
    scratch: PathLike | None = None,
    features: FeaturesLike | None = None,
    weights: PathLike | None = None,
    frame_rate: float | None = None,
    max_lost: float = DecodingOptions.max_lost,
    **file_options: Unpack[FileOptions],
) -> list[Prediction]:
    """Predict the highest-scoring classes of each clip or video.

    Parameters
    ----------
    model : Pipeline
        Fitted model whose last step is a classifier with a `decision_function`, as `train` returns.
    source : Collection, str, path-like or iterable of (float, ndarray)
        Clips, the path or URL of a store, a video, a descriptor file, a directory of either, or the frames of one
        clip. A frame is a pair of a time in seconds and a uint8 image in RGB or gray levels. Videos and frames are
        processed by the extractor that produced the model's training descriptors.
    top : int, default=1
        Number of classes to return for each clip.
    scratch : str or path-like, default=None
        Directory in which files are read into a temporary store. Cluster workers must have access to it.
        If None, the system's temporary directory is used.
    features : str, Extractor, callable or list of these, default=None
        Extractors or functions to use on videos, as they were passed to `extract`. This is required only for those
        that the model cannot recreate: functions, and classes that are not registered.
    weights : str or path-like, default=None
        Directory of DINOv2's weights, or ONNX file, if it is not at the path that the model records.
    frame_rate : float, default=None
        Frames per second of raw streams that specify none, as in `extract`.
    max_lost : float, default=0.25
        Maximum fraction of a video's duration that may fail to decode, as in `extract`.
    **file_options : dict
        Arguments of `import_files` that determine how descriptor files are read, from `format` to `split_column`. For
        files with the extension of the model's training files, the defaults are the arguments that imported those.

    Returns
    -------
    list of Prediction
        Up to `top` consecutive entries for each clip, best class first. A clip without descriptors has one entry with
        no label. Files that could not be read come last, with their `error` set.

    Raises
    ------
    InputError
        If `model` has no classifier, or if the descriptors have another origin than its training clips.

    See Also
    --------
    detect : Find segments with a model that was trained on timed labels.

    Examples
    --------
    >>> import numpy as np
    >>> import dhbow
    >>> rng = np.random.default_rng(0)
    >>> arrays = [rng.normal(center, size=(50, 4)) for center in (0, 5, 0, 5)]
    >>> clips = dhbow.Collection.from_arrays(arrays, names=["a", "b", "c", "d"], labels=["run", "walk"] * 2)
    >>> model = dhbow.train(clips[:2], dhbow.BoW(n_words=4, random_state=0))
    >>> [(prediction.clip, prediction.label) for prediction in dhbow.predict(model, clips[2:])]
    [('c', 'run'), ('d', 'walk')]
    """
    _check_classification_model(model)
    check_integer(top, "top")
    options = VideoOptions(DecodingOptions(frame_rate, max_lost), features, weights)
    inputs = source if isinstance(source, Collection) else detect_frame_source(source)
    if isinstance(inputs, FrameSource):
        check_no_file_options(file_options)
        return list(_iter_predictions(model, extract_frames_clip(model, inputs, options), top))
    with open_clips(model, inputs, scratch, options, file_options) as (clips, errors_by_name):
        predictions = list(_iter_predictions(model, clips, top))
    return predictions + [Prediction(name, None, None, error) for name, error in errors_by_name.items()]
