"""The columns and clips of text tables and workbooks."""

import re

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import dhbow
from dhbow import ImportingError, InputError
from dhbow.ingest.formats import cell_batches
from dhbow.ingest.tables import text_blocks
from tests.support.commands import run_command
from tests.support.descriptor_files import make_colmap_text, write_file, write_workbook

ROWS = [[0.5, 0.25, 0.125], [1.5, -2.5, 3.5]]

TABLE_WRITERS = {
    ".csv": lambda frame, path: frame.to_csv(path, index=False),
    ".tsv": lambda frame, path: frame.to_csv(path, sep="\t", decimal=",", quoting=1),
    ".csv.gz": lambda frame, path: frame.to_csv(path, sep=";", decimal=",", index=False),
    ".xlsx": lambda frame, path: frame.to_excel(path, index=False),
    ".parquet": lambda frame, path: frame.to_parquet(path),
}


def write_frame(path, columns):
    TABLE_WRITERS["".join(path.suffixes)](pd.DataFrame(columns), path)
    return path


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ('"V1"\t"V2"\t"V3"\n"1"\t0.5\t0.25\t0.125\n"2"\t1.5\t-2.5\t3.5\n', "V1 V2 V3"),
        ('"a" "b" "c"\n"first row" 0.5 0.25 0.125\n"x" 1.5 -2.5 3.5\n', "a b c"),
        ("a b c\n7 0.5 0.25 0.125\n3 1.5 -2.5 3.5\n", "a b c"),
        ('"";"a";"b";"c"\n"1";0,5;0,25;0,125\n"2";1,5;-2,5;3,5\n', "a b c"),
        ("# a,b,c\n0.5,0.25,0.125\n#1,2,3\n#### note\n1.5,-2.5,3.5\n", "a b c"),
        ("Subject,Bob\nAge,25\na,b,c\n0.5,0.25,0.125\n1.5,-2.5,3.5\n", "a b c"),
        (",,a,b,c\nu,v,0.5,0.25,0.125\n# note\nu,w,1.5,-2.5,3.5\n", "a b c"),
        (",1,2,3\n1,0.5,0.25,0.125\n2,1.5,-2.5,3.5\n", "1 2 3"),
        ("a|b|c\n0.5|0.25|0.125\n1.5|-2.5|3.5\n", "a b c"),
        ("hog,hog,hog\n0.5,0.25,0.125\n1.5,-2.5,3.5\n", None),
        ("Exported on 3 May, 2024\n0.5,0.25,0.125\n1.5,-2.5,3.5\n", None),
    ],
)
def test_numeric_table_finds_the_header_and_row_names(tmp_path, import_clips, text, names):
    clips = import_clips(write_file(tmp_path / "a.csv", text))
    assert clips[0].tolist() == ROWS
    assert clips.schema.column_names == (names and tuple(names.split()))


def test_numeric_table_joins_a_header_of_several_lines(tmp_path, import_clips):
    for header in ('"a\nm","b\nm","c\ns"', "a m,b m,c s\nm,m,s"):
        clips = import_clips(write_file(tmp_path / "a.csv", f"{header}\n0.5,0.25,0.125\n"))
        assert clips.schema.column_names == ("a m", "b m", "c s")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2,414\t17\n850\t1,951\n", "Line 1 has '2,414', whose separator could"),
        ("2.414\t17\n850\t1.951\n", "Line 1 has '2.414', whose separator could"),
        ("2\xa0414\t1\xa0700\n1\xa0850\t1\xa0951\n", "no row of numbers"),
        ("a,b\n1.5,\u22122\n2.5,\u22123\n", "Line 2 has '\u22122' in column 2"),
        (",a,b\nu,1.5,2.25\nv,2.5,0.5\nTotal,4,2.75\n", "Line 4 starts with 'Total'"),
    ],
)
def test_numeric_table_rejects_what_it_could_misread(tmp_path, import_clips, text, message):
    with pytest.raises(ImportingError, match=message):
        import_clips(write_file(tmp_path / "a.csv", text))


