"""Merging of labels and groups that differ only in Unicode form, whitespace, invisible characters or letter case."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import chain

from dhbow.data.clip_table import ClipTable
from dhbow.data.schema import ClipInfo, Label
from dhbow.data.spans import list_span_labels
from dhbow.errors import InputError

_INTEGER = re.compile(r"-?[0-9]{1,18}")  # fits in an int64
# The soft hyphen, zero-width spaces, marks of direction and the byte order mark, which pasted text often contains.
_INVISIBLE_CHARACTERS = re.compile("[\u00ad\u180e\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff]")
# Joiners and variation selectors change how some scripts and emoji are drawn, so a label keeps them.
_JOINERS = re.compile("[\u200c\u200d\ufe00-\ufe0f]")


def normalize_label(label: Label) -> str:
    """Return a label's text in Unicode form NFC, with single plain spaces. macOS often gives file names in NFD."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE_CHARACTERS.sub("", str(label))).split())


def fold_label_form(label: Label) -> str:
    """Return a comparison key that ignores Unicode form, including ligatures and full-width letters."""
    return normalize_label(unicodedata.normalize("NFKC", _JOINERS.sub("", str(label))))


def fold_label_case(label: Label) -> str:
    """Return a comparison key that ignores both Unicode form and letter case."""
    return fold_label_form(label).casefold()


def merge_group_variants(
    groups: Sequence[Label | None], stored_groups: Iterable[Label | None] = ()
) -> list[Label | None]:
    """Return `groups` with one variant of each name, preferring the one in `stored_groups`.

    Unlike for labels, a difference in letter case is not an error: merging groups cannot leak clips across a split.
    """
    first_variants: dict[str, Label] = {}
    replacements: dict[Label | None, Label | None] = {None: None}
    for group in dict.fromkeys(chain(stored_groups, groups)):
        if group is not None:
            replacements[group] = first_variants.setdefault(fold_label_case(group), group)
    return [replacements[group] for group in groups]


def _collect_labels(infos: Iterable[ClipInfo]) -> dict[Label, str]:
    """Return each label with the name of a clip that has it."""
    clip_names = {}
    for info in infos:
        for label in chain(info.labels, list_span_labels(info.spans)):
            clip_names[label] = info.name
    return clip_names


def _list_stored_labels(clips: ClipTable) -> list[Label]:
    span_labels = chain.from_iterable(map(list_span_labels, clips.count_values("spans")))
    return list(dict.fromkeys(chain(*clips.count_values("labels"), span_labels)))


def _choose_label_variants(new_labels: dict[Label, str], stored_clips: ClipTable) -> dict[Label, Label]:
    """Return the replacement for each of `new_labels`, which maps labels to clip names."""
    stored_labels = _list_stored_labels(stored_clips)
    stored_by_form = {fold_label_form(label): label for label in stored_labels}
    has_integer_labels = {type(label) for label in stored_labels} == {int}
    variants = {fold_label_case(label): str(label) for label in stored_labels}
    replacements: dict[Label, Label] = {}
    for label, clip_name in new_labels.items():
        form = fold_label_form(label)
        if form in stored_by_form or not isinstance(label, str):
            replacements[label] = stored_by_form.get(form, label)
            continue
        text = variants.setdefault(fold_label_case(label), normalize_label(label))
        if fold_label_form(text) != form:
            clip_names = new_labels | _collect_labels(stored_clips.make_infos())
            other_name = next(
                name for other, name in clip_names.items() if fold_label_form(other) == fold_label_form(text)
            )
            raise InputError(
                f"The label {normalize_label(label)!r} of clip {clip_name!r} differs only in letter case from {text!r} "
                f"of clip {other_name!r}. Use the same name throughout for one class, or distinct names for two."
            )
        is_integer = has_integer_labels and _INTEGER.fullmatch(text)
        replacements[label] = int(text) if is_integer else text
    return replacements


def _replace_labels(info: ClipInfo, replacements: dict[Label, Label]) -> ClipInfo:
    labels = tuple(dict.fromkeys(replacements[label] for label in info.labels))
    spans = info.spans
    if spans:
        spans = tuple(span if span.label is None else span._replace(label=replacements[span.label]) for span in spans)
    return info._replace(labels=labels, spans=spans)


def merge_variants(infos: Sequence[ClipInfo], stored_clips: ClipTable) -> list[ClipInfo]:
    """Return `infos` with one variant of each label and group, preferring those of the unchanged `stored_clips`."""
    new_labels = _collect_labels(infos)
    replacements = _choose_label_variants(new_labels, stored_clips) if new_labels else {}
    if any(label != replacement for label, replacement in replacements.items()):
        infos = [_replace_labels(info, replacements) for info in infos]
    groups = [info.group for info in infos]
    if groups.count(None) < len(groups):
        groups = merge_group_variants(groups, stored_clips.count_values("group"))
    return [
        info if group == info.group else info._replace(group=group) for info, group in zip(infos, groups, strict=True)
    ]
