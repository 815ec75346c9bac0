import re
import tracemalloc

import numpy as np
import pytest

from pointnet_tf.errors import UserError
from pointnet_tf.io.read import read_table_summary
from pointnet_tf.io.tables import read_table
from tests.io.helpers import PLY_HEADER, RGB, ROWS, XYZ, stack_fields, write_and_read

CSV = ROWS.replace(" ", ",")
TSV = ROWS.replace(" ", "\t")
TEXTS = {
    "commas.CSV": ROWS.replace(" ", ", "),
    "tabs.txt": TSV.replace("\n", "\t\r\n"),
    "aligned_tabs.txt": "x\ty\tz\tr\tg\tb\n" + ROWS.replace(" ", "\t\t"),
    "tab_and_spaces.txt": re.sub(r"(?m)^(\S+ \S+ \S+) ", r"\1\t", ROWS),
    "bars.txt": ROWS.replace(" ", "|"),
    "german.csv": "Messung vom 3. Mai\n\nX;Y;Z;R;G;B\n" + ROWS.replace(" ", ";").replace(".", ",") + ";;;;;\n;;;;;\n",
    "german_thousands.csv": ROWS.replace(" ", ";").replace(".", ",").replace("1000", "1.000"),
    "spaced_thousands.tsv": TSV.replace(".", ",").replace("1000", "1\u00a0000"),
    "thousands.tsv": TSV.replace("1000", "1,000"),
    "quoted_thousands.csv": CSV.replace("1000.75", '"1,000.75"'),
    "decimal_commas.xyz": ROWS.replace(".", ","),
    "quoted.csv": '\ufeff"x (m)","y (m)","z (m)","Red","Green","Blue"\n' + re.sub(r"([^,\n]+)", r'"\1"', CSV),
    "counted.xyz": "3\n" + ROWS.rstrip(),
    "cloudcompare.asc": "//X Y Z R G B\n3\n" + ROWS,
    "comments.txt": "# scan 1 of 2\n" + ROWS.replace("12\n", "12\n\n# more\n"),
    "unused_rows.csv": CSV + ",,,,,\n" * 2,
    "empty_first_column.csv": re.sub(r"(?m)^(?=.)", ",", "x,y,z,r,g,b\n" + CSV),
    "repeated_header.csv": "x,y,z,r,g,b\n" + CSV.replace("12\n", "12\nx,y,z,r,g,b\n"),
    "remarks.csv": CSV.replace("\n", ",a; b | c\n"),
    "many_strings.csv": "x,y,z,r,g,b,a,c,d,e,f,h,j\n" + CSV.replace("\n", ",word" * 7 + "\n"),
    "paraview.csv": '"R","G","B","Points:0","Points:1","Points:2"\n'
    + "255,0,12,1.5,-2.25,3\n3,200,40,0.125,5,-6\n9,9,9,7,8.5,1000.75",
    "suffixed.txt": "X1 Y1 Z1 R G B\n" + ROWS,
    "unnamed_pandas.csv": "0,1,2,3,4,5\n" + CSV,
    "indexed_pandas.csv": ",0,1,2,3,4,5\n" + "".join(f"{index},{row}\n" for index, row in enumerate(CSV.split())),
    "r_row_names.txt": '"x" "y" "z" "r" "g" "b"\n' + re.sub(r"(?m)^(?=.)", '"7" ', ROWS),
    "blank_notes.csv": "x,y,z,r,g,b,note\n" + CSV.replace("\n", ",\n").replace("40,", "40,odd"),
    "mac.xyz": ROWS.replace("\n", "\r"),
    "pandas.csv": ",b,g,r,z,y,x\n"
    + "".join(f"{index},{','.join(row.split()[::-1])}\n" for index, row in enumerate(ROWS.splitlines())),
    "scanner.pts": "3\n" + re.sub(r"(?m)^(\S+ \S+ \S+)", r"\1 17", ROWS),
    "two_scans.pts": "1\n" + ROWS.replace("12\n", "12\n2\n"),
    "control.txt": ROWS.replace("3 200", "3\x10200").replace("1000.75", "1000.7\x105"),
    "ascii.PLY": (PLY_HEADER.format(3) + ROWS).replace("\n", "\r\n"),
    "points.obj": "# none\n" + re.sub(r"(?m)^(?=.)", "v ", ROWS),
}


