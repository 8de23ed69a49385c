"""Selects the clips and the labels of a collection that training and evaluation use."""

from dataclasses import replace
from typing import Literal

import numpy as np

from dhbow.data.collection import Collection
from dhbow.errors import InputError
from dhbow.ingest.discovery import get_split_role
from dhbow.utils.validation import check_choice

type LabelType = Literal["clip", "timed"]


def get_test_mask(clips: Collection) -> np.ndarray:
    """Return which clips have the split "test"."""
    splits = clips.table.get_column("split").tolist()
    test_splits = {split for split in set(splits) if get_split_role(split) == "test"}
    return np.array([split in test_splits for split in splits], bool)


def select_labeled_clips(clips: Collection) -> Collection:
    """Return the clips that have a clip-level label."""
    return clips[np.array([bool(labels) for labels in clips.label_sets], bool)]


def _check_single_label_type(clips: Collection) -> None:
    clip_level_names = [info.name for info in clips.infos if info.labels and info.spans is None]
    if clip_level_names:
        timed_names = [info.name for info in clips.infos if info.spans is not None]
        raise InputError(
            f"{len(clip_level_names)} clips, such as {clip_level_names[0]!r}, have clip-level labels, and "
            f"{len(timed_names)}, such as {timed_names[0]!r}, have timed labels. A model uses only one type. "
            "Pass `label_type='clip'` or `label_type='timed'`."
        )


def select_label_type(clips: Collection, label_type: LabelType | None) -> Collection:
    """Return `clips`, without their timed labels if `label_type` is "clip". Mixed label types require `label_type`."""
    check_choice(label_type, "label_type", (None, "clip", "timed"))
    if not clips.is_timed:
        if label_type == "timed":
            raise InputError("`label_type='timed'` requires timed labels, and these clips have none.")
        return clips
    if label_type == "clip":
        return replace(clips, table=clips.table.drop_columns({"spans"}))
    if label_type is None:
        _check_single_label_type(clips)
    return clips
