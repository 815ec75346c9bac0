"""`pointnet convert`: a TF1 checkpoint as a `.keras` file."""

from typing import Any

import keras

from pointnet_tf.config.base import PathLike, expand_path
from pointnet_tf.config.commands import ConvertSettings
from pointnet_tf.errors import UserError
from pointnet_tf.io.output_paths import OutputPathValidator
from pointnet_tf.networks.keras_file import read_stored_card, save_keras_file
from pointnet_tf.networks.runtime import configure_devices
from pointnet_tf.tf1.checkpoint import list_checkpoint_files
from pointnet_tf.tf1.restore import import_checkpoint


def convert(checkpoint: PathLike, output: PathLike, **options: Any) -> keras.Model:
    """Write a TF1 checkpoint as a `.keras` file, print a report, and return the model.

    Args:
        checkpoint: The checkpoint's prefix, any one of its files, or its directory.
        output: The `.keras` file.
        **options: The flags of `pointnet convert`.
    """
    settings = ConvertSettings(**options)
    checkpoint_path = expand_path(checkpoint)
    output_path = expand_path(output)
    if output_path.suffix != ".keras" or output_path.is_dir():
        raise UserError(f"the output must be a file whose name ends in .keras, not {output_path}")
    OutputPathValidator(list_checkpoint_files(checkpoint_path), settings.overwrite).check(output_path)
    if output_path.exists() and not read_stored_card(output_path):
        raise UserError(f"{output_path} is not a pointnet-tf model, so it is not replaced; choose another name")

    configure_devices()
    model, report = import_checkpoint(checkpoint_path, settings)
    save_keras_file(model, output_path)
    print(*report, f"Wrote {output_path}", sep="\n")
    return model
