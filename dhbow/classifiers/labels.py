"""Conversion of label sets into class indicators."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from dhbow.data.schema import Label
from dhbow.errors import InputError
from dhbow.utils.validation import check_choice, check_positive

type LabelSets = list[tuple[Label, ...]]  # the labels of each clip
type ClassWeight = Mapping[Label, float] | Literal["balanced"] | None


def make_label_indicator(label_sets: LabelSets, classes: np.ndarray) -> np.ndarray:
    """Return (n_clips, n_classes) booleans. Labels that are not in `classes` are ignored."""
    columns = {label: column for column, label in enumerate(classes.tolist())}
    flat_indices = [
        row * len(classes) + columns[label]
        for row, labels in enumerate(label_sets)
        for label in labels
        if label in columns
    ]
    label_indicator = np.zeros((len(label_sets), len(classes)), bool)
    label_indicator.flat[flat_indices] = True
    return label_indicator


def list_classes(label_sets: LabelSets) -> np.ndarray:
    """Return the distinct labels, sorted."""
    distinct_labels = {label for labels in label_sets for label in labels}
    examples = {isinstance(label, str): label for label in distinct_labels}
    if len(examples) > 1:
        raise InputError(
            f"The labels mix text and numbers, such as {examples[True]!r} and {examples[False]!r}. Use one type."
        )
    return np.array(sorted(distinct_labels))


def encode_label_sets(label_sets: LabelSets) -> tuple[np.ndarray, np.ndarray]:
    """Return the classes and the (n_classes, n_clips) indicator. Each class must have negative clips."""
    classes = list_classes(label_sets)
    if len(classes) < 2:
        raise InputError(f"A classifier needs two classes or more, but the training clips have {classes.tolist()}.")
    label_indicator = make_label_indicator(label_sets, classes).T
    has_no_negatives = label_indicator.all(axis=1)
    if has_no_negatives.any():
        label = classes.tolist()[has_no_negatives.argmax()]
        raise InputError(f"Every training clip has the label {label!r}. Each class needs clips without its label.")
    return classes, label_indicator


def compute_class_weights(class_weight: ClassWeight, classes: np.ndarray, label_indicator: np.ndarray) -> np.ndarray:
    """Return the weight of each class's positive clips, given the (n_classes, n_clips) indicator."""
    if not isinstance(class_weight, Mapping):
        check_choice(class_weight, "class_weight", (None, "balanced"))
        n_positives = label_indicator.sum(axis=1)
        return np.ones(len(classes)) if class_weight is None else (label_indicator.shape[1] - n_positives) / n_positives
    labels = classes.tolist()
    # As in scikit-learn, a class may be absent from a cross-validation fold, unless a misspelling explains it.
    unknown_labels = [label for label in class_weight if label not in labels]
    if unknown_labels and any(label not in class_weight for label in labels):
        raise InputError(f"`class_weight` has the label {unknown_labels[0]!r}, but the classes are {labels}.")
    return np.array([check_positive(class_weight.get(label, 1), f"class_weight[{label!r}]") for label in labels], float)


def get_trainable_mask(has_rows: np.ndarray, label_sets: LabelSets) -> np.ndarray:
    """Return a mask that excludes empty clips, unless a class would then have no positive or no negative clip.

    An empty clip's vector is zero, so its score is the intercept. Fitting it would force the intercept of its class up
    to 1, which raises that class's score for every clip.
    """
    _, label_indicator = encode_label_sets(label_sets)
    lacks_positives = ~label_indicator[:, has_rows].any(axis=1)
    keep_mask = has_rows | label_indicator[lacks_positives].any(axis=0)
    lacks_negatives = label_indicator[:, keep_mask].all(axis=1)
    return keep_mask | ~label_indicator[lacks_negatives].all(axis=0)
