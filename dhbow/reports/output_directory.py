"""Writes a set of report files into a directory that may also contain the user's files."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from dhbow.errors import OutputExistsError
from dhbow.filesystem.file_sets import FileContent, finish_replacement, recover_replacement, replace_files
from dhbow.filesystem.location import Location
from dhbow.filesystem.locking import acquire_write_lock
from dhbow.filesystem.outputs import check_output_path, make_format_marker, read_json_object
from dhbow.utils.typing import JsonObject

_MARKER_KEY = "dhbow"


class ReportDirectory(NamedTuple):
    """A directory with a JSON index file, whose format marker lists the other files that dhbow may replace."""

    location: Location
    index_name: str
    format_name: str

    @property
    def index_file(self) -> Location:
        return self.location / self.index_name

    def make_index_header(self, file_names: Iterable[str]) -> JsonObject:
        """Return the entry of the index file that identifies the format and lists `file_names`."""
        return {_MARKER_KEY: make_format_marker(self.format_name) | {"files": list(file_names)}}

    def _check_is_not_file(self) -> None:
        if self.location.is_file():
            raise OutputExistsError(f"{self.location} is a file. Expected a directory for the {self.format_name}.")

    def _check_files(self, file_names: Iterable[str], overwrite: bool) -> Sequence[str]:
        """Raise OutputExistsError unless the index and `file_names` may be written. Return the index's file list."""
        marker = read_json_object(self.index_file, _MARKER_KEY)
        check_output_path(self.index_file, self.format_name, overwrite, lambda: marker)
        recorded_names = marker.get("files", ()) if marker else ()
        for name in file_names:
            # The check of the index covers the files that it lists. Any other existing file is the user's.
            if name not in recorded_names:
                check_output_path(self.location / name, self.format_name, overwrite, lambda: None)
        return recorded_names

    def check_writable(self, file_names: Iterable[str], overwrite: bool) -> Sequence[str]:
        """Raise OutputExistsError now if `write_files` would raise it later. Return the index's file list."""
        self._check_is_not_file()
        recover_replacement(self.index_file)
        return self._check_files(file_names, overwrite)

    def write_files(
        self,
        contents_by_name: Mapping[str, str | FileContent],
        format_index: Callable[[Sequence[str]], str],
        overwrite: bool,
    ) -> None:
        """Commit the files and the index at once. `format_index` receives the file names in the previous index."""
        self._check_is_not_file()
        contents = {name: item.encode() if isinstance(item, str) else item for name, item in contents_by_name.items()}
        with acquire_write_lock(self.index_file):
            finish_replacement(self.index_file)
            recorded_names = self._check_files(contents, overwrite)
            replace_files(self.index_file, self.index_file, format_index(recorded_names).encode(), contents)
