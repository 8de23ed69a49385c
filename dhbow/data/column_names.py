"""The words of column names, which every reader of tables compares in the same way."""

import re
import unicodedata

# A column whose name has one of these words holds times, durations or frame numbers.
TIME_WORDS = frozenset(
    [
        "begin",
        "duration",
        "end",
        "finish",
        "frame",
        "frames",
        "ms",
        "msec",
        "offset",
        "onset",
        "sec",
        "second",
        "seconds",
        "secs",
        "start",
        "stop",
        "time",
        "timecode",
        "times",
        "timestamp",
    ]
)

# Words end at punctuation, between letters and digits, and before the capital in "startTime".
_WORD_BOUNDARY = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])|(?<=\d)(?=\D)|(?<=\D)(?=\d)")


def split_column_name(name: str) -> list[str]:
    """Return the words and numbers of a column name, in lowercase."""
    return [word.casefold() for word in _WORD_BOUNDARY.split(unicodedata.normalize("NFKC", name)) if word]


def normalize_column_name(name: str) -> str:
    """Return the letters and digits of a column name, in lowercase."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())
