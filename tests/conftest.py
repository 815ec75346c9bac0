import gc
import os
import tarfile

import pytest

import pointnet_tf
from pointnet_tf.cli.main import main
from pointnet_tf.commands.startup import import_tensorflow_quietly
from tests.helpers import PROJECT_DIRECTORY

LOGICAL_CPU_COUNT = 4

gc.set_threshold(100_000)  # Tracing allocates millions of objects.


def pytest_addoption(parser):
    parser.addoption(
        "--without-tensorflow", action="store_true", help="start faster, for a selection of tests that do not use it"
    )


def pytest_configure(config):
    if config.getoption("--without-tensorflow"):
        return
    import_tensorflow_quietly()  # As the commands do, so that the tests run the same kernels.
    import tensorflow as tf

    # Replicas for the strategy tests. Everything else runs on the first device.
    devices = [tf.config.LogicalDeviceConfiguration()] * LOGICAL_CPU_COUNT
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], devices)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def reference_data_directory():
    """Real data and the reference's checkpoints, which may not be redistributed with the project."""
    directory = PROJECT_DIRECTORY.parent / "shared"
    if not directory.is_dir():
        pytest.skip("the reference data is not beside the checkout")
    return directory


@pytest.fixture(scope="session")
def extracted_data_directory(reference_data_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("extracted")
    for name in ("s3dis", "shapenet_part"):
        with tarfile.open(reference_data_directory / "data" / f"{name}.tar.gz") as archive:
            archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def run_cli(capsys):
    """Runs the command in this process, and returns its standard output."""

    def run(*arguments):
        capsys.readouterr()
        main([str(argument) for argument in arguments])
        return capsys.readouterr().out

    return run


@pytest.fixture
def run_cli_expecting_error(run_cli):
    """Runs a command that must fail, and returns its one-line message."""

    def run(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            run_cli(*arguments)
        message = exit_info.value.code
        assert message.startswith("error: ")
        assert "\n" not in message
        return message

    return run


@pytest.fixture(scope="session")
def classifier_run(tmp_path_factory):
    """The run directory of a `pointnet_cls_basic` trained on the demo data. Tests must not change it."""
    run_directory = tmp_path_factory.mktemp("classifier") / "run"
    pointnet_tf.train("pointnet_cls_basic", data="demo", log_dir=run_directory, num_point=128, max_epoch=10)
    return run_directory
