"""Selection of the files and clips that are new to a store. A stored clip is never replaced or stored twice."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from operator import attrgetter

import numpy as np

from dhbow.data.clip_table import ClipTable
from dhbow.data.schema import ClipInfo, Label
from dhbow.errors import InputError
from dhbow.filesystem.input_files import compute_file_fingerprint, matches_fingerprint
from dhbow.ingest.annotations import Annotations
from dhbow.ingest.discovery import InputFile, get_split_role
from dhbow.ingest.label_variants import fold_label_case
from dhbow.parallel.cancellation import raise_if_cancelled
from dhbow.parallel.map_reduce import run_blocks
from dhbow.utils.slicing import make_slices

log = logging.getLogger("dhbow")

_MAX_HASHING_TASKS = 64


def _map_files[Result](function: Callable[[InputFile], Result], files: Sequence[InputFile]) -> list[Result]:
    def map_batch(file_slice: slice) -> list[Result]:
        results = []
        for file in files[file_slice]:
            raise_if_cancelled()
            results.append(function(file))
        return results

    file_slices = make_slices(len(files), len(files) // _MAX_HASHING_TASKS + 1)
    return list(chain.from_iterable(run_blocks("fingerprints", map_batch, file_slices, in_process=True)))


def _compute_fingerprint_or_none(file: InputFile) -> str | None:
    with suppress(InputError):  # the error is reported when the file is read
        return compute_file_fingerprint(file.path)
    return None


def _normalize_field(info: ClipInfo, field: str) -> set[Label]:
    """Return the values of a clip's labels, group or split, in a form in which variants compare equal."""
    values = info.labels if field == "labels" else {getattr(info, field)} - {None}
    keys = map(fold_label_case, values)
    return {get_split_role(key) or key for key in keys} if field == "split" else set(keys)


