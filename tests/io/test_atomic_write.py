import contextlib
import itertools
import os
import resource
import stat
import sys

import numpy as np
import pytest

from pointnet_tf.errors import UserError
from pointnet_tf.io import atomic_write
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.labeled_output import LABELED_SUFFIXES, write_labeled_cloud
from pointnet_tf.io.output_paths import OutputPathValidator
from pointnet_tf.io.sanitize import escape_csv_formula, sanitize_filename
from pointnet_tf.io.text import resolve_names
from tests.io.helpers import create_labels


@contextlib.contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("suffix", LABELED_SUFFIXES)
@pytest.mark.parametrize("point_count", [300, 30_000])
def test_a_full_disk_is_reported_and_keeps_the_existing_file(tmp_path, suffix, point_count):
    path = tmp_path / f"a{suffix}"
    cloud = Cloud("scan", np.random.default_rng(0).random((point_count, 3)))
    labels = create_labels(np.zeros(point_count))
    write_labeled_cloud(path, cloud, labels)
    expected = path.read_bytes()
    for byte_count in (len(expected) // 2, len(expected) - 1):
        with pytest.raises(UserError, match="cannot write"), limit_file_size(byte_count):
            write_labeled_cloud(path, cloud, labels)
        assert list(tmp_path.iterdir()) == [path]
        assert path.read_bytes() == expected


def replace_contents(path, is_directory, text):
    with atomic_write.write_atomically(path) as temporary_path:
        if is_directory:
            temporary_path.mkdir()
        (temporary_path / "file" if is_directory else temporary_path).write_text(text)


def create_interrupting_tracer(line_count):
    """Return a trace function that raises, as a signal handler would, after `line_count` lines of the writer."""
    counter = itertools.count()
    traced_files = (atomic_write.__file__, contextlib.__file__, atomic_write.shutil.__file__)

    def trace(frame, event, argument):
        if event == "line" and frame.f_code.co_filename in traced_files and next(counter) == line_count:
            raise KeyboardInterrupt
        return trace

    return trace


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("is_directory", [False, True])
def test_an_interrupt_at_any_line_leaves_the_old_or_the_new_contents(tmp_path, is_directory):
    path = tmp_path / "output"
    outcomes = set()
    previous_tracer = sys.gettrace()
    for line_count in itertools.count():
        replace_contents(path, is_directory, "old")
        sys.settrace(create_interrupting_tracer(line_count))
        try:
            replace_contents(path, is_directory, "new")
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(previous_tracer)
        assert list(tmp_path.iterdir()) == [path]
        outcomes.add((path / "file" if is_directory else path).read_text())
    assert outcomes == {"old", "new"}


def test_permissions_follow_the_umask_or_the_replaced_file(tmp_path):
    path = tmp_path / "a.json"
    previous_umask = os.umask(0o027)
    try:
        atomic_write.write_json(path, 1)
        replace_contents(tmp_path / "directory", True, "")
    finally:
        os.umask(previous_umask)
    assert [stat.S_IMODE(entry.stat().st_mode) for entry in sorted(tmp_path.iterdir())] == [0o640, 0o750]
    path.chmod(0o600)
    atomic_write.write_json(path, 2)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_file_does_not_replace_a_directory(tmp_path):
    replace_contents(tmp_path / "output", True, "old")
    with pytest.raises(UserError, match="cannot write"):
        atomic_write.write_lines(tmp_path / "output", ["new"])
    assert (tmp_path / "output" / "file").read_text() == "old"


def test_write_rows_formats_columns(tmp_path):
    atomic_write.write_rows(tmp_path / "a.txt", "%.1f %.1f %d", [np.eye(2), np.array([7, 8])])
    assert (tmp_path / "a.txt").read_text() == "1.0 0.0 7\n0.0 1.0 8\n"


def test_no_name_or_parent_of_an_input_is_a_valid_output(tmp_path):
    input_path = tmp_path / "data" / "a.ply"
    atomic_write.write_lines(input_path, [])
    (tmp_path / "symbolic.ply").symlink_to(input_path)
    (tmp_path / "hard.ply").hardlink_to(input_path)
    validator = OutputPathValidator([tmp_path / "symbolic.ply"], overwrite=True)
    for name in ("data/../data/a.ply", "symbolic.ply", "hard.ply", "data", "."):
        with pytest.raises(UserError, match="input"):
            validator.check(tmp_path / name)
    (tmp_path / "other").mkdir()
    validator.check(tmp_path / "other")
    with pytest.raises(UserError, match="--overwrite"):
        OutputPathValidator([input_path], overwrite=False).check(tmp_path / "other")


def test_users_text_stays_text():
    escaped = [escape_csv_formula(text) for text in ("=1+1", "@x", "-1", "-cmd", "chair")]
    assert escaped == ["'=1+1", "'@x", "-1", "'-cmd", "chair"]
    assert sanitize_filename("../a b\nend_header") == "_._a_b_end_header"
    assert sanitize_filename("門" * 200) == "門" * 40


def test_names_come_from_a_list_or_a_file(tmp_path):
    (tmp_path / "names.txt").write_text("\ufeffa \r\n\r\nb c\n")
    assert resolve_names([str(tmp_path / "names.txt")]) == resolve_names(["a", " b c"]) == ["a", "b c"]
    with pytest.raises(UserError, match="cannot read"):
        resolve_names([str(tmp_path / "missing.txt")])
