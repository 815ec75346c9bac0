import itertools
from pathlib import Path

import pytest

from pointnet_tf import UserError
from pointnet_tf.reports.dump_directory import MANIFEST_FILE_NAME, open_dump_directory
from tests.reports.helpers import read_tree

REFERENCE_LOG = "Namespace(batch_size=4)\nModel restored.\n"


def write_dump(directory, contents, data_paths=()):
    with open_dump_directory(directory, data_paths, []) as dump:
        for name, text in contents.items():
            dump.stage_path(directory / name if isinstance(name, str) else name).write_text(text)


def test_a_rerun_replaces_the_earlier_evaluation_and_keeps_other_files(tmp_path):
    write_dump(tmp_path, {"replaced": "1", "stale": "1", "edited": "1"})
    (tmp_path / "edited").write_text("2")
    (tmp_path / "notes").write_text("3")
    write_dump(tmp_path, {"replaced": "4"})
    tree = read_tree(tmp_path)
    del tree[MANIFEST_FILE_NAME]
    assert tree == {"replaced": b"4", "edited": b"2", "notes": b"3"}


@pytest.mark.parametrize("kind", ["foreign", "edited", "link", "dangling link", "directory", "input"])
def test_other_files_are_not_replaced(tmp_path, kind):
    path = tmp_path / "metrics.json"
    if kind != "foreign":
        write_dump(tmp_path, {path.name: "1"})
    if kind in ("foreign", "edited"):
        path.write_text("2")
    elif kind == "directory":
        path.unlink()
        path.mkdir()
    elif kind != "input":
        path.rename(tmp_path / "moved")
        path.symlink_to("moved" if kind == "link" else "absent")
    tree = read_tree(tmp_path)
    with pytest.raises(UserError, match=r"metrics\.json is (an input|not a result of an earlier evaluation)"):
        write_dump(tmp_path, {"other": "3", path.name: "3"}, [path] if kind == "input" else [])
    assert read_tree(tmp_path) == tree


def test_an_interruption_at_any_rename_restores_every_file(tmp_path, monkeypatch):
    dump_directory = tmp_path / "dump"
    file_list = tmp_path / "list.txt"
    write_dump(dump_directory, {"a": "1", "b": "1", "stale": "1", file_list: "a_pred.txt\n"})
    tree = read_tree(tmp_path)
    rename = Path.rename
    rename_count = 10  # Five files leave, the manifest among them, and five arrive.
    for failing_call, is_renamed in itertools.product(range(rename_count), (False, True)):
        call_numbers = itertools.count()

        def interrupt_rename(source, target, failing_call=failing_call, is_renamed=is_renamed, calls=call_numbers):
            if next(calls) != failing_call:
                return rename(source, target)
            if is_renamed:
                rename(source, target)
            raise KeyboardInterrupt

        monkeypatch.setattr(Path, "rename", interrupt_rename)
        with pytest.raises(KeyboardInterrupt):
            write_dump(dump_directory, {"a": "2", "b": "2", "new": "2", file_list: "b_pred.txt\n"})
        assert read_tree(tmp_path) == tree


def test_a_failure_removes_the_directories_that_it_created(tmp_path):
    with pytest.raises(MemoryError), open_dump_directory(tmp_path / "a" / "b", [], []) as dump:
        dump.stage("file").write_text("1")
        raise MemoryError
    assert not list(tmp_path.iterdir())


def test_a_file_is_no_dump_directory(tmp_path):
    (tmp_path / "file").write_text("1")
    with pytest.raises(UserError, match=r"cannot write to .*file: Not a directory"):
        write_dump(tmp_path / "file", {"a": "1"})


def test_without_a_manifest_only_files_of_the_right_format_are_replaced(tmp_path):
    contents = {
        "log_evaluate.txt": REFERENCE_LOG,
        "pred_label.txt": "4, 4\n",
        "room_pred.txt": "0.0 0.0 0.0 1 2 3 0.9 7\n",
        "room_gt.txt": "7\n",
        "metrics.json": '{"accuracy": 0.9}',
        "survey_gt.txt": "7\n",
    }
    for name, text in contents.items():
        (tmp_path / name).write_text(text)
    write_dump(tmp_path, {"log_evaluate.txt": "new", "pred_label.txt": "new"})
    assert (tmp_path / "room_gt.txt").read_text() == "7\n"
    write_dump(tmp_path, {"room_gt.txt": "new"})
    assert (tmp_path / "room_gt.txt").read_text() == "new"
    for name in ("metrics.json", "survey_gt.txt"):
        with pytest.raises(UserError, match="not a result of an earlier evaluation"):
            write_dump(tmp_path, {name: "new"})
