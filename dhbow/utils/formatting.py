"""Formatting of values for messages, terminals and CSV files, with user-supplied text escaped."""

import csv
import io
from collections.abc import Iterable, Sequence
from itertools import chain

_FORMULA_PREFIXES = ("=", "+", "-", "@")


def capitalize_first(text: str) -> str:
    """Return `text` with its first character in upper case. `str.capitalize` would lower-case the others."""
    return text[:1].upper() + text[1:]


def format_list(values: Sequence[object], max_count: int = 5) -> str:
    """Join the first `max_count` values, and count the rest."""
    text = ", ".join(map(str, values[:max_count]))
    return f"{text} and {len(values) - max_count} more" if len(values) > max_count else text


def format_size(n_bytes: float) -> str:
    """Format a byte count in decimal megabytes or gigabytes."""
    return f"{n_bytes / 1e9:,.1f} GB" if n_bytes >= 1e9 else f"{n_bytes / 1e6:.1f} MB"


def escape_control_characters(text: str) -> str:
    """Replace non-printable characters with escape sequences, so that a file name cannot control the terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_value(value: object) -> str:
    """Format a table cell. None is empty, and a float has three decimals."""
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.3f}"
    return escape_control_characters(str(value))


def _starts_like_formula(text: str) -> bool:
    return text.lstrip().startswith(_FORMULA_PREFIXES)


def remove_formula_escape(text: str) -> str:
    """Remove the apostrophe that `format_csv` adds so that a spreadsheet does not evaluate a cell."""
    return text[1:] if text.startswith("'") and _starts_like_formula(text[1:]) else text


def _format_csv_cell(value: object) -> str:
    is_formula = isinstance(value, str) and _starts_like_formula(value)
    return f"'{format_value(value)}" if is_formula else format_value(value)


def format_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return the text of a CSV file that is safe to open in a spreadsheet."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerows(map(_format_csv_cell, row) for row in chain([header], rows))
    return buffer.getvalue()
