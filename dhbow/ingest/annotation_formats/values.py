"""Parsers of the labels, groups and splits in annotation files. Each raises InputError for an invalid value."""

import re

from dhbow.errors import InputError
from dhbow.ingest.discovery import SPLIT_ROLES
from dhbow.ingest.label_variants import normalize_label
from dhbow.ingest.tables.cells import MISSING_VALUES, is_error_value
from dhbow.utils.formatting import remove_formula_escape

_LABEL_SEPARATOR = re.compile("[;|]")
_NO_SUBJECT = "No focal subject"  # BORIS's text for an event that has none


def parse_name(text: str) -> str | None:
    """Return the name of a class, a group or a subject, or None if it is missing."""
    name = normalize_label(text)
    if name in MISSING_VALUES:
        return None
    if is_error_value(name):
        raise InputError(f"A cell has the spreadsheet error {name}.")
    return remove_formula_escape(name)


def parse_labels(text: str) -> tuple[str, ...]:
    """Return the distinct labels of a cell, which separates them with semicolons or vertical bars."""
    return tuple(dict.fromkeys(filter(None, map(parse_name, _LABEL_SEPARATOR.split(text)))))


def parse_single_label(text: str) -> tuple[str, ...]:
    """Return the label of a format that has at most one for each event."""
    return tuple(filter(None, [parse_name(text)]))


def parse_literal_label(text: str) -> tuple[str, ...]:
    """Return a label that a program has defined as a class, even if it reads like a missing value."""
    label = remove_formula_escape(normalize_label(text))
    return (label,) if label else ()


def is_background(label: str) -> bool:
    """Return whether a frame's label means that it has no class."""
    return label.casefold() == "background"


def parse_subject(text: str) -> str | None:
    name = parse_name(text)
    return None if name is None or name.casefold() == _NO_SUBJECT.casefold() else name


def parse_split(text: str) -> str | None:
    name = parse_name(text)
    if name is None:
        return None
    if name.lower() not in SPLIT_ROLES:
        raise InputError(f"The split is {name!r}; expected train, val or test.")
    return SPLIT_ROLES[name.lower()]
