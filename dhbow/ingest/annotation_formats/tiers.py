"""The choice of the ELAN tiers that hold labels. Others may hold speech, translations or comments."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from dhbow.errors import InputError
from dhbow.ingest.annotation_formats.column_names import is_label_name
from dhbow.ingest.annotation_formats.options import ReadingContext
from dhbow.ingest.annotation_formats.records import AnnotationRecord
from dhbow.ingest.annotation_formats.values import parse_literal_label
from dhbow.utils.formatting import format_list

log = logging.getLogger("dhbow")

_MAX_LISTED_TIERS = 20


@dataclass(eq=False)
class Tier:
    name: str
    participant: str | None = None
    vocabulary: str | None = None  # the identifier of its controlled vocabulary
    records: list[AnnotationRecord] = field(default_factory=list)

    @property
    def is_class(self) -> bool:
        """Whether the tier's name is the label of all its annotations."""
        all_labels = {record.labels for record in self.records}
        is_generic = is_label_name(self.name) or self.name == "default"
        return all_labels <= {parse_literal_label(self.name), *([] if is_generic else [()])}

    def make_records(self) -> list[AnnotationRecord]:
        class_labels = parse_literal_label(self.name) if self.is_class else ()
        return [
            record._replace(labels=record.labels or class_labels, subject=record.subject or self.participant)
            for record in self.records
        ]

    def describe(self) -> str:
        example = next((record.labels[0] for record in self.records if record.labels), "")
        return f"{self.name!r} ({len(self.records)} annotations, such as {example[:30]!r})"


def _have_same_purpose(tiers: Sequence[Tier]) -> bool:
    """Return whether there is a tier for each class or for each participant, or all have one vocabulary."""
    participants = {tier.participant for tier in tiers}
    vocabularies = {tier.vocabulary for tier in tiers}
    return (
        all(tier.is_class for tier in tiers)
        or (None not in participants and len(participants) == len(tiers))
        or (None not in vocabularies and len(vocabularies) == 1)
    )


def _choose_default_tiers(tiers: Sequence[Tier], source: str) -> Sequence[Tier]:
    """Return all tiers if that cannot mix their meanings, or else the only one that is named like a label column."""
    if len(tiers) < 2 or _have_same_purpose(tiers):
        return tiers
    label_tiers = [tier for tier in tiers if is_label_name(tier.name)]
    if len(label_tiers) != 1:
        raise InputError(
            f"The file has the tiers {format_list([tier.describe() for tier in tiers], _MAX_LISTED_TIERS)}. Choose "
            f"those that hold labels, as in `tiers={tiers[0].name!r}`, or all with `tiers='*'`."
        )
    log.info(
        "Ignoring these tiers of %s: %s", source, ", ".join(tier.name for tier in tiers if tier not in label_tiers)
    )
    return label_tiers


def select_tier_records(tiers: Sequence[Tier], context: ReadingContext, source: str) -> list[AnnotationRecord]:
    """Return the records of the tiers that `tiers` names, or of the default ones."""
    selected_names = set(context.select_names("tiers", [tier.name for tier in tiers]))
    if context.options.tiers:
        tiers = [tier for tier in tiers if tier.name in selected_names]
    else:
        tiers = _choose_default_tiers([tier for tier in tiers if tier.records], source)
    return [record for tier in tiers for record in tier.make_records()]
