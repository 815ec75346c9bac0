"""Matches a dataset's labels and categories to a model's: by name first, and by value where one side has no name."""

from collections.abc import Collection, Iterable, Sequence

from pointnet_tf.card import IGNORED, ModelCard
from pointnet_tf.datasets.labels import Label, fold_name, normalize_name, parse_integer
from pointnet_tf.datasets.spec import DatasetSpec
from pointnet_tf.errors import UserError, format_names

MAX_LISTED_COUNT = 50


def fold_ignored_labels(labels: Iterable[str]) -> set[str]:
    """Return `--ignore_labels` in the form that `is_listed` takes."""
    return {fold_name(label if (value := parse_integer(label)) is None else value) for label in labels}


def is_listed(label: Label, name: str | None, folded_labels: Collection[str]) -> bool:
    """Return whether `folded_labels` contains `label` or its `name`."""
    return bool(folded_labels) and not fold_ignored_labels([str(label), name or str(label)]).isdisjoint(folded_labels)


def _index_names(names: Sequence[str]) -> tuple[dict[str, int], dict[str, int]]:
    """Return the index of each name by its exact and by its case-folded spelling."""
    indexed_names = list(enumerate(names))[::-1]  # Of equal names, the first one counts.
    return (
        {normalize_name(name): index for index, name in indexed_names},
        {fold_name(name): index for index, name in indexed_names},
    )


def _find_name(name: str, indices: tuple[dict[str, int], dict[str, int]]) -> int | None:
    exact_indices, folded_indices = indices
    return exact_indices.get(normalize_name(name), folded_indices.get(fold_name(name)))


def _are_indices(names: Sequence[str]) -> bool:
    return {parse_integer(name) for name in names} == set(range(len(names)))


def _match_by_position(data_names: Sequence[str], model_names: Sequence[str]) -> dict[str, int]:
    """Return the model's index of each data name, if one side only numbers the same count of names as the other."""
    if len(data_names) != len(model_names):
        return {}
    if _are_indices(data_names) and parse_integer(model_names[0]) is None:
        return {name: parse_integer(name) or 0 for name in data_names}
    if _are_indices(model_names) and parse_integer(data_names[0]) is None:
        return {name: index for index, name in enumerate(data_names)}
    return {}


class ClassMatcher:
    """Maps the labels of `dataset` to the class indices of `card`.

    Args:
        ignore_labels: The user's `--ignore_labels`. Those of the card apply too.

    Attributes:
        ignored_classes: The indices of the card's classes that are excluded.
    """

    def __init__(self, dataset: DatasetSpec, card: ModelCard, ignore_labels: Sequence[str]) -> None:
        self.card = card
        self.label_names = dataset.get_label_names()
        self._name_indices = _index_names(card.class_names)
        self._positions = _match_by_position(dataset.card.class_names, card.class_names)
        self._values = card.label_values or [parse_integer(name) for name in card.class_names]
        self._value_indices = {value: index for index, value in enumerate(self._values) if value is not None}
        for name, aliases in card.label_aliases.items():
            self._value_indices |= dict.fromkeys(aliases, card.class_names.index(name))

        self._absent_labels = dataset.absent_labels
        self._inherited_labels = fold_ignored_labels(card.ignored_labels)
        self._explicit_labels = fold_ignored_labels(ignore_labels) - self._inherited_labels
        class_labels: Sequence[Label] = card.label_values or card.class_names
        if dataset.conventions.is_benchmark and not card.label_values:
            class_labels = range(card.num_classes)
        ignored_labels = self._inherited_labels | self._explicit_labels
        self.ignored_classes = [
            index for index, name in enumerate(card.class_names) if is_listed(class_labels[index], name, ignored_labels)
        ]
        self._unknown_names: dict[str, None] = {}

    def find_class(self, label: Label) -> int:
        """Return the class index of `label`, or `IGNORED`. `check_known` reports a label that has no class."""
        name = self.label_names.get(label) if isinstance(label, int) else label
        if label in self._absent_labels or is_listed(label, name, self._explicit_labels):
            return IGNORED
        is_inherited = is_listed(label, name, self._inherited_labels)
        index = self._find_index(label, name)
        if index is None:
            if not is_inherited:
                self._unknown_names[name or str(label)] = None
            return IGNORED
        # A number that training ignored means nothing in data that numbers the classes differently.
        model_value = self._values[index]
        is_numbered_alike = model_value is not None and self.label_names.get(model_value) == name
        return IGNORED if index in self.ignored_classes or (is_inherited and is_numbered_alike) else index

    def _find_index(self, label: Label, name: str | None) -> int | None:
        value_index = self._value_indices.get(parse_integer(label))  # type: ignore[arg-type]
        if name is None or parse_integer(name) is not None:
            name = name or str(label)
            name_index = _find_name(name, self._name_indices)
            if name_index is not None:
                return name_index
            return value_index if value_index is not None or self.card.label_values else self._positions.get(name)
        if value_index is not None and self.card.class_names[value_index] == name:
            return value_index
        if (name_index := _find_name(name, self._name_indices)) is not None:
            return name_index
        is_model_unnamed = value_index is not None and parse_integer(self.card.class_names[value_index]) is not None
        if is_model_unnamed and (self.card.label_values or self._positions):
            return value_index
        return self._positions.get(name)

    def check_known(self) -> None:
        """Raise `UserError` with every label so far that is neither a class of the model nor ignored."""
        if self._unknown_names:
            raise _create_unknown_error(("class", "classes"), list(self._unknown_names), self.card.class_names)


def match_categories(dataset: DatasetSpec, card: ModelCard, names: Iterable[str]) -> dict[str, int]:
    """Return the index in the card's categories of each of `names`. A model with at most one has only index 0."""
    model_names = list(card.categories)
    if len(model_names) <= 1:
        return dict.fromkeys(names, 0)
    name_indices = _index_names(model_names)
    positions = _match_by_position(list(dataset.card.categories), model_names)
    indices = {}
    unknown_names = []
    for name in dict.fromkeys(names):
        index = _find_name(name, name_indices)
        if index is not None or name in positions:
            indices[name] = positions[name] if index is None else index
        else:
            unknown_names.append(name)
    if unknown_names:
        raise _create_unknown_error(("category", "categories"), unknown_names, model_names)
    return indices


def _create_unknown_error(nouns: tuple[str, str], names: Sequence[str], model_names: Sequence[str]) -> UserError:
    singular, plural = nouns
    remedy = "rename or remove them"
    if singular == "class":
        remedy = f"rename them, or pass --ignore_labels {','.join(names[:MAX_LISTED_COUNT])}"
    return UserError(
        f"the data has the {singular if len(names) == 1 else plural} {format_names(map(repr, names), MAX_LISTED_COUNT)}"
        f", which the model is missing (it has {format_names(model_names)}); {remedy}"
    )
