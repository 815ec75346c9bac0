"""Which directory and file names mean a split, and which for a class or category of the same name."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from pointnet_tf.datasets.spec import TEST, TRAIN, VALIDATION
from pointnet_tf.errors import UserError

_EVALUATION = "eval"  # The test split, or the validation split of data that has a test split besides.
_SPLIT_WORDS = {
    TRAIN: "train training trainval trn",
    VALIDATION: "val valid validation validate validating dev",
    TEST: "test tests testing tst holdout heldout",
    _EVALUATION: "eval evaluation evaluate",
}
_SPLITS_BY_WORD = {word: split for split, words in _SPLIT_WORDS.items() for word in words.split()}
_FILLER = "sets?|data|dataset|split|files?|clouds?|scenes?|samples?|scans?|tiles?|examples?"
_SPLIT_TOKEN = re.compile(f"({'|'.join(_SPLITS_BY_WORD)})({_FILLER})?")
_FILLER_TOKEN = re.compile(rf"{_FILLER}|\d+")

type _Directories = tuple[str, ...]


def _parse_split_name(name: str) -> tuple[str | None, tuple[str, ...]]:
    """Return the split that a word of `name` means, and the other words except numbers and fillers."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    split = None
    other_words = []
    for token in re.findall(r"[^\W\d_]+|\d+", re.sub(r"(hold|held)[\W_]out", r"\1out", spaced_name)):
        match = _SPLIT_TOKEN.fullmatch(token)
        if match and not split:
            split = _SPLITS_BY_WORD[match[1]]
        elif not _FILLER_TOKEN.fullmatch(token):
            other_words.append(token)
    return split, tuple(other_words)


def find_split_names(names: Collection[str], allows_other_words: bool = False) -> dict[str, str]:
    """Return the split of each of the sibling `names` that means one.

    Unless `allows_other_words`, a name with other words counts only beside another split's name with the same words:
    `lidar_train` beside `lidar_test`, but not `test_tube`.
    """
    parsed_names = {name: parsed for name in names if (parsed := _parse_split_name(name))[0]}
    splits_by_words = defaultdict(set)
    for split, words in parsed_names.values():
        splits_by_words[words].add(split)
    splits = {
        name: split
        for name, (split, words) in parsed_names.items()
        if split and (allows_other_words or not words or len(splits_by_words[words]) > 1)
    }
    evaluation_split = VALIDATION if TEST in splits.values() else TEST
    return {name: evaluation_split if split == _EVALUATION else split for name, split in splits.items()}


def find_splits_in_file_names(paths: Sequence[Path]) -> dict[Path, str]:
    """Return the split of each of `paths` that is named like site_test.las, in a directory with a training file too."""
    paths_by_directory = defaultdict(list)
    for path in paths:
        paths_by_directory[path.parent].append(path)
    file_splits: dict[Path, str] = {}
    for siblings in paths_by_directory.values():
        splits = find_split_names([path.stem for path in siblings], allows_other_words=True)
        if TRAIN in splits.values():
            file_splits |= {path: splits[path.stem] for path in siblings if path.stem in splits}
    return file_splits


def create_ambiguous_split_error(directory: Path | str, split_name: str) -> UserError:
    """Return the error for a `directory` of clouds beside the training split `split_name`, which is itself no split."""
    return UserError(
        f"{directory} is beside the split {split_name}, but is not a split itself; rename it to val or test, or move "
        f"it into {split_name} or out of the data"
    )


class _DirectoryTree:
    """The directories that contain clouds, as tuples of names below the root."""

    def __init__(self, directories: Sequence[_Directories]) -> None:
        self.children: dict[_Directories, set[str]] = defaultdict(set)
        self.file_counts: Counter[_Directories] = Counter()
        for parts, count in Counter(directories).items():
            for depth, name in enumerate(parts):
                self.children[parts[:depth]].add(name)
                self.file_counts[parts[: depth + 1]] += count

    def list_class_children(self, name: str) -> set[str]:
        """Return the subdirectories of the top-level directory `name` if they could be classes, not splits or IDs."""
        children = self.children[name,]
        has_several_files = self.file_counts[name,] > len(children)
        are_numbered = all(re.search(r"\D\d|\d\D", child) for child in children)
        are_splits = len(find_split_names(children)) == len(children)
        return children if has_several_files and not are_numbered and not are_splits else set()

    def find_top_level_splits(self, requires_class: bool) -> dict[str, str]:
        """Return the top-level splits, where a top-level directory could be a class or category too."""
        names = self.children[()]
        splits = find_split_names(names)
        other_names = names - splits.keys()
        if not other_names:
            return splits
        for name, split in splits.items():
            children = self.list_class_children(name)
            if split == TRAIN and any(children & self.children[other,] for other in names - {name}):
                return splits
        if requires_class:
            return {name: split for name, split in splits.items() if other_names & self.children[name,]}
        return {} if set(splits.values()) == {TRAIN} else splits


def parse_split_directories(
    root: Path, paths: Sequence[Path], allows_class: bool, requires_class: bool
) -> list[tuple[str, _Directories]]:
    """Return the split of each of `paths`, by default `train`, and its other directories below `root`.

    Args:
        allows_class: Whether the first of the other directories is a class or category, which may be called `train`.
        requires_class: Whether every file needs one.
    """
    directories = [path.parts[len(root.parts) : -1] for path in paths]
    tree = _DirectoryTree(directories)
    splits_by_parent = {parent: find_split_names(names) for parent, names in tree.children.items()}
    if allows_class:
        splits_by_parent[()] = tree.find_top_level_splits(requires_class)

    results = {}
    for parts in dict.fromkeys(directories):
        results[parts] = (TRAIN, parts)
        for depth, name in enumerate(parts):
            splits = splits_by_parent[parts[:depth]]
            if name in splits:
                results[parts] = (splits[name], parts[:depth] + parts[depth + 1 :])
                break
            if training_names := [sibling for sibling, split in splits.items() if split == TRAIN]:
                raise create_ambiguous_split_error(root.joinpath(*parts[: depth + 1]), min(training_names))
    return [results[parts] for parts in directories]
