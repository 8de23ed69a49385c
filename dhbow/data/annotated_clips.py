"""`AnnotatedClips`: the members of `Collection` that describe its clips, and not their descriptors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from dhbow.data.clip_metadata import format_clip_name
from dhbow.data.clip_table import ClipTable
from dhbow.data.schema import ClipInfo, Damage, Label, Span, sort_labels
from dhbow.errors import InputError
from dhbow.utils.arrays import make_object_array

# Other fields, such as the source file and the duration, can depend on how a set was computed.
_SHARED_FIELDS = ("name", "labels", "group", "split", "spans")


def _make_column(values: Sequence[Label | None]) -> np.ndarray:
    """Return a string or numeric array if all `values` have one such type, and an object array otherwise."""
    value_types = set(map(type, values))
    is_homogeneous = value_types in ({str}, {int}, {float}, {bool}, {int, float})
    return np.array(values) if is_homogeneous else make_object_array(values)


def has_multiple_labels(table: ClipTable) -> bool:
    return "labels" in table.column_names and max(map(len, table.count_values("labels")), default=0) > 1


def merge_tables(tables_by_set: Mapping[str, ClipTable]) -> ClipTable:
    """Return the metadata that the tables of several descriptor sets give for the same clips."""
    (first_name, merged_table), *other_tables = tables_by_set.items()
    for set_name, table in other_tables:
        if len(table) != len(merged_table):
            raise InputError(
                f"The set {set_name!r} has {len(table)} clips, but {first_name!r} has {len(merged_table)}. All sets "
                "must have the same clips."
            )
        names = merged_table.get_column("name")
        for field in ("name", *(field for field in table.column_names if field != "name")):
            merged_values = merged_table.get_column(field)
            values = table.get_column(field)
            default = make_object_array([ClipInfo._field_defaults.get(field)])
            is_unknown = np.isnan(merged_values) if field == "duration" else merged_values == default
            is_contradictory = ~is_unknown & (values != default) & (values != merged_values)
            if field in _SHARED_FIELDS and is_contradictory.any():
                index = int(is_contradictory.argmax())
                raise InputError(
                    f"The {field} of {format_clip_name(names[index], index)} is {values[index]!r} in the set "
                    f"{set_name!r}, but {merged_values[index]!r} in an earlier set."
                )
            merged_table = merged_table.assign_columns({field: np.where(is_unknown, values, merged_values)})
    return merged_table


@dataclass(frozen=True, eq=False, repr=False)
class AnnotatedClips:
    """A sequence of clips with names, labels and other metadata."""

    table: ClipTable
    # Subsets inherit this, so that `labels` has the same form in all of them.
    _is_multi_label: bool

    def __len__(self) -> int:
        return len(self.table)

    @property
    def shape(self) -> tuple[int]:
        """The tuple ``(n_clips,)``, which scikit-learn needs to split a collection."""
        return (len(self),)

    @cached_property
    def names(self) -> np.ndarray:
        """The name of each clip, as an array."""
        return self.table.get_column("name")

    @cached_property
    def labels(self) -> np.ndarray:
        """The label of each clip, or None for an unlabeled clip, as an array.

        If any clip has several labels, every element is a tuple of labels. Subsets keep that form.
        """
        if self._is_multi_label:
            return make_object_array(self.label_sets)
        return _make_column([labels[0] if labels else None for labels in self.label_sets])

    @cached_property
    def label_sets(self) -> list[tuple[Label, ...]]:
        """The tuple of labels of each clip."""
        return self.table.get_column("labels").tolist()

    @cached_property
    def distinct_labels(self) -> list[Label]:
        """The distinct labels of all clips in ascending order, with numbers before strings."""
        return sort_labels(set(chain.from_iterable(self.table.count_values("labels"))))

    @cached_property
    def groups(self) -> np.ndarray:
        """The group of each clip, or None if it has none, as an array."""
        return _make_column(self.table.get_column("group").tolist())

    @cached_property
    def splits(self) -> np.ndarray:
        """The predefined split of each clip, or None if it has none, as an array."""
        return _make_column(self.table.get_column("split").tolist())

    @cached_property
    def durations(self) -> np.ndarray:
        """The duration of each clip in seconds, or NaN if it is unknown, as an array."""
        return self.table.get_column("duration")

    @cached_property
    def frame_sizes(self) -> list[tuple[int, int] | None]:
        """The (width, height) of each clip's video in pixels, or None if it is unknown."""
        return self.table.get_column("frame_size").tolist()

    @cached_property
    def spans(self) -> list[tuple[Span, ...] | None]:
        """The timed labels of each clip as a tuple of `Span`, or None if it is not annotated with times."""
        return self.table.get_column("spans").tolist()

    @property
    def is_timed(self) -> bool:
        """Whether any clip is annotated with timed labels."""
        return self.table.count_values("spans")[None] < len(self)

    @cached_property
    def damage(self) -> list[tuple[Damage, ...]]:
        """The intervals of each clip's video that did not decode normally, as a tuple of `Damage`."""
        return self.table.get_column("damage").tolist()
