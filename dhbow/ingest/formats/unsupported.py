"""Recognition of the files that are not read, so that an error can say what each is and how to convert it."""

import zipfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_SIGNATURE_BYTES = 512


class _FileType(NamedTuple):
    description: str  # completes "The file is ..."
    extensions: tuple[str, ...] = ()
    signatures: tuple[bytes, ...] = ()


_PYTORCH = _FileType(
    "a PyTorch file, which is never loaded, because it can run code. Read it with torch.load(FILE, weights_only=True), "
    "and write its tensors with safetensors.torch.save_file or numpy.save",
    (".ckpt", ".pt", ".pth"),
    (b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19",),  # before version 1.6; later versions write ZIP archives
)
_UNSUPPORTED_TYPES = (
    _PYTORCH,
    _FileType(
        "a joblib file, which is never loaded, because it can run code. If you trust it, read it with joblib.load, and "
        "write each clip with numpy.save",
        (".jbl", ".joblib"),
    ),
    _FileType(
        "a Python pickle, which is never loaded, because it can run code. If you trust it, read it with pickle.load, "
        "and write each clip with numpy.save, or a DataFrame with to_parquet",
        (".pck", ".pickle", ".pkl"),
        (b"\x80\x02", b"\x80\x03", b"\x80\x04\x95", b"\x80\x05\x95"),
    ),
    _FileType("an R data file. Write it from R with write.csv or arrow::write_parquet", (".rda", ".rdata", ".rds")),
    _FileType(
        "an Arrow or Feather file. Read it with pyarrow.feather.read_table, and write it with "
        "pyarrow.parquet.write_table",
        (".arrow", ".feather"),
        (b"ARROW1", b"FEA1"),
    ),
    _FileType("a TensorFlow record file. Parse it, and write each clip with numpy.save", (".tfrecord", ".tfrecords")),
    _FileType(
        "an SQLite database, such as COLMAP's. Read its descriptors with pycolmap or sqlite3, and write those of each "
        "image with numpy.save",
        (".db", ".sqlite"),
        (b"SQLite format 3\0",),
    ),
    _FileType(
        "XML or YAML. If OpenCV wrote it, read it with cv2.FileStorage, and write the matrix with numpy.save",
        (".xml", ".yaml", ".yml"),
        (b"%YAML", b"<?xml"),
    ),
    _FileType("JSON. Read it with json.load, and write each clip with numpy.save", (".json", ".jsonl")),
    _FileType("in WEKA's ARFF format. Save it from WEKA as CSV", (".arff",)),
    _FileType(
        "an archive. Unpack it, and import the directory",
        (".7z", ".rar", ".tar", ".tgz", ".zip"),
        (b"Rar!\x1a\x07", b"7z\xbc\xaf\x27\x1c"),
    ),
    _FileType(
        "compressed with a method other than gzip. Decompress it",
        (".bz2", ".xz", ".zst"),
        (b"BZh91AY", b"\xfd7zXZ\0", b"\x28\xb5\x2f\xfd"),
    ),
    _FileType(
        "a pointer to content that Git LFS has not downloaded. Run git lfs pull",
        signatures=(b"version https://git-lfs.",),
    ),
)
# These are read, but only under one of their own extensions.
_MISNAMED_TYPES = (
    _FileType("a NumPy array", (".npy",), (b"\x93NUMPY",)),
    _FileType("an HDF5 file", (".h5", ".hdf5"), (b"\x89HDF\r\n\x1a\n",)),
    _FileType("a MATLAB file", (".mat",), (b"MATLAB 5.0 MAT", b"MATLAB 7.3 MAT")),
    _FileType("compressed with gzip", (".gz",), (b"\x1f\x8b\x08",)),
)
_NPZ = _FileType("an archive of NumPy arrays", (".npz",))
_WORKBOOK = _FileType("a workbook", (".xlsx", ".xlsm", ".xlsb", ".ods"))

UNSUPPORTED_EXTENSIONS = frozenset(extension for file_type in _UNSUPPORTED_TYPES for extension in file_type.extensions)


def _identify_zip_archive(path: Path) -> _FileType | None:
    with suppress(zipfile.BadZipFile, NotImplementedError, ValueError), zipfile.ZipFile(path) as archive:
        member_names = archive.namelist()
        if any(name.endswith("/data.pkl") for name in member_names):
            return _PYTORCH
        if "[Content_Types].xml" in member_names:
            return _WORKBOOK
        if path.suffix.lower() != ".zip" and all(name.endswith(".npy") for name in member_names):
            return _NPZ
    return None


def describe_unsupported_file(path: Path) -> str | None:
    """Return what a regular file is and how to convert it, or None if it is not known to be unreadable."""
    extension = path.suffix.lower()
    with path.open("rb") as file:
        head = file.read(_SIGNATURE_BYTES)
    file_type = _identify_zip_archive(path) if head.startswith(b"PK\x03\x04") else None
    matches = [known_type for known_type in _UNSUPPORTED_TYPES if extension in known_type.extensions]
    matches += [
        known_type for known_type in _UNSUPPORTED_TYPES + _MISNAMED_TYPES if head.startswith(known_type.signatures)
    ]
    file_type = file_type or next(iter(matches), None)
    if file_type in _UNSUPPORTED_TYPES:
        return f"The file is {file_type.description}."
    if file_type is None or extension in file_type.extensions:
        return None
    return f"The file is {file_type.description}, so it needs the extension {file_type.extensions[0]}. Rename it."
