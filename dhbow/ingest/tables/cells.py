"""The text that tools write in a cell instead of a value."""

import re

# As R, pandas, SQL and spreadsheets in several languages write it. "None" is absent, because it is a common class name.
MISSING_VALUES = frozenset(
    ["", "NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NULL", "null", "#N/A", "#NA", "#NV", "#N/D", "#N/B", "#Н/Д"]
)

# A spreadsheet's result for a formula that failed, such as #REF!, #DIV/0!, #NAME? or LibreOffice's Err:502.
_ERROR_VALUE = re.compile(r"#[¡¿]?[^\W\d_a-z]{3,}(?:/0)?[!?]|Err:\d{3}|#{3,}")


def is_error_value(cell: str) -> bool:
    """Return whether `cell` is a spreadsheet's error, or the number signs of a column that was too narrow."""
    return _ERROR_VALUE.fullmatch(cell) is not None
