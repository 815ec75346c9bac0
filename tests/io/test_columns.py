import re

import numpy as np
import pytest

from pointnet_tf.errors import UserError
from pointnet_tf.io.columns import ColumnHints, infer_columns
from pointnet_tf.io.read import read_array, read_cloud, summarize_array
from tests.io.helpers import COLORS, NORMALS, stack_fields, write_and_read

XYZ = ("x", "y", "z")
NAMES = {
    "xyz": XYZ,
    "normals": NORMALS,
    "bytes": COLORS,
    "fractions": COLORS,
    "gray": COLORS,
    "intensity": ("intensity",),
    "wide_intensity": ("intensity",),
    "byte_intensity": ("intensity",),
    "label": ("label",),
}


def create_table(layout, row_count=300, seed=0):
    rng = np.random.default_rng(seed)
    normals = rng.normal(size=(row_count, 3))
    instances = np.arange(row_count) % 70
    blocks = {
        "xyz": rng.normal(size=(row_count, 3)),
        "normals": normals / np.linalg.norm(normals, axis=1, keepdims=True),
        "bytes": rng.integers(0, 256, (row_count, 3)),
        "fractions": rng.random((row_count, 3)),
        "gray": rng.integers(0, 200, (row_count, 1)) + rng.integers(0, 30, (row_count, 3)),
        "intensity": rng.uniform(-5, 5, row_count),
        "wide_intensity": rng.integers(500, 4000, row_count),
        "byte_intensity": rng.integers(16, 256, row_count),
        "label": instances % 2,
        "instance": instances % 10,
        "many_instances": instances,
        "row_number": np.delete(np.arange(row_count + 1), row_count // 2),
    }
    return np.column_stack([blocks[name] for name in layout.split()])


def infer(*tables, **options):
    return infer_columns([summarize_array("scan", table) for table in tables], **options)


@pytest.mark.parametrize("row_count", [5, 20, 300])
@pytest.mark.parametrize("needs_label", [False, True])
@pytest.mark.parametrize(
    "layout",
    [
        "xyz",
        "xyz normals",
        "xyz bytes",
        "xyz fractions",
        "xyz intensity",
        "xyz byte_intensity",
        "xyz normals bytes",
        "xyz bytes normals",
        "xyz intensity bytes",
        "xyz wide_intensity bytes",
        "xyz bytes wide_intensity",
        "xyz normals bytes intensity",
    ],
)
def test_unambiguous_layouts_need_no_flag(layout, needs_label, row_count):
    layout += " label" if needs_label else ""
    expected = tuple(name for block in layout.split() for name in NAMES[block])
    for seed in range(3):
        assert infer(create_table(layout, row_count, seed), needs_label=needs_label) == expected


@pytest.mark.parametrize(
    ("layout", "needs_label", "flag"),
    [
        ("xyz byte_intensity bytes", False, "x,y,z,intensity,red,green,blue"),
        ("xyz bytes byte_intensity", False, "x,y,z,red,green,blue,intensity"),
        ("xyz bytes label instance", True, "x,y,z,red,green,blue,label,skip"),
        ("xyz many_instances label", True, "x,y,z,skip,label"),
        ("xyz byte_intensity", True, "x,y,z,label"),
        ("xyz intensity", True, "x,y,z,label"),
        ("xyz bytes", True, "x,y,z,red,green,blue"),
        ("row_number xyz", False, "skip,x,y,z"),
        ("label xyz", False, "skip,x,y,z"),
    ],
)
def test_ambiguous_layouts_are_rejected_with_the_first_row_and_the_flag(layout, needs_label, flag):
    table = create_table(layout)
    with pytest.raises(UserError, match=f"--columns {flag}") as error_info:
        infer(table, needs_label=needs_label)
    assert str(table[0, 1]) in str(error_info.value)
    cloud = read_array("scan", table, ColumnHints(explicit=flag.split(",")))
    start = flag.split(",").index("x")
    np.testing.assert_array_equal(cloud.xyz, table[:, start : start + 3])


def test_one_gray_file_decides_for_the_colorful_ones():
    colorful = create_table("xyz byte_intensity bytes")
    columns = infer(colorful, create_table("xyz byte_intensity gray"), needs_label=False)
    assert columns == (*XYZ, "intensity", *COLORS)
    cloud = read_array("scan", colorful, ColumnHints(trained=columns))
    np.testing.assert_array_equal(stack_fields(cloud), colorful[:, 4:])


@pytest.mark.parametrize(("layout", "start"), [("xyz gray instance", 3), ("xyz instance gray", 4)])
def test_a_categorical_column_is_no_color_and_no_channel(layout, start):
    table = create_table(layout)
    cloud = read_array("scan", table)
    np.testing.assert_array_equal(stack_fields(cloud), table[:, start : start + 3])
    assert "intensity" not in cloud.fields


def test_labels_after_color_are_not_a_scanners_blue(tmp_path):
    table = create_table("xyz bytes label")
    np.savetxt(tmp_path / "a.pts", table)
    np.testing.assert_array_equal(stack_fields(read_cloud(tmp_path / "a.pts")), table[:, 3:6])


def test_an_instance_column_is_skipped_and_optional_later():
    table = create_table("xyz bytes label instance")
    columns = infer(table, needs_label=True, label_column=6)
    assert columns == (*XYZ, *COLORS, "label", "skip")
    assert list(read_array("scan", table, ColumnHints(trained=columns)).fields) == [*COLORS, "label", "skipped_column8"]
    assert list(read_array("scan", table[:, :6], ColumnHints(trained=columns)).fields) == list(COLORS)


def test_an_ambiguity_is_no_error_outside_the_models_channels():
    table = create_table("xyz normals byte_intensity bytes")
    cloud = read_array("scan", table, ColumnHints(channels=XYZ + NORMALS))
    np.testing.assert_array_equal(np.hstack([cloud.xyz, stack_fields(cloud, NORMALS)]), table[:, :6])
    with pytest.raises(UserError, match="--columns"):
        read_array("scan", table, ColumnHints(channels=XYZ + COLORS))
    with pytest.raises(UserError, match="ID or the x coordinate"):
        read_array("scan", create_table("row_number xyz"), ColumnHints(channels=XYZ))


def test_trained_columns_that_the_values_contradict_are_not_applied():
    assert list(read_array("a", create_table("xyz bytes"), ColumnHints(trained=XYZ + NORMALS)).fields) == list(COLORS)
    assert list(read_array("a", create_table("xyz normals"), ColumnHints(trained=XYZ + COLORS)).fields) == list(NORMALS)
    with pytest.raises(UserError, match="ID or the x coordinate"):
        read_array("a", create_table("row_number xyz"), ColumnHints(trained=(*XYZ, "label")))


def test_unnamed_channels_take_the_columns_in_order():
    table = create_table("xyz byte_intensity bytes")
    cloud = read_array("scan", table, ColumnHints(channels=(*XYZ, "channel3", "channel4", "channel5", "channel6")))
    np.testing.assert_array_equal(stack_fields(cloud, list(cloud.fields)), table[:, 3:])


@pytest.mark.parametrize("numbers", [range(1001, 1011), [*range(1, 5), *range(6, 13)]])
def test_a_survey_file_starts_with_the_point_number(tmp_path, numbers):
    cloud = write_and_read(tmp_path / "a.csv", "".join(f"{number},5000.5,5,6,oak tree\n" for number in numbers))
    assert cloud.xyz[3].tolist() == [5000.5, 5, 6]
    assert cloud.fields["skipped_column5"][0] == "oak tree"


def test_explicit_columns_override_a_header(tmp_path):
    content = "lat,lon,h,intensity,kind\n1,2,3,4,oak\n"
    cloud = write_and_read(tmp_path / "a.csv", content, explicit=("y", "X", "z", "skip", "label"))
    assert cloud.xyz.tolist() == [[2, 1, 3]]
    assert {name: values[0] for name, values in cloud.fields.items()} == {"label": "oak", "skipped_column4": 4}


@pytest.mark.parametrize(
    ("explicit", "message"),
    [
        ("x,y,z", "has 4 columns, but --columns names 3"),
        ("x,y,skip,skip", "must name x, y and z"),
        ("x,y,z,z", "repeat"),
    ],
)
def test_explicit_columns_must_fit(explicit, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read_array("scan", create_table("xyz label"), ColumnHints(explicit=explicit.split(",")))


def create_scan(*extra_ranges):
    rng = np.random.default_rng(0)
    ranges = [(0, 40), (0, 30), (0, 3), *extra_ranges]
    return np.column_stack([rng.uniform(low, high, 240) for low, high in ranges]).astype("<f4")


@pytest.mark.parametrize("extra_ranges", [[], [(0, 255), (0, 31)], [(0, 255)] * 3, [(0, 1)] + [(0, 255)] * 4])
def test_bin_of_another_width_is_rejected_until_its_columns_are_named(tmp_path, extra_ranges):
    scan = create_scan(*extra_ranges)
    columns = (*XYZ, *["skip"] * len(extra_ranges))
    with pytest.raises(UserError, match=f"--columns {','.join(columns)}$"):
        write_and_read(tmp_path / "a.bin", scan.tobytes())
    for hints in (ColumnHints(explicit=columns), ColumnHints(trained=columns)):
        np.testing.assert_array_equal(read_cloud(tmp_path / "a.bin", hints).xyz, scan[:, :3])


@pytest.mark.parametrize("trained", [None, XYZ, XYZ + COLORS, (*XYZ, "label")])
@pytest.mark.parametrize(("name", "extra_ranges"), [("a.bin", [(0, 1)]), ("a.pcd.bin", [(0, 255), (0, 31)])])
def test_kitti_and_nuscenes_scans_need_no_flag(tmp_path, name, extra_ranges, trained):
    scan = create_scan(*extra_ranges)
    cloud = write_and_read(tmp_path / name, scan.tobytes(), trained=trained)
    np.testing.assert_array_equal(np.column_stack([cloud.xyz, cloud.fields["intensity"]]), scan[:, :4])
    assert cloud.format_up_axis == "z"


@pytest.mark.parametrize("period", [2, 3, 4])
def test_kitti_scan_with_interleaved_lasers_is_read(tmp_path, period):
    scan = np.random.default_rng(0).uniform(-20, 20, (1200, 4)).astype("<f4")
    scan[:, 2] = np.arange(1200) % period * 3
    scan[:, 3] = np.arange(1200) % period / period
    np.testing.assert_array_equal(write_and_read(tmp_path / "a.bin", scan.tobytes()).xyz, scan[:, :3])


@pytest.mark.parametrize(("brightness", "channels"), [(255, None), (255, XYZ + COLORS), (90, XYZ + COLORS)])
@pytest.mark.parametrize("fractional_row_count", [1, 500])
def test_byte_colors_with_fractions_are_colors(tmp_path, brightness, channels, fractional_row_count):
    table = np.random.default_rng(0).uniform(0, [1, 1, 1, brightness, brightness, brightness], (500, 6))
    table[fractional_row_count:, 3:] = table[fractional_row_count:, 3:].round()
    np.save(tmp_path / "a.npy", table)
    cloud = read_cloud(tmp_path / "a.npy", ColumnHints(channels=channels))
    assert tuple(cloud.fields) == COLORS
    np.testing.assert_array_equal(cloud.fields["blue"], table[:, 5])


def test_leading_timestamp_is_not_taken_for_x(tmp_path):
    table = np.random.default_rng(0).uniform(0, 20, (50, 4))
    table[:, 0] += 1.7e9
    np.save(tmp_path / "a.npy", table)
    with pytest.raises(UserError, match=r"could be a timestamp.*--columns skip,x,y,z or"):
        read_cloud(tmp_path / "a.npy")


def test_kitti_scan_with_periodic_coordinates_is_read(tmp_path):
    indices = np.arange(9600)
    ranges = np.where(indices % 2, 30, 4)
    azimuths = indices / len(indices) * 2 * np.pi
    sweep = [ranges * np.cos(azimuths), ranges * np.sin(azimuths), ranges / 10 - 2]
    grid = [indices % 4, indices // 4, np.ones(len(indices))]
    for coordinates in (sweep, grid):
        scan = np.column_stack([*coordinates, np.full(len(indices), 0.5)]).astype("<f4")
        np.testing.assert_array_equal(write_and_read(tmp_path / "a.bin", scan.tobytes()).xyz, scan[:, :3])


def test_bin_with_padded_normals_is_not_read_as_twice_the_points(tmp_path):
    scan = np.random.default_rng(0).uniform([-20, -20, -2, 0, -1, -1, -1, 0], [20, 20, 2, 1, 1, 1, 1, 1], (500, 8))
    with pytest.raises(UserError, match="name the columns"):
        write_and_read(tmp_path / "a.bin", scan.astype("<f4").tobytes())
