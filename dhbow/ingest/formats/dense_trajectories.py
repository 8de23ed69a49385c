"""The text output of Wang and Schmid's `DenseTrack` and `DenseTrackStab`."""

from collections.abc import Iterator

import numpy as np

from dhbow.data.schema import ClipInfo, DescriptorSchema
from dhbow.errors import InputError
from dhbow.ingest.formats.base import ArrayFragment
from dhbow.ingest.formats.text_table import CommentLine, TextDescriptorFile, are_positions_normalized

N_COLUMNS = 436

_N_DIMS = 396  # the last columns of each row
_FRAME_NUMBER_COLUMN = 0
_POSITION_COLUMNS = slice(7, 10)


class DenseTrajectoriesFile(TextDescriptorFile):
    """HOG, HOF, MBHx and MBHy descriptors, already square-root normalized. The trajectory shape is omitted."""

    def can_read(self) -> bool:
        return self.allows_detection and self.table.layout.n_columns == N_COLUMNS

    def read_schema(self) -> DescriptorSchema:
        # Deferred, so that listing the formats' extensions does not import Numba.
        from dhbow.features.tubes import TubeExtractor

        self._check_no_extent()
        table = self.table
        n_columns = table.layout.n_columns
        if n_columns not in (0, N_COLUMNS):
            raise InputError(
                f"Line {table.first_row_line} has {n_columns} values, but dense trajectories have {N_COLUMNS}."
            )
        origin = {"imported": "dense-trajectories"}
        return DescriptorSchema(_N_DIMS, np.dtype(np.float32), True, TubeExtractor.channels, origin)

    def read(self, info: ClipInfo) -> Iterator[ArrayFragment | ClipInfo]:
        for batch in self.table.iter_batches(requires_terminator=True):
            if isinstance(batch, CommentLine):
                continue
            positions = batch[:, _POSITION_COLUMNS]
            if not are_positions_normalized(positions) or (batch[:, _FRAME_NUMBER_COLUMN] % 1).any():
                raise InputError(
                    f"The file has the {N_COLUMNS} columns of dense trajectories, but not their frame numbers and "
                    "positions. If every column is a descriptor value, pass `format='table'`."
                )
            yield ArrayFragment("descriptors", batch[:, -_N_DIMS:])
            yield ArrayFragment("positions", np.clip(positions, 0, 1))
        yield info
