"""Applies annotation files to the metadata of two stored recordings."""

import dhbow
from dhbow.data.clip_table import ClipTable
from dhbow.data.schema import ClipInfo
from dhbow.ingest.annotations import Annotations
from tests.support.descriptor_files import write_file

RECORDINGS = [
    ClipInfo("day1.mp4", duration=60.0, hash="1", frame_rate=25.0),
    ClipInfo("day2.mp4", duration=120.0, hash="2", frame_rate=25.0),
]
SPANS = {"day1.mp4": ((2, 8, "groom"), (12, 15, "rear")), "day2.mp4": ((3, 9, "hop"),)}
ROWS = [(name, *span) for name, spans in SPANS.items() for span in spans]


def format_rows(header, template, scale=1):
    """Return a table of ROWS. `template` has the fields video, start, end, length and label."""
    lines = [
        template.format(video=video, start=start * scale, end=end * scale, length=(end - start) * scale, label=label)
        for video, start, end, label in ROWS
    ]
    return "\n".join(filter(None, [header, *lines])) + "\n"


def make_elan_document(tiers, media='<MEDIA_DESCRIPTOR MEDIA_URL="file:///x/day1.mp4" MIME_TYPE="video/mp4"/>'):
    """Return a document with a time slot tsN at each second N. `tiers` maps attributes to (start, end, value) lists."""
    slots = "".join(f'<TIME_SLOT TIME_SLOT_ID="ts{time}" TIME_VALUE="{1000 * time}"/>' for time in range(20))
    elements = []
    for tier_index, (attributes, annotations) in enumerate(tiers.items()):
        elements.append(f"<TIER {attributes}>")
        for index, (start, end, value) in enumerate(annotations):
            tag = "REF_ANNOTATION" if end is None else "ALIGNABLE_ANNOTATION"
            references = (
                f'ANNOTATION_REF="{start}"' if end is None else f'TIME_SLOT_REF1="ts{start}" TIME_SLOT_REF2="ts{end}"'
            )
            content = f"<ANNOTATION_VALUE>{value}</ANNOTATION_VALUE>"
            elements.append(
                f'<ANNOTATION><{tag} ANNOTATION_ID="a{tier_index}{index}" {references}>{content}</{tag}></ANNOTATION>'
            )
        elements.append("</TIER>")
    return (
        f'<?xml version="1.0"?><ANNOTATION_DOCUMENT><HEADER TIME_UNITS="milliseconds">{media}</HEADER>'
        f'<TIME_ORDER>{slots}<TIME_SLOT TIME_SLOT_ID="tsX"/></TIME_ORDER>{"".join(elements)}</ANNOTATION_DOCUMENT>'
    )


def annotate(path, content=None, *, infos=RECORDINGS, columns=None, group_pattern=None, **options):
    """Return the changed records of `infos` by name. `content` is text, or the text of each file in a directory."""
    texts_by_path = (
        {path / name: text for name, text in content.items()} if isinstance(content, dict) else {path: content}
    )
    for file_path, text in texts_by_path.items():
        if text is not None:
            write_file(file_path, text)
    annotations = Annotations(dhbow.AnnotationFile(path, **options), group_pattern, columns)
    changes = annotations.apply(ClipTable.from_infos(infos), [])
    changes.log_warnings()
    return {info.name: info for info in changes.stored_infos.values()}


def read_field(field, *args, **kwargs):
    return {name: getattr(info, field) for name, info in annotate(*args, **kwargs).items()}


def read_spans(*args, **kwargs):
    return {name: spans and tuple(sorted(spans)) for name, spans in read_field("spans", *args, **kwargs).items()}
