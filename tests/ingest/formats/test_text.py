import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dhbow
from dhbow import ImportingError
from dhbow.ingest import limits
from dhbow.ingest.formats import text_table
from dhbow.ingest.tables import text_blocks
from dhbow.kernels.io.float_parser import PADDING_BYTES, read_decimals
from tests.support.descriptor_files import (
    STIP1_HEADER,
    STIP2_HEADER,
    TABLE_ROWS,
    TABLE_TEXT,
    TRAJECTORIES_TEXT,
    format_rows,
    make_stip1_text,
    make_stip2_text,
    write_file,
)


def add_quotes(text):
    return "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in text.split("\n"))


# Each converts comma-separated text.
DIALECTS = {
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "classic mac": lambda text: text.replace("\n", "\r"),
    "empty rows": lambda text: "\n" + text.replace("\n", "\n,,\n\n"),
    "title": lambda text: "Run 5,,\n\n" + text,
    "uppercase exponent": lambda text: text.replace("e-", "E-"),
    "decimal comma": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", "  ").replace("\n", " \n "),
    "quoted": add_quotes,
}


def parse_with_kernel(line, n_columns):
    """Return the row that the kernel reads from `line`, or no rows if it rejects the line."""
    rows = np.zeros((1, n_columns), np.float32)
    content = np.frombuffer(f"{line}\n".encode() + bytes(PADDING_BYTES), np.uint8)
    _, n_rows, _ = read_decimals(content, 0, len(content) - PADDING_BYTES, (ord(","), ord(".")), rows)
    return rows[:n_rows]


@given(
    st.lists(st.floats(-(2.0**100), 2.0**100, width=32), min_size=1, max_size=9),
    st.sampled_from(["g", ".7f", ".18e", ".9G", ".0f"]),
)
def test_float_parser_matches_python(values, format_spec):
    cells = [format(value, format_spec) for value in values]
    expected = np.array(list(map(float, cells)), np.float32)
    assert parse_with_kernel(",".join(cells), len(cells)).tobytes() == expected.tobytes()


def test_float_parser_accepts_only_valid_python_floats(rng):
    n_accepted = 0
    for _ in range(20_000):
        cell = "".join(rng.choice(list("0123456789..--+eE /:é"), rng.integers(1, 7)))
        for (value,) in parse_with_kernel(cell, 1):
            n_accepted += 1
            assert value == np.float32(float(cell)), cell
    assert n_accepted > 2000


def test_stip_file_reads_real_version_1_output(real_data, import_clips):
    directory = real_data / "descriptors/stip-1.0"
    clips = import_clips(directory)
    assert clips.names.tolist() == ["holy", "walk-complex", "walk-simple", "wave1"]
    assert clips.sizes[0] == 0
    for index in (1, 2, 3):
        table = np.loadtxt(directory / f"{clips.names[index]}.txt", np.float32)
        np.testing.assert_array_equal(clips[index], table[:, 7:])
        extent = (*clips.frame_sizes[index], table[:, 3].max())
        np.testing.assert_allclose(clips.positions(index) * extent + 1, table[:, 1:4], atol=1e-4)


def test_stip_file_reads_real_version_2_output(real_data, import_clips):
    directory = real_data / "descriptors/stip-2.0"
    clips = import_clips(directory)
    table = np.loadtxt(directory / "walk-samples-stip.txt", np.float32)
    assert clips.names.tolist() == ["walk-simple", "walk-complex"]
    assert clips.sizes[0] == 218
    np.testing.assert_array_equal(clips.get_rows().read(), table[:, 9:])
    np.testing.assert_array_equal(clips.get_rows("positions").read(), table[:, [2, 1, 3]])

    version_1_position = import_clips(real_data / "descriptors/stip-1.0/walk-simple.txt").positions(0)[0]
    np.testing.assert_allclose(clips.positions(0)[0], version_1_position, atol=0.005)
    np.testing.assert_allclose(clips.positions(0)[0, :2], version_1_position[:2], atol=1e-6)


def test_dense_trajectories_file_reads_real_output(real_data, import_clips):
    directory = real_data / "descriptors/idt"
    clips = import_clips(directory)
    table = np.loadtxt(directory / "person01_boxing_d1.gz", np.float32)
    assert clips.sizes.tolist() == [0, 2001]
    assert clips.channels["mbhy"] == (300, 396)
    np.testing.assert_array_equal(clips[1], table[:, 40:])
    np.testing.assert_array_equal(clips.positions(1), table[:, 7:10])
    assert import_clips(directory / "empty.gz").sizes.tolist() == [0]


def test_import_files_reads_the_unpacked_hmdb51_archive(tmp_path, import_clips):
    clip_name = "wave/#20_Rhythm_wave_u_nm_np1_fr_goo_0.avi"
    write_file(tmp_path / f"hmdb51_org_stips/{clip_name}.txt", make_stip1_text())
    write_file(tmp_path / "hmdb51_org_stips/README.txt", "About these files")
    for source in (tmp_path, tmp_path / "hmdb51_org_stips"):
        clips = import_clips(source)
        assert clips.names.tolist() == [clip_name]
        assert clips.labels.tolist() == ["wave"]
        np.testing.assert_allclose(clips.positions(0)[1:], [[0.1, 0.1, 0.2], [0.5, 0.5, 0.9]])