class StoredClips:
    """The clips of the store that a job appends to. There are none for a new store.

    A file has *moved* if it has the content of a stored clip whose name is not among the inputs. If both names are
    among the inputs, the file is a copy, and is stored as it would be in a new store.
    """

    def __init__(self, table: ClipTable) -> None:
        self.table = table
        # Empty clips all have the same content, so they are never matched by content.
        self._may_have_moved = table.get_column("rows") > 0
        self._moves: list[tuple[ClipInfo, ClipInfo]] = []  # (input, stored clip)

    @property
    def aliases(self) -> dict[str, str]:
        """The stored name of each moved file's clip."""
        return {info.name: stored.name for info, stored in self._moves}

    def _get_infos(self, mask: np.ndarray, field: str) -> dict[str | None, ClipInfo]:
        """Return the stored clips that `mask` selects, by the value of `field`."""
        infos = self.table[mask].make_infos()
        return dict(zip(map(attrgetter(field), infos), infos, strict=True))

    def _find_move_candidates(self, field: str, values: Iterable[str | None]) -> dict[str | None, ClipInfo]:
        """Return the stored clips that may have moved and have one of `values` in `field`, by that value."""
        if not self._may_have_moved.any():
            return {}
        return self._get_infos(self._may_have_moved & self.table.match_values(field, set(values) - {None}), field)

    @staticmethod
    def _check_unchanged(stored_infos: Mapping[str | None, ClipInfo], file: InputFile) -> None:
        fingerprint = stored_infos[file.info.name].source
        try:
            is_unchanged = fingerprint is None or matches_fingerprint(file.path, fingerprint)
        except InputError as error:
            raise InputError(f"{file.path}: {error}") from error
        if not is_unchanged:
            raise InputError(
                f"The store has a clip {file.info.name!r} that came from a file with other content than {file.path}. "
                "Rename the file to add it, or pass `overwrite=True` to rebuild the store."
            )

    def _select_by_fingerprint(self, files: Sequence[InputFile]) -> list[InputFile]:
        """Return the files whose content no stored clip came from."""
        fingerprints = _map_files(_compute_fingerprint_or_none, files)
        is_matched = self.table.match_values("source", set(fingerprints) - {None})
        self._may_have_moved &= ~is_matched
        matched_fingerprints = set(self.table[is_matched].get_column("source"))
        pairs = zip(files, fingerprints, strict=True)
        return [file for file, fingerprint in pairs if fingerprint not in matched_fingerprints]

    def _select_by_name(self, files: Sequence[InputFile]) -> list[InputFile]:
        """Return the files whose name no stored clip has. Raise InputError if one of the others has been edited."""
        is_among_inputs = self.table.match_values("name", {file.info.name for file in files})
        self._may_have_moved &= ~is_among_inputs
        stored_infos = self._get_infos(is_among_inputs, "name")
        _map_files(
            partial(self._check_unchanged, stored_infos), [file for file in files if file.info.name in stored_infos]
        )
        return [file for file in files if file.info.name not in stored_infos]

    def _exclude_moved_files(self, files: list[InputFile]) -> list[InputFile]:
        """Record the files that have moved, and return the others."""
        if not self._may_have_moved.any():
            return files
        fingerprints = _map_files(_compute_fingerprint_or_none, files)
        candidates_by_fingerprint = self._find_move_candidates("source", fingerprints)
        new_files = []
        for file, fingerprint in zip(files, fingerprints, strict=True):
            if fingerprint in candidates_by_fingerprint:
                self._moves.append((file.info, candidates_by_fingerprint[fingerprint]))
            else:
                new_files.append(file)
        return new_files

    def select_new_files(self, files: Sequence[InputFile], files_name_clips: bool) -> list[InputFile]:
        """Return the files that have to be read. Raise InputError for an edited file that has a stored clip's name."""
        if len(self.table) == 0:
            return list(files)
        if files_name_clips:
            return self._select_by_fingerprint(files)
        return self._exclude_moved_files(self._select_by_name(files))

    def select_new_clips(self, tables: Sequence[ClipTable]) -> list[np.ndarray]:
        """Return a mask for each table, which excludes the clips that the store has or that an earlier file gave.

        This covers what file fingerprints cannot: clips that are named inside their files, and stored clips whose
        fingerprint is absent or in an older form.
        """
        infos_by_segment = [table.make_infos() for table in tables]
        read_infos = list(chain.from_iterable(infos_by_segment))
        has_read_name = self.table.match_values("name", {info.name for info in read_infos})
        self._may_have_moved &= ~has_read_name
        candidates_by_hash = self._find_move_candidates("hash", (info.hash for info in read_infos))
        infos_by_name = self._get_infos(has_read_name, "name")
        keep_masks = []
        for infos in infos_by_segment:
            keep_mask = []
            for info in infos:
                is_new_name = info.name not in infos_by_name
                if is_new_name:
                    infos_by_name[info.name] = info
                elif infos_by_name[info.name].hash != info.hash:
                    raise InputError(
                        f"Two different clips are named {info.name!r}. Rename one, or put their files in different "
                        "directories. If they are parts of one clip, put its rows in one file."
                    )
                has_moved = is_new_name and info.hash in candidates_by_hash
                if has_moved:
                    self._moves.append((info, candidates_by_hash[info.hash]))
                keep_mask.append(is_new_name and not has_moved)
            keep_masks.append(np.array(keep_mask, bool))
        return keep_masks

    def check_moves(self, annotations: Annotations) -> None:
        """Raise InputError if a moved file's new path contradicts its stored label, group or split."""
        moved_infos = annotations.apply_group_pattern([info for info, _ in self._moves])
        for info, (_, stored) in zip(moved_infos, self._moves, strict=True):
            for field in sorted({"labels", "group", "split"} - annotations.fields):
                if not _normalize_field(info, field) <= _normalize_field(stored, field):
                    raise InputError(
                        f"{info.name!r} has the content of the stored clip {stored.name!r}, but its path gives the "
                        f"{field} {getattr(info, field)!r} instead of {getattr(stored, field)!r}. Pass the correct "
                        "value in an annotation file as `manifest`, relabel the store, or pass `overwrite=True` to "
                        "rebuild it."
                    )

    def log_moves(self) -> None:
        if self._moves:
            info, stored = self._moves[0]
            message = "Skipping %d clips that the store has under other names, such as %r, which is %r"
            log.warning(message, len(self._moves), info.name, stored.name)
