"""ELAN's annotation documents (.eaf)."""

from collections import defaultdict
from urllib.parse import unquote
from xml.etree.ElementTree import Element

from dhbow.errors import InputError
from dhbow.ingest.annotation_formats.options import ReadingContext
from dhbow.ingest.annotation_formats.records import AnnotationRecord, ParsedAnnotations
from dhbow.ingest.annotation_formats.tiers import Tier, select_tier_records
from dhbow.ingest.annotation_formats.values import parse_literal_label, parse_single_label, parse_subject

type _Interval = tuple[float, float]  # in milliseconds

_MAX_TIER_DEPTH = 16


def _find_videos(root: Element) -> tuple[list[str], float]:
    """Return the URLs that may name the annotated video, and its time in milliseconds at the document's time 0."""
    media = root.findall("HEADER/MEDIA_DESCRIPTOR")
    videos = [element for element in media if not element.get("MIME_TYPE", "").startswith("audio")] or media
    origins = [float(element.get("TIME_ORIGIN", 0)) for element in videos] or [0.0]
    urls = [
        element.get(attribute, "")
        for element, origin in zip(videos, origins, strict=False)
        for attribute in ("MEDIA_URL", "RELATIVE_MEDIA_URL")
        if origin == origins[0]
    ]
    return list(dict.fromkeys(variant for url in urls if url for variant in (unquote(url), url))), origins[0]


def _interpolate_slots(tier: Element, times: dict[str, float]) -> None:
    """Add to `times` the tier's unaligned time slots, evenly spaced between the aligned ones, as ELAN shows them."""
    annotations = tier.findall("ANNOTATION/ALIGNABLE_ANNOTATION")
    next_slots = {element.attrib["TIME_SLOT_REF1"]: element.attrib["TIME_SLOT_REF2"] for element in annotations}
    for first_slot in [slot for slot in next_slots if slot in times]:
        slots = [next_slots.pop(first_slot)]
        while slots[-1] not in times and slots[-1] in next_slots:
            slots.append(next_slots.pop(slots[-1]))
        if slots[-1] in times:
            step = (times[slots[-1]] - times[first_slot]) / len(slots)
            times.update((slot, times[first_slot] + count * step) for count, slot in enumerate(slots[:-1], 1))


def _resolve_intervals(root: Element) -> dict[str, _Interval]:
    """Return the interval of each annotation that has one. Those that refer to one annotation divide its interval."""
    slots = root.iterfind("TIME_ORDER/TIME_SLOT[@TIME_VALUE]")
    times = {slot.attrib["TIME_SLOT_ID"]: float(int(slot.attrib["TIME_VALUE"])) for slot in slots}
    intervals: dict[str, _Interval] = {}
    tiers = root.findall("TIER")
    # A tier may precede its parent in the document, so each pass resolves at least one more level.
    for _ in range(_MAX_TIER_DEPTH):
        previous_count = len(intervals)
        for tier in tiers:
            _interpolate_slots(tier, times)
            for element in tier.iterfind("ANNOTATION/ALIGNABLE_ANNOTATION"):
                start_slot = element.attrib["TIME_SLOT_REF1"]
                end_slot = element.attrib["TIME_SLOT_REF2"]
                if start_slot in times and end_slot in times:
                    intervals[element.attrib["ANNOTATION_ID"]] = (times[start_slot], times[end_slot])
            children = defaultdict(list)
            for element in tier.iterfind("ANNOTATION/REF_ANNOTATION"):
                children[element.attrib["ANNOTATION_REF"]].append(element.attrib["ANNOTATION_ID"])
            for parent_id in children.keys() & intervals.keys():
                start, end = intervals[parent_id]
                step = (end - start) / len(children[parent_id])
                for index, child_id in enumerate(children[parent_id]):
                    intervals[child_id] = (start + index * step, start + (index + 1) * step)
        if len(intervals) == previous_count:
            break
    return intervals


def read_elan_document(root: Element, parsed: ParsedAnnotations, context: ReadingContext, file_name: str) -> None:
    """Read a document, which annotates the first video that it links, or else the video named `file_name`."""
    if root.tag != "ANNOTATION_DOCUMENT":
        raise InputError(f"The file is XML with the root element {root.tag!r}; expected ELAN's ANNOTATION_DOCUMENT.")
    for header in root.iterfind("HEADER[@TIME_UNITS]"):
        if header.attrib["TIME_UNITS"] != "milliseconds":
            raise InputError(f"The file has times in {header.attrib['TIME_UNITS']!r}; expected milliseconds.")
    urls, origin = _find_videos(root)
    name, *alternative_names = [*urls, file_name]
    intervals = _resolve_intervals(root)
    vocabularies = {
        element.get("LINGUISTIC_TYPE_ID"): element.get("CONTROLLED_VOCABULARY_REF")
        for element in root.iterfind("LINGUISTIC_TYPE")
    }
    tiers = []
    for tier_element in root.iterfind("TIER"):
        participant = parse_subject(tier_element.get("PARTICIPANT", ""))
        tier = Tier(
            tier_element.attrib["TIER_ID"], participant, vocabularies.get(tier_element.get("LINGUISTIC_TYPE_REF"))
        )
        for element in tier_element.iterfind("ANNOTATION/*"):
            annotation_id = element.attrib["ANNOTATION_ID"]
            value = element.findtext("ANNOTATION_VALUE", "")
            labels = parse_literal_label(value) if value == tier.name else parse_single_label(value)
            record = AnnotationRecord(f"annotation {annotation_id} of the tier {tier.name!r}", name, labels)
            if annotation_id in intervals:
                start, end = intervals[annotation_id]
                record = record._replace(start=(start + origin) / 1000, end=(end + origin) / 1000)
            tier.records.append(record)
        tiers.append(tier)
    parsed.fields = {"labels", "spans"}
    parsed.uses_player_clock = True
    parsed.alternative_names[name] = tuple(alternative_names)
    parsed.records = [AnnotationRecord(None, name), *select_tier_records(tiers, context, parsed.source)]
