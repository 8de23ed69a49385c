"""Reading of annotation files and directories, in whichever format each file's signature shows."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree

from dhbow.errors import InputError
from dhbow.filesystem.input_files import check_input_file
from dhbow.filesystem.location import as_local_path
from dhbow.ingest.annotation_formats import detections
from dhbow.ingest.annotation_formats.elan_document import read_elan_document
from dhbow.ingest.annotation_formats.events import check_intervals
from dhbow.ingest.annotation_formats.json_files import read_json_document
from dhbow.ingest.annotation_formats.options import ReadingContext
from dhbow.ingest.annotation_formats.records import (
    BACKGROUND_LABEL,
    UNKNOWN_LABEL,
    AnnotationProblem,
    ParsedAnnotations,
    make_problems_error,
)
from dhbow.ingest.annotation_formats.table_files import read_table, select_sheets
from dhbow.ingest.discovery import DOCUMENTATION_FILE, iter_files
from dhbow.ingest.label_variants import fold_label_case, fold_label_form
from dhbow.ingest.limits import translate_read_errors
from dhbow.ingest.tables.reader import LOCK_FILE_PREFIX, WORKBOOK_EXTENSIONS, open_tables
from dhbow.ingest.tables.text_blocks import TextFile

_EXTENSIONS = {".boris", ".csv", ".eaf", ".json", ".tsv", ".txt", *WORKBOOK_EXTENSIONS}
_MAX_FILE_BYTES = 2**28

_JSON_START = re.compile(rb'\s*(?:\{\s*["}]|\[\s*[{\]])')
_XML_START = re.compile(rb"\s*<(?:\?xml|!--|!DOCTYPE|ANNOTATION_DOCUMENT)")


def _list_files(path: Path) -> list[tuple[Path, str]]:
    """Return the annotation files at or below `path`, each with its relative path, which is its default video."""
    if not path.is_dir():
        return [(path, path.stem)]
    if detections.is_detections_directory(path):
        return [(path / detections.SEGMENTS_FILE, "")]
    files = [
        (file, file.relative_to(path).with_suffix("").as_posix())
        for file in sorted(iter_files(path))
        if file.suffix.lower() in _EXTENSIONS
        and not (DOCUMENTATION_FILE.search(file.name) or file.name.startswith(LOCK_FILE_PREFIX))
    ]
    if not files:
        raise InputError(
            f"{path} contains no annotation files. Expected the extensions {', '.join(sorted(_EXTENSIONS))}."
        )
    return files


def _read_file(path: Path, file_name: str, context: ReadingContext, results: list[ParsedAnnotations]) -> None:
    """Append to `results` the file's annotations, or those of each sheet, before reading them."""
    has_detections = path.name == detections.SEGMENTS_FILE and detections.is_detections_directory(path.parent)
    results.append(ParsedAnnotations(str(path), has_literal_labels=has_detections, is_exhaustive=has_detections))
    file = TextFile(path)
    first_bytes = next((block.buffer for block in file.iter_blocks()), b"")
    if _JSON_START.match(first_bytes):
        with translate_read_errors(path, "JSON annotations"):
            read_json_document(json.loads(path.read_bytes()), results[-1], context, file_name)
    elif _XML_START.match(first_bytes):
        with translate_read_errors(path, "an ELAN document"):
            read_elan_document(ElementTree.parse(path).getroot(), results[-1], context, file_name)
    elif (tables := open_tables(file)) and tables[0].sheet_name is None:
        read_table(tables, results[-1], context, file_name)
    else:
        sheets = select_sheets(tables, context)
        results.pop()
        for sheet in sheets:
            # A table without a video column is about the video that its sheet or its file is named after.
            name, other_name = [sheet.sheet_name or "", file_name][:: 1 if len(tables) > 1 else -1]
            results.append(
                ParsedAnnotations(f"{path}, sheet {sheet.sheet_name!r}", alternative_names={name: (other_name,)})
            )
            read_table([sheet], results[-1], context, name)
    if has_detections:
        detections.add_videos_without_segments(path.parent, results[-1])


