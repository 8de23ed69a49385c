"""Record types that describe a clip, and the schema that is common to all descriptors of a collection."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from itertools import islice, repeat
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dhbow.errors import InputError
from dhbow.utils.typing import JsonObject

Label = str | int | float  # not a `type` statement, because `isinstance` needs the union itself

type LabelsLike = Label | Sequence[Label] | AbstractSet[Label] | np.ndarray | None  # the labels of one clip
type Origin = JsonObject | None
type ArrayName = Literal["descriptors", "positions"]

MAX_RECORDING_SECONDS = 7 * 24 * 3600

DEFAULT_SET = "default"  # the name of a collection's only descriptor set

POSITION_DIMS = 3  # x, y and t
POSITION_DTYPE = np.dtype(np.float32)


def sort_labels(labels: Iterable[Label]) -> list[Label]:
    """Return `labels` in ascending order, with numbers before strings."""
    return sorted(labels, key=lambda label: (isinstance(label, str), label))


class Span(NamedTuple):
    """A labeled time interval of a recording.

    Parameters
    ----------
    start : float
        Start time in seconds.
    end : float
        End time in seconds.
    label : str, int, float or None
        Class of the interval. None marks unknown time, which is neither trained on nor scored, even where it overlaps
        a labeled interval.

    See Also
    --------
    Collection.spans : The timed labels of each clip.
    """

    start: float
    end: float
    label: Label | None


class Damage(NamedTuple):
    """A time interval of a video that did not decode normally.

    Parameters
    ----------
    start : float
        Start time in seconds.
    end : float
        End time in seconds.
    cause : {"lost frames", "truncated", "no frames", "wrong timestamps"}
        Type of defect.

    See Also
    --------
    Collection.damage : The defects of each clip.
    """

    start: float
    end: float
    cause: str


class ClipInfo(NamedTuple):
    """The metadata of one clip in a collection.

    Parameters
    ----------
    name : str
        Name of the clip, unique within a store.
    labels : tuple of str, int or float, default=()
        Classes of the clip.
    group : str, int or float, default=None
        Group, such as the actor. Cross-validation keeps a group on one side of each split.
    split : str, int or float, default=None
        Predefined split, such as "train" or "test".
    duration : float, default=None
        Duration in seconds.
    frame_size : tuple of (int, int), default=None
        Width and height of the video in pixels.
    hash : str, default=None
        Hash of the descriptors and positions. It is None until the clip is stored.
    source : str, default=None
        Fingerprint of the file from which the clip was read.
    spans : tuple of Span, default=None
        Timed labels. An empty tuple denotes a recording that contains only background.
    damage : tuple of Damage, default=()
        Intervals of the video that did not decode normally.
    clock_offset : float, default=0.0
        Time in seconds at which a video player shows the first frame.
    frame_rate : float, default=None
        Frames per second of the video, if that rate is constant.

    See Also
    --------
    Clip : A clip to be written, with its descriptors.
    """

    name: str
    labels: tuple[Label, ...] = ()
    group: Label | None = None
    split: Label | None = None
    duration: float | None = None
    frame_size: tuple[int, int] | None = None
    hash: str | None = None
    source: str | None = None
    spans: tuple[Span, ...] | None = None
    damage: tuple[Damage, ...] = ()
    clock_offset: float = 0.0
    frame_rate: float | None = None


def make_clip_infos(count: int, columns: Mapping[str, Iterable[object]]) -> Iterator[ClipInfo]:
    """Return `count` records from `columns`, which maps field names to values. Other fields get their defaults.

    This is several times faster than calling `ClipInfo` for each clip, because no Python code runs per clip.
    """
    all_columns = [
        columns[name] if name in columns else repeat(ClipInfo._field_defaults[name]) for name in ClipInfo._fields
    ]
    records = islice(zip(*all_columns, strict=False), count)
    return map(partial(tuple.__new__, ClipInfo), records)


@dataclass(frozen=True)
class Clip:
    """The descriptors and metadata of one clip, as input to `write_collection`.

    Parameters
    ----------
    descriptors : array-like of shape (n_rows, n_dims) or None
        One descriptor per row. None is a clip without descriptors.
    name : str, default=None
        Unique name. By default it is the clip's index.
    labels : str, int, float or a sequence of these, default=None
        Class of the clip, or several classes.
    group : str, int or float, default=None
        Group, such as the actor. Cross-validation keeps a group on one side of each split.
    split : str, int or float, default=None
        Predefined split, such as "train" or "test".
    duration : float, default=None
        Duration in seconds. Required with `spans`.
    frame_size : tuple of (int, int), default=None
        Width and height of the video in pixels.
    positions : array-like of shape (n_rows, 3) or (n_rows, 2), default=None
        Position (x, y, t) of each descriptor, with every coordinate in [0, 1]. If t is omitted, it is 0.
    spans : sequence of (start, end, label), default=None
        Timed labels, with times in seconds. The label None marks unknown time.

    See Also
    --------
    write_collection : Write a stream of clips to a store.

    Examples
    --------
    >>> import numpy as np
    >>> from dhbow import Clip
    >>> clip = Clip(np.zeros((20, 8)), name="take1", labels="wave")
    >>> clip.descriptors.shape
    (20, 8)
    """

    descriptors: ArrayLike | None
    _: KW_ONLY
    name: str | None = None
    labels: LabelsLike = None
    group: Label | None = None
    split: Label | None = None
    duration: float | None = None
    frame_size: tuple[int, int] | None = None
    positions: ArrayLike | None = None
    spans: Iterable[tuple[float, float, Label | None]] | None = None


@dataclass(frozen=True)
class DescriptorSchema:
    """The properties that all descriptors of a collection have in common.

    Parameters
    ----------
    n_dims : int
        Descriptor dimensionality, or 0 if it is unknown because no clip has descriptors.
    dtype : numpy.dtype
        Data type of the descriptors: uint8, float16, float32 or float64.
    has_positions : bool
        Whether each descriptor has a position (x, y, t).
    channels : dict of str to (int, int), default={}
        Half-open column range of each named channel, such as ``{"hog": (0, 96)}``.
    origin : dict, default=None
        Extractor and parameters that produced the descriptors, as JSON values.
    scale : float, default=None
        If given, every value is one of the first 256 multiples of `scale`, and a store holds it as uint8.
    column_names : tuple of str, default=None
        Name of each dimension, if the descriptors come from a table with a header. Columns are matched by these names
        across files, appends and models. Equality of schemas ignores them.
    import_options : dict, default=None
        File extensions and arguments with which `import_files` created the store, as JSON values. `predict` and
        `search` read descriptor files in the same way. After `extract`, it has the path of a user's weights.
        Equality of schemas ignores them.
    """

    n_dims: int
    dtype: np.dtype
    has_positions: bool
    channels: dict[str, tuple[int, int]] = field(default_factory=dict)
    origin: Origin = None
    scale: float | None = None
    column_names: tuple[str, ...] | None = field(default=None, compare=False)
    import_options: JsonObject | None = field(default=None, compare=False)

    @classmethod
    def from_validated(
        cls,
        n_dims: int,
        dtype: np.dtype,
        has_positions: bool,
        channels: Mapping[str, tuple[int, int]] | None,
        origin: Mapping[str, object] | None,
    ) -> DescriptorSchema:
        """Create a schema after validating and normalizing `channels` and `origin`.

        Parameters
        ----------
        n_dims : int
            Descriptor dimensionality, or 0 if it is unknown.
        dtype : numpy.dtype
            Data type of the descriptors.
        has_positions : bool
            Whether each descriptor has a position.
        channels : mapping of str to (int, int), or None
            Half-open column range of each named channel.
        origin : mapping or None
            Extractor and parameters that produced the descriptors.

        Returns
        -------
        DescriptorSchema
            A schema that is unchanged by saving and loading.

        Raises
        ------
        InputError
            If a channel is empty or exceeds `n_dims`, or if `origin` cannot be serialized as JSON.
        """
        column_ranges = {str(name): (int(start), int(stop)) for name, (start, stop) in (channels or {}).items()}
        for name, (start, stop) in column_ranges.items():
            if not 0 <= start < stop <= (n_dims or stop):
                upper_bound = f" <= {n_dims}, the descriptor width" if n_dims else ""
                raise InputError(
                    f"Channel {name!r} has the column range {start}:{stop}, "
                    f"but must satisfy 0 <= start < stop{upper_bound}."
                )
        try:
            # The JSON round trip makes origins compare equal before and after saving.
            normalized_origin = None if origin is None else json.loads(json.dumps(dict(origin), allow_nan=False))
        except (TypeError, ValueError) as error:
            raise InputError(f"`origin` must be a dictionary of JSON values: {error}.") from error
        return cls(n_dims, dtype, has_positions, column_ranges, normalized_origin)

    @property
    def stored_dtype(self) -> np.dtype:
        """The data type of the descriptors in a store."""
        return self.dtype if self.scale is None else np.dtype(np.uint8)

    @property
    def row_bytes(self) -> int:
        """The number of bytes that one descriptor and its position occupy in a store."""
        position_bytes = POSITION_DIMS * POSITION_DTYPE.itemsize if self.has_positions else 0
        return self.n_dims * self.stored_dtype.itemsize + position_bytes


EMPTY_SCHEMA = DescriptorSchema(0, np.dtype(np.float32), False)  # of clips without descriptors


def replace_description(
    schema: DescriptorSchema, channels: Mapping[str, tuple[int, int]] | None, origin: Mapping[str, object] | None
) -> DescriptorSchema:
    """Return `schema` with validated `channels` and `origin`. None keeps the present value."""
    described_schema = DescriptorSchema.from_validated(
        schema.n_dims,
        schema.dtype,
        schema.has_positions,
        schema.channels if channels is None else channels,
        schema.origin if origin is None else origin,
    )
    return replace(schema, channels=described_schema.channels, origin=described_schema.origin)


def validate_column_names(names: Iterable[object] | None, n_dims: int) -> tuple[str, ...] | None:
    """Return `names` as a tuple. Raise InputError unless it has a distinct string for each of `n_dims` dimensions."""
    if names is None:
        return None
    values = list(names)
    column_names = tuple(name for name in values if isinstance(name, str))
    if not len(values) == len(set(column_names)) == n_dims:
        raise InputError(f"`column_names` must be {n_dims} distinct strings, one for each dimension.")
    return column_names


def get_array_formats(schema: DescriptorSchema) -> dict[ArrayName, tuple[int, np.dtype]]:
    """Return the column count and the stored data type of each array of a descriptor set with this `schema`."""
    formats: dict[ArrayName, tuple[int, np.dtype]] = {"descriptors": (schema.n_dims, schema.stored_dtype)}
    if schema.has_positions:
        formats["positions"] = (POSITION_DIMS, POSITION_DTYPE)
    return formats


def join_origins(origins_by_set: Mapping[str, Origin]) -> Origin:
    """Return the origin of clips that have one or more descriptor sets."""
    return next(iter(origins_by_set.values())) if len(origins_by_set) == 1 else {"sets": dict(origins_by_set)}


def describe_origin(origin: Origin) -> str:
    return "of unstated origin" if origin is None else json.dumps(origin)


def describe_schema(schema: DescriptorSchema) -> str:
    values = f"{schema.dtype} values" if schema.scale is None else "scaled uint8 values"
    positions = "with positions" if schema.has_positions else "without positions"
    channels = f" and the channels {schema.channels}" if schema.channels else ""
    return f"{schema.n_dims} {values} {positions}{channels} ({describe_origin(schema.origin)})"


def check_same_origin(training_origin: Origin, input_origin: Origin, input_name: str = "these clips") -> None:
    """Raise InputError unless the input's descriptors have the same origin as a model's training descriptors."""
    if training_origin != input_origin:
        raise InputError(
            f"The features of {input_name} ({describe_origin(input_origin)}) are not those that the model was trained "
            f"on ({describe_origin(training_origin)}). Use the same extractor, parameters and preprocessing."
        )