def test_import_files_reads_the_unpacked_ucf101_archives(tmp_path, import_clips):
    directories = [tmp_path / "UCF101_STIP_Part1", tmp_path / "UCF101_STIP_Part2"]
    text = make_stip2_text("v_HandStandPushups_g01_c01", "v_HandStandPushups_g09_c02.avi")
    write_file(directories[0] / "HandstandPushups.txt", text)
    write_file(directories[1] / "YoYo.txt", make_stip2_text("v_YoYo_g25_c01"))
    for source in (tmp_path, directories):
        clips = import_clips(source)
        assert [(info.name, info.labels, info.group) for info in clips.infos] == [
            ("HandstandPushups/v_HandStandPushups_g01_c01.avi", ("HandstandPushups",), "g01"),
            ("HandstandPushups/v_HandStandPushups_g09_c02.avi", ("HandstandPushups",), "g09"),
            ("YoYo/v_YoYo_g25_c01.avi", ("YoYo",), "g25"),
        ]
        assert clips.sizes.tolist() == [0, 1, 0]


def test_append_accepts_files_that_name_their_clips(tmp_path):
    directory = tmp_path / "in"
    store = tmp_path / "store"
    write_file(directory / "run/one.txt", make_stip2_text("#a", "=b é"))
    clips = dhbow.import_files(directory, store)
    assert clips.names.tolist() == ["run/#a", "run/=b é"]
    assert clips.labels.tolist() == ["run", "run"]

    write_file(directory / "run/two.txt", make_stip2_text("#a", "c"))
    assert dhbow.import_files(directory, store, append=True).names.tolist() == ["run/#a", "run/=b é", "run/c"]

    write_file(directory / "run/three.txt", make_stip2_text("c"))
    with pytest.raises(dhbow.InputError, match="Two different clips are named 'run/c'"):
        dhbow.import_files(directory, store, append=True)
    assert len(dhbow.open_collection(store)) == 3


@pytest.mark.parametrize("block_bytes", [5, 2**20])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_numeric_table_reads_each_dialect(tmp_path, import_clips, monkeypatch, dialect, block_bytes):
    monkeypatch.setattr(text_blocks, "_BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(text_table, "BATCH_VALUES", 6)
    convert = DIALECTS[dialect]
    for text in (TABLE_TEXT, TABLE_TEXT.strip(), f"a,b,c\n{TABLE_TEXT}"):
        clips = import_clips(write_file(tmp_path / "a.CSV", convert(text)))
        np.testing.assert_array_equal(clips[0], TABLE_ROWS)

    ragged_text = convert(TABLE_TEXT + "7,8\n" + TABLE_TEXT)
    line_number = next(number for number, line in enumerate(ragged_text.splitlines(), 1) if "7" in line)
    with pytest.raises(ImportingError, match=f"a.CSV: Line {line_number} has 2 values"):
        import_clips(write_file(tmp_path / "a.CSV", ragged_text))


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    "text", [make_stip1_text(), make_stip2_text("a", "b", "c"), TRAJECTORIES_TEXT], ids=["1.0", "2.0", "trajectories"]
)
def test_stip_and_trajectories_read_each_dialect(tmp_path, import_clips, text, dialect):
    expected = import_clips(write_file(tmp_path / "a.txt", text))
    csv_lines = [line if line.startswith("#") else ",".join(line.split()) for line in text.splitlines()]
    converted_text = DIALECTS[dialect]("\n".join(csv_lines) + "\n").replace("format-1,0", "format-1.0")
    for name in ("a.csv", "a.txt.gz"):
        clips = import_clips(write_file(tmp_path / name, converted_text))
        assert clips.infos[0][:4] == expected.infos[0][:4]
        assert clips.hashes == expected.hashes
        assert clips.origin == expected.origin


def test_numeric_table_skips_the_header_and_index_of_pandas(tmp_path, import_clips):
    path = tmp_path / "a.csv"
    for frame in (pd.DataFrame(TABLE_ROWS), pd.DataFrame(TABLE_ROWS, list("pqr"), list("abc"))):
        frame.to_csv(path)
        np.testing.assert_array_equal(import_clips(path)[0], TABLE_ROWS)
    for rows in (TABLE_ROWS, TABLE_ROWS[:, :2], np.tile(TABLE_ROWS, 2)):
        pd.DataFrame(rows).to_csv(path, index=False)
        np.testing.assert_array_equal(import_clips(path)[0], rows)