@pytest.mark.parametrize("name", TEXTS)
def test_text_variants_give_the_same_cloud(tmp_path, name):
    cloud = write_and_read(tmp_path / name, TEXTS[name])
    np.testing.assert_array_equal(cloud.xyz, XYZ)
    np.testing.assert_array_equal(stack_fields(cloud), RGB)


INVALID_TEXTS = {
    "empty.xyz": ("", "is empty"),
    "prose.txt": ("Dear reader,\nno points here.\n", "no row of x, y and z"),
    "truncated.xyz": (ROWS[:-9], "line 3: expected 6 values, found 3"),
    "typo.xyz": (ROWS.replace("8.5", "8.s"), "line 3: '8.s' is not a number"),
    "typo_below_header.xyz": ("x y z r g b\n" + ROWS.replace("8.5", "8.s"), "line 4: '8.s' is not a number"),
    "first_typo.xyz": ("1.5 2.o 3\n1 2 3\n4 5 6\n", "line 1"),
    "first_typo_of_six.xyz": (ROWS.replace("-2.25", "-2.2s"), "line 1"),
    "excel.csv": ("1,2,3\n#DIV/0!,5,6\n7,8,9\n", "line 2: '#DIV/0!' is not a number"),
    "excel_first.csv": ("x,y,z\n#REF!,5,6\n1,2,3\n", "line 2"),
    "units.txt": ("1.5m 2.5 3.5 7\n2.5m 3.5 4.5 8\n", "column 1 contains text that is not a number"),
    "unknown.csv": ("id,a,b,c\n7,1,2,3\n", "has no x, y and z"),
    "flat.csv": ("x,y,class\n1,2,3\n", "no column z"),
    "short_header.csv": ("x,y,z\n1,2,3,4\n", "names 3 columns, but the rows have 4"),
    "duplicate.csv": ("x,y,z,a,A\n1,2,3,4,5\n", "names a column twice"),
    "two_heights.csv": ("x,y,elevation,altitude\n1,2,3,4\n", "elevation and altitude could each be z"),
    "count.pts": ("999999999999\n" + ROWS, "declares 999999999999 points"),
    "thousands.txt": ("x\ty\tz\n950\t990\t10\n1,050\t1,010\t12\n", "line 3: the comma in '1,050'"),
    "two_comma_roles.csv": ("1,5, 2,5, 3,5\n4,5, 5,5, 6,5\n", "also occur within numbers"),
    "mixed_marks.csv": ("1,5;2,5;3,5\n0.5;2,5;3,5\n", "line 2: '0.5' has another decimal mark"),
    "open_quote.csv": ('x,y,z,note\n1,2,3,"a\n4,5,6,b\n', "line 2: a quotation mark is not closed"),
    "utf16.txt": (ROWS.encode("utf-16"), "UTF-16"),
    "gbk.csv": ("x,y,z,label\n1,2,3,地面\n".encode("gbk"), "line 2: not UTF-8"),
    "really_ply.xyz": (PLY_HEADER.format(3) + ROWS, "give it that suffix"),
}


