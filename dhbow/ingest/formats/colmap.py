"""The text files from which COLMAP imports the features of an image."""

import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from dhbow.data.schema import EMPTY_SCHEMA, ClipInfo, DescriptorSchema
from dhbow.errors import InputError
from dhbow.ingest.formats.base import ArrayFragment, check_table_options, estimate_extent, scale_positions
from dhbow.ingest.formats.table_layout import TableLayout
from dhbow.ingest.formats.text_table import CommentLine, TextDescriptorFile
from dhbow.ingest.tables.base import count_cells

_N_KEYPOINT_COLUMNS = 4  # x, y, scale and orientation
_SIFT_DIMS = 128
_COUNT = re.compile(r"[0-9]{1,9}")


class ColmapFile(TextDescriptorFile):
    """A line with the number of features and their dimensionality, and then a line for each keypoint and descriptor."""

    _n_rows: int

    def _parse_counts(self) -> tuple[int, int] | None:
        """Return the two numbers of the first line, or None if it has anything else."""
        layout = self.table.layout
        if not layout.first_row or layout.preamble or layout.n_columns != 2:
            return None
        n_rows, n_dims = layout.first_row.cells[:2]
        return (int(n_rows), int(n_dims)) if _COUNT.fullmatch(n_rows) and _COUNT.fullmatch(n_dims) else None

    def can_read(self) -> bool:
        if not self.allows_detection or not (counts := self._parse_counts()):
            return False
        if rows := self.table.head.get_rows(1, 1):
            return count_cells(rows[0].cells) == _N_KEYPOINT_COLUMNS + counts[1]
        return counts[1] == _SIFT_DIMS and self.path.suffix.lower() != ".csv"

    def read_schema(self) -> DescriptorSchema:
        check_table_options(self.options)
        table = self.table
        counts = self._parse_counts()
        if counts is None or not counts[1]:
            raise InputError("The file does not start with COLMAP's number of features and their dimensionality.")
        self._n_rows, n_dims = counts
        rows = table.head.get_rows(1, 1)
        if not rows:
            table.layout = TableLayout([])
            return EMPTY_SCHEMA
        line_number, cells = rows[0]
        n_columns = _N_KEYPOINT_COLUMNS + n_dims
        if count_cells(cells) != n_columns:
            raise InputError(f"Line {line_number} has {count_cells(cells)} values, but the header implies {n_columns}.")
        table.layout = TableLayout([], rows[0], n_columns)
        return DescriptorSchema(n_dims, np.dtype(np.float32), True)

    def _read_image_size(self) -> tuple[int, int] | None:
        """Return the size of the image, which COLMAP expects under the file's name without its last extension."""
        from PIL import Image

        image_path = self.path.with_suffix("")
        if image_path.is_file():
            with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(image_path) as image:
                return image.size
        return None

    def read(self, info: ClipInfo) -> Iterator[ArrayFragment | ClipInfo]:
        point_batches = [np.empty((0, 2), np.float32)]
        for batch in self.table.iter_batches():
            if not isinstance(batch, CommentLine):
                point_batches.append(batch[:, :2].copy())
                yield ArrayFragment("descriptors", batch[:, _N_KEYPOINT_COLUMNS:])
        points = np.concatenate(point_batches)
        if len(points) != self._n_rows:
            raise InputError(f"The file has {len(points)} features, but its first line states {self._n_rows}.")
        frame_size = self._read_image_size()
        if len(points):
            extent = self.options.extent
            assert not isinstance(extent, str)  # `read_schema` rejects a name
            yield ArrayFragment("positions", scale_positions(points, extent or frame_size or estimate_extent(points)))
        yield info._replace(frame_size=frame_size)
