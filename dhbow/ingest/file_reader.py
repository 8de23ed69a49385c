"""The clip reader for descriptor files."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dhbow.data.column_content import ColumnSample, check_column_content
from dhbow.data.column_order import ColumnNames, find_column_order
from dhbow.data.schema import DEFAULT_SET, EMPTY_SCHEMA, ClipInfo, DescriptorSchema, describe_origin
from dhbow.data.segments import SegmentWriter
from dhbow.errors import InputError
from dhbow.filesystem.input_files import check_regular_file, translate_os_errors
from dhbow.ingest.discovery import InputFile
from dhbow.ingest.formats.base import ArrayFragment, DescriptorFile, ImportOptions
from dhbow.ingest.formats.csv_table import UntypedTableFile, WorkbookFile
from dhbow.ingest.formats.selection import FileFormats, select_format
from dhbow.ingest.formats.table_file import TableFile
from dhbow.ingest.formats.unsupported import describe_unsupported_file
from dhbow.ingest.formats.validation import validate_items, validate_schema
from dhbow.ingest.readers import ClipReader, InputFilesError
from dhbow.utils.sampling import select_evenly

SAMPLED_FILE_COUNT = 16

_SIZE_PROBE_FILE_COUNT = 2
_CONTENT_PROBE_FILE_COUNT = 4
_MIN_CONTENT_PROBE_ROWS = 32  # more files are probed until they have this many


class ImportingError(InputFilesError, InputError):
    """Raised by `import_files` if some files cannot be read.

    Parameters
    ----------
    failures : dict of str to str
        Cause of the failure, by the path of each file that failed.
    clips : Collection or None
        Store that was written with the other files' clips, or None if none was written.
    consequence : str, default=""
        Text that the message adds if `clips` is None.

    Attributes
    ----------
    failures : dict of str to str
        Cause of the failure, by the path of each file that failed.
    clips : Collection or None
        Store that was written with the other files' clips. It is None if every file failed, or if the store would
        have replaced an existing one.
    """

    description = "files could not be imported"


def _check_options_apply(file: DescriptorFile) -> None:
    options = file.options
    if not file.reads_clip_columns:
        for field, name in options.field_columns.items():
            if field not in options.optional_fields:
                raise InputError(f"The file is not a table, so `{field}_column={name!r}` has no effect on it.")
    if file.validates_output:  # a registered format may give these options a meaning of its own
        if options.worksheet is not None and not isinstance(file, WorkbookFile):
            raise InputError(f"The file is not a workbook, so `worksheet={options.worksheet!r}` has no effect on it.")
        if options.header is not None and not isinstance(file, UntypedTableFile):
            raise InputError(f"The file is not a text table, so `header={options.header}` has no effect on it.")


@contextmanager
def open_descriptor_file(
    path: Path, options: ImportOptions, formats: FileFormats
) -> Iterator[tuple[DescriptorFile, DescriptorSchema]]:
    """Yield a regular file in the format that reads it, and its schema."""
    with translate_os_errors(path):
        is_open = False
        try:
            file = select_format(path, options, formats)
            with file.resources:
                _check_options_apply(file)
                schema = file.read_schema()
                is_open = True
                yield file, schema if file.validates_output else validate_schema(schema)
        except InputError as error:
            if not is_open and (description := describe_unsupported_file(path)):
                raise InputError(description) from error
            raise


def _describe_schema(schema: DescriptorSchema, other_schema: DescriptorSchema | None = None) -> str:
    """Describe a schema. Its positions are mentioned unless `other_schema` agrees on them."""
    description = f"{schema.n_dims} dimensions"
    if other_schema is None or other_schema.has_positions != schema.has_positions:
        description += " with positions" if schema.has_positions else " without positions"
    return description if schema.origin is None else f"{description} and the origin {describe_origin(schema.origin)}"


class _FileSample(NamedTuple):
    path: Path
    schema: DescriptorSchema
    names_clips: bool
    columns: ColumnSample | None  # of a table whose descriptor columns are the default


def _check_sampled_columns(samples: list[_FileSample]) -> None:
    """Raise InputError if the tables with the most common header have a column whose values look like metadata."""
    tables_by_header: dict[object, list[tuple[Path, ColumnSample]]] = {}
    for path, _, _, sample in samples:
        if sample is not None:
            tables_by_header.setdefault(tuple(sample.columns), []).append((path, sample))
    if tables := max(tables_by_header.values(), key=len, default=None):
        try:
            check_column_content([sample for _, sample in tables])
        except InputError as error:
            raise InputError(f"{tables[0][0]}: {error}") from error


def _find_common_names(samples: list[_FileSample]) -> ColumnNames | None:
    """Return the most common set of column names, in the order of the first file that has it."""
    all_names = [sample.schema.column_names for sample in samples if sample.schema.column_names]
    counts = Counter(map(frozenset, all_names))
    return max(all_names, key=lambda names: counts[frozenset(names)], default=None)


def infer_common_schema(
    files: Sequence[InputFile], options: ImportOptions, formats: FileFormats, known_n_dims: int
) -> tuple[DescriptorSchema, bool]:
    """Return the predominant schema in a sample of `files`, and whether the files that have it name their clips.

    The dtype holds the values of all those files. If no sampled file has descriptors, the first that does decides.
    Raise InputError if a table's column may be metadata, unless the table has the `known_n_dims` of a store or model.
    """
    sampled_files = select_evenly(files, SAMPLED_FILE_COUNT)
    content_stride = math.ceil(len(sampled_files) / _CONTENT_PROBE_FILE_COUNT)
    n_probed_rows = 0
    groups: dict[str, list[_FileSample]] = {}
    for index, (path, _) in enumerate([*sampled_files, *files]):
        if groups and index >= len(sampled_files):
            break
        # An invalid file is reported when it is imported.
        with suppress(InputError):
            check_regular_file(path)
            with open_descriptor_file(path, options, formats) as (file, schema):
                if not schema.n_dims:
                    continue
                columns = None
                is_unchecked = not options.descriptors and schema.n_dims != known_n_dims
                if (
                    isinstance(file, TableFile)
                    and is_unchecked
                    and (index % content_stride == 0 or n_probed_rows < _MIN_CONTENT_PROBE_ROWS)
                ):
                    with suppress(InputError):
                        columns = file.read_sample()
                        n_probed_rows += sum(map(len, columns.clips))
                sample = _FileSample(path, schema, file.names_clips, columns)
                groups.setdefault(_describe_schema(schema), []).append(sample)
    if not groups:
        return EMPTY_SCHEMA, False
    samples = max(groups.values(), key=len)
    _check_sampled_columns(samples)
    dtype = np.result_type(*(sample.schema.dtype for sample in samples))
    return replace(samples[0].schema, dtype=dtype, column_names=_find_common_names(samples)), samples[0].names_clips


def _check_lossless_cast(rows: np.ndarray, dtype: np.dtype) -> None:
    with np.errstate(all="ignore"):
        is_lossless = np.array_equal(rows.astype(dtype), rows)
    if not is_lossless:
        raise InputError(f"The file has {rows.dtype} values that the store's dtype, {dtype}, cannot represent.")


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


@dataclass(frozen=True)
class FileReader(ClipReader):
    """Reader of descriptor files in any registered format."""

    options: ImportOptions
    formats: FileFormats  # sent with each task, because workers lack the formats that were registered at run time
    file_schema: DescriptorSchema  # what each file must have, apart from the dtype
    origin_name: str | None
    files_name_clips: bool
    reference: str = "the other files"  # the owner of `file_schema` in messages

    stage = "import"
    error_class = ImportingError
    max_files_per_segment = 1024
    small_file_bytes = 2**17
    max_size_ratio = 4

    @property
    def schema(self) -> DescriptorSchema:
        if not self.origin_name:
            return self.file_schema
        origin = (self.file_schema.origin or {}) | {"name": self.origin_name}
        return replace(self.file_schema, origin=origin)

    @property
    def schemas(self) -> dict[str, DescriptorSchema]:
        return {DEFAULT_SET: self.schema}

    @property
    def names_clips(self) -> bool:
        return self.files_name_clips

    def _check_schema(self, schema: DescriptorSchema) -> None:
        expected = self.file_schema
        # Testing for equality first avoids the cost of `replace` for nearly every file.
        if schema.n_dims and schema != expected and replace(schema, dtype=expected.dtype) != expected:
            raise InputError(
                f"The file's descriptors have {_describe_schema(schema, expected)}, but those of {self.reference} have "
                f"{_describe_schema(expected, schema)}."
            )

    def _iter_items(self, input_file: InputFile) -> Iterator[ArrayFragment | ClipInfo]:
        """Yield the checked output of `DescriptorFile.read` for a regular file."""
        with open_descriptor_file(input_file.path, self.options, self.formats) as (file, schema):
            order = find_column_order(schema.column_names, self.file_schema.column_names, "the file", self.reference)
            self._check_schema(schema)
            needs_cast = schema.dtype != self.file_schema.dtype
            items = file.read(input_file.info)
            for item in items if file.validates_output else validate_items(items, schema):
                if (needs_cast or order) and isinstance(item, ArrayFragment) and item.array_name == "descriptors":
                    if needs_cast:
                        _check_lossless_cast(item.rows, self.file_schema.dtype)
                    yield item._replace(rows=item.rows.take(order, axis=1)) if order else item
                else:
                    yield item

    def write_clips(self, file: InputFile, writers: Sequence[SegmentWriter]) -> None:
        (writer,) = writers
        # Writing happens outside the generator, so that a full disk is not attributed to the input file.
        for item in self._iter_items(file):
            if isinstance(item, ArrayFragment):
                writer.append(item.array_name, item.rows)
            else:
                writer.end_clip(item)

    def estimate_size_ratio(self, files: Sequence[InputFile]) -> float:
        # Files at the lower quartile of the size are fast to read, yet unlikely to be mostly header.
        sample = sorted(select_evenly(files, SAMPLED_FILE_COUNT), key=lambda file: _get_file_size(file.path))
        start = len(sample) // 4
        n_rows = 0
        input_bytes = 0
        for file in sample[start : start + _SIZE_PROBE_FILE_COUNT]:
            with suppress(InputError):
                check_regular_file(file.path)
                fragments = (item for item in self._iter_items(file) if isinstance(item, ArrayFragment))
                n_rows += sum(len(rows) for array_name, rows in fragments if array_name == "descriptors")
                input_bytes += file.path.stat().st_size
        return n_rows * self.schema.row_bytes / (input_bytes or 1)
