"""Computes a model's vectors, which are the output of all steps before its classifier or detector."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, is_classifier

from dhbow.data.collection import Collection
from dhbow.data.schema import Label
from dhbow.encoders.output import describe_vectors, make_clip_batches, write_vectors
from dhbow.encoders.pipeline_utils import EncoderLike, split_model
from dhbow.filesystem.location import Location, PathLike
from dhbow.persistence.fingerprints import compute_model_fingerprint
from dhbow.utils.typing import Vectors


def _apply_steps(steps: list[BaseEstimator], vectors: Vectors) -> Vectors:
    for step in steps:
        vectors = step.transform(vectors)
    # A scikit-learn step may be configured to return a data frame.
    return vectors if issparse(vectors) else np.asarray(vectors)


class Vectorizer:
    """The steps of a fitted model that transform descriptors into vectors."""

    def __init__(self, model: EncoderLike) -> None:
        self._preprocessing_steps, self._encoder, self._postprocessing_steps = split_model(model)
        # Models from earlier releases do not record their training labels.
        self._default_classes: Sequence[Label] = getattr(self._encoder, "training_labels_", ())
        if self._postprocessing_steps:
            final_step = self._postprocessing_steps[-1]
            if is_classifier(final_step):
                self._default_classes = final_step.classes_.tolist()
            if is_classifier(final_step) or not hasattr(final_step, "transform"):
                self._postprocessing_steps.pop()

    def compute_fingerprint(self, clips: Collection | None = None) -> str:
        """Return the fingerprint of these steps, including those that have already been applied to `clips`."""
        steps = [*self._preprocessing_steps, self._encoder, *self._postprocessing_steps]
        return compute_model_fingerprint(steps, () if clips is None else clips.step_fingerprints)

    def _preprocess_clips(self, clips: Collection) -> Collection:
        for step in self._preprocessing_steps:
            clips = step.transform(clips)
        return clips

    def transform(self, clips: Collection) -> Vectors:
        return _apply_steps(self._postprocessing_steps, self._encoder.transform(self._preprocess_clips(clips)))

    def make_batch_slices(self, n_clips: int) -> list[slice]:
        """Return slices of clips whose vectors fit in memory at once."""
        return make_clip_batches(self._encoder.n_features_out, n_clips)

    def _encode_empty_clip(self) -> Vectors:
        """Return a (1, n_features) output, which reveals the size and the sparsity after postprocessing."""
        return _apply_steps(self._postprocessing_steps, self._encoder.transform([None]))

    def count_features(self) -> int:
        return self._encode_empty_clip().shape[1] if self._postprocessing_steps else self._encoder.n_features_out

    def write(self, clips: Collection, path: PathLike, overwrite: bool, classes: Sequence[Label] | None = None) -> None:
        """Stream the vectors to Zarr or a file, as `Encoder.transform_to` does.

        `classes` defaults to the classifier's classes, or to the training labels if the model has no classifier.
        """
        classes = classes or self._default_classes
        if not self._postprocessing_steps:
            self._encoder.transform_to(self._preprocess_clips(clips), path, overwrite=overwrite, classes=classes)
            return
        example = self._encode_empty_clip()
        metadata = describe_vectors(clips, example.shape[1], issparse(example), self.compute_fingerprint(clips))
        postprocess = partial(_apply_steps, self._postprocessing_steps)
        with self._encoder.open_job(self._preprocess_clips(clips)) as job:
            write_vectors(job, Location.from_path(path), metadata, classes, overwrite, postprocess)
