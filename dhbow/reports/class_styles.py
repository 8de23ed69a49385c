"""The colors and patterns that distinguish classes in timelines."""

from typing import NamedTuple

# These remain distinguishable with color vision deficiencies. Further classes repeat them with a pattern.
_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#e3d324", "#444444")
_DARK_COLORS = ("#0072b2", "#444444")
# Each is the SVG path of a light line in a tile of 8 x 8 pixels, with the dashes of the class's curve.
_PATTERNS = (
    ("", ""),
    ("M-2 2l4-4M0 8l8-8M6 10l4-4", "8 3"),
    ("M2 2h2M6 6h2", "2 3"),
    ("M0 4h8", "10 3 2 3"),
    ("M-2 6l4 4M0 0l8 8M6-2l4 4", "4 6"),
    ("M0 4h8M4 0v8", "1 6"),
)


class ClassStyle(NamedTuple):
    color: str
    text_color: str
    pattern: str
    dashes: str


def get_class_style(class_index: int) -> ClassStyle:
    pattern_index, color_index = divmod(class_index, len(_COLORS))
    color = _COLORS[color_index]
    return ClassStyle(color, "white" if color in _DARK_COLORS else "black", *_PATTERNS[pattern_index % len(_PATTERNS)])