def test_long_table_merges_variants_of_a_name(tmp_path, import_clips):
    path = write_file(tmp_path / "a.csv", "video,a\ncaf\xe9 1,0.5\ncafe\u0301\xa01,1.5\n")
    assert import_clips(path, clip_column="video").names.tolist() == ["caf\xe9 1"]


def test_header_option_resolves_a_numeric_first_row(tmp_path, import_clips):
    path = write_file(tmp_path / "a.csv", "400,410,420,430\n0.5,0.25,1.5,0.75\n")
    assert "--header or --no-header" in run_command("import", path, tmp_path / "store", status=1).output
    assert import_clips(path, header=True)[0].tolist() == [[0.5, 0.25, 1.5, 0.75]]
    assert import_clips(path, header=False).sizes.tolist() == [2]


@pytest.mark.parametrize("error", ["#N/A", "#DIV/0!", "#NAME?", "#WERT!", "Err:502", "####", "NA"])
def test_numeric_table_reports_the_line_of_an_error_cell(tmp_path, import_clips, error):
    for lines, line_number in [
        (["a,b,c", "1.5,2,3", f"{error},2,3"], 3),
        (["a,b,c", f"{error},2,3", "1.5,2,3"], 2),
        ([f"{error},2,3", "1.5,2,3"], 1),
        ([f"{error},{error},{error}", "1.5,2,3"], 1),
        (["a,b,c", f"{error},{error},{error}"], 2),
        ([",a,b", "u,1.5,2", f"v,{error},3"], 3),
    ]:
        with pytest.raises(ImportingError, match=re.escape(f"Line {line_number} has '{error}' in column")):
            import_clips(write_file(tmp_path / "a.csv", "\n".join(lines)))


@pytest.mark.parametrize("extension", TABLE_WRITERS)
def test_long_table_is_divided_into_clips(tmp_path, import_clips, rng, extension, monkeypatch):
    monkeypatch.setattr(text_blocks, "_BLOCK_BYTES", 16)
    monkeypatch.setattr(cell_batches, "BATCH_VALUES", 16)
    sizes = [3, 1, 7]
    rows = rng.integers(-999, 999, (11, 2)) / 16
    columns = {
        "video": np.repeat(["#20_wave.avi", "007", "b, c"], sizes),
        "person": np.repeat(["p1", "p1", "p2"], sizes),
        "subset": np.repeat(["train", "test", "train"], sizes),
        "f0": rows[:, 0],
        "f1": rows[:, 1],
        "x": 16,
        "y": 4,
        "action": np.repeat(["run", None, "sit"], sizes),
    }
    path = write_frame(tmp_path / f"table{extension}", columns)
    options = {"clip_column": "video", "label_column": "action", "group_column": "person", "split_column": "subset"}
    clips = import_clips(path, positions="x,y", extent=(32, 16), **options)
    assert [info[:4] for info in clips.infos] == [
        ("#20_wave.avi", ("run",), "p1", "train"),
        ("007", (), "p1", "test"),
        ("b, c", ("sit",), "p2", "train"),
    ]
    assert clips.sizes.tolist() == sizes
    np.testing.assert_array_equal(clips.get_rows().read(), rows)
    assert clips.positions(1).tolist() == [[0.5, 0.25, 0]]


@pytest.mark.parametrize(
    ("rows_text", "message"),
    [
        ("a,u,1.5\nb,u,2\n\na,u,3", "it starts in line 2, and again in line 5"),
        ("a,u,1.5\na,v,2", "it is 'u' in line 2, but 'v' in line 3"),
        ("a,u,1.5\n,u,2", "Line 3 has no clip identifier"),
        ("a,u,1.5\nb,#REF!,2", "Line 3 has the spreadsheet error '#REF!' as its label"),
        ("a,u,1.5\nb,u", "Line 3 has 2 values"),
        ("a,u,\nb,u,1.5", "Line 2 is below the header, but has no numbers"),
    ],
)
def test_long_table_errors_name_the_line(tmp_path, import_clips, rows_text, message):
    path = write_file(tmp_path / "a.csv", f"video,action,hue\n{rows_text}\n")
    with pytest.raises(ImportingError, match=re.escape(message)):
        import_clips(path, clip_column="video", label_column="action")


