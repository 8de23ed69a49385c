"""The base class of descriptor file formats, and the types that it uses."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple, cast

import numpy as np

from dhbow.data.schema import ArrayName, ClipInfo, DescriptorSchema
from dhbow.data.table_columns import ClipField
from dhbow.errors import InputError
from dhbow.utils.validation import as_positions

type Orientation = Literal["rows", "columns"]

_MAX_OVERSHOOT_PIXELS = 2
_MAX_OVERSHOOT_FRACTION = 0.02


@dataclass(frozen=True)
class ImportOptions:
    """The arguments of `import_files` that determine how a file is read.

    Each `DescriptorFile` receives them as its `options` attribute.

    Parameters
    ----------
    format : str, default=None
        Registered name of the requested format, or None if it is detected for each file.
    descriptors : str, default=None
        Array or columns that hold the descriptors.
    positions : str, default=None
        Array or columns that hold the positions.
    extent : tuple of float or str, default=None
        Divisors that scale the positions to the range 0 to 1, or the name of an array that holds them.
    layout : {"rows", "columns"}, default=None
        Orientation of the arrays. If the caller gave none, `import_files` infers it from the array files before it
        reads any descriptors, and uses "rows" if there are no such files.
    clip_column : str, default=None
        Column of a table that identifies each row's clip.
    label_column : str, default=None
        Column that holds the clips' labels.
    group_column : str, default=None
        Column that holds the clips' groups.
    split_column : str, default=None
        Column that holds the clips' splits.
    axis : int, default=None
        Axis of the arrays that is the descriptor dimension. It takes precedence over `layout`, and is inferred with it.
    header : bool, default=None
        Whether a table has a header, or None if that is detected for each file.
    worksheet : str, default=None
        Name of the sheet of a workbook that holds the descriptors.
    optional_fields : tuple of str, default=()
        Fields, such as "label", whose columns a table may lack, because they are those of a model's training files.

    See Also
    --------
    import_files : Describes these arguments in full.
    """

    format: str | None = None
    descriptors: str | None = None
    positions: str | None = None
    extent: tuple[float, ...] | str | None = None
    layout: Orientation | None = None
    clip_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    split_column: str | None = None
    axis: int | None = None
    header: bool | None = None
    worksheet: str | None = None
    optional_fields: tuple[ClipField, ...] = ()

    @property
    def field_columns(self) -> dict[ClipField, str]:
        """The columns that were given, by their field: "clip", "label", "group" or "split"."""
        names: dict[ClipField, str | None] = {
            "clip": self.clip_column,
            "label": self.label_column,
            "group": self.group_column,
            "split": self.split_column,
        }
        return {field: name for field, name in names.items() if name is not None}


class ArrayFragment(NamedTuple):
    """Consecutive rows of one clip's descriptors or positions, as yielded by `DescriptorFile.read`.

    Parameters
    ----------
    array_name : {"descriptors", "positions"}
        Array to which the rows are appended.
    rows : ndarray of shape (n_rows, n_dims), (n_rows, 2) or (n_rows, 3)
        Finite descriptor values, or the x, y and optionally t coordinates of the descriptors, each from 0 to 1.
        They are consumed before `read` resumes, so the buffer may be reused.
    """

    array_name: ArrayName
    rows: np.ndarray


class DescriptorFile(ABC):
    """Base class of the file formats that `import_files` reads.

    To add a format, set `extensions`, implement `read_schema` and `read`, and pass the subclass to
    `register_file_format`. Override `can_read` if other formats use the same extensions.

    An instance represents one file. `import_files` calls `can_read` on each registered format, starting with the last
    one registered. On the first that accepts the file, it calls `read_schema` once and then `read` at most once. It
    may open a file more than once, and on any thread or worker, each time with a new instance.

    Raise `InputError` for an invalid file, with a message that starts with "The file". `import_files` reports the
    message with the path, and continues with the other files.

    Parameters
    ----------
    path : pathlib.Path
        Regular file to read. Available as ``self.path``.
    options : ImportOptions
        Arguments of the `import_files` call. Available as ``self.options``.
    cache : dict, default=None
        Results of `parse_once`, shared by all formats that are tried on this file.

    Attributes
    ----------
    extensions : tuple of str
        Lowercase file extensions, each with its leading period. Directories are searched for files that have one of
        them, and they are removed from the end of clip names.
    names_clips : bool
        Whether the clip names are stored in the file instead of derived from its path. Set it to True if a file can
        hold several clips. The default is False.
    validates_output : bool
        Whether the subclass guarantees a schema with a stored dtype, and finite fragments that match the schema and
        have three float coordinates per position. The default is False, for which `import_files` checks them.
    reads_clip_columns : bool
        Whether the subclass applies the options from `clip_column` to `split_column`. The default is False, for which
        passing one of them is an error.
    resources : contextlib.ExitStack
        Closed after the last call. Enter into it any file that `read_schema` opens and `read` still needs.

    See Also
    --------
    register_file_format : Make a subclass available to `import_files`.

    Examples
    --------
    This format stores the descriptor dimensionality as an int32, followed by the float32 values.

    >>> import tempfile
    >>> from pathlib import Path
    >>> import numpy as np
    >>> import dhbow
    >>> class RawFloatFile(dhbow.DescriptorFile):
    ...     extensions = (".f32",)
    ...
    ...     def read_schema(self):
    ...         self.file = self.resources.enter_context(self.path.open("rb"))
    ...         self.n_dims = int.from_bytes(self.file.read(4), "little")
    ...         if not self.n_dims or (self.path.stat().st_size - 4) % (4 * self.n_dims):
    ...             raise dhbow.InputError("The file is truncated.")
    ...         return dhbow.DescriptorSchema(self.n_dims, np.dtype("float32"), False)
    ...
    ...     def read(self, info):
    ...         while block := self.file.read(4 * self.n_dims * 1024):
    ...             rows = np.frombuffer(block, "<f4").reshape(-1, self.n_dims)
    ...             yield dhbow.ArrayFragment("descriptors", rows)
    ...         yield info
    >>> dhbow.register_file_format("raw-float", RawFloatFile)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = Path(directory, "wave.f32")
    ...     _ = path.write_bytes((4).to_bytes(4, "little") + np.ones((3, 4), "<f4").tobytes())
    ...     clips = dhbow.import_files(path, Path(directory, "clips.zarr"))
    ...     print(clips.names.tolist(), clips[0].shape)
    ['wave'] (3, 4)
    """

    extensions: ClassVar[tuple[str, ...]] = ()
    names_clips: bool = False
    validates_output: ClassVar[bool] = False
    reads_clip_columns: ClassVar[bool] = False

    def __init__(self, path: Path, options: ImportOptions, cache: dict[object, object] | None = None) -> None:
        self.path = path
        self.options = options
        self.resources = ExitStack()
        self._cache = {} if cache is None else cache

    def parse_once[Result](self, parser: Callable[[Path], Result]) -> Result:
        """Return ``parser(self.path)``, computed only once among all formats that are tried on this file.

        Parameters
        ----------
        parser : callable
            Function or class that reads what both `can_read` and `read_schema` need, such as a header.

        Returns
        -------
        object
            The result of `parser`.
        """
        if parser not in self._cache:
            self._cache[parser] = parser(self.path)
        return cast(Result, self._cache[parser])

    def can_read(self) -> bool:
        """Return whether the file is in this format.

        The default tests only the extension. An override should call it first, because this method runs for the files
        of other formats too. It is not called if the caller requests this format by name.

        Returns
        -------
        bool
            True to read the file, or False to try the next format.
        """
        return self.path.suffix.lower() in self.extensions

    @abstractmethod
    def read_schema(self) -> DescriptorSchema:
        """Read enough of the file to describe its descriptors.

        Returns
        -------
        DescriptorSchema
            Dimensionality and dtype of the descriptors, and whether they have positions. Set ``n_dims`` to 0 if the
            file has no descriptors. All other files of a store must have the same schema, apart from its dtype.
        """

    @abstractmethod
    def read(self, info: ClipInfo) -> Iterator[ArrayFragment | ClipInfo]:
        """Yield the fragments of each clip, followed by its metadata.

        Parameters
        ----------
        info : ClipInfo
            Name, label, group and split derived from the file's path. Yield it unchanged, or a modified copy such as
            ``info._replace(name=name)``.

        Yields
        ------
        ArrayFragment or ClipInfo
            Any number of fragments, and then the `ClipInfo` that ends their clip. If the schema has positions, a clip
            needs one for each descriptor; the fragments of the two arrays may be interleaved.
        """


def check_table_options(options: ImportOptions) -> None:
    """Raise InputError if `options` has a value that applies only to array files."""
    if options.layout == "columns":
        raise InputError("The file is a table, so it needs `layout='rows'`, but the orientation is 'columns'.")
    if options.axis not in (None, 1, -1):
        raise InputError(f"The file is a table with one descriptor in each row, so `axis={options.axis}` must be 1.")
    if isinstance(options.extent, str):
        raise InputError(f"The file is a table, so `extent={options.extent!r}` must be numbers instead of a name.")


def make_nested_clip_name(file_info: ClipInfo, identifier: str) -> str:
    """Return the name of a clip that has `identifier` inside a file. The identifier replaces the file name."""
    directory, separator, _ = file_info.name.rpartition("/")
    return directory + separator + identifier


def estimate_extent(points: np.ndarray) -> tuple[float, ...]:
    """Return the smallest frame size that contains the (n, 2) pixel coordinates `points`."""
    return tuple(np.maximum(np.ceil(points.max(axis=0)), 1).tolist())


def scale_positions(positions: np.ndarray, extent: np.ndarray | tuple[float, ...] | None) -> np.ndarray:
    """Divide (n, 2) or (n, 3) `positions` by the frame size and duration in `extent`, and return them as (n, 3)."""
    if extent is not None:
        divisors = np.ravel(np.asarray(extent, float))
        n_coordinates = positions.shape[1]
        if len(divisors) != n_coordinates or not (np.isfinite(divisors).all() and divisors.min() > 0):
            raise InputError(
                f"The file's positions have {n_coordinates} coordinates, so `extent` must be {n_coordinates} positive "
                f"numbers, but it is {divisors[:4].tolist()}."
            )
        # Tools differ in the coordinates of the first pixel, and some store positions as float16.
        tolerances = np.minimum(_MAX_OVERSHOOT_PIXELS / divisors, _MAX_OVERSHOOT_FRACTION)
        positions = positions / divisors
        if (np.abs(positions - 0.5) <= 0.5 + tolerances).all():
            positions = np.clip(positions, 0, 1)
    if not (positions.min() >= 0 and positions.max() <= 1):
        if extent is None:
            hint = "Pass the frame size as `extent`."
        else:
            hint = "Check that `extent` lists the coordinates in the same order."
        raise InputError(
            f"The file's positions range from {positions.min():g} to {positions.max():g}; expected 0 to 1. {hint}"
        )
    return as_positions(positions, len(positions), "the file")