@pytest.mark.parametrize("name", INVALID_TEXTS)
def test_invalid_text_is_rejected_with_its_cause(tmp_path, name):
    content, message = INVALID_TEXTS[name]
    with pytest.raises(UserError, match=f"{name}.*{re.escape(message)}"):
        write_and_read(tmp_path / name, content)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (",x,y,z\n0,,,\n1,1.5,2,3\n2,,,\n", [False, True, False]),
        ('"","x","y","z"\n"1",NA,NA,NA\n"2",1.5,2,3\n', [False, True]),
        ("1,2,3\n4,,6\n#N/A,8,9\n", [True, False, False]),
        ("x,y,z\n,,\n1,2,3\n,,\n4,5,6\n,,\n7,8,9\n,,\n", [False, True, False, True, False, True, False]),
        ("x,y,z\n1,2,3\n,,\n4,5,6\n", [True, False, True]),
        ("x,y,z\n,,\n1,2,3\n4,5,6\n", [False, True, True]),
        (",,\n1,2,3\n4,5,6\n", [False, True, True]),
        ("1,2,3\n4,5,-3.4028235e38\n", [True, False]),
    ],
)
def test_rows_with_missing_coordinates_stay_in_order_as_invalid_points(tmp_path, content, expected):
    assert write_and_read(tmp_path / "a.csv", content).get_valid_mask().tolist() == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("x\ty\tz\tlabel\n1\t2\t3\tground\n4\t5\t6\tlow plant\n", ["ground", "low plant"]),
        ("x\ty\tz\tlabel\n1\t2\t3\tclass 1\n4\t5\t6\tclass 2\n", ["class 1", "class 2"]),
        ("x,y,z,label\n1,2,3,\n4,5,6,none\n7,8,9,NA\n", ["", "none", ""]),
        ('x,y,z,label\n1,2,3,"first\nsecond"\n4,5,6,5" pipe\n', ["first\nsecond", '5" pipe']),
        ("x,y,z,label\n" + "1,2,3,\n" * 20 + "4,5,6,roof\n", [""] * 20 + ["roof"]),
        ("x,y,z,label\n1,2,3,\n4,5,6,02\n", [np.nan, 2]),
    ],
)
def test_labels_keep_their_text_and_their_blanks(tmp_path, content, expected):
    np.testing.assert_equal(write_and_read(tmp_path / "a.txt", content).fields["label"].tolist(), expected)


def test_fields_keep_their_names_and_exact_values(tmp_path):
    content = "x,y,z,Reflectance,intensity,id,code,r\n1,2,3,4,5,7,12,1\n001,2,3,4,5,1700000000123456789,001,1\n"
    cloud = write_and_read(tmp_path / "a.csv", content)
    assert cloud.xyz[1].tolist() == [1, 2, 3]
    assert {name: values.tolist()[1] for name, values in cloud.fields.items()} == {
        "reflectance": 4,
        "intensity": 5,
        "id": 1700000000123456789,
        "code": "001",
        "r": 1,
    }


@pytest.mark.parametrize("irregular_line", ["", "   ", "# comment", "\x1a"])
def test_large_table_keeps_strings_aligned_with_numbers(tmp_path, irregular_line):
    rows = [f"{index}.5 2.123456 3.123456 word{index}" for index in range(45_000)]
    rows.insert(44_000, irregular_line)
    cloud = write_and_read(tmp_path / "a.txt", "\ufeffx y z name\n" + "\n".join(rows))
    np.testing.assert_array_equal(cloud.xyz[:, 0], np.arange(45_000) + 0.5)
    assert cloud.fields["name"].tolist() == [f"word{index}" for index in range(45_000)]


def test_one_long_cell_does_not_widen_every_row(tmp_path):
    content = "x,y,z,note\n1,2,3," + "x" * 5000 + "\n" + "1.5,2.5,3.5,ok\n" * 5000
    tracemalloc.start()
    cloud = write_and_read(tmp_path / "long.csv", content)
    peak_size = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(cloud.fields["note"][0]) == 5000
    assert peak_size < 10**7  # Fixed-width strings would take 100 MB.


def test_only_a_headerless_table_has_a_summary(tmp_path):
    (tmp_path / "named.csv").write_text("x,y,z,r,g,b\n" + CSV)
    (tmp_path / "unnamed.csv").write_text(CSV)
    assert read_table_summary(tmp_path / "named.csv") is None
    summary = read_table_summary(tmp_path / "unnamed.csv")
    assert summary.first_row == ROWS.splitlines()[0]
    assert summary.model_validate_json(summary.model_dump_json()) == summary


def test_read_table_reads_one_column_and_rejects_a_mixed_one(tmp_path):
    path = tmp_path / "a.seg"
    path.write_text("1\n2\n\n3\n")
    assert read_table(path, min_columns=1).values.tolist() == [[1], [2], [3]]
    path.write_text("1\n2\nx\n")
    with pytest.raises(UserError, match="line 3: 'x' is not a number"):
        read_table(path, min_columns=1)
