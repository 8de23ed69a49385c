"""The text output of Laptev's `stipdet`, versions 1.0 and 2.0."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

import numpy as np

from dhbow.data.schema import ClipInfo, DescriptorSchema
from dhbow.errors import InputError
from dhbow.ingest.discovery import parse_ucf_group
from dhbow.ingest.formats.base import ArrayFragment
from dhbow.ingest.formats.text_table import CommentLine, TextDescriptorFile, TextTable, are_positions_normalized

N_COLUMNS = {"1.0": 169, "2.0": 171}  # by version

_N_DIMS = 162  # the last columns of each row
_CHANNELS = {"hog": (0, 72), "hof": (72, 162)}
_POSITION_COLUMNS = slice(1, 4)  # x, y and t in version 1.0; y, x and t in version 2.0
_VERSION_2_XYT_COLUMNS = [2, 1, 3]

_VERSION_1_FRAME_SIZE = re.compile(r"frame-width:([1-9][0-9]{0,5})\W+frame-height:([1-9][0-9]{0,5})", re.IGNORECASE)
_VERSION_2_HEADER = re.compile(r"point-type\W+y-norm", re.IGNORECASE)
_UCF_VIDEO_NAME = re.compile(r"(?P<stem>v_(?P<label>.+)_g\d\d_c\d\d)(?:\.avi)?")


def _parse_header_version(table: TextTable) -> str | None:
    if any(comment.text.lower().startswith("stip-format-1") for comment in table.comments):
        return "1.0"
    if any(_VERSION_2_HEADER.match(comment.text) for comment in table.comments):
        return "2.0"
    return None


def _parse_frame_size(table: TextTable) -> tuple[int, int]:
    header = " ".join(comment.text for comment in table.comments)
    match = _VERSION_1_FRAME_SIZE.search(header)
    if match is None:
        raise InputError("The file's header lacks frame-width and frame-height, which STIP 1.0 positions require.")
    return int(match[1]), int(match[2])


def _make_clip_info(file_info: ClipInfo, video_path: str) -> ClipInfo:
    """Return the metadata of the clip that a comment in a version 2.0 file names."""
    file_path = PurePosixPath(file_info.name)
    video_name = re.split(r"[/\\]", video_path)[-1]
    if ucf_match := _UCF_VIDEO_NAME.fullmatch(video_name):
        # UCF101's split files capitalize a class like the STIP release's file names, unlike some of its video names.
        video_label = ucf_match["label"]
        candidates = (file_path.name, *file_info.labels)
        label = next((name for name in candidates if str(name).lower() == video_label.lower()), video_label)
        clip_name = f"{label}/{ucf_match['stem']}.avi"
        return file_info._replace(name=clip_name, labels=(label,), group=parse_ucf_group(video_name))
    if PurePosixPath(video_name).stem == file_path.stem:
        return file_info
    return file_info._replace(name=(file_path.parent / video_name).as_posix())


class StipFile(TextDescriptorFile):
    """HOG-HOF descriptors of one video (version 1.0), or of several, each below a comment with its name (2.0)."""

    _version: str
    _frame_size: tuple[int, int]  # version 1.0 only

    def can_read(self) -> bool:
        return self.allows_detection and _parse_header_version(self.table) is not None

    def read_schema(self) -> DescriptorSchema:
        self._check_no_extent()
        table = self.table
        n_columns = table.layout.n_columns
        is_version_1 = _parse_header_version(table) == "1.0" or n_columns == N_COLUMNS["1.0"]
        self._version = "1.0" if is_version_1 else "2.0"
        self.names_clips = not is_version_1
        if n_columns not in (0, N_COLUMNS[self._version]):
            raise InputError(
                f"Line {table.first_row_line} has {n_columns} values, but STIP {self._version} with HOG-HOF "
                f"descriptors has {N_COLUMNS[self._version]}."
            )
        if table.layout.preamble and not table.first_row_line:
            line_number, cells = table.layout.preamble[-1]
            raise InputError(f"Line {line_number} starts with {cells[0][:40]!r}; expected a row of numbers.")
        if is_version_1:
            self._frame_size = _parse_frame_size(table)
        origin = {"imported": "stip", "version": self._version}
        return DescriptorSchema(_N_DIMS, np.dtype(np.float32), True, _CHANNELS, origin)

    def read(self, info: ClipInfo) -> Iterator[ArrayFragment | ClipInfo]:
        return self._read_version_1(info) if self._version == "1.0" else self._read_version_2(info)

    def _read_version_1(self, info: ClipInfo) -> Iterator[ArrayFragment | ClipInfo]:
        position_batches = []
        for item in self.table.iter_batches(requires_terminator=True):
            if not isinstance(item, CommentLine):
                position_batches.append(item[:, _POSITION_COLUMNS].copy())
                yield ArrayFragment("descriptors", item[:, -_N_DIMS:])
            elif position_batches and item.text.lower().startswith("stip-format"):
                raise InputError(
                    f"Line {item.line_number} starts a second video, but STIP 1.0 needs one file for each video."
                )
        if position_batches:
            positions = np.concatenate(position_batches)
            # The file does not state the frame count, so the frame of the last point is used instead.
            n_frames = max(positions[:, 2].max(), 1)
            # Version 2.0 normalizes a coordinate as (value - 1) / size.
            yield ArrayFragment("positions", np.clip((positions - 1) / (*self._frame_size, n_frames), 0, 1))
        yield info._replace(frame_size=self._frame_size)

    def _read_version_2(self, info: ClipInfo) -> Iterator[ArrayFragment | ClipInfo]:
        current_clip: ClipInfo | None = None
        is_past_preamble = False
        for item in self.table.iter_batches(requires_terminator=True):
            if not isinstance(item, CommentLine):
                if not are_positions_normalized(item[:, _POSITION_COLUMNS]):
                    raise InputError("The file's columns 2 to 4 are not STIP 2.0 positions, which range from 0 to 1.")
                current_clip = current_clip or info
                is_past_preamble = True
                yield ArrayFragment("descriptors", item[:, -_N_DIMS:])
                yield ArrayFragment("positions", np.clip(item[:, _VERSION_2_XYT_COLUMNS], 0, 1))
            elif _VERSION_2_HEADER.match(item.text):
                if not is_past_preamble:
                    current_clip = None  # a comment above the header is a title, not a video name
                is_past_preamble = True
            elif item.text:
                if current_clip is not None:
                    yield current_clip
                current_clip = _make_clip_info(info, item.text)
        yield current_clip or info