def _iter_names(parsed: ParsedAnnotations) -> Iterator[tuple[str, str]]:
    """Yield the distinct labels and groups, each with its field."""
    for labels in parsed.list_distinct_values("labels"):
        yield from (("label", label) for label in labels)
    yield from (("group", group) for group in parsed.list_distinct_values("group") if group)


def _check_letter_case(files: Sequence[ParsedAnnotations]) -> None:
    """Add a problem for each record whose label or group differs only in letter case from an earlier one."""
    first_variants: dict[tuple[str, str], str] = {}
    for parsed in files:
        messages = {}
        for field, text in _iter_names(parsed):
            first_variant = first_variants.setdefault((field, fold_label_case(text)), text)
            if fold_label_form(text) != fold_label_form(first_variant):
                messages[field, text] = (
                    f"The {field} {text!r} differs only in letter case from {first_variant!r} in an earlier row. Use "
                    "the same name throughout, or distinct names."
                )
        for record in parsed.records if messages else ():
            for key in [("group", record.group), *(("label", label) for label in record.labels)]:
                if key in messages:
                    parsed.add_problem(record.position, messages[key])


def _remove_unselected_events(parsed: ParsedAnnotations, context: ReadingContext) -> None:
    """Remove the events of the subjects that were not chosen."""
    if context.options.subjects:
        subjects = set(context.select_names("subjects", list(filter(None, parsed.list_distinct_values("subject")))))
        parsed.records = [record if record.subject in subjects else record.remove_event() for record in parsed.records]


def _replace_reserved_labels(parsed: ParsedAnnotations, context: ReadingContext) -> None:
    """Give the labels that the options declare as background or as unknown time their reserved names."""
    if not (context.options.background or context.options.unknown):
        return
    all_labels = [name for field, name in _iter_names(parsed) if field == "label"]
    replacements = dict.fromkeys(context.select_names("background", all_labels), BACKGROUND_LABEL)
    for label in context.select_names("unknown", all_labels):
        if replacements.setdefault(label, UNKNOWN_LABEL) != UNKNOWN_LABEL:
            raise InputError(f"The label {label!r} matches both `background` and `unknown`. It can have one meaning.")
    for index, record in enumerate(parsed.records):
        if not replacements.keys().isdisjoint(record.labels):
            labels = tuple(dict.fromkeys(replacements.get(label, label) for label in record.labels))
            has_interval = record.start is not None and record.end is not None and 0 <= record.start < record.end
            is_void = labels == (BACKGROUND_LABEL,) and not has_interval
            parsed.records[index] = record.remove_event() if is_void else record._replace(labels=labels)


def _check_files_agree(files: Sequence[ParsedAnnotations]) -> None:
    sources = {parsed.is_timed: parsed.source for parsed in files if "labels" in parsed.fields}
    if len(sources) > 1:
        raise InputError(f"{sources[True]} has timed labels, but {sources[False]} labels entire clips. Use one kind.")


def read_annotation_files(context: ReadingContext) -> tuple[list[ParsedAnnotations], list[Path]]:
    """Return the annotations that `context.options` names, and the paths of their files.

    Raise InputError if a file cannot be interpreted. Invalid rows are returned as problems instead.
    """
    files: list[ParsedAnnotations] = []
    paths = []
    failures = []
    for root in map(as_local_path, context.options.paths):
        context.is_file_per_video = root.is_dir() and not detections.is_detections_directory(root)
        for path, file_name in _list_files(root):
            check_input_file(path, _MAX_FILE_BYTES)
            paths.append(path)
            try:
                _read_file(path, file_name, context, files)
            except InputError as error:
                failures.append((AnnotationProblem(files[-1].source, None, str(error)), files[-1].layout_description))
    if failures:
        raise make_problems_error([problem for problem, _ in failures], [failures[0][1]])
    for parsed in files:
        if parsed.is_timed:
            _remove_unselected_events(parsed, context)
            _replace_reserved_labels(parsed, context)
            check_intervals(parsed)
            context.used_options.add("unannotated")
        if parsed.counts_frames:
            context.used_options.add("annotation_rate")
    context.check_selections()
    if not any(parsed.records or parsed.problems for parsed in files):
        raise InputError(f"{', '.join(map(str, context.options.paths)) or '`manifest`'} has no rows of annotations.")
    _check_files_agree(files)
    _check_letter_case(files)
    return files, paths
