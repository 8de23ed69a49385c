"""Labels, groups and splits that are derived from the directories in clip names."""

from collections.abc import Iterable, Sequence

from dhbow.data.schema import ClipInfo
from dhbow.errors import InputError
from dhbow.ingest.annotations import Annotations
from dhbow.ingest.discovery import SPLIT_ROLES, InputFile, InputFileType, InputPaths, find_files, parse_ucf_group
from dhbow.utils.runtime import suspend_gc


def _is_in_split_directory(name: str) -> bool:
    directory, separator, _ = name.partition("/")
    return bool(separator) and directory.lower() in SPLIT_ROLES


def _has_split_directories(names: Iterable[str]) -> bool:
    """Return whether `names` have top-level directories, and all of those are splits."""
    previous_prefix = None
    for name in names:
        if "/" in name and not (previous_prefix and name.startswith(previous_prefix)):
            if not _is_in_split_directory(name):
                return False
            previous_prefix = name[: name.index("/") + 1]
    return previous_prefix is not None


def _find_split_directories(names: Sequence[str], has_annotated_labels: bool) -> set[str]:
    """Return the top-level directories that are splits. Files beside them do not count."""
    top_directories = {name.partition("/")[0] for name in names if "/" in name}
    candidates = {directory for directory in top_directories if directory.lower() in SPLIT_ROLES}
    if not candidates or candidates == top_directories:
        return candidates
    # "train" beside "car", or "test" beside "control", is a class.
    has_one_role = len({SPLIT_ROLES[directory.lower()] for directory in candidates}) == 1
    is_flat = all(name.count("/") == 1 for name in names if _is_in_split_directory(name))
    if has_one_role and (is_flat or has_annotated_labels):
        return set()
    if has_annotated_labels:
        return candidates
    raise InputError(
        f"The top-level directories are ambiguous: {', '.join(sorted(candidates))} could be splits, but "
        f"{min(top_directories - candidates)} is not named train, val or test. Pass only the splits' directories, "
        "rename the others, or pass the labels in an annotation file as `manifest`."
    )


def _parse_clip_name(name: str, split_directories: set[str]) -> ClipInfo:
    directories = name.split("/")[:-1]
    split = None
    if directories and directories[0] in split_directories:
        split, *directories = directories
    group = parse_ucf_group(name) or (directories[1] if len(directories) > 1 else None)
    labels = tuple(directories[:1])
    return ClipInfo(name, labels, group, split)


def parse_clip_names(names: Sequence[str]) -> list[ClipInfo]:
    """Return the metadata of clips whose paths are stored inside one file. No layout of those paths is an error."""
    split_directories = _find_split_directories(names, has_annotated_labels=True)
    return [_parse_clip_name(name, split_directories) for name in names]


@suspend_gc()  # saves about 25% of the CPU time for 100,000 files
def find_labeled_files(
    sources: InputPaths,
    file_type: InputFileType,
    annotations: Annotations,
    stored_names: Iterable[str] = (),
) -> list[InputFile]:
    """Return input files, with their paths read as [split/][label/[group/]]file.

    A name in UCF101's style gives the group too. No annotation file is an input. `stored_names` are the clip names
    of the store that is appended to: if they have split directories, one that is passed alone is still a split.
    """
    has_stored_splits = _has_split_directories(stored_names)
    files = find_files(sources, file_type, annotations.paths, keeps_split_directory=has_stored_splits)
    split_directories = _find_split_directories([info.name for _, info in files], "labels" in annotations.fields)
    return [InputFile(path, _parse_clip_name(info.name, split_directories)) for path, info in files]
