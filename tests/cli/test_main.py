import platform
import signal

import pytest

from pointnet_tf.cli.main import COMMANDS
from tests.helpers import PROJECT_DIRECTORY, run_python


def test_help_does_not_import_tensorflow():
    script = f"""
import sys
from pointnet_tf.cli.main import main
for name in {list(COMMANDS)}:
    main([name, "--help"])
main([])
assert not {{"tensorflow", "keras", "numpy"}} & sys.modules.keys()
"""
    result = run_python("-c", script)
    assert result.returncode == 0, result.stderr
    assert "--decay_step" in result.stdout
    assert "--num_point, --point_num" in result.stdout


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other processors keep TensorFlow's default")
@pytest.mark.parametrize(("value", "expected"), [(None, "1"), ("0", "0")])
def test_onednn_is_enabled_unless_the_user_disables_it(monkeypatch, value, expected):
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS")
    environment = {"TF_ENABLE_ONEDNN_OPTS": value} if value else {}
    result = run_python("-c", "import os, pointnet_tf; print(os.environ['TF_ENABLE_ONEDNN_OPTS'])", env=environment)
    assert result.stdout == f"{expected}\n"


def test_an_error_is_the_only_line_printed(tmp_path):
    result = run_python(PROJECT_DIRECTORY / "evaluate.py", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("error: log does not exist")
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit"], "no command 'fit'"),
        (["train", "--epochs", 3], "Unknown command line flag 'epochs'"),
        (["train", "--max_epoch", "many"], "--max_epoch must be a valid integer"),
        (["train", "--learning_rate", "nan"], "--learning_rate must be"),
        (["train", "--optimizer", "sgd"], "'adam', 'momentum'"),
        (["train", "extra"], "expected 0 arguments"),
        (["evaluate", "run", "--model_path", "other"], "pass one"),
        (["predict", "model"], "usage: pointnet predict MODEL FILE..."),
    ],
)
def test_invalid_command_lines_are_rejected(run_cli_expecting_error, arguments, message):
    assert message in run_cli_expecting_error(*arguments)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_signal_during_a_write_keeps_the_existing_file(tmp_path, signal_number):
    (tmp_path / "labels.csv").write_text("existing")
    script = f"""
import signal
from pathlib import Path
from pointnet_tf.cli.main import main
from pointnet_tf.commands import predict
from pointnet_tf.io.atomic_write import write_atomically

def write_until_signaled(*arguments):
    with write_atomically(Path("labels.csv")) as temporary_path:
        temporary_path.write_text("partial")
        signal.raise_signal({signal_number})

signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)
predict.print_predictions = write_until_signaled
main(["predict", "model", "file"])
"""
    assert run_python("-c", script, cwd=tmp_path).returncode == 128 + signal_number
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("labels.csv", "existing")]
