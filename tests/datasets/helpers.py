import dataclasses

import h5py
import numpy as np

from pointnet_tf.card import ModelCard
from pointnet_tf.config.commands import TrainSettings
from pointnet_tf.datasets import splits
from pointnet_tf.datasets.examples import ExampleDataset
from pointnet_tf.datasets.fitting import fit_card
from pointnet_tf.datasets.labeled_dataset import LabeledDataset
from pointnet_tf.datasets.registry import open_dataset, validate_dataset_options
from pointnet_tf.datasets.spec import DatasetSpec
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.ply_output import write_ply

CLASSIFICATION = ("classification",)
PARTS = ("parts",)
SCENES = ("scenes",)
SEGMENTATION = ("parts", "scenes")


@dataclasses.dataclass
class TrainingData:
    dataset: DatasetSpec
    split: splits.TrainingSplit
    card: ModelCard
    training: ExampleDataset
    validation: ExampleDataset


def load_training_data(data, tasks=CLASSIFICATION, pretrained_card=None, num_point=16, **options):
    """Open, split, fit and prepare `data` as `train` does."""
    settings = TrainSettings(data=data, num_point=num_point, **options)
    dataset = open_dataset(settings, tasks, pretrained_card, settings.validation_data, settings.class_names)
    validate_dataset_options(dataset, settings)
    pretrained_digests = pretrained_card.training_digests if pretrained_card else ()
    split = splits.split_for_training(dataset, settings, pretrained_digests)
    card = fit_card(dataset, split.training, settings, pretrained_card)
    card = card.replace(training_digests=pretrained_digests + splits.compute_digests(split.training))
    card = ModelCard.from_json(card.to_json())
    training = ExampleDataset(LabeledDataset(dataset, split.training, card, settings, is_training=True))
    validation = ExampleDataset(LabeledDataset(dataset, split.validation, card, settings))
    return TrainingData(dataset, split, card, training, validation)


def load_evaluation_data(data, card, split=None, trained_names=(), **options):
    """Select and prepare the clouds that `evaluate` would."""
    settings = TrainSettings(data=data, **options)
    dataset = open_dataset(settings, [card.task], card)
    records, _ = splits.select_evaluation_records(dataset, settings, split, card.training_digests, trained_names)
    return LabeledDataset(dataset, records, card, settings)


def get_names(records):
    return sorted(record.name for record in records)


def save_table(path, table, **options):
    """Write `table` in the format of the suffix of `path`. A PLY file has x, y, z and any label."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, table)
    elif path.suffix == ".ply":
        fields = {"label": table[:, 3].astype("int32")} if table.shape[1] > 3 else {}
        write_ply(path, Cloud(str(path), table[:, :3].astype("float64"), fields))
    else:
        np.savetxt(path, table, **{"fmt": "%.10g", "comments": ""} | options)


def save_clouds(directory, names, rng, point_count=24):
    """Write a different random cloud for each of the relative paths `names`."""
    for name in names:
        save_table(directory / name, rng.uniform(-1, 1, (point_count, 3)))


def save_hdf5(path, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(arrays)


def create_scene(rng, labels=(0, 1, 2), point_count=600, size=(4, 4)):
    """Return rows of x y z label, in which the labels repeat in turn and are layers from the ground up."""
    layers = np.arange(point_count) % len(labels)
    heights = layers + rng.uniform(0, 0.05, point_count)
    return np.column_stack([rng.uniform(0, size, (point_count, 2)), heights, np.take(labels, layers)])


def create_room(rng, point_count=600, label_count=3):
    """Return rows of x y z r g b label with S3DIS's labels: 0 is the ceiling, and 1 the floor."""
    labels = np.arange(point_count) % label_count
    xyz = rng.uniform(0, (2, 1, 3), (point_count, 3))
    xyz[:, 2] = np.select([labels == 0, labels == 1], [3, 0], xyz[:, 2])
    return np.column_stack([xyz, rng.integers(0, 256, (point_count, 3)), labels])


def create_normalized_clouds(rng, cloud_count, point_count=32):
    clouds = rng.normal(size=(cloud_count, point_count, 3))
    clouds -= clouds.mean(1, keepdims=True)
    return (clouds / np.linalg.norm(clouds, axis=2).max(1)[:, None, None]).astype("float32")
