"""The interface between the store builder and the readers that convert videos or descriptor files into clips."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from dhbow.data.collection import Collection
from dhbow.data.schema import ClipInfo, DescriptorSchema
from dhbow.data.segments import SegmentWriter
from dhbow.errors import DhbowError
from dhbow.ingest.discovery import InputFile

_MAX_LISTED_FAILURES = 50


class InputFilesError(DhbowError):
    """Base class of the errors that list several failed files. `failures` maps each path to its cause."""

    description: ClassVar[str]  # completes "3 of the ..."

    def __init__(self, failures: dict[str, str], clips: Collection | None, consequence: str = "") -> None:
        super().__init__(failures, clips, consequence)
        self.failures = failures
        self.clips = clips
        self._consequence = f"the other {len(clips)} are kept" if clips else consequence

    def __str__(self) -> str:
        n_failures = len(self.failures)
        summary = f"{n_failures} of the {self.description}"
        if self._consequence:
            summary += f"; {self._consequence}"
        lines = [f"{path}: {cause}" for path, cause in self.failures.items()][:_MAX_LISTED_FAILURES]
        if n_failures > _MAX_LISTED_FAILURES:
            lines.append(f"and {n_failures - _MAX_LISTED_FAILURES} more")
        return "\n  ".join([f"{summary}:", *lines])


class ClipReader(ABC):
    """Converter of input files into clips.

    Its `repr` is hashed into segment names, so it must be deterministic and include every parameter that affects the
    clips.
    """

    stage: ClassVar[str]  # name of its Dask tasks
    error_class: ClassVar[type[InputFilesError]]
    max_files_per_segment: ClassVar[int]
    small_file_bytes: ClassVar[int] = 0  # a smaller file is read mostly by Python code, which holds the GIL
    max_size_ratio: ClassVar[int]  # upper bound on `estimate_size_ratio`, which is skipped if even this would fit

    @property
    @abstractmethod
    def schemas(self) -> dict[str, DescriptorSchema]:
        """The schema of each descriptor set. A single set is appended to a store's only set, whatever their names."""

    @property
    def names_clips(self) -> bool:
        """Whether the clip names are stored in the files, and so are unknown until the files are read."""
        return False

    def probe_metadata(self, file: InputFile, /) -> ClipInfo:
        """Return the file's metadata, with an upper bound on its duration if one is known without reading it."""
        return file.info

    @abstractmethod
    def write_clips(self, file: InputFile, writers: Sequence[SegmentWriter], /) -> None:
        """Append the clips of `file` to each set's writer. Raise InputError or VideoError if the file is invalid."""

    @abstractmethod
    def estimate_size_ratio(self, files: Sequence[InputFile]) -> float:
        """Estimate the store's size divided by the size of `files`, from a small sample of them."""
