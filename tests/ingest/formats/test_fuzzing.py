"""A corrupt input must give either valid clips or an InputError."""

import io
from contextlib import suppress

import numpy as np
import pytest
from scipy.io import loadmat, savemat

import dhbow
from dhbow.data.clip_table import ClipTable
from dhbow.data.schema import ClipInfo
from dhbow.data.table_columns import ColumnRoles
from dhbow.evaluation.datasets import DATASETS
from dhbow.ingest.annotations import Annotations
from dhbow.ingest.formats.cell_batches import convert_rows, read_mixed_text
from dhbow.ingest.formats.matlab_arrays import parse_real_matrices
from dhbow.ingest.formats.text_table import TextTable
from tests.support.descriptor_files import (
    ARRAY_WRITERS,
    TABLE_TEXT,
    TRAJECTORIES_TEXT,
    make_colmap_text,
    make_stip1_text,
    make_stip2_text,
    write_file,
)

TOKENS = [
    b"", b"\n", b"\r", b",", b";", b"\t", b" ", b'"', b"#", b"\0", b"\xff", b".", b"-", b"e99", b"nan", b"9" * 30,
    b"\xc2\xa0", b"\x0c",
]  # fmt: skip


def generate_mutations(content, rng, n_mutations):
    """Yield copies of `content` with a few random insertions, replacements or truncations, mostly near the start."""
    for _ in range(n_mutations):
        mutated = bytearray(content)
        for _ in range(rng.integers(1, 5)):
            offset = int(rng.random() ** 2 * len(mutated))
            replacement = TOKENS[rng.integers(len(TOKENS))] if rng.random() < 0.8 else rng.bytes(2)
            n_removed = rng.choice([0, 1, len(replacement), 9, 10**6], p=[0.3, 0.3, 0.3, 0.07, 0.03])
            mutated[offset : offset + n_removed] = replacement
        yield bytes(mutated)


def check_mutations_import_or_fail(path, content, rng, **options):
    n_imported = 0
    n_rejected = 0
    for mutated in [content, *generate_mutations(content, rng, 100)]:
        path.write_bytes(mutated)
        try:
            clips = dhbow.import_files(path, path.with_name("store"), overwrite=True, **options)
        except dhbow.InputError as error:
            assert mutated is not content
            assert path.name in str(error) or "clips are named" in str(error)
            n_rejected += 1
        else:
            assert np.isfinite(clips.get_rows().read()).all()
            n_imported += 1
    assert n_imported > 0
    assert n_rejected > 0


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", make_stip1_text()),
        ("a.txt", make_stip2_text("a", "b")),
        ("a.txt", TRAJECTORIES_TEXT),
        ("a.csv", f"a,b,c\n{TABLE_TEXT}"),
        ("a.tsv", '"a"\t"b"\n"1"\t0,5\t2\n"2"\t1,5\t-3e2\n'),
        ("a.jpg.txt", make_colmap_text([[1, 2], [3, 4]], [range(128)] * 2)),
    ],
    ids=["1.0", "2.0", "trajectories", "table", "row names", "colmap"],
)
def test_import_files_handles_corrupt_text(tmp_path, rng, name, text):
    check_mutations_import_or_fail(tmp_path / name, text.encode(), rng)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_matlab_parser_matches_scipy(rng, is_compressed):
    dtypes = ["f8", "f4", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]
    arrays = {
        f"v{dtype}" * (index % 3 + 1): rng.integers(99, size=(index % 3, 2, 3)).astype(dtype)
        for index, dtype in enumerate(dtypes)
    }
    buffer = io.BytesIO()
    savemat(buffer, arrays | {"n": np.uint8(7)}, do_compression=is_compressed)
    content = buffer.getvalue()
    matrices = parse_real_matrices(content)
    assert list(matrices) == [*arrays, "n"]
    for name, values in matrices.items():
        np.testing.assert_array_equal(values, loadmat(buffer)[name], strict=True)
    results = [parse_real_matrices(content[:128] + body) for body in generate_mutations(content[128:], rng, 1000)]
    assert 0 < results.count(None) < len(results)


def test_import_files_handles_corrupt_long_tables(tmp_path, rng):
    content = b'video,action,a,b\nv1,run,0.5,1.5\nv1,run,2.25,-1\n"#v2",sit,3.5,4e-3\n'
    check_mutations_import_or_fail(tmp_path / "a.csv", content, rng, clip_column="video", label_column="action")


def test_arrow_parser_matches_the_row_parser(tmp_path, rng):
    first_lines = b"video,a,b\n" + b"v0,0.5,1.5\n" * 10
    roles = ColumnRoles([1, 2], [], {"clip": 0})

    def list_rows(batches):
        with suppress(dhbow.InputError):
            return [(batch.descriptors.tolist(), batch.fields["clip"].to_pylist()) for batch in batches]
        return None

    n_valid = 0
    for mutated in generate_mutations(b"v1,2.25,-1\nv2,3.5,4e-3\nv3,1,2\n", rng, 500):
        table = TextTable(write_file(tmp_path / "a.csv", first_lines + mutated))
        expected = list_rows(convert_rows(table.iter_rows(), table.layout, roles, "."))
        assert list_rows(read_mixed_text(table, roles)) == expected, mutated
        n_valid += expected is not None
    assert 50 < n_valid < 450


@pytest.mark.parametrize("extension", [".npy", ".npz", ".fvecs", ".safetensors"])
def test_import_files_handles_corrupt_arrays(tmp_path, rng, extension):
    path = tmp_path / f"a{extension}"
    ARRAY_WRITERS[extension](path, {"d": np.ones((9, 4), np.float32)})
    check_mutations_import_or_fail(path, path.read_bytes(), rng)


def test_parsers_handle_corrupt_annotation_and_split_files(tmp_path, rng):
    stored_clips = ClipTable.from_infos([ClipInfo("a.mp4"), ClipInfo("b.mp4")])
    n_parsed_clips = 0
    for mutated in generate_mutations(b'video,label,split\na.mp4,"x;y",train\nb.mp4,y,test\n', rng, 600):
        (tmp_path / "a.csv").write_bytes(mutated)
        with suppress(dhbow.InputError):
            n_parsed_clips += len(Annotations(tmp_path / "a.csv").apply(stored_clips, []).stored_infos)
    (tmp_path / "train").mkdir()
    for protocol, name, content in [
        ("hmdb51", "a_test_split1.txt", b"#a.avi 1 \n"),
        ("ucf101", "trainlist01.txt", b"A/v_A_g01_c01.avi 1\r\n"),
        ("kth", "00sequences.txt", b"Test: person02\nperson01_boxing_d1 frames 1-9\n"),
        ("olympic", "train/a.txt", b"a_01_02\n"),
        ("hollywood2", "Eat_test.txt", b"a  -1\n"),
    ]:
        for mutated in generate_mutations(content * 2, rng, 150):
            (tmp_path / name).write_bytes(mutated)
            with suppress(dhbow.InputError):
                n_parsed_clips += len(DATASETS[protocol].read(tmp_path / name).labels)
    assert n_parsed_clips > 100