@pytest.mark.parametrize("name", ["activity", "clip_id", "Time (s)", "startFrame", "Unnamed: 0", "SubjectID", "T"])
def test_numeric_table_asks_about_a_column_named_like_metadata(tmp_path, import_clips, name):
    path = write_file(tmp_path / "a.csv", f"{name},hue,size\n0.5,0.25,0.125\n")
    with pytest.raises(InputError, match=re.escape(f"{name!r} is named like metadata") + ".*`descriptors='1:3'`"):
        import_clips(path)
    assert import_clips(path, descriptors=":").width == 3


METADATA_VALUES = {
    "counts the rows": np.arange(1, 41),
    "increases in equal steps": np.round(np.arange(40) / 30, 3),
    "has one integer throughout": np.zeros(40),
    "never decreases": np.arange(40) ** 2 // 30,
    "has a few distinct integers": np.arange(40) * 7 % 3,
}


@pytest.mark.parametrize("header", ["", "a,b,c,d", "f0,f1,f2,f3"])
@pytest.mark.parametrize("reason", METADATA_VALUES)
def test_numeric_table_asks_about_a_column_with_the_values_of_metadata(tmp_path, import_clips, rng, header, reason):
    rows = np.column_stack([rng.random((40, 3)), METADATA_VALUES[reason]])
    np.savetxt(tmp_path / "a.csv", rows, delimiter=",", header=header, comments="")
    with pytest.raises(InputError, match=rf"a\.csv: .*{reason}.*`descriptors='0:3'`.*`descriptors='0:4'`"):
        import_clips(tmp_path)
    assert import_clips(tmp_path, descriptors="0:3").width == 3


def test_numeric_table_asks_about_a_class_in_files_of_one_row(tmp_path, import_clips, rng):
    for index in range(16):
        write_file(tmp_path / f"{index}.csv", f"hue,speed,kind\n{rng.random()},{rng.random()},{index % 2}\n")
    with pytest.raises(InputError, match="'kind' has a few distinct integers"):
        import_clips(tmp_path)


def test_typed_tables_ask_about_a_column_with_the_values_of_metadata(tmp_path, import_clips, rng):
    frame = pd.DataFrame(np.column_stack([rng.random((6, 2)), [0, 0, 0, 1, 1, 1]])).add_prefix("f")
    frame["clip_id"] = list("aaabbb")
    frame.to_parquet(tmp_path / "a.parquet")
    with pytest.raises(InputError, match="'f2' has one integer throughout a clip"):
        import_clips(tmp_path, clip_column="clip_id")
    with pytest.raises(InputError, match="'f2' has one integer throughout a clip"):
        dhbow.Collection.from_dataframe(frame)


def test_numeric_table_accepts_ordinary_descriptors(tmp_path, import_clips, rng):
    rectified_rows = np.maximum(rng.normal(size=(60, 32)), 0) * (rng.random(32) < 0.8)
    measurements = np.column_stack([rng.random((60, 2)), rng.integers(10, 5000, 60)])
    for index, (rows, header) in enumerate(
        [
            (rng.integers(0, 256, (60, 128)), ""),
            (rng.integers(0, 2, (60, 32)), ""),
            (rectified_rows, ""),
            (measurements, "hue,speed,area"),
        ]
    ):
        path = tmp_path / f"{index}.csv"
        np.savetxt(path, rows, "%.9g", ",", header=header, comments="")
        np.testing.assert_allclose(import_clips(path)[0], rows, rtol=1e-6)


