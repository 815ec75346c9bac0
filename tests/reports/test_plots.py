import numpy as np
import pytest
from PIL import Image

from pointnet_tf import ModelCard
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.prediction.results import ClassPrediction, PointPrediction
from pointnet_tf.reports.confusion_plot import plot_confusion
from pointnet_tf.reports.curves import plot_curves
from pointnet_tf.reports.figures import format_label
from pointnet_tf.reports.plots import Panel, find_visible_points, plot_clouds, plot_three_views
from pointnet_tf.reports.previews import plot_comparison, plot_prediction

XYZ = np.random.default_rng(0).uniform(0, (4, 3, 2), (600, 3))
UNUSUAL_NAMES = ("caf\udce9", "椅子", "$a^", "_hidden\x00\n")
SCENE_CARD = ModelCard("scenes", ("ceiling", "floor", "chair"), up_axis="z", block_size=1)


def read_pixels(path):
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB")).astype(int)


def create_prediction(kind, cloud):
    if kind == "classifier":
        card = ModelCard("classification", ("a", "b"))
        return ClassPrediction(card, cloud, np.array([0.9, 0.1]), [("a", 0.9)])
    classes = np.full(len(cloud), 2)
    classes[: len(XYZ)] = np.digitize(-XYZ[:, 2], [-1.8, -0.2]).choose([0, 2, 1])
    return PointPrediction(SCENE_CARD, cloud, classes, np.ones(len(cloud)))


@pytest.mark.parametrize("kind", ["classifier", "segmenter"])
def test_invalid_and_stray_points_do_not_change_a_preview(tmp_path, kind):
    extra_points = [(0, 0, -3.4e38), (np.nan, 0, 0), (1, np.inf, 1), (1, 1, -9999), (3000, 1, 1), (2, 1, 1)]
    is_withheld = np.arange(len(XYZ) + len(extra_points)) == len(XYZ) + len(extra_points) - 1
    noisy_cloud = Cloud("a.las", np.vstack([XYZ, extra_points]), is_invalid=is_withheld)
    plot_prediction(tmp_path / "clean.png", create_prediction(kind, Cloud("a.las", XYZ)))
    plot_prediction(tmp_path / "noisy.png", create_prediction(kind, noisy_cloud))
    clean_pixels = read_pixels(tmp_path / "clean.png")
    assert (clean_pixels < 250).any(2).mean() > 0.01
    np.testing.assert_array_equal(read_pixels(tmp_path / "noisy.png"), clean_pixels)


def test_a_shared_frame_keeps_sparse_points_that_another_panel_encloses():
    sparse_xyz = np.vstack([XYZ[:200] / 20, [(4, 3, 2)]])
    assert len(find_visible_points([sparse_xyz])[0]) == 200
    assert [len(indices) for indices in find_visible_points([XYZ, sparse_xyz])] == [600, 201]


@pytest.mark.parametrize("xyz", [np.full((5, 3), np.nan), np.full((50, 3), 1e20), np.zeros((1, 3)), np.eye(3) * 9e29])
def test_degenerate_clouds_are_plotted(tmp_path, xyz):
    plot_clouds(tmp_path / "plot.png", [Panel("title", xyz)], "z")
    assert read_pixels(tmp_path / "plot.png").shape == (648, 720, 3)


def test_text_without_a_glyph_is_escaped():
    labels = [format_label(name, 30) for name in (*UNUSUAL_NAMES, "Straße Ж")]
    assert labels == ["caf\\udce9", "\\u6905\\u5b50", "$a^", "_hidden\\x00\\n", "Straße Ж"]


def test_any_name_can_be_a_title_or_a_legend_entry(tmp_path):
    legend = dict.fromkeys(UNUSUAL_NAMES, (255, 0, 0))
    plot_clouds(tmp_path / "plot.png", [Panel(name, XYZ) for name in (*UNUSUAL_NAMES, r"$\nope$")], "z", legend)
    assert (read_pixels(tmp_path / "plot.png") == (255, 0, 0)).all(2).any()


def test_a_comparison_marks_errors_but_not_unlabeled_points(tmp_path):
    card = ModelCard("parts", ("a", "b"))
    labels = np.where(np.arange(len(XYZ)) < 300, 0, -1)
    red_pixel_counts = []
    for predicted in (np.where(labels == 0, 0, 1), np.ones(len(XYZ), int)):
        plot_comparison(tmp_path / "plot.png", Cloud("", XYZ), card, labels, predicted)
        error_panel = np.array_split(read_pixels(tmp_path / "plot.png")[:-70], 3, 1)[2]
        red_pixel_counts.append((error_panel[..., 0] - error_panel[..., 1] > 100).sum())
    assert red_pixel_counts[0] == 0
    assert red_pixel_counts[1] > 1000


def test_three_views_show_the_up_axis_vertically(tmp_path):
    rod = np.linspace(0, 1, 200)[:, None] * (0, 0, 1)
    plot_three_views(tmp_path / "views.png", rod, "z")
    views = np.split(read_pixels(tmp_path / "views.png")[..., 0] > 0, 3, 1)
    assert [view.shape for view in views] == [(500, 500)] * 3
    assert [view.any(0).sum() for view in views] == [11] * 3
    assert [view.any(1).sum() > 400 for view in views] == [True, True, False]


@pytest.mark.parametrize("names", [UNUSUAL_NAMES, tuple(map(str, range(120)))], ids=["labeled", "unlabeled"])
def test_confusion_rows_are_true_classes(tmp_path, names):
    confusion = np.zeros((len(names), len(names)), int)
    confusion[: len(names) // 2, -1] = 7
    plot_confusion(tmp_path / "confusion.png", confusion, names)
    pixels = read_pixels(tmp_path / "confusion.png")
    empty_rows, empty_columns = np.nonzero((pixels[:, :-95] == (247, 251, 255)).all(2))
    full_rows, full_columns = np.nonzero((pixels[:, :-95] == (8, 48, 107)).all(2))
    side = np.ptp(empty_rows) + 1
    assert full_rows.min() == empty_rows.min()
    assert full_columns.max() == empty_columns.max()
    assert (np.ptp(full_rows) + 1, np.ptp(full_columns) + 1) == (side // 2, side // len(names))


def test_curves_allow_missing_and_non_finite_values(tmp_path):
    history = [{"epoch": 0, "loss": 2.0, "accuracy": 0.1}, {"epoch": 1, "loss": np.nan, "val_loss": 1, "val_miou": 1}]
    plot_curves(tmp_path / "curves.png", history)
    second_curve_color = (255, 127, 14)
    subplots = np.split(read_pixels(tmp_path / "curves.png"), 2, 1)
    assert all((subplot == second_curve_color).all(2).any() for subplot in subplots)
