"""Synthetic descriptor files in each format that `import_files` reads."""

import gzip

import h5py
import numpy as np
from safetensors.numpy import save_file
from scipy.io import savemat

STIP1_HEADER = (
    '# STIP-format-1.0\n# source: "C:\\é.avi" frame-width:100 frame-height:50 frame-offset:0\n# point-type x y t\n'
)
STIP2_HEADER = "# point-type y-norm x-norm t-norm y x t sigma2 tau2 dscr-hog(72) dscr-hof(90)\n"
TABLE_TEXT = "1.5,-2,3e-05\n4,5.25,6\n0,0.125,1e10\n"
TABLE_ROWS = np.array([[1.5, -2, 3e-5], [4, 5.25, 6], [0, 0.125, 1e10]], np.float32)


def format_rows(leading_values, fill_value, n_fill_values, n_rows=2, delimiter="\t"):
    """Return `n_rows` identical lines, each with a trailing delimiter as the original programs write it."""
    values = [*leading_values, *[fill_value] * n_fill_values]
    line = "".join(f"{value}{delimiter}" for value in values)
    return f"{line}\n" * n_rows


def make_stip1_text(fill_value=0.5):
    """Return a STIP 1.0 file of three descriptors."""
    first_rows = format_rows([5, 11, 6, 3, 4, 2, "1e-007"], fill_value, 162)
    last_row = format_rows([5, 51, 26, 10, 4, 2, 0], fill_value, 162, n_rows=1)
    return STIP1_HEADER + first_rows + last_row


def make_stip2_text(*video_names):
    """Return a STIP 2.0 file in which the video at index i has i descriptors."""
    text = STIP2_HEADER
    for index, name in enumerate(video_names):
        rows = format_rows([5, 0.1, 0.2, 0.3, 1, 2, 3, 4, 2], f"0.{index}", 162, n_rows=index, delimiter=" ")
        text += f"# {name}\n{rows}"
    return text


TRAJECTORIES_TEXT = format_rows([15, 1.5, 2, 3, 4, 5, 1, 0.1, 0.2, 0.3], 0.25, 426)


def write_file(path, content):
    """Write text or bytes, gzipped if `path` ends in .gz, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        content = content.encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def write_npy(path, arrays):
    (array,) = arrays.values()
    np.save(path, array)


def write_npz(path, arrays):
    np.savez_compressed(path, **arrays)


def write_vecs(path, arrays):
    (rows,) = arrays.values()
    path.write_bytes(b"".join(np.int32(len(row)).tobytes() + row.tobytes() for row in rows))


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def write_safetensors(path, arrays):
    save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, path)


def write_matlab_73(path, arrays):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            dataset = file.create_dataset(name, data=array.T)
            dataset.attrs["MATLAB_class"] = np.bytes_("single")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


# By file extension. Each takes a path and a dictionary of arrays by name.
ARRAY_WRITERS = {
    ".npy": write_npy,
    ".fvecs": write_vecs,
    ".bvecs": write_vecs,
    ".npz": write_npz,
    ".mat": savemat,
    ".73.mat": write_matlab_73,
    ".h5": write_hdf5,
    ".safetensors": write_safetensors,
}


def write_clips(directory, extension, clips):
    """Write one file for each clip, which is an array or a dictionary of arrays by name."""
    directory.mkdir(exist_ok=True)
    for index, clip in enumerate(clips):
        named_arrays = clip if isinstance(clip, dict) else {"d": clip}
        ARRAY_WRITERS[extension](directory / f"{index}{extension}", named_arrays)
    return directory


def write_workbook(path, rows_by_sheet, merged_ranges=()):
    import openpyxl

    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cell_range in merged_ranges:
            sheet.merge_cells(cell_range)
    workbook.save(path)
    return path


def make_colmap_text(points, descriptors):
    lines = [f"{len(points)} 128"]
    lines += [" ".join(map(str, [*point, 1.5, -0.5, *row])) for point, row in zip(points, descriptors, strict=True)]
    return "\n".join(lines) + "\n"


def write_numbered_clips(directory, numbers, n_dims=4):
    """Write a/00.npy, b/01.npy and so on, and return `directory`. Clip i has i + 1 rows that are filled with i."""
    for number in numbers:
        label_directory = directory / "ab"[number % 2]
        label_directory.mkdir(parents=True, exist_ok=True)
        np.save(label_directory / f"{number:02}.npy", np.full((number + 1, n_dims), number, np.float32))
    return directory


def read_directory_contents(directory):
    """Return the bytes of each file below `directory`, by its relative path."""
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