def test_columns_are_matched_by_name_across_files_and_appends(tmp_path):
    store = tmp_path / "store"
    write_file(tmp_path / "in/a.csv", "hue,speed,area\n1.5,2.5,3.5\n")
    write_file(tmp_path / "in/b.csv", "Area,Hue,Speed\n3.5,1.5,2.5\n")
    dhbow.import_files(tmp_path / "in", store)
    write_frame(tmp_path / "c.xlsx", {"speed": [5.5], "area": [6.5], "hue": [4.5]})
    clips = dhbow.import_files(tmp_path / "c.xlsx", store, append=True)
    assert clips.get_rows().read().tolist() == [[1.5, 2.5, 3.5], [1.5, 2.5, 3.5], [4.5, 5.5, 6.5]]
    assert dhbow.open_collection(store).schema.column_names == ("hue", "speed", "area")

    with pytest.raises(ImportingError, match="include 'mass' and lack 'area', unlike those of the store"):
        dhbow.import_files(write_file(tmp_path / "d.csv", "hue,speed,mass\n1.5,2,3\n"), store, append=True)
    frame = pd.DataFrame({"clip_id": ["e"], "area": 1.5, "hue": 2.5, "speed": 3.5}).astype({"hue": "float32"})
    frame = frame.astype(dict.fromkeys(["area", "speed"], "float32"))
    with pytest.raises(InputError, match=r"in another order.*'hue', 'speed', 'area'"):
        dhbow.Collection.from_dataframe(frame, descriptors="1:").save(store, append=True)


def test_generated_column_names_are_matched_by_number(tmp_path, import_clips):
    write_file(tmp_path / "a.csv", "0,1,2\n1.5,2.5,3.5\n")
    write_file(tmp_path / "b.csv", "V3,V1,V2\n3.5,1.5,2.5\n")
    assert import_clips(tmp_path).get_rows().read().tolist() == [[1.5, 2.5, 3.5]] * 2
    assert import_clips(tmp_path / "a.csv", descriptors="2,0")[0].tolist() == [[3.5, 1.5]]


def test_workbook_asks_which_sheet_to_read(tmp_path, import_clips):
    sheets = {"Notes": [["Exported by a script"]], "Data": [["Title"], [], ["a", "b", "c"], *ROWS], "Empty": []}
    assert import_clips(write_workbook(tmp_path / "a.xlsx", sheets))[0].tolist() == ROWS
    write_file(tmp_path / "~$a.xlsx", "a lock file")
    write_workbook(tmp_path / "a.xlsx", sheets | {"Other": [[1.5, 2], ["#DIV/0!", 3]]})
    with pytest.raises(ImportingError, match=r"sheets 'Data', 'Other'.*`worksheet`"):
        import_clips(tmp_path)
    assert import_clips(tmp_path, worksheet="Data")[0].tolist() == ROWS
    with pytest.raises(ImportingError, match="Line 2 has '#DIV/0!' in column 1"):
        import_clips(tmp_path, worksheet="Other")


def test_colmap_file_has_descriptors_and_positions(tmp_path, import_clips, rng):
    descriptors = rng.integers(0, 256, (2, 128))
    text = make_colmap_text([[10, 20], [40, 5]], descriptors)
    for name in ("a.png.txt", "b.png.txt"):
        write_file(tmp_path / name, text)
    write_file(tmp_path / "c.png.txt", "0 128\n")
    Image.new("L", (80, 40)).save(tmp_path / "a.png")
    clips = import_clips(tmp_path)
    assert dict(zip(clips.names, clips.sizes, strict=True)) == {"a.png": 2, "b.png": 2, "c.png": 0}
    np.testing.assert_array_equal(clips[0], descriptors)
    assert clips.positions(0).tolist() == [[0.125, 0.5, 0], [0.5, 0.125, 0]]
    assert clips.positions(1).tolist() == [[0.25, 1, 0], [1, 0.25, 0]]
    assert import_clips(tmp_path, extent=(160, 80)).positions(1).tolist() == [[0.0625, 0.25, 0], [0.25, 0.0625, 0]]
    with pytest.raises(ImportingError, match="has 2 features, but its first line states 3"):
        import_clips(write_file(tmp_path / "d.png.txt", "3" + text[1:]))
