"""Small files that are modeled on real exports. They are skipped if the shared data is absent."""

import pytest

from dhbow import InputError


def test_import_files_reads_the_shared_cases(real_data, import_clips):
    directory = real_data.parent / "cases/descriptors"
    if not directory.is_dir():
        pytest.skip("the descriptor cases are absent (../shared/cases)")
    for name, expected_shapes, has_positions in [
        ("channels-first.npy", {"channels-first": (147, 64)}, False),
        ("r-write-table.tsv", {"r-write-table": (2, 3)}, False),
        ("colmap.jpg.txt", {"colmap.jpg": (2, 128)}, True),
        ("group-per-image.h5", {"db/a.jpg": (40, 256), "db/b.jpg": (55, 256)}, True),
    ]:
        clips = import_clips(directory / name)
        assert {name: rows.shape for name, rows in zip(clips.names, clips, strict=True)} == expected_shapes
        assert clips.has_positions == has_positions
    assert import_clips(directory / "column-order").get_rows().read().tolist() == [[1.5, 2.5, 3.5]] * 2
    with pytest.raises(InputError, match="Line 3 has '#N/A'"):
        import_clips(directory / "error-cell.csv")
    path = directory / "id-and-class-columns.csv"
    with pytest.raises(InputError, match=r"'clip_id'.*'activity'.*`clip_column`, `label_column`"):
        import_clips(path)
    assert [rows.shape for rows in import_clips(path, clip_column="clip_id", label_column="activity")] == [
        (2, 2),
        (1, 2),
    ]
