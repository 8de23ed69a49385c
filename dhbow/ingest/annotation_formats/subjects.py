"""The groups that the subjects of timed labels imply."""

from collections import defaultdict
from collections.abc import Sequence

from dhbow.ingest.annotation_formats.records import ParsedAnnotations
from dhbow.ingest.label_variants import fold_label_case


def _collect_subjects(files: Sequence[ParsedAnnotations]) -> dict[str, dict[str, str]]:
    """Return each video's subjects, by a key that ignores letter case."""
    subjects_by_video: dict[str, dict[str, str]] = defaultdict(dict)
    for parsed in files:
        if not any(parsed.list_distinct_values("subject")):
            continue
        distinct_values = dict.fromkeys((record.name, record.playlist, record.subject) for record in parsed.records)
        for name, playlist, subject in distinct_values:
            for video_name in (playlist.names if playlist else (name,)) if subject else ():
                subjects_by_video[video_name].setdefault(fold_label_case(subject or ""), subject or "")
    return subjects_by_video


def find_subject_groups(files: Sequence[ParsedAnnotations]) -> dict[str, str]:
    """Return a group for each video that has subjects, such that no subject is in two groups.

    Subjects that appear together form one group. If that leaves a single group, their names are likely to be roles,
    such as "resident" and "intruder", so the result is empty.
    """
    subjects_by_video = _collect_subjects(files)
    components: dict[str, dict[str, str]] = {}  # the subjects of each subject's group, shared among them
    for subjects in subjects_by_video.values():
        *parts, largest = sorted((components.setdefault(key, {key: name}) for key, name in subjects.items()), key=len)
        for part in parts:
            if part is not largest:
                largest.update(part)
                components.update(dict.fromkeys(part, largest))
    distinct_components = {id(component): component for component in components.values()}
    if len(distinct_components) == 1 and len(components) > 1:
        return {}
    group_names = {key: "+".join(sorted(component.values())) for key, component in distinct_components.items()}
    return {name: group_names[id(components[next(iter(subjects))])] for name, subjects in subjects_by_video.items()}
