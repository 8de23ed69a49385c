"""Writers that assemble parts into one file: .npy, .npz, LIBSVM text or Parquet."""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import IO, cast

import numpy as np
from scipy.sparse import csr_array

from dhbow.data.collection import Collection
from dhbow.data.schema import Label
from dhbow.errors import InputError
from dhbow.filesystem.file_sets import finish_replacement, replace_files
from dhbow.filesystem.location import Location
from dhbow.filesystem.locking import check_write_lock
from dhbow.filesystem.outputs import check_output_path, read_json_object
from dhbow.kernels.encoding.csr import SparseRows
from dhbow.persistence.npz_files import add_arrays, read_npz_marker, replace_npz
from dhbow.persistence.vector_formats import VectorFormat, VectorMetadata
from dhbow.persistence.vector_parts import CompletedParts, Part, iter_dense_batches
from dhbow.utils.arrays import make_object_array
from dhbow.utils.slicing import partition_by_size

_LIBSVM_VALUES_PER_BATCH = 2**17

log = logging.getLogger("dhbow")


class VectorFileWriter(ABC):
    """The writer of one output file. The caller holds the file's lock while it calls the methods."""

    def __init__(
        self, location: Location, clips: Collection, metadata: VectorMetadata, model_classes: Sequence[Label]
    ) -> None:
        self.location = location
        self.clips = clips
        self.metadata = metadata
        self.model_classes = model_classes

    @property
    def stores_every_value(self) -> bool:
        """Whether the file has 4 bytes for each feature. The size of any other file is unknown in advance."""
        return False

    def get_part_serializer(self) -> Callable[[Part], Part] | None:
        """Return the function that each task applies to its vectors, if the client should only copy its result."""
        return None

    @abstractmethod
    def prepare(self, overwrite: bool) -> None:
        """Raise an error, before any clip is encoded, if the file cannot be written."""

    @abstractmethod
    def write(self, parts: CompletedParts) -> None:
        """Write and commit the file."""


def _write_npy(file: IO[bytes], shape: tuple[int, ...], dtype: str, batches: Iterable[np.ndarray]) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})
    for batch in batches:
        file.write(np.ascontiguousarray(batch, dtype).data)


def _write_dense_npy(file: IO[bytes], shape: tuple[int, int], parts: CompletedParts) -> None:
    _write_npy(file, shape, "<f4", chain.from_iterable(map(iter_dense_batches, parts.iter_parts())))


class _NpzWriter(VectorFileWriter):
    @property
    def stores_every_value(self) -> bool:
        return not self.metadata.is_sparse

    def prepare(self, overwrite: bool) -> None:
        check_output_path(self.location, "vectors", overwrite, partial(read_npz_marker, self.location))

    def write(self, parts: CompletedParts) -> None:
        metadata = self.metadata
        joined_labels = [";".join(map(str, labels)) for labels in self.clips.label_sets]
        arrays = {"names": np.array(metadata.names, str), "labels": np.array(joined_labels, str)}
        with replace_npz(self.location, metadata.make_marker()) as archive:
            open_entry = partial(archive.open, mode="w", force_zip64=True)
            if metadata.is_sparse:  # the layout of scipy.sparse.save_npz
                n_entries = int(parts.indptr[-1])
                index_dtype = "<i4" if n_entries < 2**31 else "<i8"
                for name, field, dtype in (("data", "values", "<f4"), ("indices", "indices", index_dtype)):
                    with open_entry(f"{name}.npy") as entry:
                        _write_npy(entry, (n_entries,), dtype, (getattr(part, field) for part in parts.iter_parts()))
                arrays["indptr"] = parts.indptr.astype(index_dtype)
                arrays["shape"] = np.array(metadata.shape)
                arrays["format"] = np.array(b"csr")
            else:
                with open_entry("vectors.npy") as entry:
                    _write_dense_npy(entry, metadata.shape, parts)
            add_arrays(archive, arrays)


class _IndexedFileWriter(VectorFileWriter):
    """The writer of a format that cannot store clip names, and of the JSON index beside it that does."""

    @property
    def _index(self) -> Location:
        return self.location.with_name(f"{self.location.name}.json")

    def _list_unknown_labels(self) -> list[Label]:
        model_class_names = set(map(str, self.model_classes))
        return [label for label in self.clips.distinct_labels if str(label) not in model_class_names]

    def _list_classes(self) -> list[Label]:
        """Return the model's classes and then the clips' other labels, so that a class has one number in every file."""
        return [*self.model_classes, *self._list_unknown_labels()]

    def prepare(self, overwrite: bool) -> None:
        if len(set(map(str, self.model_classes))) < len(self.model_classes):
            raise InputError(f"`classes` must not repeat a class, but is {list(self.model_classes)}.")
        read_marker = partial(read_json_object, self._index, "dhbow")
        finish_replacement(self._index)
        check_output_path(self.location, "vectors", overwrite, read_marker)
        # An index whose data file has been deleted may be replaced without `overwrite`, if dhbow wrote it.
        check_output_path(self._index, "vectors", True, read_marker)

    @abstractmethod
    def _write_content(self, parts: CompletedParts, file: IO[bytes]) -> None: ...

    def write(self, parts: CompletedParts) -> None:
        index_document = {
            "dhbow": self.metadata.make_marker(),
            "names": self.metadata.names,
            "labels": self.clips.label_sets,
            "classes": self._list_classes(),
            "shape": self.metadata.shape,
        }
        contents = {self.location.name: partial(self._write_content, parts)}
        replace_files(self.location, self._index, json.dumps(index_document).encode(), contents)


