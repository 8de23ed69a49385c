"""Selection of a file's format among the registered ones."""

import re
from collections.abc import Iterable
from pathlib import Path

from dhbow.errors import InputError
from dhbow.ingest.formats import dense_trajectories, stip
from dhbow.ingest.formats.base import DescriptorFile, ImportOptions
from dhbow.ingest.formats.csv_table import NumericTableFile
from dhbow.ingest.formats.text_table import TextTable
from dhbow.registry import FILE_FORMATS

type FileFormats = dict[str, type[DescriptorFile]]  # by name, in the order of registration

_VALID_EXTENSION = re.compile(r"\.[^./\\A-Z]+")


def _load_file_format(name: str) -> type[DescriptorFile]:
    file_class = FILE_FORMATS.load_class(name)
    if not issubclass(file_class, DescriptorFile):
        raise InputError(f"The file format {name!r} is {file_class!r}; expected a subclass of DescriptorFile.")
    if not all(map(_VALID_EXTENSION.fullmatch, file_class.extensions)):
        raise InputError(
            f"The file format {name!r} has extensions={file_class.extensions!r}; expected a tuple of lowercase "
            "extensions with one leading period each, such as ('.txt', '.gz')."
        )
    return file_class


def load_file_formats() -> FileFormats:
    """Import all registered formats. The built-in ones defer Numba, SciPy, h5py and pyarrow until they read a file."""
    return {name: _load_file_format(name) for name in FILE_FORMATS.list_names()}


def collect_extensions(formats: FileFormats) -> set[str]:
    return {extension for file_class in formats.values() for extension in file_class.extensions}


def make_extension_pattern(extensions: Iterable[str], max_count: int) -> str:
    """Return a regular expression that matches up to `max_count` of `extensions` at the end of a name."""
    alternatives = "|".join(map(re.escape, sorted(extensions)))
    return f"(?:{alternatives}){{1,{max_count}}}$"


def _make_unknown_format_error(table: TextTable) -> InputError:
    n_columns = table.layout.n_columns
    if not n_columns:
        return InputError("The file contains text but no row of numbers.")
    return InputError(
        f"The file has {n_columns} columns and no recognized header. STIP has {stip.N_COLUMNS['1.0']} (version "
        f"1.0) or {stip.N_COLUMNS['2.0']} (version 2.0) below its header, and dense trajectories have "
        f"{dense_trajectories.N_COLUMNS}. Pass `format='table'` to import any other columns."
    )


def select_format(path: Path, options: ImportOptions, formats: FileFormats) -> DescriptorFile:
    """Return an instance of the format that reads `path`.

    A requested format gets the files that have its extensions, and those that no other format accepts. Text formats
    accept none while a format is requested, so the request overrides their detection, but leaves array files alone.
    """
    cache: dict[object, object] = {}
    requested_class = None if options.format is None else formats[options.format]
    if requested_class is None or path.suffix.lower() not in requested_class.extensions:
        for file_class in reversed(formats.values()):
            file = file_class(path, options, cache)
            if file_class is not requested_class and file.can_read():
                return file
    if requested_class is None:
        raise _make_unknown_format_error(NumericTableFile(path, options, cache).table)
    return requested_class(path, options, cache)
