"""Matching of descriptor columns by name, between files, stores and models."""

import re
from collections.abc import Sequence
from functools import lru_cache

from dhbow.data.column_names import normalize_column_name
from dhbow.errors import InputError
from dhbow.utils.formatting import format_list

type ColumnNames = tuple[str, ...]

# The names that pandas, R, MATLAB, Excel, Polars and Spark generate for the columns of a matrix.
_GENERATED_NAME = re.compile(r"(?P<prefix>|V|X|Var|Column ?|column_|_c)(?P<number>[0-9]{1,9})")


def _rank_generated_names(names: ColumnNames) -> list[int] | None:
    """Return each name's offset from the lowest number, or None unless one tool has generated all `names`."""
    matches = [match for name in names if (match := _GENERATED_NAME.fullmatch(name))]
    if len(matches) < len(names) or len({match["prefix"] for match in matches}) > 1:
        return None
    numbers = [int(match["number"]) for match in matches]
    lowest_number = min(numbers)
    return [number - lowest_number for number in numbers]


def _find_permutation(keys: Sequence[object] | None, expected_keys: Sequence[object] | None) -> list[int] | None:
    if keys is None or expected_keys is None:
        return None
    indices_by_key = {key: index for index, key in enumerate(keys)}
    if len(indices_by_key) < len(keys) or indices_by_key.keys() != set(expected_keys):
        return None
    return [indices_by_key[key] for key in expected_keys]


@lru_cache(maxsize=8)  # most files of an import have one of a few headers
def _match_names(names: ColumnNames, expected_names: ColumnNames) -> list[int] | None:
    """Match exact names, then names without their letter case and punctuation, then generated names by number."""
    if len(names) != len(expected_names):
        return None
    return (
        _find_permutation(names, expected_names)
        or _find_permutation(list(map(normalize_column_name, names)), list(map(normalize_column_name, expected_names)))
        or _find_permutation(_rank_generated_names(names), _rank_generated_names(expected_names))
    )


def find_column_order(
    names: ColumnNames | None, expected_names: ColumnNames | None, subject: str, reference: str
) -> list[int] | None:
    """Return the index in `names` of each expected column, or None if the order is the same or is unknown.

    Raise InputError if the columns differ. `subject` and `reference` are noun phrases for the owners of `names` and of
    `expected_names`.
    """
    if names is None or expected_names is None or names == expected_names:
        return None
    order = _match_names(names, expected_names)
    if order is None:
        extra_names = format_list(list(map(repr, sorted(set(names) - set(expected_names)))))
        absent_names = format_list(list(map(repr, sorted(set(expected_names) - set(names)))))
        differences = [f"include {extra_names}"] * bool(extra_names) + [f"lack {absent_names}"] * bool(absent_names)
        raise InputError(
            f"The descriptor columns of {subject} {' and '.join(differences)}, unlike those of {reference}. Columns "
            "are matched by name, so rename them, or select the right ones with `descriptors`."
        )
    return None if order == sorted(order) else order


def check_column_order(
    names: ColumnNames | None, expected_names: ColumnNames | None, subject: str, reference: str
) -> None:
    """Raise InputError if the columns or their order differ. The parameters are those of `find_column_order`."""
    if order := find_column_order(names, expected_names, subject, reference):
        assert names is not None
        raise InputError(
            f"The descriptor columns of {subject} are in another order than those of {reference}. Select them in "
            f"this order with `descriptors`: {format_list([repr(names[index]) for index in order])}."
        )
