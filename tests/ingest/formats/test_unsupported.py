"""A file that is not read is named for what it is, with a way to convert it."""

import io
import pickle
import struct
import zipfile

import h5py
import joblib
import numpy as np
import pytest
from scipy import sparse
from scipy.io import savemat

from dhbow import ImportingError, InputError
from tests.support.descriptor_files import write_file, write_matlab_73

ROWS = np.ones((3, 4))


def write_pytorch_file(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))


def write_with_numpy(path, *arrays):
    with path.open("wb") as file:
        for array in arrays:
            np.save(file, array)


def write_matlab_object(path):
    """Write a version 5 file with an instance of a class, whose header has no dimensions."""

    def pack_element(type_code, content):
        return struct.pack("<II", type_code, len(content)) + content + bytes(-len(content) % 8)

    buffer = io.BytesIO()
    savemat(buffer, {"m": np.ones((6, 1), np.uint32)})
    header = buffer.getvalue()[:128]
    flags = pack_element(6, struct.pack("<II", 17, 0))
    names = b"".join(pack_element(1, name) for name in (b"T", b"MCOS", b"table"))
    path.write_bytes(header + pack_element(14, flags + names + buffer.getvalue()[128:]))


def write_matlab_73_object(path):
    write_matlab_73(path, {"T": np.ones((6, 1), np.uint32)})
    with h5py.File(path, "r+") as file:
        file["T"].attrs.update({"MATLAB_class": np.bytes_("table"), "MATLAB_object_decode": 3})


CASES = [
    ("a.pt", write_pytorch_file, "a PyTorch file.*safetensors"),
    ("torch.npy", write_pytorch_file, "a PyTorch file"),
    ("torch.npz", write_pytorch_file, "a PyTorch file"),
    ("a.pkl", lambda path: path.write_bytes(pickle.dumps(ROWS, 0)), "a Python pickle.*numpy.save"),
    ("pickle.npy", lambda path: ROWS.dump(path), "a Python pickle"),
    ("a.joblib", lambda path: joblib.dump(ROWS, path, compress=3), "a joblib file"),
    ("a.json", lambda path: path.write_text(str(ROWS.tolist())), "JSON"),
    ("lfs.h5", lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
    ("appended.npy", lambda path: write_with_numpy(path, ROWS, ROWS), "several arrays, from repeated calls"),
    ("dict.npy", lambda path: write_with_numpy(path, {"d": ROWS}), "Python objects.*allow_pickle"),
    ("array.txt", lambda path: write_with_numpy(path, ROWS), "a NumPy array, so it needs the extension .npy"),
    ("sparse.npz", lambda path: sparse.save_npz(path, sparse.csr_array(ROWS)), "SciPy sparse matrix.*toarray"),
    ("cell.mat", lambda path: savemat(path, {"c": np.array([ROWS, ROWS[0]], object)}), "cell array.*cell2mat"),
    ("struct.mat", lambda path: savemat(path, {"s": {"d": ROWS}, "n": 3}), "'s' is a MATLAB struct"),
    ("sparse.mat", lambda path: savemat(path, {"s": sparse.csc_array(ROWS)}), "sparse MATLAB matrix"),
    ("table.mat", write_matlab_object, "a MATLAB object.*table2array"),
    ("table73.mat", write_matlab_73_object, "'T' is a MATLAB object"),
]


@pytest.mark.parametrize(("name", "write", "message"), CASES, ids=[name for name, _, _ in CASES])
def test_import_files_names_an_unsupported_file(tmp_path, import_clips, name, write, message):
    write(tmp_path / name)
    with pytest.raises(ImportingError, match=f"{name}: .*{message}"):
        import_clips(tmp_path / name)


def test_import_files_names_the_only_type_of_file_in_a_directory(tmp_path, import_clips):
    write_file(tmp_path / "README.txt", "Features")
    (tmp_path / "run").mkdir()
    for name in ("a.pt", "b.pt"):
        write_pytorch_file(tmp_path / "run" / name)
    with pytest.raises(InputError, match=r"but 2 with the extension \.pt, such as .*a\.pt: The file is a PyTorch"):
        import_clips(tmp_path)
    np.save(tmp_path / "run/c.npy", ROWS)
    assert import_clips(tmp_path).names.tolist() == ["run/c"]


def test_matlab_file_reads_an_array_beside_an_object(tmp_path, import_clips):
    path = tmp_path / "a.mat"
    write_matlab_object(path)
    buffer = io.BytesIO()
    savemat(buffer, {"d": ROWS})
    path.write_bytes(path.read_bytes() + buffer.getvalue()[128:])
    np.testing.assert_array_equal(import_clips(path, layout="rows")[0], ROWS)
