"""Run directories of earlier releases resume."""

import json
import zipfile

import numpy as np
import pytest

import pointnet_tf
from pointnet_tf import UserError, card_of
from pointnet_tf.config.commands import TrainSettings
from pointnet_tf.migrations import migrate_checkpoint, migrate_run_config
from pointnet_tf.training.run_config import merge_resumed_settings
from tests.helpers import PROJECT_DIRECTORY, read_history


def extract_stored_run(name, directory):
    with zipfile.ZipFile(PROJECT_DIRECTORY / "tests" / "stored" / "runs_format_1.zip") as archive:
        archive.extractall(directory, [member for member in archive.namelist() if member.startswith(f"{name}/")])
    return directory / name


@pytest.mark.slow
@pytest.mark.parametrize("name", ["classifier", "parts", "scenes"])
def test_a_format_1_run_resumes_within_its_epoch(name, tmp_path, capsys):
    directory = extract_stored_run(name, tmp_path)
    stored_config = json.loads((directory / "run" / "config.json").read_text())
    model = pointnet_tf.train(log_dir=directory / "run", resume=True, data=directory / "data")
    expected = np.load(directory / "expected.npz")
    assert [row["epoch"] for row in read_history(directory / "run")] == [0, 1, 2]
    assert model.history[-1]["step"] == expected["resumed_step"]
    assert model.history[-1]["loss"] == pytest.approx(expected["resumed_loss"], rel=1e-4)
    assert "only file names are checked" not in capsys.readouterr().err

    card = card_of(model)
    assert len(card.training_digests) == len(stored_config["trained_on"])
    assert card.replace(training_digests=()) == pointnet_tf.ModelCard.from_json(stored_config["card"])
    config = json.loads((directory / "run" / "config.json").read_text())
    assert config["format_version"] == 2
    assert config["trained_on"] == stored_config["trained_on"]
    if name == "parts":
        assert (directory / "run/logs/log.txt").read_text() == (directory / "run/log_train.txt").read_text()


def test_a_format_1_run_rejects_changed_and_missing_files(tmp_path):
    directory = extract_stored_run("classifier", tmp_path)
    path = directory / "data" / "lamp" / "3.npy"
    np.save(path, np.load(path) * [1, 1.3, 1])
    with pytest.raises(UserError, match="data differs"):
        pointnet_tf.train(log_dir=directory / "run", resume=True, data=directory / "data")
    path.unlink()
    with pytest.raises(UserError, match=r"lamp/3\.npy"):
        pointnet_tf.train(log_dir=directory / "run", resume=True, data=directory / "data")


def test_a_run_from_before_a_setting_existed_keeps_its_behavior():
    run_config = migrate_run_config({"format_version": 1, "settings": {"recipe": "modern", "max_epoch": 2}})
    values = merge_resumed_settings(TrainSettings(resume=True), run_config).get_explicit_values()
    expected = {"recipe": "modern", "transform_rate": 1, "mirror": False, "warp": 0, "coarse_points": 0, "balance": 0}
    assert values.items() >= expected.items()


@pytest.mark.parametrize(("precision", "expected"), [("float32", [7]), ("mixed_float16", [7, 4096, 13])])
def test_a_format_1_loss_scale_is_kept_only_for_float16(precision, expected):
    progress = {"step": 1, "history": [], "epoch_sums": {}, "section_sums": {}, "log_bytes": 0, "schedule_rate": None}
    stored = {
        "format_version": 1,
        "record": {"settings": {"precision": precision}},
        "progress": progress,
        "values": [np.float32(7), np.float32([4096, 13])],
    }
    assert migrate_checkpoint(stored)["values"] == expected