def test_numeric_table_selects_columns(tmp_path, import_clips):
    rows_text = "".join(f"32,12,corner,{line}\n" for line in TABLE_TEXT.split())
    path = write_file(tmp_path / "a.csv", f"X,Y,kind,a,b,c\n{rows_text}")
    for options in ({"positions": "x,y", "descriptors": "3:"}, {"positions": "0:2", "descriptors": "a, 4,c"}):
        clips = import_clips(path, extent=(64, 48), **options)
        np.testing.assert_array_equal(clips[0], TABLE_ROWS)
        assert clips.positions(0).tolist() == [[0.5, 0.25, 0]] * 3
    for options, message in [
        ({}, "'X' is named like metadata, 'Y' is named like metadata, 'kind' holds text"),
        ({"positions": "x,y"}, "'kind' holds text.*`descriptors='3:6'`"),
        ({"positions": "x,y", "descriptors": "3:"}, "range from 12 to 32.* `extent`"),
        ({"descriptors": "3:9"}, "'3:9' in `descriptors` matches no column. The table's 6 columns"),
    ]:
        with pytest.raises(ImportingError, match=message):
            import_clips(path, **options)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", make_stip1_text()[:-200], "Line 6 has 120 values, but line 4 has 169"),
        ("a.txt", make_stip1_text(0.125)[:-4], "Line 6 has no line terminator"),
        ("a.txt", make_stip1_text()[: len(STIP1_HEADER) + 100], "Line 4 has 27 values, but STIP 1.0"),
        ("a.txt", make_stip1_text() * 2, "Line 7 starts a second video"),
        ("a.txt", make_stip1_text().replace("frame-w", ""), "lacks frame-width"),
        ("a.txt", make_stip1_text("-1.#IND"), "Line 4|expected a row of numbers"),
        ("a.txt", format_rows([], 1, 433), "433 columns .* 169 .* 171 .* 436"),
        ("a.csv", format_rows([], 2, 436), "436 columns of dense trajectories, but not"),
        ("a.csv", "0,1,2\n3,4,5\n", "Line 1 could be column names or a row"),
        ("a.csv", "1,2,x\n1,2,3\n", "Line 1 has 'x' in column 3"),
        ("a.csv", "1,2,3\n1,,3\n", "Line 2 has '' in column 2"),
        ("a.csv", "1,2\nnan,3\n", "Line 2 has 'nan'"),
        ("a.csv", "1,2\n1e50,3\n", "Line 2 has '1e50'"),
        ("a.csv", "1.5;2\n1,234;3\n", "Line 2 has '1,234'"),
        ("a.csv", "a,b,c\n1,2\n1,2\n", "Line 2 has 2 values, but the header has 3"),
        ("a.csv", TABLE_TEXT.encode("utf-16"), "Line 1 is not UTF-8"),
        ("a.csv", "file,label\na,b\nc,d\n", "no row of numbers"),
        ("a.csv", "1," * 70_000, "the limit is 65536"),
        ("a.csv", "1" * 2**23, "a line that exceeds the limit of 4 MB"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_import_files_reports_invalid_text_with_its_path(tmp_path, import_clips, name, content, message):
    with pytest.raises(ImportingError, match=f"{name}: .*({message})"):
        import_clips(write_file(tmp_path / name, content))


@pytest.mark.parametrize(
    ("name", "text"), [("a.txt", STIP1_HEADER), ("a.gz", STIP2_HEADER), ("a.csv", "a,b,c\r\n"), ("b.txt", "")]
)
def test_import_files_reads_text_without_rows_as_an_empty_clip(tmp_path, import_clips, name, text):
    assert import_clips(write_file(tmp_path / name, text)).sizes.tolist() == [0]


def test_import_files_rejects_oversized_and_truncated_gzip_files(tmp_path, import_clips, monkeypatch):
    path = write_file(tmp_path / "a.gz", TRAJECTORIES_TEXT * 2000)
    with monkeypatch.context() as patch:
        patch.setattr(limits, "_DECOMPRESSION_ALLOWANCE_BYTES", 0)
        with pytest.raises(ImportingError, match="decompresses to"):
            import_clips(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ImportingError, match=r"a\.gz: .*ended before"):
        import_clips(path)


def test_import_files_stores_only_the_files_with_the_predominant_schema(tmp_path, import_clips):
    write_file(tmp_path / "a.txt", make_stip2_text("x", "y"))
    write_file(tmp_path / "b.txt", make_stip1_text())
    write_file(tmp_path / "c.txt", make_stip1_text()[:-300])
    write_file(tmp_path / "d.txt", make_stip1_text(1))
    message = r"2 of the files.*\n.*a.txt: The file's descriptors have 162 .*\"2.0\""
    with pytest.raises(ImportingError, match=message) as raised:
        import_clips(tmp_path)
    assert raised.value.clips.names.tolist() == ["b", "d"]
    assert (raised.value.clips[1] == 1).all()


def test_text_table_memory_is_independent_of_file_size(tmp_path, import_clips):
    peak_bytes = []
    for n_repeats in (1, 3000, 12_000):
        path = write_file(tmp_path / "a.txt", TRAJECTORIES_TEXT * n_repeats)
        tracemalloc.start()
        import_clips(path)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[2] < 1.2 * peak_bytes[1]
