"""Selects the clips that a protocol uses, and computes their groups and splits."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dhbow.data.collection import Collection
from dhbow.detection.training_labels import list_recording_groups, select_timed_recordings
from dhbow.errors import InputError
from dhbow.evaluation.datasets import DATASETS, get_filename_protocol
from dhbow.evaluation.protocols import Groups, Split, as_splits, choose_protocol, make_splits
from dhbow.evaluation.split_files import OfficialSplits, make_clip_key
from dhbow.filesystem.location import PathLike, as_local_path
from dhbow.ingest.discovery import extract_groups
from dhbow.ingest.label_variants import merge_group_variants
from dhbow.models.selection import select_labeled_clips

log = logging.getLogger("dhbow")


class ClipSelection(NamedTuple):
    clips: Collection  # those that are in at least one split
    protocol: str
    splits: list[Split]
    groups: Groups
    n_unlabeled: int = 0
    missing_names: Sequence[str] = ()  # listed clips that the collection does not have


def _resolve_groups(clips: Collection, stored_groups: Groups, protocol: str, group_pattern: str | None) -> Groups:
    """Return the groups from `group_pattern`, else the stored ones if complete, else those in the data set's names."""
    names = clips.names.tolist()
    if group_pattern:
        return merge_group_variants(extract_groups(names, group_pattern))
    filename_protocol = get_filename_protocol(protocol)
    if None in stored_groups and filename_protocol and filename_protocol.matches_all(names):
        return [match["group"] for match in filename_protocol.parse_names(protocol, names)]
    return merge_group_variants(stored_groups)


def _select_labels_for_protocol(clips: Collection, protocol: str | None) -> Collection:
    """Return the labeled clips. If no clip has a label, a data set's naming convention supplies the labels."""
    filename_protocol = get_filename_protocol(protocol)
    if protocol and filename_protocol and not any(clips.label_sets):
        matches = filename_protocol.parse_names(protocol, clips.names.tolist())
        clips = clips.relabelled([match["label"] for match in matches])
    labeled_clips = select_labeled_clips(clips)
    if len(labeled_clips) == 0:
        raise InputError(
            "No clip has a label. Put each input file in a directory that is named for its class, or add labels from "
            "an annotation file."
        )
    return labeled_clips


def select_by_metadata(
    clips: Collection, protocol: str | None, group_pattern: str | None, n_folds: int
) -> ClipSelection:
    """Split the labeled clips by their names, groups or stored splits. Recordings are never divided."""
    stored_groups: Groups
    if clips.is_timed:
        labeled_clips = select_timed_recordings(clips)
        stored_groups = list_recording_groups(labeled_clips)
    else:
        labeled_clips = _select_labels_for_protocol(clips, protocol)
        stored_groups = labeled_clips.groups.tolist()
    if protocol is None:
        protocol = "groups" if group_pattern else choose_protocol(labeled_clips, stored_groups)
    groups = _resolve_groups(labeled_clips, stored_groups, protocol, group_pattern)
    splits = make_splits(labeled_clips, protocol, groups, n_folds)

    used_indices = np.unique(np.concatenate([indices for split in splits for indices in (split.train, split.test)]))
    reindexed_splits = [
        Split(split.name, used_indices.searchsorted(split.train), used_indices.searchsorted(split.test))
        for split in splits
    ]
    used_groups = [groups[index] for index in used_indices.tolist()]
    n_unlabeled = len(clips) - len(labeled_clips)
    return ClipSelection(labeled_clips[used_indices], protocol, reindexed_splits, used_groups, n_unlabeled)


def _index_listed_clips(clips: Collection, listed_keys: set[str], official_splits: OfficialSplits) -> dict[str, int]:
    """Return the index in `clips` of each of `listed_keys` that is present, in the order of `clips`."""
    index_by_key: dict[str, int] = {}
    for index, name in enumerate(clips.names):
        key = make_clip_key(name)
        if key in index_by_key:
            raise InputError(
                f"Clips {clips.names[index_by_key[key]]!r} and {name!r} both match the listed name "
                f"{official_splits.listed_names[key]}. Remove one of them."
            )
        if key in listed_keys:
            index_by_key[key] = index
    return index_by_key


def select_by_lists(clips: Collection, protocol: str | None, lists: PathLike) -> ClipSelection:
    """Split the clips as a data set's official list files specify, and give them the listed labels."""
    read_lists = DATASETS[protocol].read if protocol in DATASETS else None
    if protocol is None or read_lists is None:
        supported_protocols = ", ".join(name for name, dataset in DATASETS.items() if dataset.read)
        raise InputError(f"`lists` requires `protocol` to be one of {supported_protocols}, but got {protocol!r}.")
    official_splits = read_lists(as_local_path(lists))
    listed_keys = {key for test_flags in official_splits.splits.values() for key in test_flags}
    index_by_key = _index_listed_clips(clips, listed_keys, official_splits)
    if not index_by_key:
        example = next(iter(official_splits.listed_names.values()), None)
        content = "are empty" if example is None else f"contain names such as {example}"
        raise InputError(f"No clip is in the list files of `protocol={protocol!r}`, which {content}.")

    listed_clips = clips[list(index_by_key.values())].relabelled([official_splits.labels[key] for key in index_by_key])
    flags_by_split = {
        name: [test_flags.get(key) for key in index_by_key]
        for name, test_flags in sorted(official_splits.splits.items())
    }
    splits = as_splits(protocol, flags_by_split)
    groups = _resolve_groups(listed_clips, listed_clips.groups.tolist(), protocol, group_pattern=None)

    missing_keys = listed_keys - index_by_key.keys()
    missing_names = [name for key, name in official_splits.listed_names.items() if key in missing_keys]
    if missing_names:
        examples = ", ".join(missing_names[:3])
        log.warning("%d listed clips are missing from the store, such as %s", len(missing_names), examples)
    return ClipSelection(listed_clips, protocol, splits, groups, missing_names=missing_names)
