"""Reads the official lists of training and test clips that data sets are distributed with."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from dhbow.errors import InputError
from dhbow.filesystem.input_files import check_input_file
from dhbow.ingest.discovery import iter_files
from dhbow.ingest.name_matching import normalize_path

KTH_NAME_PATTERN = re.compile(r"person(?P<group>\d\d)_(?P<label>[a-z]+)_d\d")

_MAX_FILE_BYTES = 2**24
_MAX_QUOTED_CHARACTERS = 80
_SEPARATOR = r"[\s,;]+"

_HMDB51_TEST_FLAGS = {"0": None, "1": False, "2": True}
_HOLLYWOOD2_CLASSES = (
    "AnswerPhone", "DriveCar", "Eat", "FightPerson", "GetOutCar", "HandShake", "HugPerson", "Kiss", "Run", "SitDown",
    "SitUp", "StandUp",
)  # fmt: skip


def make_clip_key(name: str) -> str:
    """Return the key that matches stored and listed names: the lowercase file name without directory or extensions."""
    components = normalize_path(name)
    file_name = components[-1] if components else ""
    return file_name.removesuffix("_uncomp")  # KTH's videos have this suffix, and its list does not


@dataclass
class OfficialSplits:
    """The content of a data set's list files, indexed by `make_clip_key`."""

    labels: dict[str, list[str]] = field(default_factory=dict)
    splits: dict[str, dict[str, bool]] = field(default_factory=dict)  # for each split, whether a clip is a test clip
    listed_names: dict[str, str] = field(default_factory=dict)  # as written in the files

    def add_clip(
        self, source_location: str, name: str, label: str | None, split_name: str, is_test: bool | None
    ) -> None:
        """Record one line of a list file. `is_test` is None if the split does not use the clip."""
        key = make_clip_key(name)
        self.listed_names.setdefault(key, name)
        labels = self.labels.setdefault(key, [])
        if label is not None and label not in labels:
            labels.append(label)
        if is_test is None:
            return
        test_flags = self.splits.setdefault(split_name, {})
        if test_flags.get(key, is_test) != is_test:
            raise InputError(f"{source_location}: {name} is in both the training and the test set of {split_name}.")
        test_flags[key] = is_test


def _find_list_files(root: Path, stem_pattern: str, example: str) -> list[tuple[re.Match[str], Path]]:
    """Return the .txt files whose paths end with `stem_pattern`. `root` is a directory or a single file."""
    if not root.exists():
        raise InputError(f"{root} does not exist. Set `lists` to the directory of the official list files.")
    paths = sorted(iter_files(root)) if root.is_dir() else [root]
    list_files = []
    for path in paths:
        if match := re.search(rf"(?:^|/){stem_pattern}\.txt$", path.as_posix(), re.IGNORECASE):
            list_files.append((match, path))
    if not list_files:
        raise InputError(f"{root} contains no list file with a name like {example}.")
    return list_files


def _iter_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield each nonempty line's location and text, without the quotes and delimiters that spreadsheets add."""
    check_input_file(path, _MAX_FILE_BYTES)
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text.") from error
    for line_number, line in enumerate(text.splitlines(), 1):
        if content := line.replace('"', "").strip().strip(",; \t"):
            yield f"{path}, line {line_number}", content


def _iter_fields(path: Path, line_pattern: str, expected_format: str) -> Iterator[tuple[str, ...]]:
    """Yield each line's location, followed by the groups of `line_pattern`."""
    for source_location, line in _iter_lines(path):
        match = re.fullmatch(line_pattern, line)
        if match is None:
            raise InputError(f"{source_location}: expected {expected_format}, got {line[:_MAX_QUOTED_CHARACTERS]!r}.")
        yield source_location, *match.groups()


def read_hmdb51(root: Path) -> OfficialSplits:
    official_splits = OfficialSplits()
    line_pattern = rf"(\S*[^\s,;]){_SEPARATOR}([012])"
    for match, path in _find_list_files(root, r"([^/]+)_test_split(\d)", "brush_hair_test_split1.txt"):
        label = match[1].lower()
        split_name = f"split {match[2]}"
        for source_location, name, flag in _iter_fields(path, line_pattern, "a video name followed by 0, 1 or 2"):
            official_splits.add_clip(source_location, name, label, split_name, _HMDB51_TEST_FLAGS[flag])
    return official_splits


def read_ucf101(root: Path) -> OfficialSplits:
    official_splits = OfficialSplits()
    line_pattern = rf"(\w+)[/\\](\w+(?:\.\w+)?)(?:{_SEPARATOR}\d+)?"
    for match, path in _find_list_files(root, r"(train|test)list0(\d)", "trainlist01.txt"):
        is_test = match[1].lower() == "test"
        split_name = f"split {match[2]}"
        for source_location, label, name in _iter_fields(path, line_pattern, "a path like Lunges/v_Lunges_g08_c01.avi"):
            official_splits.add_clip(source_location, name, label, split_name, is_test)
    return official_splits


def read_kth(root: Path) -> OfficialSplits:
    _, path = _find_list_files(root, "00sequences", "00sequences.txt")[0]
    lines = [(source_location, line.lower()) for source_location, line in _iter_lines(path)]
    test_subjects = {subject for _, line in lines if line.startswith("test:") for subject in re.findall(r"\d\d", line)}
    if not test_subjects:
        raise InputError(f"{path} has no line that starts with 'Test:' and lists the test subjects.")

    official_splits = OfficialSplits()
    for source_location, line in lines:
        match = KTH_NAME_PATTERN.match(line)
        # One of the 600 videos is listed as missing, without frame ranges.
        if match and "frames" in line:
            is_test = match["group"] in test_subjects
            official_splits.add_clip(source_location, match[0], match["label"], "split 1", is_test)
    return official_splits


def read_olympic(root: Path) -> OfficialSplits:
    official_splits = OfficialSplits()
    line_pattern = r"([\w-]+_\d+_\d+(?:\.\w+)?)"
    for match, path in _find_list_files(root, r"(train|test)/([^/]+)", "train/bowling.txt"):
        is_test = match[1].lower() == "test"
        label = match[2].lower()
        for source_location, name in _iter_fields(path, line_pattern, "a name like 47Ya9FWGbIg_02074_02151"):
            official_splits.add_clip(source_location, name, label, "split 1", is_test)
    return official_splits


def read_hollywood2(root: Path) -> OfficialSplits:
    official_splits = OfficialSplits()
    classes_by_lowercase = {class_name.lower(): class_name for class_name in _HOLLYWOOD2_CLASSES}
    stem_pattern = rf"({'|'.join(_HOLLYWOOD2_CLASSES)})_(train|test)"
    line_pattern = rf"([\w.]+){_SEPARATOR}([+-]?1)"
    for match, path in _find_list_files(root, stem_pattern, "AnswerPhone_train.txt"):
        class_name = classes_by_lowercase[match[1].lower()]
        is_test = match[2].lower() == "test"
        for source_location, name, sign in _iter_fields(path, line_pattern, "a clip name followed by 1 or -1"):
            label = None if sign == "-1" else class_name
            official_splits.add_clip(source_location, name, label, "split 1", is_test)
    return official_splits
