"""The class names of the public benchmarks, in the order of their labels."""

from itertools import accumulate

from pointnet_tf.card import NORMALS, SCENE_CHANNELS, XYZ, ModelCard, TaskName

MODELNET40 = tuple(
    "airplane bathtub bed bench bookshelf bottle bowl car chair cone cup curtain desk door dresser flower_pot "
    "glass_box guitar keyboard lamp laptop mantel monitor night_stand person piano plant radio range_hood sink "
    "sofa stairs stool table tent toilet tv_stand vase wardrobe xbox".split()
)

S3DIS_COLORS = {
    "ceiling": (0, 255, 0),
    "floor": (0, 0, 255),
    "wall": (0, 255, 255),
    "beam": (255, 255, 0),
    "column": (255, 0, 255),
    "window": (100, 100, 255),
    "door": (200, 200, 100),
    "table": (170, 120, 200),
    "chair": (255, 0, 0),
    "sofa": (200, 100, 100),
    "bookcase": (10, 200, 100),
    "board": (200, 200, 200),
    "clutter": (50, 50, 50),
}
S3DIS = tuple(S3DIS_COLORS)

SCANNET = tuple(
    "unannotated wall floor chair table desk bed bookshelf sofa sink bathtub toilet curtain counter door window "
    "shower_curtain refrigerator picture cabinet other_furniture".split()
)

VKITTI = tuple(
    "terrain tree vegetation building road guard_rail traffic_sign traffic_light pole misc truck car van".split()
)

# ShapeNet Parts: each category's synset and number of parts.
_SHAPENET = {
    "Airplane": ("02691156", 4),
    "Bag": ("02773838", 2),
    "Cap": ("02954340", 2),
    "Car": ("02958343", 4),
    "Chair": ("03001627", 4),
    "Earphone": ("03261776", 3),
    "Guitar": ("03467517", 3),
    "Knife": ("03624134", 2),
    "Lamp": ("03636649", 4),
    "Laptop": ("03642806", 2),
    "Motorbike": ("03790512", 6),
    "Mug": ("03797390", 2),
    "Pistol": ("03948459", 3),
    "Rocket": ("04099429", 3),
    "Skateboard": ("04225987", 3),
    "Table": ("04379243", 3),
}
SHAPENET_SYNSETS = {name: synset for name, (synset, _) in _SHAPENET.items()}
_PART_INDEX_ENDS = dict(zip(_SHAPENET, accumulate(count for _, count in _SHAPENET.values()), strict=True))
SHAPENET_CATEGORIES = {
    name: tuple(range(_PART_INDEX_ENDS[name] - count, _PART_INDEX_ENDS[name])) for name, (_, count) in _SHAPENET.items()
}
SHAPENET_PARTS = tuple(f"{name}_{i + 1}" for name, (_, count) in _SHAPENET.items() for i in range(count))

BENCHMARK_CARDS: dict[TaskName, ModelCard] = {
    "classification": ModelCard("classification", MODELNET40),
    "parts": ModelCard("parts", SHAPENET_PARTS, num_point=2048, categories=SHAPENET_CATEGORIES),
    "scenes": ModelCard(
        "scenes",
        S3DIS,
        channels=SCENE_CHANNELS,
        num_point=4096,
        up_axis="z",
        block_size=1.0,
        meters_per_unit=1.0,
        color_range=255,
    ),
}

# PointNet++'s segmenters have other benchmarks than PointNet's.
SHAPENET_NORMALS_CARD = BENCHMARK_CARDS["parts"].replace(channels=XYZ + NORMALS)
SCANNET_CARD = ModelCard("scenes", SCANNET, num_point=8192, up_axis="z", block_size=1.5, meters_per_unit=1.0)