class _NpyWriter(_IndexedFileWriter):
    @property
    def stores_every_value(self) -> bool:
        return True

    def _write_content(self, parts: CompletedParts, file: IO[bytes]) -> None:
        _write_dense_npy(file, self.metadata.shape, parts)


def _format_libsvm_lines(vectors: csr_array) -> bytes:
    """Return one line without a label for each of `vectors`, using a single ``%`` operation for speed."""
    # Histograms have few distinct values, so each is formatted only once.
    distinct_values, inverse_indices = np.unique(vectors.data, return_inverse=True)
    formatted_values = make_object_array(f"{value:.9g}" for value in distinct_values.tolist())
    index_value_pairs = np.empty((vectors.nnz, 2), object)
    index_value_pairs[:, 0] = vectors.indices + 1  # LIBSVM's feature indices start at 1
    index_value_pairs[:, 1] = formatted_values[inverse_indices]
    template = "".join(f"{' %d:%s' * value_count}\n" for value_count in np.diff(vectors.indptr).tolist())
    return (template % tuple(index_value_pairs.ravel().tolist())).encode()


def _format_libsvm_part(part: Part) -> np.ndarray:
    """Return the text of a part. The client adds the labels, so that the part stays valid if they change."""
    vectors = csr_array(part.to_scipy() if isinstance(part, SparseRows) else part, copy=True)
    vectors.eliminate_zeros()
    row_slices = partition_by_size(np.diff(vectors.indptr) + 1, _LIBSVM_VALUES_PER_BATCH)
    return np.frombuffer(b"".join(_format_libsvm_lines(vectors[row_slice]) for row_slice in row_slices), np.uint8)


class _LibsvmWriter(_IndexedFileWriter):
    """The writer of LIBSVM text, in which classes are numbered from 1, and an unlabeled clip has class 0."""

    def get_part_serializer(self) -> Callable[[Part], Part]:
        return _format_libsvm_part

    def prepare(self, overwrite: bool) -> None:
        super().prepare(overwrite)
        unknown_labels = self._list_unknown_labels()
        if not unknown_labels:
            return
        if not self.model_classes:
            raise InputError(
                f"{self.location} needs a number for each class, but the model was fitted without labels. List all "
                f"classes, such as {unknown_labels[0]!r}, in `classes`, in the same order for every file."
            )
        log.warning(
            "%d labels, such as %r, are not among the model's classes and are numbered after them. "
            "Pass `classes` to give them the same numbers in every file.",
            len(unknown_labels),
            unknown_labels[0],
        )

    def _write_content(self, parts: CompletedParts, file: IO[bytes]) -> None:
        class_numbers = {str(label): b"%d" % number for number, label in enumerate(self._list_classes(), 1)}
        label_sets = self.clips.label_sets
        label_fields = (b",".join(class_numbers[str(label)] for label in labels) or b"0" for labels in label_sets)
        for part in parts.iter_parts():
            lines = cast("np.ndarray", part).tobytes().splitlines(keepends=True)
            file.write(b"".join(next(label_fields) + line for line in lines))


class _ParquetWriter(VectorFileWriter):
    """The writer of Parquet. Its methods import pyarrow, which takes long and which no other format needs."""

    def prepare(self, overwrite: bool) -> None:
        from dhbow.persistence.vector_parquet import make_clip_table, read_parquet_marker

        check_output_path(self.location, "vectors", overwrite, partial(read_parquet_marker, self.location))
        label_sets = self.clips.label_sets
        self._clip_table = make_clip_table(self.location, self.metadata.names, label_sets, self.clips.sizes)

    def write(self, parts: CompletedParts) -> None:
        from dhbow.persistence.vector_parquet import write_parquet

        with self.location.replace(self.location.staged, durable=self.location.exists()) as file:
            write_parquet(file, self._clip_table, self.metadata, parts)
            check_write_lock(self.location)


FILE_WRITERS: dict[VectorFormat, type[VectorFileWriter]] = {
    "parquet": _ParquetWriter,
    "npy": _NpyWriter,
    "npz": _NpzWriter,
    "libsvm": _LibsvmWriter,
}
