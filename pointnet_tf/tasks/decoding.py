"""From logits to classes, and from classes to the user's own label values."""

import numpy as np

from pointnet_tf.card import ModelCard
from pointnet_tf.errors import UserError


def get_allowed_classes(card: ModelCard) -> np.ndarray:
    """Return bool [categories, S]: the classes that each category may have. Without categories, one row of all."""
    rows = [np.isin(np.arange(card.num_classes), parts) for parts in card.categories.values()]
    return np.array(rows or [np.ones(card.num_classes, bool)])


def compute_log_softmax(logits: np.ndarray) -> np.ndarray:
    """Return the log-probabilities of `logits` [..., S]."""
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def decode_logits(logits: np.ndarray, is_allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the best class [n] of `logits` [n, S] among `is_allowed` [S], and its probability [n] among those."""
    candidates = np.flatnonzero(is_allowed).astype(np.int32)
    candidate_logits = logits if len(candidates) == logits.shape[1] else logits[:, candidates]
    best_indices = candidate_logits.argmax(1)
    best_logits = np.take_along_axis(candidate_logits, best_indices[:, None], 1)
    return candidates[best_indices], 1 / np.exp(candidate_logits - best_logits).sum(1)


def create_label_table(card: ModelCard) -> np.ndarray:
    """Return each class's label in the user's files, [S + 1]. The last, for `IGNORED`, is -1 or below every label."""
    values = card.label_values or range(card.num_classes)
    fits_int32 = max(map(abs, values)) < 2**31 - 1
    return np.array([*values, min(*values, 0) - 1], np.int32 if fits_int32 else np.int64)


def find_category_index(card: ModelCard, name: str | None, is_required: bool) -> int | None:
    """Return the index of the category `name`, which may also be an index or differ in case.

    Without a name, return None, unless the model has only one category or `is_required` is set, which is an error.
    """
    names = list(card.categories)
    if name is None:
        if is_required and len(names) > 1:
            raise UserError(f"this model needs the object's --category: one of {', '.join(names)}")
        return 0 if len(names) == 1 else None
    indices = {str(index): index for index in range(len(names))}
    indices |= {known_name.lower(): index for index, known_name in enumerate(names)}
    index = names.index(name) if name in names else indices.get(name.lower())
    if index is None:
        raise UserError(f"the model has no category {name!r}; it has {', '.join(names) or 'none'}")
    return index
