"""The docs' `python` and `sh` examples run as they are written."""

import re
import shlex

import laspy
import numpy as np
import pytest
import trimesh

import tf_util
from pointnet_tf.cli import flags
from pointnet_tf.cli.main import COMMANDS
from tests.helpers import PROJECT_DIRECTORY, write_las_tiles
from tests.tensorflow_helpers import create_golden_tensors, create_tensors_like, write_tf1_checkpoint

pytestmark = pytest.mark.slow


def find_commands(text):
    """Return the arguments of each line that runs `pointnet`, train.py or evaluate.py."""
    lines = re.findall(r"^(?:pointnet |python (?=\w+\.py))(.*)", text.replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(re.sub(r"^(\w+)\.py", r"\1", line), comments=True) for line in lines]


@pytest.fixture
def run_examples(run_cli, tmp_path, monkeypatch):
    """Runs a page's examples in order, in an empty directory, and returns their variables."""
    monkeypatch.chdir(tmp_path)

    def run(page, training_flags=()):
        blocks = re.findall(r"```(python|sh)\n(.*?)```", (PROJECT_DIRECTORY / page).read_text(), re.DOTALL)
        variables = {}
        assert blocks
        for language, code in blocks:
            if language == "python":
                exec(code, variables)
            else:
                for command in find_commands(code):
                    run_cli(*command, *(training_flags if command[0] == "train" else ()))
        return variables

    return run


def test_the_readmes_three_jobs(run_examples, tmp_path):
    for name, size in (("plank", (4, 1, 1)), ("post", (1, 1, 4))):
        (tmp_path / "my_meshes" / name).mkdir(parents=True)
        for number in range(10):
            trimesh.creation.box(size).export(tmp_path / "my_meshes" / name / f"{number}.stl")
    trimesh.creation.box().export(tmp_path / "new.stl")
    laspy.read(write_las_tiles(tmp_path / "my_tiles", 3, "classification") / "0.las").write(tmp_path / "tile.laz")
    write_tf1_checkpoint(tmp_path / "log" / "model.ckpt", create_golden_tensors("pointnet_cls_basic"))
    run_examples("README.md", ("--max_epoch", 1, "--num_point", 32, "--coarse_share", 0))
    assert set(laspy.read(tmp_path / "labeled.laz").classification) <= {0, 2, 5}
    assert (tmp_path / "served" / "1" / "saved_model.pb").exists()


def test_commands_that_need_a_dataset_have_valid_flags():
    commands = [command for page in PROJECT_DIRECTORY.glob("docs/*.md") for command in find_commands(page.read_text())]
    assert len(commands) > 15
    for name, *arguments in commands:
        settings_class = COMMANDS[name].settings_class
        settings_class(**flags.parse_flags(settings_class, arguments)[0])


def test_commands_and_export(run_examples, tmp_path):
    trimesh.creation.box().export(tmp_path / "chair.off")
    (tmp_path / "scans").mkdir()
    np.savetxt(tmp_path / "scans" / "a.xyz", np.eye(3))
    run_examples("docs/commands.md")
    assert (tmp_path / "why" / "explanation.png").exists()
    assert run_examples("docs/export.md")["logits"].shape == (1, 5)


def test_api(run_examples):
    assert run_examples("docs/api.md")["scores"]["count"] == 10


def test_cacnn(run_examples):
    assert run_examples("docs/cacnn.md")["model"].output.shape == (None, None, 4)


def test_the_fork_of_the_migration_guide(run_examples, reference_data_directory, tmp_path):
    write_tf1_checkpoint(tmp_path / "log" / "model.ckpt", create_golden_tensors("pointnet_cls"))
    tensors = create_tensors_like(reference_data_directory / "legacy" / "indexes" / "cls_renamed_scopes_tf1.8")
    write_tf1_checkpoint(tmp_path / "fork" / "model.ckpt", tensors)
    weights = tf_util.scoped_weights(run_examples("docs/migration.md")["model"])
    np.testing.assert_array_equal(weights["t_net_2/t2conv1/weights"], tensors["t_net_2/t2conv1/weights"])
    key = "mlp3/fc3/bn/mlp3/fc3/bn/moments/Squeeze_1/ExponentialMovingAverage"
    np.testing.assert_array_equal(weights["mlp3/fc3/bn/variance"], tensors[key])


def test_links_resolve():
    for page in (
        PROJECT_DIRECTORY / "README.md",
        PROJECT_DIRECTORY / "CHANGELOG.md",
        *PROJECT_DIRECTORY.glob("docs/*.md"),
    ):
        for target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
            if anchor:
                assert f"# {anchor.replace('-', ' ')}\n" in (page.parent / target).read_text().lower(), (
                    page.name,
                    anchor,
                )
