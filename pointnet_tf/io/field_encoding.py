"""Lossless storage of fields in formats that have only ASCII names and numeric types.

Strings are stored as indices into a lookup, and 64-bit integers, where the format has none, as two halves. A JSON
description in the file's header restores the fields on reading. Other programs see ordinary numeric fields.
"""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

ENCODING_KEYWORD = "pointnet_fields"
MAX_NAME_LENGTH = 31  # LAS has 32 bytes, with the terminator.
_MAX_EXACT_INTEGER = 2**53

type Columns = dict[str, np.ndarray]


def encode_fields(
    columns: Mapping[str, np.ndarray], has_64_bit_integers: bool, reserved_names: Collection[str] = ()
) -> tuple[Columns, str]:
    """Return numeric columns with portable names, and the description that `decode_fields` needs, without spaces.

    Args:
        columns: The fields [N] by name.
        has_64_bit_integers: Whether the format has such a type.
        reserved_names: Names that the format uses for something else.
    """
    stored_columns: Columns = {}
    descriptions = {}

    def store(name: str, values: np.ndarray) -> str:
        base_name = re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII).strip("_") or "field"
        base_name = f"original_{base_name}" if base_name in reserved_names else base_name
        stored_name = base_name[:MAX_NAME_LENGTH]
        number = 1
        while stored_name in stored_columns or stored_name in reserved_names or stored_name in columns.keys() - {name}:
            number += 1
            stored_name = f"{base_name[: MAX_NAME_LENGTH - 6]}_{number}"
        stored_columns[stored_name] = values
        return stored_name

    for name, values in columns.items():
        description: dict[str, Any] = {}
        high_half = None
        if values.dtype.kind not in "fiub":
            strings, values = np.unique(values.astype(np.dtypes.StringDType()), return_inverse=True)
            values = values.astype(np.int32)
            description["strings"] = strings.tolist()
        elif values.dtype.kind == "b":
            values = values.astype(np.uint8)
        elif values.dtype.kind == "f":
            values = values.astype(np.float32 if values.dtype.itemsize <= 4 else np.float64, copy=False)
        elif values.dtype.itemsize == 8 and not has_64_bit_integers:
            magnitude = max(-int(values.min()), int(values.max()))
            if magnitude >= _MAX_EXACT_INTEGER:
                description["dtype"] = values.dtype.name
                high_half = (values >> 32).astype(np.uint32)
                values = values.astype(np.uint32)
            else:
                values = values.astype(np.int32 if magnitude < 2**31 else np.float64)
        stored_name = store(name, values.astype(values.dtype.newbyteorder("="), copy=False))
        if high_half is not None:
            description["high"] = store(f"{stored_name}_high32", high_half)
        if description or stored_name != name:
            descriptions[stored_name] = {"name": name, **description}
    text = json.dumps(descriptions, separators=(",", ":")).replace(" ", r"\u0020")
    return stored_columns, text if descriptions else ""


def decode_fields(stored_columns: Columns, description_text: str) -> Columns:
    """Invert `encode_fields`. A field that another program has since removed or changed is returned as stored."""
    if not description_text:
        return stored_columns
    descriptions = {name: entry for name, entry in json.loads(description_text).items() if name in stored_columns}
    # A restored field replaces the format's own field of that name, which could not represent its values.
    replaced_names = {entry.get(key) for entry in descriptions.values() for key in ("name", "high")}
    columns = {}
    for stored_name, values in stored_columns.items():
        description = descriptions.get(stored_name)
        if description is None:
            if stored_name not in replaced_names:
                columns[stored_name] = values
            continue
        strings = description.get("strings")
        if strings and values.min() >= 0 and values.max() < len(strings):
            values = np.array(strings, np.dtypes.StringDType())[values.astype(np.int64)]
        elif description.get("high") in stored_columns:
            high_half = stored_columns[description["high"]].astype(np.uint64)
            values = (high_half << 32 | values.astype(np.uint64)).astype(description["dtype"])
        columns[description["name"]] = values
    return columns
